"""A sweep's checkpoints: which they are, their order and their names.

A folder stands for the checkpoints directly in it. Those are its files with a checkpoint's suffix,
its files with no suffix that torch or safetensors wrote, and its subfolders that hold a model, such
as a Trainer's `checkpoint-500`. A folder that holds a model itself counts too, and comes last.
Settings, logs and a trainer's saved optimiser are left out, also where a wildcard brings them.
"""

import glob
import os
import re
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from ...errors import AuditError
from ...runtime.locations import (
    CONFIG,
    WEIGHTS_FILES,
    has_shards,
    is_numbered_checkpoint,
    is_shard,
    is_training_state,
    weights_file,
)
from ..destination import SWEEP_FILES, Inputs, stem_of

_SUFFIXES = (".pt", ".pth", ".ckpt", ".tar", ".safetensors", ".bin")
_TEXT_SUFFIXES = (".json", ".jsonl", ".yaml", ".yml", ".toml", ".cfg", ".txt", ".log", ".md", ".py")
# A zip archive, a pickle, or the eight bytes of length and the JSON of safetensors.
_CHECKPOINT_START = re.compile(rb"PK\x03\x04|\x80[\x02-\x05]|.{4}\0{4}\{", re.DOTALL)


def gather(paths: Iterable[Path], others: Inputs) -> list[Path]:
    """Return the checkpoints named and those in the folders named, once each, in natural order.

    `others`, such as the data, may lie in those folders without being checkpoints.
    """
    named = [match for path in paths for match in _expanded(path)]
    wanted = [path for path in named if not _is_companion(path)] or named
    by_full_path: dict[str, Path] = {}
    for path in wanted:
        found = _checkpoints_in(path, others) if path.is_dir() else [path]
        by_full_path |= {_full_path(each): each for each in found}
    holders = {str(Path(name).parent) for name in by_full_path}

    def order(name: str) -> tuple[list[str | int], str]:
        # A run's final model lies in the folder that holds its checkpoints.
        return _natural_order(name + os.sep + chr(sys.maxunicode) if name in holders else name)

    return [by_full_path[name] for name in sorted(by_full_path, key=order)]


def names(paths: Sequence[Path]) -> list[tuple[str, str]]:
    """Return each checkpoint's label in the table, and the stem of its reports' files.

    Stems differ from each other and from the sweep's own, even where file names ignore case.
    """
    stem_counts = Counter(stem_of(path).lower() for path in paths)
    taken = {Path(name).stem for name in SWEEP_FILES}
    named = []
    for path, label in zip(paths, _labels(paths), strict=True):
        stem = stem_of(path)
        if stem_counts[stem.lower()] > 1:
            folders = label.parent.parts
            stem = "-".join((*folders, stem)) if folders else label.name
        while stem.lower() in taken:
            stem += "_"
        taken.add(stem.lower())
        named.append((label.as_posix(), stem))
    return named


def _expanded(path: Path) -> list[Path]:
    """Return what a wildcard matches, if the shell has left one, as those of Windows do."""
    if os.path.lexists(path) or not any(mark in str(path) for mark in "*?["):
        return [path]
    # Unlike `Path.glob`, this takes an absolute pattern and leaves out hidden files.
    matches = glob.glob(os.path.expanduser(path), recursive=True)  # noqa: PTH111, PTH207
    if not matches:
        raise AuditError(f"nothing matches {path}; check the pattern")
    return [Path(match) for match in matches]


def _is_companion(path: Path) -> bool:
    """Return whether this is a file that a run leaves beside its checkpoints, such as a config."""
    if not path.is_file():
        return False
    is_text = path.suffix.lower() in _TEXT_SUFFIXES and not _starts_like_checkpoint(path)
    return is_text or is_training_state(path)


def _checkpoints_in(folder: Path, others: Inputs) -> list[Path]:
    """Return the checkpoints that a folder stands for."""
    weights = weights_file(folder)
    # A lone `model.safetensors` is a checkpoint like any other file.
    is_lone_file = weights is not None and weights.suffix.lower() in _SUFFIXES
    is_model = weights is not None and (not is_lone_file or (folder / CONFIG).exists())
    if weights is not None and is_numbered_checkpoint(folder):
        return [folder]
    members = [p for p in folder.iterdir() if not p.name.startswith(".") and p not in others]
    members = [path for path in members if not is_shard(path)]
    if is_model:
        own = {Path(name).parts[0] for name in WEIGHTS_FILES}
        members = [path for path in members if path.name not in own]
    found = _checkpoint_files([path for path in members if not path.is_dir()])
    found += _checkpoint_folders([path for path in members if path.is_dir()])
    if is_model or has_shards(folder) or (not found and _was_saved_into(folder)):
        found.append(folder)
    if not found:
        raise AuditError(
            f"{folder} holds no checkpoint ({', '.join(_SUFFIXES)}, one without a suffix, or a "
            "folder such as checkpoint-500); for files in subfolders, use a pattern"
        )
    return found


def _was_saved_into(folder: Path) -> bool:
    """Return whether a folder was meant to hold a model, even if the save did not finish."""
    is_trainers = folder.name.startswith("checkpoint-") and is_numbered_checkpoint(folder)
    return is_trainers or bool(weights_file(folder)) or has_shards(folder)


def _checkpoint_folders(folders: list[Path]) -> list[Path]:
    """Return those of a folder's subfolders that are checkpoints, whole or not."""
    saved = set(filter(_was_saved_into, folders))
    # An empty `step_3` counts beside a sound `step_2`, so that it shows as an error.
    families = {_without_digits(path) for path in saved if is_numbered_checkpoint(path)}
    return [path for path in folders if path in saved or _without_digits(path) in families]


def _checkpoint_files(files: list[Path]) -> list[Path]:
    """Return those of a folder's files that are checkpoints."""
    files = [path for path in files if not is_training_state(path)]
    bare = [path for path in files if stem_of(path) == path.name]
    # An empty or damaged `step_3` counts beside a sound `step_2`, so that it shows as an error.
    families = {_without_digits(path) for path in bare if _starts_like_checkpoint(path)}
    suffixed = [path for path in files if path.suffix.lower() in _SUFFIXES]
    return suffixed + [path for path in bare if _without_digits(path) in families]


def _without_digits(path: Path) -> str:
    return re.sub(r"\d+", "0", path.name)


def _starts_like_checkpoint(path: Path) -> bool:
    try:
        if not path.is_file():  # Opening a pipe would wait.
            return False
        with path.open("rb") as file:
            return bool(_CHECKPOINT_START.match(file.read(9)))
    except OSError:
        return True  # Its audit will say why it cannot be read.


def _full_path(path: Path) -> str:
    return os.path.normpath(path.absolute())


def _natural_order(name: str) -> tuple[list[str | int], str]:
    """Return a key that compares digits as numbers. The name itself tells `e01` from `e1`."""
    pieces = re.split(r"(\d+)", name.lower())
    return [int(piece) if piece.isdecimal() else piece for piece in pieces], name


def _labels(paths: Sequence[Path]) -> list[Path]:
    """Return the shortest end of each path that no other path has."""
    all_parts = [Path(_full_path(path)).parts for path in paths]
    labels: dict[int, Path] = {}
    for depth in range(1, max(map(len, all_parts)) + 1):
        end_counts = Counter(parts[-depth:] for parts in all_parts)
        for index, parts in enumerate(all_parts):
            if index not in labels and end_counts[parts[-depth:]] == 1:
                below_root = parts[1:]
                labels[index] = Path(*below_root[-depth:])
    return [labels[index] for index in sorted(labels)]
