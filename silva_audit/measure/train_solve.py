"""The residual of the solve that training uses.

It is taken from one pass in train mode, and so from one draw of any dropout mask.
"""

from ..report.evidence import TrainSolve
from ..report.point import NOT_A_FUNCTION_IN_TRAINING
from . import tolerances as tol
from .hazards import in_train_mode, is_safe_in_any_mode
from .measurement import Measurement, Records, Unmeasurable
from .probe import Probe


def measure_train_solve(probe: Probe, records: Records) -> TrainSolve:
    """Return each sample's relative residual at the state that a pass in train mode returns."""
    hazards = [each for each in records["train_hazards"].hazards if each.solve is None]
    if any(hazard.is_a_fault for hazard in hazards):
        raise Unmeasurable(NOT_A_FUNCTION_IN_TRAINING)
    is_the_same = probe.require_reruns().original.solvers_ignore_mode and is_safe_in_any_mode(probe)
    twin = probe if is_the_same else in_train_mode(probe)
    # Where f(z) is zero and z is not, all of the state is error.
    residual = twin.residuals(twin.returned).nan_to_num(float("nan"), 1.0)
    if hazards and residual.max() > twin.targets.residual:
        # A loop's f is captured as it begins, and its buffers have settled further by its end.
        for _ in range(twin.equilibrium.solver.iterations or 0):
            twin.f(twin.z)
        residual = residual.fmin(twin.residuals(twin.returned))
    # A buffer that is still settling moves f from one call to the next.
    unsteadiness = tol.SETTLING_RESIDUAL * sum(hazard.size or 0.0 for hazard in hazards)
    residuals = (residual - unsteadiness).clamp(min=0).tolist()
    return TrainSolve(
        samples=probe.indices,
        residual=residuals if len(residuals) > 1 else residuals * len(probe.indices),
        iterations=twin.equilibrium.solver.iterations,
    )


TRAIN_SOLVE = Measurement("train_solve", measure_train_solve, ("train_hazards",), runs_model=True)
