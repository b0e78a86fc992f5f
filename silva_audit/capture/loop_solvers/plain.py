"""A loop that is written inline, as plain or damped iteration."""

import math
from collections.abc import Sequence

from torch import Tensor

from silva_networks.field import Map
from silva_networks.samples import Samples
from silva_networks.solvers.updates.picard import damped_step

from ...report.point import Solver
from ..equilibrium import Equilibrium
from ..own_solver.base import Change, Ending, OwnSolver, as_code, power_of_ten_below
from ..tolerances import TOLERANCE_MARGINS
from .tolerances import EXTRA_CALLS, SAME_DAMPING
from .variables import LoopVariables


class PlainLoop(OwnSolver):
    """Runs z <- (1 - alpha) z + alpha f(z) for a number of steps.

    Its settings have the names of the loop's own variables, or else "steps" and "alpha". The
    loop's own stopping test cannot be run, so "break_below" stands for one that is to be written:
    it ends the loop once every sample has |f(z) - z| <= break_below |f(z)|.
    """

    tolerance: str = "break_below"
    damping: str

    def __init__(
        self, equilibrium: Equilibrium, samples: Samples, depth: int, variables: LoopVariables
    ) -> None:
        alpha, call = equilibrium.solver.alpha, equilibrium.loop_call
        self.budget = variables.budget.name if variables.budget else "steps"
        self.damping = variables.damping.name if variables.damping else "alpha"
        self.settings = {self.budget: depth, self.damping: alpha, self.tolerance: None}
        self.depth, self.variables = depth, variables
        self.attributes = variables.attributes()
        self._equilibrium = equilibrium
        self._z0, self._samples, self._place = equilibrium.z0, samples, equilibrium.place
        self._has_stop_test = call is not None and call.has_stop_test
        # The rounds that led to z0, if the first ones were unlike the rest.
        self._head_start = max(0, depth - (len(equilibrium.trace) or depth))

    def named_as(self, variables: LoopVariables | None) -> "PlainLoop":
        """Return the same loop with other variables for its settings, or with none."""
        return PlainLoop(self._equilibrium, self._samples, self.depth, variables or LoopVariables())

    @property
    def allowance(self) -> int:
        """Its budget, if its stopping test is known to have ended it, and else its depth."""
        budget = self.variables.budget
        if self._has_stop_test and budget is not None and self.depth < budget.value - 1:
            return int(budget.value)
        return self.depth

    @property
    def own_tolerance(self) -> float | None:
        """The tolerance of its own stopping test, if that is a variable."""
        return self.variables.tolerance.value if self.variables.tolerance else None

    def tightenings(self, goal: float, reached: float) -> list[Change]:
        """Return the one change that keeps its stopping test from ending it above a residual.

        That is a smaller tolerance if the model holds it, and else a test of each sample.
        """
        own, budget = self.variables.tolerance, self.variables.budget
        if not self._has_stop_test:
            return [{}]
        if not (own and own.value and own.attribute and budget and budget.attribute):
            return [{self.tolerance: power_of_ten_below(goal / TOLERANCE_MARGINS[0])}]
        share = min(1.0, goal / reached) if self.has_stopped and reached else 1.0
        aim = min(own.value * share / 2, goal) if self.has_stopped else goal
        return [{own.name: power_of_ten_below(aim)} if aim < own.value else {}]

    def was_obeyed(self, change: Change, ran: Sequence[Solver]) -> bool:
        """Return whether the loop, with its variables set, was seen to run as they say."""
        settings = {**self.settings, **change}
        return bool(ran) and all(
            math.isclose(solver.alpha, settings[self.damping], rel_tol=SAME_DAMPING)
            and (
                self._has_stop_test
                or abs((solver.iterations or 0) - settings[self.budget]) <= EXTRA_CALLS
            )
            for solver in ran
        )

    def edit(self, change: Change) -> str:
        """Return the instruction to set the loop's variables, or else to rewrite it."""
        variables, edits = self.variables.by_name(), []
        loop = f"the loop at {self._place}" if self._place else "the loop"
        for name, value in change.items():
            if name in self.attributes:
                edits.append(f"set {variables[name].assigned(value)}")
                continue
            if name in variables:
                edits.append(f"run {loop} with {variables[name].assigned(value)}")
            elif name == self.budget:
                is_a_cap = self._has_stop_test or self.tolerance in change
                edits.append(f"run {loop} for {'up to ' if is_a_cap else ''}{value} steps")
            elif name == self.damping:
                edits.append(f"give {loop} the step `z = z + {as_code(value)} * (f(z) - z)`")
            else:
                test = f"`|f(z) - z| <= {as_code(value)} * |f(z)|`"
                instead = ", in place of its own stopping test" if self._has_stop_test else ""
                edits.append(f"stop {loop} once {test} in every sample{instead}")
            loop = "it"
        return " and ".join(edits)

    def run(self, change: Change, f: Map) -> Tensor:
        """Return the state on which the loop ends under a change."""
        (ending,) = self.endings([change], f)
        return self._z0 if ending is None else ending.state

    def endings(self, changes: Sequence[Change], f: Map) -> list[Ending | None]:
        """Return where the loop ends under each change, from one run. They share one damping."""
        running = {k: {**self.settings, **change} for k, change in enumerate(changes)}
        alpha = running[0][self.damping]
        endings: list[Ending | None] = [None] * len(changes)
        ending, residual = Ending(self._z0, self._head_start), float("inf")
        while True:
            for k, settings in list(running.items()):
                if ending.calls == settings[self.budget] or self._breaks(settings, residual):
                    endings[k] = ending
                if endings[k] or ending.calls > settings[self.budget]:
                    del running[k]
            if not running:
                return endings
            z, fz = ending.state, f(ending.state).detach()
            if any(settings[self.tolerance] for settings in running.values()):
                shares = self._samples.norms(fz - z) / self._samples.norms(fz)
                residual = shares.nan_to_num(0).max().item()
            ending = Ending(damped_step(z, fz, alpha), ending.calls + 1, z)

    def _breaks(self, settings: Change, residual: float) -> bool:
        return settings[self.tolerance] is not None and residual <= settings[self.tolerance]
