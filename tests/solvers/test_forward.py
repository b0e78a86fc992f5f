import math
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from silva_networks import SolverConfig, Status, anderson, broyden, fixed_point, picard
from silva_networks.samples import Grouped
from silva_networks.solvers import ConvergenceWarning, solve

SOLVERS = ["picard", "anderson", "broyden", "pooled"]
every_solver = pytest.mark.parametrize("solver", SOLVERS)
every_solver_but_pooled = pytest.mark.parametrize("solver", ["picard", "anderson", "broyden"])


def affine(radius, count=6, width=12, dtype=torch.float64, scale=1.0):
    """f, a zero start, and the exact fixed point."""
    weight = torch.randn(width, width, dtype=torch.float64)
    weight *= radius / torch.linalg.eigvals(weight).abs().max()
    shift = scale * torch.randn(count, width, dtype=torch.float64)
    exact = shift @ (torch.eye(width) - weight).inverse()
    weight, shift = weight.to(dtype), shift.to(dtype)
    return (lambda z: z @ weight + shift), torch.zeros_like(shift), exact


def relative(a, b):
    return ((a.double() - b).norm(dim=-1) / b.norm(dim=-1)).max().item()


@every_solver
@pytest.mark.parametrize(
    ("dtype", "error"),
    [(torch.float64, 1e-13), (torch.float32, 1e-5), (torch.float16, 6e-3), (torch.bfloat16, 5e-2)],
)
def test_a_state_as_exact_as_its_dtype_allows_has_converged(solver, dtype, error):
    f, z0, exact = affine(0.6, dtype=dtype)
    result = fixed_point(f, z0, SolverConfig(solver, 300, tol=1e-20, alpha=0.5), batch_dims=1)
    assert result.converged
    assert result.status in (Status.STALLED, Status.CONVERGED)
    assert result.iterations < 300
    assert result.z.dtype == dtype
    assert relative(result.z, exact) < error


def test_picard_takes_the_damped_steps_and_reports_undamped_residuals():
    config = SolverConfig(max_iter=3, alpha=0.25, indexing=(1, 3))
    result = fixed_point(lambda z: 0.6 * z + 2, torch.zeros(1, dtype=torch.float64), config)
    assert result.z.item() == pytest.approx(5 * (1 - 0.9**3))
    assert result.residuals == pytest.approx([2, 1.8, 1.62])
    assert result.residual == pytest.approx(2 * 0.9**3)
    assert [state.item() for state in result.states] == pytest.approx([0.5, result.z.item()])
    assert (result.iterations, result.converged, result.status) == (3, False, Status.MAX_ITER)
    assert "max_iter" in result.status.remedy


@every_solver
@pytest.mark.parametrize("stop_mode", ["absolute", "relative"])
@pytest.mark.parametrize("scale", [1e-20, 1e-6, 1e20])
def test_the_scale_of_the_state_does_not_matter(solver, stop_mode, scale):
    f, z0, exact = affine(0.7, dtype=torch.float32, scale=scale)
    result = fixed_point(f, z0, SolverConfig(solver, 200, stop_mode=stop_mode), batch_dims=1)
    assert result.converged
    assert relative(result.z, exact) < 1e-3


def test_a_small_sample_is_not_hidden_by_a_large_one():
    rates, shift = torch.tensor([[0.1], [0.95]]), torch.tensor([[1e3], [1e-3]])
    config = SolverConfig(max_iter=500, tol=1e-4, stop_mode="relative")
    z = fixed_point(lambda z: rates * z + shift, 0 * shift, config, batch_dims=1).z
    assert z[1].item() == pytest.approx(0.02, rel=3e-3)


@every_solver
@pytest.mark.parametrize("stop_mode", ["absolute", "relative"])
def test_a_fixed_point_at_zero_is_reached_and_a_small_one_is_not_taken_for_it(solver, stop_mode):
    config, start = SolverConfig(solver, 100, stop_mode=stop_mode), torch.ones(3).double()
    vanishing = fixed_point(lambda z: 0.5 * z, start, config)
    assert vanishing.converged
    assert vanishing.z.norm() < 1e-5
    small = fixed_point(lambda z: 0.5 * z + 1e-7, start, config)
    assert small.z.tolist() == pytest.approx([2e-7] * 3, rel=1e-3)


@every_solver
@pytest.mark.parametrize("stop_mode", ["absolute", "relative"])
@pytest.mark.parametrize("step", [1.0, 0.1])
def test_a_map_without_a_fixed_point_diverges(solver, stop_mode, step):
    with pytest.warns(ConvergenceWarning, match="diverged"):
        result = fixed_point(
            lambda z: z + step, torch.zeros(3), SolverConfig(solver, stop_mode=stop_mode)
        )
    assert (result.status, result.converged) == (Status.DIVERGED, False)


def test_overflow_is_divergence():
    with pytest.warns(ConvergenceWarning, match="diverged"):
        assert not fixed_point(lambda z: 30 * z + 1, torch.zeros(3)).converged


@every_solver
def test_one_nan_sample_leaves_the_others_solved(solver):
    f, z0, exact = affine(0.7)
    poison = torch.zeros(6, 1).double().index_fill(0, torch.tensor(2), math.nan)
    with pytest.warns(ConvergenceWarning, match="non-finite"):
        result = fixed_point(lambda z: f(z) + poison, z0, SolverConfig(solver, 200), batch_dims=1)
    healthy = [0, 1, 3, 4, 5]
    assert (result.status, result.converged) == (Status.NON_FINITE, False)
    assert result.iterations < 200
    assert result.z[2].isnan().all()
    assert relative(result.z[healthy], exact[healthy]) < 1e-5


