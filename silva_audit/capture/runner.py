"""Running the model, with every adapter listening and its own loops recorded."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from silva_networks.packing import is_inexact

from ..errors import AuditError, describe
from ..report.loops import STEERS, ConsideredLoop
from ..runtime.call import Call, copied
from ..runtime.isolation import own_randomness
from ..runtime.snapshot import Bindings, taking_turns
from ..runtime.subject import Subject
from ..runtime.variables import Place, copy_of, variables_of
from .adapter import Adapter, blaming
from .dataflow.discovery import Discovery, Surveys, discover, without_recording
from .dataflow.memory import rewritten_buffer
from .dataflow.passes import Pass, Stage, Staging, plain_pass, recorded_pass, steered_pass
from .dataflow.steering import Overwrite, Spared, Steerer
from .equilibrium import Equilibrium, Key
from .forward_pass import ForwardPass
from .modes import has_plain_modes, noting_mode_reads
from .names import uniquely_named, with_point_names
from .own_code import definition_place, may_loop
from .own_solver.attributes import set_attributes
from .own_solver.base import Change
from .recorder import Amendment, Recorder, Steering
from .tail import Shortcut, Tail

Context = AbstractContextManager[object]
_OUT_OF_SIGHT = (
    "a tensor is computed from the inputs out of sight, in another thread or outside torch, and a "
    "solve may be hidden there"
)


@dataclass(frozen=True)
class Runner:
    """Makes repeatable forward passes of a subject, and remembers what it learns of the model."""

    subject: Subject
    adapters: Sequence[Adapter]
    seed: int
    changes: Mapping[Key, Change] = field(default_factory=dict)
    """Settings that replace those of the solves that adapters run."""
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """Values that replace those of the model's attributes, by their dotted paths."""
    planted: Mapping[Place, Any] = field(default_factory=dict)
    """Values that each pass finds in some of the model's variables, as an earlier one left them."""
    finds_loops: bool = True
    """Whether to record passes in search of hand-written loops, which slows every solve."""
    max_radius: float = 1.0
    """The lowest limit on any point's radius, by which a loop's many runs are screened."""
    _follows_inputs: dict[str, bool] = field(default_factory=dict)
    """Whether the tensors that come from out of sight at a place change with the inputs."""
    _rewritten: dict[str, str | None] = field(default_factory=dict)
    """A buffer that the loop at a place updates again and again in train mode, if there is one."""
    _loop_places: set[str] = field(default_factory=set)
    """Where the passes in eval mode have met loops that may be solves."""
    _needs_grad: set[bool] = field(default_factory=set)
    """The values of `train` at which the model cannot run under `no_grad`."""
    _surveys: Surveys = field(default_factory=Surveys)

    def with_change(self, key: Key, change: Change) -> "Runner":
        """Return a runner under which an adapter runs one more solve with other settings."""
        return replace(self, changes={**self.changes, key: change})

    def with_attributes(self, values: Mapping[str, Any]) -> "Runner":
        """Return a runner under which some more of the model's attributes have other values."""
        return replace(self, attributes={**self.attributes, **values}, _surveys=Surveys())

    def with_planted(self, values: Mapping[Place, Any]) -> "Runner":
        """Return a runner whose passes find these values in the model's variables."""
        return replace(self, planted=values, _surveys=Surveys())

    def capture(
        self,
        call: Call,
        *,
        train: bool = False,
        tape: Context | None = None,
        grad: bool = False,
        seeks_new_loops: bool = False,
    ) -> ForwardPass:
        """Return a forward pass on `call`. With a `tape`, which is open, autograd records it.

        `grad` only turns gradients on. Unless it `seeks_new_loops`, a pass in train mode looks for
        loops only if those in eval mode have found some.
        """
        is_recorded = self.finds_loops and may_loop(self.subject)
        is_recorded = is_recorded and (not train or seeks_new_loops or bool(self._loop_places))
        with noting_mode_reads(self.subject) as mode_reads:
            discovery = self._discover(call, train, grad, tape, is_recorded)
        equilibria = sorted(discovery.equilibria, key=lambda each: (each.nested, each.time))
        loops, ending = list(discovery.loops), None
        if tape is not None:
            ending = Bindings(self.subject.root, [equilibrium.f for equilibrium in equilibria])
        with taking_turns():
            for outer in equilibria if tape is None else ():  # The list grows, to any depth.
                if not (outer.place or outer.declared or outer.raised):
                    inner = self._inside(outer, call, is_recorded and outer.may_hold_a_loop)
                    equilibria += [replace(each, nested=True) for each in inner.equilibria]
                    loops += inner.loops
        if not train:
            self._loop_places.update(loop.place for loop in loops if loop.outcome != "not a solve")
            loops = [self._with_its_memory(loop, discovery, call) for loop in loops]
            unseen = self._out_of_sight(discovery, call)
            # The trial takes passes, and only the model as it stands is judged by it.
            if not (unseen or self.changes or self.attributes or self.planted) and tape is None:
                unseen = _steered_from_outside(discovery)
            loops += unseen
        error = None
        if raised := [each for each in equilibria if each.raised]:
            reason = f"the forward pass ended here, as the solve diverged: {raised[-1].raised}"
            place = raised[-1].place or raised[-1].name
            loops.append(ConsideredLoop(place=place, outcome="undecided", reason=reason))
        elif discovery.error is not None:
            error = _forward_failure(call, discovery.error)
        equilibria = uniquely_named(equilibria)
        loops = with_point_names(loops, equilibria)
        sees_every_read = has_plain_modes(self.subject)
        return ForwardPass(
            call,
            equilibria,
            copied(discovery.output) if tape is None else discovery.output,
            error,
            loops,
            discovery.overwrites,
            ending,
            discovery.early_ends,
            sees_every_read and not mode_reads.may_bear_on(discovery.equilibria),
            not mode_reads.chose_a_solver,
            mode_reads.asked_about_gradients,
            mode_reads.may_add_a_loop or not sees_every_read,
            discovery.spared_by,
            discovery.rewrites,
            discovery.redraws,
            discovery.tosses_a_coin,
        )

    def run_plainly(self, call: Call, inside: Context) -> Pass:
        """Return an eval pass on `call` that looks for no loop, and runs `inside` a context."""
        steering = Steering(changes=self.changes)
        grad = False in self._needs_grad
        return plain_pass(partial(self._stage, call, False, grad, inside, steering))

    def steered_output(
        self,
        like: ForwardPass,
        equilibrium: Equilibrium,
        state: Tensor,
        previous: Tensor | None = None,
    ) -> Any:
        """Return the output of the eval pass `like`, had one of its solves ended on `state`.

        Given the state one step earlier, a loop runs its last round from that where it can. The
        outputs are then right even if they draw on values inside that round.
        """
        overwrites, state, own, from_previous = like.writing(equilibrium, state, previous)
        run = partial(self._steered, like, equilibrium, overwrites)
        is_last = all(each.nested or each.time <= equilibrium.time for each in like.equilibria)
        # An adapter skips its solve, and later solves would seldom take the same course again.
        if equilibrium.own_solver and not is_last:
            return run(state, None, None)
        if (equilibrium.key, from_previous) not in like.shortcuts:
            spared = like.spared_by(overwrites) if like.spared_by and overwrites else None
            shortcut = Shortcut(equilibrium.packing, own, like.output, spared)
            like.shortcuts[equilibrium.key, from_previous] = shortcut
        return like.shortcuts[equilibrium.key, from_previous].output(state, run)

    def _steered(
        self,
        like: ForwardPass,
        equilibrium: Equilibrium,
        overwrites: Sequence[Overwrite],
        state: Tensor,
        tail: Tail | None,
        spared: Spared | None,
    ) -> Any:
        """Return the output of a real pass that is steered to a state, and that `tail` records."""
        states = {each.key: each.z for each in like.equilibria if _is_skippable(each, equilibrium)}
        write = tail.write if tail else None
        steering = Steering(
            states | {equilibrium.key: state}, self.changes, write, like.skipped_results
        )
        grad, inside = False in self._needs_grad, tail.listening() if tail else None
        staging = partial(self._stage, like.call, False, grad, inside, steering)
        if equilibrium.key in like.overwrites:
            parts = equilibrium.packing.unpack_parts(state)
            done = steered_pass(staging, Steerer(overwrites, parts, write, spared))
        else:
            done = plain_pass(staging)
        output = _output_of(done, like.call)
        return output if tail else copied(output)  # A tail's replays write into the original.

    def amended_output(
        self,
        like: ForwardPass,
        first: Equilibrium,
        amendments: Mapping[Key, Amendment],
        steerer: Steerer | None,
        rows: Tensor | None,
    ) -> Any:
        """Return the output of the eval pass `like`, with solves from the `first` on amended.

        `amendments` are for those that adapters run, and `steerer` for the model's own loops. With
        `rows`, the model runs on those rows of the inputs, which must be the states' too.
        """
        states = {
            each.key: each.z if rows is None else each.z[rows.to(each.z.device)]
            for each in like.equilibria
            if _is_skippable(each, first)
        }
        call = like.call if rows is None else like.call.take(rows)
        steering = Steering(states, self.changes, amendments=amendments)
        grad = False in self._needs_grad
        staging = partial(self._stage, call, False, grad, None, steering)
        done = steered_pass(staging, steerer) if steerer else plain_pass(staging)
        return copied(_output_of(done, call))

    def output_after(self, like: ForwardPass, place: str, rounds: int) -> Any:
        """Return the output of the eval pass `like`, had the loop at `place` run fewer rounds.

        `rounds` is one of `like.early_ends[place].depths`.
        """
        steering = Steering(changes=self.changes)
        staging = partial(self._stage, like.call, False, False in self._needs_grad, None, steering)
        steerer = like.early_ends[place].steerer(rounds)
        output = _output_of(steered_pass(staging, steerer), like.call)
        if steerer.missing:
            raise AuditError(f"the loop at {place} does not run the same way twice")
        return copied(output)

    def _discover(
        self, call: Call, train: bool, grad: bool, tape: Context | None, is_recorded: bool
    ) -> Discovery:
        """Return the solves of a call, which is made under `no_grad` unless it needs autograd."""
        find: Callable[[Staging], Discovery] = without_recording
        if is_recorded and not self.subject.is_one_solve:
            shapes = [tensor.shape for tensor in call.tensors]
            find = partial(
                self._surveys.discover, shapes=shapes, train=train, max_radius=self.max_radius
            )
        steering = Steering(changes=self.changes)
        grad = grad or tape is not None or train in self._needs_grad
        discovery = find(partial(self._stage, call, train, grad, tape, steering))
        if discovery.error is not None and not grad and "grad" in str(discovery.error):
            # Such as a forward that registers a backward hook on its state.
            discovery = find(partial(self._stage, call, train, True, tape, steering))
            if discovery.error is None:
                self._needs_grad.add(train)
        return discovery

    @contextmanager
    def _stage(
        self, call: Call, train: bool, grad: bool, tape: Context | None, steering: Steering
    ) -> Iterator[Stage]:
        subject = self.subject
        subject.reset(train)
        set_attributes(subject.root, self.attributes)  # The next reset undoes it.
        for place, variable in variables_of(subject.root).items() if self.planted else ():
            if place in self.planted:
                variable.assign(copy_of(self.planted[place]))
        call = subject.prepared(call, cast=not subject.is_one_solve)
        recorder = Recorder(subject, call, steering)
        with (
            nullcontext() if steering.is_steered else subject.in_a_pass(),
            subject.seeded(self.seed),
            torch.set_grad_enabled(grad),
            tape or nullcontext(),
        ):
            for adapter in self.adapters:
                if adapter.prepare:
                    with blaming(adapter):
                        adapter.prepare(subject.root)
            generators = subject.states_outside_torch() if train else None
            with recorder.listening(self.adapters):
                run = partial(subject.model, *call.args, **call.kwargs)
                yield Stage(recorder, run, call.tensors)
            recorder.drew_outside_torch = train and subject.states_outside_torch() != generators

    def _inside(self, outer: Equilibrium, call: Call, is_recorded: bool) -> Discovery:
        """Return the solves that an adapter's transition runs, at the state where it ended.

        A failure here recurs, and is reported, when the outer point is measured.
        """

        @contextmanager
        def staging() -> Iterator[Stage]:
            outer.bindings.restore()
            recorder = Recorder(self.subject, call, Steering(changes=self.changes), outer.key)
            z = outer.z.clone()
            with own_randomness(self.seed), recorder.listening(self.adapters):
                yield Stage(recorder, partial(outer.f, z), [z], closes_over_inputs=True)

        return discover(staging, self.max_radius) if is_recorded else without_recording(staging)

    def _with_its_memory(
        self, loop: ConsideredLoop, discovery: Discovery, call: Call
    ) -> ConsideredLoop:
        """Return a loop with a hazard if its step changes, and its rounds update one buffer."""
        buffers = discovery.buffers.get(loop.place)
        if not buffers or not loop.has_a_changing_step:
            return loop
        if loop.place not in self._rewritten:
            staging = partial(self._stage, call, True, True, None, Steering())
            self._rewritten[loop.place] = rewritten_buffer(staging, buffers)
        if (path := self._rewritten[loop.place]) is None:
            return loop
        hazards = filter(None, (loop.hazard, f"updates {path} round after round in train mode"))
        return loop.model_copy(update={"hazard": ", and ".join(hazards)})

    def _out_of_sight(self, discovery: Discovery, call: Call) -> list[ConsideredLoop]:
        """Return an undecided entry for each place where the outputs draw on unseen work.

        A tensor without a recorded origin is a mere constant if other inputs give it again.
        """
        strangers, known = discovery.strangers, self._follows_inputs
        if not known.keys() >= set(strangers.values()):
            grad, other = False in self._needs_grad, call.map(_altered)
            done = recorded_pass(partial(self._stage, other, False, grad, None, Steering()))
            assert done.recording is not None
            again = {stranger.checksum for stranger in done.recording.log.strangers}
            pairs = zip(call.tensors, other.tensors, strict=True)
            is_telling = done.error is None and not all(_is_same(a, b) for a, b in pairs)
            for checksum, place in strangers.items():
                follows = checksum not in again if is_telling else discovery.saw_threads
                known[place] = known.get(place, False) or follows
        return [
            ConsideredLoop(
                place=place or definition_place(self.subject),
                outcome="undecided",
                reason=_OUT_OF_SIGHT,
            )
            for place in dict.fromkeys(strangers.values())
            if known[place]
        ]


