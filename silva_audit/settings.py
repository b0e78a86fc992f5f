"""One typed settings object for the API, the flags and `[tool.silva-audit]`.

No setting is a path, so a settings file cannot make an audit read or write elsewhere.
"""

import difflib
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationError,
    model_validator,
)

from .errors import AuditError

MIB = 2**20
_LARGEST_FILE = 4 * MIB


def hyphenated(name: str) -> str:
    """Return a key or a rule's name as we spell it: in lower case, with hyphens."""
    return name.strip().lower().replace("_", "-")


def suggestion(word: str, known: list[str]) -> str:
    """Return the end of an error message, with the known word that was probably meant."""
    close = difflib.get_close_matches(hyphenated(word), known, n=1)
    return f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(known)}"


RuleName = Annotated[str, AfterValidator(hyphenated)]
"""Which rules exist depends on the plug-ins, so an audit checks the names when it starts."""
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False, strict=True)]
Count = Annotated[int, Field(ge=1, strict=True)]
Share = Annotated[float, Field(ge=0, lt=1, strict=True)]
Expectation = Literal["fixed-point", "fixed-depth"]
"""What a loop is meant to do: reach an equilibrium, or run a set number of steps."""


class _Table(BaseModel):
    """A frozen table whose keys may be spelt with hyphens or underscores."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        alias_generator=lambda name: name.replace("_", "-"),
        populate_by_name=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, table: Any) -> Any:
        known = [name.replace("_", "-") for name in cls.model_fields]
        seen = set()
        for key in table if isinstance(table, dict) else ():
            spelt = key.replace("_", "-")
            if spelt not in known:
                raise ValueError(f"unknown key {key!r}; {suggestion(key, known)}")
            if spelt in seen:
                raise ValueError(f"{spelt} is given twice")
            seen.add(spelt)
        return table


class Waiver(_Table):
    """Accepts what a rule found, for the whole model or for one point or module."""

    rule: RuleName
    reason: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
    point: str | None = None
    where: str | None = None


class Dataset(_Table):
    """What the report says about the data. Bundled sets fill in their own."""

    name: str | None = None
    source: str | None = None
    licence: str | None = None
    split: str | None = None


class Limits(_Table):
    """Input past one of these is refused before it is unpacked or run.

    A table may also have at most 65,536 columns. Without `--trust`, a `torch.save` file may not be
    compressed, contain itself, or repeat shared parts by more than 2,000,000 values.

    Attributes:
        unpacked_mib: A file's unpacked size, and the sum of its tensors' sizes. A CSV counts 8
            times its size, and a pickle may have 1,024 instructions for each MiB.
        tensor_elements: One tensor's declared size. Elements that a view repeats count 64 times.
        nesting: Containers and objects inside each other. A submodule takes two levels.
        iterations: `max_iter`, and every other loop count that a listed class holds.
    """

    unpacked_mib: Count = 16_384
    tensor_elements: Count = 2**32
    nesting: Count = 200
    iterations: Count = 100_000


class PointSettings(_Table):
    """What one point may set for itself."""

    expect: Expectation | None = None
    max_residual: Positive | None = None
    max_radius: Positive | None = None
    allowed_share: Share | None = None
    select: tuple[RuleName, ...] | None = None
    ignore: tuple[RuleName, ...] | None = None


class Settings(_Table):
    """Thresholds, rule selection and the cost of an audit; `docs/settings.md` explains each."""

    expect: Expectation = "fixed-point"
    max_residual: Positive = 1e-3
    max_radius: Positive = 1.0
    allowed_share: Share = 0.0
    strict: bool = False
    select: Annotated[tuple[RuleName, ...], Field(min_length=1)] | None = None
    ignore: tuple[RuleName, ...] = ()
    waive: tuple[Waiver, ...] = ()
    points: dict[str, PointSettings] = {}
    effort: Literal["quick", "default", "thorough"] = "default"
    subset: Count | None = None
    mask: str | None = None
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    batch_size: Count | None = None
    device: str | None = None
    memory_mib: Count = 512
    timeout: Annotated[Positive, Field(le=1e9)] | None = None
    limits: Limits = Limits()
    dataset: Dataset = Dataset()
    bibtex: str = ""

    @classmethod
    def read(cls, path: str | Path) -> Self:
        """Return the `[tool.silva-audit]` table of a TOML file, which must have one."""
        table = _table_of(Path(path))
        if table is None:
            raise AuditError(f"{path} has no [tool.silva-audit] table")
        return cls._checked(table, str(path))

    @classmethod
    def find(cls) -> Self:
        """Return the table of the nearest `pyproject.toml` at or above the working folder."""
        for folder in (Path.cwd(), *Path.cwd().parents):
            if (path := folder / "pyproject.toml").is_file():
                return cls._checked(_table_of(path) or {}, str(path))
        return cls()

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy; a change to `None` is no change."""
        given = {key: value for key, value in changes.items() if value is not None}
        return self._checked(self.model_dump() | given, "settings")

    def at(self, point: str | None) -> Self:
        """Return the settings that hold at one point."""
        own = self.points.get(point or "")
        return self.model_copy(update=own.model_dump(exclude_none=True)) if own else self

    def residual_limit(self, rounding_floor: float) -> float:
        """Return the limit of a residual: `max-residual`, or the dtype's floor if higher."""
        return max(self.max_residual, rounding_floor)

    def rule_names(self) -> Iterator[tuple[str, str]]:
        """Yield each rule that these settings name, after the key under which they name it."""
        tables = {"": self} | {f"points.{name}.": own for name, own in self.points.items()}
        for prefix, table in tables.items():
            yield from ((f"{prefix}select", name) for name in table.select or ())
            yield from ((f"{prefix}ignore", name) for name in table.ignore or ())
        yield from (("waive.rule", waiver.rule) for waiver in self.waive)

    @classmethod
    def _checked(cls, table: Any, origin: str) -> Self:
        """Return a table as settings, or raise one `AuditError` that starts with `origin`."""
        try:
            return cls.model_validate(table)
        except ValidationError as error:
            first = error.errors()[0]
            steps = [step for step in first["loc"] if isinstance(step, str)]
            # A point's name is the one step that is not a key of ours.
            where = ".".join(
                step if steps[:k] == ["points"] else step.replace("_", "-")
                for k, step in enumerate(steps)
            )
            cause = first["msg"].removeprefix("Value error, ")
            if first["type"] in ("float_type", "int_type") and isinstance(first["input"], str):
                cause = "write the number without quotes, and with a decimal point if it has one"
            if first["type"] == "tuple_type":
                cause = 'write a list: ["a", "b"], or [[double brackets]] for a table'
            raise AuditError(": ".join(filter(None, (origin, where, cause)))) from None


def _table_of(path: Path) -> Any:
    """Return a TOML file's `[tool.silva-audit]` table, or `None` if it has none."""
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise AuditError(f"{path} is over {_LARGEST_FILE // MIB} MiB, too large for settings")
        tools = tomllib.loads(path.read_text(encoding="utf-8-sig")).get("tool")
    except OSError as error:
        raise AuditError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise AuditError(f"{path} is not valid UTF-8 TOML: {error}") from None
    if not isinstance(tools, dict):
        return None
    for name in tools:
        if name != "silva-audit" and hyphenated(name) == "silva-audit":
            raise AuditError(f"{path}: [tool.{name}] must be spelt [tool.silva-audit]")
    return tools.get("silva-audit")
