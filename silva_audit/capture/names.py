"""Giving each point of a pass a name of its own."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ..report.loops import ConsideredLoop
from .equilibrium import Equilibrium


def uniquely_named(equilibria: Sequence[Equilibrium]) -> list[Equilibrium]:
    """Return the equilibria with "#2", "#3" and so on after the names that repeat."""
    seen: Counter[str] = Counter()
    named = []
    for equilibrium in equilibria:
        seen[equilibrium.name] += 1
        if seen[equilibrium.name] > 1:
            equilibrium = replace(equilibrium, name=f"{equilibrium.name}#{seen[equilibrium.name]}")
        named.append(equilibrium)
    return named


def with_point_names(
    loops: Sequence[ConsideredLoop], equilibria: Sequence[Equilibrium]
) -> list[ConsideredLoop]:
    """Return the loops with the names that their points have once no two share one."""
    unclaimed, named = list(equilibria), []
    for loop in loops:
        for each in unclaimed if loop.point else ():
            if each.name.partition("#")[0] == loop.point and each.place in ("", loop.place):
                loop = loop.model_copy(update={"point": each.name})
                unclaimed.remove(each)
                break
        named.append(loop)
    return named
