"""Which step a run is at, and when a measurement is due."""

from collections.abc import Callable, Hashable

import torch

SAMPLES_PER_MEASUREMENT = 40
"""How many steps, from one measurement to the next, get a residual that costs a call of f."""


class Clock:
    """Counts rounds of solves: a step begins when a point is solved again, or after an update.

    Validation belongs to the training step before it. Without any training, it is what counts.

    Attributes:
        training: The model's mode when it last ran.
        has_trained: Whether any step so far was one of training.
    """

    def __init__(self, every: int, step: Callable[[], int] | None = None) -> None:
        """`step`, if given, tells the step in place of the count."""
        self._every, self._given = every, step
        self._stride = max(1, every // SAMPLES_PER_MEASUREMENT)
        self._first = self._count = self._first_since_update = 0
        self._this_step: set[Hashable] = set()
        self._has_updated = False
        self._due: dict[tuple[Hashable, bool], int] = {}
        self._sampled: dict[tuple[Hashable, bool], int] = {}
        self.training, self.has_trained = True, False

    @property
    def step(self) -> int:
        """The current step, from 0."""
        return int(self._given()) if self._given else self._count

    @property
    def round(self) -> int:
        """The current round of solves. It is the step, unless that is given."""
        return self._count

    @property
    def first_current_round(self) -> int:
        """The current round, or just after an update the first of those that went into it."""
        return self._first_since_update if self._has_updated else self._count

    def go_on_after(self, step: int) -> None:
        """Count on from an earlier run's last step."""
        self._first = self._count = max(self._count, step + 1)

    def start_over(self) -> bool:
        """Go back to the first step if only validation was counted, and return whether it was."""
        if self._given or self.has_trained or self._has_updated or not self._this_step:
            return False
        self._count = self._first
        self._this_step.clear()
        self._sampled.clear()
        self._due = dict.fromkeys(self._due, self._next_measurement())
        return True

    def tick(self, event: Hashable, training: bool, only_after_update: bool = False) -> None:
        """Note a solve or a call. One that may recur within a step counts `only_after_update`."""
        # A model that is trained in eval mode shows that by its updates and its gradients.
        is_learning = training or (self._has_updated and torch.is_grad_enabled())
        if is_learning or not self.has_trained:
            is_repeat = event in self._this_step and not only_after_update
            if is_repeat or (self._has_updated and self._this_step):
                self._count += 1
                self._this_step.clear()
            if self._has_updated:
                self._first_since_update = self._count
            self._this_step.add(event)
            self._has_updated = False
        self.training, self.has_trained = training, self.has_trained or is_learning

    def note_update(self) -> None:
        """Note that an optimiser has changed the weights."""
        self._has_updated = True

    def is_due(self, subject: Hashable) -> bool:
        """Return whether a measurement is due in the current mode."""
        return self.step >= self._due.get((subject, self.training), 0)

    def claim(self, subject: Hashable) -> None:
        """Note that a measurement is taken now, in the current mode."""
        self._due[subject, self.training] = self._next_measurement()

    def is_sampled(self, point: Hashable) -> bool:
        """Return whether this step is the first of its stride to solve a point in this mode."""
        key, step = (point, self.training), self.step
        last = self._sampled.get(key)
        if last is None or last // self._stride != step // self._stride:
            last = self._sampled[key] = step
        return step == last

    def make_due(self, subject: Hashable) -> None:
        """Have a measurement be due again at once, in the current mode."""
        self._due.pop((subject, self.training), None)

    def _next_measurement(self) -> int:
        return (self.step // self._every + 1) * self._every
