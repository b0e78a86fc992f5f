"""Dividing the data into batches to fine-tune on, and samples that only judge the result.

A fifth is held out: rows, whole graphs, or every fifth batch of a loader. At most 3,840 samples or
60 batches are used. Data that is one sample, such as a single graph, is held out whole, and only
altered copies of it are trained on.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import torch
from torch import Tensor

from ...capture.runner import Runner
from ...errors import AuditError
from ...runtime.batches import Batches
from ...runtime.call import Call, holds_graph
from ..batch import open_batch
from ..plan import Plan
from . import tolerances as tol
from .blends import blends_of


@dataclass(frozen=True)
class Split:
    """The data of a repair.

    Attributes:
        training: the samples that the repair may use, in small batches.
        checking: the same samples in batches as large as they came, which are quicker to check.
        blends: further batches to train on, made up from `training`.
        held_out: the samples that only judge the result.
        note: which samples those are, for a report's reader.
        is_made_up: whether `training` holds only altered copies, and no real sample.
    """

    training: list[Call]
    checking: list[Call]
    blends: list[Call]
    held_out: list[Call]
    note: str
    is_made_up: bool = False


@dataclass(frozen=True)
class _Samples:
    """The separate samples of one call. `take` returns the call on some of them."""

    count: int
    take: Callable[[Tensor], Call]


def split_data(batches: Batches, runner: Runner, plan: Plan) -> Split:
    """Return the batches to fine-tune on, and a fifth of the samples that none of them holds.

    Data that is a single sample, such as one graph, is held out whole, and the fine-tuning gets
    only altered copies of it. The choices come from the global random state.
    """
    calls = _read(batches)
    with runner.subject.borrowed(None):
        samples = [_samples_of(call, runner, plan) for call in calls[: tol.HELD_OUT_ONE_IN]]
    note = "only the samples that the repair held out"
    training: list[Call] = []
    if len(calls) < tol.HELD_OUT_ONE_IN and all(each.count > 1 for each in samples):
        checking, held_out = [], []
        for each in samples:
            order = torch.randperm(each.count)[: _most_calls() * tol.LARGEST_BATCH // len(calls)]
            held = math.ceil(len(order) / tol.HELD_OUT_ONE_IN)
            held_out.append(each.take(order[:held].sort().values))
            kept = order[held:]
            size = min(tol.LARGEST_BATCH, max(tol.SMALLEST_BATCH, len(kept) // tol.FEWEST_BATCHES))
            training += _in_batches(each, kept, min(size, plan.settings.batch_size or size))
            checking += _in_batches(each, kept, tol.CHECKED_BATCH)
    elif len(calls) > 1:
        # Every fifth, so that a loader that is sorted by class gives both parts every class.
        held_out = calls[1 :: tol.HELD_OUT_ONE_IN]
        checking = [call for k, call in enumerate(calls) if k % tol.HELD_OUT_ONE_IN != 1]
        training = checking
    else:
        training, held_out = blends_of(calls, tol.FEWEST_BATCHES), calls
        if not training:
            raise AuditError(
                "the inputs are a single sample, from which no others can be made, so none can be "
                "held out; pass several, or a DataLoader"
            )
        note = "one sample, of which the repair saw only altered copies"
        return Split(training, training[: tol.CHECKED_COPIES], [], held_out, note, is_made_up=True)
    wanted = max(tol.FEWEST_BATCHES, min(2 * len(training), tol.BATCHES_WITH_BLENDS))
    return Split(training, checking, blends_of(training, wanted - len(training)), held_out, note)


def _most_calls() -> int:
    """Return the most batches that are read: those to train on, and those to hold out."""
    return tol.MOST_BATCHES * tol.HELD_OUT_ONE_IN // (tol.HELD_OUT_ONE_IN - 1)


def _read(batches: Batches) -> list[Call]:
    """Return the batches, or of a long stream as many as are needed, evenly spaced."""
    stride = math.ceil((batches.estimate() or 1) / _most_calls())
    filled = (call for call in batches if call.rows != 0)
    calls = list(islice(filled, 0, stride * _most_calls(), stride))
    if not calls:
        raise AuditError("the inputs are empty: there is no sample to repair the model on")
    return calls


def _in_batches(samples: _Samples, order: Tensor, size: int) -> list[Call]:
    """Return the calls on the samples in `order`, in even batches of at most `size`."""
    parts = order.tensor_split(math.ceil(len(order) / size))
    return [samples.take(part.sort().values) for part in parts]


def _samples_of(call: Call, runner: Runner, plan: Plan) -> _Samples:
    """Return a call's graphs, or its rows if the model solves each by itself, or else all of it."""
    ids = runner.subject.graph_ids(call)
    if ids is not None:
        ids = ids.unique(return_inverse=True)[1]
        return _Samples(int(ids.max()) + 1, partial(_take_graphs, call, runner, ids))
    tensors = [tensor for tensor in call.tensors if tensor.ndim]
    if tensors and not holds_graph(tensors):
        rows = _Samples(len(tensors[0]), partial(_take_rows, call, len(tensors[0])))
        tried = min(rows.count, tol.TRIAL_ROWS)
        trial = runner.capture(rows.take(torch.arange(tried)))
        if not trial.error:
            points = open_batch(trial, runner, plan, lambda name: 0).points
            # A state may have several rows for each of the inputs', as one of tokens does.
            if all(point.probe.samples.count % tried == 0 for point in points):
                return rows
    return _Samples(1, lambda _: call)


