"""Turning off TF32, and the other ways in which torch may round float32 products.

Since version 2.9, torch has two sets of switches for this. The older getters raise when the two
sets disagree, and `torch.backends.cudnn.flags` calls them. So both sets are turned off together.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


@contextmanager
def without_tf32() -> Iterator[None]:
    """Run a block with float32 products in full precision, and then put every switch back."""
    with ExitStack() as undo:
        # A switch that is "none" reads as its parent, so each is read after its parent is cleared.
        for switch in _newer_switches():
            undo.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
            switch.fp32_precision = "none"
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        undo.callback(setattr, torch.backends.cudnn, "allow_tf32", _older_cudnn_switch())
        torch.set_float32_matmul_precision("highest")
        torch.backends.cudnn.allow_tf32 = False
        yield


def _newer_switches() -> list[Any]:
    """Return the objects that have an `fp32_precision`, parents first. Older torch has none."""
    backends: Any = torch.backends
    if not hasattr(backends, "fp32_precision"):
        return []
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    on_gpu = [cudnn, cudnn.conv, cudnn.rnn, backends.cuda.matmul]
    on_cpu = [mkldnn, mkldnn.conv, mkldnn.rnn, mkldnn.matmul]
    return [backends, *on_gpu, *on_cpu]


def _older_cudnn_switch() -> bool:
    """Return `cudnn.allow_tf32`. With the newer switches cleared, it raises if it is on."""
    try:
        return bool(torch.backends.cudnn.allow_tf32)
    except RuntimeError:
        return True
