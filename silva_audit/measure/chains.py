"""The outputs of a long chain of solves, for other states of many of its points at once.

A pass for each state would solve all later points again, which grows with the square of their
number. So the states are asked for first, and then share passes in two ways:

- Those that differ from the returned state only by rounding are tried together. If the outputs
  stay, they are the model's own for each. Any two states are also tried apart, so that their
  effects cannot cancel.
- The others are stacked: a small batch is repeated, and each copy gets one of the states. One more
  copy gets none. A stack counts only if that copy has the model's own outputs, and the copy that
  moves furthest has those of a pass of its own. Rows that share a mean fail the first test, and
  rows that share a maximum fail one or the other.

Both need a solve that an adapter runs, or a loop on one tensor in a model whose loops have no
stopping test. Any state that neither serves gets a pass of its own.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from silva_networks.packing import as_real, is_inexact
from silva_networks.samples import row_norms
from silva_networks.solvers.stopping import rounding_floor

from ..capture.dataflow.steering import Overwrite, Steerer
from ..capture.equilibrium import Equilibrium, Key
from ..capture.forward_pass import ForwardPass, Writing
from ..capture.loop_solvers.tolerances import SAME_STATE
from ..capture.runner import Runner
from ..errors import AuditError
from ..runtime.call import Call, tensors_in
from . import tolerances as tol
from .blame import relative_gap


@dataclass(eq=False)
class _Request:
    """Another state for one solve, and the model's output with it once that is known."""

    solve: Equilibrium
    writing: Writing
    output: Any = None

    @property
    def is_within_rounding(self) -> bool:
        own, state = self.writing.own, self.writing.state
        is_finite = bool(own.isfinite().all() and state.isfinite().all())
        return is_finite and relative_gap(own, state) <= rounding_floor(own.dtype)


Write = Callable[[Tensor, int], None]
"""Changes a solve's state in place, for the request at some position."""


