"""Powers of a map: a quicker way to search for its radius, and a ceiling that needs no search."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..samples import row_norms
from . import tolerances
from .arnoldi import Operator


def damped(operator: Operator, alpha: float) -> Operator:
    """Return the operator (1 - alpha) I + alpha A."""
    if alpha == 1:
        return operator
    return lambda rows: torch.lerp(rows, operator(rows), alpha)


@dataclass(frozen=True)
class Power:
    """The polynomial (1 - alpha + alpha x)^degree. At degree 1 it is x itself, whatever alpha."""

    degree: int = 1
    alpha: float = 1.0

    def of(self, operator: Operator) -> Operator:
        """Return this polynomial of an operator."""
        if self.degree == 1:
            return operator
        step = damped(operator, self.alpha)

        def powered(rows: Tensor) -> Tensor:
            for _ in range(self.degree):
                rows = step(rows)
            return rows

        return powered

    def root(self, value: Tensor, below: Tensor, above: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the value whose power was searched, and its bar's wider side and lower side."""
        if self.degree > 1:
            ends = torch.stack((value - below, value, value + above))
            least, value, most = ends.clamp(min=0) ** (1 / self.degree)
            below, above = value - least, most - value
        return value, torch.maximum(below, above).nan_to_num(math.inf, math.inf), below

    def eigenvalues(
        self, values: Tensor, residuals: Tensor, guesses: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return an operator's eigenvalues and residuals, from those of this power of it.

        A value has `degree` roots, and its guess picks one. The residual is NaN if none is near.
        """
        guesses = 1 - self.alpha + self.alpha * guesses
        turn = (values / guesses**self.degree).angle() / self.degree
        roots = torch.polar(values.abs() ** (1 / self.degree), guesses.angle() + turn)
        is_near = (roots - guesses).abs() <= tolerances.ROOT_MISMATCH * roots.abs()
        slope = self.alpha * self.degree * roots.abs() ** (self.degree - 1)
        eigenvalues = (roots - 1 + self.alpha) / self.alpha
        # A real eigenvalue must not come out as one of a conjugate pair.
        eigenvalues.imag.masked_fill_(values.imag == 0, 0)
        return eigenvalues, torch.where(is_near, residuals / slope, math.nan)


def ceiling(
    operator: Operator, start: Tensor, sizes: Tensor, precision: float, limit: float
) -> Tensor:
    """Return a bound on each sample's radius that is below `limit`, or else Inf, (samples,).

    An eigenvalue of modulus r or more, with unit left eigenvector w, scales w . v by at least r at
    each product. Rounding adds about precision |A| |A^k v| / sqrt(n) to that at step k. So

        sqrt(n) |w . v| <= sqrt(n) |A^K v| / r^K + precision |A| sum_k |A^k v| / r^(k + 1),

    and for a random v the right side bounds the chance that there is such an eigenvalue. Unlike a
    search's bar, this holds however crowded or ill-conditioned the eigenvalues are.

    Args:
        operator: A, a linear map of each row of a (samples, width) matrix.
        start: v, random rows of unit norm.
        sizes: n, how many columns each sample uses, (samples,) on the CPU.
        precision: The relative error of a product.
        limit: The radius to rule out. Products stop once more of them would gain little.
    """
    levels = limit * tolerances.CEILING_LEVELS
    log_root_size = sizes.double().log()[:, None] / 2
    # For each sample and level r: log(|A^k v| / r^k), and the sum of its exponentials so far.
    log_size = torch.zeros(len(start), len(levels), dtype=torch.float64, device="cpu")
    total, norm = torch.zeros_like(log_size), torch.zeros_like(log_size)
    best = torch.full((len(start),), math.inf, dtype=torch.float64, device="cpu")
    rows, earlier = start, best
    for step in range(1, tolerances.WIDE_PRODUCTS + 1):
        rows = operator(rows)
        lengths = row_norms(rows)[:, None].clamp(min=torch.finfo(rows.dtype).tiny)
        rows = rows / lengths.to(rows.dtype)
        gains = lengths.cpu().double() / levels
        total, norm = total + log_size.exp(), torch.maximum(norm, gains)
        log_size = log_size + gains.log()
        rounding = tolerances.NORM_MARGIN * precision * norm * total
        holds = (log_root_size + log_size).exp() + rounding <= tolerances.CEILING_RISK
        best = torch.minimum(best, torch.where(holds, levels, math.inf).amin(1))
        if step % tolerances.CEILING_STRIDE == 0:
            is_hopeless = ~(rounding[:, 0] <= tolerances.CEILING_RISK)
            has_settled = earlier - best <= tolerances.MARGIN_SHARE * (limit - best)
            if (is_hopeless | has_settled).all():
                break
            earlier = best
    return best
