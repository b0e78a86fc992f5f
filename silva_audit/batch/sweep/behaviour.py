"""A digest of what a loaded job does, which shows a change whatever its cause.

The user's code may read an environment variable, or have native code open a file. Neither can be
watched, but their effect can be seen, for a few forward passes.
"""

from collections.abc import Iterator

import torch
from torch import nn

from ...answers import Metric
from ...capture.forward_pass import ForwardPass
from ...capture.runner import Runner
from ...engine.streaming import streamed
from ...engine.survey import score_of
from ...errors import describe
from ...measure.reruns import Reruns
from ...runtime.batches import Batches
from ...runtime.call import tensors_in
from ...runtime.exact_digest import exact_digest
from ...runtime.isolation import isolated
from ...runtime.snapshot import held_tensors
from ..job import OpenJob

_GRADIENT_ROWS = 4  # Any row shows a change in how the gradient is taken.


def behaviour_digest(job: OpenJob) -> str:
    """Return a SHA-256 of the model, the data, and what the one makes of the other."""
    settings = job.plan.settings
    with isolated(settings.seed, None), job.subject.borrowed(settings.device):
        return exact_digest(_facts(job))


def _facts(job: OpenJob) -> Iterator[object]:
    """Yield the model's own values, each batch with its passes in both modes, and one gradient."""
    subject, plan = job.subject, job.plan
    yield from _model_facts(subject.root)
    runner, scorer = Runner(subject, plan.adapters, plan.settings.seed), plan.scorer.fresh()
    batches = Batches(job.inputs, subject.forward, plan.settings.batch_size, job.labels)
    calls = (call for call in streamed(batches, runner, plan) if call.rows != 0)
    for index, call in enumerate(calls):
        yield from tensors_in([call.tensors, call.labels])
        forward_pass = runner.capture(call).checked()
        yield from _pass_facts(forward_pass)
        if isinstance(scorer.asked, Metric):  # A built-in one follows from outputs and labels.
            yield score_of(forward_pass, subject, scorer)
        yield from _pass_facts(runner.capture(call, train=True))
        if index == 0:
            yield from _gradient(forward_pass, runner, plan.settings.memory_mib)


def _model_facts(root: nn.Module) -> Iterator[object]:
    """Yield each module's class, tensors and plain settings."""
    for path, module in root.named_modules():
        plain = {k: v for k, v in vars(module).items() if isinstance(v, int | float | str | None)}
        yield path, type(module).__qualname__, sorted(plain.items())
    for path, name, tensor in held_tensors(root):
        yield from ((path, name, tensor.requires_grad), tensor)


def _pass_facts(forward_pass: ForwardPass) -> Iterator[object]:
    """Yield the states and the solvers too, since the outputs may be mere classes."""
    yield str(forward_pass.error), [loop.outcome for loop in forward_pass.loops]
    for equilibrium in forward_pass.equilibria:
        yield from (equilibrium.name, equilibrium.solver, equilibrium.z)
    yield from tensors_in(forward_pass.output)


def _gradient(forward_pass: ForwardPass, runner: Runner, memory_mib: int) -> list[object]:
    """Return the training gradient of the outputs' squares, or why there is none."""
    if (forward_pass.call.rows or 0) > _GRADIENT_ROWS:
        few = runner.capture(forward_pass.call.take(slice(_GRADIENT_ROWS)))
        forward_pass = forward_pass if few.error else few
    parameters = [each for each in runner.subject.root.parameters() if each.requires_grad]
    try:
        recorded, _ = Reruns(runner, forward_pass, None, memory_mib).with_autograd
        outputs = [each for each in tensors_in(recorded.output) if each.requires_grad]
        if recorded.ending:
            recorded.ending.restore()
        cotangents = [each.detach() for each in outputs]
        return [*torch.autograd.grad(outputs, parameters, cotangents, allow_unused=True)]
    except Exception as error:  # It is for the audit to judge that.
        return [describe(error)]
