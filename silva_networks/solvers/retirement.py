"""Leaving out the rows that have settled, so that no sample waits for the slowest.

Nothing here decides that a solve has converged. When the last rows have settled, the main loop
calls f on the whole state and judges that as it does any other.
"""

import math

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.linalg import vector_norm

from ..field import Map
from ..kernels import row_spacing
from ..precision import outside_autocast
from ..rowwise import Rowwise
from ..samples import Leading, Samples
from . import tolerances
from .checked import CheckedTransition
from .config import SolverConfig
from .stopping import Progress, is_half_precision, rounding_floor, wanted_residuals, whole_norm
from .updates import UPDATES, Update


def can_retire(z0: Tensor, config: SolverConfig, samples: Samples) -> bool:
    """Return whether a solve of a `Rowwise` transition could gain from it, and lose nothing."""
    by_row = isinstance(samples, Leading) and samples.batch_dims == 1
    needs_every_step = config.indexing or config.return_best or config.backward_mode == "shine"
    return (
        by_row
        and z0.numel() >= tolerances.LEAST_RETIRING_STATE
        and not is_half_precision(z0.dtype)
        and not needs_every_step
        # A user's rule may hold anything about each row, or choose one step for them all.
        and config.update_rule in UPDATES.values()
    )


class Retirement:
    """Watches the rows of one solve, and takes the solve over once enough have settled.

    Attributes:
        order: The rows in the order in which they were left out, once `solve_the_rest` has run.
    """

    def __init__(self, f: Rowwise, z0: Tensor, config: SolverConfig) -> None:
        self._f, self._config, self._width = f, config, z0[0].numel()
        self._floor = rounding_floor(z0.dtype)
        self._start = self._row_norms(z0)
        self._starts_at_zero = not self._start.any()
        self.order: Tensor | None = None

    def _row_norms(self, state: Tensor) -> Tensor:
        norms: Tensor = vector_norm(
            state if state.ndim == 2 else state.reshape(-1, self._width), dim=1
        )
        return norms

    def is_due(self, fz: Tensor, residual: Tensor, step: int) -> bool:
        """Return whether so many of these rows have settled that it pays to leave them out.

        `step` counts the iterates from 1. At most of them the answer is no, without a look.
        """
        if not _looks_at(step):
            return False
        self._norms, self._sizes = self._row_norms(residual), self._row_norms(fz)
        wanted = wanted_residuals(self._sizes, self._config)
        # A row that is not finite has an excess of NaN, so it goes on, and holds no other up.
        self._excess = torch.sub(self._norms, wanted, alpha=tolerances.RETIRING_MARGIN)
        self._settled = self._excess <= 0
        rows = fz.shape[0]
        self._unsettled = rows - int(self._settled.count_nonzero())
        left_out = rows - _rows_to_keep(rows, self._unsettled)
        pays = self._unsettled > 0 and left_out * self._width >= tolerances.LEAST_RETIRED
        # A forward-mode tangent, like a gradient, may still be growing when its state has settled.
        return pays and unpack_dual(fz).tangent is None

    def solve_the_rest(
        self, z: Tensor, following: Tensor, update: Update, progress: Progress
    ) -> Tensor:
        """Return the whole state once the other rows have settled too, stalled or run out of steps.

        `is_due` has just said yes of the iterate `z`, and `update` made `following` from it.
        """
        whole, rows = z.clone(), torch.arange(len(z), device=z.device)
        retired: list[Tensor] = []
        retired_norm, due, stalled = 0.0, True, False
        transition: Map
        while True:
            if update.accelerated and self._unsettled < len(rows):
                # Extrapolating from rounding noise would unsettle the rows that are done.
                settled = self._settled.nonzero().squeeze(1)
                following = following.index_copy(0, settled, z.index_select(0, settled))
            if due:
                kept, done = self._divided()
                retired.append(rows.index_select(0, done))
                whole.index_copy_(0, retired[-1], z.index_select(0, done))
                retired_norm = math.hypot(
                    retired_norm, whole_norm(self._norms.index_select(0, done))
                )
                rows, following = rows.index_select(0, kept), following.index_select(0, kept)
                update, self._settled = update.take(kept), self._settled.index_select(0, kept)
                transition = CheckedTransition(self._f.on_rows(rows), following)
                take_step = outside_autocast(update.step, following)
            z = following
            if len(progress.residuals) == self._config.max_iter:
                break
            fz = transition(z)
            residual = fz - z
            step = len(progress.residuals) + 1
            due = self.is_due(fz, residual, step)
            if _looks_at(step):
                stalled = progress.is_stagnant and not self._any_above_rounding()
                if stalled or not self._any_unfinished(rows):
                    break
            progress.note(math.hypot(retired_norm, whole_norm(residual)))
            following = take_step(z, fz, residual)
        progress.judge_next(accept_floor=stalled)
        self.order = torch.cat([*retired, rows])
        return whole.index_copy_(0, rows, z)

    def _divided(self) -> tuple[Tensor, Tensor]:
        """Return which of the present rows go on, and which are left out."""
        unsettled_first = self._settled.argsort(stable=True)
        count = _rows_to_keep(len(unsettled_first), self._unsettled)
        return unsettled_first[:count], unsettled_first[count:]

    def _any_above_rounding(self) -> bool:
        return bool((self._norms > self._floor * self._sizes).any())

    def _any_unfinished(self, rows: Tensor) -> bool:
        """Return whether one of `rows` is above its tolerance, for all that can be told here."""
        unfinished = self._excess > 0
        if not self._starts_at_zero:
            # A row that may be going to zero has another scale, which the main loop knows.
            unfinished &= self._sizes >= tolerances.SHRUNK_SHARE * self._start[rows]
        return bool(unfinished.any())


def _looks_at(step: int) -> bool:
    """Return whether the rows are told apart at this step."""
    is_long = step > tolerances.LONG_SOLVE_STEPS
    return step % (tolerances.LONG_LOOKING_PERIOD if is_long else tolerances.LOOKING_PERIOD) == 0


def _rows_to_keep(rows: int, unsettled: int) -> int:
    """Return `rows`, less `RETIRING_SHARE` of them as often as that leaves out no unsettled one.

    So every batch goes through the same few sizes, which need no padding. oneDNN and cuDNN build a
    kernel for each new size, which takes as long as several steps.
    """
    while True:
        fewer = int(rows * (1 - tolerances.RETIRING_SHARE))
        fewer -= fewer % row_spacing(fewer)
        if fewer < max(unsettled, 1):
            return rows
        rows = fewer
