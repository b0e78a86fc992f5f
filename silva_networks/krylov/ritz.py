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

import torch
from torch import Tensor

from .dense import sensitivity
from .gauge import Gauge

_RISK = 0.1
"""Of the error bar. The inequality is slack, so misses are far rarer than this."""
_RISK_AT_LIMIT = 1e-3
"""Of an eigenvalue beyond the gauge's limit, when the estimate is below it."""
_MARGIN = 3
"""H is less sensitive to rounding than the A that it was projected from."""
_BLOCK = 2**17
_FINER = 4.0 ** -torch.arange(3, dtype=torch.float64, device="cpu")
_COARSER = 2.0 ** -torch.arange(-4, 30, 0.5, dtype=torch.float64, device="cpu")


@dataclass
class Record:
    """What earlier cycles leave: log(sqrt(n) |P(A) v|), P's discarded roots, and lost accuracy."""

    log_reach: Tensor
    roots: Tensor
    defect: Tensor | float = 0.0


class Ritz:
    """The eigenproblem of one cycle's H, solved on the CPU in float64."""

    def __init__(self, hessenberg: Tensor, below: Tensor, past: Record, precision: float) -> None:
        hessenberg = hessenberg.cpu().double()
        self.broken = ~hessenberg.isfinite().flatten(1).all(1)
        hessenberg = hessenberg.nan_to_num(0, 0, 0)
        self.matrix = hessenberg[:, :-1].contiguous()
        self.values, self.vectors = torch.linalg.eig(self.matrix)
        self.residuals = hessenberg[:, -1, -1:] * self.vectors[:, -1].abs()
        self.noise = 2 * precision * hessenberg.norm(dim=1).amax(1)
        # A closed space is as if A had been moved by its rounding error to continue it.
        steps = torch.maximum(below.cpu().double(), self.noise[:, None] + 1e-30)
        self.past, self.log_reach = past, past.log_reach + steps.log().sum(1)
        self.noise = self.noise + past.defect
        self.roots = torch.cat((past.roots, self.values), dim=1)

    def judge(self, gauge: Gauge, wanted: Tensor, final: bool) -> tuple[Tensor, Tensor, Tensor]:
        """The `wanted` samples that are done, with their values and errors."""
        value, top = gauge(self.values).max(1)
        residual = self.residuals.gather(1, top[:, None])[:, 0]
        target = torch.maximum(gauge.target(value), gauge.slope * self.noise + 1e-14)
        forced = self.broken | final
        rows = (wanted & ((gauge.slope * residual <= target) | forced)).nonzero().flatten()
        value, top, residual, forced = value[rows], top[rows], residual[rows], forced[rows]
        if not len(rows):
            return rows, value, value
        condition, noise = self._condition(rows, top), self.noise[rows]
        # H sees less of A's non-normality than the start vector's weight does; make up for it.
        unseen = (self._weight(rows, top, residual) / (4 * condition)).clamp(min=1)
        reach = gauge.slope * condition
        rounding = self._moved(gauge, rows, value, reach, noise * unseen)
        target = torch.maximum(target[rows] - rounding, rounding + 1e-14)
        limit = (2 * value.abs() + 1).clamp(max=gauge.limit)
        at_bar, at_limit = self._risks(gauge, rows, torch.stack((value + target, limit), 1)).T
        is_there = (reach * residual <= target) | (residual <= noise)
        is_last = (at_bar <= _RISK) & ((at_limit <= _RISK_AT_LIMIT) | (value + target >= limit))
        done = (is_there & is_last) | forced
        rows, value, met = rows[done], value[done], at_bar[done] <= _RISK
        above = target[done]
        above[met] = self._headroom(gauge, rows[met], value[met], above[met, None] * _FINER)
        if not met.all():
            distances = (1 + value[~met, None].abs()) * _COARSER
            above[~met] = self._headroom(gauge, rows[~met], value[~met], distances)
        below = self._moved(gauge, rows, value, reach[done], residual[done])
        error = torch.maximum(below, above) + rounding[done]
        broken = self.broken[rows]
        return rows, value.masked_fill(broken, math.nan), error.masked_fill(broken, math.inf)

    def _condition(self, rows: Tensor, top: Tensor) -> Tensor:
        """The condition number of one Ritz value: the norm of its row of the inverse basis."""
        vectors = self.vectors[rows]
        unit = torch.nn.functional.one_hot(top, vectors.shape[1]).to(vectors.dtype)
        left = torch.linalg.solve_ex(vectors.mT, unit[..., None])[0]
        norms: Tensor = torch.linalg.vector_norm(left, dim=(1, 2))
        return norms.nan_to_num(1e30, 1e30)

    def _weight(self, rows: Tensor, top: Tensor, residual: Tensor) -> Tensor:
        """sqrt(n) times a Ritz vector's coefficient in the start: about its condition number in A.

        It is |P(A) v| / (|P'(theta)| r), which cannot be had once the residual r has vanished.
        """
        gaps = (self.values[rows].gather(1, top[:, None]) - self.roots[rows]).abs()
        slope: Tensor = gaps.masked_fill(gaps == 0, 1).log().sum(1)
        return torch.where(residual > 1e-13, (self.log_reach[rows] - slope).exp() / residual, 0)

    def _moved(
        self, gauge: Gauge, rows: Tensor, value: Tensor, reach: Tensor, size: Tensor
    ) -> Tensor:
        """The effect of moving A by `size`. First order overstates it near a defective value."""
        moved = reach * size
        steep = ((moved > gauge.tolerance(value)) & (reach > 100)).nonzero().flatten()
        if len(steep):
            tried = sensitivity(
                self.matrix[rows[steep]], size[steep, None, None], gauge, value[steep]
            )
            moved[steep] = torch.minimum(moved[steep], _MARGIN * tried)
        return moved

    def _risks(self, gauge: Gauge, rows: Tensor, levels: Tensor) -> Tensor:
        """The chance that an eigenvalue beyond each of (rows, k) `levels` has gone unseen.

        On a contour, |P| is least beside one of its roots, so it is tried beside each Ritz value.
        """
        risks = torch.empty_like(levels)
        block = max(1, _BLOCK // (levels.shape[1] * self.values.shape[1] * self.roots.shape[1]))
        for start in range(0, len(rows), block):
            part = slice(start, start + block)
            points = gauge.nearest(self.values[rows[part], None], levels[part, :, None])[..., None]
            roots = self.roots[rows[part], None, None]
            across, up = points.real - roots.real, points.imag - roots.imag
            heights = across.square_().addcmul_(up, up).log_().sum(3).amin(2) / 2
            risks[part] = (self.log_reach[rows[part], None] - heights).exp()
        return risks

    def _headroom(self, gauge: Gauge, rows: Tensor, value: Tensor, distances: Tensor) -> Tensor:
        """The last of the falling `distances` above `value` down to which every risk is small."""
        excluded = (self._risks(gauge, rows, value[:, None] + distances) <= _RISK).cummin(1).values
        return distances.masked_fill(~excluded, math.inf).amin(1)

    def restart(
        self, gauges: Sequence[Gauge], wanted: Tensor, rows: Tensor, kept: int
    ) -> tuple[Tensor, Record]:
        """A real orthonormal basis of the `kept` outermost Ritz vectors, (rows, size, kept)."""
        values, vectors, matrix = self.values[rows], self.vectors[rows], self.matrix[rows]
        depth = torch.full(values.shape, math.inf, dtype=torch.float64, device="cpu")
        for gauge, needed in zip(gauges, wanted[:, rows], strict=True):
            level = gauge(values)
            own = (level.amax(1, keepdim=True) - level) / gauge.slope
            depth = torch.where(needed[:, None], torch.minimum(depth, own), depth)
        order = depth.argsort(dim=1, stable=True)
        sign = values.imag.sign().gather(1, order)
        # A cut through a conjugate pair leaves an odd number of real values: take one more.
        cut = (sign[:, :kept].sum(1) != 0).nonzero().flatten()
        spare = kept + (sign[cut, kept:] == 0).int().argmax(1)
        order[cut, kept - 1], order[cut, spare] = order[cut, spare], order[cut, kept - 1]
        chosen = order[:, None, :kept]
        picked = vectors.take_along_dim(chosen, dim=2)
        lower = values.imag[:, None].take_along_dim(chosen, dim=2) < 0
        q = torch.linalg.qr(torch.where(lower, picked.imag, picked.real))[0]
        image = matrix @ q
        defect = (image - q @ (q.mT @ image)).norm(dim=(1, 2))
        if isinstance(self.past.defect, Tensor):
            defect = defect + self.past.defect[rows]
        roots = torch.cat((self.past.roots[rows], values.gather(1, order[:, kept:])), dim=1)
        return q, Record(self.log_reach[rows], roots, defect)
