"""The points of a long chain share their reruns, and each still gets its own figures."""

from unittest import mock

import pytest
import torch
from torch import nn
from torchdeq import get_deq

from silva_audit import audit
from silva_audit.capture.runner import Runner
from silva_audit.measure import tolerances
from silva_networks import SolverConfig, fixed_point

ONLY = {"ignore": ["gradient-mismatch", "path-dependent", "coupled-samples", "transient-growth"]}


@pytest.fixture(autouse=True)
def three_points_are_a_long_chain(monkeypatch):
    monkeypatch.setattr(tolerances, "SHORT_CHAIN", 2)


class Point(nn.Module):
    def __init__(self, steps, gain=0.5):
        super().__init__()
        self.steps, self.gain, self.body = steps, gain, nn.Linear(4, 4)

    def forward(self, x):
        return x + self.solve(lambda z: torch.tanh(self.gain * self.body(z) + x), 0 * x)

    def solve(self, f, z0):
        return fixed_point(f, z0, SolverConfig("picard", self.steps, 1e-12), batch_dims=1).z


class DEQPoint(Point):
    def __init__(self, steps):
        super().__init__(steps)
        self.deq = get_deq(f_solver="fixed_point_iter", f_max_iter=steps, f_tol=0.0)

    def solve(self, f, z0):
        return self.deq(f, z0, solver_kwargs={"f_max_iter": self.steps})[0][-1]


class LoopPoint(Point):
    def forward(self, x):
        z = 0 * x
        for _ in range(self.steps):
            z = torch.tanh(self.gain * self.body(z) + x)
        return x + z


class PaddedWhenLarge(LoopPoint):
    """A large batch takes one more round's operations first, which shifts their count."""

    def forward(self, x):
        if len(x) > 5:
            torch.tanh(self.gain * self.body(x) + x)
        return super().forward(x)


class Centre(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


def gap_with_budget(model, x, point, steps):
    own, before = model(x), point.steps
    point.steps = steps
    other = model(x)
    point.steps = before
    return ((own - other).norm() / max(own.norm(), other.norm())).item()


def counting(name):
    return mock.patch.object(Runner, name, autospec=True, side_effect=getattr(Runner, name))


@pytest.mark.parametrize(
    ("kind", "head", "is_stacked"),
    [
        (Point, nn.Identity, True),
        (DEQPoint, nn.Identity, True),
        (LoopPoint, nn.Identity, True),
        (Point, Centre, False),
        (PaddedWhenLarge, nn.Identity, False),
    ],
)
def test_each_point_has_the_figures_of_the_model_with_only_that_point_changed(
    kind, head, is_stacked
):
    torch.manual_seed(0)
    model, x = nn.Sequential(*(kind(5) for _ in range(3)), head()).eval(), torch.randn(5, 4)
    with counting("steered_output") as single_passes:
        report = audit(model, x, expect="fixed-depth", **ONLY)
    assert (single_passes.call_count <= 1) == is_stacked
    for point, module in zip(report.points, model, strict=False):
        assert {1, 5, 10, 20} <= set(point.depth.steps)
        real = [gap_with_budget(model, x, module, steps) for steps in point.depth.steps]
        assert point.depth.change == pytest.approx(real, rel=1e-2, abs=1e-6)


class Rising(Point):
    """Its state only grows, so a shallow copy of the batch never holds a stack's largest entry."""

    def forward(self, x):
        return self.solve(lambda z: 0.3 * z + x, 0 * x)


class OverLargest(nn.Module):
    def forward(self, x):
        return x / x.amax()


def test_rows_that_share_a_maximum_are_not_stacked():
    torch.manual_seed(0)
    model, x = nn.Sequential(*(Rising(20) for _ in range(3)), OverLargest()), torch.rand(5, 4)
    for point in audit(model.eval(), x, **ONLY).points:
        assert max(point.depth.change) < 1e-5  # A budget only scales the state.


class AboveTheMean(nn.Module):
    def forward(self, x):
        return (x - x.mean(0)).argmax(-1)


def test_labels_are_not_stacked():
    torch.manual_seed(0)
    model, x = nn.Sequential(*(Rising(20) for _ in range(3)), AboveTheMean()), torch.rand(5, 4)
    for point in audit(model.eval(), x + torch.arange(4.0), **ONLY).points:
        assert set(point.depth.agreement) == {1}  # A budget only scales the state.


@pytest.mark.parametrize("kind", [Point, LoopPoint])
def test_drift_is_blamed_on_the_one_point_that_stops_short(kind):
    torch.manual_seed(0)
    model = nn.Sequential(kind(30), Point(1, gain=1.0), kind(30), kind(5, gain=1.0)).eval()
    x = torch.randn(5, 4)
    report = audit(model, x, **ONLY)
    real = [gap_with_budget(model, x, module, 100) for module in model]
    assert real[1] > 1e-2
    assert [point.drift.own_change for point in report.points] == pytest.approx(real, abs=1e-5)


class Opposed(nn.Module):
    """Equal solves on a large offset, two of which the head magnifies and subtracts."""

    def forward(self, x):
        def solved():
            def f(z):
                return 1024 + 0.5 * (z - 1024) + x / 1024

            return fixed_point(f, 1024 + 0 * x, SolverConfig("picard", 1, 1e-12), batch_dims=1).z

        a, b, _ = solved(), solved(), solved()
        return x + 1024 * (a - b)


def test_changes_within_rounding_that_cancel_in_the_outputs_are_seen():
    torch.manual_seed(0)
    report = audit(Opposed(), 1 + torch.rand(5, 4) / 2, **ONLY)
    deepest = [point.depth.change[-1] for point in report.points]
    assert min(deepest[:2]) > 0.1
    assert deepest[2] == 0


def test_more_converged_points_take_hardly_more_passes():
    def passes(points):
        torch.manual_seed(0)
        model = nn.Sequential(*(Point(12, gain=0.1) for _ in range(points))).eval()
        with counting("steered_output") as single, counting("amended_output") as shared:
            audit(model, torch.randn(3, 4), **ONLY)
        return single.call_count + shared.call_count

    assert passes(12) <= passes(3) + 6
