"""A model's own answers on one batch, and how another output compares with them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from silva_networks.precision import widened

from ..report.quality import Score
from . import tolerances as tol
from .metrics import mean_score
from .readout import Readout


@dataclass(frozen=True)
class Answers:
    """The model's own answers on one batch. Each method takes another output on that batch.

    Attributes:
        own: the own output as vectors, of shape (*positions, numbers a position).
        real: which positions are not padding, of shape (*positions).
        scoring: gives an output's metric, if there is one.
        labelled: which positions have a label, where that alone marks the padding of sequences.
    """

    readout: Readout
    own: Tensor
    real: Tensor
    scoring: Callable[[Any], Score] | None = None
    labelled: Tensor | None = None

    @property
    def are_classes(self) -> bool:
        """Whether the predictions are classes, and not values."""
        return self.readout.kind != "values"

    def predictions(self, output: Any) -> Tensor:
        """Return each position's class, or its vector of values. Padding is included."""
        return self.readout.predictions(self.readout.vectors(output).detach())

    def score(self, output: Any) -> Score | None:
        """Return an output's metric, or `None` if this audit has none."""
        return None if self.scoring is None else self.scoring(output)

    def agreement(self, output: Any) -> Score:
        """Return the share of an output's real positions whose prediction equals the model's own.

        Values are equal within 1% of the size of a typical position of their sample. A position
        whose own answer is NaN or Inf is not counted.
        """
        own, theirs = self.readout.predictions(self.own), self.predictions(output)
        if self.are_classes:
            counted = self.real if self.readout.kind == "classes" else self.real & (own >= 0)
            return _share(theirs == own, counted)
        counted = self.real & own.isfinite().all(-1)
        distances = widened(theirs - own).norm(dim=-1)
        return _share(distances <= tol.SAME_ANSWER * self._sizes(counted), counted)

    def divergence(self, output: Any) -> Tensor:
        """Return a differentiable loss that is zero at the model's own answers.

        It is the mean over the real positions of KL(own || output) for scores, and else of the
        squared distance, relative to the own answers' mean squared size.
        """
        counted = self.real & ~self.own.isnan().any(-1)
        own, theirs = self.own[counted], self.readout.vectors(output)[counted]
        if self.readout.kind in ("scores", "binary"):
            own, theirs = map(self.readout.log_probabilities, (own, theirs))
            terms = own.exp() * (own - theirs).masked_fill(own.isneginf(), 0)
            return terms.sum(-1).mean()
        own, theirs = own.float(), theirs.float()
        return (theirs - own).square().mean() / own.square().mean().clamp_min(torch.finfo().tiny)

    def _sizes(self, counted: Tensor) -> Tensor:
        """Return the root mean square norm of each sample's positions, shaped to broadcast."""
        squares = widened(self.own).square().sum(-1).masked_fill(~counted, 0)
        rows = len(squares)
        means = squares.reshape(rows, -1).sum(1) / counted.reshape(rows, -1).sum(1)
        return means.sqrt().reshape(rows, *[1] * (squares.ndim - 1))


def _share(agrees: Tensor, counted: Tensor) -> Score:
    """Return the share of the counted positions that agree. It needs no error, so is one total."""
    return mean_score("agreement", "higher", agrees[None], counted[None])
