"""The rule `overthinking`."""

from ..report.depth import HELD_STEP, Depth
from ..report.document import Finding
from ..report.point import Point
from ..report.wording import count, metric_text
from ..settings import Settings
from .findings import finding
from .rule import Rule

# Without labels, nobody knows which of two answers is better. But a model that was right on most
# samples cannot change this many predictions and stay as good.
LEAST_AGREEMENT = 0.8


def judge(point: Point, settings: Settings) -> list[Finding]:
    """Return a warning if the answers get clearly worse beyond the model's own depth."""
    if (depth := point.depth) is None:
        return []
    if depth.has_stopped:
        text = f"The solver stops by itself within {count(depth.own, 'step')}, whatever its budget."
        return [finding("pass", text)]
    if depth.metric and depth.own_metric is None:
        return [finding("unmeasured", "Not measured: the metric is not finite as the model runs.")]
    if depth.stand_in and not depth.worse:
        return [finding("pass", "Solving on does not make the answers clearly worse.")]
    result = _by_metric(depth) if depth.metric else _by_agreement(depth)
    if depth.holds_step and result.status == "warn":
        result = result.model_copy(update={"message": f"{result.message} {HELD_STEP}"})
    return [result]


def _by_metric(depth: Depth) -> Finding:
    assert depth.metric is not None
    at = dict(zip(depth.steps, depth.metric, strict=True))
    name = depth.metric_name or "metric"
    value = metric_text(name, depth.own_metric)
    own = f"The {name} is {value} at the model's own {count(depth.own, 'step')}"
    if not depth.worse:
        return finding("pass", f"{own}, and not clearly worse at up to {depth.steps[-1]}.")
    later = [f"{metric_text(name, at[steps])} at {steps}" for steps in depth.named_worse]
    text = f"{own}, but {' and '.join(later)}. It is best at {depth.best}."
    return finding(
        "warn", text, _remedy(depth), value=at[depth.named_worse[-1]], limit=depth.own_metric
    )


def _by_agreement(depth: Depth) -> Finding:
    pairs = zip(depth.steps, depth.agreement, strict=True)
    least, steps = min((share or 0.0, steps) for steps, share in pairs if steps >= depth.own)
    if not depth.are_classes:
        text = "There are no labels and no predicted classes, so no answer is known to be worse."
        return finding("pass", text)
    if least >= LEAST_AGREEMENT:
        text = f"There are no labels; at least {least:.1%} of the predictions stay the same"
        return finding("pass", f"{text} at up to {depth.steps[-1]} steps.")
    text = (
        f"Only {least:.1%} of the predictions at the model's own {count(depth.own, 'step')} are "
        f"the same at {steps}. Give labels to see what that costs."
    )
    return finding("warn", text, _remedy(depth), value=least, limit=LEAST_AGREEMENT)


def _remedy(depth: Depth) -> str:
    return (
        f"Deploy it with no more than {count(depth.own, 'step')}. To use more, train it with a "
        f"number of steps drawn for each batch from {depth.own} to {depth.steps[-1]}."
    )


RULE = Rule(
    name="overthinking",
    severity="warn",
    summary="More steps make the answers worse",
    meaning="The model is right only near the number of steps that it usually runs. It reads its "
    "answers from a state that is still moving, and more steps spoil them.",
    formula="some depth of up to four times the model's own makes the metric worse, both by two "
    "standard errors and by 0.5% of its value. Without labels, it warns if under "
    f"{LEAST_AGREEMENT:.0%} of the predicted classes stay the same.",
    causes=(
        "The model was trained at one depth only, so nothing holds the state still beyond it.",
        "The steps do not see the input again, and so forget it.",
    ),
    cures=("Train with a random number of steps.", "Add the input to the state at every step."),
    needs=("depth",),
    judge_point=judge,
)
