"""From the settings and the rules to the measurements that an audit takes, in order."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from silva_networks.solvers.stopping import rounding_floor

from ..answers import MetricChoice, Scorer
from ..capture.adapter import Adapter
from ..capture.registry import all_adapters
from ..errors import AuditError
from ..measure.measurement import Measurement
from ..measure.probe import Targets
from ..measure.registry import all_measurements
from ..plugins import Plugin
from ..render.formats import all_formats
from ..rules.registry import all_rules, check_rule_names
from ..rules.rule import Rule
from ..runtime.stages import Stages
from ..settings import MIB, Settings, suggestion

_COSTS = ("every-sample", "worst-samples", "worst-points")


@dataclass(frozen=True)
class Plan:
    """What one audit will do. Each measurement is listed after those that it depends on."""

    settings: Settings
    rules: Mapping[str, Rule]
    measurements: Sequence[Measurement]
    adapters: Sequence[Adapter]
    given: Sequence[Plugin]
    """The plug-ins that were passed to this audit alone."""
    scorer: Scorer
    stages: Stages = field(default_factory=Stages)

    def wanted_at(self, point: str) -> list[Measurement]:
        """Return the measurements to take at a point.

        One that rules need is taken unless the settings skip all of those rules. One that no rule
        needs only informs the report, and a quick audit leaves it out.
        """
        settings = self.settings.at(point)
        needed = {name for rule in self.rules.values() for name in rule.needs}
        running = [rule for rule in self.rules.values() if rule.why_skipped(settings) is None]
        names = {name for rule in running for name in rule.needs}
        for measurement in self.measurements:
            if measurement.presumes_equilibrium and settings.expect == "fixed-depth":
                continue
            informs = measurement.name not in needed and settings.effort != "quick"
            if measurement.always or informs:
                names.add(measurement.name)
        return self.with_dependencies(names)

    def with_dependencies(self, names: Iterable[str]) -> list[Measurement]:
        """Return the named measurements and all that they require or use, in order."""
        wanted = set(names)
        for measurement in reversed(self.measurements):
            if measurement.name in wanted:
                wanted.update(measurement.requires, measurement.uses)
        return [measurement for measurement in self.measurements if measurement.name in wanted]

    def targets(self, point: str, dtype: torch.dtype) -> Targets:
        """Return where the measurements of a point must be precise, for a state of this dtype."""
        settings = self.settings.at(point)
        return Targets(
            residual=settings.residual_limit(rounding_floor(dtype)),
            radius=settings.max_radius,
            seed=settings.seed,
            memory=settings.memory_mib * MIB,
            scorer=self.scorer,
            coarse=settings.effort != "thorough",
            keeps_steps=settings.effort != "quick",
        )


def make_plan(
    settings: Settings, given: Sequence[Plugin] = (), metric: MetricChoice = None
) -> Plan:
    """Return the plan of an audit, or raise `AuditError` if its settings or plug-ins do not fit.

    `metric` is a built-in metric's name or the user's own. By default the labels choose it.
    """
    rules, measurements = all_rules(given), all_measurements(given)
    check_rule_names(settings, rules)
    for rule in rules.values():
        _check_exist(rule.needs, measurements, f"the rule {rule.name}")
    for measurement in measurements.values():
        _check_measurement(measurement, measurements)
    all_formats(given)  # A clash should not cost a whole audit.
    adapters = list(all_adapters(given).values())
    scorer = Scorer(metric, settings.mask)
    return Plan(settings, rules, _in_order(measurements), adapters, given, scorer)


def _check_exist(names: Sequence[str], measurements: Mapping[str, Measurement], owner: str) -> None:
    if isinstance(names, str):
        raise AuditError(f"{owner} must list its measurements in a tuple, as in ({names!r},)")
    for name in names:
        if name not in measurements:
            hint = suggestion(name, list(measurements))
            raise AuditError(f"{owner} needs an unknown measurement {name!r}; {hint}")


def _check_measurement(measurement: Measurement, measurements: Mapping[str, Measurement]) -> None:
    owner = f"the measurement {measurement.name}"
    if not callable(measurement.take):
        raise AuditError(f"{owner} needs a function of a probe and records as its take")
    if measurement.cost not in _COSTS:
        raise AuditError(f"the cost of {owner} must be one of {', '.join(_COSTS)}")
    for names in (measurement.requires, measurement.uses):
        _check_exist(names, measurements, owner)
        for name in names:
            if measurement.cost == "every-sample" and measurements[name].cost != "every-sample":
                raise AuditError(f"{owner} sees every sample, so it cannot depend on {name}")


def _in_order(measurements: Mapping[str, Measurement]) -> list[Measurement]:
    """Return the measurements as registered, but each after those that it depends on.

    Those that run the model come last, so that the others find it as their own pass left it.
    """
    ordered: dict[str, Measurement] = {}

    def add(measurement: Measurement, waiting: tuple[str, ...]) -> None:
        if measurement.name in waiting:
            circle = " -> ".join((*waiting, measurement.name))
            raise AuditError(f"measurements depend on each other in a circle: {circle}")
        if measurement.name not in ordered:
            for name in (*measurement.requires, *measurement.uses):
                add(measurements[name], (*waiting, measurement.name))
            ordered[measurement.name] = measurement

    for measurement in sorted(measurements.values(), key=lambda each: each.runs_model):
        add(measurement, ())
    return list(ordered.values())
