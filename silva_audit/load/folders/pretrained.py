"""Builds the transformers model that a folder's `config.json` describes, without a factory."""

import copy
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import AuditError, describe
from ...runtime.installation import version
from ...runtime.isolation import own_randomness
from ...runtime.locations import CONFIG
from ...runtime.quoting import quoted, quoted_list
from ...settings import Limits
from ..files import NEEDS_FACTORY, UNTRUSTED, FileFault, check_unpacked, past_limit
from .members import read_json

# Entries for each unit of which transformers makes a Python object.
_COUNTS = re.compile(r"(layers?|labels|experts|blocks|groups)$")
# These choose kernels, which transformers would download from the hub and run.
_KERNELS = re.compile(r"_?(attn|experts)_implementation")
# The stored weights set the precision, and the class is chosen before any entry is changed.
_UNCHANGEABLE = ("dtype", "torch_dtype", "architectures", "auto_map")


def build_pretrained(
    folder: Path,
    weights: Mapping[str, Tensor],
    changes: Mapping[str, Any],
    limits: Limits,
    *,
    trust: bool,
) -> tuple[nn.Module, list[str]]:
    """Return the model that the folder's config describes, with these weights, and notes.

    `changes` replace entries of the config. The folder's own code runs only with `trust`.
    """
    table = _checked(read_json(folder / CONFIG, limits), limits)
    if "model_type" not in table:
        raise FileFault(f"has a {CONFIG} that is not of a transformers model; {NEEDS_FACTORY}")
    if find_spec("transformers") is None:
        raise FileFault(f"is a transformers model; install transformers, or {NEEDS_FACTORY}")
    if table.get("quantization_config") or table.get("transformers_weights"):
        raise FileFault(
            "is quantised, or keeps its weights in a file of its own choosing; save it again "
            "with plain weights"
        )
    if fixed := [name for name in changes if name in _UNCHANGEABLE]:
        raise AuditError(
            f"--arg cannot change {quoted_list(fixed)}, as the saved class and precision are "
            "audited; save the model as you want it"
        )
    with using_transformers("cannot be built"):
        architecture = _architecture(folder, table, trust)
        config = architecture.config_class.from_dict(table)
        if unknown := [name for name in changes if not hasattr(config, name)]:
            raise AuditError(
                f"--arg: the config of {architecture.__name__} has no {quoted_list(unknown)}; "
                f"{CONFIG} lists its entries"
            )
        config = architecture.config_class.from_dict(table, **changes)
        _check_size(architecture, config, limits)
        model, found = architecture.from_pretrained(
            None,
            config=config,
            state_dict=dict(weights),
            dtype=_widest_dtype(weights),
            use_kernels=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    unused = sorted(found["unexpected_keys"])
    faults = {
        "missing": found["missing_keys"],
        "misshapen": [name for name, *_ in found["mismatched_keys"]],
        "extra": [name for name in unused if _is_inside_a_part(model, name)],
    }
    # transformers would draw such weights at random or drop them, and so make another model.
    for fault, names in faults.items():
        if names:
            raise FileFault(
                f"does not fit the {architecture.__name__} that {CONFIG} describes: {fault} "
                f"weights {quoted_list(sorted(names), 6)}; check any --arg, or {NEEDS_FACTORY}"
            )
    notes = [f"built by transformers {version('transformers')} as {architecture.__name__}"]
    if unused:
        notes.append(f"weights of parts that it does not have: {quoted_list(unused, 4)}")
    return model, notes


def _is_inside_a_part(model: Any, name: str) -> bool:
    """Return whether a weight that the model lacks would lie in a part such as `albert.encoder`.

    Any other belongs to a whole part that it lacks, such as a pooler or the head of another task.
    """
    inside = name.removeprefix(f"{model.base_model_prefix}.")
    return inside.partition(".")[0] in dict(model.base_model.named_children())


@contextmanager
def using_transformers(failure: str) -> Iterator[None]:
    """Keep transformers quiet and seeded, and word its error as a fault that starts `failure`."""
    from transformers.utils import logging

    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        with own_randomness(0):
            yield
    except (AuditError, FileFault):
        raise
    except Exception as error:
        # The error for a config's bad entry tells the reason only in its cause.
        reason = describe(error.__cause__ or error)
        raise FileFault(
            f"{failure} by transformers ({reason}); check that from_pretrained reads it"
        ) from None
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def _checked(table: Mapping[str, Any], limits: Limits) -> dict[str, Any]:
    """Return a config, and those inside it, with no choice of kernel. Refuses a huge count."""
    kept = {}
    for name, value in table.items():
        if _COUNTS.search(name) and isinstance(value, int) and value > limits.iterations:
            raise past_limit(f"sets {quoted(name)} to {value:,}", "iterations", limits)
        if not _KERNELS.match(name):
            kept[name] = _checked(value, limits) if isinstance(value, dict) else value
    return kept


def _architecture(folder: Path, table: Mapping[str, Any], trust: bool) -> Any:
    """Return the model's class: the folder's own if it has one, or else transformers'."""
    import transformers
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    name = str(next(iter(table.get("architectures") or ()), ""))
    if not name:
        raise FileFault(f"has a {CONFIG} that names no architecture; {NEEDS_FACTORY}")
    # The config may name a class of transformers, though the folder's computes something else.
    own = [str(it) for auto, it in (table.get("auto_map") or {}).items() if "Model" in auto]
    if own:
        reference = next((it for it in own if it.endswith(f".{name}")), own[0])
        if not trust:
            raise FileFault(
                f"builds its model with code of its own, {quoted(reference)}; {NEEDS_FACTORY}, "
                f"or, {UNTRUSTED}"
            )
        return get_class_from_dynamic_module(reference, folder)
    found = getattr(transformers, name, None)
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        raise FileFault(
            f"is a {quoted(name)}, which transformers {transformers.__version__} does not have; "
            f"{NEEDS_FACTORY}"
        )
    return found


def _check_size(architecture: Any, config: Any, limits: Limits) -> None:
    """Refuse a config that asks for too much memory, before any is taken."""
    with torch.device("meta"):
        outline = architecture(copy.deepcopy(config))
    # Two bytes an element is the least that it can take.
    check_unpacked(
        2 * sum(t.numel() for t in chain(outline.parameters(), outline.buffers())), limits
    )


def _widest_dtype(weights: Mapping[str, Tensor]) -> torch.dtype:
    """Return the type that holds every stored weight exactly. The config's may be another."""
    dtypes = {tensor.dtype for tensor in weights.values() if tensor.is_floating_point()}
    if len(dtypes) == 1:
        return dtypes.pop()
    return torch.float64 if torch.float64 in dtypes else torch.float32
