"""Attention whose tokens are single numbers, with derivatives that form no further d-by-d array."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# With fewer weights than this, entering a custom Function costs more than it saves.
_FEW = 2**15


def _weights(queries: Tensor, keys: Tensor) -> Tensor:
    return (queries[..., :, None] * keys[..., None, :]).softmax(-1)


def scalar_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """out_j = sum_i values_i A_ij, with A_ij = softmax_j(queries_i keys_j); all are (..., d)."""
    if values.numel() * values.shape[-1] < _FEW:
        return (values[..., None, :] @ _weights(queries, keys)).squeeze(-2)
    return _attend(queries, keys, values.to(keys.dtype))[0]


class _ScalarAttention(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        weights = _weights(queries, keys)
        return (values[..., None, :] @ weights).squeeze(-2), weights

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.mark_non_differentiable(output[1])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs, output[1])
        ctx.save_for_forward(*inputs, output[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None
        queries, keys, values, weights = ctx.saved_tensors
        if torch.is_grad_enabled():  # A second derivative must see how the weights were made.
            weights = _weights(queries, keys)
        averaged = torch.stack([grad, grad * keys, keys], dim=-2) @ weights.mT
        mean_grad, mean_product, mean_key = averaged.unbind(-2)
        scaled = values * queries
        plain, centred = (torch.stack([scaled, scaled * mean_grad], dim=-2) @ weights).unbind(-2)
        return values * (mean_product - mean_grad * mean_key), grad * plain - centred, mean_grad

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor, None]:
        queries, keys, values, _ = ctx.saved_tensors
        weights = _weights(queries, keys)
        d_queries, d_keys, d_values = (torch.zeros_like(keys) if t is None else t for t in tangents)
        mean_key, mean_d_key = (torch.stack([keys, d_keys], dim=-2) @ weights.mT).unbind(-2)
        offset = d_values - values * (d_queries * mean_key + queries * mean_d_key)
        sums = torch.stack([offset, values * d_queries, values * queries], dim=-2) @ weights
        direct, by_queries, by_keys = sums.unbind(-2)
        return direct + keys * by_queries + d_keys * by_keys, None


_attend: Callable[..., tuple[Tensor, Tensor]] = _ScalarAttention.apply
