"""Each stage's time in the report, and its progress on the way."""

import itertools

import pytest

from silva_audit import Settings, audit
from silva_audit.engine.audit import Origin, run_audit
from silva_audit.engine.plan import make_plan
from silva_audit.report.document import Data, Source
from silva_audit.runtime.stages import Stages
from silva_audit.runtime.subject import Subject

from .reading import sound


def test_the_report_times_every_measurement_and_the_times_add_up():
    report = audit(*sound())
    stages = report.provenance.stages
    assert stages.keys() == {"forward_pass", "advice", "other", *report.points[0].measured}
    assert sum(stages.values()) == pytest.approx(report.provenance.seconds, abs=0.03)


def test_a_stage_within_another_counts_for_the_outer_one(monkeypatch):
    monkeypatch.setattr("time.perf_counter", itertools.count().__next__)
    stages = Stages()
    for _ in range(2):
        with stages.timed("advice"), stages.timed("residual"):
            pass
    assert stages.seconds() == {"advice": 2, "other": 3}


def test_progress_names_each_stage_and_never_goes_back():
    model, x = sound(rows=10)
    origin, shown = Origin(Source(name="model"), Data(name="x")), []
    plan = make_plan(Settings(batch_size=5))
    run_audit(Subject(model), x, plan, origin, progress=lambda *told: shown.append(told))
    labels = {label for label, _, _ in shown}
    assert {"Measuring: damped radius", "Checking the worst samples: gradient"} <= labels
    shares = [done / total for label, done, total in shown if label.startswith("Measuring")]
    assert shares == sorted(shares)
    assert (shares[0], shares[-1]) == (0, 1)
    assert len(set(shares)) > 20
