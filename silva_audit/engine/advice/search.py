"""Looking for the budget and tolerance under which a solver converges on one batch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from silva_networks.field import Map
from silva_networks.precision import widened

from ...capture.own_solver.base import Change, Counted, OwnSolver
from ...measure.probe import Probe
from ...measure.steps import Steps, for_many_solves, stepping
from . import tolerances as tol


class Method(NamedTuple):
    """A solver with its damping: all of a change but the budget and the tolerance."""

    solver: OwnSolver
    change: Change
    replaces_solver: bool = False


class Candidate(NamedTuple):
    """The best that a method did on the batch."""

    method: Method
    change: Change
    """The whole change, with headroom in any raised budget."""
    steps: int
    calls: int
    """Those of f. They include any that follow the last step, to finish or to judge the state."""
    missed: int
    """The samples whose residual stayed above the limit."""
    residual: float


class _Run(NamedTuple):
    budget: int
    calls: int
    residuals: Tensor


@dataclass(frozen=True)
class Search:
    """Runs methods on the solve of one probe, of whose samples `allowed` may stay unconverged."""

    probe: Probe
    allowed: int
    is_only_far: bool
    """Whether the solve's one fault is its distance, which only a smaller residual can cure."""

    def candidates(self, method: Method) -> Iterator[Candidate]:
        """Yield a method's smallest change for ever smaller residuals, until it reaches no more."""
        limit = self.probe.targets.residual
        f = for_many_solves(self.probe)
        own = self._worst(self.probe.residuals(self.probe.z, self.probe.fz))
        to_beat = tol.CLEAR_GAIN * own if self.is_only_far else math.inf
        goals = [max(share * limit, min(limit, self.probe.own_config.tol)) for share in tol.GOALS]
        for goal in [goal for goal in goals if goal < to_beat] or goals[-1:]:
            stopping, runs = self._least_tightening(method, goal, own, f)
            if not runs:
                return
            reached = self._worst(runs[-1].residuals)
            if reached <= goal or reached < to_beat or goal == limit:
                yield self._candidate(method, stopping, runs, reached <= limit)
            if reached > goal:
                return
            to_beat = tol.CLEAR_GAIN * reached

    def _least_tightening(
        self, method: Method, goal: float, own: float, f: Steps
    ) -> tuple[Change, list[_Run]]:
        """Return the loosest stopping test that reaches a goal, or comes nearest, and its runs."""
        best: tuple[Change, list[_Run]] = {}, []
        least = math.inf
        for stopping in method.solver.tightenings(goal, own):
            runs = self._growing_budget(method.solver, {**method.change, **stopping}, goal, f)
            if not runs:
                break
            reached = self._worst(runs[-1].residuals)
            if reached <= goal or reached < tol.CLEAR_GAIN * least or not best[1]:
                best, least = (stopping, runs), reached
            if reached <= goal or not _has_stopped(runs[-1]):
                break
        return best

    def _growing_budget(
        self, solver: OwnSolver, change: Change, goal: float, f: Steps
    ) -> list[_Run]:
        """Return runs with ever larger budgets, until one arrives, stops or shows no promise."""
        runs: list[_Run] = []
        own = solver.allowance
        # Two short runs show a hopeless solve before it has spent a large budget of its own.
        short = [tol.PATIENT_STEPS // 2, tol.PATIENT_STEPS] if own > tol.PATIENT_STEPS else []
        for budget in (*short, own, *(budget for budget in tol.BUDGETS if budget > own)):
            counted = Counted(f.for_solver(solver))
            z = _ending(solver, {**change, solver.budget: budget}, counted)
            if z is None:
                break
            runs.append(_Run(budget, counted.calls, self._residuals(z)))
            if self._worst(runs[-1].residuals) <= goal:
                is_over = budget >= own
            else:
                is_over = _is_hopeless(runs, goal)
            if is_over or _has_stopped(runs[-1]):
                break
        return runs

    def _residuals(self, z: Tensor) -> Tensor:
        """Return each sample's relative residual, or infinity if it is lost or has run away.

        As on z + 1, a residual may be small only beside a state that grew.
        """
        probe, z = self.probe, self.probe.without_padding(z)
        norms, fz = probe.samples.norms, stepping(probe)(z)
        residuals = probe.residuals(z, fz).nan_to_num(math.inf, math.inf)
        start = norms(probe.z0) + norms(self._first_step)
        never_fell = norms(fz - z) > tol.CLEAR_GAIN * start
        has_run_away = never_fell & (residuals <= probe.targets.residual)
        return residuals.masked_fill(has_run_away | (norms(z) > tol.RUNAWAY * start), math.inf)

    @cached_property
    def _first_step(self) -> Tensor:
        return stepping(self.probe)(self.probe.z0)

    def _worst(self, residuals: Tensor) -> float:
        """Return the largest residual but for the allowed ones."""
        ordered = residuals.nan_to_num(math.inf, math.inf).sort(descending=True).values
        return ordered[min(self.allowed, len(ordered) - 1)].item()

    def _candidate(
        self, method: Method, stopping: Change, runs: list[_Run], has_converged: bool
    ) -> Candidate:
        """Return the last run if it converged, or else the first that missed the fewest samples."""

        def missed(run: _Run) -> int:
            return int((run.residuals > self.probe.targets.residual).sum())

        solver, run = method.solver, runs[-1] if has_converged else min(runs, key=missed)
        change = {**method.change, **stopping}
        if run.budget > solver.allowance:
            roomy = round_budget(tol.HEADROOM * min(run.budget, run.calls))
            change[solver.budget] = max(roomy, run.budget)
        change = {k: v for k, v in change.items() if v != solver.settings.get(k)}
        steps = min(run.calls, run.budget)
        return Candidate(method, change, steps, run.calls, missed(run), run.residuals.max().item())


def round_budget(steps: float) -> int:
    """Return the least round number of steps that is no smaller."""
    return next((each for each in tol.BUDGETS if each >= steps), math.ceil(steps / 100) * 100)


def _ending(solver: OwnSolver, change: Change, f: Map) -> Tensor | None:
    """Return where a solver ends, or `None` if it raises, as a hand-written one may at a NaN."""
    try:
        return solver.run(change, f)
    except Exception:
        return None


def _has_stopped(run: _Run) -> bool:
    """Return whether a solver's stopping test ended a run, so that more budget is of no use."""
    return run.calls < run.budget - 1


def _is_hopeless(runs: list[_Run], goal: float) -> bool:
    """Return whether the typical unconverged sample, at its recent pace, would never arrive."""
    last = runs[-1]
    behind = last.residuals > goal
    if not last.residuals[behind].isfinite().any():
        return True
    earlier = [run for run in runs if 2 * run.budget <= last.budget]
    if last.budget < tol.PATIENT_STEPS or not earlier:
        return False
    now, then = widened(last.residuals[behind]), widened(earlier[-1].residuals[behind])
    pace = (then / now).log().nan_to_num(0) / (last.budget - earlier[-1].budget)
    needed = torch.where(pace > 0, (now / goal).log() / pace, math.inf)
    return last.budget + needed.median().item() > tol.BUDGETS[-1]
