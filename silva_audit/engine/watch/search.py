"""Finding and measuring, in one call of the model, the loops that nobody points out."""

import copy
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...capture.equilibrium import Equilibrium
from ...capture.forward_pass import ForwardPass
from ...capture.runner import Runner
from ...report.point import Solver
from ...runtime.call import Call
from ...runtime.isolation import isolated
from ...runtime.subject import Subject
from ..batch import open_batch
from ..plan import Plan
from .figures import measured
from .judging import Figures

_UNSEEDED: Any = None
"""In place of a seed: each pass then draws the random numbers that the real call will."""


@dataclass
class Found:
    """What one search gave."""

    figures: list[Figures] = field(default_factory=list)
    adapted: set[str] = field(default_factory=set)
    """The points that were not measured, since an adapter should report them."""
    solvers: dict[str, Solver] = field(default_factory=dict)
    """The solvers that marked loops were seen to be."""
    doubts: list[str] = field(default_factory=list)
    """Why each undecided loop is no point."""


class Search:
    """Runs a call of the model again, as an audit would, before the call itself is made.

    It starts from the model's state and the random numbers that the call itself will have.
    """

    def __init__(self, model: nn.Module, paths: Mapping[int, str], plan: Plan) -> None:
        self._model, self._paths, self._plan = model, dict(paths), plan

    def run(
        self, entry: Callable[..., Any], call: Call, training: bool, unheard: Collection[str]
    ) -> Found:
        """Return the loops in `entry(*call.args, **call.kwargs)`, or raise what that raises.

        Adapters' points are left to them, but for those that go `unheard` in the real call.
        """
        subject, found = Subject(entry), Found()
        subject.paths = self._paths
        with isolated(_UNSEEDED, None), subject.borrowed(None):
            call, settings = self._copied(call), self._plan.settings
            runner = Runner(subject, self._plan.adapters, _UNSEEDED, max_radius=settings.max_radius)
            # As in an audit, it is eval mode that tells which loops are solves.
            evaluated = _checked(runner.capture(call))
            wanted = [each for each in evaluated.equilibria if _is_wanted(each, unheard)]
            if wanted and training:
                trained = runner.capture(call, train=True)
                twins = {e: trained.counterpart(e, evaluated) for e in wanted if not trained.error}
                names = {twin: each.name for each, twin in twins.items() if twin is not None}
                found.figures += self._measure(runner, trained, names, True)
                # Under Dropout, say, only eval mode has a radius.
                with_radius = {each.point for each in found.figures if each.has_radii}
                wanted = [each for each in wanted if each.name not in with_radius]
            found.figures += self._measure(runner, evaluated, {e: e.name for e in wanted}, False)
        for each in evaluated.equilibria:
            if not _is_wanted(each, unheard):
                found.adapted.add(_plain_name(each))
            if each.solver_is_assumed:
                found.solvers[_plain_name(each)] = each.solver
        undecided = (loop for loop in evaluated.loops if loop.outcome == "undecided")
        found.doubts = [f"at {loop.place}, {loop.reason}" for loop in undecided]
        return found

    def _measure(
        self, runner: Runner, done: ForwardPass, names: Mapping[Equilibrium, str], training: bool
    ) -> list[Figures]:
        """Return the figures of some of a pass's solves, each under its name."""
        if not names:
            return []
        points = open_batch(done, runner, self._plan, lambda name: 0).points
        pairs = zip(done.equilibria, points, strict=True)
        return [measured(point, names[each], training) for each, point in pairs if each in names]

    def _copied(self, call: Call) -> Call:
        """Return the arguments with copies of what a pass may change, such as a cache of keys."""
        shared = {id(module): module for module in self._model.modules()}
        with _Detaching():
            args, kwargs = copy.deepcopy((call.args, call.kwargs), shared)
        return Call(args, kwargs)


class _Detaching(TorchFunctionMode):
    """Lets `deepcopy` take tensors that are part of a graph."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.__deepcopy__:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def _checked(done: ForwardPass) -> ForwardPass:
    """Return a pass that ended. A signal's handler may have asked the process to exit in it."""
    if done.error and isinstance(done.error.__cause__, SystemExit):
        raise done.error.__cause__
    return done.checked()


def _is_wanted(equilibrium: Equilibrium, unheard: Collection[str]) -> bool:
    """Return whether a solve is one of which no adapter tells during the real call."""
    return bool(equilibrium.place) or _plain_name(equilibrium) in unheard


def _plain_name(equilibrium: Equilibrium) -> str:
    """Return a point's name without the "#2" of its later solves in a pass."""
    return equilibrium.name.partition("#")[0]
