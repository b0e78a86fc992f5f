"""What fine-tuning minimises: the change of the model's answers, and `convergence_penalty`.

Neither needs labels. An accelerated solver is trained as plain damped steps, and judged as itself.
"""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from silva_networks.field import Map
from silva_networks.penalty import excess_residual, unroll

from ...answers.outputs import output_tensors
from ...capture.equilibrium import Key
from ...capture.runner import Runner
from ...report.point import Solver
from ...runtime.call import Call
from . import tolerances as tol
from .comparison import relative_change
from .observation import Lesson, Solve
from .parameters import Weights
from .shortcuts import Shortcut, taking_shortcuts


@dataclass(frozen=True)
class Aim:
    """What is asked of one point: that `steps` steps, damped by `alpha`, end well below `limit`."""

    weights: Weights
    steps: int
    alpha: float
    limit: float


def aim_of(solve: Solve, budget: int, weights: Weights) -> Aim:
    """Return the aim under which a solver with this `budget` has steps to spare.

    The longer the budget, the further apart are the samples' residuals at its end, and the more of
    it is kept for those that were never seen.
    """
    spare = max(0, budget - tol.WHOLE_BUDGET_STEPS) // 2
    steps = min(budget - spare, tol.MOST_UNROLLED_STEPS)
    return Aim(weights, steps, stand_in_damping(solve.solver), solve.limit)


def stand_in_damping(solver: Solver) -> float:
    """Return the damping of the plain steps that are trained in place of a solver's own."""
    return min(solver.alpha, tol.ACCELERATED_DAMPING) if solver.accelerated else solver.alpha


def losses(
    runner: Runner, lesson: Lesson, aims: Mapping[str, Aim], share: float
) -> tuple[Tensor, Tensor]:
    """Return the change of one batch's answers, and its penalty at this `share` of the limits."""
    call = lesson.latest.call
    solves = {name: solve for name, solve in lesson.latest.solves.items() if name in aims}
    penalties, states = [], {}

    def penalised(name: str, f: Map, z0: Tensor) -> Tensor:
        aim, solve = aims[name], solves[name]
        states[name], residuals = unroll(f, z0, aim.steps, aim.alpha, solve.samples, solve.padding)
        penalties.append(excess_residual(residuals, share * aim.limit))
        return states[name]

    captured = {name: solve.equilibrium for name, solve in solves.items() if not solve.shortcut}
    if any(aims[name].weights.are_derived for name in captured):
        fresh = runner.capture(call, tape=nullcontext()).equilibria
        captured = {each.name: each for each in fresh if each.name in captured}
    for name, equilibrium in captured.items():
        equilibrium.bindings.restore()
        penalised(name, equilibrium.f, equilibrium.z0)
    shortcuts = {s.shortcut: partial(penalised, name) for name, s in solves.items() if s.shortcut}
    terms = []
    if shortcuts or any(aims[name].weights.reach_output for name in captured):
        output = _output(runner, call, shortcuts)
        terms.append(lesson.first.answers.divergence(output))
        terms.append(tol.OUTPUT_WEIGHT * _change_of_outputs(lesson.first.output, output))
    for name in captured:
        earlier = lesson.first.solves.get(name)
        # Where the model's own code cuts the gradient, the state stands in for the answers.
        if not aims[name].weights.reach_output and earlier is not None:
            terms.append(relative_change(earlier.equilibrium.z, states[name]))
    return sum(terms, torch.zeros(())), torch.stack(penalties).sum()


def _output(runner: Runner, call: Call, shortcuts: Mapping[Key, Shortcut]) -> Any:
    """Return the model's output in eval mode, with its graph."""
    subject = runner.subject
    subject.reset(train=False)
    for adapter in runner.adapters:
        if adapter.prepare:
            adapter.prepare(subject.root)
    call = subject.prepared(call)
    with taking_shortcuts(subject.root, shortcuts):
        return subject.model(*call.args, **call.kwargs)


def _change_of_outputs(earlier: Any, output: Any) -> Tensor:
    """Return the mean relative change of the tensors in an output that have a gradient."""
    before = output_tensors(earlier)
    changes = [
        relative_change(before[path], tensor)
        for path, tensor in output_tensors(output).items()
        if tensor.requires_grad and tensor.numel() > 1
        if path in before and before[path].shape == tensor.shape
    ]
    return sum(changes, torch.zeros(())) / max(1, len(changes))
