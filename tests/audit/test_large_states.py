"""What an audit spares itself on a large state, and the faults that must not slip through that."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from silva_audit import Settings, audit, audit_fixed_point
from silva_audit.engine.plan import make_plan
from silva_networks import SolverConfig, fixed_point

from .reading import finding

WIDTH, ROWS = 10_240, 8
CONFIG = SolverConfig("picard", max_iter=30, tol=1e-5, stop_mode="relative")
STABILITY = {"select": ["unstable"], "effort": "quick"}


class Diagonal(nn.Module):
    """Its inputs are each sample's eigenvalues. Entries with a rate above 0.6 start at rest."""

    def rates(self, x):
        return x

    def forward(self, x):
        rates, push = self.rates(x), (x.abs() < 0.6).float()
        return fixed_point(lambda z: rates * z + push, torch.zeros_like(x), CONFIG, batch_dims=1).z


def rates(row=None, edge=0.0, top=0.0):
    """Rates up to 0.4. Those of one `row` crowd up to `edge`, and one of them is `top`."""
    x = 0.4 * torch.rand(ROWS, WIDTH)
    if row is not None:
        x[row] = torch.linspace(-edge, edge, WIDTH)
        x[row, 0] = top
    return x


def rows_of_each_pass(model):
    rows = []
    model.register_forward_pre_hook(lambda _, args: rows.append(len(args[0])))
    return rows


def test_only_a_thorough_audit_keeps_three_digits():
    x = rates()[:2]
    for effort, widest in (("quick", 0.061), ("thorough", 4.1e-4)):
        (point,) = audit(Diagonal(), x, select=["unstable"], effort=effort).points
        assert widest / 20 < max(point.damped_radius_error) <= widest
        for radius, error in zip(point.damped_radius, point.damped_radius_error, strict=True):
            assert abs(radius - 0.4) <= error + 1e-4
        assert point.jacobian_norm == pytest.approx(x.norm(dim=1).tolist(), rel=1e-2)


def test_one_unstable_sample_is_found_on_its_row_alone():
    model = Diagonal()
    passes = rows_of_each_pass(model)
    report = audit(model, rates(5, edge=0.98, top=1.002), **STABILITY)
    assert 1 in passes
    assert (report.verdict, finding(report, "unstable").samples) == ("fail", [5])
    assert report.points[0].damped_radius[5] == pytest.approx(1.002, abs=1e-3)


class StableAlone(Diagonal):
    """One entry's rate grows with the batch. The entry rests at zero, so f(z) does not show it."""

    def rates(self, x):
        return torch.where(x > 0.999, x * (1 if len(x) == ROWS else 0.5), x)


def test_a_sample_that_is_unstable_only_in_its_batch_still_fails():
    model = StableAlone()
    passes = rows_of_each_pass(model)
    report = audit(model, rates(5, edge=0.98, top=1.002), **STABILITY)
    assert 1 in passes
    assert (report.verdict, finding(report, "unstable").samples) == ("fail", [5])


class WithCache(nn.Module):
    """Keeps its inputs in a buffer of a fixed size, which autograd saves and each pass refills."""

    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(ROWS, WIDTH))

    def step(self, z):
        rates = self.cache[: len(z)]
        return rates * z + (rates.abs() < 0.6)

    def forward(self, x):
        self.cache[: len(x)] = x
        return fixed_point(self.step, torch.zeros_like(x), CONFIG, batch_dims=1).z


class Checkpointed(nn.Module):
    """Its backward pass calls the step again, which then reads the inputs of the latest pass."""

    def step(self, z):
        return self.rates * z + (self.rates.abs() < 0.6)

    def forward(self, x):
        self.rates, step = x, partial(checkpoint, self.step, use_reentrant=False)
        return fixed_point(step, torch.zeros_like(x), CONFIG, batch_dims=1).z


class Context:
    """Holds a model's inputs where no snapshot of its modules sees them."""


class WithContext(nn.Module):
    def __init__(self):
        super().__init__()
        self.context = Context()

    def step(self, z):
        return self.context.rates * z + (self.context.rates.abs() < 0.6)

    def forward(self, x):
        self.context.rates = x
        return fixed_point(self.step, torch.zeros_like(x), CONFIG, batch_dims=1).z


class WithCheckedContext(WithContext):
    def step(self, z):
        if z.shape != self.context.rates.shape:
            raise ValueError("the state does not fit the inputs")
        return super().step(z)


class ContextInSecondPoint(WithContext):
    """The passes on one row are made for the first point. The second is too small to need any."""

    def forward(self, x):
        return Diagonal().forward(x)[:, :64] + super().forward(x[:, 1:65])


@pytest.mark.parametrize("kind", [WithCache, Checkpointed, WithCheckedContext])
def test_a_row_is_not_measured_by_what_the_batch_left_in_the_model(kind):
    # With so little memory, each row is searched by itself from the start.
    report = audit(kind(), rates(5, edge=0.5, top=1.002), memory_mib=4, **STABILITY)
    assert (report.verdict, finding(report, "unstable").samples) == ("fail", [5])
    assert report.points[0].damped_radius[5] == pytest.approx(1.002, abs=1e-3)


@pytest.mark.parametrize("kind", [WithContext, ContextInSecondPoint])
def test_a_pass_on_one_row_does_not_change_what_is_measured_next(kind):
    model = kind()
    passes = rows_of_each_pass(model)
    report = audit(model, rates(5, edge=0.5, top=0.9), effort="quick", memory_mib=4)
    assert 1 in passes
    assert report.verdict == "pass"
    for point in report.points:
        assert not point.unmeasured
        assert max(point.local_distance) < 1e-3


@pytest.mark.parametrize(
    ("settings", "subset"),
    [({}, 8), ({"subset": 3}, 3), ({"strict": True}, 16), ({"effort": "quick"}, None)],
)
def test_the_subset_goes_by_the_work_and_the_report_states_it(settings, subset):
    x = 0.4 * torch.rand(16, WIDTH)
    x[11, 0] = 0.5
    report = audit(Diagonal(), x, select=["path-dependent"], **settings)
    assert report.provenance.subset == subset
    if subset:
        assert len(report.points[0].restarts.samples) == subset
        assert 11 in report.points[0].restarts.samples


def test_no_rule_that_can_fail_rests_on_the_subset():
    plan = make_plan(Settings())
    needs = {name for rule in plan.rules.values() if rule.severity == "fail" for name in rule.needs}
    assert {each.cost for each in plan.with_dependencies(needs)} == {"every-sample"}


def test_unstable_samples_outside_the_subset_fail():
    x = rates()
    x[:5, 0] = torch.tensor([1.5, 1.4, 1.3, 1.2, 1.005])
    report = audit(Diagonal(), x, select=["unstable", "transient-growth"], subset=2)
    assert report.points[0].growth.samples == [0, 1]
    assert sorted(finding(report, "unstable").samples) == [0, 1, 2, 3, 4]


def test_rounding_in_many_entries_does_not_keep_the_finishing_solve_going():
    layer, calls = nn.Linear(32, 32), []
    x = torch.randn(4, 1000, 32)

    def f(z):
        calls.append(len(z))
        return torch.tanh(layer(z) + x)

    config = SolverConfig("picard", max_iter=50, tol=5e-7, stop_mode="relative")
    report = audit_fixed_point(f, torch.zeros_like(x), config, effort="quick")
    assert report.verdict == "pass"
    assert len(calls) < 200
