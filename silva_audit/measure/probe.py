"""An equilibrium that is ready to be measured, with what the measurements share."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from silva_networks.field import Map
from silva_networks.jacobian import Jacobian, typical_entry
from silva_networks.krylov import Extents, Gauge, extents
from silva_networks.krylov.tolerances import COARSE_WIDTH
from silva_networks.samples import Leading, Samples
from silva_networks.solvers import SolverConfig, SolverResult, Status, solve
from silva_networks.solvers.stopping import ResidualScale, is_half_precision, rounding_floor
from silva_networks.solvers.updates import UPDATES

from ..answers import Scorer
from ..capture.equilibrium import Equilibrium
from ..capture.layouts import Layout
from ..runtime.subject import Subject
from . import tolerances as tol
from .apart import operator_alone
from .blame import relative_gap
from .finishing import Finish, finished
from .measurement import Unmeasurable
from .positions import Pieces
from .reruns import Reruns
from .widening import widened

Result = TypeVar("Result")


@dataclass(frozen=True)
class Targets:
    """Where the measurements must be precise, and what they may spend."""

    residual: float
    """The relative residual that counts as having arrived."""
    radius: float
    """The damped radius around which error bars are refined."""
    seed: int
    memory: int
    """Bytes for Krylov bases and dense Jacobians."""
    scorer: Scorer
    """Reads the model's answers, and scores them by the audit's metric."""
    coarse: bool = False
    """Whether the figures of a large sample need only be as precise as its verdict."""
    keeps_steps: bool = False
    """Whether several measurements will follow the solve, so that its steps are worth keeping."""


@dataclass(frozen=True, eq=False)
class Probe:
    """One equilibrium of one batch, split into samples. It caches what is costly to compute."""

    equilibrium: Equilibrium
    subject: Subject
    targets: Targets
    layout: Layout
    indices: list[int]
    """Each sample's index in the data, for a record's `samples`."""
    reruns: Reruns | None = None
    """Further passes of the model on this batch. A `watch` has none."""
    padding: Tensor | None = None
    """Which entries of the state are left out. They are zero in `z`, `z0` and `f`'s results."""
    _state: Tensor | None = None
    _map: Map | None = None
    _shared: dict[object, Any] = field(default_factory=dict, init=False)

    @classmethod
    def whole(cls, equilibrium: Equilibrium, subject: Subject, targets: Targets) -> "Probe":
        """Return a probe that takes the whole state as one sample."""
        return cls(equilibrium, subject, targets, equilibrium.layouts[-1], [0])

    def split(self, layout: Layout, indices: list[int], reruns: Reruns | None = None) -> "Probe":
        """Return a probe of the same equilibrium with other samples."""
        probe = replace(self, layout=layout, indices=indices, reruns=reruns)
        if "fz" in vars(self):  # f(z) is the same for any split, and is not computed again.
            vars(probe)["fz"] = self.fz
        return probe

    def at(self, z: Tensor, f: Map | None = None) -> "Probe":
        """Return a probe of the same samples at another state, or of another map."""
        return replace(self, _state=z, _map=f or self._map)

    def of(self, twin: Equilibrium) -> "Probe":
        """Return a probe of the same solve in another pass, with the same samples if they fit."""
        if twin.z.shape != self.equilibrium.z.shape:
            return Probe.whole(twin, self.subject, self.targets)
        return Probe(
            twin, self.subject, self.targets, self.layout, self.indices, None, self.padding
        )

    def on_rows(self, twin: Equilibrium, layout: Layout, rows: Tensor) -> "Probe":
        """Return a probe of the same solve in a pass on some `rows`, at their present states."""

        def taken(state: Tensor) -> Tensor:
            return layout.samples.join(self.samples.split(state)[rows.to(state.device)])

        indices = [self.indices[row] for row in rows.tolist()]
        padding = None if self.padding is None else taken(self.padding.expand_as(self.z))
        return Probe(
            twin, self.subject, self.targets, layout, indices, None, padding, taken(self.z)
        )

    def shared(self, compute: Callable[..., Result], *args: Any) -> Result:
        """Return `compute(probe, *args)`, as it was for the first measurement that asked."""
        if compute not in self._shared:
            self._shared[compute] = compute(self, *args)
        result: Result = self._shared[compute]
        return result

    @cached_property
    def f(self) -> Map:
        """The undamped transition."""
        if self._map is not None:
            return self._map
        f, padding = self.equilibrium.f, self.padding
        if padding is None:
            return f
        held = self.equilibrium.z.nan_to_num(0, 0, 0)
        return lambda z: f(torch.where(padding, held, z)).masked_fill(padding, 0)

    @property
    def alpha(self) -> float:
        """The damping of the model's solver."""
        return self.equilibrium.solver.alpha

    @property
    def samples(self) -> Samples:
        """Splits a state into samples: `split`, `norms`, `dots`, `spread` and `count`."""
        return self.layout.samples

    @property
    def is_coarse(self) -> bool:
        """Whether its samples are so large that their figures are taken with less precision."""
        return self.targets.coarse and self.samples.width > COARSE_WIDTH

    @cached_property
    def sizes(self) -> Tensor:
        """The number of entries in each sample, without its padding."""
        return self.samples.norms(self.without_padding(torch.ones_like(self.z))).square().round()

    @cached_property
    def pieces(self) -> Pieces:
        """Cuts a state into its parts, and those into tokens, nodes or pixels."""
        return Pieces(self.equilibrium.packing, self.layout, self.z, self.f)

    @cached_property
    def returned(self) -> Tensor:
        """The state that the model's solver returned, which may hold NaN or Inf."""
        return self.without_padding(self.equilibrium.z if self._state is None else self._state)

    @cached_property
    def z(self) -> Tensor:
        """The returned state, with zeros in place of what is not finite."""
        return self.returned.nan_to_num(0, 0, 0)

    @cached_property
    def z0(self) -> Tensor:
        """The state that the solve started from."""
        return self.without_padding(self.equilibrium.z0).to(self.returned.dtype)

    def without_padding(self, z: Tensor) -> Tensor:
        """Return a state with zeros for its padding."""
        return z if self.padding is None else z.masked_fill(self.padding, 0)

    def for_the_model(self, z: Tensor) -> Tensor:
        """Return a state as the model would hold it: in its dtype, and with its padding."""
        own = self.equilibrium.z
        return z.to(own) if self.padding is None else torch.where(self.padding, own, z.to(own))

    @cached_property
    def wide(self) -> "Probe":
        """This probe in float32, if its state is in half precision and f allows. Else itself."""
        if not is_half_precision(self.z.dtype):
            return self
        wide = self.at(self.returned.float(), widened(self.f))
        try:
            gap = relative_gap(wide.fz, self.fz)
        except RuntimeError:  # It hands half precision to code that widening does not reach.
            return self
        return wide if gap <= tol.WIDENED_GAP_EPS * torch.finfo(self.z.dtype).eps else self

    @cached_property
    def fz(self) -> Tensor:
        """f at that state."""
        return self.f(self.z)

    @cached_property
    def scale(self) -> Tensor:
        """What each sample's residual is relative to: |f(z)|, or |z0| if it goes to zero."""
        return self._scale_of(self.samples.norms(self.fz))

    @cached_property
    def vanishing(self) -> Tensor:
        """Whether each sample's state goes to zero."""
        return self.scale > self.samples.norms(self.fz)

    @cached_property
    def entry(self) -> Tensor:
        """The size of a typical entry of each sample, shaped to broadcast against the state."""
        now = typical_entry(self.z, self.samples)
        start = typical_entry(self.z0, self.samples)
        return self.samples.spread(torch.where(self.vanishing, start, now)).to(self.z.dtype)

    def values(self, record: Any, field: str) -> list[Any]:
        """Return a record's list `field` for this probe's samples, with `None` where it has none.

        The record may hold more samples than the probe, or be `None` itself.
        """
        if record is None:
            return [None] * len(self.indices)
        by_index = dict(zip(record.samples, getattr(record, field), strict=True))
        return [by_index.get(index) for index in self.indices]

    @cached_property
    def generator(self) -> torch.Generator:
        """The seeded source of this probe's random numbers."""
        return torch.Generator().manual_seed(self.targets.seed ^ tol.SEED_MASK)

    def noise(self) -> Tensor:
        """Return Gaussian entries shaped as the state. Rows share them, whatever the batch."""
        shared = self.samples.batch_dims if isinstance(self.samples, Leading) else 0
        values = torch.randn(self.z.shape[shared:], generator=self.generator, device="cpu")
        return self.without_padding(values.to(self.z).expand_as(self.z).contiguous())

    def jacobian(self, records: Mapping[str, Any]) -> Jacobian:
        """Return J at the state: by autodiff if `trusts_autodiff`, else by central differences."""
        return self.unchecked_jacobian if trusts_autodiff(records) else self._differences

    @cached_property
    def unchecked_jacobian(self) -> Jacobian:
        """J by autodiff, which is silently wrong behind `detach` and the like."""
        # torch.func would import torch's compiler, which takes longer than a small audit.
        return Jacobian(self.f, self.z, "autograd", self.samples)

    def spectrum(
        self,
        jacobian: Jacobian,
        gauges: Sequence[Gauge],
        only: Tensor | None = None,
        detail: int = 0,
        also: Sequence[int] = (),
        outer_only: bool = False,
        coarse: bool = False,
    ) -> Extents:
        """Return the extent of each sample's spectrum by each gauge, with error bars.

        `only` picks samples by position, and the `detail` worst and `also` keep their eigenvalues,
        or with `outer_only` the outermost few. With `coarse`, a large sample's bar need only be a
        tenth of its margin.
        """
        return extents(
            jacobian.product,
            self.z,
            self.samples,
            gauges,
            precision=jacobian.precision,
            only=only,
            detail=detail,
            also=also,
            outer_only=outer_only,
            memory=self.targets.memory,
            seed=self.targets.seed,
            coarse=coarse,
            alone=partial(operator_alone, self) if jacobian is self._own_jacobian() else None,
            parts=lambda state: self.pieces.parts_of(state),
        )

    @cached_property
    def own_config(self) -> SolverConfig:
        """Our nearest equivalent of the model's solver, with a budget and tolerance to finish."""
        solver, config = self.equilibrium.solver, self.equilibrium.config
        if config is None:
            nearest = "anderson" if solver.accelerated else "picard"
            name = solver.name if solver.name in UPDATES else nearest
            config = SolverConfig(name, alpha=min(1.0, solver.alpha))
        return replace(
            config,
            max_iter=tol.SOLVE_BUDGET,
            tol=max(tol.SOLVE_TOLERANCE, rounding_floor(self.z.dtype) / 4),
            stop_mode="relative",
            backward_mode="implicit",
            indexing=(),
            return_best=False,
        )

    def solve(self, config: SolverConfig, z0: Tensor, f: Map | None = None) -> SolverResult:
        """Return a solve of the transition, or of another `f`, over the same samples."""
        return solve(f or self.f, z0, config, self.samples)

    def trial_solve(self, config: SolverConfig, z0: Tensor, f: Map | None = None) -> SolverResult:
        """Return a solve that gets its whole budget only if its first iterations make headway."""
        steps = tol.TRIAL_ITERATIONS
        trial = self.solve(replace(config, max_iter=steps, track_residuals=True), z0, f)
        if trial.status is not Status.MAX_ITER:
            return trial
        # The first tenth is left out, since the residual falls there whatever follows.
        early, late = trial.residuals[steps // 10 : steps // 2], trial.residuals[steps // 2 :]
        return self.solve(config, z0, f) if min(late) < tol.HEADWAY * min(early) else trial

    def residuals(self, z: Tensor, fz: Tensor | None = None) -> Tensor:
        """Return each sample's relative residual at another state."""
        fz = self.f(z) if fz is None else fz
        return ratio(self.samples.norms(fz - z), self._scale_of(self.samples.norms(fz)))

    @cached_property
    def finish(self) -> Finish:
        """Where each sample ends if the solve goes on. It is a state of the `wide` probe."""
        return finished(self) if self.wide is self else self.wide.finish

    def adopt_finish(self, other: "Probe") -> None:
        """Take another probe's `finish`, if it has one and its solve ended just as this one did."""
        is_known = "finish" in vars(other) and other.layout is self.layout
        if (
            is_known
            and torch.equal(other.returned, self.returned)
            and torch.equal(other.fz, self.fz)
        ):
            vars(self)["finish"] = other.finish

    def require_fixed_point(self) -> Tensor:
        """Return the fixed point that the state was heading for, or raise `Unmeasurable`."""
        arrived = self.finish.arrived
        if not arrived.all():
            raise Unmeasurable(
                f"solving on from the returned state left {int((~arrived).sum())} of "
                f"{len(arrived)} checked samples without a fixed point to compare with"
            )
        return self.for_the_model(self.finish.z)

    def require_reruns(self) -> Reruns:
        """Return `reruns`, or raise `Unmeasurable` if the model cannot be run again."""
        if self.reruns is None:
            raise Unmeasurable("the model cannot be run again here")
        return self.reruns

    def require_outermost(self) -> None:
        """Raise `Unmeasurable` if the model's outputs see this solve only through another."""
        if self.equilibrium.nested:
            raise Unmeasurable("this solve runs inside another point's transition")

    def _own_jacobian(self) -> Jacobian | None:
        """Return J by autodiff if that has been taken, and is of the model's own transition."""
        return vars(self).get("unchecked_jacobian") if self._map is None else None

    @cached_property
    def _differences(self) -> Jacobian:
        return Jacobian(self.f, self.z, "differences", self.samples)

    @cached_property
    def _scale_of(self) -> ResidualScale:
        return ResidualScale(self.f, self.z0, self.samples)


def trusts_autodiff(records: Mapping[str, Any]) -> bool:
    """Return whether `jacobian_check` was taken, and found autodiff right."""
    return "jacobian_check" in records and records["jacobian_check"].agrees


def converged(probe: Probe, records: Mapping[str, Any]) -> Tensor:
    """Return whether each sample's residual is within the target, on the state's device."""
    residuals = filled(probe.values(records["residual"], "residual"), math.inf, torch.float64)
    return (residuals <= probe.targets.residual).to(probe.z.device)


def filled(
    values: Sequence[float | None], missing: float, dtype: torch.dtype | None = None
) -> Tensor:
    """Return a list of numbers as a tensor on the CPU, with `missing` in place of each `None`."""
    numbers = [missing if value is None else value for value in values]
    return torch.tensor(numbers, dtype=dtype, device="cpu")


def ratio(part: Tensor, whole: Tensor) -> Tensor:
    """Return part / whole, with 0 / 0 = 0."""
    return torch.where(part == 0, 0.0, part / whole)


def repeat_noise(z: Tensor) -> float:
    """Return how much two identical calls of f on this state may differ, relatively."""
    if z.is_cpu:
        return tol.REPEAT_NOISE
    return max(tol.REPEAT_NOISE, torch.finfo(z.dtype).eps)
