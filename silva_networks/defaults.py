"""What a point gets when it is built with no solver argument: a solver, and a contractive start.

No solver alone would do. A LayerNorm scales up whatever reaches it, so at PyTorch's initialisation
the branches are as strong as the stimulus, and many transitions have no stable fixed point.

So a LayerNorm that the point builds starts with a gain of 0.2, the encoder before it with 4 times
the usual weights, and the branches with a quarter of them. The image preset's first linear branch
starts so that it cancels the channel mean, which new attention adds. Modules that the user passes
in are left as they are.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import nn

from . import tolerances
from .solvers import SolverConfig


@dataclass(frozen=True)
class DefaultSolver:
    """The solver of a point whose budget the user left open.

    Attributes:
        current: The settings that it gets.
        former: Those that it got in 0.1.0 and in silva-networks 1.2.2, for weights of that time.
    """

    current: SolverConfig
    former: SolverConfig

    @classmethod
    def replacing(cls, former: SolverConfig, alpha: float | None = None) -> "DefaultSolver":
        """Return the default that runs `former` to convergence, with another `alpha` if given."""
        current = replace(
            former,
            alpha=former.alpha if alpha is None else alpha,
            max_iter=tolerances.DEFAULT_MAX_ITER,
            tol=tolerances.DEFAULT_TOL,
            stop_mode="relative",
        )
        return cls(current, former)


Solver = SolverConfig | DefaultSolver


@torch.no_grad()
def weaken_branches(branches: Iterable[nn.Module]) -> None:
    """Scale down the new weight matrices of `branches`, in place."""
    for branch in branches:
        for weight in branch.parameters():
            if weight.ndim > 1:
                weight.mul_(tolerances.BRANCH_GAIN)


@torch.no_grad()
def favour_stimulus(encoder: nn.Module | None, norm: nn.Module) -> None:
    """Scale a new LayerNorm down and a new Linear `encoder` up, in place.

    The state is as large as the norm's gain, so the stimulus then outweighs any branch. A point
    with no norm is left as it is. `encoder` is `None` if it is not the point's to change.
    """
    if isinstance(norm, nn.LayerNorm):
        norm.weight.mul_(tolerances.NORM_GAIN)
        if isinstance(encoder, nn.Linear):
            encoder.weight.mul_(tolerances.STIMULUS_GAIN)
