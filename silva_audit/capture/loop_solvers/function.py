"""A hand-written solver function, which is handed f."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from silva_networks.field import Map

from ...runtime.snapshot import same_values
from ..equilibrium import Equilibrium
from ..own_solver.attributes import with_attribute
from ..own_solver.base import Change, Counted, OwnSolver, power_of_ten_below
from ..tolerances import TOLERANCE_MARGINS
from .tolerances import SAME_STATE
from .variables import LoopVariables, bound_arguments


class NotRunnable(Exception):
    """A solver function cannot be run again on a stand-in for its f."""


class _Enough(Exception):
    """Breaks off a solve of which only the first calls of f were wanted."""


class SolverFunction(OwnSolver):
    """Calls the user's own function again, with other arguments and with any f in place of theirs.

    Raises `NotRunnable`, or whatever the function does, if that cannot be done.
    """

    def __init__(self, equilibrium: Equilibrium, variables: LoopVariables) -> None:
        if equilibrium.loop_call is None or variables.budget is None:
            raise NotRunnable("none of its arguments is a budget")
        self._call, self._packing = equilibrium.loop_call, equilibrium.packing
        self.variables = variables
        self.settings = {name: each.value for name, each in variables.by_name().items()}
        self.budget, self.attributes = variables.budget.name, variables.attributes()
        self.tolerance = variables.tolerance.name if variables.tolerance else None
        self.damping = variables.damping.name if variables.damping else None
        budget, calls = int(variables.budget.value), equilibrium.solver.iterations or 0
        # One that spends its budget may call f once less than that, as range(1, budget) does.
        self.depth = calls if 0 < calls < budget - 1 else budget
        self._state_places, self._result_structure = self._calling_convention()
        self._answer_places: list[int] = []
        f = Counted(equilibrium.f)
        leaves = tree_leaves(self._called({}, self._standing_in(f)))
        self.calls = f.calls
        """Its calls of f as the model ran it, those that only its stopping test reads included."""
        for part in self._packing.unpack_parts(equilibrium.z):
            places = [k for k, leaf in enumerate(leaves) if _is_again(leaf, part)]
            if not places:
                raise NotRunnable("it does not return the same state again")
            self._answer_places.append(places[0])

    def run(self, change: Change, f: Map) -> Tensor:
        """Return the state that the function returns under a change."""
        leaves = tree_leaves(self._called(change, self._standing_in(f)))
        return self._packing.pack([leaves[place] for place in self._answer_places]).detach()

    def tightenings(self, goal: float, reached: float) -> list[Change]:
        """Return no change, and then ever smaller tolerances, whatever they are a limit on."""
        if not (self.tolerance and self.own_tolerance):
            return [{}]
        aim = min(self.own_tolerance, goal)
        return [{}, *({self.tolerance: power_of_ten_below(aim / k)} for k in TOLERANCE_MARGINS)]

    def edit(self, change: Change) -> str:
        """Return the instruction to give the function's variables other values."""
        variables = self.variables.by_name()
        values = " and ".join(variables[name].assigned(value) for name, value in change.items())
        return f"run `{self._call.function.__name__}` with {values}"

    def _called(self, change: Change, transition: Callable[..., Any]) -> Any:
        """Return the function's results for another transition, and under a change."""
        bound, variables = bound_arguments(self._call), self.variables.by_name()
        arguments = bound.arguments
        for name, value in arguments.items():
            if value is self._call.transition:
                arguments[name] = transition
            else:  # It may overwrite its start.
                arguments[name] = tree_map_only(Tensor, torch.clone, value)
        for name, value in change.items():
            argument, path, *_ = variables[name]
            arguments[argument] = with_attribute(arguments[argument], path, value)
        return self._call.function(*bound.args, **bound.kwargs)

    def _calling_convention(self) -> tuple[list[int], Any]:
        """Return where among its arguments' leaves f gets the state, and its result's structure.

        The state is what differs between the first two calls.
        """
        calls: list[list[Any]] = []
        results: list[Any] = []

        def noting(*args: Any, **kwargs: Any) -> Any:
            calls.append(tree_map_only(Tensor, torch.clone, tree_leaves((args, kwargs))))
            if results:
                raise _Enough
            results.append(self._call.transition(*args, **kwargs))
            return results[0]

        with suppress(_Enough):
            self._called({}, noting)
        places = [
            place
            for place, (first, second) in enumerate(zip(*calls, strict=True))
            if isinstance(first, Tensor) and not same_values(first, second)
        ]
        leaves, structure = tree_flatten(results[0])
        if not len(places) == len(leaves) == len(self._packing.shapes):
            raise NotRunnable("its f takes or returns more than the state")
        return places, structure

    def _standing_in(self, f: Map) -> Callable[..., Any]:
        """Return a map on packed states as the function that the solver expects to be handed."""

        def transition(*args: Any, **kwargs: Any) -> Any:
            leaves = tree_leaves((args, kwargs))
            fz = f(self._packing.pack([leaves[place] for place in self._state_places]))
            return tree_unflatten(self._packing.unpack_parts(fz), self._result_structure)

        return transition


def _is_again(leaf: Any, part: Tensor) -> bool:
    """Return whether a result is this part of the state, but for rounding."""
    if not isinstance(leaf, Tensor) or (leaf.shape, leaf.dtype) != (part.shape, part.dtype):
        return False
    scale = part.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(leaf, part, rtol=0, atol=SAME_STATE * scale, equal_nan=True)
