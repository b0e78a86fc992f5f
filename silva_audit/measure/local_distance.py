"""How far each token, node, pixel and part of a sample is from the fixed point.

A converged sample is solved on until no entry moves, and each piece is compared with where it ends.
`Point.laggards` names the worst pieces.
"""

import math
from collections.abc import Iterator
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from silva_networks.precision import widened

from ..report.evidence import Laggard
from ..report.record import Merge, Number
from . import tolerances as tol
from .distance import Gaps, gaps_to_the_fixed_point
from .measurement import Measurement, PointFields, Records
from .positions import Pieces, Positions
from .probe import Probe, converged, ratio


def _furthest(earlier: list[Laggard], later: list[Laggard]) -> list[Laggard]:
    return sorted(earlier + later, key=lambda each: -each.distance)[: tol.MOST_LAGGARDS]


class LocalDistances(PointFields):
    """Each converged sample's largest relative distance in any piece, and the worst pieces."""

    samples: list[int]
    local_distance: list[Number]
    laggards: Annotated[list[Laggard], Merge(_furthest)]


class _View(NamedTuple):
    """The relative distances of some pieces of a state."""

    distances: Tensor
    owners: Tensor
    part: int
    positions: Positions | None
    has_offset: Tensor
    """Whether each sample's distances are relative to its variation about a constant."""


def measure_local_distance(probe: Probe, records: Records) -> LocalDistances:
    """Return the largest |z - z*| / |z*| over each sample's parts and their positions.

    z* comes from finishing the solve. A part that vanishes there is left to the sample's own
    distance, and a position that is tiny beside the others is measured against a floor.
    """
    near = converged(probe, records)
    worst = torch.full_like(probe.scale, math.nan).masked_fill(near, 0)
    views: list[_View] = []
    if near.any():
        views = list(_views(probe, gaps_to_the_fixed_point(probe, records)))
    for view in views:
        worst = torch.maximum(worst, probe.pieces.maxima(view.distances, view.owners))
    ranked = worst.nan_to_num(0).argsort(descending=True, stable=True)[: tol.MOST_LAGGARDS]
    laggards = [
        Laggard(sample=probe.indices[i], place=_place(probe, views, i), distance=worst[i].item())
        for i in ranked.tolist()
        if worst[i] > 0
    ]
    return LocalDistances(samples=probe.indices, local_distance=worst.tolist(), laggards=laggards)


LOCAL_DISTANCE = Measurement(
    "local_distance", measure_local_distance, ("damped_radius", "residual"), ("jacobian_check",)
)


def _views(probe: Probe, gaps: Gaps) -> Iterator[_View]:
    """Yield the distances of each part as a whole, and of each way to cut it into positions."""
    pieces, total = probe.pieces, probe.samples.norms(gaps.target)
    targets, errors, allowances, doubts = (pieces.parts_of(each) for each in gaps)
    for part, owners in enumerate(pieces.owners):

        def norms(values: Tensor, owners: Tensor = owners) -> Tensor:
            return pieces.sums(widened(values).square(), owners).sqrt()

        def centred(values: Tensor, owners: Tensor = owners) -> Tensor:
            means = pieces.sums(values, owners) / pieces.sums(torch.ones_like(values), owners)
            return values - means[owners].to(values.dtype)

        size, variation, doubt = map(norms, (targets[part], centred(targets[part]), doubts[part]))
        has_offset = (size > tol.OFFSET_FACTOR * variation) & (variation > doubt)
        targets[part] = torch.where(has_offset[owners], centred(targets[part]), targets[part])
        is_known = size > doubt
        error = (norms(errors[part]) - norms(allowances[part])).clamp(min=0)
        # A part of one number is near zero in some samples by chance.
        usual = (ratio(size, total).nanmedian() * total).nan_to_num(0)
        scale = torch.where(has_offset, variation, size.clamp(min=tol.SHARE_OF_TYPICAL * usual))
        whole = torch.where(is_known, ratio(error, scale), 0)
        yield _View(whole, torch.arange(len(whole), device=whole.device), part, None, has_offset)
        for positions in pieces.positions:
            if positions.part == part:
                error = (positions.norms(errors) - positions.norms(allowances)).clamp(min=0)
                scale = _with_floor(positions.norms(targets), positions.owners, pieces)
                distances = torch.where(is_known[positions.owners], ratio(error, scale), 0)
                yield _View(distances, positions.owners, part, positions, has_offset)


def _with_floor(sizes: Tensor, owners: Tensor, pieces: Pieces) -> Tensor:
    """Return the positions' sizes, raised where they are tiny beside the rest of their sample."""
    typical = ratio(pieces.sums(sizes.square(), owners), pieces.sums(sizes > 0, owners)).sqrt()
    floor = torch.maximum(
        tol.SHARE_OF_TYPICAL * typical, tol.SHARE_OF_LARGEST * pieces.maxima(sizes, owners)
    )
    return torch.maximum(sizes, floor[owners])


def _place(probe: Probe, views: list[_View], sample: int) -> str | None:
    """Return the piece of a sample that is furthest behind, as in "token 3 of part 1"."""

    def worst(view: _View) -> tuple[Tensor, Tensor]:
        return view.distances.masked_fill(view.owners != sample, 0).flatten().max(0)

    largest = max(worst(view)[0].item() for view in views)
    # Of the views that show it about as well, the first has the likeliest name.
    view = next(view for view in views if worst(view)[0] >= tol.NAMED_SHARE * largest)
    names = [view.positions.name(int(worst(view)[1]))] if view.positions else []
    if len(probe.pieces.owners) > 1:
        names.append(f"part {view.part}")
    if view.has_offset[sample]:
        names.insert(0, "the signal on top of the offset")
    return " of ".join(names) or None
