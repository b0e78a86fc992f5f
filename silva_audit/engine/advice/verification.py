"""Trying a change on every sample, with the model's own solver."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import reduce

import torch
from torch import Tensor

from ...capture.equilibrium import Equilibrium
from ...capture.forward_pass import ForwardPass
from ...capture.loop_solvers.function import SolverFunction
from ...capture.own_solver.base import Change, OwnSolver
from ...capture.own_solver.configured import ConfiguredSolver
from ...capture.runner import Runner
from ...capture.silva import solver_record
from ...capture.trace import Trace
from ...measure.depth.scores import Outcome, outcome_of
from ...measure.depth.solvers import StandIn
from ...measure.probe import Probe
from ...report.depth import Idleness
from ...report.document import FIXED_POINT_RULES, Finding
from ...report.point import Point
from ...rules.gate import judge_point
from ...runtime.batches import Batches
from ...runtime.call import Call
from ...runtime.snapshot import same_values
from ..assembly import assemble_point, with_description
from ..batch import Batch, BatchPoint, split_state, with_reruns, without_padding
from ..plan import Plan
from ..readings import Readings
from ..scheduler import Task, take_measurements
from . import tolerances as tol
from .same_path import with_what_is_known
from .search import Candidate


def objections(point: Point, plan: Plan, allowed_share: float) -> list[Finding]:
    """Return the findings against a stable fixed point, whatever rules the settings skip."""
    settings = plan.settings.at(point.name).model_copy(update={"allowed_share": allowed_share})
    return [
        finding.model_copy(update={"rule": name})
        for name in FIXED_POINT_RULES
        for finding in judge_point(plan.rules[name], point, settings)
        if finding.status != "pass" and finding.deciding
    ]


def opened(
    forward_pass: ForwardPass, equilibrium: Equilibrium, runner: Runner, plan: Plan
) -> BatchPoint:
    """Return one point of a pass, split into samples and without its padding."""
    point = split_state(equilibrium, runner.subject, plan, 0)
    (point,) = with_reruns(Batch(forward_pass, [point]), runner, plan).points
    return without_padding(
        point, runner.subject.real_positions(forward_pass.call, plan.settings.mask)
    )


@dataclass
class Verification:
    """What a change did, on the batches that it was tried on."""

    runner: Runner
    """Runs the model with the change, as far as that can be made from outside."""
    points: list[Point] = field(default_factory=list)
    """The point as each batch gave it."""
    objections: list[Finding] = field(default_factory=list)
    missed: int = 0
    """The number of samples that stay unsound."""
    is_sound: list[bool] = field(default_factory=list)
    """Whether each sample is known to have reached a stable fixed point."""
    is_complete: bool = False
    calls: int = 0
    own_calls: int = 0
    outcomes: list[tuple[Outcome, Outcome]] = field(default_factory=list)
    """Each batch's answers without any advice, and under this change."""
    are_classes: bool = False
    collapses: bool = True
    """Whether every input now ends at the same state."""

    def answers(self) -> tuple[Outcome, Outcome] | None:
        """Return the outcomes before and after on all the batches, if each had answers."""
        if not self.outcomes or len(self.outcomes) < len(self.points):
            return None
        before, after = (reduce(Outcome.merged, each) for each in zip(*self.outcomes, strict=True))
        return before, after


