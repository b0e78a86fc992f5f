"""Transitions that write to the model: for good, or only as a normalisation does."""

import pytest
import torch
from torch import nn
from torch.nn.functional import normalize
from torch.nn.utils import parametrizations

from silva_audit import audit
from tests.zoo.parts import hosted, linear

WIDTH = 12


class Writing(nn.Module):
    """A layer that first does `write(self)`, in train mode."""

    def __init__(self, write, width=WIDTH, wrap=lambda layer: layer):
        super().__init__()
        self.layer, self.write, self.calls = wrap(linear(width)), write, 0
        self.register_buffer("gain", torch.full((width,), 0.5))
        self.register_buffer("u", normalize(torch.randn(width), dim=0))
        self.v = nn.Parameter(normalize(torch.randn(width), dim=0))

    @property
    def w(self):
        return self.layer.weight.data

    def forward(self, z):
        if self.training:
            self.calls += 1
            with torch.no_grad():
                self.write(self)
        return self.layer(z) * self.gain


def status(body, host="loop", width=WIDTH, dtype=torch.float32):
    model, x = hosted(host, body, torch.randn(4, width, dtype=dtype))
    report = audit(model.eval(), x, effort="quick")
    return {each.status for each in report.findings if each.rule == "stateful-transition"}


def power_step(m, vector):
    vector.copy_(normalize(m.w @ (m.w.T @ vector), dim=0))
    return (m.w.T @ vector).norm()


def clip_singular_values(m):
    left, values, right = torch.linalg.svd(m.w)
    m.w.copy_(left * values.clamp(max=0.3) @ right)


LASTING = {
    "slow decay": lambda m: m.w.mul_(0.999),
    "slow growth": lambda m: m.w.mul_(1.001),
    "growth by the last digit": lambda m: m.w.mul_(1 + 1.2e-7),
    "fast decay": lambda m: m.w.mul_(0.9),
    "wiped out within the solve": lambda m: m.w.mul_(1e-6),
    "one row wiped out": lambda m: m.w[0].mul_(0.5),
    "one entry creeps": lambda m: m.w[0, 0].add_(1e-6),
    "replaced by a constant": lambda m: m.w.lerp_(torch.full_like(m.w, 0.01), 0.5),
    "turned at a fixed length": lambda m: m.w.copy_(0.3 * normalize(m.w + 1e-4)),
    "new storage": lambda m: setattr(m.layer.weight, "data", m.w * 0.9999),
    "every seventh call": lambda m: m.w.mul_(0.999 if m.calls % 7 == 0 else 1),
    "a buffer decays slowly": lambda m: m.gain.mul_(0.9999),
    "a buffer is wiped out": lambda m: m.gain.mul_(0.8),
    "a buffer follows a schedule": lambda m: m.gain.fill_(0.5 * 0.9999**m.calls),
    "a buffer takes steps of 1/k": lambda m: m.gain.add_(0.01 / m.calls),
    "decay beside a power iteration": lambda m: (power_step(m, m.u), m.gain.mul_(0.999)),
}
HARMLESS = {
    "clamp": lambda m: m.w.clamp_(-0.05, 0.05),
    "mask": lambda m: m.w.tril_(),
    "zero bias": lambda m: m.gain[0].zero_(),
    "norm": lambda m: m.w.mul_(0.7 / m.w.norm()),
    "norm of each row": lambda m: m.w.copy_(0.3 * normalize(m.w)),
    "centred rows": lambda m: m.w.sub_(m.w.mean(1, keepdim=True)),
    "symmetry": lambda m: m.w.copy_((m.w + m.w.T) / 2),
    "exact spectral norm": lambda m: m.w.mul_(0.4 / torch.linalg.matrix_norm(m.w, 2)),
    "clipped singular values": clip_singular_values,
    "bound by a power iteration": lambda m: m.w.div_((power_step(m, m.u) / 0.3).clamp(min=1)),
    "gain by a power iteration": lambda m: m.gain.fill_(0.3 / power_step(m, m.u)),
    "its vector is a parameter": lambda m: m.gain.fill_(0.3 / power_step(m, m.v.data)),
    "a buffer tends to a constant": lambda m: m.gain.lerp_(torch.full_like(m.gain, 0.6), 0.2),
    "a cache": lambda m: setattr(m, "cache", m.w @ m.w.T),
}
WRAPS = {
    "spectral norm": parametrizations.spectral_norm,
    "old spectral norm": nn.utils.spectral_norm,
    "weight norm": parametrizations.weight_norm,
}


@pytest.mark.parametrize("name", LASTING)
def test_a_lasting_change_fails_however_small_its_steps(name):
    torch.manual_seed(0)
    assert "fail" in status(Writing(LASTING[name]))


@pytest.mark.parametrize("name", HARMLESS)
def test_a_projection_or_a_normalisation_does_not_fail(name):
    torch.manual_seed(0)
    assert status(Writing(HARMLESS[name])) <= {"pass", "warn"}


@pytest.mark.parametrize("name", WRAPS)
def test_torchs_normalisations_do_not_fail(name):
    torch.manual_seed(0)
    assert status(Writing(lambda m: None, wrap=WRAPS[name])) <= {"pass", "warn"}


def test_spectral_norm_does_not_hide_a_decay_of_its_weight():
    torch.manual_seed(0)
    body = Writing(lambda m: m.layer.weight_orig.data.mul_(0.999), wrap=nn.utils.spectral_norm)
    assert "fail" in status(body)


@pytest.mark.parametrize("name", ["one row wiped out", "every seventh call"])
def test_frozen_weights_are_weights_too(name):
    torch.manual_seed(0)
    assert "fail" in status(Writing(LASTING[name]).requires_grad_(False))


def test_a_frozen_parameter_may_be_a_power_iterations_vector():
    torch.manual_seed(0)
    body = Writing(HARMLESS["its vector is a parameter"]).requires_grad_(False)
    assert status(body) <= {"pass", "warn"}
