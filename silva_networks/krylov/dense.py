"""Spectral radii of small matrices, with error bars that include rounding."""

import math

import torch
from torch import Tensor

from .gauge import Gauge

_TRIALS = 3
_BLOCK = 2**17


def dense_extent(matrices: Tensor, gauge: Gauge, precision: float) -> tuple[Tensor, Tensor]:
    """The gauge's largest value over each matrix's eigenvalues, and its error.

    `matrices` is (samples, n, n), with entries of relative error `precision`. Repeated squaring
    settles most samples; an eigensolver, many times slower, takes the rest.
    """
    value = torch.full((len(matrices),), math.nan, dtype=torch.float64, device="cpu")
    error = value.clone()
    if gauge.alpha is not None:
        value, error = _by_squaring(matrices, gauge.alpha, gauge.rtol, precision)
    doubtful = (~(error <= gauge.target(value))).nonzero().flatten()
    if len(doubtful):
        chosen = matrices[doubtful.to(matrices.device)].cpu().double()
        value[doubtful] = gauge(torch.linalg.eigvals(chosen)).amax(1)
        # Autodiff gives structural zeros exactly, and they may be what keeps a radius small.
        filled = chosen != 0
        typical = chosen.norm(dim=(1, 2), keepdim=True) / filled.sum((1, 2), keepdim=True).sqrt()
        sizes = torch.maximum(chosen.abs(), typical.nan_to_num(0)) * filled
        noise = max(precision, 8 * torch.finfo(torch.float64).eps)
        moved = sensitivity(chosen, noise * sizes, gauge, value[doubtful])
        error[doubtful] = moved + noise * value[doubtful].abs()
    return value, error


def sensitivity(matrices: Tensor, sizes: Tensor, gauge: Gauge, value: Tensor) -> Tensor:
    """How far `value` moves when the entries move by `sizes`, found by trying, with a margin.

    Unlike a condition number, this stays finite for a defective eigenvalue.
    """
    generator = torch.Generator().manual_seed(0)
    moved = torch.zeros_like(value)
    for _ in range(_TRIALS):
        noise = torch.randn(
            matrices.shape[1:], dtype=matrices.dtype, generator=generator, device="cpu"
        )
        shifted = gauge(torch.linalg.eigvals(matrices + sizes * noise)).amax(1)
        moved = torch.maximum(moved, (shifted - value).abs())
    return 4 * moved


def _by_squaring(
    matrices: Tensor, alpha: float, rtol: float, precision: float
) -> tuple[Tensor, Tensor]:
    """Bracket rho(A) by (|tr A^k| / n)^(1/k) <= rho <= |A^k|^(1/k), for k = 1, 2, 4, ...

    |A^k| / rho^k tends to the eigenvalue's condition number, which gives the rounding error.
    """
    n = matrices.shape[1]
    squarings = min(40, max(4, math.ceil(math.log2((math.log(n) + 2.5) / rtol))))
    block = max(2, _BLOCK // n**2) if matrices.is_cpu else len(matrices)
    parts = [_square(part, alpha, squarings) for part in matrices.split(block)]
    norms, traces = torch.cat(parts, dim=2).cpu().double().log()
    # Row s of `growth` is log |A^k| / k for k = 2^s. Every second power was scaled to norm 1.
    powers = 2.0 ** torch.arange(squarings + 1, dtype=torch.float64, device="cpu")[:, None]
    scaled = torch.arange(squarings + 1, device="cpu")[:, None] % 2 == 0
    removed = (norms / powers * scaled).cumsum(0) - norms / powers * scaled
    growth = removed + norms / powers
    upper = growth.amin(0)
    lower = (removed + (traces - math.log(n)) / powers)[-4:].amax(0)
    estimate = torch.minimum(torch.maximum(2 * growth[-1] - growth[-2], lower), upper)
    humps = ((growth - estimate) * powers).exp()
    radius = estimate.exp()
    condition = humps[-3:].amax(0)
    in_squaring = torch.finfo(matrices.dtype).eps * (humps[:-1] ** 2 / powers[1:]).sum(0) * radius
    in_matrix = precision * (humps[0] * radius + (1 - alpha) * math.sqrt(n))
    bracket = torch.maximum(upper.exp() - radius, radius - lower.exp())
    return radius, bracket + condition * (in_squaring + in_matrix)


def _square(matrices: Tensor, alpha: float, squarings: int) -> Tensor:
    """The norm and |trace| of each successive square, (2, squarings + 1, samples)."""
    power, spare = matrices * alpha, torch.empty_like(matrices)
    power.diagonal(dim1=1, dim2=2).add_(1 - alpha)
    record = power.new_zeros(2, squarings + 1, len(power))
    for s, norm in enumerate(record[0]):
        torch.linalg.vector_norm(power.flatten(1), dim=1, out=norm)
        if s > squarings - 4:
            record[1, s] = power.diagonal(dim1=1, dim2=2).sum(1).abs()
        if s < squarings:
            if s % 2 == 0:
                power.div_(norm.view(-1, 1, 1))
            power, spare = torch.bmm(power, power, out=spare), power
    return record
