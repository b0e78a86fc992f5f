"""Comparing states, of which some entries may have overflowed."""

import math

import torch
from torch import Tensor

from silva_networks.packing import as_real
from silva_networks.precision import widened
from silva_networks.samples import row_norms

from . import tolerances as tol


def size(state: Tensor) -> float:
    """Return the 2-norm of a state's finite entries, which does not overflow."""
    plain = row_norms(as_real(state).reshape(-1)).item()
    if tol.SMALLEST_PLAIN_NORM < plain < math.inf:
        return float(plain)
    finite = widened(as_real(state)).nan_to_num(0, 0, 0)
    largest = finite.abs().max().item() if finite.numel() else 0.0
    return largest * float((finite / largest).norm()) if largest else 0.0


def repeats(result: Tensor, recorded: Tensor) -> bool:
    """Return whether a result is a recorded one again, but for rounding."""
    if torch.equal(result, recorded):
        return True
    if result.shape != recorded.shape or not torch.equal(result.isfinite(), recorded.isfinite()):
        return False
    share = max(tol.REPEAT_GAP, tol.REPEAT_EPS * torch.finfo(recorded.dtype).eps)
    return size(widened(result) - widened(recorded)) <= share * size(recorded)
