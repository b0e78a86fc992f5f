"""What the rounds of a hand-written loop go on changing in the model.

Neither a replay nor a marked f need hold those writes. So if a pass has changed the model at all,
it is made once more, and the changed attributes are read at four moments of each loop.
"""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from silva_networks.packing import as_real

from ...runtime.variables import Place, copy_of, is_number, variables_of
from ..equilibrium import Key
from ..recorder import Recorder
from . import tolerances as tol
from .loops import Loop
from .passes import Staging, recorded_pass
from .recording import Event, Recording

Values = dict[Place, Any]


class Rewrites:
    """Tells which of the `changed` places are changed by the later rounds of each solve's loop."""

    def __init__(self, staging: Staging, loops: Mapping[Key, Loop], changed: set[Place]) -> None:
        self._staging, self._changed = staging, changed
        self._moments = {key: _moments_of(loop) for key, loop in loops.items()}
        self.wanted = {op for moments in self._moments.values() for op in moments}
        self._heard: dict[int, Values] = defaultdict(dict)

    def of(self, key: Key) -> Values:
        """Return a later value of each place that a solve's loop moves one way.

        That is its last, if it keeps moving. A number that has come to rest, as a running maximum
        does, is taken as far again as it went after the first round.
        """
        if not self._changed or key not in self._moments:
            return {}
        first, *readings = (self._readings[op] for op in self._moments[key])
        later = {}
        for place, last in readings[-1].items():
            if _keeps_moving([each.get(place) for each in readings]):
                later[place] = _moved_entries(self._start.get(place), readings[0][place], last)
            elif is_number(last) and is_number(first.get(place)) and last != first[place]:
                later[place] = last + (last - first[place])
        return later

    @cached_property
    def _readings(self) -> dict[int, Values]:
        recorded_pass(self._staging, self._tap)
        return self._heard

    def _tap(self, recorder: Recorder, recording: Recording) -> AbstractContextManager[None]:
        self._root, recording.listener = recorder.subject.root, self
        self._start = self._read()
        return nullcontext()

    def hear(self, event: Event) -> None:
        """Take the last operation of a round, as it runs."""
        self._heard[event.op] = self._read()

    def _read(self) -> Values:
        variables = variables_of(self._root)
        return {
            place: copy_of(variables[place].value) for place in self._changed & variables.keys()
        }


def _moved_entries(start: Any, early: Any, last: Any) -> Any:
    """Return `last`, but with `start`'s values in the entries that have stood still since `early`.

    Those are the pass's own business, such as a schedule that shares an array with a count.
    """
    shapes = {getattr(each, "shape", None) for each in (start, early, last)}
    if len(shapes) > 1 or isinstance(last, nn.Parameter) or type(start) is not type(last):
        return last
    if isinstance(last, Tensor):
        return torch.where(last == early, start, last)
    return np.where(last == early, start, last) if isinstance(last, np.ndarray) else last


def _moments_of(loop: Loop) -> list[int]:
    """Return the last operations of a loop's first round, and of those that end each third."""
    last = len(loop.rounds) - 1
    return [loop.rounds[0][-1], *sorted({loop.rounds[last * k // 3][-1] for k in (1, 2, 3)})]


def _keeps_moving(values: list[Any]) -> bool:
    """Return whether each value differs from the one before, and not just by going to and fro."""
    if any(value is None for value in values):
        return False
    vectors = [_as_vector(value) for value in values]
    if len({vector.shape for vector in vectors}) > 1:
        return True
    steps = torch.stack(vectors).diff(dim=0).nan_to_num(0, 0, 0)
    lengths = steps.norm(dim=1)
    is_straight = steps.sum(0).norm() > tol.REWRITE_STRAIGHTNESS * lengths.sum()
    return bool(lengths.all() and is_straight)


def _as_vector(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return as_real(value.detach()).flatten().cpu().double()
    return torch.from_numpy(np.array(value.real, dtype=float).ravel())
