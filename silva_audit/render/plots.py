"""The plots of one point. Each has a bounded number of marks, whatever the number of samples."""

from collections.abc import Sequence

import numpy as np

from ..report.wording import count, number
from .chart import (
    BLUE,
    CURVE_STEPS,
    GREEN,
    GREY,
    LIMIT,
    ORANGE,
    PURPLE,
    Chart,
    Series,
    Style,
    lift_zeros,
    stride,
    thin,
)
from .depth_plots import depth_charts
from .digest import Digest
from .trajectory_plots import trajectory_charts

# How much a plot draws at most, to stay legible and to keep the page and TeX's memory small.
_OTHER_CURVES = 14
_EIGENVALUES, _OWN_EIGENVALUES = 600, 24  # In all, and of a sample in the table.
_WORST_DOTS, _SPREAD_DOTS = 20, 200
_TICKS = 8

_ASPECT, _MARGIN = 1.3, 1.12  # The complex plane's width over its height, and room around the data.
_WORST = Style(ORANGE, width=2.5)
_RESIDUAL = "relative residual"


def charts(digest: Digest) -> list[Chart]:
    """Return every plot for which the point has evidence. A looped model's depth comes first."""
    drawn = (
        residual_curves(digest),
        eigenvalues(digest),
        final_residuals(digest),
        radii(digest),
        advice(digest),
        drift(digest),
    )
    stability = [chart for chart in drawn if chart]
    depth = depth_charts(digest) + trajectory_charts(digest)
    return depth + stability if digest.is_looped else stability + depth


def residual_curves(digest: Digest) -> Chart | None:
    """Return |f(z) - z| / |f(z)| along the solve, for the worst samples and some of the rest."""
    curves = [curve for curve in digest.point.curves if curve.residual]
    if all(value is None for curve in curves for value in curve.residual):
        return None
    step = stride(len(curves), _OTHER_CURVES)
    worst, *others = (
        curve
        for k, curve in enumerate(curves)
        if k % step == 0 or curve.sample in digest.worst_samples
    )
    faint = Style(BLUE, width=1, opacity=0.5)
    series = [
        _curve("other samples" if k == 0 else "", faint, curve.residual, curve.sample)
        for k, curve in enumerate(others)
    ]
    series.append(_curve(f"worst (sample {worst.sample})", _WORST, worst.residual, worst.sample))
    longest = max(len(curve.residual) for curve in (worst, *others))
    reading = "A curve is one sample's residual"
    if digest.is_fixed_depth:
        reading += "; below the dashed line, it is at rest."
    else:
        reading += "; it should end below the dashed limit."
    if (shown := len(others) + 1) < digest.samples:
        reading += f" Shown: {shown} of {digest.samples:,} samples, the worst among them."
    series.append(_limit(digest.max_residual, longest))
    chart = Chart(
        "Residual along the solve", reading, "evaluation of f", _RESIDUAL, series, log_y=True
    )
    return lift_zeros(chart)


def eigenvalues(digest: Digest) -> Chart | None:
    """Return J's eigenvalues l against |l| = 1, the disc |1 - alpha + alpha l| < 1 and Re l = 1."""
    spectrum = [
        (entry.sample, real, imag)
        for entry in digest.point.eigenvalues
        for real, imag in zip(entry.real, entry.imag, strict=False)
        if np.isfinite(real + imag)
    ]
    alpha = digest.point.solver.alpha
    if not spectrum or not 0 < alpha < np.inf:
        return None
    samples, real, imag = np.array(spectrum).T
    damped = np.hypot(1 - alpha + alpha * real, alpha * imag)
    # The outermost, those of the samples in the table, and a spread of the rest.
    order = np.argsort(-damped, kind="stable")
    third = _EIGENVALUES // 3
    tabled = [order[samples[order] == sample][:_OWN_EIGENVALUES] for sample in digest.worst_samples]
    kept = np.unique(np.concatenate([order[:third], *tabled, order[:: stride(len(order), third)]]))

    left, right = min(real.min(), -1.0), max(real.max(), 1.0)
    half = _MARGIN * max((right - left) / (2 * _ASPECT), np.abs(imag).max(), 1.0)
    middle = (left + right) / 2
    # Angles crowd near 1, the only part of a wide disc that is in view.
    turn = np.linspace(-1, 1, 121)
    circle, rim = np.exp(1j * np.pi * turn), np.exp(1j * np.pi * turn * np.abs(turn))
    disc = 1 + (rim - 1) / alpha
    series = [
        Series(f"stable at alpha {number(alpha)}", Style(GREEN, fill=True), disc.real, disc.imag),
        Series("unit circle", Style(GREY, "dot"), circle.real, circle.imag),
        Series("Re = 1", LIMIT, [1, 1], [-half, half]),
    ]
    for name, style, chosen in (
        ("inside the disc", Style(BLUE, None, "circle", opacity=0.6), kept[damped[kept] < 1]),
        ("outside the disc", Style(ORANGE, None, "x"), kept[damped[kept] >= 1]),
    ):
        if len(chosen):
            owners = samples[chosen].astype(int).tolist()
            series.append(Series(name, style, real[chosen], imag[chosen], owners))
    shown = f"{len(np.unique(samples[kept])):,} of {count(digest.samples, 'sample')}"
    reading = (
        f"The outermost eigenvalues of J, the Jacobian of f, for {shown}. The iteration is stable "
        "if all lie in the shaded disc. A smaller alpha widens the disc, but never past Re = 1."
    )
    window = ((middle - _ASPECT * half, middle + _ASPECT * half), (-half, half))
    return Chart("Eigenvalues of J", reading, "real part", "imaginary part", series, window=window)


