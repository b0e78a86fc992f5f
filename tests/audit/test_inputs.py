"""The forms that inputs take, streaming, and graphs as samples."""

from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import silva_networks as silva
from silva_audit import AuditError, audit
from tests import oracle
from tests.audit.reading import complaints, finding, sound
from tests.zoo.parts import AMPLE, hosted, identity, linear, matrix, require_torchscript


def loader(*tensors, **options):
    return DataLoader(TensorDataset(*tensors), **options)


FORMS = {
    "tuple": lambda x, y: (x,),
    "tuple with labels": lambda x, y: (x, y),
    "list with labels": lambda x, y: [x, y],
    "dict": lambda x, y: {"x": x},
    "dict with labels": lambda x, y: {"image": x, "label": y},
    "numpy": lambda x, y: x.double().numpy(),
    "numpy, strided backwards": lambda x, y: x.flip(0).numpy()[::-1],
    "numpy, big-endian": lambda x, y: x.numpy().astype(">f4"),
    "data frame": lambda x, y: pd.DataFrame(x.numpy()),
    "needs a gradient": lambda x, y: x.clone().requires_grad_(),
    "loader": lambda x, y: loader(x, y, batch_size=3),
    "loader with float targets": lambda x, y: loader(x, y[:, None].float(), batch_size=4),
    "loader of dicts": lambda x, y: DataLoader([{"x": row, "y": 0} for row in x], batch_size=5),
    "list of batches": lambda x, y: list(x.split(4)),
    "generator": lambda x, y: (batch for batch in (x[:2], x[:0], x[2:])),
}


