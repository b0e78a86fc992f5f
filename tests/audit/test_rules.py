"""Each rule on hand-built numbers, at and beside its limits."""

import pytest

from silva_audit import Settings
from silva_audit.report import evidence as e
from silva_audit.report.wording import number
from silva_audit.rules.findings import name_samples
from silva_audit.rules.gate import judge
from silva_audit.rules.registry import all_rules
from silva_audit.rules.rule import Case
from tests.audit.points import (
    ADRIFT,
    ADVICE,
    BOTH,
    KINK,
    NEITHER,
    branches,
    broken,
    depth,
    drift,
    gradient,
    growth,
    hazard,
    idleness,
    in_half,
    in_training,
    judged,
    point,
    radii,
    repulsion,
    restarts,
)

RULES = all_rules()
# For each rule: changes to the point (and, under "set", the settings), the status, and some words.
TABLE = {
    "non-finite": [
        ({"finite": [True, False]}, "fail", "1 of 2 samples (sample 1). Check those"),
        (broken() | {"advice": ADVICE}, "fail", "at step 3, in the result of f. Use"),
        (broken(operation="log", place="a.py:7"), "fail", "made by `log` at a.py:7. Keep"),
        (broken(given="W.weight"), "fail", "comes from W.weight. Take"),
        (broken(within="solver"), "fail", "the solver's own update. f gave finite"),
        (broken() | {"regime": [None, "diverges"]}, "fail", "grew until it overflowed"),
    ],
    "not-converged": [
        ({"residual": [0, 1e-3]}, "pass", "is 1e-3; the limit is 1e-3"),
        ({"residual": [0, 1.01e-3]}, "fail", "after 20 iterations. Raise max_iter"),
        (
            {"residual": [0.1, 0.2], "steps": 1},
            "fail",
            "(worst first: 1, 0), and reaches 0.2 after 1 iteration.",
        ),
        (ADRIFT | {"steps": 2}, "fail", "after 2 iterations"),
        (ADRIFT | {"steps": None}, "fail", "reaches 0.5. Raise"),
        ({"residual": [0, 0.01], "residual_floor": 0.02}, "pass", "limit is 0.02"),
        (ADRIFT | {"source": "discovered"}, "fail", "at that depth"),
        (ADRIFT | {"source": "discovered", "solver": "anderson"}, "fail", "after 20"),
        (ADRIFT | {"advice": ADVICE}, "fail", "Use `CONFIG`. With that"),
        (ADRIFT | {"advice": ADVICE.model_copy(update={"edit": "set `n`"})}, "fail", "Set `n`."),
        (ADRIFT | {"no_advice": "Retrain."}, "fail", "Retrain."),
        (ADRIFT | {"set": {"allowed_share": 0.5}}, "pass", "allowed share of 50.00%"),
        (ADRIFT | {"set": {"allowed_share": 0.49}}, "fail", ""),
        ({"residual": [None, 0.5], "set": {"allowed_share": 0.5}}, "fail", ""),
        (
            {"residual": [0, None], "unmeasured": {"residual": "why"}},
            "unmeasured",
            "(sample 1): why",
        ),
        ({"residual": [0, None], "finite": [True, False]}, "pass", ""),
        ({"residual": NEITHER, "finite": [False, False]}, "unmeasured", "all 2"),
    ],
    "unstable": [
        (radii(0.9, 0.05), "pass", "radius is 0.9; the limit is 1"),
        (radii(1.0), "fail", "Lower alpha"),
        (radii(0.75, 0.25), "unmeasured", "straddles"),
        (radii(1.2, 0.25), "unmeasured", "straddles"),
        (radii(0.95, 0.1, -0.95), "unmeasured", "straddles"),
        ({"damped_radius": [2, 3], "abscissa": [2, 3]}, "fail", "real part 3,"),
        (radii(1.25, 0.25, -1), "fail", "Lower alpha"),
        (radii(0.5, None), "unmeasured", "straddles"),
        (radii(None), "unmeasured", "(sample 1)"),
        (radii(None, finite=[True, False]), "pass", ""),
        ({"damped_radius": NEITHER, "finite": [False, False]}, "unmeasured", "all 2"),
        (radii(1.5, 0, 1.0), "fail", "real part 1, so no damping helps. Scale"),
        (radii(1.5, 0, 1.2) | ADRIFT, "fail", "longer solve. A Jacobian eigenvalue"),
        (radii(1.5, 0, 1.2) | repulsion(0.5) | ADRIFT, "pass", "a longer solve reaches"),
        (radii(1.5, 0, 1.2) | repulsion(None) | ADRIFT, "unmeasured", "no solver found"),
        (radii(1.5, 0, 0.9, solver="anderson"), "warn", "The solver converged"),
        (radii(1.5, 0, 0.9, solver="anderson", residual=[0, 1e-3]), "warn", ""),
        (radii(1.5, 0, 0.9, solver="anderson") | ADRIFT, "warn", "converge there. Lower"),
        (radii(1.5, 0, 0.9, solver="anderson", residual=[0, None]), "warn", ""),
        (radii(1.5, 0, 1.1, solver="broyden"), "fail", "real part 1.1"),
        (radii(1.5, 0, 0.9, solver="broyden", abscissa_error=[0, 0.2]), "unmeasured", ""),
        (radii(1.5, radius=[0, 0.5], solver="broyden"), "warn", ""),
        (radii(0.5, radius=[0, 3]), "pass", ""),
        (radii(0.9, 0, 0.9, set={"max_radius": 0.8}), "fail", "limit of 0.8"),
        (radii(1.1, 0, -1.1, set={"max_radius": 1.2}), "pass", ""),
        (radii(1.1, 0, 1.05, set={"max_radius": 1.2}), "fail", ""),
        (radii(1.1, set={"max_radius": 1.2}), "unmeasured", ""),
        (radii(1.5, set={"allowed_share": 0.5}), "pass", "allowed share"),
        ({"damped_radius": [None, 1.5], "set": {"allowed_share": 0.5}}, "fail", ""),
        (
            radii(1.5, terms=branches(0.9, 0.2, None)),
            "fail",
            "b1 drives it most: without it, the radius is 0.2",
        ),
        (radii(1.5, terms=branches(1.49, 1.6, None)), "fail", "(sample 1). Lower"),
        (repulsion(None) | ADRIFT, "unmeasured", "no solver found a fixed point"),
        (repulsion(None, set={"allowed_share": 0.5}) | ADRIFT, "pass", "allowed share"),
        (repulsion(None, solver="anderson") | ADRIFT, "unmeasured", "no solver found"),
        (radii(1.5, 0, 0.9, solver="mine"), "fail", "Lower alpha"),
        (repulsion(1.0) | ADRIFT, "fail", "did not reach that fixed point"),
        (repulsion(0.99) | ADRIFT, "pass", ""),
        (repulsion(0.99, set={"max_radius": 0.9}) | ADRIFT, "fail", ""),
        (repulsion(1.5, residual=[0, 1e-3]), "fail", ""),
        (repulsion(1.5, 1.5, residual=[0, 1e-3], solver="anderson"), "pass", ""),
        (repulsion(1.5, 1.5, solver="anderson") | ADRIFT, "fail", "no damping helps"),
        ({"symmetries": [0, 3]}, "pass", "leaves out up to 3 directions"),
        (KINK, "fail", "kink"),
        (KINK | {"solver": "anderson"}, "unmeasured", "kink"),
    ],
    "near-critical": [
        (radii(0.975), "pass", "above 0.975"),
        (radii(0.99, 0.02), "pass", ""),
        (radii(0.5, 0.49), "warn", "is wide, and reaches 0.99"),
        (radii(0.5, 0.4), "pass", "above 0.975"),
        (radii(0.974, 0.002), "pass", "above 0.975"),
        (radii(0.99, advice=ADVICE), "warn", "Use `CONFIG`. With that"),
        (radii(0.99, advice=ADVICE.model_copy(update={"damped_radius": 0.99})), "warn", "Train"),
        (radii(0.976), "warn", "takes 95 steps to cut the error tenfold"),
        ({"damped_radius": [0.99, 0.98]}, "warn", "takes 230 steps"),
        (radii(0.987, alpha=0.5), "pass", "0.9875"),
        (radii(0.99, alpha=0.5), "warn", "errors 50 times"),
        (radii(1.0), "pass", ""),
        (radii(1.01, set={"max_radius": 2.0}), "pass", ""),
        (radii(0.98, set={"max_radius": 0.9}), "pass", ""),
        (radii(0.95, max_iter=50), "warn", "above 0.912"),
        (radii(0.89, max_iter=5), "pass", "above 0.9."),
        (radii(0.94, max_iter=5, alpha=0.5), "pass", "above 0.95."),
        (radii(0.95, max_iter=5, solver="anderson"), "pass", ""),
        (radii(0.95, max_iter=None), "pass", ""),
        (radii(0.99) | ADRIFT, "warn", ""),
        (radii(0.99, iterations_needed=[5, None]) | ADRIFT, "pass", ""),
        ({"residual": [1, 1], "iterations_needed": NEITHER}, "unmeasured", "No sample is near"),
        ({"damped_radius": NEITHER}, "unmeasured", "Not measured"),
    ],
    "random-transition": [
        (
            hazard("random"),
            "fail",
            "net.0 (Noise) is random in train mode: two calls of f on one state differ by 0.5",
        ),
        (hazard("random", None, "Dropout"), "fail", "Replace it with"),
        (hazard("random", None, None), "fail", "The transition is"),
        (hazard("random"), "fail", "Draw the mask"),
        (hazard("stateful"), "pass", ""),
        ({"unmeasured": {"hazards": "why"}}, "unmeasured", "Not measured: why."),
        (hazard("random") | {"unmeasured": {"hazards": "why"}}, "fail", ""),
    ],
    "stateful-transition": [
        (hazard("stateful"), "fail", "what the next call returns"),
        (hazard("stateful", changed=["running_mean"]), "fail", "GroupNorm"),
        (hazard("stateful", changed=["count"]), "fail", "Make the update once"),
        (hazard("settling", size=1.1e-3), "warn", "That settles"),
        (hazard("settling", size=1e-3), "pass", ""),
        (hazard("settling", size=None), "pass", ""),
        (hazard("random"), "pass", ""),
    ],
    "coupled-samples": [
        ({}, "pass", "No sample depends"),
        ({"sample_unit": "graph"}, "pass", "No graph depends"),
        ({"sample_unit": "state"}, "pass", "all of it is one sample"),
        ({"coupling": e.Coupling(size=0.1)}, "warn", "before the solve"),
        ({"coupling": e.Coupling(size=0.1), "sample_unit": "state"}, "warn", "as one sample"),
        ({"coupling": None}, "unmeasured", "alone in its batch"),
        ({"coupling": None, "unmeasured": {"coupling": "why"}}, "unmeasured", "why"),
    ],
    "wrong-jacobian": [
        ({"jacobian_check": e.JacobianCheck(mismatch=[None, 1e-3])}, "fail", "sample 1, the only"),
        ({"jacobian_check": None}, "unmeasured", ""),
    ],
    "discontinuous-transition": [
        (
            {"jumps": e.Jumps(**BOTH, size=[0, 1e-4], reach=0.01)},
            "warn",
            "1% of the state in 1 of 2 samples (sample 7)",
        ),
        ({"jumps": None}, "unmeasured", "could not be run"),
    ],
    "far-from-equilibrium": [
        ({"distance": [0, 0.01]}, "pass", "at most 0.01 away"),
        ({"distance": [0, 0.0101], "residual": [0, 1e-3]}, "fail", "(sample 1)"),
        ({"distance": [0, 0.04], "residual_floor": 0.02}, "pass", ""),
        ({"distance": [0, 0.041], "residual_floor": 0.02}, "fail", "more than 0.04 away"),
        (in_half(0.025, False) | {"distance": [0, 0.05]}, "pass", ""),
        (in_half(0.2, False) | {"distance": [0, 0.2]}, "fail", "in float32"),
        (in_half(0.06), "pass", ""),
        (in_half(0.061), "fail", "As it really runs"),
        (in_half(None), "fail", "As it really runs"),
        ({"local_distance": [0, 0.03]}, "pass", ""),
        ({"local_distance": [0, None]}, "unmeasured", "(sample 1)"),
        ({"local_distance": [0, 0.031]}, "fail", "a piece of the state"),
        ({"small_entries": e.SmallEntries(samples=[1], output_change=[0.03])}, "pass", ""),
        ({"small_entries": e.SmallEntries(samples=[1], output_change=[0.04])}, "fail", "moving"),
        ({"distance": [0, 9]} | ADRIFT, "pass", ""),
        ({"distance": [0, None]} | ADRIFT, "pass", ""),
        ({"distance": [0, None]}, "unmeasured", "(sample 1)"),
        ({"distance": [0, None], "residual": [0, None]}, "unmeasured", "(sample 1)"),
        ({"residual": [1, 1]}, "unmeasured", "no distance to check"),
        ({"distance": [0, 1], "set": {"allowed_share": 0.5}}, "pass", ""),
        ({"distance": [None, 1], "set": {"allowed_share": 0.5}}, "fail", ""),
    ],
    "output-drift": [
        ({"drift": drift(0.01)}, "pass", "changes 0 of 2 predictions"),
        ({"drift": drift(0.0101, predictions=0)}, "warn", "(relative). Raise"),
        ({"drift": drift(3e-6, 1)}, "warn", "changes 1 of 2"),
        ({"drift": drift(2e-6, 1)}, "pass", ""),
        ({"drift": drift(None)}, "unmeasured", ""),
        ({"drift": None}, "unmeasured", ""),
    ],
    "overthinking": [
        ({"depth": depth(metric=[0, 0.9, 0.5], worse=[8], best=2)}, "warn", "but 0.5 at 8"),
        ({"depth": depth(metric=[0, 0.9, None], worse=[8], best=2)}, "warn", "not finite at 8"),
        ({"depth": depth(0.1, metric=[0, 0.9, 0.89], best=2)}, "pass", ""),
        ({"depth": depth(0.8)}, "pass", "no labels"),
        ({"depth": depth(0.79)}, "warn", "Only 79.0%"),
        ({"depth": depth(0.1, are_classes=False)}, "pass", ""),
        ({"depth": None}, "unmeasured", ""),
    ],
    "idle-loop": [
        ({"idleness": idleness(later_steps=1e-3)}, "warn", "One call of f"),
        ({"idleness": idleness(spread=1e-3)}, "warn", "same state"),
        ({"idleness": idleness(1.1e-3, 1.1e-3)}, "pass", ""),
        ({"idleness": idleness(spread=None)}, "pass", ""),
    ],
    "path-dependent": [
        (
            {"restarts": restarts(2)},
            "warn",
            "(sample 7): as many as 2 fixed points for one sample. The lowest alignment",
        ),
        ({"restarts": None}, "unmeasured", ""),
    ],
    "gradient-mismatch": [
        (
            {"gradient": gradient(0.9, 2)},
            "pass",
            "cosine 0.9 to the exact implicit one, and 2 times",
        ),
        ({"gradient": gradient(1, 0.5, backward_converged=True)}, "pass", ""),
        ({"gradient": gradient(0.89)}, "warn", "Use implicit"),
        ({"gradient": gradient(size=0.49)}, "warn", ""),
        ({"gradient": gradient(size=2.01)}, "warn", ""),
        ({"gradient": gradient(0.5)} | ADRIFT, "warn", "converge first"),
        ({"gradient": gradient(0.5, samples=[0])} | ADRIFT, "warn", "Use implicit"),
        ({"gradient": gradient(backward_converged=False)}, "warn", "backward solve"),
        ({"gradient": gradient(None, None, finite=False)}, "warn", "NaN"),
        ({"gradient": gradient(without_gradient=list("abcde"))}, "warn", ": a, b, c, d, e. "),
        ({"gradient": gradient(without_gradient=list("abcdef"))}, "warn", "d, e, ..."),
        ({"gradient": gradient(None)}, "unmeasured", ""),
        ({"gradient": None}, "unmeasured", ""),
    ],
    "transient-growth": [
        ({"growth": growth(10)}, "pass", "peak at 10 times"),
        ({"growth": growth(10.1)}, "warn", "(sample 7)"),
        ({"growth": growth(None, None)}, "unmeasured", "below 1 where it stopped"),
        ({"growth": None}, "unmeasured", ""),
    ],
    "unreachable-tolerance": [
        ({"tol": 2**-20, "tolerance_floor": 100 * 2**-20}, "pass", ""),
        ({"tol": 0.995e-9}, "warn", "about 1e-7. Set tol to 3.2e-6"),
        ({"tol": 0.99e-9, "dtype": "bfloat16"}, "warn", "Set tol to 4e-7"),
        ({"tol": 7.9e-7, "spent_budget": True, "residual": [0, 2e-6]}, "warn", "all 1000"),
        ({"tol": 8e-7, "spent_budget": True, "residual": [0, 2e-6]}, "pass", ""),
        ({"tol": 1e-7, "spent_budget": True}, "pass", ""),
        ({"tol": 1e-7, "residual": [0, 0]}, "pass", ""),
        ({"tol": None}, "unmeasured", ""),
        ({"tolerance_floor": None}, "unmeasured", ""),
        ({"residual": NEITHER}, "unmeasured", ""),
    ],
    "train-solve": [
        (in_training(1e-3), "pass", "largest residual is 1e-3"),
        (in_training(2e-3, steps=3), "warn", "at least the 20 iterations"),
        (in_training(2e-3), "warn", "another function in train mode"),
        (in_training(None), "warn", "not always finite"),
        (in_training(0.5) | ADRIFT, "pass", ""),
        (in_training(0.5) | {"residual": [1, 1]}, "unmeasured", "is not compared"),
    ],
    "low-precision": [
        ({}, "pass", "No converged sample"),
        (in_half(0.0156), "pass", "within 0.0156"),
        (in_half(0.016), "warn", "own autocast to bfloat16"),
        (in_half(0.016, autocast=False), "warn", "however many steps"),
        (in_half(None), "warn", "NaN or Inf"),
    ],
}


