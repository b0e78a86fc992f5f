"""How far each sample's spectrum extends: the choice of method, and the memory budget."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..samples import Samples, row_norms
from . import tolerances
from .arnoldi import Operator
from .dense import dense_extent
from .eigen import Outermost, eigenvalues_along, outermost
from .gauge import Gauge
from .tolerances import MEMORY


@dataclass
class Extents:
    """How far each sample's spectrum extends by each gauge. The tensors are on the CPU.

    Attributes:
        value: The gauge's largest value, (gauges, samples) in float64. It is NaN for a sample that
            was not chosen, or whose products are not finite.
        error: How far the true value may lie on either side, rounding included.
        converged: Whether that error is within the gauge's tolerance.
        eigenvalues: By sample, for a few of the outermost: estimates of the eigenvalues, and their
            Ritz residuals (zero where the matrix was formed).
        methods: Which of "arnoldi" and "squaring" ran.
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
    also: Collection[int] = (),
    memory: int = MEMORY,
    seed: int = 0,
    coarse: bool = False,
    alone: Callable[[Tensor], Operator | None] | None = None,
) -> Extents:
    """Return each gauge's largest value over the eigenvalues of each sample's block of a map.

    A narrow sample's matrix is formed (dense.py). A wide one's is searched by Arnoldi (eigen.py),
    and formed after all if the search does not settle and the width allows.

    Args:
        product: A linear map of states, which does not mix the samples.
        like: A tensor with the state's shape, dtype and device.
        samples: How the state splits into samples.
        gauges: What to measure, and how precisely.
        precision: The relative error of `product`.
        only: The indices of the samples to measure; all by default.
        detail: How many samples of each group, outermost by the first gauge, keep eigenvalues.
        also: Further samples that keep theirs, if any do.
        memory: About how many bytes a group of samples may take.
        seed: The seed of the random start.
        coarse: Whether a sample of over 10,000 elements is held only to a `Gauge.coarse` bar.
        alone: Given the indices of some samples, returns the map of just their rows, if it can.
    """
    blank = torch.full((len(gauges), samples.count), math.nan, dtype=torch.float64, device="cpu")
    result = Extents(blank, torch.full_like(blank, math.inf), blank.isfinite())
    estimator = _Estimator(
        product, like, samples, gauges, precision, detail, also, memory, seed, alone, result
    )
    chosen = torch.arange(samples.count, device="cpu") if only is None else only.cpu()
    is_coarse = (samples.sizes[chosen] > tolerances.COARSE_WIDTH) & coarse
    estimator.measure(chosen[~is_coarse])
    if is_coarse.any():
        coarse_gauges = [replace(gauge, coarse=True) for gauge in gauges]
        replace(estimator, gauges=coarse_gauges).measure_coarsely(chosen[is_coarse])
    return result


def by_rows(product: Callable[[Tensor], Tensor], samples: Samples, dtype: torch.dtype) -> Operator:
    """Return a linear map of states of this dtype as an operator on a row for each sample."""
    return lambda rows: samples.split(product(samples.join(rows).to(dtype))).to(rows.dtype)


