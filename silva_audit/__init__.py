"""Is the state that an equilibrium model returns really a stable fixed point, for every sample?

Names are imported on first use, so that reading and rendering a report never imports torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .answers import Metric
    from .api import audit, audit_fixed_point
    from .batch.compare import Comparison, compare
    from .capture.adapter import Adapter
    from .capture.marked import mark
    from .capture.recorder import Recorder
    from .engine.repair.api import repair
    from .engine.repair.penalise import penalise
    from .engine.repair.result import Repair
    from .engine.watch import Monitor, watch
    from .errors import AuditError, VerdictError
    from .measure.measurement import Measurement, Records, Unmeasurable
    from .measure.probe import Probe
    from .render.formats import Format
    from .render.report import Report
    from .report.document import Finding
    from .report.point import Point
    from .report.record import Evidence, Merge, Number
    from .rules.findings import blame, finding
    from .rules.rule import Case, Rule
    from .settings import Settings

__all__ = [
    "Adapter",
    "AuditError",
    "Case",
    "Comparison",
    "Evidence",
    "Finding",
    "Format",
    "Measurement",
    "Merge",
    "Metric",
    "Monitor",
    "Number",
    "Point",
    "Probe",
    "Recorder",
    "Records",
    "Repair",
    "Report",
    "Rule",
    "Settings",
    "Unmeasurable",
    "VerdictError",
    "audit",
    "audit_fixed_point",
    "blame",
    "compare",
    "finding",
    "mark",
    "penalise",
    "repair",
    "watch",
]

_HOMES = {
    "Adapter": ".capture.adapter",
    "AuditError": ".errors",
    "Case": ".rules.rule",
    "Comparison": ".batch.compare",
    "Evidence": ".report.record",
    "Finding": ".report.document",
    "Format": ".render.formats",
    "Measurement": ".measure.measurement",
    "Merge": ".report.record",
    "Metric": ".answers",
    "Monitor": ".engine.watch",
    "Number": ".report.record",
    "Point": ".report.point",
    "Probe": ".measure.probe",
    "Recorder": ".capture.recorder",
    "Records": ".measure.measurement",
    "Repair": ".engine.repair.result",
    "Report": ".render.report",
    "Rule": ".rules.rule",
    "Settings": ".settings",
    "Unmeasurable": ".measure.measurement",
    "VerdictError": ".errors",
    "audit": ".api",
    "audit_fixed_point": ".api",
    "blame": ".rules.findings",
    "compare": ".batch.compare",
    "finding": ".rules.findings",
    "mark": ".capture.marked",
    "penalise": ".engine.repair.penalise",
    "repair": ".engine.repair.api",
    "watch": ".engine.watch",
}
_RUN_A_MODEL = (
    "Probe",
    "Recorder",
    "audit",
    "audit_fixed_point",
    "mark",
    "penalise",
    "repair",
    "Metric",
    "Monitor",
    "Repair",
    "watch",
)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in _RUN_A_MODEL:
        import_module(".runtime.installation", __name__).require_own_core()
    globals()[name] = getattr(import_module(_HOMES[name], __name__), name)
    return globals()[name]
