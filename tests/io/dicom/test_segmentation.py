"""A Segmentation is accepted only for the series that it belongs to. `test_labels.py` covers its rasterization."""

import numpy as np
import pydicom
import pytest
from dicom_files import make_series, make_uid, write_segmentation, write_series

from mglia_monai.data.dicom.pairing import list_segmented_series, pair_series_with_labels, resolve_listed_series
from mglia_monai.io.dicom.segmentation import read_segmentation
from mglia_monai.io.dicom.stacks import FileSet
from mglia_monai.io.reader import read_scan
from mglia_monai.utils.errors import InputError

MASK = np.zeros((4, 8, 8), bool)
MASK[1:3, 2:5, 3:7] = True
SHARED_FRAME = {"FrameOfReferenceUID": make_uid(1, "frame")}


def make_small_series(**options):
    return make_series(z_positions_mm=range(4), shape=(8, 8), **options)


def write_label(path, has_references):
    dataset = pydicom.dcmread(write_segmentation(path, make_small_series(), {"aneurysm": MASK}))
    if not has_references:
        del dataset.ReferencedSeriesSequence
    dataset.save_as(path)
    return path


@pytest.mark.parametrize(
    ("has_references", "options", "cause"),
    [
        (True, {}, None),
        (False, {}, None),
        (False, {"number": 3}, None),
        (False, {"FrameOfReferenceUID": None}, None),
        (True, {"number": 3}, "references another series"),
        (True, {"FrameOfReferenceUID": make_uid(2, "frame")}, "FrameOfReferenceUID"),
        (False, {"study": 2}, "FrameOfReferenceUID"),
        (False, {"study": 2, "PatientID": "MRN2", **SHARED_FRAME}, "its study is not the scan's"),
        (False, {"study": 2, "FrameOfReferenceUID": None}, "its study is not the scan's"),
    ],
)
def test_segmentation_must_belong_to_scan(tmp_path, has_references, options, cause):
    label = write_label(tmp_path / "label.dcm", has_references)
    scan = read_scan(write_series(tmp_path / "series", make_small_series(**options)))
    if cause is None:
        np.testing.assert_array_equal(read_segmentation(label, scan, list).voxels, MASK.T)
    else:
        with pytest.raises(InputError, match=cause):
            read_segmentation(label, scan, list)


def test_segmentation_without_references_is_paired_by_frame_of_reference(tmp_path):
    label = write_label(tmp_path / "label.dcm", has_references=False)
    write_series(tmp_path / "same", make_small_series())
    write_series(tmp_path / "other", make_small_series(number=3, FrameOfReferenceUID=make_uid(2, "frame")))
    (case,) = list_segmented_series(FileSet.from_paths([tmp_path]))
    assert (case["source"], case["label"]) == (str(tmp_path / "same"), str(label))
    assert "problem" not in case


def test_segmentation_that_fits_two_series_needs_series_column(tmp_path):
    label = write_label(tmp_path / "label.dcm", has_references=False)
    for number in (2, 3):
        write_series(tmp_path / "study" / str(number), make_small_series(number=number))
    (case,) = list_segmented_series(FileSet.from_paths([tmp_path]))
    assert "fits several series" in case["problem"]
    row = {"image": str(tmp_path / "study"), "label": str(label), "patient": ""}
    assert "holds 2 series" in resolve_listed_series(row, "", 1)["problem"]
    assert resolve_listed_series(row, "3", 1)["source"] == str(tmp_path / "study" / "3")


@pytest.mark.parametrize(("patient_id", "patient_count"), [("MRN1", 1), ("", 2), ("ANONYMOUS", 2), ("000000", 2)])
def test_placeholder_patient_id_falls_back_to_studies(tmp_path, caplog, patient_id, patient_count):
    directories = [
        write_series(tmp_path / str(study), make_small_series(study=study, PatientID=patient_id)) for study in (1, 2)
    ]
    cases = pair_series_with_labels(directories, {}, "train")
    assert len({case["patient"] for case in cases}) == patient_count
    assert ("each study counts as one patient" in caplog.text) == (patient_count == 2)
