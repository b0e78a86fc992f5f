"""The gradient that a model trains with, against the exact implicit one.

One random cotangent is sent back the model's way, and also through `(I - J^T)^-1`. The results are
compared over the parameters of f that no earlier point uses. The check is left unmeasured if
unrolling the solve would take more than twice `memory-mib`.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from silva_networks.jacobian import call_with_graph, pullback
from silva_networks.krylov import resolvent
from silva_networks.precision import widened
from silva_networks.samples import Leading
from silva_networks.solvers.backward import graph_nodes
from silva_networks.solvers.stopping import whole_norm

from ..capture.equilibrium import Equilibrium
from ..capture.forward_pass import ForwardPass
from ..report.evidence import Gradient
from ..report.point import NOTHING_TO_TRAIN
from ..runtime.call import tensors_in
from . import tolerances as tol
from .autodiff import check_jacobian
from .coupling import find_layout
from .family import find_family, has_family
from .hazards import is_safe_in_any_mode
from .measurement import Measurement, Records, Unmeasurable
from .probe import Probe, filled, trusts_autodiff
from .reruns import Reruns
from .tape import Tape, leaves_of


def measure_gradient(probe: Probe, records: Records) -> Gradient:
    """Return how the model's gradient of w . z, for one random w, compares with the exact one.

    That is (df/dp)^T (I - J^T)^-1 w at the fixed point (Bai, Kolter and Koltun, 2019), over the
    parameters p of f. Both are taken in train mode.
    """
    probe.require_outermost()
    reruns = probe.require_reruns()
    train_pass = reruns.with_autograd[0].checked()
    for name in ("hazards", "train_hazards"):
        hazards = records[name].hazards if name in records else []
        if any(each.is_a_fault and each.solve is None for each in hazards):
            raise Unmeasurable("f is not a function of the state alone")
    if not trusts_autodiff(records):
        raise Unmeasurable("autodiff gives no exact gradient to compare with")
    equilibrium = reruns.in_training(probe.equilibrium, train_pass)
    twin = probe.of(equilibrium)
    if find_layout(twin, {}).layout != probe.equilibrium.layouts.index(probe.layout):
        twin = twin.split(equilibrium.layouts[-1], probe.indices[:1])  # Train mode mixes the rows.
    if mismatch := _jacobian_mismatch(probe, twin, records):
        return Gradient(
            samples=probe.indices, cosine=None, size_ratio=None, jacobian_mismatch=mismatch
        )
    twin.adopt_finish(probe)
    exact, trained = _both_gradients(twin, has_family(probe, records), reruns)
    size, exact_size = whole_norm(trained), whole_norm(exact)
    if not 0 < exact_size < math.inf:
        raise Unmeasurable("the exact gradient is zero here, or not finite")
    return Gradient(
        samples=probe.indices,
        cosine=(trained @ exact).item() / (size * exact_size) if size else 0.0,
        size_ratio=size / exact_size,
        finite=math.isfinite(size),
        backward_converged=equilibrium.backward_info.get("backward_converged"),
    )


GRADIENT = Measurement(
    "gradient",
    measure_gradient,
    ("repeatability",),
    ("jacobian_check", "hazards", "train_hazards", "damped_radius"),
    cost="worst-points",
    runs_model=True,
)


def _jacobian_mismatch(probe: Probe, twin: Probe, records: Records) -> float:
    """Return how wrong autodiff is in train mode, which would spoil both gradients alike.

    Differences say nothing of an f that a settling buffer still moves.
    """
    is_steady = "train_hazards" in records and not records["train_hazards"].hazards
    if not is_steady or is_safe_in_any_mode(probe):
        return 0.0
    # A copy has random numbers of its own.
    check = check_jacobian(twin.at(twin.returned), records)
    return max(filter(None, check.mismatch), default=0.0)


def _both_gradients(probe: Probe, on_a_family: bool, reruns: Reruns) -> tuple[Tensor, Tensor]:
    """Return the exact gradient and the model's, each as one vector.

    `probe` is of the pass that autograd recorded. Along a family of fixed points there is no exact
    gradient, so w has no part along it.
    """
    train_pass, tape = reruns.with_autograd
    with torch.enable_grad():
        lasting = leaves_of(probe.f(probe.z))
    if not lasting:
        raise Unmeasurable(NOTHING_TO_TRAIN)
    f, z = probe.f, probe.without_padding(probe.require_fixed_point())
    w = probe.without_padding(torch.randn(z.shape, generator=probe.generator, device="cpu").to(z))
    if on_a_family:
        family = find_family(probe)
        f, w = family.quotient(f, z), family.across(w)
    fz, leaf = call_with_graph(f, z)
    # An f that differentiates an energy makes a new leaf at each call, which is no parameter.
    used = {key: each for key, each in leaves_of(fz).items() if key in lasting}
    parameters = _not_upstream(used, probe, train_pass, tape)
    samples = Leading(z.shape, 0) if probe.samples.lopsided else probe.samples
    vjp = pullback(fz, leaf)
    adjoint = resolvent(vjp, w, samples, tol.ADJOINT_RTOL, tol.SOLVE_BUDGET, probe.targets.memory)
    if not adjoint.converged:
        raise Unmeasurable("the exact implicit gradient could not be solved for")
    exact = _flat_gradient([fz], parameters, [adjoint.x])
    state = _attached_state(probe.equilibrium, probe, train_pass, tape)
    if state is not None and train_pass.ending:
        train_pass.ending.restore()
        cotangents = tree_leaves(probe.equilibrium.packing.unpack(w))
        try:
            return exact, _flat_gradient(state, parameters, cotangents)
        except Exception:
            # It may have used up a hook, so whatever follows gets a new pass.
            del vars(reruns)["with_autograd"]
            raise
    if leaves_of(*tensors_in(train_pass.output)).keys().isdisjoint(map(id, parameters)):
        return exact, torch.zeros_like(exact)
    raise Unmeasurable("the state could not be found in the model's autograd graph")


def _not_upstream(
    parameters: dict[int, Tensor], probe: Probe, train_pass: ForwardPass, tape: Tape
) -> list[Tensor]:
    """Return the parameters that no earlier point uses, or all of them if each is so used.

    A gradient that passes through an earlier point would be blamed for that point's faults.
    """
    earlier_states: list[Tensor] = []
    for equilibrium in train_pass.equilibria:
        if not equilibrium.nested and equilibrium.time < probe.equilibrium.time:
            earlier_states += _attached_state(equilibrium, probe, train_pass, tape) or []
    upstream = leaves_of(*earlier_states)
    own = [parameter for key, parameter in parameters.items() if key not in upstream]
    return own or list(parameters.values())


def _flat_gradient(
    outputs: Sequence[Tensor], parameters: Sequence[Tensor], cotangents: Sequence[Tensor]
) -> Tensor:
    """Return the gradient over all the parameters as one real float64 vector."""
    gradients = torch.autograd.grad(
        outputs, parameters, cotangents, retain_graph=True, materialize_grads=True
    )
    dense = [gradient.to_dense() for gradient in gradients]
    real = [torch.view_as_real(part) if part.is_complex() else part for part in dense]
    return torch.cat([widened(part).flatten() for part in real])


def _attached_state(
    equilibrium: Equilibrium, probe: Probe, train_pass: ForwardPass, tape: Tape
) -> list[Tensor] | None:
    """Return the parts of a state as the outputs see them, after any step that attaches a gradient.

    Where the adapter does not know them, they are the last tensors in the graph near the state.
    """
    if equilibrium.attached_state is not None:
        parts: list[Tensor] = tree_leaves(equilibrium.attached_state)
        return parts if all(part.requires_grad for part in parts) else None
    if _candidates not in train_pass.shared:
        train_pass.shared[_candidates] = _candidates(train_pass, tape)
    candidates, norms = train_pass.shared[_candidates]
    z, fz = equilibrium.trace.last_call or (equilibrium.z, equilibrium.z)
    step = max(whole_norm((fz - z).float()), whole_norm((probe.fz - probe.z).float()))
    parts = []
    for part in tree_leaves(equilibrium.packing.unpack(equilibrium.z)):
        size = part.norm().item()
        rounding = tol.ATTACHED_EPS * torch.finfo(part.dtype).eps * size
        reach = min(tol.ATTACHED_STEPS * step, tol.ATTACHED_SHARE * size) + rounding
        # The norms rule out most tensors of a long chain without a look at them.
        is_far = (norms - size).abs() > reach + tol.ATTACHED_NORM_ERROR * size
        alike = (candidates[i] for i in (~is_far).nonzero().flatten().tolist())
        near = (t for t in alike if t.shape == part.shape and (t - part).norm() <= reach)
        if (last := next(near, None)) is None:
            return None
        parts.append(last)
    return parts


def _candidates(train_pass: ForwardPass, tape: Tape) -> tuple[list[Tensor], Tensor]:
    """Return the tensors in the outputs' graph that may be states, last first, and their norms."""
    outputs = [tensor for tensor in tensors_in(train_pass.output) if tensor.grad_fn]
    nodes = set(graph_nodes(*outputs))
    tensors = [t for t in (*tape.states.values(), *outputs) if t.grad_fn in nodes]
    tensors.sort(key=lambda tensor: -tensor.grad_fn._sequence_nr())  # type: ignore[union-attr]
    return tensors, filled([t.detach().norm().item() for t in tensors], math.nan, torch.float64)
