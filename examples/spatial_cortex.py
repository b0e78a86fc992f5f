"""A spatial point with a residual block and a U-Net inside, linked to a vector point, on digits.

python examples/spatial_cortex.py [DIR]
"""

import torch
from classify import digits, fit, print_accuracy, report, solver
from torch import nn

from silva_networks import SILVACortexLayer, SILVACortexNetwork, silva_point_architecture

CHANNELS = 4


def main() -> None:
    torch.manual_seed(0)
    spatial = SILVACortexLayer(
        input_encoder=nn.Conv2d(1, CHANNELS, 3, padding=1),
        state_network=[
            silva_point_architecture("residual_cnn", channels=CHANNELS, depth=1, scale=1.0),
            silva_point_architecture("unet", channels=CHANNELS, scale=0.1),
        ],
        normalizer=nn.GroupNorm(2, CHANNELS),
        # Only one call of the U-Net stays in memory for the backward pass.
        config=solver("anderson", alpha=1.0, backward_mode="implicit", backward_tol=1e-4),
    )
    vector = SILVACortexLayer(
        CHANNELS * 8 * 8,
        32,
        state_network=silva_point_architecture("mlp", dim=32, scale=0.5),
        normalize=False,
        config=solver("picard", alpha=0.8),
    )
    model = SILVACortexNetwork([spatial, vector], links=nn.Flatten(), head=nn.Linear(32, 10))
    x, y, test_x, test_y = digits()
    x, test_x = x.view(-1, 1, 8, 8), test_x.view(-1, 1, 8, 8)
    fit(model, x, y, epochs=4)
    print_accuracy(model(test_x), test_y)
    report(model, test_x[:32], "spatial-cortex")


if __name__ == "__main__":
    main()
