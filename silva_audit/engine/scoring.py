"""The model's answers as it ran: their metric, and any NaN among them."""

from collections.abc import Iterable

from ..answers import Answers, Metric, Scorer, broken_rows
from ..answers.custom import labels_like
from ..answers.matching import Example, NoLabels
from ..capture.forward_pass import ForwardPass
from ..capture.runner import Runner
from ..errors import AuditError
from ..report.quality import BrokenPredictions, Quality, Score, total_score
from ..runtime.call import Call
from ..runtime.labels import Labels
from ..runtime.quoting import quoted
from ..runtime.subject import Subject


class AnswersSoFar:
    """Gathers, batch by batch, the scores of the model's own outputs, and those with NaN or Inf."""

    def __init__(self, subject: Subject, scorer: Scorer) -> None:
        self._subject, self._scorer = subject, scorer
        self._scores: list[Score | None] = []
        self._labels: Labels | None = None
        self._broken: list[int] = []
        self._rows = 0

    def add(self, forward_pass: ForwardPass) -> None:
        """Take a batch's pass, or raise `AuditError` if it cannot be scored as the user asked."""
        answers = answers_of(forward_pass, self._subject, self._scorer)
        if answers is None:
            self._scores.append(None)
            return
        score = answers.score(forward_pass.output)
        broken = broken_rows(answers, forward_pass.output)
        if score and score.predictions and score.value is None and not broken.any():
            self._refuse_nan(forward_pass, answers)
        self._scores.append(score)
        self._labels = forward_pass.call.labels
        self._broken += (broken.nonzero().flatten() + self._rows).tolist()
        self._rows += len(broken)

    def broken(self) -> BrokenPredictions:
        """Return the rows whose predictions have NaN or Inf."""
        return BrokenPredictions(rows=self._broken, checked=self._rows)

    def quality(self) -> Quality | None:
        """Return the figures of all the batches' scores, or `None` if any batch has none."""
        total, scorer = total_score(self._scores), self._scorer
        if total is None:
            return None
        if not total.predictions:
            assert self._labels is not None
            scorer.give_up(self._labels, NoLabels())
            return None
        notes = list(scorer.notes)
        if isinstance(scorer.asked, Metric) and len(self._scores) > 1:
            # For a metric that is no mean, such as F1, that is not its value on all samples.
            notes.append(f"the mean over {len(self._scores):,} batches")
        changes = {"tensor": scorer.tensor, "note": "; ".join(notes) or None}
        return total.summary().model_copy(update=changes)

    def _refuse_nan(self, forward_pass: ForwardPass, answers: Answers) -> None:
        """Raise `AuditError` if the user's metric makes NaN of a pass that is itself finite."""
        metric = self._scorer.asked
        if not all(each.z.isfinite().all() for each in forward_pass.equilibria):
            return
        labels = labels_like(forward_pass.call, answers)
        if isinstance(metric, Metric) and metric.values(forward_pass.output, labels).isnan().any():
            raise AuditError(
                f"the metric {quoted(metric.title)} returned NaN on batch {len(self._scores) + 1}, "
                "whose predictions have none; it must return a number for every batch"
            )


def is_in_doubt(forward_pass: ForwardPass, subject: Subject, scorer: Scorer) -> bool:
    """Return whether this pass shows that it takes all the batches to tell how to score them."""
    example = _example_of(forward_pass, subject, scorer)
    return example is not None and scorer.is_in_doubt(example)


def study_labels(calls: Iterable[Call], runner: Runner, scorer: Scorer) -> None:
    """Let the scorer choose from all the calls how to score them. They are read twice."""
    passes = (runner.capture(call).checked() for call in calls if call.rows != 0)
    examples = (_example_of(each, runner.subject, scorer) for each in passes)
    scorer.study(calls, filter(None, examples))


def _example_of(forward_pass: ForwardPass, subject: Subject, scorer: Scorer) -> Example | None:
    if any(each.raised for each in forward_pass.equilibria):
        return None
    states = [each.z for each in forward_pass.equilibria]
    return scorer.example(subject, forward_pass.call, forward_pass.output, states)


def answers_of(forward_pass: ForwardPass, subject: Subject, scorer: Scorer) -> Answers | None:
    """Return the answers of a pass, if it ended and returned a tensor."""
    call, output, equilibria = forward_pass.call, forward_pass.output, forward_pass.equilibria
    if any(each.raised for each in equilibria):
        return None
    if call.labels is None and isinstance(scorer.asked, str):
        raise AuditError(
            f"the metric {scorer.asked} needs labels; give them with labels= or --target, or under "
            "a key such as 'label' in the data"
        )
    answers = scorer.answers(subject, call, output, [each.z for each in equilibria])
    if answers is None and scorer.asked is not None:
        raise AuditError("the model returns no tensor for the metric to score")
    return answers
