"""The callbacks, under the real trainers."""

import copy
import json
import os
import pickle
import subprocess
import sys
from unittest import mock

import lightning
import pandas as pd
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader

from silva_audit import AuditError
from silva_audit.callbacks import lightning as for_lightning
from silva_audit.callbacks import transformers as for_transformers
from tests.watch.training import WIDTH, Net, ending, scaled, seed

pytestmark = pytest.mark.filterwarnings("ignore")
ROWS = torch.randn(16, WIDTH, generator=torch.Generator().manual_seed(0))


def same(a, b):
    return all(torch.equal(x, y) for x, y in zip(a, b, strict=True))


class Lit(lightning.LightningModule):
    """As is usual, its steps never call the module itself."""

    def __init__(self, kind):
        super().__init__()
        self.net = Net(kind, scaled(0.5), steps=12)

    def training_step(self, x):
        loss = self.net(x).square().mean()
        self.log("train_loss", loss)
        return loss

    def validation_step(self, x):
        self.log("error", self.net(x).abs().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-2)


def fit(folder, kind, callbacks, epochs=2, resume=None, model=None, **options):
    """Return what a run leaves behind. An epoch is two steps of two batches."""
    seed()
    model = model or Lit(kind)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        accumulate_grad_batches=2,
        log_every_n_steps=2,
        callbacks=[*callbacks, ModelCheckpoint(folder, "last", enable_version_counter=False)],
        logger=CSVLogger(folder, version=0),
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    trainer.fit(model, DataLoader(ROWS, 4, shuffle=True), DataLoader(ROWS, 8), ckpt_path=resume)
    return ending(model)


@pytest.mark.parametrize(("kind", "precision"), [("torchdeq", "bf16-mixed"), ("unmarked", "32")])
def test_lightning(tmp_path, kind, precision):
    callback = for_lightning.WatchCallback(every=2, path=tmp_path / "page.html")
    plain = fit(tmp_path / "plain", kind, [], precision=precision)
    assert same(plain, fit(tmp_path, kind, [callback], precision=precision))
    monitor = callback.monitor
    training, validation = (monitor.frame[monitor.frame.training == mode] for mode in (True, False))
    assert monitor.failure is None and set(monitor.frame.verdict) == {"pass"}
    assert list(training.step) == ([0, 2] if kind == "unmarked" else [0, 0, 1, 1, 2, 2, 3, 3])
    assert list(training.dropna().step) == [0, 2] and set(validation.step) == {1, 3}
    logs = pd.read_csv(tmp_path / "lightning_logs" / "version_0" / "metrics.csv").set_index("step")
    point = monitor.solves[0].point
    radii = logs[f"silva/{point}/damped_radius"].dropna()
    assert radii.to_dict() == pytest.approx(
        training.set_index("step").damped_radius.dropna().to_dict()
    )
    assert list(logs[f"silva/val/{point}/residual"].dropna().index) == [1, 3]
    noted = {(row.metric_name, row.training, row.step): row.metric for row in monitor.logged}
    assert {key[:2] for key in noted} == {("loss", True), ("error", False)}
    assert noted["loss", True, 3] == pytest.approx(logs.train_loss.dropna()[3], rel=0.01)
    assert noted["error", False, 3] == pytest.approx(logs.error.dropna()[3])
    assert "Training of Lit" in (tmp_path / "page.html").read_text()


def test_a_sampled_residual_is_logged_with_the_step_that_it_was_measured_at(tmp_path):
    """It is due at every third step, and Lightning logs at the odd ones."""
    fit(tmp_path, "marked", [for_lightning.WatchCallback(every=120)], epochs=4)
    logs = pd.read_csv(tmp_path / "lightning_logs" / "version_0" / "metrics.csv").set_index("step")
    assert list(logs["silva/point/residual"].dropna().index) == [0, 3, 6]

    reporter, callback = Reporter(), for_transformers.WatchCallback(every=120)
    run_trainer(tmp_path / "trainer", "marked", [reporter, callback], logging_steps=4)
    logged = next(log for log in reporter.logs if "silva/point/residual" in log)
    assert (logged["step"], logged["silva/measured_at_step"]) == (4, 3)


def test_lightning_resumes_copies_and_survives_a_page_that_cannot_be_written(tmp_path):
    class Copying(lightning.Callback):
        def on_train_epoch_end(self, trainer, pl_module):
            assert b"silva_audit" not in pickle.dumps(copy.deepcopy(pl_module))
            assert pickle.loads(pickle.dumps(first)).monitor is None

    first = for_lightning.WatchCallback()
    fit(tmp_path, "silva", [first, Copying()], epochs=1)
    assert "WatchCallback" in torch.load(tmp_path / "last.ckpt", weights_only=True)["callbacks"]
    second = for_lightning.WatchCallback(path=tmp_path / "last.ckpt" / "page.html")
    with pytest.warns(UserWarning, match="callback failed"):
        fit(tmp_path, "silva", [second], resume=tmp_path / "last.ckpt")
    frame = second.monitor.frame
    assert list(frame[frame.training].step) == [0, 0, 1, 1, 2, 2, 3, 3]
    assert frame[: len(first.monitor.solves)].equals(first.monitor.frame)


