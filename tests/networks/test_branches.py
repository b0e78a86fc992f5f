"""Each branch against its formula written with loops or dense arrays, and its derivatives."""

import math

import pytest
import torch
from torch import nn

import silva_networks as silva
from silva_networks import tolerances
from silva_networks.layers import pooling, scalar_attention

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script.*:DeprecationWarning")

D = 6
# Unsorted ids with gaps; graphs of equal and unequal size, one of them a single node.
BATCH = torch.tensor([7, 2, 7, 2, 2, 9, 7, 4, 4, 4, 4, 4])
# A repeated edge, a loop, and nodes that nothing enters.
EDGES = torch.tensor([[0, 0, 6, 1, 3, 4, 4, 8, 9, 10, 7], [2, 2, 2, 3, 1, 4, 1, 7, 7, 7, 11]])
ATTRIBUTES = torch.linspace(-2, 2, 22).double().view(11, 2)


@pytest.fixture(params=["small", "large"], autouse=True)
def kernels(request, monkeypatch):
    """Run everything on the kernels for small inputs, and again on those for large ones."""
    if request.param == "large":
        monkeypatch.setattr(tolerances, "CACHED_MESSAGE_ELEMENTS", 16)
        monkeypatch.setattr(scalar_attention, "PLAIN_ATTENTION_WEIGHTS", 0)
        monkeypatch.setattr(pooling, "RANKING_BLOCK_SCORES", 10)


def by_row(rule, y):
    return torch.stack([rule(i) for i in range(len(y))])


def mates(i):
    return torch.where(BATCH[i] == BATCH)[0]


def graph_mean(m, y):
    def rule(i):
        sources = EDGES[0, EDGES[1] == i]
        return m.proj(y[sources]).sum(0) / max(1, len(sources))

    return by_row(rule, y)


def graph_attention(m, y):
    h = m.node_proj(y).view(len(y), m.heads, -1)
    g = torch.zeros(len(ATTRIBUTES), *h.shape[1:], dtype=h.dtype)
    if m.edge_proj is not None:
        g = m.edge_proj(ATTRIBUTES).view_as(g)

    def rule(i):
        sources, bonds = EDGES[0, EDGES[1] == i], g[EDGES[1] == i]
        if m.add_self_loops:
            sources, bonds = torch.cat([sources, torch.tensor([i])]), torch.cat([bonds, 0 * g[:1]])
        nodes = (h[sources] * m.attn_src).sum(-1) + (h[i] * m.attn_dst).sum(-1)
        edge = 0 if m.attn_edge is None else (bonds * m.attn_edge).sum(-1)
        scores = (
            m.leaky_relu(nodes + edge) if m.edge_term == "inside" else m.leaky_relu(nodes) + edge
        )
        heads = (scores.softmax(0)[..., None] * h[sources]).sum(0)
        return heads.flatten() if m.concat else m.out_proj(heads.mean(0))

    return by_row(rule, y)


def mean_field(m, y):
    return by_row(lambda i: m.proj(y[mates(i)].mean(0)), y)


def gated(m, y):
    def rule(i):
        mean = y[mates(i)].mean(0)
        return (m.W_gate_q(mean) @ m.W_gate_k(mean) / math.sqrt(D)).sigmoid() * m.W_global(mean)

    return by_row(rule, y)


def nearest_rows(m, y):
    def rule(i):
        others = sorted(set(mates(i).tolist()) - {i}, key=lambda j: (y[i] - y[j]).norm())
        return m.proj(y[others[: m.k] or [i]].mean(0))

    return by_row(rule, y)


def top_attention(m, y):
    def rule(i):
        rows = y[mates(i)]
        scores, chosen = (m.W_k(rows) @ m.W_q(y[i]) / math.sqrt(D)).topk(min(m.k, len(rows)))
        return scores.softmax(0) @ m.W_v(rows[chosen])

    return by_row(rule, y)


