"""What the LaTeX appendix says: the part of a report that fits one page, in a paper's words."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ..report.document import FIXED_POINT_RULES
from ..report.wording import count, listed, number, percent, sentence
from .answers import answers
from .chart import Chart
from .checks import Check
from .depth_plots import depth_charts
from .digest import Digest
from .outline import Outline
from .phrases import capitalised, joined
from .plots import eigenvalues, radii, residual_curves

# What one page has room for. The worst come first, and the text says how many are left out.
_TABLED_POINTS = 8
_DESCRIBED_SETUPS = 3
_QUOTED_CHARACTERS = 850  # Of findings, which share them with the rows of the table.
_CHARACTERS_OF_A_POINT = 250
_DIGEST_CHARACTERS = 12

# As in "(worst first: 7, 2, ...)", which means nothing to a reader who does not have the data.
_SAMPLE_NUMBERS = re.compile(r"(?<=samples) \((?:worst first: |sample )?\d[\d, .]*\)")
_METHODS = {
    "arnoldi": "restarted Arnoldi iteration",
    "squaring": "repeated squaring of the Jacobian",
    "hutchinson": "Hutchinson's estimator",
    "gmres": "GMRES",
}


class TableRow(NamedTuple):
    """A quantity at one point: its median, 95th percentile and largest value, and its limit."""

    quantity: str
    median: str
    p95: str
    worst: str
    limit: str


@dataclass(frozen=True)
class Figure:
    """One or two charts of the loop or point that is called `place`."""

    place: str
    charts: list[Chart]


def numerical_methods(outline: Outline) -> str:
    """Return the methods that the audit used, as in "GMRES and Hutchinson's estimator"."""
    used = dict.fromkeys(name for digest in outline.points for name in digest.point.methods)
    return joined([_METHODS.get(name, name) for name in used])


def setups(outline: Outline) -> list[str]:
    """Return sentences on each point's state, transition and solver. Like points share one."""
    names_by_setup: dict[str, list[str]] = {}
    for digest in outline.worst_points:
        names_by_setup.setdefault(_setup(digest), []).append(f"`{digest.name}`")
    sentences = [
        f"{'Points' if names[1:] else 'Point'} {listed(names, 4)}: {setup}."
        for setup, names in names_by_setup.items()
    ]
    if others := sum(map(len, list(names_by_setup.values())[_DESCRIBED_SETUPS:])):
        return [*sentences[:_DESCRIBED_SETUPS], f"Not described here: {count(others, 'point')}."]
    return sentences


def _setup(digest: Digest) -> str:
    solver = digest.point.solver
    settings = [f"alpha {number(solver.alpha)}"]
    if solver.tol is not None:
        settings.append(f"{solver.stop_mode or ''} tolerance {number(solver.tol)}".lstrip())
    if solver.max_iter is not None:
        settings.append(f"at most {count(solver.max_iter, 'iteration')}")
    transition = f"`{digest.formula}`, " if digest.point.terms else ""
    iteration = f"{solver.name.capitalize()} iteration ({', '.join(settings)})"
    return f"{transition}state shape {digest.state}, {iteration}"


def results(outline: Outline) -> Iterator[str]:
    """Yield sentences on the metric, the depth and the advice, each where it matters most."""
    yield from outline.metrics[:1]
    for loop in outline.looped[:1]:
        # Where a loop missed its fixed point, the findings say what it does, and need the room.
        if outline.having("fail", "waived") and not loop.is_fixed_depth:
            continue
        if outline.has_several_loops:
            yield f"Of the loop at `{loop.name}`:"
        yield from (answer.text for answer in answers(loop))
    advised = [(d.name, d.advice) for d in outline.worst_points if d.advice]
    for name, advice in advised[:1]:
        missed = f", and {count(advice.missed, 'sample')} still fell short" if advice.missed else ""
        yield (
            f"Under the audit's advice for point `{name}` ({advice.solver.capitalize()}, alpha "
            f"{number(advice.alpha)}, at most {count(advice.max_iter, 'iteration')}), "
            f"the largest residual was {number(advice.residual)}{missed}."
        )


