"""Deciding how one audit reads a model's outputs, and scores them against the labels.

The choices hold for the whole audit. If the first batch leaves one open, or a later batch overturns
it, all batches are read to decide and the audit starts again. A generator cannot be read twice, so
there the first batch decides.

Labels that were only found in the data are passed over if the model seems to return its state or
its features. A `forward` with an optional `labels` argument is still given them, and if they repeat
`input_ids`, each position is scored on the next token.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor

from ..errors import AuditError
from ..report.quality import Better, Quality, Score
from ..runtime.call import Call
from ..runtime.labels import Labels
from ..runtime.quoting import quoted, quoted_list
from ..runtime.subject import Subject
from ..settings import hyphenated, suggestion
from .choice import choose_readout
from .custom import Metric, labels_like
from .label_range import LabelRange
from .matching import Doubt, Example, Misfit, NoLabels, answer_key, fitting_key
from .metrics import BUILT_IN, AnswerKey, suited_metric
from .outputs import output_tensors, path_name
from .own import Answers
from .readout import Clues, Readout, are_probabilities, guess_readout

MetricChoice = str | Metric | Callable[[Any, Any], Any] | None
"""A built-in metric's name, the user's own metric, or `None` to let the labels choose."""

# The score of a batch whose every label is one to ignore.
_NOTHING_SCORED = Score(metric="", better="higher", totals=[], counts=[])


@dataclass(frozen=True)
class _Reading:
    """How the labels are scored: against what, by which built-in metric, with which pixel range."""

    readout: Readout
    metric: str
    peak: float
    labels: LabelRange = field(compare=False)
    """Those that it was chosen for."""


class Scorer:
    """Reads and scores the outputs of one audit.

    All batches are read alike. The first decides how, and `is_in_doubt` tells when that will not
    do, so that `study` can decide from all of them.

    Attributes:
        asked: the metric that the user asked for, if any.
        mask: the name of the argument that marks padding, if the user gave it.
        pinned: the tensor that a baseline scored, which is then read here too.
        tensor: the tensor that a built-in metric scores, if the model returns several.
        notes: what the report should say about the metric.
        fault: why the labels that were found in the data give no metric, once that is known.
    """

    def __init__(
        self, asked: MetricChoice = None, mask: str | None = None, pinned: str | None = None
    ) -> None:
        if isinstance(asked, str):
            name, asked = asked, hyphenated(asked)
            if asked not in BUILT_IN:
                hint = suggestion(name, list(BUILT_IN))
                raise AuditError(f"there is no metric {quoted(name)}; {hint}")
        elif asked is not None and not isinstance(asked, Metric):
            asked = Metric(asked)
        self.asked: str | Metric | None = asked
        self.mask = mask
        self.pinned = pinned
        self.tensor: str | None = None
        self.notes: list[str] = []
        self.fault: str | None = None
        self._seen = LabelRange()
        self._reading: _Reading | None = None
        self._guess: Readout | None = None
        self._better: Better | None = None

    def fresh(self, baseline: Quality | None = None) -> "Scorer":
        """Return a scorer for another audit, which knows only the tensor that a baseline scored."""
        return Scorer(self.asked, self.mask, baseline.tensor if baseline else self.pinned)

    def example(
        self, subject: Subject, call: Call, output: Any, states: Sequence[Tensor]
    ) -> Example | None:
        """Return a pass as `is_in_doubt` and `study` take it, or `None` if it has no labels."""
        if call.labels is None or self.fault:
            return None
        labels = replace(call.labels, required=call.labels.required or self.asked is not None)
        return Example(output, labels, self._clues(subject, call, states))

    def is_in_doubt(self, example: Example) -> bool:
        """Return whether a batch leaves open how to score the labels, or overturns the choice."""
        self._seen = self._seen.including(example.labels.values)
        try:
            if self._reading is None:
                self._choose([example])
                return False
            return self._reading_of(self._reading.readout, example) != self._reading
        except Misfit as misfit:
            return isinstance(misfit, Doubt) or self._reading is not None

    def study(self, calls: Iterable[Call], examples: Iterable[Example]) -> None:
        """Choose anew how to score the labels, from all batches: their calls, then their passes.

        Raises:
            AuditError: if labels that the user asked for do not fit.
        """
        self._reading, self.tensor, self.notes, self._better = None, None, [], None
        labels = None
        for call in calls:
            if call.labels is not None:
                labels, self._seen = call.labels, self._seen.including(call.labels.values)
        try:
            self._choose(examples)
        except Misfit as misfit:
            assert labels is not None
            self.give_up(labels, misfit)

    def answers(
        self, subject: Subject, call: Call, output: Any, states: Sequence[Tensor] = ()
    ) -> Answers | None:
        """Return the answers in the model's `output` on `call`, or `None` if it holds no tensor.

        `states` are those that its solves returned: an output that is one of them holds no scores.

        Raises:
            AuditError: if labels that the user asked for do not fit.
        """
        clues, example = (
            self._clues(subject, call, states),
            self.example(subject, call, output, states),
        )
        key = None if example is None else self._answer_key(example)
        readout = self._reading.readout if self._reading else self._guess
        if readout is None or readout.path not in output_tensors(output):
            readout = self._guess = guess_readout(output, clues)
        if readout is None:
            return None
        own = readout.vectors(output).detach().clone()
        answers = Answers(readout, own, clues.real_positions(own))
        if key is not None and clues.real is None and key.counted.ndim > 1:
            answers = replace(answers, labelled=key.counted)
        if isinstance(self.asked, Metric):
            return replace(
                answers, scoring=self._own_scoring(self.asked, output, call, key, answers)
            )
        if example is not None and self._reading is None and not self.fault:
            return replace(answers, scoring=lambda it: _NOTHING_SCORED)
        if key is None or self._reading is None:
            return answers
        metric = BUILT_IN[self._reading.metric]
        return replace(answers, scoring=lambda it: metric(readout.vectors(it).detach(), key))

    def give_up(self, labels: Labels, misfit: Misfit) -> None:
        """Go on without the labels, or raise `AuditError` if the user asked for a score on them."""
        if isinstance(self.asked, Metric) and not self._seen.is_empty:
            return  # The user's function knows how to read them.
        is_required = labels.required and not isinstance(misfit, NoLabels)
        if is_required or self.asked is not None:
            raise AuditError(f"cannot score {labels.origin}: {misfit}. {misfit.cure}") from None
        self.fault = f"no metric from {labels.origin}: {misfit}"

    def _clues(self, subject: Subject, call: Call, states: Sequence[Tensor]) -> Clues:
        return Clues(call.tensors, states, subject.real_positions(call, self.mask))

    @property
    def _built_in(self) -> str | None:
        """The name of the built-in metric that the user asked for."""
        return self.asked if isinstance(self.asked, str) else None

    def _choose(self, examples: Iterable[Example]) -> None:
        """Decide how the labels are scored, and note what that assumes; or raise `Misfit`."""
        later = iter(examples)
        if (first := next(later, None)) is None:
            return
        readout = choose_readout(chain([first], later), self._seen, self._built_in, self.pinned)
        self._reading = reading = self._reading_of(readout, first)
        if names := readout.numbered(first.labels, readout.vectors(first.output)).classes:
            self.notes.append(f"classes numbered from 0 as {quoted_list(names, 4)}")
            if names != first.labels.classes:
                self.notes.append("names that differ only in case, space or form are one class")
        if isinstance(self.asked, Metric):
            return
        if len(output_tensors(first.output)) > 1:
            self.tensor = path_name(readout.path)
            self.notes.append(f"read from {self.tensor}")
        if reading.metric == "psnr":
            self.notes.append(f"in dB, for a pixel range of {reading.peak:g}")

    def _reading_of(self, readout: Readout, example: Example) -> _Reading:
        """Return the chosen tensor's reading that suits all labels so far, or raise `Misfit`."""
        kind = readout.kind
        if self._reading is None or not self._seen.is_like(self._reading.labels):
            kind = fitting_key(readout.path, example, self._seen, self._built_in).readout.kind
        if kind != readout.kind:
            raise Doubt(
                "those of a later batch are of another kind than the first's, and the inputs "
                "cannot be read again",
                cure="Name the metric, or give the batches as a list or a DataLoader",
            )
        if readout.are_probabilities and not are_probabilities(
            readout.vectors(example.output), None
        ):
            # The logits of a small first batch may lie from 0 to 1 by chance.
            readout = replace(readout, are_probabilities=False)
        metric = self._built_in or suited_metric(answer_key(readout, example), self._seen)
        return _Reading(
            readout, metric, self._seen.pixel_range if metric == "psnr" else 1.0, self._seen
        )

    def _answer_key(self, example: Example) -> AnswerKey | None:
        """Return a batch's labels lined up with its output, or `None` if they give no score."""
        self._seen = self._seen.including(example.labels.values)
        try:
            if self._reading is None:
                self._choose([example])
            assert self._reading is not None
            # Earlier batches have been scored by now, so the metric and its range stay.
            readout = self._reading_of(self._reading.readout, example).readout
            self._reading = replace(self._reading, readout=readout)
            return replace(answer_key(readout, example), peak=self._reading.peak)
        except NoLabels:  # A later batch may have some.
            return None
        except Misfit as misfit:
            self.give_up(example.labels, misfit)
            return None

    def _own_scoring(
        self, metric: Metric, output: Any, call: Call, key: AnswerKey | None, answers: Answers
    ) -> Callable[[Any], Score]:
        """Return the function that scores an output on `call` by the user's metric."""
        labels = labels_like(call, answers)
        better = self._better or metric.declared_better
        if better is None:
            better = metric.inferred_better(output, labels, key)
            self.notes.append(f"{better} was taken to be better, as the metric does not say")
        self._better = better
        score = partial(metric.score, labels=labels, rows=len(answers.own), better=better)
        is_ignored = labels is not None and LabelRange().including(labels).is_empty
        return (lambda other: _NOTHING_SCORED) if is_ignored else score
