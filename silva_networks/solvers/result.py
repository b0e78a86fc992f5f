"""What a solve returns."""

import math
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from torch import Tensor

from .updates.broyden import InverseEstimate


class ConvergenceWarning(RuntimeWarning):
    """A solve diverged or went non-finite, or an implicit gradient is inexact."""


class Status(StrEnum):
    """How a solve ended. Each member's `remedy` says what to do about it."""

    CONVERGED = "converged"
    STALLED = "stalled"
    MAX_ITER = "max_iter"
    DIVERGED = "diverged"
    NON_FINITE = "non_finite"

    @property
    def remedy(self) -> str:
        return _REMEDIES[self]


_REMEDIES = {
    Status.CONVERGED: "Nothing to do.",
    Status.STALLED: "The state is as exact as its dtype allows. Raise tol, or use a wider dtype.",
    Status.MAX_ITER: "Raise max_iter, or try another alpha or solver.",
    Status.DIVERGED: "Lower alpha, or scale the transition down; it may have no fixed point.",
    Status.NON_FINITE: "Check the inputs and weights for NaN or Inf, and f for overflow.",
}


@dataclass
class SolverResult:
    """The state that a solve reached.

    `residuals[k]` is |f(z_k) - z_k| over the whole state, at the start of iteration k.
    `residual`, `converged`, `status` and `relative_residuals` (each sample's
    |f(z) - z| / |f(z)|) describe the returned `z`.
    """

    z: Tensor
    residuals: list[float]
    iterations: int
    converged: bool
    solver: str
    info: dict[str, Any] = field(default_factory=dict)
    states: list[Tensor] = field(default_factory=list)
    inverse_estimate: InverseEstimate | None = None
    status: Status = Status.CONVERGED
    residual: float = math.nan
    relative_residuals: Tensor | None = None
