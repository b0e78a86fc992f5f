"""What a reader must know before trusting the table, such as that the groups saw other data."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from ...report.document import Data
from ...report.wording import count, listed, number
from ...rules.regression import data_difference
from ...settings import Settings
from .runs import SAMPLE_FIELDS, Run
from .table import NO_POINT, Groups, Row

# These change no figure beyond chance, or are told of in another way.
_UNCOMPARED_SETTINGS = (
    "bibtex",
    "dataset",
    "device",
    "limits",
    "memory-mib",
    "seed",
    "timeout",
    "waive",
)
_LISTED = 4

Describe = Callable[[Run], str | None]


def caveats(groups: Groups, rows: Sequence[Row]) -> list[str]:
    """Return sentences for a paper's reader, those that spoil the comparison first."""
    return [
        *_about_the_data(groups),
        *_about_the_settings(groups),
        *_about_the_metric(groups, rows),
        *_about_the_medians(groups, rows),
        *_about_the_runs(groups),
        *_about_the_points(groups, rows),
    ]


def _difference(groups: Groups, describe: Describe) -> str:
    """Return who has which description, as in "1 in a, b; 2 in c", or "" if all runs have one.

    A run that is described as `None` is passed over.
    """
    holders: dict[str, Counter[str]] = {}
    for group, runs in groups.items():
        for text in filter(None, map(describe, runs)):
            holders.setdefault(text, Counter())[group] += 1
    if len(holders) < 2:
        return ""
    parts = [f"{text} in {_who(groups, counts)}" for text, counts in holders.items()]
    more = f"; and {len(parts) - _LISTED:,} more" if len(parts) > _LISTED else ""
    return "; ".join(parts[:_LISTED]) + more


def _who(groups: Groups, counts: Counter[str]) -> str:
    """Return some runs by their groups, as in "a, 2 of 3 runs of b"."""
    return listed(
        group if n == len(groups[group]) else f"{n:,} of {len(groups[group]):,} runs of {group}"
        for group, n in counts.items()
    )


def _runs_with(groups: Groups, holds: Callable[[Run], object]) -> str:
    """Return the runs of which something `holds`, by their groups; or "" if there are none."""
    holders = (group for group, runs in groups.items() for run in runs if holds(run))
    return _who(groups, Counter(holders))


def _about_the_data(groups: Groups) -> Iterator[str]:
    every = [run.provenance.data for runs in groups.values() for run in runs]
    names = _names_of_data(every)
    if difference := _difference(groups, lambda run: names[id(run.provenance.data)]):
        yield f"The runs were audited on different data: {difference}."
    elif difference := _difference(groups, _labels):
        yield f"The runs were scored on different labels: {difference}."
    elif len(every) > 1 and not all(data.inputs_digest for data in every):
        who = _runs_with(groups, lambda run: not run.provenance.data.inputs_digest)
        files = listed((data.name for data in every), _LISTED)
        yield f"The data ({files}) is taken to be the same, but no digest confirms that for {who}."
    if who := _runs_with(groups, lambda run: run.provenance.data.synthetic):
        yield f"The inputs were synthetic in {who}, which says nothing about real data."


def _names_of_data(every: list[Data]) -> dict[int, str]:
    """Return a description for each `id` of a record. Records of the same inputs get the same."""
    # Data with a digest can be told from all other data, so the rest is matched to it.
    alike: list[list[Data]] = []
    for data in sorted(every, key=lambda data: not data.inputs_digest):
        if same := next((known for known in alike if not data_difference(data, known[0])), None):
            same.append(data)
        else:
            alike.append([data])
    names: dict[int, str] = {}
    for same in alike:
        digest = (same[0].inputs_digest or same[0].sha256 or "")[:8]
        facts = filter(None, (count(same[0].samples, "sample"), digest and f"digest {digest}"))
        name = f"{listed((data.name for data in same), 2)} ({', '.join(facts)})"
        names |= dict.fromkeys(map(id, same), name)
    return names


def _labels(run: Run) -> str | None:
    digest = run.provenance.data.labels_digest
    return digest and f"digest {digest[:8]}"


def _about_the_settings(groups: Groups) -> Iterator[str]:
    # An older report lacks the newer settings, and ran as their defaults do.
    defaults = Settings().model_dump(mode="json", by_alias=True)
    keys = dict.fromkeys(key for runs in groups.values() for run in runs for key in run.settings)

    def setting(key: str) -> Describe:
        return lambda run: _setting_text(run.settings.get(key, defaults.get(key)))

    describers = {key: setting(key) for key in keys if key not in _UNCOMPARED_SETTINGS}
    describers["the dtype"] = lambda run: run.provenance.dtype if run.points else None
    describers["silva-audit"] = lambda run: run.provenance.versions.get("silva-audit")
    found = {name: _difference(groups, describe) for name, describe in describers.items()}
    if parts := [f"{name} is {difference}." for name, difference in found.items() if difference]:
        yield f"The runs were audited with different settings: {' Also, '.join(parts)}"


