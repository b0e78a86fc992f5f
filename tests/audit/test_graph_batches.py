"""The costly checks take every graph of a batch."""

import torch
from torch import nn

from silva_audit import audit
from silva_networks import SolverConfig, fixed_point

from .reading import finding

GRAPHS, NODES = 70, 3


class Network(nn.Module):
    def forward(self, x, edge_index, batch):
        gain, (source, target) = x[:, :1], edge_index

        def f(z):
            heard = torch.zeros_like(z).index_add(0, target, z[source])
            return torch.tanh(gain * z + heard / 50 + x[:, 1:])

        return fixed_point(f, 0 * x[:, 1:], SolverConfig(max_iter=60, stop_mode="relative")).z


def test_a_second_fixed_point_is_found_in_the_graph_that_converges_best():
    torch.manual_seed(0)
    batch, nodes = torch.arange(GRAPHS).repeat_interleave(NODES), torch.arange(GRAPHS * NODES)
    ring = torch.stack([nodes, batch * NODES + (nodes + 1) % NODES])
    x = torch.cat([torch.full((len(nodes), 1), 0.7), 0.3 * torch.randn(len(nodes), 4)], 1)
    x[batch == 3] = torch.tensor([3.0, 0.6, 0.6, 0.6, 0.6])
    inputs = {"x": x, "edge_index": torch.cat([ring, ring.flip(0)], 1), "batch": batch}
    report = audit(Network(), inputs, select=["not-converged", "path-dependent"], strict=True)
    assert finding(report, "path-dependent").samples == [3]
    assert report.verdict == "fail"
