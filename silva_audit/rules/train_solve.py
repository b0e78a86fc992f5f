"""The rule `train-solve`."""

import math

from ..report.document import Finding
from ..report.point import Point
from ..report.record import by_sample
from ..report.wording import count, number
from ..settings import Settings
from .findings import blame, finding, nothing_to_judge, within_share
from .rule import Rule


def judge(point: Point, settings: Settings) -> list[Finding]:
    """Return a warning if a sample converges in eval mode, and not in train mode."""
    if (solve := point.train_solve) is None:
        return []
    limit, evaluated = settings.residual_limit(point.residual_floor), by_sample(point.residual)
    residuals = {
        sample: math.inf if residual is None else residual
        for sample, residual in zip(solve.samples, solve.residual, strict=True)
        if evaluated.get(sample, math.inf) <= limit
    }
    if not residuals:
        return [
            nothing_to_judge("No sample converges in eval mode, so train mode is not compared.")
        ]
    above = {sample: residual for sample, residual in residuals.items() if residual > limit}
    if not above:
        worst = max(residuals.values())
        text = f"In train mode the largest residual is {number(worst, limit)}."
        return [finding("pass", text, value=worst, limit=limit, checked=len(residuals))]
    reach = "reaches {worst}" if math.isfinite(max(above.values())) else "is not always finite"
    text = f"In train mode the residual is above {number(limit)} in {{samples}}, and {reach}"
    steps, own_steps = solve.iterations, point.solver.iterations
    text += f" after {count(steps, 'iteration')}" if steps else ""
    text += ". The same samples converge in eval mode, so the model is trained on other states."
    if steps and own_steps and steps < own_steps:
        remedy = f"Give the solve in training at least the {own_steps} iterations of evaluation."
    else:
        remedy = (
            "f is another function in train mode, for example because dropout scales up what it "
            "keeps. Lower the dropout rate, damp the iteration, or give it more steps."
        )
    problem = blame("warn", above, len(residuals), text, limit=limit, remedy=remedy)
    return [within_share(problem, len(above), point, settings)]


RULE = Rule(
    name="train-solve",
    severity="warn",
    summary="The solve that training uses does not converge",
    meaning="The solve converges in eval mode, but not in train mode. The weights were then fitted "
    "to unfinished states, and an implicit gradient is taken where it does not hold.",
    formula="a sample's residual is within `max-residual` in eval mode, and not in train mode.",
    causes=(
        "Training has fewer steps than evaluation, as when TorchDEQ's `f_max_iter` is below "
        "`eval_f_max_iter`.",
        "Dropout scales up the entries that it keeps, which can make the iteration unstable.",
    ),
    cures=(
        "Give training as many steps as evaluation.",
        "Lower the dropout rate, or `alpha`.",
    ),
    needs=("residual", "train_solve"),
    judge_point=judge,
    presumes_equilibrium=True,
)
