"""The residuals and radii of a solve."""

import cmath
import math
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from silva_networks.samples import Samples
from silva_networks.solvers.stopping import ResidualScale, rounding_floor

from ...capture.ended import EndedSolve
from ...capture.layouts import candidate_layouts
from ...capture.recorder import Recorder
from ...errors import AuditError
from ...measure.autodiff import JACOBIAN_CHECK
from ...measure.measurement import Measurement
from ...measure.probe import ratio
from ...measure.radii import DAMPED_RADIUS, ROUGH_DAMPED_RADIUS
from ...measure.residual import FINITE, RESIDUAL
from ...measure.tolerances import ROUGH_RADIUS_RTOL
from ...report.point import Point
from ...runtime.isolation import isolated
from ..assembly import assemble_point, with_description
from ..batch import BatchPoint, split_state
from ..plan import Plan
from ..scheduler import Task, take_measurements
from .caution import Caution
from .judging import Figures, Radii

_WHOLE_STATE = -1


def is_finite(state: Any) -> bool:
    """Return False for a state with NaN or Inf, and for the rare one whose sum overflows."""
    parts = [state] if isinstance(state, Tensor) else tree_leaves(state)
    return all(cmath.isfinite(part.detach().sum().item()) for part in parts)


def measured(point: BatchPoint, name: str, training: bool) -> Figures:
    """Return the residuals and the rough radii of a point, under another name."""
    done = _taken(point, name, ROUGH_DAMPED_RADIUS)
    edges = (1.0, point.probe.targets.radius)
    rough = [radius for radius in done.damped_radius if radius is not None]
    if any(abs(radius - edge) <= 2 * ROUGH_RADIUS_RTOL for radius in rough for edge in edges):
        # A rough radius cannot tell its side of the limit, nor an exact symmetry from instability.
        done = _taken(point, name, DAMPED_RADIUS)
    if "residual" not in done.measured and all(done.finite):
        raise AuditError(f"{name} has no residual: {done.unmeasured['residual']}")
    floor = rounding_floor(point.probe.z.dtype)
    residuals = [math.nan if each is None else each for each in done.residual] or [math.nan]
    radii = _radii(done, point.probe.targets.radius)
    return Figures(name, training, done.solver, residuals, floor, radii)


def _taken(point: BatchPoint, name: str, radius: Measurement) -> Point:
    order = (FINITE, RESIDUAL, JACOBIAN_CHECK, radius)
    task = Task(point.probe, [each.name for each in order], point.readings)
    (readings,) = take_measurements(order, [task])
    return assemble_point(name, with_description(point).merged(readings), point.probe.samples.count)


def _radii(point: Point, limit: float) -> Radii:
    pairs = zip(point.damped_radius, point.damped_radius_error, strict=False)
    bars = [(radius - error, radius + error) for radius, error in pairs if radius and error]
    if bars and max(low for low, _ in bars) < limit <= max(high for _, high in bars):
        return Radii((), "its error bar straddles the limit", is_undecided=True)
    if any(radius is not None for radius in point.damped_radius) or not all(point.finite):
        return Radii(point.damped_radius)
    return Radii((), point.unmeasured.get("damped_radius", "the Jacobian is not finite"))


class Meter:
    """Takes the figures of the solves that adapters report, while the model waits."""

    def __init__(self, recorder: Recorder, plan: Plan, caution: Caution) -> None:
        self._recorder, self._plan, self._caution = recorder, plan, caution
        self._dtype = recorder.subject.dtype
        self._layouts: dict[tuple[str, bool], int] = {}
        """Which of its candidate layouts held when a point was last measured in a mode."""
        self._samples: dict[tuple[str, bool], tuple[object, Samples]] = {}
        """Its samples in that layout, with the shapes that they are for."""

    def radii(self, solve: EndedSolve, training: bool) -> Radii | None:
        """Return each sample's damped radius, and learn how the state splits into samples."""
        self._caution.inspect(solve.f)
        recorder, seed = self._recorder, self._plan.settings.seed
        if _autocast_dtypes():  # f is measured in full precision.
            dtype = recorder.subject.dtype or torch.float32
            solve = solve._replace(z=solve.z.detach().to(dtype), z0=solve.z0.detach().to(dtype))
        with self._caution.unnoticed(), isolated(seed, None):
            equilibrium = recorder.equilibrium_of(solve, "watched", solve.f)
            point = split_state(equilibrium, recorder.subject, self._plan, 0)
            figures = measured(point, solve.name, training)
        layouts, chosen = equilibrium.layouts, point.probe.layout
        position = _WHOLE_STATE if chosen is layouts[-1] else layouts.index(chosen)
        self._layouts[solve.name, training] = position
        self._samples.pop((solve.name, training), None)
        return figures.radii

    def has_residuals(self, solve: EndedSolve, training: bool) -> bool:
        """Return whether a solver has computed each sample's true residual, so f need not run."""
        if solve.residuals is None:
            return False
        # A solver's one sample is often just its default, where the rows prove to be independent.
        return solve.residuals.numel() > 1 or not self._has_rows(solve, training)

    def figures(self, solve: EndedSolve, training: bool, radii: Radii | None) -> Figures:
        """Return `radii` with each sample's |f(z) - z| / |f(z)|, where the model goes on from.

        The residual is always taken in the same way, in the precision that the model runs in.
        """
        # Autocast raises the rounding floor to that of its own dtype.
        floor = _highest_floor(solve.z.dtype, self._dtype or solve.z.dtype, *_autocast_dtypes())
        residuals = solve.residuals
        if residuals is None or not self.has_residuals(solve, training):
            samples, z = self._samples_of(solve, training), solve.z.detach()
            with self._caution.unnoticed():
                fz = solve.f(z)
                scale = ResidualScale(solve.f, solve.z0.detach(), samples)(samples.norms(fz))
            # Where f(z) is zero and z is not, all of the state is error.
            residuals = ratio(samples.norms(fz - z), scale).nan_to_num(math.nan, 1.0)
        return Figures(solve.name, training, solve.solver, residuals.tolist(), floor, radii)

    def _has_rows(self, solve: EndedSolve, training: bool) -> bool:
        is_split = self._layouts.get((solve.name, training), _WHOLE_STATE) != _WHOLE_STATE
        return is_split and self._samples_of(solve, training).count > 1

    def _samples_of(self, solve: EndedSolve, training: bool) -> Samples:
        """Return a state's samples, in the layout that held at its last measurement."""
        key, shapes = (solve.name, training), solve.packing.shapes
        if key not in self._samples or self._samples[key][0] != shapes:
            subject, call = self._recorder.subject, self._recorder.call
            declared, explicit = solve.samples, solve.samples_are_explicit
            layouts = candidate_layouts(solve.packing, subject, call, declared, explicit)
            position = min(self._layouts.get(key, 0), len(layouts) - 1)
            self._samples[key] = shapes, layouts[position].samples
        return self._samples[key][1]


@cache
def _highest_floor(*dtypes: torch.dtype) -> float:
    return max(map(rounding_floor, dtypes))


def _autocast_dtypes() -> list[torch.dtype]:
    kinds = filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps"))
    return [torch.get_autocast_dtype(kind) for kind in kinds]
