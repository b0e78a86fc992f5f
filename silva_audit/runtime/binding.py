"""Turns a batch into a call of `forward` and its labels, for `audit()` and the command alike.

A tuple gives positional arguments, and a dict gives keywords. A lone key that `forward` does not
name becomes its first argument. A graph object gives its `x`, `edge_index`, `edge_attr` and `batch`
if `forward` takes `edge_index`, and is otherwise passed whole. A key that `forward` does not take,
or an argument that it needs and does not get, is an error that names it.

These parts of a batch are taken as labels, and are not fed in:

- A key named `y`, `label`, `labels`, `target` or `targets`, unless `forward` names it. Capitals and
  punctuation do not count.
- A key with a name that often means labels, such as `class`, `species` or `y_true`. It is fed in
  all the same if no other key can be the input, or if `forward` looks it up in its `**kwargs`.
- A last item for which `forward` has no argument.
- In a stream of batches, a last item with one value a row that would land in an optional argument.
  Use dicts to feed such a value in.
"""

import inspect
import sys
from collections.abc import Callable, Iterable, Mapping, Sized
from dataclasses import dataclass, replace
from inspect import Parameter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..errors import AuditError
from .call import GRAPH_FIELDS, Call
from .labels import Labels, as_labels
from .quoting import quoted, quoted_list

# The names of labels, without capitals or punctuation. Those after the first five can name an
# input too, as in {"digit": images, "label": y}.
_SURE_LABELS = ("y", "label", "labels", "target", "targets")
_LIKELY_LABELS = """
    ys class classes category species variety diagnosis outcome response digit quality
    groundtruth gt ytrue classid classlabel classname labelid targetid
"""
LABEL_NAMES = frozenset([*_SURE_LABELS, *_LIKELY_LABELS.split()])

# Optional arguments that do take one value a row, as labels would be, and those that never do.
_PER_ROW_ARGUMENTS = frozenset({"batch", "lengths", "t", "time", "timesteps"})
_NEVER_PER_ROW = frozenset({"edge_index", "z0"})


@dataclass(frozen=True)
class Signature:
    """What a model's `forward` takes.

    Attributes:
        names: every parameter but `*args` and `**kwargs`, in order.
        positional: those of them that can be given by position.
        defaults: the default value of each one that has one.
        takes_args, takes_kwargs: whether it has `*args`, and `**kwargs`.
        literals: the strings in its code, such as the keys that it looks up in `**kwargs`.
        exact: whether a call that does not fit must fail. A decorator, a hook or a module's own
            `__call__` may change the arguments on their way to `forward`.
    """

    names: tuple[str, ...]
    positional: tuple[str, ...]
    defaults: Mapping[str, Any]
    takes_args: bool
    takes_kwargs: bool
    literals: frozenset[str]
    exact: bool

    @property
    def required(self) -> list[str]:
        """Return the parameters that have no default."""
        return [name for name in self.names if name not in self.defaults]

    @property
    def first(self) -> str | None:
        """Return the name of the first parameter, if it can be given by position."""
        return self.positional[0] if self.positional else None

    def by_name(self, call: Call) -> dict[str, Any]:
        """Return the call's arguments by parameter, without those that go to `*args`."""
        return {**dict(zip(self.positional, call.args, strict=False)), **call.kwargs}


def forward_of(model: Callable[..., Any]) -> Callable[..., Any]:
    """Return a module's `forward`, looking through `torch.compile`, or a function itself."""
    inner = getattr(model, "_orig_mod", model)
    return inner.forward if isinstance(inner, nn.Module) else model


def signature_of(model: Callable[..., Any]) -> Signature:
    """Return what a module, its `forward` or a plain function takes."""
    forward = forward_of(model)
    try:
        parameters = list(inspect.signature(forward).parameters.values())
    except ValueError:  # Native code and TorchScript show no signature, so anything may fit.
        return Signature((), (), {}, True, True, frozenset(), exact=False)
    kinds = {parameter.kind for parameter in parameters}
    variadic = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    named = [parameter for parameter in parameters if parameter.kind not in variadic]
    code = getattr(inspect.unwrap(forward), "__code__", None)
    return Signature(
        names=tuple(p.name for p in named),
        positional=tuple(p.name for p in named if p.kind is not Parameter.KEYWORD_ONLY),
        defaults={p.name: p.default for p in named if p.default is not p.empty},
        takes_args=Parameter.VAR_POSITIONAL in kinds,
        takes_kwargs=Parameter.VAR_KEYWORD in kinds,
        literals=frozenset(it for it in getattr(code, "co_consts", ()) if isinstance(it, str)),
        exact=not _is_intercepted(forward),
    )


