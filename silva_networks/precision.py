"""The widest real dtype that a tensor's device has. Apple's MPS has no float64."""

import torch
from torch import Tensor


def widest_dtype(tensor: Tensor) -> torch.dtype:
    """Return float64, or float32 if the tensor's device has no float64."""
    return torch.float32 if tensor.is_mps else torch.float64


def widened(tensor: Tensor) -> Tensor:
    """Return the tensor in the widest real dtype of its device."""
    return tensor.to(widest_dtype(tensor))
