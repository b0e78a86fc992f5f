"""The right answers for a batch, which travel with its call and are never fed to the model.

Class names are numbered from 0 in sorted order, and there must be as many as the model has classes.
Unless there are that many already, names that differ only in case, surrounding space or Unicode
form are one class.
"""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Labels:
    """A batch's labels.

    Attributes:
        values: numbers, with the samples along the first axis.
        origin: where they came from, as a message names them.
        required: whether the user asked for a score on them. If not, they were only found in the
            data, and a misfit is no error.
        classes: the names that `values` number, in order, if the labels were text.
        spellings: for each of those, the commonest name that differs from it only in case,
            surrounding space or Unicode form.
    """

    values: Tensor
    origin: str = "the labels"
    required: bool = False
    classes: tuple[str, ...] = ()
    spellings: tuple[str, ...] = ()

    def for_classes(self, count: int) -> "Labels":
        """Return these labels with a name's spellings as one class, unless they name `count`."""
        if len(self.classes) == count or self.spellings == self.classes:
            return self
        names = tuple(sorted(set(self.spellings)))
        number_of = {name: number for number, name in enumerate(names)}
        numbers = self.values.new_tensor([number_of[name] for name in self.spellings])
        values = torch.where(self.values < 0, self.values, numbers[self.values.clamp_min(0)])
        return replace(self, values=values, classes=names, spellings=names)

    def has_rows(self, rows: int | None) -> bool:
        """Return whether the first axis has this length."""
        return self.values.ndim > 0 and len(self.values) == rows

    def take(self, rows: Tensor | slice) -> "Labels":
        """Return the labels of these rows."""
        return replace(self, values=self.values[rows])


def as_labels(given: Any, origin: str, *, required: bool = False) -> Labels | None:
    """Return a tensor, array, list or pandas column as labels, or `None` for anything else.

    Class names are numbered in sorted order, as scikit-learn and torchvision number them.
    """
    if isinstance(given, Tensor):
        if given.layout != torch.strided or given.is_nested:
            return None
        # torch has few operations on its wider unsigned types.
        is_unsigned = given.dtype in (torch.uint16, torch.uint32, torch.uint64)
        return Labels(given.long() if is_unsigned else given.detach(), origin, required)
    try:
        array = np.asarray(given)
        if array.dtype.kind == "O":  # As pandas holds text, and numbers that may be missing.
            array = np.asarray(array.tolist())
    except (ValueError, TypeError, RuntimeError):  # Ragged, or tensors that NumPy cannot read.
        return None
    if array.ndim == 0:
        return None
    if array.dtype.kind in "US":
        names, numbers, counts = np.unique(
            array.astype(str), return_inverse=True, return_counts=True
        )
        values = torch.from_numpy(numbers.reshape(array.shape))
        classes = tuple(map(str, names))
        return Labels(values, origin, required, classes, _spellings(classes, counts.tolist()))
    if array.dtype.kind not in "biufc":
        return None
    native = np.array(array, dtype=array.dtype.newbyteorder("="), order="C")
    return as_labels(torch.from_numpy(native), origin, required=required)


def _spellings(names: Sequence[str], counts: Sequence[int]) -> tuple[str, ...]:
    """Return the commonest spelling of each name, which is the one that a clean file would have."""
    folded = {name: unicodedata.normalize("NFKC", name).strip().casefold() for name in names}
    commonest = {folded[name]: name for _, name in sorted(zip(counts, names, strict=True))}
    return tuple(commonest[folded[name]] for name in names)


def joined_labels(batches: Sequence[Labels | None]) -> Labels | None:
    """Return several batches' labels end to end, or `None` unless all have some of one kind."""
    known = [labels for labels in batches if labels is not None and labels.values.ndim]
    kinds = {(labels.values.shape[1:], labels.classes) for labels in known}
    if len(known) < len(batches) or len(kinds) != 1:
        return None
    return replace(known[0], values=torch.cat([labels.values for labels in known]))


def whole_as_integers(values: Tensor) -> Tensor:
    """Return whole numbers as int64, since a table of floats holds its classes as floats too."""
    if values.is_floating_point() and (values == values.long()).all():
        return values.long()
    return values
