"""How far each sample's spectrum extends: the choice of method, and the memory budget."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..samples import Samples
from .arnoldi import MEMORY as MEMORY
from .arnoldi import Operator
from .dense import dense_extent
from .eigen import outermost
from .gauge import Gauge

DENSE_WIDTH = 160
"""Up to this many elements a sample, forming J is cheaper than searching it."""
_RESCUE_WIDTH = 1024
_BUDGET = 2000
_LONGEST = 64
_STRIDE = 13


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
    work = torch.promote_types(like.dtype, torch.float32)
    blank = torch.full((len(gauges), samples.count), math.nan, dtype=torch.float64)
    found = Extents(blank, torch.full_like(blank, math.inf), blank.isfinite())
    sizes = samples.sizes
    chosen = torch.arange(samples.count) if only is None else only.cpu()

    def batches(
        index: Tensor, cost: Callable[[int], int]
    ) -> Iterator[tuple[Tensor, Operator, Tensor]]:
        for group in sample_groups(sizes, index, lambda n: cost(n) * work.itemsize, memory):
            layout = samples if len(group) == samples.count else samples.take(group.to(like.device))

            def operator(rows: Tensor, layout: Samples = layout) -> Tensor:
                return layout.split(product(layout.join(rows).to(like.dtype))).to(work)

            yield group, operator, like.new_empty((), dtype=work).expand(len(group), layout.width)

    def leading(group: Tensor) -> list[int]:
        ranked = found.value[0, group].nan_to_num(-math.inf).argsort(descending=True, stable=True)
        return [i for i in ranked[:detail].tolist() if found.value[0, group[i]].isfinite()]

    large = chosen[sizes[chosen] > DENSE_WIDTH]
    for group, operator, rows in batches(large, lambda n: 3 * _capacity(n, work, memory) * n // 2):
        width = rows.shape[1]
        searched = outermost(
            operator,
            sizes[group],
            rows,
            gauges,
            capacity=_capacity(width, work, memory),
            stride=_STRIDE if width > _RESCUE_WIDTH else _LONGEST,
            budget=max(400, width) if width <= _RESCUE_WIDTH else _BUDGET,
            precision=precision,
            generator=torch.Generator().manual_seed(seed),
        )
        found.value[:, group], found.error[:, group] = searched.value, searched.error
        found.methods.add("arnoldi")
        for i in leading(group):
            found.eigenvalues[int(group[i])] = searched.ritz_values[i], searched.residuals[i]

    def converged() -> Tensor:
        tolerances = [gauge.tolerance(v) for gauge, v in zip(gauges, found.value, strict=True)]
        return found.error <= torch.stack(tolerances)

    unsettled = large[(~converged() & found.value.isfinite()).any(0)[large]]
    small = chosen[sizes[chosen] <= DENSE_WIDTH]
    formed = torch.cat((small, unsettled[sizes[unsettled] <= _RESCUE_WIDTH]))
    for group, operator, rows in batches(formed, lambda n: 4 * n * n):
        matrices = _form(operator, rows, sizes[group])
        usable = matrices.sum((1, 2)).isfinite().cpu()
        if not usable.all():
            matrices[~usable.to(like.device)] = 0
        for g, gauge in enumerate(gauges):
            value, error = dense_extent(matrices, gauge, precision)
            found.value[g, group] = value.masked_fill(~usable, math.nan)
            found.error[g, group] = error.masked_fill(~usable, math.inf)
        found.methods.add("squaring")
        for i in leading(group):
            n = int(sizes[group[i]])
            values = torch.linalg.eigvals(matrices[i, :n, :n].cpu().double())
            found.eigenvalues[int(group[i])] = values, torch.zeros(n)
    found.converged = converged()
    return found


def sample_groups(
    sizes: Tensor, index: Tensor, cost: Callable[[int], int], memory: int
) -> Iterator[Tensor]:
    """Split `index` into groups that fit `memory`, given the bytes a sample of some size costs."""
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


def _capacity(width: int, dtype: torch.dtype, memory: int) -> int:
    """The basis length. Short ones keep the eigenproblems cheap where the products are cheap."""
    affordable = memory * 2 // (3 * width * dtype.itemsize)
    return max(12, min(32 if width <= _RESCUE_WIDTH else _LONGEST, affordable) // 2 * 2)


def _form(operator: Operator, like: Tensor, sizes: Tensor) -> Tensor:
    """Each sample's matrix (or its transpose), (samples, width, width), a product a column."""
    count, width = like.shape
    identity = torch.eye(width, dtype=like.dtype, device=like.device)
    matrices = like.new_empty(count, width, width)
    for unit, row in zip(identity, matrices.unbind(1), strict=True):
        row.copy_(operator(unit.expand(count, width).contiguous()))
    if (sizes < width).any():
        # Padding would add the eigenvalue 0, which damping can make the outermost. The mean of
        # the true eigenvalues lies inside their convex hull, so no gauge can prefer it.
        sizes = sizes.to(like.device)[:, None]
        diagonal = matrices.diagonal(dim1=1, dim2=2)
        padding = torch.arange(width, device=like.device) >= sizes
        diagonal.add_(padding * diagonal.sum(1, keepdim=True) / sizes)
    return matrices
