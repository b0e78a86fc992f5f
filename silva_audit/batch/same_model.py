"""Whether a saved module is the model that `--model` built and gave the module's weights to."""

from torch import nn

from ..capture.runner import Runner
from ..runtime.batches import Batches
from ..runtime.call import Call, tensors_in
from ..runtime.exact_digest import exact_digest
from ..runtime.isolation import isolated
from ..runtime.subject import Subject
from .job import OpenJob

_COMPARED_ROWS = 16  # Any row shows another solver, budget or transition.


def solves_alike(job: OpenJob, module: nn.Module) -> bool:
    """Return whether `module` has the solvers, the states and the outputs of the job's model."""
    with isolated(job.plan.settings.seed, None):
        batches = Batches(job.inputs, job.subject.forward, _COMPARED_ROWS, job.labels)
        call = next(iter(batches), None)
        return call is None or _digest(job, job.subject, call) == _digest(
            job, Subject(module), call
        )


def _digest(job: OpenJob, subject: Subject, call: Call) -> str:
    settings = job.plan.settings
    with subject.borrowed(settings.device):
        done = Runner(subject, job.plan.adapters, settings.seed).capture(call)
        solves = [fact for each in done.equilibria for fact in (each.solver, each.z)]
        return exact_digest([*solves, *tensors_in(done.output)])