def channel_attention(m, y):
    return by_row(lambda i: y[i] @ (m.W_q(y[i]).outer(m.W_k(y[i])) / math.sqrt(D)).softmax(1), y)


def multi_head(m, y):
    def rule(i):
        q, k, v = (w(y[i]).view(m.heads, -1) for w in (m.W_q, m.W_k, m.W_v))
        mixed = m.W_o(((q @ k.T / math.sqrt(m.head_dim)).softmax(1) @ v).flatten())
        return y[i] @ (mixed.outer(mixed) / math.sqrt(D)).softmax(1)

    return by_row(rule, y)


def nearest_channels(m, y):
    width = y.shape[1]
    distances = (y[:, :, None] - y[:, None]).abs() + 1e9 * torch.eye(width)
    picks = distances.topk(min(m.k, width - 1), largest=False).indices
    picked = torch.zeros_like(distances).scatter(2, picks, 1.0)
    adjacent = torch.maximum(picked, picked.mT)
    return (adjacent @ m.proj(y)[..., None])[..., 0] / adjacent.sum(2)


WITH_BONDS, WITH_BATCH = {"edge_index": EDGES, "edge_attr": ATTRIBUTES}, {"batch": BATCH}
BRANCHES = {
    "mean": (lambda: silva.GraphLocal(D, bias=True), {"edge_index": EDGES}, graph_mean),
    "gat": (lambda: silva.GraphAttentionLocal(D, 2, 2), WITH_BONDS, graph_attention),
    "gat-no-edge-features": (
        lambda: silva.GraphAttentionLocal(D, 2),
        {"edge_index": EDGES},
        graph_attention,
    ),
    "gat-options": (
        lambda: silva.GraphAttentionLocal(D, 4, 2, False, 0.1, True, True, edge_term="after"),
        WITH_BONDS,
        graph_attention,
    ),
    "mean-field": (lambda: silva.MeanFieldGlobal(D), WITH_BATCH, mean_field),
    "gated": (lambda: silva.GatedMeanFieldGlobal(D), WITH_BATCH, gated),
    "topk-local": (lambda: silva.TopKLocal(D, 3), WITH_BATCH, nearest_rows),
    "topk-global": (lambda: silva.TopKGlobalAttention(D, 3), WITH_BATCH, top_attention),
    "channel": (lambda: silva.ChannelSelfAttentionGlobal(D), {}, channel_attention),
    "multi-head": (lambda: silva.MultiHeadChannelAttentionGlobal(D, 2), {}, multi_head),
    "channel-knn": (lambda: silva.DynamicChannelLocal(D, 2), {}, nearest_channels),
}


@pytest.fixture(params=BRANCHES)
def branch(request, seeded):
    build, context, formula = BRANCHES[request.param]
    module = build().double()
    return module, lambda y: module(y, **context), lambda y: formula(module, y)


def test_values_and_first_and_second_derivatives_match_the_formula(branch):
    module, ours, formula = branch
    y, u = torch.randn(2, len(BATCH), D).double()

    def derivatives(function):
        inputs = [y.clone().requires_grad_(), *module.parameters()]
        value = function(inputs[0])
        first = torch.autograd.grad(value, inputs, u, retain_graph=True)
        (row,) = torch.autograd.grad(value, inputs[0], u, create_graph=True)
        second = torch.autograd.grad(row.square().sum(), inputs, materialize_grads=True)
        return value, first, second

    torch.testing.assert_close(derivatives(ours), derivatives(formula))


def test_torch_func_agrees_with_central_differences(branch):
    _, ours, _ = branch
    y, v = torch.randn(2, len(BATCH), D).double()
    expected = (ours(y + 1e-6 * v) - ours(y - 1e-6 * v)) / 2e-6
    torch.testing.assert_close(torch.func.jvp(ours, (y,), (v,))[1], expected)
    for jacobian in (torch.func.jacrev, torch.func.jacfwd):
        torch.testing.assert_close(torch.tensordot(jacobian(ours)(y), v), expected)


