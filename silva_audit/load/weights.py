"""Finds a model's weights in a checkpoint, and puts them into the module that a factory built.

The weights are the dict whose names fit the model, at any key and under any prefix. `module.` and
`_orig_mod.` are removed wherever they occur. If several copies fit, trained weights go before an
EMA or SWA copy, and a usual key such as `model` or `state_dict` goes before another. Otherwise the
error lists the copies. `--key` chooses by key and prefix, joined with dots, as in
`state_dict.ema_model`. A trained copy that fits only in part is an error, even if an EMA copy fits
whole, and an optimiser's state is never taken unasked. Weights keep their stored precision, and so
set the model's.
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
_OPTIMISER = re.compile(
    r"(?<![^._])(optim|optimi[sz]ers?|exp_avg|momentum_buffer|grads)(?![^._])", re.IGNORECASE
)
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


def is_optimiser_state(path: str, entry: Any) -> bool:
    """Return whether an entry is an optimiser's moments, which may have the weights' own names."""
    if isinstance(entry, nn.Module):
        return False
    return bool(_OPTIMISER.search(path)) or "exp_avg" in entry or "momentum_buffer" in entry


def _joined(*parts: str) -> str:
    return ".".join(filter(None, parts))


def _within(path: str, key: str) -> bool:
    """Return whether the dotted `path` is `key` or lies under it."""
    return path == key or path.startswith(f"{key}.")


def _is_usual(path: str) -> bool:
    return set(path.split(".")) <= set(_USUAL)


def _rank(path: str) -> tuple[bool, bool]:
    """Return a key that sorts trained weights before an average, then usual keys before others."""
    return bool(_AVERAGED.search(path)), not _is_usual(path)


def choose(paths: Iterable[str], key: str | None, what: str) -> tuple[str, list[str]]:
    """Return the path that `key` names, or else that of the trained copy, and notes on it.

    `what` is the thing under each path, as a message names it.
    """
    every = list(paths)
    options = every if key is None else [path for path in every if _within(path, key)]
    if not options and every == [""]:
        raise FileFault(f"has no entry {quoted(key)}, and nothing to choose from; leave --key out")
    if not options:
        raise FileFault(
            f"has no {what} under --key {quoted(key)}; choose from {quoted_list(every)}"
        )
    if key is not None and key in options:
        options = [key]
    first = min(map(_rank, options))
    options = [path for path in options if _rank(path) == first]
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


def _fitting(copies: list[_Copy], key: str | None) -> dict[str, _Copy]:
    """Return the copies to choose from, by path.

    They are those that fit best, and any that fits in part and would be chosen before them.
    """
    # An unknown key leaves nothing, and `choose` then lists what fits.
    asked = [copy for copy in copies if key is None or _within(copy.path, key)] or copies
    most = max(copy.matches for copy in asked)
    if most == 0:
        largest = max(asked, key=lambda copy: len(copy.weights))
        return {largest.path: largest}
    first = min(_rank(copy.path) for copy in asked if copy.matches == most)
    partial = [copy for copy in asked if copy.matches and _rank(copy.path) < first]
    best = [copy for copy in copies if copy.matches >= most]
    return {copy.path: copy for copy in (*partial, *best)}


def _is_counter(copy: _Copy, name: str) -> bool:
    """Return whether a tensor that the model lacks is bookkeeping, and no learned step size."""
    bare, value = bare_name(name), copy.weights[name]
    if bare.rpartition(".")[2] not in _COUNTERS:
        return False
    is_of_wrapper = bool(_AVERAGED.search(copy.path)) or not bare.startswith(copy.prefix)
    return is_of_wrapper or not value.is_floating_point()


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
    fitting = _fitting(copies, key)
    path, notes = choose(fitting, key, "weights")
    copy = fitting[path]
    _refuse_unread(copy, wanted, unread, key)
    if passed_over := [at for at, placeholder in unread.items() if placeholder.may_hold_weights]:
        notes.append(f"not read: {quoted_list(passed_over)}")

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
        elif bare.startswith(tuple(filter(None, rivals))) or _is_counter(copy, name):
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
    cure = "make --model build the architecture that was trained"
    fullest = max(fitting.values(), key=lambda other: other.matches)
    if fullest.matches > copy.matches:
        cure += f", or pass --key {quoted(fullest.path)} for other weights"
    return notes + _fill(model, state, cure)


def _fill(model: nn.Module, state: Weights, cure: str) -> list[str]:
    """Load `state`, which must fit exactly, and return notes on any change of precision.

    `cure` ends the error if it does not fit.
    """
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
    misfits += _broken_ties(pairs)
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


def _broken_ties(pairs: Mapping[str, tuple[Tensor, Tensor]]) -> Iterator[str]:
    """Yield a clause for each name of a tied weight under which the file has other values.

    `load_state_dict` would keep the last of them. `pairs` has the model's tensor and the file's.
    """
    first_names: dict[int, str] = {}
    for name, (ours, theirs) in pairs.items():
        first = first_names.setdefault(id(ours), name)
        if first == name:
            continue
        try:  # Unlike `torch.equal`, this takes sparse tensors and NaN.
            torch.testing.assert_close(theirs, pairs[first][1], rtol=0, atol=0, equal_nan=True)
        except AssertionError:
            yield f"{quoted(first)} and {quoted(name)} differ in the file and are tied in the model"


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
