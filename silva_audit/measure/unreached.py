"""Whether a backward pass runs at all, and which trainable parameters it leaves out."""

from typing import Annotated

import torch

from ..capture.forward_pass import ForwardPass
from ..errors import describe
from ..report.record import FIRST, UNION, Evidence
from ..runtime.call import tensors_in
from ..runtime.subject import Subject
from .measurement import Measurement, Records
from .probe import Probe
from .tape import Tape, leaves_of


class Unreached(Evidence):
    """The names of the parameters that the outputs do not reach, and what backward raises."""

    samples: list[int]
    names: Annotated[list[str], UNION]
    raised: Annotated[str | None, FIRST] = None


def find_unreached(probe: Probe, records: Records) -> Unreached:
    """Return the trainable parameters that a pass in train mode leaves without a gradient.

    Parameters belong to the model and not to a point, so the first point alone reports them.
    """
    reruns = probe.require_reruns()
    outermost = [each for each in reruns.original.equilibria if not each.nested]
    if probe.equilibrium is not outermost[0]:
        return Unreached(samples=probe.indices, names=[])
    train_pass, tape = reruns.with_autograd
    reached = leaves_of(*tensors_in(train_pass.checked().output))
    accounted_for = reached.keys() | (_optional_parameters(probe.subject) - tape.used)
    # The gradient check may have used up the graph or a hook, so only a new pass can be blamed.
    raised = None
    if _backward_error(train_pass):
        raised = _backward_error(
            reruns.runner.capture(train_pass.call, train=True, tape=Tape(set()))
        )
    return Unreached(
        samples=probe.indices,
        raised=raised,
        names=[
            name
            for name, parameter in probe.subject.root.named_parameters()
            if parameter.requires_grad and id(parameter) not in accounted_for
        ],
    )


UNREACHED = Measurement(
    "unreached", find_unreached, uses=("gradient",), cost="worst-samples", runs_model=True
)


def _backward_error(train_pass: ForwardPass) -> str | None:
    """Return what a backward pass from the outputs raises, or `None` if it runs."""
    outputs = [tensor for tensor in tensors_in(train_pass.checked().output) if tensor.grad_fn]
    leaves = list(leaves_of(*outputs).values())
    if not leaves or train_pass.ending is None:
        return None
    train_pass.ending.restore()
    cotangents = [torch.ones_like(output) for output in outputs]
    try:
        torch.autograd.grad(outputs, leaves, cotangents, retain_graph=True, allow_unused=True)
    except Exception as error:  # This is what is being measured, so it is no gap.
        return describe(error)
    return None


def _optional_parameters(subject: Subject) -> set[int]:
    """Return the ids of the parameters that count only if the pass used them.

    A SILVA preset may hold a part for another kind of input, and a function may run just a part of
    the modules that it names.
    """
    if subject.root is not subject.model:
        return set(map(id, subject.root.parameters()))
    return {
        id(parameter)
        for module in subject.root.modules()
        if type(module).__module__.startswith("silva_networks.presets")
        for parameter in module.parameters()
    }
