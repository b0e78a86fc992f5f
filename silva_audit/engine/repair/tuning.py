"""One round of Adam on the parameters of f, which can be stopped and taken up again."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from ...capture.runner import Runner
from ...errors import describe
from ...runtime.isolation import own_randomness
from . import tolerances as tol
from .loss import Aim, losses
from .observation import Lesson
from .steering import Steering


class Untrainable(Exception):
    """The model gave no gradient. The message is its own error."""


class Round:
    """Tunes the points in `aims`. The model's parameters change in place.

    Attributes:
        steps: the steps that are done.
        steering: as it is after them.
    """

    def __init__(self, runner: Runner, aims: Mapping[str, Aim], steering: Steering) -> None:
        self._runner, self._aims = runner, aims
        self.steps, self.steering = 0, steering
        names = {name for aim in aims.values() for name in aim.weights.names}
        self._parameters = [
            p for name, p in runner.subject.root.named_parameters() if name in names
        ]
        # Steps this small would be rounded away in half precision.
        self._copies = [
            p.detach().to(torch.promote_types(p.dtype, torch.float32), copy=True)
            for p in self._parameters
        ]
        self._scales = _scales(self._copies)
        groups = [{"params": [each]} for each in self._copies]
        self._optimiser = torch.optim.Adam(groups, betas=(0.9, 0.99))

    def run(self, lessons: Sequence[Lesson], seed: int) -> Iterator[int]:
        """Take the steps that are left, and yield the count after each. `seed` decides them all."""
        generator = torch.Generator().manual_seed(seed)
        epochs = math.ceil(tol.ROUND_STEPS / len(lessons))
        order = torch.cat(
            [torch.randperm(len(lessons), generator=generator) for _ in range(epochs)]
        )
        for index in order[self.steps : tol.ROUND_STEPS].tolist():
            self._step(lessons[index])
            yield self.steps

    def saved(self) -> dict[str, Any]:
        """Return a copy of all that the remaining steps depend on, for `resume`."""
        return {
            "steps": self.steps,
            "steering": asdict(self.steering),
            "values": [each.clone() for each in self._copies],
            "optimiser": copy.deepcopy(self._optimiser.state_dict()),
        }

    def resume(self, saved: Mapping[str, Any]) -> None:
        """Go on from where a round with the same start was `saved`."""
        self.steps, self.steering = saved["steps"], Steering(**saved["steering"])
        self._optimiser.load_state_dict(copy.deepcopy(saved["optimiser"]))
        for each, value in zip(self._copies, saved["values"], strict=True):
            each.copy_(value)
        self._update_model()

    def _step(self, lesson: Lesson) -> None:
        runner, steering = self._runner, self.steering
        try:
            with runner.subject.borrowed(None), own_randomness(runner.seed), torch.enable_grad():
                change, penalty = losses(runner, lesson, self._aims, steering.share)
                loss = change + steering.weight * penalty
                gradients = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        except Exception as error:  # It is the user's code, which may refuse in any way.
            raise Untrainable(describe(error)) from error
        for each, gradient in zip(self._copies, gradients, strict=True):
            each.grad = gradient.to(each.dtype)
        if torch.nn.utils.clip_grad_norm_(self._copies, tol.LARGEST_GRADIENT).isfinite():
            for group, scale in zip(self._optimiser.param_groups, self._scales, strict=True):
                group["lr"] = scale * steering.rate_at(self.steps)
            self._optimiser.step()
            self._update_model()
        self.steering = steering.after(self.steps, penalty.item())
        self.steps += 1

    def _update_model(self) -> None:
        for parameter, each in zip(self._parameters, self._copies, strict=True):
            parameter.detach().copy_(each)


def _scales(parameters: Sequence[Tensor]) -> list[float]:
    """Return each parameter's typical entry, to which its steps are in proportion."""
    sizes = [p.norm().item() / math.sqrt(p.numel() or 1) for p in parameters]
    overall = math.sqrt(
        sum(p.norm().item() ** 2 for p in parameters) / sum(p.numel() for p in parameters)
    )
    return [max(size, tol.SMALLEST_SCALE * overall) for size in sizes]
