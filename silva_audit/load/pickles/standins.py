"""Checked stand-ins for the few functions that `torch.save` expects a reader to call.

The real ones take any argument: `bytes(10**12)` allocates, `codecs.encode` imports a codec,
`getattr` reaches everything, and a NumPy dtype can be told that its numbers are pointers.
"""

import math
import re
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...runtime.quoting import quoted
from ...settings import Limits
from ..files import UNTRUSTED, FileFault, UntrustedPart, check_shape, check_unpacked, past_limit
from ..tolerances import MOST_AXES, MOST_KEY_PARTS, REPEATED_ELEMENT_COST
from .allowed import ELEMENTWISE

_STORAGES = {
    "Float": torch.float32,
    "Double": torch.float64,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "ComplexFloat": torch.complex64,
    "ComplexDouble": torch.complex128,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
}
_UNTYPED = (torch.uint16, torch.uint32, torch.uint64, torch.float8_e4m3fn, torch.float8_e5m2)
_SPARSE_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)
_LAYOUTS = {str(layout): layout for layout in (torch.strided, *_SPARSE_LAYOUTS)}

# A storage class only tells the type of its elements, so that type stands for it.
DTYPES = (
    {f"torch.{name}Storage": dtype for name, dtype in _STORAGES.items()}
    | {str(dtype): dtype for dtype in (*_STORAGES.values(), *_UNTYPED)}
    | {"torch.storage.UntypedStorage": torch.uint8}
)


@dataclass(eq=False, slots=True)
class Name:
    """A global that a file names. The file gets this label, never the class or function."""

    path: str
    cls: type | None = None


@dataclass(eq=False, slots=True)
class Storage:
    """A record of the file, as bytes. Unless `filled`, they arrive after the pickle."""

    data: Tensor
    dtype: torch.dtype
    filled: bool = True


@dataclass(eq=False, slots=True)
class ArrayType:
    """A NumPy dtype, out of the file's reach."""

    dtype: np.dtype[Any]


_PLAIN_KEYS = (str, bytes, float, np.generic, Name, Enum, Tensor, torch.dtype, torch.device)


def expect(condition: object, what: str) -> None:
    """Refuse the file as damaged unless the condition holds. `what` is the fault, as a noun."""
    if not condition:
        raise FileFault(f"is damaged or was not written by torch.save ({what}); save it again")


def as_key(key: Any) -> Any:
    """Return a key of a dict or a set, if it is plain and so safe to hash.

    Hashing a nested tuple can overflow the C stack, and long integers collide at will.
    """
    parts = key if type(key) is tuple and len(key) <= MOST_KEY_PARTS else (key,)
    for part in parts:
        plain = part is None or isinstance(part, _PLAIN_KEYS)
        expect(plain or (isinstance(part, int) and abs(part) < 2**64), "a key that is not plain")
    return key


def _shape(lengths: Any) -> tuple[int, ...]:
    """Return a shape or strides, if they are a short tuple of sizes that torch can hold."""
    expect(isinstance(lengths, tuple) and len(lengths) <= MOST_AXES, "a bad shape")
    expect(all(type(n) is int and 0 <= n < 2**63 for n in lengths), "a bad shape")
    return tuple(lengths)


def _getattr(owner: Any, name: Any) -> Any:
    """Return `torch.tanh` or its like, or an enum's member: each is saved as a look-up."""
    # Early releases of Python 3.11 save an enum's member by name. Only the user's are enums.
    cls = owner.cls if isinstance(owner, Name) else None
    if cls and issubclass(cls, Enum) and isinstance(name, str) and name in cls.__members__:
        return cls[name]
    ours = isinstance(owner, Name) and owner.path == "torch._C._VariableFunctionsClass"
    if not (ours and isinstance(name, str) and name in ELEMENTWISE):
        shown = quoted(name) if isinstance(name, str) else "an attribute"
        raise UntrustedPart(f"looks up {shown}, which is not an allowed activation; {UNTRUSTED}")
    return ELEMENTWISE[name]


def _encode(text: Any, codec: Any) -> bytes:
    """Return the bytes that protocol 2 saves as text."""
    expect(isinstance(text, str) and codec == "latin1", "bytes in another codec")
    return bytes(text, "latin1")


