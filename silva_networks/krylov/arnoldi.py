"""A batched Arnoldi factorisation A V_k = V_{k+1} H, with one Krylov space a sample."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.linalg import vector_norm

from . import tolerances

Operator = Callable[[Tensor], Tensor]
"""A linear map applied to each row of a (samples, width) matrix."""


class Arnoldi:
    """Orthonormal bases V of each sample's Krylov space, and the projections H of A onto them.

    When a sample's space closes (it is invariant), H gets a zero below its diagonal. See Arnoldi,
    "The principle of minimized iterations in the solution of the matrix eigenvalue problem", 1951.

    Args:
        start: The first vectors, (samples, width), each of unit or zero norm.
        capacity: The most steps that the basis has room for.
        refill: Gives vectors, (samples, width), to go on with when a space closes. Without it,
            the next vector is zero.

    Attributes:
        basis: V, (samples, capacity + 1, width). Its first `size + 1` rows are filled.
        size: The number of columns of H.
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
        """Add one vector, and return H's new column, (samples, 1, size), and the entry below it.

        It uses classical Gram-Schmidt, again where needed, as in Daniel, Gragg, Kaufman and
        Stewart, "Reorthogonalization and stable algorithms for updating the Gram-Schmidt QR
        factorization", 1976.
        """
        j = self.size
        known = self.basis[:, : j + 1]
        w = operator(self.basis[:, j]).unsqueeze(1)
        h = torch.bmm(w, known.mT)
        w = torch.baddbmm(w, h, known, alpha=-1)
        length, removed = vector_norm(w, dim=2, keepdim=True), vector_norm(h, dim=2, keepdim=True)
        if (length <= removed).any():
            # Cancellation has spoilt the orthogonality. A pass that leaves most of w restores it.
            for _ in range(tolerances.MOST_REORTHOGONALISATIONS):
                again = torch.bmm(w, known.mT)
                w, h = w.baddbmm_(again, known, alpha=-1), h.add_(again)
                length = vector_norm(w, dim=2, keepdim=True)
                if not (length < vector_norm(again, dim=2, keepdim=True)).any():
                    break
            closed = length <= tolerances.CLOSED_SPACE_IN_EPS * self._eps * removed
            w = w.div_(length)
            if closed.any():
                w = torch.where(closed, self._fresh_direction(known), w)
                length = length * ~closed
            self.basis[:, j + 1 : j + 2] = w
        else:
            torch.div(w, length, out=self.basis[:, j + 1 : j + 2])
        torch.cat((h, length), dim=2, out=self._columns[:, j : j + 1, : j + 2])
        self.size += 1
        return h, length

    def vectors(self, coordinates: Tensor) -> Tensor:
        """Return V c, (samples, k, width), for coordinates c, (samples, k, size), on any device."""
        coordinates = coordinates.to(self.basis.dtype).to(self.basis.device)
        return coordinates @ self.basis[:, : self.size]

    def coordinates(self, vectors: Tensor) -> Tensor:
        """Return V^T v, (samples, size), for vectors v, (samples, width)."""
        return (vectors[:, None] @ self.basis[:, : self.size].mT)[:, 0]

    def compress(self, q: Tensor) -> None:
        """Shrink the basis to V q and its last vector: a thick restart.

        q is (samples, size, kept), with orthonormal columns that span an invariant space of H. The
        relation A V = V H then still holds, though H's first `kept` columns are full.
        """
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

    def _fresh_direction(self, known: Tensor) -> Tensor:
        """Return unit vectors orthogonal to `known`, (samples, 1, width); zero without a refill."""
        if self._refill is None:
            return known.new_zeros(())
        w = self._refill().unsqueeze(1)
        for _ in range(2):  # The second pass removes the rounding of the first.
            w = torch.baddbmm(w, w @ known.mT, known, alpha=-1)
        return torch.nn.functional.normalize(w, dim=2)
