"""The parts behind an error bar, each against a closed form, and the work that they may cost."""

import math

import pytest
import torch

from silva_networks import gmres, spectrum
from silva_networks.krylov import Gauge, extents, resolvent
from silva_networks.krylov.arnoldi import Arnoldi
from silva_networks.krylov.dense import _by_squaring, dense_extent
from silva_networks.krylov.eigen import Outermost
from silva_networks.krylov.extents import _root, sample_groups
from silva_networks.krylov.ritz import Record, Ritz
from silva_networks.samples import Leading

EPS32, EPS64 = torch.finfo(torch.float32).eps, torch.finfo(torch.float64).eps


def shear(size, dtype=torch.float64):
    """Eigenvalues 0.9 and 0.4; the condition number of each is sqrt(1 + (2 size)^2)."""
    rotation = torch.tensor([[0.8, -0.6], [0.6, 0.8]], dtype=torch.float64)
    return (rotation @ torch.tensor([[0.9, size], [0, 0.4]]).double() @ rotation.T).to(dtype)[None]


@pytest.mark.parametrize("gauge", [Gauge(1.0), Gauge(0.3), Gauge(None)])
def test_the_nearest_point_lies_on_the_contour_straight_ahead(gauge):
    values, level = torch.randn(50, dtype=torch.complex128), torch.tensor(5.0).double()
    points = gauge.nearest(values, level)
    assert torch.allclose(gauge(points), level)
    assert torch.allclose(gauge.slope * (points - values).abs(), level - gauge(values))


def test_the_target_is_the_tolerance_unless_the_limit_is_nearer():
    values = torch.tensor([0.0, 0.5, 0.9999, 2.0]).double()
    assert Gauge().target(values).tolist() == pytest.approx([5e-5, 5e-4, 5e-5, 2e-3], rel=1e-3)


@pytest.mark.parametrize("alpha", [1.0, 0.4])
def test_squaring_alone_settles_ordinary_matrices(monkeypatch, alpha):
    matrices = torch.randn(20, 30, 30) / 8
    true = (1 - alpha + alpha * torch.linalg.eigvals(matrices.double())).abs().amax(1)
    monkeypatch.setattr(torch.linalg, "eigvals", None)
    value, error = dense_extent(matrices, Gauge(alpha), EPS32)
    assert ((value - true).abs() <= error).all()


def test_the_squaring_bracket_is_as_wide_as_its_formula():
    value, error = _by_squaring(
        torch.tensor([[0.8, 0.1, 0.1, 0.1]]).double().diag_embed(), 1.0, 1e-3, EPS64
    )
    assert value.item() == pytest.approx(0.8, rel=1e-7)
    assert error.item() == pytest.approx(0.8 * math.log(4) / 4096, rel=1e-3)


@pytest.mark.parametrize("size", [5.0, 50.0])
def test_the_squaring_bar_grows_with_the_condition_number(size):
    matrix = shear(size)
    first_order = math.hypot(1, 2 * size) * matrix.norm().item() * 1e-3
    assert _by_squaring(matrix, 1.0, 1e-6, 1e-3)[1].item() == pytest.approx(first_order, rel=0.02)
    value, error = _by_squaring(shear(size, torch.float32), 1.0, 1e-6, 0.0)
    true = torch.linalg.eigvals(shear(size, torch.float32).double()).abs().max()
    assert abs(value - true) <= error <= 10 * size**3 * EPS32 + 1e-5


def test_the_eigensolvers_bar_is_a_few_times_the_first_order_effect():
    matrix = shear(50.0)
    first_order = math.hypot(1, 100) * 25 * 1e-6
    assert first_order / 2 < dense_extent(matrix, Gauge(None), 1e-6)[1].item() < 12 * first_order


def test_the_bar_of_a_root_is_its_wider_side():
    searched = Outermost(torch.tensor([9.0, 0.0]), torch.tensor([5.0, 4.0]), None, None)
    assert [part.tolist() for part in _root(searched, 2)] == [[3, 0], [1, 2]]


def test_groups_fit_the_memory_and_split_only_costly_padding():
    sizes, index = torch.tensor([100, 2, 90, 0, 3]), torch.arange(5)

    def groups(memory):
        return [group.tolist() for group in sample_groups(sizes, index, lambda n: n, memory)]

    assert groups(10**6) == [[0, 1, 2, 4]]
    assert groups(400) == [[0, 2], [1, 4]]
    assert groups(100) == [[0], [2], [1, 4]]


