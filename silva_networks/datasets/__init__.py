"""Bundled tables, and adapters that turn tables and images into model inputs."""

from .graph_batch import GraphTensorBatch
from .images import images_to_silva_pixel_graph, images_to_silva_vectors
from .neighbours import tabular_to_silva_graph
from .tabular import DatasetInfo, TabularDataset, load_tabular_dataset

__all__ = [
    "DatasetInfo",
    "GraphTensorBatch",
    "TabularDataset",
    "images_to_silva_pixel_graph",
    "images_to_silva_vectors",
    "load_tabular_dataset",
    "tabular_to_silva_graph",
]
