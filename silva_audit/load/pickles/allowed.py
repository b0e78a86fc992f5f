"""The classes and functions that a saved model may name: exact, fixed, never taken from a file.

A class listed here is only ever given attributes: its constructor does not run. A function is
only ever stored, to be called on tensors by the module that holds it.
"""

from collections.abc import Mapping
from functools import cache
from importlib import import_module
from typing import Any

import torch

_LAYERS = """
    Module Sequential ModuleList ModuleDict ParameterList ParameterDict DataParallel
    Identity Linear Bilinear Embedding EmbeddingBag Flatten Unflatten Fold Unfold
    Conv1d Conv2d Conv3d ConvTranspose1d ConvTranspose2d ConvTranspose3d
    BatchNorm1d BatchNorm2d BatchNorm3d SyncBatchNorm GroupNorm LayerNorm RMSNorm
    InstanceNorm1d InstanceNorm2d InstanceNorm3d LocalResponseNorm
    Dropout Dropout1d Dropout2d Dropout3d AlphaDropout FeatureAlphaDropout
    CELU ELU GELU GLU Hardshrink Hardsigmoid Hardswish Hardtanh LeakyReLU LogSigmoid LogSoftmax
    Mish PReLU RReLU ReLU ReLU6 SELU SiLU Sigmoid Softmax Softmax2d Softmin Softplus Softshrink
    Softsign Tanh Tanhshrink Threshold
    AvgPool1d AvgPool2d AvgPool3d MaxPool1d MaxPool2d MaxPool3d LPPool1d LPPool2d LPPool3d
    AdaptiveAvgPool1d AdaptiveAvgPool2d AdaptiveAvgPool3d FractionalMaxPool2d FractionalMaxPool3d
    AdaptiveMaxPool1d AdaptiveMaxPool2d AdaptiveMaxPool3d MaxUnpool1d MaxUnpool2d MaxUnpool3d
    CircularPad1d CircularPad2d CircularPad3d ConstantPad1d ConstantPad2d ConstantPad3d
    ReflectionPad1d ReflectionPad2d ReflectionPad3d ZeroPad1d ZeroPad2d ZeroPad3d
    ReplicationPad1d ReplicationPad2d ReplicationPad3d
    Upsample UpsamplingBilinear2d UpsamplingNearest2d PixelShuffle PixelUnshuffle ChannelShuffle
    RNN LSTM GRU RNNCell LSTMCell GRUCell MultiheadAttention Transformer
    TransformerEncoder TransformerEncoderLayer TransformerDecoder TransformerDecoderLayer
    CosineSimilarity PairwiseDistance
    BCELoss BCEWithLogitsLoss CrossEntropyLoss HuberLoss KLDivLoss L1Loss MSELoss NLLLoss
    SmoothL1Loss
"""
_ACTIVATIONS = """
    celu elu gelu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_softmax logsigmoid
    mish normalize relu relu6 rrelu selu sigmoid silu softmax softmin softplus softshrink softsign
    tanh tanhshrink
"""
_ELEMENTWISE = """
    abs asinh atan celu clone cos erf exp hardshrink log1p neg relu selu sigmoid sign sin square
    tanh
"""
_TORCH = {
    "torch.nn": _LAYERS,
    "torch.nn.modules.linear": "NonDynamicallyQuantizableLinear",
    "torch.nn.functional": _ACTIVATIONS,
    "torch.utils.data": "TensorDataset",
    "argparse": "Namespace",
    "types": "SimpleNamespace",
}
_HOOKS = {
    "torch.nn.modules.module": "_WrappedHook",
    "torch.nn.utils.weight_norm": "WeightNorm",
    "torch.nn.utils.spectral_norm": """
        SpectralNorm SpectralNormStateDictHook SpectralNormLoadStateDictPreHook
    """,
}
_SILVA = {
    "silva_networks.solvers": "SolverConfig",
    "silva_networks.datasets": "GraphTensorBatch",
    "silva_networks.implicit": "SILVAFixedPointBlock SILVAImplicitTransition",
    "silva_networks.deq_engine": "SILVAVariationalDropout",
    "silva_networks.architectures": "SILVACortexLayer SILVACortexNetwork",
    "silva_networks.layers": """
        SILVALayer StimulusEncoder ZeroTerm IdentityTerm SelfInteraction
        GraphLocal GraphAttentionLocal TopKLocal DynamicChannelLocal
        MeanFieldGlobal StaticMeanFieldGlobal GatedMeanFieldGlobal TopKGlobalAttention
        StaticChannelGlobal ChannelSelfAttentionGlobal MultiHeadChannelAttentionGlobal
    """,
    "silva_networks.presets": """
        SILVAImageCortexClassifier SILVAConvStem SILVAGraphPresetNetwork SILVAGraphPresetLayer
        SILVAMolecularRegressor SILVAMolecularLayer
    """,
    "silva_networks.presets.spectral": "SpectralLinear",
    "silva_networks.point_architectures": """
        SILVAMLPPointArchitecture SILVAResidualMLPPointArchitecture SILVAUNetPointArchitecture
        SILVAResidualConvPointArchitecture SILVADenseConvPointArchitecture
        SILVATransformerPointArchitecture SILVAInvertedResidualPointArchitecture
        SILVAFourierOperatorPointArchitecture SILVAMLPMixerPointArchitecture
        SILVAConvNeXtV2PointArchitecture _ResidualMLPBlock _ResidualConvBlock _MLPMixerBlock
        _ConvNeXtV2Block _GlobalResponseNorm _SpectralConv2d
    """,
}

# Classes that `torch.save` names as an argument of one of the stand-ins. They are never built.
ARGUMENTS = frozenset(["torch.Tensor", "torch._C._VariableFunctionsClass", "numpy.ndarray"])

# transformers' dicts of model inputs. Each is read as the plain dict in its attribute `data`.
ENCODINGS = frozenset(
    [
        "transformers.tokenization_utils_base.BatchEncoding",
        "transformers.feature_extraction_utils.BatchFeature",
    ]
)

ELEMENTWISE = {name: getattr(torch, name) for name in _ELEMENTWISE.split()}


def _by_path(table: Mapping[str, str]) -> dict[str, Any]:
    """Return each entry under its listed path, and under the one that `pickle` writes for it."""
    entries = {}
    for home, names in table.items():
        for name in names.split():
            entry = getattr(import_module(home), name)
            entries[f"{home}.{name}"] = entries[f"{entry.__module__}.{entry.__name__}"] = entry
    return entries


HOOKS = frozenset(_by_path(_HOOKS).values())


@cache
def allowed() -> dict[str, Any]:
    """Return the allow-list, by dotted path."""
    return _by_path(_TORCH | _HOOKS | _SILVA)
