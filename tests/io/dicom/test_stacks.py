"""Files are grouped into the right stacks, and damaged ones are reported."""

import hashlib

import numpy as np
import pytest
from dicom_files import make_series, make_uid, write_series

from mglia_monai.data.dicom.cases import list_study_cases
from mglia_monai.io.dicom.stacks import FileSet
from mglia_monai.io.reader import read_scan


def make_small_series(hu=40, **options):
    return make_series(np.full((6, 2, 2), hu), range(6), shape=(2, 2), **options)


def test_case_and_patient_names_are_stable_hashes(tmp_path):
    write_series(tmp_path, make_small_series(SeriesInstanceUID="1.2.3"))
    (stack,) = FileSet.from_paths([tmp_path]).stacks
    assert stack.series.case[1:] == hashlib.sha256(b"1.2.3").hexdigest()[:11]
    patient_digest = hashlib.pbkdf2_hmac("sha256", b"MRN7731902", b"mglia-monai", 20_000).hex()
    assert stack.series.patient == f"patient-{patient_digest[:12]}"


@pytest.mark.parametrize(("patient_ids", "has_patient"), [("AAAAAB", True), ("ABABAB", False), ("ABCDEF", False)])
def test_varying_patient_id_loses_no_slice(tmp_path, patient_ids, has_patient):
    datasets = make_small_series()
    for dataset, patient_id in zip(datasets, patient_ids, strict=True):
        dataset.PatientID = patient_id
    scan = read_scan(write_series(tmp_path, datasets))
    assert scan.voxels.shape == (2, 2, 6)
    assert scan.diagnostics.warnings == ("PatientID varies between the files of the series; all of them were read.",)
    assert (scan.series.patient_hash is not None) == has_patient


def test_studies_that_share_series_uid_are_separate_cases(tmp_path):
    for study in (1, 2):
        write_series(tmp_path, make_small_series(10 * study, study=study, SeriesInstanceUID="1.2.3"))
    cases = list_study_cases(FileSet.from_paths([tmp_path]))
    assert len({case["case"] for case in cases}) == 2
    assert sorted(np.unique(read_scan(case["image"]).voxels).tolist() for case in cases) == [[10], [20]]


def test_study_uid_that_varies_by_slice_does_not_split_series(tmp_path):
    datasets = make_small_series()
    for index, dataset in enumerate(datasets):
        dataset.StudyInstanceUID = make_uid("study", index)
    assert read_scan(write_series(tmp_path, datasets)).voxels.shape == (2, 2, 6)


@pytest.mark.parametrize("keywords", [["SeriesInstanceUID"], ["SeriesInstanceUID", "StudyInstanceUID"]])
def test_series_uid_for_each_slice_is_reported_once(tmp_path, keywords):
    datasets = make_small_series()
    for index, dataset in enumerate(datasets):
        dataset.update({keyword: make_uid(keyword, index) for keyword in keywords})
    (case,) = list_study_cases(FileSet.from_paths([write_series(tmp_path, datasets)]))
    assert case["problem"].count("single slice") == 1
    assert "each of 6 series" in case["problem"]
    assert "SeriesInstanceUID" in case["problem"]


@pytest.mark.parametrize("content", [b"", bytes(2000)], ids=["empty", "zero-filled"])
def test_blank_slice_files_are_reported_and_other_files_are_ignored(tmp_path, content):
    write_series(tmp_path, make_small_series())
    (tmp_path / "LOCKFILE").write_bytes(content)
    assert read_scan(tmp_path).diagnostics.rejection_reasons == ()
    for name in ("I6", "last.dcm"):
        (tmp_path / name).write_bytes(content)
    file_set = FileSet.from_paths([tmp_path])
    assert file_set.ignored_files == [tmp_path / "LOCKFILE"]
    (reason,) = read_scan(file_set.stacks[0].files).diagnostics.rejection_reasons
    assert "unreadable files (2)" in reason
