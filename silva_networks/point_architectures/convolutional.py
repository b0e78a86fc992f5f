"""Convolutional point architectures, for states of shape (B, C, H, W)."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, interpolate

from ..independence import keeps_rows_apart
from .scaled import SPATIAL, BlockStack, PointArchitecture, size_or_default
from .tolerances import RESPONSE_EPSILON


def _conv(incoming: int, outgoing: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    """Return a convolution that is padded to keep H and W, at stride 1 and an odd `kernel`."""
    return nn.Conv2d(incoming, outgoing, kernel, stride, padding=kernel // 2, groups=groups)


@keeps_rows_apart
class _ResidualConvBlock(nn.Module):
    """z + conv2(GELU(norm2(conv1(GELU(norm1(z)))))), with GroupNorms of one group."""

    def __init__(self, channels: int, kernel_size: int = 3) -> None:
        super().__init__()
        self.norm1, self.conv1 = nn.GroupNorm(1, channels), _conv(channels, channels, kernel_size)
        self.norm2, self.conv2 = nn.GroupNorm(1, channels), _conv(channels, channels, kernel_size)

    def forward(self, z: Tensor) -> Any:
        return z + self.conv2(gelu(self.norm2(self.conv1(gelu(self.norm1(z))))))


@keeps_rows_apart
class SILVAResidualConvPointArchitecture(BlockStack):
    """`depth` pre-activation residual blocks with GroupNorm.

    The state is (B, channels, H, W), and `kernel_size` is odd. Residual blocks are from He et al.
    (2016). GroupNorm (Wu and He, 2018) keeps the samples apart and has no running statistics.
    """

    state_layout = SPATIAL

    def __init__(
        self, channels: int, depth: int = 2, kernel_size: int = 3, scale: float = 0.1
    ) -> None:
        super().__init__(scale, channels=channels, depth=depth, kernel_size=kernel_size)
        if kernel_size % 2 == 0:
            raise ValueError(
                f"kernel_size must be odd to keep the state's shape, not {kernel_size}"
            )
        self.blocks = nn.ModuleList(_ResidualConvBlock(channels, kernel_size) for _ in range(depth))
        self.channels = channels


@keeps_rows_apart
class SILVAUNetPointArchitecture(PointArchitecture):
    """A one-level U-Net with `base_channels` (2 C) at half resolution. H and W may be odd.

    The state is (B, C, H, W), with C = `channels`. After Ronneberger, Fischer and Brox (2015).
    """

    state_layout = SPATIAL

    def __init__(self, channels: int, base_channels: int | None = None, scale: float = 0.1) -> None:
        base = size_or_default(base_channels, 2 * channels)
        super().__init__(scale, channels=channels, base_channels=base)
        self.channels = channels
        self.encoder = _ResidualConvBlock(channels)
        self.down = _conv(channels, base, 3, stride=2)
        self.bottleneck = _ResidualConvBlock(base)
        self.up = nn.ConvTranspose2d(base, channels, 2, stride=2)
        self.decoder = nn.Sequential(
            _conv(2 * channels, channels, 3), nn.GELU(), _conv(channels, channels, 3)
        )

    def field(self, z: Tensor) -> Any:
        """Return the decoding of the full-resolution features beside the upsampled coarse ones."""
        skip = self.encoder(z)
        coarse = self.up(self.bottleneck(gelu(self.down(skip))))
        if coarse.shape != skip.shape:
            coarse = interpolate(coarse, skip.shape[-2:], mode="bilinear", align_corners=False)
        return self.decoder(torch.cat([skip, coarse], dim=1))


@keeps_rows_apart
class SILVADenseConvPointArchitecture(PointArchitecture):
    """`depth` layers that each read all channels so far and add `growth_rate` (C) more.

    The state is (B, C, H, W), with C = `channels`. After DenseNet (Huang et al., 2017).
    """

    state_layout = SPATIAL

    def __init__(
        self, channels: int, growth_rate: int | None = None, depth: int = 3, scale: float = 0.1
    ) -> None:
        growth = size_or_default(growth_rate, channels)
        super().__init__(scale, channels=channels, growth_rate=growth, depth=depth)
        self.channels = channels
        total = channels + depth * growth
        self.layers = nn.ModuleList(
            nn.Sequential(nn.GroupNorm(1, seen), nn.GELU(), _conv(seen, growth, 3))
            for seen in range(channels, total, growth)
        )
        self.project = _conv(total, channels, 1)

    def field(self, z: Tensor) -> Any:
        """Return a 1x1 projection of `z` and all the layers' outputs back to C channels."""
        for layer in self.layers:
            z = torch.cat([z, layer(z)], dim=1)
        return self.project(z)


