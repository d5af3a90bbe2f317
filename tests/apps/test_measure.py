"""Measuring corrections and the masks of other methods."""

import shutil

import nibabel as nib
import numpy as np
import pytest
from dicom_files import make_series_from_image, write_series
from nibabel.affines import from_matvec
from result_builders import SCORE, SHAPE, make_mask, make_result, read_files, read_findings_json, save_phantom
from scipy.spatial.transform import Rotation
from support import ORIENTATIONS, read_rows, read_voxels, run_mglia, save_nifti

from mglia_monai.apps.label_studies import prepare_label_studies
from mglia_monai.data.case_validation import load_validated_case
from mglia_monai.data.layouts import list_cases
from mglia_monai.geometry.lesions import find_lesions
from mglia_monai.geometry.volume import Volume
from mglia_monai.io.reader import read_scan
from mglia_monai.records.candidates import Candidate
from mglia_monai.results.result import Result
from mglia_monai.utils.errors import InputError

CORRECTED_MASK = make_mask() | make_mask(2, center=(23, 1, 1))


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scans")
    save_phantom(directory / "a.nii")
    save_phantom(directory / "b.nii", seed=1)
    return directory


@pytest.fixture(scope="module")
def stored_output(scans, tmp_path_factory):
    directory = tmp_path_factory.mktemp("results")
    vessel_map = np.zeros(SHAPE, np.uint8)
    vessel_map[5] = 2
    make_result(scans / "a.nii").add_vessels(Volume(vessel_map, np.eye(4))).save(directory)
    make_result(scans / "b.nii", has_finding=False).save(directory)
    return directory


@pytest.fixture
def output(stored_output, tmp_path):
    return shutil.copytree(stored_output, tmp_path / "out")


def save_reoriented(path, mask):
    """Save `mask` in another storage order, as an editor may."""
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(mask, np.eye(4)).as_reoriented(ORIENTATIONS[13]), path)
    return path


def test_edit_in_place_is_measured_and_original_is_preserved(output):
    mask_path = output / "a/a_seg.nii.gz"
    original_mask = mask_path.read_bytes()
    original = read_findings_json(output / "a")
    for mask in (make_mask(3), CORRECTED_MASK):
        edited_mask = save_reoriented(mask_path, mask).read_bytes()
        assert run_mglia("measure", output) == 0
        assert mask_path.read_bytes() == edited_mask
        assert (output / "a/original/a_seg.nii.gz").read_bytes() == original_mask
        assert read_findings_json(output / "a/original") == original

    corrected = read_findings_json(output / "a")
    added_finding, kept_finding = corrected["findings"]
    assert kept_finding == original["findings"][0]
    assert (added_finding["score"], added_finding["cut_by_edge"]) == (None, True)
    assert (corrected["model"], corrected["threshold"]) == (original["model"], 0.5)
    assert {row["case"]: row["mask"] for row in read_rows(output)} == {"a": "corrected", "b": "model"}
    assert "truncates" in read_rows(output)[0]["message"]
    vessel_map = read_voxels(output / "a/a_vessels.nii.gz")
    assert (vessel_map[CORRECTED_MASK == 1] == 1).all()
    assert (vessel_map[5] == 2).all()


def test_score_goes_to_overlapping_lesion_and_not_to_added_neighbor(output):
    mask = make_mask(1)
    mask[12, 6:19, 14] = 1  # Its centroid is within its own radius of the finding's.
    save_nifti(output / "a/a_seg.nii.gz", mask)
    assert run_mglia("measure", output) == 0
    findings = read_findings_json(output / "a")["findings"]
    assert [(finding["volume_mm3"], finding["score"]) for finding in findings] == [(13, None), (7, SCORE)]


