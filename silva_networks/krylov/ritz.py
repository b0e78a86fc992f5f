"""What one Arnoldi cycle shows: Ritz values, their error bars, and the space to restart from.

A small Ritz residual shows that an eigenvalue is there, not that none lies further out. For that
we use the polynomial P that Arnoldi applies: its roots are the current Ritz values and those that
restarts discarded, and |P(A) v| is the product of all subdiagonal entries of H. An eigenvalue mu
with unit left eigenvector w therefore satisfies

    |P(mu)| |w . v| <= product of the subdiagonal entries.

For a random unit start v, |w . v| >= risk / sqrt(n) but for a chance of about `risk`, however far
from normal A is. So no eigenvalue lies where |P| is large, and that gives the upper error bar.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from . import tolerances
from .dense import sensitivity
from .gauge import Gauge


@dataclass
class RestartHistory:
    """What the cycles before this one leave to it.

    Attributes:
        log_bound: log(sqrt(n) |P(A) v|) for their polynomial P, (samples,).
        roots: The roots of that P, which are the discarded Ritz values, (samples, discarded).
        restart_error: How far the restarts have moved A, as their kept spaces were not exactly
            invariant, (samples,).
    """

    log_bound: Tensor
    roots: Tensor
    restart_error: Tensor

    @classmethod
    def empty(cls, sizes: Tensor) -> "RestartHistory":
        """Return the history before the first cycle, P = 1, for samples of these sizes."""
        log_bound = sizes.double().log() / 2
        roots = torch.zeros(len(sizes), 0, dtype=torch.complex128, device="cpu")
        return cls(log_bound, roots, torch.zeros_like(log_bound))


class Judged(NamedTuple):
    """The samples whose search is done, their values, and how far each bar reaches either way."""

    rows: Tensor
    value: Tensor
    below: Tensor
    above: Tensor


class Ritz:
    """The eigenproblem of one cycle's H, solved on the CPU in float64.

    Args:
        hessenberg: H, (samples, size + 1, size).
        subdiagonal: The entries below its diagonal since the last restart, (samples, steps).
        history: What the earlier cycles left.
        precision: The relative error of a product with A.

    Attributes:
        values: The Ritz values theta, (samples, size).
        residuals: |A x - theta x| for each one's unit Ritz vector x, (samples, size).
    """

    def __init__(
        self, hessenberg: Tensor, subdiagonal: Tensor, history: RestartHistory, precision: float
    ) -> None:
        hessenberg = hessenberg.cpu().double()
        self._non_finite = ~hessenberg.isfinite().flatten(1).all(1)
        hessenberg = hessenberg.nan_to_num(0, 0, 0)
        self._matrix = hessenberg[:, :-1].contiguous()
        self.values, self._vectors = torch.linalg.eig(self._matrix)
        self.residuals = hessenberg[:, -1, -1:] * self._vectors[:, -1].abs()
        noise = tolerances.HESSENBERG_NOISE_FACTOR * precision * hessenberg.norm(dim=1).amax(1)
        # A closed space is as if A had been moved by its rounding error to continue it.
        least = noise[:, None] + tolerances.LEAST_SUBDIAGONAL
        subdiagonal = torch.maximum(subdiagonal.cpu().double(), least)
        self._history = history
        self._log_bound = history.log_bound + subdiagonal.log().sum(1)
        self._noise = noise + history.restart_error
        self._roots = torch.cat((history.roots, self.values), dim=1)

    def judge(self, gauge: Gauge, wanted: Tensor, final: bool) -> Judged:
        """Return the samples that are done, with their values and error bars.

        A sample is done when an eigenvalue lies within the gauge's target of its outermost Ritz
        value, and none is likely to lie further out. One that is not finite gets NaN and Inf.

        Args:
            gauge: Which eigenvalue is outermost, and how precisely it is wanted.
            wanted: Which samples to judge, (samples,) of bool.
            final: Whether the budget is spent. Each sample is then done, however wide its bar.
        """
        value, top, gap = self._witness(gauge)
        residual = self.residuals.gather(1, top[:, None])[:, 0]
        least_target = gauge.slope * self._noise + tolerances.LEAST_TARGET
        target = torch.maximum(gauge.target(value), least_target)
        forced = self._non_finite | final
        # The rest is costly, and cannot succeed while the residual alone exceeds the target.
        rows = (wanted & ((gap + gauge.slope * residual <= target) | forced)).nonzero().flatten()
        value, top, residual, forced = value[rows], top[rows], residual[rows], forced[rows]
        gap = gap[rows]
        if not len(rows):
            return Judged(rows, value, value, value)

        condition, noise = self._condition(rows, top), self._noise[rows]
        # H sees less of A's non-normality than the start vector's weight does; make up for it.
        weight = self._start_weight(rows, top, residual)
        unseen = (weight / (tolerances.WEIGHT_SLACK * condition)).clamp(min=1)
        gain = gauge.slope * condition
        rounding = self._displacement(gauge, rows, value, gain, noise * unseen)
        lower_share = gauge.lower_share(value)
        reserve = rounding / lower_share
        target = torch.maximum(target[rows] - reserve, reserve + tolerances.LEAST_TARGET)

        limit = (tolerances.FAR_LIMIT_FACTOR * value.abs() + 1).clamp(max=gauge.limit)
        levels = torch.stack((value + target, limit), 1)
        risk_at_bar, risk_at_limit = self._risks(gauge, rows, levels).T
        is_eigenvalue = gap + gain * residual <= lower_share * target
        is_eigenvalue |= (gap == 0) & (residual <= noise)
        none_past_bar = risk_at_bar <= tolerances.RISK_AT_BAR
        none_past_limit = (risk_at_limit <= gauge.risk_at_limit) | (value + target >= limit)
        done = (is_eigenvalue & none_past_bar & none_past_limit) | forced

        rows, value = rows[done], value[done]
        above = self._upper_bar(gauge, rows, value, target[done], none_past_bar[done])
        below = gap[done] + self._displacement(gauge, rows, value, gain[done], residual[done])
        lost = self._non_finite[rows]
        below, above = ((x + rounding[done]).masked_fill(lost, math.inf) for x in (below, above))
        return Judged(rows, value.masked_fill(lost, math.nan), below, above)

    def _witness(self, gauge: Gauge) -> tuple[Tensor, Tensor, Tensor]:
        """Return each sample's outermost value, the Ritz value that vouches for it, and their gap.

        That is the outermost one itself. A coarse bar has room for one a little further in whose
        residual is smaller, as at the crowded edge of a large spectrum there mostly is.
        """
        levels = gauge(self.values)
        value, witness = levels.max(1)
        if gauge.coarse:
            witness = (levels - gauge.slope * self.residuals).argmax(1)
        return value, witness, value - levels.gather(1, witness[:, None])[:, 0]

    def outermost(self, gauge: Gauge, count: int) -> Tensor:
        """Return which Ritz values are among the `count` outermost, one for each conjugate pair."""
        levels = gauge(self.values)
        least = levels.topk(min(count, levels.shape[1])).values[:, -1:]
        is_upper: Tensor = self.values.imag >= 0
        return (levels >= least) & is_upper

    def sum_of(self, chosen: Tensor) -> Tensor:
        """Return the complex sum of the `chosen` Ritz vectors, (samples, size)."""
        total: Tensor = (self._vectors * chosen[:, None]).sum(2)
        return total

    def weights_in(self, coordinates: Tensor, rows: Tensor) -> Tensor:
        """Return how much of each Ritz vector of `rows` these vectors hold, (rows, size)."""
        vectors = self._vectors[rows]
        weights: Tensor = torch.linalg.solve_ex(vectors, coordinates[..., None].to(vectors))[0]
        return weights[..., 0]

    def _condition(self, rows: Tensor, top: Tensor) -> Tensor:
        """Return the condition number in H of each of `rows`' Ritz value number `top`.

        It is the norm of that value's row in the inverse of H's unit eigenvectors.
        """
        vectors = self._vectors[rows]
        unit = torch.nn.functional.one_hot(top, vectors.shape[1]).to(vectors.dtype)
        left = torch.linalg.solve_ex(vectors.mT, unit[..., None])[0]
        norms: Tensor = torch.linalg.vector_norm(left, dim=(1, 2))
        return norms.nan_to_num(tolerances.DEFECTIVE_CONDITION, tolerances.DEFECTIVE_CONDITION)

    def _start_weight(self, rows: Tensor, top: Tensor, residual: Tensor) -> Tensor:
        """Return sqrt(n) times a Ritz vector's coefficient in the start vector.

        That is about the value's condition number in A. The coefficient is
        |P(A) v| / (|P'(theta)| r). Once the residual r has vanished it is unknown, and given as 0.
        """
        gaps = (self.values[rows].gather(1, top[:, None]) - self._roots[rows]).abs()
        log_derivative: Tensor = gaps.masked_fill(gaps == 0, 1).log().sum(1)
        weight = (self._log_bound[rows] - log_derivative).exp() / residual
        return torch.where(residual > tolerances.LEAST_RITZ_RESIDUAL, weight, 0)

    def _displacement(
        self, gauge: Gauge, rows: Tensor, value: Tensor, gain: Tensor, size: Tensor
    ) -> Tensor:
        """Return how far `value` can move when A moves by `size`.

        To first order that is `gain * size`, which overstates it near a defective eigenvalue.
        """
        moved = gain * size
        doubtful = (moved > gauge.tolerance(value)) & (gain > tolerances.STEEP_CONDITION)
        steep = doubtful.nonzero().flatten()
        if len(steep):
            tried = sensitivity(
                self._matrix[rows[steep]], size[steep, None, None], gauge, value[steep]
            )
            moved[steep] = torch.minimum(moved[steep], tolerances.PROJECTION_MARGIN * tried)
        return moved

    def _risks(self, gauge: Gauge, rows: Tensor, levels: Tensor) -> Tensor:
        """Return the chance that an eigenvalue beyond each of `levels`, (rows, k), went unseen.

        It is sqrt(n) |P(A) v| over the least |P| on the level's contour. |P| is least beside one
        of its roots, so it is tried beside each Ritz value.
        """
        risks = torch.empty_like(levels)
        per_row = levels.shape[1] * self.values.shape[1] * self._roots.shape[1]
        block = max(1, tolerances.CACHE_ELEMENTS // per_row)
        for start in range(0, len(rows), block):
            part = slice(start, start + block)
            points = gauge.nearest(self.values[rows[part], None], levels[part, :, None])[..., None]
            roots = self._roots[rows[part], None, None]
            real, imaginary = points.real - roots.real, points.imag - roots.imag
            log_least = real.square_().addcmul_(imaginary, imaginary).log_().sum(3).amin(2) / 2
            risks[part] = (self._log_bound[rows[part], None] - log_least).exp()
        return risks

    def _upper_bar(
        self, gauge: Gauge, rows: Tensor, value: Tensor, target: Tensor, holds: Tensor
    ) -> Tensor:
        """Return how far above `value` an eigenvalue may lie: at most `target` where it `holds`."""
        bar = torch.empty_like(target)
        narrower = target[holds, None] * tolerances.NARROWER_BARS
        bar[holds] = self._shortest_bar(gauge, rows[holds], value[holds], narrower)
        if not holds.all():
            wider = (1 + value[~holds, None].abs()) * tolerances.WIDER_BARS
            bar[~holds] = self._shortest_bar(gauge, rows[~holds], value[~holds], wider)
        return bar

    def _shortest_bar(self, gauge: Gauge, rows: Tensor, value: Tensor, bars: Tensor) -> Tensor:
        """Return the last of the falling `bars`, (rows, k), down to which all hold; or Inf."""
        holds = self._risks(gauge, rows, value[:, None] + bars) <= tolerances.RISK_AT_BAR
        return bars.masked_fill(~holds.cummin(1).values, math.inf).amin(1)

    def restart(
        self, gauges: Sequence[Gauge], wanted: Tensor, rows: Tensor, kept: int
    ) -> tuple[Tensor, RestartHistory]:
        """Return the space to restart from, and the history for the next cycle.

        The space is that of the `kept` outermost Ritz vectors, as a real orthonormal basis in the
        coordinates of H, (rows, size, kept).

        Args:
            gauges: The senses of "outermost". A Ritz value ranks by the one that favours it most.
            wanted: Which gauges each sample still needs, (gauges, samples) of bool.
            rows: The indices of the samples that go on.
            kept: An even number, so that conjugate pairs can stay together.
        """
        values, vectors, matrix = self.values[rows], self._vectors[rows], self._matrix[rows]
        depth = torch.full(values.shape, math.inf, dtype=torch.float64, device="cpu")
        for gauge, needed in zip(gauges, wanted[:, rows], strict=True):
            level = gauge(values)
            below_top = (level.amax(1, keepdim=True) - level) / gauge.slope
            depth = torch.where(needed[:, None], torch.minimum(depth, below_top), depth)
        order = depth.argsort(dim=1, stable=True)
        sign = values.imag.sign().gather(1, order)
        # A cut through a conjugate pair leaves an odd number of real values: take one more.
        cut = (sign[:, :kept].sum(1) != 0).nonzero().flatten()
        spare = kept + (sign[cut, kept:] == 0).int().argmax(1)
        order[cut, kept - 1], order[cut, spare] = order[cut, spare], order[cut, kept - 1]
        chosen = order[:, None, :kept]
        picked = vectors.take_along_dim(chosen, dim=2)
        # A conjugate pair spans the same space as its real and imaginary parts.
        lower = values.imag[:, None].take_along_dim(chosen, dim=2) < 0
        q = torch.linalg.qr(torch.where(lower, picked.imag, picked.real))[0]
        image = matrix @ q
        error = (image - q @ (q.mT @ image)).norm(dim=(1, 2)) + self._history.restart_error[rows]
        roots = torch.cat((self._history.roots[rows], values.gather(1, order[:, kept:])), dim=1)
        return q, RestartHistory(self._log_bound[rows], roots, error)
