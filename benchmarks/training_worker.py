"""One side of `benchmarks.training`, run with whichever `silva_networks` is on the path."""

from typing import Any

import torch
from torch import Tensor, nn

import silva_networks as silva

from .workers import enter

Job = tuple[nn.Module, dict[str, Tensor]]


def _steps(count: int, alpha: float) -> Any:
    """Picard with a tolerance that never stops it early."""
    return silva.SolverConfig(max_iter=count, alpha=alpha, tol=1e-30)


def _normal(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def image(batch: int, side: int, width: int) -> Job:
    model = silva.SILVAImageCortexClassifier(
        3,
        width,
        10,
        image_size=side,
        internal_depth=2,
        self_interaction=True,
        dropout=0.0,
        graph_mode="GAT",
        max_iter=20,
    )
    return model, {"x": _normal(batch, 3, side, side)}


def _graph_layer(local: str, nodes: int, edges: int, width: int) -> Job:
    model = silva.SILVALayer(16, width, local, "none", config=_steps(15, 0.5))
    edge_index = torch.randint(nodes, (2, edges), generator=torch.Generator().manual_seed(1))
    return model, {"x": _normal(nodes, 16), "edge_index": edge_index}


def graph_mean(nodes: int, edges: int, width: int) -> Job:
    return _graph_layer("graph", nodes, edges, width)


def attention(nodes: int, edges: int, width: int) -> Job:
    return _graph_layer("gat", nodes, edges, width)


def mean_field(graphs: int, nodes: int, width: int) -> Job:
    model = silva.SILVALayer(16, width, "none", "mean", config=_steps(15, 0.5))
    return model, {"x": _normal(nodes, 16), "batch": torch.arange(nodes) * graphs // nodes}


def cortex(batch: int, width: int, depth: int) -> Job:
    """The two-point network of the manual, with Picard at both points so that the steps match."""
    deep = [module for _ in range(depth) for module in (nn.Linear(width, width), nn.Tanh())]
    first = silva.SILVACortexLayer(
        5,
        width,
        state_network=nn.Sequential(*deep, nn.Linear(width, width)),
        self_terms=nn.Linear(width, width, bias=False),
        config=_steps(10, 0.5),
    )
    second = silva.SILVACortexLayer(
        width,
        10,
        state_network=nn.Sequential(nn.Linear(10, 20), nn.GELU(), nn.Linear(20, 10)),
        config=_steps(10, 0.2),
        normalize=False,
    )
    model = silva.SILVACortexNetwork([first, second], head=nn.Linear(10, 2))
    return model, {"x": _normal(batch, 5)}


def build(family: str, sizes: dict[str, int]) -> Job:
    """The job, with weights that do not depend on the library's own initialisation."""
    model, inputs = globals()[family](**sizes)
    torch.manual_seed(0)
    for name, parameter in sorted(model.named_parameters()):
        if parameter.ndim > 1:
            nn.init.kaiming_uniform_(parameter, a=5**0.5)
        elif name.endswith("bias"):
            nn.init.uniform_(parameter, -0.1, 0.1)
    return model, inputs


def step(model: nn.Module, inputs: dict[str, Tensor]) -> tuple[Tensor, int]:
    """One forward and backward pass; the output, and the solver iterations that it took."""
    model.zero_grad()
    if isinstance(model, silva.SILVALayer):
        result = model(**inputs, return_result=True)
        output, results = result.z, [result]
    else:
        result = model(**inputs, return_results=True)
        output, results = result.output, result.solver_results
    nn.functional.cross_entropy(output, torch.arange(len(output)) % output.shape[1]).backward()
    return output.detach(), sum(result.iterations for result in results)


def answer(family: str, sizes: dict[str, int]) -> tuple[int, list[Tensor]]:
    """Enter a step for the race. Return its iterations, and its output and gradients."""
    job = build(family, sizes)
    enter(lambda: step(*job))
    model, inputs = build(family, sizes)
    if family == "image":
        # Channel kNN turns rounding, and the order of its ties at z = 0, into another trajectory.
        # So it is compared in float64, with no bias for those ties to act on, and on few images:
        # among many, two channels come close enough for 1.2.2's distances to misrank them.
        model, inputs = model.double(), {"x": inputs["x"][:8].double()}
        for module in model.modules():
            if isinstance(module, silva.DynamicChannelLocal):
                module.proj.bias.requires_grad_(False).zero_()
    output, iterations = step(model, inputs)
    gradients = [
        p.grad.flatten() for _, p in sorted(model.named_parameters()) if p.grad is not None
    ]
    return iterations, [output, torch.cat(gradients)]
