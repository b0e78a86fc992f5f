"""What a file really is, whatever its name says, and how a failure to read it is told."""

import hashlib
import math
import os
import threading
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum
from pathlib import Path

from ..errors import AuditError, describe
from ..settings import MIB, Limits

# Warning filters, sys.path and the random state belong to the process, so loads take turns.
_LOADING = threading.RLock()

UNTRUSTED = "if you trust the file's author, pass --trust"
"""Ends the refusal of anything that could run code."""
NEEDS_FACTORY = "pass --model FILE.py:FACTORY, a function that builds it"
"""Ends the refusal of weights whose module cannot be built."""


class Kind(Enum):
    """A file format, as a message names it."""

    CHECKPOINT = "a PyTorch file"
    OLD_CHECKPOINT = "a PyTorch file in the format used before torch 1.6"
    PICKLE = "a plain pickle"
    SAFETENSORS = "a safetensors file"
    NPY = "a NumPy array"
    NPZ = "a NumPy archive"
    PARQUET = "a Parquet table"
    OTHER = "text, or of an unknown format"


class FileFault(Exception):
    """What is wrong with a file, worded to follow its name; `reading` adds the name."""


class UntrustedPart(FileFault):
    """A part of a file that only `--trust` builds. It is a fault only if that part is used."""


class ModuleFault(UntrustedPart):
    """A saved module that cannot be read, though its weights could be if they were saved alone."""


_TORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_PACKED = "is a compressed archive; unpack it and pass the file inside"
_PAGE = "is a web page, probably from a failed download; download the file again"
_IMAGE = "is an image; to audit on images, pass their folder to --data"
_EXCEL = "is an Excel workbook; save the sheet as CSV"
_FOREIGN = {
    b"version https://git-lfs": "is a Git LFS pointer, not the file itself; run `git lfs pull`",
    b"\x1f\x8b\x08": _PACKED,
    b"BZh9": _PACKED,
    b"\xfd7zXZ": _PACKED,
    b"\x28\xb5\x2f\xfd": _PACKED,
    b"7z\xbc\xaf": _PACKED,
    b"<!DOCTYPE": _PAGE,
    b"<!doctype": _PAGE,
    b"<html": _PAGE,
    b"\x89PNG": _IMAGE,
    b"\xff\xd8\xff": _IMAGE,
    b"\x89HDF": "is an HDF5 file; save models with torch.save, and data as .npy or .pt",
    b"\xd0\xcf\x11\xe0": _EXCEL,
}
_RESAVE = "save the module or its state_dict() with torch.save"
_UNOBSERVABLE = {
    "constants.pkl": "is a TorchScript archive, whose solver loop cannot be observed; " + _RESAVE,
    "archive_format": "is a torch.export archive, whose solver loop cannot be observed; " + _RESAVE,
}


def kind_of(path: Path) -> Kind:
    """Return the format that the first bytes show, or refuse one that nothing here reads."""
    if path.is_dir():
        raise FileFault("is a folder; pass a file in it")
    if path.exists() and not path.is_file():
        raise FileFault("is a pipe or a device; save its content to a file first")
    with path.open("rb") as file:
        head = file.read(64)
    if not head:
        raise FileFault("is empty; save or download it again")
    # safetensors starts with the length of its JSON header, in eight bytes.
    if head[8:9] == b"{" and head[4:8] == bytes(4):
        return Kind.SAFETENSORS
    for magic, cause in _FOREIGN.items():
        if head.lstrip().startswith(magic):
            raise FileFault(cause)
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _kind_of_archive(path)
    if head[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"):
        return Kind.OLD_CHECKPOINT if _TORCH_MAGIC in head else Kind.PICKLE
    if head.startswith(b"\x93NUMPY"):
        return Kind.NPY
    return Kind.PARQUET if head.startswith(b"PAR1\x15") else Kind.OTHER


def _kind_of_archive(path: Path) -> Kind:
    """Return the format of a zip archive, by the names of its members."""
    if not zipfile.is_zipfile(path):
        raise FileFault("is truncated: the end of its archive is missing; save or copy it again")
    with zipfile.ZipFile(path) as archive:
        names = {name.split("/", 1)[-1] for name in archive.namelist()}
    for member, cause in _UNOBSERVABLE.items():
        if member in names:
            raise ModuleFault(cause)
    if "workbook.xml" in names:
        raise FileFault(_EXCEL)
    if "data.pkl" in names:
        return Kind.CHECKPOINT
    if all(name.endswith(".npy") for name in names):
        return Kind.NPZ
    raise FileFault("is a zip archive that neither torch.save nor NumPy wrote; unpack it first")


def sha256(path: Path) -> str:
    """Return the SHA-256 of a file, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sha256_of_all(paths: Iterable[Path]) -> str:
    """Return one SHA-256 for several files: that of what `sha256sum` prints for their names."""
    return sha256_of_listing((path.name, sha256(path)) for path in paths)


def sha256_of_listing(digests: Iterable[tuple[str, str]]) -> str:
    """Return `sha256_of_all` from each file's name and SHA-256."""
    listing = "".join(f"{digest}  {name}\n" for name, digest in sorted(digests))
    return hashlib.sha256(os.fsencode(listing)).hexdigest()


def past_limit(what: str, setting: str, limits: Limits) -> FileFault:
    """Return the fault of a file that does `what`, past the limit that `setting` names."""
    value = getattr(limits, setting.replace("-", "_"))
    return FileFault(
        f"{what}, past the limit {setting} = {value:,}; "
        "if that is intended, raise it in [tool.silva-audit.limits]"
    )


def check_unpacked(size: int, limits: Limits) -> None:
    """Refuse content that takes `size` bytes in memory, if that is past the limit."""
    if size > limits.unpacked_mib * MIB:
        raise past_limit(f"unpacks to {math.ceil(size / MIB):,} MiB", "unpacked-mib", limits)


def check_shape(shape: Sequence[int], limits: Limits) -> None:
    """Refuse a tensor with too many elements.

    An empty axis counts as one, or a shape of (10**12, 0) would be free.
    """
    if math.prod(max(1, length) for length in shape) > limits.tensor_elements:
        raise past_limit(f"declares a tensor of shape {tuple(shape)}", "tensor-elements", limits)


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Turn any failure to read the file `name` into a one-line `AuditError`.

    Other libraries' warnings are silenced meanwhile.
    """
    with _LOADING, warnings.catch_warnings(action="ignore"):
        try:
            yield
        except AuditError:
            raise
        except Exception as error:
            line = f"{name} {cause_of(error)}"
            raise AuditError("".join(c if c.isprintable() else " " for c in line)) from None


def cause_of(error: Exception) -> str:
    """Return what an exception says about a file, and the cure, worded to follow its name."""
    if isinstance(error, FileFault):
        return str(error)
    if isinstance(error, FileNotFoundError):
        return "does not exist; check the path"
    if isinstance(error, PermissionError):
        return "cannot be read: permission denied; check its owner and mode"
    if isinstance(error, MemoryError):
        return "needs more memory than there is; check that it is not damaged, or split it"
    return f"is damaged or truncated ({describe(error)}); save or download it again"
