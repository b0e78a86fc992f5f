"""An audit of files, as the command runs it and as a sweep hands it to a worker."""

import os
import shlex
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..render.report import Report
from ..report.document import INPUTS_IN_MODEL_FILE, Data
from ..runtime.installation import require_own_core
from ..runtime.progress import Progress
from ..settings import Settings
from .places import place_of
from .shareable import shareable_path

if TYPE_CHECKING:
    from ..engine.audit import Origin
    from ..engine.plan import Plan
    from ..runtime.subject import Subject

_GRACE_SECONDS = 3.0  # For an audit that is past its timeout to unwind by itself.


def file_of(spec: str | None) -> Path | None:
    """Return the file or folder that a `--data` or `--model` value names, if it names one."""
    if not spec:
        return None
    without_function = spec.rpartition(":")[0]
    candidates = (Path(name).expanduser() for name in (spec, without_function) if name)
    return next((path for path in candidates if os.path.lexists(path)), None)


def metric_file(spec: str | None) -> Path | None:
    """Return the file that a `--metric` value names. A built-in metric's name is never one."""
    return file_of(spec) if ":" in (spec or "") else None


def _shareable_argument(argument: str) -> str:
    """Return a value of `--arg` for the report, in which a path must name no user."""
    name, equals, value = argument.partition("=")
    is_path = Path(value).is_absolute() or os.path.lexists(value)
    return name + equals + (shareable_path(value) if is_path else value)


@dataclass(frozen=True)
class Job:
    """One model to audit. The fields from `data` to `baseline` hold the command's flags.

    Attributes:
        factory: The value of `--model`.
        arguments: The values of `--arg`, each NAME=VALUE.
        flags: The words of the flags that changed `settings`, to repeat in the report.
        folder: The working folder, to which the paths are relative.
        out: The folder that the reports go to.
    """

    model: Path
    settings: Settings
    data: str | None = None
    target: str | None = None
    metric: str | None = None
    factory: str | None = None
    arguments: tuple[str, ...] = ()
    imports: tuple[Path, ...] = ()
    key: str | None = None
    trust: bool = False
    input_shape: tuple[int, ...] | None = None
    baseline: Path | None = None
    flags: tuple[str, ...] = ()
    folder: Path = field(default_factory=Path.cwd)
    out: Path = Path()

    @property
    def files(self) -> list[Path]:
        """The files that the job reads, the model first."""
        named = (self.model, file_of(self.data), file_of(self.factory), self.baseline)
        return [*filter(None, (*named, metric_file(self.metric))), *self.imports]

    @property
    def command(self) -> str:
        """The command that repeats this audit, from the same folder. It names no user."""
        words = ["silva-audit", shareable_path(self.model)]
        if self.data:
            words += ["--data", shareable_path(self.data)]
        if self.target:
            words += ["--target", self.target]
        if self.metric:
            words += ["--metric", shareable_path(self.metric)]
        if self.factory:
            words += ["--model", shareable_path(self.factory)]
        for argument in self.arguments:
            words += ["--arg", _shareable_argument(argument)]
        for path in self.imports:
            words += ["--import", shareable_path(path)]
        if self.key:
            words += ["--key", self.key]
        if self.input_shape:
            words += ["--input-shape", ",".join(map(str, self.input_shape))]
        if self.baseline:
            words += ["--baseline", shareable_path(self.baseline)]
        if self.trust:
            words.append("--trust")
        return shlex.join([*words, *self.flags])

    @property
    def runs_code(self) -> bool:
        """Whether Python of the user's may run."""
        names_function = any(":" in (spec or "") for spec in (self.data, self.metric))
        return bool(self.factory or self.imports or self.trust or names_function)

    @property
    def overdue(self) -> str:
        """The error of an audit that has outlived its timeout."""
        return f"the audit did not end within the timeout of {self.settings.timeout:g} s"

    def run(self, progress: Progress | None = None, *, give_up: Callable[[], object]) -> Report:
        """Return the report, having loaded and audited the model within one timeout."""
        with self.opened(give_up) as job:
            from ..engine.audit import run_audit

            return run_audit(
                job.subject,
                job.inputs,
                job.plan,
                job.origin,
                labels=job.labels,
                baseline=job.baseline,
                progress=progress,
            )

    @contextmanager
    def opened(self, give_up: Callable[[], object]) -> Iterator["OpenJob"]:
        """Yield what the files hold. The loading and the block share one timeout.

        A model that catches every exception, or is stuck in native code, outlives the timeout.
        Then another thread calls `give_up`, which must end the process.
        """
        require_own_core()
        from ..runtime.deadline import deadline

        with _last_resort(self.settings.timeout, give_up), deadline(self.settings.timeout):
            yield self._load()

    def _load(self) -> "OpenJob":
        from ..engine.audit import Origin
        from ..engine.plan import make_plan
        from ..load import load_data, load_model
        from ..load.keywords import parse_arguments
        from ..load.metric import load_metric
        from ..load.synthetic import synthesise
        from ..runtime.subject import Subject

        settings, labels = self.settings, None
        baseline = Report.load(self.baseline) if self.baseline else None
        plan = make_plan(settings, metric=load_metric(self.metric))
        loaded = load_model(
            self.model,
            factory=self.factory,
            arguments=parse_arguments(self.arguments),
            imports=self.imports,
            key=self.key,
            trust=self.trust,
            limits=settings.limits,
        )
        if self.data is not None:
            given = load_data(
                self.data,
                loaded.model,
                target=self.target,
                batch_size=settings.batch_size,
                trust=self.trust,
                limits=settings.limits,
                model_folder=loaded.folder,
            )
            inputs, data, labels = given.inputs, given.data, given.labels
        elif loaded.inputs is not None and self.input_shape is None:
            inputs, labels = loaded.inputs, loaded.labels
            data = Data(name=INPUTS_IN_MODEL_FILE + loaded.source.name, sha256=loaded.source.sha256)
            data = data.model_copy(update=loaded.dataset)
        else:
            inputs = synthesise(loaded.model, shape=self.input_shape, seed=settings.seed)
            data = Data(name="synthetic", synthetic=True)
        source = loaded.source.model_copy(update={"place": place_of(self.model, self.out)})
        origin = Origin(source, data, self.command)
        return OpenJob(Subject(loaded.model), inputs, labels, plan, origin, baseline, loaded.folder)


@dataclass(frozen=True)
class OpenJob:
    """A job whose files have been read: the arguments of `run_audit`."""

    subject: "Subject"
    inputs: Any
    labels: Any
    plan: "Plan"
    origin: "Origin"
    baseline: Report | None
    folder: Path | None = None
    """The model's, if it is saved as one. That of a hub name is in the hub's cache."""


@contextmanager
def _last_resort(timeout: float | None, give_up: Callable[[], object]) -> Iterator[None]:
    """Call `give_up` from another thread if the block still runs well after its `timeout`."""
    if not timeout:
        yield
        return
    timer = threading.Timer(timeout + _GRACE_SECONDS, give_up)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
