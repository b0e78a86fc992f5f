"""Inputs made from a model's shapes."""

from pathlib import Path

import pytest
import torch
from torch import nn

import silva_networks as silva
from silva_audit.errors import AuditError
from silva_audit.load.synthetic import synthesise

CASES = sorted((Path(__file__).parents[3] / "shared" / "interop" / "cases").glob("*.case.pt"))


def point(encoder, network=None, **slots):
    return silva.SILVACortexLayer(
        input_encoder=encoder, state_network=network, normalize=False, **slots
    )


def flattened(channels, area):
    points = [point(nn.Conv2d(3, channels, 3, padding=1)), point(nn.Linear(channels * area, 4))]
    return silva.SILVACortexNetwork(points, links=nn.Flatten())


def architecture(name, **sizes):
    return silva.silva_point_architecture(name, **sizes)


class Bonded(nn.Module):
    def __init__(self):
        super().__init__()
        self.bond = nn.Linear(3, 6)

    def forward(self, z, edge_index, edge_attr):
        return torch.zeros_like(z).index_add(0, edge_index[1], self.bond(edge_attr))


class Foreign(nn.Module):
    """The recurrent weight is registered before the input's, and a call leaves traces."""

    def __init__(self):
        super().__init__()
        self.recur, self.inject = nn.Linear(9, 9), nn.Linear(5, 9)
        self.register_buffer("calls", torch.zeros(()))
        self.history = []

    def forward(self, x):
        self.calls += 1
        self.history.append(x)
        return self.recur(torch.randn(len(x), 9)) + self.inject(x)


GRAPH = {"edge_index", "batch"}
MODELS = {
    "block": (lambda: silva.silva_fixed_point_block(7, 4), (32, 7), set()),
    "layer": (lambda: silva.SILVALayer(3, 4), (48, 3), GRAPH),
    "row-wise layer": (lambda: silva.SILVALayer(3, 4, "none", "static_channel"), (32, 3), set()),
    "sequence": (lambda: nn.Sequential(silva.SILVALayer(3, 4), nn.Linear(4, 2)), (32, 3), set()),
    "graph preset": (lambda: silva.SILVAGraphPresetNetwork(5, 8, 2, task="graph"), (48, 5), GRAPH),
    "molecular layer": (lambda: silva.SILVAMolecularLayer(6), (48, 6), {*GRAPH, "edge_attr"}),
    "molecules": (lambda: silva.SILVAMolecularRegressor(8), (48,), {*GRAPH, "edge_attr", "x"}),
    "own edges": (
        lambda: point(nn.Linear(2, 6), local_terms=Bonded()),
        (48, 2),
        {*GRAPH, "edge_attr"},
    ),
    "image": (
        lambda: silva.SILVAImageCortexClassifier(1, 8, image_size=28),
        (32, 1, 28, 28),
        set(),
    ),
    "flatten": (lambda: flattened(2, 70 * 70), (32, 3, 70, 70), set()),
    "unet": (
        lambda: point(nn.Identity(), architecture("unet", channels=2)),
        (32, 2, 16, 16),
        set(),
    ),
    "fixed grid": (
        lambda: point(nn.Conv2d(1, 2, 1), normalizer=nn.LayerNorm([2, 5, 7])),
        (32, 1, 5, 7),
        set(),
    ),
    "transformer": (
        lambda: point(nn.Linear(3, 4), nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)),
        (32, 16, 3),
        set(),
    ),
    "mixer": (
        lambda: point(nn.Linear(3, 4), architecture("mlp_mixer", tokens=77, dim=4)),
        (32, 77, 3),
        set(),
    ),
    "words": (lambda: nn.Sequential(nn.Embedding(11, 4), point(nn.Identity())), (32, 16), set()),
    "foreign": (Foreign, (32, 5), set()),
}


@pytest.mark.parametrize("name", MODELS)
def test_each_kind_of_model_gets_inputs_that_it_accepts(name):
    build, shape, keywords = MODELS[name]
    model = build().eval()
    call = synthesise(model)
    assert (call.args[0] if call.args else call.kwargs["x"]).shape == shape
    assert call.kwargs.keys() == keywords
    assert model(*call.args, **call.kwargs).isfinite().all()


@pytest.mark.skipif(not CASES, reason="../shared/interop/cases is absent")
def test_every_model_saved_by_1_2_2_gets_inputs_of_the_right_rank():
    for path in CASES:
        case = torch.load(path, weights_only=True)
        call = synthesise(torch.load(str(path).replace(".case.pt", ".pt"), weights_only=False))
        for made, real in zip(call.args, case["args"], strict=True):
            assert made.ndim == real.ndim, path.name
        for name, real in case["kwargs"].items():
            assert (call.kwargs[name].dtype, call.kwargs[name].ndim) == (real.dtype, real.ndim)


def test_graphs_are_valid_and_have_no_isolated_node():
    model = silva.SILVAMolecularRegressor(8, atom_feature_dim=3, bond_feature_dim=2).double()
    graph = silva.GraphTensorBatch(**synthesise(model).kwargs)
    assert graph.validate() and graph.num_graphs == 4
    assert graph.x.dtype == graph.edge_attr.dtype == torch.float64
    assert len(graph.edge_index[1].unique()) == graph.num_entities


def test_the_seed_decides_the_inputs_and_nothing_else_changes():
    model, random_state = Foreign(), torch.get_rng_state()
    first, again, other = (synthesise(model, seed=seed).args[0] for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert (model.training, model.calls, model.history) == (True, 0, [])


def test_a_given_shape_settles_what_the_layers_leave_open():
    model = flattened(2, 5 * 7)
    with pytest.raises(AuditError, match=r"--data.*--input-shape"):
        synthesise(model)
    assert synthesise(model, shape=(3, 3, 5, 7)).args[0].shape == (3, 3, 5, 7)
    assert synthesise(silva.SILVALayer(3, 4), shape=(17, 3)).kwargs["batch"].shape == (17,)
    assert synthesise(nn.Embedding(5, 2), shape=(2, 9)).args[0].dtype == torch.int64
    assert synthesise(nn.Tanh(), shape=(2, 9)).args[0].dtype == torch.float32


@pytest.mark.parametrize(
    ("model", "shape", "message"),
    [
        (nn.Tanh(), None, "no layer fixes their shape"),
        (nn.Linear(3, 2), (4, 5), r"does not accept.*\(4, 5\)"),
        (nn.Linear(3, 2), (0, 3), "positive sizes"),
        (nn.Linear(3, 2), (10**9, 3), "at most"),
    ],
)
def test_what_cannot_be_made_is_explained(model, shape, message):
    with pytest.raises(AuditError, match=message):
        synthesise(model, shape=shape)
