"""Checks that stop once their answer is known, and the faults that must not slip through that."""

import pytest
import torch
from torch import nn

from silva_audit import audit, audit_fixed_point
from silva_audit.measure import tolerances as tol
from silva_audit.measure.coupling import pushed_sets
from silva_audit.measure.probe import Probe
from silva_networks import SolverConfig, fixed_point
from tests import oracle

from .reading import finding

WIDTH, ROWS = 10_240, 8
CONFIG = SolverConfig("picard", max_iter=60, tol=1e-5, stop_mode="relative")


def judged(rule, f, z0, config=CONFIG):
    report = audit_fixed_point(f, z0, config, select=[rule])
    return finding(report, rule), report.points[0]


def with_a_norm(f):
    """The same map, with an operation in its graph that makes secants the quicker way to J v."""
    return lambda z: f(z) + 0 * nn.functional.layer_norm(z, z.shape[-1:])


@pytest.mark.parametrize(("count", "sets"), [(2, 2), (3, 3), (7, 5), (20, 6), (21, 7), (256, 11)])
def test_each_sample_is_pushed_while_any_other_is_left_alone(count, sets):
    pushed = pushed_sets(count).float()
    times = pushed.T @ (1 - pushed)
    assert len(pushed) == sets
    assert torch.equal(times == 0, torch.eye(count, dtype=torch.bool))


@pytest.mark.parametrize(("share", "status"), [(0.0, "pass"), (0.005, "fail")])
def test_a_slightly_wrong_derivative_of_a_smooth_map_is_found(share, status):
    x = torch.randn(4, 64)

    def f(z):
        return torch.tanh(0.8 * torch.lerp(z, z.detach(), share) + 0.2 * x)

    assert judged("wrong-jacobian", f, torch.zeros_like(x))[0].status == status


class Kinked(nn.Module):
    """Each entry with a gain rests on the kink of a ReLU. `alone` scales that in other batches."""

    def __init__(self, alone=1.0):
        super().__init__()
        self.alone = alone

    def forward(self, gains):
        slopes = gains * (1 if len(gains) == ROWS else self.alone)
        push, start = (gains == 0).float(), torch.zeros_like(gains)
        return fixed_point(lambda z: slopes * z.relu() + push, start, CONFIG, batch_dims=1).z


@pytest.mark.parametrize(
    ("gain", "alone", "failed"), [(0.5, 1.0, []), (1.5, 1.0, [5]), (1.5, 0.3, [5])]
)
def test_a_kink_in_one_row_is_followed_on_that_row_as_it_is_in_the_batch(gain, alone, failed):
    model, gains, rows = Kinked(alone), torch.zeros(ROWS, WIDTH), []
    gains[5, :20] = gain
    model.register_forward_pre_hook(lambda _, args: rows.append(len(args[0])))
    report = audit(model, gains, select=["unstable"], effort="quick")
    assert 1 in rows
    assert finding(report, "unstable").samples == failed
    assert report.verdict == ("fail" if failed else "pass")


@pytest.mark.parametrize(
    ("activation", "offset", "scale"),
    [(torch.tanh, 0, 1), (torch.relu, 0, 1), (torch.tanh, 10, 0.005)],
    ids=["smooth", "kinked", "bent within a step"],
)
def test_the_distance_of_a_large_sample(activation, offset, scale):
    weight, x = 0.8 * nn.init.orthogonal_(torch.empty(32, 32)), 0.3 * torch.randn(2, 320, 32)

    def f(z):
        return offset + scale * activation((z - offset) / scale @ weight.to(z) + x.to(z))

    start, config = torch.full_like(x, offset), SolverConfig("picard", max_iter=10, tol=1e-12)
    z = fixed_point(f, start, config).z.double()
    expected = (z - oracle.settle(f, z)).flatten(1).norm(dim=1) / z.flatten(1).norm(dim=1)
    _, point = judged("not-converged", with_a_norm(f), start, config)
    assert point.distance == pytest.approx(expected.tolist(), rel=0.05)


