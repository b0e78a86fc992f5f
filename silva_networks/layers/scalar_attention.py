"""Attention whose tokens are single numbers, worked in blocks of rows that stay in the cache."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# With fewer weights than this, entering a custom Function costs more than it saves.
_FEW = 2**15
_BLOCK = 2**19


def _weights(queries: Tensor, keys: Tensor) -> Tensor:
    return (queries[..., :, None] * keys[..., None, :]).softmax(-1)


def _attend(queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor]:
    return ((values[..., None, :] @ _weights(queries, keys)).squeeze(-2),)


def _pull_back(queries: Tensor, keys: Tensor, values: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
    weights = _weights(queries, keys)
    averaged = torch.stack([grad, grad * keys, keys], dim=-2) @ weights.mT
    mean_grad, mean_product, mean_key = averaged.unbind(-2)
    scaled = values * queries
    plain, centred = (torch.stack([scaled, scaled * mean_grad], dim=-2) @ weights).unbind(-2)
    return values * (mean_product - mean_grad * mean_key), grad * plain - centred, mean_grad


def _in_blocks(work: Callable[..., tuple[Tensor, ...]], *tensors: Tensor) -> tuple[Tensor, ...]:
    shape, width = tensors[0].shape, tensors[0].shape[-1]
    rows = max(1, _BLOCK // width**2) if tensors[0].is_cpu else shape.numel()
    blocks = zip(*(tensor.reshape(-1, width).split(rows) for tensor in tensors), strict=True)
    results = zip(*(work(*block) for block in blocks), strict=True)
    return tuple(torch.cat(parts).view(shape) for parts in results)


def scalar_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """out_j = sum_i values_i A_ij, with A_ij = softmax_j(queries_i keys_j); all are (..., d)."""
    if values.numel() * values.shape[-1] < _FEW:
        return _attend(queries, keys, values)[0]
    return _apply(queries, keys, values.to(keys.dtype))


class _ScalarAttention(torch.autograd.Function):
    """Makes the d-by-d weights again for each derivative, which is quicker than keeping them."""

    generate_vmap_rule = True

    @staticmethod
    def forward(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return _in_blocks(_attend, queries, keys, values)[0].clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return _in_blocks(_pull_back, *ctx.saved_tensors, grad)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        queries, keys, values = ctx.saved_tensors
        weights = _weights(queries, keys)
        d_queries, d_keys, d_values = (torch.zeros_like(keys) if t is None else t for t in tangents)
        mean_key, mean_d_key = (torch.stack([keys, d_keys], dim=-2) @ weights.mT).unbind(-2)
        offset = d_values - values * (d_queries * mean_key + queries * mean_d_key)
        sums = torch.stack([offset, values * d_queries, values * queries], dim=-2) @ weights
        direct, by_queries, by_keys = sums.unbind(-2)
        tangent: Tensor = direct + keys * by_queries + d_keys * by_keys
        return tangent


_apply: Callable[..., Tensor] = _ScalarAttention.apply
