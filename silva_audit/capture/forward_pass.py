"""One run of the model, with the solves that were found in it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from ..errors import AuditError
from ..report.loops import ConsideredLoop
from ..runtime.call import Call
from ..runtime.snapshot import Bindings
from .dataflow.early_ends import EarlyEnds
from .dataflow.rewrites import Rewrites
from .dataflow.steering import Overwrite, Spared
from .equilibrium import Equilibrium, Key
from .tail import Shortcut


class Writing(NamedTuple):
    """The tensors of a loop to overwrite, with what, and what they hold in the pass as it ran."""

    overwrites: Sequence[Overwrite]
    state: Tensor
    own: Tensor
    from_previous: bool


@dataclass(frozen=True)
class ForwardPass:
    """One run of the model on `call`, and its equilibria in solve order."""

    call: Call
    equilibria: Sequence[Equilibrium]
    output: Any
    error: AuditError | None
    """Why the pass ended early. The solves up to that moment are still there."""
    loops: Sequence[ConsideredLoop]
    overwrites: Mapping[Key, Sequence[Overwrite]]
    ending: Bindings | None = None
    """How a pass that autograd recorded left the model, which its backward hooks rely on."""
    early_ends: Mapping[str, EarlyEnds] = field(default_factory=dict)
    """How to end each loop whose step changes after fewer rounds, by its place."""
    transitions_ignore_mode: bool = False
    """Whether it is known that each solve would have the same f in the other mode."""
    solvers_ignore_mode: bool = False
    """Whether, given the same f, each would also take the same steps."""
    asked_about_gradients: bool = False
    """Whether it might have gone otherwise with gradients on."""
    may_add_a_loop: bool = False
    """Whether the user's code might run a further loop in the other mode."""
    spared_by: Callable[[Sequence[Overwrite]], Spared | None] | None = None
    """Returns what a pass with some of the `overwrites` need not compute."""
    rewrites: Rewrites | None = None
    """Tells what the rounds of its hand-written loops go on changing in the model."""
    redraws: Mapping[Key, Callable[[], bool]] = field(default_factory=dict)
    """For each hand-written loop that may draw, the trial of whether late draws move its state."""
    tosses_a_coin: bool = False
    """Whether it might have run other code under another seed."""
    shortcuts: dict[tuple[Key, bool], Shortcut] = field(default_factory=dict)
    """What `Runner.steered_output` has recorded of this pass, to spare it further ones."""
    shared: dict[object, Any] = field(default_factory=dict)
    """What a measurement keeps for all the points of this pass."""
    skipped_results: dict[Key, Any] = field(default_factory=dict)
    """The `Steering.results` that its steered passes share."""

    def checked(self) -> "ForwardPass":
        """Return this pass, or raise its error."""
        if self.error:
            raise self.error
        return self

    def writing(self, equilibrium: Equilibrium, state: Tensor, previous: Tensor | None) -> Writing:
        """Return how to make a solve end on `state`, which comes one step after `previous`."""
        overwrites, own = self.overwrites.get(equilibrium.key, ()), equilibrium.z
        from_previous = previous is not None and _can_redo_last_round(equilibrium, overwrites)
        if previous is not None and from_previous and equilibrium.trace.last_call:
            overwrites = [each for each in overwrites if each.is_read]
            state, own = previous, equilibrium.trace.last_call[0]
        return Writing(overwrites, state, own, from_previous)

    def counterpart(self, equilibrium: Equilibrium, other: "ForwardPass") -> Equilibrium | None:
        """Return the solve of this pass that stands for an equilibrium of the `other` pass.

        A loop goes by its place, since train mode may give it another f and so another name.
        """

        def alike(equilibria: Sequence[Equilibrium]) -> list[Equilibrium]:
            if equilibrium.place:
                return [each for each in equilibria if each.place == equilibrium.place]
            return [each for each in equilibria if each.name == equilibrium.name]

        twins, position = alike(self.equilibria), alike(other.equilibria).index(equilibrium)
        if position < len(twins):
            return twins[position]
        if len(self.equilibria) == len(other.equilibria):
            return self.equilibria[other.equilibria.index(equilibrium)]
        return None

    def solves_beyond(self, other: "ForwardPass") -> list[Equilibrium]:
        """Return the solves of this pass that stand for none of the `other` pass."""
        twins = {self.counterpart(each, other) for each in other.equilibria}
        return [each for each in self.equilibria if each not in twins]


def _can_redo_last_round(equilibrium: Equilibrium, overwrites: Sequence[Overwrite]) -> bool:
    """Return whether a loop's last round can be handed a whole state, and will then be the last."""
    call, parts = equilibrium.loop_call, {each.part for each in overwrites if each.is_read}
    has_all_parts = len(parts) == len(equilibrium.packing.shapes)
    return call is not None and not call.has_stop_test and has_all_parts
