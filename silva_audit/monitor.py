"""Watching the solves of a training run."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from silva_networks.solvers import ConvergenceWarning
from silva_networks.solvers.stopping import rounding_floor

from .capture import marked, silva, torchdeq
from .capture.equilibrium import Equilibrium
from .capture.session import Session, worst_residual
from .errors import AuditError
from .inputs import Call
from .isolation import full_precision, leaving_no_trace, own_randomness
from .measure.basics import measure_basics
from .rules.near_critical import MARGIN
from .rules.rule import known, number
from .settings import Settings
from .subject import Subject

if TYPE_CHECKING:
    import pandas as pd

_COLUMNS = ("step", "point", "training", "residual", "iterations", "damped_radius")


class Monitor:
    """The record of a `watch`: a row for each solve, with its worst sample's figures.

    A step is one round of solves: a new one begins whenever a point is solved again.
    """

    def __init__(self, model: nn.Module, settings: Settings) -> None:
        self._model, self._settings = model, settings
        self._rows: list[tuple[int, str, bool, float, int | None, float]] = []
        self._latest: dict[str, float] = {}
        self._warned: set[tuple[str, str]] = set()
        self._floor = rounding_floor(Subject(model).dtype or torch.float32)

    @property
    def frame(self) -> pd.DataFrame:
        """The rows so far. `damped_radius` is NaN at the steps between measurements."""
        import pandas as pd

        return pd.DataFrame(self._rows, columns=list(_COLUMNS))

    def metrics(self, prefix: str = "silva/") -> dict[str, float]:
        """Each point's latest figures, as a flat dict for any logger."""
        return {prefix + name: value for name, value in self._latest.items()}

    def save(self, path: str | Path) -> None:
        """Write the timeline as one HTML page."""
        from .render import timeline_html, write_atomically

        rows = [self._judged(dict(zip(_COLUMNS, row, strict=True))) for row in self._rows]
        title = f"Training of {type(self._model).__name__}"
        write_atomically({Path(path): timeline_html(title, rows, x="step")})

    def _limits(self, point: str) -> tuple[float, float]:
        settings = self._settings.at(point)
        return max(settings.max_residual, self._floor), settings.max_radius

    def _judged(self, row: dict[str, Any]) -> dict[str, Any]:
        residual, radius = self._limits(row["point"])
        fails = not row["residual"] <= residual or row["damped_radius"] >= radius
        figures = {k: None if v != v else v for k, v in row.items()}
        return figures | {
            "verdict": "fail" if fails else None,
            "max_residual": residual,
            "max_radius": radius,
        }

    def _record(
        self,
        step: int,
        point: str,
        residual: float,
        iterations: int | None,
        radius: float,
        alpha: float,
    ) -> None:
        self._rows.append((step, point, self._model.training, residual, iterations, radius))
        self._latest[f"{point}/residual"] = residual
        if iterations is not None:
            self._latest[f"{point}/iterations"] = iterations
        max_residual, max_radius = self._limits(point)
        if not residual <= max_residual:
            figure = number(residual) if math.isfinite(residual) else "not finite"
            self._warn(step, point, "is not converging", f"its residual is {figure}")
        if not math.isnan(radius):
            self._latest[f"{point}/damped_radius"] = radius
            if radius > max_radius - MARGIN * alpha:
                what = "is unstable" if radius >= max_radius else "is near instability"
                self._warn(step, point, what, f"its damped spectral radius is {number(radius)}")

    def _warn(self, step: int, point: str, what: str, evidence: str) -> None:
        if (point, what) not in self._warned:
            self._warned.add((point, what))
            warnings.warn(f"At step {step}, {point} {what}: {evidence}.", ConvergenceWarning, 2)


class _Watching(Session):
    """A session that lasts for a whole run, and keeps numbers instead of equilibria."""

    def __init__(self, monitor: Monitor, subject: Subject, every: int, settings: Settings) -> None:
        super().__init__(subject, Call())
        self._monitor, self._every, self._settings = monitor, every, settings
        self._step, self._seen = 0, set[str]()
        self._point: str | None = None
        self._measuring = False

    def in_full(self, module: nn.Module | None, otherwise: str) -> bool:
        foreign = module is not None and id(module) not in self.subject.paths
        if foreign or self._measuring:
            self._point = None
            return False
        self._point = self.name(module, otherwise)
        if self._point in self._seen:
            self._step += 1
            self._seen.clear()
        self._seen.add(self._point)
        return self._step % self._every == 0 and not torch.is_inference_mode_enabled()

    def note(self, residual: float, iterations: int | None) -> None:
        if self._point is not None:
            self._monitor._record(self._step, self._point, residual, iterations, math.nan, 1.0)

    def add(self, found: Equilibrium) -> None:
        self._measuring = True
        try:
            with (
                leaving_no_trace(self.subject.root, found.z),
                own_randomness(),
                full_precision(),
                warnings.catch_warnings(action="ignore"),
            ):
                point = measure_basics(found, self.subject, self._settings, glance=True).point
        finally:
            self._measuring = False
        residual = (
            max(known(point.residual).values(), default=math.nan) if all(point.finite) else math.nan
        )
        if "residual" in point.unmeasured and found.trace.witness:
            residual = worst_residual(*found.trace.witness)
        radius = max(known(point.damped_radius).values(), default=math.nan)
        solver = found.solver
        self._monitor._record(
            self._step, found.name, residual, solver.iterations, radius, solver.alpha
        )


@contextmanager
def watch(
    model: nn.Module, every: int = 200, settings: Settings | None = None
) -> Iterator[Monitor]:
    """Record every solve's residual and iterations, and the radius at every `every`th step.

    It sees SILVA layers, TorchDEQ cores and `mark`ed loops, and leaves the training as it would
    have been, bit for bit. It warns once when a point first stops converging or nears instability.
    """
    if not isinstance(model, nn.Module) or every < 1:
        raise AuditError("watch takes a module, and `every` of 1 or more")
    settings = settings or Settings.find()
    monitor = Monitor(model, settings)
    session = _Watching(monitor, Subject(model), every, settings)
    with ExitStack() as stack:
        for adapter in (silva.adapter, torchdeq.adapter, marked.adapter):
            stack.enter_context(adapter(session))
        yield monitor
