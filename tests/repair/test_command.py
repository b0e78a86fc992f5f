"""`silva-audit repair`: its exit codes, and files that torch itself reads back."""

import argparse
import hashlib
import sys
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from silva_audit.engine.repair.tuning import Round
from silva_audit.load import load_model
from silva_audit.load.rewrite import StoredModel
from silva_audit.settings import Limits
from tests.cli.running import enter, names, report, run
from tests.repair import slow

FLAGS = ("--select", "not-converged", "--quick", "--format", "json")
FACTORY = "tests.repair.slow:Silva"
OWN_CLASS = ("--import", slow.__file__)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    enter(tmp_path, monkeypatch)
    torch.save(slow.rows(), "x.pt")


def test_a_whole_model_goes_from_a_fail_to_a_pass():
    torch.save({"model": slow.Silva(), "inputs": slow.rows(), "epoch": 3}, "m.pt")
    original = Path("m.pt").read_bytes()
    code, out, err = run("repair", "m.pt", *OWN_CLASS, *FLAGS)
    assert code == 0 and out.startswith("REPAIRED") and "Fine-tuning, round 1" in err
    assert names() == ["m.before.json", "m.repaired.json", "m.repaired.pt"]
    assert Path("m.pt").read_bytes() == original
    saved = torch.load("reports/m.repaired.pt", weights_only=False)
    assert type(saved["model"]) is slow.Silva and saved["epoch"] == 3
    assert slow.worst_residual(saved["model"], slow.rows(seed=2)) < 1e-3
    digest = hashlib.sha256(Path("reports/m.repaired.pt").read_bytes()).hexdigest()
    assert report("reports/m.repaired.json")["provenance"]["model"]["sha256"] == digest
    assert run("reports/m.repaired.pt", *OWN_CLASS, *FLAGS).code == 0


def test_a_whole_model_keeps_its_new_settings_and_a_file_of_weights_says_that_it_cannot():
    torch.save(slow.Silva(), "whole.pt")
    torch.save(slow.Silva().state_dict(), "weights.pt")
    flags = ("--data", "x.pt", "--max-steps", 60, *FLAGS)
    assert run("repair", "whole.pt", *OWN_CLASS, *flags).code == 0
    model = torch.load("reports/whole.repaired.pt", weights_only=False)
    assert slow.STEPS < model.point.config.max_iter <= 60
    code, out, _ = run("repair", "weights.pt", "--model", FACTORY, *flags)
    assert code == 0 and "max_iter" in out and "make that edit yourself" in out


def test_what_was_assumed_of_the_data_gets_a_line_of_its_own():
    model = slow.Silva(steps=60)
    torch.save(model.state_dict(), "m.pt")
    torch.save((slow.rows(), model(slow.rows()).argmax(1)), "xy.pt")
    out = run("repair", "m.pt", "--model", FACTORY, "--data", "xy.pt", "--rounds", 0, *FLAGS).out
    assert out.splitlines()[1:3] == [
        "Judged on 20 held-out samples.",
        "The last item of each batch was taken as the label and not fed in.",
    ]


def test_a_whole_model_is_repaired_under_a_factory_only_if_that_builds_the_same():
    flags = ("--model", FACTORY, "--data", "x.pt", *FLAGS)
    torch.save(slow.Silva(steps=5), "other.pt")
    assert run("repair", "other.pt", *flags).refused("solves otherwise", "--import")
    torch.save(slow.Silva().eval(), "same.pt")
    assert run("repair", "same.pt", *flags).code == 0
    model = torch.load("reports/same.repaired.pt", weights_only=False)
    assert slow.worst_residual(model, slow.rows(seed=2)) < 1e-3


def test_a_repair_that_falls_short_exits_with_1_and_is_named_an_attempt():
    torch.save(slow.Silva().state_dict(), "m.pt")
    flags = ("--model", FACTORY, "--data", "x.pt", "--rounds", 1, "--max-residual", 2e-6)
    code, out, _ = run("repair", "m.pt", *flags, "--allowed-loss", 0, *FLAGS)
    assert code == 1 and out.startswith("NOT REPAIRED")
    assert names() == ["m.attempt.json", "m.attempt.pt", "m.before.json"]


