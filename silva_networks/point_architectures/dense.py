"""Point architectures for vector and token states."""

from typing import Any

from torch import Tensor, nn

from ..arguments import head_width
from ..independence import keeps_rows_apart
from .scaled import TOKENS, VECTOR, BlockStack, PointArchitecture, size_or_default


def _mlp(dim: int, hidden_dim: int, depth: int = 1) -> nn.Sequential:
    """Return `depth` GELU layers of width `hidden_dim`, then a Linear back to `dim`."""
    network = nn.Sequential(nn.Linear(dim, hidden_dim), nn.GELU())
    for _ in range(depth - 1):
        network.extend([nn.Linear(hidden_dim, hidden_dim), nn.GELU()])
    return network.append(nn.Linear(hidden_dim, dim))


@keeps_rows_apart
class SILVAMLPPointArchitecture(PointArchitecture):
    """`depth` GELU layers of width `hidden_dim` (2 dim), then a Linear back to `dim`.

    The state is (..., dim). A multilayer perceptron (Rumelhart, Hinton and Williams, 1986).
    """

    state_layout = VECTOR

    def __init__(
        self, dim: int, hidden_dim: int | None = None, depth: int = 2, scale: float = 0.1
    ) -> None:
        hidden_dim = size_or_default(hidden_dim, 2 * dim)
        super().__init__(scale, dim=dim, hidden_dim=hidden_dim, depth=depth)
        self.dim, self.network = dim, _mlp(dim, hidden_dim, depth)

    def field(self, z: Tensor) -> Any:
        """Return the MLP's output, (..., dim)."""
        return self.network(z)


@keeps_rows_apart
class _ResidualMLPBlock(nn.Module):
    """z + MLP(LayerNorm(z)), on (..., dim)."""

    def __init__(self, dim: int, hidden_dim: int) -> None:
        super().__init__()
        self.norm, self.network = nn.LayerNorm(dim), _mlp(dim, hidden_dim)

    def forward(self, z: Tensor) -> Any:
        return z + self.network(self.norm(z))


@keeps_rows_apart
class SILVAResidualMLPPointArchitecture(BlockStack):
    """`depth` blocks z + MLP(LayerNorm(z)) of width `hidden_dim` (2 dim).

    The state is (..., dim). Residual blocks are from He et al. (2016).
    """

    state_layout = VECTOR

    def __init__(
        self, dim: int, hidden_dim: int | None = None, depth: int = 2, scale: float = 0.1
    ) -> None:
        hidden_dim = size_or_default(hidden_dim, 2 * dim)
        super().__init__(scale, dim=dim, hidden_dim=hidden_dim, depth=depth)
        self.blocks = nn.ModuleList(_ResidualMLPBlock(dim, hidden_dim) for _ in range(depth))
        self.dim = dim


@keeps_rows_apart
class SILVATransformerPointArchitecture(PointArchitecture):
    """One pre-norm encoder layer with a feed-forward width of `hidden_dim` (4 dim).

    The state is (B, tokens, dim), and `heads` must divide `dim`. It is a Transformer layer
    (Vaswani et al., 2017) with no dropout, which would change the map at each step.
    """

    state_layout = TOKENS

    def __init__(
        self, dim: int, heads: int = 2, hidden_dim: int | None = None, scale: float = 0.1
    ) -> None:
        hidden_dim = size_or_default(hidden_dim, 4 * dim)
        super().__init__(scale, dim=dim, hidden_dim=hidden_dim)
        head_width(dim, heads)  # Raises our error, where torch would fail an assertion.
        self.dim = dim
        self.layer = nn.TransformerEncoderLayer(
            dim, heads, hidden_dim, dropout=0, activation="gelu", batch_first=True, norm_first=True
        )

    def field(self, z: Tensor) -> Any:
        """Return the encoder layer's output, (B, tokens, dim)."""
        return self.layer(z)


@keeps_rows_apart
class _MLPMixerBlock(nn.Module):
    """A residual MLP along the token axis, then one along the channels, on (B, tokens, dim)."""

    def __init__(self, tokens: int, dim: int, token_width: int, channel_width: int) -> None:
        super().__init__()
        self.token_norm, self.token_mlp = nn.LayerNorm(dim), _mlp(tokens, token_width)
        self.channel_norm, self.channel_mlp = nn.LayerNorm(dim), _mlp(dim, channel_width)

    def forward(self, z: Tensor) -> Any:
        z = z + self.token_mlp(self.token_norm(z).mT).mT
        return z + self.channel_mlp(self.channel_norm(z))


@keeps_rows_apart
class SILVAMLPMixerPointArchitecture(BlockStack):
    """`depth` blocks, each a residual MLP across the `tokens` and then one across channels.

    The state is (B, tokens, dim). The two MLPs have the widths `token_hidden_dim` (2 tokens) and
    `channel_hidden_dim` (2 dim). After MLP-Mixer (Tolstikhin et al., 2021).
    """

    state_layout = TOKENS

    def __init__(
        self,
        tokens: int,
        dim: int,
        token_hidden_dim: int | None = None,
        channel_hidden_dim: int | None = None,
        depth: int = 1,
        scale: float = 0.1,
    ) -> None:
        token_width = size_or_default(token_hidden_dim, 2 * tokens)
        channel_width = size_or_default(channel_hidden_dim, 2 * dim)
        super().__init__(
            scale,
            depth=depth,
            tokens=tokens,
            dim=dim,
            token_hidden_dim=token_width,
            channel_hidden_dim=channel_width,
        )
        self.blocks = nn.ModuleList(
            _MLPMixerBlock(tokens, dim, token_width, channel_width) for _ in range(depth)
        )
        self.tokens, self.dim = tokens, dim
