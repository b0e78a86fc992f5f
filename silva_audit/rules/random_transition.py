"""The rule `random-transition`."""

from ..report.document import Finding
from ..report.evidence import Hazard
from ..report.point import Point
from ..report.wording import number
from ..settings import Settings
from .findings import Remedy, finding, nothing_to_judge
from .rule import Rule

HAZARD_MEASUREMENTS = ("hazards", "train_hazards")


def culprit(hazard: Hazard) -> str:
    """Return the module to blame, for the start of a sentence."""
    name = f"{hazard.where} ({hazard.module})" if hazard.where else hazard.module
    if hazard.solve:
        name = name if hazard.module else "the transition"
        return f"In a further solve that only training runs ({hazard.solve}), {name}"
    return name if name and hazard.module else "The transition"


def judge(point: Point, settings: Settings) -> list[Finding]:
    """Return a failure for each module that makes f random."""
    hazards = [hazard for hazard in point.hazards if hazard.kind == "random"]
    agreement = "Repeated calls of f agree, in eval and in train mode."
    if point.training_solves:
        agreement += f" So they do in what only training runs: {'; '.join(point.training_solves)}."
    if settings.expect == "fixed-depth":  # Only a search for a fixed point minds Dropout.
        hazards = [hazard for hazard in hazards if "eval" in hazard.modes]
        agreement = "Repeated calls of f agree in eval mode."
    findings = [_failure(hazard) for hazard in hazards] or [finding("pass", agreement)]
    return findings + [_untried(place) for place in point.untried_loops]


def _untried(place: str) -> Finding:
    return nothing_to_judge(
        f"The loop at {place} runs only in train mode, and was not tried.",
        "If it solves z = f(z), add this line after the loop: silva_audit.mark(f, z0, z).",
    )


def _failure(hazard: Hazard) -> Finding:
    text = (
        f"{culprit(hazard)} is random in {' and '.join(hazard.modes)} mode: two calls of f on one "
        f"state differ by {number(hazard.size or 0.0)} (relative), so there is no fixed point to "
        "find."
    )
    if hazard.outside_f:
        text = (
            "In train mode the loop keeps drawing random numbers outside f, such as a new mask. "
            f"It ends at a residual of {number(hazard.size or 0.0)}."
        )
    if "drop" in (hazard.module or "").lower():
        cure = (
            "Replace it with silva_networks.SILVAVariationalDropout, which holds one mask for a "
            "whole solve, or move it out of the transition."
        )
    else:
        cure = (
            "Draw the mask or noise once, before the solve, as "
            "silva_networks.SILVAVariationalDropout does."
        )
    remedy = Remedy(cure, ("held-mask",))
    return finding("fail", text, remedy, where=hazard.where, value=hazard.size, limit=0.0)


RULE = Rule(
    name="random-transition",
    severity="fail",
    summary="Two calls of f on one state differ",
    meaning="`f` draws random numbers at every call, so each step aims at a different fixed "
    "point. The rule judges what `f` does, and not which modules it holds. Dropout passes if it "
    "is in the head, has `p=0`, or keeps one mask for the whole solve.",
    formula="two calls of `f` on one state differ, in eval or in train mode, which is tried "
    "with gradients off and on. A solve that only training runs counts too, as do draws outside "
    "`f` that keep a loop from its fixed point. At a fixed depth, only eval mode counts.",
    causes=("`f` holds `nn.Dropout`, `F.dropout`, attention dropout, stochastic depth or noise.",),
    cures=(
        "Use `SILVAVariationalDropout`, or draw the mask before the solve.",
        "For a model that is never trained as it stands, waive the rule with a reason.",
    ),
    needs=HAZARD_MEASUREMENTS,
    judge_point=judge,
)
