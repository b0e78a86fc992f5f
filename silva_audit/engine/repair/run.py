"""A repair from end to end."""

import time
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from ...capture.runner import Runner
from ...errors import AuditError
from ...render.report import Report
from ...report.document import FIXED_POINT_RULES, ReportData
from ...report.wording import listed
from ...runtime.batches import Batches
from ...runtime.isolation import isolated
from ...runtime.progress import Progress
from ...runtime.subject import Subject
from ..audit import Origin, run_audit
from ..plan import Plan
from ..scoring import study_labels
from . import tolerances as tol
from .checks import Checker, as_stage, failing_points, nearly_too_far
from .comparison import AnswerChange, compare
from .observation import observe
from .request import Request
from .result import Repair
from .rounds import Tuned, tune_in_rounds
from .solver_settings import SolverSettings
from .split import split_data

_FAULTS_OF_THE_CODE = ("random-transition", "stateful-transition", "wrong-jacobian")


def run_repair(
    subject: Subject,
    inputs: Any,
    plan: Plan,
    origin: Origin,
    request: Request,
    *,
    labels: Any = None,
    baseline: ReportData | None = None,
    progress: Progress,
) -> Repair:
    """Return the repair of a subject, which is left as it was found, whatever happens.

    The held-out samples are audited twice. No setting or weight is chosen by them.
    """
    settings, began = plan.settings, time.perf_counter()
    plan = replace(plan, scorer=plan.scorer.fresh(baseline.quality if baseline else None))
    with isolated(settings.seed, settings.timeout), subject.borrowed(settings.device):
        runner = Runner(subject, plan.adapters, settings.seed)
        batches = Batches(inputs, subject.forward, None, labels)
        split = split_data(batches, runner, plan)
        with subject.borrowed(None):  # A pass leaves its traces until its borrow ends.
            study_labels([*split.checking, *split.held_out], runner, plan.scorer)
        note = "; ".join(filter(None, (origin.data.note, split.note)))
        origin = replace(origin, data=origin.data.model_copy(update={"note": note}))

        audit = partial(run_audit, subject, split.held_out, plan, origin, baseline=baseline)
        # Advice is sought on the training samples, so a search here would only cost time.
        before = audit(progress=as_stage(progress, "Auditing the held-out samples"), advises=False)
        if obstacle := _obstacle(before):
            unchanged = AnswerChange(1.0, 0.0, "agreement", request.allowed_loss)
            return Repair(before, before, unchanged, notes=[obstacle])
        earlier = [observe(runner, call, plan) for call in split.held_out]
        _make_trainable(subject.root)
        checker = Checker(runner, plan, split, request.allowed_loss, progress)
        solvers = SolverSettings(checker, request)
        tuned, is_failing = Tuned(), bool(failing_points(before))
        if is_failing or request.max_steps or not split.is_made_up:
            tuned = _cure(checker, solvers, request, is_failing, _can_judge_tuning(before))
        after, later = before, earlier
        if tuned.weights or solvers.changes:
            after = audit(progress=as_stage(progress, "Auditing the repaired model"))
            later = [observe(runner, call, plan) for call in split.held_out]
        is_marginal = tuned.is_marginal or bool(checker.marginal(later) | nearly_too_far(after))
    repair = Repair(
        before,
        after,
        compare(earlier, later, request.allowed_loss),
        weights=tuned.weights,
        changes=solvers.changes,
        edits=solvers.edits,
        steps=tuned.steps,
        training_samples_pass=tuned.passes or split.is_made_up,
        is_for_one_sample=split.is_made_up,
        seconds=round(time.perf_counter() - began, 2),
        _attributes=solvers.attributes,
        _adapters=plan.adapters,
    )
    ending = _limits(repair, is_marginal) if repair.succeeded else _next_steps(repair)
    return replace(repair, notes=[*solvers.notes, *tuned.notes, *ending])


def _can_judge_tuning(before: Report) -> bool:
    """Return whether enough was held out to show that other weights keep the answers."""
    has_graphs = any(point.sample_unit == "graph" for point in before.points)
    return has_graphs or before.provenance.data.samples >= tol.FEWEST_HELD_OUT


