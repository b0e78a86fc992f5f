"""Looking things up in a report, and the models that several test files share."""

import torch

from tests.zoo.parts import AMPLE, hosted, linear


def finding(report, rule):
    (found,) = (item for item in report.findings if item.rule == rule)
    return found


def complaints(report):
    return {item.rule for item in report.findings if item.status in ("fail", "warn")}


def numbers(report):
    """All of a report but its times."""
    data = report.to_dict()
    for field in ("created", "seconds", "stages"):
        del data["provenance"][field]
    return data


def sound(host="cortex", rows=6, config=AMPLE):
    """A healthy model of width 8, and inputs for it."""
    return hosted(host, linear(8), torch.randn(rows, 8), config)
