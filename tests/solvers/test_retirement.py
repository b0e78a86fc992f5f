"""`fixed_point(..., args=...)`: rows that have settled are left out, and nothing else changes."""

from dataclasses import replace

import pytest
import torch

from silva_networks import SolverConfig, Update, fixed_point
from silva_networks.solvers import ConvergenceWarning, Status

ROWS, WIDTH = 512, 16
CONFIG = SolverConfig(tol=1e-5, stop_mode="relative", max_iter=400)
every_solver = pytest.mark.parametrize("solver", ["picard", "anderson", "broyden", "pooled"])


class Linear:
    """z = rate z Q + x with an orthogonal Q. One row in sixteen is slow."""

    def __init__(self, dtype=torch.float32):
        self.q = torch.linalg.qr(torch.randn(WIDTH, WIDTH, dtype=dtype))[0].requires_grad_()
        self.x = torch.randn(ROWS, WIDTH, dtype=dtype).requires_grad_()
        self.rate = 0.1 + 0.3 * torch.rand(ROWS, 1, dtype=dtype)
        self.rate[::16] = 0.8
        self.rows_seen = []

    def __call__(self, z, x, rate):
        self.rows_seen.append(len(z))
        return rate * (z @ self.q) + x

    def solve(self, z0=None, **changes):
        z0 = torch.zeros_like(self.x) if z0 is None else z0
        return fixed_point(self, z0, replace(CONFIG, **changes), args=(self.x, self.rate))

    def exact(self):
        systems = torch.eye(WIDTH) - self.rate[:, :, None].double() * self.q.T
        return torch.linalg.solve(systems, self.x.double()).to(self.x.dtype)


def errors(z, exact):
    return (z - exact).norm(dim=1) / exact.norm(dim=1)


@every_solver
@torch.no_grad()
def test_every_row_reaches_its_fixed_point_for_less_work(solver):
    f = Linear()
    result = f.solve(solver=solver)
    assert result.status is Status.CONVERGED
    assert errors(result.z, f.exact()).max() < 1e-5 / (1 - 0.8)
    assert sum(f.rows_seen) < 0.75 * ROWS * result.iterations
    assert f.rows_seen[-1] == ROWS, "the verdict comes from a call on the whole state"
    fz = f(result.z, f.x, f.rate)
    torch.testing.assert_close(result.relative_residuals.float(), errors(result.z, fz))
    assert len(result.residuals) == result.iterations
    assert result.residual == pytest.approx(float((fz - result.z).norm()), rel=1e-4)


@pytest.mark.parametrize("solver", ["picard", "anderson", "broyden"])
@torch.no_grad()
def test_a_row_that_runs_out_of_steps_ends_where_it_would_have(solver):
    f = Linear(torch.float64)
    short = {"solver": solver, "max_iter": 20}
    retiring = f.solve(**short)
    assert min(f.rows_seen) < ROWS
    plain = f.solve(**short, retire_settled=False)
    assert (retiring.status, retiring.iterations) == (Status.MAX_ITER, 20)
    torch.testing.assert_close(retiring.z[::16], plain.z[::16], rtol=0, atol=1e-10)
    assert retiring.residuals == pytest.approx(plain.residuals, rel=1e-2)


@pytest.mark.parametrize("backward_solver", ["gmres", "picard", "pooled"])
def test_the_implicit_gradient_is_exact_and_calls_f_no_more(backward_solver):
    f, cotangent = Linear(torch.float64), torch.randn(ROWS, WIDTH).double()
    exact = torch.autograd.grad(f.exact(), (f.q, f.x), cotangent)
    result = f.solve(
        tol=1e-9, backward_mode="implicit", backward_solver=backward_solver, backward_tol=1e-7
    )
    assert sum(f.rows_seen[-3:]) == ROWS, "each cohort has a graph of its own"
    f.rows_seen.clear()
    found = torch.autograd.grad(result.z, (f.q, f.x), cotangent)
    torch.testing.assert_close(found, exact, rtol=1e-6, atol=1e-5)
    assert result.info["backward_converged"] and not f.rows_seen


def test_one_cohort_that_fails_backward_is_reported():
    result = Linear().solve(backward_mode="implicit", backward_solver="picard", backward_max_iter=9)
    with pytest.warns(ConvergenceWarning, match="backward solve"):
        result.z.sum().backward()
    assert result.info["backward_converged"] is False