@dataclass(frozen=True)
class Verifier:
    """Tries changes of one point, on a model that `runner` runs with the advice so far."""

    name: str
    batches: Batches
    runner: Runner
    original: Runner
    """Runs the model as it is."""
    worst: ForwardPass
    """Its pass on the worst batch."""
    plan: Plan
    solver_of: Callable[[Probe, Candidate], OwnSolver]
    """Returns a candidate's solver for the solve of another batch."""
    measured: BatchPoint | None = None
    """The point in the worst batch with its readings, if no earlier advice has changed it."""

    def verify(self, candidate: Candidate, equilibrium: Equilibrium, most: int) -> Verification:
        """Return what a candidate does on every batch, or until over `most` samples are missed.

        The whole model runs with the change if it holds the settings, or if an adapter runs its
        solver. Otherwise the solver is run by itself, and the model goes on from its result. Its f
        is then that of a pass with the settings that the model does hold, since f may read them.
        """
        change, solver, runner = candidate.change, candidate.method.solver, self.runner
        held = {path: change[name] for name, path in solver.attributes.items() if name in change}
        if held and _is_costly_to_record(candidate, equilibrium):
            alone = self._on([self.worst.call], Verification(runner), candidate, {}, most)
            if alone.missed > most:
                return alone
        if len(held) == len(change):
            runner = runner.with_attributes(held)
        elif equilibrium.own_solver is not None:
            runner = runner.with_change(equilibrium.key, change)
        has_no_loop = all(each.own_solver and not each.nested for each in self.worst.equilibria)
        if has_no_loop and runner is not self.runner:
            runner = replace(runner, finds_loops=False)
        return self._on(self.batches, Verification(runner), candidate, held, most)

    def _on(
        self,
        calls: Iterable[Call],
        verification: Verification,
        candidate: Candidate,
        held: Change,
        most: int,
    ) -> Verification:
        """Fill a verification from some batches. `held` has the settings that the model holds."""
        change, runner = candidate.change, verification.runner
        is_apart = runner is self.runner
        if is_apart and held:
            runner = runner.with_attributes(held)
        for call in calls:
            if call.rows == 0:
                continue
            own = self._original_pass(call)
            solve = next((each for each in own.equilibria if each.name == self.name), None)
            if solve is None:
                continue
            changed = own if runner is self.original else runner.capture(call)
            twin = changed.counterpart(solve, own)
            if changed.error or twin is None:  # The model cannot run on with these settings.
                return verification
            if is_apart and held and _ignores_its_budget(twin, solve, candidate):
                return verification
            point = opened(changed, twin, runner, self.plan)
            own_calls = _calls(solve)
            if is_apart:
                twin.bindings.restore()
                solver = self.solver_of(point.probe, candidate)
                if isinstance(solver, SolverFunction) and not held:
                    own_calls = solver.calls
                changed, point = self._solved_apart(runner, changed, twin, solver, change)
            is_longer_run = not candidate.method.change and not candidate.method.replaces_solver
            self._add_point(verification, point, is_longer_run and self._is_worst(call))
            self._add_answers(verification, own, changed)
            verification.own_calls += own_calls
            if verification.missed > most:
                return verification
        verification.is_complete = bool(verification.points)
        return verification

    def _original_pass(self, call: Call) -> ForwardPass:
        """Return a pass of the model as it is. That of the worst batch is at hand."""
        if self._is_worst(call):
            return replace(self.worst, call=call)
        return self.original.capture(call)

    def _is_worst(self, call: Call) -> bool:
        known = self.worst.call.tensors
        return len(known) == len(call.tensors) and all(map(_is_same, known, call.tensors))

    def _solved_apart(
        self, runner: Runner, like: ForwardPass, old: Equilibrium, solver: OwnSolver, change: Change
    ) -> tuple[ForwardPass, BatchPoint]:
        """Return a pass and its point as they would be, had its solver run with the change."""
        trace = Trace(old.layouts)
        z = solver.run(change, trace.recording(old.f))
        ran = old.solver.model_copy(update={"iterations": len(trace)})
        if isinstance(solver, ConfiguredSolver):
            ran = solver_record(solver.config(change), len(trace))
        elif solver.damping and solver.damping in change and not ran.accelerated:
            ran = ran.model_copy(update={"alpha": change[solver.damping]})
        new = replace(old, z=z, solver=ran, trace=trace)
        # The outputs see a nested solve only through another, which cannot be steered so.
        output = None if old.nested else runner.steered_output(like, old, z)
        equilibria = [new if each is old else each for each in like.equilibria]
        changed = replace(like, equilibria=equilibria, output=output, shortcuts={})
        return changed, opened(changed, new, runner, self.plan)

    def _judged(self, point: BatchPoint) -> tuple[Point, Readings, list[Finding]]:
        """Return a point as the fixed-point rules see it, its readings, and their objections."""
        plan, probe = self.plan, point.probe
        needs = [need for name in FIXED_POINT_RULES for need in plan.rules[name].needs]
        wanted = [each.name for each in plan.with_dependencies([*needs, "curves", "idleness"])]
        (new,) = take_measurements(plan.measurements, [Task(probe, wanted, point.readings)])
        readings = with_description(point).merged(new)
        measured = assemble_point(self.name, readings, probe.samples.count)
        return measured, readings, objections(measured, plan, 0.0)

    def _add_point(self, verification: Verification, point: BatchPoint, goes_on: bool) -> None:
        """Add one batch's point, as the change left it. It `goes_on` from the `measured` one."""
        probe = point.probe
        known = with_what_is_known(point, self.measured) if goes_on and self.measured else None
        measured, readings, against = self._judged(known or point)
        if known and any(finding.status == "unmeasured" for finding in against):
            measured, readings, against = self._judged(point)
        named = {sample for finding in against for sample in finding.samples}
        counts = [finding.affected or probe.samples.count for finding in against]
        verification.points.append(measured)
        verification.objections += against
        missed = max([len(named), *counts])
        verification.missed += missed
        all_are_named = missed == len(named)
        verification.is_sound += [all_are_named and i not in named for i in probe.indices]
        verification.calls += _calls(probe.equilibrium)
        verification.collapses &= _has_collapsed(probe, readings.records.get("idleness"))

    def _add_answers(
        self, verification: Verification, own: ForwardPass, changed: ForwardPass
    ) -> None:
        """Add how one batch's answers fare, without any advice and under the change."""
        if own.output is None or changed.output is None:
            return
        states = [equilibrium.z for equilibrium in own.equilibria]
        answers = self.plan.scorer.answers(self.runner.subject, own.call, own.output, states)
        if answers is not None:
            outcomes = outcome_of(answers, own.output), outcome_of(answers, changed.output)
            verification.outcomes.append(outcomes)
            verification.are_classes = answers.are_classes


