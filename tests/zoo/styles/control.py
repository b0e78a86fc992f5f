"""Healthy solves whose control flow is not a plain `for` loop around one statement."""

import warnings
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional as F

from ..parts import require_torchscript
from .common import Style, attend, linear, radii_after, radius_after, wide, zeros


class ImplicitGraphNet(nn.Module):
    """Message passing over an edge list, drawn from an endless generator."""

    def __init__(self):
        super().__init__()
        self.encode = nn.Linear(3, 4)
        self.message = linear(4, 4, 0.85, bias=False)

    def iterates(self, drive, source, target):
        degree = torch.bincount(target, minlength=len(drive)).clamp(min=1).unsqueeze(1)
        h = drive
        while True:
            yield h
            inbox = torch.zeros_like(h).index_add_(0, target, self.message(h)[source])
            h = F.elu(inbox / degree + drive)

    def forward(self, x, edge_index):
        changes = []
        for before, h in pairwise(self.iterates(self.encode(x), *edge_index)):
            changes.append(((h - before).norm() / h.norm()).item())
            if changes[-1] < 1e-6 or len(changes) == 80:
                break
        return h


def graph_generator():
    """A generator whose consumer logs the change and decides when to stop."""
    model, x = ImplicitGraphNet(), torch.randn(5, 3)
    edges = torch.tensor([[0, 1, 2, 3, 4, 0, 2, 3], [1, 2, 3, 4, 0, 2, 0, 1]])
    p, adjacency = wide(model), zeros(5, 5)
    adjacency[edges[1], edges[0]] = 1
    adjacency /= adjacency.sum(1, keepdim=True)

    def step(h, x):
        return F.elu(adjacency @ h @ p.message.weight.T + p.encode(x))

    return Style(model, (x, edges), radii=lambda: [radius_after(80, step, zeros(5, 4), x)])


class RecursiveEncoder(nn.Module):
    """Self-attention on a sequence-first state, repeated by recursion."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 8)
        self.attention = nn.MultiheadAttention(8, 2)
        self.norm = nn.LayerNorm(8)

    def think(self, tokens, depth):
        if depth == 0:
            return torch.zeros_like(tokens)
        z = self.think(tokens, depth - 1)
        mixed, _ = self.attention(z, z, z, need_weights=False)
        return self.norm(2 * tokens + 0.5 * z + mixed)

    def forward(self, ids):
        return self.think(self.embed(ids).transpose(0, 1), 45).transpose(0, 1)


def recursive_attention():
    """Recursion from integer inputs, with the samples on the state's middle axis."""
    model, ids = RecursiveEncoder(), torch.randint(11, (3, 5))
    p = wide(model)

    def step(z, tokens):
        return p.norm(2 * tokens + z / 2 + attend(p.attention, z, z))

    return Style(model, ids, radii=lambda: radii_after(45, step, zeros(5, 8), p.embed(ids)))


