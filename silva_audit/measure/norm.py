"""The Frobenius norm of J.

This is Hutchinson's estimate from random sign vectors, with its standard error. It is rough if a
few directions dominate.
"""

import math
from typing import Annotated

import torch

from ..report.record import UNION, Number
from . import tolerances as tol
from .measurement import Measurement, PointFields, Records
from .probe import Probe, ratio


class Norms(PointFields):
    """Each sample's |J|_F, its standard error, and its square divided by the sample's size."""

    samples: list[int]
    jacobian_norm: list[Number]
    jacobian_norm_error: list[Number]
    jacobian_norm_per_element: list[Number]
    methods: Annotated[list[str], UNION]


def measure_norm(probe: Probe, records: Records) -> Norms:
    """Return |J|_F from |J|_F^2 = E |J^T v|^2 over random signs v (Hutchinson, 1989)."""
    jacobian, samples = probe.jacobian(records), probe.samples
    broken = ~torch.tensor(records["finite"].finite, device="cpu")
    fewest = tol.FEWEST_NORM_PROBES if probe.is_coarse else tol.NORM_PROBES
    squares = torch.empty(0, samples.count, dtype=torch.float64, device="cpu")
    while len(squares) < tol.NORM_PROBES:
        products = (jacobian.product(probe.noise().sign()) for _ in range(fewest))
        more = torch.stack([samples.norms(product) ** 2 for product in products]).cpu()
        squares = torch.cat((squares, more.masked_fill(broken, math.nan)))
        norm = squares.mean(0).sqrt()
        error = ratio(squares.std(0) / math.sqrt(len(squares)), 2 * norm)
        if not (error > tol.NORM_RTOL * norm).any():
            break
    return Norms(
        samples=probe.indices,
        jacobian_norm=norm.tolist(),
        jacobian_norm_error=error.tolist(),
        jacobian_norm_per_element=(norm**2 / probe.sizes.cpu()).tolist(),
        methods=["hutchinson"],
    )


JACOBIAN_NORM = Measurement(
    "jacobian_norm", measure_norm, ("repeatability", "finite"), ("jacobian_check",), always=True
)
