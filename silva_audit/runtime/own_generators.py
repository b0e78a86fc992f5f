"""Putting back the random generators and the NumPy arrays that a model holds.

That is done only when an audit ends. Between two calls of f, it would hide that f is random.
"""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
from torch import nn

from .belongings import Belongings


@contextmanager
def restoring_own_generators(root: nn.Module) -> Iterator[None]:
    """Leave the model's own generators and small arrays as the block found them."""
    with ExitStack() as undo:
        for held in Belongings(root).outside_torch:
            if hasattr(held, "set_state"):  # torch's generator, and NumPy's older kind.
                undo.callback(held.set_state, held.get_state())
            elif isinstance(held, np.random.Generator):
                undo.callback(setattr, held.bit_generator, "state", held.bit_generator.state)
            elif isinstance(held, np.ndarray):
                undo.callback(np.copyto, held, held.copy())
            elif not isinstance(held, random.SystemRandom):
                undo.callback(held.setstate, held.getstate())
        yield
