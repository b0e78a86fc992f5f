"""Solves that `silva_networks` runs: its layers, `fixed_point` and `silva_deq`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from silva_networks.direct import with_direct_calls
from silva_networks.field import Field
from silva_networks.packing import Packing
from silva_networks.solvers import Problem, SolverConfig, SolverResult, observing
from silva_networks.solvers.updates import UPDATES

from ..report.point import Solver
from ..runtime.call import tensors_in
from ..runtime.snapshot import Bindings, held_tensors
from .adapter import Adapter
from .ended import EndedSolve
from .equilibrium import Equilibrium, Key
from .own_code import is_stock, repeats_a_part
from .own_solver.configured import ConfiguredSolver
from .recorder import Recorder, Steering, listening_recorders, packed
from .rowwise import traced
from .taps import Original, keep_compiler_out, outside_compiler
from .trace import Trace

# A watch describes a solve at every step, and nearly always one that it has met before.
_solver = lru_cache(maxsize=1024)(Solver)


@lru_cache(maxsize=64)
def _packing(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Packing:
    return Packing(torch.empty((), dtype=dtype, device=device).expand(shape))


def solver_record(config: SolverConfig, iterations: int) -> Solver:
    """Return the settings that a solve ran with."""
    rule = config.update_rule
    cannot_unroll = config.backward_mode == "unrolled" and not rule.differentiable
    implicit = config.backward_mode == "implicit" or cannot_unroll
    return _solver(
        name=rule.name,
        accelerated=rule.accelerated,
        alpha=float(config.alpha),
        tol=float(config.tol),
        max_iter=config.max_iter,
        stop_mode="relative" if config.stop_mode == "relative" else "absolute",
        iterations=iterations,
        backward="implicit" if implicit else config.backward_mode,
        backward_solver=config.backward_solver if implicit else None,
    )


@contextmanager
def listen(recorder: Recorder) -> Iterator[None]:
    """Tell `recorder` of every outermost solve in the block."""
    keep_compiler_out()
    with observing(partial(outside_compiler, partial(_observe, recorder), Problem.run)):
        yield


ADAPTER = Adapter("silva", listen)


def _observe(recorder: Recorder, run: Original, problem: Problem) -> SolverResult:
    """Return a solve's result. Only the innermost recorder observes it, so it tells the others."""
    listening = listening_recorders()
    noting = [each for each in listening if not (each.wants_equilibrium or each.is_solving)]
    result: SolverResult
    for each in noting:
        each.count_solve(1)
    try:
        if recorder.wants_equilibrium:
            with recorder.hidden():
                result = _capture(recorder, problem)
        else:
            result = run(problem)
    finally:
        for each in noting:
            each.count_solve(-1)
    for each in noting:
        name = each.name_of(problem.owner, _default_name(problem))
        each.note(problem.owner, name, result.z, partial(_ended, name, problem, result))
    return result


def _ended(name: str, problem: Problem, result: SolverResult) -> EndedSolve:
    packing = _packing(problem.z0.shape, problem.z0.dtype, problem.z0.device)
    return EndedSolve(
        name=name,
        f=packed(problem.f, packing),
        z0=problem.z0,
        z=result.z,
        packing=packing,
        solver=solver_record(problem.config, result.iterations),
        samples=problem.samples,
        residuals=result.relative_residuals,
    )


def _default_name(problem: Problem) -> str:
    return "fixed_point" if problem.owner is None else "model"


