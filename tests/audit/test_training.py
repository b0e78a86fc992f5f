"""Faults that show only in training, and healthy models that do something else there."""

from types import ModuleType

import pytest
import torch
from torch import is_grad_enabled, nn
from torch.nn.functional import dropout, normalize
from torchdeq import get_deq
from torchdeq.loss import jac_reg, power_method

from silva_audit import audit
from silva_networks import SolverConfig, fixed_point
from tests.zoo.auditing import tripped


def looped(model, f, z, steps=14):
    for _ in range(steps):
        z = f(z)
    return z


def then_attached(model, f, z):
    with torch.no_grad():
        z = looped(model, f, z)
    return f(z)


def by_torchdeq(model, f, z):
    return model.deq(f, z)[0][-1]


def by_fixed_point(model, f, z):
    return fixed_point(f, z, SolverConfig("picard", alpha=1.0, backward_mode="implicit")).z


SOLVERS = [looped, then_attached, by_torchdeq, by_fixed_point]


class Model(nn.Module):
    """A contraction with `inner(model, h)` in its f, and `extra(model, z, x)` after training's."""

    def __init__(self, solve=looped, inner=lambda model, h: h, extra=lambda model, z, x: z):
        super().__init__()
        torch.manual_seed(0)
        self.solve, self.inner, self.extra = solve, inner, extra
        self.body, self.other, self.norm = nn.Linear(4, 4), nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.deq = get_deq(f_solver="fixed_point_iter", f_max_iter=20, f_tol=1e-6, grad=[3])

    def step(self, z, x):
        return torch.tanh(0.3 * self.inner(self, self.body(z)) + x)

    def forward(self, x):
        z = self.solve(self, lambda z: self.step(z, x), torch.zeros_like(x))
        return self.extra(self, z, x) if self.training else z


def audited(model, x=None, **settings):
    report = audit(model.eval(), torch.randn(3, 4) if x is None else x, effort="quick", **settings)
    assert type(torch) is ModuleType
    return report


def failures(model, x=None, **settings):
    """Return the rules that fail. If there are none, the model must pass."""
    report = audited(model, x, **settings)
    assert report.verdict != "inconclusive"
    return tripped(report, "fail")


def message(report, rule):
    return " ".join(each.message for each in report.findings if each.rule == rule)


@pytest.mark.parametrize("solve", SOLVERS)
@pytest.mark.parametrize(
    "is_on",
    [
        lambda model, h: model.training and torch.is_grad_enabled(),
        lambda model, h: model.training and h.requires_grad,
        lambda model, h: torch.is_grad_enabled(),
    ],
)
def test_dropout_that_waits_for_gradients_fails(solve, is_on):
    model = Model(solve, lambda model, h: dropout(h, 0.3, is_on(model, h)))
    assert "random-transition" in failures(model)


class Inline(Model):
    def forward(self, x):
        z, is_on = torch.zeros_like(x), self.is_on()
        for _ in range(14):
            z = torch.tanh(0.3 * dropout(self.body(z), 0.3, is_on) + x)
        return z


@pytest.mark.parametrize(
    "is_on",
    [lambda model: torch.is_grad_enabled(), lambda model: model.training and is_grad_enabled()],
)
def test_a_grad_mode_that_is_read_before_the_solve_reaches_it(is_on):
    assert failures(type("Decided", (Inline,), {"is_on": is_on})()) == {"random-transition"}


def checkpointed(model, h):
    if model.training and torch.is_grad_enabled():
        return torch.utils.checkpoint.checkpoint(torch.sin, h, use_reentrant=False)
    return h.sin()


def hooked(model, h):
    if model.training and h.requires_grad:
        h.register_hook(lambda gradient: gradient.clamp(-1, 1))
        model.last = h
    return h


@pytest.mark.parametrize("solve", SOLVERS)
@pytest.mark.parametrize("inner", [checkpointed, hooked])
def test_a_transition_may_ask_about_gradients(solve, inner):
    assert failures(Model(solve, inner)) == set()


@pytest.mark.parametrize("solve", SOLVERS)
@pytest.mark.parametrize("needs_gradients", [False, True])
def test_nan_in_train_mode_fails(solve, needs_gradients):
    def inner(model, h):
        is_broken = model.training and (torch.is_grad_enabled() or not needs_gradients)
        return (h - 9).sqrt() if is_broken else h

    report = audited(Model(solve, inner))
    assert "non-finite" in tripped(report, "fail")
    assert "In train mode the state" in message(report, "non-finite")


def test_nan_in_train_mode_names_its_sample_in_any_batch():
    class BreaksOnLargeInputs(Model):
        def step(self, z, x):
            return super().step(z, x + 0 * (5 - x).sqrt() if self.training else x)

    x = torch.randn(8, 4)
    x[6, 0] = 6
    assert audited(BreaksOnLargeInputs(), x, batch_size=4).points[0].broken_in_training == [6]


