"""Lesions: the 26-connected components of a mask, stored as voxel indices because they are sparse in a scan."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage

from mglia_monai.geometry.boxes import find_occupied_planes, make_box
from mglia_monai.geometry.diameter import compute_diameter, compute_surface_vertices
from mglia_monai.geometry.grid import Grid
from mglia_monai.geometry.volume import Volume

# Smoothing costs memory in proportion to the bounding box, and changes a diameter by less than one voxel.
_MAX_SMOOTHED_BOX_VOXELS = 128**3
_PROTRUSION_MARGIN_VOXELS = 0.6  # For both ends together.


@dataclass(frozen=True, eq=False)
class Lesion:
    """One connected component.

    Attributes:
        indices: (N, 3) integer voxel indices.
        grid: the grid that `indices` refer to.
    """

    indices: np.ndarray
    grid: Grid

    @property
    def array_index(self) -> tuple[np.ndarray, ...]:
        """The NumPy index that selects the lesion's voxels from an array on `grid`."""
        return tuple(self.indices.T)

    @property
    def center_mm(self) -> np.ndarray:
        """The centroid, (3,)."""
        return self.grid.voxel_to_world(self.indices.mean(0))

    @property
    def volume_mm3(self) -> float:
        """The total volume of the voxels."""
        return len(self.indices) * self.grid.voxel_volume_mm3

    @cached_property
    def surface_mm(self) -> np.ndarray:
        """The centers of the voxels that share a face with the background, (M, 3)."""
        mask = self.to_mask()
        return mask.grid.voxel_to_world(np.argwhere(mask.voxels & ~ndimage.binary_erosion(mask.voxels)))

    @cached_property
    def max_diameter_mm(self) -> float:
        """The largest distance between two vertices of the mask's smoothed surface mesh.

        Findings, candidates and evaluation all use this definition, which needs no image. It is at least the diameter
        of the sphere of equal volume, and it includes the thin protrusions that smoothing removes.
        """
        center_distance_mm = compute_diameter(self.surface_mm)
        mesh_diameter_mm = center_distance_mm
        if np.prod(np.ptp(self.indices, axis=0) + 1) <= _MAX_SMOOTHED_BOX_VOXELS:
            mesh_diameter_mm = compute_diameter(self.grid.voxel_to_world(compute_surface_vertices(self.indices)))
        if (protrusion_mm := center_distance_mm - mesh_diameter_mm) > 0:
            # The surface passes beyond the protruding voxels' centers. The ramp keeps the result continuous.
            max_margin_mm = _PROTRUSION_MARGIN_VOXELS * np.cbrt(self.grid.voxel_volume_mm3)
            mesh_diameter_mm = center_distance_mm + min(2 * protrusion_mm, max_margin_mm)
        elif -protrusion_mm > self.grid.spacing_mm.min():  # The mesh of a sparse mask can extend beyond its voxels.
            corners_mm = self.surface_mm[:, None] + Grid((2, 2, 2), self.grid.affine).corners_mm
            mesh_diameter_mm = min(mesh_diameter_mm, compute_diameter(corners_mm.reshape(-1, 3)))
        return float(max(mesh_diameter_mm, np.cbrt(6 * self.volume_mm3 / np.pi)))

    @property
    def touches_edge(self) -> bool:
        """Whether any voxel lies in an outermost plane of `grid`."""
        return bool(self.indices.min() == 0 or (self.indices == np.array(self.grid.shape) - 1).any())

    def split_components(self, is_selected: np.ndarray) -> list[Lesion]:
        """Return the connected components of the voxels that the (N,) boolean `is_selected` marks; at least one."""
        subset = Lesion(self.indices[is_selected], self.grid)
        offset = subset.indices.min(0) - 1
        return [Lesion(component.indices + offset, self.grid) for component in find_lesions(subset.to_mask())]

    def to_mask(self) -> Volume:
        """Return the lesion as a boolean volume: its bounding box, padded by one voxel."""
        start = self.indices.min(0) - 1
        grid = self.grid.crop(make_box(start, self.indices.max(0) + 2))
        voxels = np.zeros(grid.shape, bool)
        voxels[tuple((self.indices - start).T)] = True
        return Volume(voxels, grid.affine)


def find_lesions(mask: Volume, closing_size: int = 1, threshold: float = 0) -> list[Lesion]:
    """Find the 26-connected components of the voxels above `threshold`.

    Args:
        mask: a binary mask or a probability map.
        closing_size: the edge length, in voxels, of the cube with which the foreground is closed first.
        threshold: exclusive lower bound of the foreground.

    Returns:
        The components on `mask.grid`, in C order of their first voxels.
    """
    occupied_planes = find_occupied_planes(mask.voxels, threshold)
    if len(occupied_planes[0]) == 0:
        return []
    # Labeling visits every voxel, so each run of empty planes is shortened to the gap that keeps components apart.
    selected_planes = [
        np.unique(np.add.outer(planes, range(closing_size + 1)).clip(max=planes[-1])) for planes in occupied_planes
    ]
    foreground = mask.voxels[np.ix_(*selected_planes)] > threshold
    if closing_size > 1:
        closed = ndimage.grey_closing(np.pad(foreground, closing_size), closing_size)
        foreground = closed[(slice(closing_size, -closing_size),) * 3]
    labels, _ = ndimage.label(foreground, np.ones((3, 3, 3)))
    lesions = []
    for component in ndimage.value_indices(labels, ignore_value=0).values():
        indices = [planes[axis_indices] for planes, axis_indices in zip(selected_planes, component, strict=True)]
        lesions.append(Lesion(np.stack(indices, axis=1), mask.grid))
    return lesions


def rasterize_lesions(lesions: Iterable[Lesion], voxels: np.ndarray) -> None:
    """Set the voxels of `lesions` to 1 in `voxels`, an array on their grid."""
    for lesion in lesions:
        voxels[lesion.array_index] = 1
