"""Gives data the number type and the axes that a model's first layer takes.

Whole numbers become floats, unless the model embeds them. Images, and uint8 or uint16 arrays of
three or more axes, are scaled from 0 to 1. Images get their channels first, become gray or RGB, or
are flattened, as the model needs. Where the first layer's width does not settle the layout, the
model is called on two samples.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..runtime.quoting import quoted
from .files import FileFault

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_WEIGHTED = (nn.Linear, *_CONVOLUTIONS, *_EMBEDDINGS)
_CHANNELS = (1, 3, 4)  # Gray, RGB and RGBA.


@dataclass(frozen=True)
class Conversion:
    """One way to hand data to a model. Each note names a step of `apply`."""

    apply: Callable[[Tensor], Tensor] = lambda x: x
    notes: tuple[str, ...] = ()

    def then(self, step: Callable[[Tensor], Tensor], note: str) -> "Conversion":
        """Return this conversion followed by one more step."""
        return Conversion(lambda x: step(self.apply(x)), (*self.notes, note))


class Misfit(FileFault):
    """The model refused the data, at a layer of another width."""


def first_layer(model: nn.Module) -> nn.Module | None:
    """Return the first layer with weights that the model registered, if it has one.

    That is a guess at its input layer: the order of registration need not be that of the calls.
    """
    return next((layer for layer in model.modules() if isinstance(layer, _WEIGHTED)), None)


def _takes(layer: nn.Module | None, x: Tensor) -> bool:
    """Return whether `x` has the number type and the width or channels that `layer` takes."""
    if isinstance(layer, _EMBEDDINGS):
        return not x.is_floating_point()
    if not (x.is_floating_point() or x.is_complex()):
        return False
    if isinstance(layer, _CONVOLUTIONS):
        return x.ndim == len(layer.kernel_size) + 2 and x.shape[1] == layer.in_channels
    return isinstance(layer, nn.Linear) and x.shape[-1:] == (layer.in_features,)


def _candidates(x: Tensor, layer: nn.Module | None, start: Conversion) -> list[Conversion]:
    """Return the conversions of `x`, which `start` made, that are worth trying, likeliest first."""
    ids = [start.then(Tensor.long, "read as ids")]
    if x.is_floating_point() or x.is_complex():
        base, ids = start, []
    elif x.dtype in (torch.uint8, torch.uint16) and x.ndim > 2:
        top = torch.iinfo(x.dtype).max
        base = start.then(lambda x: x.float() / top, f"pixels divided by {top}")
    else:
        base = start.then(Tensor.double, "whole numbers read as floats")

    # A vector of numbers is one feature a sample, though a Linear would take it as one sample.
    shapes = [] if x.ndim == 1 and isinstance(layer, nn.Linear) else [base]
    if x.ndim == 4 and x.shape[3] in _CHANNELS and x.shape[1] not in _CHANNELS:
        shapes.append(base.then(lambda x: x.movedim(3, 1).contiguous(), "channels moved first"))
    if x.ndim > 2:
        shapes.append(shapes[-1].then(lambda x: x.flatten(1), "each sample flattened"))
    if x.ndim < 4:
        shapes.append(base.then(lambda x: x.unsqueeze(1), "a channel axis added"))
    return ids + shapes if isinstance(layer, _EMBEDDINGS) else shapes + ids


def fit_layout(
    sample: Tensor, model: nn.Module, *, alone: bool = True, start: Conversion | None = None
) -> Conversion:
    """Return the conversion that gives data the layout that `model` takes.

    Rows of the first Linear's width settle most cases. Otherwise the model is tried on the sample,
    since it may reshape or extend its input before that layer. A failure that is not about a width
    is left for the audit to report.

    Args:
        sample: the first rows of the data, of shape (rows, ...).
        model: is left as it was.
        alone: whether the data is the model's only argument. If not, it cannot be tried.
        start: steps to take first, such as dropping a column of labels.

    Raises:
        Misfit: if the model refuses the data at a layer of another width.
    """
    start, layer = start or Conversion(), first_layer(model)
    x = start.apply(sample)
    candidates = _candidates(x, layer, start)
    if not alone:
        return next((it for it in candidates if _takes(layer, it.apply(sample))), start)
    if isinstance(layer, nn.Linear) and _takes(layer, candidates[0].apply(sample)):
        return candidates[0]
    refusals = []
    for candidate in candidates:
        if (refusal := _refusal(model, candidate.apply(sample))) is None:
            return candidate
        refusals.append(refusal)
    if refusals[0]:
        shape = tuple(x.shape[1:])
        has = f"{math.prod(shape)} feature(s) a row" if x.ndim < 3 else f"samples of shape {shape}"
        raise Misfit(f"has {has}, but {refusals[0]}")
    return candidates[0]


def _refusal(model: nn.Module, x: Tensor) -> str | None:
    """Return `None` if `model` runs on `x`, else the width it wanted, or "" for another fault."""
    wanted = ""
    names = {layer: name for name, layer in model.named_modules()}

    def note_width(layer: nn.Module, arguments: tuple[object, ...]) -> None:
        nonlocal wanted
        wanted = ""
        given = arguments[0] if arguments else None
        if not isinstance(given, Tensor) or not given.is_floating_point() or _takes(layer, given):
            return
        if isinstance(layer, nn.Linear):
            wanted = f"takes {layer.in_features}"
            if given.shape[-1] != x.shape[-1]:
                wanted += f" and would get {given.shape[-1]}"
        elif isinstance(layer, _CONVOLUTIONS):
            axes = ", ".join(["depth", "height", "width"][-len(layer.kernel_size) :])
            wanted = f"takes samples of shape ({layer.in_channels}, {axes})"
        else:
            wanted = "takes whole numbers"
        wanted = f"the model's layer {quoted(names[layer] or type(layer).__name__)} {wanted}"

    dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)
    # A model may cache a mask or a state of the sample's size.
    kept = [(vars(layer), dict(vars(layer))) for layer in names]
    kept += [(layer._buffers, dict(layer._buffers)) for layer in names]
    layers = [layer for layer in names if isinstance(layer, _WEIGHTED)]
    hooks = [layer.register_forward_pre_hook(note_width) for layer in layers]
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            model.eval()(x.to(dtype, copy=True) if x.is_floating_point() else x.clone())
    except Exception:
        return wanted
    finally:
        for hook in hooks:
            hook.remove()
        for table, before in kept:
            table.clear()
            table.update(before)
    return None
