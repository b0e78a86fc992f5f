"""The repair's penalty for a training run, on every solve that the model's forward pass makes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from silva_networks.penalty import DEFAULT_TARGET, excess_residual, unroll

from ...capture.equilibrium import Equilibrium
from ...capture.recorder import Recorder, active_recorder
from ...capture.registry import all_adapters
from ...errors import AuditError
from ...plugins import Plugin, as_plugins
from ...runtime.call import Call
from ...runtime.subject import Subject
from . import tolerances as tol
from .loss import stand_in_damping


class Penalty(Recorder):
    """Sums `convergence_penalty` over the solves in a `penalise` block."""

    def __init__(self, model: nn.Module, steps: int | None, target: float) -> None:
        super().__init__(Subject(model), Call())
        self._steps, self._target = steps, target
        self._terms: list[Tensor] = []

    @property
    def value(self) -> Tensor:
        """The sum for the solves so far, as a scalar with a gradient."""
        if not self._terms:
            raise AuditError(
                "penalise saw no solve; call the model inside the block. For a hand-written loop, "
                "call silva_audit.mark(f, z0, z) after it, or use convergence_penalty"
            )
        return torch.stack(self._terms).sum()

    @property
    def is_active(self) -> bool:
        """False during an audit inside the block."""
        return active_recorder() is self

    def add(self, equilibrium: Equilibrium) -> None:
        """Add the penalty of a solve that has just ended, while its f is still the same map."""
        solver = equilibrium.solver
        budget = solver.max_iter or solver.iterations or tol.ASSUMED_BUDGET
        steps = self._steps or min(tol.MOST_UNROLLED_STEPS, max(2, budget // 2))
        samples, alpha = equilibrium.layouts[0].samples, stand_in_damping(solver)
        with self.hidden():
            _, residuals = unroll(equilibrium.f, equilibrium.z0, steps, alpha, samples)
        self._terms.append(excess_residual(residuals, self._target))


@contextmanager
def penalise(
    model: nn.Module,
    steps: int | None = None,
    *,
    target: float = DEFAULT_TARGET,
    plugins: Sequence[Plugin] = (),
) -> Iterator[Penalty]:
    """Yield a penalty whose `value` is zero once every solve in the block converges in `steps`.

    It sees SILVA layers, TorchDEQ cores and loops that call `mark`. By default `steps` is half of
    each solver's budget. `convergence_penalty` of `silva_networks` gives the formula.

        with penalise(model) as penalty:
            loss = criterion(model(x), y)
        (loss + 0.02 * penalty.value).backward()
    """
    if not isinstance(model, nn.Module):
        raise AuditError(f"penalise takes a module, not {type(model).__name__}")
    if not (steps is None or (isinstance(steps, int) and steps >= 1)) or not target > 0:
        raise AuditError(f"steps and target must be positive, not {steps!r} and {target!r}")
    penalty = Penalty(model, steps, target)
    with penalty.listening(all_adapters(as_plugins(plugins, "plugins")).values()):
        yield penalty
