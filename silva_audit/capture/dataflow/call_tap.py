"""Capturing a loop as the calls of the user's own f, in a second pass."""

import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from silva_networks.field import Map
from silva_networks.packing import Packing, as_real, is_inexact

from ...runtime.snapshot import Bindings, same_values
from ..recorder import Recorder
from ..trace import Trace
from . import tolerances as tol
from .callees import Candidate, Leave, arguments, callable_of
from .compare import size
from .laws import fitted_alpha, is_damped, is_in_span, rounding
from .recording import Recording, View

Parts = dict[int, Tensor]
"""The floating-point tensors among a call's arguments or results, by their places as leaves."""


class _Call(NamedTuple):
    """One call, with copies of what may be its state."""

    function: Callable[..., Any]
    leaves: list[Any]
    structure: Any
    given: Parts
    given_views: dict[int, View | None]
    returned: Parts


@dataclass(frozen=True)
class Pairing:
    """Where a callable takes the state's parts and where it returns them, among their leaves."""

    places: dict[int, int]
    packing: Packing

    def state(self, given: Parts) -> Tensor:
        """Return the packed state among a call's arguments."""
        return self.packing.pack([given[place] for place in self.places])

    def image(self, returned: Parts) -> Tensor:
        """Return the packed state among a call's results."""
        return self.packing.pack([returned[place] for place in self.places.values()])


def parts_of(value: Any) -> Parts:
    """Return the tensors in a nest that could be parts of a state."""
    return {
        place: leaf
        for place, leaf in enumerate(tree_leaves(value))
        if isinstance(leaf, Tensor)
        and is_inexact(leaf)
        and leaf.numel()
        and not torch._C._functorch.is_functorch_wrapped_tensor(leaf)
    }


