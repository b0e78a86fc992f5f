"""Whether the captured f is the map that the solve used, and gives the same answer twice.

f must give the solve's last result again, and the same answer twice. Every measurement that uses
the Jacobian requires the second of these.
"""

from typing import Annotated

from pydantic import Field

from silva_networks.solvers.stopping import rounding_floor

from ..report.record import EITHER
from . import tolerances as tol
from .blame import relative_gap
from .measurement import Measurement, PointFields, Records, Unmeasurable
from .probe import Probe, repeat_noise


class Transition(PointFields):
    """`varies` says that two calls of f on one state differ."""

    varies: Annotated[bool, EITHER, Field(exclude=True)]


def check_transition(probe: Probe, records: Records) -> Transition:
    """Return whether two calls of f differ. If they agree, f must repeat the solve's last call."""
    if relative_gap(probe.fz, probe.f(probe.z)) > repeat_noise(probe.z):
        return Transition(varies=True)
    if probe.equilibrium.trace.last_call is not None:
        z, fz = probe.equilibrium.trace.last_call
        if relative_gap(probe.f(z), fz) > max(tol.SAME_MAP_GAP, rounding_floor(z.dtype)):
            raise Unmeasurable(
                "f gives other results after the solve than during it, so it depends on more "
                "than the state, such as a step count or a sequence"
            )
    return Transition(varies=False)


def check_repeatability(probe: Probe, records: Records) -> Transition:
    """Return the transition's record if f is repeatable, which all that needs J requires."""
    transition: Transition = records["transition"]
    if transition.varies:
        raise Unmeasurable("two calls of f on one state differ, so it has no Jacobian")
    return transition


TRANSITION = Measurement("transition", check_transition, always=True)
REPEATABILITY = Measurement("repeatability", check_repeatability, ("transition",), always=True)
