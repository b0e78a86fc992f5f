"""The laws by which a solver makes its next iterate from f's arguments z and results f(z)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from silva_networks.precision import widened

from ..tolerances import LARGEST_ALPHA
from . import tolerances as tol
from .compare import size


def rounding(z: Tensor, fz: Tensor) -> float:
    """Return how large a step between such iterates can be from rounding alone."""
    return tol.LAW_EPS * torch.finfo(z.dtype).eps * (size(z) + size(fz))


def fitted_alpha(z: Tensor, fz: Tensor, following: Tensor) -> float | None:
    """Return the damping for which following = z + alpha (f(z) - z), if there is one."""
    if torch.equal(following, fz):
        return 1.0
    if _strays(z, fz, following):
        return None
    direction, step = (widened(fz) - widened(z)), (widened(following) - widened(z))
    length = size(direction)
    if length == 0:
        return None
    alpha = float((step / length * (direction / length)).nan_to_num(0, 0, 0).sum())
    if not tol.SMALLEST_ALPHA < alpha <= LARGEST_ALPHA or not is_damped(z, fz, following, alpha):
        return None
    # What the author wrote has few digits.
    for digits in range(1, 7):
        if is_damped(z, fz, following, rounded := float(f"{alpha:.{digits}g}"), share=0.0):
            return rounded
    return float(f"{alpha:.4g}")


def _strays(z: Tensor, fz: Tensor, following: Tensor) -> bool:
    """Return whether a few of a large step's entries already lie too far off for any damping."""
    if z.numel() < tol.LARGE_STEP:
        return False
    start, image, end = (widened(_few_entries(each)) for each in (z, fz, following))
    direction, step = image - start, end - start
    off = step - direction * (step * direction).sum() / direction.square().sum()
    return size(off) > tol.LAW_GAP * (size(z) + size(following)) + rounding(z, fz)


def _few_entries(tensor: Tensor) -> Tensor:
    """Return the first slices along a tensor's longest axis.

    Whatever is fitted, the best fit to these leaves no larger a gap than that to all entries.
    """
    length = max(tensor.shape)
    return tensor.narrow(tensor.shape.index(length), 0, math.ceil(tol.FIRST_LOOK * length))


def is_damped(
    z: Tensor, fz: Tensor, following: Tensor, alpha: float, share: float = tol.LAW_GAP
) -> bool:
    """Return whether following = z + alpha (f(z) - z), to rounding and this `share` of the step."""
    if alpha == 1 and torch.equal(following, fz):
        return True
    step = widened(following) - widened(z)
    gap = size(step - alpha * (widened(fz) - widened(z)))
    # The law must explain both how far the iterate went, and how far it stayed from f(z).
    explained = min(size(step), size(widened(following) - widened(fz)))
    return gap <= share * explained + rounding(z, fz)


def is_in_span(step: Tensor, residuals: Sequence[Tensor]) -> bool:
    """Return whether a step is a combination of earlier residuals, as Anderson's and Broyden's are.

    Each sample may have its own combination, along either of the first two axes.
    """
    allowed = tol.SPAN_GAP * size(step)
    if step.numel() >= tol.LARGE_STEP:
        few = [_few_entries(residual) for residual in residuals]
        if not _is_near_span(_few_entries(step), few, allowed):
            return False
    return _is_near_span(step, residuals, allowed)


def _is_near_span(step: Tensor, residuals: Sequence[Tensor], allowed: float) -> bool:
    """Return whether a step is within a distance of the span, or too narrow to tell."""
    target = torch.atleast_1d(widened(step).nan_to_num(0, 0, 0))
    basis = torch.stack([torch.atleast_1d(widened(r).nan_to_num(0, 0, 0)) for r in residuals], -1)
    too_narrow = target.numel() <= len(residuals)
    for axis in (None, *range(min(target.ndim, 2))):
        rows = target[None] if axis is None else target.movedim(axis, 0)
        columns = basis[None] if axis is None else basis.movedim(axis, 0)
        rows = rows.reshape(len(rows), -1, 1)
        if rows.shape[1] <= len(residuals):
            # So few elements lie in any span: only the first steps of a narrow state can be tested.
            too_narrow = too_narrow or (axis == 0 and target.ndim > 1)
            continue
        q = torch.linalg.qr(columns.reshape(len(rows), -1, len(residuals)))[0]
        if size(rows - q @ (q.mT @ rows)) <= allowed:
            return True
    return bool(too_narrow)
