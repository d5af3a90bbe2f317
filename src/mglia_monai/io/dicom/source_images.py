"""Conformant stand-ins for the source images of a derived object, whatever an exporter or anonymizer left in them."""

import re
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import pydicom
from pydicom import uid
from pydicom.valuerep import DSfloat

from mglia_monai.io.dicom.datasets import AttributeReader, get_frame_count, read_dataset
from mglia_monai.io.dicom.files import open_file
from mglia_monai.io.dicom.headers import Slice
from mglia_monai.io.dicom.stacks import SliceStack

_SHORT_STRING = r"[^\\\x00-\x1f]{1,16}"
_LONG_STRING = r"[^\\\x00-\x1f]{1,64}"
_PERSON_NAME = r"[^\\\x00-\x1f]{1,194}"
_DATE = r"\d{8}"
_TIME = r"(?:[01]\d|2[0-3])(?:[0-5]\d(?:[0-5]\d(?:\.\d{1,6})?)?)?"

# Type 2 attributes: if the source's value does not match its pattern, they are written empty.
_REQUIRED_ATTRIBUTES = {
    "PatientName": _PERSON_NAME,
    "PatientID": _LONG_STRING,
    "PatientBirthDate": _DATE,
    "PatientSex": "[MFO]",
    "AccessionNumber": _LONG_STRING,  # Its VR allows 16 characters, but a PACS matches on the whole value.
    "StudyID": _SHORT_STRING,
    "StudyDate": _DATE,
    "StudyTime": _TIME,
    "ReferringPhysicianName": _PERSON_NAME,
    "PositionReferenceIndicator": _LONG_STRING,
}
_OPTIONAL_ATTRIBUTES = {
    "IssuerOfPatientID": _LONG_STRING,
    "StudyDescription": _LONG_STRING,
    "PatientAge": r"\d{3}[DWMY]",
    "LossyImageCompression": "0[01]",
}


def create_source_images(stack: SliceStack, paths: Sequence[str]) -> list[pydicom.Dataset]:
    """Return a header for each file in `paths`, with valid patient, study and geometry attributes.

    Call it under `suppress_pydicom_warnings`. Geometry comes from `stack`, as the scan was read. A missing UID is
    replaced by one derived from the series.
    """
    headers = [_read_attributes(path) for path in paths]
    common = _copy_common_attributes(headers[0], stack)
    sources: list[pydicom.Dataset] = []
    instance_uids = set()
    for path, header in zip(paths, headers, strict=True):
        frames = {image.frame: image for image in stack.slices if image.path == path}
        source = pydicom.Dataset()
        for keyword, value in common.items():
            setattr(source, keyword, value)
        source.file_meta = pydicom.dataset.FileMetaDataset()
        source.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        source.SOPClassUID = header.get_text("SOPClassUID") or uid.CTImageStorage
        source.SOPInstanceUID = header.get_text("SOPInstanceUID")
        if not source.SOPInstanceUID or source.SOPInstanceUID in instance_uids:
            source.SOPInstanceUID = _derive_uid(stack, f"image at {next(iter(frames.values())).position_mm}")
        instance_uids.add(source.SOPInstanceUID)
        if source.SOPClassUID == uid.CTImageStorage:
            source.update(_make_pixel_measures(stack))
            source.ImageOrientationPatient = _format_decimals(stack.slices[0].orientation)
            source.ImagePositionPatient = _format_decimals(frames[0].position_mm)
        else:
            _add_functional_groups(source, stack, frames, get_frame_count(header))
        sources.append(source)
    return sources


def _read_attributes(path: str | Path) -> AttributeReader:
    with open_file(path) as file:
        return AttributeReader(read_dataset(file, stop_before_pixels=True), {})


def _copy_common_attributes(header: AttributeReader, stack: SliceStack) -> dict[str, Any]:
    attributes: dict[str, Any] = {"Modality": "CT", "SpecificCharacterSet": "ISO_IR 192"}
    attributes["Columns"], attributes["Rows"] = stack.slices[0].shape
    for keyword, pattern in (_REQUIRED_ATTRIBUTES | _OPTIONAL_ATTRIBUTES).items():
        value = _normalize_value(header.get_text(keyword), pattern)
        if value or keyword in _REQUIRED_ATTRIBUTES:
            attributes[keyword] = value
    for keyword in ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID"):
        attributes[keyword] = header.get_text(keyword) or _derive_uid(stack, keyword)
    return attributes


def _normalize_value(text: str, pattern: str) -> str:
    """Return `text` if it is valid, after removing the separators of pre-standard dates and times; otherwise ""."""
    if pattern == _TIME:
        text = text.replace(":", "")
    elif pattern == _DATE:
        text = re.sub("[.-]", "", text)
        try:
            datetime.strptime(text, "%Y%m%d")
        except ValueError:
            return ""
    return text if re.fullmatch(pattern, text, re.ASCII) else ""


def _add_functional_groups(
    source: pydicom.Dataset, stack: SliceStack, frames: dict[int, Slice], frame_count: int
) -> None:
    shared_groups = pydicom.Dataset()
    shared_groups.PixelMeasuresSequence = [_make_pixel_measures(stack)]
    shared_groups.PlaneOrientationSequence = [pydicom.Dataset()]
    shared_groups.PlaneOrientationSequence[0].ImageOrientationPatient = _format_decimals(stack.slices[0].orientation)
    source.SharedFunctionalGroupsSequence = [shared_groups]
    source.NumberOfFrames = frame_count
    source.PerFrameFunctionalGroupsSequence = []
    for frame in range(frame_count):
        # A frame that is not in the stack is never referenced, and needs only a position that no other frame has.
        position_mm = frames[frame].position_mm if frame in frames else _make_unused_position(stack, frame)
        groups = pydicom.Dataset()
        groups.PlanePositionSequence = [pydicom.Dataset()]
        groups.PlanePositionSequence[0].ImagePositionPatient = _format_decimals(position_mm)
        source.PerFrameFunctionalGroupsSequence.append(groups)


def _make_unused_position(stack: SliceStack, frame: int) -> tuple[float, ...]:
    pairs = zip(stack.slices[0].position_mm, stack.slices[-1].position_mm, strict=True)
    return tuple(last + (last - first) * (frame + 1) for first, last in pairs)


def _make_pixel_measures(stack: SliceStack) -> pydicom.Dataset:
    measures = pydicom.Dataset()
    measures.PixelSpacing = _format_decimals(stack.slices[0].spacing_mm[::-1])
    (measures.SliceThickness,) = _format_decimals([stack.slices[0].thickness_mm or stack.thickness_mm])
    return measures


def _format_decimals(values: Sequence[float]) -> list[DSfloat]:
    return [DSfloat(value, auto_format=True) for value in values]


def _derive_uid(stack: SliceStack, purpose: str) -> str:
    return uid.generate_uid(entropy_srcs=[stack.series.uid_hash, purpose])
