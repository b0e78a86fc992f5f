"""Anderson acceleration, one least-squares problem a sample."""

from typing import Self

import torch
from torch import Tensor

from .. import tolerances
from .base import Update, algebra_dtype
from .picard import damped_step

_MIXING_PERIOD = 2  # Every other step mixes. The first that does needs the noise measured.


class Anderson(Update):
    """Anderson acceleration: step to the mix of recent iterates that has the least residual.

        z <- g - dG c,  where c minimises |r - dR c| and g = z + alpha beta r

    dR and dG hold the last `history - 1` differences of r = f(z) - z and of g, in ring buffers of
    shape (samples, depth, width). The ridge is relative to each difference's own size, so it does
    not swamp small residuals. Every other step is the plain z <- g: that halves the algebra, takes
    no more steps, and stalls less often on rotating modes.

    See Anderson, "Iterative Procedures for Nonlinear Integral Equations", 1965; Walker and Ni,
    "Anderson Acceleration for Fixed-Point Iterations", 2011, for the form in differences; and
    Pratapa, Suryanarayana and Pask, "Anderson acceleration of the Jacobi iterative method", 2016,
    for plain steps between the mixed ones.
    """

    name = "anderson"
    accelerated = True
    reengages = True

    _steps = 0
    _r: Tensor
    _g: Tensor
    _weights: Tensor | None = None  # The c of the latest step, (samples, depth), if it mixed.

    def step(self, z: Tensor, fz: Tensor, residual: Tensor) -> Tensor:
        """Return a plain step and a mixed one in turn, after a first step that is plain."""
        config, split = self.config, self.samples.split
        depth = config.history - 1
        if depth == 0:
            return damped_step(z, fz, config.alpha)
        r, g = split(residual), split(damped_step(z, fz, config.alpha * config.beta))
        if self._steps == 0:
            self._start(r, depth)
            following = damped_step(z, fz, config.alpha)
        else:
            slot = (self._steps - 1) % depth
            torch.sub(r, self._r, out=self._dr_slots[slot])
            torch.sub(g, self._g, out=self._dg_slots[slot])
            if self._steps % tolerances.SIZE_REFRESH_STEPS == _MIXING_PERIOD:
                self._refresh_noise(g)
            mixing = self._steps % _MIXING_PERIOD == 0
            self._weights = None
            following = self.samples.join(self._mix(r, g) if mixing else g)
        self._r, self._g = r, g
        self._steps += 1
        return following

    def take(self, rows: Tensor) -> Self:
        """Return a copy that goes on with these rows alone, and with their history."""
        part = super().take(rows)
        if self._steps:
            held = (self._r, self._g, self._noise, self._dr, self._dg)
            part._r, part._g, part._noise, dr, dg = (self._rows_of(each, rows) for each in held)
            part._hold(dr, dg)
        return part

    def _rows_of(self, held: Tensor, rows: Tensor) -> Tensor:
        """Return the part of a tensor of the history that belongs to these rows."""
        return held.index_select(0, rows)

    def _start(self, r: Tensor, depth: int) -> None:
        """Allocate the ring buffers."""
        count, width = r.shape
        dtype = algebra_dtype(r)
        # The residual rides in a last row, so one product gives the Gram matrix and its right side.
        dr = r.new_zeros(count, depth + 1, width, dtype=dtype)
        self._hold(dr, r.new_zeros(count, depth, width, dtype=dtype))
        self._noise = dr.new_zeros(count, 1)
        least_ridge = tolerances.LEAST_RIDGE_IN_EPS * torch.finfo(dtype).eps
        self._ridge_factor = 1 + max(self.config.ridge, least_ridge)

    def _hold(self, dr: Tensor, dg: Tensor) -> None:
        """Keep these ring buffers, and the views of them that each step uses."""
        count, depth, _ = dg.shape
        self._dr, self._dg = dr, dg
        self._dr_slots, self._dg_slots = self._dr.unbind(1), self._dg.unbind(1)
        self._differences = dr[:, :-1].mT
        self._products = self._dr.new_empty(count, depth + 1, depth)
        self._gram, self._right = self._products[:, :-1], self._products[:, -1]
        self._diagonal = self._gram.diagonal(dim1=1, dim2=2)

    def _refresh_noise(self, g: Tensor) -> None:
        """Set the absolute ridge to the square of g's rounding, so that noise gets no weight."""
        size = torch.linalg.vector_norm(g, dim=1, keepdim=True, dtype=self._dr.dtype)
        least = torch.finfo(size.dtype).tiny * tolerances.LEAST_RIDGE_IN_TINY
        self._noise = (size * (self.eps / 2)).square_().add_(least)

    def _mix(self, r: Tensor, g: Tensor) -> Tensor:
        """Return g - dG c, (samples, width), with c from the regularised normal equations."""
        self._dr_slots[-1].copy_(r)
        torch.bmm(self._dr, self._differences, out=self._products)
        torch.add(self._noise, self._diagonal, alpha=self._ridge_factor, out=self._diagonal)
        weights = torch.linalg.solve_ex(self._gram, self._right)[0].nan_to_num_(0, 0, 0)
        # The solver's result is column-major, on which bmm falls back to a loop over samples.
        self._weights = weights.contiguous()
        count, depth, width = self._dg.shape
        if count >= tolerances.MANY_SAMPLES and depth * width < tolerances.LEAST_BLAS_PRODUCT:
            mixed = g.clone()
            for weight, dg in zip(weights.unsqueeze(2).unbind(1), self._dg_slots, strict=True):
                mixed.addcmul_(weight, dg, value=-1)
            return mixed
        correction = torch.bmm(self._weights.unsqueeze(1), self._dg).squeeze(1)
        return torch.sub(g, correction, out=correction).to(g.dtype)
