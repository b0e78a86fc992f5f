"""Telling a loop that repeats one step from a loop that walks over something."""

import dis
import types
from functools import cache
from itertools import takewhile


@cache
def repeats_blindly(code: types.CodeType, offset: int) -> bool:
    """Whether the innermost loop around an instruction is a `while`, or only counts its rounds."""
    instructions = list(dis.get_instructions(code))
    spans = [
        (jump.argval, jump.offset)
        for jump in instructions
        if "JUMP_BACKWARD" in jump.opname and jump.argval <= offset <= jump.offset
    ]
    if not spans:
        return False
    start, end = max(spans)
    body = [i for i in instructions if start <= i.offset <= end and i.opname != "EXTENDED_ARG"]
    if body[0].opname != "FOR_ITER":
        return True
    targets = takewhile(lambda i: i.opname.startswith(("STORE", "UNPACK")), body[1:])
    variables = {name for target in targets for name in _names(target)[:1]}
    read = {
        name
        for at, load in enumerate(body)
        if "LOAD" in load.opname and not _is_compared(body[at + 1 : at + 3])
        for name in _names(load)[load.opname[0] == "S" :]
    }
    return variables.isdisjoint(read)


def _is_compared(following: list[dis.Instruction]) -> bool:
    """Whether a value that was just loaded is only tested, as a step count is in `if k > 9`."""
    operation = next((i for i in following if not i.opname.startswith("LOAD")), None)
    return operation is not None and operation.opname == "COMPARE_OP"


def _names(instruction: dis.Instruction) -> tuple[object, ...]:
    """Python 3.13 joins two loads, or a store and a load, into one instruction."""
    value = instruction.argval
    return value if isinstance(value, tuple) else (value,)
