"""Dense float64 answers, computed without any of our numerics."""

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten


def radius(matrix, alpha=1.0):
    return np.abs(1 - alpha + alpha * np.linalg.eigvals(np.asarray(matrix, dtype=float))).max()


def radii(f, z, alpha=1.0, axis=0):
    """Each sample's damped radius at z, a tensor or a tuple, real or complex."""
    parts, structure = tree_flatten(z)
    reals = [torch.view_as_real(p) if p.is_complex() else p for p in parts]

    def flat(vector):
        pieces = [
            v.view(r.shape)
            for v, r in zip(vector.split([r.numel() for r in reals]), reals, strict=True)
        ]
        state = [
            torch.complex(v[..., 0], v[..., 1]) if p.is_complex() else v
            for v, p in zip(pieces, parts, strict=True)
        ]
        out = tree_flatten(f(tree_unflatten(state, structure)))[0]
        return torch.cat([(torch.view_as_real(o) if o.is_complex() else o).flatten() for o in out])

    jacobian = torch.autograd.functional.jacobian(flat, torch.cat([r.flatten() for r in reals]))
    if axis is None:
        return np.array([radius(jacobian, alpha)])
    owner = np.concatenate([np.indices(r.shape)[axis].ravel() for r in reals])
    blocks = (jacobian.numpy()[np.ix_(owner == i, owner == i)] for i in np.unique(owner))
    return np.array([radius(block, alpha) for block in blocks])


def settle(f, z, alpha=1.0, steps=400):
    with torch.no_grad():
        for _ in range(steps):
            z = tree_map(
                lambda old, new: old + alpha * (new - old),
                z,
                type(z)(f(z)) if isinstance(z, tuple | list) else f(z),
            )
    return z
