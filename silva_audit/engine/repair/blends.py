"""Further batches to train on, made by blending rows. The model's own answers label them.

Blends lie between and around the samples, where unseen ones are slowest to converge and likeliest
to change their answer. See Zhang et al., "mixup: Beyond Empirical Risk Minimization", 2018.
"""

from dataclasses import replace

import torch
from torch import Tensor

from silva_networks.packing import is_inexact

from ...runtime.call import Call
from . import tolerances as tol


def blend_of(call: Call, strength: float = 1.0) -> Call | None:
    """Return a call whose first tensor is altered, if it can be. Masks and edges come later.

    A `strength` below 1 keeps numbers nearer to what they were.
    """
    if not call.tensors:
        return None
    features = call.tensors[0]
    if features.layout != torch.strided or features.numel() < 2:
        return None
    if len(features) > 1:
        altered = _blended(features) if is_inexact(features) else _swapped(features)
    elif is_inexact(features):
        altered = features + tol.BLEND_NOISE * features.std() * torch.randn_like(features)
    else:
        return None
    if is_inexact(features) and strength < 1:
        altered = torch.lerp(features, altered, strength)
    return replace(call.map(lambda each: altered if each is features else each), labels=None)


def _blended(rows: Tensor) -> Tensor:
    """Return each row with a share of another, of the difference of two more, and of noise.

    No feature leaves its range, as a model may need its inputs to be positive, say.
    """
    mixed = torch.lerp(rows, _shuffled(rows), _shares(rows, tol.LARGEST_BLEND).to(rows.dtype))
    difference = _shuffled(rows) - _shuffled(rows)
    mixed = mixed + _shares(rows, tol.LARGEST_DIFFERENCE).to(rows.dtype) * difference
    mixed = mixed + tol.BLEND_NOISE * rows.std(0) * torch.randn_like(rows)
    if not rows.is_complex():
        mixed = mixed.clamp(rows.amin(0), rows.amax(0))
    # NaN or Inf may mark what is missing, and then must not spread.
    return mixed.where(mixed.isfinite(), rows)


def _swapped(rows: Tensor) -> Tensor:
    """Return rows of tokens, each with a random share of them taken from another row."""
    is_swapped = torch.rand(rows.shape, device=rows.device) < _shares(rows, tol.LARGEST_SWAP)
    return torch.where(is_swapped, _shuffled(rows), rows)


def _shuffled(rows: Tensor) -> Tensor:
    return rows[torch.randperm(len(rows))]


def _shares(rows: Tensor, largest: float) -> Tensor:
    """Return a random number up to `largest` for each row, shaped to broadcast."""
    return largest * torch.rand(len(rows), *[1] * (rows.ndim - 1), device=rows.device)