def findings(outline: Outline) -> Iterator[tuple[str, str]]:
    """Yield a label such as "Fail", and its text, for every rule that did not pass.

    The worst is quoted, and others while there is room. Every waiver is given with its reason.
    """
    groups: dict[tuple[str, str, str | None], list[Check]] = {}
    for check in outline.problems + outline.waived:
        waiver = check.finding.waiver if check.outcome == "waived" else None
        groups.setdefault((check.label, check.finding.rule, waiver), []).append(check)
    room = _QUOTED_CHARACTERS - _CHARACTERS_OF_A_POINT * len(tabled(outline))
    for rank, ((label, rule, waiver), checks) in enumerate(groups.items()):
        first = checks[0]
        places = listed((check.place for check in checks if check.place), 4)
        text = sentence(f"{rule} {places}")
        message = sentence(_SAMPLE_NUMBERS.sub("", first.finding.message))
        room -= 0 if waiver else len(message)
        if waiver:
            text += f" Reason for the waiver: {sentence(waiver)}"
        elif rank == 0 or room >= 0:
            several = len({check.place for check in checks}) > 1
            where = f"{capitalised(first.place)}: " if several and first.place else ""
            text += f" {where}{message}"
        yield label.capitalize(), text
    if outline.skipped:
        rules = listed((check.finding.rule for check in outline.skipped), len(outline.skipped))
        places = listed((check.place for check in outline.skipped if check.place), 4)
        yield "Not run", sentence(f"{rules} ({places})" if places and outline.points[1:] else rules)


def tabled(outline: Outline) -> list[Digest]:
    """Return the points that the table has room for: the worst, in solve order."""
    kept = outline.worst_points[:_TABLED_POINTS]
    return [digest for digest in outline.points if digest in kept]


def table_rows(digest: Digest) -> list[TableRow]:
    """Return the residual and the damped radius. A loop of fixed depth has no limits."""
    rows = []
    for quantity, field, worst, limit in (
        ("Residual", "residual", digest.residual, digest.max_residual),
        ("Radius", "damped_radius", digest.radius, digest.max_radius),
    ):
        median, p95, _ = digest.spread_texts(field)
        shown_limit = "none" if digest.is_fixed_depth else number(limit)
        # How many samples were measured goes into the caption, which has room for it.
        rows.append(TableRow(quantity, median, p95, worst.partition(" (")[0], shown_limit))
    return rows


def convergence(digest: Digest) -> str:
    """Return how the solve ended, as in "75% converged, 40 steps"."""
    share = "not measured" if digest.converged is None else f"{percent(digest.converged)} converged"
    steps = digest.point.solver.iterations
    return share if steps is None else f"{share}, {count(steps, 'step')}"


def table_remarks(outline: Outline) -> Iterator[str]:
    """Yield sentences on the points and the samples that the table leaves out."""
    shown = tabled(outline)
    if len(shown) < len(outline.points):
        yield f"Shown: the {len(shown)} worst of {len(outline.points):,} points."
    if any(
        not d.is_fixed_depth and (d.converged or 0) < 1 and d.median("damped_radius") for d in shown
    ):
        yield "Unconverged samples may have another radius at their fixed points."
    if waived := listed(d.name for d in shown if any(c.outcome == "waived" for c in d.checks)):
        yield f"Findings were waived at {waived}."
    for digest in shown:
        if digest.non_finite:
            yield f"At {digest.name}, NaN or Inf in {count(len(digest.non_finite), 'sample')}."
        if 0 < (measured := len(digest.ranked("damped_radius"))) < digest.samples:
            yield f"At {digest.name}, the radius is of {measured:,} of {digest.samples:,} samples."


def figure(outline: Outline) -> Figure | None:
    """Return the figure: of a loop whose depth leads the report, or else of the worst point."""
    loops = outline.looped if outline.verdict == "pass" else []
    # The plots show convergence and stability, so a point that lacks either comes first.
    unsound = {c.finding.point for c in outline.problems if c.finding.rule in FIXED_POINT_RULES}
    points = sorted(outline.worst_points, key=lambda digest: digest.name not in unsound)
    for loop in (*loops, *points, *outline.changing):
        charts: list[Chart | None] = []
        if loop.is_looped:
            charts += depth_charts(loop)[:1]
        if isinstance(loop, Digest):
            charts += [residual_curves(loop), radii(loop) or eigenvalues(loop)]
        if drawn := [chart for chart in charts if chart]:
            return Figure(loop.name, drawn[:2])
    return None


def provenance(outline: Outline) -> str:
    """Return sentences on the model's file, the data and the run. What is unknown is left out."""
    origin, data = outline.report.provenance, outline.data
    about_model = (origin.model.name, origin.model.note, _short_digest(origin.model.sha256))
    about_data = (
        data.name,
        data.note,
        data.source,
        data.licence and f"licence {data.licence}",
        data.split and f"split: {data.split}",
        _short_digest(data.sha256) if data.sha256 != origin.model.sha256 else None,
    )
    versions = (f"{name} {version}" for name, version in origin.versions.items())
    about_run = (outline.run, *versions)
    parts = {"Model": about_model, "Data": about_data, "Audit": about_run}
    return " ".join(
        sentence(f"{name}: {'; '.join(filter(None, facts))}") for name, facts in parts.items()
    )


def _short_digest(sha256: str | None) -> str | None:
    return sha256 and f"SHA-256 {sha256[:_DIGEST_CHARACTERS]}"
