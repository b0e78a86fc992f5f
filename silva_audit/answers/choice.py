"""Choosing the tensor of an output that the labels are the right answers for.

Of a list with one tensor for each step, the last is read. Of several tensors that fit the labels,
the first of these decides:

1. The one that the baseline scored.
2. One named `logits`, `prediction`, `scores`, `out` or the like.
3. One that is neither a solve's state nor named like `hidden_state`, unless such a one is clearly
   better.
4. The one that predicts the labels clearly better than a constant does, and than the others do.
5. For classes, the one that scores just those that the labels have, or else the fewest.

If none stands out, the labels count as not fitting.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

from torch import Tensor

from ..report.quality import Score
from ..report.tolerances import STANDARD_ERRORS
from .label_range import LabelRange
from .matching import Doubt, Example, Misfit, NoLabels, WrongClasses, fitting_key, shape_misfit
from .metrics import AnswerKey, accuracy, mse
from .outputs import OutputPath, names_answers, output_tensors, path_name
from .readout import Readout


class Standing(IntEnum):
    """How much a tensor looks like the model's answers, before any label is seen."""

    FEATURES = 0
    PLAIN = 1
    NAMED = 2


@dataclass(frozen=True)
class Fit:
    """How well one tensor predicts the labels of some batches.

    Attributes:
        score: its accuracy, or for values its mean squared error.
        width: how many numbers it has for a position.
        labelled: how often each class is the label.
        predicted: how often each class is predicted.
        moments: for values, the number of labels, their sum and the sum of their squares.
    """

    readout: Readout
    standing: Standing
    score: Score
    width: int
    labelled: Counter[int]
    predicted: Counter[int]
    moments: Tensor

    def merged(self, later: "Fit") -> "Fit":
        """Return the fit on these batches and the `later` ones."""
        are_probabilities = self.readout.are_probabilities and later.readout.are_probabilities
        return replace(
            self,
            readout=replace(self.readout, are_probabilities=are_probabilities),
            score=self.score.merged(later.score),
            labelled=self.labelled + later.labelled,
            predicted=self.predicted + later.predicted,
            moments=self.moments + later.moments,
        )

    @property
    def explains_labels(self) -> bool:
        """Whether it is clearly better than always giving the commonest class, or the mean."""
        if self.score.value is None:
            return False
        margin = STANDARD_ERRORS * (self.score.error or 0.0)
        if self.readout.kind == "values":
            count, total, squares = self.moments.tolist()
            return bool(self.score.value + margin < squares / count - (total / count) ** 2)
        return self.score.value - margin > max(self.labelled.values()) / self.labelled.total()

    @property
    def spans_labels(self) -> bool:
        """Whether it scores the classes from the lowest label to the highest, and no others."""
        if self.readout.kind != "scores" or not self.labelled:
            return False
        return (min(self.labelled), max(self.labelled)) == (0, self.width - 1)

    @property
    def is_by_chance(self) -> bool:
        """Whether class labels fit only because the tensor is wider than they go.

        That is so for a known representation, and for an output of over twice the labels' range
        whose predictions mostly lie outside that range.
        """
        if self.readout.kind != "scores" or not self.labelled:
            return False
        named = max(self.labelled) + 1
        if self.standing == Standing.FEATURES:
            return named < self.width
        outside = sum(count for each, count in self.predicted.items() if each >= named)
        is_narrow = 2 * named < self.width and len(self.labelled) > 1
        return is_narrow and 2 * outside > self.predicted.total()

    def beats(self, other: "Fit") -> bool:
        """Return whether this explains the labels, and does so clearly better than `other`."""
        if not self.explains_labels:
            return False
        if not other.explains_labels:
            return True
        is_comparable = other.score.metric == self.score.metric
        return is_comparable and other.score.is_clearly_worse_than(self.score)


@dataclass(frozen=True)
class Rival:
    """A tensor that looks like the model's answers, and that the labels do not fit."""

    standing: Standing
    misfit: Misfit

    def rules_out(self, fit: Fit) -> bool:
        """Return whether the labels were more likely meant for this tensor than for that one."""
        has_their_shape = isinstance(self.misfit, WrongClasses)
        if fit.standing > self.standing or (fit.standing == self.standing and not has_their_shape):
            return False
        if fit.standing == Standing.FEATURES:
            return has_their_shape or self.standing == Standing.NAMED or not fit.explains_labels
        return not (fit.explains_labels or fit.spans_labels)


