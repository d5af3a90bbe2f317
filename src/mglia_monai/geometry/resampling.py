"""Resampling a volume onto another grid."""

from collections.abc import Sequence

import numpy as np
import torch

from mglia_monai.geometry.boxes import get_box_bounds
from mglia_monai.geometry.grid import NEGLIGIBLE_VOXELS, Grid
from mglia_monai.geometry.volume import Volume, to_float_tensor


def resample(volume: Volume, grid: Grid) -> torch.Tensor:
    """Interpolate `volume` trilinearly at the voxels of `grid`.

    The edge voxels are replicated beyond the volume, because padding with air would give every truncated vessel a
    closed end that resembles a sac.

    Args:
        volume: the source, of any dtype and memory layout.
        grid: the target, in the frame of `volume.affine`.

    Returns:
        float32 tensor of shape `grid.shape`.
    """
    grid_to_volume = np.linalg.inv(volume.affine) @ grid.affine
    steps = grid_to_volume[:3, :3]
    source_axes = np.abs(steps).argmax(0).tolist()  # For each axis of `grid`, the nearest axis of `volume`.
    drift_voxels = np.abs(steps[source_axes] * (1 - np.eye(3))).max() * max(grid.shape)
    if len(set(source_axes)) == 3 and drift_voxels < NEGLIGIBLE_VOXELS:
        # The grids are parallel, so the interpolation is separable and needs no coordinate array.
        box = volume.grid.find_covering_box(grid)
        starts = grid_to_volume[:3, 3] - get_box_bounds(box)[0]
        coordinates = [
            starts[source_axis] + steps[source_axis, axis] * np.arange(grid.shape[axis])
            for axis, source_axis in enumerate(source_axes)
        ]
        return _interpolate_separably(volume.voxels[box].transpose(source_axes), coordinates)
    from mglia_monai.geometry.interpolation import interpolate_points

    offsets = [np.outer(steps[:, axis], np.arange(size)) for axis, size in enumerate(grid.shape)]
    row_starts = (grid_to_volume[:3, 3:] + offsets[0])[:, :, None] + offsets[1][:, None]
    points = row_starts.astype(np.float32)[..., None] + offsets[2].astype(np.float32)[:, None, None]
    return torch.from_numpy(interpolate_points(volume.voxels, points))


def _interpolate_separably(voxels: np.ndarray, coordinates: Sequence[np.ndarray]) -> torch.Tensor:
    """Interpolate `voxels` at the outer product of the per-axis `coordinates`.

    Each pass gathers contiguous rows. The pass order is fixed, so that rounding does not depend on the memory layout.
    """
    reversed_axes = tuple(axis for axis, stride in enumerate(voxels.strides) if stride < 0)

    def interpolate_axis(values: torch.Tensor, dim: int, axis: int) -> torch.Tensor:
        max_index = values.shape[dim] - 1
        clamped = coordinates[axis].clip(0, max_index)
        neighbors = np.minimum(clamped.astype(int) + np.array([[0], [1]]), max_index)
        lower_indices, upper_indices = torch.from_numpy(max_index - neighbors if axis in reversed_axes else neighbors)
        weights = torch.from_numpy(clamped - neighbors[0]).float().view(-1, *[1] * (2 - dim))
        return values.index_select(dim, lower_indices).lerp_(values.index_select(dim, upper_indices), weights)

    values = to_float_tensor(np.flip(voxels, reversed_axes).T).contiguous()
    values = interpolate_axis(values, dim=0, axis=2)
    values = interpolate_axis(values, dim=1, axis=1)
    return interpolate_axis(values.permute(2, 1, 0).contiguous(), dim=0, axis=0)
