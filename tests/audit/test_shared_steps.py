"""Measurements that follow one path share its steps, and get the figures that real runs give."""

from unittest import mock

import pytest
import torch
from torch import nn

from silva_audit import audit
from silva_audit.capture.runner import Runner
from silva_audit.measure import radii
from silva_audit.measure.steps import Steps
from silva_networks import SILVACortexLayer, SolverConfig, fixed_point


class Loop(nn.Module):
    def __init__(self, gain, steps):
        super().__init__()
        self.gain, self.steps = gain, steps

    def step(self, z, x):
        return torch.tanh(self.gain * z.roll(1, 1) + x)

    def forward(self, x):
        z = torch.zeros_like(x)
        for _ in range(self.steps):
            z = self.step(z, x)
        return z


class SlowToLeave(Loop):
    """One entry starts next to an unstable point, and is still within rounding of it at first."""

    def step(self, z, x):
        leaving = torch.tanh(1.5 * z[:, :1] + 1e-16)
        return torch.cat((leaving, super().step(z[:, 1:], x[:, 1:])), 1)


def changes_by_real_runs(model, x, depths):
    own, changes = model(x), []
    for model.steps in depths:
        other = model(x)
        changes.append(((own - other).norm() / max(own.norm(), other.norm())).item())
    return changes


@pytest.mark.parametrize("model", [Loop(0.7, 16), Loop(0.2, 25), SlowToLeave(0.2, 25)])
def test_the_depth_curve_is_that_of_real_runs(model):
    torch.manual_seed(0)
    x = torch.randn(4, 6)
    depth = audit(model, x).points[0].depth
    real = changes_by_real_runs(model, x, depth.steps)
    assert depth.change == pytest.approx(real, rel=1e-3, abs=1e-6)
    assert (real[-1] > 0.1) == isinstance(model, SlowToLeave)


class Solved(Loop):
    """Our solver, and a head that is given its state and the last result of f."""

    def __init__(self, head):
        super().__init__(0.7, 4)
        self.head = head

    def forward(self, x):
        results = []

        def f(z):
            results[:] = [self.step(z, x)]
            return results[0]

        config = SolverConfig("picard", self.steps, 1e-12)
        z = fixed_point(f, torch.zeros_like(x), config, batch_dims=1).z
        return self.head(z, results[0])


@pytest.mark.parametrize(
    ("head", "is_replayed"),
    [
        (lambda z, last: 2 * z, True),
        (lambda z, last: z - 3 * last, True),
        (lambda z, last: z + torch.tensor(z.tolist()) ** 2, False),
    ],
)
def test_what_follows_an_adapters_solve_is_replayed_if_that_gives_the_real_outputs(
    head, is_replayed
):
    torch.manual_seed(0)
    model, x = Solved(head), torch.randn(4, 6)
    with mock.patch.object(Runner, "_steered", autospec=True, side_effect=Runner._steered) as run:
        depth = audit(model, x, expect="fixed-depth").points[0].depth
    assert (run.call_count == 1) == is_replayed
    assert depth.change == pytest.approx(changes_by_real_runs(model, x, depth.steps), abs=1e-6)


def test_a_step_is_computed_once_unless_it_was_overwritten():
    f = mock.Mock(side_effect=lambda z: z / 2 + 1)
    steps, z = Steps(f, memory=2**10), torch.ones(3)
    assert steps(z) is steps(z.clone())
    assert f.call_count == 1
    steps(z).zero_()
    assert steps(z).tolist() == [1.5] * 3
    z.copy_(torch.tensor([3.0, 0.0, 0.0]))
    assert steps(z).tolist() == [2.5, 1, 1]


def test_steps_beyond_the_memory_are_not_kept():
    f = mock.Mock(side_effect=lambda z: z + 1)
    steps, start = Steps(f, memory=4 * 12), torch.zeros(3)
    for _ in range(2):
        z = start
        for _ in range(5):
            z = steps(z)
    assert f.call_count == 5 + 2


def stopped_short(gain, **config):
    torch.manual_seed(0)
    body = nn.Linear(6, 6, bias=False)
    body.weight.data = gain * torch.eye(6).roll(1, 0)
    solver = SolverConfig("picard", **config)
    return SILVACortexLayer(6, 6, state_network=body, normalize=False, config=solver).eval()


@pytest.mark.parametrize(("max_radius", "searches"), [(1.0, 2), (0.82, 3)])
def test_a_longer_run_takes_the_radii_of_its_fixed_point_if_they_are_clear(max_radius, searches):
    model = stopped_short(0.8, max_iter=5, tol=1e-6)
    model.input_encoder.bias.data.zero_()
    x = 0.01 * torch.randn(4, 6)
    with mock.patch.object(radii, "_radii", side_effect=radii._radii) as searched:
        advice = audit(model, x, max_radius=max_radius).points[0].advice
    assert searched.call_count == searches
    model.config = SolverConfig("picard", max_iter=advice.max_iter, tol=1e-6)
    again = audit(model, x, effort="quick", max_radius=max_radius)
    assert again.verdict == "pass"
    assert advice.damped_radius == pytest.approx(max(again.points[0].damped_radius), abs=2e-3)


def test_a_trial_takes_no_more_iterations_than_its_budget():
    model = stopped_short(0.8, max_iter=25, tol=1e-7)
    model.input_encoder.bias.data.zero_()
    (trial,) = audit(model, 0.01 * torch.randn(4, 6)).points[0].trials
    assert trial.iterations == 40  # The first round budget with 0.8^budget below 1e-3.
