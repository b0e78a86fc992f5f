"""A call of the model on some graphs of its batch."""

import torch
from torch import Tensor

from ..runtime.call import Call, is_edge_list


def on_graphs(call: Call, graph_ids: Tensor, graphs: Tensor) -> Call | None:
    """Return the call on some graphs, without labels, or `None` if its tensors cannot be parted.

    A tensor goes with the nodes, the edges or the graphs if its first axis has their number, and
    stays whole otherwise. That is a guess, so the caller must check what the model makes of it.

    Args:
        call: A call with one edge list.
        graph_ids: The argument that gives each node's graph, (nodes,).
        graphs: The graphs' ranks by id, in ascending order.
    """
    ids, ranks = graph_ids.cpu().unique(return_inverse=True)
    edge_lists = [tensor for tensor in call.tensors if is_edge_list(tensor)]
    if len(edge_lists) != 1 or any(tensor.layout != torch.strided for tensor in call.tensors):
        return None
    (edge_list,), nodes = edge_lists, torch.isin(ranks, graphs)
    if ((edge_list < 0) | (edge_list >= len(nodes))).any():
        return None
    edges = nodes[edge_list.cpu()].all(0)
    kept = {len(each): each.nonzero().flatten() for each in (nodes, edges)} | {len(ids): graphs}
    if len(kept) < 3:  # Two of the three numbers are the same.
        return None
    # PyTorch Geometric reads the number of graphs from where each one's nodes begin.
    starts = torch.cat((ranks.new_zeros(1), ranks.bincount().cumsum(0)))

    def part(tensor: Tensor) -> Tensor:
        if tensor is edge_list:
            return (nodes.cumsum(0) - 1)[tensor.cpu()[:, edges]].to(tensor)
        if tensor is graph_ids:
            return torch.searchsorted(graphs, ranks[nodes]).to(tensor)
        if tensor.dtype == starts.dtype and torch.equal(tensor.cpu(), starts):
            return torch.cat((starts[:1], starts.diff()[graphs].cumsum(0))).to(tensor)
        if tensor.ndim and len(tensor) in kept:
            return tensor[kept[len(tensor)].to(tensor.device)]
        return tensor

    return Call(call.args, call.kwargs).map(part)
