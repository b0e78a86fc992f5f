"""How far a search can overstate the radius of a map that carries disturbances in one direction.

Under a causal convolution, a disturbance travels along the sequence until it leaves at the end. A
search that is shorter than that journey sees the rate at which it fades on its way. That rate is
no eigenvalue, and can lie far above them all, though its Ritz residual is small.

The weights D = exp(s * position) expose this. D^-1 A D has the eigenvalues of A, but it stretches a
travelling vector by about exp(-speed * s + spread * s^2 / 2) of what A does. The radius is near the
least of that over s. See Trefethen and Embree, "Spectra and Pseudospectra", 2005, on Toeplitz
matrices.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from ..precision import widened
from ..samples import row_norms
from . import tolerances
from .arnoldi import Operator
from .gauge import Gauge
from .powers import damped

Parts = Callable[[Tensor], Sequence[Tensor]]
"""Gives a tensor like the state, of any dtype, in the shapes of the parts that are packed in it."""


def positions_by_axis(like: Tensor, parts: Parts) -> Iterator[Tensor]:
    """Yield a state for each long axis, whose entries are their positions on it, from 1.

    Parts share an axis if it has the same place and length in each. Other parts get zeros.
    """
    sharing: dict[tuple[int, int], list[Tensor]] = defaultdict(list)
    for elements in parts(torch.arange(like.numel(), device=like.device).view(like.shape)):
        for axis, length in enumerate(elements.shape):
            if length >= tolerances.SHORTEST_JOURNEY:
                sharing[axis, length].append(elements.movedim(axis, -1))
    for (_, length), members in sharing.items():
        positions = like.new_zeros(like.numel(), dtype=torch.float32)
        for elements in members:
            positions[elements] = torch.arange(1, length + 1).to(positions)
        yield positions.view(like.shape)


def least_with_drift(
    operator: Operator,
    gauge: Gauge,
    value: Tensor,
    error: Tensor,
    halves: Tensor,
    axes: Sequence[Tensor],
    precision: float,
) -> Tensor:
    """Return how low each sample's true value may be, if disturbances travel, (samples,).

    Args:
        operator: A, a linear map of each row of a (samples, width) matrix.
        gauge: What was searched for.
        value: What the search found, (samples,).
        error: Its error bar.
        halves: The real and imaginary parts of its outermost direction, (samples, 2, width).
        axes: For each axis, the entries' `positions_by_axis`, (samples, width).
        precision: The relative error of a product.
    """

    def least(vectors: Tensor) -> Tensor:
        if gauge.alpha is None:
            # The largest real part is about 2 rho((I + A) / 2) - 1.
            return _least_share(damped(operator, 0.5), vectors, axes, precision) * (value + 1) - 1
        return _least_share(damped(operator, gauge.alpha), vectors, axes, precision) * value

    # One half takes half the products, and mostly shows that nothing travels. But it also takes the
    # swing of a complex pair for travel, which cancels between the two.
    if (least(halves[:, :1]) >= value - error).all():
        return value
    return least(halves)


def _least_share(
    operator: Operator, vectors: Tensor, axes: Sequence[Tensor], precision: float
) -> Tensor:
    """Return the least share of its stretch of `vectors` that any weights leave to an operator."""

    def log_stretch(exponents: Tensor) -> Tensor:
        weights = exponents.exp().to(vectors.dtype)
        images = [operator(vector * weights) / weights for vector in vectors.unbind(1)]
        return row_norms(widened(torch.cat(images, dim=1))).log()

    level = log_stretch(vectors.new_zeros(()))
    # Rounding averages out over the entries that carry the vectors' weight.
    shares = torch.nn.functional.normalize(vectors.flatten(1), dim=1).square()
    noise = tolerances.NORM_MARGIN * precision * row_norms(shares)
    fall = torch.zeros_like(level)
    for tilt in _tilts(axes):
        forwards, backwards = log_stretch(tilt), log_stretch(-tilt)
        # Only the falling side tells: a map that reaches far, as attention does, makes the other
        # rise steeply.
        first = (torch.minimum(forwards, backwards) - level).clamp(max=0)
        if not (first < -noise).any():
            continue
        downhill = torch.where((forwards < backwards)[:, None], tilt, -tilt)
        second = log_stretch(2 * downhill) - level
        spread = torch.maximum(second - 2 * first, noise)
        speed = spread / 2 - first
        # A stretch that is rising again shows a way back, such as a norm over all positions.
        travels = (first < -noise) & (second < first)
        fall += torch.where(travels, speed**2 / (2 * spread), 0)
    return (-tolerances.DRIFT_MARGIN * fall).exp().nan_to_num(0).cpu().double()


def _tilts(axes: Iterable[Tensor]) -> Iterator[Tensor]:
    """Yield s * position, centred in each row, for the axes that lie within the samples."""
    for positions in axes:
        is_on_axis = positions > 0
        last = positions.amax(1, keepdim=True)
        first = torch.where(is_on_axis, positions, last).amin(1, keepdim=True)
        if (last > first).any():
            slope = (tolerances.TILT_RANGE / (last - first)).clamp(max=tolerances.STEEPEST_TILT)
            yield slope * (positions - (first + last) / 2) * is_on_axis