def _members(items: Any) -> set[Any]:
    expect(type(items) is list, "a bad set")
    return set(map(as_key, items))


def _ordered(pairs: Any = ()) -> OrderedDict[Any, Any]:
    expect(type(pairs) in (list, tuple) and all(type(p) is list for p in pairs), "a bad dict")
    return OrderedDict((as_key(key), value) for key, value in pairs)


def _counter(counts: Any) -> Counter[Any]:
    expect(type(counts) is dict, "a bad counter")
    return Counter(counts)


def _layout(name: Any) -> torch.layout:
    if as_key(name) not in _LAYOUTS:
        raise UntrustedPart(
            f"holds a tensor in the layout {quoted(name)}; save it as dense, COO, CSR or CSC, or, "
            f"{UNTRUSTED}"
        )
    return _LAYOUTS[name]


def _array_type(code: Any, *_flags: Any) -> ArrayType:
    """Return a NumPy dtype of numbers or text, from a code such as "f4" or "U2" alone."""
    if not (isinstance(code, str) and re.fullmatch(r"[biufcSU]\d{1,4}", code)):
        raise UntrustedPart(f"holds a NumPy array of objects or records; {UNTRUSTED}")
    return ArrayType(np.dtype(code))


def _scalar(kind: ArrayType, data: bytes) -> Any:
    expect(isinstance(kind, ArrayType) and type(data) is bytes, "a bad NumPy scalar")
    if kind.dtype.itemsize == 0:  # An empty string, which `frombuffer` refuses.
        return kind.dtype.type()
    return np.frombuffer(data, kind.dtype, count=1)[0]


def fill_array(array: np.ndarray[Any, Any], state: Any, limits: Limits) -> None:
    """Give an empty NumPy array its saved shape, dtype and bytes, if those agree."""
    _, shape, kind, fortran, data = state
    check_shape(_shape(shape), limits)
    expect(isinstance(kind, ArrayType) and type(data) is bytes, "a bad NumPy array")
    expect(math.prod(shape) * kind.dtype.itemsize == len(data), "a NumPy array of another size")
    array.__setstate__((1, shape, kind.dtype, fortran, data))


def _annotate(tensor: Tensor, state: Any) -> Tensor:
    """Return the tensor with its saved Python attributes, such as the mark of `nn.Buffer`."""
    expect(isinstance(tensor, Tensor) and type(state) is dict, "bad attributes of a tensor")
    for name in state:
        own = isinstance(name, str) and not name.startswith("__") and not hasattr(Tensor, name)
        expect(own, "an attribute that replaces one of torch.Tensor")
    vars(tensor).update(state)
    return tensor


def _parameter(data: Any, requires_grad: Any, hooks: Any, state: Any = None) -> Tensor:
    expect(type(data) is Tensor and not hooks, "a bad parameter")
    return _annotate(nn.Parameter(data, requires_grad), state or {})


