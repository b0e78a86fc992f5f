"""What a checkpoint names beside its weights is never built, and never used."""

import collections
import dataclasses
import enum
import functools
import sys
import warnings
from types import ModuleType

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

CODE = """
import collections, dataclasses, enum
from torch import nn

def make():
    return nn.Linear(3, 2)

class Mode(enum.Enum):
    FAST = 1

class Options(dict): ...

Pair = collections.namedtuple("Pair", "a b")

@dataclasses.dataclass(slots=True)
class Slotted:
    rate: float

class Forgiving(nn.Linear):
    def __setstate__(self, state):
        super().__setstate__(state | {"parts": [part for part in state["parts"] if callable(part)]})

class Counting(nn.Linear):
    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state

def counting():
    model = Counting(3, 2)
    model.extra = 0
    return model
"""


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass
class Config:
    rate: float = 0.1
    colour: Colour = Colour.RED


class Unknown(nn.Linear):
    pass


class Marked(torch.Tensor):
    pass


def scheduler():
    return torch.optim.lr_scheduler.OneCycleLR(torch.optim.Adam([torch.ones(1)]), 0.1, 10)


def cyclic():
    config = Config()
    config.rate = [config]
    return config


@pytest.fixture
def net(write, monkeypatch):
    """The user's file, as the module that saves a checkpoint and as a path."""
    module = ModuleType("net")
    monkeypatch.setitem(sys.modules, "net", module)
    exec(CODE, vars(module))
    module.path = write("net.py", CODE)
    return module


@pytest.fixture
def built(net, model_in):
    return lambda path, name="make", **how: model_in(path, factory=f"{net.path}:{name}", **how)


BOOKKEEPING = {
    "scheduler": lambda net: scheduler(),
    "Enum": lambda net: {Colour.RED: Colour.RED},
    "dataclass": lambda net: Config(),
    "cycle": lambda net: cyclic(),
    "np.float32": lambda net: [np.float32, np.float32(1), {torch.float16: np.dtype("f2")}],
    "partial": lambda net: functools.partial(torch.optim.Adam, lr=0.1),
    "bound method": lambda net: scheduler().step,
    "table": lambda net: pd.DataFrame({"name": ["a"], "when": [np.datetime64("2020-01-01")]}),
    "generator": lambda net: [np.random.default_rng(0), torch.Generator()],
    "tensor subclass": lambda net: {"best": torch.ones(2).as_subclass(Marked)},
    "another module": lambda net: nn.Sequential(Unknown(1, 1)),
    "own containers": lambda net: [net.Options(a=1), net.Pair(1, 2), net.Slotted(1), net.Mode.FAST],
}


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("kind", BOOKKEEPING)
def test_any_name_beside_the_weights_is_skipped(kind, zipped, net, save, built, model_in):
    model, extra = nn.Linear(3, 2), BOOKKEEPING[kind](net)
    options = {"_use_new_zipfile_serialization": zipped}
    path = save({"before": extra, "model": model.state_dict(), "after": extra}, **options)
    assert torch.equal(built(path).model.weight, model.weight)
    path = save({"before": extra, "model": model}, **options)
    assert torch.equal(model_in(path).model.weight, model.weight)


def test_a_checkpoint_of_lightning_with_hydras_settings(tmp_path, write, built):
    import hydra
    import lightning
    from omegaconf import OmegaConf

    write("conf/train.yaml", "optimiser: {_target_: torch.optim.Adam, _partial_: true, lr: 0.1}")
    with hydra.initialize_config_dir(str(tmp_path / "conf"), version_base=None):
        composed = hydra.compose("train", ["optimiser.lr=0.01"])

    class Task(lightning.LightningModule):
        def __init__(self, optimiser, composed, structured, dtype, criterion):
            super().__init__()
            self.save_hyperparameters()
            self.net = nn.Linear(3, 2)

        def training_step(self, x):
            return self.net(x).square().mean()

        def configure_optimizers(self):
            optimiser = self.hparams.optimiser(self.parameters())
            return [optimiser], [torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.1, 10)]

    with warnings.catch_warnings(action="ignore"):
        optimiser = hydra.utils.instantiate(composed.optimiser)
        task = Task(optimiser, composed, OmegaConf.structured(Config), np.float32, Unknown(1, 1))
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(max_steps=2, default_root_dir=tmp_path, **quiet)
        trainer.fit(task, torch.utils.data.DataLoader(torch.randn(2, 3)))
    (path,) = tmp_path.glob("checkpoints/*.ckpt")
    assert all(name in path.read_bytes() for name in (b"partial", b"DictConfig", b"Colour"))
    assert torch.equal(built(path).model.weight, task.net.weight)


