"""What a pass or a loop does with random numbers, where no captured f can show that."""

import sys
from contextlib import ExitStack

import torch
from torch import Tensor

from silva_networks.packing import as_real, is_inexact

from ..recorder import Recorder
from . import tolerances as tol
from .compare import repeats
from .log import Form, Log, draws
from .look_alikes import makers_of_the_state, reads_from_before
from .loops import Loop
from .operators import LIFT
from .passes import Staging, recorded_pass
from .recording import Event, Recording


def has_random_operator(log: Log, start: int, end: int) -> bool:
    """Return whether any of the operations from `start` to `end` draws numbers."""
    return any(draws(log.all_forms[form]) for form in set(log.forms[start : end + 1]))


def _reads_new_noise(staging: Staging, log: Log, loop: Loop) -> bool:
    """Return whether a loop's last round has its own part of what was drawn before the loop."""
    earlier, last = (reads_from_before(log, ops, loop.start) for ops in loop.rounds[-2:])
    needed = log.needed_for(read.value for read in last - earlier)
    forms = {log.form(op) for op in range(loop.start) if needed[op]}
    if any(map(draws, forms)):
        return True
    # What comes from NumPy or Python is noise if another seed gives it another checksum.
    lifted = {form for form in forms if form.name == LIFT}
    seeds = (1, 2) if lifted else ()
    return any(not lifted <= _forms_under(staging, seed) for seed in seeds)


def _forms_under(staging: Staging, seed: int) -> set[Form]:
    """Return the forms of the operations in a pass with another seed."""
    done = recorded_pass(staging, lambda recorder, _: recorder.subject.seeded(seed))
    return set(done.log.all_forms)


def tosses_a_coin(log: Log) -> bool:
    """Return whether a pass draws a single number, as one does that chooses what to run."""
    drawing = {number for number, form in enumerate(log.all_forms) if draws(form)}
    ops = (op for op, form in enumerate(log.forms) if form in drawing) if drawing else ()
    values = (log.first_value[op] for op in ops)
    return any(value < len(log.writers) and log.geometry(value).elements == 1 for value in values)


def is_noisy(staging: Staging, log: Log, loop: Loop) -> bool:
    """Return whether a loop ends on another state if the generators are reseeded as it begins."""
    first, second = (_Reseeding(log, loop, loop.start, seed).course(staging) for seed in (1, 2))
    parts = len(makers_of_the_state(log, loop.rounds, loop.step).intersection(loop.rounds[-1]))
    return len(first) != len(second) or not all(map(repeats, first[-parts:], second[-parts:]))


def redraws(staging: Staging, log: Log, loop: Loop) -> bool:
    """Return whether a loop's states depend on new random numbers from halfway on.

    They do not under a mask that is held. Nor do they if a coin only ends the loop, or skips a
    whole step, since the same states then come in the same order.
    """
    if _reads_new_noise(staging, log, loop):
        return True
    halfway = loop.rounds[(len(loop.rounds) - 1) // 2][0]
    first, second = (_Reseeding(log, loop, halfway, seed).course(staging) for seed in (1, 2))
    return not all(map(repeats, first, second))


class _Reseeding:
    """Seeds the generators after one operation of a loop, and follows the states from there."""

    def __init__(self, log: Log, loop: Loop, start: int, seed: int) -> None:
        self._start, self._seed, self._owner = start, seed, loop.owner
        makers = makers_of_the_state(log, loop.rounds, loop.step)
        # Other draws may give the later operations other numbers, so they are known by their keys.
        self._keys = {log.keys[op] for op in makers}
        self._count = sum(log.keys[op] in self._keys for op in range(start + 1, loop.end + 1))
        self.wanted = range(start, sys.maxsize)
        self._seeded = ExitStack()
        self._course: list[Tensor] = []

    def course(self, staging: Staging) -> list[Tensor]:
        """Return the parts of each state in a new pass, folded, up to as many as there were."""
        recorded_pass(staging, self._tap)
        return self._course

    def _tap(self, recorder: Recorder, recording: Recording) -> ExitStack:
        self._subject, self._log, recording.listener = recorder.subject, recording.log, self
        return self._seeded

    def hear(self, event: Event) -> None:
        """Take one of the `wanted` operations, as it runs."""
        if event.op == self._start:
            self._seeded.enter_context(self._subject.seeded(self._seed))
        elif len(self._course) < self._count and self._makes_a_state(event.op):
            self._course.append(_folded(event))

    def _makes_a_state(self, op: int) -> bool:
        log = self._log
        return log.keys[op] in self._keys and self._owner in log.calls.ancestors(log.call_of[op])


def _folded(event: Event) -> Tensor:
    """Return a few sums to which every floating-point entry of an operation's values adds."""
    sums = torch.zeros(tol.FOLDED_ENTRIES, device="cpu")
    for tensor in (value.tensor for value in event.values if is_inexact(value.tensor)):
        entries = as_real(tensor.detach().to_dense()).flatten().float().nan_to_num(0, 0, 0)
        padded = torch.nn.functional.pad(entries, (0, -len(entries) % tol.FOLDED_ENTRIES))
        sums += padded.view(-1, tol.FOLDED_ENTRIES).sum(0).cpu()
    return sums
