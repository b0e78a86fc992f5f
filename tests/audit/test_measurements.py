"""Each figure against dense float64 algebra, and the module that each rule names."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import silva_networks as silva
from silva_audit import audit, audit_fixed_point
from tests import oracle
from tests.audit.reading import complaints, finding
from tests.zoo import faulty
from tests.zoo.parts import AMPLE, Apply, hosted, identity, linear, matrix, sheared


def jacobians(weight, x, z):
    """Those of tanh(z W^T + x), (samples, n, n)."""
    weight = weight.detach().double()
    return (1 - torch.tanh(z.double() @ weight.T + x) ** 2)[:, :, None] * weight


@pytest.mark.parametrize("width", [12, 200])
def test_norms_singular_values_and_distances(width):
    body, x = linear(width, 1.2), 0.5 * torch.randn(8, width)
    model, _ = hosted("function", body, x, replace(AMPLE, tol=8e-4))
    point, z = audit(model, x).points[0], model(x).detach().double()
    dense, frobenius = jacobians(body.weight, x, z), torch.tensor(point.jacobian_norm)
    deviations = (frobenius - dense.norm(dim=(1, 2))) / torch.tensor(point.jacobian_norm_error)
    assert 0.1 < deviations.abs().max() < 4
    assert frobenius.tolist() == pytest.approx(dense.norm(dim=(1, 2)).tolist(), rel=0.15)
    assert point.jacobian_norm_per_element == pytest.approx((frobenius**2 / width).tolist())
    singular = torch.linalg.matrix_norm(dense, 2)[point.growth.samples]
    assert point.growth.singular_value == pytest.approx(singular.tolist(), rel=2e-2)
    exact = oracle.settle(lambda z: torch.tanh(z @ body.weight.double().T + x), z)
    distance = (z - exact).norm(dim=1) / exact.norm(dim=1)
    assert point.distance == pytest.approx(distance.tolist(), rel=0.05, abs=2e-7)


@pytest.mark.parametrize("alpha", [1.0, 0.3])
def test_transient_growth(alpha):
    body = sheared(10, 25)
    model, x = hosted("function", body, torch.randn(3, 10), replace(AMPLE, alpha=alpha), identity)
    step = torch.lerp(torch.eye(10), body.weight.detach(), alpha).double()
    peak = max(torch.linalg.matrix_norm(step.matrix_power(k), 2) for k in range(1, 60))
    assert audit(model, x).points[0].growth.peak == pytest.approx([peak.item()] * 3, rel=0.1)


def test_the_observed_rate_and_the_iterations_needed():
    def point(steps):
        config = replace(AMPLE, max_iter=steps)
        return audit_fixed_point(lambda z: 0.8 * z + 1, torch.zeros(1, 2), config).points[0]

    needed = next(k for k in range(99) if 0.8**k * 0.2 / (1 - 0.8 ** (k + 1)) <= 1e-3)
    assert point(300).iterations_needed == [needed]
    assert point(10).iterations_needed == pytest.approx([needed], abs=1)
    assert point(10).observed_rate == pytest.approx([0.8], abs=1e-3)


def test_a_cycle_gets_no_forecast_and_no_near_critical_warning():
    def f(z):
        return -0.99 * z - torch.tanh(50 * z) / 100

    report = audit_fixed_point(f, torch.ones(2, 1), AMPLE)
    assert report.points[0].damped_radius == pytest.approx([0.99, 0.99], abs=1e-3)
    assert report.points[0].iterations_needed == [None, None]
    assert {"unstable", "near-critical"} & complaints(report) == {"unstable"}


@pytest.mark.parametrize("mode, size", [("jfb", 0.1), ("implicit", 1.0), ("unrolled", 1.0)])
def test_the_size_of_the_training_gradient(mode, size):
    """With J = 0.9 I, a one-step gradient is exactly a tenth of the implicit one."""
    config = replace(AMPLE, backward_mode=mode)
    model, x = hosted("function", matrix(0.9 * torch.eye(4)), torch.randn(5, 4), config, identity)
    gradient = audit(model, x).points[0].gradient
    assert (gradient.cosine, gradient.size_ratio) == pytest.approx((1, size), abs=2e-3)


def test_the_cosine_of_the_training_gradient():
    """Over many samples, the cosine tends to that of I and (I - J)^-1 as matrices."""
    slopes = torch.linspace(-0.9, 0.9, 64)
    config = replace(AMPLE, backward_mode="jfb")
    x = torch.randn(64, 64) * (1 - slopes)
    gradient = (
        audit(*hosted("function", matrix(slopes.diag()), x, config, identity)).points[0].gradient
    )
    gain = 1 / (1 - slopes)
    assert gradient.cosine == pytest.approx(float(gain.sum() / gain.norm() / 8), abs=0.05)


def test_a_gradient_of_nan_is_reported():
    body = nn.Sequential(linear(4), Apply(lambda z: z.square().sum(1, True).sqrt() / 4))
    report = audit(*hosted("function", body, torch.randn(3, 4)))
    assert "NaN" in finding(report, "gradient-mismatch").message


def test_an_unmeasured_gradient_leaves_no_record():
    point = audit(*faulty.inside(lambda _: nn.Dropout(0.2))("cortex", 8)).points[0]
    assert point.gradient is None and "gradient" in point.unmeasured


def test_drift_counts_the_predictions_that_change():
    point, x = hosted("cortex", linear(8, 0.95), torch.randn(60, 8), replace(AMPLE, max_iter=1))
    model = nn.Sequential(point, nn.Linear(8, 5))
    drift, early = audit(model, x).points[0].drift, model(x)
    point.config = AMPLE
    final = model(x)
    assert drift.own_flips == (early.argmax(1) != final.argmax(1)).sum() > 0
    change = (early - final).norm() / max(early.norm(), final.norm())
    assert drift.own_change == pytest.approx(change.item(), rel=1e-2)


def cortex(width=6, **slots):
    return silva.SILVACortexLayer(
        input_encoder=nn.Identity(), **{"normalize": False, "config": AMPLE} | slots
    )


BOUNDED = {
    "block": lambda: (silva.silva_fixed_point_block(6, 6), (6,)),
    "two branches": lambda: (cortex(state_network=linear(6), self_terms=linear(6, 0.3)), (6,)),
    "gelu": lambda: (cortex(state_network=matrix(torch.eye(6) / 2), activation=nn.GELU()), (6,)),
    "narrow": lambda: (cortex(global_terms=nn.Linear(6, 1)), (6,)),
    "convolution": lambda: (cortex(state_network=nn.Conv2d(2, 2, 3, padding=1)), (2, 3, 3)),
    "depthwise": lambda: (cortex(state_network=nn.Conv1d(4, 4, 3, 1, 1, groups=2)), (4, 3)),
    "mlp": lambda: (cortex(state_network=silva.silva_point_architecture("mlp", dim=6)), (6,)),
}


@pytest.mark.parametrize("name", BOUNDED)
def test_no_state_beats_the_contraction_bound(name):
    model, shape = BOUNDED[name]()
    x = torch.randn(2, *shape)
    bound, maps = audit(model, x).points[0].contraction_bound, []
    with silva.solvers.observing(lambda problem: maps.append(problem.f) or problem.run()):
        model(torch.zeros(300, *shape))
    z = torch.randn(300, *shape) * torch.logspace(-2, 0.5, 300).view(-1, *[1] * len(shape))
    dense = torch.func.jacrev(lambda z: maps[0](z).sum(0).flatten())(z).flatten(2).transpose(0, 1)
    steepest = torch.linalg.matrix_norm(dense, 2).max().item()
    assert steepest <= bound * (1 + 1e-5) < 30 * steepest


@pytest.mark.parametrize(
    "slots", [{"normalize": True, "state_dim": 6}, {"state_network": Apply(torch.sin)}]
)
def test_no_bound_is_claimed_for_a_part_without_a_known_constant(slots):
    model = cortex(**{"state_network": linear(6)} | slots)
    assert audit(model, torch.randn(2, 6)).points[0].contraction_bound is None


def test_the_branch_that_drives_the_instability_is_named():
    weak, strong = matrix(0.2 * torch.eye(6)), matrix(1.1 * torch.eye(6))
    report = audit(cortex(state_network=weak, self_terms=strong), torch.zeros(2, 6))
    without = {term.role: term.radius_without for term in report.points[0].terms}
    assert (without["B"], without["H"]) == pytest.approx((1.1, 0.2), abs=2e-2)
    assert "The branch self_terms.0 drives it most" in finding(report, "unstable").message


def test_links_between_points_are_recorded():
    points = [cortex(state_network=linear(6)) for _ in range(3)]
    model = silva.SILVACortexNetwork(points, links=["relu", nn.Linear(6, 6)])
    report = audit(model, torch.randn(2, 6), effort="quick")
    assert [point.link for point in report.points] == [None, "ReLU", "Linear"]


CULPRITS = {
    "random-transition": faulty.FunctionalDropout,
    "stateful-transition": lambda: nn.BatchNorm1d(8),
    "coupled-samples": lambda: Apply(lambda z: z - z.mean(0)),
    "wrong-jacobian": lambda: Apply(torch.Tensor.detach),
    "discontinuous-transition": lambda: Apply(lambda z: z + 0.004 * (50 * z).round()),
}


@pytest.mark.parametrize("host, body", [("cortex", "state_network.0"), ("loop", "cell.body")])
@pytest.mark.parametrize("rule", CULPRITS)
def test_a_rule_names_the_module_to_blame(rule, host, body):
    parts = nn.Sequential(linear(8), nn.Sequential(nn.Tanh(), CULPRITS[rule]()), linear(8, 0.3))
    model, x = hosted(host, parts, torch.randn(12, 8))
    assert finding(audit(nn.Sequential(model), x, select=[rule]), rule).where == f"0.{body}.1.1"


def test_a_parameter_without_a_gradient_is_named():
    found = finding(audit(*faulty.forgotten_parameter("cortex", 8)), "gradient-mismatch")
    assert found.where == "1.gain" and "1.gain.weight" in found.message


def test_the_gradient_of_a_loop_whose_result_only_the_next_solve_reads():
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = linear(8), linear(8)

        def forward(self, x):
            with torch.no_grad():
                z = silva.fixed_point(lambda z: torch.tanh(self.first(z) + x), 0 * x, AMPLE).z
            for _ in range(30):
                z = torch.tanh(self.first(z) + x)
            return silva.fixed_point(lambda y: torch.tanh(self.second(y) + z), 0 * x, AMPLE).z

    point = audit(Two(), torch.randn(4, 8), select=["gradient-mismatch"]).points[0]
    assert point.gradient.cosine == pytest.approx(1, abs=1e-3)
    assert point.gradient.size_ratio == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("faulty_point", [0, 1])
def test_a_backward_hook_that_removes_itself_and_then_raises(faulty_point):
    class Hooked(nn.Module):
        def __init__(self):
            super().__init__()
            self.bodies = nn.ModuleList([linear(8), linear(8)])

        def solved(self, body, x):
            z = silva.fixed_point(lambda z: torch.tanh(body(z) + x), 0 * x, AMPLE).z

            def hook(grad):
                handle.remove()
                raise ValueError("no adjoint")

            if z.requires_grad and body is self.bodies[faulty_point]:
                handle = z.register_hook(hook)
            return z

        def forward(self, x):
            return self.solved(self.bodies[1], self.solved(self.bodies[0], x))

    report = audit(Hooked(), torch.randn(4, 8), select=["gradient-mismatch"])
    assert any(f.status == "warn" and "no adjoint" in f.message for f in report.findings)
