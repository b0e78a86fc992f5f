"""Telling the loops that are no solves, by what their rounds read.

These are not solves, and leave the verdict to the model's points:

- a loop that reads a new part of the inputs in each round, as an RNN does;
- a stack whose rounds have their own weights;
- a loop whose state changes shape in each round, as a decoder's does;
- a pyramid of at most eight levels without weights, each of which is used;
- a running sum;
- a loop that ignores the inputs, calls no module and applies no weights, if it makes a table, only
  multiplies, changes its step as a Taylor series does, or settles;
- a power iteration on a Jacobian;
- a power iteration on a weight, or a power series of one, that settles within 500 more steps;
- a loop whose results no output depends on, Python does not read and nothing keeps.

These are undecided, and keep the audit from passing:

- a loop whose step changes, by a schedule, a step embedding, Adam's bias correction or a number
  that it takes out of the state with `.item()`;
- a loop whose state shrinks as it drops finished samples, or that drops some in its first two
  rounds;
- a loop with no callable for f that reads a sequence or a stack of weights whose slices are all
  equal, or that divides by a vanishing quantity as conjugate gradients do;
- a loop that ignores the inputs and would not settle within 500 more steps.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise, product

from ...report.loops import IGNORES_INPUTS
from . import tolerances as tol
from .log import NO_VALUE, OUTSIDE, Log, Read
from .operators import LIFT
from .step import Rounds, Step

READS_A_SEQUENCE = "it reads a new part of its inputs in each round"
_NORMS = ("linalg_vector_norm", "norm", "sqrt", "rsqrt")
_ACTIVATIONS = frozenset(
    ["tanh", "sigmoid", "relu", "leaky_relu", "elu", "gelu", "silu", "softplus", "_softmax", "sin"]
)
_MULTIPLYING = frozenset(["mul", "div", "neg", "mm", "bmm", "mv", "convolution", "roll", "clone"])
MATRIX_PRODUCTS = frozenset(
    ["mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "convolution", "_sparse_addmm"]
)


def why_no_solve(
    log: Log, rounds: Rounds, step: Step | None, owner: int, used_outside: Callable[[int], bool]
) -> str | None:
    """Return why a loop is not a solve, or `None` if it may be one.

    `owner` is the call that loops. `used_outside` says whether the outputs read a round's results
    otherwise than through later rounds.
    """
    outside = [reads_from_before(log, ops, rounds[0][0]) for ops in rounds]
    if step is None:
        if _reads_a_sequence(log, rounds):
            return READS_A_SEQUENCE
        if _is_untied(log, outside):
            return "each round has its own weights"
        if _changes_shape(log, rounds):
            return "its state changes shape in each round"
    last = rounds[-1]
    if not any(log.geometry(log.first_value[op]).is_inexact for op in last):
        return "it has no floating-point state"
    calls_module = any(log.calls.module_around(log.call_of[op], owner) is not None for op in last)
    follows_inputs = any(log.from_inputs[log.first_value[op]] for op in last)
    if not (calls_module or follows_inputs or (step and _is_a_layer(log, last, step))):
        return IGNORES_INPUTS
    if _only_applies_a_jacobian(log, last, rounds[0][0]):
        return "it only applies a Jacobian again and again, as a power iteration does"
    if step and _is_pyramid(log, rounds, step, used_outside):
        return "it is a pyramid without weights, each of whose levels is used"
    return None


def carried_reads(log: Log, ops: Sequence[int], loop_start: int) -> list[Read]:
    """Return what a round reads of the earlier rounds of a loop that began at `loop_start`."""
    return [
        read
        for op in ops
        for read in log.reads(op)
        if read.value != NO_VALUE and loop_start <= log.writers[read.value] < ops[0]
    ]


def makers_of_the_state(log: Log, rounds: Rounds, step: Step | None) -> set[int]:
    """Return the operations of every round that stand where a round makes what the next reads."""
    some_rounds = [rounds[1], rounds[-1]] if step else rounds[1:]
    reads = (read for ops in some_rounds for read in carried_reads(log, ops, rounds[0][0]))
    keys = {log.keys[log.writers[read.value]] for read in reads}
    return {op for ops in rounds for op in ops if log.keys[op] in keys}


def reads_from_before(log: Log, ops: Sequence[int], loop_start: int) -> set[Read]:
    """Return what a round reads from before its loop. Slices that are all alike count as one."""
    reads = (read for op in ops for read in log.reads(op) if read.value != NO_VALUE)
    return {
        read._replace(offset=0) if log.has_alike_slices.get(read.value) else read
        for read in reads
        if log.writers[read.value] < loop_start
    }


def _novelties(outside: list[set[Read]]) -> list[set[Read]]:
    """Return, for each round after the first, what it reads that no round before it did."""
    seen, novelties = set(outside[0]), []
    for reads in outside[1:]:
        novelties.append(reads - seen)
        seen |= reads
    return novelties


def _reads_a_sequence(log: Log, rounds: Rounds) -> bool:
    """Return whether in each round some operation moves on to a new part of the inputs.

    A solver that comes back to the parts in turn, as Kaczmarz's does, reads no sequence.
    """
    seen: dict[int, set[Read]] = defaultdict(set)
    for k, ops in enumerate(rounds):
        earlier_keys, moves_on = set(seen), False
        for op in ops:
            reads = reads_from_before(log, [op], rounds[0][0])
            new = {read for read in reads if log.from_inputs[read.value]} - seen[log.keys[op]]
            seen[log.keys[op]] |= new
            moves_on |= bool(new) and (k == 1 or log.keys[op] in earlier_keys)
        if k and not moves_on:
            return False
    return True


def _is_untied(log: Log, outside: list[set[Read]]) -> bool:
    """Return whether most rounds read mostly new weights. A schedule's entries are no weights."""

    @cache
    def is_a_weight(value: int) -> bool:
        return not log.from_inputs[value] and not _is_made_from_nothing(log, value)

    def weights(reads: set[Read]) -> int:
        sizes = (log.geometries[r.geometry].elements for r in reads if is_a_weight(r.value))
        return sum(size for size in sizes if size > 1)

    untied = [
        weights(new) > 0 and weights(new) >= tol.UNTIED_SHARE * weights(reads)
        for new, reads in zip(_novelties(outside), outside[1:], strict=True)
    ]
    return sum(untied) > len(untied) / 2


