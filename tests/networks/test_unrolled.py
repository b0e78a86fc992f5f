"""A solve's own stages, kernels and backward pass, against autograd through the layer's modules."""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import silva_networks as silva
from silva_audit import watch
from silva_networks import kernels

CONFIG = silva.SolverConfig(max_iter=4, alpha=0.6, tol=1e-30)
SMALL, LARGE = (7, 6), (2100, 64)
both_sizes = pytest.mark.parametrize("shape", [SMALL, LARGE], ids=["small", "large"])


def cortex(width, **keywords):
    twice = nn.Linear(width, width)
    network = nn.Sequential(
        nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width, bias=False), nn.SiLU()
    )
    parts = {
        "state_network": [network, twice, nn.Sigmoid(), twice],
        "self_terms": [silva.SelfInteraction(width), nn.Identity()],
        "output_network": nn.Linear(width, width),
        "config": CONFIG,
    }
    return silva.SILVACortexLayer(width, width, **parts | keywords)


def by_modules(layer, x, steps=CONFIG.max_iter, **graph):
    """The state after Picard's steps, of which autograd follows every operation."""
    stimulus = layer.encode(x)
    z = layer.initial_state(stimulus)
    for _ in range(steps):
        z = torch.lerp(z, layer.f(z, stimulus, **graph), layer.config.alpha)
    return z


def gradients(z, layer, x, **keywords):
    wanted = [each for each in (x, *layer.parameters()) if each.requires_grad]
    weights = torch.linspace(-1, 2, z.numel()).view_as(z)
    return torch.autograd.grad((z * weights).sin().sum(), wanted, **keywords)


def assert_same(found, wanted, rtol=2e-5):
    for a, b in zip(found, wanted, strict=True):
        assert (a - b).norm() <= rtol * b.norm()


def is_one_node(z):
    return z.grad_fn.name() == "_StepsBackward"


def assert_as_modules(layer, x, one_node, **graph):
    z, wanted = layer(x, **graph), by_modules(layer, x, **graph)
    assert is_one_node(z) == one_node
    assert_same([z, *gradients(z, layer, x)], [wanted, *gradients(wanted, layer, x)])


@both_sizes
@pytest.mark.parametrize(
    "keywords",
    [{}, {"initializer": "stimulus"}, {"config": replace(CONFIG, alpha=1.0), "normalize": False}],
    ids=["zeros", "stimulus", "undamped"],
)
def test_one_node_gives_the_gradient_through_the_steps(shape, keywords):
    assert_as_modules(cortex(shape[1], **keywords), torch.randn(shape).requires_grad_(), True)


@both_sizes
def test_a_gradient_may_arrive_in_any_layout(shape):
    layer, x = cortex(shape[1]), torch.randn(shape).requires_grad_()
    for grad in torch.randn(shape[::-1]).T, torch.randn(shape[1]).expand(shape):
        assert_same(*(torch.autograd.grad(z, x, grad) for z in (layer(x), by_modules(layer, x))))


def test_relu_and_frozen_weights():
    layer = cortex(6, activation=nn.ReLU(), output_activation=torch.relu)
    layer.self_terms.requires_grad_(False)
    layer.normalizer.bias.requires_grad_(False)
    assert_as_modules(layer, torch.randn(SMALL), True)


@both_sizes
@pytest.mark.parametrize("branch", [silva.GraphLocal, silva.GraphAttentionLocal])
def test_graph_branches(shape, branch):
    width = 8 if shape is SMALL else shape[1]
    layer = silva.SILVACortexLayer(width, width, local_terms=branch(width), config=CONFIG)
    x, edges = torch.randn(shape[0], width), torch.randint(shape[0] - 1, (2, 2 * shape[0]))
    assert_as_modules(layer, x.requires_grad_(), branch is silva.GraphLocal, edge_index=edges)


def test_a_solve_that_stops_early_has_the_gradient_of_the_steps_that_it_took():
    layer = silva.SILVACortexLayer(6, 6, state_network=nn.Linear(6, 6)).double()
    x = torch.randn(SMALL).double()
    result = layer(x, return_result=True)
    assert result.converged and is_one_node(result.z)
    wanted = by_modules(layer, x, result.iterations - 1)
    assert_same(gradients(result.z, layer, x), gradients(wanted, layer, x), 1e-12)


