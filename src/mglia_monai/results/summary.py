"""`findings.csv` and `index.html`, which summarize the cases of a result directory."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from mglia_monai.records.case_files import (
    INDEX_FILE,
    TABLE_FILE,
    CaseFiles,
    is_result_directory,
    list_case_directories,
)
from mglia_monai.records.findings import Measurements
from mglia_monai.records.findings_file import FindingsFile
from mglia_monai.reports.pages import write_index
from mglia_monai.results.generated_files import Manifest, find_backup_path
from mglia_monai.utils.errors import InputError
from mglia_monai.utils.files import copy_file, read_json, write_csv

logger = logging.getLogger(__name__)

_CENTER_COLUMNS = ("center_r_mm", "center_a_mm", "center_s_mm")
_MEASUREMENT_COLUMNS = tuple(field.name for field in fields(Measurements) if "_ras" not in field.name)
_COLUMNS = (
    *("case", "status", "finding", "score"),
    *_CENTER_COLUMNS,
    *_MEASUREMENT_COLUMNS,
    *("mask", "message", "series", "trained_on", "weights_sha256", "threshold", "case_score"),
)
# Text that identifies the unedited files of release 0.4.0, which wrote no manifest.
_SIGNATURES = {TABLE_FILE: b",trained_on,weights_sha256\r\n", INDEX_FILE: b"<title>Aneurysm findings</title>"}


def reserve_summary_files(directory: Path) -> None:
    """Before the first result is written, check that the summary will not replace an unrelated file.

    Raises:
        InputError: if `directory` has a `findings.csv` or an `index.html` of the user's.
    """
    manifest = Manifest(directory)
    if manifest.exists or is_result_directory(directory):
        return
    if paths := _list_user_files(directory, manifest):
        raise InputError(
            f"the results would replace {' and '.join(map(str, paths))}, which mglia did not write; "
            "choose another output directory, or move the file"
        )
    manifest.record_files(directory / name for name in _SIGNATURES)


def write_summary(directory: Path, failures: Mapping[str, str]) -> None:
    """Rebuild `findings.csv` and `index.html` from the case directories. A version that the user edited is kept.

    Args:
        directory: the result directory. The caller must hold its lock.
        failures: the reasons by case name of failures that may have no `failure.json`.
    """
    manifest = Manifest(directory)
    for path in _list_user_files(directory, manifest):
        backup_path = find_backup_path(path)
        copy_file(path, backup_path)
        logger.warning("%s was edited, so your version is kept as %s.", path, backup_path.name)
    case_names = sorted({*failures, *(path.name for path in list_case_directories(directory))})
    entries = [entry for name in case_names for entry in _list_entries(CaseFiles(directory / name), failures.get(name))]
    write_csv(directory / TABLE_FILE, _COLUMNS, (row for entry in entries for row in _list_rows(entry)))
    write_index(directory / INDEX_FILE, entries)
    manifest.record_files(directory / name for name in _SIGNATURES)


def _list_user_files(directory: Path, manifest: Manifest) -> list[Path]:
    paths = [directory / name for name in _SIGNATURES if (directory / name).is_file()]
    if manifest.exists:
        return [path for path in paths if not manifest.is_generated(path)]
    return [path for path in paths if _SIGNATURES[path.name] not in path.read_bytes()]


def _list_entries(files: CaseFiles, failure_reason: str | None) -> Iterator[dict[str, Any]]:
    """Yield a case's failure and its result, each as JSON with `status` and `message`.

    After a failure, the previous result counts only if its mask is the user's. Otherwise it is stale.
    """
    failure_reason = failure_reason or _read_failure_reason(files)
    try:
        stored = files.read_findings()
    except InputError:
        stored = None
        failure_reason = f"cannot read its {files.findings.name}; segment the scan again with --overwrite"
    if stored and not files.mask.is_file():
        stored = None
        failure_reason = failure_reason or "its mask has been removed; segment the scan again"
    if failure_reason:
        yield {"case": files.case, "status": "failed", "message": failure_reason, "findings": []}
    if stored and (not failure_reason or files.has_user_mask):
        yield stored.to_json() | {
            "case": files.case,
            "status": _get_status(stored),
            "mask": "edited, not yet measured" if files.is_edited else stored.mask_origin.value,
            "message": " ".join(stored.warnings),
        }


def _read_failure_reason(files: CaseFiles) -> str | None:
    try:
        return str(read_json(files.failure)["reason"]) if files.failure.is_file() else None
    except (InputError, KeyError, TypeError) as _:
        return f"cannot read its {files.failure.name}; segment the scan again"


def _get_status(stored: FindingsFile) -> str:
    if stored.findings:
        return "finding"
    return "no findings, with warnings" if stored.warnings else "no findings"


def _list_rows(entry: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield a row for each finding, or one row for a case that has none or has failed."""
    case_row = entry | entry.get("scan", {}) | entry.get("model", {})
    if not entry["findings"]:
        yield case_row
    for number, finding in enumerate(entry["findings"], 1):
        center = dict(zip(_CENTER_COLUMNS, finding["center_ras_mm"], strict=True))
        yield case_row | finding | center | {"finding": number}
