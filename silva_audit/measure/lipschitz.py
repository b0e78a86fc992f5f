"""A proved bound on |f(a) - f(b)| / |a - b|, for transitions made of parts that have one."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from silva_networks import layers, point_architectures
from silva_networks.field import Field, Term

_GELU, _SILU = 1.1290, 1.0999
"""The largest slopes of these two, rounded up."""
_SLOPES: dict[Any, float] = {
    **dict.fromkeys((torch.tanh, functional.tanh, nn.Tanh, nn.Identity, layers.IdentityTerm), 1.0),
    **dict.fromkeys((torch.relu, functional.relu, nn.ReLU, nn.Softsign, nn.Softplus), 1.0),
    **dict.fromkeys((torch.sigmoid, functional.sigmoid, nn.Sigmoid), 0.25),
    **dict.fromkeys((functional.gelu, nn.GELU), _GELU),
    **dict.fromkeys((functional.silu, nn.SiLU), _SILU),
    layers.ZeroTerm: 0.0,
}
_LARGEST_MATRIX = 2048


def contraction_bound(field: Field, z: Tensor) -> float | None:
    """Lip(Phi) (sum of Lip(branch)) Lip(chi), or `None` if some part has no known constant."""
    chi = [field.activation] if field.activation else []
    y = chi[0].call(z) if chi else z
    # A narrow term is repeated across the state, which multiplies its norm.
    total = sum(_term(b) * math.sqrt(z.numel() / b.call(y).numel()) for b in field.branches)
    bound = math.prod(map(_term, (*chi, *field.outer))) * total
    return bound if math.isfinite(bound) else None


def _term(term: Term) -> float:
    return math.prod(map(_constant, term.sources)) if term.sources else math.inf


def _constant(part: Any) -> float:
    if not isinstance(part, nn.Module):
        return _SLOPES.get(part, math.inf)
    hooks = {type(hook).__name__ for hook in part._forward_pre_hooks.values()}
    if part._forward_hooks or hooks - {"SpectralNorm", "WeightNorm"} or "forward" in vars(part):
        return math.inf
    kind = nn.utils.parametrize.type_before_parametrizations(part)
    module: Any = part
    if kind is nn.Linear:
        return _spectral_norm(module.weight)
    if kind in (nn.Conv1d, nn.Conv2d, nn.Conv3d) and module.padding_mode in ("zeros", "circular"):
        # A convolution is a sum of shifted copies, one matrix a tap, and groups only split those.
        return sum(map(_spectral_norm, module.weight.flatten(2).unbind(2)))
    if kind is nn.Sequential:
        return math.prod(map(_constant, module))
    if kind is nn.LeakyReLU:
        return max(1.0, abs(float(module.negative_slope)))
    if kind is nn.Dropout and not module.training:
        return 1.0
    if kind is layers.SelfInteraction:
        return _constant(module.proj)
    if kind is layers.StaticChannelGlobal:
        return _spectral_norm(module.matrix)
    if kind is point_architectures.SILVAMLPPointArchitecture:
        return abs(float(module.scale)) * _constant(module.network)
    return _SLOPES.get(kind, math.inf)


def _spectral_norm(matrix: Tensor) -> float:
    if min(matrix.shape) > _LARGEST_MATRIX:
        return math.inf
    return float(torch.linalg.matrix_norm(matrix.double(), 2))
