"""Axis-aligned boxes of voxels, represented as tuples of slices."""

import numpy as np
from numpy.typing import ArrayLike

type Box = tuple[slice, ...]


def make_box(start: ArrayLike, stop: ArrayLike) -> Box:
    """Return the box from the voxel indices `start` (inclusive) to `stop` (exclusive)."""
    return tuple(slice(int(low), int(high)) for low, high in zip(np.asarray(start), np.asarray(stop), strict=True))


def get_box_bounds(box: Box) -> np.ndarray:
    """Return the `start` and `stop` of `make_box` as the rows of a (2, 3) array."""
    return np.array([(axis_slice.start, axis_slice.stop) for axis_slice in box]).T


def format_box(box: Box) -> str:
    """Serialize `box` in NumPy's slice notation.

    >>> format_box(make_box((0, 2, 4), (1, 3, 5)))
    '0:1,2:3,4:5'
    """
    return ",".join(f"{axis_slice.start}:{axis_slice.stop}" for axis_slice in box)


def parse_box(text: str) -> Box:
    """Invert `format_box`."""
    return tuple(slice(*map(int, bounds.split(":"))) for bounds in text.split(","))


def find_occupied_planes(values: np.ndarray, threshold: float = 0) -> list[np.ndarray]:
    """Find the planes that contain a value above `threshold`, in one pass in memory order.

    Args:
        values: array of shape (X, Y, Z).
        threshold: exclusive lower bound.

    Returns:
        For each axis, the sorted indices of those planes.
    """
    memory_order = np.argsort(-np.abs(values.strides))
    planes = values.transpose(memory_order)
    is_plane_occupied = np.zeros(len(planes), bool)
    projection = np.zeros(planes.shape[1:], bool)
    for index, plane in enumerate(planes):
        if (foreground := plane > threshold).any():
            is_plane_occupied[index] = True
            projection |= foreground
    occupancy = (is_plane_occupied, projection.any(1), projection.any(0))
    return [np.flatnonzero(occupancy[axis]) for axis in np.argsort(memory_order)]


def find_bounding_box(mask: np.ndarray) -> Box | None:
    """Return the bounding box of the positive voxels of the (X, Y, Z) `mask`, or None if there are none."""
    occupied_planes = find_occupied_planes(mask)
    if len(occupied_planes[0]) == 0:
        return None
    return make_box([indices[0] for indices in occupied_planes], [indices[-1] + 1 for indices in occupied_planes])
