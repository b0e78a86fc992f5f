"""Taking measurements in order. This is the only place that catches their exceptions."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

from ..errors import AuditError, describe
from ..measure.measurement import Measurement, PointFields, Records, Unmeasurable
from ..measure.probe import Probe
from ..report.record import Evidence
from ..runtime.snapshot import taking_turns
from ..runtime.stages import Stages
from .readings import Readings

Result = TypeVar("Result")


@dataclass(frozen=True)
class Gap:
    """Why something could not be measured."""

    reason: str


class Task(NamedTuple):
    """A point of one batch, the measurements wanted there, and what earlier stages gave."""

    probe: Probe
    wanted: Collection[str]
    known: Readings = Readings()


def take_measurements(
    order: Sequence[Measurement], tasks: Sequence[Task], stages: Stages | None = None
) -> list[Readings]:
    """Return the new readings of each task, which are the points of a batch in solve order.

    Each measurement in `order` is taken at every point before the next begins, so the points share
    its forward passes. Every one that is wanted, and not known, gives a record or a gap. Each
    is one of the `stages`.
    """
    stages = stages or Stages()
    records = [dict(task.known.records) for task in tasks]
    gaps = [dict(task.known.gaps) for task in tasks]
    for position, measurement in enumerate(order):
        name = measurement.name
        due = [
            (k, task.probe)
            for k, task in enumerate(tasks)
            if name in task.wanted and name not in records[k] and name not in gaps[k]
        ]
        if measurement.prepare and len(due) > 1:
            with stages.timed(name, position / len(order)), taking_turns():
                for k, probe in due:
                    if records[k].keys() >= set(measurement.requires):
                        attempt(probe, partial(measurement.prepare, probe))  # `take` says why not.
        with taking_turns():
            for k, probe in due:
                with stages.timed(name, (position + k / len(tasks)) / len(order)):
                    outcome = _take(measurement, probe, records[k], gaps[k], records[:k])
                if isinstance(outcome, Gap):
                    gaps[k][name] = outcome.reason
                else:
                    records[k][name] = outcome
    return [
        Readings(_without(records[k], task.known.records), _without(gaps[k], task.known.gaps))
        for k, task in enumerate(tasks)
    ]


def attempt(probe: Probe, work: Callable[[], Result]) -> Result | Gap:
    """Return what `work` does with f bound as in its solve, or the reason why it raised.

    A model's code may fail anywhere, and that must cost only the one measurement.
    """
    try:
        probe.equilibrium.bindings.restore()
        return work()
    except (Unmeasurable, AuditError) as error:
        return Gap(str(error) or describe(error))
    except Exception as error:
        return Gap(describe(error))


def _take(
    measurement: Measurement,
    probe: Probe,
    records: dict[str, Any],
    gaps: dict[str, str],
    upstream: Sequence[dict[str, Any]],
) -> Evidence | Gap:
    """Return a measurement's record, or its gap, which may be that of one that it requires."""
    for name in measurement.requires:
        if name not in records:
            return Gap(gaps.get(name, f"the measurement {name} was not taken"))
    names = (*measurement.requires, *measurement.uses)
    given = Records({name: records[name] for name in names if name in records}, upstream)
    return attempt(probe, partial(_checked_record, measurement, probe, given))


def _checked_record(measurement: Measurement, probe: Probe, records: Records) -> Evidence:
    """Return a measurement's record, or raise if that is nothing which a report can hold."""
    record: object = measurement.take(probe, records)
    if not isinstance(record, Evidence):
        raise Unmeasurable(f"{measurement.name} returned a {type(record).__name__} and no Evidence")
    if not isinstance(record, PointFields):
        record.model_dump(mode="json")  # It raises for a tensor, say, and here that costs no audit.
    return record


def _without(items: dict[str, Any], known: Collection[str]) -> dict[str, Any]:
    return {name: item for name, item in items.items() if name not in known}
