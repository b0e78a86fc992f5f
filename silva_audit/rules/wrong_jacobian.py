"""The rule `wrong-jacobian`."""

from ..report.document import Finding
from ..report.point import Point
from ..report.record import by_sample
from ..settings import Settings
from .findings import blame, finding
from .rule import Rule


def judge(point: Point, settings: Settings) -> list[Finding]:
    """Return a failure if autodiff disagrees with finite differences in some sample."""
    if (check := point.jacobian_check) is None:
        return []
    mismatch = by_sample(check.mismatch)
    wrong = {i: value for i, value in mismatch.items() if value > 0}
    if not wrong:
        return [finding("pass", "Autodiff agrees with finite differences.", checked=len(mismatch))]
    text = (
        "Autodiff disagrees with finite differences by up to {worst} (relative) in {samples}, so "
        "gradients through this point are wrong. Stability was measured by finite differences."
    )
    remedy = "Apply no detach, no_grad or .item() to the state in f, or fix the custom backward."
    return [blame("fail", wrong, len(mismatch), text, where=check.where, remedy=remedy)]


RULE = Rule(
    name="wrong-jacobian",
    severity="fail",
    summary="Autodiff disagrees with finite differences",
    meaning="Autodiff does not give the true derivative of `f`, so gradients through the solve "
    "are wrong. The audit then measures stability by finite differences instead.",
    formula="autodiff and a central difference disagree by more than curvature, kinks and "
    "rounding explain, and do so at several step sizes.",
    causes=(
        "The state passes through `detach`, `no_grad`, `.data`, `.item()` or NumPy inside `f`.",
        "A custom `backward` has a mistake, or is a straight-through estimator.",
    ),
    cures=(
        "Keep every operation on the state differentiable.",
        "Test custom functions with `torch.autograd.gradcheck`.",
    ),
    needs=("jacobian_check",),
    judge_point=judge,
)
