"""The rule `transient-growth`."""

from ..report.document import Finding
from ..report.point import Point
from ..report.record import by_sample
from ..report.wording import number
from ..settings import Settings
from . import tolerances as tol
from .findings import Remedy, blame, finding, nothing_to_judge
from .rule import Rule


def judge(point: Point, settings: Settings) -> list[Finding]:
    """Return a warning if disturbances grow past the limit in a stable sample."""
    if (growth := point.growth) is None:
        return []
    peaks, limit = by_sample(growth.peak, growth.samples), tol.LARGEST_GROWTH
    if not peaks:
        return [nothing_to_judge("No checked sample has a damped radius below 1 where it stopped.")]
    growing = {i: peak for i, peak in peaks.items() if peak > limit}
    if not growing:
        worst = max(peaks.values())
        text = f"Disturbances peak at {number(worst)} times their size; the limit is {limit:g}."
        return [finding("pass", text, value=worst, limit=limit, checked=len(peaks))]
    text = "The radius is below 1, but disturbances first grow up to {worst} times in {samples}."
    remedy = Remedy(
        "Limit the largest singular value of the Jacobian, with the Jacobian penalty or by "
        "spectral normalisation of dense layers.",
        ("spectral-norm", "jacobian-penalty"),
    )
    return [blame("warn", growing, len(peaks), text, limit=limit, remedy=remedy)]


RULE = Rule(
    name="transient-growth",
    severity="warn",
    summary="Disturbances grow tenfold before they decay",
    meaning="The fixed point is stable, but a disturbance grows large before it dies out. On the "
    "way, it may leave the region from which the solve returns. This happens when `J` is far "
    "from a normal matrix.",
    formula=f"k steps can multiply a small disturbance by more than {tol.LARGEST_GROWTH:g}, for "
    "some k among 1, 2, 4, ..., 256.",
    causes=(
        "One part of the state drives another strongly, with little feedback.",
        "The entries of the state have very different scales.",
    ),
    cures=(
        "Train with `hutchinson_jacobian_norm` as a penalty.",
        "Use spectral normalisation on dense layers. Normalising a convolution's kernel does not "
        "bound the convolution.",
    ),
    needs=("growth",),
    judge_point=judge,
    presumes_equilibrium=True,
)
