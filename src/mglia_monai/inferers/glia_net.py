"""The sliding windows and the global image of the published GLIA-Net, whose arrays are (slice, row, column), LPS."""

from dataclasses import dataclass

import numpy as np
import torch
from monai.data.utils import dense_patch_slices

from mglia_monai.geometry.boxes import get_box_bounds, make_box
from mglia_monai.geometry.grid import Grid
from mglia_monai.geometry.volume import Volume
from mglia_monai.inferers.planner import Window


@dataclass(frozen=True)
class GLIAWindowPlanner:
    """Plans overlapping windows over all of the scan's own voxels. A shorter axis repeats its last slice.

    Args:
        size: the window size along each axis, in voxels.
        stride: the distance between windows, in voxels.
    """

    size: int = 96
    stride: int = 48

    def __call__(self, scan: Volume) -> tuple[Grid, list[Window]]:
        grid = _to_slice_row_column(scan).grid
        valid_boxes = dense_patch_slices(grid.shape, (self.size,) * 3, (self.stride,) * 3)
        starts = (get_box_bounds(box)[0] for box in valid_boxes)
        return grid, [
            Window(make_box(start, start + self.size), valid_box)
            for start, valid_box in zip(starts, valid_boxes, strict=True)
        ]


@dataclass(frozen=True)
class GLIAContext:
    """The scan padded to a cube with its minimum value, and resized linearly without anti-aliasing.

    Args:
        size: the cube's size after resizing, in voxels.
    """

    size: int = 96

    def __call__(self, scan: Volume) -> tuple[torch.Tensor, Grid]:
        transposed = _to_slice_row_column(scan)
        hu = transposed.voxels
        max_length = max(hu.shape)
        min_hu = float(scan.voxels.min())
        for axis, length in enumerate(hu.shape):
            # The padding is implicit: for a long scan it would take 9 GB, of which only 192³ voxels are read.
            margin = (max_length - length) // 2
            padded_length = length + 2 * margin
            positions = (np.arange(self.size) + 0.5) * padded_length / self.size - 0.5
            positions = positions.clip(0, padded_length - 1) - margin
            lower = np.floor(positions).astype(int)
            slices = np.moveaxis(hu, axis, 0)
            hu = np.full((self.size, *slices.shape[1:]), min_hu, np.float64)
            for indices, weights in ((lower, 1 - (positions - lower)), (lower + 1, positions - lower)):
                is_inside = (indices >= 0) & (indices < length)
                hu[is_inside] += weights[is_inside, None, None] * (slices[indices[is_inside]] - min_hu)
            hu = np.moveaxis(hu, 0, axis)
        cube = Grid.from_center(np.zeros(3), (max_length,) * 3, transposed.affine[:3, :3])
        return torch.from_numpy(hu).float(), cube.resize((self.size,) * 3)


def _to_slice_row_column(scan: Volume) -> Volume:
    """Return a view of `scan`, which is in the scan frame (RAS), whose axes run towards S, P and L."""
    voxels = scan.voxels[::-1, ::-1].T
    return Volume(voxels, Grid.from_center(np.zeros(3), voxels.shape, scan.affine[:3, 2::-1] * [1, -1, -1]).affine)
