"""Settings as they reach the measurements: effort, one point's limits, and a baseline."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from silva_audit import AuditError, Report, VerdictError, audit
from silva_audit.rules.registry import all_rules
from tests.audit.reading import finding, sound
from tests.zoo.parts import AMPLE


@pytest.mark.parametrize("effort, checked", [("quick", None), ("default", 4), ("thorough", 10)])
def test_effort_decides_how_many_samples_the_costly_checks_see(effort, checked):
    report = audit(*sound(rows=10), effort=effort, subset=4, batch_size=5)
    for rule in ("path-dependent", "gradient-mismatch", "transient-growth"):
        assert finding(report, rule).checked == checked
    assert finding(report, "unstable").checked == 10
    assert finding(report, "output-drift").checked == (None if effort == "quick" else 10)
    ran = {found.rule for found in report.findings if found.status == "pass"}
    assert ran == {
        name
        for name, rule in all_rules().items()
        if rule.judge_point and (effort != "quick" or rule.severity == "fail")
    }


def test_a_point_is_measured_and_judged_by_its_own_settings():
    (first, x), second = sound(config=replace(AMPLE, max_iter=3)), sound()[0]
    model = nn.Sequential(first, second)
    with pytest.raises(VerdictError, match="not-converged"):
        audit(model, x, effort="quick").raise_for_verdict()
    report = audit(model, x, points={"0": {"max_residual": 0.1, "ignore": ["path-dependent"]}})
    report.raise_for_verdict()
    assert [point.restarts is None for point in report.points] == [True, False]
    with pytest.raises(AuditError, match="a point '2' that the model lacks; it has 0, 1"):
        audit(model, x, effort="quick", points={"2": {"max_radius": 2.0}})


def test_a_small_memory_budget_gives_the_same_radii():
    model, x = sound(rows=1500)
    roomy, tight = (audit(model, x, effort="quick", memory_mib=mib) for mib in (512, 1))
    assert tight.points[0].radius == pytest.approx(roomy.points[0].radius, abs=1e-3)


def test_a_saved_report_catches_a_model_that_got_worse(tmp_path):
    model, x = sound()
    audit(model, x, effort="quick").save(path := tmp_path / "good.json")
    assert audit(model, x, effort="quick", baseline=path).verdict == "pass"
    with torch.no_grad():
        model.state_network[0].weight *= 2
    report = audit(model, x, effort="quick", baseline=Report.load(path))
    assert {found.rule for found in report.findings if found.status == "fail"} == {"regression"}
