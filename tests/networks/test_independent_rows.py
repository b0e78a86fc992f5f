"""Which layers leave out settled rows or call their modules directly, and what they then return."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import silva_networks as silva
from silva_audit import audit
from silva_networks.independence import is_rowwise
from silva_networks.point import Wiring
from silva_networks.rowwise import Rowwise
from silva_networks.solvers import observing

ROWS, WIDTH = 512, 16
CONFIG = silva.SolverConfig(tol=1e-5, stop_mode="relative", max_iter=200)


def point(*modules, **keywords):
    keywords = {"config": CONFIG, "normalize": False} | keywords
    return silva.SILVACortexLayer(input_encoder=nn.Identity(), state_network=modules, **keywords)


def uneven_rows():
    """Large rows saturate the tanh, and settle long before the small ones."""
    return torch.randn(ROWS, WIDTH) * torch.logspace(-1, 2, ROWS)[:, None]


def slow_linear():
    linear = nn.Linear(WIDTH, WIDTH, bias=False)
    nn.init.orthogonal_(linear.weight, gain=0.8)
    return linear


@torch.no_grad()
def posed(layer, x, **graph):
    """The transition that the layer hands to its solver."""
    transitions = []

    def note(problem):
        transitions.append(problem.f)
        return replace(problem, config=replace(problem.config, max_iter=1)).run()

    with observing(note):
        layer(x, **graph)
    return transitions[0]


class Centred(nn.Linear):
    def forward(self, z):
        return super().forward(z - z.mean(0))


def hooked():
    linear = slow_linear()
    linear.register_forward_hook(lambda module, given, result: result - result.mean(0))
    return nn.Sequential(linear)


def patched():
    linear = slow_linear()
    linear.forward = lambda z: 0.5 * z.roll(1, 0)
    return linear


UNSAFE = {
    "subclass": lambda: point(Centred(WIDTH, WIDTH)),
    "hook": lambda: point(hooked()),
    "replaced forward": lambda: point(patched()),
    "batch norm": lambda: point(nn.BatchNorm1d(WIDTH)),
    "held mask": lambda: point(silva.SILVAVariationalDropout(0.2)),
    "dropout": lambda: point(nn.Dropout(0.2)),
    "norm over the rows": lambda: point(slow_linear(), normalizer=nn.LayerNorm((ROWS, WIDTH))),
    "rows as channels": lambda: point(nn.Conv1d(ROWS, ROWS, 1)),
    "softmax": lambda: point(nn.Softmax(0)),
    "function": lambda: point(slow_linear(), activation=lambda z: z.flip(0)),
    "mean field": lambda: silva.SILVALayer(WIDTH, WIDTH),
    "nearest rows": lambda: silva.SILVALayer(WIDTH, WIDTH, "topk", "none"),
    "neighbours held for each row": lambda: point(
        local_terms=silva.DynamicChannelLocal(WIDTH, neighbours="stimulus")
    ),
}


@pytest.mark.parametrize("name", UNSAFE)
def test_what_could_mix_rows_or_hold_something_for_each_sees_them_all(name):
    assert not isinstance(posed(UNSAFE[name](), uneven_rows()), Rowwise)


def test_edges_join_the_rows_of_a_graph_branch():
    layer, x = silva.SILVALayer(WIDTH, WIDTH, "graph", "none"), uneven_rows()
    assert isinstance(posed(layer, x), Rowwise)
    assert not isinstance(posed(layer, x, edge_index=torch.tensor([[0], [1]])), Rowwise)


ARCHITECTURES = {
    "mlp": ({"dim": 8}, (8,)),
    "residual_mlp": ({"dim": 8}, (8,)),
    "transformer": ({"dim": 8}, (3, 8)),
    "mlp_mixer": ({"tokens": 3, "dim": 8}, (3, 8)),
} | dict.fromkeys(
    ["residual_cnn", "unet", "dense_cnn", "inverted_residual", "fourier_operator", "convnext_v2"],
    ({"channels": 2}, (2, 5, 5)),
)
BRANCHES = [
    (silva.ChannelSelfAttentionGlobal(8), (8,)),
    (silva.MultiHeadChannelAttentionGlobal(8), (8,)),
    (silva.StaticChannelGlobal(8), (8,)),
    (silva.SelfInteraction(8), (8,)),
]


@torch.no_grad()
def test_each_of_our_modules_that_is_listed_does_keep_rows_apart():
    built = [(silva.silva_point_architecture(n, **k), s) for n, (k, s) in ARCHITECTURES.items()]
    for module, shape in [*built, *BRANCHES]:
        for parameter in module.parameters():
            parameter.normal_(std=0.3)
        z, rows = torch.randn(6, *shape), torch.tensor([4, 1])
        assert is_rowwise(module, z.ndim), module
        torch.testing.assert_close(module(z[rows]), module(z)[rows])


@torch.no_grad()
def test_a_layer_keeps_its_outputs_to_1e_5_and_at_a_looser_tolerance_exactly():
    layer, x = point(slow_linear()), uneven_rows()

    def output(**changes):
        layer.config = replace(CONFIG, **changes)
        return layer(x)

    assert not torch.equal(output(), output(retire_settled=False))
    gaps = (output() - output(retire_settled=False)).norm(dim=1) / output().norm(dim=1)
    assert gaps.max() < 1e-5 / (1 - 0.8)
    assert torch.equal(output(tol=1e-3), output(tol=1e-3, retire_settled=False))
    assert not torch.equal(output(tol=1e-3), output(tol=1e-3, retire_settled=True))


def test_a_term_that_does_more_than_call_its_modules_is_left_as_it_is():
    linear, x = slow_linear(), torch.randn(5, WIDTH)
    wiring = Wiring("input", nn.Identity(), x)
    wiring.add_pooled_branch("pooled", (linear,), lambda y: linear(y.mean(0)))
    z = silva.fixed_point(wiring.field, torch.zeros_like(x), CONFIG).z
    torch.testing.assert_close(z, x + linear(z.mean(0)), rtol=0, atol=1e-4)


def test_a_call_that_was_replaced_is_the_one_that_is_solved():
    linear, x = slow_linear(), torch.randn(5, WIDTH)
    field = posed(point(linear), x)
    silenced = replace(field, branches=[replace(field.branches[0], call=torch.zeros_like)])
    torch.testing.assert_close(silva.fixed_point(silenced, torch.zeros_like(x)).z, x.tanh())


def test_direct_calls_give_the_values_and_gradients_of_the_modules():
    network = nn.Sequential(nn.Linear(WIDTH, 7), nn.GELU(), nn.Linear(7, WIDTH, bias=False))
    config = silva.SolverConfig(max_iter=4)
    layer, x = (
        point(network, nn.Tanh(), normalizer=nn.LayerNorm(WIDTH), config=config),
        torch.randn(5, WIDTH),
    )
    z = torch.zeros_like(x)
    for _ in range(4):
        z = layer.f(z, x)
    assert torch.equal(layer(x), z)
    found, wanted = (torch.autograd.grad(y[0, 0], list(layer.parameters())) for y in (layer(x), z))
    torch.testing.assert_close(found, wanted)

    calls = []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: calls.append(module)):
        layer(x)
    assert calls.count(network[0]) == 5


@pytest.mark.parametrize("max_iter", [200, 12])
def test_an_audit_judges_the_state_that_the_layer_returns(max_iter):
    layer, x = point(slow_linear(), config=replace(CONFIG, max_iter=max_iter)), uneven_rows()
    with torch.no_grad():
        result = layer(x, return_result=True)
    report = audit(layer, x, select=["not-converged", "unstable"])
    assert report.points[0].residual == pytest.approx(result.relative_residuals.tolist(), rel=1e-4)
    assert report.verdict == ("pass" if result.converged else "fail")


def test_a_layer_that_leaves_rows_out_passes_inside_a_model_with_code_of_its_own():
    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = point(slow_linear())

        def forward(self, x):
            return self.layer(x).softmax(1)

    report = audit(Classifier(), uneven_rows(), effort="quick")
    assert (report.verdict, report.loops) == ("pass", [])
