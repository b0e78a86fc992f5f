"""What a rule is."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from ..plugins import Plugin
from ..report.document import Data, Finding, ReportData
from ..report.loops import ConsideredLoop
from ..report.point import Point
from ..report.quality import BrokenPredictions, Quality
from ..settings import Settings

NO_EQUILIBRIUM_EXPECTED = "it presumes an equilibrium, and a fixed depth is expected"


@dataclass(frozen=True)
class Case:
    """All that there is to judge about one model."""

    points: Sequence[Point]
    """The points, in the order of their solves."""
    settings: Settings
    synthetic: bool = False
    """Whether the inputs were synthesised."""
    loops: Sequence[ConsideredLoop] = ()
    """Every hand-written loop that was considered."""
    baseline: ReportData | None = None
    """The earlier report to compare with, if there is one."""
    quality: Quality | None = None
    """The metric of the model as it ran."""
    data: Data | None = None
    broken_predictions: BrokenPredictions = field(default_factory=BrokenPredictions)


@dataclass(frozen=True)
class Rule(Plugin):
    """A judgement of each point or of the whole model, with the text that `explain` shows."""

    severity: Literal["fail", "warn"]
    """What a fault does to the model. A quick audit skips the rules that only warn."""
    summary: str
    """A few words, for the list of rules."""
    meaning: str
    """A paragraph on what a finding means."""
    formula: str
    """Completes the sentence "Fails when" or "Warns when"."""
    causes: tuple[str, ...]
    """The usual causes, as sentences."""
    cures: tuple[str, ...]
    """What to do about them, as sentences."""
    needs: tuple[str, ...] = ()
    """The measurements that it reads. It cannot pass at a point that lacks one of them."""
    judge_point: Callable[[Point, Settings], list[Finding]] | None = None
    """Returns the findings at one point, given its settings. An empty list is unmeasured."""
    judge_model: Callable[[Case], list[Finding]] | None = None
    """Returns the findings about the whole model, in place of `judge_point` or beside it.

    An empty list leaves the rule out of the report.
    """
    applies: Callable[[Case], bool] = lambda case: True
    """Returns whether `judge_model` has anything to judge, such as a baseline."""
    always: bool = False
    """Whether it is about the audit itself, so that `select` and `--quick` leave it in."""
    presumes_equilibrium: bool = False
    """Whether it is skipped at a point that is only expected to run a fixed number of steps."""

    def explanation(self) -> str:
        """Return the rule's page, in Markdown."""
        causes = "\n".join(f"- {cause}" for cause in self.causes)
        cures = "\n".join(f"- {cure}" for cure in self.cures)
        skipped = ""
        if self.presumes_equilibrium:
            skipped = ' The rule is skipped under `expect = "fixed-depth"`.'
        return (
            f"## {self.name}\n\n{self.meaning}\n\n"
            f"**{'Fails' if self.severity == 'fail' else 'Warns'} when** {self.formula}"
            f"{skipped}\n\n"
            f"Usual causes:\n\n{causes}\n\nCures:\n\n{cures}\n"
        )

    def why_skipped(self, settings: Settings) -> str | None:
        """Return why a point's settings keep this rule from running, or `None` if it runs."""
        if self.presumes_equilibrium and settings.expect == "fixed-depth":
            return NO_EQUILIBRIUM_EXPECTED
        return self.why_left_out(settings)

    def why_left_out(self, settings: Settings) -> str | None:
        """Return why `ignore`, `select` or the effort leaves this rule out, or `None`."""
        if self.name in settings.ignore:
            return "the settings ignore this rule"
        if self.always:
            return None
        if settings.select is not None and self.name not in settings.select:
            return "the settings do not select this rule"
        if settings.effort == "quick" and self.severity == "warn":
            return "a quick audit keeps only the rules that can fail"
        return None
