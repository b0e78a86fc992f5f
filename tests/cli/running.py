"""Small saved models, and the command run on them, in this process or in a new one."""

import contextlib
import io
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from torch import nn

from silva_audit import cli
from silva_networks import SILVACortexLayer, SolverConfig

COMMAND = [sys.executable, "-m", "silva_audit.cli"]
FACTORY = """
from torch import nn
from silva_networks import SILVACortexLayer, SolverConfig

def build():
    config = SolverConfig("picard", alpha=1.0, max_iter=100, tol=1e-5, stop_mode="relative")
    return SILVACortexLayer(4, 6, state_network=nn.Linear(6, 6), normalize=False, config=config)
"""


class Result(NamedTuple):
    code: int
    out: str
    err: str

    def refused(self, *causes):
        """Whether it ended with exit code 2 and one line that names the causes."""
        one_line = self.err.startswith("Error: ") and self.err.count("\n") == 1
        return self.code == 2 and one_line and all(cause in self.err for cause in causes)


def layer(max_iter=100, gain=0.5):
    torch.manual_seed(0)
    body = nn.Linear(6, 6)
    body.weight.data = gain * torch.eye(6)
    config = SolverConfig("picard", alpha=1.0, max_iter=max_iter, tol=1e-5, stop_mode="relative")
    return SILVACortexLayer(4, 6, state_network=body, normalize=False, config=config)


def save(path, model=None, **options):
    """A model and its inputs. It passes, unless `max_iter` is too small."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    inputs = torch.randn(5, 4, generator=torch.Generator().manual_seed(0))
    torch.save({"model": model or layer(**options), "inputs": inputs}, path)
    return Path(path)


def run(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = cli.run([str(argument) for argument in arguments])
    return Result(code, out.getvalue(), err.getvalue())


def spawn(*arguments, command=COMMAND, **environment):
    done = subprocess.run(
        [*command, *map(str, arguments)],
        capture_output=True,
        encoding="utf-8",
        env=os.environ | environment,
        timeout=120,
    )
    return Result(done.returncode, done.stdout, done.stderr)


def report(path):
    return json.loads(Path(path).read_text())


def timeless(path):
    data = report(path)
    for field in ("created", "seconds", "stages"):
        del data["provenance"][field]
    return data


def names(folder="reports"):
    return sorted(path.name for path in Path(folder).iterdir())


def wait_until(condition, seconds=90):
    end = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < end, "it never happened"
        time.sleep(0.02)
    return value


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def install(source, version="1.0"):
    """Install the package `extra` into site/, and return the environment that finds it.

    `source` is its `__init__.py`, which must define `PLUGINS`.
    """
    site = Path("site").absolute()
    files = {
        "extra/__init__.py": source,
        "extra.dist-info/METADATA": f"Name: extra\nVersion: {version}\n",
        "extra.dist-info/entry_points.txt": "[silva_audit.plugins]\nextra = extra:PLUGINS\n",
    }
    for name, text in files.items():
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        (site / name).write_text(text)
    return {"PYTHONPATH": str(site), "PYTHONDONTWRITEBYTECODE": "1"}


def enter(folder, monkeypatch):
    """Work in an empty folder, and outside any real GitHub job."""
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in ("GITHUB_ACTIONS", "GITHUB_STEP_SUMMARY", "NO_COLOR", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)
