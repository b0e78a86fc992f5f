"""A file that tries to run code or use up the machine. A payload only ever makes a marker."""

import functools
import operator
import os
import pickle
import struct
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import silva_networks as silva
from silva_audit.settings import Limits


class Calls:
    """Unpickles as `function(*arguments)`."""

    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


def text(word):
    return b"X" + struct.pack("<I", len(word)) + word.encode()


def number(value):
    return b"\x8a\x08" + struct.pack("<q", value)


def tensor(count, offset, length, stride):
    """A vector over record 0, which is declared to hold `count` floats."""
    storage = text("storage") + b"ctorch\nFloatStorage\n" + text("0") + text("cpu") + number(count)
    view = number(offset) + number(length) + b"\x85" + number(stride) + b"\x85"
    return b"ctorch._utils\n_rebuild_tensor_v2\n((" + storage + b"tQ" + view + b"\x89}tR"


@pytest.fixture
def marker(tmp_path):
    return tmp_path / "marker"


PAYLOADS = {
    "mkdir": lambda marker: Calls(os.mkdir, str(marker)),
    "open": lambda marker: Calls(open, str(marker), "w"),
    "eval": lambda marker: Calls(eval, f"open({str(marker)!r}, 'w').close()"),
    "torch.save": lambda marker: Calls(torch.save, 1, str(marker)),
    "numpy.save": lambda marker: Calls(np.savetxt, str(marker), [1]),
    "methodcaller": lambda marker: Calls(operator.methodcaller("touch"), marker),
    "getattr": lambda marker: Calls(marker.touch),
    "nested pickle": lambda marker: Calls(pickle.loads, pickle.dumps(Calls(os.mkdir, str(marker)))),
}


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("payload", PAYLOADS)
def test_no_code_runs_while_loading(payload, zipped, marker, save, model_in, data_in, refusal):
    model, note = nn.Linear(3, 2), PAYLOADS[payload](marker)
    path = save({"model": model, "note": note}, _use_new_zipfile_serialization=zipped)
    assert torch.equal(model_in(path).model.weight, model.weight)
    assert "--trust" in refusal(data_in, path)
    path = save({"model": model, "inputs": [note]}, _use_new_zipfile_serialization=zipped)
    assert "--trust" in refusal(model_in, path)
    model.note = note
    assert "--trust" in refusal(model_in, save(model, _use_new_zipfile_serialization=zipped))
    assert not marker.exists()


def test_trust_is_what_runs_it(marker, save, model_in):
    model_in(save({"model": nn.Linear(3, 2), "note": Calls(os.mkdir, str(marker))}), trust=True)
    assert marker.exists()


def test_torchs_own_switches_do_not_widen_the_list(marker, save, model_in, refusal, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    path = save(Calls(np.savetxt, str(marker), [1]))
    with torch.serialization.safe_globals([np.savetxt]):
        assert "savetxt" in refusal(model_in, path)
    assert not marker.exists()


def test_a_named_module_is_not_imported(marker, write, archive, model_in, refusal):
    sys.path.insert(0, str(write("planted.py", f"open({str(marker)!r}, 'w')").parent))
    assert "'planted.Net'" in refusal(model_in, archive(b"cplanted\nNet\n"))
    assert not marker.exists()


def test_import_lets_a_file_call_nothing(marker, write, archive, model_in, refusal):
    code = write("net.py", "from os import mkdir\ndef make(path):\n    mkdir(path)\n")
    for name, cause in ((b"make", "calls 'make'"), (b"mkdir", "not on the allow-list")):
        path = archive(b"c__main__\n" + name + b"\n" + text(str(marker)) + b"\x85R")
        assert cause in refusal(model_in, path, imports=[code])
    assert not marker.exists()


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("activation", os.mkdir, "mkdir', which is not on the allow-list"),
        ("activation", torch.from_file, "'from_file', which is not an allowed activation"),
        ("activation", functools.partial(os.mkdir), "'functools.partial'"),
        ("activation", nn.Linear, "uses 'torch.nn.modules.linear.Linear'"),
        ("activation", getattr, "uses '__builtin__.getattr'"),
        ("activation", Path, "Path', which is not on the allow-list"),
        ("forward", torch.tanh, "replaces 'forward'"),
        ("train", nn.Identity(), "replaces 'train'"),
        ("_call_impl", torch.tanh, "replaces '_call_impl'"),
        ("__deepcopy__", torch.tanh, "replaces '__deepcopy__'"),
        ("pooling", "__reduce_ex__", "special method"),
        ("_forward_hooks", {0: torch.tanh}, "hook in _forward_hooks"),
        ("_forward_pre_hooks", {0: nn.Identity()}, "hook in _forward_pre_hooks"),
        ("_modules", {"child": torch.tanh}, "stray entry in _modules"),
        ("_parameters", [], "without _parameters"),
        ("local_depth", torch.tensor(10**9), "sets local_depth to 1,000,000,000"),
    ],
)
def test_nothing_is_left_to_run_when_the_model_is_called(
    name, value, cause, save, model_in, refusal
):
    model = silva.SILVACortexLayer(3, 3)
    vars(model)[name] = value
    assert cause in refusal(model_in, save(model))


