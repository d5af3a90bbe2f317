"""The DICOM Segmentation and measurement report of a result, for conformant and nonconformant sources."""

import json
import shutil
import subprocess

import highdicom as hd
import numpy as np
import pydicom
import pytest
from dicom_files import (
    IDENTIFIERS,
    Z_POSITIONS_MM,
    compute_pixel_positions,
    convert_to_enhanced,
    make_series,
    make_tilted_orientation,
    write_segmentation,
    write_series,
)
from pydicom.sr.codedict import codes
from support import run_mglia

from mglia_monai.io.dicom.datasets import suppress_pydicom_warnings

SACS = (((2.0, -2, 9), 3), ((-3, 3, 15), 2))  # Center in LPS and radius, in millimeters.
INVALID_ATTRIBUTES = {
    "PatientSex": "U",
    "PatientBirthDate": "00000000",
    "StudyDate": "2020.01.02",
    "StudyTime": "256100",
    "PatientAge": "63",
    "ReferringPhysicianName": "A\\B",
}
MISSING_ATTRIBUTES = ("SliceThickness", "StudyInstanceUID", "FrameOfReferenceUID", "SeriesNumber", "StudyID")
SERIES_OPTIONS = {
    "reversed": {"z_positions_mm": Z_POSITIONS_MM[::-1]},
    "tilted": {"orientation": make_tilted_orientation(20)},
    "enhanced": {},
    "nonconformant": {},
}


def compute_sac_masks(lps_mm, sacs=SACS):
    return np.array([np.linalg.norm(lps_mm - center_mm, axis=-1) < radius_mm for center_mm, radius_mm in sacs])


def write_inputs(root, variant, sacs=SACS):
    """Write a series with `sacs` and its label, and return the source datasets and the arguments of `measure`."""

    def compute_hu(lps_mm):
        return np.where(compute_sac_masks(lps_mm, sacs).any(0), 390, 40 - 900 * (lps_mm[..., 0] > 6))

    datasets = make_series(compute_hu, **SERIES_OPTIONS[variant])
    mask = compute_sac_masks(np.array([compute_pixel_positions(dataset) for dataset in datasets]), sacs).any(0)
    label = write_segmentation(root / "label.dcm", datasets, {"aneurysm": mask})
    with suppress_pydicom_warnings():
        if variant == "nonconformant":
            for dataset in datasets:
                dataset.update(INVALID_ATTRIBUTES)
                for keyword in MISSING_ATTRIBUTES:
                    del dataset[keyword]
        write_series(root / "series", convert_to_enhanced(datasets) if variant == "enhanced" else datasets)
    return datasets, ("measure", root / "series", label, "-o", root / "output", "--dicom")


@pytest.fixture(scope="module", params=SERIES_OPTIONS)
def measured_case(request, tmp_path_factory):
    """The source datasets, and the case directory of their result."""
    root = tmp_path_factory.mktemp(request.param)
    datasets, arguments = write_inputs(root, request.param)
    assert run_mglia(*arguments) == 0
    return datasets, next(root.glob("output/*/findings.json")).parent


def test_segmentation_covers_referenced_source_pixels(measured_case):
    datasets, directory = measured_case
    segmentation = pydicom.dcmread(directory / "dicom/segmentation.dcm")
    datasets_by_uid = {dataset.SOPInstanceUID: dataset for dataset in datasets}
    type_codes = [segment.SegmentedPropertyTypeCodeSequence[0].CodeValue for segment in segmentation.SegmentSequence]
    assert type_codes == ["85659009"] * 2
    pixel_counts = [0, 0]
    for groups, pixels in zip(segmentation.PerFrameFunctionalGroupsSequence, segmentation.pixel_array, strict=True):
        reference = groups.DerivationImageSequence[0].SourceImageSequence[0]
        frame_number = reference.get("ReferencedFrameNumber")
        source = datasets[frame_number - 1] if frame_number else datasets_by_uid[reference.ReferencedSOPInstanceUID]
        assert groups.PlanePositionSequence[0].ImagePositionPatient == source.ImagePositionPatient
        index = groups.SegmentIdentificationSequence[0].ReferencedSegmentNumber - 1
        np.testing.assert_array_equal(pixels, compute_sac_masks(compute_pixel_positions(source))[index])
        pixel_counts[index] += int(pixels.sum())
    expected_masks = compute_sac_masks(np.array([compute_pixel_positions(dataset) for dataset in datasets]))
    assert pixel_counts == expected_masks.sum((1, 2, 3)).tolist()


