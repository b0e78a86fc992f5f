"""Whether one large batch can be audited in parts, with the states that it has as a whole."""

import math

import torch
from torch import Tensor

from silva_networks.solvers.updates import UPDATES

from ..capture.own_solver.configured import ConfiguredSolver
from ..capture.runner import Runner
from ..measure.batch_mates import BATCH_MATES
from ..runtime.batches import Batches
from ..runtime.call import Call
from . import tolerances as tol
from .batch import Batch, BatchPoint, open_batch, pickable_rows
from .plan import Plan
from .scheduler import Task, take_measurements


def streamed(batches: Batches, runner: Runner, plan: Plan) -> Batches:
    """Return one large tensor in batches if no row's solve depends on the others, else the inputs.

    Independent rows are not enough. Under a stopping test on the whole batch, such as a mean, a
    hard row gets more steps among its like than it does in the real call, and could pass.
    """
    if not batches.single or batches.batch_size or runner.subject.is_one_solve:
        return batches
    call = next(iter(batches))
    if call.rows is None or call.rows <= tol.LARGEST_WHOLE_BATCH:
        return batches
    forward_pass = runner.capture(call.take(_trial_rows(call, call.rows)))
    if forward_pass.error:
        return batches
    trial = open_batch(forward_pass, runner, plan, lambda name: 0)
    if pickable_rows(trial, runner.subject) is None:
        return batches
    if not all(map(_stops_by_row, trial.points)) or not _ignores_batch_mates(trial, plan):
        return batches
    return batches.in_batches_of(tol.STREAMED_BATCH)


def _trial_rows(call: Call, rows: int) -> Tensor:
    """Return a few of the call's rows, from the smallest to the largest.

    The check of batch mates replaces the later half, so it then shows a batch's maximum too.
    """
    ranks = torch.linspace(0, rows - 1, tol.TRIAL_ROWS, dtype=torch.float64, device="cpu").long()
    for tensor in call.tensors:
        if tensor.ndim and tensor.numel() and tensor.is_floating_point():
            sizes: Tensor = torch.linalg.vector_norm(tensor.reshape(rows, -1), math.inf, dim=1)
            return sizes.nan_to_num(0, 0).argsort(stable=True).cpu()[ranks]
    return ranks


def _stops_by_row(point: BatchPoint) -> bool:
    """Return whether a solve is known to hold each row to the tolerance by itself."""
    solver = point.probe.equilibrium.own_solver
    if not isinstance(solver, ConfiguredSolver):
        return False
    # A user's update rule may choose one step size for the whole batch.
    rule = solver.problem.config.update_rule
    is_by_row = rule in UPDATES.values() and rule.keeps_samples_apart
    return is_by_row and solver.problem.samples.count == point.probe.samples.count


def _ignores_batch_mates(trial: Batch, plan: Plan) -> bool:
    """Return whether the rows were seen not to mix on their way to any solve."""
    order = plan.with_dependencies([BATCH_MATES.name])
    names = [measurement.name for measurement in order]
    tasks = [Task(point.probe, names, point.readings) for point in trial.points]
    couplings = [each.records.get(BATCH_MATES.name) for each in take_measurements(order, tasks)]
    return all(coupling is not None and coupling.size == 0 for coupling in couplings)
