"""A layer with none of the user's code solves unrecorded, and nothing around it is lost by that."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from silva_audit import audit
from silva_networks import SILVACortexLayer, SolverConfig


class Around(nn.Module):
    """A point between `before(x)` and `after(result)`."""

    def __init__(self, before=lambda x: x, after=lambda r: r.z, solver="picard", body=None):
        super().__init__()
        torch.manual_seed(0)
        config = SolverConfig(solver, max_iter=80, tol=1e-6, indexing=(2,))
        body = body or nn.Linear(4, 4)
        self.point = SILVACortexLayer(4, 4, state_network=body, normalize=False, config=config)
        self.before, self.after = before, after

    def forward(self, x):
        return self.after(self.point(self.before(x), return_result=True))


def audited(model):
    return audit(model.eval(), torch.randn(5, 4), effort="quick")


def all_of(result):
    estimate = result.inverse_estimate
    rest = result.relative_residuals.sum() + (estimate.u.sum() if estimate else 0)
    return result.z, result.states[0] + rest


@pytest.mark.parametrize("solver", ["picard", "anderson", "broyden"])
def test_no_part_of_its_result_seems_to_come_from_out_of_sight(solver):
    report = audited(Around(after=all_of, solver=solver))
    assert (report.verdict, report.loops) == ("pass", [])


def unfinished(x):
    z = torch.zeros_like(x)
    for _ in range(5):
        z = 0.9 * z + x
    return z


@pytest.mark.parametrize("parts", [{"before": unfinished}, {"after": lambda r: unfinished(r.z)}])
def test_a_loop_that_is_linked_to_the_outputs_through_it_is_found(parts):
    report = audited(Around(**parts))
    assert (report.verdict, len(report.points)) == ("inconclusive", 2)


def test_work_in_another_thread_that_feeds_it_is_noticed():
    def elsewhere(x):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(unfinished, x).result()

    assert audited(Around(before=elsewhere)).verdict == "inconclusive"


def test_a_users_hook_in_it_is_recorded_at_every_step():
    body, seen = nn.Linear(4, 4), {}
    body.register_forward_hook(lambda module, args, output: seen.update(last=output))
    report = audited(Around(after=lambda result: result.z + seen["last"], body=body))
    assert (report.verdict, report.loops) == ("pass", [])


def test_a_loop_of_torchs_own_layers_inside_it_is_found():
    torch.manual_seed(0)
    body = nn.Sequential(*[nn.Sequential(nn.Linear(4, 4), nn.Tanh())] * 6)
    assert audited(Around(body=body)).loops
