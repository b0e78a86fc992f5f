"""The coarse search of large samples: its bars, its cost, and what must not slip through it."""

import math

import pytest
import torch

from silva_networks.krylov import Gauge, extents
from silva_networks.samples import Leading

WIDTH = 10_240
EPS = torch.finfo().eps


def disc(radius, *outer):
    """Eigenvalues that fill a disc, each standing for its conjugate too, and some beside it."""
    count = WIDTH // 2
    values = torch.polar(radius * torch.rand(count).sqrt(), math.pi * torch.rand(count))
    values[: len(outer)] = torch.tensor(outer, dtype=values.dtype)
    return values


def rotation(values):
    """The real map of rows that has these complex eigenvalues, (samples, pairs)."""
    return lambda z: torch.view_as_real(
        torch.view_as_complex(z.view(len(z), -1, 2)) * values
    ).flatten(1)


class Searched:
    """A coarse search of a map of rows, with every state that the map was applied to."""

    def __init__(self, linear, like, gauges=None, **options):
        self.states = []

        def product(z):
            self.states.append(z.clone())
            return linear(z)

        options = {"precision": EPS, "coarse": True} | options
        self.found = extents(product, like, Leading(like.shape, 1), gauges or [Gauge()], **options)
        self.value, self.error = self.found.value, self.found.error


def of_values(*samples, **options):
    return Searched(rotation(torch.stack(samples)), torch.zeros(len(samples), WIDTH), **options)


@pytest.mark.parametrize("alpha", [1.0, 0.5])
def test_the_bar_covers_and_is_a_tenth_of_the_margin(alpha):
    samples = disc(0.02), disc(0.35), disc(0.7), disc(0.8, 0.995j), disc(0.8, 1.004), disc(1.6)
    gauges = [Gauge(1.0)] if alpha == 1 else [Gauge(alpha), Gauge(1.0, limit=math.inf)]
    found = of_values(*samples, gauges=gauges)
    truth = torch.stack([gauge(torch.stack(samples)).amax(1) for gauge in gauges])
    assert ((found.value - truth).abs() <= found.error).all()
    assert (found.error <= (0.1 * (found.value - 1).abs()).clamp(min=1.01e-3)).all()
    assert found.found.converged.all()


def test_a_radius_far_from_the_limit_takes_few_products():
    assert len(of_values(disc(0.35), detail=1).states) <= 130


def test_a_lower_limit_and_1_both_narrow_the_bar():
    for limit, top in ((0.5, 0.49), (2.0, 0.99)):
        found = of_values(disc(0.8 * top, top), gauges=[Gauge(limit=limit)])
        assert abs(found.value.item() - top) <= found.error.item() <= 1.05e-3


def test_a_small_sample_keeps_its_precision():
    values = disc(0.35)[:1000]
    assert Searched(rotation(values), torch.zeros(1, 2000)).error.item() <= 3.6e-4


@pytest.mark.parametrize("alpha", [1.0, 0.5])
@pytest.mark.parametrize("edge", [0.0, 0.3, 0.9])
def test_an_unstable_mode_that_the_start_hardly_touches_is_found(edge, alpha):
    """All else is settled after a few products, and the start's weight is one in ten thousand."""
    like = torch.zeros(1, WIDTH)
    weights = Searched(torch.zeros_like, like).states[0][0].abs() * WIDTH**0.5
    rates = torch.linspace(-edge, edge, WIDTH) * 0.8
    rates[weights.argmax()], rates[weights.argmin()] = edge, 1.002
    assert weights.min() < 1e-3
    found = Searched(lambda z: rates * z, like, [Gauge(alpha)])
    assert found.value.item() - found.error.item() > 1


@pytest.mark.parametrize(("rate", "gain"), [(0.5, 1.0), (0.9, 0.3), (1.01, 1.0), (0.0, 1.5)])
def test_a_map_far_from_normal_gets_no_wrong_verdict(rate, gain):
    """Chains of four, each link of which feeds the next. Disturbances grow whatever the rate."""
    chain = torch.diag(rate * torch.tensor([1, 0.8, 0.6, 0.4])) + gain * torch.ones(3).diag(1)
    found = Searched(lambda z: (z.view(1, -1, 4) @ chain).flatten(1), torch.zeros(1, WIDTH))
    value, error = found.value.item(), found.error.item()
    assert abs(value - rate) <= error < abs(value - 1)


def test_a_power_that_overflows_gives_way_to_the_map_itself():
    found = of_values(disc(1e14, 2e14))
    assert found.value.item() == pytest.approx(2e14, rel=found.error.item() / 2e14)


def test_the_eigenvalues_are_the_maps_and_not_its_powers():
    found = of_values(disc(0.3, -0.8, 0.7j), detail=1)
    values, residuals = found.found.eigenvalues[0]
    for true in (-0.8, 0.7j):
        nearest = (values - true).abs().nan_to_num(math.inf).argmin()
        assert abs(values[nearest] - true) < 1e-3
        assert residuals[nearest] < 1e-2


def test_a_map_with_one_eigenvalue_shows_no_other():
    found = Searched(lambda z: 0.5 * z, torch.zeros(1, WIDTH), detail=1)
    values, residuals = found.found.eigenvalues[0]
    shown = values[residuals < 1e-2].tolist()
    assert shown
    assert shown == pytest.approx([0.5] * len(shown))


@pytest.mark.parametrize("rtol", [1e-3, 2e-2, 0.3])
def test_a_bar_that_a_power_accepts_is_accepted_at_its_root(rtol):
    """Otherwise the matrix is formed after all, at the cost of a product for each element."""
    power = torch.tensor(0.8**5)
    assert (power - Gauge(rtol=rtol).powered(5).tolerance(power)) ** 0.2 >= 0.8 * (1 - rtol)


@pytest.mark.parametrize("memory", [2**30, 2**23])
def test_stragglers_and_groups_run_alone(memory):
    values = torch.stack([disc(0.1 + k / 100) for k in range(7)] + [disc(0.85)]).roll(3, 0)
    asked = []

    def alone(rows):
        asked.append(rows.tolist())
        return rotation(values[rows])

    found = of_values(*values, alone=alone, memory=memory, parts=None)
    assert ((found.value[0] - values.abs().amax(1)).abs() <= found.error[0]).all()
    assert asked == ([[2]] if memory == 2**30 else [[0, 1, 2], [3, 4, 5], [6, 7]])
    assert len(found.states) <= (122 if memory == 2**30 else 0)
