"""Local stability of a fixed point: spectral radii and the Jacobian's norm."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .field import Map
from .jacobian import Jacobian, call_with_graph, plain_attention
from .krylov import MEMORY, Gauge, extents
from .krylov.tolerances import DEFAULT_RTOL
from .precision import without_autocast
from .samples import Leading


@dataclass(frozen=True)
class Spectrum:
    """Each sample's damped spectral radius, rho((1 - alpha) I + alpha J), with its error bar.

    The tensors have the shape of the state's batch axes, or (1,) if it has none.

    Attributes:
        radius: The radius, or NaN for a sample whose Jacobian is not finite.
        error: How far the true radius may lie on either side, rounding included.
        converged: Whether that error is within the `rtol` that was asked for.
        products: The Jacobian products spent. Each serves the whole batch.
    """

    radius: Tensor
    error: Tensor
    converged: Tensor
    products: int


def spectrum(
    f: Map,
    z: Tensor,
    alpha: float = 1.0,
    batch_dims: int | None = None,
    rtol: float = DEFAULT_RTOL,
    *,
    memory: int = MEMORY,
    seed: int = 0,
) -> Spectrum:
    """Return each sample's damped spectral radius at z, with an error bar.

    Damped iteration is stable at a fixed point if rho((1 - alpha) I + alpha J) < 1, for J = df/dz.
    J is formed only for small samples; `krylov.extents` has the methods. The global random state
    is left alone.

    Args:
        f: The transition.
        z: The state, usually a fixed point of f.
        alpha: The damping, in (0, 1].
        batch_dims: How many leading axes of z index samples: by default one, or none for a
            vector. If the samples turn out to interact, each gets the radius of the whole state.
        rtol: The relative error to reach. A bar that straddles 1 is refined further.
        memory: About how many bytes the work may take.
        seed: The seed of the search's random start.
    """
    if not (0 < alpha <= 1 and rtol > 0):
        raise ValueError(f"alpha must be in (0, 1] and rtol positive, not {alpha} and {rtol}")
    if batch_dims is None:
        batch_dims = 1 if z.ndim > 1 else 0
    samples = Leading(z.shape, batch_dims)
    with torch.inference_mode(False):
        jacobian = Jacobian(f, z)
        with without_autocast(z):
            measured = extents(
                jacobian.product,
                jacobian.z,
                samples if jacobian.separates(samples) else Leading(z.shape, 0),
                [Gauge(alpha, rtol)],
                precision=jacobian.precision,
                memory=memory,
                seed=seed,
            )
    shape = z.shape[:batch_dims] if batch_dims else (1,)
    radius, error, converged = (
        part[0].expand(samples.count).reshape(shape)
        for part in (measured.value, measured.error, measured.converged)
    )
    work = torch.promote_types(z.dtype, torch.float32)
    radius, error = radius.to(work).to(z.device), error.to(work).to(z.device)
    return Spectrum(radius, error, converged.to(z.device), jacobian.products)


def damped_spectral_radius(
    f: Map,
    z_star: Tensor,
    alpha: float = 1.0,
    *,
    batch_dims: int | None = None,
    iters: int | None = None,
) -> float:
    """Return the largest of `spectrum`'s radii at `z_star`.

    `iters` is unused: the search stops on its error bar.
    """
    return spectrum(f, z_star, alpha, batch_dims).radius.max().item()


def rademacher(like: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """Return independent random signs, with the shape, dtype and device of `like`."""
    device = like.device if generator is None else generator.device
    bits = torch.randint(2, like.shape, generator=generator, device=device, dtype=torch.int8)
    return bits.mul_(2).sub_(1).to(like)


def hutchinson_jacobian_norm(f: Map, z: Tensor, samples: int = 8, squared: bool = True) -> Tensor:
    """Return an estimate of the squared Frobenius norm of J = df/dz, over the whole state.

        |J|_F^2 = E |J^T v|^2,  for v of independent random signs

    The result is a scalar, differentiable in the parameters of f, so it serves as a training
    penalty. See Hutchinson, "A Stochastic Estimator of the Trace of the Influence Matrix for
    Laplacian Smoothing Splines", 1989, and Bai, Koltun and Kolter, "Stabilizing Equilibrium Models
    by Jacobian Regularization", 2021.

    Args:
        f: The transition.
        z: The state. No gradient reaches it.
        samples: How many vectors v to average over. They come from the global random state.
        squared: False gives the square root of the estimate.
    """
    if samples < 1:
        raise ValueError(f"samples must be 1 or more, not {samples}")
    differentiable = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.enable_grad(), plain_attention():
        fz, leaf = call_with_graph(f, z)
        total = leaf.new_zeros((), dtype=torch.promote_types(z.dtype, torch.float32))
        for _ in range(samples if fz.requires_grad else 0):
            (row,) = torch.autograd.grad(
                fz,
                leaf,
                rademacher(fz),
                retain_graph=True,
                create_graph=differentiable,
                materialize_grads=True,
            )
            total = total + row.to(total.dtype).square().sum()
    mean = total / samples
    return mean if squared else mean.sqrt()
