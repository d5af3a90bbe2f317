"""Helpers of the compatibility tests. They use documented interfaces only, so that they run with any release."""

import json
import math
import sys
from pathlib import Path
from unittest import mock

import monai.bundle
import nibabel as nib
import numpy as np
import pytest

from mglia_monai.cli import main

FIXTURE_DIRECTORY = Path(__file__).resolve().parent / "format_1"
DATASET_DIRECTORY = FIXTURE_DIRECTORY / "dataset"
DATASET_PLACEHOLDER = "{dataset_directory}"
CASE_NAMES = ("sim0_000", "sim0_001", "sim0_002")
MODEL_CASE = "sim0_000"
CORRECTED_CASE = "sim0_001"
HELD_OUT_CASE = "sim0_002"  # The stored bundle was trained on the other two.

# The tolerances admit other CPUs and inference runtimes, which can flip a few voxels at a lesion's boundary.
_MAX_CHANGED_VOXEL_FRACTION = 0.02
_SCORE_TOLERANCE = 0.01
_RELATIVE_TOLERANCE = 0.03
_ABSOLUTE_TOLERANCE = 0.03
_POSITION_TOLERANCE_MM = 0.2
# About one voxel: 0.4.0 measured candidates between voxel centers, and findings on an intensity-refined mesh.
_DIAMETER_TOLERANCE_MM = 0.8
# 0.4.0 gave smaller lesions a wrong surface, so only the values that do not depend on the surface are compared.
_MIN_SURFACE_DIAMETER_MM = 3
_MASK_DERIVED_KEYS = ("score", "center_ras_mm", "volume_mm3", "max_diameter_mm", "mean_hu", "cut_by_edge", "voxels")


def run_mglia(*arguments):
    """Run the `mglia` command in this process, and assert that it succeeds."""
    exit_code = main([str(argument) for argument in arguments])
    assert exit_code == 0, f"mglia {arguments[0]} returned exit code {exit_code}"


def run_workflow(run_id, config_file, **overrides):
    """Run `python -m monai.bundle run` in this process, preserving its logging setup and exception hook."""
    with mock.patch.object(sys, "excepthook"):
        monai.bundle.run(run_id, config_file=str(config_file), logging_file=False, **overrides)


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def write_json(path, content):
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def read_files(directory):
    """Return the bytes of each file under `directory`, by relative path."""
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def get_scan_path(case_name):
    return DATASET_DIRECTORY / "imagesTr" / f"{case_name}.nii.gz"


def get_mask_path(result_directory, case_name):
    return result_directory / case_name / f"{case_name}_seg.nii.gz"


def read_findings_file(result_directory, case_name):
    return read_json(result_directory / case_name / "findings.json")


def replace_mask(result_directory, case_name):
    """Overwrite the case's mask with its ground truth, as a reviewer's correction would."""
    nib.save(
        nib.load(DATASET_DIRECTORY / "labelsTr" / f"{case_name}.nii.gz"), get_mask_path(result_directory, case_name)
    )


def replace_source_paths(directory, old_prefix, new_prefix):
    """Replace a path prefix in the `sources.csv` of a result or run directory."""
    path = directory / "sources.csv"
    path.write_bytes(path.read_bytes().replace(str(old_prefix).encode(), str(new_prefix).encode()))


def store_expected_results(result_directory, expected_directory):
    """Copy only the mask and `findings.json` of each case, preserving the layout."""
    for path in [*result_directory.glob("*/findings.json"), *result_directory.glob("*/*_seg.nii.gz")]:
        target = expected_directory / path.relative_to(result_directory)
        target.parent.mkdir(parents=True, exist_ok=True)
        path.copy(target)


def assert_masks_match(actual, expected):
    """Compare two nibabel images."""
    np.testing.assert_allclose(actual.affine, expected.affine, atol=1e-4)
    actual_voxels = np.asarray(actual.dataobj)
    expected_voxels = np.asarray(expected.dataobj)
    assert (actual_voxels.shape, actual_voxels.dtype) == (expected_voxels.shape, expected_voxels.dtype)
    assert expected_voxels.any()
    changed_count = np.count_nonzero(actual_voxels != expected_voxels)
    voxel_count = np.count_nonzero(expected_voxels)
    assert changed_count <= _MAX_CHANGED_VOXEL_FRACTION * voxel_count, f"{changed_count} of {voxel_count} voxels differ"


def assert_values_match(actual, expected, path="$"):
    """Compare JSON values recursively, floats within a tolerance. `actual` may have additional keys."""
    message = f"{path}: expected {expected!r}, got {actual!r}"
    if isinstance(expected, dict):
        assert actual.keys() >= expected.keys(), message
        is_tiny_lesion = expected.get("max_diameter_mm", math.inf) < _MIN_SURFACE_DIAMETER_MM
        for key, value in expected.items():
            if is_tiny_lesion and key not in _MASK_DERIVED_KEYS:
                continue
            assert_values_match(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), message
        for index, value in enumerate(expected):
            assert_values_match(actual[index], value, f"{path}[{index}]")
    elif not isinstance(expected, float):
        assert actual == expected, message
    elif path.endswith(".score"):
        assert actual == pytest.approx(expected, abs=_SCORE_TOLERANCE), message
    elif path.endswith(".max_diameter_mm"):
        assert actual == pytest.approx(expected, abs=_DIAMETER_TOLERANCE_MM), message
    elif "_ras_mm[" in path:
        assert actual == pytest.approx(expected, abs=_POSITION_TOLERANCE_MM), message
    else:
        assert actual == pytest.approx(expected, rel=_RELATIVE_TOLERANCE, abs=_ABSOLUTE_TOLERANCE), message


def assert_case_matches(result_directory, expected_directory, case_name):
    """Compare a case's mask and `findings.json`, except for the warnings' wording and release-dependent values."""
    assert_masks_match(*(nib.load(get_mask_path(root, case_name)) for root in (result_directory, expected_directory)))
    actual = read_findings_file(result_directory, case_name)
    expected = read_findings_file(expected_directory, case_name)
    assert len(actual["warnings"]) == len(expected.pop("warnings"))
    del expected["made_from"]["settings_sha256"], expected["mask_sha256"], expected["model"]["version"]
    assert_values_match(actual, expected)
