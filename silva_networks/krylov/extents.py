"""How far each sample's spectrum extends: the choice of method, and the memory budget."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..samples import Samples, row_norms
from .arnoldi import MEMORY, Operator
from .dense import dense_extent
from .eigen import Outermost, outermost
from .gauge import Gauge

_DEGREE = 5
"""For one radius alone, Arnoldi runs on this power of the map. That takes a few more products,
but a fifth of the orthogonalisation and far smaller eigenproblems."""
_FORMED = {1: 160, _DEGREE: 64}
"""By degree, the width up to which forming the matrix is cheaper than searching it."""
_RESCUED = 1024
"""The width up to which the matrix is formed after all, if the search does not settle."""
_PRODUCTS = 2000
_CAPACITY = {1: 32, _DEGREE: 24}
_STRIDE = {1: 16, _DEGREE: 6}


@dataclass
class Extents:
    """`value`, `error` and `converged` are (gauges, samples), in float64 on the CPU.

    A sample whose products are not finite has value NaN. `eigenvalues` holds, for a few of the
    outermost samples, estimates and their residuals (zero where the matrix was formed).
    """

    value: Tensor
    error: Tensor
    converged: Tensor
    eigenvalues: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    methods: set[str] = field(default_factory=set)


@torch.no_grad()
def extents(
    product: Callable[[Tensor], Tensor],
    like: Tensor,
    samples: Samples,
    gauges: Sequence[Gauge],
    *,
    precision: float,
    only: Tensor | None = None,
    detail: int = 0,
    memory: int = MEMORY,
    seed: int = 0,
) -> Extents:
    """The largest value of each gauge over the eigenvalues of each sample's block of a linear map.

    `product` maps a state shaped as `like` to another, with relative error `precision`. `only`
    picks samples by index, and `detail` of them get their eigenvalues recorded.
    """
    task = _Task(product, like, samples, gauges, precision, detail, memory, seed)
    found, sizes = task.found, task.sizes
    chosen = torch.arange(samples.count, device="cpu") if only is None else only.cpu()
    lone_radius = len(gauges) == 1 and gauges[0].alpha is not None and not detail
    degree = _DEGREE if lone_radius and like.dtype.itemsize >= 4 else 1
    formed = sizes[chosen] <= _FORMED[degree]
    task.search(chosen[~formed], degree)
    if degree > 1:
        # A power can overflow, or drown in rounding, where the map itself does not.
        lost = ~task.converged()[0] & ~(found.value[0] > 4 * gauges[0].floor)
        task.search(chosen[~formed & lost[chosen]], 1)
    unsettled = (~task.converged() & found.value.isfinite()).any(0) & (sizes <= _RESCUED)
    task.form(chosen[formed | unsettled[chosen]])
    found.converged = task.converged()
    return found


def sample_groups(
    sizes: Tensor, index: Tensor, cost: Callable[[int], int], memory: int
) -> Iterator[Tensor]:
    """Split `index` into groups that fit `memory`, given the bytes a sample of some size costs."""
    if not len(index):
        return
    index = index[sizes[index] > 0]
    index = index[sizes[index].argsort(descending=True, stable=True)]
    while len(index):
        width = int(sizes[index[0]])
        count = max(1, memory // cost(width))
        if len(index) * cost(width) > memory // 8:
            # Padding is worth avoiding, at the price of more products, only when it is large.
            count = min(count, int((sizes[index] > width // 4).sum()))
        yield index[:count].sort().values
        index = index[count:]


@dataclass
class _Task:
    product: Callable[[Tensor], Tensor]
    like: Tensor
    samples: Samples
    gauges: Sequence[Gauge]
    precision: float
    detail: int
    memory: int
    seed: int

    def __post_init__(self) -> None:
        self.work = torch.promote_types(self.like.dtype, torch.float32)
        self.sizes = self.samples.sizes
        blank = torch.full(
            (len(self.gauges), self.samples.count), math.nan, dtype=torch.float64, device="cpu"
        )
        self.found = Extents(blank, torch.full_like(blank, math.inf), blank.isfinite())

    def converged(self) -> Tensor:
        pairs = zip(self.gauges, self.found.value, strict=True)
        return self.found.error <= torch.stack([gauge.tolerance(value) for gauge, value in pairs])

    def search(self, index: Tensor, degree: int) -> None:
        """By Arnoldi, on the map itself or on a power of the damped map."""
        found, gauges = self.found, self.gauges
        for group, operator, rows in self._groups(
            index, lambda n: 3 * self._capacity(n, degree) * n // 2
        ):
            width = rows.shape[1]
            searched = outermost(
                operator if degree == 1 else _power(operator, gauges[0].slope, degree),
                self.sizes[group],
                rows,
                gauges if degree == 1 else [gauges[0].powered(degree)],
                capacity=self._capacity(width, degree),
                stride=_STRIDE[degree],
                budget=(max(300, width) if width <= _RESCUED else _PRODUCTS) // degree,
                precision=degree * self.precision,
                generator=torch.Generator().manual_seed(self.seed),
            )
            value, error = _root(searched, degree)
            rounding = self._unseen_rounding(operator, rows, value)
            if degree > 1:
                value = value.masked_fill(rounding > gauges[0].tolerance(value) / 4, math.nan)
            error = torch.maximum(error, rounding)
            found.value[:, group], found.error[:, group] = value, error
            found.methods.add("arnoldi")
            for i in self._leading(group):
                found.eigenvalues[int(group[i])] = searched.ritz_values[i], searched.residuals[i]

    def _unseen_rounding(self, operator: Operator, rows: Tensor, value: Tensor) -> Tensor:
        """A Krylov space can miss how far from normal A is, but |A| >> rho(A) gives it away.

        Rounding then moves A by precision |A|, and the eigenvalue about |A| / rho times as far.
        """
        vector = torch.randn(
            rows.shape[1], generator=torch.Generator().manual_seed(self.seed), device="cpu"
        )
        image, gains = vector.to(rows).expand_as(rows), []
        for _ in range(2):
            image = operator(torch.nn.functional.normalize(image, dim=1))
            gains.append(row_norms(image).cpu())
        slopes = torch.tensor([gauge.slope for gauge in self.gauges], device="cpu")[:, None]
        norm = slopes * torch.maximum(*gains).nan_to_num(0)
        return 4 * self.precision * norm**2 / value.abs().clamp(min=0.05).nan_to_num(1)

    def form(self, index: Tensor) -> None:
        """By forming each sample's matrix."""
        found = self.found
        for group, operator, rows in self._groups(index, lambda n: 4 * n * n):
            matrices = _form(operator, rows, self.sizes[group])
            usable = matrices.sum((1, 2)).isfinite().cpu()
            if not usable.all():
                matrices[~usable.to(matrices.device)] = 0
            for g, gauge in enumerate(self.gauges):
                value, error = dense_extent(matrices, gauge, self.precision)
                found.value[g, group] = value.masked_fill(~usable, math.nan)
                found.error[g, group] = error.masked_fill(~usable, math.inf)
            found.methods.add("squaring")
            for i in self._leading(group):
                n = int(self.sizes[group[i]])
                values = torch.linalg.eigvals(matrices[i, :n, :n].cpu().double())
                found.eigenvalues[int(group[i])] = values, torch.zeros(n, device="cpu")

    def _groups(
        self, index: Tensor, elements: Callable[[int], int]
    ) -> Iterator[tuple[Tensor, Operator, Tensor]]:
        """Groups that fit in memory, each with its operator and a template of its rows."""
        like, work, samples = self.like, self.work, self.samples
        for group in sample_groups(
            self.sizes, index, lambda n: elements(n) * work.itemsize, self.memory
        ):
            layout = samples if len(group) == samples.count else samples.take(group.to(like.device))

            def operator(rows: Tensor, layout: Samples = layout) -> Tensor:
                return layout.split(self.product(layout.join(rows).to(like.dtype))).to(work)

            yield group, operator, like.new_empty((), dtype=work).expand(len(group), layout.width)

    def _capacity(self, width: int, degree: int) -> int:
        """The basis length. A longer one saves products, which matters most on wide samples."""
        affordable = self.memory * 2 // (3 * width * self.work.itemsize)
        return max(
            12, min(_CAPACITY[degree] * (1 if width <= _RESCUED else 2), affordable) // 2 * 2
        )

    def _leading(self, group: Tensor) -> list[int]:
        """The places in a group of the samples whose eigenvalues are to be recorded."""
        if not self.detail:
            return []
        values = self.found.value[0, group]
        ranked = values.nan_to_num(-math.inf).argsort(descending=True, stable=True)
        return [i for i in ranked[: self.detail].tolist() if values[i].isfinite()]


