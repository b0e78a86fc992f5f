"""Whether the positions that a mask calls padding can be left out of the audit.

Padding is left out only if a push on it moves neither the real positions nor the outputs, other
than the outputs' own padding. Otherwise it is judged with the rest, and
`point.padding.kept_because` says why.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..report.evidence import Padding
from ..runtime.call import tensors_in
from . import tolerances as tol
from .blame import relative_gap
from .depth.outputs import output_at
from .probe import Probe, ratio, repeat_noise


def padded_entries(probe: Probe, real: Tensor | None) -> Tensor | None:
    """Return which entries of a packed state are padding, or `None` if the mask shows none.

    `real` says which positions are not, as `Subject.real_positions` does.
    """
    if real is None:
        return None
    equilibrium, flags = probe.equilibrium, []
    packing = equilibrium.packing
    for part in tree_leaves(packing.unpack(equilibrium.z)):
        padded = _spread_over(part.shape, ~real.to(part.device), probe.layout.axis)
        flag = torch.zeros_like(part) if padded is None else padded.expand_as(part).to(part.dtype)
        flags.append(flag * (1 + 1j) if part.is_complex() else flag)
    entries = packing.pack_parts(flags) != 0
    return entries if entries.any() and not entries.all() else None


def check_padding(probe: Probe, padded: Tensor, real: Tensor) -> Padding:
    """Return that the `padded` entries are left out, or why they are a part of the samples.

    They are left out only if neither the other entries nor the outputs depend on them.
    """
    generator = torch.Generator().manual_seed(probe.targets.seed)
    noise = torch.randn(padded.shape, generator=generator, device="cpu").to(probe.z)
    push = probe.entry * (0.5 + noise)
    pushed = torch.where(padded, probe.z + push, probe.z)

    def moves_the_rest(z: Tensor) -> bool:
        change, size = (x.masked_fill(padded, 0) for x in (probe.f(z) - probe.fz, probe.fz))
        moved = ratio(probe.samples.norms(change), probe.samples.norms(size))
        return bool((moved.nan_to_num(0, 1) > repeat_noise(z)).any())

    if moves_the_rest(pushed):
        return Padding(kept_because="f carries them into the other positions")
    if not moves_the_rest(probe.z + push):
        # As in inpainting, where the mask marks what is given and the rest is solved for.
        return Padding(kept_because="the other positions do not depend on the state")
    if not probe.equilibrium.nested and _outputs_read(probe, pushed, real):
        return Padding(kept_because="the model's outputs depend on them")
    return Padding(left_out=int((~real).sum()))


def _outputs_read(probe: Probe, pushed: Tensor, real: Tensor) -> bool:
    """Return whether the outputs change on the `pushed` state, but for their own padding."""

    def results(output: object) -> list[Tensor]:
        tensors = tensors_in(output)
        # A later output without a row for each sample is a statistic of the solve, as a rule.
        by_row = [tensor for tensor in tensors[1:] if len(real) in tensor.shape]
        return [_without_padding(probe, tensor, real) for tensor in (*tensors[:1], *by_row)]

    before, after = results(output_at(probe, probe.z)), results(output_at(probe, pushed))
    # A mask that multiplies the padding by zero hides any push, but lets NaN and Inf through.
    own = results(probe.require_reruns().original.output)
    if any(a.isfinite().sum() < b.isfinite().sum() for a, b in zip(own, before, strict=False)):
        return True
    return any(relative_gap(a, b) > tol.SAME_MAP_GAP for a, b in zip(before, after, strict=False))


def _without_padding(probe: Probe, output: Tensor, real: Tensor) -> Tensor:
    padded = _spread_over(output.shape, ~real.to(output.device), probe.layout.axis)
    return output if padded is None else output.masked_fill(padded, 0)


def _spread_over(shape: Sequence[int], mask: Tensor, sample_axis: int) -> Tensor | None:
    """Return a mask of (rows, *positions) so that it broadcasts over `shape`, if it fits that."""
    shape, sizes, count = tuple(shape), tuple(mask.shape), mask.ndim
    features = (1,) * (len(shape) - count)
    fits_transposed = count == 2 and shape[:2] == sizes[::-1]
    if shape[:count] == sizes and not (fits_transposed and sample_axis == 1):
        return mask.reshape(*sizes, *features)
    if fits_transposed:  # The sequence comes first.
        return mask.T.reshape(*shape[:2], *features)
    if len(shape) > count and (shape[0], *shape[1 - count :]) == sizes:  # Channels come first.
        return mask.reshape(sizes[0], *features, *sizes[1:])
    if len(shape) > 1 and shape[0] == mask.numel():  # The rows and positions share an axis.
        return mask.reshape(-1, *(1,) * (len(shape) - 1))
    if count == 3 and sizes[1] == sizes[2]:  # It says which token attends to which.
        return _spread_over(shape, mask.all(1), sample_axis)
    return None
