"""Audits of causal models, whose radius is that of the tap that reads the same position."""

import pytest
import torch
from torch import nn
from torch.nn.functional import conv1d, pad

from silva_audit import audit, audit_fixed_point, watch
from silva_networks import ConvergenceWarning, SolverConfig, fixed_point
from tests.zoo.travelling import advection, causal_convolution


class Causal(nn.Module):
    """A causal convolution in a loop, whose state may have a second part."""

    def __init__(self, channels, has_two_parts):
        super().__init__()
        self.kernel = nn.Parameter(0.6 * torch.randn(channels, channels, 3) / (3 * channels) ** 0.5)
        self.has_two_parts = has_two_parts

    def forward(self, x):
        z, echo = torch.zeros_like(x), torch.zeros_like(x[:, :2])
        for _ in range(30):
            if self.has_two_parts:
                echo = 0.1 * echo + z[:, :2]
            z = torch.tanh(conv1d(pad(z, (2, 0)), self.kernel) + x)
        return z, echo


@pytest.mark.parametrize("has_two_parts", [False, True])
@pytest.mark.parametrize(("channels", "length", "widest"), [(8, 20, 1e-3), (32, 320, 0.3)])
def test_the_bar_covers_the_true_radius(channels, length, widest, has_two_parts):
    model, x = Causal(channels, has_two_parts), 0.5 * torch.randn(2, channels, length)
    blocks = (1 - model(x)[0] ** 2).mT[..., None] * model.kernel[:, :, -1]
    truth = torch.linalg.eigvals(blocks.double()).abs().amax((1, 2))
    report = audit(model, x, select=["unstable"], effort="quick")
    (point,) = report.points
    errors = torch.tensor(point.damped_radius_error)
    assert report.verdict == "pass"
    assert ((torch.tensor(point.damped_radius) - truth).abs() <= errors + 1e-5).all()
    assert errors.max() <= widest


class Affine(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.linear = linear

    def forward(self, x):
        return fixed_point(lambda z: self.linear(z) + x, x, SolverConfig(), batch_dims=1).z


def test_the_rates_at_which_disturbances_fade_are_not_plotted_as_eigenvalues():
    model, x = Affine(advection(100, 0.3, 0.3, 0)[0]), torch.randn(1, 12, 100)
    (point,) = audit(model, x, select=["unstable"], effort="quick").points
    assert abs(point.damped_radius[0] - 0.3) <= point.damped_radius_error[0]
    assert not [real for each in point.eigenvalues for real in each.real if abs(real - 0.3) > 0.01]


@pytest.mark.parametrize("radius", [0.9, 1.02])
def test_watching_gives_no_verdict_where_drift_leaves_it_open(radius):
    linear, eigenvalues = causal_convolution(8, 150, 2)
    scale = radius / eigenvalues.abs().max().item()
    model = Affine(lambda z: scale * linear(z))
    with pytest.warns(ConvergenceWarning, match="straddles"), watch(model) as monitor:
        model(torch.zeros(1, 8, 150))
    assert list(monitor.frame.verdict) == ["inconclusive"]


@pytest.mark.parametrize(("stays", "is_undampable"), [(0.3, False), (1.2, True)])
def test_only_a_true_eigenvalue_rules_out_damping(stays, is_undampable):
    """Disturbances grow as they travel in both maps, but the eigenvalues are `stays` or 0.3."""
    rates = torch.full((8, 200), 0.3)
    rates[3, 100] = stays
    x = torch.randn(1, 8, 200)

    def f(z):
        return x + rates * (z - x) + 0.8 * pad(z - x, (1, -1))

    report = audit_fixed_point(f, x, SolverConfig(max_iter=5), batch_dims=1, select=["unstable"])
    assert report.verdict == ("fail" if is_undampable else "inconclusive")
    assert ("No damping can help" in report.points[0].no_advice) == is_undampable
