"""Whatever `--data` names, as a model's inputs."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ..errors import AuditError
from ..report.document import Data
from ..runtime.binding import is_label
from ..runtime.labels import Labels
from ..runtime.quoting import quoted
from ..settings import Limits
from .arguments import Prepared, TargetedLoader, arguments
from .arrays import read_npy, read_npz, read_safetensors
from .bundled import BUNDLED, bundled_inputs, is_bundled, wants_edges
from .files import UNTRUSTED, FileFault, Kind, kind_of, reading, sha256
from .pickles import PICKLED, UnlistedName, read_checkpoint, vet
from .text import is_text_for, text_inputs
from .tolerances import BATCH_ROWS
from .usercode import OwnCode, call_function, import_home, split_reference

_BINARY_SUFFIXES = (".pt", ".pth", ".ckpt", ".npy", ".npz", ".safetensors", ".parquet")


@dataclass(frozen=True)
class LoadedData:
    """A model's inputs, as a tensor, a `Call` or batches, and where they came from."""

    inputs: object
    data: Data
    labels: Labels | None = None
    """Those of all samples, in order, unless each batch brings its own."""


def load_data(
    spec: str,
    model: nn.Module,
    *,
    target: str | None = None,
    batch_size: int | None = None,
    trust: bool = False,
    limits: Limits,
    model_folder: Path | None = None,
) -> LoadedData:
    """Return the inputs that `--data` names, ready for `model`, and their provenance.

    Args:
        spec: a file, a folder of images, a bundled set's name, or `file.py:function`.
        model: decides the layout, and may be called on two samples to do so.
        target: the columns, keys or items that hold labels, as `--target` names them.
        batch_size: the rows in a batch, for data that is read a batch at a time.
        trust: whether to unpickle with no restriction.
        limits: the sizes past which a file is refused.
        model_folder: the folder that the model is saved as, whose tokenizer reads lines of text.

    Raises:
        AuditError: with one line that names the file, the cause and the cure.
    """
    if not spec.strip():
        raise AuditError("--data is empty; name a file, a folder or a bundled set")
    with reading(spec):
        path = Path(spec).expanduser()
        digest: str | None
        inputs: object
        if is_bundled(spec):
            if path.exists():
                raise FileFault(
                    f"is both a bundled set and a path here; write ./{spec} for the path, or "
                    f"{spec}:raw for the set"
                )
            return LoadedData(*bundled_inputs(spec, model))
        if path.is_dir():
            from .images import folder_digest, image_files, image_inputs, image_labels

            files = image_files(path)
            inputs, notes = image_inputs(files, model, batch_size, limits)
            labels = image_labels(path, files)
            name, digest = path.resolve().name, folder_digest(path, files)
        elif path.exists():
            if _is_plain(path) and is_text_for(path, model, model_folder):
                if target is not None:
                    raise FileFault("is lines of text, which have no labels; leave --target out")
                prepared = text_inputs(path, model, model_folder, batch_size, limits, trust=trust)
            else:
                prepared = _from_file(path, model, target, batch_size, trust, limits)
            inputs, notes, labels = prepared
            name, digest = path.name, sha256(path)
        elif reference := split_reference(spec):
            home = import_home(reference[0])
            made = call_function(home, reference[1])
            inputs, notes, labels = _from_code(made, model, target, batch_size)
            name = f"{Path(reference[0]).name}:{reference[1]}"
            digest = sha256(Path(home.__file__)) if home.__file__ else None
        else:
            raise FileFault(f"does not exist; check the path, or name one of {', '.join(BUNDLED)}")
        if isinstance(inputs, Tensor) and wants_edges(model):
            notes.append("no edges were given; save a graph as a dict with x and edge_index")
        data = Data(name=name, sha256=digest, note="; ".join(notes) or None)
        return LoadedData(inputs, data, labels)


def _is_plain(path: Path) -> bool:
    """Return whether neither its content nor its name gives a file a format."""
    return kind_of(path) is Kind.OTHER and path.suffix.lower() not in (*_BINARY_SUFFIXES, ".py")


def _from_file(
    path: Path,
    model: nn.Module,
    target: str | None,
    batch_size: int | None,
    trust: bool,
    limits: Limits,
) -> Prepared:
    """Return the inputs in a file of any kind, notes on what was done, and the labels."""
    kind = kind_of(path)
    saved: Any
    if kind in PICKLED:
        saved = read_checkpoint(path, kind, OwnCode().find, limits, trust=trust, mapped=True)
        if not trust:
            saved = _vetted(saved, limits)
    elif kind is Kind.SAFETENSORS:
        saved = read_safetensors(path, limits)
    elif kind is Kind.NPY:
        saved = read_npy(path, limits, trust=trust)
    elif kind is Kind.NPZ:
        saved = read_npz(path, limits, trust=trust)
    elif path.suffix == ".py":
        raise FileFault(f"is Python; name its function too, as in {path.name}:FUNCTION")
    elif kind is Kind.OTHER and path.suffix.lower() in _BINARY_SUFFIXES:
        raise FileFault(f"is not the {path.suffix} file that its name says; save or rename it")
    else:
        # Imported here, because pandas and pyarrow take a quarter of a second.
        from .delimited import read_delimited
        from .parquet import read_parquet
        from .tables import table_inputs

        if kind is Kind.PARQUET:
            return table_inputs(read_parquet(path, limits), model, target)
        return table_inputs(read_delimited(path, limits), model, target)
    return arguments(saved, model, target, batch_size)


def _vetted(saved: Any, limits: Limits) -> Any:
    """Return data that is safe to use. Of a model file, that is only the inputs and labels."""
    if isinstance(saved, dict) and "inputs" in saved and "model" in saved:
        labels = {key: saved[key] for key in saved if is_label(key)}
        saved = {"model": None, "inputs": saved["inputs"], **labels}
    try:
        vet(saved, OwnCode().holds, limits)
    except UnlistedName as fault:
        raise FileFault(
            f"holds {quoted(fault.path)}, which is not on the allow-list; save samples or a graph "
            f"as a tuple or a dict of tensors, or, {UNTRUSTED}"
        ) from None
    return saved


def _from_code(made: Any, model: nn.Module, target: str | None, batch_size: int | None) -> Prepared:
    """Return the inputs that a user's function made, notes on what was done, and the labels."""
    if isinstance(made, Iterator):
        raise FileFault("returned an iterator, which can be read only once; return a DataLoader")
    if isinstance(made, Dataset):
        made = DataLoader(made, batch_size or BATCH_ROWS)
    plain = isinstance(made, Tensor | np.ndarray | Mapping | list | tuple | str | nn.Module)
    if plain or not isinstance(made, Iterable):
        return arguments(made, model, target, batch_size)
    return made if target is None else TargetedLoader(made, model, target), [], None
