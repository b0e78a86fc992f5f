"""A differentiable solve, and the hook through which an audit sees it."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ..field import Map
from ..samples import Leading, Samples
from . import tolerances
from .backward import attach_adjoint
from .config import SolverConfig
from .iterate import iterate
from .result import ConvergenceWarning, SolverResult, Status
from .updates.picard import damped_step


@dataclass(frozen=True)
class Problem:
    """One z = f(z) to solve from z0. `owner` is the layer that posed it, if any."""

    f: Map
    z0: Tensor
    config: SolverConfig
    samples: Samples
    owner: nn.Module | None = None

    def run(self) -> SolverResult:
        """Return the solution, whose state has the gradient that `config.backward_mode` names."""
        f, config, mode = self.f, self.config, self.config.backward_mode
        recording = torch.is_grad_enabled()
        unroll = mode == "unrolled" and config.update_rule.differentiable

        def finish(z: Tensor, out_of_budget: bool) -> Tensor:
            steps, damping = self._final_steps(out_of_budget)
            with torch.set_grad_enabled(recording and (unroll or mode != "unrolled")):
                for _ in range(steps):
                    z = damped_step(z, f(z.clone()), damping)
            return z

        with torch.set_grad_enabled(recording and unroll):
            z0 = self.z0 if unroll else self.z0.detach()
            result = iterate(f, z0, config, self.samples, finish)
        if unroll and not _too_short_to_unroll(result):
            result.info["backward_mode"] = "unrolled"
        elif mode in ("jfb", "phantom"):
            result.info["backward_mode"] = mode
        else:
            result.info["backward_mode"] = "implicit" if mode == "unrolled" else mode
            if recording:
                result.z = attach_adjoint(f, result, config, self.samples)
        return result

    def _final_steps(self, out_of_budget: bool) -> tuple[int, float]:
        """Return how many plain steps follow the solver's own, and their damping.

        Two kinds of gradient come from these steps alone. "jfb" takes one undamped step (Fung et
        al., "JFB: Jacobian-Free Backpropagation for Implicit Networks", 2022), and "phantom" a few
        damped ones (Geng et al., "On Training Implicit Models", 2021).
        """
        config = self.config
        if config.backward_mode == "jfb":
            return 1, 1.0
        if config.backward_mode == "phantom":
            return config.phantom_steps, config.phantom_tau
        reengage = config.reengage and config.update_rule.reengages and self.owner is not None
        if reengage and out_of_budget and config.backward_mode == "unrolled":
            return 1, config.alpha
        return 0, config.alpha


def _too_short_to_unroll(result: SolverResult) -> bool:
    """Return whether a solve converged before the gradient through its steps could."""
    started_warm = result.residual >= tolerances.WARM_START_SHARE * result.info["first_residual"]
    few_steps = result.iterations <= tolerances.WARM_START_ITERATIONS
    return result.converged and (started_warm or few_steps)


Observer = Callable[[Problem], SolverResult]
_observer: ContextVar[Observer | None] = ContextVar("observer", default=None)


@contextmanager
def observing(observer: Observer | None) -> Iterator[None]:
    """Hand every outermost solve in this context to `observer`, which runs it.

    The observer gets the `Problem` and returns its result. None turns an outer observer off.
    """
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


def solve(
    f: Map,
    z0: Tensor,
    config: SolverConfig,
    samples: Samples,
    *,
    owner: nn.Module | None = None,
    reengage: bool | None = None,
) -> SolverResult:
    """Return the solution of z = f(z), as `fixed_point` does, for any layout of samples.

    Args:
        f: The transition.
        z0: The first iterate, a floating-point tensor.
        config: The solver and its settings.
        samples: How the state splits into independent samples.
        owner: The layer that poses the problem, for an observer to name.
        reengage: Overrides `config.reengage`.
    """
    if not isinstance(z0, Tensor) or not z0.is_floating_point():
        kind = z0.dtype if isinstance(z0, Tensor) else type(z0).__name__
        raise TypeError(f"z0 must be a floating-point tensor, not {kind}")
    if reengage is not None and reengage != config.reengage:
        config = replace(config, reengage=reengage)
    problem = Problem(f, z0, config, samples, owner)
    if (observer := _observer.get()) is None:
        result = problem.run()
    else:
        with observing(None):
            result = observer(problem)
    if result.status in (Status.DIVERGED, Status.NON_FINITE):
        ending = "diverged" if result.status is Status.DIVERGED else "went non-finite"
        message = f"The {result.solver} solve {ending}. {result.status.remedy}"
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    return result


def fixed_point(
    f: Map, z0: Tensor, config: SolverConfig | None = None, batch_dims: int | None = None
) -> SolverResult:
    """Return the solution of z = f(z), with a gradient to every tensor that f uses.

    A solve that diverges or goes non-finite warns with `ConvergenceWarning`. One that only runs
    out of iterations does not, so check the result's `converged`.

    Args:
        f: The transition. It keeps the state's shape, dtype and device.
        z0: The first iterate, a floating-point tensor of any shape.
        config: The solver and its settings; `SolverConfig()` by default.
        batch_dims: How many leading axes index independent samples, each with its own stopping
            test; `config.anderson_batch_dims` by default.
    """
    config = config or SolverConfig()
    batch_dims = config.anderson_batch_dims if batch_dims is None else batch_dims
    return solve(f, z0, config, Leading(getattr(z0, "shape", torch.Size()), batch_dims))


def _with_solver(solver: str) -> Callable[..., SolverResult]:
    """Return `fixed_point` with its solver fixed."""

    def run(
        f: Map, z0: Tensor, config: SolverConfig | None = None, batch_dims: int | None = None
    ) -> SolverResult:
        return fixed_point(f, z0, replace(config or SolverConfig(), solver=solver), batch_dims)

    run.__name__ = run.__qualname__ = solver
    run.__doc__ = f"Return what `fixed_point` does with solver={solver!r}, whatever `config` names."
    return run


picard = _with_solver("picard")
"""`fixed_point` with the step `z + alpha r`, where `r = f(z) - z`."""
anderson = _with_solver("anderson")
"""`fixed_point` with Anderson's method, which mixes the last `history` steps."""
broyden = _with_solver("broyden")
"""`fixed_point` with the step `z + H r`, where secant updates improve H from `alpha I`."""
