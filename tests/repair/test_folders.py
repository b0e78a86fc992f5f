"""A repair gives a folder back as it came, for the library that wrote it to read."""

import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed import checkpoint as dcp

from silva_audit.load import load_model
from silva_audit.load.rewrite import StoredModel
from silva_audit.render.atomic import write_atomically
from silva_audit.settings import Limits
from tests.cli.running import enter, names, report, run
from tests.load.trainers import albert, save_distributed, tokenizer
from tests.repair import slow

HOW = {"factory": None, "imports": (), "trust": False, "limits": Limits()}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    enter(tmp_path, monkeypatch)


def test_shards_keep_their_layout_and_their_ties():
    model, name = albert(), "albert.embeddings.word_embeddings.weight"
    model.save_pretrained("m", max_shard_size=900), tokenizer().save_pretrained("m")
    before = names("m")
    Path("m/tf_model.h5").touch()
    stored = StoredModel(Path("m"), load_model(Path("m"), **HOW).model, **HOW)
    new = stored.rewritten({name: torch.ones(8, 4)})
    write_atomically(new.files(Path("new")))
    assert names("new") == before and load_model(Path("new"), **HOW).source.sha256 == new.sha256
    model.get_parameter(name).data.fill_(1)
    theirs = type(model).from_pretrained("new")
    torch.testing.assert_close(theirs.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_distributed_checkpoint_is_repaired_and_keeps_its_other_entries():
    torch.save(slow.rows(), "x.pt")
    save_distributed({"model": slow.Literal().state_dict(), "run": {"step": 7}}, Path("m"))
    Path("reports/m.repaired").mkdir(parents=True), Path("reports/m.repaired/older").touch()
    line = "repair m --model tests.repair.slow:Literal --data x.pt --select not-converged --quick"
    assert run(*line.split(), "--format", "json").code == 0
    model = slow.Literal()
    state = {"model": model.state_dict(), "run": {"step": 0}}
    with warnings.catch_warnings(action="ignore"):
        dcp.load(state, checkpoint_id="reports/m.repaired")
    assert state["run"] == {"step": 7} and slow.worst_residual(model, slow.rows(seed=2)) < 1e-3
    source = load_model(Path("reports/m.repaired"), **HOW | {"factory": line.split()[3]}).source
    assert report("reports/m.repaired.json")["provenance"]["model"]["sha256"] == source.sha256
    assert len(list(Path("reports").glob("m.repaired.*/older"))) == 1


def test_a_module_beside_the_model_that_was_not_read_is_left_out():
    other = nn.Identity()
    other.register_state_dict_pre_hook(print)
    torch.save({"model": nn.Linear(2, 2), "other": other}, "m.pt")
    new = StoredModel(Path("m.pt"), load_model(Path("m.pt"), **HOW).model, **HOW).rewritten({})
    write_atomically(new.files(Path("new.pt")))
    assert list(torch.load("new.pt", weights_only=False)) == ["model"]
    assert "print" in new.notes[0]
