"""Nested, long, hidden and diverging loops, and the list of the loops that were considered."""

import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torchdeq import get_deq
from torchdeq.loss import power_method

from silva_audit import AuditError, Report, audit, mark
from silva_audit.capture import trace
from silva_networks import fixed_point
from tests.zoo.parts import AMPLE

WIDTH = 6


class Function(nn.Module):
    """A model whose forward is the given function of the model and its input."""

    def __init__(self, body):
        super().__init__()
        self.body = body
        self.gain = nn.Parameter(torch.tensor(0.5))
        self.deq = get_deq(f_solver="fixed_point_iter", f_max_iter=60, f_tol=1e-6)

    def forward(self, x):
        return self.body(self, x)


def audited(body, effort="quick", **options):
    """Return the report on a body. A quick audit has all the rules that decide a verdict."""
    return audit(Function(body), torch.randn(3, WIDTH), effort=effort, **options)


def iterate(gain, x, rounds=40):
    """Return the last iterate of z = gain z + x, whose radius is |gain|."""
    z = torch.zeros_like(x)
    for _ in range(rounds):
        z = gain * z + x
    return z


def radii(report):
    return sorted(max(point.damped_radius) for point in report.points)


def by_hand(model, f, z):
    for _ in range(40):
        z = f(z)
    return z


def by_silva(model, f, z):
    return fixed_point(f, z, AMPLE).z


def by_torchdeq(model, f, z):
    return model.deq(f, z)[0][-1]


HOSTS = pytest.mark.parametrize("solve", [by_hand, by_silva, by_torchdeq])


@HOSTS
def test_an_inner_loop_that_starts_afresh_is_listed_once(solve):
    def body(model, x):
        return solve(model, lambda z: iterate(model.gain, 0.1 * z + x), torch.zeros_like(x))

    report = audited(body)
    assert report.verdict == "pass", str(report)
    assert radii(report) == pytest.approx([0.2, 0.5], abs=2e-3)


@HOSTS
def test_a_good_outer_solve_does_not_vouch_for_a_bad_inner_one(solve):
    def body(model, x):
        def f(z):
            return 0.01 * iterate(-2.1 * model.gain, z, rounds=6) + x

        return solve(model, f, torch.zeros_like(x))

    report = audited(body)
    assert report.verdict == "fail"
    assert radii(report)[-1] == pytest.approx(1.05, abs=2e-3)


def test_an_inner_loop_that_goes_on_is_part_of_the_outer_step():
    def body(model, x):
        low = high = torch.zeros_like(x)
        for _ in range(5):
            for _ in range(4):
                low = model.gain * low + high + x
            high = 0.8 * low
        return high

    report = audited(body)
    assert report.verdict == "fail"
    assert radii(report) == pytest.approx([0.5**4 + 0.8 * (1 + 0.5 + 0.25 + 0.125)], abs=2e-3)


@HOSTS
def test_an_exception_in_a_diverging_solve_is_a_failed_audit(solve):
    def body(model, x):
        def f(z):
            if z.abs().max() > 1e6:
                raise FloatingPointError("blew up")
            return 8 * model.gain * z + x

        return solve(model, f, torch.zeros_like(x))

    report = audited(body, effort="default")
    assert report.verdict == "fail"
    assert "blew up" in str(report)
    assert len(report.points[0].curves[0].residual) > 5


def test_an_exception_in_a_converging_solve_is_an_error():
    def body(model, x):
        z = torch.zeros_like(x)
        for k in range(40):
            z = model.gain * z + x
            if k == 20:
                raise KeyError("a typo")

    with pytest.raises(AuditError, match="a typo"):
        audited(body)


