"""Calls of the user's own code, held to the state's shape and dtype."""

import torch
from torch import Tensor

from ..field import Map
from ..results import has_new_results, kept
from .updates import Update


def checked_step(update: Update, z: Tensor, fz: Tensor, residual: Tensor) -> Tensor:
    """Return the rule's next iterate, or raise an error that blames the rule and not f."""
    following = update.step(z, fz, residual)
    if not isinstance(following, Tensor):
        raise TypeError(f"{update.name}.step must return a tensor, not {type(following).__name__}")
    if following.shape != z.shape or following.dtype != z.dtype:
        raise ValueError(
            f"{update.name}.step must keep the state's shape and dtype: it took {_layout(z)} "
            f"and returned {_layout(following)}"
        )
    return following


class CheckedTransition:
    """f, held to the state's shape, dtype and device, and kept from overwriting an iterate."""

    def __init__(self, f: Map, z0: Tensor) -> None:
        self._f = f
        self._shape, self._dtype, self._device = z0.shape, z0.dtype, z0.device
        # The first call gets a copy, and shows whether later ones need one.
        self._overwrites: bool | None = None
        self._has_new_results = has_new_results(f)

    def __call__(self, z: Tensor) -> Tensor:
        given = z if self._overwrites is False else z.clone()
        fz = self._f(given)
        if not isinstance(fz, Tensor):
            raise TypeError(f"f must return a tensor, not {type(fz).__name__}")
        if fz.shape != self._shape or fz.dtype != self._dtype or fz.device != self._device:
            raise ValueError(
                f"f must keep the state's shape, dtype and device: it took {_layout(z)} "
                f"and returned {_layout(fz)}"
            )
        if self._overwrites is None:
            self._overwrites = given.is_inference() or given._version > 0
        # An f that differentiates an energy turns autograd on for itself.
        if fz.requires_grad and not torch.is_grad_enabled():
            fz = fz.detach()
        return fz if self._has_new_results else kept(fz)


def _layout(z: Tensor) -> str:
    """Return a tensor's shape, dtype and device, for an error message."""
    return f"{tuple(z.shape)} {z.dtype} on {z.device}"
