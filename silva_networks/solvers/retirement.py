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
from ..rowwise import Rowwise
from ..samples import Leading, Samples
from . import tolerances
from .checked import CheckedTransition
from .config import SolverConfig
from .stopping import Progress, is_half_precision, rounding_floor, wanted_residuals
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
        order: The rows in the order in which they settled, once `solve_the_rest` has run.
    """

    def __init__(self, f: Rowwise, z0: Tensor, config: SolverConfig) -> None:
        self._f, self._config, self._width = f, config, z0[0].numel()
        self._floor = rounding_floor(z0.dtype)
        self._start = vector_norm(z0.reshape(len(z0), -1), dim=1)
        self._starts_at_zero = not self._start.any()
        self.order: Tensor | None = None

    def is_due(self, fz: Tensor, residual: Tensor) -> bool:
        """Return whether so many of these rows have settled that it pays to leave them out."""
        self._norms = vector_norm(residual.reshape(-1, self._width), dim=1)
        self._sizes = vector_norm(fz.reshape(-1, self._width), dim=1)
        wanted = wanted_residuals(self._sizes, self._config)
        # A row that is not finite has an excess of NaN, so it goes on, and holds no other up.
        self._excess = torch.sub(self._norms, wanted, alpha=tolerances.RETIRING_MARGIN)
        self._settled = self._excess <= 0
        count = int(self._settled.count_nonzero())
        least = max(tolerances.RETIRING_SHARE * len(fz), tolerances.LEAST_RETIRED / self._width)
        # A forward-mode tangent, like a gradient, may still be growing when its state has settled.
        return least <= count < len(fz) and unpack_dual(fz).tangent is None

    def solve_the_rest(
        self, z: Tensor, following: Tensor, update: Update, progress: Progress
    ) -> Tensor:
        """Return the whole state once the other rows have settled too, stalled or run out of steps.

        `is_due` has just said yes of the iterate `z`, and `update` made `following` from it.
        """
        whole, rows = z.clone(), torch.arange(len(z), device=z.device)
        retired: list[Tensor] = []
        retired_square, due, stalled = 0.0, True, False
        transition: Map
        while True:
            if due:
                whole.index_copy_(0, rows, z)
                retired.append(rows[self._settled])
                retired_square += self._norms[self._settled].square().sum().item()
                kept = (~self._settled).nonzero().squeeze(1)
                rows, following, update = rows[kept], following[kept], update.take(kept)
                transition = CheckedTransition(self._f.on_rows(rows), following)
            elif update.accelerated and self._settled.any():
                # Extrapolating from rounding noise would unsettle the rows that are done.
                following = torch.where(Leading(z.shape, 1).spread(self._settled), z, following)
            z = following
            if len(progress.residuals) == self._config.max_iter:
                break
            fz = transition(z)
            residual = fz - z
            due = self.is_due(fz, residual)
            stalled = progress.is_stagnant and not (self._norms > self._floor * self._sizes).any()
            if stalled or not self._any_unfinished(rows):
                break
            progress.note(math.sqrt(retired_square + self._norms.dot(self._norms).item()))
            following = update.step(z, fz, residual)
        progress.judge_next(accept_floor=stalled)
        self.order = torch.cat([*retired, rows])
        return whole.index_copy_(0, rows, z)

    def _any_unfinished(self, rows: Tensor) -> bool:
        """Return whether one of `rows` is above its tolerance, for all that can be told here."""
        unfinished = self._excess > 0
        if not self._starts_at_zero:
            # A row that may be going to zero has another scale, which the main loop knows.
            unfinished &= self._sizes >= tolerances.SHRUNK_SHARE * self._start[rows]
        return bool(unfinished.any())
