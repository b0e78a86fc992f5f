"""Dropout that is safe inside a transition."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .field import Map


class SILVAVariationalDropout(nn.Module):
    """Dropout that holds its mask until `reset_mask()`, so that a solve sees one fixed map.

    A SILVA point resets every such module inside it before each solve. With `channelwise`, whole
    channels of a (B, C, ...) state are dropped.
    """

    def __init__(self, dropout: float = 0.5, *, channelwise: bool = False) -> None:
        super().__init__()
        if not 0 <= dropout < 1:
            raise ValueError(f"dropout must be in [0, 1), not {dropout}")
        self.dropout, self.channelwise = dropout, channelwise
        self.reset_mask()

    def reset_mask(self) -> None:
        """Draw a new mask at the next call."""
        # One mask for each shape, as a transition may apply this module at several widths.
        self.masks: dict[tuple[Any, ...], Tensor] = {}

    def forward(self, z: Tensor) -> Tensor:
        if not self.training or self.dropout == 0:
            return z
        shape = z.shape[:2] + (1,) * (z.ndim - 2) if self.channelwise else z.shape
        key = (shape, z.dtype, z.device)
        if key not in self.masks:
            kept = torch.rand(shape, device=z.device) >= self.dropout
            self.masks[key] = kept.to(z.dtype) / (1 - self.dropout)
        return z * self.masks[key]

    def extra_repr(self) -> str:
        return f"dropout={self.dropout}, channelwise={self.channelwise}"

    def __getstate__(self) -> dict[str, Any]:
        return {**nn.Module.__getstate__(self), "masks": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)
        self.reset_mask()


def reset_masks(module: nn.Module) -> None:
    """Reset every variational dropout inside `module`."""
    for part in module.modules():
        if isinstance(part, SILVAVariationalDropout):
            part.reset_mask()


def hold_masks(call: Map, dropouts: Sequence[SILVAVariationalDropout]) -> Map:
    """`call`, tied to the masks that `dropouts` hold now, even after they are reset."""
    held = [dropout.masks for dropout in dropouts]

    def install(masks: Sequence[dict[tuple[Any, ...], Tensor]]) -> None:
        for dropout, own in zip(dropouts, masks, strict=True):
            dropout.masks = own

    def masked(z: Tensor) -> Tensor:
        latest = [dropout.masks for dropout in dropouts]
        install(held)
        try:
            return call(z)
        finally:
            install(latest)

    return masked
