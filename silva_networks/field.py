"""The SILVA transition for one input, kept as named terms so that an audit can inspect each.

f(z) = Phi(S + sum of branch(chi(z))), as in Silva (2026).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from torch import Tensor

from .rowwise import Rowwise

Map = Callable[[Tensor], Tensor]
Role = Literal["S", "chi", "B", "H", "L", "G", "I", "Phi"]
"""A term's place in the transition.

S is the stimulus, chi the activation of the state and Phi the outer map. The branches are B (the
state network), H (self), L (local), G (global) and I (any other interaction).
"""


@dataclass(frozen=True)
class Term:
    """One named part of a transition.

    `path` is its attribute path within the layer, and `sources` are the modules or functions that
    `call` applies, in order. An audit reads them to name the part and to bound it.
    """

    role: Role
    path: str
    sources: tuple[Any, ...]
    call: Map


@dataclass(frozen=True)
class Field:
    """A layer's transition for one input, with all that does not depend on z already computed.

    `stimulus` is the value of `encoder`. `activation` is chi, if there is one, and the `outer`
    terms make up Phi in the order that they apply.
    """

    encoder: Term
    stimulus: Tensor
    activation: Term | None
    branches: Sequence[Term]
    outer: Sequence[Term]

    def __call__(self, z: Tensor) -> Tensor:
        """Return f(z), of the shape of `z`. A term that changes the shape raises ValueError."""
        y = self.activation.call(z) if self.activation else z
        total = self.stimulus
        for branch in self.branches:
            value = branch.call(y)
            if value.shape != z.shape and not _broadcasts(value, z):
                raise _shape_error(branch, value, z)
            total = total + value
        # One stage may change the shape and a later one restore it, so only the end is checked.
        # The stage to blame is the first after the last that had the right shape.
        culprit = None
        for stage in self.outer:
            total = stage.call(total)
            if total.shape == z.shape:
                culprit = None
            elif culprit is None:
                culprit = stage
        if total.shape != z.shape:
            raise _shape_error(culprit or self.encoder, total, z)
        return total

    @property
    def terms(self) -> list[Term]:
        """Return every term in order, from the stimulus to the outer map."""
        activation = [self.activation] if self.activation else []
        return [self.encoder, *activation, *self.branches, *self.outer]

    def holding(self, held: Term) -> "Field":
        """Return a field with the same values, whose Jacobian leaves out the branch `held`."""
        constant = replace(held, call=lambda y: held.call(y).detach())
        branches = [constant if branch is held else branch for branch in self.branches]
        return replace(self, branches=branches)


class RowwiseField(Field, Rowwise):
    """A field whose terms treat each row by itself, and read nothing but the state."""

    def on_rows(self, rows: Tensor) -> Map:
        return replace(self, stimulus=self.stimulus.index_select(0, rows))


class Chain(tuple[Map, ...]):
    """The map that applies these calls in order."""

    def __call__(self, z: Tensor) -> Tensor:
        for call in self:
            z = call(z)
        return z


def chained(calls: Sequence[Map]) -> Map:
    """Return the map that applies `calls` in order."""
    return calls[0] if len(calls) == 1 else Chain(calls)


def _broadcasts(value: Tensor, z: Tensor) -> bool:
    """Return whether `value` can be added to `z` without changing the shape of `z`."""
    sizes = zip(reversed(value.shape), reversed(z.shape), strict=False)
    return value.ndim <= z.ndim and all(own in (1, wanted) for own, wanted in sizes)


def _shape_error(term: Term, value: Tensor, z: Tensor) -> ValueError:
    return ValueError(
        f"{term.path} returned shape {tuple(value.shape)} for a state of shape {tuple(z.shape)}; "
        "a transition must keep the state's shape"
    )
