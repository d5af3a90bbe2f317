"""Window planning: which regions of a scan the network runs on."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from mglia_monai.anatomy.attenuation import DOWNSAMPLED_AIR_THRESHOLD_HU
from mglia_monai.anatomy.cranium import Cranium
from mglia_monai.geometry.boxes import Box, find_bounding_box, get_box_bounds, make_box
from mglia_monai.geometry.grid import Grid
from mglia_monai.geometry.resampling import resample
from mglia_monai.geometry.volume import Volume

_MIN_CRANIAL_FRACTION = 0.25


class Window(NamedTuple):
    """Voxel ranges of the inference grid: the network's input is `box`, and its output is used in `valid_box`."""

    box: Box
    valid_box: Box

    @classmethod
    def from_blocks(cls, start: np.ndarray, stop: np.ndarray, block_size: int, margin: int) -> Window:
        """Return the window that is valid from block `start` up to block `stop`, with `margin` voxels around that."""
        return cls(
            make_box(start * block_size - margin, stop * block_size + margin),
            make_box(start * block_size, stop * block_size),
        )

    @property
    def valid_output_box(self) -> Box:
        """The valid region, relative to the network's output."""
        return make_box(*get_box_bounds(self.valid_box) - get_box_bounds(self.box)[0])


class Planner(Protocol):
    """Plans the sliding windows of a scan in the scan frame."""

    def __call__(self, scan: Volume) -> tuple[Grid, list[Window]]:
        """Return the inference grid and the windows on it."""
        ...


@dataclass(frozen=True)
class WindowPlanner:
    """Tiles an isotropic grid centered on the scan, and shrinks each tile to the region that can contain an aneurysm.

    That region is the cranium with the skull base if the scan contains a complete cranial cavity, and otherwise
    everything except air.

    Args:
        spacing_mm: the spacing that the network was trained at.
        core: the maximum size of a window's valid region, in voxels.
        halo: the margin around the valid region, in voxels.
        multiple: valid regions start and end at multiples of this, so that pooling groups the same voxels in all.
        shrink: False keeps every window at its full size, for networks whose output depends on the window size.
        exhaustive: include air, face, neck and chest.

    Raises:
        ValueError: if `core` or `2 * halo` is not a multiple of `multiple`.
    """

    spacing_mm: float = 0.5
    core: int = 128
    halo: int = 8
    multiple: int = 8
    shrink: bool = True
    exhaustive: bool = False

    def __post_init__(self) -> None:
        if self.core <= 0 or self.core % self.multiple:
            raise ValueError(f"`core` must be a positive multiple of {self.multiple}; got {self.core}")
        if self.halo < 0 or 2 * self.halo % self.multiple:
            raise ValueError(f"Twice `halo` must be a non-negative multiple of {self.multiple}; got {self.halo}")

    def __call__(self, scan: Volume) -> tuple[Grid, list[Window]]:
        grid = scan.grid.make_isotropic(self.spacing_mm, self.multiple)
        block_grid = grid.resize([length // self.multiple for length in grid.shape])
        tile_size = self.core // self.multiple
        tile_starts = [_compute_tile_starts(block_count, tile_size) for block_count in block_grid.shape]
        windows = []
        for start, stop in iterate_tiles(self._select_blocks(scan, block_grid), tile_starts):
            window = Window.from_blocks(start, stop, self.multiple, self.halo)
            if not self.shrink:
                tile_start = start - (start - [axis_starts.start for axis_starts in tile_starts]) % tile_size
                full_window = Window.from_blocks(tile_start, tile_start + tile_size, self.multiple, self.halo)
                window = Window(full_window.box, window.valid_box)
            windows.append(window)
        return grid, sort_largest_first(windows)

    def _select_blocks(self, scan: Volume, block_grid: Grid) -> np.ndarray:
        if self.exhaustive:
            return np.ones(block_grid.shape, bool)
        if (cranium := Cranium.from_scan(scan)) is not None and cranium.is_complete:
            # Air within the region is included, because arteries can run through it.
            return resample(cranium.include_skull_base(), block_grid).numpy() > _MIN_CRANIAL_FRACTION
        return resample(scan.downsampled, block_grid).numpy() > DOWNSAMPLED_AIR_THRESHOLD_HU


def sort_largest_first(windows: list[Window]) -> list[Window]:
    """Return `windows` by descending volume, so that the runtime allocates its buffers once."""
    return sorted(windows, key=lambda window: -math.prod(axis.stop - axis.start for axis in window.box))


def iterate_tiles(is_selected: np.ndarray, tile_starts: Sequence[range]) -> Iterator[np.ndarray]:
    """Yield the bounds (2, 3) of the selected blocks in each tile that has any.

    Args:
        is_selected: a boolean array with one element for each block.
        tile_starts: for each axis, the index of each tile's first block, which may be negative.
    """
    for corner in itertools.product(*tile_starts):
        start = np.maximum(corner, 0)
        stop = np.add(corner, [axis_starts.step for axis_starts in tile_starts])
        if (box := find_bounding_box(is_selected[make_box(start, stop)])) is not None:
            yield start + get_box_bounds(box)


def _compute_tile_starts(block_count: int, tile_size: int) -> range:
    """Center one tile on the scan, which keeps tile boundaries away from the center of the head."""
    return range(-((tile_size - block_count) // 2 % tile_size), block_count, tile_size)
