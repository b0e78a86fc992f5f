"""The command that a report gives for getting it again."""

import shlex
from pathlib import Path, PurePosixPath, PureWindowsPath

import pytest
import torch

from silva_audit.batch.shareable import seen_from, shareable_path
from tests.cli.running import FACTORY, layer, run, timeless


@pytest.mark.parametrize("is_absolute", [False, True])
def test_it_runs_from_the_same_folder(is_absolute, tmp_path):
    for folder in ("runs/seed 0", "data", "src"):
        Path(folder).mkdir(parents=True)
    torch.save(layer().state_dict(), "runs/seed 0/net.pt")
    torch.save(torch.randn(3, 4), "data/x.pt")
    Path("src/net.py").write_text(FACTORY)
    Path("src/ci.toml").write_text("[tool.silva-audit]\neffort = 'quick'")
    Path("src/own.bib").write_text("@misc{mine, title = {Ours}}")
    start = f"{tmp_path}/" if is_absolute else ""
    files = {"data": "data/x.pt", "model": "src/net.py:build"}
    files |= {"config": "src/ci.toml", "bibtex": "src/own.bib"}
    flags = (f"--{flag}={start}{name}" for flag, name in files.items())
    assert run(f"{start}runs/seed 0/net.pt", *flags, "--format=json").code == 0
    first = timeless("reports/net.json")
    command = first["provenance"]["command"]
    assert str(tmp_path) not in command
    assert run(*shlex.split(command)[1:], "--format=json", "--out=again").code == 0
    assert timeless("again/net.json") == first


@pytest.mark.parametrize(
    ("folder", "path", "shown"),
    [
        ("/home/jane/work", "../data/x.pt", "../data/x.pt"),
        ("/home/jane/work", "/home/jane/work/runs/x.pt", "runs/x.pt"),
        ("/home/jane/work/a", "/home/jane/data/x.pt", "../../data/x.pt"),
        ("/home/jane/work", "/scratch/lab/x.pt", "x.pt"),
        ("/home/jane/work", "/home/bob/x.pt", "x.pt"),
        ("/", "/data/lab/x.pt", "x.pt"),
        ("/mnt", "home/bob/x.pt", "x.pt"),
        ("/scratch", "Jane_runs/x.pt", "x.pt"),
        ("/scratch", "janelia/x.pt", "janelia/x.pt"),
    ],
)
def test_folders_are_kept_unless_they_tell_of_the_machine_or_a_user(folder, path, shown):
    assert seen_from(*map(PurePosixPath, (folder, path, "/home/jane"))) == shown


@pytest.mark.parametrize(
    ("path", "shown"),
    [
        (r"runs\x.pt", "runs/x.pt"),
        (r"c:\users\jane\work\src\net.py:build", "src/net.py:build"),
        (r"D:\models\x.pt", "x.pt"),
        (r"D:models\x.pt", "x.pt"),
        (r"\\server\share\jane\x.pt", "x.pt"),
    ],
)
def test_windows_paths_and_other_drives(path, shown):
    home = PureWindowsPath(r"C:\Users\jane")
    assert seen_from(home / "work", PureWindowsPath(path), home) == shown


def test_a_file_is_not_turned_into_a_flag_or_a_bundled_set():
    typed = ("digits", "./digits", Path("./-x.pt"))
    assert list(map(shareable_path, typed)) == ["digits", "./digits", "./-x.pt"]
