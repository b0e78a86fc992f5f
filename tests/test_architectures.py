"""Cortex points and hierarchies."""

import copy
import io

import pytest
import torch
from torch import nn

from silva_networks import (
    SILVACortexLayer,
    SILVACortexNetwork,
    SILVAImageCortexClassifier,
    SolverConfig,
)

EXACT = SolverConfig(max_iter=500, tol=1e-12, alpha=0.7)


def deep(dim, depth):
    hidden = [module for _ in range(depth) for module in (nn.Linear(dim, dim), nn.Tanh())]
    return nn.Sequential(*hidden, nn.Linear(dim, dim))


def point(incoming, dim, config=EXACT, **slots):
    slots.setdefault("state_network", deep(dim, 1))
    return SILVACortexLayer(incoming, dim, config=config, normalize=False, **slots)


def test_a_deep_internal_network_reaches_its_fixed_point():
    inner = deep(14, 10)
    layer = SILVACortexLayer(5, 14, state_network=inner, config=EXACT).double()
    x = torch.randn(6, 5).double()
    z = layer(x)
    by_hand = layer.normalizer(torch.tanh(layer.input_encoder(x) + inner(z.tanh())))
    torch.testing.assert_close(z, by_hand, rtol=0, atol=1e-10)


def test_a_solved_point_feeds_the_next_and_no_link_precedes_the_head():
    first, second, head = point(5, 7), point(7, 4), nn.Linear(4, 2)
    x = torch.randn(3, 5)
    result = SILVACortexNetwork([first, second], links="relu", head=head)(x, return_state=True)
    torch.testing.assert_close(result.states[0], first(x))
    torch.testing.assert_close(result.output, head(second(first(x).relu())))


def test_each_point_steps_with_its_own_alpha():
    points = [point(3, 3, SolverConfig(max_iter=1, alpha=alpha)) for alpha in (0.5, 0.2)]
    x = torch.randn(2, 3)
    states = SILVACortexNetwork(points, links="identity")(x, return_state=True).states
    for layer, incoming, state, alpha in zip(
        points, [x, states[0]], states, (0.5, 0.2), strict=True
    ):
        first_step = layer.f(torch.zeros(2, 3), layer.encode(incoming))
        torch.testing.assert_close(state, alpha * first_step)


def test_picard_and_anderson_share_a_hierarchy():
    points = [point(4, 4, SolverConfig(name, max_iter=100)) for name in ("picard", "anderson")]
    results = SILVACortexNetwork(points)(torch.randn(3, 4), return_results=True).solver_results
    assert [(r.solver, r.converged) for r in results] == [("picard", True), ("anderson", True)]


@pytest.mark.parametrize("backward_mode", ["unrolled", "implicit"])
def test_the_image_presets_loss_reaches_the_stem_and_every_internal_module(backward_mode):
    model = SILVAImageCortexClassifier(
        1, [8, 6], 3, image_size=8, graph_mode="none", backward_mode=backward_mode
    ).eval()
    result = model(torch.randn(4, 1, 8, 8), return_state=True)
    assert [tuple(z.shape) for z in result.states] == [(4, 8), (4, 6)]
    nn.functional.cross_entropy(result.output, torch.tensor([0, 1, 2, 0])).backward()
    assert [name for name, p in model.named_parameters() if not p.grad.abs().sum() > 0] == []


@pytest.mark.parametrize("backward_mode", ["unrolled", "implicit"])
def test_gradients_through_a_point_used_twice_match_finite_differences(backward_mode):
    config = SolverConfig(max_iter=300, tol=1e-13, backward_mode=backward_mode, backward_tol=1e-12)
    model = SILVACortexNetwork([point(3, 3, config)] * 2).double()
    assert torch.autograd.gradcheck(model, torch.randn(2, 3).double().requires_grad_())


def test_a_module_gets_the_context_that_it_names_and_no_other():
    seen = {}

    class Named(nn.Module):
        def forward(self, z, stimulus, batch="absent"):
            seen["named"] = (stimulus.shape, batch)
            return 0 * z

    class Greedy(nn.Module):
        def forward(self, x, **context):
            seen["greedy"] = (x.shape, sorted(context))
            return 0 * x

    point(5, 3, self_terms=[Named(), Greedy(), nn.RMSNorm(3)])(
        torch.randn(2, 5), edge_index=torch.tensor([[0], [1]])
    )
    assert seen == {"named": ((2, 3), "absent"), "greedy": ((2, 3), ["edge_index", "stimulus"])}


def test_a_branch_that_changes_shape_is_named_with_both_shapes():
    layer = point(3, 4, local_terms=[nn.Linear(4, 4), nn.Linear(4, 5)])
    with pytest.raises(ValueError, match=r"local_terms\.1 .*\(2, 5\).*\(2, 4\)"):
        layer(torch.randn(2, 3))


def linked():
    link = nn.Sequential(nn.Linear(4, 3), nn.Dropout(0.5))
    return SILVACortexNetwork([point(2, 4), point(3, 3)], links=link)


def test_link_modules_are_saved_converted_and_switched_to_eval():
    model, twin, x = linked().double().eval(), linked().double().eval(), torch.randn(5, 2).double()
    twin.load_state_dict(model.state_dict())
    assert torch.equal(model(x), twin(x))


def test_missing_link_weights_are_never_silent():
    weights = {k: v for k, v in linked().state_dict().items() if not k.startswith("links.")}
    with pytest.warns(match="no link weights"), pytest.raises(RuntimeError, match=r"links\.0"):
        linked().load_state_dict(weights)
    with pytest.warns(match="no link weights"):
        linked().load_state_dict(weights, strict=False)


def test_a_trained_model_survives_copying_and_saving():
    model, x, file = linked(), torch.randn(5, 2), io.BytesIO()
    model(x).sum().backward()
    torch.save(model.eval(), file)
    file.seek(0)
    for twin in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        assert torch.equal(twin(x), model(x))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: SILVACortexLayer(3), "input_dim and state_dim"),
        (lambda: SILVACortexLayer(input_encoder=nn.Identity()), "state_dim or a normalizer"),
        (lambda: SILVACortexLayer(3, 3, initializer="ones"), "initializer"),
        (lambda: SILVACortexNetwork([]), "at least one point"),
        (lambda: SILVACortexNetwork([point(2, 2)] * 2, links="tahn"), "tahn"),
        (lambda: SILVACortexNetwork([point(2, 2)] * 2, links=["tanh"] * 2), "need 1 links"),
        (lambda: point(2, 3)(torch.ones(4, 2), z0=torch.ones(4, 2)), "z0 has shape"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
