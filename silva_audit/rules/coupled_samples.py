"""The rule `coupled-samples`."""

from ..report.document import Finding
from ..report.point import Point
from ..report.wording import number
from ..settings import Settings
from .findings import Remedy, finding, nothing_to_judge
from .rule import Rule


def judge(point: Point, settings: Settings) -> list[Finding]:
    """Return a warning if one sample's f(z) moves with the others in its batch."""
    coupling, checked = point.coupling, len(point.finite)
    if coupling is None:
        return [nothing_to_judge("Not measured: each sample was alone in its batch.")]
    if not coupling.size:
        unit = "graph" if point.sample_unit == "graph" else "sample"
        text = f"No {unit} depends on the others in its batch"
        if coupling.by_design or point.sample_unit == "state":
            text = "The state is not a batch of independent rows, so all of it is one sample."
            return [finding("pass", text, checked=checked)]
        if coupling.before_solve:
            return [finding("pass", f"{text}.", checked=checked)]
        return [nothing_to_judge(f"{text} within f. Mixing before the solve could not be checked.")]
    within = point.sample_unit != "row" and not coupling.before_solve
    size = number(coupling.size)
    text = f"Changing the other samples in a batch moves a sample's f(z) by {size} (relative). "
    text += "So each batch is audited as one sample." if within else "They mix before the solve."
    remedy = Remedy(
        "Use per-sample statistics (LayerNorm, GroupNorm), or pass `batch` to a pooling branch.",
        ("layer-norm", "group-norm"),
    )
    return [
        finding(
            "warn", text, where=coupling.where, value=coupling.size, checked=checked, remedy=remedy
        )
    ]


RULE = Rule(
    name="coupled-samples",
    severity="warn",
    summary="A sample depends on others in its batch",
    meaning="One sample's result depends on the other samples in its batch, so the same input "
    "can get different answers. The nodes of one graph may interact, but different graphs may "
    "not.",
    formula="changing or removing some samples changes `f(z)` for another.",
    causes=(
        "A mean, a softmax or an attention layer runs over the batch axis.",
        "BatchNorm has no running statistics, and so uses those of the batch.",
        "A `SILVALayer` with its default global branch gets a plain batch.",
    ),
    cures=(
        "Normalise each sample by itself.",
        'Pass `batch`, so that pooling stays within each graph, or set `global_term="none"`.',
    ),
    needs=("coupling", "batch_mates"),
    judge_point=judge,
)
