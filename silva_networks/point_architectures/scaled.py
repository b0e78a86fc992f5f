"""The form that every point architecture has."""

from abc import ABC, abstractmethod
from typing import ClassVar

from torch import Tensor, nn

from ..arguments import check_at_least

VECTOR = "(..., channels)"
TOKENS = "(batch, tokens, channels)"
SPATIAL = "(batch, channels, height, width)"
_RANKS = {TOKENS: 3, SPATIAL: 4}


class PointArchitecture(nn.Module, ABC):
    """z -> scale * field(z), for a field that keeps the shape of z.

    A small `scale` keeps a deep network from overwhelming the stimulus at the start of training.
    """

    state_layout: ClassVar[str]

    def __init__(self, scale: float, **sizes: int) -> None:
        super().__init__()
        check_at_least(1, **sizes)
        self.scale = scale

    @abstractmethod
    def field(self, z: Tensor) -> Tensor:
        """The network before scaling."""

    def forward(self, z: Tensor) -> Tensor:
        if z.ndim != _RANKS.get(self.state_layout, z.ndim):
            raise ValueError(
                f"{type(self).__name__} needs a state of shape {self.state_layout}, "
                f"not {tuple(z.shape)}"
            )
        return self.scale * self.field(z)


class BlockStack(PointArchitecture):
    """A field that is its `blocks` in order."""

    blocks: nn.ModuleList

    def field(self, z: Tensor) -> Tensor:
        for block in self.blocks:
            z = block(z)
        return z


def width(given: int | None, default: int) -> int:
    return default if given is None else given