@pytest.mark.parametrize("rule, row", [(r, i) for r in TABLE for i in range(len(TABLE[r]))])
def test_a_rule_at_its_limits(rule, row):
    changes, status, words = TABLE[rule][row]
    changes = dict(changes)
    settings = changes.pop("set", {})
    (found,) = judged(rule, point(**changes), **settings)
    assert (found.status, found.point) == (status, "p")
    assert words in f"{found.message} {found.remedy}"
    assert bool(found.remedy) == (status != "pass") or status == "unmeasured"


def test_a_healthy_point_passes_every_rule():
    findings, verdict = judge(Case([point()], Settings(strict=True)), RULES)
    assert verdict == "pass" and {found.status for found in findings} == {"pass"}
    assert [found.rule for found in findings] == [name for name in RULES if name in TABLE]
    assert set(TABLE) == {name for name, rule in RULES.items() if rule.judge_point}


def test_a_finding_gives_its_numbers_and_its_samples():
    residual = [i / 10 for i in range(150)] + [None]
    blanks = dict.fromkeys(("damped_radius", "distance", "iterations_needed"), [None] * 151)
    many = point(residual=residual, finite=[True] * 151, **blanks)
    (found,) = judged("not-converged", many)
    assert (found.value, found.limit, found.checked, found.affected) == (14.9, 1e-3, 150, 149)
    assert found.samples == list(range(149, 49, -1))
    (found,) = judged("unstable", many)
    assert (found.checked, found.affected, found.samples) == (0, 151, list(range(100)))
    assert "151 samples (0, 1, 2" in found.message
    assert judged("unreachable-tolerance", point())[0].limit == pytest.approx(1e-9)
    assert judged("path-dependent", point(restarts=restarts(2)))[0].limit == 1
    assert judged("random-transition", point(**hazard("random")))[0].limit == 0
    named = point(gradient=gradient(without_gradient=["net.0.bias", "gain"]))
    assert judged("gradient-mismatch", named)[0].where == "net.0"
    assert (
        judged("gradient-mismatch", point(gradient=gradient(without_gradient=["w"])))[0].where
        is None
    )


@pytest.mark.parametrize(
    "value, text",
    [(0, "0"), (1, "1"), (1.00123, "1.001"), (0.51234, "0.5123"),
     (0.41234, "0.412"), (2.1234, "2.12"), (0.01, "0.01"), (0.0099, "9.9e-3"), (-0.25, "-0.25"),
     (1234, "1230"), (123456, "1.23e5"), (1e5, "1e5"), (0.99999123, "0.99999"),
     (1e20, "1e20"), (1e-12, "1e-12")],
)  # fmt: skip
def test_figures_are_short_and_show_their_side_of_1(value, text):
    assert number(value, limit=1) == text


def test_samples_are_named_up_to_five():
    assert name_samples([0], 1, ranked=True) == "the one sample"
    assert name_samples([4, 3, 2, 1, 0], 5, ranked=False) == "all 5 samples (4, 3, 2, 1, 0)"
    assert (
        name_samples(range(6), 9, ranked=True) == "6 of 9 samples (worst first: 0, 1, 2, 3, 4, ...)"
    )


@pytest.mark.parametrize("name", RULES)
def test_an_explanation_says_whether_the_rule_can_fail(name):
    assert ("**Fails when**" in RULES[name].explanation()) == (RULES[name].severity == "fail")
