"""Advice is pasted into the model, as a user would, and must work."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from silva_audit import audit, audit_fixed_point, mark
from silva_audit.capture.own_solver.attributes import set_attributes
from silva_audit.report.document import FIXED_POINT_RULES
from silva_networks import SolverConfig, fixed_point
from tests.audit.reading import complaints, finding
from tests.audit.test_depth import InlineSecant
from tests.networks.test_spec_samples import run
from tests.zoo import faulty
from tests.zoo.parts import AMPLE, hosted, identity, matrix, with_eigenvalues
from tests.zoo.styles.solvers import anderson


def pasted(point):
    assert point.advice.verified
    return eval(point.advice.config, {"SolverConfig": SolverConfig})


def apply_advice(model, advice):
    """Set the attributes that hold `advice.change`. Returns the function that undoes it."""
    return set_attributes(model, {advice.attributes[k]: v for k, v in advice.change.items()})


CURABLE = {
    "short": faulty.affine(0.9, max_iter=8),
    "oscillating": faulty.tanh(-1.5, scale=0.05),
    "overflowing": faulty.affine(-40.0),
    "spiralling": faulty.affine(0.6 + 0.82j, max_iter=40),
    "far from equilibrium": faulty.crawling,
}


@pytest.mark.parametrize("host", ["cortex", "function"])
@pytest.mark.parametrize("name", CURABLE)
def test_the_pasted_line_makes_the_model_pass(name, host):
    model, x = CURABLE[name](host, 8)
    report = audit(model, x, batch_size=5)
    assert report.verdict == "fail"
    assert any(report.points[0].advice.config in found.remedy for found in report.findings)
    model.config = pasted(report.points[0])
    assert audit(model, x, effort="quick").verdict == "pass"


@pytest.mark.parametrize("host", ["loop", "torchdeq"])
def test_the_line_for_a_foreign_model_works_in_fixed_point(host):
    model, x = CURABLE["oscillating"](host, 8)
    config = pasted(audit(model, x).points[0])
    assert audit_fixed_point(lambda z: model.cell(z, x), 0 * x, config).verdict == "pass"


def test_when_no_damping_helps_the_measured_scale_does():
    model, x = hosted("cortex", matrix(1.3 * torch.eye(4)), torch.randn(3, 4), outer=identity)
    model.config = replace(AMPLE, solver="anderson")
    point = audit(model, x).points[0]
    assert point.advice is None
    assert "real part 1.3" in point.no_advice and "by 0.7 " in point.no_advice
    model.state_network[0].weight.data *= 0.7
    assert audit(model, x).verdict == "pass"


def test_advice_that_fails_on_another_batch_is_not_offered():
    def model(x):
        return fixed_point(lambda z: x * z + 1, 0 * x, replace(AMPLE, max_iter=20), 1).z

    point = audit(model, torch.tensor([[-9.0], [-8.0], [1.2], [0.5]]), batch_size=2).points[0]
    assert point.advice is None and "3 of 4 converge stably" in point.no_advice


def test_an_unconverged_solve_is_blamed_for_its_gradient():
    report = audit(*faulty.affine(0.97, 0.96, max_iter=5)("cortex", 8))
    assert "converge first" in finding(report, "gradient-mismatch").remedy


@pytest.mark.parametrize(
    "first, after, shape, incurable",
    [
        ("import torch\nfrom silva_networks import SILVACortexLayer", "The first", (8, 5), 0),
        ("from silva_networks import SILVAImageCortexClassifier", "The options", (2, 3, 32, 32), 2),
    ],
)
def test_the_specifications_examples_fail_and_get_a_cure_or_a_reason(
    first, after, shape, incurable
):
    model, x = run(first, after)["model"], torch.randn(shape)
    report = audit(model, x)
    assert report.verdict == "fail" and "not-converged" in complaints(report)
    for point in report.points:
        if point.advice:
            model.get_submodule(point.name).config = pasted(point)
    failing = {f.point for f in audit(model, x, effort="quick").findings if f.status == "fail"}
    assert len(failing) == incurable
    assert failing == {p.name for p in report.points if "f jumps" in (p.no_advice or "")}


def advised(model, x, **settings):
    return audit(model, x, select=FIXED_POINT_RULES, **settings)


class Net(nn.Module):
    """z = W z + x, as `solve(net, f, z0)` solves it."""

    def __init__(self, solve, *eigenvalues, **attributes):
        super().__init__()
        torch.manual_seed(0)
        self.W, self.solve = with_eigenvalues(8, *eigenvalues), solve
        vars(self).update(attributes)

    def forward(self, x):
        return self.solve(self, lambda z: self.W(z) + x, torch.zeros_like(x))


def looped(net, f, z):
    for _ in range(net.n_loops):
        z = z + net.damping * (f(z) - z)
    return z


def until_the_batch_settles(net, f, z):
    for _ in range(net.max_steps):
        z, last = f(z), z
        if (z - last).norm() < net.tol * z.norm():
            break
    return z


class Inline(Net):
    def forward(self, x):
        z = torch.zeros_like(x)
        for _ in range(self.n_loops):
            z = self.W(z) + x
        return z


@pytest.mark.parametrize(
    "build, names, edit",
    [
        (lambda: Inline(None, 0.8, n_loops=9), {"n_loops"}, "set `model.n_loops = 60`"),
        (lambda: Net(looped, -1.5, n_loops=40, damping=1.0), {"damping"}, "`model.damping = 0.6"),
        (lambda: Net(until_the_batch_settles, 0.8, max_steps=99, tol=0.01), {"tol"}, "model.tol ="),
        (lambda: faulty.affine(0.8, max_iter=9)("cortex", 8)[0], {"max_iter"}, "model.config ="),
        (
            lambda: faulty.affine(0.8, max_iter=9)("torchdeq", 8)[0],
            {"eval_f_max_iter"},
            "` to `get_deq`",
        ),
    ],
)
def test_the_change_has_the_models_own_names_and_can_be_applied_and_undone(build, names, edit):
    torch.manual_seed(0)
    model, x = build().eval(), torch.randn(6, 8)
    before, advice = model(x), advised(model, x).points[0].advice
    assert advice.change.keys() == names and edit in advice.edit
    undo = apply_advice(model, advice)
    assert advised(model, x).verdict == "pass"
    undo()
    assert torch.equal(model(x), before)


def test_a_solver_function_is_advised_in_its_keywords_with_the_metric_and_the_cost():
    options, calls = {"rounds": 4}, []

    def solve(net, f, z):
        return anderson(lambda z: calls.append(1) or f(z), z, **options)

    model, x = Net(solve, 0.9, -0.8, 0.7j), torch.randn(6, 8)
    labels = x @ torch.linalg.inv(torch.eye(8) - model.W.weight.data).T + 0.1
    report = advised(model, x, labels=labels, batch_size=3)
    advice = report.points[0].advice
    assert advice.change.keys() == {"rounds"} and not advice.replaces_solver
    assert (advice.own_metric, advice.own_calls) == (report.quality.value, 4)
    assert "rounds" not in advice.attributes
    options |= advice.change
    calls.clear()
    errors = torch.cat([model(rows) for rows in x.split(3)]) - labels
    assert advice.calls == len(calls) / 2
    assert advice.metric == pytest.approx(errors.square().mean().item(), rel=1e-3)


def test_a_marked_loop_is_advised_in_steps():
    def solve(net, f, z0):
        z = z0
        for _ in range(steps):
            z = f(z)
        return mark(f, z0, z)

    model, x, steps = Net(solve, 0.8), torch.randn(6, 8), 7
    steps = advised(model, x).points[0].advice.change["steps"]
    assert advised(model, x).verdict == "pass"


@pytest.mark.parametrize("spread, is_named", [(100.0, True), (1.0, False)])
def test_a_stopping_test_on_the_whole_batch_is_named_as_the_cause(spread, is_named):
    """One large sample that is quick hides the others, or else they all stop by the budget."""
    model = Net(until_the_batch_settles, max_steps=99 if is_named else 9, tol=1e-4)
    model.W, x = matrix(torch.tensor([0.1, 0.8]).diag()), torch.tensor([[spread, 0], [0, 1]])
    remedy = finding(advised(model, x), "not-converged").remedy
    assert ("stopping test on the whole batch's norm" in remedy) == is_named


def test_a_change_that_makes_the_metric_clearly_worse_is_not_advised():
    model, x = Inline(None, 0.9, n_loops=5), torch.randn(16, 8)
    point = advised(model, x, labels=model(x).detach(), metric="mse").points[0]
    assert point.advice is None and "but then the mse goes from 0 to" in point.no_advice
    assert "`silva-audit repair` with this audit's options, on training data" in point.no_advice


def test_a_change_that_sends_every_output_to_zero_is_not_advised_without_labels():
    def model(x):
        return fixed_point(lambda z: -z, x, SolverConfig(max_iter=8), 1).z

    point = advised(model, torch.randn(6, 4)).points[0]
    assert point.advice is None and "every input ends at the same state" in point.no_advice


def test_a_cure_for_all_but_a_few_is_told_and_is_advised_within_the_allowed_share():
    def model(x):
        return fixed_point(lambda z: x * z + 1, 0 * x, replace(AMPLE, max_iter=5), 1).z

    x = torch.linspace(0.5, 0.8, 40)[:, None]
    x[17] = 1.0
    point = advised(model, x).points[0]
    assert point.advice is None and "39 of 40 converge" in point.no_advice
    assert "`allowed-share = 0.03`" in point.no_advice
    advice = advised(model, x, allowed_share=0.03).points[0].advice
    assert (advice.change.keys(), advice.missed) == ({"max_iter"}, 1)


def test_an_inline_accelerated_solver_gets_more_steps_before_it_is_replaced():
    model, x = InlineSecant(None, steps=4), torch.randn(6, 6)
    model.body = with_eigenvalues(6, 0.8)
    advice = advised(model, x).points[0].advice
    assert advice.change.keys() == {"steps"}
    apply_advice(model, advice)
    assert advised(model, x).verdict == "pass"


def test_a_long_loop_that_ends_unstable_is_refused_before_the_whole_model_runs_it():
    """The second mode is unstable, but no input excites it. The first needs hundreds of steps."""
    model = Inline(None, 0.9, n_loops=5)
    model.W, x = matrix(torch.tensor([0.995, 1.01]).diag()), torch.tensor([[1.0, 0]] * 4)
    depths = []
    model.register_forward_pre_hook(lambda module, _: depths.append(module.n_loops))
    point = advised(model, x).points[0]
    assert point.advice is None and "real part 1.01" in point.no_advice
    assert any(trial.solver == "picard" and (trial.iterations or 0) > 100 for trial in point.trials)
    assert max(depths) < 100
