"""Findings as a reader meets them: an outcome each, worst first."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from ..report.document import Finding
from ..report.wording import count, sentence
from .phrases import named

Outcome = Literal["fail", "inconclusive", "warn", "waived", "pass", "skipped"]
WORST_FIRST: tuple[Outcome, ...] = ("fail", "inconclusive", "warn", "waived", "pass", "skipped")
LABELS: dict[Outcome, str] = {
    "fail": "fail",
    "inconclusive": "inconclusive",
    "warn": "warning",
    "waived": "waived",
    "pass": "pass",
    "skipped": "not run",
}


@dataclass(frozen=True)
class Check:
    """A finding, with an unmeasured one told apart as inconclusive or merely skipped."""

    finding: Finding

    @property
    def outcome(self) -> Outcome:
        """The finding's status, with "unmeasured" as "inconclusive" or "skipped"."""
        if self.finding.status == "unmeasured":
            return "inconclusive" if self.finding.deciding else "skipped"
        return self.finding.status

    @property
    def label(self) -> str:
        """The outcome as a reader is shown it, such as "not run"."""
        return LABELS[self.outcome]

    @property
    def place(self) -> str:
        """The point and the module to blame; empty for the whole model."""
        point, where = self.finding.point, self.finding.where
        if where and where.startswith(f"{point}."):
            return f"in {named('module', where)}"
        parts = []
        if point:
            parts.append(f"at {named('point', point)}")
        if where and where != point:
            parts.append(f"in {named('module', where)}")
        return " ".join(parts)

    @property
    def title(self) -> str:
        """The rule and the place, such as "unstable at layers.0"."""
        return f"{self.finding.rule} {self.place}".strip()

    @property
    def scope(self) -> str:
        """How many samples the check saw, and how many tripped it."""
        finding = self.finding
        if finding.checked is None or self.outcome == "skipped":
            return ""
        tripped = f", {finding.affected:,} affected" if finding.affected else ""
        return f"{count(finding.checked, 'sample')} checked{tripped}"

    @property
    def text(self) -> str:
        """The message, then the waiver's reason or else the remedy."""
        finding = self.finding
        rest = f"Waived: {finding.waiver}" if self.outcome == "waived" else finding.remedy
        return f"{sentence(finding.message)} {rest}".strip()


def worst_first(findings: Iterable[Finding]) -> list[Check]:
    """Return the findings as checks, sorted by outcome and otherwise in the report's order."""
    return sorted(map(Check, findings), key=lambda check: WORST_FIRST.index(check.outcome))
