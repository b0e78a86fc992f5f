"""The report: everything that an audit found, and all that any format is rendered from."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, get_args

from pydantic import ConfigDict, Field, ValidationError, model_validator

from ..errors import AuditError
from ..settings import Expectation, Settings
from .loops import ConsideredLoop
from .point import SAMPLE_FIELDS, Point
from .quality import Quality
from .record import Number, Record

if TYPE_CHECKING:
    import pandas as pd

SCHEMA = 1
_LARGEST_LIMIT = 1e300  # A larger one would overflow the axis of a plot.
_COLUMN_TYPES: dict[str, type] = {"finite": bool, "regime": object}
Verdict = Literal["pass", "fail", "inconclusive"]
Status = Literal["pass", "warn", "fail", "unmeasured", "waived"]
EXIT_CODES: dict[Verdict, int] = {"pass": 0, "fail": 1, "inconclusive": 3}
FIXED_POINT_RULES = ("non-finite", "not-converged", "unstable", "far-from-equilibrium")
"""The rules that together say whether a solve reached a stable fixed point."""
INPUTS_IN_MODEL_FILE = "the inputs in "
"""How the name of data starts that was saved with the model. The file's name follows."""


class Finding(Record):
    """One rule's judgement of one point, or of the whole model where `point` is `None`.

    `checked` samples were looked at and `affected` tripped the rule; `samples` lists the worst of
    those by their index in the data. An unmeasured finding makes the verdict inconclusive only if
    it is `deciding`. `waiver` is the reason given for a waived one. `techniques` names the
    published techniques that the remedy recommends, which the report cites.
    """

    rule: str
    status: Status
    point: str | None = None
    where: str | None = None
    message: str
    remedy: str = ""
    techniques: list[str] = []
    value: Number = None
    limit: Number = None
    checked: int | None = None
    affected: int = 0
    samples: list[int] = []
    deciding: bool = False
    waiver: str | None = None


class Citation(Record):
    """A work that the model or the audit used. `why` says what for."""

    key: str
    group: Literal["silva", "method", "data", "user"] = "method"
    why: str = ""
    text: str = ""
    bibtex: str = ""


class Source(Record):
    """A model or data set: its name (never a folder), and the digest of its file if it has one."""

    name: str
    sha256: str | None = None
    note: str | None = None
    place: str | None = None
    """A digest of a model file's relative path, which tells apart two files of one name."""


class Data(Source):
    """The inputs that were audited. `citation` is the key of a bundled set's reference."""

    source: str | None = None
    licence: str | None = None
    split: str | None = None
    citation: str | None = None
    synthetic: bool = False
    samples: int = 0
    inputs_digest: str | None = None
    """Of the samples themselves, whatever their order, batches and file. Older reports lack it."""
    labels_digest: str | None = None
    no_metric: str | None = None
    """Why its labels gave no metric. The note says so too."""


class Provenance(Record):
    """What it takes to get the same report again."""

    model: Source
    data: Data
    seed: int = 0
    dtype: str = "float32"
    device: str = "cpu"
    versions: dict[str, str] = {}
    command: str | None = None
    created: str = ""
    seconds: float = 0.0
    stages: dict[str, float] = {}
    """The seconds of each stage: "forward_pass", each measurement, "advice" and "other"."""
    subset: int | None = None
    """How many samples, the worst, got the costly checks. It is `None` if there were none."""


class ReportData(Record):
    """The result of an audit. `settings` holds `Settings` as a table, with hyphenated keys."""

    model_config = ConfigDict(populate_by_name=True, serialize_by_alias=True)

    schema_version: Literal[1] = Field(default=1, alias="schema")
    verdict: Verdict
    """Whether the model passed. A failure outranks what could not be measured."""
    provenance: Provenance
    """The model, the data, the seed, the versions and the command that gave this report."""
    settings: dict[str, Any] = {}
    """The limits and waivers that were in force."""
    quality: Quality | None = None
    """The metric of the model as it ran, over every sample, if there were labels or a metric."""
    points: list[Point]
    """Every place in the model that ran a solve, in the order of those solves."""
    loops: list[ConsideredLoop] = []
    """Every loop in the model's own code that was considered, with what became of it."""
    findings: list[Finding]
    """What each rule said of each point, passes included."""
    citations: list[Citation] = []
    """The works that the model, the audit or its advice used."""

    @model_validator(mode="before")
    @classmethod
    def _migrate_solvers(cls, data: Any) -> Any:
        """Return stored data with `accelerated` filled in, which reports of 0.1.0 lack."""
        if not isinstance(data, dict) or not isinstance(data.get("points"), list):
            return data
        return data | {"points": [_with_accelerated(point) for point in data["points"]]}

    def settings_at(self, point: Point) -> Settings:
        """Return settings with the two limits and the `expect` of a point, and defaults otherwise.

        A stored table may hold anything, such as a later release's keys, so only those are read.
        """
        tables: list[Any] = [self.settings]
        if isinstance(own_tables := self.settings.get("points"), dict):
            tables.append(own_tables.get(point.name))
        limits: dict[str, Any] = {}
        for table in tables:
            if isinstance(table, dict) and table.get("expect") in get_args(Expectation):
                limits["expect"] = table["expect"]
            for key in ("max-residual", "max-radius"):
                value = table.get(key) if isinstance(table, dict) else None
                if isinstance(value, int | float) and 0 < value < _LARGEST_LIMIT:
                    limits[key] = float(value)
        return Settings.model_validate(limits)

    @property
    def samples(self) -> pd.DataFrame:
        """A table with a row for each point and sample."""
        import pandas as pd

        tables = [
            pd.DataFrame(
                {"point": point.name, "sample": range(len(point.residual))}
                | {
                    name: pd.Series(getattr(point, name), dtype=_COLUMN_TYPES.get(name, float))
                    for name in SAMPLE_FIELDS
                    if getattr(point, name)
                }
            )
            for point in self.points
        ]
        empty = pd.DataFrame(columns=["point", "sample", *SAMPLE_FIELDS])
        return (
            pd.concat(tables, ignore_index=True).reindex(columns=empty.columns) if tables else empty
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the report as strict JSON data."""
        return self.model_dump(mode="json")

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Return the report that was saved as JSON at `path`, or raise `AuditError`."""
        try:
            data = json.loads(Path(path).read_bytes())
        except OSError as error:
            raise AuditError(f"cannot read {path}: {error.strerror}") from None
        except (ValueError, RecursionError) as error:
            raise AuditError(f"{path} is not a report's JSON: {error}") from None
        if not isinstance(data, dict) or "schema" not in data:
            raise AuditError(f'{path} is not a silva-audit report: it has no "schema"')
        if data["schema"] != SCHEMA:
            raise AuditError(
                f"{path} has schema {data['schema']!r} and this release reads {SCHEMA}; "
                "upgrade silva-audit"
            )
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"]))
            raise AuditError(f"{path} is not a valid report: {where}: {first['msg']}") from None


def _with_accelerated(point: Any) -> Any:
    """Return a stored point whose solver says if it is accelerated: in 0.1.0, all but Picard."""
    solver = point.get("solver") if isinstance(point, dict) else None
    if not isinstance(solver, dict) or "accelerated" in solver:
        return point
    return point | {"solver": solver | {"accelerated": solver.get("name") != "picard"}}