def test_an_interrupted_command_resumes(monkeypatch):
    def interrupted(*arguments):
        yield from run_round(*arguments)
        raise KeyboardInterrupt

    run_round = Round.run
    torch.save(slow.Silva().state_dict(), "m.pt")
    command = ("repair", "m.pt", "--model", FACTORY, "--data", "x.pt", *FLAGS)
    with monkeypatch.context() as patch:
        patch.setattr(Round, "run", interrupted)
        code, _, err = run(*command)
    assert code == 130 and "the same command resumes" in err and len(names()) == 1
    code, out, _ = run(*command)
    assert code == 0 and "interrupted" in out and not any(n.startswith(".") for n in names())


def test_bad_usage_is_refused_before_any_work():
    torch.save(slow.Silva(), "m.pt")
    assert run("repair", "m.pt", *OWN_CLASS).refused("--data")
    assert run("repair", "m.pt", "--data", "x.pt", "--rounds", -1).refused("rounds")
    assert run("repair", "absent.pt", "--data", "x.pt").refused("does not exist")
    Path("x.pt").rename("m.repaired.pt")
    assert run("repair", "m.pt", "--data", "m.repaired.pt", "--out", ".").refused("is an input")


def rewritten(path, factory=FACTORY, imports=(), trust=False):
    """A new file in which the model's `head.bias` is all sevens, and the notes on it."""
    how = {"factory": factory, "imports": imports, "trust": trust, "limits": Limits()}
    model = load_model(Path(path), **how).model
    new = StoredModel(Path(path), model, **how).rewritten({"head.bias": torch.full((3,), 7.0)})
    Path("new").write_bytes(new.content)
    return new.notes


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("trust", [True, False])
def test_a_training_checkpoint_changes_only_in_the_trained_copy(is_zip, trust):
    state = {f"module.{name}": value for name, value in slow.Silva().state_dict().items()}
    average = {name: value + ("weight" in name) for name, value in state.items()}
    args = argparse.Namespace(rate=0.1, folder=Path("runs"))
    saved = {"state_dict": state, "ema": average, "args": args}
    torch.save(saved, "m.pth.tar", _use_new_zipfile_serialization=is_zip)
    notes = rewritten("m.pth.tar", trust=trust)
    new = torch.load("new", weights_only=False)
    assert Path("new").read_bytes().startswith(b"PK") == is_zip
    torch.testing.assert_close(new["ema"], average)
    torch.testing.assert_close(
        new["state_dict"], state | {"module.head.bias": torch.full((3,), 7.0)}
    )
    assert new["args"] == (args if trust else argparse.Namespace(rate=0.1))
    assert any("PosixPath" in note for note in notes) != trust


def test_safetensors_keep_their_metadata():
    save_file(slow.Silva().state_dict(), "m.safetensors", {"run": "a"})
    rewritten("m.safetensors")
    assert load_file("new")["head.bias"].tolist() == [7, 7, 7]
    assert safe_open("new", "pt").metadata() == {"run": "a"}


def test_a_class_of_a_script_keeps_the_name_that_the_script_loads(monkeypatch):
    monkeypatch.setattr(slow.Net, "__module__", "__main__")
    monkeypatch.setattr(sys.modules["__main__"], "Net", slow.Net, raising=False)
    torch.save(slow.Net(), "m.pt")
    rewritten("m.pt", factory=None, imports=[Path(slow.__file__)])
    model = torch.load("new", weights_only=False)
    assert type(model) is slow.Net and model.head.bias.tolist() == [7, 7, 7]


def test_two_models_of_one_name_both_keep_their_repairs():
    written = set()
    for folder, steps in (("a", 60), ("b", 70)):
        Path(folder).mkdir()
        torch.save(slow.Silva(steps=steps), f"{folder}/best.pt")
        assert run("repair", f"{folder}/best.pt", "--data", "x.pt", *OWN_CLASS, *FLAGS).code == 0
        written.add(Path("reports/best.repaired.pt").read_bytes())
    assert len(written) == 2
    assert {path.read_bytes() for path in Path("reports").glob("*.pt")} == written
    for path in Path("reports").glob("*.pt"):
        model = report(path.with_suffix(".json"))["provenance"]["model"]
        assert model["sha256"] == hashlib.sha256(path.read_bytes()).hexdigest()
