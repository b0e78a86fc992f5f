"""The rule `not-converged`."""

from ..report.document import Finding
from ..report.point import Point
from ..report.record import by_sample
from ..report.wording import count, number
from ..settings import Settings
from .findings import blame, finding, not_measured, solver_remedy, within_share
from .rule import Rule
from .samples import missing

_IF_THE_DEPTH_IS_FIXED = (
    'If the loop is only meant to run a fixed number of steps, set `expect = "fixed-depth"` '
    "(`--expect fixed-depth`)."
)


def judge(point: Point, settings: Settings) -> list[Finding]:
    """Return a failure if some sample's residual is above the limit."""
    limit = settings.residual_limit(point.residual_floor)
    residuals, absent = by_sample(point.residual), missing(point, point.residual)
    above = {i: r for i, r in residuals.items() if r > limit}
    if above:
        text = f"The residual is above {number(limit)} in {{samples}}, and reaches {{worst}}"
        steps = point.solver.iterations
        if point.source == "discovered" and not point.solver.accelerated:
            text += f". The loop ran {steps} steps and is not at equilibrium at that depth."
        else:
            text += f" after {count(steps, 'iteration')}." if steps else "."
        text = f"{text} {point.long_run(above)}".rstrip()
        remedy = solver_remedy(point, "Raise max_iter, or try another alpha or solver.")
        if point.source in ("discovered", "marked") and not point.solver.accelerated:
            remedy = remedy._replace(text=f"{remedy.text} {_IF_THE_DEPTH_IS_FIXED}")
        problem = blame("fail", above, len(residuals), text, limit=limit, remedy=remedy)
    elif absent or not residuals:
        problem = not_measured(point, "residual", absent or range(len(point.residual)))
    else:
        worst = max(residuals.values())
        text = f"The largest residual is {number(worst, limit)}; the limit is {number(limit)}."
        return [finding("pass", text, value=worst, limit=limit, checked=len(residuals))]
    return [within_share(problem, len(above) + len(absent) or len(point.finite), point, settings)]


RULE = Rule(
    name="not-converged",
    severity="fail",
    summary="The residual is above the limit",
    meaning="The state that the model returned is not a fixed point: one more step would still "
    "change it. The relative size of that change is the residual. The audit computes it afresh, "
    "and never uses the solver's own figure.",
    formula="the residual `|f(z) - z| / |f(z)|` of some sample is above `max-residual`. That "
    "limit rises to the rounding error of the dtype, if that is higher. A state that goes to "
    "zero is measured against the state that the solve began with.",
    causes=(
        "The solve has too few steps for the speed at which it converges, often because `alpha` "
        "is small.",
        "The solver stops too soon, because its tolerance is loose or it tests a mean over the "
        "batch.",
        "The iteration is unstable, or `f` jumps.",
        "The model is a loop of fixed depth, and never aimed at a fixed point.",
    ),
    cures=(
        "Make the change that the report advises, or run `silva-audit repair`.",
        _IF_THE_DEPTH_IS_FIXED,
    ),
    needs=("residual",),
    judge_point=judge,
    presumes_equilibrium=True,
)
