"""Which parts of a transition are known to treat each row of the state by itself.

It is a list of exact types and functions, never a trial: a module that passed a trial on some
states could still mix the rows of another, or hold something for each row. Anything else, a
subclass or a module with a hook included, counts as mixing.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn import functional

from .dropout import SILVAVariationalDropout

_ELEMENTWISE_FUNCTIONS = (
    torch.tanh,
    torch.sigmoid,
    torch.relu,
    functional.tanh,
    functional.sigmoid,
    functional.relu,
    functional.leaky_relu,
    functional.elu,
    functional.gelu,
    functional.silu,
    functional.softplus,
)
_ON_ANY_AXES = frozenset(
    {
        nn.Identity,
        nn.Linear,
        nn.GroupNorm,
        nn.Tanh,
        nn.Sigmoid,
        nn.ReLU,
        nn.LeakyReLU,
        nn.PReLU,
        nn.ELU,
        nn.GELU,
        nn.SiLU,
        nn.Mish,
        nn.Softplus,
        nn.Sequential,
        nn.ModuleList,
        nn.modules.linear.NonDynamicallyQuantizableLinear,
    }
)
_CONVOLUTIONS = frozenset({nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d})
_DROPOUTS = frozenset({nn.Dropout, SILVAVariationalDropout})

Kind = TypeVar("Kind", bound=type[nn.Module])
_our_own: set[type[nn.Module]] = set()


def keeps_rows_apart(kind: Kind) -> Kind:
    """Declare that one of our own module types mixes no rows itself. Its children are checked."""
    _our_own.add(kind)
    return kind


def runs_as_written(module: nn.Module) -> bool:
    """Return whether calling `module` does no more than its class's `forward`."""
    every = nn.modules.module
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or every._global_forward_hooks
        or every._global_forward_pre_hooks
        or every._global_backward_hooks
        or every._global_backward_pre_hooks
        or module._compiled_call_impl
        or "forward" in vars(module)
    )


def is_rowwise(source: Callable[..., Any], axes: int) -> bool:
    """Return whether a module or function is known to keep apart the rows of a state of `axes`."""
    if isinstance(source, nn.Module):
        return all(runs_as_written(part) and _is_known(part, axes) for part in source.modules())
    return any(source is function for function in _ELEMENTWISE_FUNCTIONS)


def _is_known(module: Any, axes: int) -> bool:
    """Return the same of one module without its children. No known one changes `axes`."""
    kind = type(module)
    if kind in _CONVOLUTIONS:
        # With one axis fewer, the rows would be taken for channels.
        return axes == len(module.kernel_size) + 2
    if kind in (nn.LayerNorm, nn.RMSNorm):
        return len(module.normalized_shape) < axes
    if kind in _DROPOUTS:
        return not module.training or (module.p if kind is nn.Dropout else module.dropout) == 0
    if kind is nn.MultiheadAttention:
        return module.batch_first and axes == 3 and (not module.training or module.dropout == 0)
    if kind is nn.TransformerEncoderLayer:
        return is_rowwise(module.activation, axes)
    return kind in _ON_ANY_AXES or kind in _our_own
