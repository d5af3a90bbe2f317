"""A result as DICOM objects in its source's study: a Segmentation, and a TID 1500 report that references it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import highdicom as hd
import numpy as np
import pydicom
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from mglia_monai._version import __version__
from mglia_monai.geometry.lesions import Lesion
from mglia_monai.geometry.resampling import resample
from mglia_monai.io.dicom.acquisitions import POSITION_TOLERANCE_MM
from mglia_monai.io.dicom.datasets import suppress_pydicom_warnings
from mglia_monai.io.dicom.headers import Slice
from mglia_monai.io.dicom.series import MANUFACTURER
from mglia_monai.io.dicom.source_images import create_source_images
from mglia_monai.io.dicom.stacks import SliceStack
from mglia_monai.records.findings import Finding
from mglia_monai.records.mask_origin import MaskOrigin
from mglia_monai.results.case_result import CaseResult
from mglia_monai.utils.errors import InputError
from mglia_monai.utils.files import create_directory_atomically

_PRIVATE_SCHEME = "99MGLIA"
_DEVICE_UID = "2.25.209318464152750419853064728193650271843"
_CT_ANGIOGRAPHY = Code("418272005", "SCT", "CT angiography")

_FIRST_SERIES_NUMBER = 9000  # Above a scanner's own series, so that viewers list the results last.
_SERIES_NUMBER_RANGE = 10**6

_MM = Code("mm", "UCUM", "millimeter")
_MM2 = Code("mm2", "UCUM", "square millimeter")
_MM3 = Code("mm3", "UCUM", "cubic millimeter")
_RATIO = Code("1", "UCUM", "no units")
_HU = Code("[hnsf'U]", "UCUM", "Hounsfield unit")

# The concept and the unit of each field of `Finding`. A quantity without a standard code has a private one.
_MEASUREMENT_CODES = {
    "max_diameter_mm": (codes.IBSI.Maximum3DDiameterOfAMesh, _MM),
    "volume_mm3": (codes.SCT.Volume, _MM3),
    "surface_area_mm2": (codes.IBSI.SurfaceAreaOfMesh, _MM2),
    "mean_hu": (codes.DCM.AttenuationCoefficient, _HU),
    "neck_diameter_mm": (Code("NECK", _PRIVATE_SCHEME, "Aneurysm neck diameter"), _MM),
    "height_mm": (Code("HEIGHT", _PRIVATE_SCHEME, "Aneurysm height"), _MM),
    "width_mm": (Code("WIDTH", _PRIVATE_SCHEME, "Aneurysm width"), _MM),
    "parent_diameter_mm": (Code("PARENT", _PRIVATE_SCHEME, "Parent vessel diameter"), _MM),
    "dome_area_mm2": (Code("DOMEAREA", _PRIVATE_SCHEME, "Aneurysm dome area"), _MM2),
    "aspect_ratio": (Code("AR", _PRIVATE_SCHEME, "Aneurysm aspect ratio"), _RATIO),
    "dome_to_neck_ratio": (Code("DNR", _PRIVATE_SCHEME, "Aneurysm dome-to-neck ratio"), _RATIO),
    "size_ratio": (Code("SR", _PRIVATE_SCHEME, "Aneurysm size ratio"), _RATIO),
    "undulation_index": (Code("UI", _PRIVATE_SCHEME, "Aneurysm undulation index"), _RATIO),
    "nonsphericity_index": (Code("NSI", _PRIVATE_SCHEME, "Aneurysm non-sphericity index"), _RATIO),
}


class _SourceLabels(NamedTuple):
    """The source images that contain findings, and the finding number of their pixels, (frame, row, column)."""

    images: list[pydicom.Dataset]
    label_map: np.ndarray


def write_dicom(result: CaseResult, stack: SliceStack, directory: Path) -> None:
    """Create `directory` with `segmentation.dcm` and `measurements.dcm`, both or neither.

    The directory is accessible to its owner only, since the objects carry the patient's identifiers. A result without
    findings gets no directory, since neither object can be empty.

    Args:
        result: the findings.
        stack: the series that `result` was computed from.
        directory: the destination, which must not exist.

    Raises:
        InputError: if the objects cannot be created. The message quotes no header value.
    """
    if not result.findings:
        return
    try:
        with suppress_pydicom_warnings(), create_directory_atomically(directory) as temporary_directory:
            temporary_directory.chmod(0o700)
            labels = _rasterize_findings(result.lesions, stack)
            segmentation = _create_segmentation(result, labels, stack)
            segmentation.save_as(temporary_directory / "segmentation.dcm")
            _create_report(result, labels, segmentation, stack).save_as(temporary_directory / "measurements.dcm")
    except Exception as error:  # highdicom's messages quote the offending value, which may identify the patient.
        cause = error.strerror if isinstance(error, OSError) and error.strerror else type(error).__name__
        raise InputError(f"cannot write the DICOM results for {stack.series} ({cause})") from None


def _rasterize_findings(lesions: list[Lesion], stack: SliceStack) -> _SourceLabels:
    dtype = np.min_scalar_type(len(lesions))
    planes: dict[Slice, np.ndarray] = {}
    for number, lesion in enumerate(lesions, 1):
        for image, pixels in _rasterize_lesion(lesion, stack).items():
            planes.setdefault(image, np.zeros(image.shape, dtype))[pixels] = number

    paths = list(dict.fromkeys(image.path for image in stack.slices if image in planes))
    sources = create_source_images(stack, paths)
    frame_offsets = np.cumsum([0, *map(_get_frame_count, sources)])
    label_map = np.zeros((frame_offsets[-1], *stack.slices[0].shape[::-1]), dtype)
    for image, plane in planes.items():
        label_map[frame_offsets[paths.index(image.path)] + image.frame] = plane.T
    return _SourceLabels(sources, label_map)


def _rasterize_lesion(lesion: Lesion, stack: SliceStack) -> dict[Slice, np.ndarray]:
    """Return a boolean mask, (column, row), for each source slice that intersects `lesion`."""
    mask = lesion.to_mask()
    corners_mm = mask.grid.corners_mm @ stack.normal
    is_distinct = np.diff(stack.positions_mm, prepend=-np.inf) > POSITION_TOLERANCE_MM
    is_within = (stack.positions_mm > corners_mm.min()) & (stack.positions_mm < corners_mm.max())
    planes = {}
    for index in np.flatnonzero(is_distinct & is_within):
        image = stack.slices[index]
        box = image.grid.find_covering_box(mask.grid)
        pixels = np.zeros(image.grid.shape, bool)
        pixels[box] = resample(mask, image.grid.crop(box)).numpy() > 0.5
        if pixels.any():
            planes[image] = pixels[..., 0]
    if planes:
        return planes
    # The lesion lies in a gap between two slices, and a segment needs at least one pixel.
    distances_mm = np.where(is_distinct, np.abs(stack.positions_mm - corners_mm.mean()), np.inf)
    image = stack.slices[distances_mm.argmin()]
    pixels = np.zeros(image.grid.shape, bool)
    pixels[image.grid.find_covering_box(mask.grid.resize((1, 1, 1)))] = True
    return {image: pixels[..., 0]}


def _get_frame_count(source: pydicom.Dataset) -> int:
    return int(source.get("NumberOfFrames", 1))


def _make_instance_arguments(stack: SliceStack, series_offset: int, content: str) -> dict[str, Any]:
    series_number = ((stack.series.number or 0) * 10 + series_offset) % _SERIES_NUMBER_RANGE + _FIRST_SERIES_NUMBER
    return {
        "series_instance_uid": hd.UID(),
        "series_number": series_number,
        "sop_instance_uid": hd.UID(),
        "instance_number": 1,
        "manufacturer": MANUFACTURER,
        "series_description": f"Aneurysm {content} (research use only)",
        "specific_character_set": "ISO_IR 192",
    }


def _get_algorithm_type(result: CaseResult) -> str:
    if result.mask_origin == MaskOrigin.MODEL:
        return "AUTOMATIC"
    return "SEMIAUTOMATIC" if result.model["name"] else "MANUAL"


def _create_segmentation(result: CaseResult, labels: _SourceLabels, stack: SliceStack) -> hd.seg.Segmentation:
    algorithm_type = _get_algorithm_type(result)
    algorithm = hd.AlgorithmIdentificationSequence(MANUFACTURER, codes.DCM.ArtificialIntelligence, __version__)
    segments = [
        hd.seg.SegmentDescription(
            segment_number=number,
            segment_label=f"Aneurysm {number}",
            segmented_property_category=codes.SCT.MorphologicallyAbnormalStructure,
            segmented_property_type=codes.SCT.Aneurysm,
            algorithm_type=algorithm_type,
            algorithm_identification=None if algorithm_type == "MANUAL" else algorithm,
            tracking_uid=hd.UID(),
            tracking_id=f"Aneurysm {number}",
            anatomic_regions=[codes.SCT.CerebralArtery],
        )
        for number in range(1, len(result.findings) + 1)
    ]
    return hd.seg.Segmentation(
        source_images=labels.images,
        pixel_array=labels.label_map,
        segmentation_type="BINARY",
        segment_descriptions=segments,
        content_label="ANEURYSMS",
        manufacturer_model_name=MANUFACTURER,
        software_versions=__version__,
        device_serial_number="0",
        **_make_instance_arguments(stack, 1, "outlines"),
    )


def _create_segment_reference(
    labels: _SourceLabels, segmentation: hd.seg.Segmentation, number: int
) -> hd.sr.ReferencedSegment:
    """Reference a segment and its source images. highdicom's `from_segmentation` fails for a single segment."""
    is_occupied = (frame.any() for frame in labels.label_map == number)
    references = []
    for source in labels.images:
        if frame_numbers := [frame for frame in range(1, _get_frame_count(source) + 1) if next(is_occupied)]:
            listed_frames = frame_numbers if "NumberOfFrames" in source else None
            references.append(
                hd.sr.SourceImageForSegmentation(source.SOPClassUID, source.SOPInstanceUID, listed_frames)
            )
    return hd.sr.ReferencedSegment(
        segmentation.SOPClassUID, segmentation.SOPInstanceUID, number, source_images=references
    )


