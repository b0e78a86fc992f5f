"""The presets' options, and what makes their training solves well posed."""

import copy
from types import SimpleNamespace

import pytest
import torch

import silva_networks as silva
from silva_networks import SILVAGraphPresetNetwork, SILVAMolecularRegressor, SolverConfig

MOLECULES = {
    "x": torch.tensor([0, 3, 5, 1, 1, 20]),
    "edge_index": torch.tensor([[0, 1, 1, 2, 3, 4], [1, 0, 2, 1, 4, 3]]),
    "edge_attr": torch.tensor([1, 1, 3, 3, 0, 0]),
    "batch": torch.tensor([4, 4, 4, 0, 0, 9]),
}


@pytest.mark.parametrize("backward_mode", ["unrolled", "implicit"])
def test_a_molecular_training_solve_converges_under_dropout(backward_mode):
    model = SILVAMolecularRegressor(32, dropout=0.2, max_iter=400, backward_mode=backward_mode)
    for layer in model.layers:
        # An untrained point need not be contractive, with or without dropout; these are.
        layer.norm.weight.detach().fill_(0.2)
    result = model(**MOLECULES, return_results=True)
    assert all(solve.converged for solve in result.solver_results)
    assert (result.state == 0).any() and result.output.shape == (3,)
    result.output.sum().backward()
    assert model.atom_encoder.weight.grad.any()
    copy.deepcopy(model)


@pytest.mark.parametrize("backward_mode", ["unrolled", "implicit"])
def test_spectral_norm_takes_one_power_step_a_training_solve(backward_mode):
    model = SILVAMolecularRegressor(8, backward_mode=backward_mode)
    for linear in (model.layers[0].W_stim, model.layers[1].global_attr):
        weight, u = linear.weight_orig.detach().normal_(), linear.weight_u.clone()
        model.eval()(**MOLECULES)
        assert torch.equal(linear.weight_u, u)
        model.train()(**MOLECULES)
        stepped = weight @ weight.T @ u
        torch.testing.assert_close(linear.weight_u, stepped / stepped.norm())


def test_a_new_spectral_layer_has_norm_one():
    weight = silva.SILVAMolecularLayer(16).W_stim.weight.detach()
    assert torch.linalg.matrix_norm(weight, 2) == pytest.approx(1, abs=1e-5)


def test_independent_dropout_is_replaced_with_a_warning():
    with pytest.warns(match="no fixed point"):
        layer = silva.SILVAMolecularLayer(8, dropout_mode="independent")
    assert isinstance(layer.dropout, silva.SILVAVariationalDropout)


def test_molecules_come_out_in_order_of_id_from_keywords_or_a_data_object():
    model = SILVAMolecularRegressor(8, atom_feature_dim=3).double().eval()
    inputs = {**MOLECULES, "x": torch.randn(6, 3).double()}
    alone = model(
        x=inputs["x"][:3], edge_index=inputs["edge_index"][:, :4], edge_attr=inputs["edge_attr"][:4]
    )
    torch.testing.assert_close(model(SimpleNamespace(**inputs))[1:2], alone)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": MOLECULES["x"] + 1}, "num_atom_types=21"),
        ({"edge_attr": torch.ones(6, 3)}, "bond_feature_dim"),
        ({"edge_attr": None}, "give x, edge_index and edge_attr"),
        ({"batch": torch.zeros(5, dtype=torch.int64)}, r"shape \(6,\)"),
    ],
)
def test_bad_molecules_are_explained(change, message):
    with pytest.raises(ValueError, match=message):
        SILVAMolecularRegressor(8)(**{**MOLECULES, **change})


@pytest.mark.parametrize(
    ("pooling", "pool"), [("mean", torch.mean), ("sum", torch.sum), ("max", torch.amax)]
)
def test_graphs_are_pooled_in_order_of_id(pooling, pool):
    model, batch = (
        SILVAGraphPresetNetwork(3, 8, 2, task="graph", pooling=pooling),
        MOLECULES["batch"],
    )
    result = model(torch.randn(6, 3), MOLECULES["edge_index"], batch, return_state=True)
    pooled = torch.stack([pool(result.state[batch == graph], 0) for graph in (0, 4, 9)])
    torch.testing.assert_close(result.output, model.head(pooled.tanh()))
    assert result.solver_results is None


def test_graph_dropout_acts_without_hidden_head_layers():
    model, x = SILVAGraphPresetNetwork(3, 8, 2, dropout=0.5), torch.randn(6, 3)
    assert not torch.equal(model(x), model(x))
    assert torch.equal(model.eval()(x), model(x))


def test_solver_configs_set_alphas_and_say_what_they_override():
    config = SolverConfig(alpha=0.9, max_iter=7)
    assert silva.SILVAImageCortexClassifier(solver_configs=[config] * 3).alphas == (0.9,) * 3
    with pytest.warns(match="overrides max_iter, alphas"):
        silva.SILVAImageCortexClassifier(solver_configs=config, alphas=(0.5, 0.2), max_iter=20)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"hidden_dim": [8, 8, 8]}, ValueError, "3 widths for 2 points"),
        ({"alphas": ()}, ValueError, "at least one point"),
        ({"alphas": (0.5,), "solver_configs": [SolverConfig()] * 2}, ValueError, "do not fit"),
        ({"image_size": 30}, ValueError, "multiple of 4"),
        ({"attention_mode": "multihead"}, ValueError, "'multi-head'"),
        ({"attention_mode": "multi-head", "num_heads": 5}, ValueError, "must divide"),
        ({"max_iters": 5}, TypeError, "max_iters"),
    ],
)
def test_bad_options_are_named(options, error, message):
    with pytest.raises(error, match=message):
        silva.SILVAImageCortexClassifier(**options)