def final_residuals(digest: Digest) -> Chart | None:
    """Return the residual of the returned state, over the samples."""
    series = _ranking(digest, "residual", digest.max_residual)
    reading = "A mark is one sample's residual when the solver stopped"
    reading += "." if digest.is_fixed_depth else "; it should lie below the limit."
    reading += _left_out(digest, series)
    chart = Chart(
        "Final residual by sample", reading, "samples, worst first", _RESIDUAL, series, log_y=True
    )
    return lift_zeros(chart) if series else None


def radii(digest: Digest) -> Chart | None:
    """Return rho((1 - alpha) I + alpha J) with its error bar, over the samples."""
    series = _ranking(digest, "damped_radius", digest.max_radius)
    reading = (
        "A mark is the factor by which one step scales a small error in one sample's state. Below "
        f"1 the error dies out. Error bars may be too small to see.{_left_out(digest, series)}"
    )
    chart = Chart(
        "Damped radius by sample", reading, "samples, worst first", "damped radius", series
    )
    return chart if series else None


def advice(digest: Digest) -> Chart | None:
    """Return the worst sample's residual before and after the advice."""
    advised, curves = digest.advice, digest.point.curves
    if not advised or not advised.curve or not curves:
        return None
    after = f"{advised.solver}, alpha {number(advised.alpha)}"
    series = [
        # With only a larger budget the two coincide, so the dotted one goes on top.
        _curve("after", Style(GREEN, width=2.5), advised.curve),
        _curve("before", Style(ORANGE, "dot", width=2.5), curves[0].residual),
        _limit(digest.max_residual, max(len(advised.curve), len(curves[0].residual))),
    ]
    reading = (
        f"The residual of the worst sample under the model's settings ({digest.solver}), and of "
        f"the worst one under the advised settings ({after})."
    )
    chart = Chart(
        "Before and after the advice", reading, "evaluation of f", _RESIDUAL, series, log_y=True
    )
    return lift_zeros(chart)


def drift(digest: Digest) -> Chart | None:
    """Return the outputs after k iterations against a finished solve's, which old reports hold."""
    moved = digest.point.drift
    rows = list(zip(moved.iterations, moved.change, moved.flips, strict=False)) if moved else []
    if not moved or not rows:
        return None
    steps, change, flips = np.array(rows, dtype=float).T
    labels = [f"{k:.0f} of {moved.predictions} predictions differ" for k in flips]
    line = Style(BLUE, marker="circle")
    series = [Series("outputs", line, steps, change, labels=labels if moved.predictions else ())]
    if (flipped := flips > 0).any():
        crosses = Style(ORANGE, None, "x")
        series.append(Series("predictions differ", crosses, steps[flipped], change[flipped]))
    own_steps = digest.point.solver.iterations
    if own_steps and moved.own_change is not None:
        diamond = Style(PURPLE, None, "diamond")
        series.append(Series("model's own settings", diamond, [own_steps], [moved.own_change]))
    reading = (
        "How far the model's outputs are from those of a finished solve when this point stops "
        f"early, on {count(len(moved.samples), 'sample')}. Lower is better."
    )
    chart = Chart("Output drift", reading, "iterations", "relative change", series, log_x=True)
    chart.ticks = {float(step): f"{step:.0f}" for step in steps[:: stride(len(steps), _TICKS)]}
    # Within one decade a logarithmic axis has no round number to show.
    known = change[~np.isnan(change)]
    chart.log_y = bool(len(known) and known.max() > 10 * known.min())
    return lift_zeros(chart) if chart.log_y else chart


def _curve(
    name: str, style: Style, values: Sequence[float | None], sample: int | None = None
) -> Series:
    """Return a value for each evaluation of f as a thinned line, or as a dot if there is one."""
    y = np.array(values, dtype=float)
    kept = thin(y, CURVE_STEPS)
    if len(kept) == 1:
        style = Style(style.colour, None, "circle")
    return Series(name, style, kept + 1, y[kept], [] if sample is None else [sample] * len(kept))


def _limit(value: float, last: int) -> Series:
    """Return a dashed line at `value`, from x = 1 to `last`."""
    return Series(f"limit {number(value)}", LIMIT, [1, max(last, 2)], [value, value])


def _left_out(digest: Digest, series: list[Series]) -> str:
    """Return sentences on the samples that a ranking has no mark for, if there are any."""
    shown, text = sum(len(each.samples) for each in series), ""
    if shown < digest.samples:
        text = f" Shown: {shown:,} of {digest.samples:,} samples, the worst among them."
    if digest.non_finite:
        text += f" Not drawn: {count(len(digest.non_finite), 'sample')} with NaN or Inf."
    return text


def _ranking(digest: Digest, field: str, limit: float) -> list[Series]:
    """Return a field in falling order: the worst few, those in the table, and some others."""
    ranked = digest.ranked(field)
    if not len(ranked) or digest.samples == 1:
        return []
    spread = np.linspace(0, len(ranked) - 1, _SPREAD_DOTS).astype(int)
    tabled = np.flatnonzero(np.isin(ranked, digest.worst_samples))
    ranks = np.unique(np.r_[np.arange(min(len(ranked), _WORST_DOTS)), tabled, spread])
    over = digest.column(field)[ranked[ranks]] > limit
    series = []
    for name, style, chosen in (
        ("within the limit", Style(BLUE, None, "circle"), ranks[~over]),
        ("above the limit", Style(ORANGE, None, "x"), ranks[over]),
    ):
        if len(samples := ranked[chosen]):
            error = None if field == "residual" else digest.column(f"{field}_error")[samples]
            values = digest.column(field)[samples]
            series.append(Series(name, style, chosen + 1, values, samples.tolist(), error))
    return [*series, _limit(limit, len(ranked))]
