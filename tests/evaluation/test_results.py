"""`mglia evaluate` on result directories, whose `findings.json` has scores, fingerprints and provenance."""

import json
import shutil

import nibabel as nib
import numpy as np
import pytest
from support import CONFIGS, ORIENTATIONS, make_sphere, read_rows, read_voxels, run_bundle, run_mglia, save_nifti

from mglia_monai.evaluation.cohort import evaluate_cohort
from mglia_monai.geometry.lesions import find_lesions
from mglia_monai.geometry.volume import Volume
from mglia_monai.records.candidates import Candidate, StoredCandidate
from mglia_monai.utils.errors import InputError

SHAPE = (40, 20, 20)
CENTERS = {"a": (10, 10, 10), "b": (28, 10, 10)}
MODEL = {"name": "model", "version": "1", "trained_on": "<test data>", "weights_sha256": "0" * 64}


@pytest.fixture(scope="module")
def measured_cohort(tmp_path_factory):
    """A dataset of two scans, and results whose masks are smaller than the labels and have stored scores."""
    root = tmp_path_factory.mktemp("cohort")
    for case, center in CENTERS.items():
        label = make_sphere(SHAPE, center, 4)
        scan_path = save_nifti(root / "dataset" / "imagesTs" / f"{case}.nii.gz", (40 + 300 * label).astype(np.int16))
        save_nifti(root / "dataset" / "labelsTs" / f"{case}.nii.gz", label.astype(np.uint8))
        mask_path = save_nifti(root / "mask.nii.gz", make_sphere(SHAPE, center, 3).astype(np.uint8))
        assert run_mglia("measure", scan_path, mask_path, "-o", root / "results") == 0
        path = root / "results" / case / "findings.json"
        content = json.loads(path.read_text()) | {"model": MODEL, "mask_origin": "model", "threshold": 0.65}
        content["findings"][0]["score"] = 0.9
        path.write_text(json.dumps(content))
    return root


@pytest.fixture
def directories(measured_cohort, tmp_path):
    """Copies of the results and of the dataset, and a directory for the outputs."""
    root = shutil.copytree(measured_cohort, tmp_path / "cohort")
    return root / "results", root / "dataset", root / "scores"


def test_model_and_threshold_are_reported(directories):
    assert evaluate_cohort(*directories)["models"] == [MODEL | {"threshold": 0.65}]
    page = (directories[2] / "metrics.html").read_text(encoding="utf-8")
    assert "Score threshold: 0.65" in page
    assert "&lt;test data&gt;" in page


def test_froc_continues_through_stored_candidates(directories):
    results, _, _ = directories
    (lesion,) = find_lesions(Volume(make_sphere(SHAPE, CENTERS["b"], 2), np.eye(4)))
    path = results / "a" / "findings.json"
    candidates = [StoredCandidate.from_candidate(Candidate(lesion, 0.3)).to_json()]
    path.write_text(json.dumps(json.loads(path.read_text()) | {"candidates": candidates}))
    expected = {"score": [0.9, 0.3], "false_positives_per_scan": [0, 0.5], "sensitivity": [1, 1]}
    assert evaluate_cohort(*directories)["curves"]["froc"] == expected


def test_results_are_paired_with_renamed_scans_by_fingerprint(directories):
    for subdirectory in directories[1].iterdir():
        temporary_path = (subdirectory / "a.nii.gz").rename(subdirectory / "temporary")
        (subdirectory / "b.nii.gz").rename(subdirectory / "a.nii.gz")
        temporary_path.rename(subdirectory / "c.nii.gz")
    assert evaluate_cohort(*directories)["lesion"]["found"] == 2


def test_result_of_another_scan_with_the_same_name_is_an_error(directories):
    path = directories[1] / "imagesTs" / "a.nii.gz"
    save_nifti(path, read_voxels(path) + 5)
    with pytest.raises(InputError, match="a in results: the result of that name was made from another scan"):
        evaluate_cohort(*directories)