def sample_groups(
    sizes: Tensor, index: Tensor, cost: Callable[[int], int], memory: int
) -> Iterator[Tensor]:
    """Yield the samples of `index` in groups that fit in memory, the widest samples first.

    Empty samples are left out, and one that does not fit is a group by itself.

    Args:
        sizes: The number of elements in every sample, (samples,).
        index: The indices of the samples to group.
        cost: The bytes that one sample takes in a group that is padded to this width.
        memory: The bytes that a group may take.
    """
    if not len(index):
        return
    index = index[sizes[index] > 0]
    index = index[sizes[index].argsort(descending=True, stable=True)]
    while len(index):
        width = int(sizes[index[0]])
        count = max(1, memory // cost(width))
        if len(index) * cost(width) > tolerances.COSTLY_PADDING_SHARE * memory:
            # Padding is worth avoiding, at the price of more products, only when it is large.
            count = min(count, int((sizes[index] > tolerances.LEAST_WIDTH_SHARE * width).sum()))
        yield index[:count].sort().values
        index = index[count:]


class _Schedule(NamedTuple):
    """How a search runs: on which power of the map, with how long a basis, and for how long."""

    degree: int
    capacity: int
    stride: int
    """The Arnoldi steps between looks at the Ritz values."""
    products: int


def _full_schedule(degree: int, width: int) -> _Schedule:
    """Return the schedule of a search to full precision, for samples of this width."""
    capacity, products = tolerances.CAPACITY[degree], max(tolerances.LEAST_PRODUCTS, width)
    if width > tolerances.FALLBACK_WIDTH:
        capacity, products = tolerances.WIDE_CAPACITY_FACTOR * capacity, tolerances.WIDE_PRODUCTS
    return _Schedule(degree, capacity, tolerances.STRIDE[degree], products)


@dataclass
class _Estimator:
    """The arguments of one call of `extents`, and the `result` that its two methods fill in."""

    product: Callable[[Tensor], Tensor]
    like: Tensor
    samples: Samples
    gauges: Sequence[Gauge]
    precision: float
    detail: int
    also: Collection[int]
    memory: int
    seed: int
    alone: Callable[[Tensor], Operator | None] | None
    result: Extents

    def __post_init__(self) -> None:
        self.work = torch.promote_types(self.like.dtype, torch.float32)
        self.sizes = self.samples.sizes
        has_one_radius = len(self.gauges) == 1 and self.gauges[0].alpha is not None
        self.allows_power = has_one_radius and self.like.dtype.itemsize >= torch.float32.itemsize

    def measure(self, chosen: Tensor) -> None:
        """Measure these samples by the cheapest method that meets the gauges' tolerances."""
        result, sizes = self.result, self.sizes
        degree = tolerances.POWER_DEGREE if self.allows_power and not self.detail else 1
        formed = sizes[chosen] <= tolerances.FORMED_WIDTH[degree]
        self.search(chosen[~formed], partial(_full_schedule, degree))
        if degree > 1:
            # A power can overflow, or drown in rounding, where the map itself does not.
            drowned = tolerances.DROWNED_POWER_IN_FLOORS * self.gauges[0].floor
            lost = ~self.converged()[0] & ~(result.value[0] > drowned)
            self.search(chosen[~formed & lost[chosen]], partial(_full_schedule, 1))
        unsettled = (~self.converged() & result.value.isfinite()).any(0)
        fall_back = unsettled & (sizes <= tolerances.FALLBACK_WIDTH)
        self.form(chosen[formed | fall_back[chosen]])
        result.converged[:, chosen] = self.converged()[:, chosen]

    def measure_coarsely(self, chosen: Tensor) -> None:
        """Measure these wide samples by a short search, and by a full one where that fell short."""
        result = self.result
        # Damping brings the eigenvalues together, and a power would then waste most products.
        degree = tolerances.COARSE_DEGREE if self.allows_power and self.gauges[0].alpha == 1 else 1
        stride = tolerances.COARSE_STRIDE // degree
        short = _Schedule(degree, tolerances.COARSE_CAPACITY, stride, tolerances.COARSE_PRODUCTS)
        self.search(chosen, lambda width: short)
        limits = torch.tensor([gauge.limit for gauge in self.gauges], device="cpu")[:, None]
        is_clear = (result.value - limits).abs() > result.error
        is_open = ~(self.converged() & is_clear).all(0)
        self.search(chosen[is_open[chosen]], partial(_full_schedule, 1))
        result.converged[:, chosen] = self.converged()[:, chosen]

    def converged(self) -> Tensor:
        """Return which values so far are within their tolerance, (gauges, samples)."""
        pairs = zip(self.gauges, self.result.value, strict=True)
        return self.result.error <= torch.stack([gauge.tolerance(value) for gauge, value in pairs])

    def search(self, index: Tensor, schedule_at: Callable[[int], _Schedule]) -> None:
        """Measure these samples by Arnoldi, on the schedule for the width of each group."""

        def elements(width: int) -> int:
            return int(tolerances.BASIS_COPIES * self._capacity(width, schedule_at(width)) * width)

        for group, operator, rows in self._groups(index, elements):
            self._search_group(group, operator, rows, schedule_at(rows.shape[1]))

    def _search_group(
        self, group: Tensor, operator: Operator, rows: Tensor, schedule: _Schedule
    ) -> None:
        result, degree, gauges = self.result, schedule.degree, self.gauges
        searched_gauges = gauges if degree == 1 else [gauges[0].powered(degree)]

        def narrowed(active: Tensor) -> Operator | None:
            alone = self.alone(group[active]) if self.alone else None
            return alone and _power(alone, gauges[0].slope, degree)

        searched = outermost(
            _power(operator, gauges[0].slope, degree),
            self.sizes[group],
            rows,
            searched_gauges,
            capacity=self._capacity(rows.shape[1], schedule),
            stride=schedule.stride,
            budget=schedule.products // degree,
            precision=degree * self.precision,
            generator=torch.Generator().manual_seed(self.seed),
            narrowed=narrowed,
            keeps_directions=degree > 1 and self.detail > 0,
        )
        value, error = _root(searched, searched_gauges[0], degree)
        rounding = self._unseen_rounding(operator, rows, value)
        if degree > 1:
            allowed = tolerances.POWER_ROUNDING_SHARE * gauges[0].tolerance(value)
            value = value.masked_fill(rounding > allowed, math.nan)
        result.value[:, group], result.error[:, group] = value, torch.maximum(error, rounding)
        result.methods.add("arnoldi")
        eigenvalues, residuals = searched.ritz_values, searched.residuals
        if searched.directions is not None:
            eigenvalues, residuals = eigenvalues_along(operator, searched.directions)
        for i in self._detailed(group):
            result.eigenvalues[int(group[i])] = eigenvalues[i], residuals[i]

    def _unseen_rounding(self, operator: Operator, rows: Tensor, value: Tensor) -> Tensor:
        """Return the error that rounding can cause in `value`, (gauges, samples), judged by |A|.

        A Krylov space can miss how far from normal A is, but |A| >> rho(A) gives it away. Rounding
        then moves A by precision |A|, and the eigenvalue about |A| / rho times as far.
        """
        vector = torch.randn(
            rows.shape[1], generator=torch.Generator().manual_seed(self.seed), device="cpu"
        )
        image, gains = vector.to(rows).expand_as(rows), []
        for _ in range(tolerances.NORM_PROBES):
            image = operator(torch.nn.functional.normalize(image, dim=1))
            gains.append(row_norms(image).cpu())
        slopes = torch.tensor([gauge.slope for gauge in self.gauges], device="cpu")[:, None]
        norm = slopes * torch.stack(gains).amax(0).nan_to_num(0)
        radius = value.abs().clamp(min=tolerances.RADIUS_FLOOR).nan_to_num(1)
        return tolerances.NORM_MARGIN * self.precision * norm**2 / radius

    def form(self, index: Tensor) -> None:
        """Measure these samples by forming each one's matrix."""
        result = self.result
        for group, operator, rows in self._groups(
            index, lambda n: tolerances.MATRIX_COPIES * n * n
        ):
            matrices = _form_matrices(operator, rows, self.sizes[group])
            usable = matrices.sum((1, 2)).isfinite().cpu()
            if not usable.all():
                matrices[~usable.to(matrices.device)] = 0
            for g, gauge in enumerate(self.gauges):
                value, error = dense_extent(matrices, gauge, self.precision)
                result.value[g, group] = value.masked_fill(~usable, math.nan)
                result.error[g, group] = error.masked_fill(~usable, math.inf)
            result.methods.add("squaring")
            for i in self._detailed(group):
                n = int(self.sizes[group[i]])
                values = torch.linalg.eigvals(matrices[i, :n, :n].cpu().double())
                result.eigenvalues[int(group[i])] = values, torch.zeros(n, device="cpu")

    def _groups(
        self, index: Tensor, elements: Callable[[int], int]
    ) -> Iterator[tuple[Tensor, Operator, Tensor]]:
        """Yield groups that fit in memory, each with its operator and a template of its rows.

        `elements(width)` is how many numbers the method keeps for one sample of that width.
        """
        for group in sample_groups(
            self.sizes, index, lambda n: elements(n) * self.work.itemsize, self.memory
        ):
            is_small = len(group) <= tolerances.GROUP_SHARE * self.samples.count
            alone = self.alone(group) if self.alone and is_small else None
            shape = len(group), int(self.sizes[group].max())
            rows = self.like.new_empty((), dtype=self.work).expand(shape)
            yield group, alone or self._within_the_batch(group), rows

    def _within_the_batch(self, group: Tensor) -> Operator:
        """Return the operator of a group's rows that gives every other sample zeros."""
        samples = self.samples
        layout = (
            samples if len(group) == samples.count else samples.take(group.to(self.like.device))
        )
        return by_rows(self.product, layout, self.like.dtype)

    def _capacity(self, width: int, schedule: _Schedule) -> int:
        """Return the length of the basis for samples of this width, an even number."""
        affordable = int(self.memory // (tolerances.BASIS_COPIES * width * self.work.itemsize))
        return max(tolerances.LEAST_CAPACITY, min(schedule.capacity, affordable) // 2 * 2)

    def _detailed(self, group: Tensor) -> list[int]:
        """Return the places in a group of the samples whose eigenvalues are to be kept."""
        if not self.detail:
            return []
        values = self.result.value[0, group]
        ranked = values.nan_to_num(-math.inf).argsort(descending=True, stable=True)
        asked = [i for i, sample in enumerate(group.tolist()) if sample in self.also]
        places = dict.fromkeys(ranked[: self.detail].tolist() + asked)
        return [i for i in places if values[i].isfinite()]


def _power(operator: Operator, alpha: float, degree: int) -> Operator:
    """Return the operator ((1 - alpha) I + alpha A)^degree, or for degree 1 A itself."""
    if degree == 1:
        return operator

    def powered(rows: Tensor) -> Tensor:
        for _ in range(degree):
            rows = operator(rows) if alpha == 1 else torch.lerp(rows, operator(rows), alpha)
        return rows

    return powered


def _root(searched: Outermost, gauge: Gauge, degree: int) -> tuple[Tensor, Tensor]:
    """Return the radius whose power was searched, and the wider side of its error bar."""
    value, error = searched.value, searched.error
    if degree == 1:
        return value, error
    least = (value - gauge.lower_share(value) * error).clamp(min=0)
    low, root, high = (x ** (1 / degree) for x in (least, value, value + error))
    return root, torch.maximum(root - low, high - root).nan_to_num(math.inf, math.inf)


def _form_matrices(operator: Operator, like: Tensor, sizes: Tensor) -> Tensor:
    """Return the transpose of each sample's matrix, (samples, width, width), a product a row."""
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
