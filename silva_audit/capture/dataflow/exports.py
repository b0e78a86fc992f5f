"""Whether floats that leave torch are only logged, or steer the outputs from out of sight.

No recording shows what NumPy or compiled code does with them. So further passes hand out other
floats in their place, and the outputs are compared.

Floats leave by `.item()`, `float()`, `.tolist()`, `.numpy()`, DLPack or `.data_ptr()`. They have no
effect on the verdict if they are only logged or asserted on, are a loop's own, only decide when a
captured loop stops, or are whole numbers. Nor do they if they come back as they left, as an array's
mean, median, least, greatest, deviation or sum, or as the root or reciprocal of one of these. If
they come back in any other way, or decide an `if` that changes the outputs, the audit is
inconclusive and names the line.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from silva_networks.packing import as_real
from silva_networks.precision import widened

from ...runtime.call import tensors_in
from ..recorder import Recorder
from . import tolerances as tol
from .compare import repeats
from .formulas import Formulas
from .ledger import checksum_of
from .log import Form, Log
from .loops import Loop
from .marks import marked_values
from .operators import LIFT
from .passes import Pass, Staging, recorded_pass
from .recording import Event, Recording

Effect = Literal["none", "unclear", "changes the outputs"]


def steering_place(
    staging: Staging, exports: Collection[int], loops: Sequence[Loop], log: Log
) -> str | None:
    """Return a place at which floats leave torch that steer the outputs, if there is one.

    `exports` are the positions in `log.exports` to try. They may decide when one of the `loops`
    stops, since that is judged where it stopped.
    """
    usual = _Usual(staging, exports, loops, log)
    by_place = defaultdict(list)
    for k in exports:
        by_place[log.exports[k].place].append(k)
    for factor in tol.EXPORT_FACTORS:
        together = usual.effect(exports, factor)
        if together != "none" and len(by_place) > 1:
            for place, own in by_place.items():
                if usual.effect(own, factor) == "changes the outputs":
                    return place
        if together == "changes the outputs":
            return next(iter(by_place))
    return None


class _TooLong(Exception):
    """Ends a pass in which other floats keep a loop from stopping."""


@dataclass
class _Intake:
    """An operation that takes floats from Python, and may hide no work."""

    given: object
    """Its operator, and the checksums of the tensors that torch gave it."""
    results: list[Tensor]
    formulas: list[set[int]]
    """Those that gave each of its floats."""
    is_plain: bool
    """Whether it takes in a marked state, or the same formulas have held for other floats too."""


class _Usual:
    """An unaltered pass, with the operations at which floats may come back in a plain way."""

    def __init__(
        self, staging: Staging, exports: Collection[int], loops: Sequence[Loop], log: Log
    ) -> None:
        self._staging, self.exports, self._loops = staging, set(exports), loops
        self._marked = {log.writers[value] for value in marked_values(log)}
        self._formulas = Formulas()
        self.wanted = range(log.exports[min(exports)].moment, len(log))
        self.intakes: dict[int, _Intake] = {}
        done = recorded_pass(staging, self._tap)
        self._outputs, self._needed = _outputs(done), done.log.needed_for(done.output_values)

    def _tap(self, recorder: Recorder, recording: Recording) -> AbstractContextManager[None]:
        self.log = recording.log
        recording.listener, recording.substitute = self, self._unaltered
        return nullcontext()

    def _unaltered(self, position: int, tensor: Tensor) -> Tensor:
        if position in self.exports:
            self._formulas.add(tensor)
        return tensor

    def hear(self, event: Event) -> None:
        """Keep the results of an operation that may hide no work."""
        form = self.log.form(event.op)
        formulas = self._formulas.matching(event, form)
        is_marked = form.name == LIFT and event.op in self._marked
        if is_marked or any(formulas):
            results = [value.tensor.clone() for value in event.values]
            self.intakes[event.op] = _Intake(_given(event, form), results, formulas, is_marked)

    def effect(self, exports: Collection[int], factor: float) -> Effect:
        """Return what it does to the outputs if some exports are about `factor` times as large.

        A pass that raises shows nothing, since a log or an assertion may refuse such numbers.
        """
        done = recorded_pass(self._staging, _Alteration(self, set(exports), factor).tap)
        outputs = _outputs(done)
        is_alike = len(outputs) == len(self._outputs) and all(map(repeats, outputs, self._outputs))
        if done.error is None and is_alike:
            return "none"
        has_raised = done.error is not None and not isinstance(done.error, _TooLong)
        if has_raised or self._stops_otherwise(done.log):
            return "unclear"
        return "changes the outputs"

    def _stops_otherwise(self, other: Log) -> bool:
        """Return whether another pass first parts from this one by the length of a known loop."""
        log, parting = self.log, min(len(self.log), len(other))
        for op in range(parting):
            if (log.keys[op], log.reads(op)) != (other.keys[op], other.reads(op)):
                parting = op
                break
            is_plain = op in self.intakes and self.intakes[op].is_plain
            if log.form(op) != other.form(op) and self._needed[op] and not is_plain:
                return False
        return any(
            loop.start < parting <= loop.stretches(log)[-1].stop
            and log.keys.count(log.keys[loop.start]) != other.keys.count(log.keys[loop.start])
            for loop in self._loops
        )


class _Alteration:
    """Hands out other floats in one pass, and undoes that where they come back in a plain way."""

    def __init__(self, usual: _Usual, exports: set[int], factor: float) -> None:
        self._usual, self._exports, self._factor = usual, exports, factor
        self._generator, self._formulas = torch.Generator().manual_seed(0), Formulas()
        self._copies: list[Tensor] = []
        """They are kept, since compiled code may hold only their address."""
        self.wanted = {*usual.intakes, tol.LONGEST_TRIAL * len(usual.log) + tol.SPARE_OPERATIONS}

    def tap(self, recorder: Recorder, recording: Recording) -> AbstractContextManager[None]:
        """Listen to a recording."""
        self._log = recording.log
        recording.listener, recording.substitute = self, self._substitute
        return nullcontext()

    def _substitute(self, position: int, tensor: Tensor) -> Tensor:
        if position in self._exports:
            tensor = self._altered(tensor)
        if position in self._usual.exports:
            self._formulas.add(tensor)
        return tensor

    def _altered(self, tensor: Tensor) -> Tensor:
        """Return a tensor of the same layout, scaled unevenly so that ratios and zeros change."""
        size = tensor.untyped_storage().nbytes() // tensor.element_size()
        whole = tensor.detach().as_strided((size,), (1,), 0)
        jitter = tol.EXPORT_JITTER * torch.rand(size, generator=self._generator).to(whole)
        self._copies.append(self._factor * (whole * (1 + jitter) + jitter * (whole == 0)))
        return self._copies[-1].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def hear(self, event: Event) -> None:
        """Give an operation that hides no work its usual results, if it read the usual tensors."""
        intake, form = self._usual.intakes.get(event.op), self._log.form(event.op)
        if intake is None:
            raise _TooLong
        if intake.given != _given(event, form):
            return
        if not intake.is_plain:
            pairs = zip(intake.formulas, self._formulas.matching(event, form), strict=False)
            holds = [not before.isdisjoint(now) for before, now in pairs]
            # An operator's other floats are constants, such as a clamp's lower end.
            intake.is_plain = all(holds) if form.name == LIFT else any(holds)
        if intake.is_plain:
            for value, result in zip(event.values, intake.results, strict=True):
                if value.tensor.shape == result.shape:
                    value.tensor.copy_(result)


def _given(event: Event, form: Form) -> object:
    """Return an operation's operator, with the checksums of the tensors that torch gave it."""
    if form.name == LIFT:
        return form.func, form.shapes
    return form.func, [checksum_of(tensor) for tensor in event.tensors]


def _outputs(done: Pass) -> list[Tensor]:
    """Return dense copies of a pass's outputs."""
    return [widened(as_real(each.detach().to_dense())).clone() for each in tensors_in(done.output)]