def one_cycle(matrix, steps):
    """A float64 Arnoldi run from a flat start, written out here."""
    n = len(matrix)
    basis, hessenberg = [torch.ones(n).double() / n**0.5], torch.zeros(steps + 1, steps).double()
    for j in range(steps):
        w = matrix @ basis[j]
        for i, v in enumerate(basis):
            hessenberg[i, j] = v @ w
            w = w - hessenberg[i, j] * v
        hessenberg[j + 1, j] = w.norm()
        basis.append(w / w.norm())
    past = Record(
        torch.tensor([math.log(n) / 2]).double(), torch.zeros(1, 0, dtype=torch.complex128)
    )
    return Ritz(hessenberg[None], hessenberg.diagonal(-1)[None], past, EPS64)


def test_the_risk_at_an_eigenvalue_is_at_least_its_share_of_the_start():
    """A flat start has sqrt(n) |w . v| = 1 for every eigenvector of a diagonal matrix."""
    rates, row = torch.linspace(-0.5, 0.9, 60).double(), torch.tensor([0])
    ritz = one_cycle(rates.diag(), 12)
    levels = torch.tensor([[0.9, 1.0, 1.5]]).double()
    risks = ritz._risks(Gauge(), row, levels)[0]
    polynomial = (levels[0, :, None] - ritz.values.real).prod(1)
    image = (rates[:, None] - ritz.values.real).prod(1).norm()
    assert risks.tolist() == pytest.approx((image / polynomial).tolist())
    assert risks[0] >= 1 > 0.1 > risks[1] > risks[2]
    top = ritz.values.real.argmax(1)
    assert ritz._weight(row, top, ritz.residuals[0, top]).item() == pytest.approx(1, abs=0.4)


def test_a_search_cut_short_gives_a_bar_that_reaches_the_truth():
    ritz = one_cycle(torch.linspace(-0.5, 0.9, 60).double().diag(), 6)
    wanted = torch.tensor([True])
    assert len(ritz.judge(Gauge(), wanted, final=False)[0]) == 0
    _, value, error = ritz.judge(Gauge(), wanted, final=True)
    assert value + 0.01 < 0.9 < value + error < 1.3


@pytest.mark.parametrize("detail", [0, 1])
def test_an_unstable_mode_that_the_start_hardly_touches_is_found(detail):
    """The search would settle on 0.97 long before it, were that all it looked for."""
    start = torch.randn(2000, generator=torch.Generator().manual_seed(0))
    rates = torch.linspace(-0.9, 0.9, 2000)
    rates[start.abs().argmax()] = 0.97
    rates[(start.abs() - 3e-3).abs().argmin()] = 1.001
    found = extents(
        lambda z: rates * z,
        rates,
        Leading(rates.shape, 0),
        [Gauge()],
        precision=EPS32,
        detail=detail,
    )
    assert found.value.item() == pytest.approx(1.001, abs=2e-4)


