"""The settings of a solve."""

import math
from dataclasses import dataclass, fields
from numbers import Integral, Real

from .updates import UPDATES, Update, update_rule

BACKWARD_MODES = ("unrolled", "implicit", "phantom", "neumann", "jfb", "shine")
_STOP_MODES = ("absolute", "relative")
_LEAST_WHOLE_NUMBERS = {
    "max_iter": 1,
    "history": 1,
    "anderson_batch_dims": 0,
    "backward_max_iter": 1,
    "phantom_steps": 1,
    "neumann_terms": 1,
    "shine_refine_steps": 0,
}
_POSITIVE_FIELDS = ("tol", "relative_eps", "backward_tol", "backward_relative_eps", "phantom_tau")


@dataclass(frozen=True)
class SolverConfig:
    """How z = f(z) is solved and differentiated.

    `solver` is "picard", "anderson", "broyden", "pooled" or a subclass of `Update`. A value that a
    field cannot take raises a ValueError that names the field.

    Attributes:
        max_iter: The most steps that a solve may take.
        tol: The residual at which a sample has converged, in the sense of `stop_mode`.
        stop_mode: With "relative", every sample must have `|f(z) - z| <= tol * |f(z)|`. With
            "absolute", it must have `|f(z) - z| <= tol`, and a relative residual within
            `max(tol, 1e-4)`.
        alpha: The damping, above 0 and at most 1.
        history: How many steps Anderson and Broyden remember. They keep about twice as many
            copies of the state.
        ridge: The regularisation of Anderson's least squares, relative to its Gram matrix.
        beta: The share of new steps in Anderson's mix.
        relative_eps: A shrinking state is measured against z0 if `|f(0)|` is below this share of
            `|z0|`.
        anderson_batch_dims: The default of `batch_dims`, for every solver.
        track_residuals: Whether the result keeps the residual of each step.
        indexing: The iterations whose states the result keeps.
        return_best: Whether each sample's best iterate is returned when the budget ends.
        retire_settled: Whether f is no longer computed for the samples that meet `tol`, where they
            are known to be independent. By default it is so for `fixed_point` with `args`, and for
            a layer with a `tol` of 1e-5 or less. It is never so while autograd records the steps.
        reengage: Whether a layer ends an unfinished Anderson solve with one plain step.
        backward_mode: "unrolled", "implicit", "neumann", "shine", "phantom" or "jfb". "unrolled"
            gives the implicit gradient for Anderson, for Broyden, and for a Picard solve that
            converged before its residual fell 10,000 times, as from a warm start.
        backward_solver: What solves for the implicit gradient: "gmres", or a forward solver.
        backward_max_iter: That solve's budget. At its default, it grows to twice `max_iter`.
        backward_tol: That solve's tolerance, in the sense of `backward_stop_mode`. It is never
            looser than the same relative tolerance, so the scale of the loss does not matter and
            `backward_relative_eps` is not needed. A relative residual above 1e-3 warns.
        phantom_steps: How many more steps, damped by `phantom_tau`, carry the phantom gradient.
        neumann_terms: How many terms of the Neumann series are summed.
        shine_refine_steps: How many steps refine the gradient from Broyden's inverse estimate.
    """

    solver: str | type[Update] = "picard"
    max_iter: int = 50
    tol: float = 1e-6
    alpha: float = 1.0
    history: int = 5
    ridge: float = 1e-4
    beta: float = 1.0
    stop_mode: str = "absolute"
    relative_eps: float = 1e-8
    anderson_batch_dims: int = 0
    track_residuals: bool = True
    reengage: bool = True
    backward_mode: str = "unrolled"
    backward_solver: str = "gmres"
    backward_max_iter: int = 50
    backward_tol: float = 1e-6
    backward_stop_mode: str = "absolute"
    backward_relative_eps: float = 1e-8
    phantom_steps: int = 1
    phantom_tau: float = 1.0
    neumann_terms: int = 5
    shine_refine_steps: int = 0
    indexing: tuple[int, ...] = ()
    return_best: bool = False
    retire_settled: bool | None = None

    def __post_init__(self) -> None:
        rule = self.update_rule
        choices = {
            "stop_mode": _STOP_MODES,
            "backward_mode": BACKWARD_MODES,
            "backward_solver": ("gmres", *UPDATES),
            "backward_stop_mode": _STOP_MODES,
        }
        for name, allowed in choices.items():
            self._require(name, getattr(self, name) in allowed, f"one of {', '.join(allowed)}")
        for name, least in _LEAST_WHOLE_NUMBERS.items():
            value = getattr(self, name)
            fits = isinstance(value, Integral) and int(value) >= least
            self._require(name, fits, f"a whole number, {least} or more")
        for name in _POSITIVE_FIELDS:
            self._require(name, 0 < self._number(name) < math.inf, "positive and finite")
        self._require("alpha", 0 < self._number("alpha") <= 1, "above 0 and at most 1")
        self._require("beta", 0 <= self._number("beta") <= 1, "from 0 to 1")
        self._require("ridge", 0 <= self._number("ridge") < math.inf, "finite and not negative")
        is_switch = self.retire_settled is None or isinstance(self.retire_settled, bool)
        self._require("retire_settled", is_switch, "True, False or None")
        steps = list(self.indexing)
        distinct = len(set(steps)) == len(steps) and all(1 <= k <= self.max_iter for k in steps)
        self._require("indexing", distinct, "distinct iteration numbers from 1 to max_iter")
        if self.backward_mode == "shine":
            wanted = "broyden, or another rule that estimates_inverse, for backward_mode='shine'"
            self._require("solver", rule.estimates_inverse, wanted)

    @property
    def update_rule(self) -> type[Update]:
        """The class that `solver` names, or is."""
        return update_rule(self.solver)

    def __repr__(self) -> str:
        """Return a line to paste, with only the fields that differ from their defaults."""
        changed = [f for f in fields(self) if getattr(self, f.name) != f.default]
        listed = ", ".join(f"{f.name}={_as_source(getattr(self, f.name))}" for f in changed)
        return f"SolverConfig({listed})"

    def _number(self, name: str) -> float:
        """Return a field as a float, or NaN, which fails every comparison, if it is no number."""
        value = getattr(self, name)
        return float(value) if isinstance(value, Real) else math.nan

    def _require(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise ValueError(f"{name} must be {wanted}, not {getattr(self, name)!r}")


def _as_source(value: object) -> str:
    """Return a field's value as it is written in a program; a class goes by its name in scope."""
    if isinstance(value, type):
        return value.__qualname__.rpartition("<locals>.")[2]
    return repr(value)