def test_a_residual_that_grows_along_a_chain_is_far_in_a_large_sample():
    """Each of 24 entries takes 1.6 times the one before. Only the first has a residual."""
    links = torch.zeros(1, WIDTH)
    links[:, 1:24] = 1.6
    start = torch.ones(1, WIDTH)
    start[:, :24] += 1e-4 * 1.6 ** torch.arange(24)
    config = SolverConfig("picard", tol=1e-3, stop_mode="relative")
    found, point = judged(
        "far-from-equilibrium", with_a_norm(lambda z: 1 + links * (z.roll(1) - 1)), start, config
    )
    assert found.status == "fail"
    assert point.distance == pytest.approx([float((start - 1).norm() / start.norm())], rel=0.02)


def test_even_stairs_that_every_second_difference_misses_are_jumps(monkeypatch):
    """The points of the first halving lie two steps apart, each in the middle of a step."""
    monkeypatch.setattr(Probe, "noise", lambda probe: torch.ones_like(probe.z))
    step = tol.JUMP_REACH / 4

    def f(z):
        return 1 + 0.5 * step * ((z - 1) / step).round()

    found, point = judged("discontinuous-transition", f, torch.ones(1, 2))
    assert found.status == "warn"
    assert point.jumps.size == pytest.approx([0.5 * step], rel=1e-2)


@pytest.mark.parametrize("resting", [0.0, 100.0], ids=["from zero", "on an offset"])
@pytest.mark.parametrize(("gain", "status"), [(2.0, "warn"), (0.5, "pass")])
def test_a_tiny_latch_that_moves_the_rest_only_later_is_another_fixed_point(resting, gain, status):
    """Entry 0 may stick at -1. Entry 1 then creeps up by 20, and past 15 it shifts all others."""

    def f(z):
        latch, level, rest = z[:, :1], z[:, 1:2], z[:, 2:]
        flipped = 20 * (-2 * latch).clamp(0, 1) * (gain > 1)
        raised = (level - resting).clamp(0, 20) * (level - resting < 21)
        shift = 10 * (level - resting - 15).clamp(0, 1) * (latch < 0)
        following = torch.tanh(gain * latch), resting + 0.9 * raised + 0.1 * flipped
        return torch.cat((*following, 0.01 * rest + 100 + shift), 1)

    start = torch.cat((torch.tensor([[1.0, resting]]), torch.zeros(1, WIDTH)), 1)
    assert judged("path-dependent", f, start)[0].status == status


def test_the_growth_along_a_few_entries_of_a_large_sample():
    rates = 0.5 * torch.rand(1, WIDTH)
    links = torch.zeros(1, WIDTH)
    links[:, 1:17] = 1.2
    found, point = judged(
        "transient-growth",
        lambda z: 1 + torch.where(links > 0, links * z.roll(1), rates * z * (links.roll(-1) == 0)),
        torch.zeros(1, WIDTH),
    )
    assert found.status == "warn"
    assert point.growth.singular_value == pytest.approx([1.2], rel=0.02)
    assert point.growth.peak == pytest.approx([1.2**16], rel=0.02)


def test_a_slow_mode_that_a_secant_would_take_for_a_quicker_one_is_far():
    """The slope is 0.95 near the fixed point, and 0.88 over the length of a secant's step."""
    start = torch.full((1, WIDTH), 1.015)

    def f(z):
        return 1 + 0.95 * (z - 1) + 0.07 * (1.015 - 1e-4 - z).clamp(0, 2e-3)

    found, point = judged(
        "far-from-equilibrium",
        with_a_norm(f),
        start,
        SolverConfig("picard", tol=1e-3, stop_mode="relative"),
    )
    assert found.status == "fail"
    assert point.distance == pytest.approx([0.015 / 1.015], rel=0.02)
