"""The spectral radii of J and of the damped iteration, at the returned state.

For small samples J is formed and squared repeatedly. Large ones get a restarted Arnoldi iteration.
The error bars include rounding. Where the radii leave stability open, the largest real part of an
eigenvalue (`abscissa`) is measured too.

Above 10,000 elements a sample, a bar need only be a tenth of the distance to `max-radius` and to 1,
unless the audit is thorough. A bar is wider where disturbances travel one way, as under a causal
convolution.
"""

import math
from collections.abc import Sequence
from typing import Annotated, Literal, Self

import torch
from pydantic import Field
from torch import Tensor

from silva_networks.krylov import Gauge

from ..report.distribution import TABLED_SAMPLES, tabled
from ..report.evidence import Eigenvalues
from ..report.record import UNION, Merge, Number, by_sample
from . import tolerances as tol
from .family import across_its_family, find_family
from .measurement import Measurement, PointFields, Records
from .probe import Probe, filled, trusts_autodiff

Route = Literal["func", "autograd", "differences"]


def _weaker_route(earlier: Route, later: Route) -> Route:
    return later if later == "differences" else earlier


class Radii(PointFields):
    """Each sample's radii and largest real part, with error bars, and the worst ones' spectra."""

    samples: list[int]
    damped_radius: list[Number]
    damped_radius_error: list[Number]
    radius: list[Number]
    radius_error: list[Number]
    abscissa: list[Number]
    abscissa_error: list[Number]
    symmetries: list[int]
    eigenvalues: list[Eigenvalues]
    jacobian_route: Annotated[Route, Merge(_weaker_route)]
    methods: Annotated[list[str], UNION]
    residual: Annotated[list[Number], Field(exclude=True)]

    def merged(self, later: Self) -> Self:
        """Return one record for both batches, with the eigenvalues of the samples in the table."""
        both = super().merged(later)
        shown = tabled(by_sample(both.damped_radius, both.samples))
        shown += tabled(by_sample(both.residual, both.samples))
        spectra = {spectrum.sample: spectrum for spectrum in both.eigenvalues}
        kept = [spectra[sample] for sample in dict.fromkeys(shown) if sample in spectra]
        return both.model_copy(update={"eigenvalues": kept})


class RoughRadii(PointFields):
    """Each sample's damped radius, to about 1% if the search settles, with its error bar."""

    samples: list[int]
    damped_radius: list[Number]
    damped_radius_error: list[Number]


def measure_radii(probe: Probe, records: Records) -> Radii:
    """Return the `radii_of` each finite sample at the returned state."""
    finite = torch.tensor(records["finite"].finite, device="cpu")
    return radii_of(probe, records, finite, detail=TABLED_SAMPLES)


def radii_of(probe: Probe, records: Records, wanted: Tensor, detail: int) -> Radii:
    """Return the radii of the `wanted` samples, without the directions of a family of fixed points.

    The `detail` least stable samples keep their eigenvalues, as do those of largest residual.
    """
    radii = _radii(probe, records, wanted, detail)
    gap = (filled(radii.abscissa, math.inf) - 1).abs() - filled(radii.abscissa_error, 0.0)
    if (gap <= tol.NEAR_ONE).any() and trusts_autodiff(records):
        symmetries = probe.shared(find_family).count()
        if symmetries.any():
            radii = _radii(probe.shared(across_its_family), records, wanted, detail)
            return radii.model_copy(update={"symmetries": symmetries.tolist()})
    return radii


def _radii(probe: Probe, records: Records, wanted: Tensor, detail: int) -> Radii:
    """Return rho((1 - alpha) I + alpha J) and rho(J), refined around the target radius.

    Where neither shows that every eigenvalue is well left of 1, the largest real part is sought.
    """
    jacobian, target, coarse = probe.jacobian(records), probe.targets.radius, probe.targets.coarse
    gauges = [Gauge(probe.alpha, limit=target)]
    if probe.alpha != 1:
        gauges.append(Gauge(1.0, limit=math.inf))
    residual = probe.values(records.get("residual"), "residual")
    only, also = wanted.nonzero().flatten(), tabled(by_sample(residual))
    radii = probe.spectrum(jacobian, gauges, only, detail, also, outer_only=True, coarse=coarse)
    edge = min(1.0, target)
    upper_bounds = (radii.value + radii.error).amin(0)
    undecided = (upper_bounds >= min(edge, 1 - tol.NEAR_ONE)).nonzero().flatten()
    abscissa = abscissa_error = torch.full((probe.samples.count,), math.nan, device="cpu")
    if len(undecided):
        rightmost = probe.spectrum(
            jacobian, [Gauge(None, limit=edge)], only=undecided, coarse=coarse
        )
        abscissa, abscissa_error = rightmost.value[0], rightmost.error[0]
    return Radii(
        samples=probe.indices,
        damped_radius=radii.value[0].tolist(),
        damped_radius_error=radii.error[0].tolist(),
        radius=radii.value[-1].tolist(),
        radius_error=radii.error[-1].tolist(),
        abscissa=abscissa.tolist(),
        abscissa_error=abscissa_error.tolist(),
        symmetries=[0] * probe.samples.count,
        eigenvalues=[
            _outer_eigenvalues(probe.indices[i], values, residuals, gauges)
            for i, (values, residuals) in radii.eigenvalues.items()
            if not radii.travels[:, i].any()
        ],
        jacobian_route=jacobian.route,
        methods=sorted(radii.methods),
        residual=residual,
    )


def measure_rough_radii(probe: Probe, records: Records) -> RoughRadii:
    """Return the damped radii alone, at a fraction of the cost."""
    gauge = Gauge(probe.alpha, rtol=tol.ROUGH_RADIUS_RTOL, limit=probe.targets.radius)
    radii = probe.spectrum(probe.jacobian(records), [gauge], coarse=probe.targets.coarse)
    return RoughRadii(
        samples=probe.indices,
        damped_radius=radii.value[0].tolist(),
        damped_radius_error=radii.error[0].tolist(),
    )


DAMPED_RADIUS = Measurement(
    "damped_radius",
    measure_radii,
    ("repeatability", "finite"),
    ("jacobian_check", "residual"),
    always=True,
)
ROUGH_DAMPED_RADIUS = Measurement(
    "damped_radius", measure_rough_radii, ("repeatability",), ("jacobian_check",)
)
"""What `watch` takes in place of `DAMPED_RADIUS`."""


def _outer_eigenvalues(
    sample: int, ritz_values: Tensor, residuals: Tensor, gauges: Sequence[Gauge]
) -> Eigenvalues:
    """Return the converged Ritz values that are outermost by some gauge, with their conjugates."""
    values = ritz_values[(residuals <= tol.PLOTTED_RITZ_RESIDUAL) & (ritz_values.imag >= 0)]
    count = tol.PLOTTED_EIGENVALUES // len(gauges)
    outer = torch.cat([gauge(values).argsort(descending=True)[:count] for gauge in gauges])
    values = values[outer.unique()]
    values = torch.cat((values, values[values.imag > 0].conj()))
    real, imag = ([round(x, 5) for x in part.tolist()] for part in (values.real, values.imag))
    return Eigenvalues(sample=sample, real=real, imag=imag)
