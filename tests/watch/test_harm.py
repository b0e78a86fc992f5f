"""Runs that work without `watch` work with it, and end on the same weights."""

import copy
import io
import pickle
import warnings
from functools import partial

import pytest
import torch
import torchdeq
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils import checkpoint

from silva_audit import Adapter, audit, mark, penalise, watch
from silva_audit.engine.watch import figures, judging, search
from silva_networks.solvers import ConvergenceWarning
from tests.watch.training import (
    ALL_KINDS,
    KINDS,
    WIDTH,
    Net,
    own_warnings,
    scaled,
    train,
    watched_and_same,
)

pytestmark = pytest.mark.filterwarnings("ignore")
SAVES_PRODUCTS = partial(
    checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.mm.default]
)
CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "not reentrant": {"use_reentrant": False},
    "selective": {"use_reentrant": False, "context_fn": SAVES_PRODUCTS},
}


def radii(monitor):
    return list(monitor.frame.damped_radius.dropna())


@pytest.mark.parametrize("style", CHECKPOINTS)
@pytest.mark.parametrize("kind", ALL_KINDS)
def test_under_activation_checkpointing(kind, style):
    def run(model):
        def forward(x):
            return checkpoint.checkpoint(model, x.requires_grad_(), **CHECKPOINTS[style])

        train(model, 3, forward)

    monitor = watched_and_same(lambda: Net(kind, scaled(0.5), steps=12), run, every=2)
    assert monitor.failure is None
    assert list(monitor.frame.step) == ([0, 2] if kind == "unmarked" else [0, 1, 2])
    assert radii(monitor) == pytest.approx([0.5, 0.5], abs=0.1)


def test_a_selective_checkpoint_never_takes_the_watchs_results_for_the_models():
    aten = torch.ops.aten
    saved = [aten.sum.default, aten.sub.Tensor]
    contexts = partial(checkpoint.create_selective_checkpoint_contexts, saved)

    def run(model):
        def centred(x):
            y = model(x)
            return torch.tanh(y - y.sum()).square()

        options = {"use_reentrant": False, "context_fn": contexts}
        train(model, 3, partial(checkpoint.checkpoint, centred, **options))

    assert watched_and_same(lambda: Net("marked", scaled(0.5), steps=12), run).failure is None


def compiled_run(kind, compile_it, steps=3):
    """Return the monitor of a compiled run, whose graphs must be those of a run without it."""
    graphs = []

    def backend(graph, inputs):
        graphs[-1].append([str(node.target) for node in graph.graph.nodes if "call" in node.op])
        return graph

    def run(model):
        torch.compiler.reset()
        graphs.append([])
        train(model, 3, compile_it(model, partial(torch.compile, backend=backend)))

    def build():
        model = Net(kind, scaled(0.5), steps=steps)
        if kind == "torchdeq":  # Its other solvers take seconds to compile.
            model.point = torchdeq.get_deq(f_solver="simple_fixed_point_iter", f_max_iter=steps)
        return model

    monitor = watched_and_same(build, run, every=2)
    assert graphs[0] and graphs[0] == graphs[1]
    assert monitor.failure is None
    return monitor


@pytest.mark.parametrize("kind", ["torchdeq", "marked", "unmarked"])
def test_a_compiled_model(kind):
    if kind == "torchdeq" and torch.__version__ < "2.7":
        pytest.skip("this torch cannot compile TorchDEQ, watched or not")
    monitor = compiled_run(kind, lambda model, compile_: compile_(model))
    assert len(radii(monitor)) == 2 and max(radii(monitor)) < 0.6


def test_a_loop_inside_one_whole_graph():
    def compile_it(model, compile_):
        return compile_(model, fullgraph=True)

    assert list(compiled_run("unmarked", compile_it).frame.step) == [0, 2]


def test_a_step_that_is_compiled_whole_is_said_to_be_out_of_sight():
    with own_warnings() as messages:
        monitor = compiled_run("unmarked", lambda model, compile_: compile_(lambda x: 2 * model(x)))
    assert monitor.frame.empty
    assert len(messages) == 1 and "compiled as one graph" in messages[0]


def true_residual(model, x, z):
    fz = torch.tanh(model.body(z) + x)
    return ((fz - z).norm(dim=1) / fz.norm(dim=1)).max().item()


@pytest.mark.parametrize("core", ["sliced", "indexing"])
@pytest.mark.parametrize(
    "options",
    [
        {"f_max_iter": 2, "grad": [3]},
        {"f_max_iter": 3, "ift": True, "f_solver": "anderson"},
        {"f_max_iter": 4, "n_states": 2, "f_solver": "broyden"},
        {"f_max_iter": 0, "grad": [5], "tau": 0.5},
        {"f_max_iter": 0, "ift": True},
    ],
    ids=str,
)
def test_a_torchdeq_solve_has_one_residual_which_is_that_of_its_state(core, options):
    model, x = Net("torchdeq", scaled(0.9)), 0.3 * torch.randn(6, WIDTH)
    model.point, model.head = torchdeq.get_deq(core=core, **options), nn.Identity()
    with watch(model, every=2) as monitor:
        z, _ = model(x), model(x)
    assert monitor.failure is None and len(radii(monitor)) == 1
    assert list(monitor.frame.residual) == pytest.approx(2 * [true_residual(model, x, z)], rel=1e-4)