def _steered_from_outside(discovery: Discovery) -> list[ConsideredLoop]:
    """Return an undecided entry if floats that have left torch steer the outputs."""
    if discovery.error is not None or discovery.steering_export is None:
        return []
    place = discovery.steering_export()
    return [ConsideredLoop(place=place, outcome="undecided", reason=STEERS)] if place else []


def _is_skippable(solve: Equilibrium, steered: Equilibrium) -> bool:
    """Return whether a solve comes before a steered one, and may be handed its own result."""
    keeps_iterates = solve.config is not None and bool(solve.config.indexing)
    is_earlier = not solve.nested and solve.time < steered.time
    return is_earlier and solve.own_solver is not None and not keeps_iterates


def _output_of(done: Pass, call: Call) -> Any:
    """Return the output of a pass, or raise what ended it early."""
    if done.error is not None:
        raise _forward_failure(call, done.error)
    return done.output


def _forward_failure(call: Call, cause: BaseException) -> AuditError:
    shapes = ", ".join(str(tuple(tensor.shape)) for tensor in call.tensors)
    error = AuditError(
        f"the model's forward pass failed on inputs of shape {shapes or 'none'}: {describe(cause)}"
    )
    error.__cause__ = cause
    return error


def _altered(tensor: Tensor) -> Tensor:
    """Return other inputs of the same kind. Integers may be indices, so they only change places."""
    if tensor.layout != torch.strided:
        return 2 * tensor
    return 0.7 * tensor.roll(1) + 0.2 if is_inexact(tensor) else tensor.roll(1)


def _is_same(a: Tensor, b: Tensor) -> bool:
    return a.layout == torch.strided and torch.equal(a, b)
