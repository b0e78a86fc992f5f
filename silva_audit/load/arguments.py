"""What a data file holds, as a model's inputs.

Only what is particular to files happens here: `--target`, the key that a format wraps its content
in, and the layout of the first argument. The rest is `runtime.binding`, as for `audit()`.

A lone key is opened, so `{"train": (x, y)}` is `(x, y)`. A `TensorDataset` is its tuple of tensors,
and a `GraphTensorBatch` its dict of keywords. A tuple of tuples, lists or dicts is a list of
batches. A list of vectors is arguments, so join samples with `torch.stack`.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime.batches import is_stream
from ..runtime.binding import (
    SurplusInput,
    UnfitBatch,
    bind,
    is_label,
    is_table,
    label_keys,
    label_note,
    likeliest_labels,
    signature_of,
)
from ..runtime.call import Call
from ..runtime.labels import Labels, as_labels, joined_labels, whole_as_integers
from ..runtime.quoting import quoted
from .arrays import as_tensors
from .files import FileFault, reading
from .layout import Conversion, Misfit, fit_layout
from .lazy import LazyBatches
from .target import targets
from .tolerances import BATCH_ROWS, EAGER_ELEMENTS, TRIAL_ROWS

Prepared = tuple[Any, list[str], Labels | None]
"""A model's inputs, notes on what was done to the file's content, and the labels of all samples."""


def arguments(saved: Any, model: nn.Module, target: str | None, batch_size: int | None) -> Prepared:
    """Return `saved` as a tensor, a `Call` or batches of those, with notes and labels.

    `target` is the value of `--target`, and `batch_size` the rows to convert at a time.
    """
    reader = _Reader(model)
    with _as_file_faults():
        inputs = reader.inputs(as_tensors(saved), target, batch_size)
    return inputs, list(dict.fromkeys(reader.notes)), reader.labels


class TargetedLoader:
    """A loader whose batches become calls, with what `--target` names as their labels."""

    def __init__(self, loader: Any, model: nn.Module, target: str) -> None:
        self._loader, self._model, self._target = loader, model, target
        # `Batches` reads these two, for its notes.
        self.sampler = getattr(loader, "sampler", None)
        self.drop_last = getattr(loader, "drop_last", False)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Call]:
        for batch in self._loader:
            with reading("a batch of --data"), _as_file_faults():
                call = _Reader(self._model).unfitted_batch(as_tensors(batch), self._target)
            yield call


@contextmanager
def _as_file_faults() -> Iterator[None]:
    """Word a batch that does not fit the model as a fault of the data file."""
    try:
        yield
    except SurplusInput as error:
        raise FileFault(f"{error.fault} with --target") from None
    except UnfitBatch as error:
        raise FileFault(error.fault) from None


class _Reader:
    """Prepares one file's content for one model, and keeps its labels and notes on what it did."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._signature = signature_of(model)
        self.notes: list[str] = []
        self.labels: Labels | None = None

    def inputs(self, saved: Any, target: str | None, batch_size: int | None) -> Any:
        """Return the inputs in the whole of a file."""
        saved, target = self._opened(saved, target)
        if self._holds_batches(saved):
            self.notes.append("read as a list of batches")
            filled = [batch for batch in saved if not _is_dense(batch) or len(batch)]
            batches = self._batches(filled, target)
            return LazyBatches(len(batches), 1, lambda at, _: batches[at])
        call, columns = self._bound(saved, target, streamed=False)
        x = _lone_tensor(call)
        if x is None:
            return self._with_first_fitted(call)
        conversion = self._fit(x, columns)
        if not conversion.notes or x.numel() <= EAGER_ELEMENTS:
            return conversion.apply(x)
        size = batch_size or BATCH_ROWS
        return LazyBatches(len(x), size, lambda start, stop: conversion.apply(x[start:stop]))

    def unfitted_batch(self, batch: Any, target: str) -> Call:
        """Return a loader's batch as a call with its labels, and otherwise as it came."""
        call, columns = self._bound(*self._opened(batch, target), streamed=True)
        if (x := _lone_tensor(call)) is not None:
            call = Call((self._without_label_columns(x, columns).apply(x),))
        return replace(call, labels=self.labels)

    def _batches(self, saved: list[Any], target: str | None) -> Sequence[Tensor | Call]:
        """Return the inputs in a list of batches. Labels that cannot be joined stay with each."""
        of_all = self.labels
        calls = [self._batch(batch, target) for batch in saved]
        lone = [x for call in calls if (x := _lone_tensor(call)) is not None]
        self.labels = of_all
        if len(lone) < len(calls):
            return calls
        self.labels = of_all or joined_labels([call.labels for call in calls])
        return calls if self.labels is None and any(call.labels for call in calls) else lone

    def _batch(self, saved: Any, target: str | None) -> Call:
        """Return one of a list of batches as a call, with its labels."""
        self.labels = None
        call, columns = self._bound(*self._opened(saved, target), streamed=True)
        x = _lone_tensor(call)
        call = (
            self._with_first_fitted(call) if x is None else Call((self._fit(x, columns).apply(x),))
        )
        return replace(call, labels=self.labels)

    def _opened(self, saved: Any, target: str | None) -> tuple[Any, str | None]:
        """Return the content without the dicts that only wrap it, and `target` if still unused.

        A model file wraps its inputs, and safetensors and `.npz` give even a lone array a key.
        """
        if not isinstance(saved, Mapping):
            return saved, target
        if "inputs" in saved and "model" in saved:
            self.labels = likeliest_labels({key: saved[key] for key in saved if is_label(key)})
            return self._opened(saved["inputs"], target)
        keys = list(saved)
        if len(keys) == 1 and target is not None and target != keys[0]:
            return self._opened(saved[keys[0]], target)
        labels = [keys[at] for at in targets(target, list(map(str, keys)))]
        named = likeliest_labels({key: saved[key] for key in labels})
        labels += label_keys((key for key in keys if key not in labels), self._signature)
        kept = {key: saved[key] for key in keys if key not in labels}
        if labels and not kept:
            if target is None:
                return saved, None  # For the binder to refuse.
            raise FileFault("holds no inputs but labels; name fewer keys with --target")
        self.notes += [label_note(quoted(key)) for key in labels]
        self.labels = named or likeliest_labels({key: saved[key] for key in labels}) or self.labels
        if len(kept) == 1 and self._only_wraps(*next(iter(kept.items()))):
            return self._opened(next(iter(kept.values())), None)
        return kept, None

    def _only_wraps(self, key: object, value: object) -> bool:
        """Return whether a lone key says nothing about which argument its value is."""
        signature = self._signature
        if key in signature.names:
            return key == signature.first
        return bool(signature.positional) or signature.takes_args or isinstance(value, Mapping)

    def _holds_batches(self, saved: Any) -> bool:
        """Return whether the content is a list of batches, and not the arguments of one call."""
        if not isinstance(saved, list | tuple) or not saved:
            return False
        if len(saved) > 1 and all(isinstance(item, list | tuple | dict) for item in saved):
            return True
        # Saved vectors are samples or arguments. Fitted as batches, they would become columns.
        if all(isinstance(item, Tensor) and item.ndim < 2 for item in saved):
            return False
        return is_stream(saved, self._signature)

    def _bound(self, saved: Any, target: str | None, streamed: bool) -> tuple[Call, str | None]:
        """Return the call that one batch stands for, and `target` if it names columns."""
        kind, columns = type(saved).__name__, None
        if isinstance(saved, list | tuple):
            labels = targets(target, [""] * len(saved))
            self.notes += [label_note(f"item {at + 1}") for at in labels]
            if labels:
                self.labels = as_labels(saved[labels[-1]], f"item {labels[-1] + 1}")
            saved = tuple(item for at, item in enumerate(saved) if at not in labels)
        elif isinstance(saved, Tensor) or is_table(saved):
            columns = target
        elif target is not None:
            raise FileFault(f"holds a {kind}, which --target cannot reach; leave --target out")
        bound = bind(saved, self._signature, streamed=streamed)
        self.notes += bound.notes
        self.labels = self.labels or bound.call.labels
        if not bound.call.tensors and not _holds_containers(bound.call):
            raise FileFault(
                f"holds a {kind} and no inputs; give a tensor, a tuple of arguments or a dict of "
                "keywords, with samples joined by torch.stack or torch.cat"
            )
        return bound.call, columns

    def _fit(self, x: Tensor, columns: str | None) -> Conversion:
        """Return the conversion of the model's only argument, without these label columns."""
        start = self._without_label_columns(x, columns)
        if x.ndim == 0 or x.numel() == 0:
            raise FileFault(f"holds no samples (shape {tuple(x.shape)}); save one sample a row")
        if not _is_dense(x):
            return Conversion()
        try:
            conversion = fit_layout(x[:TRIAL_ROWS], self._model, start=start)
        except Misfit as misfit:
            cure = "pass the data that the model was trained for"
            if x.ndim == 2:
                cure = "if a column holds labels, pass --target first, last or its position from 1"
            raise FileFault(f"{misfit}; {cure}") from None
        self.notes += conversion.notes
        return conversion

    def _without_label_columns(self, x: Tensor, columns: str | None) -> Conversion:
        """Return the conversion that drops these columns of `x`, which are kept as the labels."""
        labels = targets(columns, [""] * x.shape[1] if x.ndim == 2 else [])
        if labels and _is_dense(x):
            self.labels = Labels(whole_as_integers(x[:, labels].squeeze(1)), "the label column")
        return _without_columns(x, labels)

    def _with_first_fitted(self, call: Call) -> Call:
        """Return a call of several arguments, with the first in the layout that the model takes."""
        if call.args:
            return Call((self._fitted_among_others(call.args[0]), *call.args[1:]), call.kwargs)
        kwargs = dict(call.kwargs)
        first = next(iter(self._signature.names), "")
        if first in kwargs:
            kwargs[first] = self._fitted_among_others(kwargs[first])
        return Call((), kwargs)

    def _fitted_among_others(self, x: Any) -> Any:
        """Return the first of several arguments, converted without trying the model on it."""
        if not _is_dense(x):
            return x
        conversion = fit_layout(x[:TRIAL_ROWS], self._model, alone=False)
        self.notes += conversion.notes
        return conversion.apply(x)


def _without_columns(x: Tensor, labels: list[int]) -> Conversion:
    """Return the conversion that drops these columns of `x`."""
    if not labels:
        return Conversion()
    kept = [at for at in range(x.shape[1]) if at not in labels]
    note = f"label column {', '.join(str(at + 1) for at in labels)} left out"
    return Conversion(lambda x: x[:, kept], (note,))


def _lone_tensor(call: Call) -> Tensor | None:
    """Return the call's only argument, if that is a tensor given by position."""
    if len(call.args) == 1 and not call.kwargs and isinstance(call.args[0], Tensor):
        return call.args[0]
    return None


def _holds_containers(call: Call) -> bool:
    """Return whether a call without tensors may still hold inputs, such as lists of words."""
    return len(call.kwargs) > 1 or any(isinstance(it, list | tuple | dict) for it in call.args)


def _is_dense(x: Any) -> bool:
    return isinstance(x, Tensor) and x.ndim > 0 and x.layout is torch.strided
