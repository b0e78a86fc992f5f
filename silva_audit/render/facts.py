"""The evidence at one point, sorted by how far it can be trusted."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..report.wording import count, listed, number
from .digest import Digest


class Fact(NamedTuple):
    """One quantity at its worst over the `samples` that were looked at."""

    name: str
    value: str
    samples: str = ""


def facts(digest: Digest) -> dict[str, list[Fact]]:
    """Return the facts under the headings Proved, Measured, Estimated and Not measured."""
    by_reason: dict[str, list[str]] = {}
    for name, reason in digest.point.unmeasured.items():
        by_reason.setdefault(reason, []).append(name.replace("_", " "))
    missing = [Fact(listed(names).capitalize(), reason) for reason, names in by_reason.items()]
    groups = {
        "Proved": [_proved(digest)],
        "Measured": list(_measured(digest)),
        "Estimated": list(_estimated(digest)),
        "Not measured": missing,
    }
    return {heading: rows for heading, rows in groups.items() if rows}


def _proved(digest: Digest) -> Fact:
    bound = digest.point.contraction_bound
    if bound is None:
        return Fact("Lipschitz constant of f", "no bound is known for this f, so nothing is proved")
    meaning = (
        "f is a contraction, so its fixed point is unique and stable"
        if bound < 1
        else "not below 1, so it proves nothing either way"
    )
    return Fact("Lipschitz constant of f", f"at most {number(bound, 1)}: {meaning}", "any input")


def _measured(digest: Digest) -> Iterator[Fact]:
    point = digest.point
    limit = "" if digest.is_fixed_depth else f" (limit {number(digest.max_residual)})"
    yield Fact("Relative residual", digest.residual + limit, f"{digest.samples:,}")
    if digest.non_finite:
        yield Fact("Samples with NaN or Inf", listed(digest.non_finite), f"{digest.samples:,}")
    if point.padding and point.padding.left_out:
        yield Fact("Padding", f"{count(point.padding.left_out, 'position')} left out")
    if (training := point.train_solve) and training.samples:
        steps = f" after {count(training.iterations, 'iteration')}" if training.iterations else ""
        value = _most(training.residual) + steps
        yield Fact("Relative residual in train mode", value, f"{len(training.samples):,}")
    if (precision := point.precision) and precision.samples:
        name = f"Distance from the float32 fixed point, in {precision.dtype}"
        yield Fact(name, _most(precision.distance), f"{len(precision.samples):,}")
    yield from _columns(digest, {"observed_rate": "Factor by which the residual changed in a step"})
    for hazard in point.hazards:
        what = {"random": "Randomness", "stateful": "Changing state", "settling": "Settling buffer"}
        where = " ".join(filter(None, (hazard.module, hazard.where and f"at {hazard.where}")))
        changed = f"; changes {listed(hazard.changed, 4)}" if hazard.changed else ""
        size = f"; f moves by {number(hazard.size)}" if hazard.size else ""
        modes = " and ".join(hazard.modes)
        of = "a solve that only training runs" if hazard.solve else "f"
        if hazard.outside_f:
            of, size = "the loop", ""
        yield Fact(
            f"{what[hazard.kind]} in {of}", f"{where or 'f'}, in {modes} mode{changed}{size}"
        )
    if check := point.jacobian_check:
        known = [value for value in check.mismatch if value is not None]
        value = _most(known) if any(known) or not known else "none beyond rounding"
        yield Fact("Autodiff's error against finite differences", value, f"{len(known):,}")
    if coupling := point.coupling:
        value = "none" if coupling.size == 0 else f"{number(coupling.size)} (relative)"
        if coupling.by_design:
            value = "the rows interact by design"
        yield Fact("Effect of other samples on one sample", value)
    if jumps := point.jumps:
        size = "none" if set(jumps.size) == {0} else _most(jumps.size)
        value = f"{size}, within a relative distance of {number(jumps.reach)} from the state"
        yield Fact("Largest discontinuity of f", value, f"{len(jumps.samples):,}")
    if restarts := point.restarts:
        reached = count(max(restarts.fixed_points, default=0), "fixed point")
        least = min((a for a in restarts.alignment if a is not None), default=None)
        value = f"{reached} from {count(restarts.starts, 'start')}"
        if least is not None:
            value += f"; asymptotic alignment {number(least)}, where 1 means the same direction"
        yield Fact("Solves from other starting states", value, f"{len(restarts.samples):,}")
    if drift := point.drift:
        flips = f"; {drift.own_flips:,} of {count(drift.predictions, 'prediction')} change"
        value = number(drift.own_change) + (flips if drift.predictions else "")
        yield Fact(
            "Relative change of the outputs at the true fixed point",
            value,
            f"{len(drift.samples):,}",
        )
    if (gradient := point.gradient) and "gradient" not in point.unmeasured:
        value = f"cosine {number(gradient.cosine)}, size ratio {number(gradient.size_ratio)}"
        if gradient.backward_converged is False:
            value += "; the backward solve did not converge"
        if gradient.without_gradient:
            value += f"; no gradient for {listed(gradient.without_gradient, 4)}"
        yield Fact("Training gradient against the exact one", value, f"{len(gradient.samples):,}")


def _estimated(digest: Digest) -> Iterator[Fact]:
    if measured := len(digest.ranked("damped_radius")):
        limit = "" if digest.is_fixed_depth else f" (limit {number(digest.max_radius)})"
        yield Fact("Damped spectral radius", digest.radius + limit, f"{measured:,}")
    yield from _columns(
        digest,
        {
            "radius": "Spectral radius of J",
            "abscissa": "Largest real part of an eigenvalue",
            "jacobian_norm": "Frobenius norm of J",
            "jacobian_norm_per_element": "Squared Frobenius norm, divided by the state's size",
            "distance": "Relative distance to the fixed point",
            "local_distance": "Relative distance of the furthest position or part",
            "steps_needed": "Iterations to reach the residual limit",
        },
    )
    if symmetries := [n for n in digest.point.symmetries if n]:
        value = f"{count(max(symmetries), 'direction')}, which the radii leave out"
        yield Fact("Symmetries of the fixed point", value, f"{len(symmetries):,}")
    if (repulsion := digest.point.repulsion) and any(repulsion.damped_radius):
        name = "Damped radius at the fixed point that was not reached"
        value = f"at least {_most(repulsion.damped_radius)}"
        yield Fact(name, value, f"{len(repulsion.samples):,}")
    if growth := digest.point.growth:
        seen = f"{len(growth.samples):,}"
        yield Fact("Largest singular value of J", _most(growth.singular_value), seen)
        peaks = zip(growth.peak, growth.peak_step, strict=False)
        if known := [(peak, step) for peak, step in peaks if peak is not None]:
            peak, step = max(known)
            value = f"{number(peak)} times, at step {step:,}" if peak > 1 else "none"
            yield Fact("Peak growth of a perturbation", value, seen)


def _columns(digest: Digest, names: dict[str, str]) -> Iterator[Fact]:
    for field, name in names.items():
        if len(ranked := digest.ranked(field)):
            yield Fact(name, digest.cell(field, int(ranked[0]), 1.0), f"{len(ranked):,}")


def _most(values: Iterable[float | None]) -> str:
    return number(max((value for value in values if value is not None), default=None))
