"""A batched Arnoldi factorisation A V_k = V_{k+1} H, with one Krylov space a sample."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.linalg import vector_norm

Operator = Callable[[Tensor], Tensor]
"""A linear map applied to each row of a (samples, width) matrix."""

MEMORY = 512 * 2**20
"""The default budget, in bytes, for a Krylov basis or a stack of dense Jacobians."""


class Arnoldi:
    """`basis` is (samples, capacity + 1, width), with orthonormal rows.

    When a sample's space closes (it is invariant), H gets a zero below its diagonal, and the next
    vector comes from `refill`, or is zero without one.
    """

    def __init__(
        self, start: Tensor, capacity: int, refill: Callable[[], Tensor] | None = None
    ) -> None:
        count, width = start.shape
        self.basis = start.new_empty(count, capacity + 1, width)
        self._columns = start.new_empty(count, capacity, capacity + 1)
        self._refill = refill
        self._eps = torch.finfo(start.dtype).eps
        self.capacity = capacity
        self.reset(start)

    def reset(self, start: Tensor) -> None:
        """Begin again from rows of unit (or zero) norm."""
        self.basis[:, 0] = start
        self._columns.zero_()
        self.size = 0

    @property
    def hessenberg(self) -> Tensor:
        """H, (samples, size + 1, size)."""
        return self._columns[:, : self.size, : self.size + 1].mT

    def expand(self, operator: Operator) -> tuple[Tensor, Tensor]:
        """Add one vector. Returns H's new column: (samples, 1, size), and the entry below it."""
        j = self.size
        known = self.basis[:, : j + 1]
        w = operator(self.basis[:, j]).unsqueeze(1)
        h = torch.bmm(w, known.mT)
        w = torch.baddbmm(w, h, known, alpha=-1)
        length, removed = vector_norm(w, dim=2, keepdim=True), vector_norm(h, dim=2, keepdim=True)
        if (length <= removed).any():
            # Cancellation has spoilt the orthogonality; a second pass restores it.
            again = torch.bmm(w, known.mT)
            w, h = w.baddbmm_(again, known, alpha=-1), h.add_(again)
            length = vector_norm(w, dim=2, keepdim=True)
            closed = length <= 2 * self._eps * removed
            w = w.div_(length)
            if closed.any():
                w, length = torch.where(closed, self._fresh(known), w), length * ~closed
            self.basis[:, j + 1 : j + 2] = w
        else:
            torch.div(w, length, out=self.basis[:, j + 1 : j + 2])
        torch.cat((h, length), dim=2, out=self._columns[:, j : j + 1, : j + 2])
        self.size += 1
        return h, length

    def compress(self, q: Tensor) -> None:
        """Restart from span(V q), for q (samples, size, kept) spanning an invariant space of H."""
        size, kept = self.size, q.shape[2]
        hessenberg = self.hessenberg.to(q)
        projected = torch.cat((q.mT @ hessenberg[:, :-1] @ q, hessenberg[:, -1:] @ q), dim=1)
        self.basis[:, :kept] = q.mT.to(self.basis) @ self.basis[:, :size]
        self.basis[:, kept] = self.basis[:, size]
        self._columns.zero_()
        self._columns[:, :kept, : kept + 1] = projected.mT
        self.size = kept

    def retain(self, rows: Tensor) -> None:
        """Drop every sample but these."""
        self.basis, self._columns = self.basis[rows], self._columns[rows]

    def _fresh(self, known: Tensor) -> Tensor:
        if self._refill is None:
            return known.new_zeros(())
        w = self._refill().unsqueeze(1)
        for _ in range(2):
            w = torch.baddbmm(w, w @ known.mT, known, alpha=-1)
        return torch.nn.functional.normalize(w, dim=2)
