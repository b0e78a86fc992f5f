"""Files as a model, its inputs and their provenance, without running anything that they hold."""

from .data import LoadedData, load_data
from .model import LoadedModel, load_model

__all__ = ["LoadedData", "LoadedModel", "load_data", "load_model"]
