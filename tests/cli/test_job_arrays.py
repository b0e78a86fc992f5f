"""Runs that write into one folder at the same time."""

import multiprocessing
import ntpath
import os
import time
from pathlib import Path

import pytest

from silva_audit.batch import destination, places
from silva_audit.batch.destination import Destination, Inputs
from silva_audit.batch.lock import locked
from silva_audit.batch.places import place_of
from silva_audit.render.report import Report
from tests.cli.running import names, report, run, save

# The children only write files, so they may be forks of a process that has imported torch.
PROCESSES = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")


def at_once(*tasks):
    children = [PROCESSES.Process(target=task) for task in tasks]
    for child in children:
        child.start()
    for child in children:
        child.join(60)
    return [child.exitcode for child in children]


def namesake(folder, **options):
    """The report of `folder/best.pt`, and where it goes."""
    model = save(f"{folder}/best.pt", **options)
    run(model, "--quick", "--format", "json", "--out", folder)
    where = Destination(Path("reports"), "best", ("json",), Inputs([]), place_of(model))
    return Report.load(f"{folder}/best.json"), where


def verdicts():
    return sorted(report(f"reports/{name}")["verdict"] for name in names())


def test_namesakes_that_finish_together_both_keep_their_reports(monkeypatch):
    jobs, start = [namesake("a"), namesake("b", max_iter=2)], PROCESSES.Barrier(2)
    write = destination.write
    # Each has looked at the folder, and takes a while to render its report.
    monkeypatch.setattr(destination, "write", lambda *given: time.sleep(0.2) or write(*given))

    def finishing(done, where):
        def finish():
            with where.outdating():
                start.wait(60)
                where.write(done)

        return finish

    for _ in ("into a new folder", "over the earlier reports"):
        assert at_once(*(finishing(*job) for job in jobs)) == [0, 0]
        assert verdicts() == ["fail", "pass"]


def test_the_lock_admits_one_process_though_its_file_comes_and_goes():
    def count():
        for _ in range(100):
            with locked(Path("reports")), locked(Path("reports").absolute()):
                so_far = len(Path("count").read_text())
                os.sched_yield()
                Path("count").write_text("x" * (so_far + 1))

    Path("count").touch()
    assert at_once(count, count, count) == [0, 0, 0]
    assert len(Path("count").read_text()) == 300 and names() == []


def test_a_run_that_is_killed_with_the_lock_blocks_nobody():
    def die():
        with locked(Path("reports")):
            os.kill(os.getpid(), 9)

    assert at_once(die) == [-9] and names() == [".silva-audit.lock"]
    assert run("good.pt", "--quick", "--format", "json").code == 0
    assert names() == ["good.json"]


def test_namesakes_that_fail_together_leave_no_pass_and_lose_no_report():
    jobs = [namesake("a"), namesake("b")]
    for done, where in jobs:
        where.write(done)
    before = {Path("reports", name).read_bytes() for name in names()}
    for _, where in jobs:
        where.suspend()
    for _, where in reversed(jobs):
        where.outdate("it crashed")
    assert all("previous" in name for name in names())
    assert before < {Path("reports", name).read_bytes() for name in names()}


def test_jobs_that_run_in_their_own_folders_keep_their_reports(monkeypatch):
    for folder, steps in (("a", 100), ("b", 2)):
        save(f"{folder}/best.pt", max_iter=steps)
        with monkeypatch.context() as patch:
            patch.chdir(folder)
            run("best.pt", "--quick", "--format", "json", "--out", "../reports")
    assert verdicts() == ["fail", "pass"]
    run("a/best.pt", "--quick", "--format", "json")
    assert verdicts() == ["fail", "pass"]


def test_a_path_on_another_drive(monkeypatch):
    with pytest.raises(ValueError, match="mount"):
        ntpath.relpath("D:/runs/best.pt", "C:/work")
    with monkeypatch.context() as patch:
        patch.setattr(os.path, "relpath", lambda path, _: ntpath.relpath(f"D:{path}", "C:/work"))
        shown = places.relative_path(Path("a/best.pt"), Path.cwd())
        digests = {place_of(Path(folder, "best.pt")) for folder in "ab"}
    assert shown == str(Path("a/best.pt").absolute()) and len(digests) == 2