class Chain:
    """Shares passes between the states that are asked for at the points of one forward pass."""

    def __init__(self, runner: Runner, original: ForwardPass, rows: int | None) -> None:
        """`rows` is the number of rows, if row i of the inputs is sample i at every point."""
        self._runner, self._original, self._rows = runner, original, rows or 0
        self._solves = [each for each in original.equilibria if not each.nested]
        # A loop's tensors are found by a count of operations, which a stopping test would shift.
        self._keeps_time = all(
            each.own_solver or (each.loop_call and not each.loop_call.has_stop_test)
            for each in self._solves
        )
        self._requests: dict[Key, list[_Request]] = defaultdict(list)
        self._new: list[_Request] = []
        self._copies = self._most_copies()
        self._confirmed = SAME_STATE
        """The largest move of a stacked output that a pass of its own has borne out."""

    def includes(self, solve: Equilibrium) -> bool:
        """Return whether the chain is long, and this solve can share its passes."""
        if len(self._solves) <= tol.SHORT_CHAIN or solve.nested:
            return False
        if solve.own_solver:
            return solve.config is None or not solve.config.indexing
        can_be_written = solve.packing.native and bool(self._original.overwrites.get(solve.key))
        return can_be_written and self._keeps_time and not solve.solver.accelerated

    def ask(self, solve: Equilibrium, state: Tensor, previous: Tensor | None) -> None:
        """Note that the output will be wanted for a state, one step after `previous`."""
        if self._request_for(solve, state, previous) is None:
            writing = self._original.writing(solve, state, previous)
            self._new.append(_Request(solve, writing))
            self._requests[solve.key].append(self._new[-1])

    def output(self, solve: Equilibrium, state: Tensor, previous: Tensor | None) -> Any:
        """Return the output for a state that was asked for, or `None` if it needs its own pass."""
        if self._new:
            new, self._new = self._new, []
            self._try_together([each for each in new if each.is_within_rounding])
            self._try_stacked([each for each in new if each.output is None])
        request = self._request_for(solve, state, previous)
        return None if request is None else request.output

    def _request_for(
        self, solve: Equilibrium, state: Tensor, previous: Tensor | None
    ) -> _Request | None:
        wanted = self._original.writing(solve, state, previous)
        for each in self._requests[solve.key]:
            is_alike = each.writing.from_previous == wanted.from_previous
            if is_alike and torch.equal(each.writing.state, wanted.state):
                return each
        return None

    def _try_together(self, requests: Sequence[_Request]) -> None:
        """Give the requests the model's own output, if no group of them changes it.

        They are numbered from 1, and there is a group for each binary digit. So each is in some
        group, and of any two, one is in a group without the other.
        """
        own = self._original.output
        floor = max((rounding_floor(each.solve.z.dtype) for each in requests), default=0.0)
        share = min(tol.UNMOVED_IN_FLOORS * floor, SAME_STATE)
        for digit in range(len(requests).bit_length()):
            group = [each for number, each in enumerate(requests, 1) if number >> digit & 1]
            if not _is_near(self._output_with_all(group), own, share):
                return
        for each in requests:
            each.output = own

    def _output_with_all(self, group: Sequence[_Request]) -> Any:
        """Return the output with each solve's result moved as far as its requests would move it."""

        def shift(z: Tensor, position: int) -> None:
            writing = group[position].writing
            z.add_(writing.state - writing.own)

        return self._amended_output(group, shift, copies=1)

    def _try_stacked(self, requests: Sequence[_Request]) -> None:
        """Give the requests their outputs from stacks, for as long as those can be trusted."""
        while len(requests) > 1 and self._copies > 2:
            stack, requests = requests[: self._copies - 1], requests[self._copies - 1 :]
            if (outputs := self._stacked_outputs(stack)) is None:
                self._copies = 0
                return
            for each, output in zip(stack, outputs, strict=True):
                each.output = output

    def _stacked_outputs(self, stack: Sequence[_Request]) -> list[Any] | None:
        """Return each request's output, unless the model treats a stack otherwise than a batch."""
        rows, copies = self._rows, len(stack) + 1
        output = self._output_with_each(stack, copies)
        if any(tensor.shape[:1] != (copies * rows,) for tensor in tensors_in(output)):
            return None
        *outputs, control = (
            Call((output,)).take(slice(k * rows, (k + 1) * rows)).args[0] for k in range(copies)
        )
        if not _is_near(control, self._original.output, SAME_STATE):
            return None
        moves = [max(map(relative_gap, tensors_in(each), tensors_in(control))) for each in outputs]
        if max(moves) > tol.UNCONFIRMED_GROWTH * self._confirmed:
            furthest = moves.index(max(moves))
            alone = self._output_with_each([stack[furthest]], copies=1)
            if not _is_near(outputs[furthest], alone, SAME_STATE):
                return None
            self._confirmed = moves[furthest]
        return outputs

    def _output_with_each(self, stack: Sequence[_Request], copies: int) -> Any:
        """Return the output on copies of the batch, of which each request gets one."""

        def fill(z: Tensor, position: int) -> None:
            z.split(self._rows)[position].copy_(stack[position].writing.state)

        return self._amended_output(stack, fill, copies)

    def _amended_output(self, requests: Sequence[_Request], write: Write, copies: int) -> Any:
        """Return the output on copies of the batch, or `None` if a request may have gone astray."""
        by_solve: dict[Key, list[int]] = defaultdict(list)
        overwrites: list[Overwrite] = []
        written: list[int] = []
        for position, each in enumerate(requests):
            if each.solve.own_solver:
                by_solve[each.solve.key].append(position)
            for overwrite in each.writing.overwrites:
                overwrites.append(_in_copies(overwrite, copies)._replace(part=position))

        def checked_write(z: Tensor, position: int) -> None:
            shape = requests[position].solve.z.shape
            if z.shape[1:] == shape[1:] and z.numel() == copies * shape.numel():
                write(z, position)
                written.append(position)

        def amend(positions: list[int], z: Tensor) -> Tensor:
            z = z.clone()
            for position in positions:
                checked_write(z, position)
            return z

        amendments = {key: partial(amend, positions) for key, positions in by_solve.items()}
        steerer = Steerer(overwrites, (), checked_write) if overwrites else None
        rows = torch.arange(self._rows, device="cpu").repeat(copies) if copies > 1 else None
        first = min((each.solve for each in requests), key=lambda solve: solve.time)
        try:
            output = self._runner.amended_output(self._original, first, amendments, steerer, rows)
            # With other operations than before, a state may have gone into the wrong round.
            has_strayed = steerer is not None and steerer.now != self._operations
        except AuditError:
            return None
        expected = len(overwrites) + sum(map(len, by_solve.values()))
        return None if has_strayed or len(written) != expected else output

    @cached_property
    def _operations(self) -> int:
        """The number of operations in a pass that nothing is changed in."""
        steerer = Steerer((), ())
        self._runner.amended_output(self._original, self._solves[0], {}, steerer, None)
        return steerer.now

    def _most_copies(self) -> int:
        """Return how many copies of the batch a stack may have, which is 0 if none can serve."""
        states, original = [each.z for each in self._solves], self._original
        if not self._rows or any(z.shape[:1] != (self._rows,) for z in states):
            return 0
        if not all(map(is_inexact, tensors_in(original.output))):  # Labels hide how rows interact.
            return 0
        tensors = (*states, *original.call.tensors, *tensors_in(original.output))
        return min(tol.MOST_COPIES, tol.LARGEST_STACK // max(each.numel() for each in tensors))


def _in_copies(overwrite: Overwrite, copies: int) -> Overwrite:
    """Return an overwrite for a stack, where it takes all that its operation makes."""
    if copies == 1:
        return overwrite
    geometry = overwrite.spot.geometry._replace(stride=None)
    return overwrite._replace(spot=overwrite.spot._replace(geometry=geometry))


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
