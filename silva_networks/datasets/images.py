"""Images as vectors, or as graphs of pixels."""

from typing import Any

import torch
from torch import Tensor

from .graph_batch import GraphTensorBatch, as_tensor

_SIDES = [(-1, 0), (1, 0), (0, -1), (0, 1)]
_CORNERS = [(-1, -1), (-1, 1), (1, -1), (1, 1)]


def _channels_first(images: Tensor, scale_uint8: bool, channel_last: bool | None) -> Tensor:
    if images.ndim == 4:
        if channel_last is None:
            channel_last = images.shape[3] in (1, 3, 4) and images.shape[1] not in (1, 3, 4)
        if channel_last:
            images = images.movedim(3, 1)
    is_bytes = not images.is_floating_point() and images.dtype != torch.bool
    return images.float() / 255 if is_bytes and scale_uint8 else images.float()


def images_to_silva_vectors(
    images: Any,
    *,
    y: Any = None,
    scale_uint8: bool = True,
    channel_last: bool | None = None,
    device: torch.device | str | None = None,
) -> GraphTensorBatch:
    """Each image as one float32 row of x, in (C, H, W) order; there are no edges.

    Integers are divided by 255 if `scale_uint8`. Without `channel_last`, rank-4 input is read as
    (B, H, W, C) if its last axis has size 1, 3 or 4 and its second has not.
    """
    pixels = _channels_first(as_tensor(images, device), scale_uint8, channel_last)
    if pixels.ndim < 2:
        raise ValueError(f"images need a batch axis and a pixel axis, not {tuple(pixels.shape)}")
    labels = None if y is None else as_tensor(y, pixels.device)
    return GraphTensorBatch(
        pixels.flatten(1), y=labels, metadata={"adapter": "images_to_silva_vectors"}
    )


def images_to_silva_pixel_graph(
    images: Any,
    *,
    y: Any = None,
    include_diagonals: bool = False,
    scale_uint8: bool = True,
    channel_last: bool | None = None,
    device: torch.device | str | None = None,
) -> GraphTensorBatch:
    """A graph for each image, with edges into each pixel from its 4 (or 8) neighbours.

    Pixel (b, r, c) is row bHW + rW + c of x, (BHW, C). Rank-3 input has one channel; otherwise
    images are read as in `images_to_silva_vectors`.
    """
    pixels = _channels_first(as_tensor(images, device), scale_uint8, channel_last)
    if pixels.ndim == 3:
        pixels = pixels[:, None]
    if pixels.ndim != 4:
        raise ValueError(f"images must be (B, H, W) or (B, C, H, W), not {tuple(pixels.shape)}")
    count, _, height, width = pixels.shape
    area = height * width
    steps = torch.tensor(_SIDES + _CORNERS if include_diagonals else _SIDES, device=pixels.device)
    targets = torch.arange(area, device=pixels.device)[:, None]
    rows, columns = targets // width + steps[:, 0], targets % width + steps[:, 1]
    inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    grid = torch.stack([(rows * width + columns)[inside], targets.expand_as(inside)[inside]])
    ids = torch.arange(count, device=pixels.device)
    return GraphTensorBatch(
        pixels.movedim(1, 3).flatten(0, 2),
        edge_index=(grid[:, None] + ids[:, None] * area).flatten(1),
        y=None if y is None else as_tensor(y, pixels.device),
        batch=ids.repeat_interleave(area),
        metadata={"adapter": "images_to_silva_pixel_graph", "height": height, "width": width},
    )
