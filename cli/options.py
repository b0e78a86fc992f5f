"""The flags that an audit and a sweep share."""

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from silva_audit.batch.shareable import shareable_path
from silva_audit.errors import AuditError
from silva_audit.runtime.locations import is_hub_name

if TYPE_CHECKING:
    from silva_audit.batch.job import Job
    from silva_audit.settings import Settings

# The panels of --help.
_FILES, _OUTPUT, _GATE, _COST, _PAPER = "Model and data", "Output", "Gate", "Cost", "Provenance"
# The flags whose values go as they are into the settings of the same names.
_SETTING_FLAGS = (
    "expect",
    "mask",
    "strict",
    "max_residual",
    "max_radius",
    "allowed_share",
    "batch_size",
    "device",
    "memory_mib",
    "timeout",
    "seed",
)


def model_path(typed: str) -> Path:
    """Return the path of a MODEL. One typed as `./a/b` or `a/b/` is never taken for a hub name."""
    path = Path(typed)
    return path.absolute() if is_hub_name(path) and typed != path.as_posix() else path


def _flag(panel: str, text: str, *names: str, **details: Any) -> Any:
    """Return a typer option with this help `text`, shown in a `panel` of --help."""
    # An unreadable file is the job's error, since that outdates the earlier report.
    return typer.Option(
        *names,
        readable=False,
        help=text,
        rich_help_panel=panel,
        show_default=False,
        **details,
    )


def _number_flag(panel: str, text: str, kind: type[int | float], metavar: str | None = None) -> Any:
    """Return an option for a number. Other text is kept, for the settings to refuse.

    Refused here, it would leave the earlier report looking current.
    """

    def parse(typed: str) -> object:
        try:
            return kind(typed)
        except ValueError:
            return typed

    metavar = metavar or ("N" if kind is int else "X")
    return _flag(panel, text, metavar=metavar, parser=parse)


def _format_flag(default: str) -> Any:
    text = f"Any of html,json,md,tex,junit, or a plug-in's; {default} by default."
    return _flag(_OUTPUT, text, "--format", metavar="LIST")


Out = Annotated[
    Path, _flag(_OUTPUT, "Folder for the reports; reports/ by default.", "--out", metavar="DIR")
]
Formats = Annotated[list[str] | None, _format_flag("html,json")]
RenderFormats = Annotated[list[str] | None, _format_flag("html")]


def split(values: list[str] | None) -> tuple[str, ...]:
    """Return the items of a flag that is repeated, or holds a list with commas or spaces."""
    return tuple(re.findall(r"[^,;\s]+", " ".join(values or ()).lower()))


