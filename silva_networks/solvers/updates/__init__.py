"""Update rules: each turns the current iterate into the next. `iterate` owns the loop."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from .anderson import Anderson
from .base import Update
from .broyden import Broyden
from .picard import Picard

if TYPE_CHECKING:
    import torch

    from ...samples import Samples
    from ..config import SolverConfig

UPDATES: dict[str, Callable[[SolverConfig, Samples, torch.dtype], Update]] = {
    "picard": Picard,
    "anderson": Anderson,
    "broyden": Broyden,
}