LINEAR = b"ctorch.nn.modules.linear\nLinear\n"
WIDE = number(10**6) * 2 + b"\x86"
SETS_X = b"}" + text("x") + b"K\x01sb"
STREAMS = {
    "constructor": (LINEAR + WIDE + b"R", "calls 'torch.nn.modules.linear.Linear'"),
    "__new__": (LINEAR + WIDE + b"\x81", "calls 'torch.nn.modules.linear.Linear'"),
    "activation": (b"ctorch.nn.functional\nrelu\n)R", "calls 'relu'"),
    "bytes": (b"c__builtin__\nbytes\n" + number(10**12) + b"\x85R", "damaged"),
    "bytearray": (b"c__builtin__\nbytearray\n" + number(10**12) + b"\x85R", "allow-list"),
    "Tensor": (b"ctorch\nTensor\n" + WIDE + b"R", "calls 'torch.Tensor'"),
    "ndarray": (b"cnumpy\nndarray\n" + WIDE + b"\x85R", "calls 'numpy.ndarray'"),
    "codec": (b"c_codecs\nencode\n" + text("a") + text("punycode") + b"\x86R", "codec"),
    "class attribute": (LINEAR + SETS_X, "attributes set on a class"),
    "function attribute": (b"ctorch.nn.functional\nrelu\n" + SETS_X, "attributes set on a class"),
    "compiled call": (
        LINEAR + b")\x81}" + text("_compiled_call_impl") + b"ctorch.nn.functional\nrelu\nsb",
        "replaces '_compiled_call_impl'",
    ),
    "no attributes": (LINEAR + b")\x81", "a Linear without its attributes"),
    "dotted name": (b"ctorch.nn\nLinear.__init__.__globals__\n", "not on the allow-list"),
    "INST": (b"(iposix\ngetcwd\n", "instruction INST"),
    "STACK_GLOBAL": (text("posix") + text("getcwd") + b"\x93", "instruction STACK_GLOBAL"),
    "EXT1": (b"\x82\x01", "instruction EXT1"),
    "memo index": (b"Nr\xff\xff\xff\xff", "no module"),
    "string length": (b"X\xff\xff\xff\xff", "damaged"),
    "deep list": (b"]" * 50_000 + b"a" * 49_999, "nesting = 200"),
    "deep key": (b"})" + b"\x85" * 50_000 + b"Ns", "a key that is not plain"),
    "doubling": (b")" + b"q\x00h\x00\x86" * 60, "repeats shared parts"),
    "cycle": (b"]q\x00h\x00a", "contains itself"),
    "copies": (
        b"(c__builtin__\nset\nq\x00](" + b"N" * 5000 + b"e\x85q\x01" + b"h\x00h\x01R" * 5000 + b"t",
        "copied over and over",
    ),
    "stride 0": (tensor(1, 0, 2**31, 0), "expands 1 stored value(s)"),
    "huge shape": (tensor(1, 0, 2**50, 0), "tensor-elements = 4,294,967,296"),
    "past its storage": (tensor(1, 0, 1000, 1), "reaches past its storage"),
    "offset": (tensor(1, 2**40, 1, 1), "reaches past its storage"),
    "negative stride": (tensor(1, 0, 2, -1), "a bad shape"),
    "storage size": (tensor(2**40, 0, 1, 1), "another size than declared"),
}