def _is_made_from_nothing(log: Log, value: int) -> bool:
    """Return whether a value comes from zeros, ones and the like, as a solver's workspace does."""
    pending, seen = [value], {value}
    while pending:
        made = pending.pop()
        op = log.writers[made]
        if op == OUTSIDE:
            return False
        name = log.form(op).name
        if name.startswith("rand") or (name == LIFT and log.geometry(made).elements > 1):
            return False
        new = set(log.values_read(op)) - seen
        seen |= new
        pending += new
    return True


def _changes_shape(log: Log, rounds: Rounds) -> bool:
    """Return whether no round hands on a floating-point tensor of a shape that it was handed.

    Fewer rows are no new shape: a solver may drop the samples that it takes for finished.
    """
    shapes = []
    for ops in rounds[1:]:
        geometries = (log.geometry(read.value) for read in carried_reads(log, ops, rounds[0][0]))
        shapes.append({each.shape for each in geometries if each.is_inexact and each.elements > 1})
    pairs = (pair for a, b in pairwise(shapes) for pair in product(a, b))
    return any(shapes) and not any(a[1:] == b[1:] and b[0] <= a[0] for a, b in pairs)


def _is_a_layer(log: Log, ops: Sequence[int], step: Step) -> bool:
    """Return whether a step applies weights, otherwise than a power iteration or series does."""
    has_activation = any(log.form(op).name in _ACTIVATIONS for op in ops)
    is_a_power_iteration = _normalises(log, ops) and not has_activation
    if is_a_power_iteration or _is_a_matrix_series(log, ops):
        return False
    return log.depends_on_weights([read.value for read in step.constants])


def must_settle(
    log: Log, rounds: Rounds, step: Step | None, used_outside: Callable[[int], bool]
) -> bool:
    """Return whether a loop that ignores the inputs is excused only if it converges.

    That is a power iteration, a series of a weight, or one step that is repeated for the sake of
    its last result. A table uses its earlier rounds too, and a power only multiplies.
    """
    ops = rounds[-1]
    if _normalises(log, ops):
        has_product = any(log.form(op).name in MATRIX_PRODUCTS for op in ops)
        if has_product or log.depends_on_weights([v for op in ops for v in log.values_read(op)]):
            return True
    if step is None:
        return False
    if _is_a_matrix_series(log, ops) and log.depends_on_weights([r.value for r in step.constants]):
        return True
    is_a_table = all(map(used_outside, range(step.start, len(rounds) - 1)))
    return not is_a_table and not _only_multiplies(log, ops, rounds[0][0])


def _only_multiplies(log: Log, ops: Sequence[int], loop_start: int) -> bool:
    """Return whether a round does nothing with its state but multiply it."""
    on_the_state = {log.writers[read.value] for read in carried_reads(log, ops, loop_start)}
    for op in ops:
        if not on_the_state.isdisjoint(log.sources(op)):
            if log.form(op).name not in _MULTIPLYING:
                return False
            on_the_state.add(op)
    return True


def _is_a_matrix_series(log: Log, ops: Sequence[int]) -> bool:
    """Return whether a round only multiplies, scales and adds square matrices."""
    names = {log.form(op).name for op in ops}
    shapes = [log.geometry(log.first_value[op]).shape for op in ops]
    are_square = all(len(shape) == 2 and shape[0] == shape[1] for shape in shapes)
    return are_square and "mm" in names and names <= {"mm", "add", "sub", "mul", "div", "eye"}


def _normalises(log: Log, ops: Sequence[int]) -> bool:
    return any(log.form(op).name in _NORMS for op in ops)


def _only_applies_a_jacobian(log: Log, ops: Sequence[int], loop_start: int) -> bool:
    """Return whether a round normalises, and reads the model only through an earlier graph."""
    readers = [op for op in ops if reads_from_before(log, [op], loop_start)]
    only_backward = bool(readers) and all(log.form(op).in_backward for op in readers)
    return only_backward and _normalises(log, ops)


def _is_pyramid(log: Log, rounds: Rounds, step: Step, used_outside: Callable[[int], bool]) -> bool:
    """Return whether a short loop only filters its start again and again, to use each result."""
    if len(rounds) > tol.TALLEST_PYRAMID or len(step.lags) > 1:
        return False
    state_sizes = {log.geometries[port.link.geometry].elements for port in step.ports}
    for read in step.constants:
        is_injected = log.geometries[read.geometry].elements in state_sizes
        if is_injected and log.from_inputs[read.value]:
            return False
    if log.depends_on_weights([read.value for read in step.constants]):
        return False
    # A loop that uses each level before it makes the next leaves its last one unused.
    return all(map(used_outside, range(len(rounds) - 1)))
