"""Standing in for operations whose values nobody needs, with zeros that lie as their results do."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from .geometry import Geometry, geometry_of
from .operators import LIFT, new_among, operator_of, results_of, split_arguments

_VALUE_TAGS = (torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output)


@cache
def only_computes(func: Any) -> bool:
    """Return whether an operator's values bear on nothing but the values of its tensors.

    Others give Python a number or a shape, draw random numbers, or are not torch's own.
    """
    if not isinstance(func, torch._ops.OpOverload) or func.namespace != "aten":
        return False
    operator = operator_of(func)
    tells_python = any(tag in func.tags for tag in _VALUE_TAGS)
    return not (operator.draws or operator.name == LIFT or tells_python)


class Blanks:
    """Runs each operation once, and gives zeros for it from then on.

    That is only done on the CPU, where an operation that cannot take the zeros merely raises.
    """

    def __init__(self) -> None:
        self._results: dict[object, Geometry | list[Geometry]] = {}

    def result(self, func: Any, args: Any, kwargs: dict[str, Any], site: int) -> Any:
        """Return the result of an operation that `only_computes`, or zeros in its place."""
        tensors, _, scalars = split_arguments(args, kwargs)
        key = site, func, scalars, tuple(map(geometry_of, tensors))
        known = self._results.get(key)
        if known is not None:
            return _zeros(known) if isinstance(known, Geometry) else tuple(map(_zeros, known))
        result = func(*args, **kwargs)
        results = results_of(result)
        are_new = len(new_among(results, tensors)) == len(results)
        if are_new and not operator_of(func).written and all(map(_is_plain, results)):
            if isinstance(result, Tensor):
                self._results[key] = geometry_of(result)
            elif isinstance(result, tuple) and len(result) == len(results):
                self._results[key] = list(map(geometry_of, results))
        return result


def _is_plain(tensor: Tensor) -> bool:
    """Return whether a tensor differs from `_zeros` of its geometry only in its values."""
    geometry = geometry_of(tensor)
    if geometry.stride is None or geometry.overlaps or tensor.is_quantized:
        return False
    return tensor.is_cpu and not (tensor.storage_offset() or tensor.is_conj() or tensor.is_neg())


def _zeros(geometry: Geometry) -> Tensor:
    shape, stride, dtype = geometry
    assert stride is not None
    return torch.empty_strided(shape, stride, dtype=dtype, device="cpu").zero_()
