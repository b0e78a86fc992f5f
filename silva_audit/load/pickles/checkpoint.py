"""Opens what `torch.save` wrote: a pickle, and one record of bytes for each storage."""

import io
import mmap
import pickle
import struct
import zipfile
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ...errors import describe
from ...runtime.quoting import quoted
from ...settings import Limits
from ..files import UNTRUSTED, FileFault, Kind, check_unpacked
from ..tolerances import RECORD_ALIGNMENT
from .placeholders import UnlistedName
from .standins import Storage, expect
from .unpickler import Unpickler

Lookup = Callable[[str], Any]
PICKLED = (Kind.CHECKPOINT, Kind.OLD_CHECKPOINT, Kind.PICKLE)
# A zip record's header, which ends with the lengths of its name and its extra field.
_LOCAL_HEADER = struct.Struct("<26xHH")


def read_checkpoint(
    path: Path, kind: Kind, own: Lookup, limits: Limits, *, trust: bool, mapped: bool = False
) -> Any:
    """Return the object that a file holds, on the CPU. Unless trusted, it is still to be vetted.

    Args:
        path: the file.
        kind: its format, one of `PICKLED`.
        own: finds one of the user's classes or functions by its dotted path, or gives `None`.
        limits: the sizes past which the file is refused.
        trust: whether to unpickle with no restriction, which runs the file's code.
        mapped: whether to leave the tensors on disk until they are used.
    """
    if kind is Kind.CHECKPOINT:
        with zipfile.ZipFile(path) as archive:
            _check_archive(archive, path.stat().st_size, limits, trust)
            if not trust:
                with path.open("rb") as file:
                    whole = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
                return _read_archive(archive, whole, own, limits, mapped)
    check_unpacked(path.stat().st_size, limits)
    if trust:
        return _read_trusted(path, kind, own)
    if kind is Kind.PICKLE:
        raise FileFault(
            f"is a plain pickle, which can run code; save it with torch.save, or, {UNTRUSTED}"
        )
    return _read_old(path.read_bytes(), own, limits)


def read_embedded(content: bytearray, limits: Limits) -> Any:
    """Return the object that `torch.save` wrote as `content`. It is still to be vetted."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        _check_archive(archive, len(content), limits, trust=False)
        return _read_archive(archive, content, _no_own_code, limits, mapped=False)


def read_plain(content: bytes, limits: Limits) -> Any:
    """Return what `pickle.dump` wrote: plain data, and a placeholder for each object."""

    def storage(_: Any) -> None:
        expect(False, "a storage in a plain pickle")

    unpickler = Unpickler(storage, _no_own_code, len(content), limits, newer=True)
    return unpickler.load(io.BytesIO(content))


def _no_own_code(_path: str) -> None:
    return None


def _check_archive(archive: zipfile.ZipFile, size: int, limits: Limits, trust: bool) -> None:
    """Refuse an archive of `size` bytes that is too large, compressed or corrupt."""
    records = archive.infolist()
    unpacked = sum(record.file_size for record in records)
    check_unpacked(unpacked, limits)
    if not trust and (unpacked > size or any(record.compress_type for record in records)):
        raise FileFault(
            f"is compressed ({size:,} bytes unpack to {unpacked:,}), which torch.save never "
            f"does; pass the original file, or, {UNTRUSTED}"
        )
    # torch.serialization.set_crc32_options(False) writes zero for every checksum.
    if not any(record.CRC for record in records):
        for record in records:
            del record.CRC
    elif (bad := archive.testzip()) is not None:
        raise FileFault(f"is corrupt: {quoted(bad)} fails its checksum; save or download it again")


def _storage_id(saved: Any) -> tuple[torch.dtype, str, int]:
    """Return the type of a storage's elements, its key, and its size in bytes."""
    expect(type(saved) is tuple and saved[0] == "storage", "an unknown persistent id")
    _, dtype, key, _device, count, *view = saved
    typed = isinstance(dtype, torch.dtype) and isinstance(key, str) and type(count) is int
    expect(typed and count >= 0 and not any(view), "a bad storage")
    return dtype, key, count * dtype.itemsize


