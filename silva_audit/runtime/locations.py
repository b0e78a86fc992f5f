"""Which files make up a model that is saved as a folder, as far as their names tell.

This imports no torch, so that a sweep can list its checkpoints before any worker starts.
"""

import os
import re
from pathlib import Path

CONFIG = "config.json"
DISTRIBUTED_METADATA = ".metadata"
INDEX_SUFFIX = ".index.json"
# The first of these that exists is the one read. Those of transformers are in its own order.
WEIGHTS_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "pytorch_model_fsdp.bin",
    f"pytorch_model_fsdp_0/{DISTRIBUTED_METADATA}",
    DISTRIBUTED_METADATA,
)
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.txt", "vocab.json")
_SHARD = re.compile(r"(pytorch_)?model-\d+-of-\d+\.(safetensors|bin)|.*\.distcp")
# What transformers' Trainer and accelerate save in order to resume.
_TRAINING_STATE = re.compile(
    r"(optimizer|scheduler|scaler|sampler|rng_state|random_states|training_args)(_\d+)?"
    r"\.(pt|pth|bin|pkl)"
)
_NUMBERED = re.compile(r"(checkpoint|ckpt|step|global_step|epoch|iter)[-_=]?\d+", re.IGNORECASE)
_HUB_NAME = re.compile(r"\w[\w-]*/\w[\w.-]*", re.ASCII)
# What a run's folder and its checkpoints are often called, and a model on the hub hardly ever.
_RUN_FOLDER = re.compile(
    r"(run|out|output|result|log|checkpoint|ckpt|model|weight|save|exp|experiment)s?"
    r"|lightning_logs|multirun|wandb|[\d_-]+"
)
_STAGE = re.compile(r"(best|last|latest|final)([-_](model|checkpoint|ckpt))?|checkpoint")


def weights_files(folder: Path) -> list[Path]:
    """Return the files that hold a folder's weights or list their shards. The first is read."""
    return [folder / name for name in WEIGHTS_FILES if os.path.lexists(folder / name)]


def weights_file(folder: Path) -> Path | None:
    """Return the file that holds a folder's weights or lists their shards, if it has one."""
    return next(iter(weights_files(folder)), None)


def is_part_of_pretrained(path: Path) -> bool:
    """Return whether a file is the config, the index or weights in a `save_pretrained` folder."""
    is_named_so = path.name in (CONFIG, *WEIGHTS_FILES) or is_shard(path)
    return is_named_so and path.with_name(CONFIG).exists() and bool(weights_file(path.parent))


def is_shard(path: Path) -> bool:
    """Return whether a file is named like one piece of a model's weights."""
    return bool(_SHARD.fullmatch(path.name))


def has_shards(folder: Path) -> bool:
    """Return whether a folder holds pieces of a model's weights."""
    return any(map(is_shard, folder.glob("*")))


def is_training_state(path: Path) -> bool:
    """Return whether a file is named like a trainer's optimiser, scheduler or arguments."""
    return bool(_TRAINING_STATE.fullmatch(path.name))


def is_numbered_checkpoint(path: Path) -> bool:
    """Return whether a path is named like `checkpoint-500` or `step_500`."""
    return bool(_NUMBERED.fullmatch(path.name))


def tokenizer_folder(folder: Path) -> Path | None:
    """Return the folder with a model's tokenizer: its own, or that of the run it is a part of."""
    candidates = [folder]
    if is_numbered_checkpoint(folder.absolute()):
        candidates.append(folder.absolute().parent)
    for candidate in candidates:
        if any((candidate / name).is_file() for name in _TOKENIZER_FILES):
            return candidate
    return None


def files_of_model(folder: Path) -> list[Path]:
    """Return every file that loading the model in a folder, or its tokenizer, may read."""
    weights = weights_file(folder)
    files = {*folder.iterdir(), *(weights.parent.iterdir() if weights else ())}
    if (shared := tokenizer_folder(folder)) and shared != folder:
        patterns = ("*token*", "vocab*", "merges*", "*.model")
        files |= {path for pattern in patterns for path in shared.glob(pattern)}
    return sorted(path for path in files if path.is_file() and not is_training_state(path))


def is_hub_name(path: Path) -> bool:
    """Return whether a path is OWNER/NAME on the Hugging Face hub, and no mistyped local path.

    It is local if its first part exists here or is named like `runs`, if it ends in a suffix of
    letters such as `.pt`, or if it is named like `best` or `checkpoint-500`.
    """
    if not _HUB_NAME.fullmatch(path.as_posix()) or os.path.lexists(path.parent):
        return False
    if _RUN_FOLDER.fullmatch(path.parent.name) or _STAGE.fullmatch(path.name):
        return False
    return not path.suffix[1:].isalpha() and not is_numbered_checkpoint(path)
