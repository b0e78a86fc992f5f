"""The rule `unstable`."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

from ..report.document import Finding, Status
from ..report.point import Point
from ..report.record import Number, by_sample
from ..report.wording import count, number
from ..settings import Settings
from .findings import Remedy, blame, finding, not_measured, solver_remedy, within_share
from .rule import Rule
from .samples import Spectrum, at_the_fixed_point, at_the_returned_state, missing, unconverged

Stability = Literal["stable", "rescued", "undecided", "unstable", "undampable"]
"""A "rescued" sample converged only by acceleration; no alpha helps an "undampable" one."""


def judge(point: Point, settings: Settings) -> list[Finding]:
    """Return the gravest thing to say of the samples' stability, or a pass if all are stable."""
    here, there = _spectra(point, settings)
    kinds: dict[Stability, dict[int, float]] = defaultdict(dict)
    for i, spectrum in (*here.items(), *there.items()):
        if spectrum is not None:
            kinds[_classify(point, spectrum, settings)][i] = spectrum.radius
    radii, absent = by_sample(point.damped_radius), missing(point, point.damped_radius)
    limit, checked = settings.max_radius, len(radii)
    failed = kinds["unstable"] | kinds["undampable"]
    adrift = {i: radii[i] for i, spectrum in there.items() if spectrum is None and i in radii}
    kinked = by_sample(point.kinks.growth, point.kinks.samples) if point.kinks else {}
    if failed:
        spectra = here | {i: spectrum for i, spectrum in there.items() if spectrum}
        undampable = [spectra[i] for i in kinds["undampable"]]
        problem = _failure(point, settings, failed, undampable, failed.keys() <= there.keys())
    elif kinked:
        text = (
            "The state rests on a kink of f, such as ReLU's at zero, in {samples}. The radius "
            "shows only one side of a kink. Under plain iteration, each step multiplies a small "
            "disturbance by up to {worst}."
        )
        # Whether a smaller alpha would help, which decides for an accelerated solver, needs J.
        status: Status = "unmeasured" if point.solver.accelerated else "fail"
        remedy = Remedy("Scale the transition down, or start the solve away from the kink.")
        problem = blame(status, kinked, checked, text, limit=limit, remedy=remedy)
    elif kinds["undecided"]:
        text = f"{_reaches(point)}, and its error bar straddles the limit in {{samples}}."
        remedy = Remedy("Audit the model in float64, or scale f down to lower the radius.")
        problem = blame("unmeasured", kinds["undecided"], checked, text, limit=limit, remedy=remedy)
    elif absent or not radii:
        problem = not_measured(point, "damped_radius", absent or range(len(point.finite)))
    elif adrift:
        text = (
            "The solve has not settled in {samples}, and from where it stopped no solver found a "
            "fixed point at which to judge stability."
        )
        if _fewest_unsound(point) < len(adrift):
            text = (
                "In {samples} the solve stopped too far from a fixed point to judge stability "
                "under its own settings. Other settings do reach a stable one."
            )
        remedy = solver_remedy(point, "Make the solve converge first.")
        problem = blame("unmeasured", adrift, checked, text, value=None, remedy=remedy)
    elif kinds["rescued"]:
        text = f"{_reaches(point)} in {{samples}}. Plain iteration would not converge there."
        if not kinds["rescued"].keys() & unconverged(point, settings):
            text += " The solver converged all the same."
        remedy = solver_remedy(point, "Lower alpha, which makes plain iteration stable too.")
        return [blame("warn", kinds["rescued"], checked, text, limit=limit, remedy=remedy)]
    else:
        return [_passed(point, max(kinds["stable"].values()), limit, checked, bool(there))]
    missed = len(failed | kinked | kinds["undecided"] | adrift) + len(absent)
    return [within_share(problem, missed or len(point.finite), point, settings)]


def _fewest_unsound(point: Point) -> int:
    """Return how many samples reached no stable fixed point under the best change that was run."""
    if point.advice and point.advice.verified:
        return point.advice.missed
    counts = [trial.unsound for trial in point.trials if trial.unsound is not None]
    return min(counts, default=len(point.finite))


def _spectra(
    point: Point, settings: Settings
) -> tuple[dict[int, Spectrum], dict[int, Spectrum | None]]:
    """Return the samples to judge at the returned state, and those to judge where they finish.

    One whose residual is small but has stopped falling is in both: it may be in a tiny cycle.
    """
    on_its_way = unconverged(point, settings)
    here = {i: each for i, each in at_the_returned_state(point).items() if i not in on_its_way}
    there = dict.fromkeys(sorted(on_its_way)) | at_the_fixed_point(point)
    if point.solver.accelerated:  # Its residual need not fall at every step.
        there = {i: each for i, each in there.items() if i in on_its_way}
    return here, there


