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
from .powers import Power
from .ritz import RestartHistory, Ritz


@dataclass
class Outermost:
    """The result of a search, in double precision on the CPU.

    Attributes:
        value: Each gauge's largest value over each sample's spectrum, (gauges, samples).
        error: Its error bar, (gauges, samples).
        below: How far from the value an eigenvalue is known to lie, which may be much nearer.
        ritz_values: Estimates of each sample's eigenvalues, padded with NaN, (samples, capacity).
        residuals: Their Ritz residuals, (samples, capacity). NaN marks one that is unknown.
        directions: The real and imaginary parts of the sum of each gauge's outermost Ritz vectors,
            (gauges, samples, 2, width). They have the search's own dtype and device.
    """

    value: Tensor
    error: Tensor
    below: Tensor
    ritz_values: Tensor
    residuals: Tensor
    directions: Tensor


def random_rows(sizes: Tensor, like: Tensor, generator: torch.Generator) -> Tensor:
    """Return a random unit row for each of `sizes`, padded with zeros to the width of `like`."""
    # One draw for all samples, so that a sample's numbers do not depend on its batch.
    vector = torch.randn(like.shape[1], generator=generator, device="cpu")
    unpadded = torch.arange(like.shape[1], device="cpu") < sizes[:, None]
    return torch.nn.functional.normalize(vector.to(like) * unpadded.to(like.device), dim=1)


def outermost(
    operator: Operator,
    sizes: Tensor,
    like: Tensor,
    gauges: Sequence[Gauge],
    *,
    power: Power,
    capacity: int,
    stride: int,
    budget: int,
    precision: float,
    generator: torch.Generator,
    narrowed: Callable[[Tensor], Operator | None] | None = None,
    keeps_eigenvalues: bool = False,
) -> Outermost:
    """Return each gauge's largest value over each sample's eigenvalues, with error bars.

    Samples leave the search as they finish.

    Args:
        operator: A linear map of each row of a (samples, width) matrix.
        sizes: How many of its leading columns each sample uses, (samples,) on the CPU.
        like: A (samples, width) tensor with the dtype and device to work in.
        gauges: What to measure, and how precisely.
        power: The polynomial of the operator that is searched. Above degree 1, the only gauge must
            be the radius under its damping.
        capacity: The length of the basis, an even number.
        stride: The steps between looks at the Ritz values.
        budget: The products after which the next look is the last.
        precision: The relative error of a product.
        generator: The CPU generator of the random start.
        narrowed: Gives the operator of some of the rows alone, if it can. It is asked once only a
            few are left.
        keeps_eigenvalues: Whether to fill in the result's `ritz_values`.
    """
    count, width = like.shape
    if power.degree > 1:
        gauges, precision = [gauges[0].powered(power.degree)], power.degree * precision
    active = torch.arange(count, device="cpu")
    # The operator takes `taken` rows, of which these are the active ones.
    rows, taken = active.to(like.device), count

    def fresh_rows() -> Tensor:
        return random_rows(sizes[active], like, generator)

    def on_active(linear: Operator) -> Operator:
        if len(active) == taken:
            return linear
        return lambda v: linear(v.new_zeros(taken, width).index_copy_(0, rows, v))[rows]

    bars = torch.full((3, len(gauges), count), math.nan, dtype=torch.float64, device="cpu")
    unknown = torch.full((count, capacity), math.nan, dtype=torch.float64, device="cpu")
    directions = like.new_empty(len(gauges), count, 2, width)
    result = Outermost(bars[0], bars[1], bars[2], unknown.to(torch.complex128), unknown, directions)
    pending = torch.ones(len(gauges), count, dtype=torch.bool, device="cpu")
    arnoldi = Arnoldi(fresh_rows(), capacity, fresh_rows)
    history = RestartHistory.empty(sizes)
    kept = 2 * round(capacity * tolerances.KEPT_SHARE / 2)
    spent, subdiagonal = 0, []
    while True:
        was_wanted = wanted = pending[:, active]
        while wanted.any() and arnoldi.size < capacity:
            steps = min(stride, capacity - arnoldi.size)
            searched = on_active(power.of(operator))
            subdiagonal += [arnoldi.expand(searched)[1] for _ in range(steps)]
            spent += steps * power.degree
            ritz = Ritz(arnoldi.hessenberg, torch.cat(subdiagonal, 1)[..., 0], history, precision)
            for g, gauge in enumerate(gauges):
                done, *bar = ritz.judge(gauge, wanted[g], final=spent >= budget)
                bars[:, g, active[done]] = torch.stack(power.root(*bar))
                pending[g, active[done]] = False
            wanted = pending[:, active]
        for g, gauge in enumerate(gauges):
            if len(done := (was_wanted[g] & ~wanted[g]).nonzero().flatten()):
                outer = ritz.sum_of(ritz.outermost(gauge, tolerances.OUTER_DIRECTIONS))
                halves = arnoldi.vectors(torch.view_as_real(outer).mT)
                directions[g, active[done].to(like.device)] = halves[done.to(like.device)]
        if keeps_eigenvalues and len(done := (~wanted.any(0)).nonzero().flatten()):
            values, residuals = _eigenvalues(on_active(operator), power, arnoldi, ritz, done)
            result.ritz_values[active[done], : arnoldi.size] = values
            result.residuals[active[done], : arnoldi.size] = residuals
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


def _eigenvalues(
    operator: Operator, power: Power, arnoldi: Arnoldi, ritz: Ritz, rows: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the operator's eigenvalues as a search of its `power` shows them, with residuals.

    The Ritz vectors that have converged are eigenvectors of the operator itself, so one product
    with their sum scales each by roughly its eigenvalue. The others get NaN.
    """
    if power.degree == 1:
        return ritz.values[rows], ritz.residuals[rows]
    has_converged = ritz.residuals <= tolerances.CONVERGED_RITZ_SHARE * ritz.values.abs()
    image = operator(arnoldi.vectors(ritz.sum_of(has_converged).real[:, None])[:, 0])
    guesses = ritz.weights_in(arnoldi.coordinates(image).cpu()[rows], rows)
    guesses = guesses.masked_fill(~has_converged[rows], math.nan)
    return power.eigenvalues(ritz.values[rows], ritz.residuals[rows], guesses)
