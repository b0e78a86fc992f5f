"""What a model holds besides its registered modules: settings, containers and unlisted layers.

The search keeps to plain data. It stays out of a library's objects, such as a trainer, a logger or
a data set, which may be huge, have a life of their own, or be in use by another thread.
"""

import argparse
import dataclasses
import functools
import sys
import sysconfig
import threading
import types
from collections import deque
from collections.abc import Container, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from .own_generators import is_a_generator

CONTAINERS = (dict, list, set, deque)
# A longer sequence holds data, not layers, and would be slow to search at every solve.
LONGEST_SEARCHED = 64
# A longer dict is data too, such as a vocabulary. The largest configs have about 200 settings.
_MOST_SETTINGS = 512
# The search of one attribute ends after this many objects, the nearest first.
_MOST_OBJECTS = 256
# A larger tensor inside a container is data, and would be slow to compare at every solve.
_LARGEST_TENSOR = 2**16

TORCHS_OWN = frozenset(vars(nn.Module()))
_OUR_PACKAGES = ("silva_audit", "silva_networks")
_EMPTY_BASES = ("object", "ABC", "Generic", "Protocol")
_LIBRARY_FOLDERS = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
_SIGNS_OF_LIFE = (
    *(torch.optim.Optimizer, DataLoader, Dataset),
    *(type(threading.Lock()), type(threading.RLock())),
)
"""An object that holds one of these runs the training, or is shared between threads."""


class Belongings:
    """All that can change in a model, as far as the search goes. It enters none of `elsewhere`.

    Attributes:
        modules: the registered modules, followed by those in containers and plain objects.
        containers: the dicts, lists, sets and deques. A plain object counts as its `__dict__`.
        slots: each slot of a plain object, with that object. A closure's cell has one too.
        tensors: the tensors in containers and plain objects.
        arrays: the small NumPy arrays that can be written to.
        generators: the random generators that have a state.
        entered: the ids of all the objects that the search has met.
    """

    def __init__(self, root: nn.Module, elsewhere: Container[int] = ()) -> None:
        self.modules = list(root.modules())
        self.registered = set(map(id, self.modules))
        """The ids of the modules that torch knows of."""
        self.containers: list[Any] = []
        self.slots: list[tuple[types.MemberDescriptorType, Any]] = []
        self.tensors: list[Tensor] = []
        self.arrays: list[Any] = []
        self.generators: list[Any] = []
        self.entered, self._elsewhere = set(self.registered), elsewhere
        for module in self.modules:  # The list grows as unlisted ones are found.
            for name, value in vars(module).items():
                if name in TORCHS_OWN:
                    if isinstance(value, CONTAINERS):
                        self.containers.append(value)
                elif isinstance(value, CONTAINERS) and is_data(value):
                    self.containers.append(value)
                elif _may_change(value) and not isinstance(value, Tensor):
                    self._search(value)

    def _search(self, attribute: Any) -> None:
        pending, entered = deque([attribute]), 0
        while pending and entered < _MOST_OBJECTS:
            value = pending.popleft()
            if id(value) not in self.entered and id(value) not in self._elsewhere:
                self.entered.add(id(value))
                pending.extend(held for held in self._enter(value) if _may_change(held))
                entered += 1

    def _enter(self, value: Any) -> Iterable[Any]:
        """Note one object, and return those that it holds."""
        if isinstance(value, nn.Module):
            self.modules.append(value)
            return value.children()
        if isinstance(value, Tensor):
            if _is_small_and_dense(value):
                self.tensors.append(value)
            return ()
        if is_a_generator(type(value)):
            self.generators.append(value)
            return ()
        if isinstance(value, types.FunctionType):
            # What a closure refers to may be the user's own log, so it is not entered.
            self.slots += [(CELL, cell) for cell in cells_of(value).values()]
            return ()
        if isinstance(value, np.ndarray):
            if value.flags.writeable and value.size <= _LARGEST_TENSOR:
                self.arrays.append(value)
            return ()
        if isinstance(value, (*CONTAINERS, tuple)):
            return () if is_data(value) else self._enter_container(value)
        attributes = getattr(value, "__dict__", {})
        kind: type = type(value)
        slots = [(slot, value) for slot in _slots_of(kind)]
        in_slots = [slot_value(*each) for each in slots]
        if any(
            issubclass(type(each), _SIGNS_OF_LIFE) for each in (*attributes.values(), *in_slots)
        ):
            return ()
        self.slots += slots
        if hasattr(value, "__dict__") and not is_data(attributes):
            return [*self._enter_container(attributes), *in_slots]
        return in_slots

    def _enter_container(self, container: Any) -> Iterable[Any]:
        if not isinstance(container, tuple):
            self.containers.append(container)
        items = dict.values(container) if isinstance(container, dict) else container
        # Some dicts keep each item as an attribute too.
        return [*items, vars(container)] if getattr(container, "__dict__", None) else items


