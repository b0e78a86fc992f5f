"""Results of f that stay as they are, however often f is called again.

An f may write each result into the same memory, as one with `out=` or a CUDA graph does. Nothing
about the result shows that, so it is copied unless it is known to be new.
"""

from torch import Tensor

from .direct import ends_in_a_stage
from .field import Field, Map


def kept(result: Tensor) -> Tensor:
    """Return a result of f in memory that no later call overwrites."""
    # A copy of what autograd has just made could double the memory of an unrolled solve.
    is_new = result.grad_fn is not None and result._version == 0
    return result if is_new else result.clone()


def has_new_results(f: object) -> bool:
    """Return whether each result of f is known to lie in new memory."""
    return isinstance(f, Field) and ends_in_a_stage(f)


def keeping_results(f: Map) -> Map:
    """Return the same map, with results that no later call overwrites."""
    return f if has_new_results(f) else lambda z: kept(f(z))
