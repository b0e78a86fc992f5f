"""The SILVA transition, f(z) = Phi(S + sum of branch(chi(z))), with its input already bound."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from torch import Tensor

Map = Callable[[Tensor], Tensor]
Role = Literal["S", "chi", "B", "H", "L", "G", "I", "Phi"]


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
    """A layer's transition for one input: everything that does not depend on z is done.

    `stimulus` is the value of `encoder`. `activation` is chi, if there is one, and the `outer`
    terms make up Phi in the order that they apply.
    """

    encoder: Term
    stimulus: Tensor
    activation: Term | None
    branches: Sequence[Term]
    outer: Sequence[Term]

    def __call__(self, z: Tensor) -> Tensor:
        y = self.activation.call(z) if self.activation else z
        total = self.stimulus
        for branch in self.branches:
            value = branch.call(y)
            if value.shape != z.shape and not _broadcasts(value, z):
                raise _shape_error(branch, value, z)
            total = total + value
        last_fit = None
        for stage in self.outer:
            culprit = stage if last_fit is None else last_fit
            total = stage.call(total)
            last_fit = None if total.shape == z.shape else culprit
        if total.shape != z.shape:
            raise _shape_error(last_fit or self.encoder, total, z)
        return total

    @property
    def terms(self) -> list[Term]:
        """Every part, from the stimulus to the outer map."""
        activation = [self.activation] if self.activation else []
        return [self.encoder, *activation, *self.branches, *self.outer]

    def holding(self, held: Term) -> "Field":
        """The same map with one branch left out of its derivative."""
        constant = replace(held, call=lambda y: held.call(y).detach())
        return replace(self, branches=[constant if b is held else b for b in self.branches])


def _broadcasts(value: Tensor, z: Tensor) -> bool:
    sizes = zip(reversed(value.shape), reversed(z.shape), strict=False)
    return value.ndim <= z.ndim and all(own in (1, wanted) for own, wanted in sizes)


def _shape_error(term: Term, value: Tensor, z: Tensor) -> ValueError:
    return ValueError(
        f"{term.path} returned shape {tuple(value.shape)} for a state of shape {tuple(z.shape)}; "
        "a transition must keep the state's shape"
    )
