"""The sense in which an eigenvalue is outermost, and how precisely that is wanted."""

from dataclasses import dataclass

import torch
from torch import Tensor

from . import tolerances


@dataclass(frozen=True)
class Gauge:
    """A real function of an eigenvalue lambda, whose largest value over a spectrum is wanted.

    Attributes:
        alpha: The damping in |1 - alpha + alpha lambda|, whose largest value is the damped
            spectral radius. None gives Re(lambda): if that reaches 1, no damping is stable.
        rtol: The relative error at which an estimate has converged.
        limit: The value that decides a verdict. An estimate is refined beyond `rtol` while its
            error bar straddles it.
        floor: Radii below this are held to the same absolute error as it is.
        coarse: Whether an error of a tenth of the distance to the limit, and to 1, will do too.
    """

    alpha: float | None = 1.0
    rtol: float = tolerances.DEFAULT_RTOL
    limit: float = 1.0
    floor: float = tolerances.RADIUS_FLOOR
    coarse: bool = False

    @property
    def slope(self) -> float:
        """How far the value can move for a unit move of lambda."""
        return 1.0 if self.alpha is None else self.alpha

    @property
    def risk_at_limit(self) -> float:
        """The most that an estimate below the limit may risk an eigenvalue beyond it."""
        return tolerances.COARSE_RISK_AT_LIMIT if self.coarse else tolerances.RISK_AT_LIMIT

    def __call__(self, eigenvalues: Tensor) -> Tensor:
        """Return the gauge's value at each of the complex `eigenvalues`."""
        if self.alpha is None:
            return eigenvalues.real
        return (1 - self.alpha + self.alpha * eigenvalues).abs()

    def nearest(self, eigenvalues: Tensor, level: Tensor) -> Tensor:
        """Return the point nearest to each eigenvalue at which the gauge equals `level`."""
        if self.alpha is None:
            return level + 1j * eigenvalues.imag
        angle = (1 - self.alpha + self.alpha * eigenvalues).angle()
        return (torch.polar(level, angle) - (1 - self.alpha)) / self.alpha

    def powered(self, degree: int) -> "Gauge":
        """Return the gauge that asks as much of the radius of the damped map's `degree`th power."""
        if self.coarse:
            limit = self.limit**degree
            return _CoarsePower(limit=limit, coarse=True, root=self, degree=degree)
        # Of the bar's two sides, the lower one grows more when the root is taken.
        rtol = tolerances.POWER_RTOL_SHARE * (1 - max(0.0, 1 - self.rtol) ** degree)
        return Gauge(1.0, rtol, self.limit**degree, self.floor**degree)

    def tolerance(self, value: Tensor) -> Tensor:
        """Return the error that counts as converged."""
        precise = self.rtol * value.abs().clamp(min=1.0 if self.alpha is None else self.floor)
        if not self.coarse:
            return precise
        margin = torch.minimum((value - self.limit).abs(), (value - 1).abs())
        return (tolerances.MARGIN_SHARE * margin).clamp(min=precise)

    def target(self, value: Tensor) -> Tensor:
        """Return the error to aim for: the tolerance, or less to decide against the limit."""
        decisive = tolerances.LIMIT_DISTANCE_SHARE * (value - self.limit).abs()
        return torch.minimum(self.tolerance(value), decisive)

    def lower_share(self, value: Tensor) -> Tensor:
        """Return how far an error bar reaches below a value, as a share of how far above."""
        return torch.ones_like(value)


@dataclass(frozen=True, kw_only=True)
class _CoarsePower(Gauge):
    """The radius of a power of the damped map, held to what `root` asks of the map's own.

    A wide bar round the radius becomes a lopsided one round its power.
    """

    root: Gauge
    degree: int

    def tolerance(self, value: Tensor) -> Tensor:
        radius = value ** (1 / self.degree)
        return self._rise(radius, self.root.tolerance(radius))

    def target(self, value: Tensor) -> Tensor:
        radius = value ** (1 / self.degree)
        return self._rise(radius, self.root.target(radius))

    def lower_share(self, value: Tensor) -> Tensor:
        radius = value ** (1 / self.degree)
        bar = self.root.target(radius)
        share = -self._rise(radius, -bar) / self._rise(radius, bar)
        # A bar that reaches down to zero cannot be wrong on that side.
        return torch.where((bar > 0) & (bar < radius), share, 1.0)

    def _rise(self, radius: Tensor, bar: Tensor) -> Tensor:
        """Return how far the power moves if the radius moves by nearly all of a bar."""
        return (radius + tolerances.POWER_RTOL_SHARE * bar) ** self.degree - radius**self.degree
