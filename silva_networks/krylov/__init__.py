"""One batched Arnoldi factorisation, under both GMRES and the eigensolver."""

from .arnoldi import MEMORY
from .extents import Extents, extents
from .gauge import Gauge
from .linear import LinearSolveResult, gmres, resolvent

__all__ = ["MEMORY", "Extents", "Gauge", "LinearSolveResult", "extents", "gmres", "resolvent"]
