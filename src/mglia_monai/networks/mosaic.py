"""Mosaic augmentation: a batch of patches tiled into one volume."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor


class Mosaic(NamedTuple):
    """The number of patches that are tiled along each axis. The default leaves the batch unchanged.

    In a small patch, the receptive field of every coarse voxel includes zero padding. A network learns to depend on
    it, and then misses aneurysms at the center of a large window. In a mosaic, other patches replace the padding.

    Example:
        >>> tuple(Mosaic(2, 2, 3).join_patches(torch.rand(12, 1, 8, 8, 8)).shape)
        (1, 1, 16, 16, 24)
    """

    x: int = 1
    y: int = 1
    z: int = 1

    @classmethod
    def sample_layout(cls, patch_count: int) -> Mosaic:
        """Return the layout of `patch_count` patches that is closest to a cube, with its axes in random order."""
        divisors = [count for count in range(1, patch_count + 1) if patch_count % count == 0]
        pairs = ((x, y) for x, y in itertools.product(divisors, repeat=2) if patch_count % (x * y) == 0)
        counts = min(((x, y, patch_count // (x * y)) for x, y in pairs), key=sum)
        return cls(*(counts[axis] for axis in torch.randperm(3)))

    def join_patches(self, patches: Tensor) -> Tensor:
        """Tile (B, C, X, Y, Z) `patches` into (B / (x * y * z), C, x * X, y * Y, z * Z)."""
        _, channel_count, *size = patches.shape
        tiles = patches.unflatten(0, (-1, *self)).permute(0, 4, 1, 5, 2, 6, 3, 7)
        return tiles.reshape(-1, channel_count, *(count * length for count, length in zip(self, size, strict=True)))

    def split_patches(self, tiled: Tensor) -> Tensor:
        """Invert `join_patches`, at any resolution."""
        tiles = tiled.unflatten(4, (self.z, -1)).unflatten(3, (self.y, -1)).unflatten(2, (self.x, -1))
        return tiles.permute(0, 2, 4, 6, 1, 3, 5, 7).flatten(0, 3)