def test_a_core_without_solver_steps_is_judged_by_its_unrolled_ones():
    def build():
        model = Net("torchdeq", scaled(-1.2))
        model.point = torchdeq.get_deq(f_max_iter=0, grad=[20], tau=0.5, eval_f_max_iter=9)
        return model

    def run(model):
        train(model, 2, lambda x: model(0.01 * x))

    monitor = watched_and_same(build, run, every=10)
    assert list(monitor.frame.iterations) == [20, 20] and set(monitor.frame.verdict) == {"pass"}
    assert radii(monitor) == pytest.approx([0.1], abs=0.01)
    assert audit(build(), 0.01 * torch.randn(6, WIDTH), effort="quick").verdict == "fail"


class WithItsSolver(torchdeq.core.DEQBase):
    def forward(self, func, z):
        func, z = torchdeq.core.deq_decorator(func, z, no_stat=False)
        with torch.no_grad():
            z, _, info = self.f_solver(func, z, max_iter=self.f_max_iter, tol=1e-6)
        return [func(z)], info


class WithItsOwnLoop(torchdeq.core.DEQBase):
    def forward(self, func, z_init, **kwargs):
        for _ in range(self.f_max_iter):
            z_init = func(z_init)
        return [z_init], {}


class WithAnotherSolve(torchdeq.core.DEQSliced):
    def _solve_fixed_point(self, func, z, **options):
        for _ in range(self.f_max_iter):
            z = func(z)
        return z, {}


class WithAnotherForward(torchdeq.core.DEQSliced):
    def forward(self, func, z):
        return super().forward(func, z)


@pytest.mark.parametrize(
    "core", [WithItsSolver, WithItsOwnLoop, WithAnotherSolve, WithAnotherForward]
)
def test_a_custom_core_is_watched_and_audited(core):
    def build(gain=0.5):
        model = Net("torchdeq", scaled(gain))
        model.point = core(f_max_iter=16, f_tol=1e-6)
        return model

    monitor = watched_and_same(build, partial(train, steps=2))
    assert monitor.failure is None and radii(monitor) == pytest.approx([0.5], abs=0.02)
    x = 0.01 * torch.randn(4, WIDTH)
    healthy, unstable = (audit(build(gain), x, effort="quick") for gain in (0.5, -1.2))
    assert (healthy.verdict, unstable.verdict) == ("pass", "fail")
    assert healthy.points[0].damped_radius == pytest.approx(4 * [0.5], abs=0.01)


@pytest.mark.parametrize(
    ("owner", "name", "kind", "rows"),
    [
        (figures, "measured", "torchdeq", 3),
        (figures, "ratio", "marked", 0),
        (judging, "spread", "silva", 0),
        (search.Runner, "capture", "unmarked", 0),
        (search.Runner, "capture", "marked", 3),
    ],
)
def test_a_failure_of_ours_is_one_warning(monkeypatch, tmp_path, owner, name, kind, rows):
    def fail(*args, **kwargs):
        raise MemoryError("no room")

    monkeypatch.setattr(owner, name, fail)
    with own_warnings() as messages:
        monitor = watched_and_same(lambda: Net(kind, scaled(0.5)), partial(train, steps=3), every=1)
    assert len(messages) == 1 and "watch failed" in messages[0] and "no room" in messages[0]
    assert len(monitor.frame) == rows and "no room" in monitor.failure


def test_an_adapter_that_fails_and_a_wrong_mark_are_one_warning():
    def run(model):
        train(model, 2)
        mark(torch.tanh, torch.ones(2), torch.ones(2), alpha=-1)

    for plugins in ([Adapter("broken", lambda recorder: 1 / 0)], []):
        with own_warnings() as messages:
            watched_and_same(lambda: Net("silva", scaled(0.5)), run, plugins=plugins)
        assert len(messages) == 1 and "watch failed" in messages[0]


class Raising(nn.Module):
    def __init__(self, error, after):
        super().__init__()
        self.error, self.calls = error, iter(range(after))

    def forward(self, z):
        if next(self.calls, None) is None:
            raise self.error
        return z / 2


