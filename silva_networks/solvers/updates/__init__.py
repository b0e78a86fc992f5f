"""Update rules: each turns the current iterate into the next. `iterate` owns the loop."""

import inspect

from .anderson import Anderson
from .base import Update
from .broyden import Broyden
from .picard import Picard
from .pooled import Pooled

__all__ = ["UPDATES", "Anderson", "Broyden", "Picard", "Pooled", "Update", "update_rule"]

UPDATES: dict[str, type[Update]] = {rule.name: rule for rule in (Picard, Anderson, Broyden, Pooled)}
"""The built-in rules, by name."""


def update_rule(solver: str | type[Update]) -> type[Update]:
    """Return the class that `solver` stands for: a built-in rule's name, or a subclass of `Update`.

    Raises:
        ValueError: For anything else, a subclass that lacks `step` included.
    """
    if isinstance(solver, str) and solver in UPDATES:
        return UPDATES[solver]
    if isinstance(solver, type) and issubclass(solver, Update) and not inspect.isabstract(solver):
        return solver
    raise ValueError(
        f"solver must be one of {', '.join(UPDATES)}, or a subclass of Update that defines step, "
        f"not {solver!r}"
    )
