"""Train mode gets a pass of its own unless the model is seen never to ask for its mode."""

import copy
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torchdeq import get_deq
from torchdeq.dropout import VariationalDropout

from silva_audit import audit
from tests.zoo.auditing import tripped


class Looped(nn.Module):
    """A contraction whose state goes through `inner(model, z)` at each step."""

    def __init__(self, inner=lambda model, z: model.layer(z), layer=None, head=None):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.inner = nn.Linear(4, 4), inner
        self.layer, self.head = layer or nn.Identity(), head or nn.Identity()

    def step(self, z, x):
        return torch.tanh(0.3 * self.body(self.inner(self, z)) + x)

    def forward(self, x):
        z = torch.zeros_like(x)
        for _ in range(12):
            z = self.step(z, x)
        return self.head(z)


def audited(model):
    """Return a quick audit's failures, and whether it made a pass in train mode."""
    modes = []
    attributes = vars(model.eval())
    model.register_forward_pre_hook(lambda *_: modes.append(attributes["training"]))
    report = audit(model, torch.randn(3, 4), effort="quick")
    assert "__getattribute__" not in vars(nn.Module)
    assert "random-transition" not in tripped(report, "unmeasured")
    return tripped(report, "fail"), any(modes)


@pytest.mark.parametrize(
    "parts",
    [{}, {"layer": nn.Dropout(0.0)}, {"head": nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.5))}],
)
def test_a_solve_that_no_mode_bears_on_runs_in_eval_mode_only(parts):
    assert audited(Looped(**parts)) == (set(), False)


def dropped(z, is_training):
    return nn.functional.dropout(z, 0.5, is_training)


def in_a_thread(model, z):
    with ThreadPoolExecutor(1) as pool:
        return dropped(z, pool.submit(lambda: model.training).result())


class KeepsItsModeElsewhere(nn.Module):
    def __init__(self):
        super().__init__()
        self.options = SimpleNamespace(noisy=False)

    def train(self, mode=True):
        self.options.noisy = mode
        return super().train(mode)

    def forward(self, z):
        return dropped(z, self.options.noisy)


class HearsOfItsMode(KeepsItsModeElsewhere):
    train = nn.Module.train

    def __setattr__(self, name, value):
        super().__setattr__(name, value)
        if name == "training":
            self.options.noisy = value


@pytest.mark.parametrize(
    "build",
    [
        lambda: Looped(layer=nn.Dropout(0.5)),
        lambda: Looped(lambda model, z: dropped(z, model.training)),
        lambda: Looped(lambda model, z: dropped(z, model.layer.training), nn.Dropout(0.0)),
        lambda: Looped(lambda model, z: copy.copy(model.layer)(z), nn.Dropout(0.5)),
        lambda: Looped(lambda model, z: dropped(z, vars(model)["training"])),
        lambda: Looped(lambda model, z: dropped(z, model.layer.__dict__.get("training"))),
        lambda: Looped(in_a_thread),
        lambda: Looped(layer=KeepsItsModeElsewhere()),
        lambda: Looped(layer=HearsOfItsMode()),
        lambda: Looped(layer=torch.jit.script(nn.Dropout(0.5))),
    ],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
def test_dropout_fails_however_it_learns_of_the_mode(build):
    failures, was_trained = audited(build())
    assert "random-transition" in failures and was_trained


def test_a_branch_that_the_solve_never_takes_may_ask_for_the_mode():
    model = Looped(lambda model, z: dropped(z, bool(z.abs().max() > 1) and model.training))
    assert audited(model) == ({"random-transition"}, True)


def test_a_mode_that_is_read_before_the_solve_reaches_it():
    class DecidesFirst(Looped):
        def forward(self, x):
            is_training = self.training
            self.inner = lambda model, z: dropped(z, is_training)
            return super().forward(x)

    assert audited(DecidesFirst()) == ({"random-transition"}, True)


def test_a_mode_that_is_read_after_the_last_round_may_prolong_the_loop():
    class GoesOn(Looped):
        def forward(self, x):
            z = torch.zeros_like(x)
            for k in range(24):
                if k == 12 and not self.training:
                    break
                z = self.step(z, x)
            return z

    assert audited(GoesOn())[1]


class WithTorchDEQ(Looped):
    """Its core takes 2 steps in training, and enough in eval mode."""

    def __init__(self, **parts):
        super().__init__(**parts)
        self.deq = get_deq(
            f_solver="fixed_point_iter", f_max_iter=2, eval_f_max_iter=30, f_tol=1e-6
        )

    def forward(self, x):
        return self.deq(lambda z: self.step(z, x), torch.zeros_like(x))[0][-1]


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (nn.Identity(), (set(), False)),
        (VariationalDropout(0.5), (set(), True)),
        (nn.Dropout(0.5), ({"random-transition"}, True)),
    ],
)
def test_the_mode_of_a_torchdeq_core_is_no_hazard_of_its_f(layer, expected):
    assert audited(WithTorchDEQ(layer=layer)) == expected


def test_the_solve_that_a_torchdeq_core_trains_with_is_still_run():
    assert "train-solve" in tripped(audit(WithTorchDEQ().eval(), torch.randn(3, 4)), "warn")
