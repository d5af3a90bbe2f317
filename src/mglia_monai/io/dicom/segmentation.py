"""Reading a DICOM Segmentation as a label."""

from collections.abc import Callable, Collection
from pathlib import Path

import numpy as np
import pydicom

from mglia_monai.geometry.volume import Volume
from mglia_monai.io.dicom.datasets import AttributeReader, read_dataset, suppress_pydicom_warnings
from mglia_monai.io.dicom.files import is_archive, open_file
from mglia_monai.io.dicom.headers import Slice, read_header
from mglia_monai.io.dicom.pixels import decode_frames
from mglia_monai.io.dicom.series import Series
from mglia_monai.io.dicom.volume import DicomScan, compute_plane_positions, interpolate_planes
from mglia_monai.utils.errors import InputError

_MIN_PARALLEL_COSINE = 0.9999
_SLICE_TOLERANCE = 0.4  # A frame within this fraction of the slice spacing lies on a slice.
_POSITION_DECIMALS = 2


def read_segmentation(
    path: Path, image: Volume, select_segments: Callable[[dict[int, str]], Collection[int]]
) -> Volume:
    """Return the selected segments of a binary, fractional or label map Segmentation.

    Args:
        path: the Segmentation.
        image: its scan. If that is a `DicomScan`, the Segmentation must belong to its series.
        select_segments: returns the numbers of the segments to read, given each segment's name by number.

    Returns:
        A boolean mask on the grid of `image`.

    Raises:
        InputError: if the file is not a Segmentation of `image`. pydicom's errors for a damaged file pass through.
    """
    with suppress_pydicom_warnings():
        header = None if path.is_dir() or is_archive(path) else read_header(path, {})
        if header is None or header.series.modality != "SEG":
            raise InputError("it is not a DICOM Segmentation file")
        if isinstance(image, DicomScan) and (mismatch := describe_mismatch(header.series, image.series)):
            raise InputError(f"{mismatch}; pass the Segmentation that was drawn on {image.series}")
        if defect := next((frame.defect for frame in header.slices if frame.defect), None):
            raise InputError(f"it has a frame whose {defect}")
        with open_file(path) as file:
            dataset = read_dataset(file, stop_before_pixels=True)
        segment_numbers = list(select_segments(_read_segment_names(dataset)))
        frame_masks = _threshold_frames(dataset, decode_frames(str(path)), segment_numbers)
    return _rasterize_frames(header.slices, frame_masks, image)


def describe_mismatch(segmentation: Series, series: Series) -> str | None:
    """Return why `segmentation` does not belong to `series`, or None if it does."""
    has_frames = bool(segmentation.frame_of_reference and series.frame_of_reference)
    if has_frames and segmentation.frame_of_reference != series.frame_of_reference:
        return "its FrameOfReferenceUID is not the scan's, so it belongs to another series"
    if segmentation.referenced_series:
        if series.uid_hash not in segmentation.referenced_series:
            return f"it references another series, the case {segmentation.referenced_series[0]}"
        if series.case != series.uid_hash and segmentation.study != series.study:  # Several stacks share the UID.
            return "it references another series of the same SeriesInstanceUID, in another study"
    # Some anonymizers give all patients one frame of reference, so that alone does not prove a match.
    elif segmentation.study != series.study and not (has_frames and segmentation.patient == series.patient):
        return "it references no series, and its study is not the scan's"
    return None


def _read_segment_names(dataset: pydicom.Dataset) -> dict[int, str]:
    names = {}
    for segment in dataset.SegmentSequence:
        if segment.SegmentNumber:  # A label map also describes its background, as segment 0.
            meanings = [code.get("CodeMeaning") for code in segment.get("SegmentedPropertyTypeCodeSequence") or []]
            names[segment.SegmentNumber] = " ".join(filter(None, (segment.get("SegmentLabel"), *meanings[:1])))
    return names


def _threshold_frames(dataset: pydicom.Dataset, frames: np.ndarray, segment_numbers: list[int]) -> np.ndarray:
    """Return where `frames`, (frame, row, column), lie in one of the segments."""
    if dataset.get("SegmentationType") == "LABELMAP":
        return np.isin(frames, segment_numbers)
    shared_groups = list(dataset.get("SharedFunctionalGroupsSequence") or [])
    readers = [
        AttributeReader(dataset, {}, [groups, *shared_groups]) for groups in dataset.PerFrameFunctionalGroupsSequence
    ]
    numbers = [reader.get_integer("ReferencedSegmentNumber", "SegmentIdentificationSequence") for reader in readers]
    if None in numbers:
        raise InputError("it has a frame whose ReferencedSegmentNumber is missing or invalid")
    masks = frames > (dataset.get("MaximumFractionalValue") or 1) // 2
    masks[[number not in segment_numbers for number in numbers]] = False
    return masks


def _rasterize_frames(frames: list[Slice], frame_masks: np.ndarray, image: Volume) -> Volume:
    """Return the union of `frame_masks`, (frame, row, column), on the grid of `image`."""
    mask = Volume.zeros(image.grid, bool)
    view = _move_normal_to_last_axis(mask, frames[0].grid.affine[:3, 2])
    spacing_mm = view.grid.spacing_mm[2]
    normal = view.affine[:3, 2] / spacing_mm
    planes: dict[float, Volume] = {}
    for frame, frame_mask in zip(frames, frame_masks, strict=True):
        grid = frame.grid
        position_mm = round(grid.affine[:3, 3] @ normal, _POSITION_DECIMALS)
        plane = planes.setdefault(position_mm, Volume(np.zeros(grid.shape, bool), grid.affine))
        if not plane.grid.is_coincident(grid):
            raise InputError("it has frames in one plane that differ in position, orientation or spacing")
        plane.voxels[..., 0] |= frame_mask.T

    slices_mm = compute_plane_positions(view.grid)
    if isinstance(image, DicomScan) and np.array_equal(view.affine, image.affine):
        slices_mm = image.source_positions_mm
    tolerance_mm = _SLICE_TOLERANCE * spacing_mm
    occupied_mm = np.array([position_mm for position_mm, plane in planes.items() if plane.voxels.any()])
    if ((occupied_mm < slices_mm.min() - tolerance_mm) | (occupied_mm > slices_mm.max() + tolerance_mm)).any():
        raise InputError("it has frames that lie outside the scan")
    # Empty frames may be omitted, so a slice without a frame is background and is not interpolated.
    frames_mm = np.array(list(planes))
    has_no_frame = np.abs(slices_mm[:, None] - frames_mm).min(1) > tolerance_mm
    positions_mm = np.sort([*frames_mm, *slices_mm[has_no_frame]])
    fractions = interpolate_planes(lambda index: planes.get(positions_mm[index]), positions_mm, view.grid, 0)
    for index, fraction in enumerate(fractions):
        view.voxels[..., index] = fraction > 0.5
    if len(occupied_mm) and not mask.voxels.any():
        raise InputError("its segments lie outside the scan")
    return mask


def _move_normal_to_last_axis(volume: Volume, normal: np.ndarray) -> Volume:
    """Return a transposed view of `volume` whose last axis is parallel to `normal`."""
    is_parallel = np.abs(normal @ volume.affine[:3, :3] / volume.grid.spacing_mm) > _MIN_PARALLEL_COSINE
    if not is_parallel.any():
        raise InputError("its frames are not parallel to the scan's slices")
    order = np.argsort(is_parallel, kind="stable")
    return Volume(volume.voxels.transpose(order), volume.affine[:, [*order, 3]])
