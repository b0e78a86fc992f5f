"""The code samples of the specification and of the manual, run as they are written."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import silva_networks as silva

ROOT = Path(__file__).parents[2]
SPEC = ROOT.parent / "shared" / "spec"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(first, after, **names):
    """Run the specification from the line that starts with `first` to the prose `after` it."""
    if not SPEC.is_dir():
        pytest.skip("../shared/spec is absent")
    text = "\n".join(path.read_text() for path in sorted(SPEC.glob("*.txt")))
    start = text.index(f"\n{first}")
    names = {"torch": torch, **names}
    exec(text[start : text.index(f"\n{after}", start)].replace("\nreturn ", "\nresult = "), names)
    return names


def test_the_two_point_network():
    model = run("import torch\nfrom silva_networks import SILVACortexLayer", "The first")["model"]
    model(torch.randn(3, 5)).square().sum().backward()
    assert all(parameter.grad.any() for parameter in model.parameters())


def test_the_spatial_point():
    unet = silva.silva_point_architecture("unet", channels=8)
    point = run("spatial_point =", "The runnable", my_unet_transition=unet, **vars(silva))
    assert point["spatial_point"](torch.randn(2, 1, 7, 7)).shape == (2, 8, 7, 7)


def test_the_image_preset():
    model = run("from silva_networks import SILVAImageCortexClassifier", "The options")["model"]
    assert model(torch.randn(2, 3, 32, 32)).shape == (2, 10)


def test_the_context_modules():
    gate = run("class StimulusGate", "The same rule")["StimulusGate"](4)
    local = run("class EdgeAwareLocal", "This is the package")["EdgeAwareLocal"]()
    config = silva.SolverConfig(max_iter=300)
    layer = silva.SILVACortexLayer(
        3, 4, self_terms=gate, local_terms=local, normalize=False, config=config
    )
    x, edges = torch.randn(3, 3), torch.tensor([[0, 1], [1, 2]])
    z, u = layer(x, edges), layer.encode(x)
    torch.testing.assert_close(z, (u + gate(z.tanh(), u) + local(z.tanh(), edges)).tanh())


def test_the_scalar_fixed_point():
    names = run("import torch\nfrom silva_networks import SolverConfig, fixed_point", "Damping")
    assert names["z_star"].item() == pytest.approx(5)


def test_the_block_and_its_diagnostics():
    x = torch.randn(3, 4)
    names = run("from silva_networks import SolverConfig, silva_fixed", "From Vector", x=x)
    block, z = names["block"], names["z_star"]
    torch.testing.assert_close(block.f(z, x), z, rtol=0, atol=1e-3)
    names = run("from silva_networks import damped", "What to", f=lambda z: block.f(z, x), z_star=z)
    assert 0.5 < names["rho"] < 1 and names["penalty"].requires_grad


def test_the_layers_transition_and_its_graph_branch():
    layer, x, z = silva.SILVALayer(3, 4, self_term="linear"), torch.randn(5, 3), torch.randn(5, 4)
    edges = torch.tensor([[0, 1, 4], [1, 2, 3]])
    # The workbook writes "..." for the context.
    branches = {
        "self_term": lambda y, _: layer.self_term(y),
        "local": lambda y, _: layer.local(y, edges),
        "global_term": lambda y, _: layer.global_term(y),
    }
    parts = SimpleNamespace(**{**vars(layer), **dict(layer.named_children()), **branches})
    names = run("s = self.stimulus(x)", "Graph Local", self=parts, x=x, z=z)
    torch.testing.assert_close(layer.f(z, x, edges), names["result"])
    names = run("src, dst = edge_index", "Graph Att", edge_index=edges, proj=layer.local.proj, z=z)
    torch.testing.assert_close(layer.local(z, edges), names["out"])


def test_the_iris_graph():
    graph = run("from silva_networks import load_tabular_dataset", "For images")["graph"]
    assert graph.num_entities == 150 and graph.edge_index[1].bincount().min() >= 6
