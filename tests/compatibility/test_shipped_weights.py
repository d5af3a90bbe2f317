"""The shipped weights give the pinned masks and findings on stored scans.

When new weights ship, regenerate the expected values in `shipped_weights/`, and review the diff:

    PYTHONPATH=tests python -m compatibility.test_shipped_weights
"""

import tempfile
from pathlib import Path

import pytest
from compatibility.helpers import CASE_NAMES, assert_case_matches, get_scan_path, run_mglia, store_expected_results

EXPECTED_DIRECTORY = Path(__file__).resolve().parent / "shipped_weights"


def segment_scans(output_directory):
    run_mglia("segment", *map(get_scan_path, CASE_NAMES), "-o", output_directory, "--device", "cpu")
    return output_directory


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return segment_scans(tmp_path_factory.mktemp("results"))


@pytest.mark.parametrize("case_name", CASE_NAMES)
def test_shipped_weights_give_expected_result(results, case_name):
    assert_case_matches(results, EXPECTED_DIRECTORY, case_name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as output_directory:
        store_expected_results(segment_scans(Path(output_directory)), EXPECTED_DIRECTORY)