class StandIns:
    """The stand-ins for one file, by the path that each replaces, and what they have spent."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._declared = 0
        self._repeated = 0
        self._filled = True
        self.by_path: dict[str, Callable[..., Any]] = {
            "__builtin__.getattr": _getattr,
            "__builtin__.set": _members,
            "__builtin__.frozenset": lambda items: frozenset(_members(items)),
            "__builtin__.bytes": lambda: b"",
            "__builtin__.complex": lambda real, imag: complex(float(real), float(imag)),
            "_codecs.encode": _encode,
            "collections.OrderedDict": _ordered,
            "collections.Counter": _counter,
            "numpy.dtype": _array_type,
            "numpy.core.multiarray.scalar": _scalar,
            "numpy._core.multiarray.scalar": _scalar,
            "numpy.core.multiarray._reconstruct": lambda *_: np.empty(0),
            "numpy._core.multiarray._reconstruct": lambda *_: np.empty(0),
            "torch.Size": lambda lengths: torch.Size(_shape(lengths)),
            "torch.device": lambda *_: torch.device("cpu"),
            "torch.serialization._get_layout": _layout,
            "torch._tensor._rebuild_from_type_v2": self._annotated,
            "torch._utils._rebuild_tensor_v2": self._tensor,
            "torch._utils._rebuild_tensor_v3": self._typed_tensor,
            "torch._utils._rebuild_sparse_tensor": self._sparse,
            "torch._utils._rebuild_parameter": _parameter,
            "torch._utils._rebuild_parameter_with_state": _parameter,
        }

    def _tensor(
        self, storage: Any, offset: Any, shape: Any, strides: Any, grad: Any, hooks: Any, *bits: Any
    ) -> Tensor:
        """Return a view of a storage, if it stays inside it. `bits` mark lazy conj and neg."""
        expect(isinstance(storage, Storage) and not hooks, "a bad tensor")
        check_shape(_shape(shape), self._limits)
        stored, count = len(storage.data) // storage.dtype.itemsize, math.prod(shape)
        last = _shape((offset,))[0] + sum(
            (n - 1) * step for n, step in zip(shape, _shape(strides), strict=True)
        )
        expect(count == 0 or last < stored, "a tensor that reaches past its storage")
        self._filled &= storage.filled
        self._declared += count * storage.dtype.itemsize
        check_unpacked(self._declared, self._limits)
        # With a stride of zero, four stored bytes become gigabytes at the first copy.
        self._repeated += max(0, count - stored)
        if self._repeated > self._limits.tensor_elements // REPEATED_ELEMENT_COST:
            cause = (
                f"expands {stored:,} stored value(s) to shape {shape}, each counted "
                f"{REPEATED_ELEMENT_COST} times"
            )
            raise past_limit(cause, "tensor-elements", self._limits)
        tensor = torch.empty(0, dtype=storage.dtype)
        # Only an empty view can start past the end of its storage.
        tensor.set_(storage.data.untyped_storage(), min(offset, stored), shape, strides)
        for flags in filter(None, bits):
            if flags.get("conj"):
                tensor = tensor.conj()
            if flags.get("neg"):
                tensor = torch._neg_view(tensor)
        return tensor.detach().requires_grad_(grad)

    def _typed_tensor(self, storage: Any, *rest: Any) -> Tensor:
        """Return a tensor whose dtype has no storage class, and so comes as an argument."""
        offset, shape, strides, grad, hooks, dtype, *bits = rest
        expect(isinstance(storage, Storage) and isinstance(dtype, torch.dtype), "a bad tensor")
        typed = Storage(storage.data, dtype, storage.filled)
        return self._tensor(typed, offset, shape, strides, grad, hooks, *bits)

    def _annotated(self, rebuild: Any, cls: Any, arguments: Any, state: Any) -> Tensor:
        """Return a plain tensor that was saved with Python attributes."""
        expect(isinstance(rebuild, Name) and type(arguments) is tuple, "a bad tensor")
        plain = isinstance(cls, Name) and cls.path == "torch.Tensor"
        expect(plain and rebuild.path.startswith("torch._utils."), "a subclass of Tensor")
        return _annotate(self.by_path[rebuild.path](*arguments), state)

    def _sparse(self, layout: Any, parts: Any) -> Tensor:
        """Return a sparse tensor, checked and copied, since torch's kernels trust its indices."""
        if not self._filled:
            raise UntrustedPart(f"holds a sparse tensor in torch's old format; {UNTRUSTED}")
        expect(any(layout is it for it in _SPARSE_LAYOUTS), "a bad sparse tensor")
        # The indices (two tensors of them if compressed) and the values come before the shape.
        count = 2 if layout is torch.sparse_coo else 3
        expect(all(type(part) is Tensor for part in parts[:count]), "a bad sparse tensor")
        shape = _shape(parts[count])
        # A graph's adjacency matrix is far larger than what it stores: limit each axis alone.
        check_shape((max(shape, default=0),), self._limits)
        self._declared += sum(part.nbytes for part in parts[:count])
        check_unpacked(self._declared, self._limits)
        first, second, *rest = (part.detach().clone() for part in parts[:count])
        if layout is torch.sparse_coo:
            sparse = torch.sparse_coo_tensor(first, second, shape, check_invariants=True)
            was_coalesced = parts[3:] == (True,)
            return sparse.coalesce() if was_coalesced else sparse
        return torch.sparse_compressed_tensor(
            first, second, rest[0], shape, layout=layout, check_invariants=True
        )
