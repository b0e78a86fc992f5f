"""The gradient through Picard's steps as one node of autograd's graph, for a plain transition.

Autograd would make a node of every operation of every step. On a small state those nodes cost more
than the arithmetic, and on a large one they pass over the memory more often than is needed.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..field import Chain, Field, Map, Term
from ..kernels import are_plain
from ..stages import Stage
from .config import SolverConfig
from .stopping import is_half_precision
from .updates.picard import Picard, damped_step


class _Plan(NamedTuple):
    """The transition z -> outer(stimulus + sum of branch(activation(z))), in stages."""

    stimulus: Tensor
    activation: list[Stage]
    branches: list[list[Stage]]
    outer: list[Stage]

    @property
    def parts(self) -> list[list[Stage]]:
        """The activation, each branch and the outer map, in the order that they run."""
        return [self.activation, *self.branches, self.outer]

    @property
    def inputs(self) -> list[Tensor]:
        """The stimulus, and then the parameters of each stage in order."""
        held = (each for part in self.parts for stage in part for each in stage.parameters)
        return [self.stimulus, *held]

    def with_inputs(self, inputs: Iterator[Tensor]) -> "_Plan":
        """Return the same transition of other `inputs`."""
        stimulus = next(inputs)
        activation, *branches, outer = (
            [stage.with_parameters([*islice(inputs, len(stage.parameters))]) for stage in part]
            for part in self.parts
        )
        return _Plan(stimulus, activation, branches, outer)

    def record(self, z: Tensor, tape: list[Tensor]) -> Tensor:
        """Return f(z), and append to `tape` what its derivative needs."""
        y, total = _record(self.activation, z, tape), self.stimulus
        for branch in self.branches:
            total = total + _record(branch, y, tape)
        return _record(self.outer, total, tape)

    def pull(self, grad: Tensor, tape: list[Tensor], steps: int, alpha: float) -> list[Tensor]:
        """Return the gradients of z0 and of `inputs`, given that of the state after these steps."""
        parts = [[(stage, list[Tensor]()) for stage in part] for part in self.parts]
        activation, *branches, outer = parts
        # Only the share alpha of each step's gradient goes through f. That is taken once, here.
        grad, to_stimulus = alpha * grad, torch.zeros_like(grad)
        for _ in range(steps):
            to_total = _pull(outer, grad, tape)
            to_stimulus += to_total
            to_y = _pull(branches[-1], to_total, tape)
            for branch in reversed(branches[:-1]):
                to_y = to_y + _pull(branch, to_total, tape)
            grad = damped_step(grad, _pull(activation, to_y, tape), alpha)
        found = [each for part in parts for stage, kept in part for each in stage.gradients(kept)]
        return [grad / alpha, to_stimulus, *found]


def _record(stages: list[Stage], x: Tensor, tape: list[Tensor]) -> Tensor:
    for stage in stages:
        x = stage.record(x, tape)
    return x


def _pull(stages: list[tuple[Stage, list[Tensor]]], grad: Tensor, tape: list[Tensor]) -> Tensor:
    for stage, kept in reversed(stages):
        grad = stage.pull(grad, tape, kept)
    return grad


class Unrolled:
    """The transition, for a solve that runs without autograd and then `attach`es its gradient."""

    def __init__(self, plan: _Plan, z0: Tensor, alpha: float) -> None:
        self._plan, self._z0, self._alpha = plan, z0, alpha
        self._tapes: list[list[Tensor]] = []

    @classmethod
    def of(cls, f: Map, z0: Tensor, config: SolverConfig) -> "Unrolled | None":
        """Return what records a solve of f, or None if only autograd can or none is needed."""
        needs_every_state = config.indexing or config.return_best
        if config.update_rule is not Picard or needs_every_state or is_half_precision(z0.dtype):
            return None
        if not isinstance(f, Field) or z0.ndim != 2 or f.stimulus.shape != z0.shape:
            return None
        parts = [_calls([f.activation]), *(_calls([each]) for each in f.branches), _calls(f.outer)]
        if not f.branches or not all(_are_stages(part, z0.shape[1]) for part in parts):
            return None
        plan = _Plan(f.stimulus, parts[0], parts[1:-1], parts[-1])
        inputs = [z0, *plan.inputs]
        if any(each.requires_grad for each in inputs) and are_plain(inputs, z0.dtype):
            return cls(plan, z0, config.alpha)
        return None

    def __call__(self, z: Tensor) -> Tensor:
        """Return f(z) for the next iterate."""
        self._tapes.append([])
        return self._plan.record(z, self._tapes[-1])

    def end(self, out_of_budget: bool) -> None:
        """Note how the loop ended. If it stopped by itself, its last call led to no step."""
        if not out_of_budget:
            self._tapes.pop()

    def attach(self, z: Tensor) -> Tensor:
        """Return z, the state that the steps led to, with the gradient through them."""
        if not self._tapes:
            return self._z0
        tape = [saved for tape in self._tapes for saved in tape]
        solve = _Solve(self._plan, self._alpha, len(self._tapes))
        attached: Tensor = _Steps.apply(solve, [z, *tape], self._z0, *self._plan.inputs)  # type: ignore[no-untyped-call]
        return attached


def _calls(terms: Iterable[Term | None]) -> list[Any]:
    """Return all that these terms call, in order."""
    chains = (term.call if type(term.call) is Chain else [term.call] for term in terms if term)
    return [call for chain in chains for call in chain]


def _are_stages(calls: Sequence[Any], width: int) -> bool:
    """Return whether all these calls are stages, and together keep the width of the state."""
    if not all(isinstance(call, Stage) for call in calls):
        return False
    widths = [call.width for call in calls if call.width is not None]
    return not widths or widths[-1] == width


class _Solve(NamedTuple):
    plan: _Plan
    alpha: float
    steps: int


class _Steps(torch.autograd.Function):
    """Gives the state on the way forward, and goes back through all the steps in one call.

    The state and the tape come in a list, so that autograd does not take them for inputs.
    """

    @staticmethod
    def forward(ctx: Any, solve: _Solve, recorded: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs, *recorded[1:])
        ctx.solve, ctx.values = solve, [each.detach() for each in inputs]
        # The state may be on the tape too, and the caller is free to change it.
        return recorded[0].clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, (plan, alpha, steps) = ctx.saved_tensors, ctx.solve
        inputs, tape = saved[: len(ctx.values)], list(saved[len(ctx.values) :])
        if not torch.is_grad_enabled():
            return None, None, *plan.pull(grad, tape, steps, alpha)
        if not all(map(Tensor.is_set_to, inputs, ctx.values)):
            raise RuntimeError(
                "a parameter's .data was replaced after the solve, so its steps cannot be run "
                "again for create_graph=True; take the gradient first"
            )
        # A gradient that is to be differentiated again needs autograd's own graph of the steps.
        # Each input gets an alias, as one may depend on another, and would then count twice.
        aliases = [each.view_as(each) for each in inputs]
        z, plan = aliases[0], plan.with_inputs(iter(aliases[1:]))
        with torch.autocast("cpu", enabled=False):
            for _ in range(steps):
                z = damped_step(z, plan.record(z, []), alpha)
        wanted = [each for each in aliases if each.requires_grad]
        found = iter(torch.autograd.grad(z, wanted, grad, create_graph=True))
        return None, None, *(next(found) if each.requires_grad else None for each in aliases)
