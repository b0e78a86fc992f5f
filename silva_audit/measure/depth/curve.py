"""The model's answers from one step to four times its own depth, under its own solver.

Depth k means the model's own solver with a budget of k, while its other points keep their settings.
Every depth up to the model's own is tried if that is at most 16, and otherwise 1, 2, 3, 4, 6, 8, 12
and so on. Then come 1.5, 2, 3 and 4 times its own. A depth is enough if from there on the metric is
at most 0.5% worse, or without labels if 99% of the predictions agree.

The stopping tolerances 0.1, 0.03, 0.01, 1e-3 and 1e-4 are tried too. The one that saves the most
calls of f is reported, if it and every tighter one keep 99% of the predictions and lose at most
0.5% of the metric.

The curve has these limits:

- An accelerated solver that is written inline or only marked can be run again only if its budget is
  an attribute of the model. Otherwise our nearest solver stands in, and `stand_in` names it.
- Plain iteration that has converged, with every damped radius below 0.9, is followed until no entry
  of the state moves. Larger budgets are taken to end there.
- A depth at which the model's solver function raises is left out.
- An inline loop's own stopping test is not run beyond the loop's depth. The loop is taken to go on,
  unless its budget is a variable that shows that the test ended it.
- If an inline loop's outputs read a value inside its last round, and not the state, they are those
  of one round later.
- There is no curve for a solve inside another's transition, or for a loop whose outputs combine
  several rounds, as a mean over them does.
- In a chain of more than 8 solves, the earlier ones get only depth 1, their own, and two and four
  times their own. The points of such a chain share their passes, as `chains.py` describes.
"""

import math
from collections.abc import Callable
from typing import Annotated, Any, Self

import torch
from pydantic import Field

from ...answers import Answers
from ...capture.loop_solvers.tolerances import SAME_STATE
from ...capture.own_solver.base import Ending, OwnSolver
from ...report.depth import Depth
from ..measurement import Measurement, PointFields, Records, Unmeasurable
from ..probe import Probe
from . import tolerances as tol
from .budgets import budget_paths, real_outcome, sets_the_depth
from .endings import depths_of, endings_of, every_ending
from .outputs import output_at, own_answers
from .scores import Outcome, Scores, StoppingTrial, outcome_of
from .solvers import StandIn, solver_of


class DepthCurve(PointFields):
    """A point's `Depth`, with the `Scores` of each sample, by which batches merge."""

    depth: Depth
    scores: Annotated[Any, Field(exclude=True)]

    def merged(self, later: Self) -> Self:
        """Return the curve on the samples of both."""
        scores = self.scores.merged(later.scores)
        return type(self)(depth=scores.summary(), scores=scores)


def measure_depth(probe: Probe, records: Records) -> DepthCurve:
    """Return the answers under each budget of steps, and under each stopping tolerance.

    Only the budget changes for a depth, so a solver that has stopped by itself does so again.
    """
    if (call := probe.equilibrium.loop_call) and call.feeds_every_round:
        raise Unmeasurable("the outputs combine several rounds of this loop")
    answers, solver = probe.shared(own_answers), solver_of(probe)
    depths = depths_of(probe, solver)
    if isinstance(solver, StandIn) and (scores := _by_whole_runs(probe, answers, solver, depths)):
        return DepthCurve(depth=scores.summary(), scores=scores)
    # The states come first, since a pass of the model unbinds f.
    is_in_a_chain = probe.require_reruns().chain.includes(probe.equilibrium)
    endings = probe.shared(every_ending) if is_in_a_chain else endings_of(probe, solver, records)
    outcome_at = _remembering_outcomes(probe, answers)
    by_depth = dict.fromkeys(set(depths) - endings.by_budget.keys(), outcome_at(None))
    for depth, ending in endings.by_budget.items():
        if ending:
            by_depth[depth] = outcome_at(ending)
    by_tolerance = {
        tolerance: StoppingTrial(change, solver.edit(change), ending.calls, outcome_at(ending))
        for tolerance, (change, ending) in endings.by_tolerance.items()
        if ending
    }
    is_real = probe.equilibrium.own_solver is not None
    if not is_real and not isinstance(solver, StandIn):
        real = _as_the_model_runs(probe, answers, solver, by_depth, depths)
        by_depth, is_real = real or by_depth, real is not None
    scores = Scores(
        own=solver.depth,
        by_depth=by_depth,
        holds_step=not is_real,
        are_classes=answers.are_classes,
        has_stopped=solver.has_stopped,
        stand_in=solver.name if isinstance(solver, StandIn) else None,
        by_tolerance=by_tolerance,
        own_calls=endings.own_calls,
    )
    return DepthCurve(depth=scores.summary(), scores=scores)


