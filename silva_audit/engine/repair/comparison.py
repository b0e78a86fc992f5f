"""Whether a model's answers held.

They held if their loss on the held-out samples is at most `allowed_loss`. The loss is:

- with accuracy or cross-entropy, how much worse the metric is;
- with the mean squared error, its rise as a share of the variance of the model's answers;
- with PSNR or the user's metric, how much worse it is as a share of its value;
- with class scores and no labels, the accuracy that the old model's probabilities expect the
  changed predictions to cost, and at least a quarter of their share;
- with values and no labels, the mean squared change as a share of their variance.

Of several outputs, all are trained to stay, and the main one is judged.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from silva_networks.packing import as_real
from silva_networks.precision import widened

from ...answers import Answers
from ...answers.readout import Readout
from ...report.quality import Score, total_score
from . import tolerances as tol
from .observation import Observation

_ROUNDING = 1e-9  # A loss of exactly 1 sample in 100 is a hair above 0.01 in floating point.


@dataclass(frozen=True)
class AnswerChange:
    """How the answers differ from those that the model gave before.

    Attributes:
        agreement: the share of predictions that stayed. A value stays if it is within 1%.
        loss: how much worse the answers got, where 0.01 is one point. It is negative for a gain.
        measure: what `loss` is a loss of, in words.
        allowed: the largest loss at which the answers still count as having held.
        movement: where the outputs were taken for class scores without any labels, their mean
            squared change as a share of their variance. That is the loss if they are values.
        are_classes: whether the predictions are classes, and not values.
    """

    agreement: float
    loss: float
    measure: str
    allowed: float
    movement: float | None = None
    are_classes: bool = True

    @property
    def held(self) -> bool:
        """Whether the loss is within what is allowed."""
        return self.loss <= self.allowed + _ROUNDING


def compare(
    earlier: Sequence[Observation], later: Sequence[Observation], allowed: float
) -> AnswerChange:
    """Return how the answers on some batches have changed.

    The metric decides if every batch has one. Otherwise the earlier answers stand in for labels.
    """
    pairs = [(old.answers, new.output) for old, new in zip(earlier, later, strict=True)]
    agreement = total_score([answers.agreement(output) for answers, output in pairs])
    assert agreement is not None
    before = total_score([each.answers.score(each.output) for each in earlier])
    after = total_score([answers.score(output) for answers, output in pairs])
    movement = None
    if before is None or after is None or before.value is None:
        readout = earlier[0].answers.readout
        own = torch.cat([answers.own[answers.real] for answers, _ in pairs])
        new = torch.cat([readout.vectors(output)[answers.real] for answers, output in pairs])
        loss, measure = _loss_without_labels(readout, own, new)
        if readout.kind == "scores":
            movement = relative_change(own, new).item()
    else:
        loss, measure = _loss_of_metric(before, after, [answers for answers, _ in pairs])
    if math.isnan(loss):
        loss = math.inf
    are_classes = earlier[0].answers.are_classes
    return AnswerChange(agreement.value or 0.0, loss, measure, allowed, movement, are_classes)


def relative_change(earlier: Tensor, later: Tensor) -> Tensor:
    """Return the mean squared change of a tensor, as a share of its earlier variance.

    Entries that were not finite, such as masked scores, are left out.
    """
    earlier, later = as_real(earlier), as_real(later)
    counted = earlier.isfinite()
    earlier, later = widened(earlier[counted]), widened(later[counted])
    return ((later - earlier).square().mean() / _spread(earlier)).float()


def _spread(values: Tensor) -> float:
    """Return the variance of these values, or if they are all equal their square, or else 1."""
    return values.var(correction=0).item() or values.square().mean().item() or 1.0


def _loss_of_metric(before: Score, after: Score, answers: Sequence[Answers]) -> tuple[float, str]:
    """Return a metric's loss on a scale where 0.01 is a point, and what it is a loss of."""
    loss, name = after.summary().loss_against(before.summary()), before.metric
    if name in ("accuracy", "cross-entropy"):
        return loss, name
    if name == "mse":
        values = torch.cat([each.own[each.real].flatten() for each in answers])
        return loss / _spread(widened(values)), "explained variance"
    return loss / abs(before.value or 1.0), f"{name}, relative to its value"


def _loss_without_labels(readout: Readout, own: Tensor, new: Tensor) -> tuple[float, str]:
    """Return the loss that the model's `own` vectors let one expect of `new` ones, and its name.

    For scores, that is the probability that the earlier model gave its own prediction, less that
    which it gave the new one: the loss of accuracy, if those probabilities were right. They
    may be too timid, so a changed prediction also has a least cost.
    """
    if readout.kind == "values":
        return relative_change(own, new).item(), "the earlier answers' variance"
    if readout.kind == "classes":
        return widened(own != new).mean().item(), "agreement"
    had_answer = ~own.isnan().any(-1)
    earlier = readout.log_probabilities(own[had_answer]).exp()
    later = readout.log_probabilities(new[had_answer])
    kept = earlier.gather(-1, later.argmax(-1, keepdim=True)).squeeze(-1)
    kept = kept.masked_fill(later.isnan().any(-1), 0)
    gaps = earlier.amax(-1) - kept
    least = tol.LEAST_COST_OF_A_CHANGE * widened(gaps > 0).mean().item()
    return max(gaps.mean().item(), least), "expected accuracy"
