"""The rule `near-critical`."""

import math

from ..report.document import Finding
from ..report.point import Point, Solver
from ..report.record import by_sample
from ..report.wording import number
from ..settings import Settings
from . import tolerances as tol
from .findings import Remedy, blame, finding, not_measured, nothing_to_judge, solver_remedy
from .rule import Rule
from .samples import Spectrum, at_the_fixed_point, at_the_returned_state, unconverged

_SCALE_DOWN = Remedy(
    "Train with the Jacobian penalty, or scale the transition down.", ("jacobian-penalty",)
)


def _end_of_a_wide_bar(spectrum: Spectrum) -> float:
    """Return the upper end of a radius's bar if that goes most of the way to 1; else the radius."""
    error = spectrum.radius_error or 0.0
    if error > tol.WIDE_BAR_SHARE * (1 - spectrum.radius):
        return spectrum.radius + error
    return spectrum.radius


def _with_margin(alpha: float) -> float:
    """Return the damped radius above which a point is near-critical, whatever its budget."""
    return 1 - tol.CRITICAL_MARGIN * alpha


def critical_radius(solver: Solver, settings: Settings) -> float:
    """Return the damped radius above which a stable point is near-critical under this solver."""
    limit = _with_margin(solver.alpha)
    if solver.accelerated or not solver.max_iter:
        return limit
    wanted_error = min(1.0, tol.DISTANCE_FACTOR * settings.max_residual)
    affordable = math.exp(math.log(wanted_error) / solver.max_iter)
    return min(limit, max(1 - tol.BUDGET_MARGIN * solver.alpha, affordable))


def judge(point: Point, settings: Settings) -> list[Finding]:
    """Return a warning if a stable sample near its fixed point is above `critical_radius`."""
    solver = point.solver
    spectra = at_the_returned_state(point)
    spectra |= {i: spectrum for i, spectrum in at_the_fixed_point(point).items() if spectrum}
    radii, edge = {i: each.radius for i, each in spectra.items()}, min(1.0, settings.max_radius)
    stable = {i: r for i, r in radii.items() if r + (spectra[i].radius_error or 0.0) < edge}
    if not radii:
        return [not_measured(point, "damped_radius", range(len(point.finite)))]
    limit = critical_radius(solver, settings)
    # Far from a fixed point, and not closing in on one, the radius says nothing about its margin.
    adrift = unconverged(point, settings) - by_sample(point.iterations_needed).keys()
    if not (checked := len(radii.keys() - adrift)):
        return [nothing_to_judge("No sample is near a fixed point.")]
    near = {i: radius for i, radius in stable.items() if radius > limit and i not in adrift}
    if not near:
        ends = {i: _end_of_a_wide_bar(spectra[i]) for i in stable.keys() - adrift}
        if doubtful := {i: end for i, end in sorted(ends.items()) if end > limit}:
            text = (
                f"The damped radius may be above {number(limit)} in {{samples}}: its error bar is "
                "wide, and reaches {worst}."
            )
            return [blame("warn", doubtful, checked, text, limit=limit, remedy=_SCALE_DOWN)]
        text = f"No stable sample has a damped radius above {number(limit)}."
        return [finding("pass", text, limit=limit, checked=checked)]
    worst = max(near.values())
    text = (
        f"The damped radius is above {number(limit)} in {{samples}}, up to {{worst}}. At that "
        f"rate, plain iteration takes {math.ceil(-1 / math.log10(worst))} steps to cut the error "
        f"tenfold, and the implicit gradient can amplify errors "
        f"{number(solver.alpha / (1 - worst))} times."
    )
    remedy = _SCALE_DOWN
    # A setting that makes the solve converge may leave the radius, and this warning, as they are.
    advice = point.advice
    if advice and (advice.damped_radius or 0.0) <= _with_margin(advice.alpha):
        remedy = solver_remedy(point, "")
    return [blame("warn", near, checked, text, limit=limit, remedy=remedy)]


RULE = Rule(
    name="near-critical",
    severity="warn",
    summary="Stable, but very near the limit",
    meaning="The fixed point is stable, but only just. The solve is then slow, so other inputs "
    "may need more steps than it has, and small errors grow large in the implicit gradient.",
    formula=f"the margin `(1 - damped radius) / alpha` is below {tol.CRITICAL_MARGIN}. Under a "
    f"solver that is not accelerated, it also warns if the margin is below {tol.BUDGET_MARGIN:g} "
    f"and `radius ** max_iter` is above {tol.DISTANCE_FACTOR} times `max-residual`. "
    "An error bar that covers over half of the margin counts by its upper end.",
    causes=(
        "Training tends to push the radius towards 1, since a slower loop acts as a deeper "
        "network.",
    ),
    cures=(
        "Train with `hutchinson_jacobian_norm` as a penalty.",
        "Use Anderson or Broyden, and raise `max_iter`.",
    ),
    needs=("damped_radius", "residual", "curves"),
    judge_point=judge,
    presumes_equilibrium=True,
)
