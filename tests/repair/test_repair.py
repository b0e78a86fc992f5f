"""`repair` from Python. Residuals and answers are measured here, on samples that it never saw."""

from functools import partial

import pytest
import torch
import torchdeq
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from silva_audit import AuditError, Settings, repair
from silva_audit.capture.runner import Runner
from silva_audit.engine.plan import make_plan
from silva_audit.engine.repair import run, tolerances
from silva_audit.engine.repair.blends import blend_of
from silva_audit.engine.repair.comparison import compare
from silva_audit.engine.repair.observation import observe
from silva_audit.engine.repair.tuning import Round
from silva_audit.runtime.call import Call
from silva_audit.runtime.subject import Subject
from tests.repair import slow
from tests.repair.slow import RULES, rings, rows, worst_residual

UNSEEN = rows(200, seed=2)


def weights(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


def changed(model, before):
    return {k for k, value in model.state_dict().items() if not torch.equal(value, before[k])}


@pytest.mark.parametrize(
    ("build", "tuned"),
    [
        (slow.Silva, {"point.state_network.0.weight", "point.input_encoder.weight"}),
        (partial(slow.TorchDEQ, "weight_norm"), {"body.weight_g", "body.weight_v", "stem.weight"}),
        (slow.InTwoParts, {"body.weight", "stem.weight"}),
        (slow.Net, {"body.weight"}),
        (slow.Marked, {"body.weight"}),
        (slow.Derived, {"body.weight", "stem.weight"}),
        (slow.WithoutGradient, {"body.weight"}),
    ],
)
def test_fine_tuning_makes_unseen_samples_converge_with_the_same_answers(build, tuned):
    model = build().eval()
    before, answers, random = weights(model), model(UNSEEN).detach(), torch.get_rng_state()
    assert worst_residual(model, UNSEEN) > 3e-3

    result = repair(model, rows(), **RULES)

    assert not changed(model, before) and torch.equal(torch.get_rng_state(), random)
    assert (result.before.verdict, result.after.verdict, result.succeeded) == ("fail", "pass", True)
    assert len(result.after.samples) == 20 and not result.changes
    result.apply(model)
    assert {name for name in changed(model, before) if "bias" not in name} == tuned
    assert worst_residual(model, UNSEEN) < 1e-3
    assert (model(UNSEEN) - answers).square().mean() < 0.01 * answers.var()
    assert max(result.after.points[0].damped_radius) > 0.1, "it overshot by far"


def test_the_held_out_samples_are_never_trained_on(monkeypatch):
    """Other values in the held-out rows give the very same weights."""
    splits = []
    split_data = run.split_data
    monkeypatch.setattr(run, "split_data", lambda *a: splits.append(split_data(*a)) or splits[-1])
    x = rows()
    first = repair(slow.Silva(), x, rounds=1, **RULES)
    is_held_out = torch.isin(x[:, 0], splits[0].held_out[0].args[0][:, 0])
    second = repair(slow.Silva(), torch.where(is_held_out[:, None], 0.5 * x, x), rounds=1, **RULES)
    assert is_held_out.sum() == 20 and first.weights
    assert first.after.points[0].residual != second.after.points[0].residual
    assert all(torch.equal(value, second.weights[name]) for name, value in first.weights.items())


@pytest.mark.parametrize(
    ("build", "allowed", "setting"),
    [
        (partial(slow.Silva, tol=0.05, steps=40), None, "tol"),
        (partial(slow.TorchDEQ, tol=0.05, steps=40), None, "f_tol"),
        (slow.Net, 60, "steps"),
    ],
)
def test_solver_settings_come_first_where_the_steps_are_allowed(build, allowed, setting):
    result = repair(build(), rows(), max_steps=allowed, **RULES)
    assert result.succeeded and not result.weights
    assert [setting in change for change in result.changes.values()] == [True]
    other = build().eval()
    assert worst_residual(other, UNSEEN) > 3e-3
    result.apply(other)
    assert worst_residual(other, UNSEEN) < 1e-3


def test_a_budget_below_the_models_own_is_set_and_trained_for():
    model = slow.Silva(steps=40)
    result = repair(model, rows(), max_steps=8, **RULES)
    result.apply(model)
    assert result.succeeded and model.point.config.max_iter == 8
    assert worst_residual(model, UNSEEN) < 1e-3


def test_a_setting_that_is_written_in_the_code_is_told_and_not_claimed():
    result = repair(slow.Literal(), rows(), max_steps=60, rounds=0, **RULES)
    assert not result.succeeded and not result.changes
    assert "an edit of the code" in str(result) and "Still fail, not-converged" in str(result)


@pytest.mark.parametrize(("count", "judged"), [(200, 40), (300, 100), (600, 120)])
def test_enough_is_held_out_for_one_sample_to_be_a_point_where_it_can_be_spared(count, judged):
    assert len(repair(slow.Silva(steps=60), rows(count), **RULES).after.samples) == judged


def test_the_summary_gives_shares_as_percentages_and_calls_only_a_budget_allowed():
    model, x = slow.Net(), rows()
    result = repair(model, x, labels=model(x).argmax(1), rounds=0, **RULES)
    text = " ".join(str(result).split())
    assert "Judged on 20 held-out samples. Before" in text
    assert "Metric: accuracy 100% 100%" in text and "100% of the predictions stayed" in text
    assert "Steps run 8 8" in text and "Steps allowed" not in text
    assert "steps, and max-steps is 8." in text
    text = " ".join(str(repair(slow.Silva(steps=60), x, **RULES)).split())
    assert "Steps allowed 60 60" in text


def test_a_model_that_passes_is_left_alone():
    result = repair(slow.Silva(steps=60), rows(), **RULES)
    assert result.succeeded and not result.weights and not result.changes
    assert str(result).startswith("NOTHING TO REPAIR")


def test_a_failure_among_the_training_samples_is_not_passed_over():
    """The second batch is held out. Its large inputs saturate tanh, and so converge at once."""
    batches = [rows(4, seed) for seed in range(5)]
    batches[1] = 1e4 * batches[1]
    result = repair(slow.Silva(), batches, rounds=0, **RULES)
    assert result.after.verdict == "pass" and not result.succeeded
    assert "other samples still do not" in str(result)


def test_a_pass_with_other_answers_is_no_success():
    model = slow.Silva()
    model.head = nn.Linear(slow.WIDTH, 1)
    model.head.weight.data = torch.tensor([[0.0, 0, 0, 1]])  # It reads only the slow mode.
    x = rows()
    result = repair(model, x, labels=model(x).detach(), allowed_loss=1e-5, rounds=1, **RULES)
    assert result.after.verdict == "pass" and not result.answers.held and not result.succeeded
    assert result.answers.measure == "explained variance"
    assert result.after.quality.value > result.before.quality.value
    assert "did not hold" in str(result) and "predictions stayed" not in str(result)


def test_without_labels_changed_predictions_count_however_unsure_the_model_was():
    model = slow.Silva()
    model.head = nn.Linear(slow.WIDTH, 2, bias=False)
    model.head.weight.data = 1e-3 * torch.eye(slow.WIDTH)[:2]
    subject, plan, call = Subject(model), make_plan(Settings()), Call((UNSEEN,))
    runner = Runner(subject, plan.adapters, seed=0)
    earlier = observe(runner, call, plan)
    model.head.weight.data *= -1
    change = compare([earlier], [observe(runner, call, plan)], allowed=0.01)
    assert change.agreement == 0 and not change.held and change.movement > 1


def test_a_random_transition_is_named_as_a_fault_of_the_code():
    model = slow.Silva()
    model.point.output_activation = lambda z: nn.functional.dropout(z.tanh(), 0.5)
    result = repair(model, rows(), effort="quick")
    assert not result.succeeded and not result.weights and "edit the code" in str(result)


@pytest.mark.parametrize(
    ("layer", "rule"),
    [(nn.Dropout(0.5), "random-transition"), (nn.BatchNorm1d(slow.WIDTH), "stateful-transition")],
)
def test_a_fault_that_shows_only_in_train_mode_gets_its_remedy_and_no_tuning(layer, rule):
    model = slow.Silva()
    model.point.state_network.append(layer)
    result = repair(model, rows(), effort="quick")
    assert not result.succeeded and not result.steps
    assert f"No setting or weight cures {rule}, so none was tried. Replace it" in str(result)


def test_advice_is_not_called_unused_for_a_solver_that_was_changed():
    result = repair(slow.Silva(steps=6), rows(), max_steps=8, **RULES)
    assert result.succeeded and result.weights and result.changes["point"]["max_iter"] == 8
    assert "Changed the solver" in str(result) and "not done" not in str(result)


def test_a_pass_without_room_says_so():
    limit = 1.1 * worst_residual(slow.Silva(), rows())
    result = repair(slow.Silva(), rows(), max_residual=limit, rounds=0, **RULES)
    assert result.succeeded and "little room" in str(result)
    assert "little room" not in str(repair(slow.Silva(steps=60), rows(), **RULES))


@pytest.mark.parametrize(("steps", "has_room"), [(270, False), (450, True)])
def test_a_small_residual_that_hides_a_distance_near_the_limit_leaves_little_room(steps, has_room):
    """For z = 0.98 z + u from 0, the relative distance is 0.98^steps, and the residual 2% of it."""
    model = slow.Silva(tol=1e-9, steps=steps)
    model.point.output_activation = nn.Identity()
    model.point.state_network[0].weight.data = 0.98 * torch.eye(slow.WIDTH)
    result = repair(model, rows(), rounds=0, effort="quick")
    assert result.succeeded and result.after.samples.residual.max() < 2e-4
    assert ("little room" in str(result)) != has_room


def test_blends_differ_from_their_rows_and_stay_within_each_features_range():
    x, mask = rows().exp(), torch.ones(100, 3, dtype=torch.bool)
    x[0, 0] = float("nan")
    blend, same_mask = blend_of(Call((x, mask))).args
    assert (
        same_mask is mask and blend.isnan().sum() == 1 and (blend != x)[:, 1:].float().mean() > 0.9
    )
    assert (blend[:, 1:] >= x[:, 1:].amin(0)).all() and (blend[:, 1:] <= x[:, 1:].amax(0)).all()


def test_a_loader_is_split_by_its_batches_and_its_labels_are_scored():
    model, x = slow.Silva().requires_grad_(False), rows(100)
    loader = DataLoader(TensorDataset(x, model(x).argmax(1)), batch_size=10)
    result = repair(model, loader, **RULES)
    assert result.succeeded and result.after.quality.samples == 20
    assert result.answers.measure == "accuracy" and not model.head.weight.requires_grad


@pytest.mark.parametrize(("count", "nodes", "judged"), [(20, 3, 4), (1, 30, 1)])
def test_graphs_are_held_out_whole(count, nodes, judged):
    model = slow.OnGraphs()
    result = repair(model, rings(count, nodes), **RULES)
    assert result.succeeded and len(result.after.samples) == judged
    assert result.is_for_one_sample == (count == 1) == ("no other is shown" in str(result))
    assert str(result).startswith("REPAIRED FOR THIS ONE SAMPLE" if count == 1 else "REPAIRED:")
    unseen = rings(count, nodes, seed=2)[:2]
    assert worst_residual(model, *unseen) > 2e-3
    result.apply(model)
    assert worst_residual(model, *unseen) < 1e-3


@pytest.mark.parametrize("last_step", [15, 35])
def test_an_interrupted_repair_leaves_the_model_and_resumes_to_the_very_same_weights(
    monkeypatch, tmp_path, last_step
):
    """It is stopped in the middle of a step, of the first round or the second."""
    choices = {"checkpoint": tmp_path / "progress", "rounds": 2, "allowed_loss": 0.5, **RULES}
    monkeypatch.setattr(
        tolerances, "SAFE_LOSS_SHARE", -1
    )  # No round is good enough to be the last.
    monkeypatch.setattr(tolerances, "ROUND_STEPS", 20)
    uninterrupted = repair(slow.Silva(), rows(), **choices | {"checkpoint": None})
    update, steps = Round._update_model, []

    def interrupted_once(self):
        update(self)
        steps.append(self.steps)
        if len(steps) == last_step:
            raise KeyboardInterrupt

    monkeypatch.setattr(Round, "_update_model", interrupted_once)
    model = slow.Silva()
    before = weights(model)
    with pytest.raises(KeyboardInterrupt):
        repair(model, rows(), **choices)
    assert not changed(model, before) and model.training
    result = repair(model, rows(), **choices)
    assert steps[last_step] == 10 and result.steps == 40 and "interrupted" in str(result)
    torch.testing.assert_close(result.weights, uninterrupted.weights, rtol=0, atol=0)
    other = repair(model, rows(seed=3), **choices | {"rounds": 0})
    assert not other.weights, "a checkpoint of other data was used"


@pytest.mark.parametrize(
    ("inputs", "choices", "cause"),
    [
        (None, {}, "real inputs"),
        (rows(0), {}, "empty"),
        (torch.ones(9, 5), {}, "forward pass failed"),
        (rows(), {"max_steps": 0}, "max-steps"),
        (rows(), {"rounds": 1.5}, "rounds"),
        (rows(), {"allowed_loss": float("nan")}, "allowed-loss"),
        (rows(), {"max_step": 3}, "unknown key"),
        (rows(), {"labels": torch.zeros(7, dtype=torch.long)}, "labels"),
    ],
)
def test_bad_input_gets_one_clear_error(inputs, choices, cause):
    with pytest.raises(AuditError, match=cause):
        repair(slow.Silva(), inputs, **choices, **RULES)


def test_a_repair_is_refused_by_another_architecture():
    result, other = repair(slow.Silva(), rows(), rounds=1, **RULES), slow.Net()
    with pytest.raises(AuditError, match="no parameter point"):
        result.apply(other)


def test_too_few_samples_are_not_tuned_on():
    result = repair(slow.Silva(), rows(10), **RULES)
    assert not result.succeeded and not result.weights and "Give at least 100" in str(result)


def test_nan_in_the_inputs_is_named_and_not_tuned_on():
    result = repair(slow.Silva(), rows() * float("nan"), effort="quick")
    assert not result.succeeded and not result.steps and "NaN or Inf in the inputs" in str(result)


class OwnCore(torchdeq.core.DEQBase):
    def forward(self, func, z):
        func, z = torchdeq.core.deq_decorator(func, z, no_stat=False)
        with torch.no_grad():
            z, _, info = self.f_solver(func, z, max_iter=self.f_max_iter, tol=1e-6)
        return [z], info


class OwnForward(torchdeq.core.DEQSliced):
    def forward(self, func, z):
        return super().forward(func, z)


@pytest.mark.parametrize("core", [OwnCore, OwnForward])
def test_a_torchdeq_core_with_a_forward_of_its_own_is_fine_tuned(core):
    model = slow.TorchDEQ().eval()
    model.deq = core(f_max_iter=model.deq.f_max_iter, f_tol=1e-6).eval()
    assert worst_residual(model, UNSEEN) > 3e-3
    result = repair(model, rows(), **RULES)
    assert result.succeeded, str(result)
    result.apply(model)
    assert worst_residual(model, UNSEEN) < 1e-3
