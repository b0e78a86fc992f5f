"""A model file as a module: saved whole, or as weights for a module that the user builds."""

from collections.abc import Mapping, Sequence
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
from ..runtime.quoting import quoted_list
from ..settings import Limits
from .arrays import as_tensors, read_safetensors
from .files import FileFault, Kind, kind_of, reading, sha256
from .pickles import PICKLED, check_loops, check_structure, read_checkpoint, vet
from .usercode import OwnCode, call_function, import_file, import_home, split_reference
from .weights import choose, entries, load_weights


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
    """Return the model in a file, with any inputs saved beside it and its provenance.

    No code runs but `factory` and `imports`, and the file's own under `trust`.

    Args:
        path: a file of `torch.save` or safetensors, with a whole module or with weights.
        factory: `file.py:function` or `package.module:function`, which builds the module.
        arguments: keywords for the factory.
        imports: Python files whose classes and functions the file may name.
        key: which of several modules or copies of the weights to take.
        trust: whether to unpickle with no restriction.
        limits: the sizes past which a file is refused.

    Raises:
        AuditError: with one line that names the file, the cause and the cure.
    """
    with reading(path):
        kind = kind_of(path)
        if kind not in (*PICKLED, Kind.SAFETENSORS):
            raise FileFault(
                f"is {kind.value}, not a model; pass a file that torch.save or safetensors wrote"
            )
        modules = [import_file(file) for file in imports]
        builder = None if factory is None else _builder(factory)
        own = OwnCode([*modules, builder[0]] if builder else modules)
        if kind is Kind.SAFETENSORS:
            saved: Any = read_safetensors(path, limits)
        else:
            saved = read_checkpoint(path, kind, own.find, limits, trust=trust)
        inputs = saved.get("inputs") if isinstance(saved, Mapping) else None
        labels = {} if inputs is None else _labels_beside(saved)
        if not trust:
            check_structure(saved, limits)
        held = dict(entries(saved))
        if not held:
            keys = f" with the keys {quoted_list(saved)}" if isinstance(saved, Mapping) else ""
            raise FileFault(
                f"holds a {type(saved).__name__}{keys}, and no module or weights; save the model "
                "with torch.save, and pass data with --data"
            )
        if not trust:
            vet((held, inputs, labels), own.holds, limits)
        model, notes = (
            _built(*builder, arguments or {}, held, key) if builder else _whole(held, key)
        )
        for module in model.modules():
            for value in vars(module).values():
                if isinstance(value, SolverConfig):
                    check_loops(vars(value), limits)
        source = Source(name=path.name, sha256=sha256(path), note="; ".join(notes) or None)
        dataset = {} if inputs is None else _dataset_beside(saved)
        return LoadedModel(model, as_tensors(inputs), source, likeliest_labels(labels), dataset)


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


def _whole(held: Mapping[str, Any], key: str | None) -> tuple[nn.Module, list[str]]:
    """Return the saved module that `key` picks, and notes on the choice."""
    modules = {path: value for path, value in held.items() if isinstance(value, nn.Module)}
    if not modules or (key in held and key not in modules):
        raise FileFault(
            "holds only weights (a state dict), not the model that they belong to; pass "
            "--model FILE.py:FACTORY, a function that builds it"
        )
    path, notes = choose(modules, key, "a module")
    if list(modules) == ["model"]:  # The usual place needs no note.
        notes = []
    return unwrapped(modules[path]), notes


def _built(
    home: ModuleType,
    name: str,
    arguments: Mapping[str, Any],
    held: Mapping[str, Any],
    key: str | None,
) -> tuple[nn.Module, list[str]]:
    """Return the module that a factory builds, filled with the saved weights, and notes."""
    model = call_function(home, name, arguments)
    if not isinstance(model, nn.Module):
        raise AuditError(f"--model: {name} returned a {type(model).__name__}; return an nn.Module")
    model = unwrapped(model).cpu()
    stored = {
        path: value.state_dict() if isinstance(value, nn.Module) else value
        for path, value in held.items()
    }
    notes = [f"built by {Path(home.__file__ or home.__name__).name}:{name}"]
    if any(isinstance(value, nn.Module) for value in held.values()):
        notes.append("only the weights of the saved module are used")
    return model, notes + load_weights(model, stored, key)
