"""The 95th-percentile Hausdorff distance."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree

from mglia_monai.geometry.grid import Grid
from mglia_monai.geometry.lesions import Lesion

_PERCENTILE = 95


def compute_hd95_mm(
    first: Sequence[Lesion], second: Sequence[Lesion], assumed_spacing_mm: float | None = None
) -> float:
    """Return the larger of the two directed 95th percentiles of the distances between surface voxels.

    Args:
        first: at least one lesion.
        second: at least one lesion, on the same grid.
        assumed_spacing_mm: an isotropic spacing that replaces the grid's.
    """
    first_points_mm = _collect_surface_points(first, assumed_spacing_mm)
    second_points_mm = _collect_surface_points(second, assumed_spacing_mm)
    forward_mm = np.percentile(KDTree(second_points_mm).query(first_points_mm)[0], _PERCENTILE)
    backward_mm = np.percentile(KDTree(first_points_mm).query(second_points_mm)[0], _PERCENTILE)
    return float(max(forward_mm, backward_mm))


def _collect_surface_points(lesions: Sequence[Lesion], assumed_spacing_mm: float | None) -> np.ndarray:
    if assumed_spacing_mm is not None:
        grid = Grid(lesions[0].grid.shape, np.diag([assumed_spacing_mm] * 3 + [1]))
        lesions = [Lesion(lesion.indices, grid) for lesion in lesions]
    return np.concatenate([lesion.surface_mm for lesion in lesions])
