"""The header of one DICOM file: its series, and the geometry and encoding of each frame."""

import functools
import math
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pydicom
from pydicom import uid

from mglia_monai.geometry.grid import LPS_TO_RAS, Grid
from mglia_monai.io.dicom.datasets import AttributeReader, ValueCache, get_frame_count, read_dataset
from mglia_monai.io.dicom.files import is_archive, is_existing_file, open_file, read_prefix
from mglia_monai.io.dicom.series import Series
from mglia_monai.utils.errors import InputError

DAMAGED_FILE = "a file is truncated or damaged"

_CT_SOP_CLASSES = (uid.CTImageStorage, uid.EnhancedCTImageStorage, uid.LegacyConvertedEnhancedCTImageStorage)
_NATIVE_SYNTAXES = (uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian)
_PIXEL_DATA_TAG = b"\xe0\x7f\x10\x00"
_EXPLICIT_ELEMENT_HEADER_BYTES = 12
_PREAMBLE_BYTES = 128

_HOUNSFIELD_RESCALE_TYPES = ("HU", "US", "HOUNS")  # US means unspecified.
_ORTHONORMALITY_TOLERANCE = 0.02
_MAX_COORDINATE_MM = 1e6  # These bounds keep the arithmetic finite. The limits on a scan's size are far lower.
_MIN_SPACING_MM = 1e-6


class NativeLayout(NamedTuple):
    """The location of one frame of uncompressed, little-endian, 16-bit pixels in its file."""

    offset: int
    dtype: str
    bits_stored: int


class Acquisition(NamedTuple):
    """The attributes that tell apart the acquisitions, or reconstructions, within one series."""

    number: int | None
    temporal_position: int | None
    frame_of_reference: str | None
    reconstruction: int  # A hash of the image type and the kernel, which is valid within one process.
    time: str


class Slice(NamedTuple):
    """One frame of a file.

    Attributes:
        path: the file.
        frame: the zero-based frame index.
        image_type: the values of `FrameType` or `ImageType`.
        shape: columns and rows.
        position_mm: `ImagePositionPatient`, in LPS.
        orientation: `ImageOrientationPatient`, in LPS.
        spacing_mm: the distance between columns, and between rows.
        thickness_mm: `SliceThickness`; 0 if it is missing or invalid.
        rescale: the slope and the intercept; None for a missing one.
        is_hounsfield: whether `RescaleType` allows the values to be HU.
        padding_range: the stored padding value, or its minimum and maximum.
        native_layout: set only if reading those bytes is equivalent to decoding the file with pydicom.
        instance_number: `InstanceNumber`.
        acquisition: identifies the acquisition within the series.
        defect: why the frame cannot be part of a volume, if an attribute is missing or invalid.
    """

    path: str
    frame: int
    image_type: tuple[str, ...]
    shape: tuple[int, int]
    position_mm: tuple[float, ...]
    orientation: tuple[float, ...]
    spacing_mm: tuple[float, ...]
    thickness_mm: float
    rescale: tuple[float | None, float | None]
    is_hounsfield: bool
    padding_range: tuple[int, ...]
    native_layout: NativeLayout | None
    instance_number: int | None
    acquisition: Acquisition
    defect: str | None

    @property
    def grid(self) -> Grid:
        """The pixels as a grid of shape (columns, rows, 1) in RAS, whose third axis is the unit normal."""
        row_cosines, column_cosines = np.reshape(self.orientation, (2, 3))
        normal = np.cross(row_cosines, column_cosines)
        affine = np.eye(4)
        affine[:3, 0] = row_cosines * self.spacing_mm[0]
        affine[:3, 1] = column_cosines * self.spacing_mm[1]
        affine[:3, 2] = normal / np.linalg.norm(normal)
        affine[:3, 3] = self.position_mm
        return Grid((*self.shape, 1), LPS_TO_RAS @ affine)


class Header(NamedTuple):
    """A file's series and, for a CT image or a Segmentation, its frames."""

    series: Series
    slices: list[Slice]


def is_dicom(path: Path) -> bool:
    """Return whether `path` is a DICOM file, by its content, or a ZIP archive, which is read as a DICOM export."""
    return is_archive(path) or (is_existing_file(path) and has_dicom_signature(path))


