"""Branches in which the channels of one row interact. Rows, (..., d), stay separate."""

import math

import torch
from torch import Tensor, nn

from ..arguments import check_at_least, check_choice, head_width
from ..context import GraphBranch
from ..field import Map
from ..independence import keeps_rows_apart
from ..migration import Versioned
from ..precision import widened, widest_dtype
from .scalar_attention import scalar_attention


@keeps_rows_apart
class ChannelSelfAttentionGlobal(nn.Module):
    """Attention among the channels of each row, with one number for a token.

        q = W_q(y),  k = W_k(y),  A_ij = softmax_j(q_i k_j / sqrt(d)),  out_j = sum_i y_i A_ij

    d is `dim`. Unlike in ordinary attention, the sum does not run over the softmax's index.
    """

    def __init__(self, dim: int, bias: bool = True) -> None:
        super().__init__()
        self.W_q = nn.Linear(dim, dim, bias)
        self.W_k = nn.Linear(dim, dim, bias)
        self.dim = dim

    def forward(self, z: Tensor) -> Tensor:
        """Return the attended channels, (..., d), for `z` of that shape."""
        return scalar_attention(self.W_q(z) / math.sqrt(self.dim), self.W_k(z), z)


@keeps_rows_apart
class MultiHeadChannelAttentionGlobal(nn.Module):
    """Channel attention whose queries and keys come from attention among slices of the row.

    Q, K and V are W_q(y), W_k(y) and W_v(y), each cut into `heads` tokens of width c = d / heads:

        m = W_o(softmax(Q K^T / sqrt(c)) V),  A_ij = softmax_j(m_i m_j / sqrt(d))
        out_j = sum_i y_i A_ij

    d is `dim`. The first step is the dot-product attention of Vaswani et al. (2017).
    """

    def __init__(self, dim: int, heads: int = 4, bias: bool = True) -> None:
        super().__init__()
        self.dim, self.heads, self.head_dim = dim, heads, head_width(dim, heads)
        self.W_q, self.W_k, self.W_v, self.W_o = (nn.Linear(dim, dim, bias) for _ in range(4))

    def forward(self, z: Tensor) -> Tensor:
        """Return the attended channels, (..., d), for `z` of that shape."""
        queries, keys, values = (
            projection(z).unflatten(-1, (self.heads, self.head_dim))
            for projection in (self.W_q, self.W_k, self.W_v)
        )
        weights = (queries @ keys.mT / math.sqrt(self.head_dim)).softmax(-1)
        mixed = self.W_o((weights @ values).flatten(-2))
        return scalar_attention(mixed / math.sqrt(self.dim), mixed, z)


class DynamicChannelLocal(GraphBranch, Versioned):
    """Averages over a graph that joins the channels which are near in value.

        out_i = the mean of proj(y)_j over the channels j adjacent to i

    Each channel picks the `k` others nearest to it in value, and two channels are adjacent if
    either picks the other. Building a neighbour graph from features follows Wang et al. (2019).

    Args:
        dim: The number of channels.
        k: How many neighbours each channel picks.
        bias: Whether `proj` has a bias.
        neighbours: Whose values are compared. With "state" the graph is rebuilt at each step. That
            is discontinuous, so the solve need not settle. With "stimulus", for a cortex point,
            it is built once a solve, and the branch is affine in y.
    """

    # The default for models that were saved before there was a choice.
    neighbours = "state"

    def __init__(
        self, dim: int, k: int = 4, bias: bool = True, *, neighbours: str = "state"
    ) -> None:
        super().__init__()
        check_at_least(1, k=k)
        check_choice("neighbours", neighbours, ("state", "stimulus"))
        self.proj = nn.Linear(dim, dim, bias=bias)
        self.k, self.neighbours = k, neighbours
        if neighbours == "stimulus":
            self.note_defaults(relied_on=False)

    def _switch_defaults(self, former: bool) -> bool:
        self.neighbours = "state" if former else "stimulus"
        return True

    def prepare(self, z: Tensor, stimulus: Tensor | None = None) -> Map:
        """Return the branch as a map of the state alone, with any fixed graph built once."""
        if self.neighbours == "state":
            return lambda y: self._mean_over_neighbours_in(y)(y)
        if stimulus is None:
            raise ValueError(
                "neighbours='stimulus' needs the stimulus: use this branch as a term of a "
                "SILVACortexLayer, outside any Sequential, or pass stimulus="
            )
        return self._mean_over_neighbours_in(stimulus)

    def forward(
        self, z: Tensor, stimulus: Tensor | None = None, *, prepared: Map | None = None
    ) -> Tensor:
        """Return each channel's mean over its neighbours, (..., d); proj(z) if d is 1."""
        if prepared is None:
            prepared = self.prepare(z, stimulus)
        return prepared(z)

    def _mean_over_neighbours_in(self, features: Tensor) -> Map:
        """Return the branch as a map of y, on the graph that `features`, (..., d), give."""
        width = features.shape[-1]
        if width == 1:
            return self.proj
        # In order of value, a channel's neighbours are one range, whose sum takes two look-ups.
        values, order = features.detach().sort(dim=-1, stable=True)
        first, stop = _adjacent_ranks(values, min(self.k, width - 1))
        degrees = stop - first - 1

        def neighbour_mean(y: Tensor) -> Tensor:
            if y.shape != features.shape:
                raise ValueError(
                    f"the stimulus, {tuple(features.shape)}, cannot choose the neighbours of "
                    f"a state of shape {tuple(y.shape)}"
                )
            messages = self.proj(y)
            ranked = messages.gather(-1, order)
            # A difference of running sums cancels, so they are kept in float64.
            sums = nn.functional.pad(ranked, (1, 0)).cumsum(-1, dtype=widest_dtype(ranked))
            means = (sums.gather(-1, stop) - sums.gather(-1, first) - ranked) / degrees
            return torch.zeros_like(messages).scatter(-1, order, means.to(messages.dtype))

        return neighbour_mean


def _adjacent_ranks(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return for each rank the range [first, stop) of ranks that holds it and its neighbours.

    `values` is sorted along its last axis, and both results have its shape. On a line, a value and
    its k nearest fill a window of k + 1 ranks, and the window never moves left as the value grows.
    So the ranks that pick a given rank are a range as well.
    """
    width = values.shape[-1]
    ranks = torch.arange(width, device=values.device)
    # The window slides right once for each value below that is farther than the one it admits.
    padded = nn.functional.pad(values, (k, 0), value=-torch.inf)
    padded = widened(nn.functional.pad(padded, (0, k), value=torch.inf))
    start = ranks - k
    doubled = 2 * widened(values)
    for shift in range(k):
        leaving = padded[..., shift : shift + width]
        entering = padded[..., shift + k + 1 : shift + k + 1 + width]
        # The same as value - leaving > entering - value. Adding the mask counts the slides.
        slides = leaving + entering < doubled
        start = start + slides
    # A row with NaN fails every comparison.
    start = start.clamp(0, width - k - 1)
    # The ranks that pick rank r are those whose window has opened by r, and not closed before it.
    ones = torch.ones_like(start)
    opened = torch.zeros_like(start).scatter_add(-1, start, ones).cumsum(-1)
    closed = nn.functional.pad(opened[..., : width - k - 1], (k + 1, 0))
    return torch.minimum(start, closed), torch.maximum(start + k + 1, opened)
