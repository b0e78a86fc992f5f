"""Ready-made networks for images, graphs and molecules."""

from .graph import SILVAGraphPresetLayer, SILVAGraphPresetNetwork
from .image import SILVAConvStem, SILVAImageCortexClassifier
from .molecular import SILVAMolecularLayer, SILVAMolecularRegressor
from .spectral import SpectralLinear

__all__ = [
    "SILVAConvStem",
    "SILVAGraphPresetLayer",
    "SILVAGraphPresetNetwork",
    "SILVAImageCortexClassifier",
    "SILVAMolecularLayer",
    "SILVAMolecularRegressor",
    "SpectralLinear",
]
