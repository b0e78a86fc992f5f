"""A user's own update rule, in every place that takes a built-in one."""

import copy
import pickle
from dataclasses import replace

import pytest
import torch

from silva_networks import SILVALayer, SolverConfig, Update, fixed_point
from silva_networks.solvers import ConvergenceWarning
from silva_networks.solvers.updates import UPDATES, Anderson, Broyden, Picard, update_rule
from tests.solvers.test_backward import Problem, error
from tests.solvers.test_forward import affine, relative


class Momentum(Update):
    accelerated = True
    previous = None

    def step(self, z, fz, residual):
        velocity = 0 if self.previous is None else z - self.previous
        self.previous = z
        return z + self.config.alpha * residual + 0.2 * velocity


class UnrolledMomentum(Momentum):
    name = "unrolled momentum"
    differentiable = True


class MyAnderson(Anderson):
    pass


class MyBroyden(Broyden):
    pass


class Stepless(Update):
    pass


def returning(function):
    class Faulty(Update):
        def step(self, z, fz, residual):
            return function(fz)

    return Faulty


def test_the_rule_takes_its_own_steps_and_starts_afresh_in_each_solve():
    config = SolverConfig(Momentum, max_iter=3, indexing=(1, 2, 3))
    for _ in range(2):
        result = fixed_point(lambda z: z / 2 + 1, torch.zeros(1).double(), config)
        assert [state.item() for state in result.states] == pytest.approx([1, 1.7, 1.99])
        assert result.solver == "Momentum"


@pytest.mark.parametrize(
    ("dtype", "allowed"), [(torch.float64, 1e-13), (torch.float32, 1e-5), (torch.bfloat16, 5e-2)]
)
def test_it_solves_as_exactly_as_the_dtype_allows(dtype, allowed):
    f, z0, exact = affine(0.6, dtype=dtype)
    result = fixed_point(f, z0, SolverConfig(Momentum, 300, tol=1e-20), batch_dims=1)
    assert result.converged
    assert result.z.dtype == dtype
    assert relative(result.z, exact) < allowed


def test_its_divergence_is_reported_under_its_name():
    with pytest.warns(ConvergenceWarning, match="The Momentum solve diverged"):
        fixed_point(lambda z: 30 * z + 1, torch.zeros(3), SolverConfig(Momentum))


@pytest.mark.parametrize(
    ("rule", "mode", "used"),
    [
        (Momentum, "unrolled", "implicit"),
        (Momentum, "implicit", "implicit"),
        (UnrolledMomentum, "unrolled", "unrolled"),
        (UnrolledMomentum, "implicit", "implicit"),
        (MyBroyden, "shine", "shine"),
    ],
)
def test_its_gradient_is_the_exact_one(rule, mode, used):
    problem = Problem(norm=0.6)
    config = SolverConfig(rule, 500, tol=1e-9, backward_mode=mode, shine_refine_steps=20)
    assert error(problem.gradient(config), problem.exact()) < 1e-5
    assert problem.result.info["backward_mode"] == used


def layer_with(config):
    torch.manual_seed(1)
    return SILVALayer(3, 6, self_term="linear", normalize=False, config=config).double()


def test_a_layer_reaches_the_same_state_and_gradient_as_with_picard():
    x, outcomes = torch.randn(5, 3).double(), []
    for solver in (Momentum, "picard"):
        layer = layer_with(SolverConfig(solver, 500, tol=1e-11, backward_tol=1e-10))
        result = layer(x, return_result=True)
        assert result.solver == layer.config.update_rule.name
        outcomes.append((result.z, torch.autograd.grad(result.z.sum(), [*layer.parameters()])))
    torch.testing.assert_close(*outcomes)


@pytest.mark.parametrize(
    ("solver", "reengages"), [("anderson", True), (MyAnderson, True), (Momentum, False)]
)
def test_a_layer_reengages_by_the_rules_property_and_not_its_name(solver, reengages):
    x, config = torch.randn(5, 3).double(), SolverConfig(solver, max_iter=2)
    layer = layer_with(replace(config, reengage=False))
    unfinished = layer(x)
    expected = layer.f(unfinished, x) if reengages else unfinished
    torch.testing.assert_close(layer_with(config)(x), expected)


def test_each_rule_states_its_properties():
    rules = *UPDATES.values(), MyBroyden, UnrolledMomentum, returning(None)
    assert [(r.name, r.differentiable, r.accelerated, r.estimates_inverse) for r in rules] == [
        ("picard", True, False, False),
        ("anderson", False, True, False),
        ("broyden", False, True, True),
        ("pooled", False, True, False),
        ("MyBroyden", False, True, True),
        ("unrolled momentum", True, True, False),
        ("Faulty", False, False, False),
    ]
    assert SolverConfig().update_rule is update_rule("picard") is update_rule(Picard) is Picard


def test_its_config_pastes_pickles_and_copies():
    config = SolverConfig(UnrolledMomentum, alpha=0.5)
    assert repr(config) == "SolverConfig(solver=UnrolledMomentum, alpha=0.5)"
    assert pickle.loads(pickle.dumps(config)) == copy.deepcopy(config) == config
    assert repr(SolverConfig(returning(None))) == "SolverConfig(solver=Faulty)"


@pytest.mark.parametrize(
    "solver", ["Momentum", None, ["picard"], int, Update, Stepless, Momentum.__new__(Momentum), abs]
)
def test_anything_else_is_refused(solver):
    for build in (SolverConfig, update_rule):
        with pytest.raises(ValueError, match=r"solver must be one of picard.*subclass of Update"):
            build(solver)


def test_shine_needs_a_rule_that_estimates_the_inverse():
    with pytest.raises(ValueError, match=r"estimates_inverse.*Momentum"):
        SolverConfig(Momentum, backward_mode="shine")


@pytest.mark.parametrize(
    ("function", "kind", "message"),
    [
        (lambda fz: None, TypeError, "must return a tensor, not NoneType"),
        (lambda fz: fz[:1], ValueError, r"must keep the state's shape.*\(2,\).*\(1,\)"),
        (torch.Tensor.double, ValueError, "must keep.*float32.*float64"),
    ],
)
def test_a_faulty_step_is_blamed_on_the_rule(function, kind, message):
    with pytest.raises(kind, match=f"Faulty.step {message}"):
        fixed_point(lambda z: z / 2 + 1, torch.zeros(2), SolverConfig(returning(function)))
