"""What a pass or a loop does with random numbers, where no captured f can show that."""

from contextlib import ExitStack

import torch
from torch import Tensor

from silva_networks.packing import as_real, is_inexact

from ...runtime.isolation import own_randomness
from ..recorder import Recorder
from .compare import repeats
from .log import Form, Log
from .look_alikes import makers_of_the_state
from .loops import Loop
from .passes import Staging, recorded_pass
from .recording import Event, Recording


def _draws(form: Form) -> bool:
    """Return whether an operator draws numbers, perhaps from a generator of its own."""
    # Fused attention has the tag for the sake of its dropout, which the global generator shows.
    is_tagged = torch.Tag.nondeterministic_seeded in getattr(form.func, "tags", ())
    return is_tagged and "attention" not in form.name


def has_random_operator(log: Log, loop: Loop) -> bool:
    """Return whether any operator draws numbers while a loop runs."""
    return any(_draws(log.all_forms[form]) for form in set(log.forms[loop.start : loop.end + 1]))


def draws_to_the_end(log: Log, loop: Loop) -> bool:
    """Return whether a loop's state depends on numbers that its last round draws."""
    return any(_draws(log.form(op)) for op in loop.rounds[-1])


def tosses_a_coin(log: Log) -> bool:
    """Return whether a pass draws a single number, as one does that chooses what to run."""
    drawing = {number for number, form in enumerate(log.all_forms) if _draws(form)}
    ops = (op for op, form in enumerate(log.forms) if form in drawing) if drawing else ()
    values = (log.first_value[op] for op in ops)
    return any(value < len(log.writers) and log.geometry(value).elements == 1 for value in values)


def is_noisy(staging: Staging, log: Log, loop: Loop) -> bool:
    """Return whether a loop ends on another state if the generators are reseeded as it begins."""
    first, second = (_Reseeding(log, loop, seed).last_state(staging) for seed in (1, 2))
    return len(first) != len(second) or not all(map(repeats, first, second))


class _Reseeding:
    """Seeds the generators after a loop's first operation, and keeps its last state."""

    def __init__(self, log: Log, loop: Loop, seed: int) -> None:
        self._start, self._seed = loop.start, seed
        makers = makers_of_the_state(log, loop.rounds, loop.step)
        self.wanted = {loop.start, loop.end, *makers.intersection(loop.rounds[-1])}
        self._seeded = ExitStack()
        self._state: list[Tensor] = []

    def last_state(self, staging: Staging) -> list[Tensor]:
        """Return the loop's last state in a new pass."""
        recorded_pass(staging, self._tap)
        return self._state

    def _tap(self, recorder: Recorder, recording: Recording) -> ExitStack:
        recording.listener = self
        return self._seeded

    def hear(self, event: Event) -> None:
        """Take one of the `wanted` operations, as it runs."""
        if event.op == self._start:
            self._seeded.enter_context(own_randomness(self._seed))
        else:
            tensors = (value.tensor for value in event.values if is_inexact(value.tensor))
            self._state += [as_real(tensor.to_dense()).clone() for tensor in tensors]