def test_objects_have_valid_source_identifiers_and_are_owner_only(measured_case):
    datasets, directory = measured_case
    assert (directory / "dicom").stat().st_mode & 0o077 == 0
    for name in ("segmentation", "measurements"):
        actual = pydicom.dcmread(directory / f"dicom/{name}.dcm")
        assert (actual.PatientID, actual.PatientName) == (IDENTIFIERS["PatientID"], IDENTIFIERS["PatientName"])
        assert actual.StudyDate == "20200102"
        if "StudyInstanceUID" in datasets[0]:
            assert (actual.StudyInstanceUID, actual.PatientSex) == (datasets[0].StudyInstanceUID, "F")
        else:
            assert not any((actual.PatientSex, actual.PatientBirthDate, actual.StudyTime))


def test_report_has_measurements_and_segment_of_each_finding(measured_case):
    _, directory = measured_case
    report = hd.sr.srread(directory / "dicom/measurements.dcm")
    segmentation = pydicom.dcmread(directory / "dicom/segmentation.dcm")
    assert report.ContentTemplateSequence[0].TemplateIdentifier == "1500"
    findings = json.loads((directory / "findings.json").read_text())["findings"]
    groups = report.content.get_volumetric_roi_measurement_groups()
    for finding, group, segment in zip(findings, groups, segmentation.SegmentSequence, strict=True):
        (volume,) = group.get_measurements(name=codes.SCT.Volume)
        assert (volume.value, volume.unit.value) == (finding["volume_mm3"], "mm3")
        assert group.tracking_uid == segment.TrackingUID
        assert group.finding_type == codes.SCT.Aneurysm
        assert group.referenced_segment.referenced_sop_instance_uid == segmentation.SOPInstanceUID


def test_single_finding_references_its_slices(tmp_path):
    datasets, arguments = write_inputs(tmp_path, "reversed", SACS[:1])
    assert run_mglia(*arguments) == 0
    report = hd.sr.srread(next(tmp_path.glob("output/*/dicom/measurements.dcm")))
    (group,) = report.content.get_volumetric_roi_measurement_groups()
    actual = {image.referenced_sop_instance_uid for image in group.referenced_segment.source_images_for_segmentation}
    assert actual == {dataset.SOPInstanceUID for dataset in datasets if abs(dataset.ImagePositionPatient[2] - 9) < 3}


def test_failure_of_dicom_writer_keeps_other_files_and_quotes_no_value(tmp_path, monkeypatch, caplog):
    def raise_error(*arguments, **options):
        raise ValueError("Quimby is not a valid name")

    _, arguments = write_inputs(tmp_path, "reversed", SACS[:1])
    monkeypatch.setattr(hd.sr, "Comprehensive3DSR", raise_error)
    run_mglia(*arguments)
    (findings,) = tmp_path.glob("output/*/findings.json")
    assert (findings.parent / "report.html").is_file()
    assert not (findings.parent / "dicom").exists()
    assert "cannot write the dicom results" in caplog.text.lower()
    assert "Quimby" not in caplog.text + findings.read_text()


@pytest.mark.skipif(not shutil.which("dciodvfy"), reason="needs dciodvfy, from dicom3tools")
@pytest.mark.parametrize(("name", "iod"), [("segmentation", "Segmentation"), ("measurements", "Comprehensive3DSR")])
def test_dciodvfy_reports_no_error(measured_case, name, iod):
    path = measured_case[1] / f"dicom/{name}.dcm"
    lines = subprocess.run(["dciodvfy", path], capture_output=True, text=True, check=False).stderr.splitlines()
    assert iod in lines
    assert [line for line in lines if line.startswith("Error")] == []
