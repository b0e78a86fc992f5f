"""Points share the model's snapshots, and no write of f hides behind that."""

from unittest import mock

import pytest
import torch
from torch import nn

from silva_audit import audit
from silva_audit.measure.tolerances import SHORT_CHAIN
from silva_audit.runtime.snapshot import Bindings, Snapshot, taking_turns
from silva_networks import SolverConfig, fixed_point


class Point(nn.Module):
    """A contraction whose f also calls `write(point, z)`, which has no effect on its result."""

    def __init__(self, write=None):
        super().__init__()
        self.body, self.write = nn.Linear(4, 4), write
        self.spare = nn.Parameter(torch.zeros(()))
        self.register_buffer("note", torch.zeros(()))

    def forward(self, x):
        def f(z):
            if self.write:
                self.write(self, z)
            return torch.tanh(0.3 * self.body(z) + x)

        config = SolverConfig("picard", max_iter=40, tol=1e-6)
        return fixed_point(f, torch.zeros_like(x), config).z


def chain(*writes):
    torch.manual_seed(0)
    return nn.Sequential(*map(Point, writes)).eval(), torch.randn(3, 4)


def hazards_of(model, x):
    points = audit(model, x, effort="quick").points
    return [[(each.kind, each.where, each.changed) for each in point.hazards] for point in points]


def through_data(point, z):
    point.note.data.add_(1)


def through_numpy(point, z):
    point.note.numpy()[...] += 1


def into_a_parameter(point, z):
    point.spare.data.add_(1)


def back_and_forth(point, z):
    point.note.data.copy_(1 - point.note)


def only_away_from_the_solve(point, z):
    point.note.data.copy_(z.detach().abs().max() > 1)


@pytest.mark.parametrize(
    ("write", "name"),
    [
        (through_data, "note"),
        (through_numpy, "note"),
        (into_a_parameter, "spare"),
        (back_and_forth, "note"),
        (only_away_from_the_solve, "note"),
    ],
)
def test_a_write_that_no_version_counter_sees_is_blamed_on_its_point(write, name):
    model, x = chain(None, write, None)
    assert hazards_of(model, x) == [[], [("stateful", "1", [name])], []]
    assert model[1].note == model[1].spare == 0


def test_a_write_into_another_points_module_is_seen():
    model, x = chain(lambda point, z: through_data(model[1], z), None)
    assert hazards_of(model, x) == [[("stateful", "1", ["note"])], []]


def test_a_write_that_only_a_second_call_at_a_state_makes_is_seen():
    seen = set()

    def on_a_repeat(point, z):
        size = z.detach().abs().max().item()
        if size > 1 and size in seen:
            through_data(point, z)
        seen.add(size)

    assert hazards_of(*chain(on_a_repeat)) == [[("stateful", "0", ["note"])]]


def test_more_points_take_no_more_copies_of_the_model():
    def copies(points):
        model, x = chain(*[None] * points)
        with mock.patch.object(
            Snapshot, "__init__", autospec=True, side_effect=Snapshot.__init__
        ) as made:
            audit(model, x, effort="quick")
        return sum(call.args[1] is model for call in made.call_args_list)

    assert copies(4) == copies(1)


@pytest.mark.parametrize(
    "change",
    [
        lambda point: point.note.numpy().fill(1),
        lambda point: setattr(point.note, "data", torch.ones(())),
        lambda point: setattr(point, "gain", 1.0),
        lambda point: setattr(point, "other", vars(point).pop("gain")),
        lambda point: point.table.update(b=point.table.pop("a")),
        lambda point: point.rows.append(point.table.pop("a")),
        lambda point: point.body.train(),
    ],
)
def test_solves_share_a_snapshot_only_until_something_changes(change):
    point = Point().eval()
    point.gain, point.table, point.rows = 1, {"a": 0}, []

    def state():
        gain = repr(getattr(point, "gain", None))
        return point.note.item(), gain, dict(point.table), [*point.rows], point.body.training

    first, at_first = Bindings(point, None), state()
    assert Bindings(point, None).model is first.model
    change(point)
    second, at_second = Bindings(point, None), state()
    first.restore()
    assert state() == at_first != at_second
    second.restore()
    assert state() == at_second


