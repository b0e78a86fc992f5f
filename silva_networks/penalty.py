"""A training penalty that makes damped iteration reach its fixed point within a budget."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .field import Map
from .packing import Packing
from .samples import Samples

# The residual that the penalty asks for by default: the limit that an audit sets by default.
DEFAULT_TARGET = 1e-3
# The last steps through which the gradient goes. Earlier ones would cost memory and add little,
# and in a chaotic iteration their gradient grows without bound.
MOST_GRADIENT_STEPS = 24


def convergence_penalty(
    f: Callable[[Any], Any],
    z0: Any,
    steps: int,
    alpha: float = 1.0,
    *,
    target: float = DEFAULT_TARGET,
    batch_dims: int | None = None,
) -> Tensor:
    """Return a scalar loss that is zero once every sample converges in `steps` damped steps.

        mean over the samples of max(0, log(r / target))^2,  r = |f(z) - z| / |f(z)|

    Here z is the state that the last of the steps z <- z + alpha (f(z) - z) starts from. The loss
    is differentiable in all that f uses, whatever solver and gradient the model has. Add it to the
    task's loss with a weight of about 0.02, and with half of the solver's budget as `steps`.

    Args:
        f: The undamped transition.
        z0: The solver's first state: a tensor, or a tuple or list of them.
        steps: How many times f is called.
        alpha: The solver's damping.
        target: The relative residual below which a sample costs nothing.
        batch_dims: How many leading axes index samples: by default one, or none for a vector.
    """
    if steps < 1 or not alpha > 0 or not target > 0:
        raise ValueError(
            f"steps, alpha and target must be positive, not {steps}, {alpha} and {target}"
        )
    packing = Packing(z0)
    if batch_dims is None:
        batch_dims = 1 if all(len(shape) > 1 for shape in packing.shapes) else 0

    def transition(z: Tensor) -> Tensor:
        return packing.pack(f(packing.unpack(z.clone())))

    _, residuals = unroll(transition, packing.pack(z0), steps, alpha, packing.leading(batch_dims))
    return excess_residual(residuals, target)


def unroll(
    f: Map, z0: Tensor, steps: int, alpha: float, samples: Samples, padding: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the state after `steps` damped steps, and the relative residuals of the last step.

    The residuals have the shape (samples,), and leave out the entries that `padding` marks. Both
    results are differentiable.
    """
    z, recording = z0, torch.is_grad_enabled()
    for step in range(steps):
        with torch.set_grad_enabled(recording and step >= steps - MOST_GRADIENT_STEPS):
            before, fz = z, f(z)
            z = fz if alpha == 1 else z + alpha * (fz - z)

    def norms(state: Tensor) -> Tensor:
        real = state if padding is None else state.masked_fill(padding, 0)
        # A root has no derivative at zero, which is where a converged residual is.
        squares = samples.dots(real, real)
        return squares.clamp(min=torch.finfo(squares.dtype).tiny).sqrt()

    return z, norms(fz - before) / norms(fz)


def excess_residual(residuals: Tensor, target: float) -> Tensor:
    """Return the mean of max(0, log(residual / target))^2, in float32."""
    return (residuals.clamp(min=target) / target).log().square().mean().float()
