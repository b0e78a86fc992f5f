"""Networks to put inside an equilibrium point. Saved models name the private blocks too."""

from .catalog import (
    SILVAPointArchitectureInfo,
    available_silva_point_architectures,
    silva_point_architecture,
    silva_point_architecture_info,
)
from .convolutional import (
    SILVAConvNeXtV2PointArchitecture,
    SILVADenseConvPointArchitecture,
    SILVAInvertedResidualPointArchitecture,
    SILVAResidualConvPointArchitecture,
    SILVAUNetPointArchitecture,
    _ConvNeXtV2Block,
    _GlobalResponseNorm,
    _ResidualConvBlock,
)
from .dense import (
    SILVAMLPMixerPointArchitecture,
    SILVAMLPPointArchitecture,
    SILVAResidualMLPPointArchitecture,
    SILVATransformerPointArchitecture,
    _MLPMixerBlock,
    _ResidualMLPBlock,
)
from .fourier import SILVAFourierOperatorPointArchitecture, _SpectralConv2d

__all__ = [
    "SILVAConvNeXtV2PointArchitecture",
    "SILVADenseConvPointArchitecture",
    "SILVAFourierOperatorPointArchitecture",
    "SILVAInvertedResidualPointArchitecture",
    "SILVAMLPMixerPointArchitecture",
    "SILVAMLPPointArchitecture",
    "SILVAPointArchitectureInfo",
    "SILVAResidualConvPointArchitecture",
    "SILVAResidualMLPPointArchitecture",
    "SILVATransformerPointArchitecture",
    "SILVAUNetPointArchitecture",
    "_ConvNeXtV2Block",
    "_GlobalResponseNorm",
    "_MLPMixerBlock",
    "_ResidualConvBlock",
    "_ResidualMLPBlock",
    "_SpectralConv2d",
    "available_silva_point_architectures",
    "silva_point_architecture",
    "silva_point_architecture_info",
]