def test_an_unrolled_gradient_keeps_the_rows_whose_state_settles_at_once():
    f = Linear(torch.float64)
    with torch.no_grad():
        f.x[ROWS // 2 :] = 0
    (found,) = torch.autograd.grad(f.solve(tol=1e-9).z.sum(), f.x)
    torch.testing.assert_close(found, torch.autograd.grad(f.exact().sum(), f.x)[0])


@torch.no_grad()
def test_a_forward_mode_derivative_keeps_them_too():
    f = Linear(torch.float64)
    f.x[ROWS // 2 :] = 0

    def solved(x):
        f.x = x
        return f.solve(tol=1e-9).z

    direction = torch.randn_like(f.x)
    found = torch.func.jvp(solved, (f.x,), (direction,))[1]
    f.x = direction
    torch.testing.assert_close(found, f.exact())


def test_an_f_that_mixes_its_rows_after_all_still_gets_its_fixed_point_and_gradient():
    f, config = Linear(torch.float64), replace(CONFIG, tol=1e-9, backward_mode="implicit")
    f.rate[::16], f.rate[: ROWS // 2] = 0.8, 0.0

    def mixing(z, x, rate):
        return f(z + 0.1 * z.mean(0), x, rate)

    z0 = torch.zeros_like(f.x)
    claimed = fixed_point(mixing, z0, config, args=(f.x, f.rate))
    assert min(f.rows_seen) < ROWS and claimed.converged
    honest = fixed_point(lambda z: mixing(z, f.x, f.rate), z0, config)
    torch.testing.assert_close(claimed.z, honest.z, rtol=0, atol=1e-6)
    gradients = [torch.autograd.grad(r.z.square().sum(), f.x)[0] for r in (claimed, honest)]
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-4)


@pytest.mark.parametrize("backward_solver", ["gmres", "picard"])
def test_an_f_that_mixes_its_rows_only_in_its_derivatives_gets_its_gradient(backward_solver):
    f = Linear(torch.float64)
    config = replace(CONFIG, tol=1e-9, backward_mode="implicit", backward_solver=backward_solver)
    with torch.no_grad():
        f.q.copy_(0.9 * torch.eye(WIDTH))
        f.x[:, 0] = 0

    def mixing(z, x, rate):
        """The first column stays at zero, and so does its mean over any rows."""
        return f(z, x, rate) + 0.2 * (z[:, 0] + x[:, 0]).mean()

    z0, cotangent = torch.zeros_like(f.x), torch.rand_like(f.x) * f.rate
    cotangent[:, 0] += 1
    claimed = fixed_point(mixing, z0, config, args=(f.x, f.rate))
    assert min(f.rows_seen) < ROWS and claimed.converged
    z = claimed.z.detach()
    for _ in range(200):
        z = mixing(z, f.x, f.rate)
    gradients = [torch.autograd.grad(state, f.x, cotangent)[0] for state in (claimed.z, z)]
    torch.testing.assert_close(*gradients, rtol=1e-5, atol=1e-5)


@every_solver
@torch.no_grad()
def test_a_row_that_is_not_finite_stays_so_and_holds_no_other_up(solver):
    f = Linear()
    exact = f.exact()
    f.x[5, 0] = torch.nan
    with pytest.warns(ConvergenceWarning, match="non-finite"):
        result = f.solve(solver=solver)
    others = torch.arange(ROWS) != 5
    assert result.z[5].isnan().any() and result.iterations < 100
    assert errors(result.z, exact)[others].max() < 1e-4


@torch.no_grad()
def test_a_row_that_diverges_is_reported():
    f = Linear()
    f.rate[7] = 1.5
    with pytest.warns(ConvergenceWarning, match="diverged"):
        assert not f.solve().converged


@pytest.mark.parametrize("scale", [1e-25, 1e22])
@torch.no_grad()
def test_rows_whose_squares_leave_float32_are_solved_too(scale):
    f = Linear()
    f.x[::16] *= scale
    assert errors(f.solve().z.double(), f.exact().double()).max() < 1e-4


@torch.no_grad()
def test_rows_that_go_to_zero_take_no_more_steps():
    f = Linear()
    f.x[::16] = 0
    z0 = torch.ones_like(f.x)
    retiring, plain = f.solve(z0), f.solve(z0, retire_settled=False)
    assert retiring.converged and retiring.iterations <= plain.iterations + 4


@pytest.mark.parametrize("solver", ["picard", "anderson"])
@torch.no_grad()
def test_a_tolerance_below_rounding_ends_as_stalled(solver):
    f = Linear()
    f.x[: ROWS // 2] = 0
    result = f.solve(solver=solver, tol=1e-12)
    assert min(f.rows_seen) < ROWS
    assert result.status is Status.STALLED and result.iterations < 150


class OneStepForAll(Update):
    def step(self, z, fz, residual):
        return fz


@pytest.mark.parametrize(
    "changes",
    [
        {"retire_settled": False},
        {"solver": OneStepForAll},
        {"indexing": (30,)},
        {"return_best": True},
        {"solver": "broyden", "backward_mode": "shine"},
    ],
    ids=str,
)
@torch.no_grad()
def test_settings_that_need_every_row_keep_it(changes):
    f = Linear()
    assert f.solve(**changes).converged and set(f.rows_seen) == {ROWS}


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"args": torch.ones(4, 2)}, TypeError, "must be a tuple"),
        ({"args": (0.5,)}, TypeError, r"args\[0\] must be a tensor"),
        ({"args": (torch.ones(4), torch.ones(2, 2))}, ValueError, r"args\[1\].*each of the 4"),
        ({"args": (torch.ones(4),), "batch_dims": 0}, ValueError, "cannot be 0"),
    ],
)
def test_bad_arguments_are_named(keywords, error, message):
    with pytest.raises(error, match=message):
        fixed_point(lambda z, *_: z, torch.zeros(4, 2), **keywords)


@torch.no_grad()
def test_an_f_that_holds_something_for_each_row_is_told_why_it_got_fewer():
    f = Linear()
    with pytest.raises(RuntimeError, match="Pass every tensor that has a row for each sample"):
        fixed_point(lambda z, x: f(z, x, f.rate), torch.zeros_like(f.x), CONFIG, args=(f.x,))
