"""Saved tensors, alone or in a tuple or dict, as the arguments of a model's `forward`."""

from collections.abc import Mapping, Sequence
from inspect import Parameter
from typing import Any

import torch
from torch import Tensor, nn

from .arrays import as_tensors
from .batches import LazyBatches
from .files import FileFault, listed
from .labels import is_label, targets
from .layout import Layout, Misfit, fit_layout, parameters_of

# A larger array that needs converting is converted a batch at a time.
_EAGER_ELEMENTS = 2**22
_LAZY_BATCH = 256
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)

Prepared = tuple[Any, list[str]]


def arguments(saved: Any, model: nn.Module, target: str | None, batch_size: int | None) -> Prepared:
    """What to call `model` with, and what was done to `saved` to get it."""
    if isinstance(saved, Mapping):
        return _keywords(saved, model, target, batch_size)
    saved = as_tensors(saved)
    if isinstance(saved, dict):
        return _keywords(saved, model, target, batch_size)
    if isinstance(saved, Tensor):
        return _columns(saved, model, target, batch_size)
    if isinstance(saved, list | tuple) and saved:
        return _positional(saved, model, target, batch_size)
    raise FileFault(
        f"holds a {type(saved).__name__} and no inputs; give a tensor, a tuple of arguments or a "
        "dict of keywords"
    )


def _columns(x: Tensor, model: nn.Module, target: str | None, batch_size: int | None) -> Prepared:
    if target is None:
        return _fitted(x, model, batch_size)
    labels = targets(target, [""] * x.shape[1] if x.ndim == 2 else [])
    kept = [at for at in range(x.shape[1] if labels else 0) if at not in labels]
    note = f"label column {', '.join(str(at + 1) for at in labels)} left out"
    return _fitted(x, model, batch_size, Layout(lambda x: x[:, kept], (note,)) if labels else None)


def _fitted(
    x: Tensor, model: nn.Module, batch_size: int | None, start: Layout | None = None
) -> Prepared:
    if x.ndim == 0 or x.numel() == 0:
        raise FileFault(f"holds no samples (shape {tuple(x.shape)}); save one sample a row")
    if not _is_dense(x):
        return x, []
    try:
        layout = fit_layout(x[:2], model, start=start)
    except Misfit as misfit:
        cure = "pass the data that the model was trained for"
        if x.ndim == 2:
            cure = "if a column holds labels, pass --target first, last or its position from 1"
        raise FileFault(f"{misfit}; {cure}") from None
    notes = list(layout.notes)
    if not notes or x.numel() <= _EAGER_ELEMENTS:
        return layout.apply(x), notes
    size = batch_size or _LAZY_BATCH
    return LazyBatches(len(x), size, lambda first, stop: layout.apply(x[first:stop])), notes


def _is_dense(x: Any) -> bool:
    return isinstance(x, Tensor) and x.ndim > 0 and x.layout is torch.strided


def _beside_others(x: Any, model: nn.Module) -> Prepared:
    """The first of several arguments, which the model cannot be tried on alone."""
    if not _is_dense(x):
        return x, []
    layout = fit_layout(x[:2], model, alone=False)
    return layout.apply(x), list(layout.notes)


def _positional(
    items: Sequence[Any], model: nn.Module, target: str | None, batch_size: int | None
) -> Prepared:
    parameters = parameters_of(model)
    if len(items) > 1 and all(isinstance(item, list | tuple | dict) for item in items):
        batches = [arguments(item, model, target, None)[0] for item in items]
        return LazyBatches(len(batches), 1, lambda at, _: batches[at]), [
            "read as a list of batches"
        ]
    labels = targets(target, [""] * len(items))
    notes = [f"item {at + 1} left out as labels" for at in labels]
    kept = [item for at, item in enumerate(items) if at not in labels]
    unbounded = any(parameter.kind is Parameter.VAR_POSITIONAL for parameter in parameters)
    tensors = any(isinstance(item, Tensor | list | tuple | dict) for item in kept)
    if not tensors or (len(kept) > len(parameters) + 1 and not unbounded):
        raise FileFault(
            f"holds a list of {len(kept):,} items, which are not forward's arguments; join "
            "samples into one tensor with torch.stack or torch.cat"
        )
    if len(parameters) == 1 and len(kept) == 2 and not unbounded:
        kept, notes = kept[:1], [*notes, "item 2 left out as labels"]
    if len(kept) == 1 and isinstance(kept[0], Tensor):
        first, steps = _fitted(kept[0], model, batch_size)
        return first, notes + steps
    first, steps = _beside_others(kept[0], model)
    return (first, *kept[1:]), notes + steps


def _keywords(
    saved: Mapping[Any, Any], model: nn.Module, target: str | None, batch_size: int | None
) -> Prepared:
    parameters = parameters_of(model)
    named = {p.name: p for p in parameters if p.kind not in _VARIADIC}
    if "inputs" in saved and "model" in saved:
        return arguments(saved["inputs"], model, target, batch_size)
    keys = list(saved)
    if len(keys) == 1 and target is not None and target != keys[0]:
        return arguments(saved[keys[0]], model, target, batch_size)
    labels = [keys[at] for at in targets(target, list(map(str, keys)))]
    labels += [key for key in keys if key not in labels and key not in named and is_label(key)]
    notes = [f"left out as labels: {listed(labels)}"] if labels else []
    given = as_tensors({key: saved[key] for key in keys if key not in labels})
    takes = f"forward takes {listed(named)}"
    if not given:
        raise FileFault(f"holds no inputs{' but labels' if labels else ''}; {takes}")
    first = next(iter(named), None)
    if len(given) == 1 and (first in given or not given.keys() & named.keys()):
        inputs, steps = arguments(next(iter(given.values())), model, None, batch_size)
        return inputs, notes + steps
    unknown = [key for key in given if key not in named]
    if unknown and not any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters):
        raise FileFault(
            f"has the key(s) {listed(unknown)}, but {takes}; rename them, or leave them out with "
            "--target KEY,KEY"
        )
    if absent := [key for key, p in named.items() if p.default is p.empty and key not in given]:
        raise FileFault(f"lacks {listed(absent)}, which forward needs; it has {listed(given)}")
    if first in given:
        given[first], steps = _beside_others(given[first], model)
        notes += steps
    return given, notes
