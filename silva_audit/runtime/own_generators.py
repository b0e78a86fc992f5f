"""Seeding the random generators that a model holds, and putting them back.

That is done around a pass or an audit. Between two calls of f, it would hide that f is random.
"""

import pickle
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def is_a_generator(kind: type) -> bool:
    """Return whether objects of a class are random generators with a state to put back."""
    return issubclass(kind, _GENERATORS) and not issubclass(kind, random.SystemRandom)


@contextmanager
def restoring(generators: Sequence[Any], seed: int | None = None) -> Iterator[None]:
    """Leave some generators as they were. With a `seed`, each starts the block from its own."""
    states = [_state_of(each) for each in generators]
    try:
        if seed is not None:
            for number, generator in enumerate(generators, 1):
                _seed(generator, (seed + 1000 * number) % 2**32)
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            _set_state(generator, state)


def states_of_others(generators: Sequence[Any]) -> bytes:
    """Return the states of those generators that are not torch's, to compare."""
    return pickle.dumps([_state_of(g) for g in generators if not isinstance(g, torch.Generator)])


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed)