def _bytes_at(buffer: Any, start: int, size: int) -> Tensor:
    """Return `size` bytes of a buffer as a tensor that shares its memory."""
    if size == 0:
        return torch.empty(0, dtype=torch.uint8)
    return torch.frombuffer(buffer, dtype=torch.uint8, offset=start, count=size)


def _read_archive(
    archive: zipfile.ZipFile, whole: Any, own: Lookup, limits: Limits, mapped: bool
) -> Any:
    """Return the object in a zip archive, the format since torch 1.6. `whole` is its bytes."""
    records = {record.filename.split("/", 1)[-1]: record for record in archive.infolist()}
    if "byteorder" in records and archive.read(records["byteorder"]) != b"little":
        raise FileFault(f"was saved on a big-endian machine; {UNTRUSTED}")
    loaded: dict[str, Tensor] = {}

    def storage(saved: Any) -> Storage:
        dtype, key, size = _storage_id(saved)
        record = records[f"data/{key}"]
        expect(record.file_size == size, "a storage of another size than declared")
        if key not in loaded:
            names = sum(_LOCAL_HEADER.unpack_from(whole, record.header_offset))
            start = record.header_offset + _LOCAL_HEADER.size + names
            data = _bytes_at(whole, start, size)
            loaded[key] = data if mapped and start % RECORD_ALIGNMENT == 0 else data.clone()
        return Storage(loaded[key], dtype)

    stream = archive.read(records["data.pkl"])
    return Unpickler(storage, own, len(stream), limits).load(io.BytesIO(stream))


def _read_old(content: bytes, own: Lookup, limits: Limits) -> Any:
    """Return the object in the format before torch 1.6.

    That is five pickles (three of preamble, the object, the storages' keys) and then the bytes of
    each storage.
    """
    storages: dict[str, Storage] = {}
    room = len(content)

    def storage(saved: Any) -> Any:
        nonlocal room
        if type(saved) is tuple and saved[0] == "module":
            return saved[1]
        dtype, key, size = _storage_id(saved)
        if key not in storages:
            room -= size
            expect(room >= 0, "more tensor data declared than stored")
            storages[key] = Storage(torch.zeros(size, dtype=torch.uint8), dtype, filled=False)
        return storages[key]

    stream = io.BytesIO(content)
    unpickler = Unpickler(storage, own, len(content), limits)
    *_, saved, keys = (unpickler.load(stream) for _ in range(5))
    expect(type(keys) is list and all(isinstance(key, str) for key in keys), "bad storage keys")
    expect(sorted(keys) == sorted(storages), "a storage without data")
    for key in keys:
        data = storages[key].data
        size = int.from_bytes(stream.read(8), "little") * storages[key].dtype.itemsize
        expect(size == len(data), "a storage of another size than declared")
        data.copy_(_bytes_at(content, stream.tell(), size))
        stream.seek(size, io.SEEK_CUR)
    return saved


def _read_trusted(path: Path, kind: Kind, own: Lookup) -> Any:
    """Return what `pickle` or `torch.load` makes of a file, with the user's classes at hand."""

    class Trusting(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            try:
                return own(f"{module}.{name}") or super().find_class(module, name)
            except (ImportError, AttributeError):
                if module.startswith("silva_networks"):
                    raise UnlistedName(f"{module}.{name}") from None
                raise FileFault(
                    f"needs {quoted(f'{module}.{name}')}, which cannot be imported; install its "
                    "package, or pass the file that defines it with --import FILE.py"
                ) from None

    trusting = SimpleNamespace(__name__="pickle", Unpickler=Trusting, load=pickle.load)
    with path.open("rb") as file:
        try:
            if kind is Kind.PICKLE:
                return Trusting(file).load()
            return torch.load(file, "cpu", trusting, weights_only=False, mmap=False)
        except FileFault:
            raise
        except (Exception, SystemExit) as error:
            raise FileFault(
                f"failed as it was unpickled ({describe(error)}); check that torch.load reads it"
            ) from None