def _power(operator: Operator, alpha: float, degree: int) -> Operator:
    def powered(rows: Tensor) -> Tensor:
        for _ in range(degree):
            rows = operator(rows) if alpha == 1 else torch.lerp(rows, operator(rows), alpha)
        return rows

    return powered


def _root(searched: Outermost, degree: int) -> tuple[Tensor, Tensor]:
    """The radius whose power was found, and the wider side of its error bar."""
    value, error = searched.value, searched.error
    if degree == 1:
        return value, error
    low, root, high = (
        x ** (1 / degree) for x in ((value - error).clamp(min=0), value, value + error)
    )
    return root, torch.maximum(root - low, high - root).nan_to_num(math.inf, math.inf)


def _form(operator: Operator, like: Tensor, sizes: Tensor) -> Tensor:
    """Each sample's matrix (or its transpose), (samples, width, width), a product a column."""
    count, width = like.shape
    identity = torch.eye(width, dtype=like.dtype, device=like.device)
    matrices = like.new_empty(count, width, width)
    for unit, row in zip(identity, matrices.unbind(1), strict=True):
        row.copy_(operator(unit.repeat(count, 1)))
    if (sizes < width).any():
        # Padding would add the eigenvalue 0, which damping can make the outermost. The mean of
        # the true eigenvalues lies inside their convex hull, so no gauge can prefer it.
        sizes = sizes.to(like.device)[:, None]
        diagonal = matrices.diagonal(dim1=1, dim2=2)
        padding = torch.arange(width, device=like.device) >= sizes
        diagonal.add_(padding * diagonal.sum(1, keepdim=True) / sizes)
    return matrices
