"""The tables of a run: a row for each checkpoint and point, or for each spell of trouble."""

import math
from typing import NamedTuple
from urllib.parse import quote

import numpy as np

from ...report.wording import clean, metric_text, number, percent
from ..phrases import capitalised
from .record import CONVERGENCE, STABILITY, Record
from .run import Row, Run, as_float


class Spell(NamedTuple):
    """A stretch of steps at which one point had one kind of trouble, as the table shows it."""

    start: float
    steps: str
    point: str
    what: str
    lapses: str
    evidence: str


def spells(run: Run) -> list[Spell]:
    """Return the spells of each point in which it did not converge or was unstable, in order."""
    found = []
    for point, members in run.points.items():
        for trait in (CONVERGENCE, STABILITY):
            record = Record.of(run, trait, members)
            for spell in record.spells:
                rows = record.rows[spell]
                first, last = (run.rows[k][run.x] for k in (rows[0], rows[-1]))
                limit = number(run.column(trait.limit)[rows[0]])
                figure = f"{trait.field.replace('_', ' ')} {record.figure(rows)}"
                found.append(
                    Spell(
                        start=run.positions[rows[0]],
                        steps=f"{first} to {last}" if len(rows) > 1 else str(first),
                        point=point,
                        what=capitalised(trait.lacked),
                        lapses=f"{len(rows):,} of {spell[-1] - spell[0] + 1:,}",
                        evidence=f"{figure} (limit {limit})",
                    )
                )
    return sorted(found)


def remarks(run: Run) -> list[str]:
    """Return a sentence for each message of a point, and for a radius that decides nothing."""
    told = []
    radii, limits = run.column("damped_radius"), run.column("max_radius")
    is_open = (radii >= limits) & (run.column("accelerated") == 1)
    for point, members in run.points.items():
        first_rows = {run.rows[k].get("message"): k for k in members[::-1]}
        for message, k in reversed(first_rows.items()):
            if message:
                told.append(f'Point "{point}", first at {run.label(k)}: {message}')
        for k in members[is_open[members]][:1]:
            told.append(
                f'Point "{point}", first at {run.label(k)}: the damped radius is '
                f"{number(radii[k], limits[k])}, so plain iteration would be unstable. Its "
                "accelerated solver may still be stable; an audit of that checkpoint will tell"
            )
    return told


def has_values(run: Run, field: str) -> bool:
    """Return whether any row has a number for this field."""
    return not np.isnan(run.column(field)).all()


def cells(row: Row, x: str) -> dict[str, object]:
    """Return a checkpoint's row as the page's table shows it."""
    residual, radius, iterations, converged, metric = (
        as_float(row.get(field))
        for field in ("residual", "damped_radius", "iterations", "converged", "metric")
    )
    medians = (as_float(row.get(f"{field}_median")) for field in ("residual", "damped_radius"))
    median_residual, median_radius = (
        "" if math.isnan(value) else number(value) for value in medians
    )
    metric_name = str(row.get("metric_name") or "")
    return {
        "name": clean(row[x], 200),
        # Quoted and anchored, a path can name neither a scheme nor another host.
        "link": "./" + quote(str(row["report"]), errors="replace") if row.get("report") else "",
        "point": clean(row.get("point") or "", 200),
        "verdict": row.get("verdict") or "",
        "residual": number(residual, as_float(row.get("max_residual"))),
        "radius": number(radius, 1.0, digits=4),
        "median_residual": median_residual,
        "median_radius": median_radius,
        "converged": percent(converged),
        "metric": metric_text(metric_name, metric) if metric_name else "n/a",
        "iterations": number(iterations, digits=6),
        "message": clean(row.get("message") or "", 400),
    }
