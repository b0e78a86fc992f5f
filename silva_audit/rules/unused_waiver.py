"""The rule `unused-waiver`."""

from ..report.document import Finding
from ..settings import Waiver
from .rule import Rule


def warning(waiver: Waiver) -> Finding:
    """Return the finding for a waiver that matched nothing."""
    text = f"The waiver of {waiver.rule} matches nothing. Its reason: {waiver.reason}"
    return Finding(rule=RULE.name, status="warn", message=text, remedy="Remove or correct it.")


RULE = Rule(
    name="unused-waiver",
    severity="warn",
    summary="A waiver matches nothing",
    meaning="A waiver matches no finding. If it stayed, it would hide the fault when that came "
    "back.",
    formula="no finding of a rule that ran matches the waiver's `rule`, `point` and `where`.",
    causes=("The fault was fixed.", "A point or module was renamed."),
    cures=("Remove or correct the waiver.",),
    # It judges the other rules' findings, so the gate asks for its warnings once they are in.
    judge_model=lambda case: [],
    always=True,
)
