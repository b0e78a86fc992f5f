"""Broyden's method with limited memory, one secant model a sample."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.linalg import vecdot

from ...samples import Samples
from .. import tolerances
from .base import Update, algebra_dtype


@dataclass
class InverseEstimate:
    """A low-rank estimate of (I - J)^-1 for each sample: H = alpha I + sum_i u_i v_i^T.

    `u` and `v` are (samples, rank, width), in the rows that `samples` splits a state into.
    """

    alpha: float
    u: Tensor
    v: Tensor
    samples: Samples

    def times(self, rows: Tensor) -> Tensor:
        """Return H x for each x in `rows`, (samples, k, width)."""
        return torch.baddbmm(rows, rows @ self.v.mT, self.u, beta=self.alpha)

    def transposed_times(self, rows: Tensor) -> Tensor:
        """Return H^T x for each x in `rows`, (samples, k, width)."""
        return torch.baddbmm(rows, rows @ self.u.mT, self.v, beta=self.alpha)


class Broyden(Update):
    """Broyden's method: Newton steps z <- z + H r, with H learnt from the steps so far.

    After a step s that lowered the residual r by y,

        H <- H + (s - H y)(H^T s)^T / (s^T H y)

    H starts as alpha I, and again when it holds `history` updates. See Broyden, "A Class of
    Methods for Solving Nonlinear Simultaneous Equations", 1965.
    """

    name = "broyden"
    accelerated = True
    estimates_inverse = True

    _updates = 0
    _z: Tensor
    _r: Tensor

    def step(self, z: Tensor, fz: Tensor, residual: Tensor) -> Tensor:
        """Return z + H r, once H has learnt from the last step."""
        rows, r = self.samples.split(z), self.samples.split(residual)
        if self.inverse is None:
            shape = (2, len(r), self.config.history, r.shape[1])
            u, v = r.new_zeros(shape, dtype=algebra_dtype(r))
            self.inverse = InverseEstimate(self.config.alpha, u, v, self.samples)
            step = self.config.alpha * r
        else:
            step = self._secant_step(self.inverse, rows, r).to(r.dtype)
        self._z, self._r = rows, r
        return self.samples.join(rows + step)

    def take(self, rows: Tensor) -> Self:
        """Return a copy that goes on with these rows alone, and with what it has learnt of them."""
        part, inverse = super().take(rows), self.inverse
        assert inverse is not None
        part._z, part._r = self._z[rows], self._r[rows]
        part.inverse = InverseEstimate(
            inverse.alpha, inverse.u[rows], inverse.v[rows], part.samples
        )
        return part

    def _secant_step(self, inverse: InverseEstimate, z: Tensor, r: Tensor) -> Tensor:
        """Return H r, (samples, width), having updated H in place."""
        slot = self._updates % self.config.history
        if slot == 0:
            inverse.u.zero_()
        self._updates += 1
        s, r = (z - self._z).to(inverse.u.dtype), r.to(inverse.u.dtype)
        hy, hr = inverse.times(torch.stack((self._r - r, r), dim=1)).unbind(1)
        curvature = vecdot(s, hy).unsqueeze(1)
        # A curvature near zero, or below rounding, would throw the sample far away: fade it out.
        s_norm, hy_norm, z_norm = (x.norm(dim=1, keepdim=True) for x in (s, hy, z.to(s.dtype)))
        floor = s_norm * (tolerances.LEAST_SECANT_COSINE * hy_norm + self.eps / 2 * z_norm)
        gain = (curvature + floor * (floor / curvature)).reciprocal_().nan_to_num_(0, 0, 0)
        u = torch.sub(s, hy, out=inverse.u[:, slot])
        inverse.v[:, slot] = 0
        v = torch.mul(inverse.transposed_times(s[:, None])[:, 0], gain, out=inverse.v[:, slot])
        return torch.addcmul(hr, u, vecdot(v, r).unsqueeze(1))
