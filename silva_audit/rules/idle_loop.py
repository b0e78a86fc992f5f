"""The rule `idle-loop`."""

from ..report.depth import Idleness
from ..report.document import Finding
from ..report.point import Point
from ..report.wording import number
from ..settings import Settings
from .findings import finding
from .rule import Rule

# A share of the state this small is nothing. It is the default `max-residual`, but a looser limit
# or a coarser dtype does not make a working loop idle.
IDLE_SHARE = 1e-3


def judge(point: Point, settings: Settings) -> list[Finding]:
    """Return a warning if one step is all that the loop needs, or if it forgets the input."""
    if (idleness := point.idleness) is None:
        return []
    limit = min(IDLE_SHARE, settings.max_residual)
    if idleness.spread is not None and idleness.spread <= limit:
        text = "Every input ends at the same state, so the result does not depend on the input."
        remedy = "Add the input to the state inside f, at every step, or make f less contractive."
        return [finding("warn", text, remedy, value=idleness.spread, limit=limit)]
    if idleness.later_steps is not None and idleness.later_steps <= limit:
        text, remedy = _without_feedback(idleness)
        return [finding("warn", text, remedy, value=idleness.later_steps, limit=limit)]
    text = "The result of f depends on the state"
    if idleness.starts_at_rest:
        text = "The solve starts at a fixed point, but f moves other states"
    if idleness.spread is not None:
        text += ", and different inputs end at different states"
    return [finding("pass", f"{text}.")]


def _without_feedback(idleness: Idleness) -> tuple[str, str]:
    """Return the message and the remedy for a loop whose later steps add nothing."""
    if idleness.is_identity:
        text = "f returns the state that it is given, so the loop does nothing."
        return text, "Remove the loop, or look for a weight, gate or step size that is near zero."
    gap = f"{number(idleness.later_steps)} (relative)"
    text = f"One call of f already gives the fixed point: later calls differ by at most {gap}."
    cure = "Call f once"
    if idleness.damping is not None:
        text = (
            f"One undamped step would give the fixed point: each step only moves the state "
            f"{number(idleness.damping)} of the way to a target that changes by at most {gap}."
        )
        cure = "Compute that target"
    return text, (
        f"{cure} in place of the loop. If the feedback is meant to matter, look for a weight, gate "
        "or scale on the state that is near zero."
    )


RULE = Rule(
    name="idle-loop",
    severity="warn",
    summary="The loop does nothing, or forgets the input",
    meaning="The solve converges, but the loop is of no use. Either one step would do, so that "
    "the model is a feed-forward layer, or every input ends at the same state.",
    formula="`f` returns the state unchanged, or its later results differ from its first by "
    f"under {IDLE_SHARE:g} of the first step in every sample, damping aside. It also warns if all "
    f"samples end within rounding of each other, or under {IDLE_SHARE:g} times as far apart as "
    "they began and still closing in.",
    causes=(
        "A penalty, weight decay or a gate has shrunk the effect of the state on `f` to nothing.",
        "The input only sets the starting state, which a converging loop forgets.",
    ),
    cures=(
        "Weaken the penalty or the weight decay on `f`.",
        "Add the input to the state at every step.",
    ),
    needs=("idleness",),
    judge_point=judge,
)
