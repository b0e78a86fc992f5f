"""Hearing of a run's calls and solves, and deciding what to measure."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import MethodType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.fx import Proxy
from torch.optim.optimizer import register_optimizer_step_post_hook

from ...capture.ended import EndedSolve
from ...capture.equilibrium import Equilibrium
from ...capture.marked import mark
from ...capture.recorder import Recorder, listening_recorders
from ...capture.taps import Original, Tap, keep_compiler_out
from ...report.point import Solver
from ...runtime.call import Call
from ...runtime.subject import Subject
from ..plan import Plan
from .caution import Caution, is_real_forward_pass, uncounted
from .clock import Clock
from .entries import Entries, unwrapped
from .figures import Meter, is_finite
from .judging import Judge
from .monitor import Monitor
from .search import Found, Search

_NO_LOOP = "an audit would find no equilibrium in the model's call"
_NO_CALL = (
    "no loop ran inside the `forward` of one of the model's modules, in this thread, and outside "
    "of a function that is compiled as one graph"
)


class Watcher(Recorder):
    """A recorder that lasts for a whole run, and keeps numbers instead of equilibria.

    The model's own code always runs as it would have. All of ours runs before or after it, in
    `_safely`.
    """

    def __init__(self, model: nn.Module, plan: Plan, clock: Clock, monitor: Monitor) -> None:
        super().__init__(Subject(model), Call())
        self._plan, self._clock, self._monitor = plan, clock, monitor
        self._judge = Judge(plan.settings, clock, monitor)
        self._taps = Tap(partial(self._enter, False)), Tap(partial(self._enter, True))
        self._search = Search(model, self.subject.paths, plan)
        self._has_seen_a_solve = False
        self._heard: set[str] | None = None
        """The points that adapters have reported in the call of an entry that is running."""
        self._stranger: nn.Module | None = None
        """The module whose call is running, if it is of an entry's class but is no entry."""
        self._unheard: dict[bool, set[str]] = {True: set(), False: set()}
        """The points of each mode that adapters do not report, as inside a compiled graph."""
        self._holding_loops: set[int] = set()
        """The entries in which the search has measured a loop."""
        self._named_in: dict[str, int] = {}
        """The part of the model that first had a loop of each name."""
        self._solvers: dict[str, Solver] = {}
        """The solvers that the search has seen marked loops to be."""
        self._takes_a_call: dict[str, bool] = {}
        """Whether each point's last residual took a call of f."""
        self._optimisers: WeakKeyDictionary[object, bool] = WeakKeyDictionary()
        """Whether each optimiser that has stepped is the model's."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Record the model's solves in the block."""
        stack = ExitStack()
        try:
            self._safely(self._start, stack)
            yield
        finally:
            self._safely(stack.close)
        self._safely(self._require_a_solve, _NO_CALL)
        self._safely(self._judge.note_end)

    @property
    def is_active(self) -> bool:
        """Whether what runs now is the training's own forward pass."""
        return self in listening_recorders() and is_real_forward_pass()

    @property
    def wants_equilibrium(self) -> bool:
        """False, since following a solve step by step could change it."""
        return False

    def note(
        self, module: nn.Module | None, name: str, state: Any, ended: Callable[[], EndedSolve]
    ) -> None:
        """Add the row of a solve that has ended, if it is the model's."""
        is_ours = module is None or id(module) in self.subject.paths
        if is_ours and self.is_active and not self.is_solving and not self._is_anothers(module):
            with uncounted():
                self._safely(self._add_row, name, state, ended)

    def add(self, equilibrium: Equilibrium) -> None:
        """Add the row of a solve that a plug-in's adapter has followed itself."""
        solve = equilibrium
        ended = EndedSolve(solve.name, solve.f, solve.z0, solve.z, solve.packing, solve.solver)
        self.note(None, solve.name, solve.z, lambda: ended)

    def _start(self, stack: ExitStack) -> None:
        self._caution, self._entries = Caution(self.model), Entries(self.model)
        self._meter = Meter(self, self._plan, self._caution)
        keep_compiler_out(mark)
        stack.enter_context(self.listening(self._plan.adapters))
        stack.enter_context(self._entries.tapped(*self._taps))
        stack.enter_context(register_optimizer_step_post_hook(self._hear_update))

    def _safely(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """Return what some work of ours does, or `None` if it fails, which is only a warning."""
        result = None
        try:
            result = work(*arguments)
        except Exception as error:
            self._judge.note_failure(error)
        self._judge.speak()
        return result

    def _is_anothers(self, module: nn.Module | None) -> bool:
        """Return whether a solve that names no module runs in another model's call.

        That is a model which is watched too, or one of the same class, such as a teacher.
        """
        if module is not None or self._heard is not None:
            return False
        if self._stranger is not None:
            return self.subject.paths.keys().isdisjoint(map(id, self._stranger.modules()))
        return any(isinstance(r, Watcher) and r._heard is not None for r in listening_recorders())

    def _add_row(self, name: str, state: Any, ended: Callable[[], EndedSolve]) -> None:
        """Add a solve's row if its residual is free or due, or if its state is not finite."""
        self._has_seen_a_solve = True
        if self._heard is None or name not in self._heard:
            self._tick(name)
        if self._heard is not None:
            self._heard.add(name)
        # Inference mode has no Jacobian, so a measurement that is due then waits.
        is_due = not torch.is_inference_mode_enabled() and self._clock.is_due(name)
        is_wanted = self._clock.is_sampled(name) or is_due or not self._takes_a_call.get(name)
        if not is_wanted and is_finite(state):
            return
        solve, training = ended(), self.model.training
        if solve.z.numel() == 0:
            return
        if solve.solver_is_assumed and (seen := self._solvers.get(solve.name)):
            observed = {"name": seen.name, "accelerated": seen.accelerated, "alpha": seen.alpha}
            solve = solve._replace(solver=solve.solver.model_copy(update=observed))
        radii = None
        if is_due:
            self._clock.claim(name)
            try:
                radii = self._meter.radii(solve, training)
            except Exception as error:  # The residual may still be had.
                self._judge.note_failure(error)
        self._takes_a_call[name] = not self._meter.has_residuals(solve, training)
        self._judge.add(self._meter.figures(solve, training, radii))

    def _tick(self, event: object, only_after_update: bool = False) -> None:
        if self.model.training and self._clock.start_over():
            self._monitor.renumber(self._clock.step)
        self._clock.tick(event, self.model.training, only_after_update)

    def _enter(
        self, is_whole_call: bool, run: Original, called: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Return the result of a module's call, which is searched first if that is due."""
        module = unwrapped(called)
        is_entry = module in self._entries and not (
            is_whole_call and self._entries.is_redirected(module)
        )
        if not self.is_active or self.is_solving:
            return run(called, *args, **kwargs)
        if not is_entry:
            outer, self._stranger = self._stranger, module
            try:
                return run(called, *args, **kwargs)
            finally:
                self._stranger = outer
        self._set_entered(True)
        try:
            found = self._safely(self._before_call, module, is_whole_call, args, kwargs)
            result = run(called, *args, **kwargs)
            self._safely(self._after_call, module, found)
        finally:
            self._set_entered(False)
        return result

    def _set_entered(self, is_entered: bool) -> None:
        """Only the outermost call counts, so those inside it are let through."""
        self._heard = set() if is_entered else None
        has_nothing_to_find = self._has_seen_a_solve and not self._entries.has_loops
        for tap in self._taps:
            tap.is_paused = is_entered or has_nothing_to_find

    def _before_call(
        self, module: nn.Module, is_whole_call: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Found | Exception | None:
        """Return what a search finds if one is due, or why it failed."""
        # A module in which no loop is known may be f itself, and be called many times a step.
        self._tick(id(module), only_after_update=id(module) not in self._holding_loops)
        if not self._entries.may_loop(module) or not self._clock.is_due(id(module)):
            return None
        is_symbolic = any(isinstance(each, Proxy) for each in (*args, *kwargs.values()))
        # Lazy layers get their weights from this call.
        if is_symbolic or any(map(nn.parameter.is_lazy, module.parameters())):
            return None
        self._clock.claim(id(module))
        entry = module if is_whole_call else MethodType(type(module).forward, module)
        call, training = Call(args, kwargs), self.model.training
        try:
            self._caution.inspect(module.forward)
            with self._caution.unnoticed():
                found = self._search.run(entry, call, training, self._unheard[training])
        except Exception as error:
            return error  # If the call itself fails too, the user hears only of that.
        self._solvers |= found.solvers
        for figures in found.figures:
            self._holding_loops.add(id(module))
            self._judge.add(figures._replace(point=self._unique(figures.point, module)))
        self._has_seen_a_solve |= bool(found.figures or found.adapted)
        return found

    def _unique(self, name: str, entry: nn.Module) -> str:
        """Return a loop's name, after its entry's path if another part has a loop of that name."""
        if entry is self.model or self._named_in.setdefault(name, id(entry)) == id(entry):
            return name
        return f"{self.name_of(entry, '')}.{name}"

    def _after_call(self, module: nn.Module, found: Found | Exception | None) -> None:
        if isinstance(found, Exception):
            raise found
        if found and (missed := found.adapted - (self._heard or set())):
            self._unheard[self._clock.training] |= missed
            self._clock.make_due(id(module))
        if module is self.model and (found or not self._entries.may_loop(module)):
            self._require_a_solve("; ".join([_NO_LOOP, *(found.doubts if found else ())]))

    def _hear_update(self, optimiser: torch.optim.Optimizer, *_: object) -> None:
        if torch.compiler.is_dynamo_compiling():
            return
        if self._has_seen_a_solve and self._optimisers.get(optimiser):
            self._clock.note_update()
        elif self.is_active:
            self._safely(self._note_update, optimiser)

    def _note_update(self, optimiser: torch.optim.Optimizer) -> None:
        if optimiser not in self._optimisers:
            own = set(map(id, self.model.parameters()))
            updated = (id(each) for group in optimiser.param_groups for each in group["params"])
            self._optimisers[optimiser] = not own.isdisjoint(updated)
        if self._optimisers[optimiser]:
            self._clock.note_update()
            self._require_a_solve(_NO_CALL)

    def _require_a_solve(self, why_none: str) -> None:
        if not self._has_seen_a_solve:
            self._judge.note_nothing_seen(why_none)
