"""Follows a pickle's instructions without calling anything that the pickle chooses.

`pickletools` parses the stream, a class only receives attributes, and the only calls are to the
stand-ins. Anything else becomes a placeholder.
"""

import contextlib
import pickletools
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from typing import IO, Any

import numpy as np

from silva_networks.solvers import SolverConfig

from ...runtime.quoting import quoted
from ...settings import MIB, Limits
from ..files import UNTRUSTED, FileFault, UntrustedPart, past_limit
from ..tolerances import BYTES_AN_INSTRUCTION, COPIES_A_BYTE, FREE_COPIES
from .allowed import ARGUMENTS, ENCODINGS, HOOKS, allowed
from .placeholders import Placeholder, UnlistedName, values_in
from .standins import DTYPES, ArrayType, Name, StandIns, as_key, expect, fill_array
from .vetting import check_structure, restore, runs_code

# Instructions that push their argument, that push a new value, and that pop so many values.
_LITERALS = frozenset(
    ["BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINSTRING"]
)
_FRESH: dict[str, Callable[[], Any]] = {
    "NONE": lambda: None,
    "NEWTRUE": lambda: True,
    "NEWFALSE": lambda: False,
    "EMPTY_TUPLE": tuple,
    "EMPTY_LIST": list,
    "EMPTY_DICT": dict,
}
_OPERANDS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2}
# What protocols 3 to 5 add for plain data.
_NEWER_LITERALS = ("SHORT_BINUNICODE", "SHORT_BINBYTES", "BINBYTES")
_SIZED = (str, bytes, tuple, list, dict)