@pytest.mark.parametrize("host", ["cortex", "function"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_the_same_rows_gives_the_same_radii(form, host):
    model, x = sound(host, rows=7)
    report = audit(model, FORMS[form](x, torch.arange(7)), effort="quick")
    assert (report.verdict, report.provenance.data.samples) == ("pass", 7)
    expected = audit(model, x, effort="quick").points[0].radius
    assert report.points[0].radius == pytest.approx(expected, abs=1e-4)
    labelled = form.startswith("loader") or "labels" in form
    assert labelled == ("label" in (report.provenance.data.note or ""))


@pytest.mark.parametrize("slots", [False, True])
def test_a_dataclass_of_tensors_is_copied_and_split(slots):
    @dataclass(frozen=True, slots=slots)
    class Rows:
        x: torch.Tensor

    model, x = sound()
    given = Rows(x.clone())
    report = audit(lambda rows: model(rows.x.mul_(2)), given, batch_size=4, effort="quick")
    expected = audit(model, 2 * x, effort="quick").points[0].radius
    assert torch.equal(given.x, x)
    assert report.points[0].radius == pytest.approx(expected, abs=1e-4)


def test_a_tuple_given_by_hand_fills_optional_arguments():
    model, x = sound()

    def forward(x, gain=None):
        return model(x if gain is None else x * gain[:, None])

    report = audit(forward, (x, torch.full((6,), 3.0)), effort="quick")
    assert report.points[0].radius == audit(model, 3 * x, effort="quick").points[0].radius


@pytest.mark.parametrize(
    "inputs, message",
    [
        (torch.zeros(0, 8), "no sample to audit"),
        ([], "no sample to audit"),
        (iter(()), "no sample to audit"),
        (TensorDataset(torch.zeros(3, 8)), "wrap it in a DataLoader"),
        (pd.DataFrame({"name": ["a", "b"]}), "must be numbers"),
        (np.array(["a"]), "must be numbers"),
        (torch.zeros(3, 5), r"shape \(3, 5\)"),
        (map(int, "x"), "reading a batch of the inputs failed: ValueError"),
        ("data.pt", "forward pass failed"),
    ],
)
def test_unusable_inputs_get_one_clear_error(inputs, message):
    with pytest.raises(AuditError, match=message):
        audit(sound()[0], inputs)


def test_a_loader_that_reorders_or_drops_samples_is_noted():
    model, x = sound()
    report = audit(model, loader(x, batch_size=4, shuffle=True, drop_last=True), effort="quick")
    data = report.provenance.data
    assert data.samples == 4 and "shuffles" in data.note and "drops" in data.note


def test_a_bundled_set_brings_its_provenance_and_citation():
    report = audit(*sound(), bundled="iris", dataset={"split": "test"}, effort="quick")
    data, info = report.provenance.data, silva.load_tabular_dataset("iris").info
    assert (data.name, data.licence, data.split) == ("iris", info.licence, "test")
    assert info.citation in {citation.key for citation in report.citations}
    with pytest.raises(AuditError, match="iris"):
        audit(*sound(), bundled="irises")


def with_bad_rows(rows):
    """Saturation keeps each row stable, but for the zero row 37 and the NaN row 11."""
    x = 3 * torch.randn(rows, 4).sign()
    x[37], x[11, 0] = 0, torch.nan
    return hosted("cortex", matrix(1.2 * torch.eye(4)), x)


@pytest.mark.parametrize("batch_size", [None, 7, 49])
@pytest.mark.parametrize("effort", ["default", "thorough"])
def test_findings_name_samples_by_their_place_in_the_data(batch_size, effort):
    report = audit(*with_bad_rows(50), batch_size=batch_size, effort=effort, subset=5)
    unstable, point = finding(report, "unstable"), report.points[0]
    assert (unstable.samples, unstable.checked) == ([37], 49)
    assert finding(report, "non-finite").samples == [11]
    assert finding(report, "not-converged").checked == 49
    assert point.curves[0].sample == 11 and point.eigenvalues[0].sample == 37
    jumps = finding(report, "discontinuous-transition")
    assert 37 in point.jumps.samples and jumps.checked == (50 if effort == "thorough" else 5)


def test_one_large_tensor_is_split_if_its_rows_are_independent():
    model, x = with_bad_rows(2500)
    x[2400] = 0
    sizes = []
    model.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    report = audit(model, x, effort="quick")
    assert max(sizes) == 1024 and "batches of 1,024" in report.provenance.data.note
    assert sorted(finding(report, "unstable").samples) == [37, 2400]
    assert len(report.samples) == report.provenance.data.samples == 2500


def with_a_mean_test(f, z):
    for _ in range(200):
        z, last = f(z), z
        if ((z - last).norm(dim=1) / z.norm(dim=1)).mean() < 4e-5:
            break
    return z


def as_one_sample(f, z):
    config = silva.SolverConfig("picard", alpha=1.0, max_iter=200, tol=9e-4, stop_mode="relative")
    return silva.fixed_point(f, z, config, batch_dims=0).z


@pytest.mark.parametrize("solve", [with_a_mean_test, as_one_sample])
def test_one_large_tensor_stays_whole_under_a_stopping_test_on_the_batch(solve):
    def model(x):
        return solve(lambda z: x * z + 1, torch.zeros_like(x))

    def residuals(x):
        z = model(x)
        return (x * z + 1 - z).norm(dim=1) / (x * z + 1).norm(dim=1)

    x = torch.full((2100, 2), 0.1)
    x[2048:] = 0.8
    assert residuals(x[2048:]).max() < 1e-3 < residuals(x).max()
    report = audit(model, x, effort="quick", select=["not-converged"])
    assert report.verdict == "fail"
    assert report.points[0].residual == pytest.approx(residuals(x).tolist(), abs=1e-6)


@pytest.mark.parametrize("statistic", [torch.mean, torch.max])
def test_one_large_tensor_stays_whole_if_it_is_scaled_as_a_batch(statistic):
    def model(x):
        rate = 0.5 * x / statistic(x)
        return silva.fixed_point(lambda z: rate * z + 1, torch.zeros_like(x), AMPLE, 1).z

    x = torch.ones(2100, 1)
    x[1500] = 1.5
    report = audit(model, x, effort="quick", select=["unstable"])
    assert report.points[0].radius == pytest.approx((0.5 * x / statistic(x))[:, 0], rel=1e-3)
    assert report.provenance.data.note is None


def test_one_large_tensor_stays_whole_if_its_rows_interact():
    layer = silva.SILVALayer(2, 2, config=AMPLE, normalize=False)
    point = audit(layer, torch.randn(2100, 2), effort="quick").points[0]
    assert (point.state_shape, point.sample_unit, len(point.residual)) == ([2100, 2], "state", 1)


def test_points_with_different_numbers_of_samples_stream_side_by_side():
    def model(x):
        tokens = silva.fixed_point(lambda z: z / 2 + x, 0 * x, AMPLE, 2).z.mean(1)
        return silva.fixed_point(lambda z: z / 4 + tokens, 0 * tokens, AMPLE, 1).z

    report = audit(model, torch.randn(6, 3, 4), batch_size=2)
    assert (report.verdict, report.provenance.data.samples) == ("pass", 6)
    assert [len(point.residual) for point in report.points] == [18, 6]


@pytest.mark.parametrize("skipped", [0, 1, 2])
def test_a_batch_that_skips_the_solve_is_not_passed(skipped):
    model, x = hosted("cortex", nn.Sequential(linear(8)), torch.randn(6, 8))
    x[2 * skipped] = 9
    report = audit(lambda x: x if x[0, 0] == 9 else model(x), x, batch_size=2, effort="quick")
    assert report.verdict == "inconclusive"
    assert finding(report, "not-converged").samples == [2 * skipped, 2 * skipped + 1]
    mismatch = report.points[0].jacobian_check.mismatch
    assert not any(value is not None for value in mismatch[2 * skipped :][:2])


def test_a_square_argument_does_not_merge_independent_rows():
    weight, x = linear(6).weight.detach(), torch.randn(6, 6)

    def model(x, gate):
        return silva.fixed_point(lambda z: torch.tanh(z @ weight * gate + x), 0 * x, AMPLE).z

    point = audit(model, (x, torch.rand(6, 6)), effort="quick").points[0]
    assert (point.sample_unit, len(point.residual)) == ("row", 6)


def graphs(*sizes):
    batch = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    nodes = torch.arange(len(batch))
    linked = nodes[:-1][batch[:-1] == batch[1:]]
    edges = torch.stack((torch.cat((linked, linked + 1)), torch.cat((linked + 1, linked))))
    return {"x": torch.randn(len(batch), 3), "edge_index": edges, "batch": batch}


def graph_layer():
    config = replace(AMPLE, alpha=0.6)
    return silva.SILVALayer(3, 4, "graph", "mean", config=config, normalize=False).eval()


@pytest.mark.parametrize("sizes", [(3, 5, 2), (1, 60, 1, 2, 1)])
def test_each_graph_of_a_batch_is_one_sample(sizes):
    layer, inputs = graph_layer(), graphs(*sizes)
    report = audit(layer, inputs)
    assert report.verdict == "pass" and not complaints(report)
    z = layer(**inputs).detach()
    jacobian = (
        torch.func.jacrev(lambda z: layer.f(z, **inputs))(z).detach().flatten(2).flatten(0, 1)
    )
    owner = inputs["batch"].repeat_interleave(4)
    exact = [oracle.radius(jacobian[owner == i][:, owner == i], 0.6) for i in range(len(sizes))]
    assert report.points[0].sample_unit == "graph"
    assert report.points[0].damped_radius == pytest.approx(exact, abs=2e-3)


def test_graph_objects_and_streams_of_them():
    require_torchscript()  # PyG 2.8 cannot be imported without it.
    data = pytest.importorskip("torch_geometric.data")
    layer, parts = graph_layer(), [graphs(size) for size in (4, 6, 3)]
    singles = [data.Data(x=g["x"], edge_index=g["edge_index"], y=torch.ones(1)) for g in parts]
    whole = audit(layer, data.Batch.from_data_list(singles), effort="quick").points[0]
    plain = [SimpleNamespace(x=g["x"], edge_index=g["edge_index"]) for g in parts]
    mixed = [data.Batch.from_data_list(singles[:2]), singles[2]]
    for stream in (singles, plain, mixed):
        point = audit(layer, stream, effort="quick").points[0]
        assert point.sample_unit == "graph"
        assert point.radius == pytest.approx(whole.radius, abs=2e-3)


def test_graphs_that_mix_are_reported():
    def model(x, edge_index, batch):
        return silva.fixed_point(lambda z: z.mean(0) / 2 + x, 0 * x, AMPLE).z

    assert complaints(audit(model, graphs(3, 4))) == {"coupled-samples"}


def test_a_generator_gets_a_verdict_but_no_unverified_advice():
    model, x = hosted("cortex", matrix(0.9 * torch.eye(4)), torch.randn(4, 4), outer=identity)
    model.config = replace(AMPLE, max_iter=5)
    report = audit(model, iter(x.split(2)))
    assert report.verdict == "fail" and report.points[0].advice is None
    assert "second pass" in finding(report, "not-converged").remedy


def test_the_rows_of_a_tuple_state_in_silva_deq_are_samples():
    def model(gain):
        start = (torch.zeros(3, 2), torch.zeros(3, 4))
        return silva.silva_deq(lambda state: tuple(gain * part + 1 for part in state), start)

    report = audit(model, torch.tensor([[0.2], [0.7], [0.4]]))
    assert report.points[0].radius == pytest.approx([0.2, 0.7, 0.4], abs=1e-3)
