import contextlib
import csv
import importlib
import multiprocessing.forkserver
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from silva_audit import Rule, finding, plugins
from silva_audit.batch.destination import Inputs
from silva_audit.batch.process import WorkerProcess
from silva_audit.batch.sweep import Processes, checkpoints, ledger
from silva_audit.batch.sweep.table import report_rows, summary_csv
from silva_audit.batch.sweep.worker import Outcome, outcome_of
from silva_audit.errors import AuditError, without_folders
from tests import forked as forking
from tests.answers.models import classifier, mostly_right, quickly, rows
from tests.cli.running import (
    COMMAND,
    FACTORY,
    enter,
    has_ended,
    install,
    layer,
    names,
    run,
    save,
    spawn,
    timeless,
    wait_until,
)
from tests.load.trainers import albert, save_distributed, train_with_transformers

# A checkpoint's first bias says what loading it does: 7 crashes, and 8 waits for the file `go`.
SCRIPTED = f"""{FACTORY}
import os, time
from pathlib import Path

def act(model, _):
    print("noise on standard output")
    cue = model.input_encoder.bias[0].item()
    if cue == 7:
        os._exit(0)
    if cue == 8:
        Path(f"waiting-{{os.getpid()}}").touch()
        while not Path("go").exists():
            time.sleep(0.02)

def scripted():
    model = build()
    model.register_load_state_dict_post_hook(act)
    return model
"""
WEIGHTS = ("run", "--model", "net.py:scripted", "--quick")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    enter(tmp_path, monkeypatch)


@pytest.fixture
def audited(monkeypatch):
    """Runs a sweep's audits in this process, which is quicker, and lists their checkpoints."""
    seen = []

    def here(self, jobs, known):
        for index, job in reversed(list(enumerate(jobs))):
            try:
                outcome = outcome_of(job, known[index], pytest.fail)
            except AuditError as error:
                outcome = Outcome(error=without_folders(str(error), job.files))
            if not outcome.unchanged:
                seen.append(job.model.name)
            yield index, outcome

    monkeypatch.setattr(Processes, "run", here)
    return seen


@pytest.fixture(scope="module")
def fork_server():
    yield
    multiprocessing.forkserver._forkserver._stop()


@pytest.fixture
def forked(fork_server, monkeypatch):
    """Runs a sweep's audits in real workers that start quickly."""
    forking.fork_workers(monkeypatch.setattr)


