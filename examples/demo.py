"""Train a two-point cortex model on handwritten digits, and save it beside a broken twin.

    python examples/demo.py DIR

DIR/digits.pt reaches a stable fixed point for every held-out digit. DIR/digits-broken.pt has the
same weights, but its first point gets three solver steps, so it returns a state that is not a fixed
point. Test accuracy hardly shows the difference; the audit does.
"""

from dataclasses import replace

import torch
from classify import digits, fit, output_folder, print_accuracy, solver
from torch import nn

from silva_networks import SILVACortexLayer, SILVACortexNetwork


def main() -> None:
    torch.manual_seed(0)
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
    x, y, test_x, test_y = digits()
    fit(model, x, y, epochs=15)

    def save(name: str) -> None:
        path = output_folder() / name
        torch.save({"model": model, "inputs": test_x}, path)
        print(path, end=", ")
        print_accuracy(model(test_x), test_y)

    save("digits.pt")
    first.config = replace(first.config, max_iter=3)
    save("digits-broken.pt")


if __name__ == "__main__":
    main()
