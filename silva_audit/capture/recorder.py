"""What adapters report their solves to."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeVar

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from silva_networks.field import Map
from silva_networks.packing import Packing
from silva_networks.results import has_new_results
from silva_networks.samples import Samples
from silva_networks.solvers import Update, observing
from silva_networks.solvers.updates import update_rule

from ..errors import describe
from ..report.point import Solver
from ..runtime.call import Call
from ..runtime.snapshot import Bindings
from ..runtime.subject import Subject
from .adapter import Adapter, blaming
from .ended import EndedSolve
from .equilibrium import Equilibrium, Key
from .layouts import candidate_layouts
from .own_solver.base import Change
from .tolerances import LARGEST_ALPHA
from .trace import Trace

State = TypeVar("State")
Amendment = Callable[[Tensor], Tensor]
_listening: ContextVar[tuple["Recorder", ...]] = ContextVar("recorders", default=())


@dataclass(frozen=True)
class Steering:
    """What a pass does otherwise than the model would, by the key of each solve."""

    states: Mapping[Key, Tensor] = field(default_factory=dict)
    """The states to return in place of the solver's own."""
    changes: Mapping[Key, Change] = field(default_factory=dict)
    """Other settings to solve with, where an adapter runs the solver."""
    write: Callable[[Tensor, int], None] | None = None
    """Fills a tensor with that part of the last of `states`, for a `Tail` to see."""
    results: dict[Key, Any] = field(default_factory=dict)
    """Where an adapter may keep its result for one of the `states`, for later steered passes."""
    amendments: Mapping[Key, Amendment] = field(default_factory=dict)
    """For solves that an adapter runs: what to return, given the state that the solver ends on."""

    @property
    def is_steered(self) -> bool:
        """Whether some solve ends on another state. Then the pass records none."""
        return bool(self.states or self.amendments)

    def show(self, key: Key, parts: Iterable[Tensor]) -> None:
        """Let `write` see the tensors that the model goes on with, if they are of its solve."""
        if self.write and key == list(self.states)[-1]:
            for position, part in enumerate(parts):
                self.write(part, position)


class Operations(Protocol):
    """The recording of a pass's tensor operations, as far as adapters meet it."""

    @property
    def now(self) -> int: ...

    def as_one_operation(self) -> AbstractContextManager[None]: ...

    def note_mark(self, state: Iterable[Tensor]) -> None: ...

    def suspended(self) -> AbstractContextManager[None]: ...

    def adopt(self, tensors: Iterable[Tensor]) -> None: ...


