"""When a solve is over, and how it ended."""

import math

import torch
from torch import Tensor

from ..field import Map
from ..precision import widest_dtype
from ..samples import Samples, row_norms
from . import tolerances
from .config import SolverConfig
from .result import Status


def is_half_precision(dtype: torch.dtype) -> bool:
    """Return whether a floating-point dtype is narrower than float32."""
    return dtype.itemsize < torch.float32.itemsize


def rounding_floor(dtype: torch.dtype) -> float:
    """Return the relative residual below which a state of this dtype may be unable to go."""
    if is_half_precision(dtype):
        return torch.finfo(dtype).eps * tolerances.HALF_PRECISION_FLOOR_IN_EPS
    return torch.finfo(dtype).eps * tolerances.FLOOR_IN_EPS


def whole_norm(state: Tensor) -> float:
    """Return the 2-norm of a whole tensor, even where its square would overflow or underflow."""
    flat = state.reshape(-1)
    square = flat.dot(flat).item()
    if tolerances.SMALLEST_SAFE_SQUARE < square < math.inf:
        return math.sqrt(square)
    return row_norms(flat).item()


def wanted_residuals(scale: Tensor, config: SolverConfig) -> Tensor:
    """Return the residual that `config` asks of each sample, given what it is relative to."""
    if config.stop_mode == "relative":
        return config.tol * scale
    return (max(config.tol, tolerances.SMALL_STATE_TOLERANCE) * scale).clamp_(max=config.tol)


class ResidualScale:
    """What each sample's residual is relative to: |f(z)|, or |z0| if the state is going to zero.

    A state that has shrunk is going to zero only if f(0) = 0. Otherwise it is merely small, and
    the start says nothing about how exact it is.

    Args:
        f: The transition. It is called at most once, at zero.
        z0: The state that the solve started from.
        samples: How the state splits into samples.
        zero: The share of |z0| below which |f(0)| counts as zero.

    Attributes:
        start: Each sample's |z0|, (samples,) in float64.
    """

    def __init__(
        self, f: Map, z0: Tensor, samples: Samples, zero: float = tolerances.ZERO_SHARE
    ) -> None:
        self._f, self._z0, self._samples, self._zero = f, z0, samples, zero
        self._starts_at_zero = not z0.count_nonzero()
        if self._starts_at_zero:
            self.start = z0.new_zeros(samples.count, dtype=widest_dtype(z0))
        else:
            self.start = samples.norms(z0)
        self._fixes_zero: Tensor | None = None

    def __call__(self, sizes: Tensor) -> Tensor:
        """Return each sample's scale, given its |f(z)|. Both are (samples,)."""
        if self._starts_at_zero:
            return sizes
        shrunk = sizes < tolerances.SHRUNK_SHARE * self.start
        if not shrunk.any():
            return sizes
        if self._fixes_zero is None:
            with torch.no_grad():
                at_zero = self._samples.norms(self._f(torch.zeros_like(self._z0)))
            self._fixes_zero = at_zero <= self._zero * self.start
        return torch.where(shrunk & self._fixes_zero, self.start, sizes)


