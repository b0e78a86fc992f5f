"""Whether the returned state is finite, and its true residual.

The residual is `|f(z) - z| / |f(z)|`, and is never taken from the solver. A state that goes to zero
is measured against the state that the solve began with. No residual can be smaller than the
rounding of the dtype, so that floor replaces `max-residual` where it is higher.
"""

import math
from typing import Annotated

import torch

from silva_networks.solvers.stopping import rounding_floor

from ..report.record import EITHER, LARGEST, Number
from .measurement import Measurement, PointFields, Records
from .probe import Probe, ratio


class Finiteness(PointFields):
    """Whether each sample's state is finite, and f's answer to it."""

    samples: list[int]
    finite: list[bool]


class Residuals(PointFields):
    """Each sample's relative residual, and how low rounding lets it go."""

    samples: list[int]
    residual: list[Number]
    residual_floor: Annotated[float, LARGEST]
    tolerance_floor: Annotated[Number, LARGEST]
    spent_budget: Annotated[bool, EITHER]


def measure_finiteness(probe: Probe, records: Records) -> Finiteness:
    """Return whether z and f(z) are free of NaN and Inf, for each sample."""
    norms = probe.samples.norms
    finite = norms(probe.returned).isfinite() & norms(probe.fz).isfinite()
    return Finiteness(samples=probe.indices, finite=finite.tolist())


def measure_residual(probe: Probe, records: Records) -> Residuals:
    """Return |f(z) - z| / |f(z)| for each finite sample. The solver's own figure is never used."""
    solver, dtype = probe.equilibrium.solver, probe.z.dtype
    finite = torch.tensor(records["finite"].finite, device=probe.z.device)
    norms = probe.samples.norms(probe.fz - probe.z)
    # Where f(z) is zero and z is not, all of the state is error.
    residual = ratio(norms, probe.scale).nan_to_num(math.nan, 1.0).masked_fill(~finite, math.nan)
    tolerance_floor = torch.finfo(dtype).eps / 2
    if solver.stop_mode == "absolute":
        tolerance_floor *= probe.samples.norms(probe.fz).nan_to_num(0, 0).max().item()
    return Residuals(
        samples=probe.indices,
        residual=residual.tolist(),
        residual_floor=rounding_floor(dtype),
        tolerance_floor=tolerance_floor,
        spent_budget=(solver.iterations or 0) >= (solver.max_iter or math.inf),
    )


FINITE = Measurement("finite", measure_finiteness, always=True)
RESIDUAL = Measurement("residual", measure_residual, ("transition", "finite"), always=True)
