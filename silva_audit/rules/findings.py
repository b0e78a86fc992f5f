"""Making findings, in the wording that the rules share."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..report.document import Finding, Status
from ..report.point import Point
from ..report.wording import number
from ..settings import Settings

_LISTED_SAMPLES = 100
_NAMED_SAMPLES = 5


class Remedy(NamedTuple):
    """What to do, and the published techniques that this recommends, by their citations' tags."""

    text: str
    techniques: Sequence[str] = ()


def finding(status: Status, message: str, remedy: str | Remedy = "", **fields: Any) -> Finding:
    """Return a finding. The audit adds its rule and its point.

    `status` is "pass", "warn", "fail" or "unmeasured". `fields` are further fields of `Finding`,
    such as `value`, `limit`, `checked` and `where`.
    """
    if unknown := fields.keys() - Finding.model_fields.keys():
        raise TypeError(f"a finding has no field {min(unknown)!r}")
    text, techniques = Remedy(remedy) if isinstance(remedy, str) else remedy
    fields = {"deciding": True, "techniques": list(techniques), **fields}
    return Finding(rule="", status=status, message=message, remedy=text, **fields)


def nothing_to_judge(message: str, remedy: str = "") -> Finding:
    """Return a finding that does not pass, but leaves the verdict to the other rules."""
    return finding("unmeasured", message, remedy, deciding=False)


def blame(
    status: Status, tripped: Mapping[int, float], checked: int, text: str, **fields: Any
) -> Finding:
    """Return a finding about the samples that `tripped` a rule, out of `checked`.

    `tripped` gives each one's figure by its index; larger is worse. In `text`, "{samples}" becomes
    their count and names, and "{worst}" the largest figure. `fields` are as for `finding`.
    """
    if not tripped:
        raise ValueError("blame needs a sample that tripped the rule; use finding for a pass")
    order = sorted(tripped, key=lambda index: -tripped[index])
    worst = tripped[order[0]]
    samples = name_samples(order, checked, ranked=tripped[order[-1]] < worst)
    # The figure must show its side of the limit, and of 1 if that is nearer.
    edge = min(fields.get("limit") or 1.0, 1.0, key=lambda edge: abs(worst - edge))
    message = text.replace("{samples}", samples).replace("{worst}", number(worst, edge))
    fields = {"value": worst, "affected": len(order), "samples": order[:_LISTED_SAMPLES], **fields}
    return finding(status, message, checked=checked, **fields)


def not_measured(point: Point, measurement: str, indices: Sequence[int]) -> Finding:
    """Return the finding for the samples on which a measurement gave no number."""
    usual = "the numbers are not finite, or the forward pass did not run this solve"
    reason, count = point.unmeasured.get(measurement, usual), len(point.finite)
    return finding(
        "unmeasured",
        f"Not measured for {name_samples(indices, count, ranked=False)}: {reason}.",
        checked=count - len(indices),
        affected=len(indices),
        samples=list(indices[:_LISTED_SAMPLES]),
    )


def within_share(problem: Finding, missed: int, point: Point, settings: Settings) -> Finding:
    """Return a finding as it is, or passed if the `missed` samples are within `allowed-share`."""
    if missed > settings.allowed_share * len(point.finite):
        return problem
    text = f"{problem.message} That is within the allowed share of {settings.allowed_share:.2%}."
    changes = {"status": "pass", "message": text, "remedy": "", "techniques": []}
    return problem.model_copy(update=changes)


def solver_remedy(point: Point, otherwise: str, *techniques: str) -> Remedy:
    """Return the change that was verified for a point, or why there is none, or `otherwise`."""
    if point.advice is None and point.no_advice:
        return Remedy(point.no_advice, point.techniques)
    if point.advice is None:
        return Remedy(otherwise, techniques)
    return Remedy(point.advice.remedy)


def name_samples(indices: Sequence[int], checked: int, ranked: bool) -> str:
    """Return a phrase such as "3 of 64 samples (worst first: 7, 2, 40)"."""
    if checked == 1:
        return f"sample {indices[0]}, the only one checked" if indices[0] else "the one sample"
    names = ", ".join(map(str, indices[:_NAMED_SAMPLES]))
    if len(indices) > _NAMED_SAMPLES:
        names += ", ..."
    if len(indices) == 1:
        names = f"sample {names}"
    elif ranked:
        names = f"worst first: {names}"
    count = f"all {checked}" if len(indices) == checked else f"{len(indices)} of {checked}"
    return f"{count} samples ({names})"