@keeps_rows_apart
class SILVAInvertedResidualPointArchitecture(PointArchitecture):
    """z + a depthwise convolution at `expansion` times the width.

    The state is (B, channels, H, W). After MobileNetV2 (Sandler et al., 2018).
    """

    state_layout = SPATIAL

    def __init__(self, channels: int, expansion: int = 4, scale: float = 0.1) -> None:
        super().__init__(scale, channels=channels, expansion=expansion)
        self.channels = channels
        expanded = channels * expansion
        self.expand = _conv(channels, expanded, 1)
        self.depthwise = _conv(expanded, expanded, 3, groups=expanded)
        self.norm = nn.GroupNorm(1, expanded)
        self.project = _conv(expanded, channels, 1)

    def field(self, z: Tensor) -> Any:
        """Return z + project(GELU(norm(depthwise(GELU(expand(z))))))."""
        return z + self.project(gelu(self.norm(self.depthwise(gelu(self.expand(z))))))


@keeps_rows_apart
class _GlobalResponseNorm(nn.Module):
    """Global response normalisation (Woo et al., 2023), on (B, H, W, C).

    z + gamma z r / mean(r) + beta, where r is each channel's 2-norm over H and W.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.zeros(1, 1, 1, channels))
        self.beta = nn.Parameter(torch.zeros(1, 1, 1, channels))

    def forward(self, z: Tensor) -> Any:
        response = torch.linalg.vector_norm(z, dim=(1, 2), keepdim=True)
        relative = response / (response.mean(-1, keepdim=True) + RESPONSE_EPSILON)
        return z * (1 + self.gamma * relative) + self.beta


@keeps_rows_apart
class _ConvNeXtV2Block(nn.Module):
    """z + project(grn(GELU(expand(norm(depthwise(z)))))), on (B, C, H, W)."""

    def __init__(self, channels: int, expanded: int) -> None:
        super().__init__()
        self.depthwise = _conv(channels, channels, 7, groups=channels)
        self.norm = nn.LayerNorm(channels)
        self.expand = nn.Linear(channels, expanded)
        self.grn = _GlobalResponseNorm(expanded)
        self.project = nn.Linear(expanded, channels)

    def forward(self, z: Tensor) -> Any:
        pixels = self.norm(self.depthwise(z).movedim(1, -1))
        return z + self.project(self.grn(gelu(self.expand(pixels)))).movedim(-1, 1)


@keeps_rows_apart
class SILVAConvNeXtV2PointArchitecture(BlockStack):
    """`depth` ConvNeXt V2 blocks: a 7x7 depthwise convolution, then a wide MLP at each pixel.

    The state is (B, channels, H, W), and the MLP is `expansion` times as wide (Woo et al., 2023).
    """

    state_layout = SPATIAL

    def __init__(
        self, channels: int, expansion: int = 4, depth: int = 1, scale: float = 0.1
    ) -> None:
        super().__init__(scale, channels=channels, expansion=expansion, depth=depth)
        self.channels = channels
        expanded = channels * expansion
        self.blocks = nn.ModuleList(_ConvNeXtV2Block(channels, expanded) for _ in range(depth))
