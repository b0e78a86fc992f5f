"""The sense in which an eigenvalue is outermost, and how precisely that is wanted."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Gauge:
    """|1 - alpha + alpha lambda|, the damped radius; or Re(lambda), with `alpha=None`.

    An estimate is refined until its error is within `rtol`, and further while its error bar
    straddles `limit`.
    """

    alpha: float | None = 1.0
    rtol: float = 1e-3
    limit: float = 1.0
    floor: float = 0.05
    """Values below this are held to the same absolute error as it is."""

    @property
    def slope(self) -> float:
        """How far the value can move for a unit move of lambda."""
        return 1.0 if self.alpha is None else self.alpha

    def __call__(self, eigenvalues: Tensor) -> Tensor:
        if self.alpha is None:
            return eigenvalues.real
        return (1 - self.alpha + self.alpha * eigenvalues).abs()

    def nearest(self, eigenvalues: Tensor, level: Tensor) -> Tensor:
        """The point nearest to each eigenvalue at which the gauge equals `level`."""
        if self.alpha is None:
            return level + 1j * eigenvalues.imag
        angle = (1 - self.alpha + self.alpha * eigenvalues).angle()
        return (torch.polar(level, angle) - (1 - self.alpha)) / self.alpha

    def powered(self, degree: int) -> "Gauge":
        """The gauge that asks as much of the radius of ((1 - alpha) I + alpha A)^degree."""
        return Gauge(1.0, 0.98 * degree * self.rtol, self.limit**degree, self.floor**degree)

    def tolerance(self, value: Tensor) -> Tensor:
        """The error that counts as converged."""
        return self.rtol * value.abs().clamp(min=1.0 if self.alpha is None else self.floor)

    def target(self, value: Tensor) -> Tensor:
        """The error to aim for: the tolerance, or less where that would not decide the limit."""
        return torch.minimum(self.tolerance(value), (value - self.limit).abs() / 2)
