"""What an error bar promises, against closed forms and dense float64, and what it may cost."""

import math

import pytest
import torch
from torch.overrides import TorchFunctionMode

from silva_networks import spectrum
from silva_networks.krylov import Gauge, extents
from silva_networks.krylov.groups import sample_groups
from silva_networks.samples import Leading

EPS32 = torch.finfo(torch.float32).eps


class Measured:
    """`extents` of one sample's linear map, with every vector that the map was applied to."""

    def __init__(self, linear, like, *gauges, **options):
        self.vectors = []

        def product(z):
            self.vectors.append(z.clone())
            return linear(z)

        options.setdefault("precision", torch.finfo(like.dtype).eps)
        result = extents(product, like, Leading(like.shape, 0), gauges, **options)
        self.values, self.methods = result.value[:, 0].tolist(), result.methods
        self.value, self.error = self.values[0], result.error[0, 0].item()
        self.converged = bool(result.converged.all())

    def covers(self, truth):
        return abs(self.value - truth) <= self.error


def of_matrix(matrix, *gauges, **options):
    return Measured(lambda z: matrix @ z, matrix[0], *gauges, **options)


def of_diagonal(rates, *gauges, **options):
    return Measured(lambda z: rates * z, rates, *gauges, **options)


# --- Gauges ---


@pytest.mark.parametrize("gauge", [Gauge(1.0), Gauge(0.3), Gauge(None)])
def test_the_nearest_point_lies_on_the_contour_straight_ahead(gauge):
    values, level = torch.randn(50, dtype=torch.complex128), torch.tensor(5.0).double()
    points = gauge.nearest(values, level)
    assert torch.allclose(gauge(points), level)
    assert torch.allclose(gauge.slope * (points - values).abs(), level - gauge(values))


def test_the_target_is_the_tolerance_unless_the_limit_is_nearer():
    values = torch.tensor([0.0, 0.5, 0.9999, 2.0]).double()
    assert Gauge().target(values).tolist() == pytest.approx([5e-5, 5e-4, 5e-5, 2e-3], rel=1e-3)


def test_a_power_is_held_to_the_tolerance_of_its_root():
    power = torch.tensor(0.8**5)
    assert (power + Gauge().powered(5).tolerance(power)) ** 0.2 == pytest.approx(0.8008, abs=3e-5)


# --- Matrices that are formed ---


def shear(size):
    """Eigenvalues 0.9 and 0.4; the condition number of each is sqrt(1 + (2 size)^2)."""
    rotation = torch.tensor([[0.8, -0.6], [0.6, 0.8]], dtype=torch.float64)
    return rotation @ torch.tensor([[0.9, size], [0, 0.4]], dtype=torch.float64) @ rotation.T


@pytest.mark.parametrize("alpha", [1.0, 0.4])
def test_ordinary_small_matrices_need_no_eigensolver(monkeypatch, alpha):
    matrices = torch.randn(20, 30, 30) / 8
    true = (1 - alpha + alpha * torch.linalg.eigvals(matrices.double())).abs().amax(1)
    monkeypatch.setattr(torch.linalg, "eigvals", None)
    result = spectrum(lambda z: (matrices @ z[..., None])[..., 0], torch.zeros(20, 30), alpha)
    assert ((result.radius - true).abs() <= result.error).all()


def test_a_small_matrix_gets_the_bracket_of_its_trace_and_norm():
    """At the power k, the trace over n puts the radius above rho / n^(1/k)."""
    measured = of_diagonal(torch.tensor([0.8, 0.1, 0.1, 0.1]).double(), Gauge())
    assert measured.value == pytest.approx(0.8, rel=1e-7)
    assert measured.error == pytest.approx(0.8 * math.log(4) / 4096, rel=1e-3)


