"""A measurement that fails leaves a reason, and no rule that needs it passes."""

from dataclasses import replace
from typing import Annotated

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from silva_audit import Evidence, Measurement, Merge, Settings, audit
from silva_audit.engine.readings import Readings, ReadingsSoFar
from silva_audit.measure import registry
from silva_audit.measure.measurement import PointFields
from silva_audit.measure.train_finite import TRAIN_FINITE
from silva_audit.rules.registry import all_rules
from tests.audit.reading import finding, sound

OWN = registry.OWN_MEASUREMENTS
BY_NAME = {measurement.name: measurement for measurement in OWN}


def sabotage(monkeypatch, name, when=lambda probe: True):
    def take(probe, records):
        if when(probe):
            raise RuntimeError("sabotaged")
        return BY_NAME[name].take(probe, records)

    broken = [replace(each, take=take) if each.name == name else each for each in OWN]
    monkeypatch.setattr(registry, "OWN_MEASUREMENTS", broken)


def depends_on(name, other):
    return name == other or any(depends_on(each, other) for each in BY_NAME[name].requires)


@pytest.fixture(scope="module")
def baseline():
    torch.manual_seed(0)
    report = audit(*sound(), Settings(strict=True))
    assert report.verdict == "pass" and report.points[0].measured == sorted(BY_NAME)
    return report


@pytest.mark.parametrize("effort", ["default", "thorough"])
@pytest.mark.parametrize("name", BY_NAME)
def test_no_rule_passes_without_a_measurement_that_it_needs(name, effort, baseline, monkeypatch):
    sabotage(monkeypatch, name)
    report = audit(*sound(), Settings(effort=effort), baseline=baseline)

    (point,) = report.points
    lost = {other for other in BY_NAME if depends_on(other, name)}
    assert lost.isdisjoint(point.measured)
    assert {point.unmeasured[other] for other in lost} == {"RuntimeError: sabotaged"}
    needy = [rule for rule in all_rules().values() if lost.intersection(rule.needs)]
    for rule in needy:
        item = finding(report, rule.name)
        assert item.status == "unmeasured" and "sabotaged" in item.message
    undecided = any(rule.severity == "fail" for rule in needy)
    assert report.verdict == ("inconclusive" if undecided else "pass")


def test_every_measurement_but_those_that_only_describe_is_needed_by_a_rule():
    needs = {name for rule in all_rules().values() for name in rule.needs}
    unneeded = {name for name in BY_NAME if not any(depends_on(need, name) for need in needs)}
    trajectory = {"regimes", "settling", "paths"}
    # `non-finite` reads this one, but a need would have each trial of a solver take it again.
    assert TRAIN_FINITE.always
    unneeded.remove("train_finite")
    assert unneeded == {"jacobian_norm", "terms", "contraction_bound", "branches"} | trajectory
    assert all(rule.needs for rule in all_rules().values() if rule.judge_point)


@pytest.mark.parametrize("name", ["batch_mates", "growth", "unreached"])
def test_a_strict_audit_is_undecided_without_a_check_that_only_warns(name, monkeypatch):
    sabotage(monkeypatch, name)
    assert audit(*sound(), strict=True).verdict == "inconclusive"


def test_a_failure_on_one_batch_is_not_excused_by_the_others(monkeypatch):
    sabotage(monkeypatch, "damped_radius", when=lambda probe: probe.indices == [2, 3])
    report = audit(*sound(), batch_size=2, allowed_share=0.5)
    assert [radius is None for radius in report.points[0].damped_radius] == [0, 0, 1, 1, 0, 0]
    assert (report.verdict, finding(report, "unstable").status) == ("inconclusive", "unmeasured")


def test_a_batch_with_nothing_to_judge_hides_neither_a_failure_nor_a_record(monkeypatch):
    layer, x = sound()
    batches = DataLoader(x, batch_sampler=[[0], [1, 2, 3]])
    report = audit(layer, batches, effort="thorough", strict=True)
    assert (report.verdict, finding(report, "coupled-samples").status) == ("pass", "pass")

    sabotage(monkeypatch, "batch_mates", when=lambda probe: len(probe.indices) > 1)
    report = audit(layer, batches, effort="thorough", strict=True)
    assert report.verdict == "inconclusive"
    assert "sabotaged" in finding(report, "coupled-samples").message


def test_transient_growth_is_undecided_without_the_radii(monkeypatch):
    sabotage(monkeypatch, "damped_radius")
    assert audit(*sound(), select=["transient-growth"], strict=True).verdict == "inconclusive"


def test_a_model_that_refuses_other_rows_does_not_pass_coupled_samples():
    class Fussy(nn.Module):
        def forward(self, x):
            assert torch.equal(x, only), "unknown rows"
            return x

    layer, only = sound()
    item = finding(audit(nn.Sequential(Fussy(), layer), only), "coupled-samples")
    assert item.status == "unmeasured" and "unknown rows" in item.message


def test_a_solve_with_no_fixed_point_in_reach_does_not_pass_unstable():
    """It jumps between two states, at each of which J is zero."""

    def flip(x):
        z = x
        for _ in range(20):
            z = step(z, x)
        return z

    def step(z, x):
        return x.abs() - 3 * x.abs() * (z > 0) + 0 * z

    report = audit(flip, torch.randn(4, 3), ignore=["not-converged"])
    assert report.verdict == "inconclusive"
    assert "no solver found a fixed point" in finding(report, "unstable").message


class Tally(Evidence):
    samples: list[int]
    most: Annotated[int, Merge(max)]


def test_a_record_cannot_have_a_field_that_a_merge_or_the_report_would_drop():
    with pytest.raises(TypeError, match=r"Forgetful\.size does not say how batches merge"):

        class Forgetful(Evidence):
            size: float

    with pytest.raises(TypeError, match=r"Lost\.sizes is no field of Point"):

        class Lost(PointFields):
            sizes: list[float]


@pytest.mark.parametrize("batches", [1, 2, 7, 64])
def test_batches_merge_in_order(batches):
    so_far = ReadingsSoFar()
    for k in range(batches):
        so_far.add(Readings({"t": Tally(samples=[k], most=k % 5)}, {"gap": f"batch {k}"}))
    expected = Tally(samples=list(range(batches)), most=min(batches - 1, 4))
    assert so_far.total() == Readings({"t": expected}, {"gap": "batch 0"})


def test_a_measurement_gets_what_it_asked_for_whatever_the_order_of_registration():
    seen = {}

    def spy(name):
        def take(probe, records):
            seen[name] = set(records)
            return Tally(samples=probe.indices, most=0)

        return take

    plugins = [
        Measurement("late", spy("late"), requires=("early",), uses=("residual", "broken")),
        Measurement("broken", lambda probe, records: None),
        Measurement("early", spy("early")),
    ]
    (point,) = audit(*sound(), plugins=plugins).points
    assert list(seen.items()) == [("early", set()), ("late", {"early", "residual"})]
    assert point.unmeasured == {"broken": "broken returned a NoneType and no Evidence"}
