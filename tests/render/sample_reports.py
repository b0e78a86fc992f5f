"""Reports built by hand, so that rendering is tested without running a model."""

import numpy as np

from silva_audit.engine.citations import cite
from silva_audit.render.report import Report
from silva_audit.report.document import Finding
from silva_audit.report.point import Point
from silva_audit.report.quality import Quality

CORE = ("non-finite", "not-converged", "unstable", "far-from-equilibrium")
CONFIG = 'SolverConfig(solver="anderson", alpha=0.35, max_iter=60)'
HOSTILE = r"</script><img src=x> {{ 7*7 }} \input{x} 5% a_b | [red] $x$ & #1 *y* --z"
CONTROL = "\x1b[2J\x00\x9b\u202e\n::error::planted ##[error]planted"


def point(name="layers.0", samples=48, radius=0.7, alpha=0.5, steps=40, **fields):
    rng = np.random.default_rng(0)
    radii = radius * rng.uniform(0.8, 1, samples)
    radii[samples // 2] = radius
    worst = np.argsort(-radii)[:256].tolist()
    angles = np.array([0.5, -0.5, 2.9, -2.9])
    spectra = {
        k: (radii[k] * np.exp(1j * angles) * [0.5, 0.5, 1, 1] - 1) / alpha + 1 for k in worst
    }
    residual = np.maximum(np.minimum(radii, 0.99) ** steps, 1e-8)
    table = {
        "name": name,
        "source": "silva",
        "solver": {
            "name": "picard",
            "alpha": alpha,
            "tol": 1e-6,
            "max_iter": steps,
            "iterations": steps,
        },
        "state_shape": [samples, 32],
        "terms": [
            {"role": "S", "path": f"{name}.input_encoder", "kind": "Linear"},
            {
                "role": "B",
                "path": f"{name}.state_network",
                "kind": "Sequential",
                "radius_without": 0.52,
            },
            {
                "role": "G",
                "path": f"{name}.global_terms.0",
                "kind": "MeanFieldGlobal",
                "radius_without": 0.69,
            },
        ],
        "methods": ["arnoldi", "hutchinson"],
        "finite": [True] * samples,
        "residual": residual.tolist(),
        "damped_radius": radii.tolist(),
        "damped_radius_error": [4e-4] * samples,
        "radius": (radii * 1.3).tolist(),
        "jacobian_norm": (radii * 3).tolist(),
        "jacobian_norm_error": [0.11] * samples,
        "curves": [
            {"sample": k, "residual": np.geomspace(1, residual[k], steps).tolist()} for k in worst
        ],
        "eigenvalues": [
            {"sample": k, "real": z.real.tolist(), "imag": z.imag.tolist()}
            for k, z in spectra.items()
        ],
    }
    return Point.model_validate(table | fields)


def finding(rule, status="pass", point="layers.0", message="Nothing was found.", **fields):
    return Finding(rule=rule, status=status, point=point, message=message, **fields)


def report(verdict, points, findings, name="digits.pt", settings=None, **data):
    provenance = {
        "model": {"name": name, "sha256": "ab12" * 16},
        "data": {"name": "digits", "samples": 48, "source": "UCI", "citation": "uci_optdigits"}
        | data,
        "versions": {"torch": "2.13.0"},
        "command": f"silva-audit {name} --format html,tex",
    }
    made = Report(
        verdict=verdict,
        provenance=provenance,
        settings=settings or {},
        points=points,
        findings=findings,
    )
    return made.model_copy(update={"citations": cite(made)})


def healthy(**fields):
    return report("pass", [point(**fields)], [finding(rule, checked=48) for rule in CORE])


def empty():
    missing = finding("no-equilibrium", "unmeasured", None, deciding=True, remedy="Call `mark(f)`.")
    return report("inconclusive", [], [missing])


def failing(text=""):
    """Every outcome and every kind of evidence. `text` is added to all that a user can name."""
    name = f"layers.1{text}"
    some = {"samples": [24, 3]}
    bad = point(
        name,
        radius=1.08,
        modules=[f"Dropout{text}"],
        hazards=[
            {
                "kind": "random",
                "modes": ["train"],
                "where": f"drop{text}",
                "module": "Dropout",
                "size": 0.3,
            }
        ],
        jacobian_check={"mismatch": [0.0, None]},
        coupling={"size": 0.0},
        jumps=some | {"size": [0.0, 0.02], "reach": 1e-3},
        restarts=some | {"starts": 4, "fixed_points": [1, 2], "alignment": [1.0, 0.8]},
        drift=some
        | {"iterations": [1, 4, 16, 64], "change": [0.9, 0.3, 0.02, 0.0], "flips": [2, 1, 0, 0]}
        | {"own_change": 0.004, "own_flips": 1, "predictions": 2},
        gradient=some | {"cosine": 0.7, "size_ratio": 0.2, "without_gradient": [f"w{text}"]},
        growth=some | {"singular_value": [2.0, 3.1], "peak": [4.0, 12.5], "peak_step": [2, 5]},
        padding={"left_out": 12},
        train_solve=some | {"residual": [0.02, None], "iterations": 5},
        precision=some | {"distance": [0.01, 0.03], "dtype": "bfloat16"},
        symmetries=[2] * 48,
        contraction_bound=4.2,
        unmeasured={"distance": f"The linear solve did not converge.{text}"},
        trials=[{"solver": "broyden", "alpha": 1, "iterations": None, "residual": 0.3}],
        advice={
            "solver": "anderson",
            "alpha": 0.35,
            "max_iter": 60,
            "verified": True,
            "config": CONFIG,
        }
        | {"residual": 2e-7, "damped_radius": 0.6, "curve": np.geomspace(1, 2e-7, 25).tolist()},
    )
    findings = [
        *(finding(rule, checked=48) for rule in CORE),
        finding("path-dependent", "unmeasured", name, "Skipped in a quick audit."),
        finding("output-drift", "warn", name, f"1 of 2 predictions changes.{text}", checked=2),
        finding(
            "unstable", "fail", name, "The damped radius is 1.08.", remedy=f"Lower `alpha`.{text}"
        ).model_copy(update={"checked": 48, "affected": 17, "samples": [24, 3]}),
        finding("wrong-jacobian", "unmeasured", name, "Differences overflowed.", deciding=True),
        finding(
            "random-transition",
            "waived",
            name,
            where=f"drop{text}",
            waiver=f"Inference only.{text}",
        ),
    ]
    settings = {
        "bibtex": "@book{mine, author={Zoë Łuk}, title={Notes"
        + text
        + "}, year=2020, publisher={P}}"
    }
    return report(
        "fail", [point(), bad], findings, f"net{text}", settings, synthetic=True, split=text
    )


def looped(expect="fixed-depth", depth=None, worst=None, metric="accuracy"):
    """A transformer of 8 loops that never settles, and that more loops spoil."""
    curves = {
        "own": 8,
        "steps": [1, 2, 4, 8, 12, 16, 24, 32],
        "metric": [0.3, 0.7, 0.945, 0.95, 0.94, 0.88, 0.7, 0.61],
        "metric_error": [0.01] * 8,
        "agreement": [0.3, 0.72, 0.99, 1, 0.98, 0.9, 0.7, 0.6],
        "enough": 4,
        "best": 8,
        "worse": [16, 24, 32],
        "are_classes": True,
    }
    residual_map = {
        "sample": 24,
        "residual": 0.1,
        "shape": [6],
        "positions": list(range(6)),
        "steps": list(range(33)),
        "log_residual": np.outer(np.arange(33), np.linspace(-0.2, -0.03, 6)).round(1).tolist(),
        "steps_needed": [15, 19, 23, 31, None, None],
    }
    turn = np.arange(33) / 2
    path = {"sample": 24, "x": np.cos(turn), "y": np.sin(turn), "explained": 0.9, "returned": 8}
    loop = point(
        "loop",
        source="discovered",
        solver={"name": "picard", "alpha": 1, "max_iter": 8, "iterations": 8},
        terms=[],
        residual=[0.1] * 48,
        regime=["cycles"] * 3 + ["drifts"] * 45,
        period=[2] * 3 + [None] * 45,
        lyapunov=[0.0] * 48,
        steps_needed=[None] * 48,
        depth=curves | (depth or {}),
        settling={"kind": "token", "steps": 32, "counts": [0] * 15 + [9] * 17, "unsettled": 135}
        | {"worst": residual_map | (worst or {})},
        paths={"paths": [path]},
    )
    made = report(
        "pass", [loop], [finding("non-finite", point="loop")], settings={"expect": expect}
    )
    quality = Quality(metric=metric, better="higher", value=0.95, error=0.01, predictions=288)
    return made.model_copy(update={"quality": quality})


def solve(step, residual=1e-5, radius=None, **fields):
    """A row of a watched training run."""
    is_sound = residual <= 1e-3 and (radius is None or radius < 1)
    return {
        "step": step,
        "point": "0",
        "training": True,
        "residual": residual,
        "damped_radius": radius,
        "iterations": 12,
        "max_residual": 1e-3,
        "max_radius": 1.0,
        "verdict": "pass" if is_sound else "fail",
    } | fields