@pytest.mark.parametrize("size", [1.0, 5.0])
def test_inexact_products_widen_the_bar_by_their_first_order_effect(size):
    matrix, precision = shear(size), 4e-6
    exact, inexact = (of_matrix(matrix, Gauge(), precision=p) for p in (0.0, precision))
    first_order = math.hypot(1, 2 * size) * matrix.norm().item() * precision
    assert inexact.error - exact.error == pytest.approx(first_order, rel=0.02)


@pytest.mark.parametrize("size", [1.0, 5.0, 50.0])
@pytest.mark.parametrize("rtol", [1e-4, 1e-5, 1e-6])
def test_the_bar_covers_the_rounding_of_float32_arithmetic(size, rtol):
    matrix = shear(size).float()
    measured = of_matrix(matrix, Gauge(rtol=rtol), precision=0.0)
    assert measured.covers(torch.linalg.eigvals(matrix.double()).abs().max().item())
    assert measured.converged


def test_the_bar_of_a_real_part_is_a_few_times_the_first_order_effect():
    first_order = math.hypot(1, 100) * 25 * 1e-6
    measured = of_matrix(shear(50.0), Gauge(None), precision=1e-6)
    assert first_order / 2 < measured.error < 12 * first_order


def test_one_unsettled_gauge_is_enough_to_form_the_matrix():
    """A cyclic shift has all its eigenvalues on one circle, which no short search can resolve."""
    gauges = Gauge(rtol=1e-5), Gauge(rtol=10.0, limit=math.inf)
    measured = Measured(lambda z: 0.9 * z.roll(1), torch.zeros(200), *gauges)
    assert measured.converged
    assert "squaring" in measured.methods


# --- Maps that are searched ---


class Projection:
    """A matrix on the Krylov space of a search that never restarted, by dense linear algebra."""

    def __init__(self, matrix, measured):
        basis = torch.stack(measured.vectors)
        orthonormal = (basis @ basis.T - torch.eye(len(basis))).tril().abs().amax(1) < 1e-9
        basis = basis[orthonormal.cummin(0).values]
        assert len(basis) > len(measured.vectors) - 8, "the search restarted"
        self.matrix, self.start = matrix.cdouble(), basis[0].cdouble()
        self.ritz_values, coordinates = torch.linalg.eig(basis @ matrix @ basis.T)
        top = self.ritz_values.abs().argmax()
        vector = basis.T.cdouble() @ coordinates[:, top]
        self.residual = (self.matrix @ vector - self.ritz_values[top] * vector).norm().item()
        self.condition = coordinates.inverse()[top].norm().item()

    def risk(self, radius):
        """sqrt(n) |P(A) v| over the least |P| on a circle, where P's roots are the Ritz values."""
        image = self.start
        for root in self.ritz_values:
            image = self.matrix @ image - root * image
        circle = radius * torch.exp(1j * torch.linspace(0, math.pi, 2001).double())
        least = (circle[:, None] - self.ritz_values).abs().prod(1).min()
        return (math.sqrt(len(image)) * image.norm() / least).item()


def band(top, edge, width=200):
    """A diagonal matrix with eigenvalues from -0.5 to `edge`, and one at `top`."""
    rates = torch.cat((torch.linspace(-0.5, edge, width - 1), torch.tensor([top])))
    return rates.double().diag()


