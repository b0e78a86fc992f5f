"""The costly checks on the worst graphs of a batch."""

import pytest
import torch
from torch import nn
from torch_geometric.data import Batch, Data

from silva_audit import audit
from silva_audit.engine.subgraphs import on_graphs
from silva_audit.runtime.call import Call
from silva_networks import SolverConfig, fixed_point

from .reading import finding

CONFIG = SolverConfig("picard", max_iter=200, tol=1e-5, stop_mode="relative")


def graph(nodes, gain):
    edges = torch.randint(nodes, (2, 3 * nodes))
    weights, gains = torch.rand(3 * nodes, 1) / 30, torch.tensor([[gain]])
    return Data(0.1 + 0.1 * torch.rand(nodes, 4), edges, weights, gain=gains)


class Network(nn.Module):
    """A graph whose gain is well above 1 has several fixed points."""

    def __init__(self, pooled=0.0):
        super().__init__()
        self.pooled = pooled

    def forward(self, data):
        (source, target), x = data.edge_index, data.x + self.pooled * data.x.mean()

        def f(z):
            heard = torch.zeros_like(z).index_add(0, target, data.edge_attr * z[source])
            return torch.tanh(data.gain[data.batch] * z + heard + x)

        return fixed_point(f, torch.zeros_like(x), CONFIG).z


def test_the_graphs_are_what_a_batch_of_them_alone_would_be():
    graphs = [graph(nodes, nodes / 10) for nodes in (5, 3, 8, 6)]
    batch, expected = Batch.from_data_list(graphs), Batch.from_data_list(graphs[1::2])
    (taken,) = on_graphs(Call((batch,)), batch.batch, torch.tensor([1, 3])).args
    for name in expected.keys():  # noqa: SIM118
        assert torch.equal(taken[name], expected[name]), name
    assert len(batch.x) == 22


def test_as_many_edges_as_nodes_leave_the_batch_whole():
    ids, ring = torch.tensor([0, 0, 1, 1]), torch.tensor([[2, 3, 0, 1], [3, 2, 1, 0]])
    assert on_graphs(Call((torch.rand(4, 3), ring, ids)), ids, torch.tensor([0])) is None


@pytest.mark.parametrize(("pooled", "checked"), [(0.0, [1, 3]), (1.0, [0, 1, 2, 3, 4])])
def test_the_worst_graphs_are_checked_unless_they_depend_on_the_others(pooled, checked):
    graphs = [graph(*each) for each in ((9, 0.02), (4, 0.5), (7, 0.02), (6, 1.8), (5, 0.02))]
    graphs[0].x += 1
    rules = ["path-dependent", "coupled-samples"]
    report = audit(Network(pooled), Batch.from_data_list(graphs), select=rules, subset=2)
    assert report.points[0].restarts.samples == checked
    assert finding(report, "coupled-samples").status == ("warn" if pooled else "pass")
    if not pooled:
        assert finding(report, "path-dependent").samples == [3]
