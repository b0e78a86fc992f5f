"""A recorded round as a transition f on one packed state."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

import torch
from torch import Tensor

from silva_networks.packing import Packing, as_real

from . import tolerances as tol
from .compare import size
from .geometry import Placed, geometry_of, laid_out
from .laws import fitted_alpha, is_damped
from .operators import operator_of
from .program import Instruction, Slot, Values, last_uses, run
from .state import Carried
from .step import Source

History = Mapping[Slot, Tensor]
"""What a round is handed: each carried value, for each number of rounds back."""


@dataclass(frozen=True)
class Replay:
    """Maps a state to the next, or with `alpha` below 1 to f of it."""

    instructions: list[Instruction]
    carried: Mapping[Source, Carried]
    slots: Sequence[Slot]
    """The parts of the state."""
    held: History
    """What the recorded round was handed. It stands in for all that is not state."""
    memory: Mapping[Source, Tensor] = field(default_factory=dict)
    """The model's buffers that a round reads and updates."""
    frozen: Mapping[Slot, Tensor] = field(default_factory=dict)
    """Masks of the entries that are only ever copied along, such as boundary values."""
    alpha: float = 1.0
    undamped: Mapping[Source, Source] = field(default_factory=dict)
    """Where in the round f's result is, for each part of a damped state."""

    def packing(self) -> Packing:
        """Return the packing of the state's parts."""
        return Packing(self.parts_of(self.held))

    def parts_of(self, history: History) -> list[Tensor]:
        """Return the parts of the state among all that is carried."""
        return [history[slot] for slot in self.slots]

    def __call__(self, parts: Sequence[Tensor]) -> list[Tensor]:
        """Return f of a state, and update the model's buffers as the round did."""
        values = self.values(parts)
        for source, buffer in self.memory.items():
            buffer.detach().copy_(self._made(values, source).detach())
        return self.following(values, self.undamped)

    def values(self, parts: Sequence[Tensor], every: bool = False) -> Values:
        """Return what the round that starts from a state hands on and f gives, or `every` value."""
        handed = dict(self.held) | {(source, 1): t.clone() for source, t in self.memory.items()}
        for slot, part in zip(self.slots, parts, strict=True):
            mask = self.frozen.get(slot)
            handed[slot] = part if mask is None else torch.where(mask, self.held[slot], part)
        placed = {}
        for slot, tensor in handed.items():
            geometry, offset, _ = self.carried[slot[0]]
            lies_so = geometry_of(tensor) == geometry or geometry.stride is None
            placed[slot] = Placed(tensor if lies_so else laid_out(tensor, geometry), offset)
        return run(self.instructions, placed, {} if every else self._last_uses)

    @cached_property
    def _last_uses(self) -> dict[int, list[Slot]]:
        return last_uses(self.instructions, {*self.carried, *self.undamped.values()})

    def following(self, values: Values, instead: Mapping[Source, Source] = {}) -> list[Tensor]:
        """Return the state after a round, with some of its values read from others `instead`."""
        return [
            self._made(values, source, instead.get(source))
            if lag == 1
            else self._made(values, source, lag=lag - 1)
            for source, lag in self.slots
        ]

    def _made(
        self, values: Values, source: Source, instead: Source | None = None, lag: int = 0
    ) -> Tensor:
        geometry, offset, _ = self.carried[source]
        return values[instead or source, lag].view(geometry, offset)

    def without_copies(self) -> "Replay":
        """Return the replay with the entries that it only copies along taken as constants.

        Each would add an eigenvalue of exactly 1, which is no part of the iteration.
        """
        masks = [torch.ones_like(part, dtype=torch.bool) for part in self.parts_of(self.held)]
        for parts in (self.parts_of(self.held), *self._pushed_states()):
            following = self.following(self.values(parts))
            masks = [mask & (a == b) for mask, a, b in zip(masks, parts, following, strict=True)]
            if not any(mask.any() for mask in masks):
                return self
        moving = {slot: m for slot, m in zip(self.slots, masks, strict=True) if not m.all()}
        if not moving:
            return self
        frozen = {slot: mask for slot, mask in moving.items() if mask.any()}
        return replace(self, slots=list(moving), frozen=frozen)

    def with_damping(self) -> "Replay":
        """Return the replay with alpha inferred, if each part's last step is z + alpha (y - z)."""
        if self.frozen or any(lag > 1 for _, lag in self.slots):
            return self
        states = self._pushed_states()
        # The second round only serves to confirm a damping, and most loops have none.
        round_from = cache(lambda k: self.values(states[k], every=True))
        undamped: dict[Source, Source] = {}
        alphas = set()
        for k, (source, _) in enumerate(self.slots):
            for candidate, alpha in self._dampings(
                source, [parts[k] for parts in states], round_from
            ):
                undamped[source] = candidate
                alphas.add(alpha)
                break
        if len(undamped) < len(self.slots) or len(alphas) != 1:
            return self
        return replace(self, alpha=alphas.pop(), undamped=undamped)

    def _dampings(
        self, source: Source, starts: list[Tensor], round_from: Callable[[int], Values]
    ) -> Iterator[tuple[Source, float]]:
        """Yield each y of the round and alpha != 1 for which the source is z + alpha (y - z)."""

        def step(k: int, candidate: Source) -> tuple[Tensor, Tensor, Tensor]:
            fz, following = (self._made(round_from(k), source, each) for each in (candidate, None))
            return as_real(starts[k]), as_real(fz), as_real(following)

        made = round_from(0)[source, 0]
        for (candidate, lag), value in round_from(0).items():
            alike = geometry_of(value.tensor).covers(geometry_of(made.tensor))
            if lag or not alike or value.tensor.dtype != made.tensor.dtype or value.offset:
                continue
            alpha = fitted_alpha(*step(0, candidate))
            if alpha and abs(alpha - 1) > tol.LAW_GAP and is_damped(*step(1, candidate), alpha):
                yield candidate, alpha

    def divides_by_vanishing(self, parts: Sequence[Tensor]) -> bool:
        """Return whether some divisor is far smaller at this state than in the recorded round."""
        early, late = (self.values(each, every=True) for each in (self.parts_of(self.held), parts))
        for instruction in self.instructions:
            divisor = _DIVISORS.get(operator_of(instruction.func).name)
            if divisor is not None and divisor < len(instruction.arguments):
                fetch = instruction.arguments[divisor].fetch
                if size(as_real(fetch(late))) < tol.VANISHING_DIVISOR * size(as_real(fetch(early))):
                    return True
        return False

    def _pushed_states(self) -> list[list[Tensor]]:
        """Return two states near the recorded one, in general position."""
        generator = torch.Generator().manual_seed(0)

        def pushed(part: Tensor) -> Tensor:
            scale = size(as_real(part)) / max(part.numel(), 1) ** 0.5 or 1.0
            noise = torch.rand(part.shape, generator=generator, device="cpu") / 4 + 0.05
            return part + (scale * noise).to(part)

        return [[pushed(part) for part in self.parts_of(self.held)] for _ in range(2)]


_DIVISORS = {
    "div": 1,
    "reciprocal": 0,
    "_linalg_solve_ex": 0,
    "linalg_inv_ex": 0,
    "linalg_lstsq": 0,
}
"""Which tensor argument each operator divides by."""
