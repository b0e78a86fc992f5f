"""The rule `no-equilibrium`."""

from ..report.document import Finding
from ..report.loops import IGNORES_INPUTS, STEERS, ConsideredLoop
from .findings import (
    finding,
    nothing_to_judge,
)
from .rule import Case, Rule

_NAMED_LOOPS = 3
_REMEDY = (
    "If it solves z = f(z), add this line after the loop: "
    "silva_audit.mark(f, z0, z, alpha=1.0), with the loop's own damping as alpha."
)
_FIXED_DEPTH = ' If its depth is meant to be fixed, set expect = "fixed-depth".'
_STAY_IN_TORCH = " If not, keep the work in torch, without .item() or .numpy(), or waive this rule."
_WITHOUT_HAZARDS = (
    "Turn noise off in eval mode, or draw it once, before the loop. Replace a BatchNorm that the "
    "rounds share with nn.GroupNorm or nn.LayerNorm. If it is intended, waive this rule."
)


def fixed_depth_loops(case: Case) -> list[ConsideredLoop]:
    """Return the loops that need not be points: their step changes, and no solve is expected."""
    if case.settings.expect != "fixed-depth":
        return []
    return [loop for loop in case.loops if loop.has_a_changing_step]


def judge(case: Case) -> list[Finding]:
    """Return an undecided finding for each loop that was not captured, or if nothing was."""
    findings = []
    for loop in case.loops:
        subject = f"The code at {loop.place}" if loop.place else "The model's own code"
        if loop.hazard and loop in fixed_depth_loops(case):
            text = f"The loop at {loop.place} is of fixed depth, as expected, but it {loop.hazard}."
            findings.append(finding("unmeasured", text, _WITHOUT_HAZARDS))
        elif loop in fixed_depth_loops(case):
            text = (
                f"The loop at {loop.place} is of fixed depth, as expected, and its states are "
                "finite. Its step changes from round to round, so no other rule judges it."
            )
            findings.append(finding("pass", text))
        elif loop.outcome == "undecided" and loop.rounds:
            text = f"The loop at {loop.place} may be a solve, but {loop.reason}."
            remedy = _REMEDY + _FIXED_DEPTH if loop.has_a_changing_step else _REMEDY
            findings.append(finding("unmeasured", text, remedy))
        elif loop.outcome == "undecided":
            remedy = _REMEDY + _STAY_IN_TORCH if loop.reason == STEERS else _REMEDY
            text = f"{subject} is not audited: {loop.reason}."
            findings.append(finding("unmeasured", text, remedy))
    if not findings and not case.points:
        text = "No equilibrium was found: nothing in the forward pass solves z = f(z, x)."
        for loop in case.loops[:_NAMED_LOOPS]:
            text += f" The loop at {loop.place} is not a solve: {loop.reason}."
        return [finding("unmeasured", text, _REMEDY)]
    for loop in case.loops:
        if loop.reason == IGNORES_INPUTS:
            text = f"The loop at {loop.place} does not depend on the inputs, so it was not audited."
            findings.append(nothing_to_judge(text, _REMEDY))
    return findings


RULE = Rule(
    name="no-equilibrium",
    severity="fail",
    summary="No solve was found (inconclusive)",
    meaning="The audit found no solve, or found a loop that may be one and could not work out "
    "its `f`. That shows no fault in the model, so when this rule fails, the verdict is only "
    "inconclusive.",
    formula="no solve was found, a loop changes its step from round to round, or the outputs "
    'depend on work that the audit could not see. Under `expect = "fixed-depth"`, a changing '
    "step is accepted if its states are finite, it draws no noise in eval mode, and it updates "
    "no buffer from the data.",
    causes=(
        "The model is a feed-forward network, or an RNN that reads a sequence.",
        "The loop holds a schedule, a step embedding or an Adam optimiser.",
        "The loop runs in another thread, or in NumPy.",
        "A float leaves torch, as through `.item()`, and then decides an `if` or comes back "
        "changed.",
    ),
    cures=(
        "Add `mark(f, z0, z)` after the loop. It costs nothing outside an audit.",
        "If the loop is not a solve and the model has other points, waive the rule with a reason.",
    ),
    judge_model=judge,
    always=True,
)
