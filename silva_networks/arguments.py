"""Checks on constructor arguments, each with a message that names the argument."""

from collections.abc import Collection


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def check_at_least(least: int, **values: int) -> None:
    for name, value in values.items():
        if value < least:
            raise ValueError(f"{name} must be at least {least}, not {value}")


def head_width(dim: int, heads: int) -> int:
    """dim / heads, which must be a whole number."""
    check_at_least(1, heads=heads)
    if dim % heads:
        raise ValueError(f"the number of heads, {heads}, must divide the width, {dim}")
    return dim // heads
