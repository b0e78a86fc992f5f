"""Capturing a steady loop as a replay of one round, in a second pass."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise, takewhile

import torch
from torch import Tensor

from ...errors import describe
from ...report.loops import STEP_CHANGES
from ...report.point import Solver
from ...runtime.isolation import generator_states, own_randomness
from ...runtime.snapshot import Bindings, same_values
from ..recorder import Recorder
from ..trace import Trace
from . import tolerances as tol
from .captured import Captured
from .compare import repeats
from .geometry import Placed, laid_out
from .log import Log
from .loops import Loop
from .program import Instruction, instruction_of
from .recording import Event
from .replay import History, Replay
from .state import carriage_of
from .steering import Overwrite, overwrites_of
from .step import Port, Source, Step, value_in

NOT_REPLAYED = "its round cannot be replayed"


class ReplayTap:
    """Keeps one round's instructions, the state of the moment, and the residuals so far.

    An early round is recorded, so that the replay can be checked on later ones as they go by.
    """

    def __init__(self, log: Log, loop: Loop, step: Step, recorder: Recorder) -> None:
        self._log, self._loop, self._step, self._recorder = log, loop, step, recorder
        self.carriage = carriage_of(log, loop, step)
        self._template = step.start + max(step.lags.values())
        self._stop = max(loop.last, self._template)
        self._round = step.start
        self._first_reads: dict[Port, Tensor] = {}
        self._made: dict[Source, Tensor] = {}
        self._memory: dict[Source, Tensor] = {}
        self._instructions: list[Instruction] = []
        self._histories: list[History] = []
        self.replay: Replay | None = None
        self.failure: str | None = None
        """Why the replay cannot stand for the loop."""
        self.trace: Trace | None = None
        self.is_pure = False
        """Whether a round draws no random numbers, and leaves no memory in the model."""
        self._is_random = False

    def wanted(self) -> Iterator[int]:
        """Yield the operations to hear of."""
        rounds, step = self._loop.rounds, self._step
        yield from (rounds[step.start][port.position] for port in step.ports)
        yield from rounds[self._template]
        for ops in rounds[step.start : self._stop + 1]:
            yield from (ops[source.position] for source in self.carriage.carried)
            yield ops[-1]

    def hear(self, event: Event) -> None:
        """Take one of the `wanted` operations, as it runs."""
        if self.failure:
            return
        try:
            self._hear(event)
        except Exception as error:  # An operator may refuse to run again in any way.
            self.failure = f"{NOT_REPLAYED} ({describe(error)})"

    def _hear(self, event: Event) -> None:
        step, ops = self._step, self._loop.rounds[self._round]
        position = bisect_left(ops, event.op)
        if self._round == step.start:
            for port in step.ports:
                if port.position == position:
                    self._first_reads[port] = event.tensors[port.argument].clone()
        if self._round == self._template:
            self._instructions.append(self._instruction(event, position))
        for result, value in enumerate(event.values):
            carried = self.carriage.carried.get(source := Source(position, result))
            if carried and self._is_followed(source):
                tensor = value.view(carried.geometry, carried.offset).detach()
                self._made[source] = laid_out(tensor, carried.geometry)
                if source in self.carriage.memory and result < len(event.written):
                    self._memory[source] = tensor
        if event.op == ops[-1]:
            self._end_round()
            self._round += 1

    def _instruction(self, event: Event, position: int) -> Instruction:
        """Return what repeats an operation of the round that is recorded."""
        log = self._log
        module = log.calls.module_around(log.call_of[event.op], self._loop.owner)
        return instruction_of(event, position, self._step.wiring[position], log, module)

    def _is_followed(self, source: Source) -> bool:
        """Return whether to keep what the present round makes of a carried value."""
        return True

    def _end_round(self) -> None:
        if not self._histories:
            self._histories.append(self._start())
        before = self._histories[-1]
        after = {(s, lag): self._made[s] if lag == 1 else before[s, lag - 1] for s, lag in before}
        self._histories.append(after)
        if self._round == self._template:
            self._build(before)
            self._first = self._histories[0]
            if self._has_left_entries_behind():
                self.failure = STEP_CHANGES
        if self.replay is None:
            return
        if self._is_checked(self._round):
            self._check(self.replay, before, after)
        first_round = self._round + 2 - len(self._histories)
        for k, (earlier, later) in enumerate(pairwise(self._histories), first_round):
            if k <= max(self._loop.last, self._step.start):
                self._add_to_trace(self.replay, earlier, later)
        del self._histories[:-1]

    def _start(self) -> History:
        """Return what the first round was handed, as far as it read it."""
        history = {}
        for source, (geometry, _, lags) in self.carriage.carried.items():
            for lag in range(1, lags + 1):
                history[source, lag] = laid_out(self._made[source], geometry)
        for port, tensor in self._first_reads.items():
            source, lag, number, offset = port.link
            geometry = self._log.geometries[number]
            if geometry.stride is not None and not geometry.overlaps:
                part = Placed(history[source, lag], self.carriage.carried[source].offset)
                part.view(geometry, offset).copy_(tensor)
        self._first_reads = {}
        return history

    def _build(self, handed: History) -> None:
        carriage = self.carriage
        slots = [slot for slot in handed if slot[0] in carriage.state]
        with torch.inference_mode(False):
            held = {slot: tensor.clone() for slot, tensor in handed.items()}
            replay = Replay(self._instructions, carriage.carried, slots, held, self._memory)
            with own_randomness():
                device = held[slots[0]].device
                states = generator_states(device)
                self.replay = replay.without_copies().with_damping()
                self._is_random = generator_states(device) != states
        self.is_pure = not self._is_random and not self.carriage.memory
        self._packing = self.replay.packing()
        self.trace = self._recorder.new_trace(self._packing)

    def _has_left_entries_behind(self) -> bool:
        """Return whether entries that the step only copies may once have moved.

        Those are no boundary values, but samples that the loop took for finished.
        """
        assert self.replay is not None
        held = self.replay.held
        return any(
            self._step.start > 0 or not same_values(self._first[slot][mask], held[slot][mask])
            for slot, mask in self.replay.frozen.items()
        )

    def _is_checked(self, k: int) -> bool:
        is_early, is_late = k < self._template + tol.CHECKED_ROUNDS, k >= self._stop - 1
        return is_early or is_late or k.bit_count() == 1

    def _check(self, replay: Replay, before: History, after: History) -> None:
        """Note a failure unless the recorded round does what a later one did."""
        if self._is_random or replay.memory:
            return  # It cannot repeat itself, which is for the safety rules to say.
        following = replay.following(replay.values(replay.parts_of(before)))
        pack = self._packing.pack
        if not repeats(pack(following), pack(replay.parts_of(after))):
            is_itself = self._round == self._template
            self.failure = NOT_REPLAYED if is_itself else STEP_CHANGES

    def _add_to_trace(self, replay: Replay, before: History, after: History) -> None:
        assert self.trace is not None
        z, self._state = (self._packing.pack(replay.parts_of(each)) for each in (before, after))
        fz = self._state if replay.alpha == 1 else torch.lerp(z, self._state, 1 / replay.alpha)
        self.trace.add(z, fz)

    def captured(self) -> Captured | str:
        """Return the solve, once the pass has ended, or why the replay cannot stand for it."""
        replay, trace = self.replay, self.trace
        if self.failure or replay is None or trace is None:
            return self.failure or NOT_REPLAYED
        packing, z, model = self._packing, self._state.clone(), self._recorder.model
        is_testable = len(replay.slots) > 1 and self.is_pure and z.isfinite().all()
        if is_testable and replay.divides_by_vanishing(packing.unpack(z)):
            return "its step divides by a quantity that vanishes, so it has no Jacobian there"
        return Captured(
            name=self._name(),
            description="the body of the loop",
            f=lambda z: packing.pack_result(replay(packing.unpack(z.clone()))),
            z0=packing.pack(replay.parts_of(self._first)).clone(),
            z=z,
            packing=packing,
            solver=Solver(name="picard", alpha=replay.alpha, iterations=self._loop.last + 1),
            trace=trace,
            bindings=Bindings(model, model if replay.memory else None),
            overwrites=self._overwrites(replay),
        )

    def _overwrites(self, replay: Replay) -> list[Overwrite]:
        """Return where the state that the last round reads is made, and the one that it makes."""
        log, loop = self._log, self._loop
        overwrites = []
        for part, (source, lag) in enumerate(replay.slots):
            geometry, offset, _ = replay.carried[source]
            if loop.last - lag >= self._step.start:
                view = value_in(log, loop.rounds[loop.last - lag], source), geometry, offset
                # An older iterate must stay as it is for the rounds before the last.
                not_before = loop.rounds[loop.last - 1][-1] if lag > 1 else 0
                overwrites += overwrites_of(log, [(part, view)], not_before, is_read=True)
            if lag == 1 and loop.last >= self._step.start:
                view = value_in(log, loop.rounds[loop.last], source), geometry, offset
                overwrites += overwrites_of(log, [(part, view)])
        return overwrites

    def _name(self) -> str:
        """Return the path of the module with the round's weights, or of the one that loops."""
        log, loop, paths = self._log, self._loop, self._recorder.subject.paths
        weighted = Counter[str]()
        for op in loop.rounds[-1]:
            if any(log.held.get(value) for value in log.values_read(op)):
                calls = takewhile(
                    lambda call: call != loop.owner, log.calls.ancestors(log.call_of[op])
                )
                modules = [m for m in map(log.calls.module, calls) if id(m) in paths]
                weighted[paths[id(modules[-1])] if modules else ""] += 1
        if len(weighted) == 1 and "" not in weighted:
            return next(iter(weighted))
        return self._recorder.name_of(log.calls.module_around(loop.owner), "model")
