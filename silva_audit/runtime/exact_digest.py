"""A digest that changes with any bit of some tensors, to tell whether earlier work still holds."""

import hashlib
from collections.abc import Iterable

import torch
from torch import Tensor


def exact_digest(facts: Iterable[object]) -> str:
    """Return the SHA-256 of the tensors among `facts`, and of the `repr` of the others."""
    digest = hashlib.sha256()
    for fact in facts:
        if isinstance(fact, Tensor):
            for part in _dense_parts(fact.detach()):
                flat = part.cpu().clone(memory_format=torch.contiguous_format).view(-1)
                digest.update(repr((part.shape, part.dtype)).encode())
                digest.update(flat.view(torch.uint8).numpy().data)
        else:
            digest.update(repr(fact).encode())
    return digest.hexdigest()


def _dense_parts(tensor: Tensor) -> list[Tensor]:
    """Return plain tensors that hold all the numbers of one that may be sparse or nested."""
    if tensor.is_nested:
        return list(tensor.unbind())
    if tensor.is_quantized:
        return [tensor.dequantize()]
    if tensor.layout != torch.strided:
        sparse = tensor.to_sparse().coalesce()
        return [sparse.indices(), sparse.values()]
    return [tensor.resolve_conj().resolve_neg()]
