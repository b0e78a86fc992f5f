"""The first stage: every sample goes through the measurements, a batch at a time."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..answers import Scorer
from ..capture.forward_pass import ForwardPass
from ..capture.runner import Runner
from ..errors import AuditError
from ..measure.depth.early_ends import EarlyEndScores
from ..report.loops import ConsideredLoop
from ..report.quality import BrokenPredictions, Quality, Score
from ..runtime.batches import Batches
from ..runtime.digest import DataDigest
from ..runtime.subject import Subject
from .assembly import with_description
from .batch import Batch, measure_every_sample, open_batch
from .inspection import inspect_batch
from .plan import Plan
from .readings import Readings, ReadingsSoFar
from .scoring import AnswersSoFar, answers_of, is_in_doubt, study_labels


@dataclass(frozen=True)
class Survey:
    """What all the batches gave. Of the batches themselves, only the worst is kept."""

    readings: Mapping[str, Readings]
    """By the points' names, in solve order."""
    counts: Mapping[str, int]
    """The number of samples at each point, those of batches that did not solve it included."""
    samples: int
    """The number of samples in the data."""
    worst: Batch
    loops: Sequence[ConsideredLoop]
    quality: Quality | None
    """The metric of the model as it ran, if every batch had one."""
    digest: DataDigest
    broken_predictions: BrokenPredictions


def survey(batches: Batches, runner: Runner, plan: Plan) -> Survey:
    """Return the readings of every sample. A thorough audit takes the costly ones here too."""
    surveyed = _survey(batches, runner, plan, may_start_over=batches.repeatable)
    if surveyed is None:
        plan.stages.show("Reading the labels", 0, None)
        with plan.stages.timed("forward_pass"):
            study_labels(batches, runner, plan.scorer)
        surveyed = _survey(batches, runner, plan, may_start_over=False)
        assert surveyed is not None
    return surveyed


def _survey(batches: Batches, runner: Runner, plan: Plan, *, may_start_over: bool) -> Survey | None:
    """Return the survey, or `None` if it must start over once all the labels have been seen."""
    totals = _Totals()
    loops: dict[tuple[str | None, ...], ConsideredLoop] = {}
    answers = AnswersSoFar(runner.subject, plan.scorer)
    early_ends = EarlyEndScores(runner, plan.scorer)
    subject, digest = runner.subject, DataDigest()
    worst, worst_severity = None, -math.inf
    total = batches.estimate()
    plan.stages.show("Measuring", 0, total)
    for done, call in enumerate(batches, 1):
        if call.rows == 0:
            continue
        real = subject.real_positions(call, plan.settings.mask)
        if not subject.is_one_solve:  # Its data is bound into f, out of sight.
            digest.add(call, real, subject.graph_ids(call))
        with plan.stages.timed("forward_pass"):
            forward_pass = runner.capture(call).checked()
        if any(equilibrium.z.numel() == 0 for equilibrium in forward_pass.equilibria):
            raise AuditError("a state is empty: there is no sample to audit")
        if may_start_over and is_in_doubt(forward_pass, subject, plan.scorer):
            return None
        answers.add(forward_pass)
        batch = measure_every_sample(open_batch(forward_pass, runner, plan, totals.count_at), plan)
        if plan.settings.effort == "thorough":
            batch = batch.with_readings(inspect_batch(batch, plan))
        totals.add(batch)
        if plan.settings.effort != "quick":
            with plan.stages.timed("depth", 1.0):
                early_ends.add(forward_pass)
        for loop in forward_pass.loops:
            loops.setdefault((loop.place, loop.reason, loop.point), loop)
        if (severity := batch.severity()) > worst_severity or worst is None:
            worst, worst_severity = batch, severity
        plan.stages.show("Measuring", done, total)
    if worst is None:
        raise AuditError("the inputs are empty: there is no sample to audit")
    readings = {name: so_far.total() for name, so_far in totals.readings.items()}
    quality = None if batches.fault else answers.quality()
    considered = [early_ends.added_to(loop) for loop in loops.values()]
    return Survey(
        readings,
        totals.counts,
        totals.samples,
        worst,
        considered,
        quality,
        digest,
        answers.broken(),
    )


def score_of(forward_pass: ForwardPass, subject: Subject, scorer: Scorer) -> Score | None:
    """Return the metric of one pass, if there are labels or a metric and the pass ended."""
    answers = answers_of(forward_pass, subject, scorer)
    return None if answers is None else answers.score(forward_pass.output)


@dataclass
class _Totals:
    """The readings and the sample counts of the batches so far."""

    readings: dict[str, ReadingsSoFar] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    samples: int = 0

    def count_at(self, point: str) -> int:
        """Return how many samples a point has so far, which is the index of its next."""
        return self.counts.get(point, self.samples)

    def add(self, batch: Batch) -> None:
        """Take a batch. A point that it did not solve keeps blanks for its samples."""
        for name in self.counts.keys() - {point.name for point in batch.points}:
            self.counts[name] += batch.size
        for point in batch.points:
            self.readings.setdefault(point.name, ReadingsSoFar()).add(with_description(point))
            self.counts[point.name] = self.count_at(point.name) + point.probe.samples.count
        self.samples += batch.size