def _is_costly_to_record(candidate: Candidate, equilibrium: Equilibrium) -> bool:
    """Return whether a hand-written loop would run so long that it is first tried by itself.

    A pass of the model records every operation of such a loop, at many times the loop's own cost.
    """
    can_run_alone = not isinstance(candidate.method.solver, StandIn)
    return equilibrium.own_solver is None and can_run_alone and candidate.calls > tol.SLOW_STEPS


def _ignores_its_budget(changed: Equilibrium, own: Equilibrium, candidate: Candidate) -> bool:
    """Return whether a loop ran as long as before, though the model's budget for it was raised."""
    solver, call = candidate.method.solver, own.loop_call
    is_set = solver.budget in candidate.change and solver.budget in solver.attributes
    runs_to_its_end = call is not None and not call.has_stop_test
    return is_set and runs_to_its_end and 0 < _calls(own) == _calls(changed)


def _is_same(a: Tensor, b: Tensor) -> bool:
    return a is b or (a.layout == torch.strided and same_values(a, b))


def _calls(equilibrium: Equilibrium) -> int:
    """Return how often a solve called f. A marked one leaves no trace, but may say."""
    return len(equilibrium.trace) or equilibrium.solver.iterations or 0


def _has_collapsed(probe: Probe, idleness: Idleness | None) -> bool:
    """Return whether a model's solve now ends at zero, or at one state for every input."""
    if probe.subject.is_one_solve:  # It has no answers to lose.
        return False
    if idleness is None or idleness.spread is None:
        return bool(probe.vanishing.all())
    return idleness.spread <= tol.COLLAPSED_SPREAD
