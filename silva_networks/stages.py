"""The plain maps that transitions are mostly made of, each with its derivative written out.

Every stage maps a matrix to a matrix. Autograd can follow its call as usual. `record` and `pull`
let a solve do without autograd, as `solvers.unrolled` does.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from . import kernels

aten = torch.ops.aten


class Stage(ABC):
    """A map y = stage(x), whose only other inputs are its `parameters`."""

    parameters: Sequence[Tensor] = ()
    width: int | None = None
    """The columns of y, if they may differ from those of x."""

    @abstractmethod
    def __call__(self, x: Tensor) -> Tensor:
        """Return y."""

    def record(self, x: Tensor, tape: list[Tensor]) -> Tensor:
        """Return y, and append to `tape` what `pull` will need."""
        return self(x)

    @abstractmethod
    def pull(self, grad: Tensor, tape: list[Tensor], kept: list[Tensor]) -> Tensor:
        """Return the gradient of x, given that of y, and take off `tape` what `record` put there.

        `kept` starts empty, and is this stage's own over all the steps of one backward pass.
        """

    def gradients(self, kept: list[Tensor]) -> list[Tensor]:
        """Return the gradient of each parameter, from what `pull` has kept."""
        return kept

    def with_parameters(self, parameters: Sequence[Tensor]) -> Self:
        """Return the same stage with other parameters."""
        other = copy(self)
        other.parameters = parameters
        return other


def add_to(sums: list[Tensor], terms: Sequence[Tensor]) -> None:
    """Add each term to its sum, in place. The first terms become the sums."""
    if not sums:
        sums.extend(terms)
        return
    for total, term in zip(sums, terms, strict=True):
        total.add_(term)


class Elementwise(Stage):
    """An activation, whose `derivative(grad, saved)` reads its output or else its input."""

    def __init__(
        self,
        function: Callable[[Tensor], Tensor],
        derivative: Callable[[Tensor, Tensor], Tensor],
        *,
        reads_output: bool,
    ) -> None:
        self._function, self._derivative, self._reads_output = function, derivative, reads_output

    def __call__(self, x: Tensor) -> Tensor:
        return self._function(x)

    def record(self, x: Tensor, tape: list[Tensor]) -> Tensor:
        y = self._function(x)
        tape.append(y if self._reads_output else x)
        return y

    def pull(self, grad: Tensor, tape: list[Tensor], kept: list[Tensor]) -> Tensor:
        return self._derivative(grad, tape.pop())


SMALL_TANH = Elementwise(torch.tanh, aten.tanh_backward.default, reads_output=True)
LARGE_TANH = Elementwise(kernels.tanh, aten.tanh_backward.default, reads_output=True)
SIGMOID = Elementwise(torch.sigmoid, aten.sigmoid_backward.default, reads_output=True)
RELU = Elementwise(
    torch.relu, partial(aten.threshold_backward.default, threshold=0), reads_output=True
)
SILU = Elementwise(functional.silu, aten.silu_backward.default, reads_output=False)
GELU = Elementwise(functional.gelu, aten.gelu_backward.default, reads_output=False)


class Linear(Stage):
    """x W^T + b, for the parameters W and, if there is one, b."""

    def __init__(self, module: nn.Linear) -> None:
        weight, bias = module.weight, module.bias
        self.parameters = (weight,) if bias is None else (weight, bias)
        self.width = weight.shape[0]
        # `pull` needs the values that were used, even if the parameter's `.data` is replaced.
        self._weight = weight.detach()

    def __call__(self, x: Tensor) -> Tensor:
        return kernels.linear(x, *self.parameters)

    def record(self, x: Tensor, tape: list[Tensor]) -> Tensor:
        tape.append(x)
        return self(x)

    def pull(self, grad: Tensor, tape: list[Tensor], kept: list[Tensor]) -> Tensor:
        add_to(kept, self._gradients_of(grad, tape.pop()))
        return kernels.linear(grad, self._weight.T)

    def _gradients_of(self, grad: Tensor, x: Tensor) -> list[Tensor]:
        """Return the parameters' gradients, given that of y and the x of one call."""
        to_weight = kernels.summed_outer_products(grad, x)
        return [to_weight] if len(self.parameters) == 1 else [to_weight, grad.sum(0)]


class SmallLinear(Linear):
    """A Linear on so small a state that calls cost more than their arithmetic.

    Its weight is transposed once, and its gradient over all the steps is one product.
    """

    def __init__(self, module: nn.Linear) -> None:
        super().__init__(module)
        self._transposed = self.parameters[0].T

    def __call__(self, x: Tensor) -> Tensor:
        # An earlier stage of the outer map may have given x more axes.
        if x.ndim != 2:
            return functional.linear(x, *self.parameters)
        if len(self.parameters) == 1:
            return x.mm(self._transposed)
        return torch.addmm(self.parameters[1], x, self._transposed)

    def pull(self, grad: Tensor, tape: list[Tensor], kept: list[Tensor]) -> Tensor:
        kept += (grad, tape.pop())
        return grad.mm(self._weight)

    def gradients(self, kept: list[Tensor]) -> list[Tensor]:
        return self._gradients_of(torch.cat(kept[::2]), torch.cat(kept[1::2]))

    def with_parameters(self, parameters: Sequence[Tensor]) -> Self:
        other = super().with_parameters(parameters)
        other._transposed = parameters[0].T
        return other


class LayerNorm(Stage):
    """A LayerNorm that has both a weight and a bias."""

    def __init__(self, module: nn.LayerNorm) -> None:
        self.parameters = module.weight, module.bias
        self._shape, self._eps = module.normalized_shape, module.eps

    def __call__(self, x: Tensor) -> Tensor:
        weight, bias = self.parameters
        return torch.layer_norm(x, self._shape, weight, bias, self._eps)

    def record(self, x: Tensor, tape: list[Tensor]) -> Tensor:
        weight, bias = self.parameters
        y, mean, inverse_deviation = torch.native_layer_norm(
            x, self._shape, weight, bias, self._eps
        )
        tape += (inverse_deviation, mean, x)
        return y

    def pull(self, grad: Tensor, tape: list[Tensor], kept: list[Tensor]) -> Tensor:
        x, mean, inverse_deviation = tape.pop(), tape.pop(), tape.pop()
        grads: tuple[Tensor, ...] = aten.native_layer_norm_backward.default(
            grad, x, self._shape, mean, inverse_deviation, *self.parameters, [True] * 3
        )
        add_to(kept, grads[1:])
        return grads[0]