def test_points_that_take_turns_find_the_model_as_their_solves_left_it():
    model, _ = chain(None, None)
    earlier = Snapshot(model)
    model[0].gain = model[1].gain = 1
    first, second = (Bindings(model, point.forward) for point in model)

    def state():
        return [(point.note.item(), vars(point).get("gain")) for point in model]

    with taking_turns():
        for bindings, point in [(first, model[0]), (second, model[1])] * 2:
            bindings.restore()
            assert state() == [(0, 1), (0, 1)]
            point.note.data.add_(1)
            point.gain = 2
        earlier.restore()
        second.restore()
        assert state() == [(0, 1), (0, 1)]


def test_a_write_into_another_module_that_only_ever_happens_once_is_seen():
    model, x = chain(lambda point, z: z.abs().max() > 1 and model[1].note.fill_(1), None)
    assert hazards_of(model, x) == [[("stateful", "1", ["note"])], []]


LONG = SHORT_CHAIN + 1


@pytest.mark.parametrize(
    "write", [through_numpy, into_a_parameter, back_and_forth, only_away_from_the_solve]
)
def test_a_write_in_a_long_chain_is_blamed_on_its_point(write):
    def after_the_pass(point, z):
        if len(passes) > 0:
            write(point, z)

    (model, x), passes = chain(None, after_the_pass, *[None] * (LONG - 2)), []
    model.register_forward_hook(lambda *_: passes.append(None))
    kinds = [[each[:2] for each in point] for point in hazards_of(model, x)]
    assert kinds == [[], [("stateful", "1")], *[[]] * (LONG - 2)]


def test_randomness_in_a_long_chain_is_blamed_on_its_point():
    model, x = chain(*[None] * LONG)
    model[2].body = nn.Sequential(model[2].body, nn.Dropout(0.5)).eval()
    assert [bool(point) for point in hazards_of(model, x)] == [k == 2 for k in range(LONG)]


def test_a_long_chain_compares_all_its_parameters_no_more_often_than_a_shorter_one():
    def comparisons(points):
        with mock.patch.object(
            Snapshot, "has_same_parameters", autospec=True, side_effect=Snapshot.has_same_parameters
        ) as compared:
            assert hazards_of(*chain(*[None] * points)) == [[]] * points
        return compared.call_count

    assert comparisons(LONG + 3) == comparisons(LONG)


class Diagonal(nn.Module):
    """Solves z = rate z + scale x, and returns that in units in which it would be x."""

    def __init__(self, rate, scale, steps):
        super().__init__()
        self.rate, self.scale = (nn.Parameter(torch.tensor(each)) for each in (rate, scale))
        self.config = SolverConfig("picard", max_iter=steps, tol=1e-12)

    def forward(self, x):
        solved = fixed_point(lambda z: self.rate * z + self.scale * x, 0 * x, self.config)
        return solved.z * (1 - self.rate) / self.scale


@pytest.mark.parametrize("steps", [6, 200])
def test_small_entries_that_are_unfinished_in_a_long_chain(steps):
    torch.manual_seed(0)
    lopsided = [Diagonal([0.1, 0.9], [1, 1e-4], steps) for _ in range(2)]
    even = [Diagonal([0.1, 0.1], [1.0, 1.0], 12) for _ in range(SHORT_CHAIN)]
    report = audit(nn.Sequential(*lopsided, *even), torch.randn(6, 2).sign(), effort="quick")
    is_moved = [bool(p.small_entries and p.small_entries.samples) for p in report.points]
    assert is_moved == [steps == 6] * 2 + [False] * SHORT_CHAIN
    assert report.verdict == ("fail" if steps == 6 else "pass")


def test_a_memory_outside_the_model_is_seen_in_a_long_chain():
    (model, x), last = chain(*[None] * LONG), [0.0]

    def with_the_last_mean(module, arguments, result):
        shift, last[0] = last[0], arguments[0].mean().item()
        return result + shift

    model[2].body.register_forward_hook(with_the_last_mean)
    assert [bool(point) for point in hazards_of(model, x)] == [k == 2 for k in range(LONG)]


@pytest.mark.parametrize("points", [1, LONG])
def test_a_running_maximum_that_these_inputs_do_not_raise_is_seen(points):
    class Scaling(nn.Module):
        def forward(self, z):
            self.top = max(self.top, z.detach().abs().max().item())
            return z / self.top

    model, x = chain(*[None] * points)
    model[0].body = Scaling()
    model[0].body.top = 20.0
    assert hazards_of(model, x) == [[("stateful", "0.body", ["top"])], *[[]] * (points - 1)]
