"""How a model, with the weights that it has now, solves one batch."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from silva_networks.samples import Samples

from ...answers import Answers
from ...capture.equilibrium import Equilibrium, Key
from ...capture.forward_pass import ForwardPass
from ...capture.own_solver.base import OwnSolver
from ...capture.runner import Runner
from ...errors import AuditError
from ...measure.depth.solvers import solver_of
from ...measure.probe import Probe
from ...report.point import Solver
from ...runtime.call import Call
from ..batch import open_batch
from ..plan import Plan
from .shortcuts import has_shortcut


@dataclass(frozen=True)
class Solve:
    """One point's solve of one batch."""

    solver: Solver
    samples: Samples
    padding: Tensor | None
    residual: float
    """The worst relative residual, but for the samples that `allowed-share` lets miss."""
    limit: float
    shortcut: Key | None
    """Its key, if `taking_shortcuts` can stand in for it."""
    equilibrium: Equilibrium

    @property
    def severity(self) -> float:
        """The worst residual, relative to the limit."""
        return self.residual / self.limit

    def stopped_within(self, budget: int | None) -> bool:
        """Return whether the solver ended before it had spent this budget."""
        steps = self.solver.iterations
        return steps is not None and budget is not None and steps < budget


@dataclass(frozen=True)
class Observation:
    """A batch's output and answers, and its solves by the names of their points."""

    call: Call
    output: Any
    answers: Answers
    solves: Mapping[str, Solve]

    @property
    def severity(self) -> float:
        """The worst residual of any point, relative to its limit."""
        return max((solve.severity for solve in self.solves.values()), default=0.0)


@dataclass(frozen=True)
class Lesson:
    """One batch to train on: how the model solved it before the repair, and most recently."""

    first: Observation
    latest: Observation


def observe(runner: Runner, call: Call, plan: Plan) -> Observation:
    """Return what the model's own solvers make of a batch. The model is left as it was."""
    with runner.subject.borrowed(None):
        forward_pass = runner.capture(call).checked()
        solves = {
            name: _solve(probe, plan.settings.at(name).allowed_share)
            for name, probe in _probes(forward_pass, runner, plan)
        }
    output, states = forward_pass.output, [each.z for each in forward_pass.equilibria]
    answers = plan.scorer.answers(runner.subject, call, output, states)
    if raised := [each.raised for each in forward_pass.equilibria if each.raised]:
        raise AuditError(f"a repair has no answers to keep, as the solve diverges: {raised[0]}")
    if answers is None:
        raise AuditError("the model returns no tensor, so a repair has no answers to keep")
    return Observation(call, output, answers, solves)


def own_solvers(runner: Runner, call: Call, plan: Plan) -> dict[str, OwnSolver]:
    """Return each point's own solver, as it runs on a batch."""
    with runner.subject.borrowed(None):
        forward_pass = runner.capture(call).checked()
        return {name: solver_of(probe) for name, probe in _probes(forward_pass, runner, plan)}


def _probes(forward_pass: ForwardPass, runner: Runner, plan: Plan) -> Iterator[tuple[str, Probe]]:
    """Yield each point that is meant to reach a fixed point, with its f ready to be called."""
    for name, probe, _ in open_batch(forward_pass, runner, plan, lambda name: 0).points:
        if plan.settings.at(name).expect == "fixed-point":
            probe.equilibrium.bindings.restore()
            yield name, probe


def _solve(probe: Probe, allowed_share: float) -> Solve:
    equilibrium = probe.equilibrium
    residuals = probe.residuals(probe.z, probe.fz)
    is_finite = probe.samples.norms(probe.without_padding(equilibrium.z)).isfinite()
    residuals = residuals.where(is_finite, math.inf).nan_to_num(math.inf).sort().values
    return Solve(
        solver=equilibrium.solver,
        samples=probe.samples,
        padding=probe.padding,
        residual=residuals[-1 - int(allowed_share * len(residuals))].item(),
        limit=probe.targets.residual,
        shortcut=equilibrium.key if has_shortcut(equilibrium) else None,
        equilibrium=equilibrium,
    )
