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
from .dense import dense_extent, form_matrices, without_one_way_links
from .drift import Parts, least_with_drift, positions_by_axis
from .eigen import Outermost, outermost, random_rows
from .gauge import Gauge
from .groups import Group, by_rows, sample_groups
from .powers import Power, ceiling, damped
from .tolerances import MEMORY


@dataclass
class Extents:
    """How far each sample's spectrum extends by each gauge. The tensors are on the CPU.

    Attributes:
        value: The gauge's largest value, (gauges, samples) in float64. It is NaN for a sample that
            was not chosen, or whose products are not finite.
        error: How far the true value may lie on either side, rounding included.
        converged: Whether that error is within the gauge's tolerance.
        travels: Whether the bar was lengthened as disturbances travel. Ritz values then need not be
            eigenvalues, however small their residuals.
        eigenvalues: By sample, for a few of the outermost: estimates of the eigenvalues, and their
            Ritz residuals (zero where the matrix was formed).
        methods: Which of "arnoldi" and "squaring" ran.
    """

    value: Tensor
    error: Tensor
    converged: Tensor
    travels: Tensor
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
    outer_only: bool = False,
    memory: int = MEMORY,
    seed: int = 0,
    coarse: bool = False,
    alone: Callable[[Tensor], Operator | None] | None = None,
    parts: Parts | None = lambda state: [state],
) -> Extents:
    """Return each gauge's largest value over the eigenvalues of each sample's block of a map.

    A narrow sample's matrix is formed (dense.py). A wide one's is searched by Arnoldi (eigen.py),
    and formed after all if the search does not settle and the width allows. A search's bar is
    lengthened below where disturbances travel (drift.py), and cut short above where it would leave
    the verdict open (powers.py). The value is then the middle of that bar, unless that would take
    it below the limit.

    Args:
        product: A linear map of states, which does not mix the samples.
        like: A tensor with the state's shape, dtype and device.
        samples: How the state splits into samples.
        gauges: What to measure, and how precisely.
        precision: The relative error of `product`.
        only: The indices of the samples to measure; all by default.
        detail: How many samples of each group, outermost by the first gauge, keep eigenvalues.
        also: Further samples that keep theirs, if any do.
        outer_only: Whether their outermost few eigenvalues will do, which allows a quicker search.
        memory: About how many bytes a group of samples may take.
        seed: The seed of the random start.
        coarse: Whether a sample of over 10,000 elements is held only to a `Gauge.coarse` bar.
        alone: Given the indices of some samples, returns the map of just their rows, if it can.
        parts: Unpacks a state, to show the axes along which disturbances may travel. `None` is for
            a symmetric map, under which they cannot.
    """
    blank = torch.full((len(gauges), samples.count), math.nan, dtype=torch.float64, device="cpu")
    result = Extents(blank, torch.full_like(blank, math.inf), blank.isfinite(), blank.isfinite())
    estimator = _Estimator(
        product, like, samples, gauges, precision, detail, also, memory, seed, alone, parts, result
    )
    chosen = torch.arange(samples.count, device="cpu") if only is None else only.cpu()
    is_coarse = (samples.sizes[chosen] > tolerances.COARSE_WIDTH) & coarse
    if is_coarse.any():
        coarse_gauges = [replace(gauge, coarse=True) for gauge in gauges]
        is_open = replace(estimator, gauges=coarse_gauges).measure_coarsely(chosen[is_coarse])
        is_coarse &= ~is_open[chosen]
    estimator.measure(chosen[~is_coarse], needs_all_eigenvalues=detail > 0 and not outer_only)
    return result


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
    parts: Parts | None
    result: Extents

    def __post_init__(self) -> None:
        self.work = torch.promote_types(self.like.dtype, torch.float32)
        self.sizes = self.samples.sizes
        # How low a searched value may really be, because disturbances travel; NaN if it was formed.
        self.least = torch.full_like(self.result.value, math.nan)
        has_one_radius = len(self.gauges) == 1 and self.gauges[0].alpha is not None
        self.allows_power = has_one_radius and self.like.dtype.itemsize >= torch.float32.itemsize

    def measure(self, chosen: Tensor, needs_all_eigenvalues: bool) -> None:
        """Measure these samples by the cheapest method that meets the gauges' tolerances."""
        result, sizes = self.result, self.sizes
        degree = tolerances.POWER_DEGREE if self.allows_power and not needs_all_eigenvalues else 1
        formed = sizes[chosen] <= tolerances.FORMED_WIDTH[degree]
        self.search(chosen[~formed], partial(_full_schedule, degree))
        if degree > 1:
            # A power can overflow, or drown in rounding, where the map itself does not. It also
            # needs more products for a crowded edge, which matters where no matrix can be formed.
            # No search settles where disturbances travel.
            drowned = tolerances.DROWNED_POWER_IN_FLOORS * self.gauges[0].floor
            can_be_formed = (result.value[0] > drowned) & (sizes <= tolerances.FALLBACK_WIDTH)
            travels = self.least[0] < result.value[0] - result.error[0]
            lost = ~self.converged()[0] & ~can_be_formed
            lost &= ~(travels & self._is_clear_of_the_limit()[0])
            self.search(chosen[~formed & lost[chosen]], partial(_full_schedule, 1))
        unsettled = (~self.converged() & result.value.isfinite()).any(0)
        fall_back = unsettled & (sizes <= tolerances.FALLBACK_WIDTH)
        self.form(chosen[formed | fall_back[chosen]])
        self.finish(chosen)

    def measure_coarsely(self, chosen: Tensor) -> Tensor:
        """Measure these wide samples by a short search, and by a full one where that fell short.

        Return which samples only their drift leaves undecided, (samples,). A precise search may
        show that they have none.
        """
        # Damping brings the eigenvalues together, and a power would then waste most products.
        degree = tolerances.COARSE_DEGREE if self.allows_power and self.gauges[0].alpha == 1 else 1
        stride = tolerances.COARSE_STRIDE // degree
        short = _Schedule(degree, tolerances.COARSE_CAPACITY, stride, tolerances.COARSE_PRODUCTS)
        self.search(chosen, lambda width: short)
        is_open = ~(self.converged() & self._is_clear_of_the_limit()).all(0)
        self.search(chosen[is_open[chosen]], partial(_full_schedule, 1))
        was_clear = self._is_clear_of_the_limit()
        self.finish(chosen)
        return (was_clear & ~self._is_clear_of_the_limit()).any(0)

    def finish(self, chosen: Tensor) -> None:
        """Move the ends of these samples' bars for drift, and to a ceiling where one is found."""
        result = self.result
        for g, gauge in enumerate(self.gauges):
            value, error = result.value[g], result.error[g]
            lower, upper = torch.fmin(value - error, self.least[g]), value + error
            is_moved = lower < value - error
            result.travels[g, chosen] = is_moved[chosen]
            if gauge.alpha is not None:
                # A narrow bar straddles the limit only because the radius is that near it.
                is_wide = (error > gauge.tolerance(value)) & (value < gauge.limit)
                bounds = self._ceilings(chosen[(is_wide & (upper >= gauge.limit))[chosen]], gauge)
                is_moved |= bounds.isfinite()
                lower, upper = lower.clamp(min=0), torch.minimum(upper, bounds)
            is_moved &= upper.isfinite() & (lower <= upper)
            middle = (upper + lower) / 2
            # Whoever reads the value alone must not take an open verdict for a stable one.
            stays = (middle < gauge.limit) & (value >= gauge.limit)
            centre = torch.where(stays, value, middle)
            value[is_moved], error[is_moved] = centre[is_moved], (centre - lower)[is_moved]
        result.converged[:, chosen] = self.converged()[:, chosen]

    def _is_clear_of_the_limit(self) -> Tensor:
        limits = torch.tensor([gauge.limit for gauge in self.gauges], device="cpu")[:, None]
        return (self.result.value - limits).abs() > self.result.error

    def _ceilings(self, index: Tensor, gauge: Gauge) -> Tensor:
        """Return for these samples a bound on the radius that is below the limit; else Inf."""
        bounds = torch.full_like(self.result.value[0], math.inf)
        for members, operator, rows, _ in self._groups(
            index, lambda n: tolerances.POWER_COPIES * n
        ):
            sizes = self.sizes[members]
            # Another start than the search's, so that the same mode cannot be faint in both.
            start = random_rows(sizes, rows, torch.Generator().manual_seed(self.seed ^ 1))
            step = damped(operator, gauge.slope)
            bounds[members] = ceiling(step, start, sizes, self.precision, gauge.limit)
        return bounds

    def converged(self) -> Tensor:
        """Return which values so far are within their tolerance, (gauges, samples)."""
        pairs = zip(self.gauges, self.result.value, strict=True)
        return self.result.error <= torch.stack([gauge.tolerance(value) for gauge, value in pairs])

    def search(self, index: Tensor, schedule_at: Callable[[int], _Schedule]) -> None:
        """Measure these samples by Arnoldi, on the schedule for the width of each group."""

        def elements(width: int) -> int:
            return int(tolerances.BASIS_COPIES * self._capacity(width, schedule_at(width)) * width)

        for group in self._groups(index, elements):
            self._search_group(group, schedule_at(group.rows.shape[1]))

    def _search_group(self, group: Group, schedule: _Schedule) -> None:
        result, degree, gauges, members = self.result, schedule.degree, self.gauges, group.members
        searched = outermost(
            group.operator,
            self.sizes[members],
            group.rows,
            gauges,
            power=Power(degree, gauges[0].slope),
            capacity=self._capacity(group.rows.shape[1], schedule),
            stride=schedule.stride,
            budget=schedule.products,
            precision=self.precision,
            generator=torch.Generator().manual_seed(self.seed),
            narrowed=lambda active: self.alone(members[active]) if self.alone else None,
            keeps_eigenvalues=self.detail > 0,
        )
        value = searched.value
        rounding = self._unseen_rounding(group.operator, group.rows, value)
        if degree > 1:
            allowed = tolerances.POWER_ROUNDING_SHARE * gauges[0].tolerance(value)
            value = value.masked_fill(rounding > allowed, math.nan)
        error = torch.maximum(searched.error, rounding)
        least = self._least_with_drift(group, searched, error)
        # An earlier search's bar stands if this one only encloses it.
        is_new = ~((value - result.value[:, members]).abs() + result.error[:, members] < error)
        for kept, new in ((result.value, value), (result.error, error), (self.least, least)):
            kept[:, members] = torch.where(is_new, new, kept[:, members])
        result.methods.add("arnoldi")
        for i in self._detailed(members):
            result.eigenvalues[int(members[i])] = searched.ritz_values[i], searched.residuals[i]

    def _least_with_drift(self, group: Group, searched: Outermost, error: Tensor) -> Tensor:
        """Return how low the true values may be if disturbances travel, (gauges, samples).

        A travelling disturbance seldom passes for an eigenvector to three digits, so a value that
        has an eigenvalue so near it gets NaN, however far its bar reaches above.
        """
        value = searched.value
        least = torch.full_like(value, math.nan)
        sizes = value.abs().clamp(min=tolerances.RADIUS_FLOOR)
        is_loose = searched.below > tolerances.DEFAULT_RTOL * sizes
        if self.parts is None or not is_loose.any():
            return least
        axes = [group.split(positions) for positions in positions_by_axis(self.like, self.parts)]
        for g, gauge in enumerate(self.gauges):
            if is_loose[g].any():
                halves = searched.directions[g]
                least[g] = least_with_drift(
                    group.operator, gauge, value[g], error[g], halves, axes, self.precision
                )
        return least.masked_fill(~is_loose, math.nan)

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
        self.least[:, index] = math.nan
        for group, operator, rows, _ in self._groups(
            index, lambda n: tolerances.MATRIX_COPIES * n * n
        ):
            matrices = form_matrices(operator, rows, self.sizes[group])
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
                matrix = without_one_way_links(matrices[i : i + 1, :n, :n].cpu())[0]
                values = torch.linalg.eigvals(matrix.double())
                result.eigenvalues[int(group[i])] = values, torch.zeros(n, device="cpu")

    def _groups(self, index: Tensor, elements: Callable[[int], int]) -> Iterator[Group]:
        """Yield groups of these samples that fit in memory.

        `elements(width)` is how many numbers the method keeps for one sample of that width.
        """
        for members in sample_groups(
            self.sizes, index, lambda n: elements(n) * self.work.itemsize, self.memory
        ):
            yield self._group(members)

    def _group(self, members: Tensor) -> Group:
        """Return these samples' group: alone if they are few, or else with zeros for the rest."""
        samples, width = self.samples, int(self.sizes[members].max())
        rows = self.like.new_empty((), dtype=self.work).expand(len(members), width)
        on_device = members.to(self.like.device)
        is_small = len(members) <= tolerances.GROUP_SHARE * samples.count
        if is_small and self.alone and (alone := self.alone(members)):
            return Group(members, alone, rows, lambda state: samples.split(state)[on_device])
        layout = samples if len(members) == samples.count else samples.take(on_device)
        return Group(members, by_rows(self.product, layout, self.like.dtype), rows, layout.split)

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
