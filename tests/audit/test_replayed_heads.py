"""What follows the last solve is replayed only where that gives what a real pass would."""

import pytest
import torch
from torch import nn

from silva_audit import audit
from silva_networks import SolverConfig, fixed_point


class Headed(nn.Module):
    """A state that creeps from 0 to 10 x, by a solver of ours or by a loop."""

    def __init__(self, head, is_a_loop):
        super().__init__()
        self.head, self.is_a_loop, self.steps = head, is_a_loop, 6

    def forward(self, x):
        z = torch.zeros_like(x)
        if not self.is_a_loop:
            config = SolverConfig("picard", self.steps, 1e-12, alpha=1.0)
            return self.head(fixed_point(lambda z: 0.9 * z + x, z, config).z)
        for _ in range(self.steps):
            z = 0.9 * z + x
        return self.head(z)


def sampled(z):
    return z + torch.randn_like(z)


def routed_by_a_list(z):
    return z * torch.tensor([[-1.0 if size > 7 else 1.0] for size in z.mean(1).tolist()])


def routed_by_numpy(z):
    return -z if z.detach().numpy().mean() > 7 else z.clone()


@pytest.mark.parametrize("is_a_loop", [False, True])
@pytest.mark.parametrize("head", [routed_by_a_list, routed_by_numpy])
def test_a_choice_that_is_made_outside_torch_is_made_anew(head, is_a_loop):
    torch.manual_seed(0)
    model, x = Headed(head, is_a_loop), 1 + torch.rand(4, 3) / 10
    depth = audit(model, x, expect="fixed-depth", select=["overthinking"]).points[0].depth
    own = model(x)
    model.steps = depth.steps[-1]
    deepest = model(x)
    assert (deepest < 0).all()
    assert depth.change[-1] == pytest.approx(((own - deepest).norm() / deepest.norm()).item())


@pytest.mark.parametrize("is_a_loop", [False, True])
def test_a_head_that_samples_draws_the_same_numbers_for_every_state(is_a_loop):
    torch.manual_seed(0)
    model = Headed(sampled, is_a_loop)
    model.steps = 80
    report = audit(model, torch.rand(4, 3), select=["output-drift", "overthinking"])
    assert report.points[0].drift.own_change < 1e-3
    assert report.points[0].depth.change[-1] < 1e-3
