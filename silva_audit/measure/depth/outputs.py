"""The model's answers as it ran, and its outputs had one solve ended on another state."""

from typing import Any

from torch import Tensor

from ...answers import Answers
from ..measurement import Unmeasurable
from ..probe import Probe


def own_answers(probe: Probe) -> Answers:
    """Return the answers of the pass that a probe is of, or raise `Unmeasurable`."""
    probe.require_outermost()
    original = probe.require_reruns().original
    states = [equilibrium.z for equilibrium in original.equilibria]
    answers = probe.targets.scorer.answers(probe.subject, original.call, original.output, states)
    if answers is None:
        raise Unmeasurable("the model returns no tensor")
    if not answers.own.isfinite().any():
        raise Unmeasurable("the model's outputs are empty, or all NaN or Inf")
    return answers


def output_at(probe: Probe, state: Tensor, previous: Tensor | None = None) -> Any:
    """Return the model's output had the solve ended on `state`, one step after `previous`."""
    reruns = probe.require_reruns()
    if (shared := reruns.chain.output(probe.equilibrium, state, previous)) is not None:
        return shared
    return reruns.runner.steered_output(reruns.original, probe.equilibrium, state, previous)
