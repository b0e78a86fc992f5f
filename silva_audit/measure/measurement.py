"""What a measurement is. Defining one does not import torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from ..plugins import Plugin
from ..report.point import Point
from ..report.record import Evidence

if TYPE_CHECKING:
    from .probe import Probe

Cost = Literal["every-sample", "worst-samples", "worst-points"]


class Unmeasurable(Exception):
    """A measurement cannot be taken here. The message says why, and goes into the report."""


class Records(dict[str, Any]):
    """The records that a measurement asked for, by the names of their measurements.

    `upstream` holds the records of each point that the same forward pass solved earlier.
    """

    def __init__(self, own: Mapping[str, Any], upstream: Sequence[Mapping[str, Any]] = ()) -> None:
        super().__init__(own)
        self.upstream = upstream

    def __missing__(self, name: str) -> NoReturn:
        raise Unmeasurable(f"a measurement read the record of {name}, which is not in its requires")


@dataclass(frozen=True)
class Measurement(Plugin):
    """One thing that the audit finds out about an equilibrium, for one batch at a time."""

    take: Callable[[Probe, Records], Evidence]
    """Returns the record. It may raise anything, and then no rule that needs it passes."""
    requires: tuple[str, ...] = ()
    """The measurements without whose records it cannot be taken."""
    uses: tuple[str, ...] = ()
    """The measurements whose records it also gets, where they succeeded."""
    cost: Cost = "every-sample"
    """What it is taken on: every sample, the worst samples, or those of the worst points only."""
    always: bool = False
    """Whether it is taken even if the settings skip every rule that needs it."""
    runs_model: bool = False
    """Whether it makes forward passes of its own. Such measurements are taken last."""
    presumes_equilibrium: bool = False
    """Whether a point of fixed depth goes without it, unless a rule that runs there needs it."""
    prepare: Callable[[Probe], None] | None = None
    """Runs at each point of a batch before `take` runs at any, so that they can share work."""


class PointFields(Evidence):
    """A record whose fields become the fields of the same names in the report's `Point`.

    Those in `SAMPLE_FIELDS` have a value for each of the record's `samples`. A field that is only
    for other measurements is declared with `Field(exclude=True)`.
    """

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        super().__pydantic_init_subclass__(**kwargs)
        for name in cls.reported_fields():
            if name not in Point.model_fields:
                raise TypeError(f"{cls.__name__}.{name} is no field of Point, so it would be lost")

    @classmethod
    def reported_fields(cls) -> list[str]:
        """Return the names of the fields that go into the point."""
        fields = cls.model_fields.items()
        return [name for name, field in fields if name != "samples" and not field.exclude]
