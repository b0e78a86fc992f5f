"""Taking the audit's advice on solver settings, as far as the user allows it."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from ...capture.own_solver.attributes import set_attributes
from ...capture.own_solver.base import Change
from ...report.advice import Advice
from .checks import Checker
from .request import Request


class SolverSettings:
    """Changes the solvers of the model under repair, and keeps account.

    Attributes:
        changes: each point's new settings, by the names of its own solver.
        attributes: the same values, by their dotted paths in the model.
    """

    def __init__(self, checker: Checker, request: Request) -> None:
        self._checker, self._request = checker, request
        self._own_budgets = dict(checker.budgets)
        # A file of weights must pass as it is, unless the user has asked for another budget.
        self._may_set = request.stores_settings or request.max_steps is not None
        self._has_tried_advice = False
        self.changes: dict[str, Change] = {}
        self.attributes: dict[str, Any] = {}
        self._fixed_budgets: list[str] = []
        self._unused: dict[str, str] = {}

    @property
    def notes(self) -> list[str]:
        """What could not be set, and the advice for the points whose solver stayed as it was."""
        unused = [note for point, note in self._unused.items() if point not in self.changes]
        return [*self._fixed_budgets, *unused]

    @property
    def edits(self) -> dict[str, str]:
        """For each changed point, how to make its change in the code."""
        return {name: self._checker.solvers[name].edit(c) for name, c in self.changes.items()}

    def cut_budgets(self) -> bool:
        """Lower each budget that is above `max_steps`. Return whether any was."""
        for point, solver in self._checker.solvers.items():
            if self._own_budgets[point] > self._allowed(point):
                self._set_budget(point, solver.budget)
        return bool(self.changes)

    def try_advice(self) -> bool:
        """Set what an audit advises, within the allowed steps. Return whether that is a cure.

        If it is not, the solvers are set back.
        """
        points = self._checker.audit_hardest().points
        advice = {p.name: p.advice for p in points if p.advice and p.name in self._checker.solvers}
        changes = {point: self._within_allowance(point, each) for point, each in advice.items()}
        if any(changes.values()):
            undo = self._set(changes)
            if self._checker.check().is_good:
                return True
            undo()
        if not self._has_tried_advice:
            self._unused = {point: self._why_unused(point, each) for point, each in advice.items()}
        self._has_tried_advice = True
        return False

    def raise_budgets(self, points: Collection[str]) -> bool:
        """Give these points all the allowed steps. Return whether that changed any budget."""
        before = dict(self._checker.budgets)
        for point in points:
            solver = self._checker.solvers.get(point)
            if solver and self._own_budgets[point] < self._allowed(point):
                self._set_budget(point, solver.budget)
        return self._checker.budgets != before

    def _allowed(self, point: str) -> int:
        return self._request.max_steps or self._own_budgets[point]

    def _can_set(self, point: str, names: Collection[str]) -> bool:
        return self._may_set and self._checker.solvers[point].attributes.keys() >= set(names)

    def _set_budget(self, point: str, name: str) -> None:
        if self._can_set(point, [name]):
            self._set({point: {name: self._allowed(point)}})
        else:
            self._fixed_budgets.append(
                f"The budget of {point} is written in the code, so it stays at "
                f"{self._own_budgets[point]:,} steps."
            )

    def _within_allowance(self, point: str, advice: Advice) -> Change:
        """Return an advised change with its budget cut to what is allowed, if it can be set."""
        change: dict[str, Any] = dict(advice.change)
        budget = self._checker.solvers[point].budget
        if change.get(budget, 0) > self._allowed(point):
            change[budget] = self._allowed(point)
        if change.get(budget) == self._checker.budgets[point]:
            del change[budget]
        return change if self._can_set(point, change) and not advice.replaces_solver else {}

    def _why_unused(self, point: str, advice: Advice) -> str:
        """Return a note on advice that did not make a repair."""
        if advice.max_iter > self._allowed(point):
            why = f"it needs {advice.max_iter:,} steps, and max-steps is {self._allowed(point):,}"
        elif not self._may_set:
            why = "a file of weights cannot hold it"
        elif not self._within_allowance(point, advice):
            why = "it is an edit of the code"
        else:
            why = "it did not hold on all the training samples"
        return (
            f"With its original weights, the advice for {point} is to {advice.edit}. That was not "
            f"done, as {why}."
        )

    def _set(self, changes: Mapping[str, Change]) -> Callable[[], None]:
        """Make these changes in the model, and return the function that undoes them."""
        checker = self._checker
        before = dict(self.changes), dict(self.attributes), dict(checker.budgets)
        values: dict[str, Any] = {}
        for point, change in changes.items():
            solver = checker.solvers[point]
            if change:
                self.changes[point] = {**self.changes.get(point, {}), **change}
            values |= {solver.attributes[name]: value for name, value in change.items()}
            checker.budgets[point] = change.get(solver.budget, checker.budgets[point])
        self.attributes |= values
        restore = set_attributes(checker.runner.subject.root, values)

        def undo() -> None:
            restore()
            self.changes, self.attributes, checker.budgets = before

        return undo
