"""The advice for one point: ever larger changes to its solver, until one holds."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain

from silva_networks.solvers import SolverConfig

from ...capture.loop_solvers.plain import PlainLoop
from ...capture.own_solver.base import OwnSolver, config_line
from ...capture.own_solver.configured import ConfiguredSolver
from ...capture.runner import Runner
from ...measure.depth.budgets import step_follows_budget
from ...measure.depth.solvers import StandIn, solver_of
from ...measure.measurement import Records
from ...measure.probe import Probe
from ...measure.solver_search import best_alpha, guiding_eigenvalues
from ...report.advice import Advice, Trial
from ...report.point import Point
from ...report.record import by_sample
from ..batch import BatchPoint
from . import tolerances as tol
from .causes import batch_wide_stop
from .longer_run import with_longer_run
from .methods import batch_dims_of, dampings, larger_budgets, other_solvers
from .refusals import cures_all_but_a_few, nothing_works, spoils_the_answers
from .search import Candidate, Method, Search
from .verification import Verification, Verifier, objections


@dataclass(frozen=True)
class Recommendation:
    """The outcome of advising one point."""

    advice: Advice | None = None
    refusal: str | None = None
    """Why there is no advice, and what may help."""
    trials: list[Trial] = field(default_factory=list)
    failure: str | None = None
    """Why the search could not be made."""
    runner: Runner | None = None
    """A runner under which the model takes the advice."""
    longer_run: Verification | None = None
    """What the point's own iteration did on every sample when it was only left to run longer."""

    def added_to(self, point: Point) -> Point:
        """Return the point with this outcome."""
        changes = {
            "advice": self.advice,
            "trials": self.trials,
            "no_advice": self.refusal,
            "unmeasured": point.unmeasured | ({"advice": self.failure} if self.failure else {}),
        }
        point = point.model_copy(update=changes)
        return with_longer_run(point, self.longer_run) if self.longer_run else point


def recommend(point: Point, hardest: BatchPoint, verifier: Verifier) -> Recommendation:
    """Return the advice for one point, from a search on its solve in the worst batch."""
    solver = solver_of(hardest.probe)
    adviser = _Adviser(point, hardest, verifier, solver)
    recommendation = adviser.recommendation()
    if isinstance(solver, PlainLoop) and adviser.has_wrong_variables:
        adviser = _Adviser(point, hardest, verifier, solver.named_as(None))
        recommendation = adviser.recommendation()
    trials = list(adviser.trials.values())
    return replace(recommendation, trials=trials, longer_run=adviser.longer_run)


