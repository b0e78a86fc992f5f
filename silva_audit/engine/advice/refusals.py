"""Why a point gets no advice, and what to do then."""

import math
from collections.abc import Sequence

from ...measure.measurement import Records
from ...measure.probe import Probe
from ...measure.solver_search import undampable_real_part, working_scale
from ...report.advice import Trial
from ...report.point import Point
from ...report.wording import count, metric_change, number
from . import tolerances as tol
from .verification import Verification


def spoils_the_answers(edit: str, verification: Verification, point: Point) -> str | None:
    """Return why a change that converges is not advised, if it makes the answers clearly worse."""
    before, after = verification.answers() or (None, None)
    if before and after and after.score and after.is_clearly_worse_than(before):
        harm = f"the {metric_change(after.score.metric, before.metric, after.metric)}"
    elif verification.collapses:
        harm = "every input ends at the same state"
    else:
        return None
    return (
        f"The solve converges if you {edit}, but then {harm}, so that is not advised. "
        f"{_retraining(point)}"
    )


def cures_all_but_a_few(edit: str, missed: int, point: Point) -> str:
    """Return the change that came nearest to a cure, and the share that would let it pass."""
    samples = len(point.finite)
    unit = 10.0 ** math.floor(math.log10(missed / samples))
    share = (math.floor(missed / samples / unit) + 1) * unit
    return (
        f"No setting tried cures every sample, but {samples - missed:,} of {samples:,} converge "
        f"stably if you {edit}. To accept the other {missed:,}, also set `allowed-share = "
        f"{share:.1g}`. {_retraining(point)}"
    )


def nothing_works(
    point: Point,
    probe: Probe,
    records: Records,
    trials: Sequence[Trial],
    verifications: Sequence[Verification],
) -> str:
    """Return what the search showed when no change cured a point, and what may help."""
    if probe.finish.arrived.all():
        rightmost = undampable_real_part(probe, records)
    else:
        rightmost = _least_rightmost(verifications, min(1.0, probe.targets.radius))
    tried = count(len(trials), "solver setting")
    against = {finding.rule for each in verifications for finding in each.objections}
    if rightmost is not None:
        cause = (
            "No damping can help: at the fixed point, an eigenvalue of J has real part "
            f"{number(rightmost, 1.0)}."
        )
    elif any(len(each.points) > 1 or not each.objections for each in verifications):
        return (
            f"The settings that worked on the worst batch did not work on all. {_retraining(point)}"
        )
    elif any(trial.missed == 0 for trial in trials):
        lack = (
            "near the fixed point" if against == {"far-from-equilibrium"} else "measurably stable"
        )
        cause = f"Of {tried} tried, those that converged did not end {lack} in every sample."
    else:
        samples = probe.samples.count
        missed = min((trial.missed or 0 for trial in trials), default=samples)
        cause = (
            f"The best of {tried} tried converged on {samples - missed:,} of the worst batch's "
            f"{count(samples, 'sample')} (each had up to {tol.BUDGETS[-1]} steps, while it "
            "improved)."
        )
        if point.jumps and any(point.jumps.size):
            return (
                f"{cause} f jumps near the state, in {point.jumps.where or 'the transition'}, and "
                "a map that jumps need not have a fixed point. Remove that hard choice, or make it "
                "once before the solve."
            )
    if scale := working_scale(probe, records):
        part = "the branches" if probe.equilibrium.silva_field else "the state inside f"
        cause += (
            f" Scaling {part} by {scale:g} made the checked samples converge stably, but changes "
            "the answers unless you train again."
        )
    return f"{cause} {_retraining(point)}"


def _least_rightmost(verifications: Sequence[Verification], edge: float) -> float | None:
    """Return the least of the tried fixed points' largest real parts, if all are beyond `edge`."""
    parts = [
        max(_real_parts_beyond(each, edge), default=0.0)
        for each in verifications
        if {finding.rule for finding in each.objections} == {"unstable"}
    ]
    return min(parts, default=0.0) or None


def _real_parts_beyond(verification: Verification, edge: float) -> list[float]:
    """Return the samples' largest real parts whose whole error bar lies beyond `edge`."""
    return [
        part
        for point in verification.points
        for part, error in zip(point.abscissa, point.abscissa_error, strict=True)
        if part is not None and error is not None and part - error >= edge
    ]


def _retraining(point: Point) -> str:
    """Return the remedies that change the weights, with the lines to write."""
    if point.weightless:
        return "f has no weights to train, so the loop itself must change."
    if point.source == "discovered":
        steps = max(1, (point.solver.iterations or 2) // 2)
        arguments = f"f, z0, steps={steps}, alpha={min(1.0, point.solver.alpha):g}"
        penalty = f"add `{tol.PENALTY_WEIGHT} * silva_networks.convergence_penalty({arguments})`"
    else:
        penalty = (
            "run the model inside `with silva_audit.penalise(model) as penalty:` and add "
            f"`{tol.PENALTY_WEIGHT} * penalty.value`"
        )
    return (
        "To fine-tune f so that it converges with the same answers, run `silva-audit repair` "
        f"with this audit's options, on training data. In training, {penalty} to the loss."
    )
