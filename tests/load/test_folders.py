"""Folders of save_pretrained and torch.distributed.checkpoint, hub names, and text as data."""

import json
import os
import pickle
import shutil
import socket
import sys
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from silva_audit.settings import Limits
from tests.cli.running import enter, report, run
from tests.load.test_guards import Calls
from tests.load.trainers import albert, save_distributed, tokenizer

INDEX = "model.safetensors.index.json"
TOKENS = torch.tensor([[2, 3, 4]])
CODE = """
from torch import nn
from tests.load.trainers import albert

def make():
    return nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5))
"""


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    enter(tmp_path, monkeypatch)
    Path("net.py").write_text(CODE)
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it used the network"))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("it used the network"))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    model, folder = albert(), tmp_path_factory.mktemp("albert")
    model.save_pretrained(folder, max_shard_size=900)
    tokenizer().save_pretrained(folder)
    return model, folder


@pytest.fixture
def model(original):
    return original[0]


@pytest.fixture
def folder(original, offline):
    return shutil.copytree(original[1], Path("albert"))


def same(ours, theirs):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    return torch.equal(ours.eval()(TOKENS).logits, theirs(TOKENS).logits)


def edit(path, **entries):
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def shards(folder):
    return sorted(folder.glob("model-*"))


@pytest.mark.parametrize("factory", [None, "net.py:albert"])
def test_shards_with_tied_weights(factory, folder, model, model_in):
    assert len(shards(folder)) > 2 and "decoder.weight" not in (folder / INDEX).read_text()
    loaded = model_in(folder, factory=factory)
    assert same(loaded.model, model) and loaded.source.name == "albert"
    assert loaded.model.predictions.decoder.weight is loaded.model.get_input_embeddings().weight


