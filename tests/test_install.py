import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

from tests.cli.running import enter, names, run, save, spawn

ROOT = Path(__file__).parents[1]
SOURCES = ("cli", "silva_audit", "silva_networks", "templates")


def test_a_wheel_runs_the_main_job_outside_the_checkout(tmp_path, monkeypatch):
    enter(tmp_path, monkeypatch)
    for name in SOURCES:
        shutil.copytree(ROOT / name, f"source/{name}", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, "source")
    build = "from setuptools import build_meta; build_meta.build_wheel('../dist')"
    subprocess.run([sys.executable, "-c", build], cwd="source", check=True, capture_output=True)
    venv.create("env", symlinks=True)
    python = Path("env/bin/python").absolute()
    install = ["install", "--quiet", "--no-deps", "--no-index", *Path("dist").iterdir()]
    subprocess.run([sys.executable, "-m", "pip", "--python", python, *install], check=True)
    shutil.rmtree("source")
    # This lends our dependencies. Their own .pth files, the checkout's among them, are not read.
    (packages,) = Path("env").glob("lib/*/site-packages")
    (packages / "lent.pth").write_text("\n".join(site.getsitepackages()))

    command = [Path("env/bin/silva-audit").absolute()]
    result = spawn("sweep", save("net.pt"), "--format", "html,json,md,tex,junit", command=command)
    assert (result.code, result.err) == (0, "")
    assert {"net.html", "net.json", "net.md", "net.tex", "net.bib", "net.xml"} < set(names())
    where = spawn("-c", "import silva_audit; print(silva_audit.__file__)", command=[python])
    assert where.out.startswith(str(tmp_path / "env"))


def test_the_other_silva_networks_gets_one_clear_message(tmp_path, monkeypatch):
    enter(tmp_path, monkeypatch)
    metadata = Path("site/silva_networks-1.2.2.dist-info/METADATA")
    metadata.parent.mkdir(parents=True)
    metadata.write_text("Name: silva-networks\nVersion: 1.2.2\n")
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert run(save("net.pt")).refused("pip uninstall silva-networks")
    assert run("sweep", "net.pt").refused("pip uninstall silva-networks")
