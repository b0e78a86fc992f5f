"""Terms that are one matrix applied to each row."""

import torch
from torch import Tensor, nn

from ..independence import keeps_rows_apart


class StimulusEncoder(nn.Module):
    """The stimulus S(x) = norm(linear(x)), where norm is a LayerNorm if `normalize` is set."""

    def __init__(self, in_dim: int, hidden_dim: int, normalize: bool = False) -> None:
        super().__init__()
        self.linear = nn.Linear(in_dim, hidden_dim)
        self.norm = nn.LayerNorm(hidden_dim) if normalize else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        """Return the stimulus, (..., hidden_dim), for x of shape (..., in_dim)."""
        stimulus: Tensor = self.norm(self.linear(x))
        return stimulus


@keeps_rows_apart
class SelfInteraction(nn.Module):
    """The self branch H(y) = proj(y), a Linear that acts on each row alone."""

    only_calls = "proj"
    """The child that a solve may call in this module's place. A subclass does not inherit that."""

    def __init__(self, dim: int, bias: bool = False) -> None:
        super().__init__()
        self.proj = nn.Linear(dim, dim, bias=bias)

    def forward(self, z: Tensor) -> Tensor:
        """Return proj(z), (..., dim)."""
        projected: Tensor = self.proj(z)
        return projected


@keeps_rows_apart
class StaticChannelGlobal(nn.Module):
    """Mixes the channels of each row y by one learnt matrix M, (dim, dim).

    The result is M y if `orientation` is "left", and y M if it is "right".
    """

    def __init__(self, dim: int, orientation: str = "left") -> None:
        super().__init__()
        if orientation not in ("left", "right"):
            raise ValueError(f"orientation must be 'left' or 'right', not {orientation!r}")
        self.matrix = nn.Parameter(torch.empty(dim, dim).uniform_(-0.1, 0.1))
        self.orientation = orientation

    def forward(self, z: Tensor) -> Tensor:
        """Return the mixed channels, (..., dim)."""
        if self.orientation == "left":
            return z @ self.matrix.T
        return z @ self.matrix