def table(out="reports"):
    with Path(out, "sweep.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def verdicts(out="reports"):
    return [(row["checkpoint"], row["verdict"]) for row in table(out)]


def scripted_run(*cues):
    Path("net.py").write_text(SCRIPTED)
    Path("run").mkdir()
    for epoch, cue in enumerate(cues):
        model = layer(gain=0.3 + 0.05 * epoch)
        model.input_encoder.bias.data[0] = cue
        torch.save(model.state_dict(), f"run/e{epoch}.pt")


def waiting():
    return [psutil.Process(int(path.name.split("-")[1])) for path in Path().glob("waiting-*")]


@contextlib.contextmanager
def started(*command, **options):
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_run_is_in_natural_order_with_its_first_failure_marked(audited):
    for epoch, steps in ((10, 2), (2, 100), (100, 2), (1, 100)):
        save(f"run/epoch{epoch}.pt", max_iter=steps)
    Path("run/notes.txt").touch(), Path("run/._epoch1.pt").touch()
    torch.save(torch.randn(3, 4), "run/x.pt")
    result = run("sweep", "run", "run/epoch2.pt", "--data", "run/x.pt", "--quick")
    assert result.code == 1 and "Checkpoints: 2 pass, 2 fail." in result.out
    assert verdicts() == [
        ("epoch1.pt", "pass"),
        ("epoch2.pt", "pass"),
        ("epoch10.pt", "fail"),
        ("epoch100.pt", "fail"),
    ]
    assert "Stopped converging at epoch10.pt" in Path("reports/sweep.html").read_text()
    assert 'href="sweep.html"' in Path("reports/epoch10.html").read_text()
    run("run/epoch10.pt", "--data", "run/x.pt", "--quick", "--out", "alone")
    assert 'href="sweep.html"' not in Path("alone/epoch10.html").read_text()
    assert timeless("alone/epoch10.json") == timeless("reports/epoch10.json")
    (point,) = timeless("alone/epoch10.json")["points"]
    assert float(table()[2]["residual"]) == max(point["residual"])


@pytest.mark.parametrize(
    ("files", "code"), [("good", 0), ("good mlp", 3), ("bad mlp", 1), ("bad empty good", 2)]
)
def test_the_exit_code(files, code, audited):
    save("good"), save("bad", max_iter=2), save("mlp", nn.Linear(4, 2)), Path("empty").touch()
    assert run("sweep", *files.split(), "--quick", "--format", "json").code == code
    assert [name for name, _ in verdicts()] == files.split()


def test_only_what_changed_is_redone(audited):
    def redone(*flags):
        audited.clear()
        run("sweep", "run", "--data", "x.pt", "--quick", "--format", "json", *flags)
        return sorted(audited)

    save("run/a.pt"), save("run/b.pt"), torch.save(torch.randn(3, 4), "x.pt")
    both = ["a.pt", "b.pt"]
    assert redone() == both
    first = table()
    Path("run/a.pt").touch()
    assert redone() == [] and table() == first
    save("run/b.pt", max_iter=2)
    assert redone() == ["b.pt"] and verdicts()[1] == ("b.pt", "fail")
    Path("reports/a.json").write_text("{")
    assert redone() == ["a.pt"]
    assert redone() == []  # This also drops the older records, one of which might still hold.
    ledger = Path("reports/.sweep.jsonl")
    ledger.write_bytes(ledger.read_bytes()[:-20])
    assert redone() == ["a.pt"]
    assert redone() == []
    torch.save(torch.ones(3, 4), "x.pt")
    assert redone() == both
    assert redone("--fresh") == both
    assert redone("--max-radius", "0.9") == both


def test_a_change_to_what_the_factory_imports_or_reads_is_seen(forked):
    Path("parts").mkdir()
    Path("parts/budget.py").write_text("STEPS = int(open('steps.txt').read())")
    Path("steps.txt").write_text("100")
    Path("net.py").write_text("from parts.budget import STEPS" + FACTORY.replace("100", "STEPS"))
    torch.save(layer().state_dict(), "a.pt")
    line = ["sweep", "a.pt", "--model", "net.py:build", "--quick", "--format", "json"]
    assert run(*line).code == 0
    Path("train.py").touch()
    assert "1 already up to date" in run(*line).out
    Path("steps.txt").write_text("2")
    assert run(*line).code == 1
    Path("parts/budget.py").write_text("STEPS = 100")
    assert run(*line).code == 0


SWITCHED = """
import os, torch
from safetensors.torch import load_file

def on(name):
    return os.environ.get("SWITCH") == name

class Net(torch.nn.Linear):
    def forward(self, x):
        z = torch.zeros_like(x)
        for _ in range(3 if on("steps") or (on("train steps") and self.training) else 20):
            z = torch.tanh(super().forward(z.detach() if on("detach") else z) + x)
        return z.argmax(1) if not self.training else z

def build():
    return Net(2, 2)

def rows():
    return torch.utils.data.DataLoader(load_file("x.safetensors")["x"], 2)

def score(output, labels):
    return float(on("metric"))
"""


def test_a_new_version_of_a_package_that_the_model_imported_is_seen(forked, monkeypatch):
    def is_redone(**versions):
        for name, version in versions.items():
            (site / f"{name}_kit.dist-info").mkdir(parents=True, exist_ok=True)
            (site / f"{name}_kit.dist-info/top_level.txt").write_text(name)
            (site / f"{name}_kit.dist-info/METADATA").write_text(
                f"Name: {name}-kit\nVersion: {version}\n"
            )
            (site / f"{name}.py").touch()
        result = run("sweep", "a.pt", "--model", "net.py:build", "--quick", "--format", "json")
        assert result.code == 0
        return "already up to date" not in result.out

    site = Path("site-packages").absolute()
    monkeypatch.syspath_prepend(site)
    Path("net.py").write_text("import used" + FACTORY)
    torch.save(layer().state_dict(), "a.pt")
    assert is_redone(used="1.0", unused="1.0")
    assert not is_redone(unused="1.1")
    assert is_redone(used="1.1")


def test_another_arg_is_seen(audited):
    Path("net.py").write_text(
        FACTORY.replace("build()", "build(steps, tag)").replace("100", "steps")
    )
    torch.save(layer().state_dict(), "a.pt")
    line = ("sweep", "a.pt", "--model", "net.py:build", "--quick", "--format", "json")
    for steps, tag, code, audits in (
        (100, "a", 0, 1),
        (100, "a", 0, 1),
        (100, "b", 0, 2),
        (2, "b", 1, 3),
    ):
        assert run(*line, "--arg", f"steps={steps}", "--arg", f"tag={tag}").code == code
        assert len(audited) == audits


def test_a_trainers_run_is_its_checkpoint_folders_and_then_its_final_model(audited):
    train_with_transformers(albert(), "run")
    assert Path("run/checkpoint-1/optimizer.pt").exists()
    Path("run/checkpoint-1").rename("run/checkpoint-10")
    for path in Path("run/checkpoint-2").glob("tokenizer*"):
        path.unlink()  # The run's own then serves.
    Path("lines.txt").write_text("the loop settles\nloop\n")
    line = ("sweep", "run", "--data", "lines.txt", "--select", "non-finite", "--format", "json")
    assert run(*line, "--quick").code == 0
    assert verdicts() == [("checkpoint-2", "pass"), ("checkpoint-10", "pass"), ("run", "pass")]
    audited.clear()
    Path("run/checkpoint-10/model.safetensors").unlink()
    assert run(*line, "--quick").code == 2
    assert [verdict for _, verdict in verdicts()] == ["pass", "error", "pass"]
    assert audited == ["checkpoint-10"]
    assert gathered("run/checkpoint-*") == ["run/checkpoint-2", "run/checkpoint-10"]


def test_deleting_an_old_checkpoint_folder_costs_no_audit(forked):
    Path("net.py").write_text(FACTORY)
    for step in (1, 2):
        save_distributed(layer().state_dict(), Path(f"run/checkpoint-{step}"))
    line = ("sweep", "run", "--model", "net.py:build", "--quick", "--format", "json", "--jobs", 1)
    assert run(*line).code == 0
    shutil.rmtree("run/checkpoint-1")
    assert "1 already up to date" in run(*line).out


def gathered(*paths):
    return [path.as_posix() for path in checkpoints.gather(map(Path, paths), Inputs([]))]


def test_checkpoints_without_a_suffix_beside_a_config():
    Path("run/logs").mkdir(parents=True)
    for name in ("step_10", "step_9", "optimizer.pt"):
        torch.save(torch.ones(1), f"run/{name}")
    save_file({"x": torch.ones(1)}, "run/best")
    for name in ("all_config.yaml", "net.py", "DONE", "step_11"):
        Path("run", name).touch()
    assert gathered("run") == ["run/best", "run/step_9", "run/step_10", "run/step_11"]
    assert gathered("run/all_config.yaml", "run/net.py", "run/step_9") == ["run/step_9"]


def test_a_folder_whose_save_did_not_finish_is_not_left_out():
    for name in ("step_1/.metadata", "step_2/x", "final/__0_0.distcp", "epoch_1/a.png", "logs/a"):
        Path("run", name).parent.mkdir(parents=True), Path("run", name).touch()
    assert gathered("run") == ["run/final", "run/step_1", "run/step_2"]
    assert gathered("run/final") == ["run/final"]
    Path("run/model-00001-of-00002.safetensors").touch()
    assert gathered("run") == ["run/final", "run/step_1", "run/step_2", "run"]


def test_wildcards_that_the_shell_left_are_expanded():
    for name in ("a/e10.pt", "a/e9.pt", "a/e[9].pt", "b/c/e1.pt", "a/.e1.pt"):
        Path(name).parent.mkdir(parents=True, exist_ok=True), Path(name).touch()
    assert gathered("a/e?.pt", "a/e1*") == ["a/e9.pt", "a/e10.pt"]
    assert gathered("a/e[9].pt") == ["a/e[9].pt"]
    assert gathered("**/*1.pt") == ["b/c/e1.pt"]
    assert run("sweep", "a/*.ckpt").refused("nothing matches a/*.ckpt")


@pytest.mark.parametrize("change", ["steps", "train steps", "detach", "metric", "last batch"])
def test_a_change_that_only_the_users_code_can_see_is_seen(change, audited, monkeypatch):
    def is_redone():
        audited.clear()
        line = "a.pt --model net.py:build --data net.py:rows --metric net.py:score --format json"
        assert run("sweep", *line.split(), "--quick", "--select", "non-finite").code == 0
        assert names() == [".sweep.jsonl", "a.json", "sweep.csv", "sweep.html"]
        return bool(audited)

    Path("net.py").write_text(SWITCHED)
    torch.save({"weight": 0.3 * torch.eye(2), "bias": torch.zeros(2)}, "a.pt")
    x = torch.arange(8.0).view(4, 2) / 8
    save_file({"x": x}, "x.safetensors")
    assert is_redone()
    monkeypatch.setenv("SWITCH", "nothing that matters")
    assert not is_redone()
    monkeypatch.setenv("SWITCH", change)
    if change == "last batch":
        x[-1, -1] += 1
        save_file({"x": x}, "x.safetensors")
    assert is_redone()


def test_no_older_report_looks_current_while_its_checkpoint_awaits_an_audit(audited, monkeypatch):
    line = ("sweep", save("a.pt"), save("b.pt"), "--quick", "--format", "json")
    run(*line)
    during, execute = [], Processes.run
    monkeypatch.setattr(Processes, "run", lambda *given: during.extend(names()) or execute(*given))
    save("b.pt", max_iter=2)
    assert run(*line).code == 1
    assert {"a.json", "b.previous.json"} < set(during) and "b.json" not in during
    assert "b.previous.json" not in names()


def test_a_change_to_the_plugins_is_seen(forked):
    def forget():
        plugins.installed_plugins.cache_clear(), plugins._entry_points.cache_clear()
        sys.modules.pop("extra", None)
        importlib.invalidate_caches()

    def is_redone(**environment):
        with pytest.MonkeyPatch.context() as patch:
            if environment:
                patch.syspath_prepend(environment["PYTHONPATH"])
            forget()
            result = run("sweep", "a.pt", "--quick", "--format", "json")
        forget()
        assert result.code == 0
        return "already up to date" not in result.out

    source = "from silva_audit import Format\nPLUGINS = Format('text', '.txt', str)\n"
    save("a.pt")
    assert is_redone()
    assert is_redone(**install(source))
    assert not is_redone(**install(source))
    assert is_redone(**install(source, version="1.1"))
    assert is_redone(**install(source.replace("str", "repr"), version="1.1"))
    assert is_redone()


def test_no_pass_is_reused_while_a_plugins_rule_takes_part(audited, monkeypatch):
    def judge(point, settings):
        return [finding(os.environ["STATUS"], "As the environment says.")]

    rule = Rule("on-request", "fail", "summary", "meaning", "formula", (), (), judge_point=judge)
    for module in (plugins, ledger):
        monkeypatch.setattr(module, "installed_plugins", lambda: (rule,))
    line = ("sweep", save("a.pt"), "--quick", "--format", "json", "--select", "on-request")
    for status, code in (("pass", 0), ("fail", 1)):
        monkeypatch.setenv("STATUS", status)
        assert run(*line).code == code


def test_an_error_before_any_audit_leaves_no_pass_and_costs_no_audit(audited):
    save("run/a.pt")
    run("sweep", "run")
    before = names()
    assert run("sweep", "run", "--select", "unstabel").refused("unstabel")
    assert verdicts() == [("a.pt", "error")] and "a.json" not in names()
    assert run("sweep", "run").code == 0
    assert (names(), audited) == (before, ["a.pt"])
    Path("run/a.pt").unlink()
    assert run("sweep", "run").refused("holds no checkpoint")
    assert verdicts() == [("the sweep", "error")]


def test_a_checkpoint_that_goes_bad_loses_its_pass_and_leaks_no_folder(audited, tmp_path_factory):
    path = save(tmp_path_factory.mktemp("elsewhere") / "jane doe" / "a.pt")
    run("sweep", path)
    path.write_bytes(b"")
    assert run("sweep", path).code == 2
    assert "a.json" not in names() and table()[0]["message"].startswith("a.pt ")
    assert not any("jane" in path.read_text() for path in Path("reports").iterdir())


def test_no_input_is_overwritten(audited):
    save("a.pt")
    Path("sweep.csv").write_text("1,2,3,4\n")
    assert run("sweep", "a.pt", "--data", "sweep.csv", "--out", ".").refused("is an input")
    assert Path("sweep.csv").read_text() == "1,2,3,4\n"


def test_checkpoints_with_one_stem_get_a_report_each(audited):
    paths = ["x/a/best.pt", "x/b/best.pt", "y/b/best.pt", "x/a/best.ckpt", "x/sweep.pt"]
    assert run("sweep", *map(save, paths), "--quick").code == 0
    rows = table()
    labels = ["best.ckpt", "a/best.pt", "x/b/best.pt", "sweep.pt", "y/b/best.pt"]
    assert [row["checkpoint"] for row in rows] == labels
    pages = {row["report"] for row in rows}
    assert len(pages) == 5 and pages < set(names()) - {"sweep.html"}


def test_names_stay_text_in_a_spreadsheet_a_page_and_a_log(audited, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
    Path("run").mkdir()
    for name in (
        "=1+1",
        "@SUM(1)",
        "-2;=3",
        '+a,"b',
        "<img src=x>",
        "a\r=2",
        "a\n::stop-commands::x",
    ):
        Path(f"run/{name}.pt").touch()
    result = run("sweep", "run")
    assert len(table()) == 7
    cells = [cell for row in table() for text in row.values() for cell in text.split(";")]
    assert not any(cell.startswith(tuple("=+-@")) for cell in cells)
    assert "<img src=x>" not in Path("reports/sweep.html").read_text()
    assert "\n::stop" not in result.out and result.out.count("\n::error ") == 7
    assert "    Checkpoints: 7 error." in Path("summary.md").read_text()


def test_work_grows_in_step_with_the_number_of_checkpoints(monkeypatch):
    run(save("a.pt"), "--quick", "--format", "json")
    outcome = Outcome(Path("reports/a.json").read_text())
    monkeypatch.setattr(
        Processes, "run", lambda _, jobs, known: ((k, outcome) for k in range(len(jobs)))
    )
    monkeypatch.setattr(os, "fsync", lambda _: None)

    def calls(count):
        made = 0

        def tally(*_):
            nonlocal made
            made += 1

        sys.setprofile(tally)
        try:
            for _ in ("first", "resumed"):
                run("sweep", *(f"e{k}.pt" for k in range(count)), "--out", count, "--format=json")
        finally:
            sys.setprofile(None)
        return made

    _, few, more, most = map(calls, (1, 20, 40, 80))
    assert most - more < 2.1 * (more - few)


def test_natural_order_holds_across_folders_and_spellings():
    paths = [Path(p) for p in ("s10/m.pt", "s9/m.pt", "e1", "e01", "e1.pt", "./x/../e1")]
    found = checkpoints.gather(paths, Inputs([]))
    assert [label for label, _ in checkpoints.names(found)] == [
        "e01",
        "e1",
        "e1.pt",
        "s9/m.pt",
        "s10/m.pt",
    ]


def test_two_jobs_run_at_once(forked):
    def release():
        try:
            return wait_until(lambda: len(waiting()) == 2)
        finally:
            Path("go").touch()

    scripted_run(8, 8)
    with ThreadPoolExecutor(1) as pool:
        met = pool.submit(release)
        assert run("sweep", *WEIGHTS, "--jobs", 2).code == 0
    assert met.result()


def test_one_worker_serves_many_jobs_and_keeps_to_itself():
    scripted_run(8, 8)
    Path("go").touch()
    Path("signal.py").write_text("raise SystemExit('this is not the standard library')")
    command = [sys.executable, "-P", "-m", "silva_audit.cli"]
    result = spawn("sweep", *WEIGHTS, "--jobs", 1, command=command)
    assert result.code == 0 and len(list(Path().glob("waiting-*"))) == 1
    assert "noise" in result.err and "noise" not in result.out


@pytest.mark.skipif(multiprocessing.get_all_start_methods()[0] != "fork", reason="needs fork")
def test_a_data_loader_may_start_processes_of_its_own():
    Path("rows.py").write_text(
        "import torch\n"
        "def rows():\n"
        "    data = [torch.full((4,), k / 4) for k in range(4)]\n"
        "    stack = lambda batch: torch.stack(batch)\n"
        "    return torch.utils.data.DataLoader(data, 2, num_workers=1, collate_fn=stack)\n"
    )
    assert run("sweep", save("a.pt"), "--data", "rows.py:rows", "--quick").code == 0


def test_a_worker_that_dies_in_the_middle_of_its_answer_is_noticed():
    # A message's length, and too few bytes, go into the pipe of the results.
    cut_short = (
        "import gc, os, multiprocessing.queues as queues\n"
        "(results,) = [q for q in gc.get_objects() if type(q) is queues.SimpleQueue]\n"
        "os.write(results._writer.fileno(), (1000).to_bytes(4) + b'x'), os._exit(5)"
    )
    with contextlib.closing(WorkerProcess()) as worker:
        with pytest.raises(BrokenProcessPool):
            worker.submit(partial(exec, cut_short, {})).result(60)
        assert worker.close() == 5
        assert worker.submit(os.getppid).result(60) == os.getpid()


def test_a_crash_or_a_timeout_costs_only_its_own_checkpoint(forked):
    scripted_run(7, 0, 8, 0)
    assert run("sweep", *WEIGHTS, "--jobs", 1, "--timeout", 4).code == 2
    assert [verdict for _, verdict in verdicts()] == ["error", "pass", "error", "pass"]
    assert "died" in table()[0]["message"] and "timeout" in table()[2]["message"]
    assert "exit code 0" in table()[0]["message"]
    # Python's own tracker of semaphores lives as long as this process. The next test sees it end.
    server = multiprocessing.forkserver._forkserver._forkserver_pid
    others = [child for child in psutil.Process().children(recursive=True) if child.pid != server]
    assert [child for child in others if "resource_tracker" not in str(child.cmdline())] == []


@pytest.mark.parametrize(
    ("ending", "send"),
    [
        (signal.SIGINT, os.killpg),  # As a terminal does.
        (signal.SIGINT, os.kill),
        (signal.SIGTERM, os.kill),
        (signal.SIGKILL, os.kill),
    ],
)
def test_an_interrupted_sweep_leaves_no_worker_and_resumes(ending, send, audited):
    scripted_run(0, 8, 0)
    with started(
        *COMMAND,
        *("sweep", *WEIGHTS, "--jobs", 1),
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as sweep:
        (worker,) = wait_until(waiting)
        wait_until(Path("reports/.sweep.jsonl").read_text)
        children = psutil.Process(sweep.pid).children(recursive=True)
        send(sweep.pid, ending)
        assert b"Traceback" not in sweep.communicate(timeout=60)[1]
    assert sweep.returncode == (-ending if ending == signal.SIGKILL else 130)
    assert worker in children
    wait_until(lambda: all(map(has_ended, children)))
    assert verdicts()[1:] == [("e1.pt", "error"), ("e2.pt", "error")]
    Path("go").touch()
    assert run("sweep", *WEIGHTS).code == 0
    assert sorted(audited) == ["e1.pt", "e2.pt"]


@contextlib.contextmanager
def cluster(workers, *flags):
    """A real scheduler and workers. Every listener is on the loopback address."""
    dask = [sys.executable, "-m", "dask"]
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    local += ["--scheduler-file", Path("scheduler.json").absolute()]
    with contextlib.ExitStack() as stack:
        scheduler = stack.enter_context(started(*dask, "scheduler", "--port", 0, *local))
        wait_until(Path("scheduler.json").exists)
        address = wait_until(lambda: Path("scheduler.json").read_text().partition('"tcp://')[2])
        # The workers start elsewhere, as they would on another machine.
        Path("node").mkdir()
        worker = [*dask, "worker", "--nthreads", 1, *flags, "--local-directory", ".", *local]
        nodes = [stack.enter_context(started(*worker, cwd="node")) for _ in range(workers)]
        yield f"tcp://{address.split(chr(34))[0]}", scheduler, nodes


def test_dask_loses_a_worker_and_nothing_else_and_gives_the_local_numbers(forked):
    scripted_run(8, 8, 7, 0)
    with (
        cluster(2, "--no-nanny", "--preload", forking.__file__) as (address, scheduler, nodes),
        started(*COMMAND, "sweep", *WEIGHTS, "--scheduler", address, "--out", "dask") as sweep,
    ):
        audit = wait_until(waiting)[0]
        for process in (scheduler, *nodes):
            sockets = psutil.Process(process.pid).net_connections()
            assert {s.laddr.ip for s in sockets if s.status == "LISTEN"} <= {"127.0.0.1"}
        (victim,) = (node for node in nodes if node.pid == audit.parent().ppid())
        victim.kill()
        wait_until(lambda: has_ended(audit))
        Path("go").touch()
        assert sweep.wait(120) == 2
        assert [node.poll() is None for node in nodes].count(True) == 1
    assert [verdict for _, verdict in verdicts("dask")] == ["pass", "pass", "error", "pass"]
    assert len(Path("dask/.sweep.jsonl").read_text().splitlines()) == 3
    assert run("sweep", *WEIGHTS, "--jobs", 2).code == 2
    assert table("dask") == table()
    for name in ("e0.json", "e1.json", "e3.json"):
        assert timeless(f"dask/{name}") == timeless(f"reports/{name}")


def test_a_dask_worker_under_a_nanny_audits_only_with_the_sweeps_plugins():
    save("a.pt")
    with cluster(1, "--nanny") as (address, _, (nanny,)):
        line = ("sweep", "a.pt", "--quick", "--scheduler", address)
        assert spawn(*line).code == 0
        assert spawn(*line, **install("PLUGINS = []")).code == 2
        nanny.terminate(), nanny.wait(60)
    assert "differ in the plug-in extra" in table()[0]["message"]


def test_a_scheduler_that_goes_away_is_one_error(monkeypatch):
    scripted_run(8)
    monkeypatch.setenv("DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT", "2s")
    with cluster(1, "--no-nanny") as (address, scheduler, _):
        line = [*COMMAND, "sweep", *WEIGHTS, "--scheduler", address]
        with started(*line, stderr=subprocess.PIPE, text=True) as sweep:
            wait_until(waiting)
            scheduler.kill()
            error = sweep.communicate(timeout=60)[1]
    assert sweep.returncode == 2
    assert error == "Error: the scheduler went away; run the sweep again to resume it\n"


def test_scheduler_errors(monkeypatch):
    save("a.pt")
    assert run("sweep", "a.pt", "--scheduler", "nowhere://", "--jobs", 2).refused("exclude")
    assert run("sweep", "a.pt", "--scheduler", "nowhere://").refused("cannot reach")
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert run("sweep", "a.pt", "--scheduler", "nowhere://").refused("extra `cluster`")


def test_the_table_has_the_metric_and_the_distributions():
    x = rows()
    done = quickly(classifier(), x, labels=mostly_right(classifier(), x), max_residual=6e-6)
    (row,) = csv.DictReader(summary_csv(report_rows("a", done, None)).splitlines())
    assert (row["metric_name"], float(row["metric"])) == ("accuracy", 0.75)
    samples = done.samples
    limit = float(row["max_residual"])
    assert float(row["converged"]) == pytest.approx((samples.residual <= limit).mean())
    for name in ("residual", "damped_radius", "radius"):
        shown = [float(row[name + suffix]) for suffix in ("_median", "_p95", "")]
        assert shown == pytest.approx(samples[name].quantile([0.5, 0.95, 1]).tolist())
