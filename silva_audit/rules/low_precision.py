"""The rule `low-precision`."""

import math

from ..report.document import Finding
from ..report.point import Point
from ..report.wording import number
from ..settings import Settings
from . import tolerances as tol
from .findings import blame, finding, within_share
from .rule import Rule

IN_FLOAT32 = (
    "Keep the state and its update in float32: run the solve under "
    "torch.autocast(device_type, enabled=False), on inputs cast with .float()."
)


def distances_in_half(point: Point) -> dict[int, float]:
    """Return each sample's distance in half precision, which is infinite if it broke down."""
    if point.precision is None:
        return {}
    pairs = zip(point.precision.samples, point.precision.distance, strict=True)
    return {sample: math.inf if distance is None else distance for sample, distance in pairs}


def judge(point: Point, settings: Settings) -> list[Finding]:
    """Return a warning if half precision keeps a sample far from its fixed point."""
    if (precision := point.precision) is None:
        return [finding("pass", "No converged sample is solved in half precision.")]
    limit = max(tol.DISTANCE_FACTOR * settings.max_residual, precision.residual_floor)
    distances = distances_in_half(point)
    if precision.autocast:
        lead = f"Under the model's own autocast to {precision.dtype}, the solve ends"
    else:
        lead = f"In {precision.dtype}, however many steps it takes, the solve stays"
    far = {sample: distance for sample, distance in distances.items() if distance > limit}
    if not far:
        worst = max(distances.values())
        text = f"{lead} within {number(worst, limit)} of the float32 fixed point (relative)."
        return [finding("pass", text, value=worst, limit=limit, checked=len(distances))]
    reach = "up to {worst}" if math.isfinite(max(far.values())) else "and has NaN or Inf"
    text = f"{lead} more than {number(limit)} from the float32 fixed point in {{samples}}, {reach}."
    problem = blame("warn", far, len(distances), text, limit=limit, remedy=IN_FLOAT32)
    return [within_share(problem, len(far), point, settings)]


RULE = Rule(
    name="low-precision",
    severity="warn",
    summary="Half precision keeps the solve from its fixed point",
    meaning="Under its own autocast, or with a state in half precision, the model ends far from "
    "the fixed point that float32 finds. Small steps are rounded away, so more of them do not "
    "help.",
    formula=f"the relative distance between the two is above {tol.DISTANCE_FACTOR} times "
    "`max-residual`, and above two roundings of the dtype (1.6% in bfloat16). Above "
    f"{tol.LARGEST_EXCUSED_DISTANCE:.0%}, `far-from-equilibrium` fails too.",
    causes=(
        "The solve runs in bfloat16 or float16, and heavy damping or a radius near 1 makes its "
        "steps small.",
    ),
    cures=(
        "Keep the state and its update in float32.",
        "Take larger steps, by raising `alpha`.",
    ),
    needs=("precision",),
    judge_point=judge,
    presumes_equilibrium=True,
)
