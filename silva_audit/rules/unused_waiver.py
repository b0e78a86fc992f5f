"""The rule `unused-waiver`."""

from .rule import Rule

RULE = Rule(
    name="unused-waiver",
    severity="warn",
    summary="A waiver matches nothing",
    meaning="A waiver excuses nothing. Left in place, it would hide the fault if that came back.",
    formula="no finding of a rule that ran matches the waiver's `rule`, `point` and `where`.",
    causes=("The fault was fixed.", "A point or module was renamed."),
    cures=("Remove or correct the waiver.",),
)