class Doubled(silva.SelfInteraction):
    def forward(self, z):
        return 2 * super().forward(z)


class DoubledGraph(silva.GraphLocal):
    def forward(self, z, edge_index=None, *, prepared=None):
        return 2 * super().forward(z, edge_index, prepared=prepared)


def hooked(module):
    module.register_forward_hook(lambda *call: 2 * call[-1])
    return module


OTHER_TERMS = {
    "subclass": lambda: Doubled(6),
    "graph subclass": lambda: DoubledGraph(6),
    "hook": lambda: hooked(silva.SelfInteraction(6)),
    "graph hook": lambda: hooked(silva.GraphLocal(6)),
    "broadcast": lambda: nn.Linear(6, 1),
    "approximate": lambda: nn.GELU("tanh"),
    "in place": lambda: nn.Sequential(nn.Linear(6, 6), nn.ReLU(inplace=True)),
    "no weight": lambda: nn.LayerNorm(6, elementwise_affine=False),
}


@pytest.mark.parametrize("name", OTHER_TERMS)
def test_any_other_term_is_left_to_autograd(name):
    layer, edges = cortex(6, local_terms=OTHER_TERMS[name]()), torch.randint(7, (2, 20))
    assert_as_modules(layer, torch.randn(SMALL), False, edge_index=edges)


@both_sizes
@pytest.mark.parametrize("term", [None, nn.Softsign()], ids=["one node", "autograd"])
def test_the_gradient_of_a_layer_applied_twice_can_be_differentiated_again(shape, term):
    layer, x = cortex(shape[1], local_terms=term), torch.randn(shape).requires_grad_()

    def both_orders(z):
        first = gradients(z, layer, x, create_graph=True)
        return *first, *gradients(first[0], layer, x)

    assert_same(
        both_orders(layer(layer(x))), both_orders(by_modules(layer, by_modules(layer, x))), 1e-3
    )


@both_sizes
def test_batched_gradients_forward_mode_and_transforms(shape):
    layer, x = cortex(shape[1]), torch.randn(shape).requires_grad_()
    many = torch.randn(2, *shape)
    z, wanted = layer(x), by_modules(layer, x)

    def pulled(z, grad, **keywords):
        return torch.autograd.grad(z, (x, *layer.parameters()), grad, retain_graph=True, **keywords)

    each = [torch.stack(rows) for rows in zip(*(pulled(wanted, g) for g in many), strict=True)]
    assert_same(pulled(z, many, is_grads_batched=True), each)
    assert_same(torch.vmap(lambda grad: pulled(z, grad))(many), each)
    assert_same(torch.func.vjp(layer, x)[1](many[0]), [each[0][0]])
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.detach(), many[0])
        found, wanted = (forward_ad.unpack_dual(z) for z in (layer(dual), by_modules(layer, dual)))
    assert_same(found, wanted)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints(reentrant):
    layer, x = cortex(6), torch.randn(SMALL).requires_grad_()
    checkpoint(layer, x, use_reentrant=reentrant).sin().sum().backward()
    wanted = torch.autograd.grad(by_modules(layer, x).sin().sum(), (x, *layer.parameters()))
    assert_same([each.grad for each in (x, *layer.parameters())], wanted)


def test_the_state_may_be_changed_in_place_but_a_weight_may_not():
    layer, x = cortex(6, config=replace(CONFIG, alpha=1.0), normalize=False), torch.randn(SMALL)
    assert_same(
        gradients(layer(x).mul_(2), layer, x), gradients(2 * by_modules(layer, x), layer, x)
    )
    z = layer(x)
    layer.self_terms[0].proj.weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        z.sum().backward()


@both_sizes
def test_a_checkpoint_whose_backward_pass_alone_is_counted(shape):
    layer, x = cortex(shape[1]), torch.randn(shape)
    z = checkpoint(layer, x, use_reentrant=False)
    with FlopCounterMode(display=False):
        found = gradients(z, layer, x)
    assert_same(found, gradients(by_modules(layer, x), layer, x))


