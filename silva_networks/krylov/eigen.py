"""The outermost eigenvalue of each sample's operator, by Arnoldi with thick restarts.

A restart keeps the outermost Ritz vectors and drops the rest. See Wu and Simon, "Thick-restart
Lanczos method for large symmetric eigenvalue problems", 2000, and for a general matrix Stewart,
"A Krylov-Schur Algorithm for Large Eigenproblems", 2001.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..precision import widest_dtype
from . import tolerances
from .arnoldi import Arnoldi, Operator
from .gauge import Gauge
from .ritz import RestartHistory, Ritz


@dataclass
class Outermost:
    """The result of a search, in double precision on the CPU.

    Attributes:
        value: Each gauge's largest value over each sample's spectrum, (gauges, samples).
        error: Its error bar, (gauges, samples). Below, it is the gauge's `lower_share` of that.
        ritz_values: Each sample's last Ritz values, padded with NaN, (samples, capacity).
        residuals: Their Ritz residuals, (samples, capacity).
        directions: If asked for, a sum of each sample's outermost Ritz vectors, (samples, width).
    """

    value: Tensor
    error: Tensor
    ritz_values: Tensor
    residuals: Tensor
    directions: Tensor | None = None


def outermost(
    operator: Operator,
    sizes: Tensor,
    like: Tensor,
    gauges: Sequence[Gauge],
    *,
    capacity: int,
    stride: int,
    budget: int,
    precision: float,
    generator: torch.Generator,
    narrowed: Callable[[Tensor], Operator | None] | None = None,
    keeps_directions: bool = False,
) -> Outermost:
    """Return each gauge's largest value over each sample's eigenvalues, with error bars.

    Samples leave the search as they finish.

    Args:
        operator: A linear map of each row of a (samples, width) matrix.
        sizes: How many of its leading columns each sample uses, (samples,) on the CPU.
        like: A (samples, width) tensor with the dtype and device to work in.
        gauges: What to measure, and how precisely.
        capacity: The length of the basis, an even number.
        stride: The products between looks at the Ritz values.
        budget: The products after which the next look is the last.
        precision: The relative error of a product.
        generator: The CPU generator of the random start.
        narrowed: Gives the operator of some of the rows alone, if it can. It is asked once only a
            few are left.
        keeps_directions: Whether the result has `directions`.
    """
    count, width = like.shape
    active = torch.arange(count, device="cpu")
    # The operator takes `taken` rows, of which these are the active ones.
    rows, taken = active.to(like.device), count

    def random_rows() -> Tensor:
        # One draw for all samples, so that a sample's numbers do not depend on its batch.
        vector = torch.randn(width, generator=generator, device="cpu")
        unpadded = torch.arange(width, device="cpu") < sizes[active, None]
        return torch.nn.functional.normalize(vector.to(like) * unpadded.to(like.device), dim=1)

    def on_active(vectors: Tensor) -> Tensor:
        if len(active) == taken:
            return operator(vectors)
        return operator(vectors.new_zeros(taken, width).index_copy_(0, rows, vectors))[rows]

    # An error of NaN marks a value that is still wanted.
    pending = torch.full((len(gauges), count), math.nan, dtype=torch.float64, device="cpu")
    unknown = torch.full((count, capacity), math.nan, dtype=torch.float64, device="cpu")
    result = Outermost(pending, pending.clone(), unknown.to(torch.complex128), unknown)
    if keeps_directions:
        result.directions = like.new_empty(count, width)
    arnoldi = Arnoldi(random_rows(), capacity, random_rows)
    history = RestartHistory.empty(sizes)
    kept = 2 * round(capacity * tolerances.KEPT_SHARE / 2)
    spent, subdiagonal = 0, []
    while True:
        steps = min(stride, capacity - arnoldi.size)
        subdiagonal += [arnoldi.expand(on_active)[1] for _ in range(steps)]
        spent += steps
        ritz = Ritz(arnoldi.hessenberg, torch.cat(subdiagonal, dim=1)[..., 0], history, precision)
        for g, gauge in enumerate(gauges):
            wanted = result.error[g, active].isnan()
            done, value, error = ritz.judge(gauge, wanted, final=spent >= budget)
            result.value[g, active[done]], result.error[g, active[done]] = value, error
        result.residuals[active] = math.nan
        result.ritz_values[active, : arnoldi.size] = ritz.values
        result.residuals[active, : arnoldi.size] = ritz.residuals
        wanted = result.error[:, active].isnan()
        if wanted.any() and arnoldi.size < capacity:
            continue
        if result.directions is not None and not wanted.any(0).all():
            weights = ritz.outer_sum(gauges[0], tolerances.OUTER_DIRECTIONS).to(like)
            sums = weights[:, None] @ arnoldi.basis[:, : arnoldi.size]
            result.directions[active.to(like.device)] = sums[:, 0]
        if not wanted.any():
            return result
        subdiagonal, unfinished = [], wanted.any(0).nonzero().flatten()
        q, history = ritz.restart(gauges, wanted, unfinished, kept)
        if len(unfinished) < len(active):
            arnoldi.retain(unfinished.to(like.device))
            active, rows = active[unfinished], rows[unfinished.to(like.device)]
            is_few = len(active) <= tolerances.STRAGGLER_SHARE * taken
            if is_few and narrowed and (alone := narrowed(active)):
                operator, taken = alone, len(active)
                rows = torch.arange(taken, device=like.device)
        arnoldi.compress(q.to(widest_dtype(like)).to(like.device))


def eigenvalues_along(operator: Operator, directions: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's Ritz values and their residuals, after a few steps from `directions`.

    From a sum of a few eigenvectors of a power of A, that finds their eigenvalues under A itself.
    """
    arnoldi = Arnoldi(torch.nn.functional.normalize(directions, dim=1), tolerances.DIRECTION_STEPS)
    subdiagonal = torch.cat([arnoldi.expand(operator)[1] for _ in range(arnoldi.capacity)], dim=1)
    history = RestartHistory.empty(torch.ones(len(directions), device="cpu"))
    ritz = Ritz(arnoldi.hessenberg, subdiagonal[..., 0], history, 0.0)
    # The steps after a space has closed add zeros, which are no eigenvalues of A.
    return ritz.values, ritz.residuals.masked_fill(ritz.values == 0, math.nan)
