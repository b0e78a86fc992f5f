"""The subspace of each sample that J leaves as it is, where J v = v."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from silva_networks.field import Map
from silva_networks.krylov import resolvent
from silva_networks.precision import widened
from silva_networks.samples import Samples

from . import tolerances as tol
from .probe import Probe


@dataclass(frozen=True, eq=False)
class Subspace:
    """A subspace of each sample, by an orthonormal basis of itself or of all that is across it."""

    samples: Samples
    basis: Tensor
    """Shaped (samples, vectors, width). A sample with fewer vectors has zeros for the rest."""
    is_complement: Tensor
    """Whether a sample's basis spans what is across the subspace, (samples,)."""

    @classmethod
    def empty(cls, probe: Probe) -> "Subspace":
        """Return the subspace that has no direction in any sample."""
        samples = probe.samples
        basis = probe.z.new_zeros(samples.count, 0, samples.width)
        return cls(samples, basis, basis.new_zeros(samples.count, dtype=torch.bool))

    def dimensions(self, sizes: Tensor) -> Tensor:
        """Return the number of directions in each sample, given those of the samples themselves."""
        vectors = self.basis.any(2).sum(1)
        return torch.where(self.is_complement, sizes.long() - vectors, vectors)

    def across(self, v: Tensor) -> Tensor:
        """Return what is left of v without its part in the subspace."""
        rows = self.samples.split(v)
        spanned = (rows[:, None] @ self.basis.mT @ self.basis)[:, 0]
        return self.samples.join(torch.where(self.is_complement[:, None], spanned, rows - spanned))

    def only(self, kept: Tensor) -> "Subspace":
        """Return the subspace with no direction in the samples that are not `kept`."""
        return Subspace(self.samples, self.basis * kept[:, None, None], self.is_complement & kept)


def neutral_subspace(probe: Probe, free: Tensor, sought: Tensor) -> Subspace:
    """Return the vectors with J v = v to rounding, in the `sought` samples.

    J must be zero but for the `free` entries. A few vectors are found one by one. Where there are
    many, as when a matrix is normalised by rows and columns, what is across them is found at once.
    """
    subspace, has_more = _one_by_one(probe, Subspace.empty(probe), sought, tol.FEW_SYMMETRIES)
    if not has_more.any():
        return subspace
    if whole := _by_its_complement(probe, free):
        return whole.only(sought)
    return _one_by_one(probe, subspace, has_more, tol.MOST_SYMMETRIES)[0]


def solved(probe: Probe, product: Map, v: Tensor) -> Tensor:
    """Return (I - A)^-1 v, where `product` applies A."""
    budget, memory = tol.NEUTRAL_PRODUCTS, probe.targets.memory
    return resolvent(product, v, probe.samples, tol.NEUTRAL_RTOL, budget, memory).x


def _one_by_one(
    probe: Probe, subspace: Subspace, sought: Tensor, most: int
) -> tuple[Subspace, Tensor]:
    """Return a subspace with up to `most` vectors, and which samples may have more.

    Each is found by inverse iteration, with a shift just beyond 1.
    """
    samples, jacobian = probe.samples, probe.unchecked_jacobian
    allowed = tol.NEUTRAL_GAP_EPS * jacobian.precision

    def unit(v: Tensor) -> Tensor:
        v = subspace.across(subspace.across(v)) * samples.spread(sought)
        return (v / samples.spread(samples.norms(v)).to(v.dtype)).nan_to_num(0, 0, 0)

    while sought.any() and subspace.basis.shape[1] < most:
        v = unit(probe.noise())
        for _ in range(tol.NEUTRAL_PASSES):
            v = unit(solved(probe, lambda u: jacobian.jvp(u) / (1 + tol.NEUTRAL_SHIFT), v))
            gap = jacobian.jvp(v) - v
            if (samples.norms(gap) <= allowed).all():
                break
        is_one = samples.dots(gap, v).abs() <= allowed
        is_exact = samples.norms(gap) <= tol.NEUTRAL_SLACK * allowed
        sought = sought & is_one & is_exact & (samples.norms(v) > 0)
        vectors = (samples.split(v) * sought[:, None])[:, None]
        subspace = replace(subspace, basis=torch.cat((subspace.basis, vectors), dim=1))
    return subspace, sought


def _by_its_complement(probe: Probe, free: Tensor) -> Subspace | None:
    """Return the neutral subspace by the rows of I - J, or `None` if they span too much to hold.

    A narrow sample's rows are all taken, and a wide one's by random combinations.
    """
    samples, jacobian = probe.samples, probe.unchecked_jacobian
    affordable = probe.targets.memory // (tol.SKETCH_BYTES * samples.count * samples.width)
    count = min(samples.width, tol.MOST_SKETCHED_ROWS, affordable)
    if count == samples.width:
        weights = torch.eye(count, device="cpu")
    else:
        weights = torch.randn(count, samples.width, generator=probe.generator, device="cpu")
        weights /= count**0.5
    rows = probe.z.new_empty(samples.count, count, samples.width)
    for k, weight in enumerate(weights.to(probe.z)):
        u = samples.join(weight.expand(samples.count, -1)) * free
        rows[:, k] = samples.split(u - jacobian.vjp(u)).nan_to_num(0, 0, 0)
    _, values, vectors = torch.linalg.svd(widened(rows), full_matrices=False)
    spans = values > tol.NEUTRAL_GAP_EPS * jacobian.precision
    rank = int(spans.sum(1).max()) if count else 0
    if count < samples.width and 2 * rank >= count:
        return None
    basis = (vectors * spans[:, :, None])[:, :rank].to(probe.z)
    return Subspace(samples, basis, spans.new_ones(samples.count))
