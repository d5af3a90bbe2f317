"""A separable Gaussian filter, several times faster than SciPy's on the volumes of a complete scan."""

import numpy as np
from numpy.typing import ArrayLike

from mglia_monai.runtime.jit import compile_kernel

_GAUSSIAN_RADIUS_SIGMAS = 2.5


def make_gaussian_kernel(sigma_voxels: float) -> np.ndarray:
    """Return normalized float32 Gaussian weights of odd length. A standard deviation of 0 gives the identity."""
    radius = int(_GAUSSIAN_RADIUS_SIGMAS * sigma_voxels + 0.5)
    if radius == 0:
        return np.ones(1, np.float32)
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma_voxels) ** 2)
    return (weights / weights.sum()).astype(np.float32)


def blur_array(values: np.ndarray, sigmas_voxels: ArrayLike) -> np.ndarray:
    """Return `values`, (X, Y, Z), as float32 after a Gaussian filter with one standard deviation for each axis."""
    weights = map(make_gaussian_kernel, np.asarray(sigmas_voxels))
    return _convolve_separable(np.ascontiguousarray(values, np.float32), *weights)


@compile_kernel
def _convolve_separable(
    values: np.ndarray, weights_x: np.ndarray, weights_y: np.ndarray, weights_z: np.ndarray
) -> np.ndarray:
    """Return C-contiguous float32 `values`, (X, Y, Z), filtered with one odd-length symmetric kernel per axis.

    The edges are replicated. All three passes run on one plane at a time, which stays in the CPU cache.
    """
    size_x, size_y, size_z = values.shape
    radius_z = len(weights_z) // 2
    result = np.zeros_like(values)
    plane = np.empty((size_y, size_z), np.float32)
    row = np.empty(size_z + 2 * radius_z, np.float32)
    for i in range(size_x):
        plane[:] = 0
        for offset, weight in enumerate(weights_x):
            source = min(max(i + offset - len(weights_x) // 2, 0), size_x - 1)
            _add_scaled(plane.reshape(-1), values[source].reshape(-1), weight)
        for j in range(size_y):
            row[:] = 0
            for offset, weight in enumerate(weights_y):
                source = min(max(j + offset - len(weights_y) // 2, 0), size_y - 1)
                _add_scaled(row[radius_z : radius_z + size_z], plane[source], weight)
            row[:radius_z] = row[radius_z]
            row[radius_z + size_z :] = row[radius_z + size_z - 1]
            for offset, weight in enumerate(weights_z):
                _add_scaled(result[i, j], row[offset : offset + size_z], weight)
    return result


@compile_kernel
def _add_scaled(target: np.ndarray, source: np.ndarray, weight: np.float32) -> None:
    for index in range(len(target)):
        target[index] += weight * source[index]
