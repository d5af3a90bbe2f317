"""Trilinear interpolation at arbitrary points. Import this module lazily, because Numba is slow to import."""

import numpy as np

from mglia_monai.runtime.jit import compile_kernel


def interpolate_points(voxels: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Interpolate `voxels` trilinearly, replicating the edge voxels beyond the array.

    Args:
        voxels: array of shape (X, Y, Z).
        points: voxel coordinates of shape (3, ...).

    Returns:
        float32 array of shape `points.shape[1:]`.
    """
    # Numba compiles one specialization per dtype and writability, so both are normalized.
    voxels = np.asarray(voxels if voxels.dtype == np.int16 else voxels.astype(np.float32, copy=False)).view()
    voxels.flags.writeable = False
    flat_points = points.astype(np.float32, copy=False).reshape(3, -1)
    return _interpolate_trilinear(voxels, flat_points).reshape(points.shape[1:])


@compile_kernel
def _interpolate_trilinear(voxels: np.ndarray, points: np.ndarray) -> np.ndarray:
    values = np.empty(points.shape[1], np.float32)
    for index in range(len(values)):
        x0, x1, x_weight = _find_neighbors(points[0, index], voxels.shape[0])
        y0, y1, y_weight = _find_neighbors(points[1, index], voxels.shape[1])
        z0, z1, z_weight = _find_neighbors(points[2, index], voxels.shape[2])
        lower_value = _interpolate_linear(
            _interpolate_linear(voxels[x0, y0, z0], voxels[x1, y0, z0], x_weight),
            _interpolate_linear(voxels[x0, y1, z0], voxels[x1, y1, z0], x_weight),
            y_weight,
        )
        upper_value = _interpolate_linear(
            _interpolate_linear(voxels[x0, y0, z1], voxels[x1, y0, z1], x_weight),
            _interpolate_linear(voxels[x0, y1, z1], voxels[x1, y1, z1], x_weight),
            y_weight,
        )
        values[index] = _interpolate_linear(lower_value, upper_value, z_weight)
    return values


@compile_kernel
def _find_neighbors(coordinate: np.float32, size: int) -> tuple[np.uint64, np.uint64, np.float32]:
    """Return the indices on both sides of `coordinate`, clamped to `size`, and the weight of the upper index."""
    coordinate = min(coordinate, np.float32(size - 1)) if coordinate > 0 else np.float32(0)
    lower_index = np.int32(coordinate)
    upper_index = lower_index + (lower_index < size - 1)
    return np.uint64(lower_index), np.uint64(upper_index), coordinate - np.float32(lower_index)


@compile_kernel
def _interpolate_linear(start: np.float32, end: np.float32, weight: np.float32) -> np.float32:
    return np.float32(start) + weight * (np.float32(end) - np.float32(start))
