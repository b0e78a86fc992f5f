"""Remembering a model's state, to put it back or to see what changed."""

import contextlib
import functools
import operator
import types
import weakref
from collections import deque
from collections.abc import Container, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import chain, starmap
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .belongings import UNSET, Belongings, slot_value
from .references import reachable
from .weights import keeper_of


class Attributes:
    """What every module's attributes are bound to, with the contents of containers and objects."""

    def __init__(self, belongings: Belongings) -> None:
        self._modules = [(module, dict(vars(module))) for module in belongings.modules]
        self._slots = belongings.slots
        self._in_slots = list(starmap(slot_value, self._slots))
        containers = belongings.containers
        # Every module has a dozen tables of hooks, which are nearly always empty and stay so.
        self._empty = [each for each in containers if not each]
        self._filled = [(each, _contents(each)) for each in containers if each]
        self._owners = [module for module, _ in self._modules]
        self._dicts = [each for each, _ in self._filled if isinstance(each, dict)]
        self._containers = [each for each, _ in self._filled]
        self._sizes, self._names, items = self._inventory()
        self._items = list(items)

    def _inventory(self) -> tuple[list[int], list[str], Iterable[Any]]:
        """Return how many things each module and container holds now, their names, and them.

        This runs for every point and measurement, so it has no loop in Python.
        """
        tables = list(map(vars, self._owners))
        sizes = list(map(len, chain(tables, self._containers)))
        values = map(dict.values, chain(tables, self._dicts))
        items = chain.from_iterable(chain(values, self._containers))
        items = chain(items, starmap(slot_value, self._slots))
        return sizes, list(chain.from_iterable(tables)), items

    def is_bound_as_before(self) -> bool:
        """Return whether every attribute and container holds the very objects that it did."""
        sizes, names, items = self._inventory()
        if sizes != self._sizes or names != self._names or any(self._empty):
            return False
        return all(map(operator.is_, items, self._items))

    def restore(self) -> None:
        """Bind every attribute as it was, and give each container its contents back."""
        if self.is_bound_as_before():
            return
        for module, attributes in self._modules:
            vars(module).clear()
            vars(module).update(attributes)
        for (slot, owner), value in zip(self._slots, self._in_slots, strict=True):
            slot.__set__(owner, value)
            if value is UNSET:
                slot.__delete__(owner)
        for container in filter(None, self._empty):
            container.clear()
        for container, contents in self._filled:
            # One that is unchanged may refuse to be written to, as Hugging Face's outputs do.
            now = _contents(container)
            if len(now) != len(contents) or not all(map(operator.is_, now, contents)):
                _refill(container, contents)


def _contents(container: Any) -> list[Any]:
    """Return a container's items. Those of a dict are its keys, followed by its values."""
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, contents: list[Any]) -> None:
    container.clear()
    if isinstance(container, list | deque):
        container.extend(contents)
    elif isinstance(container, set):
        container.update(contents)
    else:
        count = len(contents) // 2
        for key, value in zip(contents[:count], contents[count:], strict=True):
            container[key] = value


def held_tensors(root: nn.Module) -> Iterator[tuple[str, str, Tensor]]:
    """Yield each parameter, buffer and tensor attribute as (module's path, name, tensor)."""
    for path, module in root.named_modules():
        for name, tensor in _own_tensors(module):
            yield path, name, tensor


def _own_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    own = (*module._parameters.items(), *module._buffers.items(), *vars(module).items())
    return [(name, t) for name, t in own if isinstance(t, Tensor) and not nn.parameter.is_lazy(t)]


def same_values(a: Tensor, b: Tensor) -> bool:
    """Return whether two tensors agree in shape, dtype, device and values. NaN equals NaN."""
    if a.dtype is not b.dtype or a.device != b.device:
        return False
    if torch.equal(a, b):
        return True
    return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())