class CallTap:
    """Follows one candidate's calls for as long as each next argument obeys a solver's law."""

    def __init__(
        self,
        candidate: Candidate,
        recorder: Recorder,
        recording: Recording,
        binding: range,
        is_state: Callable[[int], bool],
        is_needed: Callable[[int], bool],
    ) -> None:
        """A call that breaks the law among the operations `binding` rules the candidate out.

        The two tests say of a value whether the loop's step reads it, and the outputs need it.
        """
        self.candidate, self._recorder, self._recording = candidate, recorder, recording
        self._binding, self._is_state, self._is_needed = binding, is_state, is_needed
        self.is_ruled_out = False
        self._begin()

    def _begin(self) -> None:
        self._first: _Call | None = None
        self._previous: _Call | None = None
        self._residuals: list[Tensor] = []
        self._pending: list[tuple[Tensor, Tensor]] = []
        self._has_ended = False
        self.calls = 0
        self.pairing: Pairing | None = None
        self.alpha: float | None = None
        """The damping, for as long as the calls obey z + alpha (f(z) - z)."""
        self.is_in_span = True
        """Whether each step so far is a combination of the residuals before it."""
        self.last_step = 0.0
        self._has_dropped_a_state = False
        self.rejects_trials = False
        """Whether it was called on states that the loop then dropped, as in a line search."""
        self.trace: Trace | None = None
        self.last_given: list[View] = []
        """Where the state lies among the arguments of the last needed call, if that is known."""
        self.last_made: list[View] = []
        """The same among its results."""
        self.steps = 0
        """The calls up to the last whose result the outputs need."""

    def enter(self, frame: types.FrameType) -> Leave | None:
        """Take a call as it begins. Returns what to tell of its result."""
        if self.is_ruled_out or self._has_ended:
            return None
        leaves, structure = tree_flatten(arguments(frame))
        given = {
            place: tensor
            for place, tensor in parts_of(leaves).items()
            if (place in self.pairing.places if self.pairing else not isinstance(tensor, Parameter))
        }
        views = {place: self._recording.view_of(tensor) for place, tensor in given.items()}
        copies = {place: tensor.detach().clone() for place, tensor in given.items()}
        call = _Call(callable_of(frame), leaves, structure, copies, views, {})
        if self._previous is None or self._follows(self._previous, call):
            self.calls += 1
            return lambda result: self._leave(call, result)
        if self._recording.now < self._binding.start:
            self._begin()  # The calls so far were for something else, or of another structure.
            return self.enter(frame)
        self.is_ruled_out, self._has_ended = self._recording.now in self._binding, True
        if self.is_ruled_out:  # Its tensors are let go of, or they would seem to outlive the pass.
            self._first = self._previous = None
        return None

    def _leave(self, call: _Call, result: Any) -> None:
        parts = parts_of(result)
        if not parts:  # It raised, or returns no state.
            self._has_ended, self.calls = True, self.calls - 1
            return
        call.returned.update({place: tensor.detach().clone() for place, tensor in parts.items()})
        self._first, self._previous = self._first or call, call
        pairing, trace = self.pairing, self.trace
        if pairing is None or trace is None:
            return
        images = [parts[place] for place in pairing.places.values() if place in parts]
        if [image.shape for image in images] != pairing.packing.shapes:
            self.is_ruled_out = True
            return
        # Calls that the outputs do not need are held back, in case none follows that they do.
        self._pending.append((pairing.state(call.given), pairing.image(call.returned)))
        del self._pending[: -tol.SPAN_STEPS]
        made = [view for view in map(self._recording.view_of, images) if view]
        if any(self._is_needed(value) for value, _, _ in made):
            while self._pending:
                trace.add(*self._pending.pop(0))
            given = [view for place in pairing.places if (view := call.given_views[place])]
            self.last_given = given if len(given) == len(images) else []
            self.last_made = made if len(made) == len(images) else []
            self.steps = self.calls
            self.rejects_trials |= self._has_dropped_a_state
        elif not any(view and self._is_needed(view[0]) for view in call.given_views.values()):
            self._has_dropped_a_state = True

    def _follows(self, previous: _Call, call: _Call) -> bool:
        """Return whether a call's state follows from the earlier calls by some law."""
        if self.pairing is None and not self._pair(previous, call):
            return False
        pairing = self.pairing
        assert pairing is not None
        shapes = [call.given[place].shape for place in pairing.places if place in call.given]
        if shapes != pairing.packing.shapes:
            return False
        z, fz = pairing.state(previous.given), pairing.image(previous.returned)
        following = pairing.state(call.given)
        step = following - z
        self.last_step = size(step)
        if self.alpha is not None and not is_damped(z, fz, following, self.alpha):
            self.alpha = None
        if self.is_in_span and len(self._residuals) < tol.SPAN_STEPS:
            self._residuals.append(fz - z)
            if self.alpha is None and self.last_step > tol.SPAN_ABOVE_ROUNDING * rounding(z, fz):
                self.is_in_span = self._spans(step)
        return self.alpha is not None or self.is_in_span

    def _spans(self, step: Tensor) -> bool:
        """Return whether each part's step is in the span of that part's residuals."""
        assert self.pairing is not None
        unpack = self.pairing.packing.unpack
        residuals = [unpack(residual) for residual in self._residuals]
        return all(
            is_in_span(as_real(part), [as_real(each[k]) for each in residuals])
            for k, part in enumerate(unpack(step))
        )

    def _pair(self, first: _Call, second: _Call) -> bool:
        """Find the state among the arguments and results of the first two calls."""
        places: dict[int, int] = {}
        for place, tensor in second.given.items():
            view = second.given_views[place]
            if view is None or not self._is_state(view[0]):
                continue
            if place in first.given and same_values(tensor, first.given[place]):
                continue
            if place not in first.given or first.given[place].shape != tensor.shape:
                return False
            free = [
                k
                for k, result in first.returned.items()
                if result.shape == tensor.shape and k not in places.values()
            ]
            if not free:
                return False
            z, following = as_real(first.given[place]), as_real(tensor)
            fitting = [k for k in free if fitted_alpha(z, as_real(first.returned[k]), following)]
            places[place] = (fitting or free)[0]
        if not places:
            return False
        pairing = self.pairing = Pairing(places, Packing([second.given[k] for k in places]))
        self.z0, fz = pairing.state(first.given), pairing.image(first.returned)
        self.alpha = fitted_alpha(self.z0, fz, pairing.state(second.given))
        self.trace = self._recorder.new_trace(pairing.packing)
        self.trace.add(self.z0, fz)
        self.steps = 1
        # By now the first call has built its caches and drawn its masks.
        self.bindings = Bindings(self._recorder.model, first.function)
        return True

    def transition(self) -> Map:
        """Return the first call as a function of the state."""
        assert self._first is not None and self.pairing is not None
        function, leaves, structure, *_ = self._first
        places, packing = self.pairing.places, self.pairing.packing
        leaves = [None if place in places else leaf for place, leaf in enumerate(leaves)]

        def f(z: Tensor) -> Tensor:
            given = list(leaves)
            for place, part in zip(places, packing.unpack(z.clone()), strict=True):
                given[place] = part
            args, kwargs = tree_unflatten(given, structure)
            result = tree_leaves(function(*args, **kwargs))
            return packing.pack_result([result[place] for place in places.values()])

        return f

    @property
    def function(self) -> Callable[..., Any]:
        """What is called."""
        assert self._first is not None
        return self._first.function

    @property
    def first_argument(self) -> Any:
        """The first call's first argument, which for a method is its object."""
        assert self._first is not None
        return next(iter(self._first.leaves), None)
