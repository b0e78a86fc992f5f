import pytest
import torch

from silva_networks import SolverConfig, fixed_point
from silva_networks.solvers import ConvergenceWarning

SOLVERS = ["picard", "anderson", "broyden", "pooled"]


class Problem:
    """A tanh map in float64, with its exact gradient by dense linear algebra."""

    def __init__(self, mixing=0.0, norm=0.9):
        weight = torch.randn(7, 7).double()
        self.weight = (norm * weight / torch.linalg.matrix_norm(weight, 2)).requires_grad_()
        self.x = (0.3 * torch.randn(4, 7).double()).requires_grad_()
        self.cotangent, self.mixing = torch.randn(4, 7).double(), mixing
        self.z = torch.zeros(4, 7).double()
        with torch.no_grad():
            for _ in range(2000):
                self.z = self(self.z)
        self.jacobian = torch.autograd.functional.jacobian(self, self.z).reshape(28, 28)

    def __call__(self, z):
        return torch.tanh((z + self.mixing * z.roll(1, 0)) @ self.weight + self.x)

    def through(self, u):
        grads = torch.autograd.grad(self(self.z), (self.weight, self.x), u.view(4, 7))
        return torch.cat([grad.flatten() for grad in grads])

    def exact(self):
        return self.through(
            torch.linalg.solve(torch.eye(28) - self.jacobian.T, self.cotangent.flatten())
        )

    def gradient(self, config, z0=None, scale=1.0):
        self.result = fixed_point(self, 0 * self.z if z0 is None else z0, config, batch_dims=1)
        grads = torch.autograd.grad(self.result.z, (self.weight, self.x), scale * self.cotangent)
        return torch.cat([grad.flatten() for grad in grads]) / scale


def error(found, wanted):
    return ((found - wanted).norm() / wanted.norm()).item()


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("mode", ["unrolled", "implicit"])
@pytest.mark.parametrize("alpha", [1.0, 0.2])
def test_the_gradient_is_the_exact_one(solver, mode, alpha):
    problem, config = Problem(), SolverConfig(solver, 500, alpha=alpha, backward_mode=mode)
    assert error(problem.gradient(config), problem.exact()) < 1e-4


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("offset", [0.0, 1e-5])
def test_the_gradient_does_not_depend_on_the_start(solver, offset):
    problem = Problem()
    found = problem.gradient(SolverConfig(solver, alpha=0.5), problem.z + offset)
    assert error(found, problem.exact()) < 1e-4


@pytest.mark.parametrize("backward_solver", ["gmres", *SOLVERS])
@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
def test_the_gradient_does_not_depend_on_the_scale_of_the_loss(backward_solver, scale):
    problem = Problem()
    config = SolverConfig(max_iter=200, backward_mode="implicit", backward_solver=backward_solver)
    assert error(problem.gradient(config, scale=scale), problem.exact()) < 1e-4
    assert problem.result.info["backward_converged"]


@pytest.mark.parametrize("mixing", [0.3, 1e-3])
def test_rows_that_interact_against_their_promise_still_get_the_exact_gradient(mixing):
    problem = Problem(mixing, norm=0.7)
    config = SolverConfig(max_iter=200, backward_mode="implicit")
    assert error(problem.gradient(config), problem.exact()) < 1e-4


@pytest.mark.parametrize(
    ("options", "terms"),
    [
        ({"backward_mode": "jfb"}, 1),
        ({"backward_mode": "phantom", "phantom_steps": 3, "phantom_tau": 0.5}, 3),
        ({"backward_mode": "neumann", "neumann_terms": 4, "alpha": 0.5}, 4),
    ],
)
def test_the_cheap_modes_are_truncated_neumann_series(options, terms):
    problem, step = Problem(), 1.0 if terms == 1 else 0.5
    damped = (1 - step) * torch.eye(28) + step * problem.jacobian.T
    u = step * sum(damped.matrix_power(n) for n in range(terms)) @ problem.cotangent.flatten()
    found = problem.gradient(SolverConfig(max_iter=500, tol=1e-10, **options))
    assert error(found, problem.through(u)) < 1e-7
    assert problem.result.converged


def test_shine_refines_towards_the_exact_gradient():
    problem = Problem(norm=0.6)
    configs = (
        SolverConfig("broyden", backward_mode="shine", shine_refine_steps=n) for n in (0, 20)
    )
    rough, refined = (error(problem.gradient(config), problem.exact()) for config in configs)
    assert refined < 1e-4 < rough < 0.5


def test_an_unfinished_picard_solve_is_differentiated_as_it_ran_and_twice():
    problem = Problem()

    def state(x):
        return fixed_point(
            lambda z: torch.tanh(z @ problem.weight + x), 0 * x, SolverConfig(max_iter=4, alpha=0.5)
        ).z

    assert torch.autograd.gradcheck(state, problem.x)
    assert torch.autograd.gradgradcheck(state, problem.x)


def test_an_implicit_gradient_runs_twice_and_refuses_a_second_derivative():
    problem = Problem()
    loss = fixed_point(problem, 0 * problem.z, SolverConfig("anderson")).z.sum()
    first, second = (torch.autograd.grad(loss, problem.x, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
    with pytest.raises(RuntimeError, match="differentiated again"):
        torch.autograd.grad(loss, problem.x, create_graph=True)


def test_a_short_backward_solve_warns():
    problem = Problem()
    with pytest.warns(ConvergenceWarning, match="gradient is inexact"):
        problem.gradient(SolverConfig(max_iter=200, backward_mode="implicit", backward_max_iter=2))
    assert problem.result.info["backward_converged"] is False


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_state_needs_no_gradient_unless_f_has_something_to_train(solver):
    assert not fixed_point(
        lambda z: z / 2 + 1, torch.zeros(2), SolverConfig(solver)
    ).z.requires_grad
    x = torch.ones(2, requires_grad=True)
    fixed_point(lambda z: 3 * x, torch.zeros(2), SolverConfig(solver)).z.sum().backward()
    assert x.grad.tolist() == [3, 3]


def test_implicit_backward_keeps_as_much_at_10_iterations_as_at_1000():
    rate = torch.full((50,), 0.999, requires_grad=True)

    def kept(iterations):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: sizes.append(t.numel()) or t, lambda t: t
        ):
            config = SolverConfig(max_iter=iterations, backward_mode="implicit")
            assert (
                fixed_point(lambda z: rate * z + 1, torch.zeros(50), config).iterations
                == iterations
            )
        return sum(sizes)

    assert 0 < kept(10) == kept(1000)


def test_an_implicit_gradient_under_a_transform_says_what_to_use_instead():
    def solved(x, **settings):
        config = SolverConfig(tol=1e-9, **settings)
        return fixed_point(lambda z: z / 2 + x, torch.zeros_like(x), config).z.sum()

    x = torch.ones(3, dtype=torch.float64)
    with pytest.raises(RuntimeError, match=r"implicit gradient.*torch.func.*'unrolled'"):
        torch.func.grad(solved)(x, solver="anderson")
    torch.testing.assert_close(torch.func.grad(solved)(x, backward_mode="unrolled"), 2 * x)
