"""The Fourier operator point architecture, for states of shape (B, C, H, W)."""

from typing import Any

import torch
from torch import Tensor, nn

from ..independence import keeps_rows_apart
from .scaled import SPATIAL, PointArchitecture


@keeps_rows_apart
class _SpectralConv2d(nn.Module):
    """Mixes channels at the lowest frequencies, and drops the rest.

    Each weight is (C_in, C_out, modes_height, modes_width, 2), the last axis real and imaginary:
    `weight_top` for the non-negative vertical frequencies, `weight_bottom` for the negative ones.
    """

    def __init__(self, channels: int, modes_height: int, modes_width: int) -> None:
        super().__init__()
        shape = (channels, channels, modes_height, modes_width, 2)
        self.weight_top = nn.Parameter(torch.randn(shape) / channels**2)
        self.weight_bottom = nn.Parameter(torch.randn(shape) / channels**2)
        self.modes_height, self.modes_width = modes_height, modes_width

    def forward(self, z: Tensor) -> Any:
        height, width = z.shape[-2:]
        # A small image has fewer frequencies than the weights do.
        rows = min(self.modes_height, height // 2)
        columns = min(self.modes_width, width // 2 + 1)
        dtype = torch.promote_types(z.dtype, torch.float32)  # There is no half-precision CPU FFT.
        modes = torch.fft.rfft2(z.to(dtype), norm="ortho")[..., :columns]
        top, middle, bottom = modes.split([rows, height - 2 * rows, rows], dim=-2)

        def mix(band: Tensor, weight: Tensor) -> Tensor:
            factors = torch.view_as_complex(weight[:, :, :rows, :columns].to(dtype))
            return torch.einsum("nihw,iohw->nohw", band, factors)

        bands = [
            mix(top, self.weight_top),
            torch.zeros_like(middle),
            mix(bottom, self.weight_bottom),
        ]
        return torch.fft.irfft2(torch.cat(bands, -2), s=(height, width), norm="ortho").to(z.dtype)


@keeps_rows_apart
class SILVAFourierOperatorPointArchitecture(PointArchitecture):
    """A spectral convolution over the lowest modes, plus a 1x1 convolution.

    The state is (B, channels, H, W). `modes_height` vertical frequencies of each sign are kept, and
    `modes_width` horizontal ones. After the Fourier neural operator (Li et al., 2021).
    """

    state_layout = SPATIAL

    def __init__(
        self, channels: int, modes_height: int = 4, modes_width: int = 4, scale: float = 0.1
    ) -> None:
        super().__init__(
            scale, channels=channels, modes_height=modes_height, modes_width=modes_width
        )
        self.channels = channels
        self.spectral = _SpectralConv2d(channels, modes_height, modes_width)
        self.local = nn.Conv2d(channels, channels, 1)

    def field(self, z: Tensor) -> Any:
        """Return spectral(z) + local(z), of the shape of `z`."""
        return self.spectral(z) + self.local(z)
