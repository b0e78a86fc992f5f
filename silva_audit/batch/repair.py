"""A repair of files, as the command runs it: a new model file, and the reports before and after."""

import hashlib
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from ..engine.repair.request import Request
from ..engine.repair.result import Repair
from ..engine.repair.run import run_repair
from ..errors import AuditError
from ..load.rewrite import Rewritten, StoredModel
from ..render.atomic import write_atomically
from ..render.outdated import reports_on_disk
from ..render.report import Report
from ..render.stamp import move_report
from ..runtime.progress import Progress
from .destination import Destination, Inputs, stem_of
from .job import Job
from .lock import locked
from .places import place_of
from .same_model import solves_alike


@dataclass(frozen=True)
class RepairJob:
    """The repair of one model file, into `folder`. No file among `inputs` is ever written."""

    job: Job
    request: Request
    folder: Path
    formats: tuple[str, ...]
    inputs: Inputs

    @property
    def checkpoint(self) -> Path:
        """The file from which an interrupted repair goes on. A finished one deletes it."""
        return (
            self.folder
            / f".{stem_of(self.job.model)}.{place_of(self.job.model, self.folder)}.repairing"
        )

    def run(self, progress: Progress, give_up: Callable[[], object]) -> tuple[Repair, list[Path]]:
        """Return the repair and the files that were written. `give_up` is as for `Job.run`."""
        job = self.job
        self._check_destinations()
        with job.opened(give_up) as opened:
            if opened.origin.data.synthetic:
                raise AuditError("a repair keeps the model's answers on real inputs; pass --data")
            stored = StoredModel(
                opened.folder or job.model,
                opened.subject.root,
                factory=job.factory,
                imports=job.imports,
                trust=job.trust,
                limits=job.settings.limits,
            )
            if not all(solves_alike(opened, module) for module in stored.rebuilt):
                raise AuditError(
                    f"{job.model} holds a whole model that solves otherwise than the one that "
                    "--model builds, and the new file would too. Pass --import in place of --model "
                    "to repair the saved model, or save its state_dict() to repair the built one"
                )
            request = replace(
                self.request,
                checkpoint=self.checkpoint,
                stores_settings=bool(stored.modules),
                factory=(job.factory or "", *job.arguments),
            )
            command = job.command.replace("silva-audit", "silva-audit repair", 1)
            repair = run_repair(
                opened.subject,
                opened.inputs,
                opened.plan,
                replace(opened.origin, command=" ".join([command, *self.request.flags])),
                request,
                labels=opened.labels,
                baseline=opened.baseline,
                progress=progress,
            )
        with locked(self.folder):
            repair, paths = self._write(repair, stored)
        self.checkpoint.unlink(missing_ok=True)
        return repair, paths

    def _model_path(self, outcome: str) -> Path:
        """Return the new model's path: the old name, with the `outcome` before its suffix."""
        stem, name = stem_of(self.job.model), self.job.model.absolute().name
        return self.folder / f"{stem}.{outcome}{name.removeprefix(stem)}"

    def _reports(self, outcome: str) -> Destination:
        """Return where the reports go that are of the old model ("before") or of a new one."""
        model = self.job.model if outcome == "before" else self._model_path(outcome)
        stem = f"{stem_of(self.job.model)}.{outcome}"
        return Destination(
            self.folder, stem, self.formats, self.inputs, place_of(model, self.folder)
        )

    def _check_destinations(self) -> None:
        """Raise `AuditError` now if a file could not be written, rather than waste a repair."""
        for outcome in ("before", "repaired", "attempt"):
            self._reports(outcome).check()
        for path in (self._model_path("repaired"), self._model_path("attempt"), self.checkpoint):
            if path in self.inputs:
                raise AuditError(
                    f"{path} is an input, and would be overwritten; pass another --out"
                )

    def _write(self, repair: Repair, stored: StoredModel) -> tuple[Repair, list[Path]]:
        """Write the files. Return the repair, with notes on them, and their paths.

        A model that fell short gets another name, so that no script takes it for a repaired one.
        """
        outcome = "repaired" if repair.succeeded else "attempt"
        paths, notes = [], list(repair.notes)
        if not repair.succeeded and self._model_path("repaired").exists():
            notes.append(f"{self._model_path('repaired').name} is from an earlier run.")
        if repair.changes and not stored.modules:
            notes.append("A file of weights holds no solver settings, so make that edit yourself.")
        if repair.succeeded or repair.weights or repair.changes:
            for module in stored.modules:
                repair.apply(module)
            path, new = self._model_path(outcome), stored.rewritten(repair.weights)
            notes += self._keep_earlier(outcome, new)
            write_atomically(new.files(path))
            # The report holds only with the edits that the new file could not take.
            edits = [] if stored.modules else [f"only if you {e}" for e in repair.edits.values()]
            repair = replace(
                repair, after=self._as_report_of(path, new.sha256, repair.after, edits)
            )
            paths, notes = [path, *self._reports(outcome).write(repair.after)], notes + new.notes
        return replace(repair, notes=notes), paths + self._reports("before").write(repair.before)

    def _keep_earlier(self, outcome: str, new: Rewritten) -> list[str]:
        """Rename another model that has the new one's path, with its reports. Return a note on it.

        It may be an earlier repair of this model, or that of a namesake.
        """
        path = self._model_path(outcome)
        earlier = {file: file.read_bytes() for file in (path, *path.rglob("*")) if file.is_file()}
        if not earlier or earlier == new.files(path):
            return []
        content = b"".join(earlier[file] for file in sorted(earlier))
        kept = f"{outcome}.{hashlib.sha256(content).hexdigest()[:8]}"
        if self._model_path(kept).is_dir():  # It has this content, and a rename cannot replace it.
            shutil.rmtree(self._model_path(kept))
        path.replace(self._model_path(kept))
        for report in reports_on_disk(self.folder, self._reports(outcome).stem):
            if report not in self.inputs:
                move_report(report, report.with_stem(self._reports(kept).stem))
        return [
            f"The earlier {path.name} is kept as {self._model_path(kept).name}, with its reports."
        ]

    def _as_report_of(
        self, path: Path, digest: str, report: Report, conditions: list[str]
    ) -> Report:
        """Return a report that names the new file as its model, under these conditions."""
        place = place_of(path, self.folder)
        note = "; ".join(filter(None, (report.provenance.model.note, *conditions))) or None
        names = {"name": path.name, "sha256": digest, "place": place, "note": note}
        source = report.provenance.model.model_copy(update=names)
        provenance = report.provenance.model_copy(update={"model": source})
        return report.model_copy(update={"provenance": provenance})
