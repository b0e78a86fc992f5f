"""Models that return each state, or their outputs, in memory that they have used before."""

import pytest
import torch
from torch import nn
from torchdeq import get_deq

from silva_audit import audit, mark
from silva_networks import SolverConfig, fixed_point
from tests.zoo.auditing import tripped


def looped(f, z, steps):
    for _ in range(steps):
        z = f(z)
    return z


def marked(f, z0, steps):
    z = looped(f, z0, steps)
    mark(f, z0, z)
    return z


def by_fixed_point(f, z, steps):
    return fixed_point(f, z, SolverConfig("picard", alpha=1.0, max_iter=steps), batch_dims=1).z


class Model(nn.Module):
    """z = slope z + x, whose radius is the slope."""

    def __init__(self, solve, slope, steps=30):
        super().__init__()
        self.solve, self.slope, self.steps = solve, nn.Parameter(torch.tensor(slope)), steps
        if solve is None:
            self.deq = get_deq(f_solver="fixed_point_iter", f_max_iter=steps, f_tol=1e-6)

    def forward(self, x):
        buffer, z0 = torch.empty_like(x), torch.zeros_like(x)

        def f(z):
            return buffer.detach().copy_(self.slope * z + x)

        return self.solve(f, z0, self.steps) if self.solve else self.deq(f, z0)[0][-1]


SOLVES = [looped, marked, by_fixed_point, None]


@pytest.mark.parametrize("solve", SOLVES)
def test_a_healthy_transition_with_a_buffer_passes_with_its_radius(solve):
    report = audit(Model(solve, 0.5).eval(), torch.randn(3, 4))
    assert report.verdict == "pass"
    assert "output-drift" not in tripped(report, "warn")
    assert report.points[0].radius == pytest.approx([0.5] * 3, abs=1e-3)


@pytest.mark.parametrize("solve", SOLVES)
def test_one_that_stops_short_fails(solve):
    report = audit(Model(solve, 0.95).eval(), torch.randn(3, 4), effort="quick")
    assert "not-converged" in tripped(report, "fail")


@pytest.mark.parametrize("solve", [looped, by_fixed_point])
@pytest.mark.parametrize("slope, drifts", [(0.5, False), (0.95, True)])
def test_outputs_in_a_lasting_buffer_are_compared_with_what_they_were(solve, slope, drifts):
    output = torch.empty(3, 4)

    class Overwriting(Model):
        def forward(self, x):
            z = self.solve(lambda z: self.slope * z + x, torch.zeros_like(x), self.steps)
            return output[: len(x)].detach().copy_(z)

    report = audit(Overwriting(solve, slope).eval(), torch.randn(3, 4))
    assert ("output-drift" in tripped(report, "warn")) == drifts
