"""Tracing a solve that leaves out the rows that have settled."""

import torch
from torch import Tensor

from silva_networks.field import Map
from silva_networks.rowwise import Rowwise

from .observed import unobserved
from .trace import Trace


def traced(f: Map, trace: Trace) -> Map:
    """Return a version of f that adds its calls to `trace`, and that a solver runs as it does f."""
    return _TracedRows(f, trace) if isinstance(f, Rowwise) else trace.recording(f)


class _TracedRows(Rowwise):
    """Records a call on some rows as one on the whole state, the others as they last were."""

    def __init__(self, f: Rowwise, trace: Trace) -> None:
        self._f, self._trace, self._whole = f, trace, trace.recording(f)

    def __call__(self, z: Tensor) -> Tensor:
        return self._whole(z)

    def on_rows(self, rows: Tensor) -> Map:
        part = self._f.on_rows(rows)

        def recorded(z: Tensor) -> Tensor:
            before, fz, last = z.detach().clone(), part(z), self._trace.last_call
            # A call that autograd records is no step: it attaches the gradient to these rows.
            is_step = not torch.is_grad_enabled() and isinstance(fz, Tensor) and fz.shape == z.shape
            if is_step and last:
                # The search for loops did not see `last` made, and would suspect a hidden solve.
                with unobserved():
                    self._trace.add(
                        last[0].index_copy(0, rows, before), last[1].index_copy(0, rows, fz)
                    )
            return fz

        return recorded
