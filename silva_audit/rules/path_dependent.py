"""The rule `path-dependent`."""

from ..report.document import Finding
from ..report.point import Point
from ..report.record import by_sample
from ..report.wording import count, number
from ..settings import Settings
from . import tolerances as tol
from .findings import blame, finding
from .rule import Rule


def judge(point: Point, settings: Settings) -> list[Finding]:
    """Return a warning if other starts reach other fixed points."""
    if (restarts := point.restarts) is None:
        return []
    alignment = by_sample(restarts.alignment, restarts.samples)
    lowest = number(min(alignment.values(), default=0.0))
    score = f"The lowest alignment (mean cosine) with the model's own is {lowest}."
    counts = by_sample(restarts.fixed_points, restarts.samples)
    several = {i: reached for i, reached in counts.items() if reached > 1}
    symmetries = by_sample(point.symmetries)
    directions = count(int(max(symmetries.values(), default=0)), "direction")
    family = f"A symmetry gives a family of fixed points with up to {directions}"
    if not several and (restarts.family_change or 0.0) > tol.FAMILY_CHANGE:
        text = f"{family} in {{samples}}, and the outputs move along it."
        remedy = "Report the starting state, or make the outputs the same across the family."
        on_family = {i: symmetries[i] for i in restarts.samples if symmetries.get(i)}
        return [blame("warn", on_family, len(alignment), text, limit=0, remedy=remedy)]
    if not several and restarts.family_change is not None:
        text = f"{family}, and the outputs do not move along it."
        return [finding("pass", text, checked=len(alignment))]
    if not several:
        text = f"{restarts.starts} other starts found no other fixed point. {score}"
        return [finding("pass", text, checked=len(alignment))]
    text = (
        "Other starts reach other fixed points in {samples}: as many as {worst} fixed points for "
        f"one sample. {score}"
    )
    remedy = "Keep the starting state fixed and report it, or scale the weights of f down."
    return [blame("warn", several, len(alignment), text, limit=1, remedy=remedy)]


RULE = Rule(
    name="path-dependent",
    severity="warn",
    summary="Other starts reach another fixed point",
    meaning="`f` has several fixed points, so the answer depends on the starting state and on "
    "the solver. The finding gives the alignment, which is the mean cosine between the model's "
    "fixed point and those that other starts reach. It is 1 if they all agree.",
    formula="a solve from one of five other starting states converges more than 3% away from the "
    "model's fixed point. It also warns if a symmetry gives a whole family of fixed points, and "
    "the outputs differ between them.",
    causes=(
        "A saturating activation follows weights with a gain above 1, so a unit can stick at "
        "either end.",
    ),
    cures=(
        "Keep the Lipschitz constant of `f` below 1, which makes the fixed point unique.",
        "Train from random starting states.",
        "If several fixed points are the aim, waive the rule.",
    ),
    needs=("restarts",),
    judge_point=judge,
    presumes_equilibrium=True,
)
