"""Dividing the data into batches to fine-tune on, and samples that only judge the result.

A fifth is held out: rows, whole graphs, or every fifth batch of a loader. Of 300 to 500 rows or
graphs, 100 are. At most 3,840 samples or 60 batches are used. Data that is one sample, such as a
single graph, is held out whole, and only altered copies of it are trained on.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import torch
from torch import Tensor

from ...capture.runner import Runner
from ...errors import AuditError
from ...runtime.batches import Batches
from ...runtime.call import Call, holds_graph, is_edge_list
from ..batch import open_batch
from ..plan import Plan
from . import tolerances as tol
from .blends import blend_of

HELD_OUT = "only the samples that the repair held out"


@dataclass(frozen=True)
class _Samples:
    """The separate samples of one call. `take` returns the call on some of them.

    `state_size` is the number of elements in the states of one sample, where that is known.
    """

    count: int
    take: Callable[[Tensor], Call]
    state_size: int = 1


@dataclass(frozen=True)
class Split:
    """The data of a repair.

    Attributes:
        training: the samples that the repair may use, in small batches.
        checking: the same samples in batches as large as they came, which are quicker to check.
        held_out: the samples that only judge the result.
        note: which samples those are, for a report's reader.
        draws: each returns a random batch of the samples that the repair may use.
        is_made_up: whether `training` holds only altered copies, and no real sample.
    """

    training: list[Call]
    checking: list[Call]
    held_out: list[Call]
    note: str
    draws: Sequence[Callable[[], Call]]
    is_made_up: bool = False

    def blends(self, count: int) -> list[Call]:
        """Return `count` new batches of blends, or fewer if some inputs cannot be blended."""
        order = torch.randperm(len(self.draws)).tolist()
        calls = [self.draws[order[k % len(order)]]() for k in range(count)]
        # Without real samples to train on, some blends must come near the one that is judged.
        weakest = tol.COPY_STRENGTH if self.is_made_up else 1.0
        blends = map(blend_of, calls, torch.linspace(weakest, 1.0, count).tolist())
        return [blend for blend in blends if blend is not None]


def split_data(batches: Batches, runner: Runner, plan: Plan) -> Split:
    """Return the batches to fine-tune on, and a fifth of the samples that none of them holds.

    The choices come from the global random state.
    """
    calls = _read(batches)
    if len(calls) < tol.HELD_OUT_ONE_IN:
        with runner.subject.borrowed(None):
            samples = [_samples_of(call, runner, plan) for call in calls]
        if all(each.count > 1 for each in samples):
            return _split_samples(samples, plan.settings.batch_size)
    if len(calls) > 1:
        # Every fifth, so that a loader that is sorted by class gives both parts every class.
        held_out = calls[1 :: tol.HELD_OUT_ONE_IN]
        training = [call for k, call in enumerate(calls) if k % tol.HELD_OUT_ONE_IN != 1]
        draws = [partial(replace, call) for call in training]
        return Split(training, training, held_out, HELD_OUT, draws)
    copies = [
        copy for _ in range(tol.CHECKED_COPIES) if (copy := blend_of(calls[0], tol.COPY_STRENGTH))
    ]
    if not copies:
        raise AuditError(
            "the inputs are a single sample, from which no others can be made, so none can be "
            "held out; pass several, or a DataLoader"
        )
    note = "one sample, of which the repair saw only altered copies"
    return Split(copies, copies, calls, note, [partial(replace, calls[0])], is_made_up=True)


def _split_samples(samples: Sequence[_Samples], batch_size: int | None) -> Split:
    """Return a split that holds out a fifth of each call. No batch is above the user's size."""
    training, checking, held_out, draws = [], [], [], []
    for each in samples:
        order = torch.randperm(each.count)[: tol.MOST_SAMPLES // len(samples)]
        held = _held_out_count(len(order), math.ceil(tol.STEADY_HELD_OUT / len(samples)))
        held_out.append(each.take(order[:held].sort().values))
        kept = order[held:]
        size = max(tol.SMALLEST_BATCH, tol.BATCH_STATE_SIZE // each.state_size)
        size = min(size, tol.LARGEST_BATCH, batch_size or size)
        training += _in_batches(each, kept, size)[: tol.MOST_BATCHES // len(samples)]
        checking += _in_batches(each, kept, min(tol.CHECKED_BATCH, batch_size or tol.CHECKED_BATCH))
        draws.append(partial(_random_batch, each, kept, size))
    return Split(training, checking, held_out, HELD_OUT, draws)


def _held_out_count(count: int, steady: int) -> int:
    """Return a fifth of the samples, or as many as judge steadily if those can be spared."""
    fifth = math.ceil(count / tol.HELD_OUT_ONE_IN)
    return max(fifth, steady) if steady <= tol.LARGEST_HELD_OUT_SHARE * count else fifth


def _random_batch(samples: _Samples, among: Tensor, size: int) -> Call:
    return samples.take(among[torch.randperm(len(among))[:size]].sort().values)


def _read(batches: Batches) -> list[Call]:
    """Return the batches, or of a long stream as many as are needed, evenly spaced."""
    most = tol.MOST_BATCHES * tol.HELD_OUT_ONE_IN // (tol.HELD_OUT_ONE_IN - 1)
    stride = math.ceil((batches.estimate() or 1) / most)
    filled = (call for call in batches if call.rows != 0)
    calls = list(islice(filled, 0, stride * most, stride))
    if not calls:
        raise AuditError("the inputs are empty: there is no sample to repair the model on")
    return calls


def _in_batches(samples: _Samples, order: Tensor, size: int) -> list[Call]:
    """Return the calls on the samples in `order`, in even batches of at most `size`."""
    parts = order.tensor_split(math.ceil(len(order) / size))
    return [samples.take(part.sort().values) for part in parts]


def _samples_of(call: Call, runner: Runner, plan: Plan) -> _Samples:
    """Return a call's graphs, or its rows if the model solves each by itself, or else all of it."""
    whole = _Samples(1, lambda _: call)
    ids = runner.subject.graph_ids(call)
    tensors = [tensor for tensor in call.tensors if tensor.ndim]
    if ids is not None:
        ids = ids.unique(return_inverse=True)[1]
        samples = _Samples(int(ids.max()) + 1, partial(_take_graphs, call, runner, ids))
    elif tensors and not holds_graph(tensors):
        samples = _Samples(len(tensors[0]), partial(_take_rows, call, len(tensors[0])))
    else:
        return whole
    tried = min(samples.count, tol.TRIAL_ROWS)
    trial = runner.capture(samples.take(torch.arange(tried)))
    if ids is None:
        if trial.error:
            return whole
        # A state may have several rows for each of the inputs', as one of tokens does.
        points = open_batch(trial, runner, plan, lambda name: 0).points
        if any(point.probe.samples.count % tried for point in points):
            return whole
    size = sum(each.z.numel() for each in trial.equilibria) // tried
    return replace(samples, state_size=max(1, size))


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
    edge_lists = [tensor for tensor in call.tensors if is_edge_list(tensor)]
    by_length = {int(ids.max()) + 1: graphs}
    by_length |= {edges.shape[1]: is_kept[edges[0]].nonzero().flatten() for edges in edge_lists}
    by_length[len(ids)] = nodes

    def take(tensor: Tensor) -> Tensor:
        if tensor is batch:
            return torch.searchsorted(graphs, ids[nodes])
        if is_edge_list(tensor):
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