def test_correction_in_qform_frame_is_measured_in_sform_frame_and_is_training_data(scans, tmp_path):
    image = nib.Nifti1Image(read_voxels(scans / "a.nii"), np.eye(4))
    qform = from_matvec(Rotation.from_rotvec([0, 0, 1.2]).as_matrix(), [5.3, 6, 7])
    image.set_qform(qform, code="scanner")
    nib.save(image, tmp_path / "a.nii")
    case_directory = make_result(tmp_path / "a.nii").save(tmp_path / "out")
    expected_mask = make_mask(2, center=(11, 13, 10))
    save_nifti(case_directory / "a_seg.nii.gz", expected_mask, qform)

    assert run_mglia("measure", tmp_path / "out") == 0
    (finding,) = read_findings_json(case_directory)["findings"]
    assert (finding["center_ras_mm"], finding["score"]) == (pytest.approx([11, 13, 10], abs=0.01), SCORE)
    _, classes, _ = load_validated_case(list_cases(tmp_path / "out")[0], False, "--force")
    np.testing.assert_array_equal(classes.voxels, expected_mask)


def test_findings_of_scan_in_meters_keep_their_scores(scans, tmp_path):
    image = nib.Nifti1Image(read_voxels(scans / "a.nii"), np.diag([1e-3, 1e-3, 1e-3, 1]))
    image.header.set_xyzt_units("meter")
    nib.save(image, tmp_path / "a.nii")
    scan = read_scan(tmp_path / "a.nii")
    mask = Volume(make_mask() | make_mask(1, center=(5, 5, 5)), scan.affine)
    candidates = list(
        map(Candidate, sorted(find_lesions(mask), key=lambda lesion: lesion.volume_mm3), (0.6, 0.9), strict=True)
    )
    description = make_result(tmp_path / "a.nii", has_finding=False)
    case_directory = Result.from_mask(description.source, scan, mask, description, candidates).save(tmp_path / "out")
    save_nifti(case_directory / "a_seg.nii.gz", mask.voxels, scan.affine)
    assert run_mglia("measure", tmp_path / "out") == 0
    content = read_findings_json(case_directory)
    assert (content["mask_origin"], [finding["score"] for finding in content["findings"]]) == ("corrected", [0.9, 0.6])


def test_vessel_map_keeps_its_position_if_scan_is_stored_in_another_order(scans, output, tmp_path):
    scan_path = tmp_path / "a.nii"
    nib.save(nib.load(scans / "a.nii").as_reoriented(ORIENTATIONS[4]), scan_path)
    assert run_mglia("measure", scan_path, save_nifti(tmp_path / "mask.nii", make_mask(3)), "-o", output) == 0
    vessel_map = nib.as_closest_canonical(nib.load(output / "a/a_vessels.nii.gz")).get_fdata()
    assert set(np.nonzero(vessel_map == 2)[0]) == {5}


def test_other_account_recovers_corrections_of_moved_scans_with_one_name(tmp_path, monkeypatch, caplog):
    def set_account(name):
        monkeypatch.setattr("mglia_monai.data.sources.user_state_path", lambda *_, **__: tmp_path / name)

    set_account("first")
    for seed in (0, 1):
        scan_path = save_phantom(tmp_path / f"scans/{seed}/cta.nii", seed, is_enhanced=False)
        case_name = make_result(scan_path, has_finding=False).save(tmp_path / "out").name
    scans = (tmp_path / "scans").rename(tmp_path / "moved scans")
    output = (tmp_path / "out").rename(tmp_path / "moved results")
    save_nifti(output / case_name / f"{case_name}_seg.nii.gz", make_mask())

    set_account("second")
    with pytest.raises(SystemExit, match="1 of 1 corrections failed"):
        run_mglia("measure", output)
    assert "no path for the case" in caplog.text
    assert "run `mglia segment` on the scan" in caplog.text
    for _ in range(2):
        assert run_mglia("segment", scans, "-o", output) == 0
    assert run_mglia("measure", output) == 0
    assert [(row["case"], row["mask"]) for row in read_rows(output)] == [("cta", "model"), (case_name, "corrected")]


def test_review_directory_of_other_account_is_reported(output, monkeypatch, caplog):
    (output / "review").mkdir()
    monkeypatch.setattr("os.access", lambda path, *_, **__: path != output / "review")
    assert run_mglia("measure", output) == 0
    assert f"Skipped the labels in {output / 'review'}" in caplog.text


