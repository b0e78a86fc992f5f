"""Local stability of a fixed point: spectral radii and the Jacobian's norm."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .field import Map
from .jacobian import Jacobian, plain_attention, recorded
from .krylov import MEMORY, Gauge, extents
from .samples import Leading


@dataclass(frozen=True)
class Spectrum:
    """rho((1 - alpha) I + alpha J) for each sample, its error bar, and whether that met `rtol`.

    A sample whose Jacobian is not finite has radius NaN. `products` counts Jacobian products,
    each of which serves the whole batch.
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
    rtol: float = 1e-3,
    *,
    memory: int = MEMORY,
    seed: int = 0,
) -> Spectrum:
    """Each sample's damped spectral radius at z, without forming J when samples are large.

    The leading `batch_dims` axes of z index samples: by default one, or none for a vector. If they
    turn out to interact, each gets the radius of the whole state. The work stays within about
    `memory` bytes, and leaves the global random state alone.
    """
    if not (0 < alpha <= 1 and rtol > 0):
        raise ValueError(f"alpha must be in (0, 1] and rtol positive, not {alpha} and {rtol}")
    batch_dims = int(z.ndim > 1) if batch_dims is None else batch_dims
    samples = Leading(z.shape, batch_dims)
    with torch.inference_mode(False):
        jacobian = Jacobian(f, z)
        found = extents(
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
        part[0].expand(samples.count).reshape(shape).to(z.device)
        for part in (found.value, found.error, found.converged)
    )
    work = torch.promote_types(z.dtype, torch.float32)
    return Spectrum(radius.to(work), error.to(work), converged, jacobian.products)


def damped_spectral_radius(
    f: Map,
    z_star: Tensor,
    alpha: float = 1.0,
    *,
    batch_dims: int | None = None,
    iters: int | None = None,
) -> float:
    """The largest of `spectrum`'s radii. `iters` is unused: the search stops on its error bar."""
    return spectrum(f, z_star, alpha, batch_dims).radius.max().item()


def rademacher(like: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """Random signs, shaped as `like`."""
    device = like.device if generator is None else generator.device
    bits = torch.randint(2, like.shape, generator=generator, device=device, dtype=torch.int8)
    return bits.mul_(2).sub_(1).to(like)


def hutchinson_jacobian_norm(f: Map, z: Tensor, samples: int = 8, squared: bool = True) -> Tensor:
    """|J|_F^2 as the mean of |J^T v|^2 over `samples` sign vectors; its root unless `squared`.

    The result is differentiable in the parameters of f, so it serves as a training penalty.
    """
    if samples < 1:
        raise ValueError(f"samples must be 1 or more, not {samples}")
    differentiable = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.enable_grad(), plain_attention():
        fz, leaf = recorded(f, z)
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