def test_one_result_is_not_scored_for_two_cases(directories):
    for subdirectory in directories[1].iterdir():
        shutil.copy(subdirectory / "a.nii.gz", subdirectory / "duplicate.nii.gz")
    with pytest.raises(InputError, match="duplicate in results: the result a also belongs to another case"):
        evaluate_cohort(*directories)


def test_label_off_the_enhanced_vessels_is_an_error(directories):
    path = directories[1] / "labelsTs" / "a.nii.gz"
    save_nifti(path, read_voxels(path)[::-1])
    with pytest.raises(InputError, match=r"a in results: .* off the enhanced vessels"):
        evaluate_cohort(*directories)


@pytest.mark.parametrize("is_measured", [False, True])
def test_corrected_result_is_scored_by_its_original_mask(directories, is_measured):
    results, dataset, output = directories
    shutil.copy(dataset / "labelsTs" / "a.nii.gz", results / "a" / "a_seg.nii.gz")
    if is_measured:
        assert run_mglia("measure", results) == 0
    expected_recall = make_sphere(SHAPE, CENTERS["a"], 3).sum() / make_sphere(SHAPE, CENTERS["a"], 4).sum()

    against_dataset = evaluate_cohort(results, dataset, output, exclude="b")
    against_reader = evaluate_cohort(results, results, output)

    assert against_dataset["voxel"]["recall"] == against_reader["voxel"]["recall"] == pytest.approx(expected_recall)
    assert [row["score"] for row in read_rows(output, "lesions.csv")] == ["0.9"]


def test_training_scans_are_excluded_under_another_name_and_orientation(run, dataset, tmp_path):
    for kind in ("images", "labels"):
        (tmp_path / kind).mkdir()
        for path in dataset.glob(f"{kind}Tr/*"):
            nib.save(nib.load(path).as_reoriented(ORIENTATIONS[13]), tmp_path / kind / f"new{path.name[:8]}.nii")
    assert run_mglia("segment", tmp_path / "images", "-o", tmp_path / "results", "--bundle", run) == 0

    metrics = evaluate_cohort(tmp_path / "results", tmp_path / "labels", tmp_path / "scores")

    roles = {f"new{row['case']}": row["role"] for row in read_rows(run, "split.csv")}
    assert metrics["left_out"]["trained_on"] == [case for case in roles if roles[case] == "training"]
    assert metrics["used_in_validation"] == [case for case in roles if roles[case] == "validation"]
    assert metrics["scan"]["count"] == len(metrics["used_in_validation"]) > 0


@pytest.mark.parametrize(("options", "is_air_skipped"), [([], True), (["--exhaustive"], False)])
def test_lesions_in_skipped_regions_are_counted(tmp_path, options, is_air_skipped):
    shape = (60, 20, 20)
    affine = np.diag([-1.0, 1, 1, 1])
    hu = np.where(np.indices(shape)[0] < 25, 40, -1000).astype(np.int16)
    label = make_sphere(shape, (10, 10, 10), 2) | make_sphere(shape, (50, 10, 10), 2)
    save_nifti(tmp_path / "labels" / "a.nii", label.astype(np.uint8), affine)
    scan_path = save_nifti(tmp_path / "a.nii", hu, affine)
    assert run_mglia("segment", scan_path, "-o", tmp_path / "results", "--force", *options) == 0

    metrics = evaluate_cohort(tmp_path / "results", tmp_path / "labels", tmp_path)

    assert metrics["lesion"]["in_skipped_regions"] == int(is_air_skipped)
    rows = [row for row in read_rows(tmp_path, "lesions.csv") if row["outcome"] != "false positive"]
    assert {row["center_r_mm"]: row["in_skipped_region"] for row in rows} == {
        "-50.0": str(is_air_skipped),
        "-10.0": "False",
    }


def test_evaluation_workflow_matches_the_command(dataset, tmp_path):
    run_bundle("evaluation", str(CONFIGS / "evaluate.json"), dataset_dir=str(dataset), output_dir=str(tmp_path))
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics == evaluate_cohort(tmp_path / "predictions", dataset, tmp_path / "command")
    assert metrics["simulated"]
    assert metrics["scan"]["count"] == 6
    assert metrics["voxel"]["auc"] > 0.9
