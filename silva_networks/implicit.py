"""The plain vector equilibrium block."""

from typing import Any

import torch
from torch import Tensor, nn

from .dropout import reset_masks
from .field import Map
from .point import Point, Wiring
from .solvers import SolverConfig


class SILVAImplicitTransition(nn.Module):
    """f(z, x) = activation(state_proj(z) + input_proj(x) + bias).

    The state weight starts with a 2-norm of at most `spectral_scale`, so that f starts as a
    contraction. Training does not keep it so.
    """

    def __init__(
        self,
        in_dim: int,
        state_dim: int,
        *,
        activation: Map = torch.tanh,
        bias: bool = True,
        spectral_scale: float | None = 0.85,
    ) -> None:
        super().__init__()
        if spectral_scale is not None and not spectral_scale > 0:
            raise ValueError(f"spectral_scale must be positive or None, not {spectral_scale}")
        self.input_proj = nn.Linear(in_dim, state_dim, bias=bias)
        self.state_proj = nn.Linear(state_dim, state_dim, bias=False)
        self.bias = nn.Parameter(torch.zeros(state_dim)) if bias else None
        self.in_dim, self.state_dim, self.activation = in_dim, state_dim, activation
        nn.init.xavier_uniform_(self.input_proj.weight)
        weight = nn.init.xavier_uniform_(self.state_proj.weight).detach()
        if bias:
            nn.init.zeros_(self.input_proj.bias)
        if spectral_scale is not None:
            weight *= (spectral_scale / torch.linalg.matrix_norm(weight, 2)).clamp(max=1)

    def wire(self, x: Tensor, prefix: str = "") -> Wiring:
        """The transition for one input, with `prefix` before each term's path."""
        stimulus = self.input_proj(x)
        if self.bias is not None:
            stimulus = stimulus + self.bias
        wiring = Wiring(f"{prefix}input_proj", self.input_proj, stimulus)
        wiring.add("H", f"{prefix}state_proj", self.state_proj)
        wiring.then(f"{prefix}activation", self.activation)
        return wiring

    def forward(self, z: Tensor, x: Tensor) -> Tensor:
        return self.wire(x).field(z)


class SILVAFixedPointBlock(Point):
    """z = tanh(W_z z + W_x x + b) for x of shape (B, in_dim); further axes of x are flattened."""

    def __init__(
        self,
        in_dim: int,
        state_dim: int,
        *,
        config: SolverConfig | None = None,
        spectral_scale: float | None = 0.85,
        reengage: bool = True,
    ) -> None:
        super().__init__()
        self.transition = SILVAImplicitTransition(in_dim, state_dim, spectral_scale=spectral_scale)
        self.config = config or SolverConfig(alpha=0.7, max_iter=25)
        self.reengage = reengage

    @property
    def state_dim(self) -> int:
        return self.transition.state_dim

    def _wire(self, x: Tensor) -> Wiring:
        transition = self.transition
        hooked = transition._forward_hooks or transition._forward_pre_hooks
        if type(transition) is SILVAImplicitTransition and not hooked:
            return transition.wire(x, "transition.")
        # Someone else's transition, or someone's hook, must see every call.
        state = x.new_zeros(*x.shape[:-1], self.state_dim)
        return Wiring.opaque("transition", transition, lambda z: transition(z, x), state)

    def f(self, z: Tensor, x: Tensor) -> Tensor:
        """The undamped transition."""
        return self._wire(_flat(x)).field(z)

    def forward(self, x: Tensor, z0: Tensor | None = None, *, return_result: bool = False) -> Any:
        """The fixed point, (B, state_dim), or its `SolverResult`."""
        reset_masks(self)
        reengage = self.reengage and self.config.reengage
        return self._settle(self._wire(_flat(x)), z0, return_result, x, reengage=reengage)


def _flat(x: Tensor) -> Tensor:
    return x.flatten(1) if x.ndim > 2 else x


silva_fixed_point_block = SILVAFixedPointBlock
