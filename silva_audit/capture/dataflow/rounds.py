"""Finding the operations that repeat, and cutting them into rounds."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch

from . import tolerances as tol
from .log import Log
from .step import steady_start, steady_step

Ops = Sequence[int]
"""Operations, by their numbers in the log, in order."""
Keys = Sequence[int] | Mapping[int, int]
"""A number for each operation, which those at the same place of different rounds share."""

_BOOKKEEPING = frozenset(
    [
        "add",
        "cat",
        "clone",
        "copy",
        "_to_copy",
        "stack",
        "index_put",
        "index_copy",
        "masked_fill",
        "where",
        "minimum",
        "maximum",
        "lt",
        "le",
        "gt",
        "ge",
        "logical_and",
        "logical_or",
        "logical_not",
        "bitwise_and",
        "bitwise_or",
        "bitwise_not",
    ]
)
"""The operators with which a loop sums, logs, counts and keeps the best so far."""


class Recurrence(NamedTuple):
    """What feeds back on itself among some operations."""

    core: list[int]
    """The operations that a state which the outputs need depends on."""
    unused: list[int]
    """Those that feed back on themselves, though the outputs do not need them."""
    sums: list[int]
    """Those that do so only by bookkeeping, and that the outputs need."""


def repeating_spans(log: Log, ops: Ops) -> Iterator[Ops]:
    """Yield each longest stretch over which some keys recur. Outermost loops are such stretches."""
    last = {log.keys[op]: k for k, op in enumerate(ops)}
    start = 0
    while start < len(ops):
        end, k = last[log.keys[ops[start]]], start
        while k < end:
            k += 1
            end = max(end, last[log.keys[ops[k]]])
        if end > start:
            yield ops[start : end + 1]
        start = end + 1


def recurrence(log: Log, ops: Ops, needed: bytearray, keys: Keys) -> Recurrence:
    """Return the operations whose keys lie on a cycle of the dataflow, or lead into one.

    So logs, costs and stop tests drop out. `needed` says which operations the outputs depend on.
    """
    import networkx

    first = ops[0]
    edges = {(keys[s], keys[op]) for op in ops for s in log.sources(op) if s >= first}
    graph = networkx.DiGraph(edges)
    examples = {keys[op]: op for op in ops}
    used = {keys[op] for op in ops if needed[op]}
    core: set[int] = set()
    unused: set[int] = set()
    sums: set[int] = set()
    for cycle in networkx.strongly_connected_components(graph):
        key = next(iter(cycle))
        if len(cycle) == 1 and (key, key) not in edges:
            continue
        if all(_only_keeps_books(log, examples[each], cycle, keys) for each in cycle):
            sums |= cycle & used
        elif cycle.isdisjoint(used):
            unused |= cycle
        elif key not in core:
            core |= cycle | networkx.ancestors(graph, key)
    return Recurrence(*([op for op in ops if keys[op] in kind] for kind in (core, unused, sums)))


def passes_on(log: Log, op: int) -> bool:
    """Return whether an operation hands a tensor on, at most with something added or masked."""
    return log.form(op).name in _BOOKKEEPING or _masks(log, op)


def _masks(log: Log, op: int) -> bool:
    """Return whether an operation multiplies by a boolean mask, as another way to write `where`."""
    return log.form(op).name == "mul" and any(_is_mask(log, v) for v in log.values_read(op))


def _is_mask(log: Log, value: int) -> bool:
    return log.geometry(value).dtype == torch.bool


def _comes_round(log: Log, value: int, cycle: set[int], keys: Keys) -> bool:
    """Return whether a value is carried round a cycle, and not just chosen by a mask that is."""
    writer = log.writers[value]
    if writer < 0 or keys[writer] not in cycle:
        return False
    if not _masks(log, writer):
        return True
    masked = [each for each in log.values_read(writer) if not _is_mask(log, each)]
    return any(log.writers[each] >= 0 and keys[log.writers[each]] in cycle for each in masked)


def _only_keeps_books(log: Log, op: int, cycle: set[int], keys: Keys) -> bool:
    """Return whether an operation leaves what comes round the cycle unscaled."""
    form = log.form(op)
    if form.name != "add":
        return passes_on(log, op)
    returning = [_comes_round(log, value, cycle, keys) for value in log.values_read(op)]
    is_scaled = dict(form.scalars).get("alpha", 1) != 1
    return not (returning[1:] == [True] and (returning[0] or is_scaled))


def cut_into_rounds(log: Log, core: Ops) -> list[list[int]]:
    """Return the rounds of the outermost loop among a recurrence's operations.

    Every round begins with one key. An inner loop may begin with the same, so the first cuts are
    then thinned by each sign of an outer loop.
    """
    rounds = _cut_at(log, core, _header(log, core))
    if len({log.site(op) for op in core}) == 1:
        # In TorchScript, the operations before the loop share its keys, so any may begin a round.
        cuts = [_cut_at(log, core, key) for key in dict.fromkeys(log.keys[op] for op in core)]
        steady = [(cut, step) for cut in cuts if (step := steady_step(log, cut)) and step.ports]
        if steady:
            return min(steady, key=lambda pair: sum(pair[1].lags.values()))[0]
    for regroup in (_by_outer_call, _by_rare_key, _from_the_top, _by_constants):
        rounds = regroup(log, rounds)
    return rounds


def _cut_at(log: Log, core: Ops, header: int) -> list[list[int]]:
    starts = [k for k, op in enumerate(core) if log.keys[op] == header]
    return [list(core[a:b]) for a, b in pairwise([*starts, len(core)])]


def _from_the_top(log: Log, rounds: list[list[int]]) -> list[list[int]]:
    """Return rounds that begin where the loop's body does, if its first pass used other operators.

    A layer does so for a start that is expanded, or that has one position where later have more.
    """
    if len(rounds) < tol.FEWEST_ROUNDS:
        return rounds
    keys, sites = {log.keys[op] for op in rounds[1]}, {log.site(op) for op in rounds[1]}
    start = first = rounds[0][0]
    while start and log.site(start - 1) in sites and log.keys[start - 1] not in keys:
        start -= 1
    top = log.site(start)
    if top == log.site(first):
        return rounds
    shifted = [list(range(start, first))]
    for ops in rounds:
        cut = next((k for k, op in enumerate(ops) if log.site(op) == top), len(ops))
        shifted[-1] += ops[:cut]
        if cut < len(ops):
            shifted.append(ops[cut:])
    return shifted


def joined(rounds: Sequence[list[int]], starts: Sequence[int]) -> list[list[int]]:
    """Return longer rounds, each of which begins with one of the rounds at `starts`."""
    bounds = pairwise([*starts, len(rounds)])
    return [[op for ops in rounds[a:b] for op in ops] for a, b in bounds if a < b]


def _header(log: Log, core: Ops) -> int:
    """Return the first key that recurs over much of the loop, and not only in a warm-up."""
    last = {log.keys[op]: k for k, op in enumerate(core)}
    for k, op in enumerate(core):
        if last[log.keys[op]] - k >= tol.HEADER_SPAN * len(core):
            return log.keys[op]
    return log.keys[core[0]]


def _by_outer_call(log: Log, rounds: list[list[int]]) -> list[list[int]]:
    """Return rounds cut only where the outermost function comes round, unless that is at each."""
    calls, call_of = log.calls, log.call_of
    # Between two rounds of one loop, the function that loops stays the same call.
    holders = [calls.common(call_of[a[0]], call_of[b[0]]) for a, b in pairwise(rounds)]
    if len(set(holders)) < 2:
        return rounds
    outermost = min(holders)
    if len({calls.code(holder) for holder in holders}) == 1 and holders.count(outermost) == 1:
        return rounds  # A function that calls itself.
    return joined(rounds, [0] + [k + 1 for k, call in enumerate(holders) if call == outermost])


def _by_rare_key(log: Log, rounds: list[list[int]]) -> list[list[int]]:
    """Return rounds that each hold the rarest recurring key once, if it comes at a steady pace."""
    keys = [{log.keys[op] for op in ops} for ops in rounds]
    counts = Counter(key for present in keys for key in sorted(present))
    rare = [key for key, count in counts.items() if 2 <= count <= len(rounds) / 2 + 0.5]
    for key in sorted(rare, key=lambda key: counts[key]):
        at = [k for k, present in enumerate(keys) if key in present]
        gaps = [b - a for a, b in pairwise(at)]
        if max(at[0], len(rounds) - 1 - at[-1]) > 2 * max(gaps) or max(gaps) == 1:
            continue  # It belongs to a stretch of the loop, such as a warm-up.
        if len(set(gaps)) == 1 and at[0] < gaps[0]:
            return joined(rounds, range(0, len(rounds), gaps[0]))
        return joined(rounds, [0] + [k + 1 for k in at])
    return rounds


def _by_constants(log: Log, rounds: list[list[int]]) -> list[list[int]]:
    """Return one round for each run of steady ones, if the runs differ only in what they read."""
    starts, end = [], len(rounds)
    forms = [log.forms[op] for op in rounds[-1]]
    while end >= 2 and [log.forms[op] for op in rounds[end - 1]] == forms:
        start = steady_start(log, rounds[:end])
        if start > end - 2:
            return rounds
        starts.append(start)
        end = start
    return joined(rounds, starts[::-1]) if end == 0 and len(starts) > 1 else rounds


def next_round(log: Log, like: Ops, candidates: Ops) -> list[int] | None:
    """Return the first of `candidates` that repeat the round `like`, wherever in the code they are.

    That finds a last step which is written out after its loop, usually to attach a gradient.
    """
    wanted = [_identity(log, op) for op in like]
    matched: list[int] = []
    for op in candidates[: tol.PEELED_REACH * (len(like) + 1)]:
        if _identity(log, op) == wanted[len(matched)]:
            matched.append(op)
            if len(matched) == len(like):
                return matched
    return None


def _identity(log: Log, op: int) -> tuple[int, list[int]]:
    """Return an operation's form, and the weights that it reads."""
    return log.forms[op], [value for value in log.values_read(op) if log.held.get(value)]