class Snapshot(Attributes):
    """A model's attributes, its tensors' values and gradients, and its small arrays' values.

    Without `parameters` their values are not copied, which is cheaper where nothing trains. Nor
    are those in `copies`, which holds the present values of some tensors by their ids. Modules
    whose ids are in `elsewhere` are left out, unless they are registered under `root`.
    """

    def __init__(
        self,
        root: nn.Module,
        parameters: bool = True,
        copies: Mapping[int, Tensor] = {},
        elsewhere: Container[int] = (),
    ) -> None:
        belongings = Belongings(root, elsewhere)
        super().__init__(belongings)
        self._registered = belongings.registered
        own = [t for module in belongings.modules for _, t in _own_tensors(module) if not t.is_meta]
        dense = {
            id(t): t
            for t in (*own, *belongings.tensors)
            if t.layout == torch.strided and (parameters or not isinstance(t, nn.Parameter))
        }
        self.copies: dict[int, Tensor] = {
            key: copies[key] if key in copies else t.detach().clone() for key, t in dense.items()
        }
        self._tensors = [
            (t, t.data, self.copies[key], t.grad if t.is_leaf else None, t.requires_grad)
            for key, t in dense.items()
        ]
        self._arrays = [(array, array.copy()) for array in belongings.arrays]
        # A graph that awaits its backward pass checks that what it saved is of the same version.
        self._versions = [
            (t, t._version, torch.autograd.grad_mode._unsafe_preserve_version_counter(t))
            for t in dense.values()
            if not t.is_inference()
        ]

    def part(self, modules: list[nn.Module]) -> "Snapshot":
        """Return the snapshot of some of its modules alone. Call it while they are unchanged."""
        own = [module for module in modules if id(module) in self._ids]
        return Snapshot(
            nn.ModuleList(own), parameters=False, copies=self.copies, elsewhere=self._registered
        )

    @functools.cached_property
    def _ids(self) -> set[int]:
        return set(map(id, self._owners))

    def is_unchanged(self) -> bool:
        """Return whether a snapshot taken now would be this one.

        Values are compared, since a write through `.data` or NumPy leaves no other trace.
        """
        if not self.is_bound_as_before() or not all(starmap(_same_bytes, self._arrays)):
            return False
        if any(tensor._version != version for tensor, version, _ in self._versions):
            return False
        return all(
            same_values(tensor, values)
            and _shares_memory(tensor, storage)
            and tensor.requires_grad == requires_grad
            and (not tensor.is_leaf or tensor.grad is grad)
            for tensor, storage, values, grad, requires_grad in self._tensors
        )

    def has_same_parameters(self) -> bool:
        """Return whether the parameters that it has copied still have those values."""
        return all(starmap(same_values, self._parameters))

    def moved_parameters(self) -> list[tuple[Tensor, Tensor]]:
        """Return each parameter that no longer has the values that were copied, and those."""
        return [pair for pair in self._parameters if not same_values(*pair)]

    def restore_parameters(self, instead: Mapping[int, Tensor]) -> None:
        """Put back the parameters' values alone. Those whose ids are in `instead` get others."""
        for tensor, storage, values, _, _ in self._tensors:
            wanted = instead.get(id(tensor), values)
            if isinstance(tensor, nn.Parameter) and not same_values(tensor, wanted):
                fits = (wanted.shape, wanted.dtype) == (storage.shape, storage.dtype)
                with torch.inference_mode(storage.is_inference()):
                    tensor.data = storage.copy_(wanted) if fits else wanted.clone()

    def has_a_copy_of(self, held: Any) -> bool:
        """Return whether it has copied this very tensor or array, which still has those values."""
        if isinstance(held, Tensor):
            return id(held) in self.copies and same_values(held, self.copies[id(held)])
        return any(held is array and _same_bytes(array, copy) for array, copy in self._arrays)

    @functools.cached_property
    def _parameters(self) -> list[tuple[Tensor, Tensor]]:
        return [(t, values) for t, _, values, _, _ in self._tensors if isinstance(t, nn.Parameter)]

    def restore(self) -> None:
        """Put the attributes back, and each tensor's storage, values and gradient, in place."""
        if turns := _turns.get():
            turns.last = None
        super().restore()
        self._restore_tensors()
        for array, copy in self._arrays:
            if not _same_bytes(array, copy):
                np.copyto(array, copy)
        for tensor, version, preserver in self._versions:
            if tensor._version != version:
                preserver.__exit__()

    def _restore_tensors(self) -> None:
        for tensor, storage, values, grad, requires_grad in self._tensors:
            if not same_values(storage, values):
                with torch.inference_mode(storage.is_inference()):
                    storage.copy_(values)
            if tensor.is_leaf and not tensor.is_inference():
                tensor.data, tensor.requires_grad = storage, requires_grad
                if tensor.grad is not grad:
                    tensor.grad = grad
            elif tensor.is_inference() and tensor.device != storage.device:
                with torch.inference_mode():
                    tensor.data = storage


