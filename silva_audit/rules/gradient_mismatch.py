"""The rule `gradient-mismatch`."""

from ..report.document import Finding
from ..report.point import Point
from ..report.wording import count, number, sentence
from ..settings import Settings
from . import tolerances as tol
from .findings import finding
from .rule import Rule
from .samples import unconverged


def judge(point: Point, settings: Settings) -> list[Finding]:
    """Return a warning if the training gradient is off, unfinished or missing."""
    if (gradient := point.gradient) is None:
        return []
    cosine, size, unreached = gradient.cosine, gradient.size_ratio, gradient.without_gradient
    sentences, remedies = [], []
    if cosine is not None and size is not None:
        sentences.append(
            f"The training gradient has cosine {number(cosine, tol.LEAST_COSINE)} to the exact "
            f"implicit one, and {number(size)} times its size."
        )
        if (
            cosine < tol.LEAST_COSINE
            or not 1 / tol.LARGEST_SIZE_RATIO <= size <= tol.LARGEST_SIZE_RATIO
        ):
            remedies.append(
                "Make the solve converge first: the exact gradient is that of the fixed point."
                if unconverged(point, settings).intersection(gradient.samples)
                else "Use implicit differentiation, or backpropagate through more steps."
            )
    if gradient.jacobian_mismatch:
        sentences.append(
            "In train mode, autodiff's Jacobian of f is off from central differences by "
            f"{number(gradient.jacobian_mismatch)} (relative), so the gradient is not that of f."
        )
        remedies.append("Look in f for a detach, no_grad or custom backward that training adds.")
    if gradient.raised:
        sentences.append(f"A backward pass from the outputs raises {sentence(gradient.raised)}")
        remedies.append("Mend the backward pass: the model cannot be trained as it stands.")
    if not gradient.finite:
        sentences.append("The training gradient has NaN or Inf, and the exact one does not.")
        remedies.append("Look for a root, norm or division at an early state, such as z0 = 0.")
    if gradient.backward_converged is False:
        sentences.append("The backward solve did not converge.")
        remedies.append("Raise the backward solver's iteration budget.")
    if unreached:
        names = ", ".join(unreached[:5]) + (", ..." if len(unreached) > 5 else "")
        sentences.append(
            f"No gradient reaches {count(len(unreached), 'trainable parameter')}: {names}."
        )
        remedies.append("Connect those parameters to the output, or freeze them.")
    if not sentences:
        return []
    module = unreached[0].rpartition(".")[0] if unreached else ""
    return [
        finding(
            "warn" if remedies else "pass",
            " ".join(sentences),
            where=module or None,
            value=cosine,
            limit=tol.LEAST_COSINE,
            checked=len(gradient.samples),
            remedy=" ".join(remedies),
        )
    ]


RULE = Rule(
    name="gradient-mismatch",
    severity="warn",
    summary="The training gradient is not the exact one",
    meaning="The gradient that the model trains with differs from the implicit gradient, which "
    "is the exact gradient of the fixed point. The audit compares the two in train mode, over "
    "the parameters of `f`, for a random linear loss on the state.",
    formula=f"the cosine between them is below {tol.LEAST_COSINE}, or one is more than "
    f"{tol.LARGEST_SIZE_RATIO:g} times the size of the other. It also warns if the backward solve "
    "leaves a residual above 1e-3, the gradient is not finite, the backward pass raises an "
    "error, a trainable parameter gets no gradient, or autodiff gives a wrong Jacobian of `f` in "
    "train mode only.",
    causes=(
        "The gradient runs through only a few steps, as a phantom gradient does, and the radius "
        "is near 1.",
        "The backward solve has too few iterations.",
        "The solve runs under `no_grad`, and no step after it attaches a gradient.",
    ),
    cures=('Use `backward_mode="implicit"`, or more phantom steps.', "Raise `backward_max_iter`."),
    needs=("gradient", "unreached"),
    judge_point=judge,
    presumes_equilibrium=True,
)