def _cure(
    checker: Checker, settings: SolverSettings, request: Request, is_failing: bool, may_tune: bool
) -> Tuned:
    """Set the solvers, and if that is not enough fine-tune. Return what the fine-tuning did.

    `is_failing` says whether the held-out samples failed, which the training samples may not show.
    """
    check = checker.check() if settings.cut_budgets() else checker.first_check(is_failing)
    points = check.failing
    if is_failing and not points:
        # Failures are rare, then, and the aim's margin is what prevents them.
        points = check.marginal or frozenset(checker.budgets)
    if not points and check.answers.held:
        return Tuned()
    if check.failing and settings.try_advice():
        return Tuned()
    if settings.raise_budgets(points) and checker.check().is_good:
        return Tuned()
    if not may_tune:
        note = (
            f"No weight was tuned: fewer than {tol.FEWEST_HELD_OUT} held-out samples cannot show "
            f"that the answers hold. Give at least {tol.FEWEST_HELD_OUT * tol.HELD_OUT_ONE_IN}."
        )
        return Tuned(passes=not check.failing, notes=[note])
    if settings.changes:
        checker.refresh()
    tuned = tune_in_rounds(checker, points or frozenset(checker.budgets), request)
    if not tuned.weights:
        return replace(tuned, passes=not check.failing)
    if not tuned.passes:
        # A transition that now contracts may need only a tighter stop.
        return replace(tuned, passes=settings.try_advice(), is_marginal=False)
    return tuned


def _obstacle(before: Report) -> str | None:
    """Return why no repair can be tried, if none can."""
    if not before.points:
        return "No equilibrium was found, so there is nothing that a repair could work on."
    for point in before.points:
        if point.breakdown and point.breakdown.given:
            return f"There is NaN or Inf in {point.breakdown.given}. Take it out, and repair again."
        if any(hazard.is_a_fault and "eval" in hazard.modes for hazard in point.hazards):
            return (
                f"The f of {point.name} is not a function of the state alone, even in eval mode. "
                "No setting or weight cures that: edit the code as the audit's remedy says, and "
                "repair again."
            )
    faults = [f for f in before.findings if f.status == "fail" and f.rule in _FAULTS_OF_THE_CODE]
    if faults:
        remedies = " ".join(dict.fromkeys(fault.remedy for fault in faults if fault.remedy))
        return (
            f"No setting or weight cures {listed(fault.rule for fault in faults)}, so none was "
            f"tried. {remedies} Edit the code, or waive the rule, and repair again."
        )
    return None


def _make_trainable(root: nn.Module) -> None:
    """Thaw a model that is frozen whole, as for inference. Single frozen layers stay frozen."""
    if any(parameter.is_inference() for parameter in root.parameters()):
        raise AuditError("the model was built under inference_mode, so it cannot be fine-tuned")
    if not any(parameter.requires_grad for parameter in root.parameters()):
        for parameter in root.parameters():
            parameter.requires_grad = parameter.is_floating_point() or parameter.is_complex()


def _limits(repair: Repair, is_marginal: bool) -> list[str]:
    """Return what a repair that succeeded has not shown."""
    limits = []
    if repair.is_for_one_sample:
        limits.append(
            "The data is one sample, such as a single graph, and no other is shown to converge or "
            "to keep its answers. If the model will meet others, repair it with several."
        )
    if is_marginal:
        limits.append(
            "It passes with little room, so a few new samples may still miss. A larger max-steps "
            "leaves more."
        )
    return limits


def _next_steps(repair: Repair) -> list[str]:
    """Return what the user can do about a repair that fell short."""
    failed = {finding.rule for finding in repair.after.findings if finding.status == "fail"}
    steps = []
    if repair.after.verdict == "pass" and not repair.training_samples_pass:
        steps.append("The held-out samples pass, but some of the other samples still do not.")
    if faults := sorted(failed.intersection(_FAULTS_OF_THE_CODE)):
        steps.append(f"Only an edit of the code cures {listed(faults)}; the audit says which.")
    if failed.intersection(FIXED_POINT_RULES) and repair.weights:
        steps.append("More rounds, more samples or a larger max-steps may cure the rest.")
    if not repair.answers.held:
        steps.append(
            "To keep more answers, try a larger max-steps, more rounds or more samples, or train "
            "again with the penalty."
        )
        if repair.after.quality is None:
            steps.append("Give labels to see whether the new answers are in fact any worse.")
    return steps
