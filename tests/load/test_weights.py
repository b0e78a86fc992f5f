import argparse
import random

import numpy as np
import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn

import silva_networks as silva
from silva_audit.load.keywords import parse_arguments

CODE = """
import random, warnings
import numpy, torch
from torch import nn
import silva_networks as silva

def make():
    warnings.warn("noise")
    net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    net.register_buffer("mask", torch.rand(4), persistent=False)
    net.draws = random.random(), numpy.random.rand()
    return net

def tied():
    net = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    net[1].weight = net[0].weight
    return net

def linked():
    return silva.SILVACortexNetwork(
        [silva.SILVACortexLayer(3, 3), silva.SILVACortexLayer(3, 3)], links=nn.Linear(3, 3)
    )

def sized(width): return nn.Linear(3, width)
def nothing(): ...
def broken(): raise ValueError("no config")
"""


def trained():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)).state_dict()


def under(prefix, weights):
    return {prefix + name: value for name, value in weights.items()}


def same(model, weights):
    torch.testing.assert_close(dict(model.state_dict()), dict(weights), rtol=0, atol=0)
    return True


@pytest.fixture
def built(write, model_in):
    code = write("net.py", CODE)
    return lambda path, name="make", **options: model_in(path, factory=f"{code}:{name}", **options)


CHECKPOINTS = {
    "plain": (lambda w: w, "built by net.py:make"),
    "with numbers": (lambda w: {**w, "epoch": 3}, "built by"),
    "nested": (lambda w: {"net": w, "args": argparse.Namespace(lr=np.float32(1))}, "'net'"),
    "any key": (lambda w: {"run": {"best": w}, "loss": torch.ones(1)}, "'run.best'"),
    "in a list": (lambda w: [w, {"state": {0: {"exp_avg": torch.ones(1)}}}], "'0'"),
    "DataParallel": (lambda w: {"state_dict": under("module.", w)}, "prefix 'module.' removed"),
    "compiled": (lambda w: under("module._orig_mod.", w), "prefix '_orig_mod.' removed"),
    "Lightning": (lambda w: {"state_dict": under("model.", w), "epoch": 1}, "'state_dict.model'"),
    "beside EMA": (lambda w: {"ema": trained(), "model": w}, "not used: 'ema' (EMA)"),
    "EMA prefix": (lambda w: under("ema.", trained()) | under("deq.", w), "not used: 'ema'"),
    "EMA beside bare": (lambda w: under("ema.", trained()) | w, "not used: 'ema'"),
    "only EMA": (
        lambda w: {"model_ema": under("module.", w) | {"n_averaged": torch.tensor(2)}},
        "the EMA copy",
    ),
    "beside another model": (lambda w: {"d": nn.Linear(2, 2).state_dict(), "g": w}, "'g'"),
}


@pytest.mark.parametrize("form", CHECKPOINTS)
def test_weights_are_found(form, save, built):
    wrap, note = CHECKPOINTS[form]
    weights = trained()
    loaded = built(save(wrap(weights), "checkpoint.pth.tar"))
    assert same(loaded.model, weights)
    assert note in loaded.source.note


def test_key_chooses_a_copy(save, built, refusal):
    ema = trained()
    path = save({"state_dict": under("model.", trained()) | under("ema_model.", ema)})
    loaded = built(path, key="state_dict.ema_model")
    assert same(loaded.model, ema)
    assert "the EMA copy" in loaded.source.note
    assert "choose from 'state_dict.model'" in refusal(built, path, key="ema")
    path = save({"first": trained(), "second": ema})
    assert "'first', 'second'; choose one with --key" in refusal(built, path)
    assert same(built(path, key="second").model, ema)


def test_a_chosen_copy_that_is_incomplete_is_not_replaced(save, built, refusal):
    partial = {name: value for name, value in trained().items() if "running" not in name}
    path = save({"model": trained(), "ema": partial})
    assert "missing keys '1.running_mean'" in refusal(built, path, key="ema")


