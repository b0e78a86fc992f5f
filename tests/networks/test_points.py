"""What every point promises an audit: a lasting Field with real paths, and the right samples."""

import copy
from operator import attrgetter

import pytest
import torch
from torch import nn

import silva_networks as silva
from silva_networks import SILVACortexLayer, SILVALayer, SILVAVariationalDropout, SolverConfig
from silva_networks.field import Field
from silva_networks.jacobian import Jacobian
from silva_networks.solvers import observing

EDGES = torch.tensor([[0, 1, 2, 3, 4, 5], [1, 2, 0, 4, 5, 3]])
BATCH = torch.tensor([0, 0, 0, 5, 5, 5])
GRAPH = {"edge_index": EDGES, "batch": BATCH}


def posed(layer, *args, **kwargs):
    """The problem that a call hands to the solver."""
    problems = []
    with observing(lambda problem: problems.append(problem) or problem.run()):
        layer(*args, **kwargs)
    return problems[0]


def cortex(**slots):
    return SILVACortexLayer(4, 4, **slots)


def dropping():
    return nn.Sequential(nn.Linear(4, 9), drop := SILVAVariationalDropout(), nn.Linear(9, 4), drop)


POINTS = {
    "block": (lambda: silva.silva_fixed_point_block(4, 4), {}, "S H Phi"),
    "layer": (lambda: SILVALayer(4, 4, self_term="linear"), GRAPH, "S chi H L G Phi Phi"),
    "bare": (lambda: SILVALayer(4, 4, "gat", "none", normalize=False), GRAPH, "S chi L Phi"),
    "cortex": (
        lambda: cortex(
            state_network=dropping(),
            local_terms=[silva.ZeroTerm(), silva.GraphLocal(4)],
            interaction_terms=nn.Linear(4, 1),
        ),
        GRAPH,
        "S chi B L I Phi Phi",
    ),
    "graph": (lambda: silva.SILVAGraphPresetLayer(4, 4, local_depth=2), GRAPH, "S chi L G Phi Phi"),
    "molecular": (
        lambda: silva.SILVAMolecularLayer(4, dropout=0.4),
        {**GRAPH, "edge_attr": torch.linspace(-1, 1, 24).view(6, 4)},
        "S L G Phi Phi Phi",
    ),
}


@pytest.fixture(params=POINTS)
def point(request, seeded):
    build, graph, roles = POINTS[request.param]
    return build(), graph, roles


def test_terms_have_their_roles_and_real_paths(point):
    layer, graph, roles = point
    problem = posed(layer, torch.randn(6, 4), **graph)
    assert isinstance(problem.f, Field) and problem.owner is layer
    assert [term.role for term in problem.f.terms] == roles.split()
    for term in problem.f.terms:
        part = attrgetter(term.path)(layer)
        assert (part[0] if isinstance(part, nn.ModuleList) else part) in term.sources


def test_the_public_f_is_the_map_that_was_solved(point):
    layer, graph, _ = point
    x, z = torch.randn(2, 6, 4)
    field = posed(layer, x, **graph).f
    given = layer.encode(x) if isinstance(layer, SILVACortexLayer) else x
    assert torch.equal(layer.f(z, given, **graph), field(z))


def test_a_field_outlives_later_training_calls(point):
    layer, graph, _ = point
    x, z, weights = torch.randn(3, 6, 4)
    field = posed(layer, x, **graph).f
    before = field(z)
    others = {name: value.flip(-1) for name, value in graph.items()}
    layer(-x, **others)
    assert torch.equal(field(z), before)
    (field(z) * weights).sum().backward()
    assert [name for name, p in layer.named_parameters() if p.grad is None] == []


@pytest.mark.parametrize("route", ["func", "autograd"])
def test_both_autodiff_routes_match_differences(point, route):
    layer, graph, _ = point
    x, z, u, v = torch.randn(4, 6, 4).double()
    graph = {k: t.double() if t.is_floating_point() else t for k, t in graph.items()}
    field = posed(layer.double(), x, **graph).f
    expected = (field(z + 1e-6 * v) - field(z - 1e-6 * v)) / 2e-6
    torch.testing.assert_close((Jacobian(field, z, route).vjp(u) * v).sum(), (u * expected).sum())
    copy.deepcopy(layer)


def test_an_empty_input_gives_an_empty_state(point):
    layer, graph, _ = point
    empty = {k: t[:, :0] if k == "edge_index" else t[:0] for k, t in graph.items()}
    assert layer(torch.empty(0, 4), **empty).shape == (0, 4)


class Neighbours(nn.Module):
    def forward(self, z, edge_index=None):
        return 0.1 * z


