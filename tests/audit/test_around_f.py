"""What a loop or a pass does to the model that a few calls of f do not show, and look-alikes."""

import dataclasses
import random
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import dropout, normalize
from torch.utils.checkpoint import checkpoint

from silva_audit import audit, mark
from silva_networks import SILVAVariationalDropout, SolverConfig, fixed_point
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


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int = 0


def in_a_closure():
    count = 0

    def add(step):
        nonlocal count
        count += step
        return count

    return add


def added_to_item(holder, key, step):
    holder[key] += step
    return float(holder[key])


def added_to_attribute(holder, step):
    holder.count += step
    return holder.count


COUNTERS = {
    "held.count": (lambda: types.SimpleNamespace(count=0), added_to_attribute),
    "held[0].count": (lambda: (Slotted(),), lambda held, n: added_to_attribute(held[0], n)),
    "held['a'][0]": (lambda: {"a": [0]}, lambda held, n: added_to_item(held["a"], 0, n)),
    "held['t']": (lambda: {"t": torch.tensor(0)}, lambda held, n: added_to_item(held, "t", n)),
    "held": (lambda: np.zeros(1), lambda held, n: added_to_item(held, 0, n)),
    "held[0][0].count": (lambda: [[in_a_closure()]], lambda held, n: held[0][0](n)),
}


@pytest.mark.parametrize("is_read", [False, True])
@pytest.mark.parametrize("kind", [Solved, Loop])
@pytest.mark.parametrize("name", COUNTERS)
def test_a_slow_counter_fails_wherever_it_is_held_if_f_reads_it(name, kind, is_read):
    build, add = COUNTERS[name]

    class Ageing(kind):
        def step(self, z, x):
            gain = 0.5 + add(self.held, 0) / 1e6 if is_read else 0.5
            return torch.tanh(gain * self.layer(z) + x)

    def counts(model, z):
        add(model.held, 1)
        return z

    model = Ageing(counts, is_marked=True)
    model.held = build()
    report = audited(model)
    assert report.verdict == ("fail" if is_read else "pass")
    assert [hazard.changed for hazard in report.points[0].hazards] == ([[name]] if is_read else [])
    assert add(model.held, 0) == 0


def test_a_loops_average_fails_though_it_starts_as_none():
    class Centring(Loop):
        def step(self, z, x):
            return super().step(z, x if self.log is None else x - self.log)

    def averages(model, z):
        mean = z.detach().mean(0)
        model.log = 0 * mean if model.log is None else model.log.lerp(mean, 0.01)
        return z

    assert failures(Centring(averages, is_marked=True)) == {"stateful-transition"}


def test_an_array_may_keep_an_average_of_the_inputs():
    class Centring(Solved):
        def forward(self, x):
            if self.training:
                self.log += 0.1 * (x.mean(0).numpy() - self.log)
            return super().forward(x - torch.tensor(self.log))

    model = Centring()
    model.log = np.zeros(6, "float32")
    assert not tripped(audited(model, effort="default"), "warn")


class Masking(Loop):
    """Too short to converge in training, where it may draw a new mask after each step."""

    def __init__(self, draw, redraws, is_marked):
        super().__init__(is_marked=is_marked)
        self.draw, self.redraws, self.own = draw, redraws, np.random.default_rng(0)

    def forward(self, x):
        z, mask = torch.zeros_like(x), self.draw(self, x) if self.training else 1.0
        for _ in range(5 if self.training else 18):
            z = torch.tanh(0.5 * mask * self.layer(z) + x)
            if self.training:
                drawn = self.draw(self, x)
                mask = drawn if self.redraws else mask
        if self.is_marked:
            mark(lambda z: torch.tanh(0.5 * mask * self.layer(z) + x), torch.zeros_like(x), z)
        return z


@pytest.mark.parametrize("redraws", [False, True])
@pytest.mark.parametrize(
    "draw, is_marked",
    [
        (lambda model, x: dropout(torch.ones_like(x), 0.2), False),
        (lambda model, x: dropout(torch.ones_like(x), 0.2), True),
        (lambda model, x: 2 * random.random(), True),
        (lambda model, x: 2 * model.own.random(), True),
    ],
)
def test_a_mask_that_is_drawn_anew_between_the_steps_fails(draw, is_marked, redraws):
    expected = {"random-transition"} if redraws else set()
    assert failures(Masking(draw, redraws, is_marked)) == expected


