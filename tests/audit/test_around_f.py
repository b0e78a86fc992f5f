"""What a loop or a pass does to the model that a few calls of f do not show, and look-alikes."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import dropout, normalize
from torch.utils.checkpoint import checkpoint

from silva_audit import audit, mark
from silva_networks import SolverConfig, fixed_point
from tests.zoo.auditing import tripped


def nothing(model, z):
    return z


class Loop(nn.Module):
    """A contraction, whose every round in training ends with `z = extra(model, z)`."""

    def __init__(self, extra=nothing, is_marked=False):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.extra, self.is_marked = nn.Linear(6, 6), extra, is_marked
        self.gain, self.calls, self.log = 0.5, 0, None
        self.register_buffer("mean", torch.zeros(6))
        self.register_buffer("steps", torch.zeros(()))

    def step(self, z, x):
        return torch.tanh(self.gain * self.layer(z) + x - self.mean)

    def forward(self, x):
        z = torch.zeros_like(x)
        for _ in range(18):
            z = self.step(z, x)
            if self.training:
                z = self.extra(self, z)
        if self.is_marked:
            mark(lambda z: self.step(z, x), torch.zeros_like(x), z)
        return z


class Solved(Loop):
    """The same, with `extra` inside the f of a `fixed_point`."""

    def forward(self, x):
        def f(z):
            return self.step(self.extra(self, z) if self.training else z, x)

        return fixed_point(f, torch.zeros_like(x), SolverConfig(alpha=1.0), batch_dims=1).z


def audited(model, **settings):
    torch.manual_seed(1)
    return audit(model.eval(), torch.randn(4, 6), **{"effort": "quick", **settings})


def failures(model, **settings):
    report = audited(model, **settings)
    assert report.verdict != "inconclusive"
    return tripped(report, "fail")


def decays(model, z, rate=0.99999):
    """So slowly that each round repeats the one before, as far as a replay can tell."""
    model.layer.weight.data.mul_(rate)
    return z


def rebinds(model, z):
    model.layer.weight.data = model.layer.weight.data * 0.99999
    return z


def averages_in_a_buffer(model, z):
    model.mean.lerp_(z.detach().mean(0), 0.05)
    return z


def averages_in_a_float(model, z):
    model.gain = 0.999 * model.gain + 0.001 * z.detach().std()
    return z


def counts_and_logs(model, z):
    model.calls += 1
    model.steps += 1
    model.log = z.detach()
    return z


def projects(model, z):
    model.layer.weight.data.copy_(0.6 * normalize(model.layer.weight.data, dim=1))
    return z


@pytest.mark.parametrize("is_marked", [False, True])
@pytest.mark.parametrize(
    "extra, name",
    [
        (decays, "weight"),
        (rebinds, "weight"),
        (averages_in_a_buffer, "mean"),
        (averages_in_a_float, "gain"),
    ],
)
def test_rounds_that_keep_changing_the_model_fail_and_only_the_culprit_is_named(
    extra, name, is_marked
):
    report = audited(Loop(lambda model, z: extra(model, counts_and_logs(model, z)), is_marked))
    assert tripped(report, "fail") == {"stateful-transition"}
    assert [hazard.changed for hazard in report.points[0].hazards] == [[name]]


@pytest.mark.parametrize("is_marked, verdict", [(False, "inconclusive"), (True, "fail")])
def test_a_quick_decay_is_a_changing_step_until_the_loop_is_marked(is_marked, verdict):
    assert audited(Loop(lambda model, z: decays(model, z, 0.99), is_marked)).verdict == verdict


@pytest.mark.parametrize("is_marked", [False, True])
@pytest.mark.parametrize("extra", [counts_and_logs, projects])
def test_rounds_may_keep_a_log_or_repeat_a_projection(extra, is_marked):
    assert failures(Loop(extra, is_marked)) == set()


def test_a_loop_may_keep_its_state_for_a_warm_start():
    class Warm(Loop):
        def forward(self, x):
            if self.log is None or self.log.shape != x.shape:
                self.log = torch.zeros_like(x)
            for _ in range(18):
                self.log = self.step(self.log, x)
            return self.log

    assert failures(Warm()) == set()


def test_a_mark_does_not_hide_the_noise_of_its_loop():
    noisy = Loop(lambda model, z: dropout(z, 0.2), is_marked=True)
    assert failures(noisy) == {"random-transition"}
    assert failures(noisy, expect="fixed-depth") == set()


def test_a_marked_loop_may_draw_its_damping():
    class RandomlyDamped(Loop):
        def forward(self, x):
            z = torch.zeros_like(x)
            for _ in range(18):
                z = z.lerp(self.step(z, x), 0.9 + 0.1 * torch.rand_like(z))
            return mark(lambda z: self.step(z, x), torch.zeros_like(x), z)

    assert failures(RandomlyDamped()) == set()


@pytest.mark.parametrize("calls, fails", [(0, True), (10**8, False)])
def test_a_slow_warm_up_in_f_fails_until_it_is_over(calls, fails):
    def warms_up(model, z):
        model.calls += 1
        return z * min(1, 0.5 + model.calls / 1e7)

    model = Solved(warms_up)
    model.calls = calls
    assert failures(model) == ({"stateful-transition"} if fails else set())


def test_a_count_of_calls_may_set_a_limit():
    def is_limited(model, z):
        model.calls += 1
        assert model.calls < 10**5
        return z

    assert failures(Solved(is_limited)) == set()


@pytest.mark.parametrize("is_used", [False, True])
def test_a_running_maximum_fails_if_f_uses_it(is_used):
    def observes(model, z):
        model.steps.clamp_(min=z.detach().abs().max())
        return z / (1 + model.steps.clone()) if is_used else z

    model = Solved(observes)
    model.register_buffer("steps", torch.tensor(0.1))
    if not is_used:  # As after training, when no state sets a new maximum.
        model.steps.fill_(20)
    assert failures(model) == ({"stateful-transition"} if is_used else set())


@pytest.mark.parametrize("coin", [random.random, np.random.rand, lambda: torch.rand(())])
@pytest.mark.parametrize("is_held", [False, True])
def test_dropout_on_some_batches_fails_under_any_seed_unless_its_mask_is_held(coin, is_held):
    class Tossing(Loop):
        def forward(self, x):
            is_on = bool(self.training and coin() < 0.5)
            mask = dropout(torch.ones_like(x), 0.2, is_on)

            def f(z):
                return self.step(mask * z if is_held else dropout(z, 0.2, is_on), x)

            return fixed_point(f, torch.zeros_like(x), SolverConfig(alpha=1.0), batch_dims=1).z

    for seed in range(1 if is_held else 4):
        assert failures(Tossing(), seed=seed) == (set() if is_held else {"random-transition"})


class Clipping(Solved):
    def forward(self, x):
        if self.training:
            self.layer.weight.data.clamp_(-0.1, 0.1)
        return super().forward(x)


class Merging(Solved):
    """Adds an adapter to its weight for eval mode, and takes it out again."""

    is_merged = False

    def train(self, mode=True):
        if mode == self.is_merged:
            self.layer.weight.data += -0.1 if mode else 0.1
            self.is_merged = not mode
        return super().train(mode)


@pytest.mark.parametrize("kind", [Clipping, Merging])
def test_weights_of_train_mode_reach_no_figure_of_eval_mode(kind):
    model, plain = kind().eval(), Solved()
    plain.load_state_dict(model.state_dict())
    report, expected = (audited(each, effort="default") for each in (model, plain))
    assert not tripped(report, "warn")
    for figure in ("radius", "growth", "restarts", "jumps", "depth"):
        assert getattr(report.points[0], figure) == getattr(expected.points[0], figure)


def test_a_checkpoint_in_each_round_has_its_gradient():
    class Saving(Loop):
        def forward(self, x):
            z = torch.zeros_like(x)
            for _ in range(18):
                if self.training:
                    z = checkpoint(self.step, z, x, use_reentrant=False)
                else:
                    z = self.step(z, x)
            return z

    report = audited(Saving(), effort="default")
    assert report.points[0].gradient.raised is None
    assert report.points[0].gradient.cosine == pytest.approx(1, abs=1e-4)


def test_own_generators_and_arrays_are_put_back_and_their_noise_is_still_seen():
    def draws(model, z):
        model.counts[0] += 1
        noise = sum(each.random() for each in model.others) * torch.rand((), generator=model.own)
        return z + noise

    def built():
        model = Solved(draws)
        model.own, model.counts = torch.Generator().manual_seed(0), np.zeros(1)
        model.others = [np.random.default_rng(0), np.random.RandomState(0), random.Random(0)]
        return model

    model, z = built(), torch.zeros(1)
    assert "random-transition" in failures(model)
    assert model.counts == 0
    assert torch.equal(draws(model, z), draws(built(), z))
