"""Solve any transition as a module does, with a tensor, a tuple or a list as the state."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .dropout import SILVAVariationalDropout, reset_masks
from .samples import Leading
from .solvers import SolverConfig, SolverResult, solve

__all__ = ["SILVADEQEngineResult", "SILVAVariationalDropout", "silva_deq"]

State = Tensor | Sequence[Tensor]


@dataclass
class SILVADEQEngineResult:
    """The solved state in the caller's structure, and the solve of its concatenation."""

    state: State
    solver_result: SolverResult
    info: dict[str, Any]


class _Packing:
    """A two-way map between several tensors and one, joined along all but their batch axes."""

    def __init__(self, state: Sequence[Tensor], batch_dims: int) -> None:
        if not state or not all(isinstance(part, Tensor) for part in state):
            raise TypeError("the state must be a tensor, or a tuple or list of tensors")
        if not all(part.is_floating_point() for part in state):
            raise TypeError("every tensor of the state must be floating-point")
        self._state, self._batch = state, state[0].shape[:batch_dims]
        self.shapes = [tuple(part.shape) for part in state]
        if any(len(s) < batch_dims or s[:batch_dims] != self._batch for s in self.shapes):
            raise ValueError(f"shapes {self.shapes} do not share {batch_dims} leading batch axes")
        self._widths = [math.prod(shape[batch_dims:]) for shape in self.shapes]

    def pack(self, state: Sequence[Tensor]) -> Tensor:
        shapes = [tuple(part.shape) for part in state]
        if isinstance(state, Tensor) or shapes != self.shapes:
            raise ValueError(
                f"the transition returned {'one tensor' if isinstance(state, Tensor) else shapes} "
                f"for a state of shapes {self.shapes}; a transition must keep the state's shape"
            )
        parts = zip(state, self._widths, strict=True)
        return torch.cat([part.reshape(*self._batch, width) for part, width in parts], dim=-1)

    def unpack(self, packed: Tensor) -> Sequence[Tensor]:
        pieces = zip(packed.split(self._widths, dim=-1), self._state, strict=True)
        parts = [piece.reshape(like.shape).to(like.dtype) for piece, like in pieces]
        if isinstance(self._state, list):
            return parts
        rebuild: Callable[[list[Tensor]], Sequence[Tensor]] = getattr(self._state, "_make", tuple)
        return rebuild(parts)


def silva_deq(
    transition: Callable[[Any], Any],
    init_state: State,
    *,
    config: SolverConfig | None = None,
    params: Iterable[Tensor] | None = None,
    tensors: Iterable[Tensor] = (),
    return_result: bool = False,
    batch_dims: int | None = None,
) -> Any:
    """Solve state = transition(state), with the gradient that `config.backward_mode` names.

    The leading `batch_dims` axes (by default `config.anderson_batch_dims`) are separate samples.
    Gradients reach every tensor that the transition uses, so `params` and `tensors` need not list
    them.
    """
    config = config or SolverConfig(
        solver="anderson", max_iter=40, tol=1e-4, alpha=0.7, backward_max_iter=40
    )
    if batch_dims is None:
        batch_dims = config.anderson_batch_dims
    owner = transition if isinstance(transition, nn.Module) else None
    if owner is not None:
        reset_masks(owner)

    state: State
    if isinstance(init_state, Tensor):
        samples = Leading(init_state.shape, batch_dims)
        result = solve(transition, init_state, config, samples, owner=owner)
        state, shapes = result.z, [tuple(init_state.shape)]
    else:
        # Parts that share a first axis keep it, so that an audit can tell their rows apart.
        rows = {p.shape[:1] if isinstance(p, Tensor) and p.ndim > 1 else None for p in init_state}
        packing = _Packing(init_state, batch_dims or int(len(rows) == 1 and None not in rows))
        z0 = packing.pack(init_state)

        def packed(z: Tensor) -> Tensor:
            return packing.pack(transition(packing.unpack(z)))

        result = solve(packed, z0, config, Leading(z0.shape, batch_dims), owner=owner)
        state, shapes = packing.unpack(result.z), packing.shapes
    info = {"num_states": len(shapes), "numel": result.z.numel(), "shapes": shapes}
    return SILVADEQEngineResult(state, result, info) if return_result else state
