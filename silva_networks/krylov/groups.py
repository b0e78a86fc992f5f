"""Which samples are measured together, within a memory budget."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..samples import Samples
from . import tolerances
from .arnoldi import Operator


class Group(NamedTuple):
    """Some samples that are measured together, each as a row of one matrix."""

    members: Tensor
    """Their indices among all samples."""
    operator: Operator
    rows: Tensor
    """A template of that matrix, with the dtype and device to work in."""
    split: Callable[[Tensor], Tensor]
    """Turns a state of the whole batch into such a matrix."""


def by_rows(product: Callable[[Tensor], Tensor], samples: Samples, dtype: torch.dtype) -> Operator:
    """Return a linear map of states of this dtype as an operator on a row for each sample."""
    return lambda rows: samples.split(product(samples.join(rows).to(dtype))).to(rows.dtype)


def sample_groups(
    sizes: Tensor, index: Tensor, cost: Callable[[int], int], memory: int
) -> Iterator[Tensor]:
    """Yield the samples of `index` in groups that fit in memory, the widest samples first.

    Empty samples are left out, and one that does not fit is a group by itself.

    Args:
        sizes: The number of elements in every sample, (samples,).
        index: The indices of the samples to group.
        cost: The bytes that one sample takes in a group that is padded to this width.
        memory: The bytes that a group may take.
    """
    if not len(index):
        return
    index = index[sizes[index] > 0]
    index = index[sizes[index].argsort(descending=True, stable=True)]
    while len(index):
        width = int(sizes[index[0]])
        count = max(1, memory // cost(width))
        if len(index) * cost(width) > tolerances.COSTLY_PADDING_SHARE * memory:
            # Padding is worth avoiding, at the price of more products, only when it is large.
            count = min(count, int((sizes[index] > tolerances.LEAST_WIDTH_SHARE * width).sum()))
        yield index[:count].sort().values
        index = index[count:]