CELL = vars(types.CellType)["cell_contents"]
"""The slot in which a cell holds a variable of a closure."""
UNSET = object()
"""The value of an empty slot."""


def slot_value(slot: types.MemberDescriptorType, owner: Any) -> Any:
    """Return what an object holds in a slot, or `UNSET`."""
    try:
        return slot.__get__(owner)
    except (AttributeError, ValueError):  # The second is a cell's.
        return UNSET


def cells_of(function: types.FunctionType) -> dict[str, types.CellType]:
    """Return the variables of a function's closure by their names, if it is the user's own."""
    if not function.__closure__ or _is_a_library(str(function.__globals__.get("__name__"))):
        return {}
    return dict(zip(function.__code__.co_freevars, function.__closure__, strict=True))


def is_data(container: Any) -> bool:
    """Return whether a container is too long to be searched."""
    return len(container) > (_MOST_SETTINGS if isinstance(container, dict) else LONGEST_SEARCHED)


def _is_small_and_dense(tensor: Tensor) -> bool:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        return False
    return tensor.numel() <= _LARGEST_TENSOR and 0 not in tensor.stride()


@functools.lru_cache(maxsize=1024)
def _slots_of(kind: type) -> list[types.MemberDescriptorType]:
    bases = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    members = [member for base in bases for member in vars(base).values()]
    return [member for member in members if isinstance(member, types.MemberDescriptorType)]


def _may_change(value: Any) -> bool:
    kind: type = type(value)
    return _is_searched(kind)


@functools.lru_cache(maxsize=1024)
def _is_searched(kind: type) -> bool:
    """Return whether objects of a class are searched: containers, settings and the user's own."""
    if kind in (Tensor, nn.Parameter) or issubclass(kind, (nn.Module, tuple, *CONTAINERS)):
        return True
    if kind in (np.ndarray, types.FunctionType) or is_a_generator(kind):
        return True
    package = str(kind.__module__).partition(".")[0]
    if package in _OUR_PACKAGES or issubclass(kind, Dataset):
        return False
    if dataclasses.is_dataclass(kind) or package == "omegaconf":
        return not issubclass(kind, type)
    if issubclass(kind, types.SimpleNamespace | argparse.Namespace):
        return True
    bases = [base for base in kind.__mro__ if base.__name__ not in _EMPTY_BASES]
    if any(base.__name__.endswith(("Config", "ConfigDict")) for base in bases):
        return True
    return bool(bases) and not any(_is_a_library(str(base.__module__)) for base in bases)


@functools.lru_cache(maxsize=1024)
def _is_a_library(name: str) -> bool:
    """Return whether the Python module of this name is not the user's own."""
    if name.partition(".")[0] in (*sys.stdlib_module_names, "torch", "numpy", *_OUR_PACKAGES):
        return True
    path = getattr(sys.modules.get(name), "__file__", None) or ""
    return path.startswith(_LIBRARY_FOLDERS) or "site-packages" in path
