"""The one iteration loop, shared by every update rule."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..field import Map
from ..precision import outside_autocast
from ..samples import Samples
from .checked import CheckedTransition, checked_step
from .config import SolverConfig
from .result import SolverResult, Status
from .retirement import Retirement
from .stopping import Progress, is_half_precision
from .updates import UPDATES


def iterate(
    f: Map,
    z0: Tensor,
    config: SolverConfig,
    samples: Samples,
    finish: Callable[[Tensor, bool], Tensor] | None = None,
    retirement: Retirement | None = None,
    stepping: Map | None = None,
) -> SolverResult:
    """Return the result of running `config.solver` on z = f(z) from z0.

    Autograd records the steps if it is on; no other gradient is attached here.

    Args:
        f: The transition. It keeps the state's shape, dtype and device.
        z0: The first iterate.
        config: The update rule, the budget and the tolerance.
        samples: How the state splits into samples. Each must meet the tolerance.
        finish: Called as `finish(z, out_of_budget)` after the loop, and returns the final state.
            The result's status and residual describe that state.
        retirement: Takes over once many rows have settled. Autograd must be off.
        stepping: Stands in for f at the iterates, though not in the calls that only judge.
    """
    update = config.update_rule(config, samples, z0.dtype)
    # Only a user's rule is checked: on a small state the check is a few percent of a step.
    step: Callable[..., Tensor]
    step = update.step if type(update) in UPDATES.values() else partial(checked_step, update)
    step = outside_autocast(step, z0)
    transition = CheckedTransition(f, z0)
    progress = Progress(transition, z0.detach(), config, samples)
    best = _BestIterates(samples) if config.return_best else None
    # Half-precision steps would round away, so the iterate itself is kept in float32.
    half = is_half_precision(z0.dtype)
    z = z0
    z_wide = z0.float() if half else z0
    states: list[Tensor] = []
    status: Status | None = None
    stepping = stepping or transition
    while len(progress.residuals) < config.max_iter:
        fz = stepping(z)
        if half:
            fz = fz.float()
        # It stays in the graph, or a differentiable rule that used it would lose the gradient.
        residual = fz - z
        status = progress.observe(fz, residual)
        if best:
            best.offer(z, residual)
        if status is not None:
            break
        following = step(z_wide, fz, fz - z_wide if half else residual)
        if progress.settled is not None and not update.differentiable:
            # Extrapolating from rounding noise would unsettle the samples that are done.
            following = torch.where(samples.spread(progress.settled), z_wide, following)
        if retirement and retirement.is_due(fz, residual, len(progress.residuals)):
            following = retirement.solve_the_rest(z, following, update, progress)
            retirement = None
        z_wide = following
        z = z_wide.to(z0.dtype) if half else z_wide
        if len(progress.residuals) in config.indexing:
            states.append(z)
    iterations, reached = len(progress.residuals), z
    if best and status is None:
        z = best.z
    if finish:
        z = finish(z, status is None)
    if status is None or (z is not reached and status is not Status.DIVERGED):
        with torch.no_grad():
            fz = transition(z).to(z_wide.dtype)
            status = progress.observe(fz, fz - z, last=True)
    assert status is not None
    converged = status in (Status.CONVERGED, Status.STALLED)
    termination = "nonfinite_transition" if status is Status.NON_FINITE else status.value
    return SolverResult(
        z=z,
        residuals=progress.residuals[:iterations] if config.track_residuals else [],
        iterations=iterations,
        converged=converged,
        solver=update.name,
        info={
            "termination": "converged" if converged else termination,
            "first_residual": progress.residuals[0],
            "best_residual": progress.best,
        },
        states=states + [z] * (len(config.indexing) - len(states)),
        inverse_estimate=update.inverse if update.estimates_inverse else None,
        status=status,
        residual=progress.residuals[-1],
        relative_residuals=progress.relative,
    )


class _BestIterates:
    """Each sample's iterate of smallest residual so far."""

    z: Tensor

    def __init__(self, samples: Samples) -> None:
        self._samples = samples
        self._norms: Tensor | None = None

    def offer(self, z: Tensor, residual: Tensor) -> None:
        """Keep the samples of z that improve on their best residual."""
        norms = self._samples.norms(residual.detach())
        if self._norms is not None:
            better = norms < self._norms
            z = torch.where(self._samples.spread(better), z, self.z)
            norms = torch.where(better, norms, self._norms)
        self.z, self._norms = z, norms