def _passed(point: Point, worst: float, limit: float, checked: int, finished: bool) -> Finding:
    where = "At the fixed points that a longer solve reaches, the" if finished else "The"
    text = (
        f"{where} largest damped spectral radius is {number(worst, limit)}; the limit is "
        f"{number(limit)}."
    )
    if most := int(max(by_sample(point.symmetries).values(), default=0)):
        text += (
            f" It leaves out up to {count(most, 'direction')} in a sample, along which an exact "
            "symmetry gives a whole family of fixed points."
        )
    return finding("pass", text, value=worst, limit=limit, checked=checked)


def _is_below(value: Number, error: Number, limit: float) -> bool:
    """Return whether the whole error bar is below the limit."""
    return value is not None and error is not None and value + error < limit


def _is_beyond(value: Number, error: Number, limit: float) -> bool:
    """Return whether the whole error bar is at or above the limit."""
    return value is not None and error is not None and value - error >= limit


def _classify(point: Point, spectrum: Spectrum, settings: Settings) -> Stability:
    """Return what a spectrum at a fixed point says of its stability under the point's solver."""
    damped = spectrum.radius, spectrum.radius_error
    rightmost = spectrum.abscissa, spectrum.abscissa_error
    edge = min(1.0, settings.max_radius)
    # Either radius below the edge puts every eigenvalue to its left.
    all_left = any(
        _is_below(*estimate, edge) for estimate in (damped, spectrum.undamped, rightmost)
    )
    if all_left and _is_below(*damped, settings.max_radius):
        return "stable"
    if not all_left and _is_beyond(*rightmost, edge):
        return "undampable"
    if point.solver.accelerated:
        return "rescued" if all_left else "undecided"
    return "unstable" if _is_beyond(*damped, settings.max_radius) else "undecided"


def _failure(
    point: Point,
    settings: Settings,
    failed: dict[int, float],
    undampable: Sequence[Spectrum],
    is_unreached: bool,
) -> Finding:
    """Return the finding for samples whose fixed point is unstable, and perhaps was not reached."""
    limit, checked = settings.max_radius, len(by_sample(point.damped_radius))
    text = f"{_reaches(point)}, against a limit of {number(limit)}; it fails in {{samples}}."
    if is_unreached:
        text += " The solve did not reach that fixed point; the audit found it by a longer solve."
    if undampable:
        rightmost = number(max(spectrum.abscissa or 0.0 for spectrum in undampable), 1.0)
        text += f" A Jacobian eigenvalue has real part {rightmost}, so no damping helps."
    if branch := point.driving_branch():
        without = number(branch.radius_without, 1.0)
        text += f" The branch {branch.path} drives it most: without it, the radius is {without}."
    if undampable:
        retrain = "Scale the transition down, normalise its weights, or add the Jacobian penalty."
        remedy = solver_remedy(point, retrain, "jacobian-penalty")
    else:
        remedy = solver_remedy(point, "Lower alpha.")
    return blame("fail", failed, checked, text, limit=limit, remedy=remedy)


def _reaches(point: Point) -> str:
    return f"The damped spectral radius (alpha = {point.solver.alpha:g}) reaches {{worst}}"


RULE = Rule(
    name="unstable",
    severity="fail",
    summary="A disturbance of the state grows",
    meaning="A small disturbance of the fixed point grows when the model iterates. The damped "
    "radius is the factor by which a step scales such a disturbance in the long run. A sample "
    "that has not converged is judged at the fixed point that a longer solve reaches. Anderson's "
    "and Broyden's methods can converge to an unstable point, which is only a warning if a "
    "smaller `alpha` would make it stable. On a kink, such as ReLU's at zero, the audit follows "
    "disturbances through `f` itself. Directions along which an exact symmetry gives further "
    "fixed points are left out. If the error bar straddles the limit, or no solver finds a fixed "
    "point, the verdict is inconclusive.",
    formula="the solver is not accelerated, and the spectral radius of `(1 - alpha) I + alpha J` "
    "is at least `max-radius`. Under any solver, it also fails if an eigenvalue of `J` has a "
    "real part of at least 1, or at least `max-radius` if that is lower.",
    causes=(
        "The weights grew during training, with nothing to hold them down.",
        "The iteration overshoots, because `alpha` is too large for eigenvalues that are "
        "negative or complex.",
        "The solve began on a fixed point that repels, or an accelerated solver jumped to one.",
    ),
    cures=(
        "If every real part is below 1, lower `alpha`. The report advises a value.",
        "Otherwise the weights must change. Run `silva-audit repair`, scale the branches down, "
        "use spectral normalisation on dense layers, or train with `hutchinson_jacobian_norm` as "
        "a penalty.",
    ),
    needs=("damped_radius", "residual", "kinks", "repulsion"),
    judge_point=judge,
    presumes_equilibrium=True,
)
