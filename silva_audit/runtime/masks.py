"""Finding the argument of a call that says which positions are padding.

Under `attention_mask`, `input_mask`, `token_mask`, `node_mask`, `pixel_mask`, `valid_mask` and
`valid`, padding is 0 or False. Under `key_padding_mask`, `src_key_padding_mask`,
`tgt_key_padding_mask`, `padding_mask` and `pad_mask`, it is 1 or True. Under `mask`, `masks`,
`attn_mask`, `src_mask` and the name that the setting `mask` gives, it is what differs from the
first position, in one run at the end. In an additive mask it is -10,000 or less. `lengths`,
`seq_lens`, `seq_lengths`, `input_lengths` and `lens` give each row's length.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..errors import AuditError
from .quoting import quoted, quoted_list

# Under these names, True or 1 marks a real position, as in transformers and PyTorch Geometric.
_REAL_WHERE_SET = (
    "attention_mask",
    "input_mask",
    "token_mask",
    "node_mask",
    "pixel_mask",
    "valid_mask",
    "valid",
)
# Under these it marks padding, as in torch's own attention layers.
_PADDING_WHERE_SET = (
    "key_padding_mask",
    "src_key_padding_mask",
    "tgt_key_padding_mask",
    "padding_mask",
    "pad_mask",
)
# These are used in both senses.
_EITHER = ("mask", "masks", "attn_mask", "src_mask")
_LENGTHS = ("lengths", "seq_lens", "seq_lengths", "input_lengths", "lens")


def real_positions(arguments: Mapping[str, Any], name: str | None) -> Tensor | None:
    """Return which positions of a batch are not padding, or `None` if no argument says.

    The result is boolean, and shaped (rows, positions) or (rows, height, width).

    Args:
        arguments: A call's arguments, by the names of their parameters.
        name: The argument to read. With `None`, the usual names are tried.
    """
    if name is not None:
        if name not in arguments:
            raise AuditError(
                f"the setting mask names {quoted(name)}, but the model was given "
                f"{quoted_list(arguments)}"
            )
        real = _read(name, arguments)
        if real is None:
            raise AuditError(
                f"{quoted(name)} is no mask: it must have a row of zeros and ones for each sample, "
                "or give each sample's length"
            )
        return real
    for usual in (*_REAL_WHERE_SET, *_PADDING_WHERE_SET, *_EITHER, *_LENGTHS):
        if usual in arguments and (real := _read(usual, arguments)) is not None:
            return real
    return None


def _read(name: str, arguments: Mapping[str, Any]) -> Tensor | None:
    """Return the real positions by one argument, or `None` if it is neither mask nor lengths."""
    mask = arguments[name]
    if not isinstance(mask, Tensor) or mask.layout != torch.strided or not mask.numel():
        return None
    if mask.ndim == 1:
        return _from_lengths(mask, arguments)
    for axis in reversed(range(1, mask.ndim)):  # Such as (rows, 1, 1, tokens), made to broadcast.
        mask = mask.squeeze(axis)
    is_set = mask != 0
    if mask.ndim < 2 or _is_causal(is_set):
        return None
    if not (mask[is_set] == 1).all():
        # An additive mask is zero at real positions, and hugely negative at padding.
        is_additive = mask.is_floating_point() and bool((mask[is_set] <= -1e4).all())
        return ~is_set if is_additive else None
    if name in _REAL_WHERE_SET:
        return is_set
    if name in _PADDING_WHERE_SET:
        return ~is_set
    # Padding comes last as a rule, so the value in every row's first place is that of a real one.
    real = is_set if is_set.flatten(1)[:, 0].any() else ~is_set
    return real if name not in _EITHER or _is_unbroken(real) else None


def _is_causal(is_set: Tensor) -> bool:
    """Return whether a mask is one triangle, which says what attends to what in every row."""
    if is_set.ndim != 2 or is_set.shape[0] != is_set.shape[1] or len(is_set) < 3:
        return False
    lower = torch.ones_like(is_set).tril()
    return torch.equal(is_set, lower) or torch.equal(is_set, ~lower)


def _is_unbroken(real: Tensor) -> bool:
    """Return whether the padding lies at one end of each axis, as holes to be filled do not."""
    return all(bool((real.diff(dim=axis).sum(axis) <= 1).all()) for axis in range(1, real.ndim))


def _from_lengths(lengths: Tensor, arguments: Mapping[str, Any]) -> Tensor | None:
    """Return the positions before each row's length, along the first sequence's second axis."""
    if lengths.is_floating_point() or lengths.dtype == torch.bool:
        return None
    for value in arguments.values():
        if isinstance(value, Tensor) and value.ndim > 1 and len(value) == len(lengths):
            return torch.arange(value.shape[1], device=lengths.device) < lengths[:, None]
    return None
