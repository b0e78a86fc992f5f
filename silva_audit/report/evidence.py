"""The records that a point holds beside its per-sample lists.

In a record with a `samples` list, the other lists have one value for each of those samples, which
are named by their index in the data.
"""

import operator
from typing import Annotated, Literal, Self

from .record import EITHER, FIRST, LARGEST, Evidence, Merge, Number, Record


class Term(Record):
    """One part of a SILVA transition f(z) = Phi(S + B(y) + H(y) + L(y) + G(y) + I(y)), y = chi(z).

    `radius_without` is the worst sample's damped radius with this branch left out of J.
    """

    role: Literal["S", "chi", "B", "H", "L", "G", "I", "Phi"]
    path: str
    kind: str
    radius_without: Number = None


class Curve(Record):
    """One sample's relative residual at each evaluation of f."""

    sample: int
    residual: list[Number]


class Eigenvalues(Record):
    """One sample's outermost eigenvalues of J, undamped."""

    sample: int
    real: list[float]
    imag: list[float]


class Hazard(Record):
    """A way in which f is not a function of the state alone.

    `size` is the relative change of f between two calls. "settling" is a buffer that tends to a
    value which does not depend on the state, as in spectral normalisation. If the hazard is
    of another solve, which only training runs, `solve` says how that was found. One that is
    `outside_f` is of a hand-written loop's rounds, and its `size` is the residual that it leaves.
    """

    kind: Literal["random", "stateful", "settling"]
    modes: list[Literal["train", "eval"]]
    where: str | None
    module: str | None
    changed: list[str] = []
    size: Number = None
    solve: str | None = None
    outside_f: bool = False

    @property
    def is_a_fault(self) -> bool:
        """Whether it fails a model. A buffer that settles does not."""
        return self.kind != "settling"


class JacobianCheck(Record):
    """Autodiff against central differences. `mismatch` is relative, and zero within their noise."""

    mismatch: list[Number]
    where: str | None = None


class Coupling(Evidence):
    """How far one sample's f(z) moves, relatively, when others change.

    `by_design` holds for one graph or state. `before_solve` says that they mix in the forward
    pass up to the solve, or if they do not mix, that this was checked too and not only f.
    """

    size: Number
    by_design: bool = False
    where: str | None = None
    before_solve: bool = False

    def merged(self, later: Self) -> Self:
        """Return the stronger of the two couplings."""
        stronger = max(self, later, key=lambda coupling: coupling.size or 0.0)
        if stronger.size:
            return stronger
        return stronger.model_copy(update={"before_solve": self.before_solve or later.before_solve})


class Padding(Evidence):
    """How many padded positions were left out of the samples, or why some could not be."""

    left_out: Annotated[int, Merge(operator.add)] = 0
    kept_because: Annotated[str | None, FIRST] = None


class Jumps(Evidence):
    """The largest relative jump of f found within `reach` (relative) of the state."""

    samples: list[int]
    size: list[Number]
    reach: Annotated[float, FIRST]
    where: Annotated[str | None, FIRST] = None


class Restarts(Evidence):
    """Solves from other starts: distinct fixed points found, and the asymptotic alignment score."""

    samples: list[int]
    starts: Annotated[int, FIRST]
    fixed_points: list[int]
    alignment: list[Number]
    family_change: Annotated[Number, LARGEST] = None
    """On a family of fixed points, the outputs' relative change for a unit step along it."""


class Repulsion(Evidence):
    """The damped radius, less its error bar, at the fixed point that the solve did not reach.

    It is `None` where no solver found a fixed point. The other fields are as in `Point`.
    """

    samples: list[int]
    damped_radius: list[Number]
    damped_radius_error: list[Number] = []
    radius: list[Number] = []
    radius_error: list[Number] = []
    abscissa: list[Number] = []
    abscissa_error: list[Number] = []


class Laggard(Record):
    """The token, node, pixel or part of a sample that is furthest from the fixed point."""

    sample: int
    place: str | None
    """Such as "token 3". It is `None` for the sample as a whole."""
    distance: float


class SmallEntries(Evidence):
    """Converged samples whose outputs move, relatively, when a few unfinished entries finish."""

    samples: list[int]
    output_change: list[Number]


class TrainSolve(Evidence):
    """Each sample's residual at the state that the model returns in train mode."""

    samples: list[int]
    residual: list[Number]
    iterations: Annotated[int | None, LARGEST] = None


class Precision(Evidence):
    """How far converged samples end from the float32 fixed point in the half precision `dtype`.

    With `autocast`, that is as the model runs under its own. Without, the state is of that dtype,
    and `distance` is the least that more steps reach.
    """

    samples: list[int]
    distance: list[Number]
    dtype: Annotated[str | None, FIRST] = None
    autocast: Annotated[bool, EITHER] = False
    residual_floor: Annotated[float, LARGEST] = 0.0


class Breakdown(Evidence):
    """Where NaN or Inf first arose, in the first batch that had any.

    At `step` it showed `within` the result of f, the solver's update, or the start. It was made by
    `operation` at `place` (a file and line), or was already in the tensor named by `given`.
    """

    samples: list[int]
    step: int | None = None
    within: Literal["f", "solver", "start"] | None = None
    operation: str | None = None
    place: str | None = None
    given: str | None = None

    def merged(self, later: Self) -> Self:
        """Return the first record that has a broken sample."""
        return self if self.samples else later


class Kinks(Evidence):
    """Samples on a kink of f, where each step scales a disturbance by `max-radius` or more."""

    samples: list[int]
    growth: list[Number]


class Gradient(Evidence):
    """The gradient that the model trains with, against the exact implicit one."""

    samples: list[int]
    cosine: Number
    size_ratio: Number
    finite: bool = True
    backward_converged: bool | None = None
    without_gradient: list[str] = []
    raised: str | None = None
    """The exception of a backward pass from the outputs."""
    jacobian_mismatch: Number = None
    """Autodiff's relative error in train mode. If it has one, no exact gradient is known."""

    def merged(self, later: Self) -> Self:
        """Return the record with the worse gradient, and the samples of both."""
        both = {
            "samples": self.samples + later.samples,
            "finite": self.finite and later.finite,
        }
        return max(self, later, key=Gradient._severity).model_copy(update=both)

    def _severity(self) -> tuple[float, bool, float]:
        cosine, size = self.cosine or 0.0, self.size_ratio or 0.0
        squared_relative_error = 1 + size**2 - 2 * size * cosine
        return (
            self.jacobian_mismatch or 0.0,
            self.backward_converged is False,
            squared_relative_error,
        )


class Growth(Evidence):
    """The largest singular value of J, and the peak over k of |((1 - alpha) I + alpha J)^k|."""

    samples: list[int]
    singular_value: list[Number]
    peak: list[Number]
    peak_step: list[int]
