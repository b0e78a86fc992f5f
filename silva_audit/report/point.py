"""Everything that was measured at one equilibrium point, as the report's JSON holds it."""

from collections.abc import Iterable
from typing import Any, Literal, TypeVar

from .advice import Advice, Trial
from .depth import Depth, Drift, Idleness
from .evidence import (
    Breakdown,
    Coupling,
    Curve,
    Eigenvalues,
    Gradient,
    Growth,
    Hazard,
    JacobianCheck,
    Jumps,
    Kinks,
    Laggard,
    Padding,
    Precision,
    Repulsion,
    Restarts,
    SmallEntries,
    Term,
    TrainSolve,
)
from .record import Evidence, Number, Record, by_sample
from .tolerances import DRIVEN_SHARE, STALLED_ABOVE_FLOOR, STALLED_RATE
from .trajectory import Fate, Paths, Regime, Settling, describe_regimes

SAMPLE_FIELDS = (
    "finite",
    "residual",
    "damped_radius",
    "damped_radius_error",
    "radius",
    "radius_error",
    "abscissa",
    "abscissa_error",
    "jacobian_norm",
    "jacobian_norm_error",
    "jacobian_norm_per_element",
    "symmetries",
    "distance",
    "local_distance",
    "observed_rate",
    "iterations_needed",
    "regime",
    "period",
    "lyapunov",
    "steps_needed",
)
"""The fields of `Point` that have one value a sample, in the data's order."""

NOTHING_TO_TRAIN = "f has no trainable parameter"
NO_BATCH_MATES = "the sample that was checked was alone in its batch"
NOT_A_FUNCTION_IN_TRAINING = "in train mode f is not a function of the state alone"
NOTHING_TO_JUDGE = (NOTHING_TO_TRAIN, NO_BATCH_MATES, NOT_A_FUNCTION_IN_TRAINING)
"""The reasons in `Point.unmeasured` that leave nothing undecided, even in a strict audit."""

SampleUnit = Literal["row", "graph", "state"]
Kind = TypeVar("Kind", bound=Evidence)


class MissingRecord(LookupError):
    """`Point.record` was asked for a measurement that has no record there."""


class Solver(Record):
    """The solver that really ran. `None` is a setting that could not be observed.

    An `accelerated` solver mixes earlier iterates, and so can converge where damped iteration would
    not. `name` is picard, anderson, broyden, that of a user's update rule, or "accelerated" for an
    unnamed one. `backward` is unrolled, implicit, phantom, jfb, neumann or shine.
    """

    name: str
    accelerated: bool = False
    alpha: float
    tol: Number = None
    max_iter: int | None = None
    stop_mode: Literal["absolute", "relative"] | None = None
    iterations: int | None = None
    backward: str | None = None
    backward_solver: str | None = None


