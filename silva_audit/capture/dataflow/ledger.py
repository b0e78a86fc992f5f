"""Which value of a log each tensor is a view of, as a recorded pass goes on."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ...runtime.snapshot import held_tensors
from .geometry import geometry_of, has_storage
from .log import OUTSIDE, Log, Read, Stranger
from .storages import Content, Region, Storages, offset_of, storage_geometry


class Ledger(Storages):
    """The storages of a pass. One that no operation has made enters the log as it is first read."""

    def __init__(self, log: Log, root: nn.Module, inputs: Sequence[Tensor]) -> None:
        """In the log of a transition, a tensor that is unknown counts as an input."""
        super().__init__()
        self._log = log
        self._rows = inputs[0].shape[0] if inputs and inputs[0].ndim else None
        for _, _, tensor in held_tensors(root):
            value = self._from_outside(tensor, from_inputs=False).whole.value
            log.held[value] = isinstance(tensor, nn.Parameter)
        for tensor in inputs:
            self._from_outside(tensor, from_inputs=True)

    def entry(self, tensor: Tensor, site: int | None) -> Content:
        """Return what a tensor's storage holds. One that is unknown at a `site` is a stranger."""
        content = self.content(tensor)
        if content is None:
            log, trusts = self._log, self._log.is_of_a_transition
            content = self._from_outside(tensor, trusts and not isinstance(tensor, nn.Parameter))
            if site is not None and not trusts and content.whole.geometry.is_inexact:
                log.strangers.append(
                    Stranger(content.whole.value, len(log), site, checksum_of(tensor))
                )
        return content

    def read(
        self, tensor: Tensor, site: int = 0, whole: bool = False, argument: int | None = None
    ) -> Read:
        """Return what an operation reads of a tensor: a piece if it lies in one, unless `whole`.

        Given its position as an `argument`, it is compared with the slice that the site last read.
        """
        content = self.entry(tensor, site)
        geometry, offset = geometry_of(tensor), offset_of(tensor)
        region = content.whole
        if content.pieces and not whole:
            region = content.region_of(geometry, offset)
        read = Read(region.value, self._log.geometries.number(geometry), offset - region.offset)
        if argument is not None:
            before = content.last_reads.get((site, argument), read)
            content.last_reads[site, argument] = read
            if before.offset != read.offset and before[:2] == read[:2]:
                self._compare_slices(read.value, tensor, before.offset - read.offset)
        return read

    def note_view(self, view: Tensor) -> None:
        """Give a result with its samples flattened, as a linear layer's, their axis back."""
        content = self.content(view) if self._rows in view.shape[:2] else None
        if content and self._rows not in content.whole.geometry.shape[:2]:
            geometry, whole = geometry_of(view), content.whole
            if geometry.covers(whole.geometry) and not geometry.overlaps:
                content.whole = whole._replace(geometry=geometry)
                self._log.value_geometry[whole.value] = self._log.geometries.number(geometry)

    def _compare_slices(self, value: int, tensor: Tensor, shift: int) -> None:
        """Note whether a slice of a value is the same as the one that lies `shift` places on."""
        if self._log.has_alike_slices.get(value, True):
            offset = offset_of(tensor) + shift
            earlier = tensor.detach().as_strided(tensor.shape, tensor.stride(), offset)
            self._log.has_alike_slices[value] = torch.equal(earlier, tensor)

    def _from_outside(self, tensor: Tensor, from_inputs: bool) -> Content:
        if content := self.content(tensor):
            return content
        geometry = storage_geometry(tensor)
        value = self._log.add_value(OUTSIDE, geometry, from_inputs)
        return self.assign(tensor, Region(value, geometry, 0))


def checksum_of(tensor: Tensor) -> int:
    """Return a number that changes with a dense tensor's values, in this process."""
    if not has_storage(tensor) or tensor.is_meta:
        return 0
    flat = tensor.detach().resolve_conj().contiguous().flatten().cpu()
    return hash(flat.view(torch.uint8).numpy().tobytes())
