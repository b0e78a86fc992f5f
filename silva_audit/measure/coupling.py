"""Which parts of a state are independent samples under f.

Some samples are pushed, and f(z) of the others must stay as it was. The pushes cover every pair of
samples. Where several declared batch axes prove to interact, the finest split that holds is taken.
"""

import itertools
import math
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from silva_networks.jacobian import typical_entry

from ..capture.equilibrium import Equilibrium
from ..capture.layouts import Layout
from ..report.evidence import Coupling
from ..report.record import FIRST, Merge
from .blame import first_culprit, relative_gap
from .measurement import Measurement, PointFields
from .probe import Probe, ratio, repeat_noise


def stronger_coupling(a: Coupling | None, b: Coupling | None) -> Coupling | None:
    """Return the stronger of two couplings, either of which may be missing."""
    return a.merged(b) if a and b else a or b


class Independence(PointFields):
    """The layout that holds, by its position among the candidates, and the coupling within f.

    `coupling` is `None` for a lone row, which cannot show whether rows interact.
    """

    layout: Annotated[int, FIRST, Field(exclude=True)]
    coupling: Annotated[Coupling | None, Merge(stronger_coupling)]


class _Leak(NamedTuple):
    """How far another sample's f(z) moved at `state`, in which the `changed` ones were pushed."""

    size: float
    state: Tensor
    changed: Tensor


def find_layout(probe: Probe, records: Mapping[str, Any]) -> Independence:
    """Return the first candidate layout in which changing some samples leaves the others alone."""
    layouts = probe.equilibrium.layouts
    chosen, broken_promise = layouts[-1], None
    for layout in layouts[:-1]:
        leak = _leak(probe, layout)
        if leak is None:
            chosen, broken_promise = layout, None
            break
        if layout.promised and broken_promise is None:
            broken_promise = Coupling(size=leak.size, where=_blame(probe, layout, leak))
    if chosen.unit == "row" and chosen.samples.count == 1:
        coupling = None
    else:
        coupling = broken_promise or Coupling(size=0.0, by_design=chosen.samples.count == 1)
    return Independence(layout=layouts.index(chosen), coupling=coupling)


COUPLING = Measurement("coupling", find_layout, ("repeatability",), always=True)


def layout_of(equilibrium: Equilibrium, records: Mapping[str, Any]) -> Layout:
    """Return the layout to measure in, given the records of `transition` and `coupling`."""
    layouts = equilibrium.layouts
    if "coupling" in records:
        independence: Independence = records["coupling"]
        return layouts[independence.layout]
    if "transition" in records and records["transition"].varies:
        # A random f cannot be tested, so it is taken at its word.
        return next((layout for layout in layouts if layout.promised), layouts[-1])
    return layouts[-1]


def pushed_sets(count: int) -> Tensor:
    """Return the fewest sets of samples such that, for any i and j, one holds i and not j.

    They are the rows of a mask, (sets, count). Each sample is in its own choice of half of the
    sets, and no such choice lies within another (Sperner, 1928).
    """
    sets = next(k for k in itertools.count() if math.comb(k, k // 2) >= count)
    choices = list(itertools.combinations(range(sets), sets // 2))
    # Choices that are evenly spaced put about half of the samples in each set.
    spaced = [choices[i * len(choices) // count] for i in range(count)]
    members = torch.tensor(spaced, dtype=torch.int64, device="cpu")
    return torch.zeros(count, sets, dtype=torch.bool, device="cpu").scatter_(1, members, True).T


def _leak(probe: Probe, layout: Layout) -> _Leak | None:
    """Return the first push of some samples that moves another's f(z), or `None` if none does."""
    z, fz, samples = probe.z, probe.fz, layout.samples
    generator = torch.Generator().manual_seed(probe.targets.seed)
    # The push has a mean, so that it also shows through an average over many samples.
    push = (0.5 + torch.randn(z.shape, generator=generator, device="cpu")).to(z)
    pushed = z + push * samples.spread(typical_entry(z, samples)).to(z.dtype)
    sizes = samples.norms(fz)
    for changed in pushed_sets(samples.count).to(z.device):
        other = torch.where(samples.spread(changed), pushed, z)
        moved = ratio(samples.norms(probe.f(other) - fz), sizes)
        size = moved.masked_fill(changed, 0).nan_to_num(0, 1).max().item()
        if size > repeat_noise(z):
            return _Leak(size, other, changed)
    return None


def _blame(probe: Probe, layout: Layout, leak: _Leak) -> str | None:
    """Return the path of the module in which the unchanged rows first move."""
    if not probe.equilibrium.packing.native or layout.axis:
        return None
    other = leak.state
    kept = ~layout.samples.spread(leak.changed).expand_as(other).reshape(len(other), -1)[:, 0]

    def gap(a: Tensor, b: Tensor) -> float:
        by_row = a.shape == b.shape and a.shape[:1] == kept.shape
        return relative_gap(a[kept], b[kept]) if by_row else 0.0

    return first_culprit(probe.subject, (lambda: probe.f(probe.z), lambda: probe.f(other)), gap)
