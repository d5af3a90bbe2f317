"""Numba kernels that rasterize spheres and points. Import this module lazily, as Numba is slow to import."""

import numpy as np

from mglia_monai.runtime.jit import compile_kernel


@compile_kernel
def rasterize_spheres(
    occupancy: np.ndarray, indices: np.ndarray, centers: np.ndarray, radii_mm: np.ndarray, spacing_mm: np.ndarray
) -> int:
    """Write the union of spheres into `occupancy`, with a linear edge that is one voxel wide.

    Args:
        occupancy: Zeros of shape (X, Y, Z), float32.
        indices: Receives the flat index of each voxel that becomes positive.
        centers: Voxel coordinates, (N, 3).
        radii_mm: Radii, (N,).
        spacing_mm: Voxel size, (3,).

    Returns:
        The number of entries written to `indices`.
    """
    count = 0
    shape = occupancy.shape
    edge_mm = spacing_mm.mean()
    for sphere in range(len(radii_mm)):
        x, y, z = centers[sphere]
        extent_mm = radii_mm[sphere] + edge_mm / 2
        for i in _clip_range(x, extent_mm / spacing_mm[0], shape[0]):
            for j in _clip_range(y, extent_mm / spacing_mm[1], shape[1]):
                in_plane_mm2 = ((i - x) * spacing_mm[0]) ** 2 + ((j - y) * spacing_mm[1]) ** 2
                if in_plane_mm2 >= extent_mm**2:
                    continue
                for k in _clip_range(z, np.sqrt(extent_mm**2 - in_plane_mm2) / spacing_mm[2], shape[2]):
                    previous = occupancy[i, j, k]
                    if previous >= 1:
                        continue
                    distance_mm = np.sqrt(in_plane_mm2 + ((k - z) * spacing_mm[2]) ** 2)
                    fraction = np.float32(min((extent_mm - distance_mm) / edge_mm, 1))
                    if fraction > previous:
                        occupancy[i, j, k] = fraction
                        if previous == 0:
                            indices[count] = (i * shape[1] + j) * shape[2] + k
                            count += 1
    return count


@compile_kernel
def splat_points(occupancy: np.ndarray, indices: np.ndarray, coordinates: np.ndarray, weights: np.ndarray) -> int:
    """Distribute `weights`, (N,), trilinearly around voxel `coordinates`, (N, 3). See `rasterize_spheres`."""
    count = 0
    shape = occupancy.shape
    for point in range(len(weights)):
        x, y, z = coordinates[point]
        for i in _clip_range(x, 1.0, shape[0]):
            for j in _clip_range(y, 1.0, shape[1]):
                for k in _clip_range(z, 1.0, shape[2]):
                    fraction = np.float32(weights[point] * (1 - abs(i - x)) * (1 - abs(j - y)) * (1 - abs(k - z)))
                    if fraction > 0:
                        if occupancy[i, j, k] == 0:
                            indices[count] = (i * shape[1] + j) * shape[2] + k
                            count += 1
                        occupancy[i, j, k] += fraction
    return count


@compile_kernel
def _clip_range(center: float, extent: float, size: int) -> range:
    return range(max(int(np.ceil(center - extent)), 0), min(int(np.floor(center + extent)) + 1, size))
