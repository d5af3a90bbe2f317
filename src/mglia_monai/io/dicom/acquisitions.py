"""Separation of the acquisitions within one series, so that their slices are never interleaved."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from mglia_monai.io.dicom.headers import Acquisition, Slice

POSITION_TOLERANCE_MM = 0.01
"""Slices whose positions differ by no more than this are at one position."""

MAX_ACQUISITIONS = 4
"""A series with more overlapping acquisitions is a time series."""

# A sequential scan has one acquisition for each table position, and its slabs may overlap by this fraction.
_MAX_SLAB_OVERLAP = 0.25
_MIN_SLAB_POSITIONS = 3

_MIN_INTERLEAVED_SLICES = 8
_MIN_INTERLEAVED_FRACTION = 0.25


def separate_acquisitions(slices: list[Slice], normal: np.ndarray) -> list[list[Slice]]:
    """Return the slices of each pass over the anatomy. Most series have one.

    Acquisitions that adjoin are slabs of one pass; where they overlap slightly, only the earlier one's slices are kept.

    Args:
        slices: parallel slices of one series.
        normal: their unit normal in LPS, (3,).
    """
    passes = [slices]
    for attribute in Acquisition._fields:
        passes = [part for images in passes for part in _separate_by_attribute(images, attribute, normal)]
    return passes


def has_interleaved_numbering(slices: Sequence[Slice]) -> bool:
    """Return whether `slices`, sorted by position, alternate between several consecutively numbered sequences.

    This detects acquisitions that no attribute distinguishes. Shuffled numbers have no constant lag, and do not count.
    """
    numbers = np.array([(image.instance_number or 0) + image.frame for image in slices], float)
    min_count = max(_MIN_INTERLEAVED_SLICES, _MIN_INTERLEAVED_FRACTION * len(slices))
    lags = range(2, MAX_ACQUISITIONS + 1)
    return any(np.count_nonzero(np.abs(numbers[lag:] - numbers[:-lag]) == 1) >= min_count for lag in lags)


def _separate_by_attribute(slices: list[Slice], attribute: str, normal: np.ndarray) -> list[list[Slice]]:
    groups = defaultdict(list)
    for image in slices:
        groups[getattr(image.acquisition, attribute)].append(image)
    # In a helical scan the time advances from slice to slice, so only a few distinct values name acquisitions.
    if len(groups) == 1 or (attribute == "time" and len(groups) > MAX_ACQUISITIONS):
        return [slices]
    slabs = [group for group in groups.values() if _count_positions(group, normal) >= _MIN_SLAB_POSITIONS]
    slabs.sort(key=_get_acquisition_order)
    passes: list[list[Slice]] = []
    for slab in slabs:
        remainder = _trim_overlap(slab, passes[-1], normal) if passes else None
        if remainder is None:
            passes.append(list(slab))
        else:
            passes[-1] += remainder
    if len(passes) > 1:
        return passes
    # Groups that are too small to be slabs belong to the only pass.
    small_groups = [group for group in groups.values() if not any(group is slab for slab in slabs)]
    return [[image for group in (*passes, *small_groups) for image in group]]


def _get_acquisition_order(slab: list[Slice]) -> tuple[int, int, str, int, str]:
    return min(
        (
            image.acquisition.temporal_position or 0,
            image.acquisition.number or 0,
            image.acquisition.time,
            image.instance_number or 0,
            image.path,
        )
        for image in slab
    )


def _trim_overlap(slab: list[Slice], previous: list[Slice], normal: np.ndarray) -> list[Slice] | None:
    """Return the slices of `slab` outside the range of `previous`, or None if the two cover the same anatomy."""
    positions_mm = _compute_positions(slab, normal)
    previous_mm = _compute_positions(previous, normal)
    overlap_mm = min(positions_mm.max(), previous_mm.max()) - max(positions_mm.min(), previous_mm.min())
    if overlap_mm > _MAX_SLAB_OVERLAP * min(np.ptp(positions_mm), np.ptp(previous_mm)):
        return None
    distances_mm = np.maximum(previous_mm.min() - positions_mm, positions_mm - previous_mm.max())
    return [image for image, distance_mm in zip(slab, distances_mm, strict=True) if distance_mm > POSITION_TOLERANCE_MM]


def _compute_positions(slices: list[Slice], normal: np.ndarray) -> np.ndarray:
    return np.array([image.position_mm for image in slices]) @ normal


def _count_positions(slices: list[Slice], normal: np.ndarray) -> int:
    return 1 + int(np.count_nonzero(np.diff(np.sort(_compute_positions(slices, normal))) > POSITION_TOLERANCE_MM))