def counted(width, gauges, outer, **options):
    """A disc of eigenvalues of radius 0.8, with `outer` beside it; the result and its products."""
    values = torch.polar(0.8 * torch.rand(width // 2).sqrt(), 3.14 * torch.rand(width // 2))
    values[: len(outer)] = torch.tensor(outer)
    calls = []

    def product(z):
        calls.append(None)
        return torch.view_as_real(torch.view_as_complex(z.view(-1, 2)) * values).flatten()

    like = torch.zeros(width)
    found = extents(product, like, Leading(like.shape, 0), gauges, precision=EPS32, **options)
    assert found.converged.all()
    assert found.methods == {"arnoldi"}
    return found.value[:, 0].tolist(), len(calls)


def test_the_search_stops_soon_after_it_knows():
    value, products = counted(4000, [Gauge()], [0.9j])
    assert value == pytest.approx([0.9], abs=1e-4)
    assert products <= 160


@pytest.mark.parametrize("memory", [2**30, 2**18])
def test_restarts_keep_what_each_gauge_needs(memory):
    gauges = [Gauge(), Gauge(0.5), Gauge(None)]
    value, products = counted(4000, gauges, [-0.86 + 0.1j, 0.83 + 0.05j], memory=memory)
    assert value == pytest.approx([abs(0.86 + 0.1j), abs(0.915 + 0.025j), 0.83], abs=2e-4)
    assert products <= (350 if memory > 2**20 else 600)


def test_samples_that_finish_early_keep_their_own_answers():
    rates = torch.linspace(-0.8, 0.8, 1200).repeat(3, 1)
    rates[:, 0] = torch.tensor([2.0, 0.802, 1.5])
    assert spectrum(lambda z: rates * z, rates).radius.tolist() == pytest.approx(
        [2, 0.802, 1.5], abs=2e-4
    )


def test_gmres_notices_rows_that_interact():
    b, rows = torch.randn(4, 6).double(), Leading(torch.Size([4, 6]), 1)
    weight = torch.randn(6, 6).double() / 5
    assert resolvent(lambda x: (x + 1e-3 * x.roll(1, 0)) @ weight, b, rows, 1e-8, 50).entangled
    cut_short = resolvent(lambda x: x @ weight, b, rows, 1e-8, 2)
    assert (cut_short.entangled, cut_short.converged, cut_short.iterations) == (False, False, 2)


def test_one_unsolved_sample_is_enough_not_to_converge():
    rates, b = torch.tensor([[0.0], [0.9]]) * torch.linspace(-1, 1, 50), torch.ones(2, 50)
    assert not resolvent(lambda x: rates * x, b, Leading(b.shape, 1), 1e-4, 3).converged


def test_gmres_stops_at_its_relative_tolerance_and_no_later():
    rates, b = torch.linspace(1, 9, 80).double(), torch.full((80,), 100.0).double()
    result = gmres(lambda x: rates * x, b, tol=1e-3, stop_mode="relative")
    assert result.residuals[-1] <= 1e-3 < result.residuals[-2]


def test_a_power_is_held_to_the_tolerance_of_its_root():
    power = torch.tensor(0.8**5)
    assert (power + Gauge().powered(5).tolerance(power)) ** 0.2 == pytest.approx(0.8008, abs=3e-5)


@pytest.mark.parametrize("steps", range(14, 40, 3))
def test_a_sample_is_done_only_when_both_sides_of_its_bar_are(steps):
    rates = torch.cat((torch.linspace(-0.9, 0.8, 199), torch.tensor([0.91]))).double()
    ritz, row = one_cycle(rates.diag(), steps), torch.tensor([0])
    _, value, error = ritz.judge(Gauge(), torch.tensor([True]), final=True)
    assert ritz._risks(Gauge(), row, (value + error)[None]) <= 0.1
    assert error >= ritz.residuals[0, ritz.values.abs().argmax()]
    done = len(ritz.judge(Gauge(), torch.tensor([True]), final=False)[0])
    assert done == (error <= 1e-3 * value)


def test_a_ritz_value_with_a_large_residual_is_not_accepted():
    """The start hardly holds it, so nothing lies beyond it; that does not make it an eigenvalue."""
    ritz = one_cycle(torch.linspace(-0.5, 0.9, 60).double().diag(), 25)
    ritz.log_reach -= 50
    residual = ritz.residuals[0, ritz.values.abs().argmax()].item()
    ritz._condition = lambda rows, top: torch.full((len(rows),), 1e-2 / residual).double()
    assert len(ritz.judge(Gauge(rtol=5e-3), torch.tensor([True]), final=False)[0]) == 0
    assert len(ritz.judge(Gauge(rtol=5e-2), torch.tensor([True]), final=False)[0]) == 1


def test_the_basis_stays_within_the_memory_budget(monkeypatch):
    sizes, start = [], Arnoldi.reset
    monkeypatch.setattr(
        Arnoldi, "reset", lambda own, v: sizes.append(own.basis.nbytes) or start(own, v)
    )
    rates = torch.linspace(0, 0.5, 8192).repeat(3, 1).index_fill(1, torch.tensor(0), 0.9)
    assert spectrum(lambda z: rates * z, rates, memory=2**20).converged.all()
    assert 2**19 < max(sizes) <= 2**20


def test_one_unsettled_gauge_is_enough_to_form_the_matrix():
    """A cyclic shift has all its eigenvalues on one circle, which no short search can resolve."""
    like, gauges = torch.zeros(200), [Gauge(rtol=1e-5), Gauge(rtol=10.0, limit=math.inf)]
    found = extents(
        lambda z: 0.9 * z.roll(1), like, Leading(like.shape, 0), gauges, precision=EPS32
    )
    assert found.converged.all()
    assert "squaring" in found.methods


def test_gmres_keeps_to_its_budget_across_restarts():
    rates, b = torch.linspace(-0.999, 0.999, 400).double(), torch.ones(1, 400).double()
    assert resolvent(lambda x: rates * x, b, Leading(b.shape, 1), 1e-12, 70).iterations == 70


def test_gmres_notices_one_pair_of_rows_that_interacts():
    b, mixing = torch.randn(4, 6).double(), torch.eye(4).double()
    mixing[0, 1], weight = 0.1, torch.randn(6, 6).double() / 5
    assert resolvent(lambda x: mixing @ x @ weight, b, Leading(b.shape, 1), 1e-8, 50).entangled


def test_a_search_cut_short_above_one_still_has_a_finite_bar():
    ritz = one_cycle(torch.linspace(-0.5, 3, 60).double().diag(), 6)
    _, value, error = ritz.judge(Gauge(), torch.tensor([True]), final=True)
    assert value < 3 < value + error < 4


def test_a_bar_is_narrowed_below_the_tolerance_where_it_can_be():
    ritz = one_cycle(
        torch.cat((torch.linspace(-0.3, 0.3, 59), torch.ones(1) / 2)).double().diag(), 20
    )
    assert ritz.judge(Gauge(), torch.tensor([True]), final=False)[2] < 5e-5
