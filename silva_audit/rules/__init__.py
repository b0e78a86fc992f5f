"""From numbers to findings. Each rule is one module, registered here in the order of a report."""

from importlib import import_module

from .rule import Case, Rule

_MODULES = (
    "non_finite",
    "not_converged",
    "unstable",
    "near_critical",
    "random_transition",
    "stateful_transition",
    "coupled_samples",
    "wrong_jacobian",
    "discontinuous_transition",
    "far_from_equilibrium",
    "output_drift",
    "path_dependent",
    "gradient_mismatch",
    "transient_growth",
    "unreachable_tolerance",
    "synthetic_inputs",
    "no_equilibrium",
    "regression",
    "unused_waiver",
)
RULES: dict[str, Rule] = {
    rule.name: rule for rule in (import_module(f".{name}", __name__).RULE for name in _MODULES)
}

__all__ = ["RULES", "Case", "Rule"]
