import pytest
import torch
import torchdeq
from torch import nn
from torchdeq.dropout import VariationalDropout

from silva_audit import audit
from tests import oracle
from tests.zoo.parts import Cell, linear, with_eigenvalues

SOLVERS = {
    "fixed_point_iter": "picard",
    "simple_fixed_point_iter": "picard",
    "anderson": "anderson",
    "broyden": "broyden",
}


class Net(nn.Module):
    def __init__(self, body=None, solver_kwargs=None, **options):
        super().__init__()
        self.cell, self.solver_kwargs = Cell(body or linear(8, 0.8), torch.tanh), solver_kwargs
        self.deq = torchdeq.get_deq(**{"f_tol": 1e-5, "f_max_iter": 60} | options)

    def forward(self, x):
        states, _ = self.deq(
            lambda z: self.cell(z, x), torch.zeros_like(x), solver_kwargs=self.solver_kwargs
        )
        return states[-1]


def expected_radii(model, x, alpha=1.0):
    def f(z):
        return model.cell(z, x)

    return oracle.radii(f, oracle.settle(f, torch.zeros_like(x), alpha), alpha)


@pytest.mark.parametrize("core", ["sliced", "indexing"])
@pytest.mark.parametrize("solver", SOLVERS)
def test_every_solver_and_core(solver, core):
    model, x = (
        Net(f_solver=solver, core=core, n_states=1 + (core == "sliced"), ift=True),
        torch.randn(6, 8),
    )
    report = audit(model, x)
    (point,) = report.points
    assert (report.verdict, point.source, point.solver.name) == (
        "pass",
        "torchdeq",
        SOLVERS[solver],
    )
    assert point.radius == pytest.approx(expected_radii(model.eval(), x), abs=2e-3)
    assert point.gradient.cosine == pytest.approx(1, abs=1e-2)
    assert "forward" not in vars(model.deq)


@pytest.mark.parametrize("solver", SOLVERS)
def test_tuple_states(solver):
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(4, 8), nn.Linear(8, 4)
            self.deq = torchdeq.get_deq(f_solver=solver, f_tol=1e-5, f_max_iter=60)

        def step(self, a, b, x):
            return torch.tanh(self.up(b) + x), torch.tanh(self.down(a))

        def forward(self, x):
            return self.deq(lambda a, b: self.step(a, b, x), (x * 0, x[:, :4] * 0))[0][-1][1]

    model, x = Pair(), torch.randn(5, 8)
    report = audit(model, x)

    def f(state):
        return model.step(*state, x)

    expected = oracle.radii(f, oracle.settle(f, (x * 0, x[:, :4] * 0)))
    assert report.verdict == "pass"
    assert report.points[0].radius == pytest.approx(expected, abs=2e-3)
    assert report.points[0].gradient.cosine > 0.8


@pytest.mark.parametrize("solver", ["fixed_point_iter", "simple_fixed_point_iter"])
def test_the_residual_is_undamped_and_the_settings_are_those_that_ran(solver):
    model = Net(f_solver=solver, solver_kwargs={"tau": 0.1}, eval_f_max_iter=7).eval()
    x = torch.randn(6, 8)
    point, z = audit(model, x).points[0], model(x)
    true = (model.cell(z, x) - z).norm(dim=1) / model.cell(z, x).norm(dim=1)
    assert point.residual == pytest.approx(true.tolist(), rel=1e-4)
    assert (point.solver.alpha, point.solver.max_iter) == (0.1, 7)
    assert point.curves[0].residual[0] == pytest.approx(1)


@pytest.mark.parametrize("norm", ["weight_norm", "spectral_norm"])
def test_normalised_weights_are_refreshed_after_loading(norm):
    def build(body):
        model = Net(body)
        torchdeq.apply_norm(model.cell, norm_type=norm)
        return model.eval()

    saved, loaded = build(with_eigenvalues(8, 0.7)), build(linear(8, 0.1))
    loaded.load_state_dict(saved.state_dict())
    stale, x = loaded.cell.body.weight, torch.randn(6, 8)
    point = audit(loaded, x).points[0]
    torchdeq.reset_norm(saved)
    assert point.radius == pytest.approx(expected_radii(saved, x), abs=2e-3)
    assert loaded.cell.body.weight is stale


@pytest.mark.parametrize(
    ("dropout", "verdict"), [(VariationalDropout, "pass"), (nn.Dropout, "fail")]
)
def test_variational_dropout_passes_where_plain_dropout_fails(dropout, verdict):
    model = Net(nn.Sequential(linear(8), dropout(0.3)))
    model(torch.randn(3, 8))
    assert audit(model, torch.randn(6, 8)).verdict == verdict


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(("gain", "verdict"), [(0.5, "pass"), (-1.2, "fail")])
def test_a_solver_that_is_called_by_hand_has_no_best_so_far_in_its_state(solver, gain, verdict):
    def solve(x):
        def f(z, tau=1.0):
            return torch.tanh(gain * z + x)

        steps = 30 if verdict == "pass" else 4
        return torchdeq.solver.get_solver(solver)(f, torch.zeros_like(x), max_iter=steps, tol=1e-6)[
            0
        ]

    report = audit(solve, torch.randn(6, 8) * torch.logspace(-2, 0.5, 6)[:, None], effort="quick")
    (point,) = report.points
    assert (report.verdict, point.state_shape) == (verdict, [6, 8]), str(report)
