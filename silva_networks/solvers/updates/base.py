"""What every update rule has."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ...samples import Leading, Samples, row_norms

if TYPE_CHECKING:
    from ..config import SolverConfig


class Update(ABC):
    """One solve's update rule. `dtype` is the state's; steps run in float32 or better."""

    differentiable = False
    """Whether autograd may run through `step`. Otherwise the gradient is the implicit one."""

    def __init__(self, config: SolverConfig, samples: Samples, dtype: torch.dtype) -> None:
        self.config = config
        self.samples = Leading(samples.shape, 0) if samples.lopsided else samples
        self.eps = torch.finfo(dtype).eps

    @abstractmethod
    def step(self, z: Tensor, fz: Tensor, residual: Tensor) -> Tensor:
        """The next iterate, given z, f(z) and f(z) - z."""


def algebra_dtype(residual_rows: Tensor) -> torch.dtype:
    """A dtype in which the squares of these residuals survive until they have converged."""
    norms = row_norms(residual_rows)
    extreme = (norms > 1e12) | ((norms < 1e-8) & (norms > 0))
    return torch.float64 if extreme.any() else residual_rows.dtype