@pytest.mark.parametrize("kind", ALL_KINDS)
@pytest.mark.parametrize(
    ("error", "after"),
    [
        (ValueError("mine"), 0),
        (KeyboardInterrupt(), 0),
        (KeyboardInterrupt(), 9),
        (SystemExit(), 0),
    ],
    ids=repr,
)
def test_the_users_exceptions_pass_through(kind, error, after):
    """After 9 calls, the interrupt comes in one of the watch's own."""
    model, forward = Net(kind, Raising(error, after), steps=4), Net.forward
    with own_warnings() as messages, pytest.raises(type(error)) as raised, watch(model):
        model(torch.randn(6, WIDTH))
    assert raised.value is error and not messages
    assert Net.forward is forward and torch.is_grad_enabled() and model.training


def test_a_warning_that_the_user_made_an_error_is_raised():
    model = Net("marked", scaled(0.99), steps=3)
    with warnings.catch_warnings(action="error"), pytest.raises(ConvergenceWarning), watch(model):
        model(torch.randn(6, WIDTH))


@pytest.mark.parametrize("kind", ["silva", "marked", "unmarked"])
def test_a_copy_or_a_pickle_holds_nothing_of_the_watch(kind):
    model, x = Net(kind, scaled(0.5)), torch.randn(6, WIDTH)
    before, after = io.BytesIO(), io.BytesIO()
    pickle.dump(copy.deepcopy(model), before)
    with watch(model, every=1) as monitor:
        model(x)
        pickle.dump(copy.deepcopy(model), after)
    assert b"silva_audit" not in after.getvalue() and len(monitor.frame) == 1
    assert torch.equal(pickle.loads(after.getvalue()).eval()(x), model.eval()(x))


def test_what_the_call_changes_in_its_arguments_changes_once():
    class Cache:
        length = 0

    class Caching(Net):
        def forward(self, x, cache):
            cache.length, cache.last = cache.length + 1, x
            return super().forward(x.mul_(2))

    model, cache, x = Caching("unmarked", scaled(0.5)), Cache(), torch.ones(6, WIDTH)
    with watch(model, every=1) as monitor:
        model(x, cache), model(model.body(x), cache)
    assert (cache.length, x.max(), len(monitor.frame)) == (2, 2, 2)


def test_lazy_layers_get_their_weights_from_the_real_call():
    monitor = watched_and_same(lambda: Net("unmarked", nn.LazyLinear(WIDTH)))
    assert monitor.failure is None and list(monitor.frame.step) == [1]


@pytest.mark.parametrize("kind", KINDS)
def test_beside_a_penalty(kind):
    def run(model):
        def forward(x):
            with penalise(model) as penalty:
                return model(x) + penalty.value

        train(model, 3, forward)

    monitor = watched_and_same(lambda: Net(kind, scaled(0.5), steps=12), run, every=2)
    assert monitor.failure is None and list(monitor.frame.step) == [0, 1, 2]


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_two_watches_at_once(kind):
    first, second = Net(kind, scaled(0.5)), Net(kind, scaled(0.25))
    with watch(first) as one, watch(second) as other:
        first(0.01 * torch.randn(6, WIDTH)), second(0.01 * torch.randn(6, WIDTH))
    assert radii(one) + radii(other) == pytest.approx([0.5, 0.25], abs=0.01)


class Scriptable(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = scaled(0.5)

    def forward(self, x):
        z = x
        for _ in range(4):
            z = nn.functional.relu(self.body(z) + x)
        return z


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_under_transforms_tracers_and_torchscript():
    model, x = Scriptable(), torch.randn(6, WIDTH)
    expected = model(x)
    with watch(model) as monitor:
        assert torch.allclose(torch.vmap(model)(x), expected, atol=1e-6)
        traced = torch.jit.trace(model, x, check_trace=False)
        for twin in (traced, torch.jit.script(model), torch.fx.symbolic_trace(model)):
            assert torch.equal(twin(x), expected)
    assert monitor.failure is None and monitor.frame.empty


@pytest.mark.skipif(not torch.distributed.is_available(), reason="torch has no processes here")
def test_no_extra_call_talks_to_other_processes():
    """They would wait for ever. The group here is torch's stand-in, which opens no connection."""

    class Averaging(nn.Module):
        sums = 0

        def forward(self, z):
            torch.distributed.all_reduce(z.detach().sum())
            Averaging.sums += 1
            return z / 2

    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        model = Net("marked", Averaging(), steps=5)
        with own_warnings() as messages, watch(model):
            train(model, 2)
    finally:
        torch.distributed.destroy_process_group()
    assert Averaging.sums == 10
    assert len(messages) == 1 and "talks to other processes" in messages[0]


def test_an_attribute_that_refuses_to_be_written_to_is_left_whole():
    class Frozen(dict):
        def update(self, *args):
            raise TypeError("frozen")

    model = Net("marked", scaled(0.5))
    model.config = Frozen(width=WIDTH)
    with watch(model) as monitor:
        train(model, 2)
    assert monitor.failure is None and model.config == {"width": WIDTH}