@every_solver_but_pooled
def test_an_unfinished_sample_does_not_depend_on_its_batch(solver):
    weight, x = torch.randn(8, 8).double() / 3, torch.randn(5, 8).double()
    config = SolverConfig(solver, 10, alpha=0.2)

    def state(x):
        return fixed_point(lambda z: torch.tanh(z @ weight + x), 0 * x, config, batch_dims=1).z

    assert relative(state(x[:1]), state(x)[:1]) < 1e-9


@every_solver_but_pooled
def test_graphs_of_unequal_size_are_solved_apart(solver):
    ids, x = torch.tensor([7, 2, 7, 7, 2, 9]), torch.randn(6, 3).double()
    mixing = (ids[:, None] == ids).double() * torch.randn(6, 6) / 3
    config = SolverConfig(solver, 6)
    together = solve(lambda z: torch.tanh(mixing @ z + x), 0 * x, config, Grouped(x.shape, ids)).z
    rows = ids == 7
    alone = fixed_point(
        lambda z: torch.tanh(mixing[rows][:, rows] @ z + x[rows]), 0 * x[rows], config
    )
    assert relative(together[rows], alone.z) < 1e-9


@pytest.mark.parametrize("accelerated", [anderson, broyden])
def test_acceleration_beats_picard_down_to_small_residuals(accelerated):
    rates = torch.linspace(0, 0.95, 40).double()
    config = SolverConfig(max_iter=1000, tol=1e-10)
    plain, quick = (
        run(lambda z: rates * z + 1, 0 * rates, config) for run in (picard, accelerated)
    )
    assert quick.converged
    assert quick.iterations < plain.iterations / 3


@every_solver
def test_a_transition_that_overwrites_its_argument(solver):
    z0 = torch.zeros(3)
    result = fixed_point(lambda z: z.mul_(0.5).add_(1), z0, SolverConfig(solver))
    assert result.z.tolist() == pytest.approx([2, 2, 2], abs=1e-5)
    assert not z0.any()


def test_return_best_keeps_each_samples_best_iterate():
    rates = torch.tensor([[0.5], [-1.5]])
    config = SolverConfig(max_iter=5, return_best=True)
    z = fixed_point(lambda z: rates * z + 1, torch.zeros(2, 1), config, batch_dims=1).z
    assert z.flatten().tolist() == [1.875, 0]


@every_solver
@pytest.mark.parametrize("shape", [(), (0, 4), (1, 1), (2, 3, 4)])
def test_degenerate_shapes_and_no_grad_modes(solver, shape):
    with torch.inference_mode():
        result = fixed_point(
            lambda z: z / 2 + 1, torch.zeros(shape), SolverConfig(solver), min(1, len(shape))
        )
    assert result.converged
    assert torch.allclose(result.z, torch.full(shape, 2.0))


@pytest.mark.parametrize(
    "options",
    [
        {"alpha": 5},
        {"alpha": math.nan},
        {"solver": "newton"},
        {"max_iter": 0},
        {"max_iter": 2.5},
        {"tol": 0},
        {"beta": 2},
        {"ridge": -1},
        {"indexing": (3, 3)},
        {"indexing": (51,)},
        {"solver": "picard", "backward_mode": "shine"},
    ],
)
def test_bad_settings_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        SolverConfig(**options)


def test_bad_states_and_transitions_are_named():
    with pytest.raises(TypeError, match="floating-point"):
        fixed_point(lambda z: z, torch.zeros(2, dtype=torch.int64))
    with pytest.raises(ValueError, match=r"\(2,\).*\(3,\)"):
        fixed_point(lambda z: torch.zeros(3), torch.zeros(2))
    with pytest.raises(ValueError, match="float64"):
        fixed_point(lambda z: z.double(), torch.zeros(2))


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 10**6), st.floats(0.1, 0.9), st.floats(0.3, 1), st.integers(1, 20))
def test_solvers_agree_on_contractions(seed, norm, alpha, width):
    torch.manual_seed(seed)
    weight, x = torch.randn(width, width).double(), torch.randn(3, width).double()
    weight *= norm / torch.linalg.matrix_norm(weight, 2)
    configs = (SolverConfig(solver, 2000, 1e-10, alpha) for solver in SOLVERS)
    first, *others = (
        fixed_point(lambda z: torch.tanh(z @ weight + x), 0 * x, c, 1) for c in configs
    )
    for other in others:
        assert other.converged
        assert torch.allclose(other.z, first.z, atol=1e-8)


@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(
    st.integers(0, 10**6),
    st.floats(0.1, 3),
    st.sampled_from(SOLVERS),
    st.sampled_from(["absolute", "relative"]),
    st.integers(1, 60),
    st.sampled_from([1e-2, 1e-4]),
)
def test_converged_describes_the_returned_state(seed, gain, solver, stop_mode, budget, tol):
    torch.manual_seed(seed)
    weight, x = gain * torch.randn(6, 6).double() / 6**0.5, torch.randn(4, 6).double()
    config = SolverConfig(solver, budget, tol, stop_mode=stop_mode)
    with warnings.catch_warnings(action="ignore"):
        result = fixed_point(lambda z: torch.tanh(z @ weight + x), 0 * x, config, 1)
    image = torch.tanh(result.z @ weight + x)
    norms = (image - result.z).norm(dim=1)
    sizes = image.norm(dim=1) if stop_mode == "relative" else image.norm(dim=1).clamp(max=1)
    assert result.residual == pytest.approx(norms.norm().item())
    assert result.converged == bool((norms <= tol * sizes).all())
