"""Pooling blocks, in which a patch is scored by its maximum logits, as candidates are scored."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK_SIZE = 4
"""The size of a pooling block along each axis, in voxels."""


class PoolingBlocks(NamedTuple):
    """Boolean masks (B, 1, X / 4, Y / 4, Z / 4) of a batch's pooling blocks.

    Blocks on a patch's boundary are in neither mask, because the patch shows too little of their surroundings.

    Attributes:
        lesion: the blocks that contain a lesion voxel.
        background: the blocks that neither contain nor adjoin a block with a lesion voxel or an ignored voxel.
    """

    lesion: Tensor
    background: Tensor

    @classmethod
    def from_label(cls, label: Tensor, is_ignored: Tensor | None = None) -> PoolingBlocks:
        """Classify the blocks of a binary `label` (B, 1, X, Y, Z), with an optional mask of ignored voxels."""
        lesion = F.max_pool3d(label.float(), BLOCK_SIZE)
        occupied = lesion if is_ignored is None else lesion + F.max_pool3d(is_ignored.float(), BLOCK_SIZE)
        is_interior = torch.zeros_like(lesion, dtype=torch.bool)
        is_interior[..., 1:-1, 1:-1, 1:-1] = True
        return cls(is_interior & (lesion > 0), is_interior & (F.max_pool3d(occupied, 3, 1, 1) == 0))

    def pool_logits(self, logits: Tensor) -> Tensor:
        """Return the maximum of `logits`, from any decoder level, in each block."""
        return F.adaptive_max_pool3d(logits, self.lesion.shape[2:])
