"""Candidate refinement: full-resolution inference with test-time augmentation where coarse detection responds."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from mglia_monai.geometry.boxes import Box, find_bounding_box, get_box_bounds, make_box
from mglia_monai.geometry.grid import FLIP_AXES, Grid
from mglia_monai.inferers.planner import Window, iterate_tiles, sort_largest_first

BLOCK_SIZE = 8
"""The size, in voxels along each axis, of the blocks that coarse detection selects."""

_MAX_TILE_SIZE_BLOCKS = 10
_ROI_MARGIN_VOXELS = 3
_AUGMENTATION_MARGIN_VOXELS = 8
_FULL_CONNECTIVITY = np.ones((3, 3, 3))


@dataclass(frozen=True)
class CandidateRefinement:
    """Coarse detection stops at a coarse decoder level, and the complete network runs only where that level responds.

    Args:
        level: the decoder level of coarse detection; 0 is the finest. Training must have supervised it.
        floor: the candidate threshold: the probability above which a block is refined and a voxel is augmented.
        mirrors: the number of test-time augmentations to average, the identity included. The others are flipped.
        zoom: the scale factor of the others. The network must have been trained with that much scaling.
        turn_degrees: their rotation, each about another axis. The network must have been trained with that too.

    Raises:
        ValueError: if an argument is out of range.
    """

    level: int = 2
    floor: float = 0.15
    mirrors: int = 4
    zoom: float = 1.0
    turn_degrees: float = 0.0

    def __post_init__(self) -> None:
        if self.level < 0:
            raise ValueError(f"`level` must not be negative; got {self.level}")
        if not 0 < self.floor < 1:
            raise ValueError(f"`floor` must be between 0 and 1; got {self.floor}")
        if not 1 <= self.mirrors <= len(FLIP_AXES):
            raise ValueError(f"`mirrors` must be from 1 to {len(FLIP_AXES)}; got {self.mirrors}")
        if not 1 <= self.zoom <= 2:
            raise ValueError(f"`zoom` must be from 1 to 2; got {self.zoom}")

    def find_candidate_roi(self, probability: np.ndarray) -> Box | None:
        """Return the box to augment: that of the voxels with `probability > floor`, padded by `_ROI_MARGIN_VOXELS`.

        Args:
            probability: (X, Y, Z), for a window's valid region.

        Returns:
            None if there is no such voxel, or no test-time augmentation.
        """
        if self.mirrors == 1 or (box := find_bounding_box(probability > self.floor)) is None:
            return None
        start, stop = get_box_bounds(box)
        # Augmented grids have even sizes too, so one that is only flipped needs no interpolation.
        start = (start - _ROI_MARGIN_VOXELS) // 2 * 2
        stop = (stop + _ROI_MARGIN_VOXELS + 1) // 2 * 2
        return make_box(np.maximum(start, 0), np.minimum(stop, probability.shape))

    def iterate_augmented_grids(self, roi: Grid) -> Iterator[Grid]:
        """Yield the flipped, rotated and scaled grids, each of which covers `roi` with a margin."""
        size = np.multiply(roi.shape, self.zoom)
        for index, flipped_axes in enumerate(FLIP_AXES[1 : self.mirrors]):
            rotation = Rotation.from_euler("xyz"[index % 3], self.turn_degrees, degrees=True).as_matrix()
            axes = rotation * [-1 if axis in flipped_axes else 1 for axis in (2, 3, 4)]
            min_size = np.maximum(size @ np.abs(axes), size + 2 * _AUGMENTATION_MARGIN_VOXELS)
            shape = BLOCK_SIZE * np.ceil(min_size / BLOCK_SIZE).astype(int)
            yield Grid.from_center(roi.corners_mm.mean(0), shape, roi.affine[:3, :3] @ axes / self.zoom)


def plan_candidate_windows(is_detected: np.ndarray) -> list[Window]:
    """Return windows for each connected component of the blocks in `is_detected`, dilated by one block."""
    components, _ = ndimage.label(is_detected, _FULL_CONNECTIVITY)
    windows = []
    for label, box in enumerate(ndimage.find_objects(components), 1):
        offset, stop = np.maximum(get_box_bounds(box) + [[-1], [1]], 0)
        is_selected = ndimage.binary_dilation(components[make_box(offset, stop)] == label, _FULL_CONNECTIVITY)
        windows += _tile_blocks(is_selected, offset, margin=BLOCK_SIZE // 2)
    return sort_largest_first(windows)


def plan_vessel_windows(is_detected: np.ndarray) -> list[Window]:
    """Return disjoint windows that cover the blocks in `is_detected`."""
    return sort_largest_first(_tile_blocks(is_detected, np.zeros(3, int), margin=BLOCK_SIZE))


def _tile_blocks(is_selected: np.ndarray, offset: np.ndarray, margin: int) -> list[Window]:
    tile_starts = [range(0, block_count, _MAX_TILE_SIZE_BLOCKS) for block_count in is_selected.shape]
    return [
        Window.from_blocks(offset + start, offset + stop, BLOCK_SIZE, margin)
        for start, stop in iterate_tiles(is_selected, tile_starts)
    ]
