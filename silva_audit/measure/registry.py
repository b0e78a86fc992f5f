"""Our own measurements, and the registry that joins them with the plug-ins'."""

from collections.abc import Iterable

from ..plugins import Plugin, register
from .autodiff import JACOBIAN_CHECK
from .batch_mates import BATCH_MATES
from .branches import BRANCHES
from .breakdown import BREAKDOWN
from .coupling import COUPLING
from .curves import CURVES
from .depth.curve import DEPTH
from .depth.idleness import IDLENESS
from .distance import DISTANCE
from .drift import DRIFT
from .gradient import GRADIENT
from .growth import GROWTH
from .hazards import HAZARDS, TRAIN_HAZARDS
from .jumps import JUMPS
from .kinks import KINKS
from .lipschitz import CONTRACTION_BOUND
from .local_distance import LOCAL_DISTANCE
from .measurement import Measurement
from .norm import JACOBIAN_NORM
from .parts import TERMS
from .precision import PRECISION
from .radii import DAMPED_RADIUS
from .repulsion import REPULSION
from .residual import FINITE, RESIDUAL
from .restarts import RESTARTS
from .small_entries import SMALL_ENTRIES, UNFINISHED_ENTRIES
from .train_finite import TRAIN_FINITE
from .train_solve import TRAIN_SOLVE
from .trajectory.paths import PATHS
from .trajectory.regimes import REGIMES
from .trajectory.settling import SETTLING
from .transition import REPEATABILITY, TRANSITION
from .unreached import UNREACHED

SPLITTING = (TRANSITION, REPEATABILITY, COUPLING)
"""These see the whole state, and decide how it splits into samples for the rest."""

# A probe's measurements draw on one stream of random numbers. So a new one goes at the end, where
# it leaves alone the numbers of those that are taken before it.
OWN_MEASUREMENTS = (
    *SPLITTING,
    FINITE,
    RESIDUAL,
    JACOBIAN_CHECK,
    DAMPED_RADIUS,
    KINKS,
    JACOBIAN_NORM,
    DISTANCE,
    CURVES,
    TERMS,
    HAZARDS,
    JUMPS,
    RESTARTS,
    GROWTH,
    REPULSION,
    CONTRACTION_BOUND,
    BRANCHES,
    DEPTH,
    DRIFT,
    BATCH_MATES,
    TRAIN_HAZARDS,
    TRAIN_FINITE,
    GRADIENT,
    UNREACHED,
    TRAIN_SOLVE,
    LOCAL_DISTANCE,
    UNFINISHED_ENTRIES,
    SMALL_ENTRIES,
    PRECISION,
    BREAKDOWN,
    REGIMES,
    SETTLING,
    PATHS,
    IDLENESS,
)


def all_measurements(given: Iterable[Plugin] = ()) -> dict[str, Measurement]:
    """Return our measurements, the installed ones and those `given`, by name."""
    return register(Measurement, OWN_MEASUREMENTS, given)