class Progress:
    """Follows the residual of one solve, and says when and why it should stop.

    A step costs one norm of the whole state. The samples are judged one by one only when that
    norm is low enough for all of them to have converged, or has stopped falling.

    Attributes:
        residuals: |f(z) - z| over the whole state, for each iterate so far.
        best: The least of them.
        relative: Each sample's relative residual when they were last judged, (samples,).
        settled: Which samples meet their tolerance, if this step judged them and some do not.
    """

    def __init__(self, f: Map, z0: Tensor, config: SolverConfig, samples: Samples) -> None:
        self._config, self._samples = config, samples
        self._scale = ResidualScale(f, z0, samples, config.relative_eps)
        self._start_size = self._scale.start.norm().item()
        self._eps, self._floor = torch.finfo(z0.dtype).eps, rounding_floor(z0.dtype)
        self._size = self._peak = self._judge_below = 0.0
        self._steps_since_best = 0
        self._must_judge = self._accepts_floor = False
        self.best = math.inf
        self.residuals: list[float] = []
        self.relative: Tensor | None = None
        self.settled: Tensor | None = None

    def judge_next(self, accept_floor: bool) -> None:
        """Have the samples of the next iterate judged, whatever its whole residual."""
        self._must_judge, self._accepts_floor = True, accept_floor

    def observe(self, fz: Tensor, residual: Tensor, *, last: bool = False) -> Status | None:
        """Return the status if the solve should stop at this iterate, as it must at the `last`."""
        if residual.requires_grad:
            fz, residual = fz.detach(), residual.detach()
        total = whole_norm(residual)
        if len(self.residuals) % tolerances.SIZE_REFRESH_STEPS == 0 or last:
            self._size = whole_norm(fz)
            self._judge_below = self._largest_converged_residual()
        self.note(total)
        self.settled = None
        finite = math.isfinite(total)
        stalled = self.is_stagnant and (
            total <= tolerances.STALE_SIZE_MARGIN * self._floor * self._size or not finite
        )
        accept_floor = stalled or last or self._accepts_floor
        if total > self._judge_below and finite and not (accept_floor or self._must_judge):
            return None
        self._must_judge = self._accepts_floor = False
        status = self._judge_samples(fz, residual, accept_floor)
        if status is None and last:
            status = self._unconverged_status()
        return status

    def note(self, total: float) -> None:
        """Add an iterate's residual over the whole state, and judge nothing."""
        self.residuals.append(total)
        self._steps_since_best = 0 if total < self.best else self._steps_since_best + 1
        if math.isfinite(total):
            self.best, self._peak = min(self.best, total), max(self._peak, total)

    @property
    def is_stagnant(self) -> bool:
        """Whether the residual has stopped falling."""
        return self._steps_since_best >= tolerances.STALL_STEPS

    def _largest_converged_residual(self) -> float:
        """Return a whole-state residual above which some sample must miss its tolerance."""
        size = tolerances.STALE_SIZE_MARGIN * max(self._size, self._start_size)
        if self._config.stop_mode == "relative":
            return max(self._config.tol, self._eps) * size
        return max(self._config.tol * math.sqrt(self._samples.count), self._eps * size)

    def _judge_samples(self, fz: Tensor, residual: Tensor, accept_floor: bool) -> Status | None:
        """Return the status, or None while some finite sample is above its tolerance.

        No tolerance is taken to be below one rounding of the state, eps / 2, or with
        `accept_floor` below the dtype's rounding floor.
        """
        norms, sizes = self._samples.norms(residual), self._samples.norms(fz)
        scale = self._scale(sizes)
        wanted = wanted_residuals(scale, self._config)
        reachable = torch.maximum(wanted, (self._floor if accept_floor else self._eps / 2) * scale)
        self.relative = norms / scale.clamp(min=tolerances.SMALLEST_SCALE)
        # A non-finite sample compares as false here, so the others go on without it.
        unfinished = (norms > reachable) & (norms < math.inf)
        if unfinished.any():
            self.settled = norms <= reachable
            excess = (norms / reachable)[unfinished].max().item()
            self._judge_below = self.residuals[-1] / min(excess, tolerances.MAX_EXCESS) ** 0.5
            return None
        if not math.isfinite(self.residuals[-1]):
            return self._unconverged_status()
        if self._ran_away(norms, sizes):
            return Status.DIVERGED
        return Status.CONVERGED if (norms <= wanted).all() else Status.STALLED

    def _ran_away(self, norms: Tensor, sizes: Tensor) -> bool:
        """Return whether a residual is small only beside a state that grew, as for z + 1."""
        grown = sizes > tolerances.RUNAWAY_GROWTH * (self._scale.start + self._peak)
        large = tolerances.UNFALLEN_SHARE * self._peak
        # A state can grow until the residual is rounded away, and then reads as zero.
        never_fell = (norms > large) | (sizes * self._eps > large)
        return bool((grown & never_fell).any()) and self._peak > 0

    def _unconverged_status(self) -> Status:
        """Return why a solve ended without converging."""
        first, latest, steps = self.residuals[0], self.residuals[-1], len(self.residuals)
        if not math.isfinite(latest):
            overflowed = self._peak > tolerances.OVERFLOW_GROWTH * first > 0
            return Status.DIVERGED if overflowed else Status.NON_FINITE
        travel = tolerances.DRIFT_TRAVEL_SHARE * steps * self._config.alpha * first
        drifting = (
            steps > tolerances.DRIFT_STEPS
            and latest >= tolerances.DRIFT_PEAK_SHARE * self._peak
            and self._size - self._start_size > travel
        )
        growth = tolerances.DIVERGENT_GROWTH
        exploding = latest > growth * first and self._size > growth * (self._start_size + first)
        return Status.DIVERGED if drifting or exploding else Status.MAX_ITER