class Unpickler:
    """Reads pickles of protocol 2, which is what `torch.save` writes.

    `storage` resolves a persistent id, `own` finds the user's imported classes and functions by
    path, and `size` is the stream's length in bytes. With `newer`, the later protocols' ways of
    writing text and names are read too.
    """

    def __init__(
        self,
        storage: Callable[[Any], Any],
        own: Callable[[str], Any],
        size: int,
        limits: Limits,
        *,
        newer: bool = False,
    ) -> None:
        self._newer = newer
        self._storage = storage
        self._own = own
        self._limits = limits
        self._standins = StandIns(limits).by_path
        self._copies_left = COPIES_A_BYTE * size + FREE_COPIES
        self._unbuilt: dict[int, Any] = {}
        self._replaced: dict[int, tuple[Any, Any]] = {}
        self._own_classes: set[type] = set()

    def load(self, stream: IO[bytes]) -> Any:
        """Return the object that the next pickle in the stream builds."""
        stack: list[Any] = []
        outer: list[list[Any]] = []
        memo: dict[Any, Any] = {}
        most = self._limits.unpacked_mib * MIB // BYTES_AN_INSTRUCTION
        for step, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
            if step > most:
                raise past_limit(f"holds over {most:,} objects", "unpacked-mib", self._limits)
            match op := opcode.name:
                case "BINPUT" | "LONG_BINPUT":
                    memo[argument] = stack[-1]
                case "BINGET" | "LONG_BINGET":
                    stack.append(self._current(memo[argument]))
                case _ if op in _LITERALS:
                    stack.append(argument)
                case _ if op in _FRESH:
                    stack.append(_FRESH[op]())
                case "MARK":
                    outer.append(stack)
                    stack = []
                case "TUPLE" | "APPENDS" | "SETITEMS":
                    items, stack = stack, outer.pop()
                    self._collect(op, items, stack)
                case _ if op in _OPERANDS:
                    items = [stack.pop() for _ in range(_OPERANDS[op])]
                    self._collect(op, items[::-1], stack)
                case "GLOBAL":
                    stack.append(self._find(str(argument).replace(" ", ".")))
                case "REDUCE" | "NEWOBJ":
                    arguments, maker = stack.pop(), stack.pop()
                    stack.append(self._make(op, maker, arguments))
                case "BUILD":
                    state = stack.pop()
                    stack[-1] = self._build(stack[-1], state)
                case "BINPERSID":
                    stack.append(self._stored(stack.pop()))
                case _ if self._newer and op in _NEWER_LITERALS:
                    stack.append(argument)
                case "MEMOIZE" if self._newer:
                    memo[len(memo)] = stack[-1]
                case "STACK_GLOBAL" if self._newer:
                    name, home = stack.pop(), stack.pop()
                    self._charge((home, name))
                    stack.append(self._find(".".join((home, name))))
                case "PROTO" | "FRAME" if self._newer:
                    pass
                case "PROTO" if argument != 2:
                    raise FileFault(
                        f"was saved with pickle protocol {argument}, and only torch.save's "
                        f"default, 2, is read safely; save it without pickle_protocol, or, "
                        f"{UNTRUSTED}"
                    )
                case _:
                    expect(op in ("PROTO", "STOP"), f"the pickle instruction {op}")
        expect(len(stack) == 1 and not outer, "a pickle that ends early")
        return stack[0]

    def _find(self, path: str) -> Any:
        """Return what the file gets for a global: a dtype, an allowed function, or a `Name`."""
        if path in DTYPES:
            return DTYPES[path]
        if path in self._standins or path in ARGUMENTS:
            return Name(path)
        entry = allowed().get(path)
        if entry is None:
            entry = self._own(path)
            if entry is None:
                return Placeholder(path, UnlistedName(path))
            self._own_classes.add(entry)
        return Name(path, entry) if isinstance(entry, type) else entry

    def _stored(self, saved: Any) -> Any:
        """Return the storage that a persistent id names, or the placeholder of its unknown type."""
        parts = saved if type(saved) is tuple else ()
        return _first_placeholder(parts[:2]) or self._storage(saved)

    def _make(self, op: str, maker: Any, arguments: Any) -> Any:
        """Return what a call makes: a stand-in's result, an empty instance, or a placeholder."""
        expect(type(arguments) is tuple, "a call without arguments")
        self._charge(arguments)
        path = maker.path if isinstance(maker, Name) else getattr(maker, "__name__", "a value")
        if unknown := _first_placeholder((maker, *arguments)):
            return Placeholder(path, unknown.fault, arguments)
        try:
            return self._call(op, maker, path, arguments)
        except UntrustedPart as fault:
            return Placeholder(path, fault.with_traceback(None), arguments)

    def _call(self, op: str, maker: Any, path: str, arguments: tuple[Any, ...]) -> Any:
        """Return a stand-in's result, an enum's member or an empty instance."""
        if isinstance(maker, Name):
            if maker.cls is None:
                if path in self._standins:
                    return self._standins[path](*arguments)
            elif issubclass(maker.cls, Enum):
                with contextlib.suppress(ValueError):  # It has lost that member since.
                    return maker.cls(as_key(arguments[0]))
            elif not arguments and (op == "NEWOBJ" or path == "types.SimpleNamespace"):
                instance: Any = maker.cls.__new__(maker.cls)
                self._unbuilt[id(instance)] = instance
                return instance
        raise UntrustedPart(f"calls {quoted(path)} as it loads, which is not allowed; {UNTRUSTED}")

    def _build(self, target: Any, state: Any) -> Any:
        """Return a new object with its saved state, or what takes its place."""
        self._charge(state)
        try:
            self._fill(target, state)
        except UntrustedPart as fault:
            target = self._replace(target, Placeholder(_path_of(target), fault))
        if isinstance(target, Placeholder):
            target.set_state(state)
            if target.path in ENCODINGS and type(state) is dict and type(state.get("data")) is dict:
                return self._replace(target, state["data"])
        return target

    def _fill(self, target: Any, state: Any) -> None:
        """Give a new instance, array or dtype its saved state."""
        if self._unbuilt.pop(id(target), None) is not None:
            self._restore(target, state)
        elif type(target) is np.ndarray:
            if unknown := _first_placeholder(state):
                raise unknown.fault
            fill_array(target, state, self._limits)
        elif isinstance(target, ArrayType):
            target.dtype = target.dtype.newbyteorder(">" if state[1] == ">" else "<")
        elif type(target) is OrderedDict:
            # A state dict's only attribute is `_metadata`. Any other could hide a method.
            if isinstance(state, Mapping) and "_metadata" in state:
                vars(target)["_metadata"] = state["_metadata"]
        else:
            is_placeholder = isinstance(target, Placeholder)
            expect(is_placeholder, "attributes set on a class, a function or a finished object")

    def _restore(self, instance: Any, state: Any) -> None:
        """Give a new instance of an allowed class its attributes."""
        cls = type(instance)
        if not isinstance(state, Mapping):
            raise _not_plain(instance)
        if runs_code(cls):
            # Code that reads a placeholder could turn it into something that looks real.
            for value in values_in(state):
                self._spend(1)
                if isinstance(value, Placeholder):
                    raise value.fault
        if cls in self._own_classes:
            # The user's code may keep a class, such as its choice of normalisation.
            state = {name: _class_or_value(value) for name, value in state.items()}
        elif runs_code(cls) and cls not in HOOKS:
            self._spend(check_structure(state, self._limits))
        if cls is SolverConfig and "solver" in state:
            # It may be the user's update rule. The config refuses any other class.
            state = {**state, "solver": _class_or_value(state["solver"])}
        restore(instance, state, self._limits)

    def _collect(self, op: str, items: list[Any], stack: list[Any]) -> None:
        """Make a tuple of `items`, or add them to the list or dict on top of the stack."""
        if op.startswith("TUPLE"):
            stack.append(tuple(items))
            return
        target = stack[-1]
        if self._unbuilt.pop(id(target), None) is not None:  # The user's own kind of container.
            unread = Placeholder(_path_of(target), _not_plain(target))
            target = stack[-1] = self._replace(target, unread)
        if isinstance(target, Placeholder):
            target.add(items)
        elif op.startswith("APPEND"):
            expect(type(target) is list, "items added to what is not a list")
            target.extend(items)
        else:
            expect(type(target) in (dict, OrderedDict, Counter), "keys set on what is not a dict")
            for key, value in zip(items[::2], items[1::2], strict=True):
                target[as_key(key)] = value

    def _replace(self, old: Any, new: Any) -> Any:
        """Return `new`, which the pickle gets from now on wherever it refers to `old`."""
        self._replaced[id(old)] = old, new  # Keeping `old` keeps its id from being used again.
        return new

    def _current(self, value: Any) -> Any:
        """Return what has taken the place of a value, or else the value."""
        return self._replaced[id(value)][1] if id(value) in self._replaced else value

    def _charge(self, operands: Any) -> None:
        """Count what an instruction may copy: one list, passed again and again, has no end."""
        if isinstance(operands, _SIZED):
            self._spend(len(operands))
        if type(operands) is tuple:
            self._spend(sum(len(it) for it in operands if isinstance(it, _SIZED)))

    def _spend(self, copies: int) -> None:
        self._copies_left -= copies
        expect(self._copies_left >= 0, "one value copied over and over")


def _class_or_value(value: Any) -> Any:
    """Return the allowed class that a name stands for, and anything else as it is."""
    if isinstance(value, Name) and value.cls is not None:
        return value.cls
    return value


def _first_placeholder(values: Iterable[Any]) -> Placeholder | None:
    return next((value for value in values if isinstance(value, Placeholder)), None)


def _path_of(instance: Any) -> str:
    return f"{type(instance).__module__}.{type(instance).__name__}"


def _not_plain(instance: Any) -> UntrustedPart:
    """Return the fault of an instance that is saved as more than a dict of attributes."""
    name = quoted(type(instance).__name__)
    return UntrustedPart(f"holds a {name} that is more than its attributes; {UNTRUSTED}")
