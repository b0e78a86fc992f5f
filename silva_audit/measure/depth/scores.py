"""The scores of a model's outputs at several depths, and the `Depth` that they add up to."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ...answers import Answers
from ...capture.own_solver.base import Change
from ...report.depth import Depth, Stopping
from ...report.quality import Score, total_score
from ..blame import relative_gap
from . import tolerances as tol


class Outcome(NamedTuple):
    """How one output, or those of several batches, compare with the labels and the model's own."""

    score: Score | None
    agreement: Score
    change: float

    def merged(self, later: "Outcome") -> "Outcome":
        """Return the outcome on this batch and a `later` one."""
        score = total_score([self.score, later.score])
        return Outcome(
            score, self.agreement.merged(later.agreement), max(self.change, later.change)
        )

    @property
    def metric(self) -> float | None:
        """The metric, if there is one and it is finite."""
        return self.score.value if self.score else None

    @property
    def keeps_predictions(self) -> bool:
        """Whether all but a few predictions are the model's own."""
        return (self.agreement.value or 0.0) >= tol.KEPT_AGREEMENT

    def is_as_good_as(self, own: "Outcome") -> bool:
        """Return whether the metric is all but as good, or without one the predictions are kept."""
        if self.score is None or own.score is None or own.metric is None:
            return self.keeps_predictions
        reference = own.score.summary()
        return self.score.summary().loss_against(reference) <= reference.negligible

    def is_clearly_worse_than(self, own: "Outcome") -> bool:
        """Return whether there is a metric, and it is worse beyond its sampling error."""
        return bool(self.score and own.score and self.score.is_clearly_worse_than(own.score))


def outcome_of(answers: Answers, output: Any) -> Outcome:
    """Return how an output compares with the labels, and with the model's own `answers`."""
    vectors, real = answers.readout.vectors(output).detach(), answers.real
    change = relative_gap(vectors[real], answers.own[real])
    if (answers.own[real].isfinite() & ~vectors[real].isfinite()).any():
        change = math.inf
    return Outcome(answers.score(output), answers.agreement(output), change)


class StoppingTrial(NamedTuple):
    """What one stopping tolerance gave, with the calls of f summed over the batches."""

    change: Change
    edit: str
    calls: int
    outcome: Outcome


@dataclass(frozen=True)
class Scores:
    """The outcomes of one loop's depths and stopping tolerances, on some batches."""

    own: int
    by_depth: Mapping[int, Outcome]
    are_classes: bool
    has_stopped: bool = False
    stand_in: str | None = None
    by_tolerance: Mapping[float, StoppingTrial] = field(default_factory=dict)
    own_calls: int = 0
    batches: int = 1
    holds_step: bool = False

    def merged(self, later: "Scores") -> "Scores":
        """Return the scores on these batches and the `later` ones, at the deeper one's depths.

        The other's solve ended sooner by itself, so under any larger budget it does as it did.
        """
        deeper = max(self, later, key=lambda scores: scores.own)
        by_depth = {}
        for depth in deeper.by_depth:
            first, second = (
                each.by_depth.get(depth if each.own == deeper.own else min(depth, each.own))
                for each in (self, later)
            )
            if first and second:
                by_depth[depth] = first.merged(second)
        by_tolerance = {
            tolerance: trial._replace(
                calls=trial.calls + other.calls, outcome=trial.outcome.merged(other.outcome)
            )
            for tolerance, trial in self.by_tolerance.items()
            if (other := later.by_tolerance.get(tolerance))
        }
        return replace(
            deeper,
            by_depth=by_depth,
            has_stopped=deeper.has_stopped and (self.own != later.own or later.has_stopped),
            by_tolerance=by_tolerance,
            own_calls=self.own_calls + later.own_calls,
            batches=self.batches + later.batches,
            holds_step=self.holds_step or later.holds_step,
        )

    def summary(self) -> Depth:
        """Return the record for the report."""
        steps, own = sorted(self.by_depth), self.by_depth[self.own]
        outcomes = [self.by_depth[depth] for depth in steps]
        curve = Depth(
            own=self.own,
            steps=steps,
            agreement=[outcome.agreement.value for outcome in outcomes],
            change=[outcome.change for outcome in outcomes],
            enough=self._enough(),
            are_classes=self.are_classes,
            has_stopped=self.has_stopped,
            stand_in=self.stand_in,
            holds_step=self.holds_step,
            stopping=self._stopping(),
        )
        scores = {k: outcome.score for k, outcome in self.by_depth.items() if outcome.score}
        if own.score is None or not own.score.predictions:
            return curve
        reference = own.score.summary()
        measured = {
            "metric_name": reference.metric,
            "metric": [scores[depth].value for depth in steps],
            "metric_error": [scores[depth].error for depth in steps],
            "best": min(steps, key=lambda depth: scores[depth].summary().loss_against(reference)),
            "worse": [
                depth
                for depth in steps
                if depth > self.own and self.by_depth[depth].is_clearly_worse_than(own)
            ],
        }
        return curve.model_copy(update=measured)

    def _enough(self) -> int:
        enough, own = self.own, self.by_depth[self.own]
        for depth in sorted((k for k in self.by_depth if k < self.own), reverse=True):
            if not self.by_depth[depth].is_as_good_as(own):
                break
            enough = depth
        return enough

    def _stopping(self) -> Stopping | None:
        """Return the tolerance that saves the most, of those that keep the answers.

        Every tighter one must keep them too, so that no looser one wins by luck.
        """
        own, stopping = self.by_depth[self.own], None
        fewest = self.own_calls
        for tolerance, trial in sorted(self.by_tolerance.items()):
            if not (trial.outcome.keeps_predictions and trial.outcome.is_as_good_as(own)):
                break
            if trial.calls < fewest:
                fewest = trial.calls
                stopping = Stopping(
                    tolerance=tolerance,
                    change=dict(trial.change),
                    edit=trial.edit,
                    calls=trial.calls / self.batches,
                    own_calls=self.own_calls / self.batches,
                    metric=trial.outcome.metric,
                    agreement=trial.outcome.agreement.value,
                )
        return stopping


def depths_up_to(own: int) -> Iterable[int]:
    """Return the depths to try, from 1 to the model's own."""
    if own <= tol.EVERY_DEPTH_UP_TO:
        return range(1, own + 1)
    ladder = {factor * 2**octave for octave in range(own.bit_length()) for factor in (1, 3)}
    return sorted({depth for depth in ladder if depth < own} | {own})