@pytest.mark.parametrize(
    ("wrap", "other"),
    [
        (lambda part, whole: {"model": part, "ema": whole}, "ema"),
        (lambda part, whole: {"generator": part, "generator_ema": whole}, "generator_ema"),
        (lambda part, whole: {"state_dict": part, "teacher": whole}, "teacher"),
        (lambda part, whole: under("deq.", part) | under("ema.", whole), "ema"),
    ],
)
def test_a_fuller_copy_does_not_stand_in_for_the_trained_one(wrap, other, save, built, refusal):
    partial, whole = trained(), trained()
    del partial["2.bias"]
    path = save(wrap(partial, whole))
    message = refusal(built, path)
    assert "missing keys '2.bias'" in message and f"--key '{other}'" in message
    assert same(built(path, key=other).model, whole)


@pytest.mark.parametrize("entry", ["exp_avg", "optimizer.mu", "grads"])
def test_an_optimisers_state_is_not_taken_for_weights(entry, save, built, refusal):
    moments, weights = trained(), trained()
    assert "only an optimiser's state" in refusal(built, save({entry: moments}))
    path = save({entry: moments, "optimized": weights})
    assert same(built(path).model, weights) and same(built(path, key=entry).model, moments)


def test_an_optimisers_own_file_is_named(save, model_in, refusal):
    optimiser = torch.optim.Adam([weight := nn.Parameter(torch.ones(2))])
    weight.sum().backward(), optimiser.step()
    assert "only an optimiser's state" in refusal(model_in, save(optimiser.state_dict()))


def test_untied_weights_do_not_go_into_a_tied_model(save, built, refusal):
    weights = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)).state_dict()
    assert "'0.weight' and '1.weight' differ" in refusal(built, save(weights), "tied")
    weights["0.weight"][0, 0] = torch.nan
    weights["1.weight"] = weights["0.weight"].clone()
    assert built(save(weights), "tied").model[1].weight.isnan().sum() == 1


@pytest.mark.parametrize("name", ["step", "0.decay"])
def test_a_learned_step_size_is_not_dropped_as_a_counter(name, save, built, refusal):
    weights = trained()
    assert f"extra keys '{name}'" in refusal(built, save(weights | {name: torch.tensor(0.5)}))
    assert same(built(save(weights | {name: torch.tensor(5)})).model, weights)
    assert same(built(save({"ema": weights | {name: torch.tensor(0.5)}})).model, weights)


def test_key_is_refused_where_there_is_no_choice(save, built, refusal):
    assert "leave --key out" in refusal(built, save(trained()), key="ema")


def test_missing_extra_and_misshapen_weights_are_listed(save, built, refusal):
    weights = trained()
    weights["gate"] = weights.pop("2.bias")
    assert "missing keys '2.bias'; extra keys 'gate'" in refusal(built, save(weights))
    wider = trained() | {"0.weight": torch.ones(4, 5)}
    assert "(4, 5) in the file and (4, 3) in the model" in refusal(built, save(wider))
    assert "'0.weight' twice" in refusal(built, save(trained() | under("module.", trained())))
    assert "extra keys 'weight'" in refusal(built, save(nn.Linear(2, 2).state_dict()))


def test_keys_outside_the_prefix_need_a_word_from_the_user(save, built, refusal):
    weights = trained()
    path = save({"state_dict": under("model.", weights) | {"loss.weight": torch.ones(2)}})
    assert "'loss.weight'; if they are no part of it" in refusal(built, path)
    assert same(built(path, key="state_dict.model").model, weights)


def test_link_weights_that_1_2_2_left_out_are_not_invented(save, built, refusal):
    points = [silva.SILVACortexLayer(3, 3), silva.SILVACortexLayer(3, 3)]
    path = save(silva.SILVACortexNetwork(points).state_dict())
    assert "missing keys 'links.0.weight'" in refusal(built, path, "linked")


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_weights_keep_their_precision(dtype, save, built):
    weights = {k: v.to(dtype) / 3 if v.is_floating_point() else v for k, v in trained().items()}
    loaded = built(save(weights))
    assert same(loaded.model, weights)
    assert loaded.model.mask.dtype == dtype
    assert "as stored" in loaded.source.note


def test_mixed_precision_is_kept(save, built):
    weights = trained() | {"0.weight": torch.rand(4, 3).half()}
    assert same(built(save(weights)).model, weights)


