"""Giving each solve the weights that its own pass had.

A model may clip its weights in train mode, or merge an adapter into them in eval mode. Most never
change one, and then nothing is copied or compared here but once after each pass.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Protocol

from torch import Tensor, nn


class Given(Protocol):
    """The parameters' values as the user gave them."""

    def moved_parameters(self) -> list[tuple[Tensor, Tensor]]: ...

    def restore_parameters(self, instead: Mapping[int, Tensor]) -> None: ...


class Weights:
    """The values of the parameters as one pass left them."""

    def __init__(self, keeper: "WeightKeeper") -> None:
        self._keeper = keeper
        self.moved: dict[int, Tensor] | None = None
        """Those that differ from the given ones, by their ids, once the pass has ended."""

    def restore(self) -> None:
        """Give the parameters these values again."""
        if self.moved is not None and self._keeper.has_seen_a_move:
            self._keeper.given.restore_parameters(self.moved)


class WeightKeeper:
    """Notes the `Weights` of each pass of a model."""

    def __init__(self, given: Given) -> None:
        self.given = given
        self.has_seen_a_move = False
        self.latest: Weights | None = None

    @contextmanager
    def following_a_pass(self) -> Iterator[None]:
        """Take the block for a pass, whose weights are the `latest` from now on."""
        weights = self.latest = Weights(self)
        yield
        moved = self.given.moved_parameters()
        weights.moved = {id(parameter): parameter.detach().clone() for parameter, _ in moved}
        self.has_seen_a_move |= bool(moved)


_keepers: dict[int, list[WeightKeeper]] = {}
"""The keepers of each model that is being audited, by its id. The last is at work."""


@contextmanager
def keeping_weights(root: nn.Module, given: Given) -> Iterator[None]:
    """Have the weights of a model's passes kept in the block."""
    keepers = _keepers.setdefault(id(root), [])
    keepers.append(WeightKeeper(given))
    try:
        yield
    finally:
        keepers.pop()
        if not keepers:
            del _keepers[id(root)]


def keeper_of(root: nn.Module) -> WeightKeeper | None:
    """Return what keeps the weights of a model's passes, if it is being audited."""
    keepers = _keepers.get(id(root))
    return keepers[-1] if keepers else None