class Point(Record):
    """One solve of z = f(z), over all samples. `None` is a number not finite or not measured.

    Measured: the residuals, iteration counts and observed rate. Estimated, with error bars where
    given: radii, `abscissa` (the largest real part of an eigenvalue; only where the radii leave
    stability open), norms and `distance` to the true fixed point (relative). Proved:
    `contraction_bound`, a global Lipschitz constant of f.
    """

    name: str
    """The path of the point's module, or the name of its function or mark."""
    source: str
    """silva, torchdeq, discovered, marked, function, or the name of a plug-in's adapter."""
    found: str = ""
    """How the solve was found, in words."""
    solver: Solver
    state_shape: list[int]
    """The shape of one batch's state."""
    state_parts: list[list[int]] = []
    dtype: str = "float32"
    sample_unit: SampleUnit = "row"
    """What one sample is: a row, a graph, or the whole state of a batch."""
    link: str | None = None
    """The kind of module through which the point before it in a cortex network feeds this one."""
    weightless: bool = False
    """Whether this is a hand-written loop whose f uses no parameter."""
    terms: list[Term] = []
    modules: list[str] = []
    """Class names of the modules that f calls, and "SpectralNorm" where it is used."""
    methods: list[str] = []
    """Numerical methods that the audit used here: arnoldi, squaring, hutchinson, gmres."""
    jacobian_route: Literal["func", "autograd", "differences"] | None = None

    finite: list[bool] = []
    """Whether each sample's z and f(z) are free of NaN and Inf."""
    residual: list[Number] = []
    """Each sample's `|f(z) - z| / |f(z)|` at the returned state."""
    residual_floor: float = 0.0
    """The smallest residual that the dtype's rounding allows."""
    tolerance_floor: Number = None
    """The smallest `tol`, in the solver's own stop mode, that rounding lets it reach."""
    spent_budget: bool = False
    damped_radius: list[Number] = []
    """Each sample's spectral radius of the step that the solver really takes."""
    damped_radius_error: list[Number] = []
    """How far the true damped radius may lie on either side."""
    radius: list[Number] = []
    """Each sample's spectral radius of J itself."""
    radius_error: list[Number] = []
    abscissa: list[Number] = []
    abscissa_error: list[Number] = []
    jacobian_norm: list[Number] = []
    """An estimate of each sample's Frobenius norm of J."""
    jacobian_norm_error: list[Number] = []
    jacobian_norm_per_element: list[Number] = []
    """|J|_F^2 / n, the form that the regularisation papers report."""
    symmetries: list[int | None] = []
    """The directions along which the fixed point is one of a family. The radii leave them out."""
    distance: list[Number] = []
    """Each sample's estimated distance from its fixed point, relative to its size."""
    local_distance: list[Number] = []
    """The largest relative distance of any token, node, pixel or part of a converged sample."""
    laggards: list[Laggard] = []
    """Where that is, for the worst samples."""
    observed_rate: list[Number] = []
    iterations_needed: list[Number] = []
    """Steps to `max-residual`: observed, or extrapolated from the radius if the residual falls."""
    regime: list[Regime | None] = []
    """What the iteration does if it is left to run."""
    period: list[int | None] = []
    """The length of a cycle. One that has none goes round without repeating exactly."""
    lyapunov: list[Number] = []
    """The largest Lyapunov exponent of plain damped iteration, a step."""
    steps_needed: list[Number] = []
    """`iterations_needed` of the samples that settle, counted where the iteration was followed."""
    curves: list[Curve] = []
    """Every sample's, or the worst 256 samples', worst first."""
    eigenvalues: list[Eigenvalues] = []

    padding: Padding | None = None
    hazards: list[Hazard] = []
    training_solves: list[str] = []
    """How each further solve that only training runs was found. The first point lists them."""
    untried_loops: list[str] = []
    """The place of each loop that only training runs, and that may be a solve but was not tried."""
    broken_in_training: list[int] = []
    """The samples whose z or f(z) has NaN or Inf in train mode."""
    jacobian_check: JacobianCheck | None = None
    coupling: Coupling | None = None
    jumps: Jumps | None = None
    restarts: Restarts | None = None
    repulsion: Repulsion | None = None
    kinks: Kinks | None = None
    small_entries: SmallEntries | None = None
    train_solve: TrainSolve | None = None
    precision: Precision | None = None
    breakdown: Breakdown | None = None
    drift: Drift | None = None
    """How the outputs change when this point is solved to the end."""
    gradient: Gradient | None = None
    growth: Growth | None = None
    depth: Depth | None = None
    """The model's answers at other depths."""
    idleness: Idleness | None = None
    paths: Paths | None = None
    settling: Settling | None = None
    contraction_bound: Number = None
    records: dict[str, dict[str, Any]] = {}
    """The records that have no field above, such as a plug-in's, by their measurement's name."""
    measured: list[str] = []
    """The measurements that succeeded on every batch that they were taken on."""
    unmeasured: dict[str, str] = {}
    """Why a measurement is missing, for all samples or for some, by its name."""

    advice: Advice | None = None
    """The smallest change to the solver that was shown to cure this point."""
    trials: list[Trial] = []
    """The solver settings that the search for advice tried."""
    no_advice: str | None = None
    """Why no solver setting helps, and what can."""
    techniques: list[str] = []
    """The published techniques that `no_advice` recommends, which the report cites."""

    def record(self, name: str, kind: type[Kind]) -> Kind:
        """Return the record of the measurement `name` from `records`, as an instance of `kind`.

        Raises `MissingRecord` if there is none. Our own measurements fill the fields above instead.
        """
        if name not in self.records:
            raise MissingRecord(name)
        return kind.model_validate(self.records[name])

    def long_run(self, samples: Iterable[int]) -> str:
        """Return a sentence on what these samples do if left to run, or "" if that is unknown."""
        columns = zip(self.regime, self.period, self.lyapunov, self.steps_needed, strict=False)
        chosen = set(samples)
        fates = [Fate(*values) for i, values in enumerate(columns) if i in chosen]
        phrase = describe_regimes(fates)
        if not phrase:
            return ""
        if self.solver.accelerated and any(fate.regime != "settles" for fate in fates):
            return f"Iterated further without acceleration, {phrase}."
        return f"Iterated further, {phrase}."

    def driving_branch(self) -> Term | None:
        """Return the branch whose removal from J lowers the worst damped radius most, if any."""
        radius = max(by_sample(self.damped_radius).values(), default=0.0)
        tried = [term for term in self.terms if term.radius_without is not None]
        if not tried:
            return None
        term = min(tried, key=lambda term: term.radius_without or 0.0)
        return term if (term.radius_without or 0.0) < DRIVEN_SHARE * radius else None


def is_unsettled(residual: float | None, rate: float | None, limit: float, floor: float) -> bool:
    """Return whether a residual is above `limit`, or has stopped falling well above rounding.

    `rate` is the observed factor by which it shrinks in a step, and `floor` the rounding floor.
    """
    if residual is None:
        return False
    stalled = rate is not None and rate > STALLED_RATE and residual > STALLED_ABOVE_FLOOR * floor
    return residual > limit or stalled
