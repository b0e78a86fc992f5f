"""The rule `stateful-transition`."""

from ..report.document import Finding
from ..report.evidence import Hazard
from ..report.point import Point
from ..report.wording import number
from ..settings import Settings
from .findings import Remedy, finding
from .random_transition import HAZARD_MEASUREMENTS, culprit
from .rule import Rule

_NORMALISE_EACH_SAMPLE = Remedy(
    "Replace it with nn.GroupNorm or nn.LayerNorm, or keep it in eval mode.",
    ("group-norm", "layer-norm"),
)


def _changes(hazard: Hazard) -> str:
    what = ", ".join(hazard.changed) or "what the next call returns"
    modes = " and ".join(hazard.modes)
    if hazard.outside_f:
        return f"The loop changes {what} of {culprit(hazard)} round after round in {modes} mode"
    return f"{culprit(hazard)} changes {what} at every call of f in {modes} mode"


def judge(point: Point, settings: Settings) -> list[Finding]:
    """Return a failure for each module that remembers calls of f, or a warning if that settles."""
    stateful = [
        finding(
            "fail",
            f"{_changes(hazard)}, so the model depends on how many iterations it has run.",
            where=hazard.where,
            remedy=_NORMALISE_EACH_SAMPLE
            if "running_mean" in hazard.changed
            else "Make the update once, before or after the solve.",
        )
        for hazard in point.hazards
        if hazard.kind == "stateful"
    ]
    settling = [
        finding(
            "warn",
            f"{_changes(hazard)}. That settles, but still moves f by {number(hazard.size)}.",
            where=hazard.where,
            value=hazard.size,
            limit=settings.max_residual,
            remedy="Update it once before each solve, as torch.nn.utils.parametrize.cached does.",
        )
        for hazard in point.hazards
        if hazard.kind == "settling" and hazard.size and hazard.size > settings.max_residual
    ]
    return stateful + settling or [
        finding("pass", "Calling f leaves no lasting change in the model.")
    ]


RULE = Rule(
    name="stateful-transition",
    severity="fail",
    summary="Calling f changes the model",
    meaning="Calling `f` changes the model, so its results depend on how many steps it has run. "
    "Frozen BatchNorm passes, as does a projection of the weights that changes nothing the "
    "second time. A steady change fails however slow it is, and so does one that ends by wiping "
    "out a weight. A buffer that settles on a value of its own, as in spectral "
    "normalisation, only warns, and only while it still moves `f` by more than `max-residual`.",
    formula="a call of `f` changes a buffer, a parameter or the next call's result, in eval or in "
    "train mode. So it does if the rounds of a hand-written loop keep changing something that the "
    "next pass's `f` depends on.",
    causes=(
        "BatchNorm updates its running statistics at every step.",
        "`f` keeps a counter, a moving average, a running maximum or a cache.",
        "`f` decays, rescales or trains a weight at every step.",
    ),
    cures=(
        "Use GroupNorm or LayerNorm.",
        "Freeze BatchNorm by overriding `train()` to keep it in eval mode.",
    ),
    needs=HAZARD_MEASUREMENTS,
    judge_point=judge,
)