def test_lightning_ends_the_watch_when_training_raises(tmp_path):
    class Failing(Lit):
        def validation_step(self, x):
            raise ValueError("mine")

    callback, forward = for_lightning.WatchCallback(every=10), Net.forward
    with pytest.raises(ValueError, match="mine"):
        fit(tmp_path, "", [callback], model=Failing("marked"), num_sanity_val_steps=0)
    assert Net.forward is forward and len(callback.monitor.solves) == 4


@pytest.mark.parametrize("has_hook", [False, True])
@mock.patch.dict(os.environ)  # Lightning sets the variables that tell other trainers to use DDP.
def test_lightning_under_ddp_does_not_repeat_the_training_step(tmp_path, has_hook):
    """DDP sends it through `forward`. The group is this process alone."""

    class Looping(Lit):
        steps = 0

        def forward(self, x):
            z = x
            for _ in range(12):
                z = torch.tanh(self.net.body(z) + x)
            return z

        def training_step(self, x):
            Looping.steps += 1
            return self.forward(x).square().mean()

    model, callback = Looping("unmarked"), for_lightning.WatchCallback(every=1)
    model.net.head.requires_grad_(False)
    if has_hook:
        model.register_forward_hook(lambda *_: None)
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", world_size=1, rank=0)
    try:
        fit(tmp_path, "", [callback], epochs=1, model=model, strategy="ddp", devices=1)
    finally:
        torch.distributed.destroy_process_group()
    assert callback.monitor.failure is None and Looping.steps == 4
    assert [solve.step for solve in callback.monitor.solves if solve.training] == [0, 1]


class Regressor(Net):
    def forward(self, x, labels=None):
        output = super().forward(x)[:, 0]
        return {"loss": nn.functional.mse_loss(output.float(), labels), "logits": output}


class Reporter(transformers.TrainerCallback):
    """Stands where the trainer puts TensorBoard and the like: before the user's callbacks."""

    def __init__(self):
        self.logs = []

    def on_log(self, args, state, control, logs, **_):
        self.logs.append({**logs, "step": state.global_step})


def run_trainer(folder, kind, callbacks, steps=4, resume=None, logging_steps=1, **options):
    seed()
    model, data = Regressor(kind, scaled(0.5), steps=12), [{"x": x, "labels": x[0]} for x in ROWS]
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        max_steps=steps,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        logging_steps=logging_steps,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=2,
        disable_tqdm=True,
        report_to=[],
        **options,
    )
    trainer = transformers.Trainer(
        model, arguments, train_dataset=data, eval_dataset=data, callbacks=callbacks
    )
    trainer.train(resume)
    return ending(model)


@pytest.mark.parametrize(("kind", "bf16"), [("silva", False), ("unmarked", True)])
def test_the_hugging_face_trainer(tmp_path, kind, bf16):
    reporter, callback = Reporter(), for_transformers.WatchCallback(every=4)
    plain = run_trainer(tmp_path / "plain", kind, [], bf16=bf16)
    assert same(plain, run_trainer(tmp_path, kind, [reporter, callback], bf16=bf16))
    monitor = callback.monitor
    measured, point = monitor.frame.dropna(), monitor.solves[0].point
    assert monitor.failure is None and set(monitor.frame.verdict) == {"pass"}
    assert list(measured[measured.training].step) == [1, 4]
    assert list(measured[~measured.training].step) == [2, 4]
    stored = json.loads((tmp_path / "checkpoint-4" / "trainer_state.json").read_text())
    for logs in (reporter.logs, stored["log_history"]):
        assert [log["step"] for log in logs if f"silva/{point}/damped_radius" in log] == [1, 4]
        assert [log["step"] for log in logs if f"eval_silva/{point}/residual" in log] == [2, 4]
    losses = [
        (log["step"], "loss" in log, "loss", log.get("loss", log.get("eval_loss"))) for log in logs
    ]
    assert monitor.logged == losses


def test_the_hugging_face_trainer_resumes(tmp_path):
    run_trainer(tmp_path, "marked", [for_transformers.WatchCallback(every=10)], steps=2)
    callback = for_transformers.WatchCallback(every=10)
    run_trainer(tmp_path, "marked", [callback], resume=True)
    frame = callback.monitor.frame
    assert list(frame[frame.training].step) == [1, 1, 2, 2, 3, 3, 4, 4]


def test_a_wrong_argument_is_an_error_before_training():
    with pytest.raises(AuditError, match="every"):
        for_transformers.WatchCallback(every=0)


def test_no_trainer_is_imported_before_its_callback():
    code = (
        "import sys, silva_audit.callbacks.lightning_hooks; from silva_audit import *;"
        "assert not {'lightning', 'pytorch_lightning', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
