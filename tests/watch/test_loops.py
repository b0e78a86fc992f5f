"""`watch` sees the loops that `audit` finds, with no mark, and says at once if there is none."""

from contextlib import suppress

import pytest
import torch
from torch import nn

from silva_audit import audit, mark, watch
from tests.watch.training import WIDTH, Net, own_warnings, scaled, train, watched_and_same
from tests.zoo.styles import STYLES

pytestmark = pytest.mark.filterwarnings("ignore")


def call_to_the_end(model, inputs):
    with suppress(FloatingPointError):  # One style raises that once it has diverged.
        model(*inputs)


@pytest.mark.parametrize("name", list(STYLES)[::4])
def test_a_style_is_seen_as_an_audit_sees_it(name):
    """The search is the audit's own, whose tests try every style."""
    style = STYLES[name]()
    inputs = style.inputs if isinstance(style.inputs, tuple) else (style.inputs,)
    with own_warnings() as messages, watch(style.model.eval(), every=1) as monitor:
        call_to_the_end(style.model, inputs)
    assert monitor.failure is None
    assert any("saw no solve" in message for message in messages) == (style.points == 0)
    assert len({solve.point for solve in monitor.solves}) == style.points
    if style.radii:
        assert monitor.solves[0].damped_radius == pytest.approx(max(style.radii()), abs=0.02)
    if style.verdict == "pass":
        assert "fail" not in set(monitor.frame.verdict)


def test_an_unmarked_loop_has_the_audits_name_and_figures():
    model, x = Net("unmarked", scaled(0.9), steps=10), 0.1 * torch.randn(6, WIDTH)
    (point,) = audit(model, x, effort="quick").points
    with watch(model) as monitor:
        model(x)
    (solve,) = monitor.solves
    assert (solve.point, solve.training, solve.iterations) == (point.name, True, 10)
    assert solve.residual == pytest.approx(max(point.residual), rel=1e-4)
    assert solve.damped_radius == pytest.approx(max(point.damped_radius), abs=0.01)


def test_a_loop_with_dropout_gets_its_radius_in_eval_mode():
    model = Net("unmarked", nn.Sequential(scaled(0.5), nn.Dropout(0.3)), steps=12)
    with watch(model) as monitor:
        model(0.01 * torch.randn(6, WIDTH))
    trained, evaluated = monitor.solves
    assert trained.training and "two calls of f" in trained.message
    assert not evaluated.training and evaluated.damped_radius == pytest.approx(0.5, abs=0.01)
    assert monitor.metrics("") == {"f/residual": trained.residual, "f/iterations": 12}


def test_a_loop_of_random_length_is_measured_as_the_real_call_runs_it():
    class Sampled(Net):
        def forward(self, x):
            self.steps = int(torch.randint(5, 25, ())) if self.training else 30
            return super().forward(x)

    model, lengths = Sampled("unmarked", scaled(0.5)), []
    with watch(model, every=1) as monitor:
        for _ in range(3):
            model(torch.randn(6, WIDTH))
            lengths.append(model.steps)
    assert list(monitor.frame.iterations) == lengths


@pytest.mark.parametrize("call", [lambda part, x: part(x), lambda part, x: part.forward(x)])
def test_a_training_loop_that_calls_only_a_part_of_the_model(call):
    def build():
        return nn.ModuleDict(
            {"stem": scaled(1), "a": Net("", scaled(0.5)), "b": Net("", scaled(0.5))}
        )

    def run(parts):
        train(parts, 3, lambda x: call(parts["a"], parts["stem"](x)) + call(parts["b"], x))

    monitor = watched_and_same(build, run, every=2)
    assert [solve[:2] for solve in monitor.solves] == [(0, "f"), (0, "b.f"), (2, "f"), (2, "b.f")]


def test_a_marked_loop_around_the_model_counts_once_a_step():
    cell = scaled(0.5)

    def solve(x):
        z = start = torch.zeros_like(x)
        for _ in range(20):
            z = cell(z) + x
        return mark(lambda z: cell(z) + x, start, z)

    with watch(cell, every=10) as monitor:
        train(cell, 3, solve)
    assert list(monitor.frame.step) == [0, 1, 2]


def test_a_mark_without_alpha_gets_the_damping_of_its_loop():
    class Damped(Net):
        def forward(self, x):
            z = start = torch.zeros_like(x)
            for _ in range(20):
                z = 0.5 * z + 0.5 * (self.body(z) + x)
            return mark(lambda z: self.body(z) + x, start, z)

    model = Damped("marked", scaled(-1.2))
    with watch(model) as monitor:
        model(torch.randn(6, WIDTH))
    assert list(monitor.frame.damped_radius) == pytest.approx([0.1], abs=0.01)


@pytest.mark.parametrize(
    "build", [lambda: nn.Linear(WIDTH, 1), lambda: Net("", scaled(1), steps=0)]
)
def test_a_model_without_a_loop_is_said_to_have_none_at_its_first_call(build):
    model = build()
    with own_warnings() as later, watch(model):
        with own_warnings() as at_once:
            model(torch.ones(2, WIDTH))
        train(model)
    assert len(at_once) == 1 and "saw no solve" in at_once[0] and not later


def test_a_loop_outside_the_model_is_missed_aloud_at_the_first_update():
    parts = nn.ModuleList([scaled(0.5)])
    with watch(parts), own_warnings() as messages:
        train(parts, 1, lambda x: parts[0](parts[0](parts[0](x) + x) + x))
    assert len(messages) == 1 and "saw no solve" in messages[0]
