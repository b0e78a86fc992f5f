"""The residuals of a solve, recorded as it runs."""

import math

import torch
from torch import Tensor

from silva_networks.field import Map
from silva_networks.samples import Leading, row_norms

from .layouts import Layout
from .observed import unobserved
from .tolerances import DIVERGED_GROWTH, MOST_UNLIKELY_RESIDUALS


class Trace:
    """|f(z) - z| and |f(z)| at each call of f, for the samples of every candidate layout."""

    def __init__(self, layouts: list[Layout]) -> None:
        self.layouts = layouts
        # One table for each layout, which doubles when it is full. A small tensor for each call
        # would lie between the freed states on the heap, and keep their memory from being reused.
        self._tables: dict[int, Tensor] = {}
        self._calls = 0
        self.last_call: tuple[Tensor, Tensor] | None = None
        """The last z and f(z), against which the captured f is checked."""
        self.first_broken: tuple[int, bool] | None = None
        """How many calls came before the first with NaN or Inf, and whether its z had them."""

    @unobserved()
    def add(self, z: Tensor, fz: Tensor) -> None:
        """Record a call. `z` must be a copy that f did not get to overwrite."""
        self.last_call = z, fz = z.detach(), fz.detach().clone()
        residual = fz - z
        # The last layout is the whole state, whose norms follow from those of any other.
        for k, layout in enumerate(self.layouts[:-1] or self.layouts):
            if k > 0 and self._calls * layout.samples.count > MOST_UNLIKELY_RESIDUALS:
                self._tables.pop(k, None)
                continue
            residuals = layout.samples.norms(residual)
            self._append(k, torch.stack((residuals, layout.samples.norms(fz))))
            if self.first_broken is None and not math.isfinite(residuals.sum().item()):
                self.first_broken = self._calls, not z.isfinite().all()
        self._calls += 1

    def _append(self, k: int, row: Tensor) -> None:
        if self._calls == 0 or self._calls == len(self._tables[k]):
            with torch.inference_mode(False):
                table = self._tables[k].repeat(2, 1, 1) if self._calls else row[None].clone()
            self._tables[k] = table
        self._tables[k][self._calls] = row

    def recording(self, f: Map) -> Map:
        """Return a version of f that adds each of its calls to this trace."""

        def recorded(z: Tensor) -> Tensor:
            before, fz = z.detach().clone(), f(z)
            # A later call at zero is the solver asking whether the state vanishes, not a step.
            is_a_step = not len(self) or not _is_zero(before)
            if isinstance(fz, Tensor) and fz.shape == z.shape and is_a_step:
                self.add(before, fz)
            return fz

        return recorded

    def __len__(self) -> int:
        return self._calls

    def covers(self, layout: Layout) -> bool:
        """Return whether there were calls, and this layout's norms were kept for all of them."""
        is_whole = layout is self.layouts[-1]
        return (0 if is_whole else self.layouts.index(layout)) in self._tables

    def has_diverged(self) -> bool:
        """Return whether the last residual is not finite, or far above the first."""
        if not len(self):
            return False
        first, last = (self.norms(self.layouts[-1])[k, 0].max().item() for k in (0, -1))
        return not last <= DIVERGED_GROWTH * first

    def norms(self, layout: Layout) -> Tensor:
        """Return the norms of the residual and of f(z), shaped (calls, 2, samples)."""
        if layout is not self.layouts[-1] or len(self.layouts) == 1:
            return self._tables[self.layouts.index(layout)][: self._calls]
        return row_norms(self._tables[0][: self._calls])[..., None]


@unobserved()
def _is_zero(state: Tensor) -> bool:
    """Return whether all entries are zero. The first nearly always tells, and spares the rest."""
    return not (state.reshape(-1)[:1].any() or state.any())


def row_residuals(z: Tensor, fz: Tensor) -> Tensor:
    """Return |f(z) - z| / |f(z)| for each row of a state."""
    rows = Leading(z.shape, 1 if z.ndim > 1 else 0)
    sizes = rows.norms(fz)
    return rows.norms(fz - z) / sizes.clamp(min=torch.finfo(sizes.dtype).tiny)


def worst_residual(z: Tensor, fz: Tensor) -> float:
    """Return the largest of `row_residuals`."""
    return row_residuals(z, fz).max().item()
