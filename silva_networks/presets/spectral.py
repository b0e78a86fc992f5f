"""A spectrally normalised Linear whose estimate moves once a solve, not once a step."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, normalize


class SpectralLinear(nn.Module):
    """x -> W x / (u^T W v) + bias, where u and v track the leading singular vectors of W.

    Takes over the tensors of `source`: a plain Linear, or one wrapped by
    `torch.nn.utils.spectral_norm`, whose state dict keys it shares. That wrapper runs a power step
    at every call in training, which would change the transition in the middle of a solve.
    """

    weight_orig: Tensor
    weight_u: Tensor
    weight_v: Tensor

    def __init__(self, source: nn.Linear) -> None:
        super().__init__()
        self.in_features, self.out_features = source.in_features, source.out_features
        self.bias = source.bias
        if hasattr(source, "weight_orig"):
            weight, u, v = (getattr(source, f"weight_{part}") for part in ("orig", "u", "v"))
        else:
            left, _, right = torch.linalg.svd(source.weight.detach())
            weight, u, v = source.weight, left[:, 0].clone(), right[0].clone()
        self.weight_orig = weight
        self.register_buffer("weight_u", u)
        self.register_buffer("weight_v", v)
        self.train(source.training)

    @torch.no_grad()
    def power_step(self) -> None:
        """Move u and v towards the leading singular vectors."""
        self.weight_v.copy_(normalize(self.weight_u @ self.weight_orig, dim=0))
        self.weight_u.copy_(normalize(self.weight_orig @ self.weight_v, dim=0))

    @property
    def weight(self) -> Tensor:
        """The normalised weight. Copies of u and v keep its gradient valid after a power step."""
        return self.weight_orig / (self.weight_u.clone() @ self.weight_orig @ self.weight_v.clone())

    def forward(self, x: Tensor, weight: Tensor | None = None) -> Tensor:
        """`weight` is an earlier value of the property, for a caller that must not see it move."""
        return linear(x, self.weight if weight is None else weight, self.bias)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"
