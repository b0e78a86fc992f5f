"""A differentiable solve, and the hook through which an audit sees it."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ..direct import with_direct_calls
from ..field import Field, Map
from ..precision import autocast_dtype
from ..results import kept
from ..rowwise import Rowwise, WithArguments
from ..samples import Leading, Samples
from . import tolerances
from .backward import attach_adjoint
from .config import SolverConfig
from .iterate import iterate
from .result import ConvergenceWarning, SolverResult, Status
from .retirement import Retirement, can_retire
from .unrolled import Unrolled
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
        config, mode = self.config, self.config.backward_mode
        f = with_direct_calls(self.f) if isinstance(self.f, Field) else self.f
        recording = torch.is_grad_enabled()
        unroll = mode == "unrolled" and config.update_rule.differentiable
        unrolled = Unrolled.of(f, self.z0, config) if recording and unroll else None

        def finish(z: Tensor, out_of_budget: bool) -> Tensor:
            if unrolled:
                unrolled.end(out_of_budget)
            steps, damping = self._final_steps(out_of_budget)
            _forget_casts(z)
            with torch.set_grad_enabled(recording and (unroll or mode != "unrolled")):
                for _ in range(steps):
                    z = damped_step(z, kept(f(z.clone())), damping)
            return z

        # A row's gradient through the steps may still be growing when its state has settled.
        retirement = None if recording and unroll else self._retirement(f)
        with torch.set_grad_enabled(recording and unroll and not unrolled):
            z0 = self.z0 if unroll and not unrolled else self.z0.detach()
            result = iterate(f, z0, config, self.samples, finish, retirement, unrolled)
        _forget_casts(result.z)
        if unroll and not _too_short_to_unroll(result):
            result.info["backward_mode"] = "unrolled"
            if unrolled:
                result.z = unrolled.attach(result.z)
        elif mode in ("jfb", "phantom"):
            result.info["backward_mode"] = mode
        else:
            result.info["backward_mode"] = "implicit" if mode == "unrolled" else mode
            if recording:
                order = retirement.order if retirement else None
                result.z = attach_adjoint(f, result, config, self.samples, order)
        return result

    def _retirement(self, f: Map) -> Retirement | None:
        """Return what leaves out the rows that have settled, if this solve is to do so."""
        wanted = self.config.retire_settled
        if wanted is None:
            wanted = self.owner is None or self.config.tol <= tolerances.LOOSEST_RETIRING_TOL
        if wanted and isinstance(f, Rowwise) and can_retire(self.z0, self.config, self.samples):
            return Retirement(f, self.z0.detach(), self.config)
        return None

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


def _forget_casts(z: Tensor) -> None:
    """Drop the weights that autocast has kept from calls of f under `no_grad`.

    torch 2.6 would hand them to the next call that autograd records, and so lose their gradients.
    """
    if autocast_dtype(z):
        torch.clear_autocast_cache()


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
    _check_start(z0)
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


def _check_start(z0: object) -> None:
    """Raise TypeError unless `z0` can be a first iterate."""
    if not isinstance(z0, Tensor) or not z0.is_floating_point():
        kind = z0.dtype if isinstance(z0, Tensor) else type(z0).__name__
        raise TypeError(f"z0 must be a floating-point tensor, not {kind}")


def fixed_point(
    f: Callable[..., Tensor],
    z0: Tensor,
    config: SolverConfig | None = None,
    batch_dims: int | None = None,
    *,
    args: Sequence[Tensor] | None = None,
) -> SolverResult:
    """Return the solution of z = f(z), with a gradient to every tensor that f uses.

    A solve that diverges or goes non-finite warns with `ConvergenceWarning`. One that only runs
    out of iterations does not, so check the result's `converged`.

    Args:
        f: The transition. It keeps the state's shape, dtype and device.
        z0: The first iterate, a floating-point tensor of any shape.
        config: The solver and its settings; `SolverConfig()` by default.
        batch_dims: How many leading axes index independent samples, each with its own stopping
            test; `config.anderson_batch_dims` by default, and at least 1 with `args`.
        args: Tensors with a row for each sample, for a transition `f(z, *args)`. Giving them says
            that f treats each row by itself and holds nothing else for each row, such as a dropout
            mask. f is then called on only the rows that have not settled, of z and of `args`.
    """
    config = config or SolverConfig()
    if batch_dims is None:
        batch_dims = max(config.anderson_batch_dims, 0 if args is None else 1)
    _check_start(z0)
    samples = Leading(z0.shape, batch_dims)
    if args is not None:
        if batch_dims == 0:
            raise ValueError("args have a row for each sample, so batch_dims cannot be 0")
        f = WithArguments(f, args, z0)
    return solve(f, z0, config, samples)


def _with_solver(solver: str) -> Callable[..., SolverResult]:
    """Return `fixed_point` with its solver fixed."""

    def run(
        f: Callable[..., Tensor],
        z0: Tensor,
        config: SolverConfig | None = None,
        batch_dims: int | None = None,
        *,
        args: Sequence[Tensor] | None = None,
    ) -> SolverResult:
        return fixed_point(
            f, z0, replace(config or SolverConfig(), solver=solver), batch_dims, args=args
        )

    run.__name__ = run.__qualname__ = solver
    run.__doc__ = f"Return what `fixed_point` does with solver={solver!r}, whatever `config` names."
    return run


picard = _with_solver("picard")
"""`fixed_point` with the step `z + alpha r`, where `r = f(z) - z`."""
anderson = _with_solver("anderson")
"""`fixed_point` with Anderson's method, which mixes the last `history` steps."""
broyden = _with_solver("broyden")
"""`fixed_point` with the step `z + H r`, where secant updates improve H from `alpha I`."""