def choose_readout(
    examples: Iterable[Example], seen: LabelRange, metric: str | None, pinned: str | None
) -> Readout:
    """Return how to read the tensor that the labels of some batches are for, or raise `Misfit`.

    `seen` covers those labels, `metric` is the built-in one that was asked for, and `pinned` names
    the tensor that a baseline scored.
    """
    by_path: dict[OutputPath, Fit] = {}
    misfits: dict[OutputPath, Misfit] = {}
    rivals: dict[OutputPath, Rival] = {}
    for example in examples:
        for path, tensor in output_tensors(example.output).items():
            standing = _standing(path, tensor, example)
            try:
                fit = _fit(fitting_key(path, example, seen, metric), standing, example)
            except Misfit as misfit:
                misfits.setdefault(path, misfit)
                if _may_be_a_head(path, tensor, standing, misfit):
                    rivals.setdefault(path, Rival(standing, misfit))
            else:
                by_path[path] = by_path[path].merged(fit) if path in by_path else fit
    fits = [fit for path, fit in by_path.items() if path not in misfits]
    if not fits:
        telling = (
            it for it in misfits.values() if len(misfits) == 1 or isinstance(it, WrongClasses)
        )
        raise next(telling, shape_misfit(example.labels, example.output, metric))
    if not any(fit.score.predictions for fit in fits):
        raise NoLabels
    for fit in fits:
        if path_name(fit.readout.path) == pinned:
            return fit.readout
    for path, rival in rivals.items():
        fits = [fit for fit in fits if not rival.rules_out(fit)]
        if not fits:
            raise Doubt(f"{rival.misfit}, in {path_name(path)}")
    best = _best(fits)
    if not example.labels.required and best.is_by_chance:
        raise Doubt(
            "the model returns its state or its features, by the look of it, and not a score for "
            "each class (the metric accuracy scores them all the same)"
        )
    return best.readout


def _best(fits: Sequence[Fit]) -> Fit:
    """Return the one of several fits that holds the answers, or raise `Doubt` if none stands out.

    Names decide first, then how well the labels are explained, then the number of classes.
    """
    top = max(fit.standing for fit in fits)
    leaders: list[Fit] = []
    # Logits, their softmax and their argmax are one answer, which is read from the first scores.
    for fit in sorted(fits, key=lambda fit: fit.readout.kind == "classes"):
        if fit.standing == top and not any(_are_one_answer(fit, each) for each in leaders):
            leaders.append(fit)
    leaders = [fit for fit in leaders if not any(other.beats(fit) for other in leaders)]
    leaders = [fit for fit in leaders if fit.spans_labels] or leaders
    if all(fit.readout.kind == "scores" for fit in leaders):
        fewest = min(fit.width for fit in leaders)
        leaders = [fit for fit in leaders if fit.width == fewest]
    if top == Standing.PLAIN:
        # A state that does better is the answer itself, or else the head after it is broken.
        leaders += [fit for fit in fits if fit.standing < top and fit.beats(leaders[0])]
    if len(leaders) > 1:
        names = " and ".join(path_name(fit.readout.path) for fit in leaders[:4])
        raise Doubt(
            f"they fit {names}, and it is not clear which holds the predictions",
            cure="Return that one alone or under the key 'prediction', or give a metric of your "
            "own that picks it",
        )
    return leaders[0]


def _are_one_answer(fit: Fit, other: Fit) -> bool:
    """Return whether two tensors score alike on each sample, and predict each class as often."""
    return fit.score.totals == other.score.totals and fit.predicted == other.predicted


def _standing(path: OutputPath, tensor: Tensor, example: Example) -> Standing:
    if names_answers(path):
        return Standing.NAMED
    return Standing.FEATURES if example.clues.is_features(path, tensor) else Standing.PLAIN


def _may_be_a_head(path: OutputPath, tensor: Tensor, standing: Standing, misfit: Misfit) -> bool:
    """Return whether a tensor may hold answers, unlike a state or a solver's statistics."""
    if standing != Standing.PLAIN:
        return standing == Standing.NAMED
    is_head_like = len(path) == 1 and tensor.ndim > 1 and tensor.is_floating_point()
    return is_head_like or isinstance(misfit, WrongClasses)


def _fit(key: AnswerKey, standing: Standing, example: Example) -> Fit:
    """Return how well the tensor that a key is for predicts one batch's labels."""
    readout = key.readout
    vectors, labels = readout.vectors(example.output).detach(), key.labels[key.counted]
    width, moments = vectors.shape[-1], labels.new_zeros(3, device="cpu").double()
    if readout.kind == "values":
        labels = labels.cpu().double()
        moments = moments.new_tensor([labels.numel(), labels.sum(), labels.square().sum()])
        return Fit(readout, standing, mse(vectors, key), width, Counter(), Counter(), moments)
    labelled = _counted(labels.argmax(-1) if key.holds_vectors else labels)
    predicted = _counted(readout.predictions(vectors)[key.counted])
    return Fit(readout, standing, accuracy(vectors, key), width, labelled, predicted, moments)


def _counted(classes: Tensor) -> Counter[int]:
    each, counts = classes.unique(return_counts=True)
    return Counter(dict(zip(each.tolist(), counts.tolist(), strict=True)))
