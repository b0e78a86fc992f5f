"""A proved bound on |f(a) - f(b)| / |a - b|, for transitions made of parts that have one.

The bound is a product of spectral norms and largest slopes, and holds for every state and input. It
exists for linear maps, convolutions and activations with a known slope, but not with a
normalisation. A bound above 1 says nothing.
"""

import math
from typing import Annotated, Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from silva_networks import layers, point_architectures
from silva_networks.field import Term

from ..report.record import LARGEST, Number
from . import tolerances as tol
from .measurement import Measurement, PointFields, Records
from .probe import Probe

_SLOPES: dict[Any, float] = {
    **dict.fromkeys((torch.tanh, functional.tanh, nn.Tanh, nn.Identity, layers.IdentityTerm), 1.0),
    **dict.fromkeys((torch.relu, functional.relu, nn.ReLU, nn.Softsign, nn.Softplus), 1.0),
    **dict.fromkeys((torch.sigmoid, functional.sigmoid, nn.Sigmoid), 0.25),
    **dict.fromkeys((functional.gelu, nn.GELU), tol.GELU_SLOPE),
    **dict.fromkeys((functional.silu, nn.SiLU), tol.SILU_SLOPE),
    layers.ZeroTerm: 0.0,
}


class ContractionBound(PointFields):
    """A global Lipschitz constant of f, where one is known."""

    contraction_bound: Annotated[Number, LARGEST]


def measure_contraction(probe: Probe, records: Records) -> ContractionBound:
    """Return Lip(Phi) (sum of Lip(branch)) Lip(chi), if f is SILVA's and each constant is known."""
    field, z = probe.equilibrium.silva_field, probe.z
    if field is None:
        return ContractionBound(contraction_bound=None)
    chi = [field.activation] if field.activation else []
    y = field.activation.call(z) if field.activation else z
    # A narrow term is repeated across the state, which multiplies its norm.
    total = sum(_term(b) * math.sqrt(z.numel() / b.call(y).numel()) for b in field.branches)
    return ContractionBound(contraction_bound=math.prod(map(_term, (*chi, *field.outer))) * total)


CONTRACTION_BOUND = Measurement("contraction_bound", measure_contraction, cost="worst-samples")


def _term(term: Term) -> float:
    """Return the product of the constants of a term's parts."""
    return math.prod(map(_constant, term.sources)) if term.sources else math.inf


def _constant(part: Any) -> float:
    """Return a Lipschitz constant of a module or function, or infinity if none is known."""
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
    if min(matrix.shape) > tol.WIDEST_BOUNDED_MATRIX:
        return math.inf
    return float(torch.linalg.matrix_norm(matrix.cpu().double(), 2))
