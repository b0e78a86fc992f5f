"""NumPy and safetensors files, mapped rather than read where their library can."""

import zipfile
from collections import UserDict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from silva_networks.datasets import GraphTensorBatch

from ..runtime.binding import as_tensor, holds_numbers, is_label
from ..runtime.quoting import quoted
from ..settings import Limits
from .files import UNTRUSTED, FileFault, check_shape, check_unpacked


def read_safetensors(path: Path, limits: Limits) -> dict[str, Tensor]:
    """Return the tensors of a safetensors file, by name."""
    from safetensors.torch import load_file

    check_unpacked(path.stat().st_size, limits)
    tensors = load_file(path)
    for tensor in tensors.values():
        check_shape(tensor.shape, limits)
    return tensors


def read_npy(path: Path, limits: Limits, *, trust: bool) -> Any:
    """Return the array of a `.npy` file, mapped so that writing to it leaves the file alone."""
    with path.open("rb") as file:
        pickled = _check_header(file, path.stat().st_size, limits, trust)
    return _unboxed(np.load(path, mmap_mode=None if pickled else "c", allow_pickle=trust))


def read_npz(path: Path, limits: Limits, *, trust: bool) -> dict[str, Any]:
    """Return the arrays of a `.npz` archive, by name, once every header has been checked."""
    with zipfile.ZipFile(path) as archive:
        check_unpacked(sum(record.file_size for record in archive.infolist()), limits)
        for record in archive.infolist():
            with archive.open(record) as file:
                _check_header(file, record.file_size, limits, trust)
    with np.load(path, allow_pickle=trust) as arrays:
        return {name: _unboxed(array) for name, array in arrays.items()}


def _check_header(file: Any, size: int, limits: Limits, trust: bool) -> bool:
    """Return whether the array is pickled, and refuse one that is too large or cut short.

    NumPy allocates what a header declares before it reads. `size` is the file's, in bytes.
    """
    old = np.lib.format.read_magic(file) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
    shape, _, dtype = read(file)
    check_shape(shape, limits)
    check_unpacked(size, limits)
    if dtype.hasobject and not trust:
        raise FileFault(f"holds Python objects, which can run code; save numbers, or, {UNTRUSTED}")
    if not dtype.hasobject and int(np.prod(shape)) * dtype.itemsize > size - file.tell():
        raise FileFault(f"is truncated: too short for shape {shape}; save or copy it again")
    return bool(dtype.hasobject)


def _unboxed(array: np.ndarray[Any, Any]) -> Any:
    """Return the array, or the Python object that `np.save` wrapped in one without axes."""
    return array.item() if array.dtype.hasobject and array.ndim == 0 else array


def _token_rows(key: Any, rows: Any) -> Any:
    """Return a tensor for the lists of numbers that a tokenizer gives without `return_tensors`."""
    if not isinstance(rows, list) or not rows or not isinstance(rows[0], int | float | list):
        return as_tensors(rows)
    try:
        tensor = torch.tensor(rows)
    except (TypeError, ValueError):
        raise FileFault(
            f"has rows of different lengths under {quoted(key)}; tokenize with padding=True"
        ) from None
    # The tokens of a single text come without a batch axis.
    return tensor if tensor.ndim > 1 or is_label(key) else tensor[None]


def as_tensors(value: Any) -> Any:
    """Return `value` as tensors in plain containers, sharing memory with its arrays if it can.

    An array of text stays as it is: it may be the labels.
    """
    if isinstance(value, np.ndarray) and holds_numbers(value):
        return as_tensor(value).contiguous()
    if isinstance(value, GraphTensorBatch):
        return value.model_kwargs()
    if isinstance(value, TensorDataset):
        return tuple(value.tensors)
    if isinstance(value, dict | UserDict):
        if isinstance(value.get("input_ids"), list):
            return {key: _token_rows(key, item) for key, item in value.items()}
        return {key: as_tensors(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(as_tensors, value))
    return value