def test_safetensors_with_any_name_and_tied_weights(tmp_path, built):
    weights = trained()
    save_file(weights, tmp_path / "weights.bin")
    assert same(built(tmp_path / "weights.bin").model, weights)
    net = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)).double()
    net[1].weight = net[0].weight
    save_model(net, tmp_path / "tied.safetensors")
    loaded = built(tmp_path / "tied.safetensors", "tied").model
    assert same(loaded, net.state_dict())
    assert loaded[0].weight is loaded[1].weight


def test_inputs_come_with_weights_too(save, built):
    x = torch.randn(2, 3)
    assert torch.equal(built(save({"model": trained(), "inputs": {"x": x}})).inputs["x"], x)


def test_a_whole_module_gives_its_weights_to_a_factory(save, built):
    saved = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    loaded = built(save(saved))
    assert same(loaded.model, saved.state_dict())
    assert hasattr(loaded.model, "mask")
    assert "only the weights" in loaded.source.note


def test_weights_without_a_factory(save, model_in, refusal):
    assert "--model FILE.py:FACTORY" in refusal(model_in, save({"model": trained()}))


def test_the_factory_repeats_quietly_and_leaves_the_generators_alone(save, built, recwarn):
    path = save(trained())
    before = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].tolist()
    first = built(path).model
    assert torch.equal(torch.get_rng_state(), before[0])
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before[1:]
    torch.rand(1), random.random(), np.random.rand()
    second = built(path).model
    assert torch.equal(first.mask, second.mask)
    assert first.draws == second.draws
    assert not recwarn.list


def test_a_factory_in_a_package_with_a_sibling(write, save, model_in, monkeypatch):
    write("deqs_under_test/parts.py", CODE)
    folder = write("deqs_under_test/build.py", "from .parts import make").parents[1]
    monkeypatch.chdir(folder)
    weights = trained()
    assert same(model_in(save(weights), factory="deqs_under_test.build:make").model, weights)


def test_bad_factories(write, save, built, model_in, refusal):
    path = save(trained())
    assert "it defines 'make'" in refusal(built, path, "mkae")
    assert "needs arguments" in refusal(built, path, "sized")
    assert "returned a NoneType" in refusal(built, path, "nothing")
    assert "ValueError: no config" in refusal(built, path, "broken")
    assert "names no function" in refusal(model_in, path, factory="net.py")
    assert "not a Python file" in refusal(model_in, path, factory="absent.py:make")
    for source, cause in (("raise SystemExit(0)", "sys.exit"), ("def (", "SyntaxError")):
        assert cause in refusal(model_in, path, factory=f"{write('bad.py', source)}:make")


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("24", 24),
        ("1e-4", 1e-4),
        ("False", False),
        ("false", False),
        ("null", None),
        ("(8, 8)", (8, 8)),
        ("anderson", "anderson"),
        ("'10'", "10"),
        ("a=b", "a=b"),
        ("", ""),
        ("print(1)", "print(1)"),
    ],
)
def test_arg_takes_a_literal_or_text(typed, value):
    (parsed,) = parse_arguments(["max-iter=1", f"max_iter={typed}"]).values()
    assert parsed == value and type(parsed) is type(value)


def test_arg_reaches_the_factory_or_is_refused(save, built, model_in, refusal):
    path = save(nn.Linear(3, 5).state_dict())
    assert built(path, "sized", arguments={"width": 5}).model.out_features == 5
    assert "pass --arg NAME=VALUE" in refusal(built, path, "sized")
    assert "'wdith'; it takes 'width'" in refusal(built, path, "sized", arguments={"wdith": 5})
    assert "already built" in refusal(model_in, save(nn.Linear(3, 5)), arguments={"width": 5})
    assert "takes NAME=VALUE" in refusal(parse_arguments, ["5"])


def test_torchdeq_weights_with_normalisation(write, save, model_in):
    normalisation = pytest.importorskip("torchdeq.norm")
    source = (
        "from torch import nn\nfrom torchdeq.norm import apply_norm\n"
        "def make():\n    net = nn.Sequential(nn.Linear(3, 3))\n"
        "    apply_norm(net, norm_type='spectral_norm')\n    return net\n"
    )
    net = nn.Sequential(nn.Linear(3, 3))
    torch.manual_seed(1)
    normalisation.apply_norm(net, norm_type="spectral_norm")
    loaded = model_in(save(net.state_dict()), factory=f"{write('deq.py', source)}:make")
    assert same(loaded.model, net.state_dict())
