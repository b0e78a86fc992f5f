"""A simulation of Apple's MPS on the CPU: a device that refuses float64 and complex128.

`DEVICE` stands for it. A tensor is on it if it was made there or moved there, or was computed from
one that is. The simulation does not know which operators MPS lacks.
"""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

DEVICE, HOST = torch.device("cpu", 1), torch.device("cpu")
REFUSAL = "the simulated MPS has no float64"


def storage(value):
    is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return value.untyped_storage() if is_dense and torch._C._has_storage(value) else None


def is_on_device(value):
    return getattr(storage(value), "is_on_device", False)


class Following(TorchDispatchMode):
    """Marks the storages that are on the device, and keeps every refusal, even a caught one."""

    def __init__(self, refusals):
        super().__init__()
        self.refusals = refusals

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func is torch.ops.aten.copy_.default:
            return result
        # A cast names the CPU as well, since that is where its tensor really is.
        is_cast = func is torch.ops.aten._to_copy.default and not moving
        if kwargs.get("device") == DEVICE:
            lands_on_device = True
        elif kwargs.get("device") is not None and not is_cast:
            lands_on_device = False
        else:
            lands_on_device = any(map(is_on_device, tree_leaves((args, kwargs))))
        for tensor in tree_leaves(result):
            if lands_on_device and storage(tensor) is not None:
                if tensor.dtype in (torch.float64, torch.complex128):
                    self.refusals.append(func)
                    raise TypeError(REFUSAL)
                storage(tensor).is_on_device = True
        return result


moving = []


def to(tensor, *args, **kwargs):
    if args and isinstance(args[0], torch.Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    kwargs = dict(kwargs)
    copy = kwargs.pop("copy", False)
    device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
    if device is None or device == tensor.device:
        return torch._C.TensorBase.to(tensor, dtype=dtype, copy=copy)
    moving.append(tensor)
    try:
        return torch._C.TensorBase.to(tensor, device=device, dtype=dtype, copy=True)
    finally:
        moving.pop()


@contextmanager
def simulated_mps():
    """Run a block in which `DEVICE` behaves as MPS does. Yields the list of refused operators."""
    members = {
        "is_mps": property(is_on_device),
        "device": property(lambda tensor: DEVICE if is_on_device(tensor) else HOST),
        "to": to,
        "cpu": lambda tensor: to(tensor, HOST),
    }
    refusals = []

    @contextmanager
    def without_other_modes():
        with _disable_current_modes(), Following(refusals):
            yield

    with (
        patch.multiple(torch.Tensor, **members),
        patch("silva_audit.capture.observed._disable_current_modes", without_other_modes),
        Following(refusals),
    ):
        yield refusals