def _is_intercepted(forward: Callable[..., Any]) -> bool:
    """Return whether other code gets a call's arguments before `forward` does."""
    if hasattr(forward, "__wrapped__"):
        return True
    module = getattr(forward, "__self__", None)
    if not isinstance(module, nn.Module):
        return False
    return bool(module._forward_pre_hooks) or type(module).__call__ is not nn.Module.__call__


@dataclass(frozen=True)
class BoundBatch:
    """A batch as a call, with the labels that were set aside and what the report says of them.

    `labels` holds each label as it was given, under its key or its position in the batch.
    """

    call: Call
    labels: Mapping[Any, Any]
    notes: tuple[str, ...]


class UnfitBatch(AuditError):
    """A batch that cannot be a call of `forward`. `fault` is worded to follow a file's name too."""

    def __init__(self, fault: str) -> None:
        super().__init__(fault)
        self.fault = fault

    def __str__(self) -> str:
        return f"the batch {self.fault}"


class SurplusInput(UnfitBatch):
    """A batch with a part that is no input. `fault` ends with the advice to leave that out."""


def bind(batch: Any, signature: Signature, *, streamed: bool = False) -> BoundBatch:
    """Return the call of `forward` that a batch stands for, and the labels set aside from it.

    Args:
        batch: a tensor, an array or a DataFrame (one argument), a tuple or list (positional
            arguments), a mapping (keywords), a graph object, or a finished `Call`.
        signature: what `forward` takes.
        streamed: whether the batch is one of many. A loader's batches end with labels as a rule,
            while a tuple given by hand holds arguments.

    Raises:
        UnfitBatch: if the call is sure to fail, or an array holds no numbers.
    """
    if isinstance(batch, Call):
        return BoundBatch(batch, {}, ())
    labels: dict[Any, Any] = {}
    notes: list[str] = []
    if is_table(batch):
        call = Call((batch.to_numpy(),))
    elif is_graph(batch) and "edge_index" in signature.names and signature.names[0] != "data":
        call = _graph_call(batch, signature)
    elif isinstance(batch, Mapping):
        labels = {key: batch[key] for key in label_keys(batch, signature)}
        notes = [label_note(quoted(key)) for key in labels]
        call = _keyword_call({key: batch[key] for key in batch if key not in labels}, signature)
    elif isinstance(batch, tuple | list):
        call = Call(tuple(batch))
        if _ends_with_labels(call.args, signature, streamed):
            call, labels = Call(call.args[:-1]), {len(batch) - 1: batch[-1]}
            notes = [label_note("the last item of each batch")]
    else:
        call = Call((batch,))
    if signature.exact:
        _check_fit(call, signature, bool(labels))
    arguments = (call.args, dict(call.kwargs))
    converted = tree_map_only(np.ndarray, lambda array: as_tensor(array).contiguous(), arguments)
    args, kwargs = converted
    return BoundBatch(
        Call(args, kwargs, _labels_in(batch, labels, signature)), labels, tuple(notes)
    )


def _labels_in(batch: Any, aside: Mapping[Any, Any], signature: Signature) -> Labels | None:
    """Return the labels to score on: those set aside, a graph's `y`, or those for a loss."""
    if is_graph(batch):
        return as_labels(getattr(batch, "y", None), "the graph's y")
    if not isinstance(batch, Mapping):
        return as_labels(batch[-1], "the last item") if aside else None
    if aside or "labels" not in signature.defaults:
        return likeliest_labels(aside)
    # transformers' models take their labels too, to return a loss.
    labels, tokens = as_labels(batch.get("labels"), "the key 'labels'"), batch.get("input_ids")
    if labels is None or not isinstance(tokens, Tensor) or tokens.shape != labels.values.shape:
        return labels
    values = labels.values.to(tokens.device)
    if not ((values == tokens) | (values < 0)).all():
        return labels
    # A causal model is given its inputs as labels, and each position predicts the next token.
    return replace(labels, values=nn.functional.pad(values[..., 1:], (0, 1), value=-1))


def likeliest_labels(by_key: Mapping[Any, Any]) -> Labels | None:
    """Return the labels under the key that is most surely named like labels, if there are any."""
    for key in sorted(by_key, key=lambda key: (_plain(key) not in _SURE_LABELS, not is_label(key))):
        if (labels := as_labels(by_key[key], f"the key {quoted(key)}")) is not None:
            return labels
    return None


def is_label(name: object) -> bool:
    """Return whether a key or a column has the name of a label, however it is spelt."""
    return _plain(name) in LABEL_NAMES


def _plain(name: object) -> str:
    return "".join(filter(str.isalnum, str(name).casefold()))


