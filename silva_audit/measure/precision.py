"""How near half precision lets a solve come to the fixed point that float32 finds.

The distance is taken under the model's own autocast, or after as many steps in half precision as
still help.
"""

from dataclasses import replace

import torch
from torch import Tensor

from silva_networks.solvers.stopping import is_half_precision, rounding_floor

from ..report.evidence import Precision
from ..runtime.autocast import inner_autocast_dtype
from . import tolerances as tol
from .family import find_family, has_family
from .measurement import Measurement, Records, Unmeasurable
from .probe import Probe, converged, ratio


def measure_precision(probe: Probe, records: Records) -> Precision:
    """Return how far from the float32 fixed point each converged sample ends in half precision.

    Under the model's own autocast, that is the state which it really returns. For a state that is
    half precision anyway, it is the best that more steps reach. Other points list no sample.
    """
    near, autocast = converged(probe, records), inner_autocast_dtype()
    if not near.any() or probe.reruns is None:
        return Precision(samples=[], distance=[])
    if is_half_precision(probe.z.dtype):
        dtype, z, autocast = probe.z.dtype, _at_its_floor(probe), None
    elif autocast is not None:
        dtype, z = autocast, _under_autocast(probe)
    else:
        return Precision(samples=[], distance=[])
    error = z.to(probe.finish.z) - probe.finish.z
    if has_family(probe, records):
        error = probe.shared(find_family).across(error)
    distance = ratio(probe.samples.norms(error), probe.scale)
    listed = near.nonzero().flatten().tolist()
    return Precision(
        samples=[probe.indices[i] for i in listed],
        distance=distance[listed].tolist(),
        dtype=str(dtype).removeprefix("torch."),
        autocast=autocast is not None,
        residual_floor=rounding_floor(dtype),
    )


PRECISION = Measurement(
    "precision", measure_precision, ("residual",), ("damped_radius",), runs_model=True
)


def _at_its_floor(probe: Probe) -> Tensor:
    """Return where the model's own kind of iteration comes to rest in its own dtype."""
    equilibrium, z = probe.equilibrium, probe.z
    if equilibrium.config is not None or equilibrium.solver.accelerated:
        # Our solvers keep the iterate in float32, and a plain loop does not.
        config = replace(probe.own_config, tol=tol.SOLVE_TOLERANCE, max_iter=tol.SOLVE_BUDGET // 2)
        return probe.solve(config, z).z
    best, least = z, probe.samples.norms(z - probe.finish.z)
    for _ in range(tol.SOLVE_BUDGET // tol.FLOOR_WINDOW):
        for _ in range(tol.FLOOR_WINDOW):
            z = z + probe.alpha * (probe.f(z) - z)
        distance = probe.samples.norms(z - probe.finish.z)
        if not (distance < least).any():
            break
        best = torch.where(probe.samples.spread(distance < least), z, best)
        least = torch.minimum(least, distance)
    return best


def _under_autocast(probe: Probe) -> Tensor:
    """Return the state that the model's solver returns when its own autocast is left on."""
    reruns = probe.require_reruns()
    deployed = reruns.with_own_autocast
    twin = deployed.counterpart(probe.equilibrium, reruns.original)
    if twin is None or twin.z.shape != probe.z.shape:
        why = deployed.error or "this solve could not be found again"
        raise Unmeasurable(f"under the model's own autocast, {why}")
    return probe.without_padding(twin.z)
