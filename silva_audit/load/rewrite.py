"""A model file with other weights, in the format and the layout that it came in.

The new file's tensors are on the CPU. An optimiser's state dict stays as it was, and so does an EMA
copy unless it equals the weights. Objects that the safe reader skips, such as a pickled optimiser,
are left out with a note unless the file is trusted.
"""

import argparse
import hashlib
import io
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import AuditError, describe
from ..runtime.quoting import quoted_list
from ..runtime.snapshot import same_values
from ..settings import Limits
from .files import FileFault, Kind, kind_of, reading
from .folders.rewrite import StoredFolder
from .model import read_model_file, unwrapped
from .pickles import Placeholder, values_in, vet
from .pickles.standins import Name
from .usercode import OwnCode, import_file, import_home, split_reference
from .weights import bare_name, entries

# Only this pickler, and not the one in C, lets a subclass choose how a class is named.
_PythonPickler: Any = pickle._Pickler
_CONTAINERS = (tuple, list, dict, argparse.Namespace, SimpleNamespace)


@dataclass(frozen=True)
class Rewritten:
    """The bytes of a new file, and what its user should know about them."""

    content: bytes | dict[str, bytes]
    """A folder's is that of each of its files, by name."""
    sha256: str
    notes: list[str]

    def files(self, path: Path) -> dict[Path, bytes]:
        """Return the files to write for a new model at `path`."""
        if isinstance(self.content, bytes):
            return {path: self.content}
        return {path / name: content for name, content in self.content.items()}


class StoredModel:
    """All that a file or a folder holds, read anew, with the places of one loaded `model` in it.

    The other arguments are those that `load_model` was given, which has vetted the file.

    Attributes:
        modules: the saved modules that are this model. A file of weights has none.
        rebuilt: in their place, the saved modules whose weights went into the `factory`'s model.
    """

    def __init__(
        self,
        path: Path,
        model: nn.Module,
        *,
        factory: str | None,
        imports: Sequence[Path],
        trust: bool,
        limits: Limits,
    ) -> None:
        self._path, self._model = path, model
        self._spellings: dict[int, str] = {}
        """The dotted path under which the file names each class of the user's, by its `id`."""
        own = _own_code(factory, imports)

        def read(file: Path) -> Any:
            return read_model_file(file, self._noting(own), limits, trust=trust)

        with reading(path):
            self._folder = StoredFolder(path, read, limits) if path.is_dir() else None
            self._saved: Any = self._folder.saved if self._folder else read(path)
        self.modules: list[nn.Module] = []
        self.rebuilt: list[nn.Module] = []
        self._copies: list[dict[int, list[Tensor]]] = []
        for _, entry in entries(self._saved):
            is_module = isinstance(entry, nn.Module)
            if is_module and not (trust or _is_safe(entry, own, limits)):
                continue
            copies = list(_copies_of(model, entry.state_dict() if is_module else entry))
            self._copies += copies
            if copies and is_module and factory is None:
                self.modules.append(unwrapped(entry))
            elif copies and is_module:
                self.rebuilt.append(unwrapped(entry))

    def rewritten(self, weights: Mapping[str, Tensor]) -> Rewritten:
        """Return the file with new values for these parameters, and `modules` as they now are."""
        saved, notes = self._saved, []
        if weights and not self._copies:
            saved = self._model.state_dict() | dict(weights)
            notes.append("The file names its weights otherwise, so the new one is a state dict.")
        parameters = dict(self._model.named_parameters())
        for copy in self._copies:
            for name, value in weights.items():
                for tensor in copy[id(parameters[name])]:
                    tensor.detach().copy_(value)
        left_out: list[str] = []
        saved = _without_placeholders(saved, left_out, set())
        if left_out:
            notes.append(
                f"The new file lacks the objects of {quoted_list(dict.fromkeys(left_out))}, which "
                "are never loaded; --trust keeps them."
            )
        try:
            if self._folder:
                return Rewritten(*self._folder.rewritten(saved, self._serialised), notes)
            content = self._serialised(self._path, saved)
            return Rewritten(content, hashlib.sha256(content).hexdigest(), notes)
        except Exception as error:
            raise AuditError(f"cannot save a new {self._path.name}: {describe(error)}") from error

    def _noting(self, own: OwnCode) -> Callable[[str], Any]:
        """Return `own.find`, made to note how the file spells what it finds."""

        def find(path: str) -> Any:
            if (definition := own.find(path)) is not None:
                self._spellings[id(definition)] = path
            return definition

        return find

    def _serialised(self, like: Path, saved: Any) -> bytes:
        """Return the bytes of a file that holds `saved`, of the same kind as the file `like`."""
        kind = kind_of(like)
        if kind is Kind.SAFETENSORS:
            from safetensors import safe_open
            from safetensors.torch import save

            with safe_open(like, "pt") as original:
                return save({k: v.clone() for k, v in saved.items()}, original.metadata())
        spellings, stream = self._spellings, io.BytesIO()

        class Pickler(_PythonPickler):  # type: ignore[misc]
            """Names the user's classes as the old file did, and not by our import of them."""

            def save(self, value: Any, save_persistent_id: bool = True) -> None:
                if id(value) in spellings:
                    home, _, name = spellings[id(value)].rpartition(".")
                    self.write(pickle.GLOBAL + f"{home}\n{name}\n".encode())
                else:
                    super().save(value, save_persistent_id)

        if kind is Kind.PICKLE:
            Pickler(stream).dump(saved)
        else:
            module = SimpleNamespace(__name__="pickle", Pickler=Pickler, dump=pickle.dump)
            is_zip = kind is Kind.CHECKPOINT
            torch.save(saved, stream, module, _use_new_zipfile_serialization=is_zip)
        return stream.getvalue()


