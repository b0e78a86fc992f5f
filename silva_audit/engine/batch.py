"""One batch under measurement: its forward pass, and its points split into samples."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..capture.equilibrium import Equilibrium
from ..capture.forward_pass import ForwardPass
from ..capture.layouts import Layout
from ..capture.runner import Runner
from ..measure.coupling import layout_of
from ..measure.padding import check_padding, padded_entries
from ..measure.probe import Probe, filled
from ..measure.registry import SPLITTING
from ..measure.reruns import Reruns
from ..report.evidence import Padding
from ..runtime.snapshot import taking_turns
from ..runtime.subject import Subject
from . import tolerances as tol
from .plan import Plan
from .readings import Readings
from .scheduler import Gap, Task, attempt, take_measurements


class BatchPoint(NamedTuple):
    """One point of a batch, and what has been measured there."""

    name: str
    """As in the report. Another pass may give the same solve another name."""
    probe: Probe
    readings: Readings

    def severity(self) -> Tensor:
        """Return how much each sample deserves a closer look; -inf for one that is not finite."""
        probe, records, target = self.probe, self.readings.records, self.probe.targets.residual
        radius = filled(probe.values(records.get("damped_radius"), "damped_radius"), 0.0)
        residual = filled(probe.values(records.get("residual"), "residual"), 0.0)
        excess = 1 + tol.SEVERITY_PER_DECADE * (residual / target).log10()
        severity = torch.maximum(radius, excess.masked_fill(residual <= target, 0))
        finite = probe.values(records.get("finite"), "finite")
        broken = torch.tensor([value is False for value in finite], device="cpu")
        return severity.masked_fill(broken, -math.inf)


@dataclass(frozen=True)
class Batch:
    """A forward pass, and its points in solve order."""

    forward_pass: ForwardPass
    points: Sequence[BatchPoint]

    @property
    def size(self) -> int:
        """The number of samples: that of the inputs' rows, unless no point has that many."""
        counts = [point.probe.samples.count for point in self.points]
        rows = self.forward_pass.call.rows or 1
        return rows if rows in counts else max(counts, default=rows)

    def severity(self) -> float:
        """Return the severity of its worst sample."""
        return max((point.severity().max().item() for point in self.points), default=-math.inf)

    def with_readings(self, readings: Sequence[Readings]) -> "Batch":
        """Return the batch with further readings for each of its points."""
        pairs = zip(self.points, readings, strict=True)
        points = [point._replace(readings=point.readings.merged(new)) for point, new in pairs]
        return replace(self, points=points)


def split_state(equilibrium: Equilibrium, subject: Subject, plan: Plan, first: int) -> BatchPoint:
    """Return a point whose state is split into its samples, which are numbered from `first`."""
    whole = Probe.whole(equilibrium, subject, plan.targets(equilibrium.name, equilibrium.z.dtype))
    task = Task(whole, [measurement.name for measurement in SPLITTING])
    (readings,) = take_measurements(plan.measurements, [task], plan.stages)
    layout = layout_of(equilibrium, readings.records)
    indices = list(range(first, first + layout.samples.count))
    return BatchPoint(equilibrium.name, whole.split(layout, indices), readings)


def open_batch(
    forward_pass: ForwardPass, runner: Runner, plan: Plan, first: Callable[[str], int]
) -> Batch:
    """Return a pass with its states split. `first` gives a named point's next sample index."""
    with taking_turns():
        points = [
            split_state(equilibrium, runner.subject, plan, first(equilibrium.name))
            for equilibrium in forward_pass.equilibria
        ]
    batch = with_reruns(Batch(forward_pass, points), runner, plan)
    real = runner.subject.real_positions(forward_pass.call, plan.settings.mask)
    return replace(batch, points=[without_padding(point, real) for point in batch.points])


def without_padding(point: BatchPoint, real: Tensor | None) -> BatchPoint:
    """Return a point whose probe leaves out the padding, if that proves to be no part of it.

    `real` is the batch's `Subject.real_positions`. A check in the readings is not repeated.
    """
    probe, readings = point.probe, point.readings
    padded = padded_entries(probe, real)
    if real is None or padded is None:
        return point
    if "padding" not in readings.records:
        outcome = attempt(probe, partial(check_padding, probe, padded, real))
        if isinstance(outcome, Gap):
            outcome = Padding(kept_because=f"they could not be tried: {outcome.reason}")
        readings = readings.merged(Readings({"padding": outcome}))
    if readings.records["padding"].left_out:
        probe = replace(probe, padding=padded)
    return BatchPoint(point.name, probe, readings)


def with_reruns(batch: Batch, runner: Runner, plan: Plan) -> Batch:
    """Return a batch whose probes can run the model again, and share those passes."""
    rows = pickable_rows(batch, runner.subject)
    reruns = Reruns(runner, batch.forward_pass, rows, plan.settings.memory_mib)
    points = [
        BatchPoint(name, probe.split(probe.layout, probe.indices, reruns), readings)
        for name, probe, readings in batch.points
    ]
    return Batch(batch.forward_pass, points)


def pickable_rows(batch: Batch, subject: Subject) -> int | None:
    """Return the number of rows if row i of the inputs is sample i at every point, else `None`."""
    rows = batch.forward_pass.call.rows

    def is_by_row(layout: Layout) -> bool:
        return layout.unit == "row" and layout.samples.count == rows

    if subject.is_one_solve or not all(is_by_row(point.probe.layout) for point in batch.points):
        return None
    return rows


def measure_every_sample(batch: Batch, plan: Plan) -> Batch:
    """Return the batch with the readings of the measurements that see every sample."""
    tasks = []
    for point in batch.points:
        wanted = [each.name for each in plan.wanted_at(point.name) if each.cost == "every-sample"]
        tasks.append(Task(point.probe, wanted, point.readings))
    return batch.with_readings(take_measurements(plan.measurements, tasks, plan.stages))
