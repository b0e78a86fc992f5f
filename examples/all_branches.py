"""One cortex point with every branch family, trained on iris as a graph and audited.

    python examples/all_branches.py [DIR]

The top-k and channel kNN branches are left out: they choose neighbours by a hard rule, so a solve
with them need not settle.
"""

import torch
from classify import fit_nodes, iris, report, solver
from torch import Tensor, nn

import silva_networks as silva

WIDTH = 12


class StimulusGate(nn.Module):
    """A custom branch. It gets the stimulus because its `forward` names it."""

    def __init__(self) -> None:
        super().__init__()
        self.gate = nn.Linear(WIDTH, WIDTH)

    def forward(self, z: Tensor, stimulus: Tensor) -> Tensor:
        return 0.2 * torch.sigmoid(self.gate(stimulus)) * z


def main() -> None:
    torch.manual_seed(0)
    graph = iris()
    source, target = graph.x[graph.edge_index]
    graph.edge_attr = (source - target).norm(dim=1, keepdim=True)
    point = silva.SILVACortexLayer(
        4,
        WIDTH,
        state_network=[
            silva.silva_point_architecture("residual_mlp", dim=WIDTH, depth=1),
            silva.SILVAVariationalDropout(0.1),
        ],
        self_terms=silva.SelfInteraction(WIDTH),
        local_terms=[silva.GraphLocal(WIDTH), silva.GraphAttentionLocal(WIDTH, 2, edge_dim=1)],
        global_terms=[
            silva.MeanFieldGlobal(WIDTH),
            silva.GatedMeanFieldGlobal(WIDTH),
            silva.StaticChannelGlobal(WIDTH),
            silva.ChannelSelfAttentionGlobal(WIDTH),
            silva.MultiHeadChannelAttentionGlobal(WIDTH, heads=2),
        ],
        interaction_terms=StimulusGate(),
        output_network=nn.Linear(WIDTH, WIDTH),
        normalize=False,
        config=solver("anderson", alpha=0.8),
    )
    model = silva.SILVACortexNetwork([point], head=nn.Linear(WIDTH, 3))
    fit_nodes(model, graph)
    report(model, graph.model_kwargs(), "all-branches")


if __name__ == "__main__":
    main()
