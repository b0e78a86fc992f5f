"""A model that is saved as a folder, by `save_pretrained` or by `torch.distributed.checkpoint`.

The weights go through the same readers as a single file's, so none of a folder's code runs.
transformers only builds the module (`pretrained`), and is handed the tensors.
"""

from .hub import download
from .pretrained import build_pretrained
from .reader import read_folder

__all__ = ["build_pretrained", "download", "read_folder"]
