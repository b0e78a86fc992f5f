"""Running the functions that a model checkpoints as plain calls, in this thread."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.utils.checkpoint


@contextmanager
def without_checkpoints() -> Iterator[None]:
    """Have both kinds of activation checkpoint keep their activations in the block."""
    with _without_reentrant_checkpoints(), _without_recomputation():
        yield


@contextmanager
def _without_recomputation() -> Iterator[None]:
    """Turn off the other kind. It would compare a recorded call with one that was not recorded."""
    module: Any = torch.utils.checkpoint
    hooks, thread = module._checkpoint_without_reentrant_generator, threading.get_ident()

    def around_the_call(*args: Any, **kwargs: Any) -> Iterator[None]:
        if threading.get_ident() == thread:
            yield
        else:
            yield from hooks(*args, **kwargs)

    module._checkpoint_without_reentrant_generator = around_the_call
    try:
        yield
    finally:
        module._checkpoint_without_reentrant_generator = hooks


@contextmanager
def _without_reentrant_checkpoints() -> Iterator[None]:
    """Call such checkpoints' functions directly, since autograd cannot look inside them.

    As in torch, one whose arguments need no gradient gives none to the parameters that it uses.
    """
    function: Any = torch.utils.checkpoint.CheckpointFunction
    apply, thread = function.apply, threading.get_ident()

    def call_directly(run: Callable[..., Any], preserve_rng: bool, *args: Any) -> Any:
        if threading.get_ident() != thread:
            return apply(run, preserve_rng, *args)
        needs_grad = any(isinstance(arg, torch.Tensor) and arg.requires_grad for arg in args)
        with torch.set_grad_enabled(needs_grad and torch.is_grad_enabled()):
            return run(*args)

    outer = vars(function).get("apply")  # A repair runs audits inside its own isolation.
    function.apply = staticmethod(call_directly)
    try:
        yield
    finally:
        if outer is None:
            del function.apply
        else:
            function.apply = outer