def has_dicom_signature(path: Path) -> bool:
    """Return whether a file has the DICOM prefix or, as files without a preamble do, starts with group 2 or 8."""
    prefix = read_prefix(path, _PREAMBLE_BYTES + 4)
    return prefix[_PREAMBLE_BYTES:] == b"DICM" or (prefix[:2] in (b"\x02\x00", b"\x08\x00") and prefix[3:4] == b"\x00")


def read_header(path: Path, cache: ValueCache) -> Header | None:
    """Read the header of a DICOM file. Call it under `suppress_pydicom_warnings`.

    Args:
        path: a file or an archive member.
        cache: converted attribute values, shared between files.

    Returns:
        None for a DICOMDIR.

    Raises:
        InputError: if the header is incomplete or inconsistent. pydicom's own errors pass through.
    """
    with open_file(path) as file:
        dataset = read_dataset(file, stop_before_pixels=True)
        pixel_element_offset = file.tell()
        pixel_element_header = file.read(_EXPLICIT_ELEMENT_HEADER_BYTES)
    attributes = AttributeReader(dataset, cache)
    sop_class = dataset.file_meta.get("MediaStorageSOPClassUID") or attributes.get_value("SOPClassUID")
    syntax = dataset.file_meta.TransferSyntaxUID
    if sop_class == uid.MediaStorageDirectoryStorage:
        return None
    has_slices = sop_class in _CT_SOP_CLASSES or attributes.get_value("Modality") == "SEG"
    # pydicom takes the end of a truncated file for the end of its header. It reads a deflated file to the end.
    if has_slices and not pixel_element_header and syntax != uid.DeflatedExplicitVRLittleEndian:
        raise InputError("a file is truncated or has no PixelData")
    if not attributes.get_text("SeriesInstanceUID"):
        raise InputError("a file is truncated or has no SeriesInstanceUID")
    series = Series.from_attributes(attributes)
    if not has_slices:
        return Header(series, [])

    frame_readers = _create_frame_readers(dataset, cache)
    layouts: list[NativeLayout | None] = [None] * len(frame_readers)
    if syntax in _NATIVE_SYNTAXES:
        layouts = _locate_native_frames(attributes, len(frame_readers), pixel_element_offset, pixel_element_header)
    slices = [
        _read_slice(reader, str(path), frame, layout, series)
        for frame, (reader, layout) in enumerate(zip(frame_readers, layouts, strict=True))
    ]
    return Header(series, slices)


def _create_frame_readers(dataset: pydicom.Dataset, cache: ValueCache) -> list[AttributeReader]:
    attributes = AttributeReader(dataset, cache)
    shared_groups = list(attributes.get_value("SharedFunctionalGroupsSequence") or [])
    frame_groups = attributes.get_value("PerFrameFunctionalGroupsSequence") or []
    readers = [AttributeReader(dataset, cache, [groups, *shared_groups]) for groups in frame_groups]
    readers = readers or [AttributeReader(dataset, cache, shared_groups)]
    if len(readers) != (frame_count := get_frame_count(attributes)):
        raise InputError(f"a file has NumberOfFrames {frame_count}, but describes {len(readers)} frame positions")
    return readers


def _locate_native_frames(
    attributes: AttributeReader, frame_count: int, element_offset: int, element_header: bytes
) -> list[NativeLayout | None]:
    """Return each frame's layout if `PixelData` holds exactly the declared 16-bit pixels, and otherwise None for each.

    Some files are encoded with another VR than their transfer syntax declares. pydicom detects the actual one, so the
    size of the element header comes from `element_header`, the element's first bytes, and not from the syntax.
    """
    bits_stored = attributes.get_integer("BitsStored") or 0
    representation = attributes.get_integer("PixelRepresentation")
    frame_bytes = 2 * math.prod(_get_shape(attributes))
    is_supported = (
        attributes.get_integer("BitsAllocated") == 16
        and attributes.get_integer("SamplesPerPixel") == 1
        and 1 <= bits_stored <= 16
        and representation in (0, 1)
        and 0 < frame_count * frame_bytes < 2**32
    )
    if is_supported:
        length_field = struct.pack("<I", frame_count * frame_bytes)
        for vr_field in (b"", b"OW\0\0", b"OB\0\0"):
            expected_header = _PIXEL_DATA_TAG + vr_field + length_field
            if element_header.startswith(expected_header):
                start = element_offset + len(expected_header)
                dtype = "<i2" if representation else "<u2"
                return [NativeLayout(start + frame * frame_bytes, dtype, bits_stored) for frame in range(frame_count)]
    return [None] * frame_count


