"""A model on the Hugging Face hub, as a folder in the hub's own cache."""

from importlib.util import find_spec
from pathlib import Path

from ...errors import describe
from ...runtime.locations import CONFIG
from ..files import FileFault

_SETTINGS_AND_TOKENIZER = ["*.json", "*.txt", "*.model"]
# A repository often has its weights in several formats. The first that it has is fetched.
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")


def download(name: str, *, trust: bool) -> Path:
    """Return the folder of the model OWNER/NAME. Its Python files come only with `trust`."""
    if find_spec("transformers") is None:
        raise FileFault("does not exist; check the path, or install transformers for a hub's model")
    from huggingface_hub import snapshot_download

    def fetch(patterns: list[str], revision: str | None = None) -> Path:
        try:
            folder = snapshot_download(
                name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*"
            )
        except Exception as error:
            raise FileFault(
                f"does not exist here, and the Hugging Face hub did not give it "
                f"({describe(error)}); check the path or the name"
            ) from None
        return Path(str(folder))

    folder = fetch([*_SETTINGS_AND_TOKENIZER, "*.py"] if trust else _SETTINGS_AND_TOKENIZER)
    if not (folder / CONFIG).exists():
        raise FileFault(f"is on the hub, but has no {CONFIG}; download it, and pass its weights")
    for pattern in _WEIGHTS:
        # The folder is named after its commit, which must not change between two fetches.
        if any(fetch([pattern], revision=folder.name).glob(pattern)):
            break
    return folder
