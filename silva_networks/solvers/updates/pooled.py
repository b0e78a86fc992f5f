"""Anderson acceleration in which the samples of a batch learn from each other's steps."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor
from torch.linalg import vector_norm

from ...kernels import linear
from ...samples import Leading, Samples
from .. import tolerances
from .anderson import Anderson

if TYPE_CHECKING:
    from ..config import SolverConfig


class Pooled(Anderson):
    """Anderson's method on the whole batch, corrected along the slow directions that samples share.

    Samples that go through the same weights have much the same Jacobian. So the differences dR and
    dG of all of them fit one linear map M, by ridge regression, which gives the change of g that
    goes with a change of the residual. With Anderson's weights c, one set for the batch,

        z <- (g - dG c) - M (r - dR c)

    M is fitted after 4, 8, 16, ... steps. Each sample is still held to the tolerance by itself, but
    its path depends on its batch mates, and so does the state at which an unfinished solve ends.
    """

    name = "pooled"
    keeps_samples_apart = False

    def __init__(self, config: SolverConfig, samples: Samples, dtype: torch.dtype) -> None:
        super().__init__(config, Leading(samples.shape, 0), dtype)
        # Graphs have no entries in common, so they share only Anderson's weights.
        self._shares = isinstance(samples, Leading) and samples.count > 1 and config.history > 1
        self._width = samples.width
        self._factors: list[Tensor] = []

    def step(self, z: Tensor, fz: Tensor, residual: Tensor) -> Tensor:
        """Return Anderson's step, less M times the residual that it leaves."""
        taken = self._steps
        following = super().step(z, fz, residual)
        if self._shares and taken >= tolerances.FIRST_POOLED_FIT and taken.bit_count() == 1:
            self._fit(taken)
        if not self._factors:
            return following
        left = residual.reshape(1, -1).to(self._dr.dtype)
        if self._weights is not None:
            left = torch.addmm(left, self._weights, self._dr[0, :-1], alpha=-1)
        left = left.view(-1, self._width)
        for factor in self._factors:
            left = linear(left, factor)
        return (following - left.view(z.shape)).to(z.dtype)

    def _fit(self, taken: int) -> None:
        """Set `_factors`, the matrices that M applies in turn, from the latest differences."""
        dr, dg = self._latest_differences(taken)
        # Each difference counts alike, but for those that are mostly rounding or not finite.
        sizes = vector_norm(self._g.view(-1, self._width), dim=1).nan_to_num_(0, 0)
        noise = tolerances.POOLED_NOISE_IN_EPS * self.eps * sizes.median()
        lengths = vector_norm(dr, dim=1, keepdim=True).add_(noise)
        dr, dg = (dr / lengths).nan_to_num_(0, 0, 0), (dg / lengths).nan_to_num_(0, 0, 0)
        count, width = dr.shape
        # The regression is solved in the smaller of its two equivalent forms.
        gram = dr.T @ dr if count >= width else linear(dr, dr)
        gram.diagonal().add_(tolerances.POOLED_RIDGE * count / len(gram))
        inverse = torch.linalg.inv_ex(gram)[0]
        self._factors = [dg.T @ dr @ inverse] if count >= width else [dr, linear(dg.T, inverse.T)]

    def _latest_differences(self, taken: int) -> tuple[Tensor, Tensor]:
        """Return as many of dR and dG as a fit can afford, each (differences, width)."""
        depth = self._dg.shape[1]
        count = self._dg.shape[2] // self._width
        most = tolerances.MOST_POOLED_DIFFERENCES
        steps = min(depth, taken, max(1, most // count))
        slots, stride = [(taken - 1 - age) % depth for age in range(steps)], math.ceil(count / most)
        dr, dg = (
            torch.cat([ring[0, slot].view(count, -1)[::stride] for slot in slots])
            for ring in (self._dr, self._dg)
        )
        return dr, dg

    def take(self, rows: Tensor) -> Self:
        """Return a copy that goes on with these rows alone, with their history and the same M."""
        part = super().take(rows)
        part.samples = Leading(part.samples.shape, 0)
        return part

    def _rows_of(self, held: Tensor, rows: Tensor) -> Tensor:
        """Return the part of a tensor of the history that belongs to these rows."""
        if held is self._noise:
            return held * (len(rows) / self.samples.shape[0])
        by_row = held.reshape(*held.shape[:-1], -1, self._width)
        return by_row.index_select(-2, rows).flatten(-2)