@dataclass(frozen=True)
class Options:
    """The flags as they were typed, with `None` for one that was not given."""

    data: Annotated[
        str | None,
        _flag(
            _FILES,
            "Inputs: a tensor file, table, image folder, bundled set or file.py:function.",
            metavar="FILE",
        ),
    ] = None
    target: Annotated[
        str | None,
        _flag(_FILES, "The labels' column or key: scored, and not fed in.", metavar="COLUMN"),
    ] = None
    metric: Annotated[
        str | None,
        _flag(
            _FILES,
            "accuracy, cross-entropy, mse, psnr or file.py:function; by default the labels choose.",
            metavar="NAME",
        ),
    ] = None
    mask: Annotated[
        str | None, _flag(_FILES, "The argument that marks padding.", metavar="NAME")
    ] = None
    factory: Annotated[
        str | None,
        _flag(
            _FILES, "Builds the module for a file of weights.", "--model", metavar="file.py:factory"
        ),
    ] = None
    arguments: Annotated[
        list[str] | None,
        _flag(
            _FILES,
            "An argument for the factory, or an entry of a transformers config; may be repeated.",
            "--arg",
            metavar="NAME=VALUE",
        ),
    ] = None
    imports: Annotated[
        list[Path] | None,
        _flag(
            _FILES, "Defines the classes of a whole saved module.", "--import", metavar="file.py"
        ),
    ] = None
    key: Annotated[str | None, _flag(_FILES, "The checkpoint entry that holds the weights.")] = None
    trust: Annotated[
        bool, _flag(_FILES, "Unpickle anything, which runs the file's code.", "--trust")
    ] = False
    input_shape: Annotated[
        str | None,
        _flag(_FILES, "Shape of synthetic inputs, batch axis first.", metavar="8,3,32,32"),
    ] = None
    out: Out = Path("reports")
    formats: Formats = None
    config: Annotated[
        Path | None,
        _flag(_GATE, "Settings; the nearest pyproject.toml by default.", metavar="FILE"),
    ] = None
    baseline: Annotated[
        Path | None, _flag(_GATE, "Fail if clearly worse than this report.", metavar="OLD.json")
    ] = None
    expect: Annotated[
        str | None,
        _flag(
            _GATE, "fixed-point, the default, or fixed-depth for a looped model.", metavar="KIND"
        ),
    ] = None
    strict: Annotated[
        bool | None, _flag(_GATE, "Turn warnings into failures.", "--strict/--no-strict")
    ] = None
    max_residual: Annotated[
        float | None, _number_flag(_GATE, "Largest relative residual; 1e-3 by default.", float)
    ] = None
    max_radius: Annotated[
        float | None, _number_flag(_GATE, "Limit of the damped radius; 1 by default.", float)
    ] = None
    allowed_share: Annotated[
        float | None, _number_flag(_GATE, "Share of samples that may miss; 0 by default.", float)
    ] = None
    select: Annotated[list[str] | None, _flag(_GATE, "Run only these rules.", metavar="RULES")] = (
        None
    )
    ignore: Annotated[list[str] | None, _flag(_GATE, "Skip these rules.", metavar="RULES")] = None
    quick: Annotated[bool, _flag(_COST, "Keep only the rules that can fail.", "--quick")] = False
    thorough: Annotated[
        bool, _flag(_COST, "Run the costly checks on every sample.", "--thorough")
    ] = False
    batch_size: Annotated[int | None, _number_flag(_COST, "Samples to hold at once.", int)] = None
    device: Annotated[str | None, _flag(_COST, "Where to run, such as cuda; cpu by default.")] = (
        None
    )
    memory_mib: Annotated[
        int | None, _number_flag(_COST, "Budget for Krylov bases; 512 by default.", int)
    ] = None
    timeout: Annotated[
        float | None, _number_flag(_COST, "Give up on an audit after this long.", float, "SECONDS")
    ] = None
    seed: Annotated[
        int | None, _number_flag(_PAPER, "Seeds every random choice; 0 by default.", int)
    ] = None
    data_name: Annotated[str | None, _flag(_PAPER, "The data set's name.")] = None
    data_source: Annotated[str | None, _flag(_PAPER, "Where the data comes from.")] = None
    data_licence: Annotated[
        str | None, _flag(_PAPER, "The data's licence.", "--data-licence", "--data-license")
    ] = None
    data_split: Annotated[str | None, _flag(_PAPER, "The split that is audited.")] = None
    bibtex: Annotated[
        Path | None, _flag(_PAPER, "Your own references, to cite as well.", metavar="FILE")
    ] = None

    @property
    def format_names(self) -> tuple[str, ...]:
        """The names of the formats to write."""
        return split(self.formats) or ("html", "json")

    @property
    def own_files(self) -> tuple[Path, ...]:
        """Every file that a flag names."""
        from silva_audit.batch.job import file_of, metric_file

        named = (self.config, self.bibtex, self.baseline, *map(file_of, (self.data, self.factory)))
        return (*filter(None, (*named, metric_file(self.metric))), *(self.imports or ()))

    def _overrides(self) -> dict[str, Any]:
        """Return the settings that the given flags of the same names override."""
        values = {name: getattr(self, name) for name in _SETTING_FLAGS}
        values |= {"select": split(self.select) or None, "ignore": split(self.ignore) or None}
        return {name: value for name, value in values.items() if value is not None}

    def _dataset(self) -> dict[str, str]:
        """Return what the flags `--data-name` and the like say about the data set."""
        stated = {
            name: getattr(self, f"data_{name}") for name in ("name", "source", "licence", "split")
        }
        return {name: value for name, value in stated.items() if value is not None}

    def _effort(self) -> str | None:
        """Return the effort that a flag asks for, if one does."""
        if self.quick and self.thorough:
            raise AuditError("--quick and --thorough exclude each other")
        if self.quick:
            return "quick"
        return "thorough" if self.thorough else None

    def settings(self) -> "Settings":
        """Return the settings of `--config` or the nearest pyproject.toml, changed by the flags."""
        from silva_audit.rules.registry import all_rules, check_rule_names
        from silva_audit.settings import Settings

        effort, overrides = self._effort(), self._overrides()
        settings = Settings.read(self.config) if self.config else Settings.find()
        rules = all_rules()
        check_rule_names(settings, rules)
        try:
            settings = settings.replace(**overrides)
            check_rule_names(settings, rules)
        except AuditError as error:
            raise AuditError(str(error).replace("settings: ", "--", 1)) from None
        # A flag wins over a point's own table too, and --select over an `ignore` in the file.
        points = {
            name: table.model_dump(exclude=set(overrides))
            for name, table in settings.points.items()
        }
        top_level = {"ignore": settings.ignore}
        if "select" in overrides and "ignore" not in overrides:
            selected = settings.select or ()
            for table in (top_level, *points.values()):
                if table.get("ignore"):
                    table["ignore"] = tuple(r for r in table["ignore"] if r not in selected)
        return settings.replace(
            **top_level,
            points=points,
            effort=effort,
            dataset=settings.dataset.model_dump() | self._dataset(),
            bibtex=self._references(settings.bibtex),
        )

    def _references(self, bibtex: str) -> str:
        """Return the settings' BibTeX and the flag's, checked now so that they waste no audit."""
        from silva_audit.engine.citations import user_citations

        if self.bibtex:
            try:
                bibtex = f"{bibtex}\n{self.bibtex.read_text('utf-8-sig')}"
            except OSError as error:
                raise AuditError(f"cannot read {self.bibtex}: {error.strerror}") from None
            except ValueError:
                raise AuditError(f"{self.bibtex} is not UTF-8 text; save it as that") from None
        user_citations(bibtex)
        return bibtex

    def _flags(self) -> tuple[str, ...]:
        """Return the words of the flags that change the report, to be repeated in it."""
        values = self._overrides()
        values |= {f"data_{name}": value for name, value in self._dataset().items()}
        if effort := self._effort():
            values[effort] = True
        if self.config:
            values["config"] = shareable_path(self.config)
        if self.bibtex:
            values["bibtex"] = shareable_path(self.bibtex)
        words: list[str] = []
        for name, value in values.items():
            flag = name.replace("_", "-")
            if isinstance(value, bool):
                words.append(f"--{flag}" if value else f"--no-{flag}")
            elif isinstance(value, tuple):
                words += [f"--{flag}", ",".join(value)]
            else:
                words += [f"--{flag}", str(value)]
        return tuple(words)

    def job(self, model: Path) -> "Job":
        """Return the job that audits `model` with these flags."""
        from silva_audit.batch.job import Job

        return Job(
            model=model,
            settings=self.settings(),
            data=self.data,
            target=self.target,
            metric=self.metric,
            factory=self.factory,
            arguments=tuple(self.arguments or ()),
            imports=tuple(self.imports or ()),
            key=self.key,
            trust=self.trust,
            input_shape=self._shape(),
            baseline=self.baseline,
            flags=self._flags(),
            out=self.out,
        )

    def _shape(self) -> tuple[int, ...] | None:
        """Return the sizes that `--input-shape` gives, if it was given."""
        if self.input_shape is None:
            return None
        if self.data is not None:
            raise AuditError("--input-shape is for synthetic inputs, so it excludes --data")
        sizes = re.findall(r"[^,xX\s()\[\]]+", self.input_shape)
        if not sizes or not all(size.isdecimal() and int(size) > 0 for size in sizes):
            raise AuditError(
                f"--input-shape takes sizes such as 8,3,32,32, not {self.input_shape!r}"
            )
        return tuple(map(int, sizes))


def with_options(command: Callable[..., None]) -> Callable[..., None]:
    """Return the command with a flag for each field of `Options`, gathered into its `options`."""
    shared = inspect.signature(Options).parameters
    own = [p for p in inspect.signature(command).parameters.values() if p.name != "options"]

    @functools.wraps(command)
    def run(**flags: Any) -> None:
        command(options=Options(**{name: flags.pop(name) for name in shared}), **flags)

    parameters = [*own, *shared.values()]
    vars(run)["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
