"""Solves, spectra and audits on a simulated device that has no float64."""

from dataclasses import replace

import pytest
import torch

from silva_audit import audit, watch
from silva_networks import SILVALayer, SolverConfig, fixed_point
from silva_networks.diagnostics import spectrum
from silva_networks.samples import row_norms
from tests.mps import DEVICE, REFUSAL, simulated_mps
from tests.zoo.parts import AMPLE, hosted, identity, linear, with_eigenvalues


@pytest.fixture
def mps():
    with simulated_mps() as refusals:
        yield DEVICE
    assert not refusals


def test_the_simulation_refuses_float64_on_the_device_alone():
    with simulated_mps():
        x = torch.ones(3).to(DEVICE) + 1
        assert x.is_mps
        assert x.cpu().double().sum() == 6
        for widen in (x.double, lambda: torch.zeros(3, dtype=torch.float64, device=x.device)):
            with pytest.raises(TypeError, match=REFUSAL):
                widen()


@pytest.mark.parametrize("solver", ["picard", "anderson", "broyden", "pooled"])
@pytest.mark.parametrize("scale", [1e-25, 1])
def test_a_solve_and_its_implicit_gradient_match_the_closed_form(mps, solver, scale):
    config = SolverConfig(solver, 200, 1e-6, stop_mode="relative", backward_mode="implicit")
    weight, x = linear(16).weight.detach(), torch.randn(4, 16)
    inverse = torch.linalg.inv(torch.eye(16).double() - weight)
    weight, there = weight.to(mps), (scale * x).to(mps).requires_grad_()
    result = fixed_point(lambda z: z @ weight + there, torch.zeros_like(there), config, 1)
    (gradient,) = torch.autograd.grad(result.z.sum(), there)
    assert result.converged
    assert result.z.is_mps
    close = {"atol": 1e-4, "rtol": 1e-4}
    torch.testing.assert_close(result.z.cpu().double() / scale, x.double() @ inverse, **close)
    torch.testing.assert_close(gradient.cpu().double(), inverse.sum(1).expand(4, 16), **close)


def test_norms_survive_extreme_scales(mps):
    rows = torch.tensor([[3e-30, 4e-30], [3e30, -4e30], [0, 0], [1, torch.inf]])
    norms = row_norms(rows.to(mps)).tolist()
    assert norms == pytest.approx([5e-30, 5e30, 0, torch.inf], rel=1e-6, abs=0)


@pytest.mark.parametrize("width", [16, 300])
def test_a_planted_radius_is_found(mps, width):
    f, z = with_eigenvalues(width, 0.9j).to(mps), torch.randn(3, width).to(mps)
    assert spectrum(f, z).radius.tolist() == pytest.approx([0.9] * 3, rel=2e-3)


def audit_on_both(model, inputs, **options):
    expected = audit(model, inputs, **options)
    with simulated_mps() as refusals:
        report = audit(model.to(DEVICE), inputs, **options)
    assert not refusals
    assert report.provenance.device == str(DEVICE)
    outcomes = [{(f.rule, f.status) for f in r.findings} for r in (report, expected)]
    assert outcomes[0] == outcomes[1]
    for point, reference in zip(report.points, expected.points, strict=True):
        assert point.unmeasured == reference.unmeasured
        assert point.damped_radius == pytest.approx(reference.damped_radius, rel=5e-3)
    return report


@pytest.mark.parametrize(
    ("host", "width", "eigenvalue", "verdict"),
    [
        ("cortex", 16, -1.3, "fail"),
        ("function", 200, 0.6, "pass"),
        ("loop", 16, 0.6, "pass"),
        ("torchdeq", 16, 0.6, "pass"),
    ],
)
def test_an_audit_matches_the_cpu(host, width, eigenvalue, verdict):
    body, config = with_eigenvalues(width, eigenvalue), replace(AMPLE, max_iter=20)
    model, x = hosted(host, body, torch.randn(4, width), config, identity)
    report = audit_on_both(model, x, labels=torch.arange(4), metric="accuracy")
    assert report.verdict == verdict


def test_graphs_of_several_sizes_match_the_cpu():
    inputs = {
        "x": torch.randn(7, 3),
        "edge_index": torch.tensor([[0, 1, 2, 3, 4, 5], [1, 0, 3, 4, 2, 6]]),
        "batch": torch.tensor([0, 0, 1, 1, 1, 2, 2]),
    }
    assert audit_on_both(SILVALayer(3, 8, "gat", normalize=False, config=AMPLE), inputs).points


def test_a_training_step_is_watched(mps):
    model, x = hosted("cortex", with_eigenvalues(16, 0.6), torch.randn(4, 16), AMPLE, identity)
    with watch(model.to(mps), every=1) as monitor:
        model(x.to(mps)).sum().backward()
    assert monitor.frame.damped_radius.tolist() == pytest.approx([0.6], rel=1e-2)