@pytest.mark.parametrize("fault", STREAMS)
def test_a_crafted_pickle_is_refused(fault, archive, model_in, refusal):
    stream, cause = STREAMS[fault]
    assert cause in refusal(model_in, archive(stream, [bytes(4)]))
    assert not hasattr(nn.Linear, "x")
    assert not hasattr(nn.functional.relu, "x")


def test_the_crafted_tensor_is_valid_but_for_its_fault(archive, data_in):
    path = archive(tensor(2, 0, 2, 1), [struct.pack("<2f", 1, 2)])
    assert data_in(path, nn.Identity()).inputs.tolist() == [1, 2]


def test_shared_modules_cannot_multiply_the_work(save, model_in, refusal):
    tower = nn.Identity()
    for _ in range(40):
        tower = nn.Sequential(tower, tower)
    assert "repeats shared parts" in refusal(model_in, save(tower))
    network = silva.SILVACortexNetwork([silva.SILVACortexLayer(3, 3)] * 2)
    vars(network)["links"] = [tower]
    assert "repeats shared parts" in refusal(model_in, save(network))


def test_a_block_tied_hundreds_of_times_is_fine(save, model_in):
    block = nn.TransformerEncoderLayer(4, 2, 4)
    loaded = model_in(save(nn.Sequential(*[block] * 500))).model
    assert loaded[0] is loaded[499]


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("max_iter", 10**12, "iterations = 100,000"),
        ("history", 10**9, "iterations = 100,000"),
        ("max_iter", -1, "max_iter must be"),
        ("alpha", float("nan"), "alpha must be"),
        ("solver", "magic", "solver must be"),
        ("surprise", 1, "invalid solver settings"),
    ],
)
def test_solver_settings_are_checked(field, value, cause, save, model_in, refusal):
    model = silva.SILVACortexLayer(3, 3, config=silva.SolverConfig())
    vars(model.config)[field] = value
    assert cause in refusal(model_in, save(model))


def test_power_iterations_are_limited(save, model_in, refusal):
    model = nn.utils.spectral_norm(nn.Linear(3, 3), n_power_iterations=10**9)
    assert "sets n_power_iterations" in refusal(model_in, save(model))


def test_sparse_indices_are_checked(save, data_in, refusal):
    stray = torch.sparse_coo_tensor([[9], [9]], [1.0], (3, 3), check_invariants=False)
    assert "inconsistent with indices" in refusal(data_in, save(stray))


def test_a_tensor_cannot_replace_its_methods(save, data_in, refusal):
    x = torch.ones(2, 3)
    x.clone = torch.tanh
    assert "replaces one of torch.Tensor" in refusal(data_in, save(x))


def test_arrays_of_objects_are_not_unpickled(marker, tmp_path, save, data_in, refusal):
    array = np.array([Calls(os.mkdir, str(marker))], dtype=object)
    np.save(tmp_path / "x.npy", array)
    np.savez(tmp_path / "x.npz", x=array)
    for path in (tmp_path / "x.npy", tmp_path / "x.npz", save(array)):
        assert "objects" in refusal(data_in, path)
    assert not marker.exists()


def test_compressed_archives_are_not_unpacked(tmp_path, archive, model_in, data_in, refusal):
    small = Limits(unpacked_mib=1)
    path = archive(b"N", [bytes(2**22)], zipfile.ZIP_DEFLATED)
    assert "unpacked-mib = 1;" in refusal(model_in, path, small)
    assert "is compressed" in refusal(model_in, path)
    np.savez_compressed(tmp_path / "x.npz", x=np.zeros((2**17, 3)))
    assert "unpacks to 4 MiB" in refusal(data_in, tmp_path / "x.npz", limits=small)


def test_the_number_of_objects_is_limited(archive, model_in, refusal):
    path = archive(b"(" + b"}" * 2000 + b"t")
    assert "over 1,024 objects" in refusal(model_in, path, Limits(unpacked_mib=1))


def test_many_views_of_one_storage_count_in_full(save, model_in, refusal):
    base = torch.zeros(2**16)
    path = save({str(n): base[:] for n in range(8)})
    assert "unpacked-mib" in refusal(model_in, path, Limits(unpacked_mib=1))


def test_a_name_cannot_write_to_the_terminal(save, model_in, refusal):
    assert "\\x1b[2J" in refusal(model_in, save({"\x1b[2J\n": 1}))
