"""Finding the modules in f that draw random numbers at every call."""

from torch import Tensor, nn

from ..runtime.isolation import generator_states
from . import tolerances as tol
from .blame import Calls, culprits, module_calls, paths_of, relative_gap
from .probe import Probe, repeat_noise
from .rewinding import Rewinder


def find_randomness(
    probe: Probe, before: Rewinder, other: Tensor
) -> tuple[float, list[str | None]]:
    """Return how much two calls of f differ, and the `paths_of` the modules to blame, if they do.

    f is tried at the probe's state and at `other`, each time from the model's state `before`.
    """

    def call(z: Tensor) -> Tensor:
        before.restore()
        return before.f(z)

    states = generator_states(probe.z.device)
    firsts = [(z, call(z)) for z in (probe.z, other)]
    draws = generator_states(probe.z.device) != states
    # A CPU repeats itself exactly, so any difference after a draw is the draw's.
    noise = 0.0 if draws and probe.z.is_cpu else repeat_noise(probe.z)
    for _ in range(tol.RANDOM_DRAWS // len(firsts) if draws else 2):
        for z, first in firsts:
            size = relative_gap(first, call(z))
            if size > noise:
                return size, paths_of(probe.subject, _random_modules(probe, before, other))
    return 0.0, []


def _random_modules(probe: Probe, before: Rewinder, z: Tensor) -> list[nn.Module]:
    """Return the modules in which repeated calls of f on `z` part ways."""

    def record() -> Calls:
        before.restore()
        return module_calls(probe.subject, lambda: probe.f(z))

    calls = record()
    for _ in range(tol.RANDOM_DRAWS // 4):
        if blamed := culprits(calls, record()):
            return [*blamed.values(), *_random_alone(calls, repeat_noise(z))]
    return []


def _random_alone(calls: Calls, noise: float) -> list[nn.Module]:
    """Return the leaf modules that are random by themselves.

    Behind the first random module every argument differs anyway, so comparing runs misses them.
    """
    modules = []
    for call in calls.values():
        if len(call.given) != 1 or any(call.module.children()):
            continue
        try:
            first, second = (call.module(call.given[0].clone()) for _ in range(2))
            gap = relative_gap(first, second)
        except Exception:  # It takes or returns more than one floating-point tensor.
            continue
        if gap > noise:
            modules.append(call.module)
    return modules