def _with_labels(call: Call, change: Callable[[Tensor], Tensor]) -> Call:
    """Return the call with every tensor changed, and its labels too."""
    labels = call.labels and replace(call.labels, values=change(call.labels.values))
    return replace(call.map(change), labels=labels)


def _take_rows(call: Call, count: int, rows: Tensor) -> Call:
    """Return the call on some of its `count` rows. What all rows share stays whole."""
    return _with_labels(
        call, lambda tensor: tensor[rows] if tensor.shape[:1] == (count,) else tensor
    )


def _take_graphs(call: Call, runner: Runner, ids: Tensor, graphs: Tensor) -> Call:
    """Return the call on some of its graphs, whose nodes and graphs are numbered anew.

    `ids` gives each node's graph, from 0, and `graphs` is sorted. Its shape tells whether a tensor
    lists edges, or has an entry for each node, edge or graph.
    """
    batch, graphs = runner.subject.graph_ids(call), graphs.to(ids.device)
    is_kept = torch.isin(ids, graphs)
    nodes, renumbered = is_kept.nonzero().flatten(), is_kept.cumsum(0) - 1
    edge_lists = [tensor for tensor in call.tensors if _lists_edges(tensor)]
    by_length = {int(ids.max()) + 1: graphs}
    by_length |= {edges.shape[1]: is_kept[edges[0]].nonzero().flatten() for edges in edge_lists}
    by_length[len(ids)] = nodes

    def take(tensor: Tensor) -> Tensor:
        if tensor is batch:
            return torch.searchsorted(graphs, ids[nodes])
        if _lists_edges(tensor):
            return renumbered[tensor[:, is_kept[tensor[0]]]]
        if tensor.shape == (len(ids), len(ids)):
            # Of the sparse layouts, only COO can be indexed.
            indexable = tensor if tensor.layout == torch.strided else tensor.to_sparse()
            block = indexable.index_select(0, nodes).index_select(1, nodes)
            return block if block.layout == tensor.layout else block.to_sparse(layout=tensor.layout)
        if tensor.ndim and len(tensor) in by_length:
            return tensor.index_select(0, by_length[len(tensor)].to(tensor.device))
        return tensor

    return _with_labels(call, take)


def _lists_edges(tensor: Tensor) -> bool:
    return tensor.ndim == 2 and len(tensor) == 2 and tensor.dtype == torch.int64