def _own_code(factory: str | None, imports: Sequence[Path]) -> OwnCode:
    """Return the definitions that `--import` and `--model` give."""
    modules = [import_file(file) for file in imports]
    if reference := split_reference(factory or ""):
        modules.append(import_home(reference[0]))
    return OwnCode(modules)


def _is_safe(module: nn.Module, own: OwnCode, limits: Limits) -> bool:
    """Return whether a saved module may be called. Of those in a file, only the chosen one must."""
    try:
        vet(module, own.holds, limits)
    except FileFault:
        return False
    return True


def _copies_of(model: nn.Module, stored: Mapping[str, Any]) -> Iterator[dict[int, list[Tensor]]]:
    """Yield each set of stored tensors, under one prefix, that equals the model's parameters.

    A set lists them by the `id` of their parameter, as a tied one may be stored several times.
    An averaged copy has other values, and so is not among them.
    """
    parameters = {bare_name(n): p for n, p in model.named_parameters(remove_duplicate=False)}
    by_prefix: dict[str, dict[int, list[Tensor]]] = {}
    for name, tensor in stored.items():
        parts = bare_name(name).split(".")
        for cut in range(len(parts)):
            parameter = parameters.get(".".join(parts[cut:]))
            if parameter is not None and same_values(parameter.detach(), tensor.detach()):
                copy = by_prefix.setdefault(".".join(parts[:cut]), {})
                copy.setdefault(id(parameter), []).append(tensor)
    wanted = {id(parameter) for parameter in parameters.values()}
    yield from (copy for copy in by_prefix.values() if copy.keys() == wanted)


def _without_placeholders(value: Any, left_out: list[str], seen: set[int]) -> Any:
    """Return a file's content without the bookkeeping that the safe reader did not build.

    Containers are changed in place where they can be. `left_out` gets each such object's class.
    """

    def is_kept(item: Any) -> bool:
        if isinstance(item, Name) and item.cls is None:
            left_out.append(item.path)
            return False
        if isinstance(item, _CONTAINERS):
            return True
        # An object cannot do without one of its attributes, so it goes as a whole.
        unread = [part.path for part in values_in(item) if isinstance(part, Placeholder)]
        left_out.extend(unread)
        return not unread

    if isinstance(value, Name):
        return value.cls
    if type(value) is tuple:
        return tuple(_without_placeholders(item, left_out, seen) for item in filter(is_kept, value))
    if id(value) in seen:
        return value
    seen.add(id(value))
    if isinstance(value, list):
        value[:] = [_without_placeholders(item, left_out, seen) for item in filter(is_kept, value)]
    elif isinstance(value, dict):
        for key, item in list(value.items()):
            if is_kept(key) and is_kept(item):
                value[key] = _without_placeholders(item, left_out, seen)
            else:
                del value[key]
    elif isinstance(value, argparse.Namespace | SimpleNamespace):
        _without_placeholders(vars(value), left_out, seen)
    return value
