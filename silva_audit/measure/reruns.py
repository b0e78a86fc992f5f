"""Further forward passes on one batch, each made once and shared by its points."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from ..capture.equilibrium import Equilibrium
from ..capture.forward_pass import ForwardPass
from ..capture.runner import Runner
from ..runtime.autocast import with_inner_autocast
from ..runtime.call import Call
from . import tolerances as tol
from .blame import relative_gap
from .chains import Chain
from .measurement import Unmeasurable
from .other_mates import calls_with_other_mates
from .tape import Tape


@dataclass(frozen=True)
class Reruns:
    """The eval pass that is being measured, and its variations."""

    runner: Runner
    original: ForwardPass
    rows: int | None
    """The number of rows, if row i of the inputs is sample i at every point, and else `None`."""
    memory_mib: int
    _with_other_mates: dict[tuple[int, bool], ForwardPass | None] = field(default_factory=dict)

    def with_other_mates(self, count: int, keep_size: bool = False) -> ForwardPass | None:
        """Return a pass with the later half of its `count` samples replaced, if they can be.

        With `keep_size` it has no further sample, and so the same random draws.
        """
        if (count, keep_size) not in self._with_other_mates:
            call, forward_pass = self.original.call, None
            for other in calls_with_other_mates(call, count, self.runner.subject.graph_ids(call)):
                if not keep_size or other.rows == call.rows:
                    forward_pass = self.runner.capture(other)
                    if self._solves_alike(forward_pass):
                        break
            self._with_other_mates[count, keep_size] = forward_pass
        return self._with_other_mates[count, keep_size]

    def _solves_alike(self, other: ForwardPass) -> bool:
        """Return whether a pass ran to its end, and has every solve of the original."""
        twins = (other.counterpart(each, self.original) for each in self.original.equilibria)
        return other.error is None and all(twins)

    @contextmanager
    def returning_to(self, equilibrium: Equilibrium) -> Iterator[None]:
        """Let the block run the model on other inputs, and then go on at one of this pass's solves.

        If the model keeps some point's inputs where no binding reaches, this pass is made again.
        """
        before = self._original_images
        try:
            yield
        finally:
            if not all(map(_is_unchanged, before, map(_image, self.original.equilibria))):
                self.runner.run_plainly(self.original.call, nullcontext())
            equilibrium.bindings.restore()

    @cached_property
    def _original_images(self) -> list[Tensor | None]:
        return [_image(each) for each in self.original.equilibria]

    @cached_property
    def chain(self) -> Chain:
        """Shares the passes in which the solves of a long chain end on other states."""
        return Chain(self.runner, self.original, self.rows)

    @cached_property
    def with_another_seed(self) -> ForwardPass:
        """A pass that draws other random numbers."""
        return replace(self.runner, seed=self.runner.seed ^ 1).capture(self.original.call)

    @cached_property
    def with_own_autocast(self) -> ForwardPass:
        """A pass in which the model may turn its own autocast on."""
        with with_inner_autocast():
            return self.runner.capture(self.original.call)

    @cached_property
    def in_train_mode(self) -> ForwardPass:
        """A pass in train mode. It may have failed after the solves, for want of labels."""
        return self._train_pass(self.runner, self.original.call)

    @cached_property
    def with_other_tosses(self) -> list[ForwardPass]:
        """Small passes in train mode with other seeds, if that might choose what it runs."""
        if not self.in_train_mode.tosses_a_coin:
            return []
        call = self.original.call
        if self.rows is not None and self.rows > 2:
            call = call.take(torch.arange(2, device="cpu"))
        seeds = (self.runner.seed ^ toss for toss in range(1, tol.COIN_TOSSES + 1))
        return [self._train_pass(replace(self.runner, seed=seed), call) for seed in seeds]

    def _train_pass(self, runner: Runner, call: Call) -> ForwardPass:
        """Return a pass in train mode, with gradients if it asks about them and they fit."""
        if self.rows == 1:  # BatchNorm refuses to train on one row.
            call = call.take(torch.zeros(2, dtype=torch.int64, device="cpu"))
        capture = partial(
            runner.capture, call, train=True, seeks_new_loops=self.original.may_add_a_loop
        )
        plain = capture()
        if not plain.asked_about_gradients or not self._can_unroll:
            return plain
        with_gradients = capture(grad=True)
        return plain if with_gradients.error and not plain.error else with_gradients

    @cached_property
    def only_in_training(self) -> list[Equilibrium]:
        """The solves of `in_train_mode` that eval mode lacks.

        A loop without weights is left out, as it is more likely a routine such as an augmentation.
        """
        solves = self.in_train_mode.solves_beyond(self.original)
        return [each for each in solves if each.has_derived_weights or not each.place]

    @cached_property
    def untried_loops(self) -> list[str]:
        """The places of the loops that may be solves `only_in_training`, and are not among them."""
        known = {loop.place for loop in self.original.loops}
        known |= {each.place for each in self.only_in_training}
        left_out = {each.place for each in self.in_train_mode.solves_beyond(self.original)}
        return [
            loop.place
            for loop in self.in_train_mode.loops
            if loop.place not in known and (loop.outcome == "undecided" or loop.place in left_out)
        ]

    @cached_property
    def with_autograd(self) -> tuple[ForwardPass, Tape]:
        """A pass in train mode that autograd has recorded, and what it used."""
        if not self._can_unroll:
            needed = self._unrolled_mib
            raise Unmeasurable(f"unrolling needs about {needed:.0f} MiB; raise memory-mib")
        equilibria = self.original.equilibria
        tape = Tape({shape for equilibrium in equilibria for shape in equilibrium.packing.shapes})
        return self.runner.capture(self.original.call, train=True, tape=tape), tape

    def in_training(self, equilibrium: Equilibrium, train_pass: ForwardPass) -> Equilibrium:
        """Return a solve as a pass in train mode ran it, ready for use, or raise `Unmeasurable`."""
        twin = train_pass.counterpart(equilibrium, self.original)
        if twin is None and train_pass.error:
            raise Unmeasurable(f"in train mode, before this solve, {train_pass.error}")
        if twin is None:
            raise Unmeasurable(
                "in train mode this solve is skipped, or its step changes from round to round; "
                "name its transition with silva_audit.mark(f, z0, z)"
            )
        twin.bindings.restore()
        return twin

    @property
    def _can_unroll(self) -> bool:
        return self._unrolled_mib <= tol.UNROLLED_MEMORY_FACTOR * self.memory_mib

    @property
    def _unrolled_mib(self) -> float:
        needed = 0
        for equilibrium in self.original.equilibria:
            if equilibrium.solver.backward in (None, "unrolled"):
                iterations = equilibrium.solver.iterations or tol.UNROLLED_ITERATIONS
                needed += tol.UNROLLED_COPIES * equilibrium.z.nbytes * iterations
        return needed / 2**20


def _image(equilibrium: Equilibrium) -> Tensor | None:
    """Return f at the state that a solve ended on, or `None` if f raises."""
    equilibrium.bindings.restore()
    try:
        return equilibrium.f(equilibrium.z)
    except Exception:  # It is the user's code, whose inputs may no longer fit the state.
        return None


def _is_unchanged(before: Tensor | None, after: Tensor | None) -> bool:
    if before is None or after is None:
        return False
    return relative_gap(before, after) <= tol.REPEAT_NOISE
