"""Finds a model's weights in a checkpoint, and puts them into the module that a factory built.

The weights are the dict whose names fit the model, at any key and under any prefix. `module.` and
`_orig_mod.` are removed wherever they occur. If several copies fit, trained weights go before an
EMA or SWA copy, and a usual key such as `model` or `state_dict` goes before another. Otherwise the
error lists the copies. `--key` chooses by key and prefix, joined with dots, as in
`state_dict.ema_model`. Weights keep their stored precision, and so set the model's.
"""

import re
import warnings
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from silva_networks.migration import CURRENT_VERSION, VERSION_KEY, FormerDefaultsWarning

from ..runtime.quoting import quoted, quoted_list
from .files import FileFault
from .pickles import Placeholder
from .tolerances import DEEPEST_WEIGHTS

_USUAL = ("", "model", "state_dict", "model_state_dict", "model_state", "net", "network", "module")
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa|averaged?|avg|shadow)", re.IGNORECASE)
_WRAPPERS = ("module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
# What an averaging wrapper keeps beside the weights.
_COUNTERS = ("n_averaged", "num_updates", "initted", "step", "decay")
_CASTS = {
    torch.float64: nn.Module.double,
    torch.float32: nn.Module.float,
    torch.float16: nn.Module.half,
    torch.bfloat16: nn.Module.bfloat16,
}

Weights = dict[str, Any]


def entries(saved: Any) -> Iterator[tuple[str, Any]]:
    """Yield every module and every dict of tensors in a checkpoint, with its dotted key."""
    return (entry for entry in _contents(saved) if not isinstance(entry[1], Placeholder))


def placeholders(saved: Any) -> dict[str, Placeholder]:
    """Return the placeholders that lie where `entries` looks, by their dotted keys."""
    return {path: value for path, value in _contents(saved) if isinstance(value, Placeholder)}


def _contents(saved: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yield every module, placeholder and dict of tensors, with its dotted key."""
    if isinstance(saved, nn.Module | Placeholder):
        yield path, saved
    elif isinstance(saved, Mapping | list | tuple) and depth <= DEEPEST_WEIGHTS:
        items = saved.items() if isinstance(saved, Mapping) else enumerate(saved)
        weights = {}
        for key, value in items:
            if isinstance(value, Tensor) or str(key).endswith("_extra_state"):
                weights[key] = value
            elif depth > 0 or key != "inputs":
                yield from _contents(value, _joined(path, str(key)), depth + 1)
        if depth == 0:
            weights.pop("inputs", None)
        if weights and all(isinstance(key, str) for key in weights):
            yield path, weights | _version_entries(saved, sorted(map(str, weights)))


def _version_entries(saved: Any, names: list[str]) -> Weights:
    """Return the versions of the defaults that a state dict's metadata holds, as entries.

    Entries follow the weights, whose sorted `names` are given, through the removal of prefixes.
    """
    metadata = getattr(saved, "_metadata", None)
    if not isinstance(metadata, dict):
        return {}
    versions = {}
    for owner, facts in metadata.items():
        if isinstance(facts, dict) and VERSION_KEY in facts:
            prefix = f"{owner}." if owner else ""
            first = bisect_left(names, prefix)
            # Metadata outlasts the weights that a script has deleted or renamed.
            if first < len(names) and names[first].startswith(prefix):
                versions[prefix + VERSION_KEY] = torch.tensor(CURRENT_VERSION)
    return versions


def _joined(*parts: str) -> str:
    return ".".join(filter(None, parts))


def _within(path: str, key: str) -> bool:
    """Return whether the dotted `path` is `key` or lies under it."""
    return path == key or path.startswith(f"{key}.")


def _is_usual(path: str) -> bool:
    return set(path.split(".")) <= set(_USUAL)


def choose(paths: Iterable[str], key: str | None, what: str) -> tuple[str, list[str]]:
    """Return the path that `key` names, or else that of the trained copy, and notes on it.

    `what` is the thing under each path, as a message names it.
    """
    every = list(paths)
    options = every if key is None else [path for path in every if _within(path, key)]
    if not options:
        raise FileFault(
            f"has no {what} under --key {quoted(key)}; choose from {quoted_list(every)}"
        )
    if key is not None and key in options:
        options = [key]
    if trained := [path for path in options if not _AVERAGED.search(path)]:
        options = trained
    if usual := [path for path in options if _is_usual(path)]:
        options = usual
    if len(options) > 1:
        raise FileFault(f"holds {what} under each of {quoted_list(options)}; choose one with --key")
    chosen = options[0]
    averaged = "the EMA copy, " if _AVERAGED.search(chosen) else ""
    notes = [f"{averaged}{what} under {quoted(chosen)}"] if chosen else []
    if others := [path for path in every if path != chosen]:
        ema = " (EMA)" if any(map(_AVERAGED.search, others)) and len(others) == 1 else ""
        notes.append(f"not used: {quoted_list(others)}{ema}; --key chooses")
    return chosen, notes


def bare_name(name: str) -> str:
    """Return a weight's name without the parts that DataParallel, compiling and FSDP add."""
    *owners, leaf = name.split(".")
    return _joined(*(owner for owner in owners if owner not in _WRAPPERS), leaf)


@dataclass(frozen=True)
class _Copy:
    """The weights under one prefix of one dict; `matches` of them have a name of the model's."""

    entry: str
    prefix: str
    weights: Weights
    matches: int

    @property
    def path(self) -> str:
        """Return the key and the prefix joined with dots, as `--key` names them."""
        return _joined(self.entry, self.prefix.rstrip("."))


def _copies(entry: str, weights: Weights, wanted: Mapping[str, str]) -> Iterator[_Copy]:
    """Yield a copy without a prefix, and one for each prefix that hides a `wanted` name."""
    matches: Counter[str] = Counter({"": 0})
    for name in weights:
        parts = bare_name(name).split(".")
        for cut in range(min(len(parts), DEEPEST_WEIGHTS)):
            if ".".join(parts[cut:]) in wanted:
                matches["".join(f"{part}." for part in parts[:cut])] += 1
    for prefix, count in matches.items():
        yield _Copy(entry, prefix, weights, count)


def _refuse_unread(
    copy: _Copy, wanted: Mapping[str, str], unread: Mapping[str, Placeholder], key: str | None
) -> None:
    """Refuse a chosen copy that lacks an `unread` weight, or that stands in for unread weights."""
    start = f"{copy.entry}." if copy.entry else ""
    is_second_best = not _is_usual(copy.entry) or _AVERAGED.search(copy.path)
    for path, placeholder in unread.items():
        name = bare_name(path.removeprefix(start))
        is_inside = path.startswith(start) and name.startswith(copy.prefix)
        if is_inside and name.removeprefix(copy.prefix) in wanted:
            raise placeholder.fault
        if not placeholder.may_hold_weights:
            continue
        if copy.matches == 0:
            raise placeholder.fault
        owner = path.partition(".")[0] if placeholder.is_tensor else path
        if key is None and is_second_best and _is_usual(owner):
            raise FileFault(f"{placeholder.fault}; --key {quoted(copy.path)} takes other weights")


def load_weights(
    model: nn.Module,
    stored: Mapping[str, Weights],
    key: str | None,
    unread: Mapping[str, Placeholder],
    vet: Callable[[Weights], None],
) -> list[str]:
    """Fill `model` from the dict of `stored` that fits it, and return notes on which that was.

    `unread` has the file's placeholders by their keys, and `vet` is shown the chosen weights.
    """
    names = model.state_dict().keys()
    wanted = {bare_name(name): name for name in names}
    copies = [copy for entry in stored for copy in _copies(entry, stored[entry], wanted)]
    asked = [copy for copy in copies if key is None or _within(copy.path, key)]
    # An unknown key leaves nothing, and `choose` then lists what fits.
    best = max(copy.matches for copy in asked or copies)
    if best == 0:
        largest = max(asked or copies, key=lambda copy: len(copy.weights))
        fitting = {largest.path: largest}
    else:
        fitting = {copy.path: copy for copy in copies if copy.matches >= best}
    path, notes = choose(fitting, key, "weights")
    copy = fitting[path]
    _refuse_unread(copy, wanted, unread, key)

    rivals = tuple(c.prefix for c in fitting.values() if c.entry == copy.entry and c is not copy)
    state, beside = {}, []
    for name, value in copy.weights.items():
        bare = bare_name(name)
        inside = bare.removeprefix(copy.prefix)
        if bare.startswith(copy.prefix) and inside in wanted:
            exact = name.removeprefix(copy.prefix)
            slot = exact if exact in names else wanted[inside]
            if slot in state:
                raise FileFault(f"holds {quoted(slot)} twice, once as {quoted(name)}; keep one")
            state[slot] = value
        elif bare.startswith(tuple(filter(None, rivals))) or bare.split(".")[-1] in _COUNTERS:
            continue
        elif bare.startswith(copy.prefix):
            state[inside] = value
        elif key != path and "" not in rivals:
            beside.append(name)
    if beside:
        raise FileFault(
            f"has extra keys beside the model's: {quoted_list(beside)}; if they are no part of it, "
            f"pass --key {quoted(path)}"
        )
    wrappers = {part for name in copy.weights for part in name.split(".")[:-1]}
    wrappers -= {part for name in names for part in name.split(".")}
    notes += [f"prefix '{part}.' removed" for part in _WRAPPERS if part in wrappers]
    vet(state)
    return notes + _fill(model, state)


def _fill(model: nn.Module, state: Weights) -> list[str]:
    """Load `state`, which must fit exactly, and return notes on any change of precision."""
    held = model.state_dict(keep_vars=True)
    pairs = {
        name: (held[name], value)
        for name, value in state.items()
        if isinstance(held.get(name), Tensor) and isinstance(value, Tensor)
    }
    misfits = [
        f"{quoted(name)} is {tuple(theirs.shape)} in the file and {tuple(ours.shape)} in the model"
        for name, (ours, theirs) in pairs.items()
        if not nn.parameter.is_lazy(ours) and ours.numel() and ours.shape != theirs.shape
    ]
    cure = "make --model build the architecture that was trained"
    if misfits:
        more = f" and {len(misfits) - 3} more differ" if len(misfits) > 3 else ""
        raise FileFault(f"does not fit the model: {', '.join(misfits[:3])}{more}; {cure}")
    notes = _keep_precision(model, list(pairs.values()))
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            missing, extra = model.load_state_dict(state, strict=False)
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:300]
        raise FileFault(f"does not fit the model: {cause}; {cure}") from None
    if any(warning.category is FormerDefaultsWarning for warning in caught):
        notes.append("run with the defaults of 0.1.0, since the weights predate today's")
    extra = [name for name in extra if name.rpartition(".")[2] != VERSION_KEY]
    # safetensors keeps a tied weight under only one of its names.
    loaded = {id(ours) for ours, _ in pairs.values()}
    missing = [name for name in missing if id(held.get(name)) not in loaded]
    if faults := [
        f"{kind} keys {quoted_list(names, 12)}"
        for kind, names in (("missing", missing), ("extra", extra))
        if names
    ]:
        raise FileFault(f"does not fit the model: {'; '.join(faults)}; {cure}")
    return notes


def _keep_precision(model: nn.Module, pairs: list[tuple[Tensor, Tensor]]) -> list[str]:
    """Give the model the dtypes of the stored weights, and return a note if that changed any.

    `load_state_dict` would round the weights, and the audit would judge another model. Each of
    `pairs` is a tensor of the model's and the one stored for it.
    """
    inexact = [pair for pair in pairs if all(t.is_floating_point() or t.is_complex() for t in pair)]
    if all(ours.dtype == theirs.dtype for ours, theirs in inexact):
        return []
    for ours, theirs in inexact:
        ours.data = ours.data.to(theirs.dtype)
    dtypes = {theirs.dtype for _, theirs in inexact}
    if len(dtypes) == 1 and (cast := _CASTS.get(next(iter(dtypes)))):
        cast(model)  # Reaches the buffers that a state dict leaves out.
    names = sorted(str(dtype).removeprefix("torch.") for dtype in dtypes)
    return [f"kept in {' and '.join(names)}, as stored"]