@pytest.mark.parametrize("resets", [False, True])
def test_a_held_mask_fails_if_each_round_resets_it(resets):
    class Dropping(Loop):
        def step(self, z, x):
            return super().step(self.drop(z), x)

    def reset(model, z):
        model.drop.reset_mask()
        return z

    model = Dropping(reset if resets else nothing)
    model.drop = SILVAVariationalDropout(0.2)
    assert failures(model) == ({"random-transition"} if resets else set())


@pytest.mark.parametrize("coin", [random.random, lambda: torch.rand(())])
@pytest.mark.parametrize("ends", [False, True])
def test_a_coin_may_end_a_loop_early_or_skip_a_whole_step(coin, ends):
    class Halting(Loop):
        def forward(self, x):
            z = torch.zeros_like(x)
            for k in range(7 if self.training else 18):
                if self.training and k > 3 and coin() < 0.4:
                    if ends:
                        break
                    continue
                z = self.step(z, x)
            return mark(lambda z: self.step(z, x), torch.zeros_like(x), z)

    model = Halting()
    model.gain = 0.9
    for seed in range(3):
        assert failures(model, seed=seed) == set()


@pytest.mark.parametrize(
    "generator, draw",
    [
        (np.random.default_rng(0), lambda own: int(own.integers(18, 40))),
        (random.Random(0), lambda own: own.randint(18, 40)),
        (torch.Generator(), lambda own: int(torch.randint(18, 40, (), generator=own))),
    ],
)
def test_training_may_draw_its_depth_from_its_own_generator(generator, draw):
    class RandomlyDeep(Loop):
        def forward(self, x):
            z = torch.zeros_like(x)
            for _ in range(draw(self.own) if self.training else 18):
                z = self.step(z, x)
            return z

    model = RandomlyDeep()
    model.own = generator
    assert failures(model) == set()


def test_a_norm_that_settles_during_a_loop_leaves_no_residual_in_training():
    class Long(Loop):
        def forward(self, x):
            z = torch.zeros_like(x)
            for _ in range(40):
                z = self.step(z, x)
            return z

    model = Long()
    model.layer.weight.data = torch.diag(torch.tensor([1, 0.9, 0.1, 0.1, 0.1, 0.1]))
    nn.utils.spectral_norm(model.layer)
    # As after a step of training, the power iteration has yet to find the first singular vector.
    for vector in (model.layer.weight_u, model.layer.weight_v):
        vector.copy_(normalize(torch.tensor([1.0, 3, 0, 0, 0, 0]), dim=0))
    assert not tripped(audited(model, effort="default"), "warn")


class Scaling(Loop):
    """Divides by the largest entry so far, which rises for a few rounds."""

    def __init__(self, how, is_kept):
        super().__init__()
        self.how, self.is_kept, self.log = how, is_kept, {"top": 1e-3}

    def step(self, z, x):
        h = self.layer(z) + x
        self.log["top"] = max(self.log["top"], h.detach().abs().max().item())
        return torch.tanh(h / (self.log["top"] if self.is_kept else 3))

    def forward(self, x):
        self.layer.weight.data = torch.eye(6)
        z = torch.zeros_like(x)
        if self.how == "solved":
            config = SolverConfig(alpha=1.0)
            return fixed_point(lambda z: self.step(z, x), z, config, batch_dims=1).z
        for _ in range(40):
            z = self.step(z, x)
        return mark(lambda z: self.step(z, x), 0 * z, z) if self.how == "marked" else z


@pytest.mark.parametrize("is_kept", [False, True])
@pytest.mark.parametrize("how", ["solved", "marked"])
def test_a_running_maximum_may_be_a_float_in_a_dict(how, is_kept):
    assert failures(Scaling(how, is_kept)) == ({"stateful-transition"} if is_kept else set())


@pytest.mark.parametrize("is_read", [False, True])
def test_a_maximum_that_a_loops_first_rounds_raise_fails_if_it_is_read(is_read):
    class Overshooting(Loop):
        def forward(self, x):
            z = torch.zeros_like(x)
            for _ in range(30):
                h = x - 0.5 * z if z.any() else 0.5 * x - 0.5 * z
                self.gain = max(self.gain, h.detach().abs().max().item())
                z = torch.tanh(h / (self.gain if is_read else 2))
            return z

    verdict = audited(Overshooting()).verdict
    assert verdict == ("fail" if is_read else "pass")


@pytest.mark.parametrize("build", [np.zeros, torch.zeros])
def test_a_schedule_of_passes_may_share_an_array_with_a_count_of_rounds(build):
    class Scheduled(Loop):
        def forward(self, x):
            self.log[0] += 1
            gain, z = 0.5 + 0.01 * float(self.log[0]), torch.zeros_like(x)
            for _ in range(18):
                z = torch.tanh(gain * self.layer(z) + x)
                self.log[1] += 1
            return z

    model = Scheduled()
    model.log = build(2)
    assert failures(model) == set()