def test_only_reviewed_masks_are_training_data_and_final_labels(output, scans):
    with pytest.raises(InputError, match="reviewed"):
        list_cases(output)
    studies = prepare_label_studies(output)
    np.testing.assert_array_equal(read_voxels(studies / "b.nii.gz"), read_voxels(scans / "b.nii"))
    assert sorted(read_files(studies / "labels")) == ["original/a.nii.gz", "original/b.nii.gz"]

    save_reoriented(studies / "labels/final/b.nii.gz", make_mask())
    assert [case["case"] for case in list_cases(output)] == ["b"]
    save_reoriented(output / "a/a_seg.nii.gz", make_mask(3))
    prepare_label_studies(output)
    np.testing.assert_array_equal(read_voxels(output / "b/b_seg.nii.gz"), make_mask())
    assert [case["case"] for case in list_cases(output)] == [case["case"] for case in list_cases(studies)] == ["a", "b"]


def test_dicom_case_is_found_again_for_review(scans, tmp_path):
    image = nib.Nifti1Image(read_voxels(scans / "a.nii"), np.diag([-1, -1, 1, 1]))
    series = write_series(tmp_path / "export/series", make_series_from_image(image))
    archive = shutil.make_archive(str(series), "zip", series)
    mask_path = save_nifti(tmp_path / "mask.nii", np.zeros(SHAPE, np.uint8), image.affine)
    for name, source in (("directory", series), ("archive", archive)):
        assert run_mglia("measure", source, mask_path, "-o", tmp_path / name) == 0
        (review_scan,) = prepare_label_studies(tmp_path / name).glob("*.nii.gz")
        np.testing.assert_array_equal(read_voxels(review_scan), image.dataobj)


def test_conflicting_edit_and_submission_are_both_rejected(output):
    save_reoriented(output / "review/labels/final/a.nii.gz", make_mask(3))
    edited_mask = save_nifti(output / "a/a_seg.nii.gz", make_mask(1)).read_bytes()
    with pytest.raises(SystemExit, match="1 of 1 corrections failed: a"):
        run_mglia("measure", output)
    assert (output / "a/a_seg.nii.gz").read_bytes() == edited_mask
    assert read_rows(output)[0]["message"].startswith("a/a_seg.nii.gz and review/labels/final/a.nii.gz have both been")


def test_submission_for_another_scan_is_not_applied(output):
    save_phantom(output / "review/a.nii.gz", seed=2)
    save_nifti(output / "review/labels/final/a.nii.gz", make_mask(3))
    expected_files = read_files(output / "a")
    with pytest.raises(SystemExit):
        run_mglia("measure", output)
    assert read_files(output / "a") == expected_files
    assert "different scan" in read_rows(output)[0]["message"]


def test_given_mask_is_measured_without_model_and_kept_by_segment(scans, tmp_path, caplog):
    output = tmp_path / "out"
    for radius in (1, 2.5):
        mask_path = save_nifti(tmp_path / "mask.nii", make_mask(radius) * 255)
        assert run_mglia("measure", scans / "a.nii", mask_path, "-o", output) == 0
    content = read_findings_json(output / "a")
    assert (content["mask_origin"], content["model"]["trained_on"], content["threshold"]) == ("given", None, None)
    assert [finding["volume_mm3"] for finding in content["findings"]] == [81]
    np.testing.assert_array_equal(read_voxels(output / "a/a_seg.nii.gz"), make_mask(), strict=True)

    expected_files = read_files(output / "a")
    assert run_mglia("segment", scans / "a.nii", "-o", output) == 0
    assert read_files(output / "a") == expected_files
    assert "a: skipped: its mask was edited or supplied" in caplog.text


def test_second_given_mask_does_not_replace_correction(scans, output, tmp_path):
    first_path = save_reoriented(tmp_path / "first.nii", make_mask(3))
    second_path = save_nifti(tmp_path / "second.nii", make_mask(1))
    assert run_mglia("measure", scans / "a.nii", first_path, "-o", output) == 0
    assert (output / "a/original").is_dir()
    assert run_mglia("measure", scans / "a.nii", second_path, "-o", output) == 1
    np.testing.assert_array_equal(read_voxels(output / "a/a_seg.nii.gz"), make_mask(3))


def test_label_value_that_occurs_nowhere_is_rejected(scans, tmp_path, capsys):
    mask_path = save_nifti(tmp_path / "mask.nii", make_mask())
    assert run_mglia("measure", scans / "a.nii", mask_path, "-o", tmp_path / "out", "--label-values", 2) == 1
    assert "--label-values selects 2" in capsys.readouterr().err