def in_a_thread(model, x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(iterate, 1.1, x).result()


def in_numpy(model, x):
    z = drive = x.detach().numpy()
    for _ in range(40):
        z = 1.1 * z + drive
    return torch.from_numpy(np.array(z))


@pytest.mark.parametrize("hidden", [in_a_thread, in_numpy])
def test_a_loop_out_of_sight_keeps_a_good_one_from_passing(hidden):
    report = audited(lambda model, x: iterate(model.gain, x) + hidden(model, x))
    (loop,) = [loop for loop in report.loops if loop.outcome == "undecided"]
    assert report.verdict == "inconclusive"
    assert loop.place.startswith("test_dataflow.py:")


class Box:
    def __init__(self, content):
        self.content = content


@pytest.mark.parametrize(
    ("use", "verdict"),
    [
        (lambda z: None, "pass"),
        (Box, "fail"),
        (lambda z: z.detach().numpy() + 1, "fail"),
        (lambda z: z.argmax(-1).tolist(), "fail"),
        (lambda z: z.mean().item(), "fail"),
        (lambda z: "high" if z.mean() > 0 else "low", "fail"),
    ],
)
def test_a_bad_loop_is_excused_only_if_its_result_is_thrown_away(use, verdict):
    def body(model, x):
        return iterate(model.gain, x), use(iterate(2.2 * model.gain, x))

    assert audited(body).verdict == verdict


def test_a_bad_loop_over_learned_embeddings_fails_though_it_ignores_the_inputs():
    def body(model, x):
        return iterate(model.gain, x) + iterate(2.2 * model.gain, torch.ones(WIDTH))

    assert audited(body).verdict == "fail"


def test_a_power_iteration_on_the_jacobian_is_no_solve():
    def body(model, x):
        z = iterate(model.gain, x)
        with torch.enable_grad():
            start = z.detach().requires_grad_()
            _, radius = power_method(torch.tanh(start.roll(1, 1) + x), start, n_iters=10)
        return z, radius

    report = audited(body)
    assert (report.verdict, len(report.points)) == ("pass", 1)


def test_a_pyramid_of_frequencies_is_no_solve():
    def body(model, x):
        features = []
        for _ in range(6):
            features.append(x.sin())
            x = 2 * x
        return iterate(model.gain, torch.cat(features, dim=1))

    assert audited(body).verdict == "pass"


def test_a_constant_from_numpy_is_no_hidden_loop():
    def body(model, x):
        return iterate(model.gain, x @ torch.from_numpy(np.eye(WIDTH, dtype="float32")))

    assert audited(body).verdict == "pass"


def test_a_mark_excuses_only_its_own_loop():
    def body(model, x):
        good = iterate(model.gain, x)
        bad = x
        for k in range(20):
            bad = (1 + k / 20) * model.gain * bad + x
        return bad + mark(lambda z: model.gain * z + x, torch.zeros_like(x), good)

    report = audited(body)
    assert report.verdict == "inconclusive"
    assert [loop.outcome for loop in report.loops] == ["point", "undecided"]


@pytest.mark.parametrize(("is_used", "verdict"), [(False, "pass"), (True, "fail")])
def test_a_warm_up_is_excused_only_while_it_gives_nothing_but_a_start(is_used, verdict):
    def body(model, x):
        start = x
        for _ in range(4):
            start = 2.2 * model.gain * start + x
        z = start
        for _ in range(40):
            z = model.gain * z + (start if is_used else x)
        return z

    assert audited(body).verdict == verdict


def test_a_solver_that_comes_back_to_its_inputs_reads_no_sequence():
    def body(model, x):
        z = x[:, :1]
        for k in range(30):
            z = 2.2 * model.gain * z + x[:, k % 5, None]
        return z + iterate(model.gain, x)

    assert audited(body).verdict != "pass"


@pytest.mark.parametrize("kind", [nn.RNNCell, nn.GRUCell])
@pytest.mark.parametrize(("noise", "verdict"), [(0.0, "fail"), (1.0, "pass")])
def test_copies_of_one_frame_are_no_sequence_for_a_cell_of_torchs(kind, noise, verdict):
    def body(model, x):
        h = torch.zeros_like(x)
        for frame in x + noise * torch.randn(5, *x.shape):
            h = model.cell(frame, h)
        return iterate(model.gain, h)

    model = Function(body)
    model.cell = kind(WIDTH, WIDTH)
    assert audit(model, torch.randn(3, WIDTH), effort="quick").verdict == verdict


def test_every_loop_is_listed_with_its_reason(tmp_path):
    def body(model, x):
        h = x[:, :1]
        for t in range(WIDTH):
            h = torch.tanh(model.gain * h + x[:, t, None])
        return iterate(model.gain, x + h)

    report = audited(body)
    reader, solver = report.loops
    assert (reader.outcome, reader.rounds) == ("not a solve", WIDTH)
    assert (solver.outcome, solver.rounds, solver.point) == ("point", 40, report.points[0].name)
    for name in ("report.html", "report.md", "report.json"):
        report.save(tmp_path / name)
        assert reader.reason in (tmp_path / name).read_text().lower()
    assert Report.load(tmp_path / "report.json").loops == report.loops


def test_a_loop_of_10000_steps_keeps_no_tensor_of_its_rounds():
    live = []

    def body(model, x):
        z = torch.zeros_like(x)
        for k in range(10_000):
            z = torch.add(x, z, alpha=0.99)
            if k in (999, 9_999) and len(live) < 4:
                live.append(
                    sum(type(o) is torch.Tensor and o.shape == x.shape for o in gc.get_objects())
                )
        return z

    report = audited(body, select=["not-converged", "unstable"])
    assert (report.verdict, report.points[0].solver.iterations) == ("pass", 10_000)
    assert radii(report) == pytest.approx([0.99], abs=2e-3)
    early, late = live[0::2], live[1::2]
    assert all(after <= before + 5 for before, after in zip(early, late, strict=True)), live


def test_samples_on_an_unlikely_axis_get_their_curves_when_the_trace_drops_them(monkeypatch):
    def body(model, x):
        z = torch.zeros_like(x)
        for _ in range(40):
            z = model.gain * z.roll(1, 0) + x
        return z

    model, x = Function(body), torch.randn(3, WIDTH)
    kept = audit(model, x, effort="quick").points[0]
    monkeypatch.setattr(trace, "MOST_UNLIKELY_RESIDUALS", 10 * WIDTH)
    dropped = audit(model, x, effort="quick").points[0]
    assert len(dropped.residual) == WIDTH
    assert dropped.iterations_needed == kept.iterations_needed


FRESH = """
import sys, torch
from torch.utils.checkpoint import checkpoint
from silva_audit import audit

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        z = torch.zeros_like(x)
        for _ in range(40):
            {statement}
        return z

assert "{module}" not in sys.modules
for _ in range(2):
    report = audit(Net(), torch.randn(3, 4), effort="quick")
    print(report.verdict, round(report.points[0].damped_radius[0], 2))
assert sys.gettrace() is sys.getprofile() is None
"""


@pytest.mark.parametrize(
    ("module", "statement"),
    [
        ("sympy.physics.units", "import sympy.physics.units; z = self.gain * z + x"),
        ("torch._dynamo", "z = checkpoint(lambda z: self.gain * z + x, z, use_reentrant=False)"),
    ],
)
def test_a_lazy_import_in_the_loop_of_a_fresh_process(module, statement):
    script = FRESH.format(module=module, statement=statement)
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "pass 0.5\n" * 2), done.stderr
