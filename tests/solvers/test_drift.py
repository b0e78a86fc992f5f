"""Error bars where disturbances travel one way, and the ceiling where no search settles."""

import math

import pytest
import torch
from torch.nn.functional import conv1d, pad

from silva_networks import spectrum
from silva_networks.krylov import Gauge, extents
from silva_networks.krylov.dense import without_one_way_links
from silva_networks.krylov.eigen import random_rows
from silva_networks.krylov.powers import ceiling
from silva_networks.samples import Grouped, Leading
from tests.zoo.travelling import advection, causal_convolution

EPS = torch.finfo().eps


def coarsely(linear, shape, *gauges, samples=None, **options):
    like, options = torch.zeros(shape), {"precision": EPS, "coarse": True} | options
    found = extents(linear, like, samples or Leading(like.shape, 1), gauges or [Gauge()], **options)
    return found.value.squeeze(), found.error.squeeze()


@pytest.mark.parametrize("gauges", [[Gauge()], [Gauge(0.5), Gauge()], [Gauge(None)]])
@pytest.mark.parametrize("taps", [2, 3])
def test_the_bar_of_a_causal_convolution_covers_the_radius_of_its_own_tap(taps, gauges):
    linear, eigenvalues = causal_convolution(32, 320, taps)
    value, error = coarsely(lambda z: 0.5 * linear(z), (1, 32, 320), *gauges)
    truth = torch.stack([gauge(0.5 * eigenvalues).max() for gauge in gauges]).squeeze()
    assert ((value - truth).abs() <= error).all()
    assert (value + error < 1).all()
    assert (error < 0.25).all()


