"""Checking a model on the training samples, while it is being repaired."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from ...capture.runner import Runner
from ...errors import AuditError
from ...render.report import Report
from ...report.document import FIXED_POINT_RULES, Data, Source
from ...runtime.call import Call
from ...runtime.isolation import own_randomness
from ...runtime.progress import Progress
from ...runtime.snapshot import Snapshot
from ..audit import Origin, run_audit
from ..plan import Plan
from . import tolerances as tol
from .comparison import AnswerChange, compare
from .observation import Lesson, Observation, Solve, observe, own_solvers
from .split import Split

_ORIGIN = Origin(Source(name="the model under repair"), Data(name="training samples"))


@dataclass(frozen=True)
class Check:
    """How near the model is to being repaired.

    Attributes:
        failing: the points that reach no stable fixed point for some training sample.
        stopping_early: those of them whose every miss came of the solver's own stopping test.
        marginal: the points that pass, but so narrowly that unseen samples may not.
        severity: the worst residual, relative to its limit.
        answers: how the answers on the training samples changed.
        loss_on_blends: the loss of answers on blends that were never trained on, if any were tried.
    """

    failing: frozenset[str]
    stopping_early: frozenset[str]
    marginal: frozenset[str]
    severity: float
    answers: AnswerChange
    loss_on_blends: float = 0.0

    @property
    def is_good(self) -> bool:
        """Whether every point passes, and the answers held."""
        return not self.failing and self.answers.held

    @property
    def keeps_answers_safely(self) -> bool:
        """Whether the answers held with room to spare."""
        allowed = self.answers.allowed
        return self.answers.loss <= tol.SAFE_LOSS_SHARE * allowed and self.loss_on_blends <= allowed

    @property
    def rank(self) -> tuple[float, ...]:
        """A key that sorts the better check first.

        Its entries say whether a point fails, whether answers were lost, whether a point has no
        margin, and then by how much.
        """
        if self.failing:
            return True, not self.answers.held, True, self.severity
        loss = self.answers.loss + self.loss_on_blends
        return False, not self.answers.held, bool(self.marginal), loss


class Checker:
    """Compares the model, as it is at each moment, with the model that it was given.

    Attributes:
        first: what that model made of each batch of training samples.
        latest: the same, as of the last `refresh`.
        solvers: each point's own solver, as it was given.
        budgets: the steps that each point's solver may take now.
    """

    def __init__(
        self, runner: Runner, plan: Plan, split: Split, allowed_loss: float, progress: Progress
    ) -> None:
        self.runner, self.plan, self.progress = runner, plan, progress
        self._allowed_loss, self._split = allowed_loss, split
        self._as_given = Snapshot(runner.subject.root)
        self.first = self.latest = self.observe(split.training, "Noting the model's answers")
        self._reference = self.first
        if split.checking is not split.training:
            self._reference = self.observe(split.checking, "Noting the model's answers")
        hardest = sorted(self.first, key=lambda each: -each.severity)[: tol.AUDITED_BATCHES]
        self._hardest = self._audited = [each.call for each in hardest]
        self.solvers = own_solvers(runner, self._hardest[0], plan)
        self.budgets = {name: solver.allowance for name, solver in self.solvers.items()}
        for observation in (*self.first, *self._reference):
            for name, solve in observation.solves.items():
                steps = solve.solver.max_iter or solve.solver.iterations or tol.ASSUMED_BUDGET
                self.budgets[name] = max(steps, self.budgets.get(name, 0))

    def observe(self, calls: Sequence[Call], stage: str) -> list[Observation]:
        """Return what the model makes of these batches now, and show the progress."""
        observations = []
        for done, call in enumerate(calls):
            self.progress(stage, done, len(calls))
            observations.append(observe(self.runner, call, self.plan))
        return observations

    def refresh(self) -> None:
        """Observe the batches to train on again, after a change to what their solves hold."""
        self.latest = self.observe([each.call for each in self.first], "Capturing the loops again")

    def seed_of_round(self, number: int) -> int:
        """Return the seed of a round's blends and steps, by which a resumed round repeats them."""
        return (self.runner.seed + 1 + number) % 2**32

    def lessons(self, seed: int, is_stale: bool) -> list[Lesson]:
        """Return the training samples and new blends, with the answers of the given model.

        If `is_stale`, what was captured of that model's solves no longer holds.
        """
        if is_stale:
            self.refresh()
        blends = self._new_blends(tol.BLENDS, seed)
        latest = blends
        if self.latest is not self.first:
            latest = self.observe([each.call for each in blends], "Capturing the loops again")
        pairs = zip([*self.first, *blends], [*self.latest, *latest], strict=True)
        return [Lesson(*pair) for pair in pairs]

    def _new_blends(self, count: int, seed: int) -> list[Observation]:
        """Return what the given model makes of new blends, but for those that it refuses."""
        with own_randomness(seed):
            calls = self._split.blends(count)
        observations = []
        with self.runner.subject.borrowed(None):
            self._as_given.restore()
            for done, call in enumerate(calls):
                self.progress("Noting the model's answers on blends", done, len(calls))
                with suppress(AuditError):
                    observations.append(observe(self.runner, call, self.plan))
        return observations

    @cached_property
    def _trial_blends(self) -> list[Observation]:
        return self._new_blends(tol.TRIAL_BLENDS, self.runner.seed)

    def first_check(self, is_known_to_fail: bool) -> Check:
        """Return the check of the model as it was given.

        Unless it `is_known_to_fail`, the radius of every training sample is measured.
        """
        if not is_known_to_fail:  # What only the radii show must not drop out of later checks.
            self._audited = [each.call for each in self._reference]
        return self._check(self._reference, self._audited)

    def check(self, with_blends: bool = False) -> Check:
        """Return a check of all training samples. Radii are measured as in the first.

        `with_blends`, a point is also marginal if it misses a blend that was never trained on.
        """
        calls, stage = [each.call for each in self._reference], "Checking the training samples"
        check = self._check(self.observe(calls, stage), self._audited)
        if not with_blends or check.failing - check.stopping_early or not self._trial_blends:
            return check
        blends = self.observe([each.call for each in self._trial_blends], stage)
        missing = {name for name, solve in self._spent(blends) if solve.severity > 1}
        loss = compare(self._trial_blends, blends, self._allowed_loss).loss
        return replace(check, marginal=check.marginal | missing, loss_on_blends=loss)

    def audit_hardest(self) -> Report:
        """Return an audit of the hardest training samples, with advice on their solvers."""
        return self._audit(self._hardest, "default", "Trying solver settings")

    def _check(self, observations: Sequence[Observation], audited: Sequence[Call]) -> Check:
        solves = [pair for each in observations for pair in each.solves.items()]
        failing = {name for name, solve in solves if solve.severity > 1}
        spent = self._spent(observations)
        stopping_early = failing - {name for name, solve in spent if solve.severity > 1}
        marginal = self.marginal(observations)
        if not failing:
            report = self._audit(audited, "quick", "Measuring the radii")
            failing, marginal = failing_points(report), marginal | nearly_too_far(report)
        return Check(
            failing=frozenset(failing),
            stopping_early=frozenset(stopping_early),
            marginal=frozenset(marginal - failing),
            severity=max(each.severity for each in observations),
            answers=compare(self._reference, observations, self._allowed_loss),
        )

    def marginal(self, observations: Sequence[Observation]) -> set[str]:
        """Return the points that spent their budget, and ended near their limit or above it."""
        return {
            name for name, solve in self._spent(observations) if solve.severity > tol.SAFE_SHARE
        }

    def _spent(self, observations: Sequence[Observation]) -> list[tuple[str, Solve]]:
        """Return the solves that used their whole budget. The others would only stop sooner."""
        solves = (pair for each in observations for pair in each.solves.items())
        return [(n, solve) for n, solve in solves if not solve.stopped_within(self.budgets.get(n))]

    def _audit(self, calls: Sequence[Call], effort: str, stage: str) -> Report:
        """Return an audit by the rules on fixed points, less those that the settings leave out."""
        settings = self.plan.settings
        rules = [rule for rule in FIXED_POINT_RULES if rule in (settings.select or [rule])]
        changes = {"select": tuple(rules) or settings.select, "effort": effort, "strict": False}
        plan = replace(self.plan, settings=settings.model_copy(update=changes))
        shown = as_stage(self.progress, stage)
        return run_audit(self.runner.subject, list(calls), plan, _ORIGIN, progress=shown)


def as_stage(progress: Progress, stage: str) -> Progress:
    """Return a function that shows all of an audit's progress as one stage of the repair."""
    return lambda _, done, total: progress(stage, done, total)


def failing_points(report: Report) -> set[str]:
    """Return the points that a report does not show to reach a stable fixed point."""
    return {
        finding.point
        for finding in report.findings
        if finding.rule in FIXED_POINT_RULES and finding.point is not None
        if finding.status == "fail" or (finding.status == "unmeasured" and finding.deciding)
    }


def nearly_too_far(report: Report) -> set[str]:
    """Return the points that end barely near enough to their fixed point, as slow ones do."""
    return {
        finding.point
        for finding in report.findings
        if finding.rule == "far-from-equilibrium" and finding.status == "pass" and finding.point
        if finding.value and finding.limit and finding.value > tol.SAFE_DISTANCE * finding.limit
    }
