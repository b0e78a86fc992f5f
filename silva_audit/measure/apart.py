"""The Jacobian of a few samples, from a pass of the model on their rows alone.

A product with the whole batch's Jacobian costs the same however few samples still need it.
"""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from silva_networks.krylov.arnoldi import Operator
from silva_networks.krylov.extents import by_rows
from silva_networks.samples import row_norms

from . import tolerances as tol

if TYPE_CHECKING:
    from .probe import Probe


def operator_alone(probe: Probe, rows: Tensor) -> Operator | None:
    """Return the map v -> J^T v of the samples at these positions, or `None` if only all can run.

    A sample may have another f in a smaller batch, as under a batch's statistics, and even the same
    fixed point with it. So f and a product with J must both be seen to be what they were.
    """
    if probe.reruns is None or probe.reruns.rows is None or probe.z.numel() < tol.LEAST_TAKEN_APART:
        return None
    together = [each[rows.to(each.device)] for each in _results(probe)]
    # The model may refuse fewer rows in any way. The search then stays with the whole batch.
    twin = None
    with probe.reruns.returning_to(probe.equilibrium), suppress(Exception):
        twin = _linearised_twin(probe, rows)
    # Only now is the product what the search will get: the twin's graph may read a buffer or an
    # attribute of the model, which has just been given the batch's values again.
    with suppress(Exception):
        if twin is not None and all(map(_are_alike, _results(twin), together)):
            return by_rows(twin.unchecked_jacobian.vjp, twin.samples, twin.z.dtype)
    return None


def _linearised_twin(probe: Probe, rows: Tensor) -> Probe | None:
    """Return a probe of the same solve on these rows, at the states that they have in the batch.

    It already holds f and J there, as its f cannot be called once the model is back at the batch.
    """
    reruns, own = probe.require_reruns(), probe.samples
    forward_pass = reruns.runner.capture(reruns.original.call.take(rows))
    twin = forward_pass.counterpart(probe.equilibrium, reruns.original)
    if forward_pass.error or twin is None or twin.z.dtype != probe.z.dtype:
        return None
    for layout in twin.layouts:
        samples = layout.samples
        if (samples.count, samples.width) == (len(rows), own.width):
            twin.bindings.restore()
            apart = probe.on_rows(twin, layout, rows)
            _ = apart.fz, apart.unchecked_jacobian
            return apart
    return None


def _results(probe: Probe) -> tuple[Tensor, Tensor]:
    """Return each sample's f(z), and its product of J^T with one random vector, as rows."""
    samples = probe.samples
    generator = torch.Generator().manual_seed(probe.targets.seed ^ tol.SEED_MASK)
    v = torch.randn(samples.width, generator=generator, device="cpu").to(probe.z)
    product = probe.unchecked_jacobian.vjp(samples.join(v.repeat(samples.count, 1)))
    return samples.split(probe.fz), samples.split(product)


def _are_alike(a: Tensor, b: Tensor) -> bool:
    allowed = tol.APART_GAP_EPS * torch.finfo(a.dtype).eps
    return bool((row_norms(a - b) <= allowed * row_norms(a)).all())