def test_the_digest_covers_every_shard_and_the_config(folder, model_in):
    digests = [model_in(folder).source.sha256]
    last = shards(folder)[-1]
    save_file({name: value + 1 for name, value in load_file(last).items()}, last)
    digests.append(model_in(folder).source.sha256)
    edit(folder / "config.json", num_hidden_layers=3)
    digests.append(model_in(folder).source.sha256)
    assert len(set(digests)) == 3
    assert model_in(folder.rename("moved")).source.sha256 == digests[-1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_weights_keep_their_precision_whatever_the_config_says(dtype, model_in):
    model = albert().to(dtype)
    model.save_pretrained("m")
    edit(Path("m/config.json"), dtype="float16")
    assert same(model_in(Path("m")).model, model)


def test_a_folder_of_pickled_weights_runs_none_of_their_code(model, model_in):
    model.config.save_pretrained("m")
    torch.save(model.state_dict() | {"note": Calls(os.mkdir, "marker")}, "m/pytorch_model.bin")
    assert same(model_in(Path("m")).model, model) and not Path("marker").exists()


def test_arg_changes_the_config(folder, model, model_in, refusal):
    deeper = albert(num_hidden_layers=9)
    deeper.load_state_dict(model.state_dict())
    assert same(model_in(folder, arguments={"num_hidden_layers": 9}).model, deeper)
    assert "has no 'layers'" in refusal(model_in, folder, arguments={"layers": 9})
    assert "cannot change 'dtype'" in refusal(model_in, folder, arguments={"dtype": "bfloat16"})
    assert "expected int" in refusal(model_in, folder, arguments={"num_hidden_layers": "nine"})


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"num_hidden_groups": 2}, "missing weights 'albert.encoder.albert_layer_groups.1"),
        ({"intermediate_size": 9}, "misshapen weights"),
        ({"architectures": ["Looped"]}, "'Looped', which transformers"),
        ({"architectures": ["pipeline"]}, "'pipeline', which transformers"),
        ({"architectures": None}, "names no architecture"),
        ({"num_labels": 10**9}, "iterations = 100,000"),
        ({"vocab_size": 10**11}, "unpacked-mib"),
        ({"hidden_act": "magic"}, "cannot be built by transformers"),
        ({"quantization_config": {"quant_method": "fp8"}}, "is quantised"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(entries, cause, folder, model_in, refusal):
    edit(folder / "config.json", **entries)
    assert cause in refusal(model_in, folder)


def test_another_tasks_head_is_left_out_but_no_part_of_the_loop(model_in, refusal):
    model = albert()
    model.albert.extra_head = nn.Linear(8, 8)
    model.save_pretrained("m")
    assert "does not have: 'albert.extra_head.bias'" in model_in(Path("m")).source.note
    model.albert.encoder.gate = nn.Linear(8, 8)
    model.save_pretrained("m")
    assert "extra weights 'albert.encoder.gate.bias'" in refusal(model_in, Path("m"))


def test_untied_weights_stay_apart_though_the_config_ties_them(model_in):
    model = albert(tie_word_embeddings=False)
    model.save_pretrained("m")
    assert same(model_in(Path("m"), arguments={"tie_word_embeddings": True}).model, model)


def test_a_second_save_into_one_folder_is_not_mistaken_for_the_first(model, model_in, refusal):
    albert().save_pretrained("m")
    model.save_pretrained("m", max_shard_size=900)
    assert "two saves" in refusal(model_in, Path("m"))
    model.save_pretrained("m")  # This deletes the shards, and leaves their index.
    loaded = model_in(Path("m"))
    assert same(loaded.model, model) and "not used" not in loaded.source.note
    torch.save(albert().state_dict(), "m/pytorch_model.bin")
    assert "not used: 'pytorch_model.bin'" in model_in(Path("m")).source.note


def test_a_path_near_the_model_is_told_the_way(folder, model, model_in, refusal):
    for name in (shards(folder)[0].name, "config.json", INDEX):
        assert "its folder" in refusal(model_in, folder / name)
    model.save_pretrained("run/checkpoint-5")
    assert "such as 'checkpoint-5'" in refusal(model_in, Path("run"))


def test_a_config_cannot_ask_for_a_kernel_from_the_hub(folder, model, model_in):
    edit(folder / "config.json", attn_implementation="someone/kernel")
    assert same(model_in(folder).model, model)


@pytest.mark.parametrize("name", ["AlbertForMaskedLM", "Looped"])
def test_a_folders_own_code_needs_trust(name, folder, model_in, refusal, monkeypatch, tmp_path):
    cache = str(tmp_path / "modules")
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", cache)
    (folder / "own.py").write_text(
        "import os, transformers\nos.mkdir('marker')\n"
        f"class {name}(transformers.AlbertForMaskedLM):\n    is_own = True\n"
    )
    edit(folder / "config.json", auto_map={"AutoModelForMaskedLM": f"own.{name}"})
    assert "--trust" in refusal(model_in, folder)
    model_in(folder, factory="net.py:albert")
    assert not Path("marker").exists()
    assert model_in(folder, trust=True).model.is_own


def test_a_tokenizers_own_code_needs_trust(folder, model, write, data_in, refusal):
    (folder / "own.py").write_text("import os\nos.mkdir('marker')\n")
    (folder / "config.json").unlink()
    own = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    edit(folder / "tokenizer_config.json", **own)
    assert "--trust" in refusal(data_in, write("a.txt", "the loop"), model, model_folder=folder)
    assert not Path("marker").exists()


def test_without_transformers_a_factory_is_asked_for(folder, model_in, refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "install transformers, or pass --model" in refusal(model_in, folder)
    assert "does not exist" in refusal(model_in, Path("someone/model"))


def test_a_shard_that_is_missing_or_damaged_is_named(folder, model_in, refusal):
    first, second, *_ = shards(folder)
    for content, cause in ((second.read_bytes(), "lacks 'albert."), (b"", "is empty")):
        first.write_bytes(content)
        assert f"albert needs '{first.name}', which {cause}" in refusal(model_in, folder)
    second.unlink()
    assert f"albert needs '{second.name}', which is missing" in refusal(model_in, folder)
    (folder / INDEX).unlink()
    assert "has shards, but not the index" in refusal(model_in, folder)


@pytest.mark.parametrize("name", ["../out", "{}/out", "up/out", "..\\out", "C:out", "..", "", 7])
def test_an_index_cannot_point_outside_its_folder(name, folder, model_in, refusal, tmp_path):
    shutil.copy(first := shards(folder)[0], "out")
    (folder / "up").symlink_to("..")
    name = name.format(tmp_path) if isinstance(name, str) else name
    index = (folder / INDEX).read_text().replace(json.dumps(first.name), json.dumps(name))
    (folder / INDEX).write_text(index)
    assert "points outside its folder" in refusal(model_in, folder, trust=True)


def test_the_limit_holds_for_the_sum_of_the_shards(write, model_in, refusal):
    write(f"m/{INDEX}", json.dumps({"weight_map": {"a": "a", "b": "b"}}))
    for name in "ab":
        save_file({name: torch.zeros(200_000)}, f"m/{name}")
    assert "unpacked-mib = 1;" in refusal(model_in, Path("m"), Limits(unpacked_mib=1))


def test_a_hub_name_is_read_from_the_caches_links(folder, model, model_in, refusal, monkeypatch):
    snapshot, asked = Path("cache/snapshots/abc123"), []
    snapshot.mkdir(parents=True), Path("cache/blobs").mkdir()
    for number, path in enumerate(list(folder.iterdir())):
        path.rename(f"cache/blobs/{number}")
        (snapshot / path.name).symlink_to(f"../../blobs/{number}")

    def download(name, allow_patterns, **_):
        if name != "someone/albert-v1.5":
            raise OSError("404")
        asked.extend(allow_patterns)
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    loaded = model_in(Path("someone/albert-v1.5"))
    assert same(loaded.model, model) and loaded.source.name == "someone/albert-v1.5"
    assert "commit abc123" in loaded.source.note
    assert not any(pattern.endswith((".py", ".bin")) for pattern in asked)
    assert "does not exist here, and the" in refusal(model_in, Path("someone/other"))


@pytest.mark.parametrize(
    "path",
    [
        "modle",
        "best.pt",
        "rnus/best.pt",
        "albert/fnial",
        "rnus/checkpoint-5",
        "a/b/c",
        "runs/deq",
        "rnus/best",
        "rnus/final_model",
        "2027-01-04/deq",
    ],
)
def test_a_mistyped_path_is_not_taken_to_the_hub(path, folder, model_in, refusal):
    assert refusal(model_in, Path(path)).startswith(f"{path} does not exist; check the path")


@pytest.mark.parametrize("command", ["audit", "repair"])
@pytest.mark.parametrize("path", ["./someone/albert", "someone/albert/"])
def test_what_is_typed_as_a_path_is_not_taken_to_the_hub(command, path):
    assert run(command, path).refused("does not exist; check the path")


@pytest.fixture
def distributed():
    model = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5))
    optimiser = torch.optim.Adam(model.parameters())
    model(torch.randn(4, 3)).sum().backward(), optimiser.step()
    state = {"model": model.state_dict(), "optimiser": optimiser.state_dict()}
    return model, save_distributed(state | {"note": Calls(os.mkdir, "marker")}, Path("step-1"))


