import copy
import json
import random
import warnings
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

from silva_audit import AuditError, Settings, audit, watch
from silva_networks.solvers import ConvergenceWarning
from tests.watch.training import ALL_KINDS, KINDS, WIDTH, Net, scaled, train, watched_and_same


class Jitter(nn.Module):
    def forward(self, z):
        return z * random.uniform(0.4, 0.5)


class OwnNoise(nn.Module):
    def __init__(self):
        super().__init__()
        self.torch, self.numpy = torch.Generator().manual_seed(0), np.random.default_rng(0)

    def forward(self, z):
        return z * (self.numpy.uniform(0.4, 0.5) + torch.rand(1, generator=self.torch) / 10)


BODIES = {
    "generators of its own": lambda: nn.Sequential(scaled(1), OwnNoise()),
    "python's generator": lambda: nn.Sequential(scaled(1), Jitter()),
    "plain": lambda: scaled(0.5),
    "dropout": lambda: nn.Sequential(scaled(0.5), nn.Dropout(0.3)),
    "batch norm": lambda: nn.Sequential(nn.BatchNorm1d(WIDTH), scaled(0.1)),
    "spectral norm": lambda: nn.Sequential(spectral_norm(nn.Linear(WIDTH, WIDTH)), scaled(0.5)),
    "old spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(WIDTH, WIDTH)),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize("kind", ALL_KINDS)
def test_training_is_the_same_bit_for_bit(kind, body):
    monitor = watched_and_same(lambda: Net(kind, BODIES[body](), steps=8), every=3)
    assert monitor.failure is None
    if kind != "unmarked":
        assert list(monitor.frame.step) == [0, 1, 2, 3, 4]
    elif "generator" not in body:  # Its step changes, so an audit finds no point there either.
        assert list(monitor.frame[monitor.frame.training].step) == [0, 3]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", KINDS)
def test_the_frame_and_the_flat_dict_hold_the_true_figures(kind):
    model, x = Net(kind, scaled(0.5)), torch.randn(6, WIDTH)
    z = torch.zeros_like(x)
    for _ in range(100):
        z = torch.tanh(0.5 * z + x)
    with watch(model, every=3) as monitor:
        for _ in range(7):
            model(x)
    model(x)
    frame = monitor.frame
    assert list(frame.point) == ["point"] * 7
    assert frame.residual.max() < 1e-4 and frame.iterations.between(5, 30).all()
    assert list(frame.dropna().step) == [0, 3, 6]
    radius = (0.5 * (1 - z**2)).max().item()
    assert list(frame.dropna().damped_radius) == pytest.approx([radius] * 3, abs=1e-2)
    last = frame.iloc[-1]
    assert monitor.metrics() == {
        f"silva/point/{name}": last[name] for name in ("residual", "iterations", "damped_radius")
    }


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
def test_the_distribution_over_the_samples(kind, tmp_path):
    """The smaller a row's input, the more slowly it converges."""
    model, x = Net(kind, scaled(0.95)), torch.logspace(-2, 0, 9)[:, None].expand(9, WIDTH)
    z = torch.zeros_like(x)
    for _ in range(30):
        z = torch.tanh(0.95 * z + x)
    fz = torch.tanh(0.95 * z + x)
    residuals, radii = (1 - z / fz)[:, 0], 0.95 * (1 - fz[:, 0] ** 2)
    with watch(model, every=2) as monitor:
        model(x)
        latest = monitor.metrics("", distribution=True)
        model(x)
    assert list(monitor.frame.converged) == 2 * [(residuals <= 1e-3).double().mean().item()]
    assert list(monitor.frame.residual_p95) == pytest.approx(
        2 * [residuals.quantile(0.95).item()], rel=0.2
    )
    assert latest["point/damped_radius_median"] == pytest.approx(radii.median().item(), abs=0.01)
    monitor.save(tmp_path / "run.html")
    page = (tmp_path / "run.html").read_text()
    assert "Share converged" in page and "point, median" in page


@pytest.mark.parametrize("kind", KINDS)
def test_each_trouble_warns_once_at_its_first_step(kind, tmp_path):
    body = scaled(0.5)
    model, x = Net(kind, body), 0.01 * torch.randn(6, WIDTH)
    with warnings.catch_warnings(record=True, action="always") as caught:
        with watch(model, every=1) as monitor:
            for gain in (0.5, 0.5, -0.995, -0.995, -1.02, -1.02):
                body.weight.data = gain * torch.eye(WIDTH)
                model(x)
        messages = [str(w.message).split(":")[0] for w in caught if "At step" in str(w.message)]
    assert messages == [
        "At step 2, point is near instability",
        "At step 2, point is not converging",
        "At step 4, point is unstable",
    ]
    monitor.save(tmp_path / "run.html")
    assert "First failure: step 2." in (tmp_path / "run.html").read_text()


def test_anderson_past_the_limit_of_plain_iteration_is_not_called_a_failure():
    model = Net("silva", scaled(-1.2), "anderson")
    with pytest.warns(ConvergenceWarning, match="under plain iteration"), watch(model) as monitor:
        model(0.01 * torch.randn(6, WIDTH))
    assert list(monitor.frame.verdict) == ["inconclusive"]


def test_a_radius_that_cannot_be_measured_says_why():
    model = Net("silva", BODIES["dropout"]())
    with pytest.warns(ConvergenceWarning) as caught, watch(model):
        model(torch.randn(6, WIDTH))
    assert any("no measurable radius: two calls of f" in str(w.message) for w in caught)


def test_a_radius_on_the_limit_is_neither_stable_nor_unstable():
    model = Net("silva", scaled(-1.0))
    with pytest.warns(ConvergenceWarning, match="straddles"), watch(model) as monitor:
        model(torch.zeros(6, WIDTH))
    assert list(monitor.frame.verdict) == ["inconclusive"]
    assert "silva/point/damped_radius" not in monitor.metrics()


def test_a_state_that_is_not_finite_is_recorded(tmp_path):
    model, x = Net("silva", scaled(0.5)), torch.randn(6, WIDTH)
    x[2] = torch.nan
    with pytest.warns(ConvergenceWarning) as caught, watch(model) as monitor:
        model(x), model(x)
    assert any("residual is not finite" in str(w.message) for w in caught)
    assert list(monitor.frame.verdict) == ["fail", "fail"]
    monitor.save(tmp_path / "run.html")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", KINDS)
def test_autocast_raises_no_false_alarm(kind, dtype):
    model = Net(kind, scaled(-0.6))
    with watch(model, every=2) as monitor, torch.autocast("cpu", torch.bfloat16):
        for _ in range(3):
            model(0.1 * torch.randn(6, WIDTH, dtype=dtype))
    assert set(monitor.frame.verdict) == {"pass"}
    assert monitor.metrics()["silva/point/damped_radius"] == pytest.approx(0.6, abs=0.02)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
def test_training_under_autocast_is_the_same(kind):
    ends = []
    for watched in (False, True):
        torch.manual_seed(1)
        model = Net(kind, nn.Linear(WIDTH, WIDTH))
        with watch(model, every=2) if watched else nullcontext():
            for _ in range(3):
                with torch.autocast("cpu", torch.bfloat16):
                    loss = model(torch.randn(6, WIDTH)).float().square().mean()
                loss.backward()
        ends.append([p.grad for p in model.parameters()])
    torch.testing.assert_close(*ends, rtol=0, atol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_validation_in_inference_mode_puts_the_radius_off(kind):
    model, x = Net(kind, scaled(0.5)), torch.randn(6, WIDTH)
    with watch(model, every=100) as monitor:
        with torch.inference_mode():
            model.eval()(x)
        model.train()(x)
    frame = monitor.frame
    assert (list(frame.training), list(frame.damped_radius.notna())) == ([False, True],) * 2


@pytest.mark.parametrize("kind", KINDS)
def test_saving_copying_and_auditing_inside_the_block(kind, tmp_path):
    model, x = Net(kind, scaled(0.5)).eval(), torch.randn(6, WIDTH)
    outside = audit(model, x, effort="quick")
    with watch(model, every=10) as monitor:
        expected = model(x)
        # TorchDEQ's cores cannot be pickled, watched or not.
        torch.save(model.state_dict() if kind == "torchdeq" else model.head, tmp_path / "a.pt")
        if kind == "silva":
            torch.save(model.point, tmp_path / "b.pt")
            assert b"silva_audit" not in (tmp_path / "b.pt").read_bytes()
        twin = copy.deepcopy(model)
        inside = audit(model, x, effort="quick")
        model(x)
    assert inside.to_dict()["points"] == outside.to_dict()["points"]
    assert inside.verdict == "pass"
    assert torch.equal(twin(x), expected)
    assert len(monitor.frame) == 2
    assert not any("forward" in vars(module) for module in model.modules())


def test_another_model_in_the_block_is_left_out_and_settings_hold():
    model, other = Net("silva", scaled(0.5)), Net("silva", scaled(0.5))
    with (
        pytest.warns(ConvergenceWarning, match="is unstable"),
        watch(model, settings=Settings(max_radius=0.1)) as monitor,
    ):
        other(torch.randn(6, WIDTH)), model(torch.randn(6, WIDTH))
    assert len(monitor.frame) == 1


def test_a_healthy_timeline_and_an_empty_one(tmp_path):
    model = Net("silva", scaled(0.5))
    with watch(model) as monitor:
        monitor.save(tmp_path / "empty.html")
        assert monitor.frame.empty and monitor.metrics() == {}
        train(model)
    monitor.save(tmp_path / "run.html")
    assert "Nothing was judged" in (tmp_path / "empty.html").read_text()
    assert "Nothing failed at the" in (tmp_path / "run.html").read_text()


@pytest.mark.parametrize("arguments", [(torch.tanh,), (nn.Tanh(), 0), (nn.Tanh(), "5")])
def test_bad_arguments(arguments):
    with pytest.raises(AuditError, match="watch takes"), watch(*arguments):
        pass


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_residual_never_comes_with_an_old_radius(kind):
    model, has_radius = Net(kind, scaled(0.5)), []
    with watch(model, every=2) as monitor:
        for _ in range(4):
            model(torch.randn(6, WIDTH))
            metrics = monitor.metrics(distribution=True)
            assert metrics["silva/point/residual"] == monitor.frame.residual.iloc[-1]
            has_radius.append(sum("radius" in name for name in metrics))
    assert has_radius == [3, 0, 3, 0]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ALL_KINDS)
def test_a_step_shows_only_what_was_measured_at_it(kind):
    """At this `every`, a residual that takes a call of f is due at every third step."""
    model, shown = Net(kind, scaled(0.5), steps=12), {}
    with watch(model, every=120) as monitor:
        for step in range(8):
            x = torch.randn(6, WIDTH)
            x[2] *= torch.nan if step == 4 else 1
            model(x)
            if metrics := monitor.metrics():
                shown[step] = metrics[f"silva/{monitor.solves[0].point}/residual"]
    steps = {"silva": list(range(8)), "unmarked": [0]}.get(kind, [0, 3, 4, 6])
    assert list(shown) == list(monitor.frame.step) == steps
    assert [value < 1e-3 for value in shown.values()] == [step != 4 for step in steps]


@pytest.mark.parametrize("kind", ["torchdeq", "marked"])
def test_f_is_called_no_more_than_usual_between_the_sampled_steps(kind):
    def calls_at_each_step(is_watched):
        torch.manual_seed(0)
        model, calls = Net(kind, scaled(0.5), steps=12), []
        model.body.register_forward_hook(lambda *_: calls.__setitem__(-1, calls[-1] + 1))
        with watch(model, every=120) if is_watched else nullcontext():
            for _ in range(7):
                calls.append(0)
                model(torch.randn(6, WIDTH))
        return np.array(calls[1:])

    assert list(calls_at_each_step(True) - calls_at_each_step(False)) == [0, 0, 1, 0, 0, 1]


def test_every_batch_of_a_sampled_validation_gets_a_residual():
    model = Net("marked", scaled(0.5))
    with watch(model, every=120) as monitor:
        train(model, steps=2)
        with torch.no_grad():
            for _ in range(3):
                model.eval()(torch.randn(6, WIDTH))
    assert [(solve.step, solve.training) for solve in monitor.solves[1:]] == 3 * [(1, False)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
def test_metrics_cover_all_the_batches_of_an_update(kind):
    model, shown = Net(kind, scaled(0.5), steps=12), []
    optimiser = torch.optim.SGD(model.parameters(), 0.0)
    with watch(model, every=4) as monitor:
        for first in (1.0, torch.nan, 1.0):
            model(first * torch.randn(6, WIDTH)), model(torch.randn(6, WIDTH))
            optimiser.step()
            shown.append(monitor.metrics("", distribution=True))
    assert [each["point/converged"] for each in shown] == [1, 0.5, 1]
    assert [each["point/residual"] < 1e-3 for each in shown] == [True, False, True]
    assert ["point/damped_radius" in each for each in shown] == [True, False, True]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ALL_KINDS)
def test_a_copy_that_runs_beside_the_model_is_left_out(kind):
    model = Net(kind, scaled(0.5), steps=12)
    with watch(model, every=1) as monitor:
        teacher = copy.deepcopy(model)
        train(model, 2, lambda x: model(x) - teacher(torch.nan * x).nan_to_num().detach())
    assert [(solve.step, solve.verdict) for solve in monitor.solves] == [(0, "pass"), (1, "pass")]


@pytest.mark.parametrize("kind", ["silva", "unmarked"])
def test_validation_and_metrics_belong_to_the_training_step_before_them(kind):
    model = Net(kind, scaled(0.5))

    def validate():
        with torch.no_grad():
            for _ in range(3):
                model.eval()(torch.randn(6, WIDTH))
        monitor.log("accuracy", torch.tensor(0.5))

    with watch(model, every=2) as monitor:
        validate()
        for _ in range(2):
            train(model.train(), steps=3)
            monitor.log("loss", 2)
            validate()
    frame = monitor.frame
    measured = frame.dropna()
    assert list(measured[measured.training].step) == [0, 2, 4]
    assert sorted(set(frame[~frame.training].step)) == [0, 2, 5]
    assert monitor.logged[1:3] == [(2, True, "loss", 2.0), (2, False, "accuracy", 0.5)]
    with pytest.raises(AuditError, match="one number"):
        monitor.log("loss", torch.ones(2))


def test_a_model_that_goes_on_training_in_eval_mode_still_takes_steps():
    model = Net("silva", scaled(0.5))
    with watch(model) as monitor:
        train(model, steps=2)
        train(model.eval(), steps=2)
    assert list(monitor.frame.step) == [0, 1, 2, 3]


def test_a_resumed_run_has_the_earlier_history_and_counts_on():
    model = Net("silva", scaled(0.5))
    with watch(model, every=2) as first:
        train(model, steps=3)
        first.log("loss", 1.0)
    with watch(model, every=2) as second:
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        train(model, steps=2)
        with pytest.raises(AuditError, match="not the history"):
            second.load_state_dict({"solves": [[1, 2]]})
    assert list(second.frame.step) == [0, 1, 2, 3, 4]
    assert second.frame[:3].equals(first.frame) and second.logged == first.logged


def test_a_long_history_is_thinned_but_keeps_its_radii_and_its_first_failure():
    model = Net("silva", scaled(0.5))
    with watch(model, every=2) as monitor:
        train(model, steps=2)
    measured, plain = monitor.solves
    for step in range(2, 20_000):
        row = measured if step == 7777 else plain
        monitor.add(row._replace(step=step, verdict="fail" if step == 12_341 else "pass"))
    steps = [row[0] for row in monitor.state_dict()["solves"]]
    assert {0, 7777, 12_341, 19_999} <= set(steps) and 1000 < len(steps) < 2010


def test_the_headline_vouches_only_for_the_steps_that_were_measured(tmp_path):
    model = Net("unmarked", scaled(0.5))
    with watch(model, 10) as monitor:
        for _ in range(19):
            model(torch.randn(6, WIDTH))
    monitor.save(tmp_path / "run.html")
    page = (tmp_path / "run.html").read_text()
    assert "Nothing failed at the 2 measured steps, up to step 10." in page


def test_a_model_of_fixed_depth_is_not_asked_to_converge():
    model, settings = Net("unmarked", scaled(-1.2)), Settings(expect="fixed-depth")
    with warnings.catch_warnings(action="error"), watch(model, settings=settings) as monitor:
        model(0.01 * torch.randn(6, WIDTH))
    (solve,) = monitor.solves
    assert (solve.verdict, solve.converged) == ("pass", 0)


@pytest.mark.parametrize("kind", ["silva", "unmarked"])
@pytest.mark.parametrize(("every", "is_judged"), [(2000, False), (40, True)])
def test_a_run_that_ends_long_after_its_last_radius_does_not_pass(kind, every, is_judged, tmp_path):
    model = Net(kind, scaled(0.5))
    with warnings.catch_warnings(record=True, action="always") as caught:
        with watch(model, every) as monitor:
            for _ in range(60):
                model(torch.randn(6, WIDTH))
        monitor.save(tmp_path / "run.html")
    page = (tmp_path / "run.html").read_text()
    assert ("Nothing failed at the" in page) == is_judged
    assert ("last measured at step 0 of 60" in page) != is_judged
    assert ["most of the run" in str(each.message) for each in caught] == (
        [] if is_judged else [True]
    )
