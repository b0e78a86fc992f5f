"""A fast point with a ten-layer internal network, then a slow point, trained on digits and audited.

python examples/cortex_hierarchy.py [DIR]
"""

import torch
from classify import digits, fit, print_accuracy, report, solver
from torch import nn

from silva_networks import SILVACortexLayer, SILVACortexNetwork


def main() -> None:
    torch.manual_seed(0)
    deep = [module for _ in range(10) for module in (nn.Linear(40, 40), nn.Tanh())]
    fast = SILVACortexLayer(
        64,
        40,
        state_network=nn.Sequential(*deep, nn.Linear(40, 40)),
        self_terms=nn.Linear(40, 40, bias=False),
        normalize=False,
        config=solver("picard", alpha=0.5),
    )
    slow = SILVACortexLayer(
        40,
        24,
        state_network=nn.Sequential(nn.Linear(24, 48), nn.GELU(), nn.Linear(48, 24)),
        normalize=False,
        config=solver("anderson", alpha=0.2),
    )
    model = SILVACortexNetwork([fast, slow], links="tanh", head=nn.Linear(24, 10))
    x, y, test_x, test_y = digits()
    fit(model, x, y, epochs=10, rate=0.02)
    print_accuracy(model(test_x), test_y)
    report(model, test_x, "cortex-hierarchy")


if __name__ == "__main__":
    main()
