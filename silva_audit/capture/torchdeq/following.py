"""Following each step of a core's solve, for an audit."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from silva_networks.packing import Packing

from ...runtime.call import tensors_in
from ...runtime.snapshot import Bindings, same_values
from ..equilibrium import Equilibrium, Key
from ..own_solver.base import Change
from ..own_solver.torchdeq import TorchDEQSolver, changed_call
from ..recorder import Recorder, packed
from ..tolerances import ADJOINT_RESIDUAL
from .noting import RecordingSolver
from .settings import (
    MIXING_SOLVERS,
    OUR_NAMES,
    label_of,
    solver_kwargs_of,
    solver_record,
    solving_with,
)

_BACKWARD_WRITER_POSITION = 4


class Follower:
    """Follows each step of one core's solves, as its `f_solver`."""

    def __init__(self, recorder: Recorder, core: Any) -> None:
        self._recorder, self._core = recorder, core
        self._solver: Any = None
        self._equilibrium: Equilibrium | None = None
        self._closure: Any = None
        self._solver_kwargs: dict[str, Any] = {}

    def run(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Return what the core's `forward` does, and record its solve."""
        recorder, self._solver = self._recorder, self._core.f_solver
        while isinstance(self._solver, RecordingSolver):
            self._solver = self._solver.solver
        if recorder.steering.is_steered:
            return self._run_steered(partial(forward, *args, **kwargs))
        self._solver_kwargs = solver_kwargs_of(args, kwargs)
        backward_info: dict[str, Any] = {}
        if len(args) <= _BACKWARD_WRITER_POSITION and kwargs.get("backward_writer") is None:
            kwargs["backward_writer"] = lambda info: backward_info.update(
                backward_converged=bool(info["rel_lowest"].max() <= ADJOINT_RESIDUAL)
            )
        self._equilibrium = None
        with recorder.hidden(), solving_with(self._core, self._solve):
            states, info = forward(*args, **kwargs)
        if equilibrium := self._equilibrium:
            # In training, the core takes further steps after its solver's, for their gradient.
            returned = self._closure.list2vec(states[-1])
            z = equilibrium.packing.pack(returned).detach().clone()
            attached = returned if torch.is_grad_enabled() else None
            recorder.add(
                replace(equilibrium, z=z, backward_info=backward_info, attached_state=attached)
            )
            self._equilibrium = self._closure = None
        return states, info

    def _run_steered(self, forward: Callable[[], Any]) -> Any:
        """Return what `forward` does, with a solve that ends at once on its state, if given."""
        recorder = self._recorder
        key = recorder.next_key("torchdeq")
        recorder.pass_over(key)

        def solve(func: Any, x0: Any, **options: Any) -> Any:
            solver, options = changed_call(self._solver, options, self._change(key))
            state, packing = recorder.steering.states.get(key), Packing(x0)
            if amend := recorder.steering.amendments.get(key):
                state = amend(packing.pack(solver(func, x0=x0, **options)[0]))
            if state is None:
                return solver(func, x0=x0, **options)
            z = packing.unpack(state.clone())
            options["max_iter"] = 1
            _, trajectory, info = solver(lambda state, tau=1.0: state, x0=z.clone(), **options)
            recorder.steering.show(key, [z])
            func(z.clone())  # The model may go on to read what f leaves behind.
            return z, trajectory, info

        with recorder.hidden(), solving_with(self._core, solve):
            return forward()

    def _change(self, key: Key) -> Change:
        return self._recorder.steering.changes.get(key, {})

    def _solve(self, func: Any, x0: Any, **options: Any) -> Any:
        """Return what the core's solver does, and keep the solve for `run`."""
        # A sliced core in training solves in stages; together they are one solve.
        recorder, earlier, packing = self._recorder, self._equilibrium, Packing(x0)
        trace = earlier.trace if earlier else recorder.new_trace(packing)
        z0 = earlier.z0 if earlier else packing.pack(x0).detach().clone()
        calls = (earlier.solver.iterations or 0) if earlier else 0
        key = recorder.next_key("torchdeq")
        solver, options = changed_call(self._solver, options, self._change(key))
        label = label_of(solver)
        accelerated = label in MIXING_SOLVERS
        last_result: Tensor | None = None
        aside = _Aside(recorder, solver)

        def recorded(state: Any, tau: float = 1.0) -> Any:
            nonlocal calls, accelerated, last_result
            calls += 1
            z = packing.pack(state).clone()
            following = aside.call(func, state, tau)
            trace.add(z, _undamped(z, packing.pack(following), tau))
            if label not in OUR_NAMES and not accelerated:
                # A user's solver is plain iteration for as long as it feeds each result back.
                accelerated = last_result is not None and not same_values(z, last_result)
                last_result = packing.pack(following).clone()
            return following

        def ended_on(state: Tensor) -> Equilibrium:
            ran = solver_record(self._core, label, calls, accelerated, options)
            path = recorder.subject.paths[id(self._core)]
            return Equilibrium(
                name=recorder.name_of(self._core, "model"),
                source="torchdeq",
                origin=f"TorchDEQ's {type(self._core).__name__} with {label}",
                key=key,
                time=recorder.now,
                f=packed(func, packing),
                z0=z0,
                z=state.detach().clone(),
                packing=packing,
                solver=ran,
                trace=trace,
                bindings=Bindings(recorder.model, func),
                own_solver=TorchDEQSolver(solver, options, self._solver_kwargs, z0, ran, path),
            )

        with recorder.noting_divergence(trace, ended_on):
            z, trajectory, info = aside.solve(partial(solver, recorded, x0=x0, **options))
        self._closure = func
        self._equilibrium = ended_on(packing.pack(z))
        return z, trajectory, info


class _Aside:
    """Keeps a solver of TorchDEQ's own out of a recording, which sees only its calls of f.

    Such a solver reads nothing but its start and f's results, and has several times f's operations.
    """

    def __init__(self, recorder: Recorder, solver: Any) -> None:
        is_stock = (getattr(solver, "__module__", None) or "").startswith("torchdeq.solver.")
        self._operations = recorder.operations if is_stock and not torch.is_grad_enabled() else None
        self._suspension = ExitStack()

    def solve(self, run: Callable[[], Any]) -> Any:
        """Return the result of the solver, which `run` calls."""
        if self._operations is None:
            return run()
        with self._suspension:
            self._suspension.enter_context(self._operations.suspended())
            result = run()
        self._operations.adopt(tensors_in(result))
        return result

    def call(self, func: Any, state: Any, tau: float) -> Any:
        """Return one of the solver's calls of f."""
        if self._operations is None:
            return func(state, tau=tau)
        self._suspension.close()
        self._operations.adopt(tensors_in(state))
        result = func(state, tau=tau)
        self._suspension.enter_context(self._operations.suspended())
        return result


def _undamped(z: Tensor, step: Tensor, tau: float) -> Tensor:
    """Return f(z), given the damped step (1 - tau) z + tau f(z)."""
    return step if tau == 1 else z + (step - z) / tau
