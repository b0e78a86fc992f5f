"""The built-in metrics, and which of them suits a kind of labels.

Classes, one-hot labels, yes-or-no labels and whole numbers get `accuracy`. A probability for each
class gets `cross-entropy`, in nats. Images from 0 to 1 get `psnr`, and other values get `mse`.
Scores may be logits, log-probabilities or probabilities.

`psnr` is the mean over the samples, for a pixel range of 1, or of 2 or 255 where the labels run
from -1 to 1 or from 0 to 255. The others are means over all scored positions. Standard errors are
taken over samples, since the tokens of one sequence are not independent.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..report.quality import Better, Score
from . import tolerances as tol
from .label_range import LabelRange
from .readout import Readout


@dataclass(frozen=True)
class AnswerKey:
    """One batch's labels, lined up with its outputs.

    Attributes:
        labels: classes, of shape (*positions), or vectors, of shape (*positions, numbers).
        counted: which positions are scored: those that have a label and are not padding.
        peak: the range of a pixel, for the PSNR.
    """

    readout: Readout
    labels: Tensor
    counted: Tensor
    peak: float = 1.0

    @property
    def holds_vectors(self) -> bool:
        """Whether each position's label is a vector, and not a class."""
        return self.labels.ndim > self.counted.ndim


def mean_score(
    name: str, better: Better, scores: Tensor, counted: Tensor, resolution: float | None = None
) -> Score:
    """Return the mean of each position's score over the counted ones. Both are (*positions)."""
    totals, counts = _by_sample(scores, counted)
    return Score(
        metric=name,
        better=better,
        is_share=scores.dtype == torch.bool,
        resolution=resolution,
        totals=totals.tolist(),
        counts=counts.tolist(),
    )


def accuracy(vectors: Tensor, key: AnswerKey) -> Score:
    """Return the share of positions whose predicted class is the label."""
    classes = key.labels.argmax(-1) if key.holds_vectors else key.labels
    hits = key.readout.predictions(vectors) == classes
    return mean_score("accuracy", "higher", hits, key.counted)


def cross_entropy(vectors: Tensor, key: AnswerKey) -> Score:
    """Return the mean of -log p(label) over the positions, in nats."""
    log_p = key.readout.log_probabilities(vectors)
    if key.holds_vectors:
        losses = -(key.labels * log_p).masked_fill(key.labels == 0, 0).sum(-1)
    else:
        losses = -log_p.gather(-1, key.labels.unsqueeze(-1)).squeeze(-1)
    return mean_score("cross-entropy", "lower", losses, key.counted, tol.RESOLUTION)


def mse(vectors: Tensor, key: AnswerKey) -> Score:
    """Return the mean squared error."""
    resolution = tol.RESOLUTION**2 * key.labels[key.counted].square().mean().item()
    return mean_score("mse", "lower", _squared_errors(vectors, key), key.counted, resolution)


def psnr(vectors: Tensor, key: AnswerKey) -> Score:
    """Return the mean over the samples of 10 log10(peak^2 / mean squared error), in decibels."""
    totals, counts = _by_sample(_squared_errors(vectors, key), key.counted)
    relative = (totals / counts / key.peak**2).clamp_min(tol.SMALLEST_PSNR_ERROR)
    return mean_score("psnr", "higher", -10 * relative.log10(), counts > 0)


BUILT_IN: dict[str, Callable[[Tensor, AnswerKey], Score]] = {
    "accuracy": accuracy,
    "cross-entropy": cross_entropy,
    "mse": mse,
    "psnr": psnr,
}


def suited_metric(key: AnswerKey, seen: LabelRange) -> str:
    """Return the metric for labels of this kind.

    That is accuracy for classes, cross-entropy for their probabilities, PSNR for images from 0 to
    1, and else the mean squared error.
    """
    if key.readout.kind == "values":
        is_image = key.labels.ndim >= 4 and seen.low >= 0 and seen.high <= 1
        return "psnr" if is_image and not key.readout.is_complex else "mse"
    return "cross-entropy" if key.holds_vectors and not seen.are_binary else "accuracy"


def _squared_errors(vectors: Tensor, key: AnswerKey) -> Tensor:
    """Return each position's mean of |value - label|^2."""
    errors = (vectors - key.labels).square().mean(-1)
    return 2 * errors if key.readout.is_complex else errors


def _by_sample(scores: Tensor, counted: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sum of each sample's counted scores, and their number."""
    counted = counted.cpu().reshape(len(counted), -1)
    scores = scores.detach().cpu().double().reshape(counted.shape)
    return scores.masked_fill(~counted, 0).sum(1), counted.sum(1)
