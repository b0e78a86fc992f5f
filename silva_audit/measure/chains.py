"""The outputs of a long chain of solves, for other states of many of its points at once.

A pass for each state would solve all later points again, which grows with the square of their
number. So the states are asked for first, and then share passes in two ways:

- Those that differ from the returned state only by rounding are tried together. If the outputs
  stay, they are the model's own for each. Any two states are also tried apart, so that their
  effects cannot cancel.
- The others are stacked: a small batch is repeated, and each copy gets one of the states. One more
  copy gets none, and the stack counts only if that copy has the model's own outputs.

Both need an adapter to run the solve. Any state that neither serves gets a pass of its own.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from silva_networks.packing import as_real, is_inexact
from silva_networks.samples import row_norms
from silva_networks.solvers.stopping import rounding_floor

from ..capture.equilibrium import Equilibrium, Key
from ..capture.loop_solvers.tolerances import SAME_STATE
from ..capture.runner import ForwardPass, Runner
from ..errors import AuditError
from ..runtime.call import Call, tensors_in
from . import tolerances as tol
from .blame import relative_gap


@dataclass(eq=False)
class _Request:
    """Another state for one solve, and the model's output with it once that is known."""

    solve: Equilibrium
    state: Tensor
    output: Any = None

    @property
    def is_within_rounding(self) -> bool:
        own = self.solve.z
        is_finite = bool(own.isfinite().all() and self.state.isfinite().all())
        return is_finite and relative_gap(own, self.state) <= rounding_floor(own.dtype)

    def applied_to(self, z: Tensor) -> Tensor:
        """Return a state that is as far from z as this one is from the returned state."""
        return z + (self.state - self.solve.z)


class Chain:
    """Shares passes between the states that are asked for at the points of one forward pass."""

    def __init__(self, runner: Runner, original: ForwardPass, rows: int | None) -> None:
        """`rows` is the number of rows, if row i of the inputs is sample i at every point."""
        self._runner, self._original, self._rows = runner, original, rows or 0
        self._solves = [each for each in original.equilibria if not each.nested]
        self._requests: dict[Key, list[_Request]] = defaultdict(list)
        self._new: list[_Request] = []
        self._copies = self._most_copies()

    def includes(self, solve: Equilibrium) -> bool:
        """Return whether the chain is long, and this solve can share its passes."""
        keeps_iterates = solve.config is not None and bool(solve.config.indexing)
        can_be_amended = solve.own_solver is not None and not (solve.nested or keeps_iterates)
        return len(self._solves) > tol.SHORT_CHAIN and can_be_amended

    def ask(self, solve: Equilibrium, state: Tensor) -> None:
        """Note that the output for this state of a solve will be wanted."""
        if self._request_for(solve, state) is None:
            self._new.append(_Request(solve, state))
            self._requests[solve.key].append(self._new[-1])

    def output(self, solve: Equilibrium, state: Tensor) -> Any:
        """Return the output for a state that was asked for, or `None` if it needs its own pass."""
        if self._new:
            new, self._new = self._new, []
            self._try_together([each for each in new if each.is_within_rounding])
            self._try_stacked([each for each in new if each.output is None])
        request = self._request_for(solve, state)
        return None if request is None else request.output

    def _request_for(self, solve: Equilibrium, state: Tensor) -> _Request | None:
        return next((r for r in self._requests[solve.key] if torch.equal(r.state, state)), None)

    def _try_together(self, requests: Sequence[_Request]) -> None:
        """Give the requests the model's own output, if no group of them changes it.

        They are numbered from 1, and there is a group for each binary digit. So each is in some
        group, and of any two, one is in a group without the other.
        """
        groups = [
            [each for number, each in enumerate(requests, 1) if number >> digit & 1]
            for digit in range(len(requests).bit_length())
        ]
        own = self._original.output
        floor = max((rounding_floor(each.solve.z.dtype) for each in requests), default=0.0)
        share = min(tol.UNMOVED_IN_FLOORS * floor, SAME_STATE)
        for group in groups:
            if not _is_near(self._output_with(group), own, share):
                return
        for each in requests:
            each.output = own

    def _output_with(self, group: Sequence[_Request]) -> Any:
        """Return the output with all of some requests applied, or `None` if the model raises."""

        def amend(requests: Sequence[_Request], z: Tensor) -> Tensor:
            for each in requests:
                z = each.applied_to(z)
            return z

        by_solve: dict[Key, list[_Request]] = defaultdict(list)
        for each in group:
            by_solve[each.solve.key].append(each)
        amendments = {key: partial(amend, requests) for key, requests in by_solve.items()}
        try:
            return self._runner.amended_output(self._original, amendments)
        except AuditError:
            return None

    def _try_stacked(self, requests: Sequence[_Request]) -> None:
        """Give the requests their outputs from stacks, for as long as those can be trusted."""
        while len(requests) > 1 and self._copies > 2:
            stack, requests = requests[: self._copies - 1], requests[self._copies - 1 :]
            *outputs, control = self._stacked_outputs(stack) or [None]
            if not _is_near(control, self._original.output, SAME_STATE):
                self._copies = 0
                return
            for each, output in zip(stack, outputs, strict=True):
                each.output = output

    def _stacked_outputs(self, stack: Sequence[_Request]) -> list[Any] | None:
        """Return each request's output and then one without any, unless the model cannot do so."""
        rows, copies = self._rows, len(stack) + 1

        def amend(key: Key, z: Tensor) -> Tensor:
            z = z.clone()
            for copy, each in zip(z.split(rows), stack, strict=False):
                if each.solve.key == key:
                    copy.copy_(each.state)
            return z

        amendments = {each.solve.key: partial(amend, each.solve.key) for each in stack}
        repeated = torch.arange(rows, device="cpu").repeat(copies)
        try:
            output = self._runner.amended_output(self._original, amendments, repeated)
        except AuditError:
            return None
        if any(tensor.shape[:1] != (copies * rows,) for tensor in tensors_in(output)):
            return None
        return [
            Call((output,)).take(slice(k * rows, (k + 1) * rows)).args[0] for k in range(copies)
        ]

    def _most_copies(self) -> int:
        """Return how many copies of the batch a stack may have, which is 0 if it has no rows."""
        states, original = [each.z for each in self._solves], self._original
        if not self._rows or any(z.shape[:1] != (self._rows,) for z in states):
            return 0
        tensors = (*states, *original.call.tensors, *tensors_in(original.output))
        return min(tol.MOST_COPIES, tol.LARGEST_STACK // max(each.numel() for each in tensors))


def _is_near(output: Any, own: Any, share: float) -> bool:
    """Return whether each vector in an output is within a share of the own one's size of it."""
    ours, theirs = tensors_in(output), tensors_in(own)
    if not ours or len(ours) != len(theirs):
        return False
    return all(_are_near(a, b, share) for a, b in zip(ours, theirs, strict=True))


def _are_near(a: Tensor, b: Tensor, share: float) -> bool:
    if a.shape != b.shape or a.layout != torch.strided:
        return False
    if not is_inexact(b) or not b.numel():
        return torch.equal(a, b)
    a, b = as_real(a), as_real(b)
    if b.ndim < 2:
        a, b = a.reshape(-1, 1), b.reshape(-1, 1)
    is_near = row_norms(a - b) <= share * row_norms(b)
    return bool(is_near.all()) and torch.equal(a.argmax(-1), b.argmax(-1))