def edit_metadata(folder, change):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    chunks = [pair for pair in metadata.storage_data.items() if pair[0].fqn == "model.0.weight"]
    change(metadata, *chunks[1])
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def test_a_distributed_checkpoint_is_joined_and_none_of_it_runs(distributed, model_in, refusal):
    model, folder = distributed
    edit_metadata(folder, lambda root, *_: vars(root).update(version=Calls(os.mkdir, "marker")))
    loaded = model_in(folder, factory="net.py:make").model
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert "pass --model" in refusal(model_in, folder)
    assert not Path("marker").exists()


def test_a_distributed_checkpoint_beside_a_config_needs_no_factory(model, model_in):
    save_distributed({"model": model.state_dict(), "step": torch.ones(1)}, Path("m"))
    model.config.save_pretrained("m")
    assert same(model_in(Path("m")).model, model)


def with_a_payload(root, index, place):
    torch.save(Calls(os.mkdir, "marker"), path := Path("step-1", place.relative_path))
    place.offset, place.length = 0, path.stat().st_size


def with_size(*size):
    return lambda root, *_: vars(root.state_dict_metadata["model.0.weight"]).update(size=size)


FAULTS = {
    "absent": (lambda r, i, place: Path("step-1", place.relative_path).unlink(), "is missing"),
    "outside": (lambda r, i, place: vars(place).update(relative_path="../net.py"), "outside"),
    "truncated": (lambda r, i, place: vars(place).update(length=10**6), "is truncated"),
    "gap": (lambda root, index, _: root.storage_data.pop(index), "do not make up"),
    "overlap": (lambda r, index, _: vars(index).update(offset=(1, 0)), "do not make up"),
    "large": (with_size(50_000, 50_000), "do not make up"),
    "huge": (with_size(10**9, 10**9), "tensor-elements"),
    "packed": (lambda r, i, place: vars(place).update(transform_descriptors=["z"]), "compressed"),
    "payload": (with_a_payload, "mkdir', which is not on the allow-list"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_distributed_checkpoint_gets_one_error(fault, distributed, model_in, refusal):
    change, cause = FAULTS[fault]
    edit_metadata(distributed[1], change)
    assert cause in refusal(model_in, distributed[1], factory="net.py:make")
    assert not Path("marker").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_lines_go_through_the_tokenizer(encoding, folder, model, write, data_in):
    text = " the café settles \r\n\r\nloop\r\n" + "slowly " * 9
    loaded = data_in(write("a", text.encode(encoding)), model, model_folder=folder, batch_size=2)
    first, second = (call.kwargs for call in loaded.inputs)
    assert first["input_ids"].tolist() == [[2, 7, 4], [3, 0, 0]]
    assert first["attention_mask"].tolist() == [[1, 1, 1], [1, 0, 0]]
    assert second["input_ids"].tolist() == [[6] * 6]
    assert "1 line(s) cut to 6 tokens" in loaded.data.note


def test_padding_is_hidden_or_left_out(model, write, data_in):
    tokenizer(pad_token=None).save_pretrained("m")
    path, folder = write("a.txt", "the loop\nloop"), Path("m")
    (call,) = data_in(path, model, model_folder=folder).inputs
    assert call.kwargs["attention_mask"].tolist() == [[1, 1], [1, 0]]
    calls = data_in(path, nn.Embedding(8, 2), model_folder=folder).inputs
    assert [call.kwargs["input"].tolist() for call in calls] == [[[2, 3]], [[3]]]


def test_two_lines_for_an_encoder_decoder_are_two_samples(write, data_in):
    sizes = {"d_model": 4, "d_kv": 2, "d_ff": 4, "num_heads": 2, "num_layers": 1}
    config = transformers.T5Config(vocab_size=8, decoder_start_token_id=1, **sizes)
    model = transformers.T5ForConditionalGeneration(config)
    tokenizer().save_pretrained("m")
    (call,) = data_in(write("a.txt", "the loop\nloop"), model, model_folder=Path("m")).inputs
    assert call.rows == 2 and call.kwargs["decoder_input_ids"].tolist() == [[1], [1]]
    assert model(**call.kwargs).logits.shape == (2, 1, 8)


def test_text_that_cannot_be_read(folder, model, write, data_in, refusal):
    def cause(name, text, **how):
        return refusal(data_in, write(name, text), model, **{"model_folder": folder} | how)

    assert "only blank lines" in cause("a.txt", " \n")
    assert "is JSON" in cause("a.jsonl", '{"text": "the loop"}')
    assert "not UTF-8" in cause("a.txt", "café".encode("cp1252"))
    assert "no labels" in cause("a.txt", "the loop", target="last")
    assert "without a tokenizer" in cause("a.txt", "the loop", model_folder=None)
    (folder / "tokenizer.json").unlink(), (folder / "tokenizer_config.json").write_text("{}")
    assert "tokenizer" in cause("a.txt", "the loop")


@pytest.mark.parametrize("trust", [False, True])
@pytest.mark.parametrize("tensors", ["pt", None])
def test_a_saved_batch_encoding(tensors, trust, model, save, data_in, refusal):
    lines = ["the loop settles", "loop"]
    path = save(tokenizer()(lines, padding=True, return_tensors=tensors))
    kwargs = data_in(path, model, trust=trust).inputs.kwargs
    assert kwargs["input_ids"].tolist() == [[2, 3, 4], [3, 0, 0]]
    assert kwargs["attention_mask"].tolist() == [[1, 1, 1], [1, 0, 0]]
    assert "padding=True" in refusal(data_in, save(tokenizer()(lines)), model, trust=trust)


def test_no_report_overwrites_a_file_of_the_models_folder(folder):
    before = (folder.rename("config") / "config.json").read_bytes()
    for command in ("audit", "sweep"):
        assert run(command, "config", "--out", "config").refused("is an input")
    assert Path("config/config.json").read_bytes() == before


def test_the_command_audits_a_folder_on_lines_of_text(folder):
    Path("lines.txt").write_text("the loop settles\nthe loop cycles slowly\nloop\n")
    line = "albert --data lines.txt --arg num_hidden_layers=9"
    flags = ("--quick", "--select=non-finite", "--format=json", "--out=albert")
    for _ in range(2):  # The first report lies in the model's folder, and is still no input.
        assert run(*line.split(), *flags).code == 0
    saved = report("albert/albert.json")
    (point,) = saved["points"]
    assert (len(point["residual"]), point["solver"]["iterations"]) == (3, 9)
    assert saved["provenance"]["command"].startswith(f"silva-audit {line} ")
