"""The rule `output-drift`."""

from ..report.document import Finding, Status
from ..report.point import Point
from ..report.wording import count, metric_change, number
from ..settings import Settings
from . import tolerances as tol
from .findings import finding, solver_remedy
from .rule import Rule


def judge(point: Point, settings: Settings) -> list[Finding]:
    """Return a warning if finishing the solve moves the outputs or changes a prediction."""
    drift = point.drift
    if drift is None or drift.own_change is None:
        return []
    limit = tol.DISTANCE_FACTOR * settings.residual_limit(point.residual_floor)
    text = f"Letting the solve finish moves the outputs by {number(drift.own_change)} (relative)"
    if drift.predictions:
        text += f" and changes {drift.own_flips} of {drift.predictions} predictions"
    if drift.unreached:
        text += f" and changes the largest value of {count(drift.unreached, 'position')}"
    if drift.metric is not None and point.depth and (own := point.depth.own_metric) is not None:
        text += f"; the {metric_change(point.depth.metric_name, own, drift.metric)}"
    # A prediction that flips within rounding was a tie.
    flips = drift.own_flips > 0 and drift.own_change > point.residual_floor
    drifts = flips or drift.unreached or drift.own_change > limit
    status: Status = "warn" if drifts else "pass"
    if drift.stranded:
        text += f". That leaves out {count(drift.stranded, 'sample')} that reached no fixed point"
        status = "warn" if drifts else "unmeasured"
    remedy = solver_remedy(point, "Raise max_iter, and then evaluate or train again.")
    return [
        finding(
            status,
            f"{text}.",
            value=drift.own_change,
            limit=limit,
            checked=len(drift.samples) - drift.stranded,
            affected=drift.own_flips + drift.unreached,
            remedy=remedy if drifts else "",
        )
    ]


RULE = Rule(
    name="output-drift",
    severity="warn",
    summary="Outputs change when the solve is finished",
    meaning="The model's outputs change when the solve is allowed to finish. So its results "
    "describe an unfinished iteration, and not the equilibrium.",
    formula=f"the outputs move by more than {tol.DISTANCE_FACTOR} times `max-residual`, or the "
    "predicted class of a row, token, node or pixel changes. Padding is left out.",
    causes=("The solve stops early, and the head has learned to read the unfinished state.",),
    cures=("Train and evaluate with settings that converge.",),
    needs=("drift",),
    judge_point=judge,
    presumes_equilibrium=True,
)
