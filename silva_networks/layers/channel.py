"""Branches in which the channels of one row interact. Rows, (..., d), stay separate."""

import math

import torch
from torch import Tensor, nn

from ..arguments import check_at_least, head_width
from .scalar_attention import scalar_attention


class ChannelSelfAttentionGlobal(nn.Module):
    """out_j = sum_i y_i A_ij, with A_ij = softmax_j(q_i k_j / sqrt(d)), q = W_q(y), k = W_k(y)."""

    def __init__(self, dim: int, bias: bool = True) -> None:
        super().__init__()
        self.W_q, self.W_k = nn.Linear(dim, dim, bias), nn.Linear(dim, dim, bias)
        self.dim = dim

    def forward(self, z: Tensor) -> Tensor:
        return scalar_attention(self.W_q(z) / math.sqrt(self.dim), self.W_k(z), z)


class MultiHeadChannelAttentionGlobal(nn.Module):
    """Channel attention with q = k = m, where m = W_o(attention among the row's `heads` slices)."""

    def __init__(self, dim: int, heads: int = 4, bias: bool = True) -> None:
        super().__init__()
        self.dim, self.heads, self.head_dim = dim, heads, head_width(dim, heads)
        self.W_q, self.W_k, self.W_v, self.W_o = (nn.Linear(dim, dim, bias) for _ in range(4))

    def forward(self, z: Tensor) -> Tensor:
        queries, keys, values = (
            projection(z).unflatten(-1, (self.heads, self.head_dim))
            for projection in (self.W_q, self.W_k, self.W_v)
        )
        weights = (queries @ keys.mT / math.sqrt(self.head_dim)).softmax(-1)
        mixed = self.W_o((weights @ values).flatten(-2))
        return scalar_attention(mixed / math.sqrt(self.dim), mixed, z)


class DynamicChannelLocal(nn.Module):
    """out_i = the mean of proj(y)_j over the channels j adjacent to i.

    Each channel picks the k others nearest to it in value, and two channels are adjacent if either
    picks the other. That choice is discontinuous, so a solve with this branch need not settle.
    """

    def __init__(self, dim: int, k: int = 4, bias: bool = True) -> None:
        super().__init__()
        check_at_least(1, k=k)
        self.proj = nn.Linear(dim, dim, bias=bias)
        self.k = k

    def forward(self, z: Tensor) -> Tensor:
        messages: Tensor = self.proj(z)
        if z.shape[-1] == 1:
            return messages
        values, order = z.detach().sort(dim=-1, stable=True)
        first, stop = _adjacent_ranks(values, min(self.k, z.shape[-1] - 1))
        ranked = messages.gather(-1, order)
        # A difference of running sums cancels, so they are kept in float64.
        sums = nn.functional.pad(ranked, (1, 0)).cumsum(-1, dtype=torch.float64)
        means = (sums.gather(-1, stop) - sums.gather(-1, first) - ranked) / (stop - first - 1)
        return torch.zeros_like(messages).scatter(-1, order, means.to(messages.dtype))


def _adjacent_ranks(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """For sorted `values`, the range [first, stop) of ranks that holds each and its neighbours.

    On a line, a value and its k nearest fill a window of k + 1 ranks, and the window never moves
    left as the value grows. So the ranks that pick a given rank are a range as well.
    """
    width = values.shape[-1]
    ranks = torch.arange(width, device=values.device)
    # The window slides right once for each value below that is farther than the one it admits.
    padded = nn.functional.pad(values, (k, 0), value=-torch.inf)
    padded = nn.functional.pad(padded, (0, k), value=torch.inf).double()
    start = ranks - k
    doubled = 2 * values.double()
    for shift in range(k):
        leaving, entering = (padded[..., at : at + width] for at in (shift, shift + k + 1))
        start = start + (leaving + entering < doubled)
    # A row with NaN fails every comparison.
    start = start.clamp(0, width - k - 1)
    ones = torch.ones_like(start)
    opened = torch.zeros_like(start).scatter_add(-1, start, ones).cumsum(-1)
    closed = nn.functional.pad(opened[..., : width - k - 1], (k + 1, 0))
    return torch.minimum(start, closed), torch.maximum(start + k + 1, opened)