@both_sizes
def test_a_weight_that_is_stashed_or_swapped_has_the_gradient_of_its_former_values(shape):
    layer, x = cortex(shape[1]), torch.randn(shape)
    weight = layer.self_terms[0].proj.weight
    former, wanted = weight.data, gradients(by_modules(layer, x), layer, x)
    z = layer(x)
    weight.data = 2 * former
    assert_same(gradients(z, layer, x, retain_graph=True), wanted)
    with pytest.raises(RuntimeError, match="was replaced"):
        gradients(z, layer, x, create_graph=True)

    weight.data = former
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda stashed: stashed):
        z = layer(x)
    weight.detach().mul_(2)
    assert_same(gradients(z, layer, x), wanted)


def test_edges_that_were_overwritten_give_no_gradient():
    layer, edges = cortex(6, local_terms=silva.GraphLocal(6)), torch.randint(7, (2, 20))
    z = layer(torch.randn(SMALL), edge_index=edges)
    edges.zero_()
    with pytest.raises(RuntimeError, match="inplace"):
        z.sum().backward()


def test_a_bias_that_broadcasts():
    layer = cortex(LARGE[1])
    layer.output_network.bias = nn.Parameter(torch.randn(1, LARGE[1]))
    assert_as_modules(layer, torch.randn(LARGE), False)


def test_autocast_and_a_counter_of_operations_get_the_usual_kernels():
    layer, x = (
        cortex(LARGE[1], input_encoder=nn.Identity(), output_network=None),
        torch.randn(LARGE),
    )
    with torch.autocast("cpu"):
        assert torch.equal(layer(x), by_modules(layer, x))
    counts = []
    for run in (lambda: layer(x), lambda: by_modules(layer, x, CONFIG.max_iter + 1)):
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            run()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def test_watching_a_large_layer_changes_no_bit_of_its_gradient():
    layer, x = silva.SILVAFixedPointBlock(4, 32), torch.randn(512, 4)
    twin = deepcopy(layer)
    with watch(twin):
        watched = gradients(twin(x), twin, x)
    assert all(map(torch.equal, watched, gradients(layer(x), layer, x)))


def test_tanh_is_exact_to_rounding_at_every_scale():
    special = torch.tensor([0, torch.inf, torch.nan, 1e-40])
    x = torch.cat([torch.logspace(-36, 3, 2**13), torch.linspace(0, 10, 2**13), special])
    x = torch.stack([x, -x]).T
    wanted = x.double().tanh().float()
    torch.testing.assert_close(kernels.tanh(x), wanted, rtol=2.4e-7, atol=1e-37, equal_nan=True)


@pytest.mark.parametrize("with_autograd", [False, True])
def test_products_are_exact_to_rounding_in_any_layout(with_autograd):
    weight, bias = torch.randn(64, 80), torch.randn(128)[::2]
    matrices = (
        torch.randn(80, 9001).T,
        torch.randn(9001, 90)[:, :80],
        torch.randn(80).expand(9001, -1),
    )
    for x in matrices:
        for w in (weight, weight.T.contiguous().T):
            with torch.set_grad_enabled(with_autograd):
                y = kernels.linear(x, w, bias)
            assert y.is_contiguous()
            assert_same([y], [x.double() @ w.double().T + bias], 1e-6)
        assert_same([kernels.summed_outer_products(y, x)], [y.double().T @ x.double()], 1e-4)


@torch.no_grad()
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
def test_batches_of_many_sizes_make_onednn_build_few_kernels():
    weight = torch.randn(64, 64)
    with torch.profiler.profile(record_shapes=True) as profile:
        for rows in range(512, 640):
            assert kernels.linear(torch.ones(rows, 64), weight).shape == (rows, 64)
    calls = [event for event in profile.events() if event.name == "mkldnn::_linear_pointwise"]
    assert len(calls) == 128 and len({call.input_shapes[0][0] for call in calls}) == 5
