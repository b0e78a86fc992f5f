"""The rule `non-finite`."""

from ..report.document import Finding
from ..report.evidence import Breakdown
from ..report.point import Point
from ..settings import Settings
from .findings import Remedy, blame, finding, solver_remedy
from .rule import Case, Rule


def judge(point: Point, settings: Settings) -> list[Finding]:
    """Return a failure if some sample has NaN or Inf."""
    broken = {i: 0.0 for i, finite in enumerate(point.finite) if not finite}
    checked = len(point.finite)
    if not broken:
        mode = " in eval mode" if point.broken_in_training else ""
        return [finding("pass", f"Every state is finite{mode}.", checked=checked)]
    text = "The state z, or f(z), has NaN or Inf in {samples}."
    remedy = Remedy("Check those samples' inputs, the weights, and f for an overflow.")
    if breakdown := point.breakdown:
        text += f" {_story(breakdown)}"
        remedy = _remedy(point, breakdown)
    return [blame("fail", broken, checked, text, remedy=remedy, value=None)]


def judge_beyond_the_solver(case: Case) -> list[Finding]:
    """Return the failures that the search for solver settings, which sees eval mode, leaves out."""
    broken = [each for each in case.points if each.broken_in_training and all(each.finite)]
    return [*map(_in_training, broken), *judge_predictions(case)]


def _in_training(point: Point) -> Finding:
    text = (
        "In train mode the state z, or f(z), has NaN or Inf in {samples}. In eval mode every state "
        "is finite."
    )
    if point.training_solves:
        text += f" That covers what only training runs: {'; '.join(point.training_solves)}."
    remedy = (
        "Check what the model does only in training, such as a division by a batch's statistics, "
        "a norm after dropout, or a solve that dropout makes overflow."
    )
    broken = dict.fromkeys(point.broken_in_training, 0.0)
    checked = len(point.finite)
    return blame("fail", broken, checked, text, remedy=remedy, value=None, point=point.name)


def judge_predictions(case: Case) -> list[Finding]:
    """Return a failure for the predictions with NaN or Inf that no state accounts for."""
    broken = case.broken_predictions
    rows = set(broken.rows)
    for point in case.points:
        if len(point.finite) == broken.checked:
            rows -= {index for index, finite in enumerate(point.finite) if not finite}
        elif not all(point.finite):  # Its samples are not the rows, and any row may follow from it.
            return []
    if not rows:
        return []
    text = "The model's predictions have NaN or Inf in {samples}."
    if case.points:
        text += " Their states are finite, so it arose after the solve."
    remedy = "Check the weights of the head, and what else leads from the state to the outputs."
    tripped = dict.fromkeys(sorted(rows), 0.0)
    return [blame("fail", tripped, broken.checked, text, remedy=remedy, value=None)]


def _story(breakdown: Breakdown) -> str:
    """Return when the solve broke down, and where that came from."""
    when = {
        "f": f"It first shows at step {breakdown.step}, in the result of f",
        "solver": f"It first shows after step {breakdown.step}, in the solver's own update",
        "start": "It is already in the state that the solve starts from",
    }[breakdown.within or "f"]
    if breakdown.given:
        return f"{when}, and comes from {breakdown.given}."
    if breakdown.operation:
        place = f" at {breakdown.place}" if breakdown.place else ""
        return f"{when}, and was made by `{breakdown.operation}`{place}."
    return f"{when}."


def _remedy(point: Point, breakdown: Breakdown) -> Remedy:
    if breakdown.given:
        return Remedy(f"Take the NaN or Inf out of {breakdown.given}.")
    if point.advice:
        return solver_remedy(point, "")
    if breakdown.within == "solver":
        return Remedy("f gave finite results, so regularise the solver's update or change solver.")
    if _overflowed(point):
        return solver_remedy(point, "The state grew until it overflowed. Lower alpha, or bound it.")
    return Remedy("Keep that operation's arguments within its domain, and its results in range.")


def _overflowed(point: Point) -> bool:
    return any(regime == "diverges" for regime in point.regime)


RULE = Rule(
    name="non-finite",
    severity="fail",
    summary="A state or a prediction has NaN or Inf",
    meaning="A sample's state has NaN or Inf, so nothing else can be measured for it. The "
    "finding names the step at which that first happened, and the operation and line that caused "
    "it. The other samples are still measured. NaN or Inf in the model's predictions fails too, "
    "even if the states are finite.",
    formula="an entry of `z` or `f(z)` is not finite, in eval or in train mode. Or in eval mode, "
    "a prediction outside the padding is NaN or +Inf. A logit of -Inf is allowed.",
    causes=(
        "NaN or Inf in the inputs or the weights.",
        "An unstable solve that overflowed, which happens soonest in float16.",
        "A division, logarithm or root at zero inside `f`, or in the head after it.",
    ),
    cures=("Clean the inputs.", "Lower `alpha`, or bound the state with tanh or a normalisation."),
    needs=("finite", "breakdown"),
    judge_point=judge,
    judge_model=judge_beyond_the_solver,
    applies=lambda case: bool(judge_beyond_the_solver(case)),
)
