"""Voxel grids: a shape and an affine, without voxel data."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from nibabel.affines import apply_affine, from_matvec, voxel_sizes
from numpy.typing import ArrayLike

from mglia_monai.geometry.boxes import Box, make_box

FLIP_AXES = ((), (2, 3, 4), (2,), (3, 4), (3,), (2, 4), (4,), (2, 3))
"""The eight combinations of spatial axes along which a (B, C, X, Y, Z) batch can be flipped."""

LPS_TO_RAS = np.diag([-1.0, -1, 1, 1])
"""The affine between DICOM's and NIfTI's patient frames. It is its own inverse."""

NEGLIGIBLE_VOXELS = 1e-3
"""A distance, in voxels, that is attributed to rounding."""

_UNIT_CUBE_CORNERS = np.array(list(itertools.product((0, 1), repeat=3)))


@dataclass(frozen=True, eq=False)
class Grid:
    """A regular 3D grid.

    Attributes:
        shape: the voxel counts (X, Y, Z).
        affine: (4, 4) matrix from voxel coordinates to millimeters.
    """

    shape: tuple[int, ...]
    affine: np.ndarray

    @classmethod
    def from_center(cls, center_mm: ArrayLike, shape: Sequence[int], steps_mm: np.ndarray) -> Grid:
        """Create a grid around a point.

        Args:
            center_mm: (3,) position of the grid's center.
            shape: the voxel counts (X, Y, Z).
            steps_mm: (3, 3) matrix whose columns are the displacements between adjacent voxels along each axis.
        """
        origin_mm = np.asarray(center_mm) - steps_mm @ ((np.asarray(shape) - 1) / 2)
        return cls(tuple(int(size) for size in shape), make_affine(steps_mm, origin_mm))

    @property
    def spacing_mm(self) -> np.ndarray:
        """The distance between adjacent voxels along each axis, (3,)."""
        return voxel_sizes(self.affine)

    @property
    def extent_mm(self) -> np.ndarray:
        """The distance between the outer faces along each axis, (3,)."""
        return self.spacing_mm * self.shape

    @property
    def voxel_volume_mm3(self) -> float:
        """The volume of one voxel."""
        return float(abs(np.linalg.det(self.affine[:3, :3])))

    @property
    def corners_mm(self) -> np.ndarray:
        """The centers of the eight corner voxels, (8, 3)."""
        return self.voxel_to_world(_UNIT_CUBE_CORNERS * (np.array(self.shape) - 1))

    def world_to_voxel(self, points_mm: ArrayLike) -> np.ndarray:
        """Return the continuous voxel coordinates, (..., 3), of `points_mm`, (..., 3)."""
        return apply_affine(np.linalg.inv(self.affine), points_mm)

    def voxel_to_world(self, coordinates: ArrayLike) -> np.ndarray:
        """Return the positions in millimeters, (..., 3), of voxel `coordinates`, (..., 3)."""
        return apply_affine(self.affine, coordinates)

    def contains_points(self, points_mm: ArrayLike, margin_voxels: ArrayLike = -0.5) -> np.ndarray:
        """Return whether each of `points_mm`, (..., 3), is at least `margin_voxels` inside the outermost voxel centers.

        The default margin puts the boundary on the outer faces of the outermost voxels.
        """
        coordinates = self.world_to_voxel(points_mm)
        margin = np.asarray(margin_voxels)
        return ((coordinates >= margin) & (coordinates <= np.array(self.shape) - 1 - margin)).all(-1)

    def crop(self, box: Box) -> Grid:
        """Return the grid of the voxels in `box`, which may have steps and may extend beyond this grid."""
        index_ranges = [range(axis_slice.start, axis_slice.stop, axis_slice.step or 1) for axis_slice in box]
        steps = [indices.step for indices in index_ranges]
        starts = [indices.start for indices in index_ranges]
        return Grid(tuple(map(len, index_ranges)), self.affine @ make_affine(np.diag(steps), starts))

    def resize(self, shape: Sequence[int] | np.ndarray) -> Grid:
        """Return the grid of `shape` voxels that has the same outer faces."""
        scale = np.divide(self.shape, shape)
        return Grid(tuple(int(size) for size in shape), self.affine @ make_affine(np.diag(scale), (scale - 1) / 2))

    def make_isotropic(self, spacing_mm: float, multiple: int) -> Grid:
        """Return the smallest concentric, isotropic grid along the frame's axes that covers this grid.

        Args:
            spacing_mm: the spacing of the result.
            multiple: each size in the result's shape is a multiple of this.
        """
        low_mm = self.corners_mm.min(0)
        high_mm = self.corners_mm.max(0)
        block_counts = np.ceil(((high_mm - low_mm) / spacing_mm + 1) / multiple - NEGLIGIBLE_VOXELS).astype(int)
        return Grid.from_center((low_mm + high_mm) / 2, block_counts * multiple, np.eye(3) * spacing_mm)

    def find_covering_box(self, other: Grid) -> Box:
        """Return the box of this grid's voxels that interpolation at the voxels of `other` reads. It is never empty."""
        corners = self.world_to_voxel(other.corners_mm)
        max_index = np.array(self.shape) - 1
        return make_box(np.floor(corners.min(0)).clip(0, max_index), np.ceil(corners.max(0)).clip(0, max_index) + 1)

    def compute_theta(self, other: Grid) -> np.ndarray:
        """Return the (3, 4) `theta` with which `torch.nn.functional.affine_grid` samples this grid from `other`."""
        theta = _make_normalizing_affine(other) @ np.linalg.inv(other.affine) @ self.affine
        theta = theta @ np.linalg.inv(_make_normalizing_affine(self))
        return theta[np.ix_([2, 1, 0], [2, 1, 0, 3])]

    def is_coincident(self, other: Grid, tolerance_voxels: float = 0.05) -> bool:
        """Return whether the shapes are equal and each voxel's positions agree within `tolerance_voxels`."""
        max_offset_mm = np.abs(self.corners_mm - other.corners_mm).max()
        return self.shape == other.shape and bool(max_offset_mm <= tolerance_voxels * self.spacing_mm.min())


def make_affine(matrix: ArrayLike, offset: ArrayLike) -> np.ndarray:
    """Return the (4, 4) float affine of a (3, 3) `matrix` and a (3,) `offset`."""
    # `from_matvec` takes the dtype of `matrix`, so an integer matrix would truncate `offset`.
    return from_matvec(np.asarray(matrix, float), offset)


def _make_normalizing_affine(grid: Grid) -> np.ndarray:
    """Return the affine from voxel coordinates to coordinates that span -1 to 1 between the outer faces."""
    shape = np.array(grid.shape)
    return make_affine(np.diag(2 / shape), 1 / shape - 1)
