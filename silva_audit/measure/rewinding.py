"""Calling f again and again from one state of the model, without copying it if f leaves it alone.

To copy and restore the whole model for each call at each point would grow with the square of the
points. Most transitions write nothing, and then the solve's bindings and the subject already hold
all that would be copied.
"""

from torch import Tensor

from ..runtime.snapshot import Snapshot
from .probe import Probe


class Rewinder:
    """Puts the model back into the state that it has after one call of f at the probe's state.

    The whole model is compared, by value, after the first call at each state. As long as that shows
    no change, nothing is restored. Later calls might write all the same, so whoever relies on the
    results must ask `has_missed_a_write` at the end.
    """

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        probe.f(probe.z)  # The first call may build a cache or draw the mask that is then held.
        self._copy = None if self._is_as_solved() else Snapshot(probe.subject.root)
        self._tried = [probe.z]
        self._has_seen_a_write = False

    @property
    def is_untouched(self) -> bool:
        """Whether no call of f has been seen to change anything in the model."""
        return self._copy is None and not self._has_seen_a_write

    def f(self, z: Tensor) -> Tensor:
        """Return f(z), and leave the model as that call leaves it."""
        fz = self._probe.f(z)
        if self.is_untouched and not any(z is each for each in self._tried):
            self._tried.append(z)
            self._has_seen_a_write = not self._is_as_solved()
        return fz

    def restore(self) -> None:
        """Undo what the calls of f have changed."""
        if self._copy is not None:
            self._copy.restore()
        elif self._has_seen_a_write:
            self._probe.subject.reset(train=False)
            self._probe.equilibrium.bindings.model.restore()  # Each module's mode is among these.
            self._copy = Snapshot(self._probe.subject.root)

    def has_missed_a_write(self) -> bool:
        """Return whether a call changed the model unseen. From then on, each `restore` is real."""
        if not self.is_untouched:
            return False
        self._has_seen_a_write = not self._is_as_solved()
        return self._has_seen_a_write

    def _is_as_solved(self) -> bool:
        probe = self._probe
        return (
            probe.subject.has_its_parameters() and probe.equilibrium.bindings.model.is_unchanged()
        )
