"""A result directory that release 0.4.0 wrote, with one model case and one corrected case, stays usable."""

import contextlib
import csv
import shutil

import pytest
from compatibility.helpers import (
    CORRECTED_CASE,
    DATASET_DIRECTORY,
    DATASET_PLACEHOLDER,
    FIXTURE_DIRECTORY,
    HELD_OUT_CASE,
    MODEL_CASE,
    assert_case_matches,
    assert_values_match,
    get_mask_path,
    get_scan_path,
    read_files,
    read_findings_file,
    read_json,
    replace_mask,
    replace_source_paths,
    run_mglia,
)


@pytest.fixture
def results(tmp_path):
    shutil.unpack_archive(FIXTURE_DIRECTORY / "results.tar.xz", tmp_path)
    replace_source_paths(tmp_path / "results", DATASET_PLACEHOLDER, DATASET_DIRECTORY)
    return tmp_path / "results"


def read_rows(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))


def test_measure_without_edits_rebuilds_same_table_and_preserves_cases(results):
    expected_rows = read_rows(results / "findings.csv")
    expected_files = [read_files(results / name) for name in (MODEL_CASE, CORRECTED_CASE)]
    (results / "findings.csv").unlink()
    run_mglia("measure", results)
    actual_rows = read_rows(results / "findings.csv")
    assert [{column: row[column] for column in expected_rows[0]} for row in actual_rows] == expected_rows
    assert [read_files(results / name) for name in (MODEL_CASE, CORRECTED_CASE)] == expected_files


def test_measure_after_edit_records_correction_and_preserves_original(results):
    original_mask = get_mask_path(results, MODEL_CASE).read_bytes()
    original = read_findings_file(results, MODEL_CASE)
    replace_mask(results, MODEL_CASE)
    run_mglia("measure", results)
    corrected = read_findings_file(results, MODEL_CASE)
    assert (original["mask_origin"], corrected["mask_origin"]) == ("model", "corrected")
    assert corrected["model"] == original["model"]
    assert corrected["findings"][0]["score"] == original["findings"][0]["score"]
    assert corrected["findings"][0]["volume_mm3"] != original["findings"][0]["volume_mm3"]
    assert (results / MODEL_CASE / "original" / f"{MODEL_CASE}_seg.nii.gz").read_bytes() == original_mask
    assert read_json(results / MODEL_CASE / "original/findings.json") == original


def test_measuring_corrected_case_again_gives_stored_measurements(results, tmp_path):
    expected_directory = results.copy(tmp_path / "expected")
    (results / CORRECTED_CASE / "report.html").unlink()
    run_mglia("measure", results, "--overwrite")
    assert (results / CORRECTED_CASE / "report.html").is_file()
    assert_case_matches(results, expected_directory, CORRECTED_CASE)


def test_evaluate_scores_both_cases(results, tmp_path):
    selection = ["--subset", "train", "--exclude", HELD_OUT_CASE]
    run_mglia("evaluate", "--pred", results, "--truth", DATASET_DIRECTORY, *selection, "-o", tmp_path / "scores")
    metrics = read_json(tmp_path / "scores/metrics.json")
    assert (metrics["scan"]["count"], metrics["lesion"]["found"]) == (2, 2)
    assert_values_match(metrics["models"], [read_findings_file(results, MODEL_CASE)["model"]])


def test_check_accepts_only_corrected_case_as_training_data(results, tmp_path):
    run_mglia("check", results, "-o", tmp_path / "checked")
    assert [row["case"] for row in read_rows(tmp_path / "checked/cases.csv")] == [CORRECTED_CASE]


def test_rerun_with_other_weights_replaces_model_case_and_preserves_corrected_mask(results):
    bundle = FIXTURE_DIRECTORY / "bundle"
    corrected_mask = get_mask_path(results, CORRECTED_CASE).read_bytes()
    corrected_findings = read_findings_file(results, CORRECTED_CASE)
    scans = [get_scan_path(name) for name in (MODEL_CASE, CORRECTED_CASE)]
    with contextlib.suppress(SystemExit):  # The command may report the skipped case as a failure.
        run_mglia("segment", *scans, "-o", results, "--bundle", bundle, "--device", "cpu")
    assert sorted(path.name for path in results.glob("sim*")) == [MODEL_CASE, CORRECTED_CASE]
    weights_sha256 = read_json(bundle / "configs/metadata.json")["weights_sha256"]
    assert read_findings_file(results, MODEL_CASE)["model"]["weights_sha256"] == weights_sha256
    assert get_mask_path(results, CORRECTED_CASE).read_bytes() == corrected_mask
    assert read_findings_file(results, CORRECTED_CASE) == corrected_findings