def _setting_text(value: object) -> str:
    if value is None or value in ([], {}):
        return "not set"
    if isinstance(value, list):  # The order of rules means nothing.
        return ", ".join(sorted(map(str, value)))
    if isinstance(value, dict):
        return json.dumps(_without_none(value), sort_keys=True)
    if isinstance(value, float):
        return number(value, digits=15)
    return str(value).lower() if isinstance(value, bool) else str(value)


def _without_none(value: object) -> object:
    if not isinstance(value, dict):
        return value
    return {key: _without_none(item) for key, item in value.items() if item is not None}


def _about_the_metric(groups: Groups, rows: Sequence[Row]) -> Iterator[str]:
    def metric(run: Run) -> str | None:
        quality = run.quality
        return f"{quality.metric} ({quality.better} is better)" if quality else None

    if difference := _difference(groups, metric):
        yield f"The runs have different metrics: {difference}."
    if mixed := listed(row.group for row in rows if len(row.metrics) > 1):
        yield f"No mean of the metric is given for {mixed}, as it would mix them."
    if difference := _difference(groups, lambda run: run.quality.tensor if run.quality else None):
        yield f"The metric scores different outputs: {difference}."
    if any(row.metrics for row in rows) and (who := _runs_with(groups, lambda r: not r.quality)):
        yield f"There is no metric in {who}."
    if who := _runs_with(groups, lambda run: run.quality and run.quality.value is None):
        yield f"The metric is not finite in {who}; its mean leaves those runs out."


def _about_the_medians(groups: Groups, rows: Sequence[Row]) -> Iterator[str]:
    has_points = len({row.point for row in rows} - {NO_POINT}) > 1
    for figure in SAMPLE_FIELDS:
        losses = [
            f"{row.left_out(figure):,} of {row.samples(figure):,} "
            f"in {row.group}{f' at {row.point}' if has_points else ''}"
            for row in rows
            if row.left_out(figure)
        ]
        if losses:
            why = "never settle or were not measured" if figure == "steps" else "were not measured"
            yield f"The median {figure} leaves out samples that {why}: {listed(losses)}."
    if who := _runs_with(groups, lambda r: any(p.hides_instability for p in r.points.values())):
        yield f"Some fixed points are unstable in {who}, though the median radius does not show it."


def _about_the_runs(groups: Groups) -> Iterator[str]:
    if who := _runs_with(groups, lambda run: any(p.non_finite for p in run.points.values())):
        yield f"Some states have NaN or Inf in {who}; those samples count as not converged."
    if who := _runs_with(groups, lambda run: run.waived):
        rules = listed(rule for runs in groups.values() for run in runs for rule in run.waived)
        yield f"Findings were waived in {who}: {rules}."
    if who := _runs_with(groups, lambda run: any(p.is_fixed_depth for p in run.points.values())):
        yield f"A fixed depth was expected in {who}, where a pass claims no equilibrium."
    for group, runs in groups.items():
        models = Counter(filter(None, (r.provenance.model.sha256 or r.identity for r in runs)))
        if repeats := sum(n for n in models.values() if n > 1):
            yield f"In {group}, {repeats:,} runs share a checkpoint, and so are not independent."
    holders: dict[str | None, list[str]] = {}
    for group, runs in groups.items():
        for identity in {run.identity for run in runs} - {None}:
            holders.setdefault(identity, []).append(group)
    if shared := sorted({group for names in holders.values() if names[1:] for group in names}):
        yield f"Some reports count in more than one group: {listed(shared)}."


def _about_the_points(groups: Groups, rows: Sequence[Row]) -> Iterator[str]:
    if who := _runs_with(groups, lambda run: not run.points):
        yield f"No equilibrium was found in {who}; those runs have a row of their own."
    if difference := _difference(groups, lambda run: listed(sorted(run.points), _LISTED)):
        yield f"The runs have different points: {difference}."
    # Solvers may well differ between groups, but hardly between the seeds of one.
    told: set[str] = set()
    for row in rows:
        if row.point == NO_POINT or row.group in told:
            continue
        solvers = dict.fromkeys(_solver(run, row.point) for run in row.runs)
        if len(solvers) > 1:
            told.add(row.group)
            yield f"The runs of {row.group} mix solvers at {row.point}: {listed(solvers, _LISTED)}."


def _solver(run: Run, point: str) -> str:
    solver = run.points[point].solver
    settings = {"alpha": solver.alpha, "tol": solver.tol, "max_iter": solver.max_iter}
    known = (f"{name} {number(value)}" for name, value in settings.items() if value is not None)
    return f"{solver.name} ({', '.join(known)})"
