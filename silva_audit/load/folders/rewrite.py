"""A model's folder with other weights, laid out as it came."""

import hashlib
import io
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...runtime.locations import CONFIG, DISTRIBUTED_METADATA, INDEX_SUFFIX
from ...settings import Limits
from ..files import sha256_of_listing
from .distributed import Opaque
from .reader import read_folder

# Settings, a tokenizer and code. Any other file may hold the old weights, in another format.
_COPIED_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".py")

Serialiser = Callable[[Path, Any], bytes]
"""Returns the bytes of a file that holds this value, in the format of the one at this path."""


class StoredFolder:
    """All that a model's folder holds, read anew. `read` returns what one of its files holds.

    Attributes:
        saved: the weights, as one checkpoint. A change to its tensors is written by `rewritten`.
    """

    def __init__(self, folder: Path, read: Callable[[Path], Any], limits: Limits) -> None:
        self._folder = folder
        self._held: dict[Path, Any] = {}

        def noting(path: Path) -> Any:
            self._held[path] = read(path)
            return self._held[path]

        self.saved, self._files = read_folder(folder, noting, limits)

    def rewritten(self, saved: Any, serialise: Serialiser) -> tuple[dict[str, bytes], str]:
        """Return the files of a new folder that holds `saved`, by name, and its model's digest.

        If `saved` is another object than the attribute, it goes into one file of weights.
        """
        first = self._files[0]
        if first.name == DISTRIBUTED_METADATA:
            home = first.parent.relative_to(self._folder)
            weights = {(home / name).as_posix(): it for name, it in _distributed(saved).items()}
        elif saved is self.saved:
            weights = {path.name: serialise(path, self._part(path)) for path in self._held}
            if first.name.endswith(INDEX_SUFFIX):
                weights[first.name] = first.read_bytes()
        else:
            like = next(iter(self._held))
            name = "model.safetensors" if like.suffix == ".safetensors" else "pytorch_model.bin"
            weights = {name: serialise(like, saved)}
        copied = {
            path.name: path.read_bytes()
            for path in self._folder.iterdir()
            if path.is_file()
            and path.suffix in _COPIED_SUFFIXES
            and not path.name.endswith(INDEX_SUFFIX)
        }
        described = weights | {name: copied[name] for name in copied.keys() & {CONFIG}}
        digests = [
            (Path(name).name, hashlib.sha256(it).hexdigest()) for name, it in described.items()
        ]
        return copied | weights, sha256_of_listing(digests)

    def _part(self, path: Path) -> Any:
        """Return what one file holds, without the entries that `saved` has lost since."""
        held = self._held[path]
        return held if held is self.saved else {k: held[k] for k in held if k in self.saved}


def _distributed(saved: Any) -> dict[str, bytes]:
    """Return the files of a distributed checkpoint of one rank, which any number can load."""
    from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
    from torch.distributed.checkpoint.state_dict_saver import save

    class Planner(DefaultSavePlanner):
        """Writes what was not read as the bytes that it came as."""

        def transform_object(self, write_item: Any, object: Any) -> Any:
            if isinstance(object, Opaque):
                return io.BytesIO(object.content)
            return super().transform_object(write_item, object)

    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        save(saved, checkpoint_id=folder, planner=Planner())
        return {path.name: path.read_bytes() for path in Path(folder).iterdir()}
