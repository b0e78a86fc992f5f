"""Where and when a state settles: the steps that each token, node or pixel needs.

A position has settled from the step on at which its own relative residual stays within
`max-residual`. The solve is run again with our equivalent of its solver, to its own depth. One that
fell short is run to four times that, but for at least 48 steps, and at most 200 unless its own
depth is more.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d

from silva_networks.precision import widened

from ...report.trajectory import ResidualMap, Settling
from ..measurement import Measurement, Records
from ..positions import Positions
from ..probe import Probe, filled, ratio
from . import tolerances as tol
from .replay import own_depth, replay, steps_to_replay


def measure_settling(probe: Probe, records: Records) -> Settling:
    """Return how many positions settle at each step, and the map of the worst sample.

    A position has settled from the step on at which its own relative residual stays within the
    target. A state without positions costs no call of f.
    """
    if not probe.pieces.positions:
        return Settling()
    residuals = filled(probe.values(records["residual"], "residual"), -math.inf)
    worst = int(residuals.argmax())
    history = _History(probe, probe.pieces.positions[0], worst)
    replay(probe, steps_to_replay(probe, residuals), history.add)
    needed = history.needed[history.is_real].cpu()
    last_step = len(history.rows) - 1
    return Settling(
        kind=history.positions.kind,
        steps=last_step,
        counts=needed[needed <= last_step].bincount().tolist(),
        unsettled=int((needed > last_step).sum()),
        worst=_map_of(history, probe.indices[worst], residuals[worst].item(), own_depth(probe)),
    )


SETTLING = Measurement("settling", measure_settling, ("repeatability", "residual"))


class _History:
    """Follows each position's residual along a solve, and keeps one sample's.

    Attributes:
        is_real: Which positions are not padding, shaped as `positions.owners`.
        is_kept: Which positions belong to the sample that is kept, in the same shape.
        needed: For each position, the step after the last at which it was above the target.
        rows: The kept sample's residuals at each step, on the CPU.
    """

    def __init__(self, probe: Probe, positions: Positions, sample: int) -> None:
        self._pieces, self._target, self.positions = probe.pieces, probe.targets.residual, positions
        owners = positions.owners
        self.is_real = self._norms(probe.without_padding(torch.ones_like(probe.z))) > 0
        self.is_kept = owners == sample
        typical = probe.scale / self._pieces.sums(self.is_real, owners).sqrt()
        self._least_size = torch.where(probe.vanishing, typical, tol.SMALL_POSITION * typical)[
            owners
        ]
        self.needed = torch.zeros_like(owners)
        self.rows: list[Tensor] = []

    def add(self, z: Tensor, fz: Tensor) -> None:
        """Take the next iterate."""
        residuals = ratio(self._norms(fz - z), torch.maximum(self._norms(fz), self._least_size))
        self.rows.append(residuals[self.is_kept].float().cpu())
        self.needed = torch.where(residuals <= self._target, self.needed, len(self.rows))

    def _norms(self, state: Tensor) -> Tensor:
        return self.positions.norms(self._pieces.parts_of(state))


def _map_of(history: _History, sample: int, residual: float, depth: int) -> ResidualMap | None:
    """Return the kept sample's residuals, thinned to the size of a picture.

    Of an image it keeps a quarter, half and all of the model's own `depth`, and the last step.
    """
    real = history.is_real[history.is_kept].cpu().nonzero().flatten()
    if not len(real):
        return None
    table = torch.stack(history.rows).nan_to_num(math.inf)
    needed, last_step = history.needed[history.is_kept].cpu(), len(table) - 1
    grid = history.positions.owners.shape[-2:]
    numbers, block = [], 1
    if history.positions.kind == "pixel" and grid.numel() == len(needed):
        steps = torch.tensor([depth // 4, depth // 2, depth, last_step], device="cpu")
        steps = steps.clamp(max=last_step).unique()
        block = math.ceil(max(grid) / tol.IMAGE_SIDE)
        images = torch.cat((table[steps], needed[None].float())).view(-1, *grid)
        images = max_pool2d(images, block, ceil_mode=True)
        table, needed = images[:-1].flatten(1), images[-1].flatten()
        shape = list(images.shape[1:])
    else:
        steps = _evenly(len(table), tol.MAP_STEPS)
        # The position that ends furthest from rest is always among them.
        furthest = real[table[-1, real].argmax(0, keepdim=True)]
        kept = torch.cat((real[_evenly(len(real), tol.MAP_POSITIONS)], furthest)).unique()
        table, needed = table[steps][:, kept], needed[kept]
        shape, numbers = [len(kept)], kept.tolist()
    logarithms = widened(table).clamp(min=torch.finfo(torch.float32).eps).log10()
    return ResidualMap(
        sample=sample,
        residual=residual,
        shape=shape,
        positions=numbers,
        block=block,
        steps=steps.tolist(),
        log_residual=logarithms.round(decimals=1).tolist(),
        steps_needed=[int(step) if step <= last_step else None for step in needed.tolist()],
    )


def _evenly(length: int, most: int) -> Tensor:
    """Return at most `most` indices below `length`, evenly spread, with the first and the last."""
    return torch.linspace(0, length - 1, min(length, most), device="cpu").round().long()
