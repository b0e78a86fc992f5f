"""Damaged files either load or get one line; FUZZ_EXAMPLES lengthens the run."""

import collections
import contextlib
import functools
import io
import json
import os
import pickle
import pickletools
import zipfile
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import save as safetensors_bytes
from torch import nn

import silva_networks as silva
from silva_audit.errors import AuditError
from silva_audit.load.pickles import Placeholder
from tests.load.trainers import save_distributed

fuzz = settings(
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", "60")),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
X = torch.arange(12.0).view(4, 3) / 7
EDITS = st.lists(
    st.tuples(st.integers(0, 2**20), st.integers(0, 2), st.binary(max_size=2)),
    min_size=1,
    max_size=3,
)


def written(write):
    write(buffer := io.BytesIO())
    return buffer.getvalue()


with torch.random.fork_rng():
    torch.manual_seed(0)
    MODEL = silva.SILVACortexLayer(3, 3, state_network=nn.utils.spectral_norm(nn.Linear(3, 3)))
SAVED = {"model": MODEL, "inputs": (X, X.to_sparse()), "array": np.ones(2), "score": np.float32(1)}
SAVED["unknown"] = [
    functools.partial(sorted, key=len),
    collections.defaultdict(list, a=[X]),
    Path(),
]
WHOLE = written(lambda file: torch.save(SAVED, file))
FRAME = pd.DataFrame(X.numpy(), columns=list("abc"))
DATA = {
    "old": written(lambda file: torch.save(X, file, _use_new_zipfile_serialization=False)),
    "npy": written(lambda file: np.save(file, X.numpy())),
    "npz": written(lambda file: np.savez_compressed(file, x=X.numpy())),
    "safetensors": safetensors_bytes({"x": X}),
    "parquet": written(FRAME.to_parquet),
    "csv": written(FRAME.to_csv),
}


def edited(content, edits):
    content = bytearray(content)
    for place, cut, new in edits:
        at = place % len(content)
        content[at : at + cut] = new
    return bytes(content)


def outcome(load, *arguments):
    try:
        return load(*arguments)
    except AuditError as error:
        assert str(error).isprintable()
        assert len(str(error)) < 2000
        return None


@fuzz
@given(st.integers(0, 8 * len(WHOLE) - 1))
def test_a_flipped_bit_never_changes_what_is_loaded(write, model_in, bit):
    content = bytearray(WHOLE)
    content[bit // 8] ^= 1 << bit % 8
    if loaded := outcome(model_in, write("flipped.pt", bytes(content))):
        torch.testing.assert_close(loaded.model.state_dict(), MODEL.state_dict(), rtol=0, atol=0)
        assert torch.equal(loaded.inputs[0], X)


with zipfile.ZipFile(io.BytesIO(WHOLE)) as original:
    STREAM = original.read("archive/data.pkl")
    COUNT = sum("/data/" in name for name in original.namelist())
    RECORDS = [original.read(f"archive/data/{key}") for key in range(COUNT)]
STARTS = [start for _, _, start in pickletools.genops(STREAM)]
STEPS = [STREAM[start:stop] for start, stop in pairwise(STARTS[1:])]
PLACES = st.integers(0, len(STEPS) - 1)


def holds_a_placeholder(value):
    """By another walk than the reader's: pickle's own."""
    met = []
    pickler = pickle.Pickler(io.BytesIO())
    pickler.persistent_id = lambda part: met.append(part) or (1 if callable(part) else None)
    with contextlib.suppress(Exception):  # What cannot be pickled has been met by then.
        pickler.dump(value)
    return any(isinstance(part, Placeholder) for part in met)


def test_the_unedited_pickle_loads(archive, model_in):
    assert torch.equal(model_in(archive(b"".join(STEPS), RECORDS)).inputs[0], X)


@fuzz
@given(st.lists(st.tuples(PLACES, PLACES), min_size=1, max_size=3))
def test_a_pickle_with_instructions_swapped(archive, model_in, swaps):
    steps = list(STEPS)
    for place, source in swaps:
        steps[place] = STEPS[source]
    if loaded := outcome(model_in, archive(b"".join(steps), RECORDS)):
        assert all(isinstance(module, nn.Module) for module in loaded.model.eval().modules())
        assert all(isinstance(weight, torch.Tensor) for weight in loaded.model.parameters())
        assert not holds_a_placeholder((loaded.model, loaded.inputs))


UNKNOWN = [b"cunknown\nName\n", b"cunknown\nName\n)\x81", b"cunknown\nName\n)R}b"]
VALUES = [at for at, step in enumerate(STEPS) if step[:1] in b"cNKGX}])\x88\x89"]


@fuzz
@given(st.sampled_from(VALUES), st.sampled_from(UNKNOWN))
def test_an_unknown_name_anywhere_never_reaches_the_model(archive, model_in, place, unknown):
    steps = [*STEPS[:place], unknown, *STEPS[place + 1 :]]
    if loaded := outcome(model_in, archive(b"".join(steps), RECORDS)):
        assert not holds_a_placeholder((loaded.model, loaded.inputs))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A model's weights, its factory, and folders of both kinds."""
    root, weights = tmp_path_factory.mktemp("folders"), nn.Linear(3, 5).state_dict()
    (root / "net.py").write_text("import torch\nmake = lambda: torch.nn.Linear(3, 5)")
    save_distributed({"model": weights, "step": 1}, root / "distributed")
    (root / "sharded").mkdir()
    for name, value in weights.items():
        (root / "sharded" / name).write_bytes(safetensors_bytes({name: value}))
    index = json.dumps({"weight_map": {name: name for name in weights}})
    (root / "sharded/model.safetensors.index.json").write_text(index)
    return root, weights


@pytest.mark.parametrize(
    "name",
    ["distributed/.metadata", "distributed/__0_0.distcp", "sharded/model.safetensors.index.json"],
)
@fuzz
@given(EDITS)
def test_an_edited_folder_never_gives_other_weights(folders, model_in, name, edits):
    root, weights = folders
    original = (root / name).read_bytes()
    (root / name).write_bytes(edited(original, edits))
    try:
        load = functools.partial(model_in, factory=f"{root}/net.py:make")
        if loaded := outcome(load, (root / name).parent):
            torch.testing.assert_close(loaded.model.state_dict(), weights, rtol=0, atol=0)
    finally:
        (root / name).write_bytes(original)


@pytest.mark.parametrize("kind", DATA)
@fuzz
@given(EDITS)
def test_an_edited_data_file(write, data_in, kind, edits):
    if loaded := outcome(data_in, write("edited", edited(DATA[kind], edits))):
        assert loaded.inputs.shape[-1] == 3


@fuzz
@given(
    st.lists(
        st.lists(st.floats(-1e6, 1e6, width=32), min_size=3, max_size=3), min_size=1, max_size=6
    ),
    st.sampled_from([",.", ";,", ";.", "\t.", "\t,", "|.", " ."]),
    st.sampled_from(["%r", "%.2f", "%.6e", "%g"]),
    st.sampled_from(["", "Results\n", "Run of 3 May\n\n"]),
    st.booleans(),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_a_table_reads_back_or_is_called_ambiguous(
    write, data_in, rows, marks, style, title, header, encoding
):
    cells = [[style % value for value in row] for row in rows]
    lines = [marks[0].join(cell.replace(".", marks[1]) for cell in row) for row in cells]
    text = title + (marks[0].join("abc") + "\n") * header + "\n".join(lines)
    try:
        read = data_in(write("table.csv", text.encode(encoding))).inputs.tolist()
    except AuditError as error:
        assert "may be" in str(error)
    else:
        assert read == [[float(cell) for cell in row] for row in cells]
