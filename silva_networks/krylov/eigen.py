"""The outermost eigenvalue of each sample's operator, by Arnoldi with thick restarts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .arnoldi import Arnoldi, Operator
from .gauge import Gauge
from .ritz import Record, Ritz


@dataclass
class Outermost:
    """`value`, `error`: (gauges, samples). `ritz_values`, `residuals`: (samples, capacity)."""

    value: Tensor
    error: Tensor
    ritz_values: Tensor
    residuals: Tensor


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
) -> Outermost:
    """Search each sample's spectrum with at most about `budget` products.

    `like` is (samples, width), and sample i uses its first `sizes[i]` columns. `capacity`, the
    length of the basis, is even. The Ritz values are looked at every `stride` products, and
    samples leave the search as they finish.
    """
    count, width = like.shape
    active = torch.arange(count, device="cpu")
    rows = active.to(like.device)

    def random_rows() -> Tensor:
        # One draw for all samples, so that a sample's numbers do not depend on its batch.
        vector = torch.randn(width, generator=generator, device="cpu")
        masked = vector.to(like) * (torch.arange(width, device="cpu") < sizes[active, None]).to(
            like.device
        )
        return torch.nn.functional.normalize(masked, dim=1)

    def on_active(vectors: Tensor) -> Tensor:
        if len(active) == count:
            return operator(vectors)
        return operator(torch.zeros_like(like).index_copy_(0, rows, vectors))[rows]

    nothing = torch.full((len(gauges), count), math.nan, dtype=torch.float64, device="cpu")
    unknown = torch.full((count, capacity), math.nan, dtype=torch.float64, device="cpu")
    found = Outermost(nothing, nothing.clone(), unknown.to(torch.complex128), unknown)
    arnoldi = Arnoldi(random_rows(), capacity, random_rows)
    record = Record(
        sizes.double().log() / 2, torch.zeros(count, 0, dtype=torch.complex128, device="cpu")
    )
    spent, below = 0, []
    while True:
        steps = min(stride, capacity - arnoldi.size)
        below += [arnoldi.expand(on_active)[1] for _ in range(steps)]
        spent += steps
        ritz = Ritz(arnoldi.hessenberg, torch.cat(below, dim=1)[..., 0], record, precision)
        for g, gauge in enumerate(gauges):
            wanted = found.error[g, active].isnan()
            done, value, error = ritz.judge(gauge, wanted, final=spent >= budget)
            found.value[g, active[done]], found.error[g, active[done]] = value, error
        found.residuals[active] = math.nan
        found.ritz_values[active, : arnoldi.size] = ritz.values
        found.residuals[active, : arnoldi.size] = ritz.residuals
        wanted = found.error[:, active].isnan()
        if not wanted.any():
            return found
        if arnoldi.size < capacity:
            continue
        below, left = [], wanted.any(0).nonzero().flatten()
        q, record = ritz.restart(gauges, wanted, left, kept=2 * round(capacity * 0.2))
        if len(left) < len(active):
            arnoldi.retain(left.to(like.device))
            active, rows = active[left], rows[left.to(like.device)]
        arnoldi.compress(q.to(like.device))