class Standardises(Model):
    def forward(self, x):
        return super().forward((x - x.mean(0)) / x.std(0) if self.training else x)


class Normalises(Model):
    def forward(self, x):
        return super().forward(self.norm(x))


@pytest.mark.parametrize("kind", [Standardises, Normalises])
@pytest.mark.parametrize(
    "x", [torch.ones(1, 4), torch.ones(2, 4), torch.eye(4)[:3] + torch.eye(4)[1:]]
)
def test_the_statistics_of_a_batch_without_spread_are_no_fault(kind, x):
    assert failures(kind(), x, batch_size=2 if len(x) < 3 else 3) == set()


def test_the_statistics_of_a_subset_or_a_last_row_are_no_fault():
    report = audit(Standardises().eval(), torch.randn(4, 4), batch_size=3, subset=1)
    assert report.verdict == "pass"


def second_solve(solve, inner):
    def extra(model, z, x):
        def g(w):
            return torch.tanh(0.3 * inner(model, model.other(w)) + z)

        return z + solve(model, g, torch.zeros_like(z))

    return extra


@pytest.mark.parametrize("first", [looped, by_fixed_point])
@pytest.mark.parametrize("second", [looped, by_torchdeq, by_fixed_point])
@pytest.mark.parametrize(
    ("inner", "expected"),
    [
        (lambda model, h: h, set()),
        (lambda model, h: dropout(h, 0.3), {"random-transition"}),
        (lambda model, h: model.norm(h), {"stateful-transition"}),
    ],
)
def test_a_solve_that_only_training_runs_is_judged(first, second, inner, expected):
    report = audited(Model(first, extra=second_solve(second, inner)))
    assert tripped(report, "fail") == expected
    assert report.verdict == ("fail" if expected else "pass")
    assert "only training runs" in message(report, min(expected, default="random-transition"))


def test_nan_in_a_solve_that_only_training_runs_fails():
    extra = second_solve(by_fixed_point, lambda model, h: (h - 9).sqrt())
    assert failures(Model(extra=extra)) == {"non-finite"}


def deep_supervision(model, z, x):
    outputs = []
    for _ in range(3):
        z = model.solve(model, lambda z: model.step(z, x), z.detach())
        outputs.append(dropout(model.other(z), 0.3))
    return sum(outputs)


def unrolled_steps(model, z, x):
    for _ in range(4):
        z = model.step(z, x)
    return dropout(z, 0.3)


def with_graph(penalty):
    def extra(model, z, x):
        with torch.enable_grad():
            leaf = z.detach().requires_grad_()
            return z + penalty(model.step(leaf, x), leaf)

    return extra


def power_iteration(fz, z):
    v = torch.randn_like(z)
    for _ in range(6):
        v = normalize(torch.autograd.grad(fz, z, v, retain_graph=True)[0])
    return torch.autograd.grad(fz, z, v, create_graph=True)[0].norm()


def augmentation(model, z, x):
    for _ in range(5):
        z = 0.9 * z + 0.1 * torch.randn_like(z)
    return z


def several_masks(model, z, x):
    total = torch.zeros_like(z)
    for _ in range(5):
        total = total + model.other(dropout(z, 0.3))
    return total


@pytest.mark.parametrize("solve", [then_attached, by_torchdeq])
@pytest.mark.parametrize(
    "extra",
    [
        deep_supervision,
        unrolled_steps,
        with_graph(power_iteration),
        with_graph(lambda fz, z: power_method(fz, z, 6)[1].mean()),
        with_graph(lambda fz, z: jac_reg(fz, z, vecs=5)),
        augmentation,
        several_masks,
    ],
)
def test_other_loops_of_training_are_no_fault(solve, extra):
    assert failures(Model(solve, extra=extra)) == set()


def scheduled(model, z, x):
    for k in range(6):
        z = torch.tanh(dropout(model.other(z), 0.3) / (k + 2) + x)
    return z


@pytest.mark.parametrize("extra", [scheduled, augmentation])
def test_a_loop_of_training_that_is_not_tried_is_named(extra):
    assert "only in train mode, and was not tried" in message(
        audited(Model(extra=extra)), "random-transition"
    )


@pytest.mark.parametrize("solve", [looped, by_fixed_point])
@pytest.mark.parametrize(
    ("change", "warns"), [(torch.Tensor.detach, True), (lambda h: 0.9 * h.relu(), False)]
)
def test_a_derivative_that_is_cut_only_in_training_warns(solve, change, warns):
    model = Model(solve, lambda model, h: h + model.other(change(h)) if model.training else h)
    del model.norm
    report = audit(model.eval(), torch.randn(3, 4), select=["gradient-mismatch"])
    (found,) = (each for each in report.findings if each.rule == "gradient-mismatch")
    assert found.status == ("warn" if warns else "pass")
    assert ("autodiff's Jacobian" in found.message) == warns