def _same_bytes(a: Any, b: Any) -> bool:
    """Return whether two NumPy arrays hold the same bytes."""
    return bool(a.tobytes() == b.tobytes())


def _shares_memory(a: Tensor, b: Tensor) -> bool:
    """Return whether two tensors are known to be the same view of the same memory."""
    try:
        return a.is_set_to(b)
    except (RuntimeError, TypeError):  # A subclass or a device that cannot tell.
        return False


# The latest snapshot that any `Bindings` still holds, by the id of its model.
_latest: weakref.WeakValueDictionary[int, Snapshot] = weakref.WeakValueDictionary()


class Bindings:
    """What a transition's names meant during its solve.

    A forward pass goes on to rebind closure variables (`x = solve(lambda z: f(z, x))`) and to
    replace or overwrite masks and caches, after which the same callable would be another map.

    Attributes:
        model: the model without its parameters' values. Solves that leave it alike share one.
        modules: the modules that the transition refers to.
    """

    def __init__(self, root: nn.Module, function: Any) -> None:
        model = _latest.get(id(root))
        if model is None or not model.is_unchanged():
            model = _latest[id(root)] = Snapshot(root, parameters=False)
        self.model: Snapshot = model
        keeper = keeper_of(root)
        self._weights = keeper and keeper.latest
        self._cells, self.modules = [], []
        for _, value in reachable(function):
            if isinstance(value, nn.Module):
                self.modules.append(value)
            elif isinstance(value, types.CellType):
                with contextlib.suppress(ValueError):
                    self._cells.append((value, value.cell_contents))
        if function is not None and not self.modules:  # It may hold any of them out of sight.
            self.modules = [root]
        self._own: Snapshot | None = model if root in self.modules else None
        """The part of `model` that the transition refers to, once that has been needed."""

    def restore(self) -> None:
        """Put the modules back, and point each closure variable at what it meant then."""
        turns = _turns.get()
        last = turns.last if turns else None
        if last and last.model is self.model and last._own:
            for part in filter(None, {last._own, self._own}):
                part.restore()
        else:
            self.model.restore()
        if turns:
            if self._own is None:
                self._own = self.model.part(self.modules)
            turns.last = self
        if self._weights:
            self._weights.restore()
        self.rebind_variables()

    def rebind_variables(self) -> None:
        """Point each closure variable at what it meant, and leave the modules as they are."""
        for cell, contents in self._cells:
            cell.cell_contents = contents


@dataclass
class _Turns:
    last: Bindings | None = None
    """The latest to be restored, unless any snapshot has been restored since."""


_turns: ContextVar[_Turns | None] = ContextVar("turns", default=None)


@contextlib.contextmanager
def taking_turns() -> Iterator[None]:
    """Let the points in a block hand the model on, without each searching all of it for changes.

    The first `Bindings` restores the whole model, as does one after a forward pass. The others only
    put back the modules that their own transition and the one before refer to.
    """
    token = _turns.set(_turns.get() or _Turns())
    try:
        yield
    finally:
        _turns.reset(token)
