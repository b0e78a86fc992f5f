"""Spectral radii of small matrices, with error bars that include rounding."""

import math

import torch
from torch import Tensor

from . import tolerances
from .arnoldi import Operator
from .gauge import Gauge


def form_matrices(operator: Operator, like: Tensor, sizes: Tensor) -> Tensor:
    """Return the transpose of each sample's matrix, (samples, width, width), a product a row."""
    count, width = like.shape
    identity = torch.eye(width, dtype=like.dtype, device=like.device)
    matrices = like.new_empty(count, width, width)
    for unit, row in zip(identity, matrices.unbind(1), strict=True):
        row.copy_(operator(unit.repeat(count, 1)))
    if (sizes < width).any():
        # Padding would add the eigenvalue 0, which damping can make the outermost. The mean of
        # the true eigenvalues lies inside their convex hull, so no gauge can prefer it.
        sizes = sizes.to(like.device)[:, None]
        diagonal = matrices.diagonal(dim1=1, dim2=2)
        padding = torch.arange(width, device=like.device) >= sizes
        diagonal.add_(padding * diagonal.sum(1, keepdim=True) / sizes)
    return matrices


def dense_extent(matrices: Tensor, gauge: Gauge, precision: float) -> tuple[Tensor, Tensor]:
    """Return the gauge's largest value over each matrix's eigenvalues, and its error.

    `matrices` is (samples, n, n), with entries of relative error `precision`. Repeated squaring
    settles most samples, and more squarings in float64 most others. An eigensolver, many times
    slower, takes the rest. Both results are (samples,), in float64 on the CPU.
    """
    value = torch.full((len(matrices),), math.nan, dtype=torch.float64, device="cpu")
    error = value.clone()
    if gauge.alpha is not None:
        value, error = _by_squaring(matrices, gauge.alpha, gauge.rtol, precision)
        doubtful, chosen = _doubtful(matrices, gauge, value, error)
        if len(doubtful):
            # Twice the digits still cost less than an eigenvalue and the trials of its sensitivity.
            value[doubtful], error[doubtful] = _by_squaring(
                chosen, gauge.alpha, gauge.rtol**2, precision
            )
    doubtful, chosen = _doubtful(matrices, gauge, value, error)
    if len(doubtful):
        value[doubtful] = gauge(torch.linalg.eigvals(chosen)).amax(1)
        # Autodiff gives structural zeros exactly, and they may be what keeps a radius small.
        filled = chosen != 0
        typical = chosen.norm(dim=(1, 2), keepdim=True) / filled.sum((1, 2), keepdim=True).sqrt()
        sizes = torch.maximum(chosen.abs(), typical.nan_to_num(0)) * filled
        noise = max(precision, tolerances.EIGENSOLVER_NOISE_IN_EPS * torch.finfo(torch.float64).eps)
        moved = sensitivity(chosen, noise * sizes, gauge, value[doubtful])
        error[doubtful] = moved + noise * value[doubtful].abs()
    return value, error


