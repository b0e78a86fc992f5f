"""The bundled tables, and the adapters."""

import subprocess
import sys
from itertools import product

import numpy as np
import pytest
import torch

import silva_networks as silva
from silva_networks import GraphTensorBatch, load_tabular_dataset, tabular_to_silva_graph


@pytest.mark.parametrize(
    ("name", "shape", "citation"),
    [
        ("iris", (150, 4), "uci_iris"),
        ("wine", (178, 13), "uci_wine"),
        ("wdbc", (569, 30), "uci_wdbc"),
        ("breast_cancer", (569, 30), "uci_wdbc"),
        ("digits", (1797, 64), "uci_optdigits"),
    ],
)
def test_tables_load_offline_with_their_provenance(name, shape, citation, tmp_path):
    data = load_tabular_dataset(name, root=tmp_path, download=False, normalize=True)
    x, y = data.tensors()
    assert (x.shape, x.dtype, len(data.feature_names)) == (shape, torch.float32, shape[1])
    assert list(dict.fromkeys(y.tolist())) == list(range(len(data.target_names)))
    assert (data.info.citation, data.info.licence) == (citation, "CC BY 4.0")
    assert x.mean(0).abs().max() < 1e-5
    assert set(x.std(0, correction=0).round(decimals=3).tolist()) <= {0, 1}
    assert not list(tmp_path.iterdir())


def test_an_unknown_table_lists_the_known_ones():
    with pytest.raises(KeyError, match="iris, wine"):
        load_tabular_dataset("irs")


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("columns", [3, 20])
def test_neighbours_match_a_full_distance_matrix(metric, columns):
    x = torch.randn(40, columns)
    batch = torch.tensor([0, 1] * 18 + [2, 3, 3, 3])
    graph = tabular_to_silva_graph(x, k=4, batch=batch, metric=metric)
    points = x.double() if metric == "euclidean" else x.double() / x.norm(dim=1, keepdim=True)
    expected = [
        [j, i]
        for i in range(40)
        for j in sorted(
            (j for j in range(40) if j != i and batch[j] == batch[i]),
            key=lambda j: (points[i] - points[j]).norm(),
        )[:4]
    ]
    assert graph.edge_index.T.tolist() == expected
    both = tabular_to_silva_graph(x, k=4, batch=batch, metric=metric, undirected=True)
    pairs = {(a, b) for a, b in expected} | {(b, a) for a, b in expected}
    assert list(map(tuple, both.edge_index.T.tolist())) == sorted(pairs)


def test_repeated_rows_are_not_their_own_neighbours():
    source, target = tabular_to_silva_graph(np.zeros((9, 2)), k=3, metric="cosine").edge_index
    assert (source != target).all() and len(source) == 27


def test_missing_values_and_constant_columns():
    table = np.array([[1, 0.1, np.nan], [np.nan, 0.1, np.nan], [3, 0.1, np.inf]])
    with pytest.raises(ValueError, match="normalize=True"):
        tabular_to_silva_graph(table)
    x = tabular_to_silva_graph(table, normalize=True).x
    torch.testing.assert_close(x, torch.tensor([[-1.0, 0, 0], [0, 0, 0], [1, 0, 0]]) * 1.5**0.5)


@pytest.mark.parametrize("rows", [0, 1])
def test_tiny_tables_have_no_edges_and_run(rows):
    graph = tabular_to_silva_graph(torch.ones(rows, 3), normalize=True, undirected=True)
    output = silva.SILVAGraphPresetNetwork(3, 8, 2)(**graph.model_kwargs())
    assert graph.num_edges == 0 and output.shape == (rows, 2) and output.isfinite().all()


def test_max_samples_cuts_the_labels_too():
    graph = tabular_to_silva_graph(load_tabular_dataset("iris"), k=2, max_samples=10)
    assert (graph.num_entities, len(graph.y), graph.num_edges, graph.num_graphs) == (10, 10, 20, 1)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_the_import_is_light_and_100_000_rows_fit_in_2_gib():
    script = """
import sys, torch, silva_networks
assert not {"sklearn", "pandas", "silva_audit"} & sys.modules.keys()
graph = silva_networks.tabular_to_silva_graph(torch.randn(100_000, 3), undirected=True)
assert graph.num_edges >= 800_000
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) < 2 * 2**20


EDGE = torch.tensor([[0], [1]])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"x": torch.ones(3, 2, 2)}, "x must be"),
        ({"x": torch.tensor([0, torch.nan, 0])}, "NaN or Inf, first in row 1"),
        ({"edge_index": EDGE + 2}, "names node 3"),
        ({"edge_index": EDGE.int()}, "int64"),
        ({"edge_attr": torch.ones(1)}, "needs an edge_index"),
        ({"edge_index": EDGE, "edge_attr": torch.ones(2)}, "each of the 1 edges"),
        ({"batch": torch.tensor([0, 2, 2])}, "without gaps"),
        ({"batch": torch.tensor([0, 1, 1]), "edge_index": EDGE}, "joins two graphs"),
    ],
)
def test_validate_says_what_is_wrong(fields, message):
    graph = GraphTensorBatch(**{"x": torch.ones(3, 2), **fields})
    assert graph.validate(raise_on_error=False) is False
    with pytest.raises(ValueError, match=message):
        graph.validate()


def test_image_vectors_are_scaled_and_channels_first():
    images = torch.randint(256, (2, 3, 5, 6), dtype=torch.uint8)
    for given in (images, images.permute(0, 2, 3, 1).numpy()):
        torch.testing.assert_close(silva.images_to_silva_vectors(given).x, images.flatten(1) / 255)
    assert torch.equal(
        silva.images_to_silva_vectors(images, scale_uint8=False).x, images.flatten(1)
    )


@pytest.mark.parametrize("diagonals", [False, True])
def test_pixels_are_joined_to_their_neighbours(diagonals):
    images = torch.randn(2, 3, 2, 5)
    graph = silva.images_to_silva_pixel_graph(images, include_diagonals=diagonals)
    pixels = list(product(range(2), range(2), range(5)))
    expected = [
        [j, i]
        for (j, (b, r, c)), (i, (b2, r2, c2)) in product(enumerate(pixels), repeat=2)
        if b == b2 and 0 < (r - r2) ** 2 + (c - c2) ** 2 <= 1 + diagonals
    ]
    assert graph.validate() and sorted(graph.edge_index.T.tolist()) == expected
    assert torch.equal(graph.x, torch.stack([images[b, :, r, c] for b, r, c in pixels]))
