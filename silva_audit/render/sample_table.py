"""The table of a point's worst samples."""

from typing import NamedTuple

from .digest import Digest


class Column(NamedTuple):
    """A column's heading, and what its figures mean."""

    heading: str
    meaning: str


class Cell(NamedTuple):
    """A number in the table: what is shown, what sorts it, and whether it is over a limit."""

    text: str
    key: float
    over: bool


_COLUMNS = {
    "residual": Column(
        "Residual", "|f(z) - z| / |f(z)| at the state z that the solver returned. 0 is exact."
    ),
    "damped_radius": Column(
        "Damped radius",
        "The factor by which one solver step, with its damping alpha, scales a small error in the "
        "long run. Below 1 the error dies out.",
    ),
    "radius": Column(
        "Radius of J", "The same without damping: the spectral radius of J, the Jacobian of f at z."
    ),
    "jacobian_norm": Column(
        "Norm of J", "The Frobenius norm of J, which Jacobian penalties lower."
    ),
    "distance": Column("Distance", "How far z is from the true fixed point, relative to its size."),
    "observed_rate": Column(
        "Observed rate", "The factor by which the residual changed in each of the last steps."
    ),
    "steps_needed": Column("Steps needed", "The steps until the residual is within its limit."),
}
_REGIME = Column(
    "Long run",
    "What the state does if the iteration goes on: it settles, cycles (with a period, in steps), "
    "drifts, diverges or is chaotic.",
)


def sample_table(digest: Digest) -> tuple[list[Column], dict[int, list[Cell]]]:
    """Return the table's columns, and each sample's cells."""
    limits = {"residual": digest.max_residual, "damped_radius": digest.max_radius}
    fields = [field for field in _COLUMNS if field in limits or len(digest.ranked(field))]

    def cell(field: str, sample: int) -> Cell:
        value, limit = float(digest.column(field)[sample]), limits.get(field)
        if field == "residual" and sample in digest.non_finite:
            return Cell("not finite", value, True)
        text = digest.cell(field, sample, limit or 1.0)
        return Cell(text, value, limit is not None and value > limit and not digest.is_fixed_depth)

    rows = {sample: [cell(field, sample) for field in fields] for sample in digest.worst_samples}
    columns = [_COLUMNS[field] for field in fields]
    if set(digest.point.regime) - {"settles", None}:
        columns.append(_REGIME)
        for sample, cells in rows.items():
            regime = digest.regime(sample)
            cells.append(Cell(regime or "n/a", float(regime != "settles"), False))
    return columns, rows
