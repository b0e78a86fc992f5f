"""The conditions that an audit runs under, and their undoing."""

import random
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from silva_networks.solvers import observing

from .autocast import without_inner_autocast
from .checkpointing import without_checkpoints
from .deadline import deadline
from .snapshot import Snapshot
from .tf32 import without_tf32

# Random generators and precision switches belong to the process, so audits take turns.
TURN = threading.RLock()


@contextmanager
def isolated(seed: int, timeout: float | None) -> Iterator[set[str]]:
    """Run a block seeded, in full precision, uncompiled, quietly, and with autograd available.

    Yields notes for the report, on what that changed inside the model. The block ends with an
    `AuditError` after `timeout` seconds.
    """
    with TURN, ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        # A GPU's backward pass would run in another thread, out of reach of what is set up here.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(observing(None))  # The audit's own solves are not for a `watch`.
        stack.enter_context(own_randomness(seed))
        stack.enter_context(full_precision())
        stack.enter_context(_without_fused_layers())
        notes = stack.enter_context(without_inner_autocast())
        stack.enter_context(without_checkpoints())
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(deadline(timeout))
        yield notes


def _gpus() -> list[int]:
    """Return the indices of the GPUs, without starting CUDA to find out."""
    return list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []


@contextmanager
def own_randomness(seed: int | None = None) -> Iterator[None]:
    """Leave the global generators of torch, NumPy and Python as they were.

    With a `seed`, they all start the block from it.
    """
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=_gpus(), device_type="cuda"), _own_mps_generator(seed):
            if seed is not None:
                random.seed(seed)
                np.random.seed(seed)
                torch.default_generator.manual_seed(seed)
                for index in _gpus():
                    torch.cuda.default_generators[index].manual_seed(seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextmanager
def _own_mps_generator(seed: int | None) -> Iterator[None]:
    """Do what `own_randomness` does for the generator of Apple's GPU, if there is one."""
    with ExitStack() as undo:
        if torch.backends.mps.is_available():
            undo.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
            if seed is not None:
                torch.mps.manual_seed(seed)
        yield


def generator_states(device: torch.device) -> tuple[Any, ...]:
    """Return the states of torch's, Python's and NumPy's global generators, to compare."""
    on_device = None
    if device.type in ("cuda", "mps"):
        on_device = torch.get_device_module(device).get_rng_state(device).tolist()
    on_cpu = torch.default_generator.get_state().numpy().tobytes()
    return on_cpu, on_device, *states_outside_torch()


def states_outside_torch() -> tuple[Any, ...]:
    """Return the states of Python's and NumPy's global generators, to compare."""
    numpy: Any = np.random.get_state()
    _, numpy_key, numpy_position, *_ = numpy
    return random.getstate(), numpy_key.tobytes(), numpy_position


@contextmanager
def _without_fused_layers() -> Iterator[None]:
    """Keep torch's attention layers off their fused path, which has no derivative."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


@contextmanager
def leaving_no_trace(root: nn.Module) -> Iterator[None]:
    """Undo what a block does to buffers and generators, as extra calls of f in training must."""
    snapshot = Snapshot(root, parameters=False)
    try:
        with torch.no_grad(), own_randomness():
            yield
    finally:
        snapshot.restore()


@contextmanager
def full_precision() -> Iterator[None]:
    """Turn off autocast and TF32, whose rounding is as large as the residuals being judged."""
    with without_tf32(), ExitStack() as stack:
        for device in ("cpu", "cuda", "mps"):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


@contextmanager
def without_cudnn() -> Iterator[None]:
    """Turn off cuDNN, whose recurrent layers have no derivative in eval mode, and no second."""
    cudnn: Any = torch.backends.cudnn
    before, cudnn.enabled = cudnn.enabled, False
    try:
        yield
    finally:
        cudnn.enabled = before