@pytest.mark.parametrize(
    "value",
    [
        Config(),
        [(Config,)],
        {Colour.RED: 1},
        {(1, Colour.RED): 1},
        {Colour.RED},
        collections.defaultdict(list),
        np.array([None]),
        nn.Parameter(torch.ones(2).as_subclass(Marked)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_placeholder_is_refused_wherever_it_would_be_used(
    value, net, save, built, model_in, data_in, refusal
):
    holder, x, counting = nn.Identity(), torch.ones(2, 3), net.counting()
    holder.value = x.value = counting.extra = value
    assert "--trust" in refusal(model_in, save(nn.Sequential(holder)))
    for inputs in ([value], x):
        path = save({"model": nn.Linear(3, 2), "inputs": inputs})
        for load in (model_in, built, data_in):
            message = refusal(load, path)
            assert "--trust" in message and (load is model_in or "--model" not in message)
    assert "--trust" in refusal(built, save(counting.state_dict()), "counting")


def test_the_users_code_is_never_shown_a_placeholder(net, save, model_in, refusal):
    model = net.Forgiving(3, 2)
    model.parts = [functools.partial(torch.tanh)]
    assert "'functools.partial'" in refusal(model_in, save(model), imports=[net.path])


def test_nothing_else_is_audited_in_place_of_an_unread_model(save, built, model_in, refusal):
    other = nn.Linear(3, 2)
    for unread in (Unknown(3, 2), nn.Sequential(Unknown(3, 2)), Config(Unknown(3, 2))):
        assert "allow-list" in refusal(model_in, save({"model": unread, "loss": nn.MSELoss()}))
        assert "with --key" in refusal(model_in, save({"deq": unread, "loss": nn.MSELoss()}))
    marked = {name: value.as_subclass(Marked) for name, value in other.state_dict().items()}
    wrapped = Config(other.state_dict()), collections.defaultdict(None, other.state_dict())
    for unread in (Unknown(3, 2), marked, *wrapped):
        for name in ("ema", "teacher"):
            path = save({"model": unread, name: other.state_dict()})
            assert f"--key '{name}' takes other weights" in refusal(built, path)
            assert torch.equal(built(path, key=name).model.weight, other.weight)
    path = save({"learner": wrapped[0], "best": other.state_dict()})
    assert "not read: 'learner'" in built(path).source.note


@pytest.mark.parametrize(
    "saved",
    [
        Unknown(3, 2),
        {"generator": Unknown(3, 2), "epoch": 1},
        {"weight": torch.ones(2, 3).as_subclass(Marked), "bias": torch.ones(2)},
        {"state_dict": {"module.weight": Config(), "module.bias": torch.ones(2)}},
    ],
)
def test_only_who_passed_no_factory_is_told_to(saved, save, built, model_in, refusal):
    path = save(saved)
    message = refusal(built, path)
    assert "allow-list" in message and "--model" not in message
    assert "--model FILE.py:FACTORY" in refusal(model_in, path)


def test_a_model_files_inputs_serve_as_data_whatever_else_it_holds(save, data_in):
    x, loop = torch.ones(2, 3), []
    loop.append(loop)
    saved = {"model": Unknown(3, 2), "inputs": x, "scheduler": scheduler(), "loop": loop}
    assert torch.equal(data_in(save(saved)).inputs, x)


def test_a_model_file_may_say_where_its_inputs_came_from(save, model_in):
    dataset = {"source": "UCI", "licence": Colour.RED}
    path = save({"model": nn.Linear(3, 2), "inputs": torch.ones(2, 3), "dataset": dataset})
    assert model_in(path).dataset == {"source": "UCI"}