def random_start(width):
    """The unit vector that a search of this width starts from."""
    return of_diagonal(torch.zeros(width), Gauge()).vectors[0]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("top", "edge", "rtol"),
    [(0.9, 0.9, 0.3), (0.9, 0.9, 0.05), (0.9, 0.85, 0.02), (0.91, 0.8, 1e-3), (3.0, 3.0, 0.1)],
)
def test_both_sides_of_a_searched_bar_are_as_documented(top, edge, rtol, seed):
    matrix = band(top, edge)
    measured = of_matrix(matrix, Gauge(rtol=rtol, limit=math.inf), detail=1, seed=seed)
    projection = Projection(matrix, measured)
    assert measured.converged
    assert measured.covers(top)
    assert projection.risk(measured.value + measured.error) <= 0.1
    assert measured.error >= projection.residual


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("top", [0.93, 0.95, 0.97])
def test_a_stable_verdict_carries_a_far_smaller_risk_than_the_bar(top, seed):
    matrix = band(top, top - 0.1)
    measured = of_matrix(matrix, Gauge(rtol=0.5), detail=1, seed=seed)
    assert measured.value + measured.error < 1
    assert Projection(matrix, measured).risk(1.0) <= 1e-3


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("rtol", [0.5, 0.3, 0.1])
def test_the_lower_side_counts_the_condition_number(rtol, seed):
    """The eigenvalues are 0.5 and less, but at first the Ritz values lie well beyond them."""
    matrix = band(0.5, 0.3) + 0.5 * torch.randn(200, 200).double().triu(1) / 200**0.5
    matrix[-2, -1] = 20
    gauge = Gauge(rtol=rtol, limit=math.inf)
    # Without an allowance for drift, so that the search's own bar must hold.
    measured = of_matrix(matrix, gauge, detail=1, seed=seed, parts=None)
    projection = Projection(matrix, measured)
    assert measured.methods == {"arnoldi"}
    assert measured.covers(0.5)
    assert measured.error >= projection.condition * projection.residual


@pytest.mark.parametrize("rtol", [0.1, 0.03, 0.01, 0.003, 0.001])
def test_the_lower_side_holds_where_the_upper_one_is_shorter(rtol):
    """A mode that is faint in the start converges late, when little can hide above it."""
    rates = torch.linspace(-0.5, 0.5, 200).double()
    rates[(random_start(200).abs() * 200**0.5 - 0.01).abs().argmin()] = 0.65
    measured = of_diagonal(rates, Gauge(rtol=rtol), detail=1)
    assert measured.covers(0.65)
    assert measured.error >= Projection(rates.diag(), measured).residual


@pytest.mark.parametrize("condition", [1.0, 100.0])
def test_inexact_products_widen_a_searched_bar_by_the_condition_number(condition):
    """One dense row makes the top eigenvalue sensitive, which a Krylov space mostly hides."""
    rates, precision = band(0.9, 0.6, 2000).diag(), 1e-4
    start, other = random_start(2000).double(), torch.randn(2000).double() / 2000**0.5
    # The left eigenvector. Its share of the start is set, so that chance does not decide the bar.
    left = other + (2 / 2000**0.5 - other @ start) * start
    row = math.sqrt(condition**2 - 1) * left * (0.9 - rates)

    def linear(z):
        image = rates * z
        image[-1] += row @ z
        return image

    measured = Measured(linear, rates, Gauge(), precision=precision, detail=1)
    # To first order, a move of A moves the eigenvalue `condition` times as far.
    assert 2 < measured.error / (condition * precision) < 20


def test_a_bar_is_narrowed_below_the_tolerance_where_it_can_be():
    measured = of_matrix(band(0.9, 0.3), Gauge(), detail=1)
    assert measured.covers(0.9)
    assert measured.error < 0.9e-3 / 10


@pytest.mark.parametrize("detail", [0, 1])
@pytest.mark.parametrize("memory", [2**30, 2**16])
@pytest.mark.parametrize(("hidden", "weight"), [(1.001, 3e-3), (0.9715, 0.12)])
def test_an_unstable_mode_that_the_start_hardly_touches_is_found(hidden, weight, memory, detail):
    """The search would settle on 0.97 long before it, were that all it looked for."""
    rates = torch.linspace(-0.9, 0.9, 2000)
    weights = random_start(2000).abs() * 2000**0.5
    rates[weights.argmax()] = 0.97
    rates[(weights - weight).abs().argmin()] = hidden
    measured = of_diagonal(rates, Gauge(), detail=detail, memory=memory)
    assert measured.value == pytest.approx(hidden, abs=2e-4)
    assert measured.covers(hidden)


