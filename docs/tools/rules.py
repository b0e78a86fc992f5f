"""Write docs/rules.md from the rules' own text, and the JSON schema from the report's classes.

python -m docs.tools.rules
"""

from silva_audit.render.schema import json_schema
from silva_audit.rules.registry import all_rules

from . import DOCS

_INTRODUCTION = """\
<!-- Made from the rules' own text by `python -m docs.tools.rules`. -->

# Rules

`silva-audit explain RULE` shows the same text. The [concepts](concepts.md) define the terms, and
the [settings](settings.md) select rules, set limits and waive findings. In the formulas, `f` is
the transition, `z` the state that the model returned, and `J` the Jacobian of `f` there.

| Rule | Severity | Summary |
|---|---|---|
"""


def rules_page() -> str:
    """Return the text of docs/rules.md."""
    rules = all_rules().values()
    rows = [
        f"| [`{rule.name}`](#{rule.name}) | {rule.severity} | {rule.summary} |\n" for rule in rules
    ]
    return "\n".join([_INTRODUCTION + "".join(rows), *(rule.explanation() for rule in rules)])


if __name__ == "__main__":
    (DOCS / "rules.md").write_text(rules_page(), encoding="utf-8")
    (DOCS / "report.schema.json").write_text(json_schema(), encoding="utf-8")
