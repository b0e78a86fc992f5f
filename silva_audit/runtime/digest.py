"""A digest of the samples themselves, to tell whether two audits ran on the same data.

It does not depend on the samples' order, their batches, their padding, their dtype or the file
that held them. It guards against mistakes, and is not cryptographic.

Values are compared as float32, to the last bit. A baseline has no digest if it is from release
0.1.0 or from `audit_fixed_point`. It then counts as other data if the number of samples or the data
file's SHA-256 differs, or if only one side is synthetic. Otherwise the finding says that the data
was taken to be the same.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .call import Call, is_edge_list

Hashes = NDArray[np.uint64]
_ELEMENTS_AT_ONCE = 2**22  # Hashing takes 12 bytes an element, so this needs 48 MiB.


class DataDigest:
    """Sums a 64-bit hash of each sample over the calls that it is given."""

    def __init__(self) -> None:
        self._inputs: list[int] = []
        self._labelled: list[int] = []
        self._shared: set[int] = set()

    @property
    def inputs(self) -> str | None:
        """The digest of the inputs, or `None` if they held no tensor."""
        return _hexadecimal([*self._inputs, *self._shared])

    @property
    def labels(self) -> str | None:
        """The digest of which label goes with which sample, or `None` without labels."""
        return _hexadecimal(self._labelled)

    def add(self, call: Call, real: Tensor | None, graph_ids: Tensor | None) -> None:
        """Take a call. `real` marks its real positions, and `graph_ids` is its `batch` argument."""
        tensors = [t for t in call.tensors if t.numel() and not (t is graph_ids or t.is_nested)]
        dense = [each for each in tensors if each.ndim and each.layout == torch.strided]
        if not dense:
            return
        rows = len(dense[0])
        edge_lists = [each for each in dense[1:] if len(each) != rows and _lists_edges(each, rows)]
        edge_counts = {each.shape[1] for each in edge_lists}
        samples = np.zeros(rows, np.uint64)
        for tensor in tensors:
            if tensor.layout != torch.strided:
                matrix = tensor.detach().to_sparse().coalesce()
                self._inputs.append(_total(_row_hashes(matrix.values())))
                if _lists_edges(matrix.indices(), rows):
                    edge_lists.append(matrix.indices())
            elif any(tensor is each for each in edge_lists):
                continue
            elif tensor.shape[:1] == (rows,):
                samples += _row_hashes(tensor, real)
            elif tensor.ndim and len(tensor) in edge_counts:
                self._inputs.append(_total(_row_hashes(tensor)))
            else:  # Such as an operator that comes with every batch.
                self._shared.add(_total(_row_hashes(tensor.reshape(1, -1))))
        samples = _mixed(samples)
        self._inputs.append(_total(samples))
        for edges in edge_lists:  # An edge goes by its two ends, as their numbers vary by batch.
            sources, targets = edges.cpu().numpy()
            self._inputs.append(_total(_mixed(samples[sources] + _mixed(samples[targets]))))
        if call.labels is not None and call.labels.values.numel():
            values = torch.atleast_1d(call.labels.values)
            labels = _row_hashes(values, real)
            self._labelled.append(
                _total(_mixed(labels + samples) if len(values) == rows else labels)
            )


def _lists_edges(tensor: Tensor, nodes: int) -> bool:
    """Return whether a tensor is an edge list, of shape (2, edges), over this many nodes."""
    return is_edge_list(tensor) and bool(((tensor >= 0) & (tensor < nodes)).all())


def _row_hashes(tensor: Tensor, real: Tensor | None = None) -> Hashes:
    """Return a hash of each row's numbers as float32. Padding and trailing zeros add nothing."""
    tensor = tensor.detach().resolve_conj()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    if real is not None and tensor.shape[: real.ndim] == real.shape:
        padding = ~real.to(tensor.device).reshape(*real.shape, *[1] * (tensor.ndim - real.ndim))
        tensor = tensor.masked_fill(padding, 0)
    width = tensor.shape[1:].numel()
    weights = _mixed(np.arange(width, dtype=np.uint64)) | np.uint64(1)
    sums = []
    for part in tensor.split(max(1, _ELEMENTS_AT_ONCE // max(1, width))):
        # Adding zero turns -0.0 into 0.0.
        numbers = part.to("cpu", torch.float32).reshape(len(part), width) + 0.0
        sums.append(numbers.contiguous().numpy().view(np.uint32) @ weights)
    return _mixed(np.concatenate(sums))


def _mixed(values: Hashes) -> Hashes:
    """Return each value with its bits scrambled, by the output function of SplitMix64."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def _total(hashes: Hashes) -> int:
    return int(hashes.sum(dtype=np.uint64))


def _hexadecimal(totals: list[int]) -> str | None:
    return f"{sum(totals) % 2**64:016x}" if totals else None