@pytest.mark.parametrize("detail", [0, 1])
@pytest.mark.parametrize("radius", [0.9, 3.0])
def test_a_search_that_runs_out_has_a_finite_bar_that_reaches_the_truth(radius, detail):
    """The eigenvalues crowd at the edge, and the least memory allows only a short basis."""
    rates = radius * (1 - torch.linspace(0, 1, 1100, dtype=torch.float64) ** 4)
    measured = of_diagonal(rates, Gauge(rtol=1e-10), detail=detail, memory=1)
    assert not measured.converged
    assert measured.covers(radius)
    assert measured.error < 0.01 * radius


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("rtol", [0.5, 0.2, 0.1])
def test_a_wide_bar_on_a_power_still_covers_at_its_root(rtol, seed):
    matrix = band(0.5, 0.3) + torch.randn(200, 200).double().triu(1) / 200**0.5
    measured = of_matrix(matrix, Gauge(rtol=rtol, limit=math.inf), seed=seed)
    assert measured.covers(0.5)


@pytest.mark.parametrize("detail", [0, 1])
def test_samples_that_finish_early_keep_their_own_answers(detail):
    rates = torch.linspace(-0.8, 0.8, 1200).repeat(3, 1)
    rates[:, 0] = torch.tensor([2.0, 0.802, 1.5])
    rates[1] = rates[1].roll(400)
    samples = Leading(rates.shape, 1)
    result = extents(lambda z: rates * z, rates, samples, [Gauge()], precision=EPS32, detail=detail)
    assert result.value[0].tolist() == pytest.approx([2, 0.802, 1.5], abs=2e-4)


# --- Products and memory ---


def of_disc(outer, *gauges, **options):
    """A disc of 4,000 eigenvalues of radius 0.8, with the conjugate pairs `outer` beside it."""
    values = torch.polar(0.8 * torch.rand(2000).sqrt(), 3.14 * torch.rand(2000))
    values[: len(outer)] = torch.tensor(outer)

    def rotate(z):
        return torch.view_as_real(torch.view_as_complex(z.view(-1, 2)) * values).flatten()

    measured = Measured(rotate, torch.zeros(4000), *gauges, **options)
    assert measured.converged
    assert measured.methods == {"arnoldi"}
    return measured


def test_the_search_stops_soon_after_it_knows():
    measured = of_disc([0.9j], Gauge())
    assert measured.value == pytest.approx(0.9, abs=1e-4)
    assert len(measured.vectors) <= 160


@pytest.mark.parametrize(("memory", "products"), [(2**30, 350), (2**18, 600)])
def test_restarts_keep_what_each_gauge_needs(memory, products):
    gauges = Gauge(), Gauge(0.5), Gauge(None)
    measured = of_disc([-0.86 + 0.1j, 0.83 + 0.05j], *gauges, memory=memory)
    expected = [abs(0.86 + 0.1j), abs(0.915 + 0.025j), 0.83]
    assert measured.values == pytest.approx(expected, abs=2e-4)
    assert len(measured.vectors) <= products


class LargestTensor(TorchFunctionMode):
    nbytes = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.nbytes = max(self.nbytes, result.untyped_storage().nbytes())
        return result


def test_the_search_uses_its_memory_budget_and_no_more():
    rates = torch.linspace(0, 0.5, 8192).repeat(3, 1).index_fill(1, torch.tensor(0), 0.9)
    samples = Leading(rates.shape, 1)
    with LargestTensor() as largest:
        result = extents(
            lambda z: rates * z, rates, samples, [Gauge()], precision=EPS32, memory=2**20
        )
    assert result.converged.all()
    assert 2**19 < largest.nbytes <= 2**20


def test_groups_fit_the_memory_and_split_only_costly_padding():
    sizes, index = torch.tensor([100, 2, 90, 0, 3]), torch.arange(5)

    def groups(memory):
        return [group.tolist() for group in sample_groups(sizes, index, lambda n: n, memory)]

    assert groups(10**6) == [[0, 1, 2, 4]]
    assert groups(400) == [[0, 2], [1, 4]]
    assert groups(100) == [[0], [2], [1, 4]]
