"""What every update rule has."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from torch import Tensor

from ...samples import Leading, Samples, row_norms
from .. import tolerances

if TYPE_CHECKING:
    from ..config import SolverConfig
    from .broyden import InverseEstimate


class Update(ABC):
    """The rule that turns one iterate into the next. Pass a subclass as `SolverConfig.solver`.

    Each solve makes its own instance, which may therefore remember earlier iterates. The loop
    around it calls f, decides when to stop, and attaches the gradient.

    Args:
        config: The settings of the solve.
        samples: How the state splits into independent samples.
        dtype: The state's dtype. `step` gets float32 in place of half precision.

    Attributes:
        config: As given.
        samples: As given, but the whole state as one sample where rows would be mostly padding.
        eps: The machine epsilon of `dtype`.
    """

    name: ClassVar[str]
    """What results and reports call the rule. It defaults to the class's name, never a parent's."""

    differentiable: ClassVar[bool] = False
    """Whether autograd may run through `step`. Otherwise the gradient is the implicit one."""

    accelerated: ClassVar[bool] = False
    """Whether the rule mixes earlier iterates, so that it can converge to a fixed point at which
    damped iteration is unstable. An audit judges a rule that does not the more strictly."""

    estimates_inverse: ClassVar[bool] = False
    """Whether `step` keeps `inverse` up to date, as `backward_mode="shine"` needs."""

    reengages: ClassVar[bool] = False
    """Whether a layer ends an unfinished solve with one plain step, under `config.reengage`."""

    keeps_samples_apart: ClassVar[bool] = True
    """Whether a sample's steps ignore its batch mates. It is trusted only of the built-in rules."""

    inverse: InverseEstimate | None = None
    """The estimate of (I - J)^-1 so far, for a rule that `estimates_inverse`."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "name" not in vars(cls):
            cls.name = cls.__name__

    def __init__(self, config: SolverConfig, samples: Samples, dtype: torch.dtype) -> None:
        self.config = config
        self.samples = Leading(samples.shape, 0) if samples.lopsided else samples
        self.eps = torch.finfo(dtype).eps

    @abstractmethod
    def step(self, z: Tensor, fz: Tensor, residual: Tensor) -> Tensor:
        """Return the next iterate, given z, f(z) and f(z) - z, without changing any of them.

        All four tensors have the state's shape, and the same dtype.
        """

    def take(self, rows: Tensor) -> Self:
        """Return a copy that goes on with these rows alone. Only built-in rules are asked."""
        part = copy.copy(self)
        part.samples = Leading(torch.Size((len(rows), *self.samples.shape[1:])), 1)
        return part


def algebra_dtype(residual_rows: Tensor) -> torch.dtype:
    """Return a dtype that holds the squares of these residuals, (samples, width), as they fall."""
    norms = row_norms(residual_rows)
    huge = norms > tolerances.LARGEST_FLOAT32_RESIDUAL
    tiny = (norms < tolerances.SMALLEST_FLOAT32_RESIDUAL) & (norms > 0)
    return norms.dtype if (huge | tiny).any() else residual_rows.dtype
