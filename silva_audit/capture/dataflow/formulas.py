"""Recognising a number that comes back into torch as a plain formula of the floats that left."""

import numpy as np
from torch import Tensor

from . import tolerances as tol
from .log import Form
from .operators import LIFT
from .recording import Event

_STATISTICS = (np.mean, np.median, np.min, np.max, np.std, np.sum)


class Formulas:
    """The values, in one pass, of the formulas that hide no solve however they were computed.

    Those are a float or an entry of a vector, a statistic of an array, and the root or the
    reciprocal of either. Passes that hand out the same shapes give a formula the same position.
    """

    def __init__(self) -> None:
        self._values: list[float] = []

    def add(self, tensor: Tensor) -> None:
        """Take a tensor that leaves torch."""
        if tensor.is_complex() or not tensor.numel():
            return
        array = tensor.cpu().double().numpy(force=True)
        is_short = array.size == 1 or (array.ndim == 1 and array.size <= tol.LONGEST_LIST)
        plain = array.flatten() if is_short else np.empty(0)
        with np.errstate(all="ignore"):
            if array.size > 1:
                plain = np.append(plain, [statistic(array) for statistic in _STATISTICS])
            self._values += np.concatenate([plain, np.sqrt(plain), 1 / plain]).tolist()

    def matching(self, event: Event, form: Form) -> list[set[int]]:
        """Return, for each float that an operation takes from Python, the formulas that give it."""
        numbers = [number for _, number in form.scalars if isinstance(number, float)]
        if form.name == LIFT:
            lifted = event.tensors[0]
            if lifted.is_floating_point() and lifted.numel() <= tol.LONGEST_LIST:
                numbers = lifted.flatten().tolist()
        return [
            set(np.flatnonzero(np.isclose(self._values, number, tol.SAME_FLOAT, 0)).tolist())
            for number in numbers
        ]
