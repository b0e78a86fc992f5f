"""The second stage: the measurements that take further solves or passes, on the worst samples."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ..capture.equilibrium import Equilibrium
from ..capture.runner import Runner
from ..measure.parts import TERMS
from ..measure.trajectory.replay import own_depth
from ..runtime.snapshot import taking_turns
from ..runtime.subject import Subject
from ..settings import Settings
from . import tolerances as tol
from .batch import Batch, BatchPoint, pickable_rows, split_state, with_reruns, without_padding
from .plan import Plan
from .readings import Readings
from .scheduler import Task, take_measurements

_NOT_AMONG_THE_WORST = f"only the {tol.MOST_POINTS} worst points get it, without --thorough"
_NOT_IN_THE_WORST_BATCH = "the worst batch does not solve this point; use --thorough"


class Inspection(NamedTuple):
    """The costly readings of each point, and on how many samples any check was made."""

    readings: Mapping[str, Readings]
    samples: int | None


def inspect_worst(
    worst: Batch, points: Collection[str], samples: int, runner: Runner, plan: Plan
) -> Inspection:
    """Return the costly readings of each named point, from the worst rows of the worst batch.

    `samples` is the number in all batches.
    """
    # To name the terms of f takes one call of it, which is not worth a pass on fewer rows.
    has_checks = any(
        each.cost != "every-sample" and each is not TERMS
        for name in points
        for each in plan.wanted_at(name)
    )
    batch = worst
    if has_checks:
        batch = narrowed(worst, subset_size(worst, samples, plan.settings), runner, plan)
    names = [point.name for point in batch.points]
    readings = dict(zip(names, inspect_batch(batch, plan), strict=True))
    for name in points:
        if name not in readings:
            costly = [each.name for each in plan.wanted_at(name) if each.cost != "every-sample"]
            readings[name] = Readings(gaps=dict.fromkeys(costly, _NOT_IN_THE_WORST_BATCH))
    return Inspection(readings, batch.size if has_checks else None)


def subset_size(batch: Batch, samples: int, settings: Settings) -> int:
    """Return how many rows of a batch may get the costly checks, in an audit of so many `samples`.

    Unless the settings say, that is as many as take little work, by itself or beside the survey's.
    Under `strict` these checks decide the verdict, so their work is no reason to take fewer.
    """
    if settings.subset is not None:
        return settings.subset
    if settings.strict:
        return tol.MOST_INSPECTED
    work = sum(point.probe.samples.width * own_depth(point.probe) for point in batch.points)
    cheap = tol.CHEAP_INSPECTION // max(1, work)
    affordable = max(cheap, int(tol.INSPECTED_SHARE * samples), tol.FEWEST_INSPECTED)
    return min(affordable, tol.MOST_INSPECTED)


def inspect_batch(batch: Batch, plan: Plan) -> list[Readings]:
    """Return the costly readings of each point of a batch whose other readings are known."""
    ranked = sorted(batch.points, key=lambda point: -point.severity().max().item())
    if plan.settings.effort != "thorough":
        ranked = ranked[: tol.MOST_POINTS]
    among_the_worst = {point.name for point in ranked}
    tasks, withheld = [], []
    for point in batch.points:
        wanted, gaps = plan.wanted_at(point.name), {}
        if point.name not in among_the_worst:
            gaps = {m.name: _NOT_AMONG_THE_WORST for m in wanted if m.cost == "worst-points"}
        withheld.append(Readings(gaps=gaps))
        known = point.readings.merged(withheld[-1])
        tasks.append(Task(point.probe, [measurement.name for measurement in wanted], known))
    taken = take_measurements(plan.measurements, tasks, plan.stages)
    return [new.merged(gaps) for new, gaps in zip(taken, withheld, strict=True)]


def narrowed(batch: Batch, most: int, runner: Runner, plan: Plan) -> Batch:
    """Return the `most` worst rows as a batch of their own, at the states that they had.

    The model runs again on them, and each point keeps the readings that it has. If that ends
    elsewhere, as it may under a stopping test on the whole batch, the batch is returned whole.
    """
    rows = _worst_rows(batch, runner.subject, most)
    if rows is None:
        return batch
    with plan.stages.timed("forward_pass"):
        forward_pass = runner.capture(batch.forward_pass.call.take(rows))
    if forward_pass.error:  # The model takes only batches of its own size.
        return batch
    real = runner.subject.real_positions(forward_pass.call, plan.settings.mask)
    points = []
    with taking_turns():
        for point in batch.points:
            twin = forward_pass.counterpart(point.probe.equilibrium, batch.forward_pass)
            same = _in_another_pass(point, twin, rows, real, plan) if twin else None
            if same is None:
                return batch
            points.append(same)
    return with_reruns(Batch(forward_pass, points), runner, plan)


def _worst_rows(batch: Batch, subject: Subject, most: int) -> Tensor | None:
    """Return the finite rows of greatest severity at any point, or `None` to keep all rows."""
    if not batch.points or pickable_rows(batch, subject) is None:
        return None
    each = torch.stack([point.severity() for point in batch.points])
    severity = each.amax(0).masked_fill(each.isneginf().any(0), -math.inf)
    count = min(most, int(severity.isfinite().sum()))
    if not 0 < count < len(severity):
        return None
    return severity.argsort(descending=True, stable=True)[:count]


def _in_another_pass(
    point: BatchPoint, twin: Equilibrium, rows: Tensor, real: Tensor | None, plan: Plan
) -> BatchPoint | None:
    """Return a point's `rows` as a probe of its `twin`, or `None` if that ended on other states."""
    own, probe = point.probe, split_state(twin, point.probe.subject, plan, 0).probe
    if (probe.samples.count, probe.samples.width) != (len(rows), own.samples.width):
        return None
    probe = probe.split(probe.layout, [own.indices[row] for row in rows.tolist()])
    probe = without_padding(point._replace(probe=probe), real).probe
    rows = rows.to(own.z.device)
    z = probe.samples.join(own.samples.split(own.z)[rows])
    if not (probe.samples.norms(probe.z - z) <= own.targets.residual * own.scale[rows]).all():
        return None
    return point._replace(probe=probe.at(z))