def label_keys(keys: Iterable[Any], signature: Signature) -> list[Any]:
    """Return the keys that hold labels: those named like labels that `forward` does not name."""
    every = list(keys)
    unnamed = [key for key in every if is_label(key) and key not in signature.names]
    sure = [key for key in unnamed if _plain(key) in _SURE_LABELS]
    if len(unnamed) == len(every):
        return sure  # One of the others has to be the input.
    if signature.takes_kwargs:
        return [key for key in unnamed if key in sure or key not in signature.literals]
    return unnamed


def label_note(part: str) -> str:
    """Return the report's note that this part of a batch was set aside."""
    return f"{part} was taken as the label and not fed in"


def _graph_call(graph: Any, signature: Signature) -> Call:
    """Return the call on a graph's `x`, and on those of its other fields that `forward` names."""
    fields = {name: getattr(graph, name, None) for name in GRAPH_FIELDS if name in signature.names}
    kwargs = {name: value for name, value in fields.items() if value is not None}
    if not signature.positional:
        return Call((), kwargs)
    kwargs.pop("x", None)
    return Call((graph.x,), kwargs)


def _keyword_call(kwargs: dict[str, Any], signature: Signature) -> Call:
    """Return the call with these keywords. A lone one is the first argument, whatever its key."""
    if len(kwargs) != 1:
        return Call((), kwargs)
    ((key, value),) = kwargs.items()
    if key in signature.names:
        by_position = key == signature.first
    elif signature.positional:
        by_position = True
    else:  # A wrapper hands its **kwargs on, and the key may mean something there.
        by_position = signature.takes_args and not signature.takes_kwargs
    return Call((value,)) if by_position else Call((), kwargs)


def _ends_with_labels(items: tuple[Any, ...], signature: Signature, streamed: bool) -> bool:
    """Return whether the last item is the y of (x, y), for which `forward` has no use."""
    if len(items) < 2 or signature.takes_args:
        return False
    if len(items) > len(signature.positional):
        return len(items) == len(signature.positional) + 1
    name, first, last = signature.positional[len(items) - 1], items[0], items[-1]
    if name in signature.required or not isinstance(last, Tensor | np.ndarray):
        return False
    if isinstance(last, np.ndarray):
        if not holds_numbers(last):
            return True
        last = as_tensor(last)
    if name == "edge_index" and last.is_floating_point():
        return True
    if name in _PER_ROW_ARGUMENTS:
        return False
    if not streamed and signature.defaults[name] is None and name not in _NEVER_PER_ROW:
        return False
    if last.ndim == 0 or not isinstance(first, Sized) or getattr(first, "ndim", None) == 0:
        return False
    return last.numel() == len(last) == len(first)


def _check_fit(call: Call, signature: Signature, labelled: bool) -> None:
    """Refuse a call with arguments that `forward` does not take, or without some that it needs."""
    takes = f"forward takes {quoted_list(signature.names) or 'nothing by name'}"
    if len(call.args) > len(signature.positional) and not signature.takes_args:
        raise UnfitBatch(
            f"holds {len(call.args):,} item(s), but {takes}; give keyword-only arguments in a "
            "dict, and join samples into one tensor with torch.stack or torch.cat"
        )
    unknown = [key for key in call.kwargs if key not in signature.names]
    if unknown and not signature.takes_kwargs:
        raise SurplusInput(
            f"has the key(s) {quoted_list(unknown)}, but {takes}; rename them, or leave them out"
        )
    given = signature.by_name(call)
    absent = [name for name in signature.required if name not in given]
    if absent and given:
        raise UnfitBatch(
            f"lacks {quoted_list(absent)}, which forward needs; it has {quoted_list(given)}"
        )
    if absent:
        raise UnfitBatch(f"holds no inputs{' but labels' if labelled else ''}; {takes}")


def holds_numbers(array: np.ndarray[Any, Any]) -> bool:
    """Return whether an array is of booleans, integers, floats or complex numbers."""
    return array.dtype.kind in "biufc"


def as_tensor(array: np.ndarray[Any, Any]) -> Tensor:
    """Return the array as a tensor, which shares its memory where torch can."""
    if not holds_numbers(array):
        raise SurplusInput(
            f"holds an array of {array.dtype}, not of numbers; inputs must be numbers, so convert "
            "it, or leave it out"
        )
    forwards = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    if not (array.dtype.isnative and forwards):
        array = array.astype(array.dtype.newbyteorder("="))
    return torch.from_numpy(array)


def is_graph(value: Any) -> bool:
    """Return whether this is a graph object, such as PyTorch Geometric's `Data`."""
    return hasattr(value, "edge_index") and hasattr(value, "x")


def is_table(value: Any) -> bool:
    """Return whether this is a DataFrame, without paying for the import of pandas."""
    return "pandas" in sys.modules and isinstance(value, sys.modules["pandas"].DataFrame)
