"""Starts a sweep's workers from a server that has imported torch, which saves two seconds each."""

import multiprocessing
from types import SimpleNamespace

from silva_audit.batch import process

_IMPORTED = ["silva_audit.api", "silva_audit.batch.sweep.behaviour", "silva_audit.load"]


def fork_workers(set_attribute=setattr):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([*_IMPORTED, "pandas", "torch._dynamo"])
    forking = SimpleNamespace(**vars(multiprocessing) | {"get_context": lambda _: context})
    set_attribute(process, "multiprocessing", forking)


def dask_setup(worker):
    """Dask calls this in a worker that is started with --preload."""
    fork_workers()