def _capture(recorder: Recorder, problem: Problem) -> SolverResult:
    """Return the result of a solve, which is run with its calls of f traced, and recorded."""
    key, steering, owner = recorder.next_key("silva"), recorder.steering, problem.owner
    config = problem.config
    if key in steering.changes:
        config = replace(config, **steering.changes[key])
    if steering.is_steered:
        recorder.pass_over(key)
        return _steered(replace(problem, config=config), steering, key)
    packing = Packing(problem.z0)
    trace = recorder.new_trace(packing, problem.samples, explicit=recorder.subject.is_one_solve)
    z0 = problem.z0.detach().clone()
    stock_layer = _stock_layer(replace(problem, config=config))

    def ended_on(z: Tensor, iterations: int) -> Equilibrium:
        return Equilibrium(
            name=recorder.name_of(owner, _default_name(problem)),
            source="function" if owner is None else "silva",
            origin="a call of fixed_point" if owner is None else f"a {type(owner).__name__}",
            key=key,
            time=recorder.now,
            f=packed(problem.f, packing),
            z0=z0,
            z=z.detach().clone(),
            packing=packing,
            solver=solver_record(config, iterations),
            trace=trace,
            bindings=Bindings(recorder.model, (problem.f, owner)),
            config=config,
            own_solver=ConfiguredSolver(
                replace(problem, z0=z0, config=config), iterations, _home(recorder, problem)
            ),
            silva_field=problem.f if isinstance(problem.f, Field) else None,
            path=recorder.name_of(owner, ""),
            may_hold_a_loop=stock_layer is None or repeats_a_part(stock_layer),
        )

    with recorder.noting_divergence(trace, lambda z: ended_on(z, len(trace))):
        result = _run_traced(recorder, replace(problem, config=config), trace, stock_layer)
    attached = result.z if torch.is_grad_enabled() else None
    equilibrium = ended_on(result.z, result.iterations)
    recorder.add(replace(equilibrium, attached_state=attached, backward_info=result.info))
    return result


def _run_traced(
    recorder: Recorder, problem: Problem, trace: Trace, stock_layer: nn.Module | None
) -> SolverResult:
    """Return a solve's result, with its calls of f in `trace`.

    A layer with none of the user's code in it runs as it does outside an audit. Each of its steps
    reads the same tensors, so a recording needs to see only one.
    """
    f = problem.f
    if stock_layer is None or not isinstance(f, Field):
        return replace(problem, f=traced(f, trace)).run()
    direct = replace(problem, f=traced(with_direct_calls(f), trace))
    if recorder.operations is None:
        return direct.run()
    f(problem.z0.clone())
    with recorder.operations.suspended():
        result = direct.run()
    recorder.operations.adopt([*tensors_in(result), *(t for _, _, t in held_tensors(stock_layer))])
    return result


def _stock_layer(problem: Problem) -> nn.Module | None:
    """Return the layer that solves, if its solve runs no code of the user's and only infers."""
    layer, is_our_rule = problem.owner, problem.config.update_rule in UPDATES.values()
    if layer is None or not isinstance(problem.f, Field) or not is_our_rule:
        return None
    if torch.is_grad_enabled() or not is_stock(layer):
        return None
    # Through `vars`, as this is not the model's reading of its mode.
    return None if any(vars(module)["training"] for module in layer.modules()) else layer


class _Steered(NamedTuple):
    """The result of a solve that ended at once on a state."""

    state: Tensor
    config: SolverConfig
    result: SolverResult


def _steered(problem: Problem, steering: Steering, key: Key) -> SolverResult:
    """Return the result of a solve that is not recorded, and ends at once on any state given."""
    if key in steering.amendments:
        solved = problem.run()
        z = steering.amendments[key](solved.z)
        problem.f(z.clone())
        return replace(solved, z=z)
    state = steering.states.get(key)
    if state is None:
        return problem.run()
    result = _ended_at_once(problem, steering, key, state)
    steering.show(key, [result.z])
    problem.f(result.z.clone())  # The model may go on to read what f leaves behind.
    return result


def _ended_at_once(problem: Problem, steering: Steering, key: Key, state: Tensor) -> SolverResult:
    """Return the result of a solve that starts on its fixed point, without a call of f."""
    # A solve is handed the same state in the passes of every later point.
    known: _Steered | None = steering.results.get(key)
    if known and known.state is state and known.config is problem.config:
        return replace(known.result, z=state.clone(), info=dict(known.result.info))
    config = replace(problem.config, max_iter=1, indexing=())
    result = replace(problem, f=torch.clone, z0=state.clone(), config=config).run()
    if not torch.is_grad_enabled() and torch.equal(result.z, state):
        kept = replace(result, z=state, info=dict(result.info))
        steering.results[key] = _Steered(state, problem.config, kept)
    return result


def _home(recorder: Recorder, problem: Problem) -> str | None:
    """Return the dotted path of the attribute that holds a solve's config, if just one does."""
    paths = recorder.subject.paths
    if id(problem.owner) in paths:
        homes = [(problem.owner, "config")]
    else:
        homes = [
            (module, name)
            for module in recorder.model.modules()
            for name, value in vars(module).items()
            if value is problem.config
        ]
    if len(homes) != 1:
        return None
    module, name = homes[0]
    return f"{paths[id(module)]}.{name}".removeprefix(".")
