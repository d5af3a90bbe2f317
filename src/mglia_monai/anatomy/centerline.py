"""The centerline of a vessel mask."""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree
from skimage.morphology import skeletonize

from mglia_monai.geometry.boxes import find_bounding_box
from mglia_monai.geometry.volume import Volume

_SATURATION_RADIUS_MM = 1.5
_NEIGHBOR_DISTANCE_VOXELS = 1.8  # Includes all 26 neighbors.


class Centerline(NamedTuple):
    """The voxels of a vessel mask's skeleton, in no particular order.

    Attributes:
        points_mm: positions, (N, 3).
        radii_mm: the distance to the nearest voxel center outside the mask, (N,).
        neighbor_counts: 1 at the end of a vessel, 2 along it, and more at a bifurcation, (N,).
    """

    points_mm: np.ndarray
    radii_mm: np.ndarray
    neighbor_counts: np.ndarray

    @classmethod
    def from_mask(cls, vessels: Volume) -> Centerline:
        """Skeletonize the boolean volume `vessels`, which may be empty."""
        box = find_bounding_box(vessels.voxels)
        if box is None:
            return cls(np.zeros((0, 3)), np.zeros(0), np.zeros(0, int))
        grid = vessels.grid.crop(box)
        mask = np.ascontiguousarray(np.pad(vessels.voxels[box], 1))
        # Vessels fill under 1% of the box, so a k-d tree of the wall is much faster than a distance transform.
        neighbors = np.flatnonzero(mask)[:, None] + np.concatenate([mask.strides, np.negative(mask.strides)])
        wall_indices = np.stack(np.unravel_index(np.unique(neighbors[~mask.ravel()[neighbors]]), mask.shape), axis=1)
        indices = np.argwhere(skeletonize(mask))
        points_mm = grid.voxel_to_world(indices - 1)
        radii_mm, _ = KDTree(grid.voxel_to_world(wall_indices - 1)).query(points_mm)
        neighbor_counts = KDTree(indices).query_ball_point(indices, _NEIGHBOR_DISTANCE_VOXELS, return_length=True) - 1
        return cls(points_mm, radii_mm, neighbor_counts)

    @property
    def site_weights(self) -> np.ndarray:
        """Relative probabilities of an aneurysm at each point, (N,). Most arise on the few large arteries."""
        return np.minimum(self.radii_mm, _SATURATION_RADIUS_MM) ** 4
