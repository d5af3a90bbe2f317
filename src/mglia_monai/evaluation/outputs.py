"""The output files of an evaluation. They contain no path and no patient identifier."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mglia_monai.data.cases import get_patient_id
from mglia_monai.evaluation.case_score import CaseScore
from mglia_monai.reports.metrics_page import PAGE_TITLE, render_metrics_page
from mglia_monai.utils.errors import InputError
from mglia_monai.utils.files import write_csv, write_json, write_text

METRICS_FILE = "metrics.json"
LESIONS_FILE = "lesions.csv"
PAGE_FILE = "metrics.html"

_LESION_COLUMNS = (
    *("prediction", "case", "patient", "subset", "outcome", "size", "max_diameter_mm", "volume_mm3"),
    *("center_r_mm", "center_a_mm", "center_s_mm", "dice", "score", "in_skipped_region"),
    *("site", "predicted_max_diameter_mm", "predicted_volume_mm3"),
)
# What each file contains near its start if an evaluation wrote it.
_SIGNATURES = {
    METRICS_FILE: b'"protocol": {',
    LESIONS_FILE: b"prediction,case,patient,subset,outcome,",
    PAGE_FILE: f"<title>{PAGE_TITLE}</title>".encode(),
}
_SIGNATURE_SEARCH_BYTES = 512


def require_replaceable_outputs(directory: Path) -> None:
    """Check that writing to `directory` replaces only the files of a previous evaluation.

    Raises:
        InputError: if it is a file, or contains a file of the user's with the name of an output.
    """
    if directory.is_file():
        raise InputError(f"the output directory {directory} is a file; choose another path")
    for name, signature in _SIGNATURES.items():
        path = directory / name
        if path.exists() and (path.is_dir() or signature not in path.read_bytes()[:_SIGNATURE_SEARCH_BYTES]):
            raise InputError(f"{path} exists and was not written by an evaluation; choose another output directory")


def write_outputs(directory: Path, metrics: dict[str, Any], scores: Mapping[str, Sequence[CaseScore]]) -> None:
    """Write `metrics.json`, `lesions.csv` and `metrics.html`.

    Args:
        directory: the output directory.
        metrics: the content of `metrics.json`.
        scores: the scored cases of each prediction set, by name.
    """
    patient_numbers: dict[str, int] = {}
    rows = []
    for name, case_scores in scores.items():
        for score in case_scores:
            case_cells = {
                "prediction": name,
                "case": score.case["case"],
                "patient": patient_numbers.setdefault(get_patient_id(score.case), len(patient_numbers) + 1),
                "subset": score.case.get("subset"),
                "site": score.case.get("site"),
            }
            rows += [case_cells | row for row in score.lesion_rows]
    write_json(directory / METRICS_FILE, metrics)
    write_csv(directory / LESIONS_FILE, _LESION_COLUMNS, rows)
    write_text(directory / PAGE_FILE, render_metrics_page(metrics))
