"""Assembly of a slice stack into a volume. Only a tilted or unevenly spaced stack is resampled."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mglia_monai.anatomy.attenuation import AIR_HU
from mglia_monai.geometry.boxes import make_box
from mglia_monai.geometry.grid import Grid
from mglia_monai.geometry.resampling import resample
from mglia_monai.geometry.volume import Volume
from mglia_monai.io.dicom.acquisitions import POSITION_TOLERANCE_MM, has_interleaved_numbering
from mglia_monai.io.dicom.descriptions import Keyword, classify_description
from mglia_monai.io.dicom.headers import Slice
from mglia_monai.io.dicom.pixels import SliceReader, require_slice_size_limit
from mglia_monai.io.dicom.series import Series
from mglia_monai.io.dicom.stacks import SliceStack
from mglia_monai.io.scan import Scan, ScanDiagnostics, describe_thick_slices, require_extent_limit, require_size_limit
from mglia_monai.utils.errors import InputError

MAX_GAP_MM = 50.0
"""The limit on the distance between consecutive slices, along the normal and across it."""
MAX_RESAMPLING_FACTOR = 8
"""The limit on the voxels of a resampled stack, as a multiple of its pixels."""

_RESAMPLING_EXEMPT_VOXELS = 2**27

# Headers round positions and directions, so an even, untilted stack is only approximately so.
_EVEN_TOLERANCE_SLICES = 0.15
_UNTILTED_TOLERANCE_PIXELS = 0.25
_MULTIPLE_TOLERANCE_SLICES = 0.2

_FINE_SPACING_PERCENTILE = 10
_COARSEST_RESAMPLING_MM = 1.0
_MIN_GAP_SLICES = 1.5
_MAX_GAP_FRACTION = 0.25

_OVERLAPPING_ACQUISITIONS = "it is a time series or holds several acquisitions; export the arterial phase alone"


@dataclass(frozen=True, eq=False)
class DicomScan(Scan):
    """A scan that was read from DICOM, with what is needed to match a Segmentation to it.

    Attributes:
        series: the source series.
        source_positions_mm: the positions of the source slices along the last axis, before any resampling.
    """

    series: Series = field(kw_only=True)
    source_positions_mm: np.ndarray = field(kw_only=True)


class _GridPlan(NamedTuple):
    grid: Grid
    is_tilted: bool
    is_uneven: bool


def read_stack(stack: SliceStack) -> DicomScan:
    """Return the stack as int16 HU of shape (columns, rows, slices), on an orthogonal, evenly spaced grid.

    Raises:
        InputError: if the stack exceeds a limit, mixes acquisitions or has a slice that cannot be decoded.
    """
    reader = SliceReader()
    try:
        require_slice_size_limit(stack.slices[0].shape)
        indices = _find_distinct_slices(stack, reader)
        slices = [stack.slices[index] for index in indices]
        if stack.has_overlapping_acquisitions or has_interleaved_numbering(slices):
            raise InputError(f"its slices alternate between overlapping passes, so {_OVERLAPPING_ACQUISITIONS}")
        plan = _plan_grid(slices, stack.origins_mm[indices])
        positions_mm = stack.positions_mm[indices]
        hu = _read_voxels(slices, positions_mm, plan, reader)
    except InputError as error:
        raise InputError(f"cannot read {stack.series}: {error}") from None
    diagnostics = ScanDiagnostics(
        warnings=tuple(_list_warnings(stack, len(stack.slices) - len(slices), plan)),
        rejection_reasons=tuple(_list_rejection_reasons(stack)),
        series=str(stack.series),
    )
    return DicomScan(hu, plan.grid.affine, diagnostics, series=stack.series, source_positions_mm=positions_mm)


def interpolate_planes(
    get_plane: Callable[[int], Volume | None], positions_mm: np.ndarray, grid: Grid, fill_value: float
) -> Iterator[np.ndarray]:
    """Yield each plane of `grid`, (X, Y), interpolated linearly between the two nearest source planes.

    Args:
        get_plane: returns a source plane by index, as a volume of shape (X', Y', 1) that is parallel to `grid`'s.
        positions_mm: the ascending positions of the source planes along the last axis of `grid`.
        grid: an orthogonal grid.
        fill_value: the value outside a source plane, and of one that is None.
    """
    first_plane = grid.crop(make_box((0, 0, 0), (*grid.shape[:2], 1)))
    blank = np.full(grid.shape[:2], fill_value, np.float32)

    @functools.lru_cache(maxsize=2)
    def align_plane(index: int) -> np.ndarray:
        if (plane := get_plane(index)) is None:
            return blank
        padded_grid = plane.grid.crop(make_box((-1, -1, 0), np.add(plane.voxels.shape, (1, 1, 0))))
        padded = np.pad(plane.voxels, ((1, 1), (1, 1), (0, 0)), constant_values=fill_value)
        return resample(Volume(padded, padded_grid.affine), first_plane).numpy()[..., 0]

    for coordinate in np.interp(compute_plane_positions(grid), positions_mm, np.arange(len(positions_mm))).round(3):
        lower = align_plane(int(coordinate))
        weight = np.float32(coordinate % 1)
        yield lower + weight * (align_plane(int(coordinate) + 1) - lower) if weight else lower


def compute_plane_positions(grid: Grid) -> np.ndarray:
    """Return the position in millimeters of each plane of an orthogonal grid along its last axis."""
    spacing_mm = grid.spacing_mm[2]
    return grid.affine[:3, 3] @ grid.affine[:3, 2] / spacing_mm + spacing_mm * np.arange(grid.shape[2])


def _find_distinct_slices(stack: SliceStack, reader: SliceReader) -> list[int]:
    """Return the index of the first slice at each position. Any other slice there must be a copy of it."""
    indices = [0]
    for index, spacing_mm in enumerate(np.diff(stack.positions_mm), 1):
        if spacing_mm > POSITION_TOLERANCE_MM:
            indices.append(index)
        elif not np.array_equal(reader.read_hu(stack.slices[index]), reader.read_hu(stack.slices[indices[-1]])):
            z_mm = stack.slices[index].position_mm[2]
            raise InputError(f"it has different images at z = {z_mm:g} mm, so {_OVERLAPPING_ACQUISITIONS}")
    return indices


def _plan_grid(slices: list[Slice], origins_mm: np.ndarray) -> _GridPlan:
    """Return the orthogonal grid that covers `slices`, after checking it against the limits."""
    first_grid = slices[0].grid
    _require_contiguous_slices(slices, origins_mm)
    offsets = first_grid.world_to_voxel(origins_mm)  # In columns, rows and millimeters.
    length_mm = offsets[-1, 2]
    spacings_mm = np.diff(offsets[:, 2])
    plane_count = len(offsets)
    deviation_mm = np.abs(offsets[:, 2] - np.linspace(0, length_mm, plane_count)).max()
    is_uneven = deviation_mm > _EVEN_TOLERANCE_SLICES * np.median(spacings_mm)
    is_tilted = np.abs(offsets[:, :2]).max() > _UNTILTED_TOLERANCE_PIXELS
    if is_uneven:
        # The percentile follows the finest part of the stack, but not a single small spacing.
        fine_spacing_mm = np.percentile(spacings_mm, _FINE_SPACING_PERCENTILE, method="lower")
        spacing_mm = min(fine_spacing_mm, max(spacings_mm.min(), _COARSEST_RESAMPLING_MM))
        intervals = spacings_mm / spacing_mm
        # If slices are merely missing, rounding keeps the remaining ones on planes of the grid.
        plane_count = round(np.rint(intervals).sum() if _are_integers(intervals) else intervals.sum()) + 1
    shifts = np.rint(offsets[:, :2]) if is_tilted else np.zeros((1, 2))
    grid = first_grid.crop(make_box((*shifts.min(0), 0), (*(shifts.max(0) + first_grid.shape[:2]), plane_count)))
    grid = Grid(grid.shape, grid.affine @ np.diag([1, 1, length_mm / (plane_count - 1), 1]))

    require_size_limit(grid.shape)
    require_extent_limit(grid)
    max_voxels = max(_RESAMPLING_EXEMPT_VOXELS, MAX_RESAMPLING_FACTOR * len(slices) * math.prod(first_grid.shape))
    if math.prod(grid.shape) > max_voxels:
        raise InputError(
            f"its ImagePositionPatient values are so irregular that it needs {math.prod(grid.shape)} voxels, "
            f"and the limit is {max_voxels}; export the series again"
        )
    return _GridPlan(grid, bool(is_tilted), bool(is_uneven))


def _require_contiguous_slices(slices: list[Slice], origins_mm: np.ndarray) -> None:
    distances_mm = np.linalg.norm(np.diff(origins_mm, axis=0), axis=1)
    index = int(distances_mm.argmax())
    if distances_mm[index] > MAX_GAP_MM:
        raise InputError(
            f"its slices have a gap of {distances_mm[index]:.6g} mm between ImagePositionPatient "
            f"{list(slices[index].position_mm)} and {list(slices[index + 1].position_mm)}, and the limit is "
            f"{MAX_GAP_MM:g} mm; remove the stray slice, or export the missing ones"
        )


def _read_voxels(slices: list[Slice], positions_mm: np.ndarray, plan: _GridPlan, reader: SliceReader) -> np.ndarray:
    def read_plane(index: int) -> Volume:
        return Volume(reader.read_hu(slices[index])[..., None], slices[index].grid.affine)

    planes: Iterator[np.ndarray] = map(reader.read_hu, slices)
    if plan.is_tilted or plan.is_uneven:
        reader.read_hu(slices[0])  # This verifies `Rows` and `Columns`, which size the buffers for resampling.
        planes = interpolate_planes(read_plane, positions_mm, plan.grid, AIR_HU)
    first_plane = next(planes)
    hu = np.empty(plan.grid.shape, np.int16, order="F")
    for index, plane in enumerate(itertools.chain([first_plane], planes)):
        hu[..., index] = np.rint(plane) if plane.dtype.kind == "f" else plane
    return hu


def _are_integers(values: np.ndarray) -> bool:
    return bool(np.abs(values - np.rint(values)).max() < _MULTIPLE_TOLERANCE_SLICES)


def _list_warnings(stack: SliceStack, copy_count: int, plan: _GridPlan) -> Iterator[str]:
    if copy_count:
        yield f"Repeated slices ({copy_count}) were read once."
    for cause, count in stack.exclusions.items():
        yield f"Images were excluded ({count}), because {cause}."
    if stack.has_varying_patient_id:
        yield "PatientID varies between the files of the series; all of them were read."
    if plan.is_uneven:
        yield f"{_describe_uneven_spacing(stack.spacings_mm)}; the series was interpolated to an even spacing."
    if plan.is_tilted:
        yield "The gantry was tilted; the series was resampled to an orthogonal grid."
    if Keyword.OTHER_PHASE in classify_description(stack.series.description):
        yield f"By its description, {stack.series} is not an arterial phase."


def _describe_uneven_spacing(spacings_mm: np.ndarray) -> str:
    intervals = spacings_mm / np.percentile(spacings_mm, 50, method="lower")
    is_gap = intervals > _MIN_GAP_SLICES
    if 0 < is_gap.mean() < _MAX_GAP_FRACTION and _are_integers(intervals):
        missing_count = int(np.rint(intervals[is_gap] - 1).sum())
        return f"Slices are missing ({missing_count}), which leaves a gap of up to {spacings_mm.max():.3g} mm"
    return f"The slice spacing ranges from {spacings_mm.min():.3g} to {spacings_mm.max():.3g} mm"


def _list_rejection_reasons(stack: SliceStack) -> Iterator[str]:
    if reason := describe_thick_slices(stack.thickness_mm):
        yield reason
    elif describe_thick_slices(stack.spacings_mm.max()):
        yield f"its slices have a gap of {stack.spacings_mm.max():.3g} mm"
    for cause, count in Counter(stack.damaged_files.values()).items():
        yield f"its directory has unreadable files ({count}): {cause}"
    if not all(image.is_hounsfield for image in stack.slices):
        yield "its RescaleType says that its values are not in Hounsfield units"
