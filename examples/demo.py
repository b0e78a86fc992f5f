"""Train models on handwritten digits, and save each with the test digits, for the command to audit.

    python examples/demo.py DIR

DIR/ordinary.pt is trained as most are, with nothing that makes it converge, so some digits reach no
fixed point in its 20 steps. `silva-audit repair` cures that from the digits in DIR/train.npy.

DIR/digits.pt, a two-point cortex model, reaches a stable fixed point for every digit.
DIR/digits-broken.pt has the same weights, but its first point gets three solver steps. Test
accuracy hardly shows the difference; the audit does.
"""

from dataclasses import replace

import numpy as np
import torch
from classify import digits, fit, output_folder, print_accuracy, solver
from torch import Tensor, nn

from silva_networks import SILVACortexLayer, SILVACortexNetwork, load_tabular_dataset


def sound_model(x: Tensor, y: Tensor) -> SILVACortexNetwork:
    """Two points, whose training keeps them contractive."""
    first = SILVACortexLayer(
        64,
        48,
        state_network=nn.Sequential(nn.Linear(48, 48), nn.Tanh(), nn.Linear(48, 48)),
        normalize=False,
        config=solver("picard", alpha=0.7),
    )
    second = SILVACortexLayer(
        48,
        32,
        state_network=nn.Linear(32, 32),
        normalize=False,
        config=solver("anderson", alpha=0.5),
    )
    model = SILVACortexNetwork([first, second], links="tanh", head=nn.Linear(32, 10))
    fit(model, x, y, epochs=15)
    return model


def ordinary_model(x: Tensor, y: Tensor) -> nn.Module:
    """One point, trained by plain Adam."""
    config = replace(solver("picard", alpha=0.5), max_iter=20)
    point = SILVACortexLayer(64, 48, state_network=nn.Linear(48, 48), config=config)
    model = SILVACortexNetwork([point], head=nn.Linear(48, 10))
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(10):
        for rows in torch.randperm(len(x)).split(128):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimiser.step()
    return model.eval()


def main() -> None:
    torch.manual_seed(0)
    x, y, test_x, test_y = digits()
    info = load_tabular_dataset("digits").info
    dataset = {"source": info.source, "licence": info.licence, "citation": info.citation}
    dataset["split"] = f"{len(test_x)} held-out rows"

    def save(model: nn.Module, name: str) -> None:
        path = output_folder() / name
        torch.save({"model": model, "inputs": test_x, "labels": test_y, "dataset": dataset}, path)
        print(path, end=", ")
        print_accuracy(model(test_x), test_y)

    sound = sound_model(x, y)
    save(sound, "digits.pt")
    first = sound.get_submodule("layers.0")
    first.config = replace(first.config, max_iter=3)
    save(sound, "digits-broken.pt")
    save(ordinary_model(x, y), "ordinary.pt")
    np.save(output_folder() / "train.npy", x.numpy())


if __name__ == "__main__":
    main()
