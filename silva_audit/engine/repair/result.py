"""What a repair returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from ...capture.adapter import Adapter
from ...capture.own_solver.attributes import set_attributes
from ...errors import AuditError
from ...render.report import Report
from ...runtime.subject import Subject
from .comparison import AnswerChange
from .rounds import set_weights
from .summary import summary_of

_OTHER_MODEL = "apply the repair to the model that it was made for, or to another of its class"


@dataclass(frozen=True, repr=False)
class Repair:
    """What it takes to repair a model, and the audits that judge it. `print` shows a summary.

    Attributes:
        before, after: the audits of the held-out samples, without and with the repair.
        answers: how the answers on those samples changed.
        weights: the new values of the parameters that were tuned, by name, on the CPU.
        changes: the new solver settings of each point, as `advice.change` names them.
        edits: for each of those points, how to make its change in the code.
        steps: the steps of fine-tuning that were taken.
        training_samples_pass: whether the other samples reach their fixed points too. That shows
            little, but one that does not is a known failure.
        is_for_one_sample: whether the data was a single sample, such as one graph. The result then
            says nothing of any other.
        seconds: how long the repair took.
        notes: what else is worth knowing, such as why the repair could not do more.
    """

    before: Report
    after: Report
    answers: AnswerChange
    weights: Mapping[str, Tensor] = field(default_factory=dict)
    changes: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    edits: Mapping[str, str] = field(default_factory=dict)
    steps: int = 0
    training_samples_pass: bool = True
    is_for_one_sample: bool = False
    seconds: float = 0.0
    notes: Sequence[str] = ()
    _attributes: Mapping[str, Any] = field(default_factory=dict)
    _adapters: Sequence[Adapter] = ()

    @property
    def succeeded(self) -> bool:
        """Whether the repaired model passes its audit, and its answers held."""
        return self.after.verdict == "pass" and self.training_samples_pass and self.answers.held

    def apply(self, model: Callable[..., Any]) -> None:
        """Load the new weights into `model`, and set its solvers. It may be another instance.

        Raises:
            AuditError: if it has another architecture.
        """
        root = Subject(model).root
        parameters = dict(root.named_parameters())
        for name, value in self.weights.items():
            if name not in parameters or parameters[name].shape != value.shape:
                raise AuditError(
                    f"the model has no parameter {name} of shape {tuple(value.shape)}; "
                    + _OTHER_MODEL
                )
        try:
            set_attributes(root, self._attributes)
        except AttributeError as error:
            raise AuditError(f"the model lacks a solver setting: {error}; {_OTHER_MODEL}") from None
        set_weights(root, self.weights)
        if self.weights:
            _renew_normalised_weights(root, self._adapters)

    def __str__(self) -> str:
        return summary_of(self)

    def __repr__(self) -> str:
        held = "held" if self.answers.held else "did not hold"
        return f"<Repair {self.before.verdict} -> {self.after.verdict}, answers {held}>"


def _renew_normalised_weights(root: nn.Module, adapters: Sequence[Adapter]) -> None:
    """Prepare the model as an audit does. In train mode that would also change its buffers."""
    modes = {module: module.training for module in root.modules()}
    root.eval()
    for adapter in adapters:
        if adapter.prepare:
            adapter.prepare(root)
    for module, is_training in modes.items():
        module.training = is_training