def _read_slice(
    attributes: AttributeReader, path: str, frame: int, layout: NativeLayout | None, series: Series
) -> Slice:
    image_type = attributes.get_strings("FrameType", "CTImageFrameTypeSequence") or attributes.get_strings("ImageType")
    position_mm = attributes.get_numbers("ImagePositionPatient", "PlanePositionSequence")
    orientation = attributes.get_numbers("ImageOrientationPatient", "PlaneOrientationSequence")
    spacing_mm = attributes.get_numbers("PixelSpacing", "PixelMeasuresSequence")[::-1]
    thickness_mm = next(iter(attributes.get_numbers("SliceThickness", "PixelMeasuresSequence")), 0.0)
    slope = next(iter(attributes.get_numbers("RescaleSlope", "PixelValueTransformationSequence")), None)
    intercept = next(iter(attributes.get_numbers("RescaleIntercept", "PixelValueTransformationSequence")), None)
    rescale_type = attributes.get_text("RescaleType", "PixelValueTransformationSequence") or "HU"
    shape = _get_shape(attributes)
    validity = {
        "ImagePositionPatient": len(position_mm) == 3 and all(abs(x) < _MAX_COORDINATE_MM for x in position_mm),
        "ImageOrientationPatient": _is_orthonormal(orientation),
        "PixelSpacing": len(spacing_mm) == 2 and all(_MIN_SPACING_MM < x < _MAX_COORDINATE_MM for x in spacing_mm),
        "Rows or Columns": min(shape) > 0,
        "SamplesPerPixel": attributes.get_integer("SamplesPerPixel") == 1,
        "RescaleSlope": slope is None or abs(slope) > 0,
        "RescaleIntercept": intercept is None or math.isfinite(intercept),
    }
    invalid_keyword = next((keyword for keyword, is_valid in validity.items() if not is_valid), None)
    return Slice(
        path=path,
        frame=frame,
        image_type=image_type,
        shape=shape,
        position_mm=position_mm,
        orientation=orientation,
        spacing_mm=spacing_mm,
        thickness_mm=thickness_mm if thickness_mm > 0 else 0.0,
        rescale=(slope, intercept),
        is_hounsfield=rescale_type.upper().startswith(_HOUNSFIELD_RESCALE_TYPES),
        padding_range=_read_padding_range(attributes),
        native_layout=layout,
        instance_number=attributes.get_integer("InstanceNumber"),
        acquisition=_read_acquisition(attributes, series, image_type),
        defect=invalid_keyword and f"{invalid_keyword} is missing or invalid",
    )


def _get_shape(attributes: AttributeReader) -> tuple[int, int]:
    return attributes.get_integer("Columns") or 0, attributes.get_integer("Rows") or 0


def _read_padding_range(attributes: AttributeReader) -> tuple[int, ...]:
    values = [attributes.get_integer(keyword) for keyword in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
    is_signed = attributes.get_integer("PixelRepresentation") == 1
    # Exporters often write the padding of signed pixels as unsigned.
    return tuple(sorted(x - 2**16 if is_signed and x >= 2**15 else x for x in values if x is not None))


def _read_acquisition(attributes: AttributeReader, series: Series, image_type: tuple[str, ...]) -> Acquisition:
    frame_number = attributes.get_integer("FrameAcquisitionNumber", "FrameContentSequence")
    temporal_index = attributes.get_integer("TemporalPositionIndex", "FrameContentSequence")
    return Acquisition(
        number=frame_number or attributes.get_integer("AcquisitionNumber"),
        temporal_position=temporal_index or attributes.get_integer("TemporalPositionIdentifier"),
        frame_of_reference=series.frame_of_reference,
        reconstruction=hash((image_type, attributes.get_text("ConvolutionKernel", "CTReconstructionSequence"))),
        time=attributes.get_text("AcquisitionTime"),
    )


@functools.lru_cache(maxsize=64)
def _is_orthonormal(orientation: tuple[float, ...]) -> bool:
    if len(orientation) != 6 or not all(abs(cosine) < 2 for cosine in orientation):
        return False
    axes = np.reshape(orientation, (2, 3))
    return bool(np.abs(axes @ axes.T - np.eye(2)).max() < _ORTHONORMALITY_TOLERANCE)
