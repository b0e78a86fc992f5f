"""The rule `discontinuous-transition`."""

from ..report.document import Finding
from ..report.point import Point
from ..report.record import by_sample
from ..settings import Settings
from .findings import blame, finding
from .rule import Rule


def judge(point: Point, settings: Settings) -> list[Finding]:
    """Return a warning if f jumps near the state in some sample."""
    if (jumps := point.jumps) is None:
        return []
    checked, reach = len(jumps.samples), f"within {jumps.reach:.0%} of the state"
    jumping = {i: size for i, size in by_sample(jumps.size, jumps.samples).items() if size > 0}
    if not jumping:
        return [finding("pass", f"No jump of f was found {reach}.", checked=checked)]
    text = (
        f"f jumps by up to {{worst}} (relative) {reach} in {{samples}}. A hard choice, such as "
        "top-k, flips there."
    )
    remedy = "Make the choice once from the input, before the solve, or replace it with a softmax."
    return [blame("warn", jumping, checked, text, where=jumps.where, remedy=remedy)]


RULE = Rule(
    name="discontinuous-transition",
    severity="warn",
    summary="A hard choice flips near the fixed point",
    meaning="`f` makes a hard choice that flips near the fixed point. The radius cannot show "
    "such a jump. The solve may cycle, and a tiny change of the input may move the output far.",
    formula="a search along random lines within 1% of the state finds a jump of more than 1e-4 "
    "of `|f(z)|`. Kinks such as ReLU's do not count.",
    causes=(
        "`f` applies top-k, nearest neighbours, argmax, a sign or rounding to the state, as "
        "`DynamicChannelLocal` does.",
    ),
    cures=(
        "Choose the graph or the routing once, from the input.",
        "Use a soft choice, such as a softmax.",
    ),
    needs=("jumps",),
    judge_point=judge,
    presumes_equilibrium=True,
)