def _ask_for_the_outputs(probe: Probe) -> None:
    chain, equilibrium = probe.require_reruns().chain, probe.equilibrium
    if not chain.includes(equilibrium):
        return
    endings = probe.shared(every_ending)
    stopped = [ending for _, ending in endings.by_tolerance.values()]
    for ending in filter(None, (*endings.by_budget.values(), *stopped)):
        if not torch.equal(ending.state, equilibrium.z):
            chain.ask(equilibrium, ending.state, ending.previous)


DEPTH = Measurement(
    "depth",
    measure_depth,
    ("repeatability",),
    ("damped_radius", "residual"),
    runs_model=True,
    prepare=_ask_for_the_outputs,
)


def _as_the_model_runs(
    probe: Probe, answers: Answers, solver: OwnSolver, held: dict[int, Outcome], depths: list[int]
) -> dict[int, Outcome] | None:
    """Return the outcomes of the model with each budget, or `None` if it is not seen to hold one.

    Those with the step `held` fixed stand if one real run agrees with them. Otherwise the budget
    does more than count the steps, and each depth is really run.
    """
    others = [depth for depth in depths if depth in held and depth != solver.depth]
    checked = min((depth for depth in others if depth >= tol.CHECKED_DEPTH), default=None)
    if checked is None:
        return None
    for path in budget_paths(probe, solver):
        real = real_outcome(probe, answers, solver, path, checked)
        if real and math.isclose(
            real.change, held[checked].change, rel_tol=tol.SAME_CHANGE, abs_tol=SAME_STATE
        ):
            return held
        if sets_the_depth(probe, solver, path):
            return _real_outcomes(probe, answers, solver, path, depths)
    return None


def _real_outcomes(
    probe: Probe, answers: Answers, solver: OwnSolver, path: str, depths: list[int]
) -> dict[int, Outcome]:
    """Return the outcomes of the whole model, with each depth in the attribute at `path`."""
    own, by_depth = outcome_of(answers, probe.require_reruns().original.output), {}
    for depth in depths:
        if depth == solver.depth or (depth > solver.depth and solver.has_stopped):
            by_depth[depth] = own
        elif outcome := real_outcome(probe, answers, solver, path, depth):
            by_depth[depth] = outcome
    return by_depth


def _by_whole_runs(
    probe: Probe, answers: Answers, solver: StandIn, depths: list[int]
) -> Scores | None:
    """Return the scores of the model itself at each budget, if it holds one with an effect."""
    if solver.budget not in solver.attributes:
        return None
    by_depth = _real_outcomes(probe, answers, solver, solver.attributes[solver.budget], depths)
    if not any(outcome.change for outcome in by_depth.values()):
        return None
    return Scores(solver.depth, by_depth, answers.are_classes, solver.has_stopped)


def _remembering_outcomes(probe: Probe, answers: Answers) -> Callable[[Ending | None], Outcome]:
    """Return the function from an ending, or `None` for the model's own, to its outcome.

    It runs the model only for a state that it has not met.
    """
    own = outcome_of(answers, probe.require_reruns().original.output)
    known = [(probe.equilibrium.z, own)]

    def outcome_at(ending: Ending | None) -> Outcome:
        if ending is None:
            return own
        for state, outcome in known:
            if torch.equal(state, ending.state):
                return outcome
        output = output_at(probe, ending.state, ending.previous)
        known.append((ending.state, outcome_of(answers, output)))
        return known[-1][1]

    return outcome_at
