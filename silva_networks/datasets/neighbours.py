"""A table as a graph of nearest neighbours."""

from typing import Any

import torch
from torch import Tensor

from ..arguments import check_at_least, check_choice
from .graph_batch import GraphTensorBatch, as_tensor
from .tabular import TabularDataset, standardise


def tabular_to_silva_graph(
    data: Any,
    *,
    y: Any = None,
    k: int = 8,
    batch: Any = None,
    normalize: bool = False,
    max_samples: int | None = None,
    metric: str = "euclidean",
    undirected: bool = False,
    device: torch.device | str | None = None,
) -> GraphTensorBatch:
    """Give each row an edge from each of the k other rows of its graph nearest to it, in order.

    `data` is a `TabularDataset`, an array or a tensor of shape (rows, columns). Distances are taken
    in the table's own units unless `normalize` is set. `undirected` adds the reverse edges, drops
    repeats and sorts by (source, destination). Memory grows with the rows, not with their square.
    """
    check_choice("metric", metric, ("euclidean", "cosine"))
    check_at_least(0, k=k, max_samples=max_samples or 0)
    metadata: dict[str, Any] = {}
    if isinstance(data, TabularDataset):
        metadata = {"name": data.name, "task": data.task, "info": data.info}
        data, y = data.x, data.y if y is None else y
    x = as_tensor(data, "cpu").float()
    if x.ndim != 2:
        raise ValueError(f"a table has shape (rows, columns), not {tuple(x.shape)}")
    ids = torch.zeros(len(x), dtype=torch.int64) if batch is None else as_tensor(batch, "cpu")
    labels = None if y is None else as_tensor(y, "cpu")
    for name, column in (("batch", ids), ("y", labels)):
        if column is not None and column.shape[:1] != x.shape[:1]:
            raise ValueError(f"{name} has shape {tuple(column.shape)} for {len(x)} rows")
    x = standardise(x[:max_samples]) if normalize else x[:max_samples]
    ids = (ids if ids.is_floating_point() else ids.long())[:max_samples]
    graph = GraphTensorBatch(
        x,
        y=None if labels is None else labels[:max_samples],
        batch=ids,
        metadata=metadata,
    )
    if not x.isfinite().all():
        raise ValueError("the table has NaN or Inf; normalize=True fills them with column means")
    graph.validate()
    points = x.detach().double()
    edges = _nearest(_on_sphere(points) if metric == "cosine" else points, ids, k)
    if undirected:
        keys = torch.cat([edges, edges.flip(0)], dim=1)
        keys = (keys[0] * len(x) + keys[1]).unique()
        edges = torch.stack([keys // len(x), keys % len(x)])
    graph.edge_index = edges
    if device is None and isinstance(data, Tensor):
        device = data.device
    return graph.to(device or "cpu")


def _on_sphere(points: Tensor) -> Tensor:
    """Points whose Euclidean order is the cosine order. A zero row is orthogonal to the others."""
    is_zero = (points == 0).all(1, keepdim=True)
    return torch.nn.functional.normalize(torch.cat([points, is_zero], dim=1), eps=1e-300)


def _nearest(points: Tensor, ids: Tensor, k: int) -> Tensor:
    """The (2, E) edges into each row from its nearest rows with the same id."""
    from sklearn.neighbors import NearestNeighbors

    # Beyond about eight columns a tree visits most rows anyway, and more slowly.
    algorithm = "kd_tree" if points.shape[1] <= 8 else "brute"
    edges = [torch.empty(2, 0, dtype=torch.int64)]
    for rows in ids.argsort(stable=True).split(ids.bincount().tolist()):
        if (count := min(k, len(rows) - 1)) > 0:
            # Centred, because a brute-force search expands |a - b|^2 into terms that cancel.
            own = points[rows] - points[rows].median(0).values
            search = NearestNeighbors(n_neighbors=count, algorithm=algorithm).fit(own.numpy())
            sources = rows[torch.from_numpy(search.kneighbors(return_distance=False))]
            edges.append(torch.stack([sources.flatten(), rows.repeat_interleave(count)]))
    joined = torch.cat(edges, dim=1)
    return joined[:, joined[1].argsort(stable=True)]
