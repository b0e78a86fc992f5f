"""The weights in a folder: one file, the shards of an index, or a distributed checkpoint."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ...runtime.locations import DISTRIBUTED_METADATA, INDEX_SUFFIX, has_shards, weights_file
from ...runtime.quoting import quoted, quoted_list
from ...settings import Limits
from ..files import FileFault, check_unpacked
from .distributed import read_distributed
from .members import member, read_json, shard_path

Folder = tuple[Any, list[Path]]
"""What a folder holds, as one checkpoint, and the files that it came from, index first."""


def read_folder(folder: Path, read: Callable[[Path], Any], limits: Limits) -> Folder:
    """Return the weights in a folder. `read` returns what a single model file holds."""
    path = weights_file(folder)
    if path is None:
        raise _without_weights(folder)
    if path.name == DISTRIBUTED_METADATA:
        return read_distributed(path, limits)
    if path.name.endswith(INDEX_SUFFIX):
        return _read_shards(path, read, limits)
    # A save in shards leaves an earlier whole file where it is, and transformers would read that.
    if any(folder.glob(f"{path.stem}-*-of-*{path.suffix}")):
        raise FileFault(
            f"holds the weights of two saves, {quoted(path.name)} and shards; move the older away"
        )
    with member(path):
        return read(path), [path]


def _without_weights(folder: Path) -> FileFault:
    if (folder / "adapter_config.json").exists():
        return FileFault(
            "holds a PEFT adapter, and not a whole model; save the result of merge_and_unload()"
        )
    if has_shards(folder):
        return FileFault(
            "has shards, but not the index that lists them; the save did not finish, or the "
            "folder was copied in part"
        )
    if saved := next(filter(weights_file, sorted(folder.iterdir())), None):
        return FileFault(
            f"is not a saved model, but holds some; pass one, such as {quoted(saved.name)}, or "
            "pass them all to `silva-audit sweep`"
        )
    return FileFault(
        "is a folder without the weights that save_pretrained or torch.distributed.checkpoint "
        "writes; pass a file in it, or several to `silva-audit sweep`"
    )


def _read_shards(index: Path, read: Callable[[Path], Any], limits: Limits) -> Folder:
    """Return the weights of all the shards that an index lists, as one dict."""
    weight_map = read_json(index, limits).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise FileFault(f"has no weight_map in {index.name}; save the model again")
    promised: dict[Path, list[str]] = {}
    for name, shard in weight_map.items():
        promised.setdefault(shard_path(index, shard), []).append(name)
    size = 0
    for path in promised:
        with member(path):
            size += path.stat().st_size
    check_unpacked(size, limits)
    weights: dict[str, Any] = {}
    for path, names in promised.items():
        with member(path):
            held = read(path)
            if not isinstance(held, Mapping):
                raise FileFault("holds no dict of weights; save the model again")
            if absent := [name for name in names if name not in held]:
                raise FileFault(f"lacks {quoted_list(absent)} of the index; save the model again")
            if repeated := next((name for name in held if name in weights), None):
                raise FileFault(f"repeats {quoted(repeated)} of another shard; save it again")
        weights |= held
    return weights, [index, *sorted(promised)]