@pytest.mark.parametrize(
    ("layer", "graph", "count"),
    [
        (cortex(state_network=nn.Linear(4, 4)), GRAPH, 6),
        (SILVALayer(4, 4, "identity", "channel_attention"), GRAPH, 6),
        (SILVALayer(4, 4, "graph", "none"), {}, 6),
        (SILVALayer(4, 4), {}, 1),
        (SILVALayer(4, 4), GRAPH, 2),
        (SILVALayer(4, 4, "topk", "none"), {"batch": BATCH}, 2),
        (SILVALayer(4, 4, "graph", "none"), {"edge_index": EDGES}, 1),
        (cortex(local_terms=Neighbours()), GRAPH, 2),
        (cortex(local_terms=Neighbours()), {}, 6),
        (cortex(state_network=nn.Sequential(silva.MeanFieldGlobal(4))), GRAPH, 1),
        (SILVALayer(4, 4, config=SolverConfig(anderson_batch_dims=1)), GRAPH, 6),
    ],
)
def test_samples_are_rows_graphs_or_the_whole_state(layer, graph, count):
    assert posed(layer, torch.randn(6, 4), **graph).samples.count == count


def test_an_unbatched_input_is_one_sample():
    assert posed(cortex(), torch.randn(4)).samples.count == 1


def test_an_edge_between_two_graphs_is_an_error():
    with pytest.raises(ValueError, match=r"edge 1 \(2 -> 3\) joins two graphs"):
        SILVALayer(4, 4)(torch.randn(6, 4), torch.tensor([[0, 2], [1, 3]]), batch=BATCH)


@pytest.mark.parametrize("solver", ["picard", "anderson", "broyden"])
def test_a_graph_is_solved_as_it_would_be_alone(solver):
    layer = SILVALayer(
        4, 4, "gat", "gated_mean", config=SolverConfig(solver, 6, alpha=0.3)
    ).double()
    x = torch.randn(6, 4).double()
    torch.testing.assert_close(layer(x, **GRAPH)[:3], layer(x[:3], EDGES[:, :3]))


def test_hooks_and_overrides_of_built_in_branches_are_honoured():
    class Silent(silva.GraphLocal):
        def forward(self, z, edge_index=None):
            return 0 * super().forward(z, edge_index)

    layer, x = SILVALayer(4, 4, global_term="none"), torch.randn(6, 4)
    plain, without = layer(x, EDGES), layer(x, EDGES[:, :0])
    assert not torch.allclose(plain, without)
    with layer.local.register_forward_hook(lambda module, args, output: 0 * output):
        torch.testing.assert_close(layer(x, EDGES), without)
    with layer.local.register_forward_pre_hook(
        lambda module, args, kwargs: (args, {**kwargs, "edge_index": EDGES[:, :0]}),
        with_kwargs=True,
    ):
        torch.testing.assert_close(layer(x, EDGES), without)
    layer.local = Silent(4)
    torch.testing.assert_close(layer(x, EDGES), without)


def test_an_overridden_f_or_a_hooked_transition_is_what_gets_solved():
    class Affine(SILVALayer):
        def f(self, z, x, edge_index=None, edge_attr=None, batch=None):
            return z / 2 + x

    config, x = SolverConfig(max_iter=60), torch.randn(3, 4)
    torch.testing.assert_close(Affine(4, 4, config=config)(x), 2 * x)
    block = silva.silva_fixed_point_block(4, 4, config=config)
    block.transition.register_forward_hook(lambda module, args, output: args[0] / 2 + args[1])
    torch.testing.assert_close(block(x), 2 * x)


def test_variational_dropout_holds_a_mask_for_one_solve_and_plain_dropout_does_not():
    config, x = SolverConfig(max_iter=200), torch.randn(8, 4)
    held = cortex(state_network=dropping(), config=config, normalize=False)
    first, second = (held(x, return_result=True) for _ in range(2))
    assert first.converged and second.converged and not torch.allclose(first.z, second.z)
    assert torch.equal(held.eval()(x), held(x))
    field = posed(cortex(state_network=nn.Dropout()), x).f
    assert not torch.equal(field(x), field(x))


def test_channelwise_dropout_drops_whole_channels_and_keeps_the_mean():
    out = SILVAVariationalDropout(0.25, channelwise=True)(torch.ones(100, 40, 3, 3))
    assert torch.equal(out.amin((2, 3)), out.amax((2, 3)))
    assert out.mean() == pytest.approx(1, abs=0.05) and out.min() == 0


def test_layer_options_reach_the_default_branch_or_are_refused():
    assert SILVALayer(4, 4, local_kwargs={"bias": True}).local.proj.bias is not None
    with pytest.raises(ValueError, match="takes no options"):
        SILVALayer(4, 4, local=nn.Linear(4, 4), local_kwargs={"bias": True})
    with pytest.raises(ValueError, match="global_term must be one of"):
        SILVALayer(4, 4, global_term="gat")


def test_the_block_starts_as_a_contraction_and_flattens_its_input():
    block, x = silva.silva_fixed_point_block(6, 32, spectral_scale=0.5), torch.randn(2, 2, 3)
    weight = block.transition.state_proj.weight.detach()
    assert torch.linalg.matrix_norm(weight, 2) == pytest.approx(0.5)
    assert torch.equal(block(x), block(x.flatten(1)))


def test_either_reengage_flag_turns_the_blocks_extra_step_off():
    for own, configured in ((False, True), (True, False)):
        config = SolverConfig("anderson", reengage=configured)
        block = silva.silva_fixed_point_block(4, 4, config=config, reengage=own)
        assert not posed(block, torch.randn(2, 4)).config.reengage
