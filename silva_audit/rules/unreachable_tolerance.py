"""The rule `unreachable-tolerance`."""

from ..report.document import Finding
from ..report.point import Point
from ..report.record import by_sample
from ..report.wording import number
from ..settings import Settings
from . import tolerances as tol
from .findings import finding, nothing_to_judge
from .rule import Rule


def judge(point: Point, settings: Settings) -> list[Finding]:
    """Return a warning if the solver's tolerance is below what rounding allows."""
    asked, floor, residuals = point.solver.tol, point.tolerance_floor, by_sample(point.residual)
    if asked is None or floor is None or not residuals:
        return [nothing_to_judge("The solver's tolerance is unknown, or it has none.")]
    at_rounding = max(residuals.values()) <= point.residual_floor
    idles = point.spent_budget and at_rounding and asked < tol.IDLING_FACTOR * floor
    text = f"tol is {number(asked)}, and {point.dtype} lets this state reach about {number(floor)}."
    if not idles and asked * tol.UNREACHABLE_FACTOR >= floor:
        limit = floor / tol.UNREACHABLE_FACTOR
        return [finding("pass", text, value=asked, limit=limit, checked=len(residuals))]
    if idles:
        text += (
            f" The solver spent all {point.solver.max_iter} iterations, ending on rounding noise."
        )
    is_half = point.dtype.endswith("16")
    reachable = floor * (tol.REACHABLE_FACTOR_IN_HALF if is_half else tol.REACHABLE_FACTOR)
    remedy = f"Set tol to {number(reachable, digits=2)} or more, or use a wider dtype."
    return [finding("warn", text, remedy, value=asked, limit=floor, checked=len(residuals))]


RULE = Rule(
    name="unreachable-tolerance",
    severity="warn",
    summary="The tolerance is below what rounding allows",
    meaning="The solver is asked for a smaller residual than rounding allows. The stated "
    "tolerance then does not describe the solve, and steps may be wasted.",
    formula=f"`tol` is more than {tol.UNREACHABLE_FACTOR} times smaller than the rounding error "
    "of the state. It also warns if `tol` is near that error, and the solver spends its whole "
    "budget without meeting it.",
    causes=(
        "The tolerance is absolute, and the state is large.",
        "A tolerance that suits float64 is used in float32 or half precision.",
    ),
    cures=('Use `stop_mode="relative"`, with `tol` of 1e-5 in float32.',),
    needs=("residual",),
    judge_point=judge,
    presumes_equilibrium=True,
)
