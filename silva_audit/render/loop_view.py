"""What the formats need to know of a loop in order to show its depth."""

from ..report.depth import Depth
from ..report.quality import Quality
from .phrases import named


class LoopView:
    """A loop with its depth curves. On its own it is one whose step changes, and so is no point.

    Attributes:
        place: Its name as a sentence has it, after "at".
        depth: The curves, or `None` if there are none or their lists do not fit each other.
        quality: The report's metric, which the curves are of.
        is_looped: Whether it runs for a set number of rounds, which its authors had to choose.
        step_noun: What those authors are likely to call one step.
    """

    def __init__(
        self,
        name: str,
        depth: Depth | None,
        quality: Quality | None,
        is_fixed_depth: bool,
        is_looped: bool = True,
    ) -> None:
        self.name, self.place, self.quality = name, named("point", name), quality
        self.depth = depth if depth and _is_readable(depth) else None
        self.is_fixed_depth, self.is_looped = is_fixed_depth, is_looped or is_fixed_depth
        self.step_noun = "loop" if self.is_looped else "step"


def _is_readable(depth: Depth) -> bool:
    curves = (depth.agreement, depth.metric, depth.metric_error)
    is_whole = all(curve is None or len(curve) == len(depth.steps) for curve in curves)
    return is_whole and depth.own in depth.steps and min(depth.steps) >= 1
