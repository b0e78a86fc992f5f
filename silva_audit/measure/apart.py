"""The transition and Jacobian of a few samples, from a pass of the model on their rows alone.

A call of the whole batch's f, or a product with its J, costs the same however few samples need it.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor

from silva_networks.krylov.arnoldi import Operator
from silva_networks.krylov.groups import by_rows
from silva_networks.samples import row_norms

from . import tolerances as tol

if TYPE_CHECKING:
    from .probe import Probe

Result = TypeVar("Result")


def measured_alone(probe: Probe, rows: Tensor, measure: Callable[[Probe], Result]) -> Result | None:
    """Return `measure` of a probe of the samples at these positions, or `None` if only all can run.

    Their f must be seen to be what it was in the batch, on either side of the state.
    """
    if not _can_part(probe):
        return None
    push = probe.entry * probe.samples.join(_random_rows(probe))
    states = [probe.z + push, probe.z - push]
    rows = rows.to(probe.z.device)
    together = [probe.samples.split(probe.f(z))[rows] for z in states]
    # The model may refuse fewer rows in any way.
    with probe.require_reruns().returning_to(probe.equilibrium), suppress(Exception):
        if (twin := _twin(probe, rows.cpu())) is not None:
            alone = (twin.f(twin.samples.join(probe.samples.split(z)[rows])) for z in states)
            if all(map(_are_alike, map(twin.samples.split, alone), together)):
                return measure(twin)
    return None


def operator_alone(probe: Probe, rows: Tensor) -> Operator | None:
    """Return the map v -> J^T v of the samples at these positions, or `None` if only all can run.

    A sample may have another f in a smaller batch, as under a batch's statistics, and even the same
    fixed point with it. So f and a product with J must both be seen to be what they were.
    """
    if not _can_part(probe):
        return None
    together = [each[rows.to(each.device)] for each in _results(probe)]
    # The model may refuse fewer rows in any way. The search then stays with the whole batch.
    twin = None
    with probe.require_reruns().returning_to(probe.equilibrium), suppress(Exception):
        if (apart := _twin(probe, rows)) is not None:
            _ = apart.fz, apart.unchecked_jacobian
            twin = apart
    # Only now is the product what the search will get: the twin's graph may read a buffer or an
    # attribute of the model, which has just been given the batch's values again.
    with suppress(Exception):
        if twin is not None and all(map(_are_alike, _results(twin), together)):
            return by_rows(twin.unchecked_jacobian.vjp, twin.samples, twin.z.dtype)
    return None


def _can_part(probe: Probe) -> bool:
    """Return whether the model can be given some of a probe's rows, and that may save time."""
    has_rows = probe.reruns is not None and probe.reruns.rows is not None
    return has_rows and probe.z.numel() >= tol.LEAST_TAKEN_APART


def _twin(probe: Probe, rows: Tensor) -> Probe | None:
    """Return a probe of the same solve on these rows, at the states that they have in the batch.

    Its f cannot be called once the model is back at the batch.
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
            return probe.on_rows(twin, layout, rows)
    return None


def _results(probe: Probe) -> tuple[Tensor, Tensor]:
    """Return each sample's f(z), and its product of J^T with one random vector, as rows."""
    samples = probe.samples
    product = probe.unchecked_jacobian.vjp(samples.join(_random_rows(probe)))
    return samples.split(probe.fz), samples.split(product)


def _random_rows(probe: Probe) -> Tensor:
    """Return one Gaussian row for each sample, which is the same for all and in any batch."""
    generator = torch.Generator().manual_seed(probe.targets.seed ^ tol.SEED_MASK)
    row = torch.randn(probe.samples.width, generator=generator, device="cpu").to(probe.z)
    return row.repeat(probe.samples.count, 1)


def _are_alike(a: Tensor, b: Tensor) -> bool:
    allowed = tol.APART_GAP_EPS * torch.finfo(a.dtype).eps
    return bool((row_norms(a - b) <= allowed * row_norms(a)).all())