def _list_comments(result: CaseResult) -> Iterator[str]:
    yield "For research use only."
    if result.model["name"]:
        yield f"The weights were trained on {result.model['trained_on']}."
    if result.threshold is not None:
        yield f"The detection threshold was {result.threshold:g}."
    yield from result.warnings


def _create_report(
    result: CaseResult, labels: _SourceLabels, segmentation: hd.seg.Segmentation, stack: SliceStack
) -> hd.sr.Comprehensive3DSR:
    groups = []
    for finding, segment in zip(result.findings, segmentation.SegmentSequence, strict=True):
        group = hd.sr.VolumetricROIMeasurementsAndQualitativeEvaluations(
            hd.sr.TrackingIdentifier(segment.TrackingUID, segment.TrackingID),
            referenced_segment=_create_segment_reference(labels, segmentation, segment.SegmentNumber),
            finding_type=codes.SCT.Aneurysm,
            finding_sites=[hd.sr.FindingSite(codes.SCT.CerebralArtery)],
            measurements=list(_list_measurements(finding)),
        )
        for comment in _list_comments(result):
            group[0].ContentSequence.append(hd.sr.TextContentItem(codes.DCM.Comment, comment, "CONTAINS"))
        groups.append(group)
    device = hd.sr.DeviceObserverIdentifyingAttributes(_DEVICE_UID, name=MANUFACTURER)
    context = hd.sr.ObservationContext(observer_device_context=hd.sr.ObserverContext(codes.DCM.Device, device))
    scheme = hd.coding_schemes.CodingSchemeIdentificationItem(_PRIVATE_SCHEME, name="Measurements of mglia-monai")
    return hd.sr.Comprehensive3DSR(
        evidence=[*labels.images, segmentation],
        content=hd.sr.MeasurementReport(context, _CT_ANGIOGRAPHY, groups)[0],
        is_complete=True,
        coding_schemes=[scheme],
        **_make_instance_arguments(stack, 2, "measurements"),
    )


def _list_measurements(finding: Finding) -> Iterator[hd.sr.Measurement]:
    for name, (concept, unit) in _MEASUREMENT_CODES.items():
        if (value := getattr(finding, name)) is not None:
            yield hd.sr.Measurement(concept, value, unit, derivation=codes.SCT.Mean if name == "mean_hu" else None)
