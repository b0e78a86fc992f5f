"""tanh and the Linear map on large float32 tensors, by the oneDNN library that torch ships with.

torch's own route to both is MKL, which on AMD processors takes 6 and 2 times as long. The values
are the same to rounding. `torch.backends.mkldnn.enabled = False` turns these kernels off.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor
from torch.nn import functional
from torch.nn.grad import conv2d_weight
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from . import tolerances

_HAS_ONEDNN: bool = torch.backends.mkldnn.is_available()
# It changes no value of a 1 x 1 convolution, which torch would otherwise hand back to MKL.
_DILATION = 2


def tanh(x: Tensor) -> Tensor:
    """Return tanh(x)."""
    if x.numel() < tolerances.LEAST_ONEDNN_TANH or x.ndim != 2 or not _suits_onednn(x):
        return torch.tanh(x)
    if not (x.requires_grad and torch.is_grad_enabled()):
        return _onednn_tanh(x)
    result: Tensor = _Tanh.apply(x)  # type: ignore[no-untyped-call]
    return result


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return x W^T + b, as `torch.nn.functional.linear` does."""
    is_large = x.numel() * weight.shape[0] >= tolerances.LEAST_ONEDNN_PRODUCT
    fits = is_large and x.ndim == 2 and x.shape[1] == weight.shape[1]
    if not fits or not _suits_onednn(x, weight, bias):
        return functional.linear(x, weight, bias)
    rows, recording = len(x), torch.is_grad_enabled()
    if recording and not _suits_convolution(rows, *weight.shape):
        return functional.linear(x, weight, bias)
    x = _padded(x)
    product: Tensor
    if recording:
        # oneDNN's Linear has no derivative, but a 1 x 1 convolution over the rows is the same map.
        kernel = weight[:, :, None, None]
        image = functional.conv2d(_as_images(x, len(x)), kernel, bias, dilation=_DILATION)
        product = image.permute(0, 2, 3, 1).reshape(len(x), -1).contiguous()
    else:
        # The kernel misreads a bias that has gaps in memory.
        weight, bias = weight.contiguous(), None if bias is None else bias.contiguous()
        product = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return product[:rows] if len(x) > rows else product


def row_spacing(rows: int) -> int:
    """Return the gap between the numbers of rows, near this one, that need no padding."""
    return 1 << max(0, rows.bit_length() - tolerances.ROW_COUNT_BITS)


def summed_outer_products(left: Tensor, right: Tensor) -> Tensor:
    """Return left^T right, for two matrices with the same rows: the gradient of a Linear's W."""
    shape = left.shape[1], right.shape[1]
    if not _suits_convolution(left.shape[0], *shape) or not _suits_onednn(left, right):
        return left.T.mm(right)
    line = tolerances.CONVOLVED_LINE
    end = len(left) - len(left) % line
    outputs, inputs = (_as_images(each[:end], line) for each in (left, right))
    weight: Tensor = conv2d_weight(inputs, (*shape, 1, 1), outputs, dilation=_DILATION)
    return weight.reshape(shape).addmm(left[end:].T, right[end:])


def are_plain(tensors: Sequence[Tensor], dtype: torch.dtype) -> bool:
    """Return whether these are ordinary CPU tensors of `dtype`, whose operations nothing follows.

    Autocast, a tracer, a transform or a counter of operations knows only torch's usual calls. A
    checkpoint must save the same tensors twice, though one of those may follow only one pass.
    """
    if torch.compiler.is_compiling():
        return False
    for tensor in tensors:
        is_dense = tensor.layout == torch.strided and not is_legacy_batchedtensor(tensor)
        if tensor.dtype != dtype or not tensor.is_cpu or not is_dense:
            return False
    return not (
        torch.overrides.has_torch_function(tensors)
        or is_in_torch_dispatch_mode()
        or torch.is_autocast_enabled("cpu")
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or (torch.is_grad_enabled() and _has_saved_tensors_hooks())
    )


def _has_saved_tensors_hooks() -> bool:
    """Return whether autograd hands what it saves to hooks, as a checkpoint has it do."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("a check for hooks"):
            return False
    except RuntimeError:
        return True


def _suits_onednn(*tensors: Tensor | None) -> bool:
    given = [tensor for tensor in tensors if tensor is not None]
    return are_plain(given, torch.float32) and _HAS_ONEDNN and bool(torch.backends.mkldnn.enabled)


def _suits_convolution(rows: int, outputs: int, inputs: int) -> bool:
    """Return whether a Linear map of this size is quicker as a convolution."""
    is_tall = rows >= tolerances.LEAST_CONVOLVED_ROWS * max(outputs, inputs)
    return is_tall and rows * outputs * inputs >= tolerances.LEAST_CONVOLVED_PRODUCT


def _as_images(rows: Tensor, line: int) -> Tensor:
    """Return a view of a matrix as images of one `line` of pixels, a channel for each column."""
    return rows.view(-1, 1, line, rows.shape[1]).permute(0, 3, 1, 2)


def _padded(x: Tensor) -> Tensor:
    """Return the matrix with rows of zeros below it, up to a multiple of its `row_spacing`."""
    padding = -len(x) % row_spacing(len(x))
    return torch.cat([x, x.new_zeros(padding, x.shape[1])]) if padding else x


def _onednn_tanh(x: Tensor) -> Tensor:
    # A slice would be a view, which autograd forbids the caller of a Function to change in place.
    return _padded(x).to_mkldnn().tanh_().to_dense().resize_(x.shape)


class _Tanh(torch.autograd.Function):
    """oneDNN's tanh with torch's derivative, which can be differentiated in turn."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        y = _onednn_tanh(x)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return torch.ops.aten.tanh_backward(grad, *ctx.saved_tensors)
