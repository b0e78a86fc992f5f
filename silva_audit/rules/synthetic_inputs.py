"""The rule `synthetic-inputs`."""

from ..report.document import Finding
from .findings import finding
from .rule import Case, Rule


def judge(case: Case) -> list[Finding]:
    """Return a warning if no data was given."""
    if not case.synthetic:
        return []
    text = "No data was given, so the inputs are synthetic. Real data may behave differently."
    return [finding("warn", text, remedy="Pass real inputs with --data.")]


RULE = Rule(
    name="synthetic-inputs",
    severity="warn",
    summary="No data was given",
    meaning="The audit made up random inputs that fit the model's shapes. Convergence and "
    "stability depend on the input, so the verdict says little about real data.",
    formula="no data was given.",
    causes=("The file holds a model and no inputs.",),
    cures=('Pass `--data`, or save `{"model": model, "inputs": x}`.',),
    judge_model=judge,
    always=True,
)