class RecallBlock(nn.Module):
    """A convolution over features and input, which passes the input along in its last channel."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(5, 4, 3, padding=2, dilation=2, padding_mode="circular")

    def forward(self, packed):
        return torch.cat([torch.tanh(self.conv(packed)), packed[:, 4:]], dim=1)


def tied_sequential():
    """One layer many times in a `Sequential`, with entries that are only copied along."""
    block, x = RecallBlock(), torch.randn(4, 1, 7)
    model = nn.Sequential(nn.ZeroPad2d((0, 0, 4, 0)), *[block] * 40, nn.Conv1d(5, 2, 1))
    p = wide(block.conv)

    def step(z, x):
        packed = torch.cat([z, x])
        taps = torch.stack([packed.roll(2, 1), packed, packed.roll(-2, 1)])
        return (torch.einsum("oik,kil->ol", p.weight, taps) + p.bias[:, None]).tanh()

    return Style(model, x, radii=lambda: radii_after(40, step, zeros(4, 7), x))


class MeanFieldCRF(nn.Module):
    """Damped mean-field inference with a Gaussian kernel."""

    def __init__(self):
        super().__init__()
        self.unary = nn.Linear(2, 3)
        self.compatibility = nn.Parameter(1.2 * torch.eye(3) + 0.2 * torch.randn(3, 3))

    def forward(self, points: torch.Tensor) -> torch.Tensor:
        logits = self.unary(points)
        kernel = torch.softmax(-(points[:, :, None] - points[:, None]).square().sum(-1), dim=-1)
        q = torch.softmax(logits, dim=-1)
        for _ in range(70):
            pairwise_term = torch.bmm(kernel, q) @ self.compatibility
            q = 0.25 * q + 0.75 * torch.softmax(logits + pairwise_term, dim=-1)
        return q


def scripted_mean_field():
    """A damped loop inside TorchScript."""
    require_torchscript()
    eager, x = MeanFieldCRF(), torch.randn(4, 6, 2)
    p = wide(eager)
    with warnings.catch_warnings(action="ignore"):
        model = torch.jit.script(eager)

    def step(q, points):
        kernel = (-(torch.cdist(points, points) ** 2)).softmax(1)
        return q + 0.75 * ((p.unary(points) + kernel @ q @ p.compatibility).softmax(1) - q)

    return Style(model, x, alpha=0.75, radii=lambda: radii_after(70, step, zeros(6, 3), x))


class CachedLatents(nn.Module):
    """Latents that attend to a prompt, whose keys and values are cached in the first round."""

    def __init__(self):
        super().__init__()
        self.latents = nn.Parameter(torch.randn(2, 6))
        self.query = nn.Linear(6, 6)
        self.key_value = nn.Linear(4, 12)
        self.mix = linear(6, 6, 0.6)
        self.drop = nn.Dropout(0.2)
        self.head = nn.Linear(6, 3)

    def read(self, z, prompt, cache):
        if not cache:
            cache["k"], cache["v"] = self.key_value(prompt).chunk(2, dim=-1)
        seen = F.scaled_dot_product_attention(self.query(z), cache["k"], cache["v"])
        return torch.tanh(self.mix(z) + seen + self.latents)

    def forward(self, prompt):
        z, cache, ponder_cost = self.latents.expand(len(prompt), -1, -1), {}, 0.0
        for _ in range(45):
            proposal = self.read(z, prompt, cache)
            ponder_cost = ponder_cost + (proposal - z).square().mean()
            z = torch.lerp(z, proposal, 0.8)
        return self.head(self.drop(z)), ponder_cost


def prefill_cache():
    """Damping by `lerp`, a cache, a running cost that is returned, and Dropout in the head."""
    model, x = CachedLatents(), torch.randn(3, 5, 4)
    p = wide(model)

    def step(z, prompt):
        k, v = p.key_value(prompt).split(6, dim=1)
        seen = (p.query(z) @ k.T / 6**0.5).softmax(1) @ v
        return 0.2 * z + 0.8 * (p.mix(z) + seen + p.latents).tanh()

    return Style(model, x, alpha=0.8, radii=lambda: radii_after(45, step, p.latents, x))


class WarmedUp(nn.Module):
    """Cheap linear rounds first, then the full step with one dropout mask for the whole solve."""

    def __init__(self):
        super().__init__()
        self.inject = nn.Linear(5, 8)
        self.cheap = linear(8, 8, 0.5)
        self.expand = linear(8, 13, 1.1)
        self.reduce = linear(13, 8, 1.0)

    def forward(self, x):
        z = drive = self.inject(x)
        mask = F.dropout(x.new_ones(len(x), 13), 0.1, self.training)
        for k in range(78):
            if k < 8:
                z = self.cheap(z) + drive
                continue
            if k == 73:
                z = z.detach()
            hidden = mask * F.gelu(self.expand(z))
            z = (z + self.reduce(hidden) + drive) / 2
        return z


def warm_up_and_truncation():
    """A warm-up, a held mask, a `detach` part of the way through, and damping as a mean."""
    model, x = WarmedUp(), torch.randn(5, 5)
    p = wide(model)

    def step(z, x):
        return 0.5 * z + 0.5 * (p.reduce(F.gelu(p.expand(z))) + p.inject(x))

    # No tensor of the round is f(z), so there is no alpha to infer, and f is the whole step.
    return Style(model, x, alpha=1.0, radii=lambda: radii_after(80, step, zeros(8), x))


BUILDERS = (
    graph_generator,
    recursive_attention,
    tied_sequential,
    scripted_mean_field,
    prefill_cache,
    warm_up_and_truncation,
)
