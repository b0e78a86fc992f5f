"""Whether a loop does anything after its first step, and whether its end depends on the input."""

from dataclasses import replace

import torch
from torch import Tensor

from silva_networks.precision import widened
from silva_networks.samples import Leading
from silva_networks.solvers.stopping import rounding_floor

from ...report.depth import Idleness
from ..measurement import Measurement, Records
from ..probe import Probe, ratio
from . import tolerances as tol


def measure_idleness(probe: Probe, records: Records) -> Idleness:
    """Return how much f's result depends on the state, and how far apart the samples end."""
    start, first = probe.z0, probe.f(probe.z0)
    spread = _remaining_spread(probe, first)
    starts_at_rest = _is_at_rest(probe, start, first) and _is_at_rest(probe, probe.z, probe.fz)
    if starts_at_rest:  # The solve shows nothing of f, so f is tried from another state.
        start = _disturbed(probe)
        first = probe.f(start)
        if _is_at_rest(probe, start, first):
            return Idleness(later_steps=0.0, spread=spread, starts_at_rest=True, is_identity=True)
    later_steps, damping = _later_steps(probe, start, first), None
    if later_steps > tol.PLAIN_FEEDBACK and (fitted := _damping_in_f(probe, start, first)):
        undamped = _later_steps(probe, start, first, fitted)
        if undamped <= tol.PLAIN_FEEDBACK:
            later_steps, damping = undamped, fitted
    return Idleness(
        later_steps=later_steps, spread=spread, starts_at_rest=starts_at_rest, damping=damping
    )


IDLENESS = Measurement("idleness", measure_idleness, ("repeatability",))


def _is_at_rest(probe: Probe, z: Tensor, fz: Tensor) -> bool:
    """Return whether f changes no entry of a state by more than its last digit."""
    return bool(((fz - z).abs() <= torch.finfo(z.dtype).eps * z.abs()).all())


def _disturbed(probe: Probe) -> Tensor:
    """Return the returned state, with noise as large as its entries."""
    # A copy of the probe has its own random numbers, so later measurements keep theirs.
    return probe.z + probe.entry * replace(probe).noise()


def _later_steps(probe: Probe, start: Tensor, first: Tensor, damping: float = 1.0) -> float:
    """Return how far f's later results are from its `first`, at most, relatively and up to 1.

    With a `damping` below 1, f is taken for (1 - damping) z + damping g(z), and it is g's results.
    """

    def undamped(z: Tensor, fz: Tensor) -> Tensor:
        return fz if damping == 1 else z + (fz - z) / damping

    norms, aim = probe.samples.norms, undamped(start, first)
    # Against the first step's length, so that a start near the end is no sign of an idle loop.
    scale = torch.minimum(norms(aim - start), norms(aim))
    if spread := _spread(probe, probe.z):  # A shared offset must not hide what later steps do.
        scale = scale.clamp(max=spread)

    def gap(z: Tensor, fz: Tensor) -> float:
        shares = ratio(norms(undamped(z, fz) - aim), scale)
        return shares.nan_to_num(1.0, 1.0).max().clamp(max=1).item()

    at_the_end = gap(probe.z, probe.fz)
    if at_the_end > tol.PLAIN_FEEDBACK:
        return at_the_end
    # A cycle may end where it began. And a fitted damping must hold off the path that gave it.
    other = aim if damping == 1 else _disturbed(probe)
    return max(at_the_end, gap(other, probe.f(other)))


def _damping_in_f(probe: Probe, start: Tensor, first: Tensor) -> float | None:
    """Return the a for which f(z) - z changes by -a times the change in z, if it is a damping.

    Only a discovered loop gets one, since its f is the whole round, with any damping in it.
    """
    if not probe.equilibrium.place or probe.equilibrium.solver.accelerated:
        return None
    moved, dots = probe.z - start, probe.samples.dots
    slowed = (first - start) - (probe.fz - probe.z)
    damping = (dots(slowed, moved).sum() / dots(moved, moved).sum()).item()
    return damping if tol.LEAST_DAMPING <= damping < 1 else None


def _spread(probe: Probe, z: Tensor) -> float | None:
    """Return the largest distance of a sample from the first, if the samples have one shape."""
    if not isinstance(probe.samples, Leading) or probe.samples.count < 2:
        return None
    rows = probe.samples.split(z)
    return float(widened(rows - rows[0]).norm(dim=1).max())


def _differ_by_rounding(probe: Probe, z: Tensor) -> bool:
    """Return whether the samples agree in each entry, up to its rounding or a typical entry's."""
    rows = probe.samples.split(z)
    sizes = rows.abs().amax(0)
    sizes = sizes.clamp(min=sizes[sizes > 0].median().nan_to_num(0))
    return bool(((rows - rows[0]).abs() <= rounding_floor(z.dtype) * sizes).all())


def _remaining_spread(probe: Probe, first: Tensor) -> float | None:
    """Return the share of the samples' early spread that is left, or 1 if what is left stays."""
    last, *early = (_spread(probe, z) for z in (probe.z, probe.z0, first))
    if last is None or not probe.returned.isfinite().all():
        return None
    began_alike = all(_differ_by_rounding(probe, z) for z in (probe.z0, first))
    if began_alike and not _inputs_differ(probe):
        return None
    if _differ_by_rounding(probe, probe.z):
        return 0.0
    rounding = torch.finfo(first.dtype).eps * probe.samples.norms(probe.z).max().item()
    next_change = (_spread(probe, probe.fz - probe.z) or 0.0) + rounding
    # The input may reach the state only in a later step, or be faint beside a start that is gone.
    if began_alike or next_change < tol.LASTING_SPREAD * last:
        return 1.0
    return last / max(spread or 0.0 for spread in early)


def _inputs_differ(probe: Probe) -> bool:
    """Return whether row i of the inputs is sample i, and not all rows are the same."""
    if probe.reruns is None or probe.reruns.rows is None:
        return False
    tensors = probe.reruns.original.call.tensors
    return any(tensor.ndim and bool((tensor != tensor[0]).any()) for tensor in tensors)
