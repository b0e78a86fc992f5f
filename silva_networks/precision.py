"""The precision of our own algebra: the widest that a device has, and never autocast's."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def widest_dtype(tensor: Tensor) -> torch.dtype:
    """Return float64, or float32 on a device without it, such as Apple's MPS."""
    return torch.float32 if tensor.is_mps else torch.float64


def widened(tensor: Tensor) -> Tensor:
    """Return the tensor in the widest real dtype of its device."""
    return tensor.to(widest_dtype(tensor))


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """Return the dtype to which autocast would now cast this tensor, if it would."""
    device = tensor.device.type
    if not torch.amp.is_autocast_available(device) or not torch.is_autocast_enabled(device):
        return None
    return None if tensor.dtype == torch.float64 else torch.get_autocast_dtype(device)


def without_autocast(like: Tensor) -> AbstractContextManager[object]:
    """Return a context in which autocast leaves tensors like this one alone."""
    if autocast_dtype(like) is None:
        return nullcontext()
    return torch.autocast(like.device.type, enabled=False)


def outside_autocast(function: Callable[..., Tensor], like: Tensor) -> Callable[..., Tensor]:
    """Return the same function, for which the autocast that is on now will be off."""
    if autocast_dtype(like) is None:
        return function
    exempt: Callable[..., Tensor] = torch.autocast(like.device.type, enabled=False)(function)
    return exempt


def inside_autocast(function: Callable[..., Tensor], like: Tensor) -> Callable[..., Tensor]:
    """Return the same function, which keeps the autocast that is on now wherever it is called."""
    if (dtype := autocast_dtype(like)) is None:
        return function
    casting: Callable[..., Tensor] = torch.autocast(like.device.type, dtype)(function)
    return casting
