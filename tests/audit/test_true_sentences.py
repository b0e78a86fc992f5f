"""What a report says of a looped model, against what that model really does."""

import math

import pytest
import torch
from torch import nn

from silva_audit import audit, audit_fixed_point
from silva_audit.report.depth import HELD_STEP
from silva_networks import SolverConfig
from tests.audit.reading import finding

X = torch.randn(12, 4, generator=torch.Generator().manual_seed(1))
SOLVE_RULES = ["not-converged", "unstable"]


class Loop(nn.Module):
    """Runs `step(net, z, x)` for `n` rounds, from `start` times the input."""

    def __init__(self, step, n=4, start=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.step, self.n, self.start = nn.Linear(4, 4), step, n, start

    def forward(self, x):
        z = self.start * x
        for _ in range(self.n):
            z = self.step(self, z, x)
        return z


class FromOne(Loop):
    def forward(self, x):
        z = x
        for _ in range(1, self.n):
            z = self.step(self, z, x)
        return z


class HandedOn(Loop):
    def forward(self, x):
        return self.run(x, self.n)

    def run(self, z, steps):
        for _ in range(steps):
            z = z + self.body(z).tanh() / steps
        return z


class Literal(Loop):
    """Its attribute equals its depth by chance."""

    def forward(self, x):
        z = x
        for _ in range(4):
            z = z + self.body(z).tanh() / self.n
        return z


def euler(net, z, x):
    return z + net.body(z).tanh() / net.n


def words(report):
    return " ".join(str(report).split())


def test_steps_that_shrink_towards_a_length_above_zero_drift():
    """As in a pre-norm transformer. The last row's steps shrink as slowly, but to nothing."""
    least = torch.tensor([[2.0], [0.2], [0.0]])

    def f(z):
        return z + least + 1 - (z / 3000).tanh() - (least == 0) * z / 3000

    config = SolverConfig("picard", alpha=1.0, max_iter=4)
    report = audit_fixed_point(
        f, torch.ones(3, 2), config, select=["non-finite"], expect="fixed-depth"
    )
    assert report.points[0].regime == ["drifts", "drifts", "settles"]


@pytest.mark.parametrize("kind, offset", [(Loop, 0), (FromOne, 1), (HandedOn, 0)])
def test_the_curve_follows_a_step_that_depends_on_the_depth(kind, offset):
    model = kind(euler, 4 + offset)
    labels = model(X).detach() + X.flip(0)
    report = audit(model, X, labels=labels, expect="fixed-depth", select=["overthinking"])
    depth, truth = report.points[0].depth, []
    assert model.n == 4 + offset and not depth.holds_step and depth.steps[-1] == 16
    for steps in depth.steps:
        model.n = steps + offset
        truth.append((model(X) - labels).square().mean().item())
    assert depth.metric == pytest.approx(truth, rel=1e-4)
    assert finding(report, "overthinking").status == "pass"


def test_a_budget_that_cannot_be_set_is_said_to_hold_the_step():
    model = Literal(None)
    labels = model(X).detach()
    report = audit(model, X, labels=labels, expect="fixed-depth", select=["overthinking"])
    assert HELD_STEP in finding(report, "overthinking").message


def test_advice_does_not_raise_a_budget_that_shrinks_the_step():
    model = Loop(lambda net, z, x: z + 2 * (x + 0.1 * net.body(z).tanh() - z) / net.n, start=0.0)
    advice = audit(model, X, select=SOLVE_RULES).points[0].advice
    assert advice.change.keys() == {"steps"} and "the step held fixed" in advice.effect
    z = 0 * X
    for _ in range(advice.change["steps"]):
        z = model.step(model, z, X)
    assert (model.step(model, z, X) - z).norm() < 1e-3 * z.norm()


@pytest.mark.parametrize(
    "step, start, says",
    [
        (lambda net, z, x: z + 0 * net.body(z), 1.0, "does nothing"),
        (lambda net, z, x: (0.3 * net.body(z) + 1e-8 * x).tanh(), 0.0, "same state"),
        (lambda net, z, x: 0.9 * z + 0.1 * (1e-6 * net.body(z) + x).tanh(), 0.0, "undamped step"),
        (lambda net, z, x: 0.5 * z + 0.5 * (0.03 * net.body(z) + x).tanh(), 0.0, "depends on"),
        (lambda net, z, x: z + 1e-4 * net.body(z), 1.0, "depends on"),
        (lambda net, z, x: (0.3 * net.body(z) + 1e-4 * x).tanh(), 0.0, "different states"),
        (lambda net, z, x: (0.3 * net.body(z) + 1e-4 * x).tanh(), 1.0, "different states"),
        (lambda net, z, x: 0.3 * z.roll(1, 1) + 1e-8 * x, 0.0, "different states"),
        (lambda net, z, x: x + 0.3 * (z - x).tanh(), 1.0, "starts at a fixed point"),
    ],
)
def test_a_loop_is_idle_if_nothing_but_rounding_or_damping_acts(step, start, says):
    idle = finding(
        audit(Loop(step, 16, start), X, select=["idle-loop"], expect="fixed-depth"), "idle-loop"
    )
    assert says in idle.message
    assert (idle.status == "warn") == (says in ("does nothing", "same state", "undamped step"))


def test_samples_that_the_advice_brings_to_rest_are_said_to_settle():
    config = SolverConfig(alpha=1.0, max_iter=10)
    report = audit_fixed_point(lambda z: z + 0.05 * (50 - z).tanh(), torch.ones(2, 2), config)
    point = report.points[0]
    assert point.advice.change.keys() == {"max_iter"} and point.regime == 2 * ["settles"]
    z, steps = 1.0, 0
    while (step := 0.05 * math.tanh(50 - z)) > 1e-3 * (z + step):
        z, steps = z + step, steps + 1
    assert point.steps_needed == pytest.approx([steps, steps], abs=1)
    assert "Does it settle? Yes, if it runs longer" in words(report)
    assert "drift" not in finding(report, "not-converged").message
    assert "no solver found" not in finding(report, "unstable").message


def test_a_cycle_that_damping_cures_settles_with_that_change_or_is_refused_in_a_sentence():
    model = Loop(lambda net, z, x: (x - 1.5 * z + 0.1 * net.body(z)).tanh(), start=0.0)
    report = audit(model, X, select=[*SOLVE_RULES, "overthinking"])
    assert "Does it settle? Yes, with the advised change. Without it:" in words(report)
    refusal = audit(model, X, labels=model(X).detach(), select=SOLVE_RULES).points[0].no_advice
    assert refusal.startswith("The solve converges if you give the loop at test_true_sentences.py")


def test_the_answer_and_the_finding_name_the_same_depth():
    model = Loop(lambda net, z, x: z + 30 * net.body(z) * z * z, 2)
    labels = 1.1 * model(0.3 * X).detach()
    report = audit(model, 0.3 * X, labels=labels, expect="fixed-depth", select=["overthinking"])
    depth = report.points[0].depth
    broken = [k for k, value in zip(depth.steps, depth.metric, strict=True) if value is None]
    assert len(broken) > 1 and words(report).count("not finite at") == 2
    assert words(report).count(f"not finite at {broken[0]}") == 2


def test_a_metric_that_is_not_finite_as_the_model_runs_shows_nothing_about_depth():
    model, settings = Loop(euler), {"expect": "fixed-depth", "select": ["overthinking"]}
    report = audit(model, X, labels=X, metric=lambda outputs, labels: math.inf, **settings)
    assert finding(report, "overthinking").status == "unmeasured"
    assert "Do more loops hurt? Unknown." in words(report)
    assert report.points[0].depth.enough == audit(model, X, **settings).points[0].depth.enough
