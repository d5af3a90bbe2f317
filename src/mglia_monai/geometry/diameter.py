"""The maximum diameter of a binary mask, measured on the vertices of its smoothed surface mesh."""

import numpy as np
from scipy.spatial import ConvexHull
from scipy.spatial.distance import pdist

# The Gaussian's sigma, as the geometric mean over its principal axes. The terraces of a voxelized sphere widen with the
# square root of its radius, and so does the sigma that removes them.
_MIN_SIGMA_VOXELS = 1.2
_SIGMA_PER_ROOT_RADIUS = 0.8
_PADDING_SIGMAS = 2  # On both sides, so that periodic images are 4 sigmas apart.
_MAX_BRUTE_FORCE_POINT_COUNT = 200
_MAX_EXACT_POINT_COUNT = 3000


def compute_diameter(points: np.ndarray) -> float:
    """Return the largest distance between (N, 3) `points`, or 0 for fewer than two.

    It is exact up to `_MAX_EXACT_POINT_COUNT` points on the convex hull, and within 0.2% above that.
    """
    if len(points) > _MAX_BRUTE_FORCE_POINT_COUNT:
        points = points[ConvexHull(points, qhull_options="QJ").vertices]  # QJ admits coplanar points.
    if len(points) > _MAX_EXACT_POINT_COUNT:  # `pdist` takes quadratic memory.
        projections = (points @ direction for direction in _make_directions(_MAX_EXACT_POINT_COUNT // 2))
        points = points[np.unique([(values.argmin(), values.argmax()) for values in projections])]
    return float(pdist(points).max(initial=0))


def compute_surface_vertices(indices: np.ndarray) -> np.ndarray:
    """Compute the marching-cubes vertices of a smoothed mask, at the level that preserves its voxel count.

    The staircase surface of a raw mask overestimates the diameter by most of a voxel, and isotropic smoothing shortens
    elongated shapes. The Gaussian's covariance is therefore proportional to the mask's own, for which every level
    set of an ellipsoid is a similar ellipsoid.

    Args:
        indices: (N, 3) voxel indices of the mask.

    Returns:
        (M, 3) continuous voxel coordinates, relative to `indices.min(0)`.
    """
    covariance = np.cov(indices.T, bias=True) + np.eye(3) / 12  # 1/12 is the variance within one voxel.
    radius_voxels = np.cbrt(3 * len(indices) / (4 * np.pi))
    sigma_voxels = max(_MIN_SIGMA_VOXELS, _SIGMA_PER_ROOT_RADIUS * np.sqrt(radius_voxels))
    covariance *= sigma_voxels**2 / np.cbrt(np.linalg.det(covariance))
    padding = np.ceil(_PADDING_SIGMAS * np.sqrt(covariance.diagonal()).round(6)).astype(int) + 1
    # An odd size has no Nyquist frequency, whose arbitrary sign would make the result depend on the storage order.
    shape = (np.ptp(indices, axis=0) + 1 + 2 * padding) | 1
    mask = np.zeros(shape)
    mask[tuple((indices - indices.min(0) + padding).T)] = 1
    field = _smooth_periodically(mask, covariance)
    field -= find_volume_preserving_level(field, len(indices))

    vertices = []
    for axis, step in enumerate(np.eye(3, dtype=int)):
        edge_starts = np.argwhere(np.diff(field > 0, axis=axis))
        start_values = field[tuple(edge_starts.T)]
        end_values = field[tuple((edge_starts + step).T)]
        vertices.append(edge_starts + np.outer(start_values / (start_values - end_values), step))
    return np.concatenate(vertices) - padding


def find_volume_preserving_level(field: np.ndarray, voxel_count: int) -> float:
    """Return the level that `voxel_count` values of `field` exceed. `voxel_count` is from 1 to `field.size - 1`."""
    ranks = [-voxel_count - 1, -voxel_count]
    return np.partition(field, ranks, axis=None)[ranks].mean()


def _make_directions(count: int) -> np.ndarray:
    """Return `count` unit vectors, (count, 3), evenly spread over a hemisphere on a Fibonacci spiral."""
    heights = (np.arange(count) + 0.5) / count
    angles = np.pi * (1 + np.sqrt(5)) * np.arange(count)
    radii = np.sqrt(1 - heights**2)
    return np.stack([radii * np.cos(angles), radii * np.sin(angles), heights], axis=1)


def _smooth_periodically(values: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Convolve (X, Y, Z) `values` with a Gaussian of the (3, 3) `covariance`, in square voxels."""
    frequencies = np.ix_(*map(np.fft.fftfreq, values.shape[:2]), np.fft.rfftfreq(values.shape[2]))
    exponent = sum(covariance[row, column] * frequencies[row] * frequencies[column] for row, column in np.ndindex(3, 3))
    return np.fft.irfftn(np.fft.rfftn(values) * np.exp(-2 * np.pi**2 * exponent), values.shape, axes=(0, 1, 2))
