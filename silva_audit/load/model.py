"""A model's file or folder as a module: saved whole, or as weights for a module that is built."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from silva_networks.solvers import SolverConfig

from ..errors import AuditError
from ..report.document import Source
from ..runtime.binding import is_label, likeliest_labels
from ..runtime.labels import Labels
from ..runtime.locations import (
    CONFIG,
    INDEX_SUFFIX,
    is_hub_name,
    is_part_of_pretrained,
    weights_files,
)
from ..runtime.quoting import quoted, quoted_list
from ..settings import Limits
from .arrays import as_tensors, read_safetensors
from .files import (
    NEEDS_FACTORY,
    FileFault,
    Kind,
    ModuleFault,
    kind_of,
    reading,
    sha256,
    sha256_of_all,
)
from .folders import build_pretrained, download, read_folder
from .pickles import PICKLED, Placeholder, check_loops, check_structure, read_checkpoint, vet
from .usercode import OwnCode, call_function, import_file, import_home, split_reference
from .weights import bare_name, choose, entries, is_optimiser_state, load_weights, placeholders

_FACTORY = "--model FILE.py:FACTORY"


@dataclass(frozen=True)
class LoadedModel:
    """A module on the CPU, the inputs that were saved beside it, and where it came from."""

    model: nn.Module
    inputs: object | None
    source: Source
    labels: Labels | None = None
    """Those that were saved beside the inputs, under a key such as `labels`."""
    dataset: Mapping[str, str] = field(default_factory=dict)
    """What the file says of those inputs under the key `dataset`: their source, licence, split."""
    folder: Path | None = None
    """The folder that the model is saved as, if it is not one file."""


def load_model(
    path: Path,
    *,
    factory: str | None = None,
    arguments: Mapping[str, Any] | None = None,
    imports: Sequence[Path] = (),
    key: str | None = None,
    trust: bool = False,
    limits: Limits,
) -> LoadedModel:
    """Return the model in a file or a folder, with any inputs saved beside it and its provenance.

    No code runs but `factory` and `imports`, and the file's own under `trust`.

    Args:
        path: a file of `torch.save` or safetensors, with a whole module or with weights; a folder
            of `save_pretrained` or `torch.distributed.checkpoint`; or OWNER/NAME on the hub.
        factory: `file.py:function` or `package.module:function`, which builds the module.
        arguments: keywords for the factory, or else new entries for a transformers config.
        imports: Python files whose classes and functions the file may name.
        key: which of several modules or copies of the weights to take.
        trust: whether to unpickle with no restriction, and to run a folder's own code.
        limits: the sizes past which a file is refused.

    Raises:
        AuditError: with one line that names the file, the cause and the cure.
    """
    with reading(path):
        try:
            return _Loader(factory, arguments or {}, imports, key, trust, limits).load(path)
        except ModuleFault as fault:
            if factory is not None:
                raise
            raise FileFault(f"{fault}; a state dict is loaded with {_FACTORY}") from None


def read_model_file(path: Path, own: Callable[[str], Any], limits: Limits, *, trust: bool) -> Any:
    """Return what one model file holds. Unless trusted, it is still to be vetted.

    `own` finds one of the user's classes or functions by its dotted path, or gives `None`.
    """
    kind = _kind_of_model(path)
    if kind is Kind.SAFETENSORS:
        return read_safetensors(path, limits)
    return read_checkpoint(path, kind, own, limits, trust=trust)


def _kind_of_model(path: Path) -> Kind:
    kind = kind_of(path)
    if kind not in (*PICKLED, Kind.SAFETENSORS):
        if is_part_of_pretrained(path):
            raise FileFault("is only a part of a saved model; pass its folder")
        raise FileFault(
            f"is {kind.value}, not a model; pass a file that torch.save or safetensors wrote"
        )
    return kind


@dataclass
class _Loader:
    """One load, with the arguments of `load_model`."""

    factory: str | None
    arguments: Mapping[str, Any]
    imports: Sequence[Path]
    key: str | None
    trust: bool
    limits: Limits
    own: OwnCode = field(default_factory=OwnCode)

    def load(self, path: Path) -> LoadedModel:
        """Return the model at `path`."""
        name, notes = path.resolve().name if path.is_dir() else path.name, []
        if is_hub_name(path) and not (self.factory or self.imports):
            name, path = path.as_posix(), download(path.as_posix(), trust=self.trust)
            notes.append(f"from the Hugging Face hub, at commit {path.name}")
        if len(path.parts) == 1 and not path.suffix[1:].isalpha() and not os.path.lexists(path):
            raise FileFault("does not exist; check the path, or write a hub's model as OWNER/NAME")
        folder = path if path.is_dir() else None
        if folder is None:
            _kind_of_model(path)  # A wrong path is told before the user's code is imported.
        modules = [import_file(file) for file in self.imports]
        builder = None if self.factory is None else _builder(self.factory)
        self.own = OwnCode([*modules, builder[0]] if builder else modules)
        if folder:
            saved, files = read_folder(folder, self._read, self.limits)
            notes += _unused_formats(folder)
        else:
            saved, files = self._read(path), []
        inputs = saved.get("inputs") if isinstance(saved, Mapping) else None
        labels = {} if inputs is None else _labels_beside(saved)
        if not self.trust:
            check_structure(saved, self.limits)
        held, unread = self._candidates(saved)
        self._vet((inputs, labels))
        config = [path / CONFIG] if folder and (path / CONFIG).is_file() else []
        if builder:
            model, how = self._built(*builder, held, unread)
        elif folder and config:
            model, how = self._pretrained(folder, held, unread)
        else:
            model, how = self._whole(path, held, unread)
        for module in model.modules():
            for value in vars(module).values():
                if isinstance(value, SolverConfig):
                    check_loops(vars(value), self.limits)
        digest = sha256_of_all([*files, *config]) if folder else sha256(path)
        source = Source(name=name, sha256=digest, note="; ".join(notes + how) or None)
        dataset = {} if inputs is None else _dataset_beside(saved)
        return LoadedModel(
            model, as_tensors(inputs), source, likeliest_labels(labels), dataset, folder
        )

    def _read(self, path: Path) -> Any:
        return read_model_file(path, self.own.find, self.limits, trust=self.trust)

    def _vet(self, used: Any) -> None:
        if not self.trust:
            vet(used, self.own.holds, self.limits)

    def _candidates(self, saved: Any) -> tuple[dict[str, Any], dict[str, Placeholder]]:
        """Return the vetted modules and the dicts of weights, and all that was not read, by key.

        A module that is not safe to call is among the latter, as it may not be the chosen one.
        """
        held, unread = dict(entries(saved)), placeholders(saved)
        for path, value in list(held.items()):
            if isinstance(value, nn.Module):
                try:
                    self._vet(value)
                except FileFault as fault:
                    unread[path] = Placeholder(type(value).__name__, fault, [held.pop(path)])
        if self.key in unread:
            raise unread[self.key].fault
        optimiser = {path for path in held if is_optimiser_state(path, held[path])}
        if self.key is None:
            held = {path: entry for path, entry in held.items() if path not in optimiser}
        if held:
            return held, unread
        for path, placeholder in unread.items():
            if placeholder.may_hold_weights or path in ("", "model", "state_dict"):
                raise placeholder.fault
        if optimiser:
            raise FileFault(
                f"holds only an optimiser's state, under {quoted_list(sorted(optimiser), 2)}; pass "
                "the model's file, or name its weights with --key"
            )
        keys = f" with the keys {quoted_list(saved)}" if isinstance(saved, Mapping) else ""
        raise FileFault(
            f"holds a {type(saved).__name__}{keys}, and no module or weights; save the model "
            "with torch.save, and pass data with --data"
        )

    def _whole(
        self, path: Path, held: Mapping[str, Any], unread: Mapping[str, Placeholder]
    ) -> tuple[nn.Module, list[str]]:
        """Return the saved module that the key picks, and notes on the choice."""
        modules = {at: value for at, value in held.items() if isinstance(value, nn.Module)}
        # These take part in the choice, or a loss beside an unread model would be audited.
        rivals = {at: value for at, value in unread.items() if value.holds_module}
        if not (modules or rivals) or (self.key in held and self.key not in modules):
            folder = "pass its folder, or " if is_part_of_pretrained(path) else ""
            raise FileFault(
                "holds only weights (a state dict), not the model that they belong to; "
                f"{folder}{NEEDS_FACTORY}"
            )
        chosen, notes = choose([*modules, *rivals], self.key, "a module")
        if chosen in rivals:
            raise rivals[chosen].fault
        if self.arguments:
            raise AuditError(
                f"--arg is for a factory, and {path.name} holds a module that is already built; "
                f"pass {_FACTORY} to give its weights to another"
            )
        if [*modules, *rivals] == ["model"]:  # The usual place needs no note.
            notes = []
        return unwrapped(modules[chosen]), notes

    def _built(
        self,
        home: ModuleType,
        name: str,
        held: Mapping[str, Any],
        unread: Mapping[str, Placeholder],
    ) -> tuple[nn.Module, list[str]]:
        """Return the module that a factory builds, filled with the saved weights, and notes."""
        model = call_function(home, name, self.arguments)
        if not isinstance(model, nn.Module):
            kind = type(model).__name__
            raise AuditError(f"--model: {name} returned a {kind}; return an nn.Module")
        model = unwrapped(model).cpu()
        notes = [f"built by {Path(home.__file__ or home.__name__).name}:{name}"]
        if any(isinstance(value, nn.Module) for value in held.values()):
            notes.append("only the weights of the saved module are used")
        return model, notes + load_weights(model, _state_dicts(held), self.key, unread, self._vet)

    def _pretrained(
        self, folder: Path, held: Mapping[str, Any], unread: Mapping[str, Placeholder]
    ) -> tuple[nn.Module, list[str]]:
        """Return the transformers model that a folder describes, with its weights, and notes."""
        copies = _state_dicts(held)
        # A distributed checkpoint has small dicts too, such as the optimiser's for each parameter.
        most = max(map(len, copies.values()))
        large = [path for path, copy in copies.items() if 2 * len(copy) > most]
        chosen, notes = choose(copies if self.key else large, self.key, "weights")
        stored = copies[chosen]
        for placeholder in unread.values():
            if placeholder.is_tensor or placeholder.holds_module:
                raise placeholder.fault
        self._vet(stored)
        weights = {bare_name(name): it for name, it in stored.items() if isinstance(it, Tensor)}
        model, how = build_pretrained(
            folder, weights, self.arguments, self.limits, trust=self.trust
        )
        return model, how + notes


def _unused_formats(folder: Path) -> list[str]:
    """Return a note if a folder has weights in several formats, which need not agree."""
    read, *others = (path.relative_to(folder).as_posix() for path in weights_files(folder))
    # An index stays behind when a later save deletes its shards.
    others = [name for name in others if name != read + INDEX_SUFFIX]
    return [f"weights from {quoted(read)}; not used: {quoted_list(others)}"] if others else []


def _state_dicts(held: Mapping[str, Any]) -> dict[str, Any]:
    return {
        path: value.state_dict() if isinstance(value, nn.Module) else value
        for path, value in held.items()
    }


def _dataset_beside(saved: Mapping[Any, Any]) -> dict[str, str]:
    """Return the texts in which a model file says where its inputs came from."""
    table = saved.get("dataset")
    if not isinstance(table, Mapping):
        return {}
    keys = ("source", "licence", "split", "citation")
    return {key: table[key] for key in keys if isinstance(table.get(key), str)}


def _labels_beside(saved: Mapping[Any, Any]) -> dict[Any, Tensor]:
    """Return the tensors of a model file whose keys are named like labels."""
    return {key: item for key, item in saved.items() if isinstance(item, Tensor) and is_label(key)}


def _builder(factory: str) -> tuple[ModuleType, str]:
    """Return the imported module and the function's name that `--model` gives."""
    reference = split_reference(factory)
    if reference is None:
        raise AuditError(
            f"--model {factory} names no function; write FILE.py:FACTORY or PACKAGE.MODULE:FACTORY"
        )
    return import_home(reference[0]), reference[1]


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the module inside a data-parallel wrapper, or the model itself."""
    parallel = isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel)
    return model.get_submodule("module") if parallel else model