class _Adviser:
    """Tries ever larger changes to one point's solver, until one holds on every sample."""

    def __init__(
        self, point: Point, hardest: BatchPoint, verifier: Verifier, solver: OwnSolver
    ) -> None:
        self._point, self._probe, self._verifier = point, hardest.probe, verifier
        self._solver, self._records = solver, Records(hardest.readings.records)
        share = verifier.plan.settings.at(point.name).allowed_share
        self._allowed = math.floor(share * len(point.finite))
        self._few = max(self._allowed, 1, math.floor(tol.FEW_SAMPLES * len(point.finite)))
        faults = {finding.rule for finding in objections(point, verifier.plan, share)}
        allowed_here = math.floor(share * self._probe.samples.count)
        self._search = Search(self._probe, allowed_here, faults == {"far-from-equilibrium"})
        self._is_only_slow = not faults
        self._cause = batch_wide_stop(self._probe, solver)
        self._verified: list[tuple[Candidate, Verification]] = []
        self._near_misses: list[Candidate] = []
        self.trials: dict[tuple[str, float], Trial] = {}
        self.has_wrong_variables = False
        """Whether a loop did not follow the attributes that were taken for its settings."""
        self.longer_run: Verification | None = None
        """The best complete run under a change of the budget and the stopping test alone."""

    def recommendation(self) -> Recommendation:
        """Return the first change that holds, or else why there is none."""
        for candidates in self._by_method():
            for candidate in candidates:
                if not self._is_worth_verifying(candidate):
                    continue
                if not self._verifier.batches.repeatable:
                    why = "Advice needs a second pass over the data; pass a DataLoader."
                    return self._refused(why)
                verification = self._verify(candidate)
                if verification.is_complete and verification.missed <= self._allowed:
                    return self._if_the_answers_hold(candidate, verification)
                if self.has_wrong_variables or len(self._verified) >= tol.MOST_VERIFICATIONS:
                    return self._without_advice()
                if any(each.rule == "unstable" for each in verification.objections):
                    break  # No tighter solve cures that.
        return self._without_advice()

    def _by_method(self) -> Iterator[Iterator[Candidate]]:
        """Yield the candidates of each method: the own solver, other dampings, other solvers."""
        solver, probe = self._solver, self._probe
        if isinstance(solver, StandIn):
            yield larger_budgets(solver, probe.targets.residual)
        else:
            yield from self._cheapest_first(self._own_methods())
        yield from self._cheapest_first(other_solvers(solver, probe, self._alpha))

    def _own_methods(self) -> Iterator[Method]:
        yield Method(self._solver, {})
        yield from dampings(self._solver, self._alpha)

    @cached_property
    def _alpha(self) -> float:
        """The damping that the spectrum suggests. It is costly, and more steps often suffice."""
        self._probe.equilibrium.bindings.restore()
        eigenvalues = guiding_eigenvalues(self._probe, self._records)
        return best_alpha(eigenvalues) or min(1.0, self._probe.alpha)

    def _cheapest_first(self, methods: Iterable[Method]) -> Iterator[Iterator[Candidate]]:
        """Yield each method's candidates in turn. Those of one that is slow wait for the rest."""
        slow = []
        for method in methods:
            self._probe.equilibrium.bindings.restore()
            candidates = self._search.candidates(method)
            if (first := next(candidates, None)) is None:
                continue
            self._note_trial(first)
            if first.calls > max(tol.SLOW_STEPS, method.solver.allowance):
                slow.append((first, candidates))
            else:
                yield chain([first], candidates)
        for first, candidates in sorted(slow, key=lambda pair: pair[0].calls):
            yield chain([first], candidates)

    def _note_trial(self, candidate: Candidate) -> None:
        name, alpha = _solver_and_alpha(candidate, self._point)
        self.trials[name, alpha] = Trial(
            solver=name,
            alpha=alpha,
            iterations=None if candidate.missed else candidate.steps,
            residual=candidate.residual,
            missed=candidate.missed,
        )

    def _is_worth_verifying(self, candidate: Candidate) -> bool:
        tried = (each for each, _ in self._verified)
        if any(each[:2] == candidate[:2] for each in tried):
            return False
        if self._is_only_slow:
            is_cheap = candidate.calls <= tol.WORTHWHILE_SAVING * len(self._probe.equilibrium.trace)
            return bool(candidate.change) and is_cheap and not candidate.missed
        if candidate.change and self._allowed < candidate.missed <= self._few:
            self._near_misses.append(candidate)
        return bool(candidate.change) and candidate.missed <= self._allowed

    def _verify(self, candidate: Candidate) -> Verification:
        equilibrium, solver = self._probe.equilibrium, candidate.method.solver
        verification = self._verifier.verify(candidate, equilibrium, self._few)
        self._verified.append((candidate, verification))
        if isinstance(solver, PlainLoop) and verification.runner is not self._verifier.runner:
            ran = [point.solver for point in verification.points]
            self.has_wrong_variables = not solver.was_obeyed(candidate.change, ran)
        sets_budget = solver.budget in candidate.change and solver.budget in solver.attributes
        if isinstance(solver, PlainLoop) and sets_budget:
            self.has_wrong_variables |= not verification.points
            # The search held f fixed, so its budget says nothing of a model whose f then changes.
            if verification.missed > self._allowed:
                self.has_wrong_variables |= self._probe.shared(step_follows_budget)
        if verification.is_complete and not self.has_wrong_variables:
            self._note_complete(candidate, verification)
        equilibrium.bindings.restore()
        return verification

    def _note_complete(self, candidate: Candidate, verification: Verification) -> None:
        """Keep what a run on every sample showed, whether or not its change is advised."""
        key, method = _solver_and_alpha(candidate, self._point), candidate.method
        if (trial := self.trials.get(key)) is not None:
            self.trials[key] = trial.model_copy(update={"unsound": verification.missed})
        is_best = self.longer_run is None or verification.missed < self.longer_run.missed
        if is_best and not method.change and not method.replaces_solver:
            self.longer_run = verification

    def _if_the_answers_hold(
        self, candidate: Candidate, verification: Verification
    ) -> Recommendation:
        if refusal := spoils_the_answers(_edit(candidate), verification, self._point):
            return self._refused(refusal)
        return Recommendation(self._advice(candidate, verification), runner=verification.runner)

    def _refused(self, refusal: str) -> Recommendation:
        if self._is_only_slow:
            return Recommendation()
        return Recommendation(refusal=f"{self._cause} {refusal}".strip())

    def _without_advice(self) -> Recommendation:
        """Return the change that came nearest, if it leaves few samples, or else why none works."""
        if self._is_only_slow or self.has_wrong_variables:
            return Recommendation()
        if self._near_misses and self._verifier.batches.repeatable:
            self._verify(min(self._near_misses, key=lambda candidate: candidate.missed))
        samples = len(self._point.finite)
        near = [
            (candidate, verification)
            for candidate, verification in self._verified
            if verification.is_complete and 2 * verification.missed < samples
        ]
        if near:
            candidate, verification = min(near, key=lambda pair: pair[1].missed)
            refusal = spoils_the_answers(_edit(candidate), verification, self._point)
            return self._refused(
                refusal or cures_all_but_a_few(_edit(candidate), verification.missed, self._point)
            )
        verifications = [verification for _, verification in self._verified]
        trials = list(self.trials.values())
        return self._refused(
            nothing_works(self._point, self._probe, self._records, trials, verifications)
        )

    def _advice(self, candidate: Candidate, verification: Verification) -> Advice:
        solver, change, points = candidate.method.solver, candidate.change, verification.points
        name, alpha = _solver_and_alpha(candidate, self._point)
        budget = change.get(solver.budget, solver.allowance)
        if isinstance(solver, ConfiguredSolver):
            config = solver.config(change)
        else:
            config = self._equivalent_config(name, alpha, budget)
        if candidate.method.replaces_solver:
            change = {"anderson_batch_dims": config.anderson_batch_dims, **change}
        worst = max(points, key=lambda point: _largest(point.residual))
        before, after = verification.answers() or (None, None)
        return Advice(
            solver=name,
            alpha=alpha,
            max_iter=budget,
            verified=True,
            config=config_line(config),
            residual=_largest(worst.residual),
            damped_radius=max(_largest(point.damped_radius) for point in points),
            curve=worst.curves[0].residual,
            change=dict(change),
            edit=_edit(candidate),
            budget=solver.budget,
            attributes={k: path for k, path in solver.attributes.items() if k in change},
            replaces_solver=candidate.method.replaces_solver,
            holds_step=_holds_step(candidate, self._probe),
            cause=self._cause,
            missed=verification.missed,
            metric_name=after.score.metric if after and after.score else None,
            metric=after.metric if after else None,
            own_metric=before.metric if before else None,
            agreement=after.agreement.value if after and verification.are_classes else None,
            calls=verification.calls / len(points),
            own_calls=verification.own_calls / len(points),
        )

    def _equivalent_config(self, name: str, alpha: float, budget: int) -> SolverConfig:
        """Return the config under which `fixed_point` does about what another solver is to do."""
        own = self._probe.own_config
        return SolverConfig(
            solver=name if name in ("picard", "anderson", "broyden") else own.solver,
            alpha=min(1.0, alpha),
            max_iter=budget,
            tol=float(f"{max(own.tol, tol.GOALS[1] * self._probe.targets.residual):.0e}"),
            stop_mode="relative",
            anderson_batch_dims=batch_dims_of(self._probe),
        )


def _edit(candidate: Candidate) -> str:
    solver = candidate.method.solver
    if candidate.method.replaces_solver and isinstance(solver, ConfiguredSolver):
        line = config_line(solver.config(candidate.change))
        return f"replace the solver by `silva_networks.fixed_point(f, z0, {line}).z`"
    return solver.edit(candidate.change)


def _holds_step(candidate: Candidate, probe: Probe) -> bool:
    """Return whether hand-written code got another budget that the model did not see."""
    solver = candidate.method.solver
    is_unseen = solver.budget in candidate.change and solver.budget not in solver.attributes
    return is_unseen and probe.equilibrium.own_solver is None


def _solver_and_alpha(candidate: Candidate, point: Point) -> tuple[str, float]:
    """Return the name of a candidate's solver, in our terms, and its damping."""
    solver, change = candidate.method.solver, candidate.change
    alpha = {**solver.settings, **change}.get(solver.damping or "", point.solver.alpha)
    return solver.name_under(change) or point.solver.name, alpha


def _largest(values: Sequence[float | None]) -> float:
    return max(by_sample(values).values(), default=0.0)