@pytest.mark.parametrize("is_held", [False, True])
def test_a_mask_for_each_round_fails_though_all_are_drawn_beforehand(is_held):
    class Prepared(Loop):
        def forward(self, x):
            z, masks = torch.zeros_like(x), dropout(torch.ones(18, *x.shape), 0.2, self.training)
            for k in range(5 if self.training else 18):
                # The extra term keeps the loop off the path of the marked f.
                z = self.step(z * masks[0 if is_held else k], x + 0.3**k)
            return mark(lambda z: self.step(z * masks[0], x), torch.zeros_like(x), z)

    assert failures(Prepared()) == (set() if is_held else {"random-transition"})


@pytest.mark.parametrize("is_held", [False, True])
def test_each_solve_of_an_rnn_may_have_a_mask_of_its_own(is_held):
    class Recurrent(Loop):
        def forward(self, x):
            z = torch.zeros_like(x)
            for part in torch.stack([x, -x, 2 * x, x.flip(1)]):
                u, z0, mask = part + 0.1 * z, z, dropout(torch.ones_like(x), 0.2, self.training)
                for k in range(4 if self.training else 18):
                    z = self.step(z * mask, u + 0.3**k)
                    mask = mask if is_held else dropout(torch.ones_like(x), 0.2, self.training)
                mark(lambda z, u=u, mask=mask: self.step(z * mask, u), z0, z)
            return z

    assert failures(Recurrent()) == (set() if is_held else {"random-transition"})


def test_a_coin_may_stop_each_row_of_a_marked_loop():
    class Exiting(Loop):
        def forward(self, x):
            z, is_alive = torch.zeros_like(x), torch.ones(len(x), 1, dtype=torch.bool)
            for _ in range(5 if self.training else 18):
                z = torch.where(is_alive, self.step(z, x), z)
                if self.training:
                    is_alive = is_alive & (torch.rand(len(x), 1) > 0.3)
            return mark(lambda z: self.step(z, x), torch.zeros_like(x), z)

    assert failures(Exiting()) == set()


@pytest.mark.parametrize(
    "summed, fed_back, fails",
    [
        (lambda model, total, z: 0.5 * total + z, 0, False),
        (lambda model, total, z: total * z.sigmoid() / 2 + z, 0, False),
        (lambda model, total, z: 0.5 * total + z, 0.1, True),
        (lambda model, total, z: 0.5 * model.layer(total) + z, 0, True),
    ],
)
def test_a_weighted_sum_of_readouts_may_have_dropout_but_a_second_state_may_not(
    summed, fed_back, fails
):
    class Supervised(Loop):
        def forward(self, x):
            z, total = torch.zeros_like(x), torch.zeros_like(x)
            for _ in range(24):
                z = self.step(z, x + fed_back * total if fed_back else x)
                total = summed(self, total, dropout(z, 0.2, self.training))
            return z, total

    assert failures(Supervised()) == ({"random-transition"} if fails else set())


@pytest.mark.parametrize("is_marked, verdict", [(False, "inconclusive"), (True, "fail")])
@pytest.mark.parametrize("rounds", [5, 18])
def test_a_coin_that_drops_a_branch_in_some_rounds_passes_under_no_seed(rounds, is_marked, verdict):
    class Dropping(Loop):
        def forward(self, x):
            z = torch.zeros_like(x)
            for _ in range(rounds if self.training else 18):
                h = 0.5 * self.layer(z) + x
                if not self.training or random.random() > 0.2:
                    h = h + 0.1 * z
                z = torch.tanh(h)
            if is_marked:
                mark(lambda z: torch.tanh(0.5 * self.layer(z) + x + 0.1 * z), 0 * z, z)
            return z

    for seed in range(4):
        assert audited(Dropping(), seed=seed).verdict in (verdict, "fail")


@pytest.mark.parametrize("is_random", [False, True])
def test_a_row_for_each_round_from_numpy_fails_only_if_it_was_drawn(is_random):
    class Prepared(Loop):
        def forward(self, x):
            gains, z = np.ones((18, 6), "float32"), torch.zeros_like(x)
            if self.training:
                noise = np.random.rand(18, 6)
                gains -= noise if is_random else np.linspace(0.5, 0, 18)[:, None]
            for gain in torch.from_numpy(gains)[: 5 if self.training else 18]:
                z = self.step(gain * z, x)
            return mark(lambda z: self.step(z, x), torch.zeros_like(x), z)

    assert failures(Prepared()) == ({"random-transition"} if is_random else set())
