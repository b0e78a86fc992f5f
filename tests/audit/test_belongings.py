"""Settings and layers that a model holds out of torch's sight are put back too."""

import argparse
import dataclasses
import logging
import threading
import types

import pytest
import torch
from torch import nn

from silva_audit import audit, repair
from silva_audit.runtime.isolation import leaving_no_trace
from silva_audit.runtime.snapshot import Snapshot
from tests.zoo.parts import linear


class Own:
    pass


@dataclasses.dataclass(slots=True)
class Slotted:
    steps: int = 0
    gain: float = dataclasses.field(init=False)


def hugging_face():
    return pytest.importorskip("transformers").PretrainedConfig()


def hydra():
    return pytest.importorskip("omegaconf").OmegaConf.create({"steps": 0, "gain": 0.0})


class Switching(nn.Module):
    """Has another depth and another f in train mode. Its settings lie inside a list in a dict."""

    def __init__(self, settings):
        super().__init__()
        self.layer, self.held = linear(6), {"solver": [settings]}
        self.eval()

    def train(self, mode=True):
        settings = self.held["solver"][0]
        settings.steps, settings.gain = (4, 0.3) if mode else (30, 1.0)
        return super().train(mode)

    def forward(self, x):
        settings, z = self.held["solver"][0], torch.zeros_like(x)
        for _ in range(settings.steps):
            z = torch.tanh(settings.gain * self.layer(z) + x)
        return z


KINDS = [types.SimpleNamespace, argparse.Namespace, Own, Slotted, hugging_face, hydra]


@pytest.mark.parametrize("kind", KINDS)
def test_settings_on_a_plain_object_are_put_back(kind):
    settings = kind()
    model = Switching(settings)
    settings.steps = 25
    snapshot = Snapshot(model)
    assert snapshot.is_unchanged()
    settings.gain = 0.5
    assert not snapshot.is_unchanged()
    snapshot.restore()
    assert audit(model, torch.randn(4, 6), effort="quick").verdict == "pass"
    assert (settings.steps, settings.gain) == (25, 1.0)


def test_a_repair_and_a_watchs_probe_put_them_back_too():
    model = Switching(settings := Own())
    repair(model, torch.randn(16, 6), effort="quick")
    with leaving_no_trace(model):
        model.train()
        settings.extra = 1
    assert vars(settings) == {"steps": 30, "gain": 1.0}


def test_what_train_sets_out_of_reach_is_set_for_the_mode_that_the_model_came_in():
    model = Switching(settings := threading.local())
    audit(model, torch.randn(4, 6), effort="quick")
    assert settings.steps == 30


@pytest.mark.parametrize("was_training", [False, True])
def test_layers_and_tensors_in_a_plain_list_are_put_back(was_training):
    class Unlisted(Switching):
        def train(self, mode=True):
            norm.train(mode)
            return super().train(mode)

        def forward(self, x):
            self.unlisted[1].add_(1)
            return super().forward(self.unlisted[0](x))

    norm, passes = nn.BatchNorm1d(6), torch.zeros(())
    model = Unlisted(Own())
    model.unlisted = [norm.train(was_training), passes]
    audit(model, torch.randn(4, 6), effort="quick")
    assert norm.training == was_training
    assert not (passes or norm.num_batches_tracked or norm.running_mean.any())


def test_trainers_loggers_and_data_are_left_to_themselves():
    class Data(torch.utils.data.Dataset):
        pass

    model = nn.Linear(2, 2)
    model.trainer = types.SimpleNamespace(optimiser=torch.optim.SGD(model.parameters()))
    model.shared = types.SimpleNamespace(lock=threading.Lock())
    model.log, model.data = logging.Logger("own"), Data()
    model.rows = [Own() for _ in range(1000)]
    snapshot = Snapshot(model)
    for each in (model.trainer, model.shared, model.log, model.data, model.rows[0]):
        each.note = 1
    assert snapshot.is_unchanged()


def test_the_search_of_an_endless_graph_ends():
    model = nn.Linear(2, 2)
    model.first = last = Own()
    for _ in range(5000):
        last.next = last = Own()
    last.model = model
    snapshot = Snapshot(model)
    last.note = 1
    assert snapshot.is_unchanged()
    model.first.note = 1
    assert not snapshot.is_unchanged()
