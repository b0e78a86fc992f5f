"""How the model's outputs move when one point's solve is carried to the end."""

import torch
from torch import Tensor

from silva_networks.precision import widened

from ..answers import Answers
from ..report.depth import Drift
from .blame import relative_gap
from .depth.outputs import output_at, own_answers
from .depth.tolerances import ARRIVAL_GROWTH
from .measurement import Measurement, Records
from .probe import Probe


def measure_drift(probe: Probe, records: Records) -> Drift:
    """Return how far the outputs are from those at the fixed point, and the metric there."""
    answers, fixed_point = probe.shared(own_answers), _finished_state(probe)
    first_step = probe.equilibrium.f(probe.equilibrium.z0) if probe.vanishing.all() else None
    output = output_at(probe, fixed_point, fixed_point)
    own, final = answers.own[answers.real], answers.readout.vectors(output)[answers.real]
    change = relative_gap(own, final)
    if first_step is not None:
        # Outputs that vanish with the state are measured against where they began.
        early = answers.readout.vectors(output_at(probe, first_step))[answers.real]
        change = relative_gap(own - final + early, early)
    agreement, score = answers.agreement(output), answers.score(output)
    return Drift(
        samples=probe.indices,
        own_change=change,
        own_flips=agreement.misses if answers.are_classes else 0,
        predictions=agreement.predictions if answers.are_classes else 0,
        unreached=_unreached(answers, own, final),
        stranded=int((~probe.finish.arrived).sum()),
        metric=score.value if score else None,
        scored=score.predictions if score else 0,
    )


def _ask_for_the_output(probe: Probe) -> None:
    chain = probe.require_reruns().chain
    if chain.includes(probe.equilibrium):
        fixed_point = _finished_state(probe)
        chain.ask(probe.equilibrium, fixed_point, fixed_point)


DRIFT = Measurement(
    "drift", measure_drift, ("repeatability",), runs_model=True, prepare=_ask_for_the_output
)


def _finished_state(probe: Probe) -> Tensor:
    """Return the fixed point. If most samples have one, the others stay as the model left them."""
    arrived = probe.finish.arrived
    if arrived.all() or 2 * arrived.sum() <= len(arrived):
        return probe.require_fixed_point()
    finished = probe.for_the_model(probe.finish.z)
    return torch.where(probe.samples.spread(arrived), finished, probe.equilibrium.z)


def _unreached(answers: Answers, own: Tensor, final: Tensor) -> int:
    """Return how many positions' values have yet to arrive, and then have another largest entry.

    Such values may be class scores, however small, as where labels spread over a graph. Both
    tensors are (positions, numbers).
    """
    if answers.are_classes:
        return 0
    grows = widened(final).norm(dim=-1) > ARRIVAL_GROWTH * widened(own).norm(dim=-1)
    return int((grows & (final.argmax(-1) != own.argmax(-1))).sum())