def _doubtful(
    matrices: Tensor, gauge: Gauge, value: Tensor, error: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the samples whose error is too large, and their matrices in float64 on the CPU."""
    index = (~(error <= gauge.target(value))).nonzero().flatten()
    return index, without_one_way_links(matrices[index.to(matrices.device)].cpu()).double()


def without_one_way_links(matrices: Tensor) -> Tensor:
    """Return the matrices with zeros where one entry of the state feeds another without return.

    In some order of its entries such a matrix is triangular by blocks, and those blocks alone have
    its eigenvalues. The links between them, as in a causal model, only make those ill-conditioned.
    """
    if matrices.all():
        return matrices
    reaches = (matrices != 0) | torch.eye(matrices.shape[1], dtype=torch.bool, device="cpu")
    while not torch.equal(further := reaches.float() @ reaches.float() > 0, reaches):
        reaches = further
    return matrices * (reaches & reaches.mT)


def sensitivity(matrices: Tensor, sizes: Tensor, gauge: Gauge, value: Tensor) -> Tensor:
    """Return how far `value` moves when the entries move at random, with a margin, (samples,).

    Unlike a condition number, this stays finite for a defective eigenvalue.

    Args:
        matrices: (samples, n, n), on the CPU.
        sizes: The standard deviation of each entry's move. It broadcasts against `matrices`.
        gauge: The function of the eigenvalues.
        value: Its largest value for the unmoved matrices, (samples,).
    """
    generator = torch.Generator().manual_seed(0)
    moved = torch.zeros_like(value)
    for _ in range(tolerances.SENSITIVITY_TRIALS):
        noise = torch.randn(
            matrices.shape[1:], dtype=matrices.dtype, generator=generator, device="cpu"
        )
        shifted = gauge(torch.linalg.eigvals(matrices + sizes * noise)).amax(1)
        moved = torch.maximum(moved, (shifted - value).abs())
    return tolerances.SENSITIVITY_MARGIN * moved


def _by_squaring(
    matrices: Tensor, alpha: float, rtol: float, precision: float
) -> tuple[Tensor, Tensor]:
    """Return the spectral radius of each A = (1 - alpha) I + alpha M, and its error.

    For k = 1, 2, 4, ... the radius is bracketed by

        (|tr A^k| / n)^(1/k) <= rho <= |A^k|^(1/k),

    and the upper bound tends to it, by Gelfand's formula. |A^k| / rho^k tends to the eigenvalue's
    condition number, which gives the rounding error.
    """
    n = matrices.shape[1]
    needed = math.ceil(math.log2((math.log(n) + tolerances.LOG_CONDITION_ALLOWANCE) / rtol))
    squarings = min(tolerances.MOST_SQUARINGS, max(tolerances.TRACED_POWERS, needed))
    block = len(matrices)
    if matrices.is_cpu:
        block = max(tolerances.LEAST_SQUARED_TOGETHER, tolerances.CACHE_ELEMENTS // n**2)
    parts = [_norms_and_traces(part, alpha, squarings) for part in matrices.split(block)]
    log_norms, log_traces = torch.cat(parts, dim=2).cpu().double().log()

    # Row s of `growth` is log |A^k| / k for k = 2^s. Every second power was scaled to norm 1.
    powers = 2.0 ** torch.arange(squarings + 1, dtype=torch.float64, device="cpu")[:, None]
    scaled = torch.arange(squarings + 1, device="cpu")[:, None] % 2 == 0
    scalings = log_norms / powers * scaled
    scaled_away = scalings.cumsum(0) - scalings
    growth = scaled_away + log_norms / powers
    upper = growth.amin(0)
    lower = (scaled_away + (log_traces - math.log(n)) / powers)[-tolerances.TRACED_POWERS :].amax(0)
    # `growth` is log rho + c / k for large k, so its last two rows give log rho without c.
    extrapolated = 2 * growth[-1] - growth[-2]
    log_radius = torch.minimum(torch.maximum(extrapolated, lower), upper)
    radius = log_radius.exp()
    bracket = torch.maximum(upper.exp() - radius, radius - lower.exp())

    transients = ((growth - log_radius) * powers).exp()  # |A^k| / rho^k
    condition = transients[-tolerances.CONDITION_POWERS :].amax(0)
    eps = torch.finfo(matrices.dtype).eps
    squaring_noise = eps * (transients[:-1] ** 2 / powers[1:]).sum(0) * radius
    matrix_noise = precision * (transients[0] * radius + (1 - alpha) * math.sqrt(n))
    return radius, bracket + condition * (squaring_noise + matrix_noise)


def _norms_and_traces(matrices: Tensor, alpha: float, squarings: int) -> Tensor:
    """Return the Frobenius norm and |trace| of each successive square, (2, squarings + 1, samples).

    Every second power is scaled to norm 1 before it is squared, so that none overflows. Only the
    last few traces are taken; the others are 0.
    """
    power, spare = matrices * alpha, torch.empty_like(matrices)
    power.diagonal(dim1=1, dim2=2).add_(1 - alpha)
    measured = power.new_zeros(2, squarings + 1, len(power))
    norms, traces = measured
    for s, norm in enumerate(norms):
        torch.linalg.vector_norm(power.flatten(1), dim=1, out=norm)
        if s > squarings - tolerances.TRACED_POWERS:
            traces[s] = power.diagonal(dim1=1, dim2=2).sum(1).abs()
        if s < squarings:
            if s % 2 == 0:
                power.div_(norm.view(-1, 1, 1))
            power, spare = torch.bmm(power, power, out=spare), power
    return measured
