"""What every format says about the whole report, worked out once."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from ..report.document import FIXED_POINT_RULES, Citation, ReportData
from ..report.wording import count, listed, number, percent, sentence
from .answers import answers, depth_notes, depth_rows, metric_sentence
from .checks import WORST_FIRST, Check, Outcome, worst_first
from .digest import ROLES, Digest
from .facts import facts
from .loop_view import LoopView
from .phrases import capitalised, named
from .remedies import Remedies
from .spreads import convergence_sentence, spread_rows

SYNTHETIC = "The inputs were synthetic, so this says nothing about real data."
CAVEAT = (
    "The audit covers only these inputs, and only the states near those that the solver returned. "
    "It cannot show that other inputs converge or that no other fixed point exists; only a proved "
    "Lipschitz constant below 1 shows that."
)
CITATION_GROUPS = {
    "silva": "SILVA's contributions",
    "method": "Inherited methods and software",
    "data": "Data",
    "user": "Added by the authors",
}
READERS = {
    "answers": answers,
    "convergence": convergence_sentence,
    "depth_notes": depth_notes,
    "depth_rows": depth_rows,
    "facts": facts,
    "percent": percent,
    "spreads": spread_rows,
}
"""The functions with which every template reads a point."""
_PLOTTED_POINTS = 16
_LEADING_LOOPS = 3
_NAMED_STAGE_SHARE = 0.02  # Of the audit's time.
_NO_SOURCE = "Set `source` under `[tool.silva-audit.dataset]` in pyproject.toml."
_COSTLY_CHECKS = "such as the gradient, and solves from other starting states"
_NO_TERMS = "none: f is one function, not a sum of named branches"


class Item(NamedTuple):
    """A thing that a paper should report, and whether this report could fill it."""

    name: str
    filled: bool
    text: str


class Outline:
    """A report, read: its checks by outcome and a digest of each point."""

    def __init__(self, report: ReportData) -> None:
        self.report = report
        self.verdict = report.verdict
        self.name = report.provenance.model.name
        self.data = report.provenance.data
        self.points = [Digest(report, point) for point in report.points]
        self.checks = worst_first(report.findings)
        self.problems = self.having("fail", "inconclusive", "warn")
        self.waived = self.having("waived")
        self.skipped = self.having("skipped")
        self.synthetic = SYNTHETIC if self.data.synthetic else ""
        self.caveat = CAVEAT
        self.remedies = Remedies(self.problems, self.points)
        expects_depth = report.settings.get("expect") == "fixed-depth"
        self.changing = [
            LoopView(loop.place, loop.depth, report.quality, expects_depth)
            for loop in report.loops
            if loop.has_a_changing_step and (expects_depth or loop.depth)
        ]
        self._loops = [*self.worst_points, *self.changing]
        self.has_several_loops = len(self._loops) > 1
        self.is_fixed_depth = bool(self._loops) and all(each.is_fixed_depth for each in self._loops)
        self.title = "Depth audit" if self.is_fixed_depth else "Stability audit"

    def having(self, *outcomes: Outcome) -> list[Check]:
        """Return the checks with one of these outcomes, worst first."""
        return [check for check in self.checks if check.outcome in outcomes]

    @property
    def worst_points(self) -> list[Digest]:
        return sorted(self.points, key=lambda digest: WORST_FIRST.index(digest.outcome))

    @property
    def plotted(self) -> list[Digest]:
        """The points that get plots; a limit on them bounds the size of the file."""
        return self.worst_points[:_PLOTTED_POINTS]

    @property
    def looped(self) -> list[LoopView]:
        """The loops whose depth leads the report: those of a fixed depth first."""
        loops = [loop for loop in self._loops if loop.is_looped and answers(loop)]
        return sorted(loops, key=lambda loop: not loop.is_fixed_depth)[:_LEADING_LOOPS]

    @property
    def metrics(self) -> list[str]:
        """Sentences on the metric as run, at a fixed point and under advice, worst point first."""
        quality = self.report.quality
        if quality and quality.metric == "accuracy" and quality.value == 0 and self._is_broken:
            return ["The accuracy is 0% as run. A prediction with NaN counts as wrong."]
        as_run = metric_sentence(quality, None)
        by_point = {digest.name: metric_sentence(quality, digest) for digest in self.worst_points}
        if len(set(by_point.values())) <= 1:
            text = next(iter(by_point.values()), as_run)
            if self.data.no_metric:
                text = f"There is {self.data.no_metric}. {text}".rstrip()
            return [text] if text else []
        sentences = [f"Point {name}: {text}" for name, text in by_point.items() if text != as_run]
        return sentences[:_LEADING_LOOPS]

    @property
    def _is_broken(self) -> bool:
        """Whether there is a point at which every sample has NaN or Inf."""
        return any(point.finite and not any(point.finite) for point in self.report.points)

    @property
    def headline(self) -> str:
        """The verdict as a sentence, claiming no more than the findings do."""
        fixed = [loop.name for loop in self._loops if loop.is_fixed_depth]
        failed = [check.finding for check in self.having("fail")]
        if self.verdict == "fail":
            of_solves = [f for f in failed if f.point is not None and f.point not in fixed]
            if any(f.rule in FIXED_POINT_RULES for f in of_solves):
                return "Not every sample reached a stable fixed point."
            strict = "Warnings count as failures in this strict audit."
            return f"Checks failed: {listed((f.rule for f in failed), 3)}." if failed else strict
        if not self.points and not fixed:
            return "No equilibrium was found in this model."
        if self.verdict == "inconclusive":
            return "A check that decides the verdict could not be measured."
        if self.waived:
            return f"No check failed, with {count(len(self.waived), 'finding')} waived."
        if not self.points:
            return (
                "Its loop gave no NaN or Inf; nothing else was judged. No equilibrium is claimed."
            )
        if self.is_fixed_depth:
            return "No check failed. No equilibrium is claimed."
        if fixed:
            names = listed((named("point", name) for name in fixed), 3)
            return f"No check failed. No equilibrium is claimed at {names}, whose depth is fixed."
        if all(map(_settled, self.points)):
            return "Every sample reached a stable fixed point."
        return "No check failed, but not every sample was shown to reach a stable fixed point."

    @property
    def subject(self) -> str:
        """What was audited."""
        inputs = "synthetic inputs" if self.data.synthetic else self.data.name
        fixed = sum(loop.is_fixed_depth for loop in self._loops)
        kinds = []
        if not self.is_fixed_depth:
            kinds.append(count(sum(not d.is_fixed_depth for d in self.points), "equilibrium point"))
        if fixed:
            kinds.append(f"{count(fixed, 'loop')} of fixed depth")
        points = " and ".join(kinds)
        unit = "sample"
        if self.points and all(d.point.sample_unit != "row" for d in self.points):
            unit = "graph" if self.points[0].point.sample_unit == "graph" else "whole state"
        return f"{points} on {count(self.data.samples, unit)} ({inputs})"

    @property
    def tally(self) -> str:
        """How many checks had each outcome."""
        counts = Counter(check.outcome for check in self.checks)
        verbs = ("failed", "inconclusive", "warned", "waived", "passed", "not run")
        parts = [f"{counts[o]} {v}" for o, v in zip(WORST_FIRST, verbs, strict=True) if counts[o]]
        return f"Checks: {', '.join(parts) or 'none'}."

    @property
    def not_run(self) -> list[tuple[str, str]]:
        """The skipped checks, gathered by their reason: (which, why)."""
        by_reason: dict[str, list[Check]] = {}
        for check in self.skipped:
            by_reason.setdefault(check.finding.message, []).append(check)
        rows = []
        for reason, checks in by_reason.items():
            points = dict.fromkeys(
                named("point", c.finding.point) for c in checks if c.finding.point
            )
            at = f" at {listed(points, 4)}" if 0 < len(points) < len(self.points) else ""
            rows.append((listed((check.finding.rule for check in checks), 20) + at, reason))
        return rows

    @property
    def loops(self) -> list[tuple[str, str, str]]:
        """Each loop that was considered: where it is, what became of it, and why."""
        rows = []
        for loop in self.report.loops:
            place = f"{loop.place}, {count(loop.rounds, 'round')}" if loop.rounds else loop.place
            outcome = f"the point {loop.point}" if loop.point else loop.outcome
            rows.append((place, outcome, sentence(capitalised(loop.reason))))
        return rows

    @property
    def run(self) -> str:
        """The seed, the device and the dtype, which is known only of a point."""
        origin = self.report.provenance
        dtype = f"{origin.dtype} " if self.points else ""
        return f"seed {origin.seed}, {dtype}on {origin.device}"

    @property
    def provenance(self) -> list[tuple[str, str]]:
        """What it takes to get the same report again."""
        origin, data, quality = self.report.provenance, self.data, self.report.quality
        metric = None
        if quality:
            scored = f"{quality.metric}, on {count(quality.predictions, 'prediction')}"
            metric = "; ".join(filter(None, (scored, f"{quality.better} is better", quality.note)))
        costly = None
        if origin.subset is not None:
            seen = "all" if origin.subset >= data.samples else f"the worst {origin.subset:,} of"
            costly = f"{seen} {count(data.samples, 'sample')} ({_COSTLY_CHECKS})"
        rows = {
            "Model": "; ".join(filter(None, (origin.model.name, origin.model.note))),
            "Model SHA-256": origin.model.sha256,
            "Data": "; ".join(filter(None, (data.name, data.note))),
            "Data SHA-256": data.sha256,
            "Source": "synthetic" if data.synthetic else data.source or "not given",
            "Licence": None if data.synthetic else data.licence or "not given",
            "Split": None if data.synthetic else data.split or "not given",
            "Samples": f"{data.samples:,}",
            "Costly checks": costly,
            "Metric": metric,
            "Run": self.run,
            "Versions": ", ".join(f"{name} {v}" for name, v in origin.versions.items()),
            "Created": origin.created and f"{origin.created}, in {number(origin.seconds)} s",
            "Time by stage": _stage_times(origin.stages),
        }
        return [(label, value) for label, value in rows.items() if value]

    @property
    def citations(self) -> dict[str, list[Citation]]:
        """Citations by heading, with SILVA's own contributions apart."""
        groups = {
            heading: [work for work in self.report.citations if work.group == group]
            for group, heading in CITATION_GROUPS.items()
        }
        return {heading: works for heading, works in groups.items() if works}

    @property
    def checklist(self) -> list[Item]:
        """The eight things to report about an equilibrium experiment."""
        points, data, cited = self.points, self.data, self.report.citations
        solvers = [digest.point.solver for digest in points]
        settings = [
            f"({number(s.alpha)}, {number(s.tol)}, {s.max_iter})" if s.tol and s.max_iter else ""
            for s in solvers
        ]
        terms = [listed(ROLES[t.role] for t in d.point.terms) or _NO_TERMS for d in points]
        curves = [count(len(d.point.curves), "curve") if d.point.curves else "" for d in points]
        radii = [d.radius if len(d.ranked("damped_radius")) else "" for d in points]
        origin = "" if data.synthetic else data.source or ""
        no_origin = SYNTHETIC if data.synthetic else _NO_SOURCE
        return [
            self._item("State shape", [digest.state for digest in points], ""),
            self._item("Transition terms", terms, ""),
            self._item("Solver", [solver.name for solver in solvers], ""),
            self._item("alpha, tol, max_iter", settings, "tol or max_iter was not observed"),
            self._item("Residual curve", curves, "No curve was recorded"),
            self._item("Spectral radius (damped)", radii, "Not measured"),
            Item("Data set source", bool(origin), origin or no_origin),
            Item("Citations", bool(cited), count(len(cited), "work")),
        ]

    def _item(self, name: str, values: list[str], why_not: str) -> Item:
        if not values:
            return Item(name, False, "No equilibrium was found.")
        lacking = [d.place for d, value in zip(self.points, values, strict=True) if not value]
        if lacking:
            return Item(name, False, f"{why_not}; missing at {listed(lacking, 4)}.")
        return Item(name, True, "; ".join(list(dict.fromkeys(values))[:6]))


def _stage_times(stages: Mapping[str, float]) -> str:
    """Return the longest stages of the audit with their seconds, and the rest as one."""
    least = _NAMED_STAGE_SHARE * sum(stages.values())
    longest = [name for name in stages if stages[name] > least and name != "other"]
    longest.sort(key=lambda name: -stages[name])
    times = [(name.replace("_", " "), stages[name]) for name in longest]
    if rest := [seconds for name, seconds in stages.items() if name not in longest]:
        times.append(("all else", sum(rest)))
    return ", ".join(f"{name} {number(seconds, digits=2)} s" for name, seconds in times)


def _settled(digest: Digest) -> bool:
    """Return whether the rules on convergence and stability ran, strictly, and spared no sample."""
    clear = {
        c.finding.rule for c in digest.checks if c.outcome == "pass" and not c.finding.affected
    }
    return clear.issuperset(FIXED_POINT_RULES) and digest.max_radius <= 1
