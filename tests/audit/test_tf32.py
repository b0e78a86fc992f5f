"""TF32 is off in an audit, under torch's older and newer switches alike, and is put back."""

from operator import attrgetter

import pytest
import torch

from silva_audit import audit
from silva_audit.runtime.tf32 import without_tf32
from tests.audit.reading import numbers, sound

NEWER = ["cudnn", "cudnn.conv", "cudnn.rnn", "cuda.matmul", "mkldnn.conv", "mkldnn.matmul"]
HAS_NEWER = hasattr(torch.backends, "fp32_precision")
CHOICES = [
    "pass",
    "torch.set_float32_matmul_precision('medium')",
    "torch.backends.cuda.matmul.allow_tf32 = True",
    "torch.backends.cudnn.allow_tf32 = False",
    "torch.backends.fp32_precision = 'tf32'",
    "torch.backends.cudnn.conv.fp32_precision = 'ieee'",
    "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
    "torch.backends.mkldnn.matmul.fp32_precision = 'bf16'",
]


def older():
    readings = []
    for read in (
        torch.get_float32_matmul_precision,
        lambda: torch.backends.cuda.matmul.allow_tf32,
        lambda: torch.backends.cudnn.allow_tf32,
    ):
        try:
            readings.append(read())
        except RuntimeError:
            readings.append("raises")
    return readings


def newer():
    return [attrgetter(name)(torch.backends).fp32_precision for name in NEWER if HAS_NEWER]


@pytest.fixture(params=CHOICES)
def chosen(request):
    if "fp32_precision" in request.param and not HAS_NEWER:
        pytest.skip("this torch has only the older switches")
    with without_tf32():  # Undoes the choice afterwards.
        torch.backends.cudnn.allow_tf32 = True
        exec(request.param)
        yield


def test_every_switch_is_off_inside_and_put_back_after(chosen):
    before = older(), newer()
    with without_tf32():
        with torch.backends.cudnn.flags(enabled=False):
            pass
        assert older() == ["highest", False, False]
        assert set(newer()) <= {"none", "ieee"}
    assert (older(), newer()) == before


def test_a_model_that_sets_cudnn_flags_gets_the_same_audit():
    model, x = sound()
    expected = numbers(audit(model, x))
    forward = model.forward

    def without_cudnn(*args):
        with torch.backends.cudnn.flags(enabled=False):
            return forward(*args)

    model.forward = without_cudnn
    assert numbers(audit(model, x)) == expected
