"""The report as JSON, and its JSON Schema."""

import json
import re

from ..report import Report

_BREAK_IN_NUMBERS = re.compile(r"\n +(?=[-\dntf])")


def report_json(report: Report) -> str:
    """Strict JSON, indented, with the numbers of a list on one line so that diffs stay short."""
    return _BREAK_IN_NUMBERS.sub("", report.model_dump_json(indent=1)) + "\n"


def json_schema() -> str:
    """The text of `docs/report.schema.json`."""
    schema = Report.model_json_schema(mode="serialization")
    schema["required"].insert(0, "schema")
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return json.dumps(dialect | schema, indent=2) + "\n"
