"""The arguments of one call of a model, and the tensors among them."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from .labels import Labels

GRAPH_FIELDS = ("x", "edge_index", "edge_attr", "batch")
"""The tensors of a graph object that a model reads, under PyTorch Geometric's names."""


def tensors_in(value: Any) -> list[Tensor]:
    """Return the tensors in any nest of containers and dataclasses."""
    tensors: list[Tensor] = []
    for leaf in tree_leaves(value):
        if isinstance(leaf, Tensor):
            tensors.append(leaf)
        elif dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            tensors += tensors_in([getattr(leaf, f.name) for f in dataclasses.fields(leaf)])
    return tensors


@dataclass(frozen=True)
class Call:
    """The arguments of one `model(*args, **kwargs)`, and the labels to score its output on."""

    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    labels: Labels | None = None
    """No argument: `map` leaves them alone, and `tensors` and `rows` do not count them."""

    def map(self, change: Callable[[Tensor], Tensor]) -> "Call":
        """Return the call with every tensor changed, those in graphs and dataclasses included."""

        def visit(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                return change(leaf)
            if hasattr(leaf, "edge_index") and hasattr(leaf, "apply"):
                return copy.copy(leaf).apply(change)
            if not (hasattr(leaf, "edge_index") or tensors_in(leaf)):
                return leaf
            changed = copy.copy(leaf)
            for name in getattr(leaf, "__dict__", None) or leaf.__slots__:
                # Not `setattr`, which a frozen dataclass refuses.
                object.__setattr__(changed, name, tree_map(visit, getattr(leaf, name)))
            return changed

        args, kwargs = tree_map(visit, (self.args, dict(self.kwargs)))
        return Call(args, kwargs, self.labels)

    @property
    def tensors(self) -> list[Tensor]:
        """Return the tensors among the arguments, with those of graph objects last."""
        leaves = tree_leaves((self.args, dict(self.kwargs)))
        others = [leaf for leaf in leaves if not hasattr(leaf, "edge_index")]
        graphs = [leaf for leaf in leaves if hasattr(leaf, "edge_index")]
        fields = [getattr(graph, name, None) for graph in graphs for name in GRAPH_FIELDS]
        return tensors_in([others, fields])

    @property
    def rows(self) -> int | None:
        """Return the length of the first axis, if all tensors share it and they hold no graph."""
        tensors = [tensor for tensor in self.tensors if tensor.ndim]
        lengths = {len(tensor) for tensor in tensors}
        if len(lengths) != 1 or holds_graph(tensors):
            return None
        return lengths.pop()

    def take(self, rows: Tensor | slice) -> "Call":
        """Return the call on these rows of every tensor, with their labels.

        A tensor without axes stays whole. Labels that do not come one a row are dropped.
        """
        labels = None
        if self.labels is not None and self.labels.has_rows(self.rows):
            labels = self.labels.take(rows)
        taken = self.map(lambda tensor: tensor[rows] if tensor.ndim else tensor)
        return replace(taken, labels=labels)


def is_edge_list(tensor: Tensor) -> bool:
    """Return whether a tensor has the form of a list of edges: int64, of shape (2, edges)."""
    return tensor.dtype == torch.int64 and tensor.ndim == 2 and len(tensor) == 2


def holds_graph(tensors: list[Tensor]) -> bool:
    """Return whether these tensors describe a graph over the first one's rows.

    They do if one is sparse, or if a later one is an edge list (int64, of shape (2, edges)) or an
    adjacency matrix (floating, of shape (nodes, nodes)).
    """

    def lists_edges(tensor: Tensor) -> bool:
        if tensor.ndim != 2:
            return False
        if tensor.is_floating_point():
            return tensor.shape[0] == tensor.shape[1] and len(tensor) in tensors[0].shape
        # Two rows of tokens come with a mask of their shape. Neither that nor a decoder's tokens
        # are an edge list.
        first = tensors[0]
        holds_tokens = first.ndim > 2 or not first.is_floating_point()
        has_mask = any(first.shape[:2] == other.shape for other in tensors[1:])
        if holds_tokens and has_mask and len(first) == 2:
            return False
        return is_edge_list(tensor)

    return any(t.layout != torch.strided for t in tensors) or any(map(lists_edges, tensors[1:]))


def copied(output: Any) -> Any:
    """Return a model's output with copies of its tensors, which a later call may overwrite."""
    return Call((output,)).map(lambda tensor: tensor.detach().clone()).args[0]
