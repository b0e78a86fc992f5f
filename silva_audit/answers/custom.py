"""A metric that the user wrote: its value, its sampling error, and which way is better."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import AuditError, describe
from ..report.quality import Better, Score
from ..runtime.call import Call
from ..runtime.quoting import quoted
from . import tolerances as tol
from .metrics import AnswerKey
from .outputs import output_tensors
from .own import Answers

_LOSS_WORDS = re.compile(r"loss|err(or)?(?![a-z])|(?<![a-z])(r?mse|mae|nll|l1)(?![a-z])|perplexity")


@dataclass(frozen=True)
class Metric:
    """A metric of the user's own.

    Batches are averaged by their sizes, so give one batch for a metric that is no mean, such as F1.
    The standard error of a single number comes from 16 more calls, each without a group of rows. An
    exception in the function ends the audit, and so does a NaN that it returns for finite
    predictions. A batch whose labels are all -100 or NaN is left out.

    Attributes:
        function: called as `function(output, labels)` with what the model returned for one batch.
            It returns one number, or one for each sample. `labels` is `None` if there are none.
        better: "higher" or "lower". By default it is read from the function's attribute `better`
            or `higher_is_better`, or else found by scoring right and wrong answers.
        name: what the report calls it; by default the function's name.
    """

    function: Callable[[Any, Any], Any]
    better: Better | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise AuditError(
                f"a metric must be a name or a function, not {type(self.function).__name__}"
            )
        if self.declared_better not in (None, "higher", "lower"):
            raise AuditError(
                f'a metric\'s better must be "higher" or "lower", not {self.declared_better!r}'
            )

    @property
    def title(self) -> str:
        """The metric's name in the report."""
        own: str = getattr(self.function, "__name__", type(self.function).__name__)
        return self.name or ("metric" if own == "<lambda>" else own)

    @property
    def declared_better(self) -> Better | None:
        """Which way is better, if the user has said so."""
        better: Better | None = self.better or getattr(self.function, "better", None)
        higher_is_better = getattr(self.function, "higher_is_better", None)
        if better is None and higher_is_better is not None:
            return "higher" if higher_is_better else "lower"
        return better

    def values(self, output: Any, labels: Tensor | None) -> Tensor:
        """Return the function's result as float64 on the CPU, or raise `AuditError`."""
        # The function gets copies, since the same output and labels are read again later.
        given = Call((output, labels)).map(lambda tensor: tensor.detach().clone())
        try:
            with torch.no_grad():
                result = self.function(*given.args)
        except Exception as error:
            shapes = " and ".join(str(tuple(t.shape)) for t in output_tensors(output).values())
            held = "no labels" if labels is None else f"labels of shape {tuple(labels.shape)}"
            raise AuditError(
                f"the metric {quoted(self.title)} failed on outputs of shape {shapes or 'none'} "
                f"and {held}: {describe(error)}"
            ) from error
        try:
            return torch.as_tensor(result, dtype=torch.float64, device="cpu").detach()
        except (TypeError, ValueError, RuntimeError):
            raise AuditError(
                f"the metric {quoted(self.title)} returned a {type(result).__name__}; it must "
                "return one number, or one for each sample"
            ) from None

    def score(self, output: Any, labels: Tensor | None, rows: int, better: Better) -> Score:
        """Return the score of an output that has this many rows."""
        values = self.values(output, labels)
        if values.numel() == 1:
            totals, counts = self._jackknife(values.item(), output, labels, rows)
        elif values.numel() and len(values) == rows:
            totals, counts = values.reshape(rows, -1).mean(1).tolist(), [1] * rows
        else:
            raise AuditError(
                f"the metric {quoted(self.title)} returned the shape {tuple(values.shape)} for "
                f"{rows:,} samples; it must return one number, or one for each sample"
            )
        return Score(metric=self.title, better=better, totals=[*totals], counts=counts)

    def inferred_better(self, output: Any, labels: Tensor | None, key: AnswerKey | None) -> Better:
        """Return the way in which the metric moves from wrong answers to right ones.

        Where those cannot be made up, a name like that of a loss means that lower is better.
        """
        if key is not None and key.readout.kind != "binary":
            try:
                right, wrong = (self.values(it, labels).mean() for it in _made_up(output, key))
            except AuditError:  # The function need not accept outputs that the model never gave.
                right = wrong = torch.zeros(())
            if right > wrong or right < wrong:
                return "higher" if right > wrong else "lower"
        return "lower" if _LOSS_WORDS.search(self.title.lower()) else "higher"

    def _jackknife(
        self, value: float, output: Any, labels: Tensor | None, rows: int
    ) -> tuple[list[float], list[int]]:
        """Return totals and counts for groups of rows, with `value` as their mean.

        Their spread comes from leaving out each group in turn, which also serves a metric that
        is no mean, such as F1. A function that needs the whole batch gets one group.
        """
        groups = min(rows, tol.JACKKNIFE_GROUPS)
        group_of = torch.arange(rows, device="cpu") % groups

        def without(group: int) -> Tensor:
            whole = Call((output, labels))
            rest = whole.map(lambda t: t[group_of != group] if t.shape[:1] == (rows,) else t)
            return self.values(*rest.args).mean()

        try:
            others = torch.stack([without(group) for group in range(groups)]) if rows > 1 else None
        except AuditError:
            others = None
        if others is None or not others.isfinite().all():
            return [value * rows], [rows]
        counts = group_of.bincount()
        totals = rows * value - (rows - counts) * others
        totals += counts * (value - totals.sum() / rows)
        # The last total takes up the rounding, so that the mean is the function's own value.
        *leading, _ = totals.tolist()
        return [*leading, rows * value - sum(leading)], counts.tolist()


def labels_like(call: Call, answers: Answers) -> Tensor | None:
    """Return a call's labels on the outputs' device, and in their dtype if both are floats."""
    if call.labels is None:
        return None
    vectors = answers.own
    labels = answers.readout.numbered(call.labels, vectors).values.to(vectors.device)
    if labels.is_floating_point() and vectors.is_floating_point():
        return labels.to(vectors.dtype)
    return labels


def _made_up(output: Any, key: AnswerKey) -> list[Any]:
    """Return two outputs like the model's: one with every answer right, and one with none."""
    readout, tensor = key.readout, output_tensors(output)[key.readout.path]
    if readout.kind in ("values", "classes"):
        right = key.labels.nan_to_num()
        wrong = right + 1 + right.abs()
        if readout.kind == "values":  # Nearly right, as a perfect answer may score infinity.
            right, wrong = right + tol.RESOLUTION * wrong.abs(), wrong.flip(0) + 1
    else:
        classes = key.labels.argmax(-1) if key.holds_vectors else key.labels
        right = torch.zeros_like(readout.vectors(output))
        right.scatter_(-1, classes.unsqueeze(-1), tol.SURE_LOGIT)
        right = right.softmax(-1) if readout.are_probabilities else right.log_softmax(-1)
        wrong = right.roll(1, -1)

    def output_with(answers: Tensor) -> Any:
        if readout.is_complex:
            answers = torch.view_as_complex(answers.unflatten(-1, (-1, 2)).contiguous())
        if readout.axis is not None:
            answers = answers.movedim(-1, readout.axis)
        swapped = answers.reshape(tensor.shape).to(tensor)
        return Call((output,)).map(lambda each: swapped if each is tensor else each).args[0]

    return [output_with(right), output_with(wrong)]