def test_nan_stays_in_its_own_graph(branch):
    _, ours, _ = branch
    y = torch.randn(len(BATCH), D).double()
    clean = ours(y)
    y[0] = torch.nan
    others = BATCH[0] != BATCH
    torch.testing.assert_close(ours(y)[others], clean[others])


@pytest.mark.parametrize("name", BRANCHES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_narrow_dtypes_are_kept(name, dtype):
    build, context, _ = BRANCHES[name]
    module, y = build().to(dtype), torch.randn(len(BATCH), D).to(dtype).requires_grad_()
    value = module(y, **context)
    value.sum().backward()
    assert value.dtype == dtype and y.grad.isfinite().all()
    expected = module.double()(y.double(), **context)
    torch.testing.assert_close(value.double(), expected, rtol=0, atol=20 * torch.finfo(dtype).eps)


def test_a_half_precision_mean_of_many_rows_is_accurate():
    module = silva.MeanFieldGlobal(2).bfloat16()
    y = torch.ones(5000, 2).bfloat16()
    torch.testing.assert_close(module(y), module.proj(y))


@pytest.mark.parametrize(("width", "k"), [(2, 1), (5, 9), (33, 1), (128, 4), (40, 38)])
def test_channel_knn_is_exact_at_any_width(width, k):
    module, y = silva.DynamicChannelLocal(width, k), torch.randn(16, width).tanh()
    torch.testing.assert_close(module(y), nearest_channels(module, y))


def test_tied_channels_never_pick_themselves():
    module = silva.DynamicChannelLocal(9, 3, bias=False)
    nn.init.eye_(module.proj.weight)
    shares = torch.func.jacrev(module)(torch.zeros(9))
    assert not shares.diagonal().any() and ((shares > 0).sum(1) >= 3).all()
    torch.testing.assert_close(shares.sum(1), torch.ones(9))


def test_attention_survives_scores_that_would_overflow():
    y = 1e4 * torch.randn(len(BATCH), D)
    assert silva.GraphAttentionLocal(D, 2)(y, EDGES).isfinite().all()
    assert silva.ChannelSelfAttentionGlobal(D)(y).isfinite().all()


def test_graphs_without_edges():
    y, none = torch.randn(3, D), torch.empty(2, 0, dtype=torch.int64)
    mean, looped = silva.GraphLocal(D), silva.GraphAttentionLocal(D, 2, add_self_loops=True)
    torch.testing.assert_close(mean(y), mean.proj(y))
    torch.testing.assert_close(looped(y, none), looped.node_proj(y))
    assert not mean(y, none).any() and not silva.GraphAttentionLocal(D, 2)(y, none).any()
    assert not silva.GraphLocal(D, self_loop_when_empty=False)(y).any()


@pytest.mark.parametrize("build", [silva.GraphLocal, lambda d: silva.GraphAttentionLocal(d, 2)])
@pytest.mark.parametrize(
    ("edge_index", "message"),
    [
        (EDGES.T, "transpose it"),
        (EDGES.float(), "int64"),
        (EDGES.tolist(), "not a list"),
        (EDGES + 1, "names node 12, but there are 12"),
        (EDGES - 1, "names node -1"),
    ],
)
def test_a_bad_edge_index_is_explained(build, edge_index, message):
    with pytest.raises(ValueError, match=message):
        build(D)(torch.randn(12, D), edge_index)


def test_edge_attributes_are_checked_and_never_ignored_silently():
    y = torch.randn(12, D)
    with pytest.raises(ValueError, match="needs edge_attr"):
        silva.GraphAttentionLocal(D, 2, edge_dim=2)(y, EDGES)
    with pytest.raises(ValueError, match=r"\(11, 2\)"):
        silva.GraphAttentionLocal(D, 2, edge_dim=2)(y, EDGES, ATTRIBUTES[1:])
    with pytest.warns(match="edge_attr is unused"):
        silva.GraphAttentionLocal(D, 2)(y, EDGES, ATTRIBUTES)