@pytest.mark.parametrize("shares", [(0.2, 0.6, 0), (0.2, 0, 0.6), (0, 0.6, 0.1), (0.1, 0.4, 0.1)])
@pytest.mark.parametrize("length", [20, 100])
def test_the_bar_of_an_advection_covers(length, shares):
    linear, eigenvalues = advection(length, *shares)
    value, error = coarsely(linear, (1, 10_400 // length, length))
    assert abs(value - eigenvalues.abs().max()) <= error < 1 - value


def test_spectrum_covers_too():
    linear, eigenvalues = causal_convolution(8, 300, 2)
    found = spectrum(lambda z: 0.5 * linear(z), torch.zeros(1, 8, 300))
    assert abs(found.radius - 0.5 * eigenvalues.abs().max()) <= found.error < 0.2
    assert not found.converged


@pytest.mark.parametrize("gauge", [Gauge(), Gauge(0.5), Gauge(None)])
def test_a_small_causal_map_gets_its_exact_eigenvalues(gauge):
    kernel = torch.randn(3, 3, 2)
    like, blocks = torch.zeros(1, 3, 20), torch.linalg.eigvals(kernel[:, :, -1].double())

    def linear(z):
        return conv1d(pad(z, (1, 0)), kernel)

    found = extents(linear, like, Leading(like.shape, 1), [gauge], precision=EPS, detail=1)
    assert found.converged.all()
    assert abs(found.value - gauge(blocks).max()) <= found.error
    assert (found.eigenvalues[0][0][:, None] - blocks).abs().amin(1).max() < 1e-4


def test_a_link_that_returns_by_a_long_way_is_kept():
    ring = torch.eye(37).roll(1, 0)
    matrix = torch.block_diag(ring, torch.ones(2, 2))
    assert without_one_way_links(
        matrix.index_put((torch.tensor(3), torch.tensor(38)), torch.tensor(5.0))[None]
    )[0].equal(matrix)


def test_a_growing_disturbance_that_leaves_is_not_called_unstable():
    linear, eigenvalues = causal_convolution(32, 320, 4)
    scale = 0.8 / eigenvalues.abs().max().item()
    blind = coarsely(lambda z: scale * linear(z), (1, 32, 320), parts=None)
    assert blind[0] - blind[1] > 1
    value, error = coarsely(lambda z: scale * linear(z), (1, 32, 320))
    assert abs(value - 0.8) <= error


@pytest.mark.parametrize("gain", [0.6, 0.9])
def test_one_that_comes_round_again_keeps_its_narrow_bar(gain):
    value, error = coarsely(lambda z: 0.2 * z + gain * z.roll(1, -1), (1, 104, 100))
    assert abs(value - (0.2 + gain)) <= error <= 0.1 * abs(value - 1)


def test_an_unstable_place_in_a_stream_is_found_unstable():
    stays = torch.full((104, 100), 0.2).index_put_(
        (torch.tensor(3), torch.tensor(50)), torch.tensor(1.2)
    )
    value, error = coarsely(lambda z: stays * z + 0.6 * pad(z, (1, -1)), (1, 104, 100))
    assert abs(value - 1.2) <= error < 0.2


@pytest.mark.parametrize(("length", "radius"), [(25, 1.2), (200, 0.8)])
def test_a_lone_eigenvalue_of_causal_attention_is_not_taken_for_drift(length, radius):
    """The first position attends only to itself, and feeds all the others."""
    weights = torch.ones(length, length).tril()
    weights /= weights.sum(1, keepdim=True)
    like = torch.zeros(1, length, 64)
    value, error = coarsely(lambda z: radius * weights @ z, like.shape, Gauge(rtol=0.01))
    assert abs(value - radius) <= error < 0.03


def test_a_longer_bar_does_not_take_an_unstable_radius_below_one():
    linear, eigenvalues = causal_convolution(8, 150, 2)
    scale = 1.02 / eigenvalues.abs().max().item()
    found = spectrum(lambda z: scale * linear(z), torch.zeros(1, 8, 150))
    assert found.radius - found.error <= 1.02 and found.radius > 1


def test_only_the_sample_that_drifts_gets_a_longer_bar():
    linear, _ = advection(100, 0.2, 0.5, 0)
    value, error = coarsely(lambda z: torch.stack((linear(z[0]), 0.7 * z[1])), (2, 104, 100))
    assert abs(value[0] - 0.2) <= error[0]
    assert abs(value[1] - 0.7) <= error[1] < 0.03


def test_drift_is_found_in_the_parts_of_a_flat_state():
    linear, _ = advection(100, 0.2, 0.5, 0)
    mixing = torch.linalg.qr(torch.randn(104, 104))[0]

    def parts(state):
        return state[:, :7], state[:, 7:].view(1, 104, 100)

    def flat(z):
        still, moving = parts(z)
        return torch.cat((0.1 * still, (mixing @ linear(moving)).flatten(1)), dim=1)

    value, error = coarsely(flat, (1, 10_407), parts=parts)
    assert abs(value - 0.2) <= error < 1 - value


def test_drift_is_found_along_the_nodes_of_each_graph():
    ids = torch.tensor([0] * 120 + [1] * 110)
    linked = (ids == ids.roll(1))[:, None]
    samples = Grouped(torch.Size((230, 100)), ids)
    value, error = coarsely(
        lambda z: 0.2 * z + 0.5 * linked * z.roll(1, 0), (230, 100), samples=samples
    )
    assert ((value - 0.2).abs() <= error).all()


def ring(radius, outer):
    """A real map with 1,200 eigenvalues on a circle, one pair of them at another modulus."""
    moduli = torch.full((600,), radius).index_fill(0, torch.tensor(0), outer)
    values = torch.polar(moduli, 2 * math.pi * torch.rand(600))
    return lambda z: torch.view_as_real(torch.view_as_complex(z.view(-1, 2)) * values).view_as(z)


def ceiling_of(linear, width=1200, precision=EPS):
    sizes = torch.tensor([width])
    start = random_rows(sizes, torch.zeros(1, width), torch.Generator().manual_seed(1))
    return ceiling(linear, start, sizes, precision, 1.0).item()


@pytest.mark.parametrize("radius", [0.3, 0.9, 0.97])
def test_the_ceiling_lies_between_the_radius_and_the_limit(radius):
    assert radius < ceiling_of(ring(radius, radius)) < radius + 0.3 * (1 - radius) + 0.02


@pytest.mark.parametrize("radius", [0.3, 0.99])
def test_one_unstable_pair_leaves_no_ceiling(radius):
    assert ceiling_of(ring(radius, 1.0001)) == math.inf


def test_there_is_no_ceiling_where_rounding_could_hide_an_eigenvalue():
    """Disturbances grow a millionfold before they leave, or the products have three digits."""
    linear, _ = advection(100, 0.2, 0.95, 0)
    assert ceiling_of(lambda z: linear(z.view(12, 100)).view(1, -1)) == math.inf
    assert ceiling_of(ring(0.5, 0.5), precision=1e-3) == math.inf


def test_a_stable_map_on_which_no_search_settles_is_shown_stable():
    found = spectrum(ring(0.9, 0.9), torch.zeros(1200), memory=1)
    assert abs(found.radius - 0.9) <= found.error < 1 - found.radius
