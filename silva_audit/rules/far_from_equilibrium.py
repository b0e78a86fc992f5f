"""The rule `far-from-equilibrium`."""

from collections.abc import Iterator
from typing import NamedTuple

from ..report.document import Finding
from ..report.point import Point
from ..report.record import by_sample
from ..report.wording import number
from ..settings import Settings
from . import tolerances as tol
from .findings import (
    Remedy,
    blame,
    finding,
    not_measured,
    nothing_to_judge,
    solver_remedy,
    within_share,
)
from .low_precision import IN_FLOAT32, distances_in_half
from .rule import Rule
from .samples import missing


def judge(point: Point, settings: Settings) -> list[Finding]:
    """Return a failure if a sample with a small residual, or a piece of one, is still far away."""
    allowed = settings.residual_limit(point.residual_floor)
    limit = distance_limit(point, settings)
    # Samples with a large residual are already the business of not-converged.
    small = {i for i, residual in by_sample(point.residual).items() if residual <= allowed}
    distances = {i: d for i, d in by_sample(point.distance).items() if i in small}
    unknown = {*missing(point, point.distance), *missing(point, point.local_distance)}
    absent = [i for i in sorted(unknown) if i in small or point.residual[i] is None]
    faults = [fault for fault in _faults(point, settings, distances) if fault.samples]
    if faults:
        far, text, limit, remedy = faults[0]
        problem = blame("fail", far, len(small), text, limit=limit, remedy=remedy)
    elif absent:
        lacking = "distance" if point.distance[absent[0]] is None else "local_distance"
        problem = not_measured(point, lacking, absent)
    elif not distances:
        return [nothing_to_judge("No sample has converged, so there is no distance to check.")]
    else:
        worst = max(distances.values())
        text = (
            f"The fixed point is at most {number(worst, limit)} away; the limit is {number(limit)}."
        )
        return [finding("pass", text, value=worst, limit=limit, checked=len(distances))]
    missed = set(absent).union(*(fault.samples for fault in faults))
    return [within_share(problem, len(missed), point, settings)]


def distance_limit(point: Point, settings: Settings) -> float:
    """Return how far a sample may be from its fixed point. Rounding raises that only so much."""
    floor = point.residual_floor
    if point.precision and not point.precision.autocast:
        floor = max(floor, *distances_in_half(point).values())
    excused = min(tol.FLOOR_FACTOR * floor, tol.LARGEST_EXCUSED_DISTANCE)
    return max(tol.DISTANCE_FACTOR * settings.max_residual, excused)


class _Fault(NamedTuple):
    """The samples that are too far by one measure, and what a finding says of them."""

    samples: dict[int, float]
    text: str
    limit: float
    remedy: Remedy


def _faults(point: Point, settings: Settings, distances: dict[int, float]) -> Iterator[_Fault]:
    """Yield each way in which samples may be far, the plainest first."""
    limit = distance_limit(point, settings)
    remedy = solver_remedy(point, "Tighten tol and raise max_iter, or use Anderson.")
    stuck = _above(distances_in_half(point), max(limit, tol.LARGEST_EXCUSED_DISTANCE))
    text = (
        f"The residual is small, but the fixed point is more than {number(limit)} away in "
        "{samples}, up to {worst} (relative)."
    )
    far, local_limit = _above(distances, limit), tol.LOCAL_FACTOR * limit
    behind = _above(by_sample(point.local_distance), local_limit)
    furthest = ""
    for laggard in point.laggards[:1]:
        if laggard.place and laggard.sample in behind:
            furthest = (
                f" The furthest is {laggard.place} of sample {laggard.sample}, at "
                f"{number(laggard.distance)}."
            )
    is_stuck = bool(far.keys() & stuck.keys())
    yield _Fault(far, text + furthest, limit, Remedy(IN_FLOAT32) if is_stuck else remedy)

    text = (
        f"The residual is small, but a piece of the state is more than {number(local_limit)} from "
        "the fixed point in {samples}, up to {worst} (relative)."
    )
    yield _Fault(behind, text + furthest, local_limit, remedy)

    if entries := point.small_entries:
        text = (
            "The residual is small, but some entries of the state are still moving in {samples}. "
            "Letting them finish moves the outputs by up to {worst} (relative)."
        )
        moved = _above(by_sample(entries.output_change, entries.samples), local_limit)
        yield _Fault(moved, text, local_limit, remedy)

    if point.precision and point.precision.autocast:
        text = (
            f"As it really runs, under its own autocast to {point.precision.dtype}, the solve ends "
            f"more than {tol.LARGEST_EXCUSED_DISTANCE:.0%} from its fixed point in {{samples}}."
        )
        yield _Fault(stuck, text, tol.LARGEST_EXCUSED_DISTANCE, Remedy(IN_FLOAT32))


def _above(values: dict[int, float], limit: float) -> dict[int, float]:
    return {sample: value for sample, value in values.items() if value > limit}


RULE = Rule(
    name="far-from-equilibrium",
    severity="fail",
    summary="A small residual hides a large distance",
    meaning="The residual is small, and yet the state is not at its fixed point. A slow solve "
    "takes small steps even when it has far to go: with an eigenvalue at 0.999, a residual of "
    "1e-4 can leave it 10% away. A sample's residual can also hide one unfinished token, a small "
    "part of a tuple, or a signal on a large offset.",
    formula="the residual is within its limit, but the estimated distance to the fixed point is "
    f"above {tol.DISTANCE_FACTOR} times `max-residual`. It also fails if one token, node, pixel "
    f"or part is {tol.DISTANCE_FACTOR * tol.LOCAL_FACTOR} times `max-residual` away, or if "
    "finishing the slow entries moves the outputs by that much. In half precision the first "
    "limit rises to twice the distance that more steps can reach, but not above "
    f"{tol.LARGEST_EXCUSED_DISTANCE:.0%}.",
    causes=(
        "`J` has an eigenvalue near 1.",
        "`f` has damping or a skip connection inside it, which makes its steps small.",
        "The solver tests the norm of the whole state, whose pieces differ in size or speed.",
    ),
    cures=(
        "Tighten `tol`.",
        "Use Anderson or Broyden, which are quick where only a few directions are slow.",
    ),
    needs=("residual", "distance", "local_distance", "small_entries", "precision"),
    judge_point=judge,
    presumes_equilibrium=True,
)