class Recorder:
    """Collects the equilibria of one forward pass of `subject` on `call`.

    Most adapters need only `model` and `record`. One that sees each step of its solver builds an
    `Equilibrium` itself, and passes it to `add`.
    """

    def __init__(
        self,
        subject: Subject,
        call: Call,
        steering: Steering | None = None,
        inside: Key | None = None,
    ) -> None:
        """`inside` is the key of the solve whose transition runs, if the model itself does not."""
        self.subject, self.call = subject, call
        self.steering = steering or Steering()
        self.equilibria: list[Equilibrium] = []
        self.operations: Operations | None = None
        self.drew_outside_torch = False
        """Whether a pass in train mode used Python's or NumPy's generator, once it has ended."""
        self._inside = inside
        self._counts: Counter[str] = Counter()
        self._depths: Counter[int] = Counter()
        """How many adapters' solves each thread is inside."""

    @property
    def model(self) -> nn.Module:
        """The model, or for a plain function a module that holds those which it refers to."""
        return self.subject.root

    @property
    def is_active(self) -> bool:
        """False while the solves belong to someone else, such as an audit inside a `watch`."""
        return True

    @contextmanager
    def listening(self, adapters: Iterable[Adapter]) -> Iterator[None]:
        """Receive the solves that `adapters` find, and those that are marked, in this block."""
        with ExitStack() as stack:
            stack.callback(self._stop_listening)
            _listening.set((*_listening.get(), self))
            for adapter in adapters:
                with blaming(adapter):
                    stack.enter_context(adapter.listen(self))
            yield

    def _stop_listening(self) -> None:
        # A trainer may end its callbacks' blocks in any order.
        _listening.set(tuple(each for each in _listening.get() if each is not self))

    def record(
        self,
        f: Callable[[State], State],
        z0: State,
        z: State,
        *,
        source: str,
        origin: str = "",
        module: nn.Module | None = None,
        name: str | None = None,
        alpha: float | None = None,
        solver: str | type[Update] = "picard",
        tol: float | None = None,
        max_iter: int | None = None,
        iterations: int | None = None,
        batch_dims: int | None = None,
    ) -> State:
        """Return `z`, after noting that a solve of z = f(z) has just gone from `z0` to it.

        `source` is the adapter's name, and `origin` says how the solve was found. The point is
        called `name`, or else after `module`, the one that solves. The other arguments are those of
        `mark`. To measure the outputs at another state, an audit overwrites `z` in place.
        """
        if not self.is_active or self.is_solving:
            return z
        point = name or self.name_of(module, source)

        def ended() -> EndedSolve:
            rule, packing = update_rule(solver), Packing(z)
            if alpha is not None and not 0 < alpha <= LARGEST_ALPHA:
                raise ValueError(f"alpha must be above 0 and at most {LARGEST_ALPHA}, not {alpha}")
            return EndedSolve(
                name=point,
                f=packed(f, packing),
                z0=packing.pack(z0),
                z=packing.pack(z),
                packing=packing,
                solver=Solver(
                    name=rule.name,
                    accelerated=rule.accelerated,
                    alpha=alpha or 1.0,
                    tol=tol,
                    max_iter=max_iter,
                    iterations=iterations,
                ),
                samples=None if batch_dims is None else packing.leading(batch_dims),
                samples_are_explicit=True,
                solver_is_assumed=alpha is None,
            )

        if not self.wants_equilibrium:
            self.note(module, point, z, ended)
            return z
        with self.hidden():
            solve, key = ended(), self._next_declared_key(source)
            if self.operations:
                self.operations.note_mark(tree_leaves(z))
            if self.steering.is_steered:
                self.pass_over(key)
                if key in self.steering.states:
                    self._overwrite(z, solve.packing.unpack(self.steering.states[key]))
                return z
            equilibrium = self.equilibrium_of(solve, source, f)
            path, origin = self.name_of(module, ""), origin or equilibrium.origin
            self.add(replace(equilibrium, origin=origin, path=path))
        return z

    def equilibrium_of(self, solve: EndedSolve, source: str, function: Any) -> Equilibrium:
        """Return a solve with copies of its states. `function` is the callable behind its f."""
        return Equilibrium(
            name=solve.name,
            source=source,
            origin=f"a {source} solve",
            key=self._next_declared_key(source),
            time=self.now,
            f=solve.f,
            z0=solve.z0.detach().clone(),
            z=solve.z.detach().clone(),
            packing=solve.packing,
            solver=solve.solver,
            trace=self.new_trace(solve.packing, solve.samples, solve.samples_are_explicit),
            bindings=Bindings(self.model, function),
            declared=True,
            solver_is_assumed=solve.solver_is_assumed,
        )

    @property
    def wants_equilibrium(self) -> bool:
        """Whether the solve that is starting is wanted by `add`, or only by `note`.

        One inside another's transition is not: it is found once, when the outer solve has ended.
        """
        return not self.is_solving

    def add(self, equilibrium: Equilibrium) -> None:
        """Take a solve that has ended."""
        self.equilibria.append(equilibrium)
        self.pass_over(equilibrium.key)

    def pass_over(self, key: Key) -> None:
        """Count a solve without keeping it."""
        self._counts[key[0]] += 1

    def note(
        self, module: nn.Module | None, name: str, state: Any, ended: Callable[[], EndedSolve]
    ) -> None:
        """Hear that a solve which was not wanted whole has ended on `state`.

        `ended` describes it if asked, which takes longer.
        """

    def next_key(self, kind: str) -> Key:
        """Return the key of the next solve of this kind."""
        return self.scoped(kind), self._counts[self.scoped(kind)]

    def _next_declared_key(self, source: str) -> Key:
        """Return a key apart from those of the solves that the same adapter can run itself."""
        return self.next_key(f"declared {source}")

    def scoped(self, kind: str) -> str:
        """Return a kind of solve as keys name it, which tells apart those of another transition."""
        return f"{kind} in {self._inside}" if self._inside else kind

    @property
    def now(self) -> int:
        """The time, for an `Equilibrium`. It grows with each solve."""
        return self.operations.now if self.operations else len(self.equilibria)

    def _overwrite(self, state: Any, value: Any) -> None:
        """Put a value into the tensors that the model is about to go on with."""
        pairs = zip(tree_leaves(state), tree_leaves(value), strict=True)
        for position, (part, new) in enumerate(pairs):
            part.data = new.clone()
            if self.steering.write:
                self.steering.write(part.data, position)

    @property
    def is_solving(self) -> bool:
        """Whether this thread is inside a solve that an adapter knows about."""
        return self._depths[threading.get_ident()] > 0

    def name_of(self, module: nn.Module | None, default_name: str) -> str:
        """Return a module's path in the model, or `default_name` if it has none."""
        return self.subject.paths.get(id(module)) or default_name

    def new_trace(
        self, packing: Packing, declared: Samples | None = None, explicit: bool = False
    ) -> Trace:
        """Return an empty trace over a state's `candidate_layouts`."""
        return Trace(candidate_layouts(packing, self.subject, self.call, declared, explicit))

    @contextmanager
    def noting_divergence(
        self, trace: Trace, ended_on: Callable[[Tensor], Equilibrium]
    ) -> Iterator[None]:
        """If the solve in the block raises after it has diverged, add it at f's last argument."""
        try:
            yield
        except Exception as error:
            if trace.last_call and trace.has_diverged():
                self.add(replace(ended_on(trace.last_call[0]), raised=describe(error)))
            raise

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """Keep the search for hand-written loops out of a solve that an adapter knows about."""
        self.count_solve(1)
        try:
            with self.operations.as_one_operation() if self.operations else nullcontext():
                yield
        finally:
            self.count_solve(-1)

    def count_solve(self, change: int) -> None:
        """Note that this thread enters (1) or leaves (-1) a solve that an adapter knows about."""
        self._depths[threading.get_ident()] += change


def active_recorder() -> Recorder | None:
    """Return the innermost recorder that is listening in this thread."""
    return next(reversed(_listening.get()), None)


def listening_recorders() -> tuple[Recorder, ...]:
    """Return the recorders that are listening in this thread, outermost first."""
    return _listening.get()


@contextmanager
def unheard() -> Iterator[None]:
    """Keep the solves in the block from the recorders that are listening now."""
    token = _listening.set(())
    try:
        with observing(None):
            yield
    finally:
        _listening.reset(token)


def packed(function: Callable[[Any], Any], packing: Packing) -> Map:
    """Return a map on structured states as a map on packed ones. It may overwrite its argument."""
    pack = packing.pack if has_new_results(function) else packing.pack_result
    return lambda z: pack(function(packing.unpack(z.clone())))
