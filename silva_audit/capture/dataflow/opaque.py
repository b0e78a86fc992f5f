"""Logging an adapter's whole solve as one operation, which reads all that the solve reads."""

from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from .geometry import Geometry, geometry_of
from .ledger import Ledger
from .log import Form, Log, Read
from .operators import LIFT, OPAQUE, Operator, new_among, results_of, split_arguments
from .storages import Region

_NOTHING = Geometry((), None, torch.float32)


class Opaque:
    """An operation that many are folded into. All that they make is its one value."""

    def __init__(self, log: Log, ledger: Ledger, frame: FrameType) -> None:
        self._log, self._ledger = log, ledger
        self._site, self._call = log.calls.enter(frame, len(log))
        self._value = log.add_value(len(log), _NOTHING, False)
        self._reads: dict[int, Read] = {}

    def fold(self, operator: Operator, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """Take an operation that has just run."""
        tensors, places, _ = split_arguments(args, kwargs)
        if operator.name == LIFT:  # It returns its argument, which Python or NumPy has just filled.
            tensors, places = [], []
        written = [t for t, place in zip(tensors, places, strict=True) if place in operator.written]
        results = results_of(result)
        created = new_among(results, tensors)
        if (written or created) and not operator.takes_shape_only:
            self._read(tensors)
        for tensor in written:
            whole = self._ledger.entry(tensor, None).whole
            self._log.overwritten[whole.value] = True
            self._ledger.assign(tensor, whole._replace(value=self._value))
        for k in created:
            self._make(results[k])

    def adopt(self, tensors: Iterable[Tensor]) -> None:
        """Take those of some tensors that are unknown for its results."""
        for tensor in tensors:
            if self._ledger.content(tensor) is None:
                self._make(tensor)

    def close(self) -> None:
        """Append the operation to the log."""
        log, reads = self._log, list(self._reads.values())
        log.from_inputs[self._value] = any(log.from_inputs[read.value] for read in reads)
        log.add_op(self._site, self._call, Form(OPAQUE, OPAQUE, (), ()), reads, self._value)

    def _read(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            value = self._ledger.entry(tensor, self._site).whole.value
            if value != self._value and value not in self._reads:
                self._reads[value] = Read(value, self._log.value_geometry[value], 0)

    def _make(self, tensor: Tensor) -> None:
        self._ledger.assign(tensor, Region(self._value, geometry_of(tensor), 0))
