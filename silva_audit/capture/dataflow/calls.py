"""The Python calls from which a pass's tensor operations come."""

import inspect
import sysconfig
from array import array
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

import silva_networks

from ..folders import Folders

MODULE_CALL = nn.Module._call_impl.__code__
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_STANDARD_LIBRARY = Folders([sysconfig.get_path("stdlib")])
_OUR_LIBRARY = Folders(silva_networks.__path__)
_LIBRARIES = Folders([*torch.__path__, *silva_networks.__path__, str(Path(__file__).parents[2])])

Callee = tuple[CodeType, int]
"""What is called: its code, and for a module's call the module's id."""
Position = tuple[int | None, ...]
"""Where in its source an instruction is: its first and last line, and its columns."""


class Site(NamedTuple):
    """A Python stack, as a position in some code and the site that called that code."""

    caller: int
    code: CodeType
    position: Position
    depth: int
    """The number of calls in the stack. A generator counts as part of whatever drives it."""


class _Frame(NamedTuple):
    """A frame of the last operation's stack."""

    frame: FrameType
    call: int
    caller_site: int
    identity: Any
    depth: int


class CallTree:
    """Every call that led to an operation, by its number. Call 0 is the pass itself.

    Sites go by source position and not by instruction, since Python versions compile one expression
    to different instructions, and 3.11 moves between two as it warms up.
    """

    def __init__(self, base: FrameType, paths: Mapping[int, str]) -> None:
        self.sites: list[Site] = [Site(-1, base.f_code, (), 0)]
        self.callees: list[tuple[CodeType, nn.Module | None]] = [(base.f_code, None)]
        self.parents, self.callee_of = array("i", [-1]), array("i", [0])
        self.first_op, self.last_op = array("i", [0]), array("i", [0])
        self.handed: dict[int, list[Callee]] = {}
        """The callables that each call of the user's code was given, if any."""
        self._paths = paths
        self._stack = [_Frame(base, 0, -1, None, 0)]
        self._levels = {id(base): 0}
        self._site_ids: dict[tuple[Any, ...], int] = {}
        self._callee_ids: dict[Callee, int] = {}
        # Code objects hash slowly. Each is kept beside its positions, so that its id stays its own.
        self._positions: dict[int, tuple[CodeType, list[Position]]] = {}
        self._identities: dict[int, Any] = {}

    def enter(self, frame: FrameType, op: int) -> tuple[int, int]:
        """Return the site and the call of operation `op`, which `frame` is running."""
        while frame.f_code.co_name == "__torch_function__" and frame.f_back:
            frame = frame.f_back  # A mode only passes the call on.
        new: list[FrameType] = []
        known: FrameType | None = frame
        while known is not None and id(known) not in self._levels:
            new.append(known)
            known = known.f_back
        self._unwind(self._levels[id(known)] if known else 0, op)
        for entered in reversed(new):
            self._push(entered, op)
        return self._site_of(self._stack[-1]), self._stack[-1].call

    def close(self, op: int) -> None:
        """End every call, after `op` operations, and let go of the frames."""
        self._unwind(-1, op)

    def ancestors(self, call: int) -> Iterator[int]:
        """Yield a call and those around it, innermost first."""
        while call >= 0:
            yield call
            call = self.parents[call]

    def depth(self, call: int) -> int:
        """Return the number of calls around one."""
        return sum(1 for _ in self.ancestors(call)) - 1

    def common(self, a: int, b: int) -> int:
        """Return the innermost call that holds both. A call's number is above its parent's."""
        while a != b:
            a, b = (self.parents[a], b) if a > b else (a, self.parents[b])
        return a

    def code(self, call: int) -> CodeType:
        """Return the code that a call runs."""
        return self.callees[self.callee_of[call]][0]

    def module(self, call: int) -> nn.Module | None:
        """Return the module that a call is of, if it is of one."""
        return self.callees[self.callee_of[call]][1]

    def module_around(self, call: int, within: int = -1) -> nn.Module | None:
        """Return the innermost module of the model whose call holds this one, inside `within`."""
        for ancestor in self.ancestors(call):
            if ancestor == within:
                break
            if id(module := self.module(ancestor)) in self._paths:
                return module
        return None

    def place(self, site: int, depth: int | None = None) -> str:
        """Return "file:line" of the user's code in a site, at most `depth` calls deep."""
        while site > 0:
            caller, code, position, own_depth = self.sites[site]
            if (depth is None or own_depth <= depth) and is_users(code):
                return f"{Path(code.co_filename).name}:{position[0]}"
            site = caller
        return ""

    def _unwind(self, level: int, op: int) -> None:
        while len(self._stack) > level + 1:
            left = self._stack.pop()
            del self._levels[id(left.frame)]
            self.last_op[left.call] = op - 1

    def _push(self, frame: FrameType, op: int) -> None:
        caller, code = self._stack[-1], frame.f_code
        module = frame.f_locals["self"] if code is MODULE_CALL else None
        call, depth = caller.call, caller.depth
        if not code.co_flags & _RESUMABLE:
            call, depth = len(self.parents), depth + 1
            callee = self._callee_ids.setdefault(callee_of(code, module), len(self.callees))
            if callee == len(self.callees):
                self.callees.append((code, module))
            self.parents.append(caller.call)
            self.callee_of.append(callee)
            self.first_op.append(op)
            self.last_op.append(op)
            if is_users(code) and (handed := _handed(frame)):
                self.handed[call] = handed
        # A function that calls itself is a loop too, so each level gets the sites of the first.
        recursive = code is caller.frame.f_code and module is None
        caller_site = caller.caller_site if recursive else self._site_of(caller)
        self._levels[id(frame)] = len(self._stack)
        identity = None if module is None else self._identity(module)
        self._stack.append(_Frame(frame, call, caller_site, identity, depth))

    def _site_of(self, entry: _Frame) -> int:
        if entry.caller_site < 0:
            return 0
        code = entry.frame.f_code
        if id(code) not in self._positions:
            self._positions[id(code)] = code, list(code.co_positions())
        position = self._positions[id(code)][1][entry.frame.f_lasti // 2]
        key = (entry.caller_site, id(code), position, entry.identity)
        if key not in self._site_ids:
            self._site_ids[key] = len(self.sites)
            self.sites.append(Site(entry.caller_site, code, position, entry.depth))
        return self._site_ids[key]

    def _identity(self, module: nn.Module) -> Any:
        """Return what tells a module's sites from another's. Two with the same weights are one."""
        if id(module) not in self._paths:
            return type(module)
        if id(module) not in self._identities:
            weights = tuple(map(id, module.parameters()))
            self._identities[id(module)] = hash((type(module), weights or id(module)))
        return self._identities[id(module)]


def callee_of(code: CodeType, module: nn.Module | None) -> Callee:
    """Return what a call of this code, or of this module, is known by."""
    return code, 0 if module is None else id(module)


def is_users(code: CodeType) -> bool:
    """Return whether some code is from outside Python's own library, torch and this project."""
    return _is_users_file(code.co_filename)


def is_our_library(code: CodeType) -> bool:
    """Return whether some code is `silva_networks`'s, whose solves its adapter finds."""
    return _is_our_librarys_file(code.co_filename)


@cache
def _is_our_librarys_file(file: str) -> bool:
    return _OUR_LIBRARY.hold(file)


@cache
def _is_users_file(file: str) -> bool:
    return not (file.startswith("<frozen") or _STANDARD_LIBRARY.hold(file) or _LIBRARIES.hold(file))


def callee_behind(function: Any) -> Callee | None:
    """Return what a call of a function, method, partial or module is known by."""
    function = getattr(function, "func", function)
    if isinstance(function, nn.Module):
        return callee_of(MODULE_CALL, function)
    code = getattr(function, "__code__", None)
    return callee_of(code, None) if isinstance(code, CodeType) else None


def _handed(frame: FrameType) -> list[Callee]:
    """Return the callables among the named arguments of a running call, without its `self`."""
    code, values = frame.f_code, frame.f_locals
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    given = (values.get(name) for name in names if name != "self")
    return list(dict.fromkeys(filter(None, map(callee_behind, filter(callable, given)))))
