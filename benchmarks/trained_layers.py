"""Layers that are trained on scikit-learn's digits, for `benchmarks.layers`."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import silva_networks as silva

from .prepare import stored

_TRAINING_STEPS, _TRAINING_BATCH = 300, 100


def _mlp_point(width: int) -> nn.Module:
    network = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
    return silva.SILVACortexLayer(64, width, state_network=network)


BUILDERS: dict[str, Callable[[int], nn.Module]] = {
    "block": lambda width: silva.SILVAFixedPointBlock(64, width),
    "mlp": _mlp_point,
    "layer": lambda width: silva.SILVALayer(64, width, "none", "none", "linear"),
}


@dataclass(frozen=True)
class LayerCase:
    family: str
    width: int
    tuned: bool
    rows: int = 1400

    @property
    def cells(self) -> list[str]:
        return [self.family, f"{self.rows}x{self.width}"]


LAYER_CASES = [
    LayerCase("block", 64, True),
    LayerCase("mlp", 64, True),
    LayerCase("layer", 128, True),
    LayerCase("block", 160, False),
    LayerCase("mlp", 40, False),
    LayerCase("layer", 48, False),
]


@stored
def trained(case: LayerCase) -> tuple[nn.Module, Tensor]:
    """The layer and its input, after training by Adam with its default solver and a linear head."""
    from sklearn.datasets import load_digits

    pixels, digits = (torch.tensor(part[: case.rows]) for part in load_digits(return_X_y=True))
    x = pixels.float() / 16
    torch.set_num_threads(1)  # Other rounding would train another layer.
    torch.manual_seed(0)
    layer = BUILDERS[case.family](case.width)
    model = nn.Sequential(layer, nn.Linear(case.width, 10))
    optimiser = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(_TRAINING_STEPS):
        batch = torch.randint(len(x), (_TRAINING_BATCH,))
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(x[batch]), digits[batch]).backward()
        optimiser.step()
    return layer.eval().requires_grad_(False), x
