"""Reads what `torch.distributed.checkpoint` wrote, on any number of ranks.

Its `.metadata` is a pickle that says which chunks each tensor has, and where in which shard each
chunk lies, as the bytes of a `torch.save`. torch's own reader unpickles that with no restriction.
Here its classes become placeholders, whose attributes are read as plain data.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime.quoting import quoted
from ...settings import Limits
from ..files import FileFault, check_shape, check_unpacked
from ..pickles import Placeholder, read_embedded, read_plain
from .members import member, shard_path

Shape = tuple[int, ...]


class Chunk(NamedTuple):
    """A block of a tensor, at `corner`, stored as `length` bytes of a shard from `start`."""

    corner: Shape
    shard: Any
    start: int
    length: int


class Entry(NamedTuple):
    """One saved value: its keys in the nested dict, its shape if it is a tensor, and its chunks."""

    keys: tuple[str | int, ...]
    shape: Shape | None
    chunks: list[Chunk]


@dataclass(frozen=True, slots=True)
class Opaque:
    """A saved value that is not a tensor, such as a step count, as the bytes that it came as."""

    content: bytes


def read_distributed(metadata: Path, limits: Limits) -> tuple[dict[Any, Any], list[Path]]:
    """Return the nested dict that was saved, with whole tensors, and the files that held it.

    Of the values that are not tensors, only modules' extra state is read. The rest stay `Opaque`.
    """
    with member(metadata):
        entries = _read_entries(metadata, limits)
    chunks = [chunk for entry in entries.values() for chunk in entry.chunks]
    shards = sorted({shard_path(metadata, chunk.shard) for chunk in chunks})
    check_unpacked(sum(chunk.length for chunk in chunks), limits)
    saved: dict[Any, Any] = {}
    for name, entry in entries.items():
        is_read = entry.shape is not None or "_extra_state" in name
        parts = [_read_chunk(metadata, chunk, limits, is_read) for chunk in entry.chunks]
        with member(metadata):
            owner = saved
            for key in entry.keys[:-1]:
                owner = owner.setdefault(key, {})
            owner[entry.keys[-1]] = parts[0] if entry.shape is None else _joined(name, entry, parts)
    return saved, [metadata, *shards]


def _read_entries(metadata: Path, limits: Limits) -> dict[str, Entry]:
    """Return what a `.metadata` file says of each saved value, by its flat name."""
    check_unpacked(metadata.stat().st_size, limits)
    root = _attributes(read_plain(metadata.read_bytes(), limits), "Metadata")
    nesting = root.get("planner_data") or {}
    entries = {}
    for name, described in root["state_dict_metadata"].items():
        keys, shape = nesting.get(name, (name,)), None
        _require(isinstance(name, str) and 0 < len(keys) <= limits.nesting)
        _require(all(isinstance(key, str | int) for key in keys))
        if not _is_a(described, "BytesStorageMetadata"):
            shape = _sizes(_attributes(described, "TensorStorageMetadata")["size"])
            check_shape(shape, limits)
        entries[name] = Entry(tuple(keys), shape, [])
    for index, place in root["storage_data"].items():
        which, where = _attributes(index, "MetadataIndex"), _attributes(place, "_StorageInfo")
        if where.get("transform_descriptors"):
            raise FileFault("says that the shards are compressed or encrypted; save them plain")
        start, length = _sizes((where["offset"], where["length"]))
        _require(isinstance(which["fqn"], str) and which["fqn"] in entries)
        corner = _sizes(which.get("offset") or ())
        entries[which["fqn"]].chunks.append(Chunk(corner, where["relative_path"], start, length))
    return entries


def _read_chunk(metadata: Path, chunk: Chunk, limits: Limits, is_read: bool) -> Any:
    """Return the value that a shard holds as this chunk, or else its `Opaque` bytes."""
    path = shard_path(metadata, chunk.shard)
    with member(path), path.open("rb") as file:
        if chunk.start + chunk.length > path.stat().st_size:
            raise FileFault("is truncated; copy it again")
        file.seek(chunk.start)
        content = file.read(chunk.length)
        return read_embedded(bytearray(content), limits) if is_read else Opaque(content)


def _block_of(whole: Tensor, corner: Shape, shape: Shape) -> Tensor:
    """Return the view of a tensor that has this shape and starts at `corner`."""
    for axis, (start, length) in enumerate(zip(corner, shape, strict=True)):
        whole = whole.narrow(axis, start, length)
    return whole


def _joined(name: str, entry: Entry, parts: list[Any]) -> Any:
    """Return the tensor that these chunks fill, each element exactly once."""
    for part in parts:
        if isinstance(part, Placeholder):
            return part
    misfit = FileFault(f"lists chunks that do not make up {quoted(name)}; save the model again")
    assert entry.shape is not None
    if not parts or not all(type(part) is Tensor for part in parts):
        raise misfit
    if len(parts) == 1 and parts[0].shape == entry.shape:
        return parts[0].detach()
    # Counted before anything is allocated, so that a shape cannot ask for more than is stored.
    stored = sum(min(part.numel(), part.untyped_storage().nbytes()) for part in parts)
    if stored != math.prod(entry.shape) or len({part.dtype for part in parts}) > 1:
        raise misfit
    whole = torch.empty(entry.shape, dtype=parts[0].dtype)
    filled = torch.zeros(entry.shape, dtype=torch.bool)
    for chunk, part in zip(entry.chunks, parts, strict=True):
        if part.numel():  # A rank beyond the last row holds an empty chunk.
            _block_of(whole, chunk.corner, part.shape).copy_(part.detach())
            _block_of(filled, chunk.corner, part.shape).fill_(True)
    if not filled.all():
        raise misfit
    return whole


def _is_a(value: Any, name: str) -> bool:
    """Return whether this stands for an instance of torch's class of that name."""
    return isinstance(value, Placeholder) and value.path.endswith(f".{name}")


def _attributes(value: Any, name: str) -> dict[str, Any]:
    _require(_is_a(value, name) and type(value.state) is dict)
    return dict(value.state)


def _sizes(value: Any) -> Shape:
    _require(isinstance(value, tuple) and all(type(n) is int and n >= 0 for n in value))
    return tuple(value)


def _require(condition: bool) -> None:
    if not condition:
        raise FileFault("is damaged, or not from torch.distributed.checkpoint; save it again")
