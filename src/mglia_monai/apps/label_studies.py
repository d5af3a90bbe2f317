"""Presenting a result directory to MONAI Label as its studies."""

import logging
from collections.abc import Callable
from pathlib import Path

from mglia_monai.apps.measure import refresh_results
from mglia_monai.data.scan_finder import create_scan_finder
from mglia_monai.io.reader import read_scan
from mglia_monai.io.writer import to_nifti, write_nifti
from mglia_monai.records.case import Case
from mglia_monai.records.case_files import REVIEW_DIRECTORY, CaseFiles, list_case_directories
from mglia_monai.records.mask_origin import MaskOrigin
from mglia_monai.runtime.process import map_in_threads
from mglia_monai.utils.errors import InputError
from mglia_monai.utils.files import copy_file, replace_atomically

logger = logging.getLogger(__name__)

_OWNER_ONLY_MODE = 0o700


def prepare_label_studies(output_directory: Path) -> Path:
    """Create or update `review/`, with a NIfTI copy of each scan.

    Corrected masks become Label's `final` labels, and all other masks its `original` labels. The scans are copied
    instead of linked, because Label deletes the target of a link when it removes a scan.

    Args:
        output_directory: the result directory.

    Returns:
        The studies directory.
    """
    refresh_results(output_directory)  # Imports the pending corrections of both sides first.
    studies_directory = output_directory / REVIEW_DIRECTORY
    studies_directory.mkdir(mode=_OWNER_ONLY_MODE, exist_ok=True)
    find_scan = create_scan_finder(output_directory)

    def add_or_skip_case(files: CaseFiles) -> None:
        try:
            _add_case(files, find_scan)
        except InputError as error:
            logger.warning("%s: skipped: %s", files.case, error)

    map_in_threads(add_or_skip_case, list(map(CaseFiles, list_case_directories(output_directory))), "Preparing")
    return studies_directory


def _add_case(files: CaseFiles, find_scan: Callable[[str], Case]) -> None:
    stored = files.read_findings()
    if stored is None or not files.mask.is_file():
        raise InputError("it has no mask; segment its scan again")
    # The marker records which content `review_scan` has, so that the next start need not read the scan.
    marker = files.review_scan.parent / ".fingerprints" / files.case / stored.scan.fingerprint
    if not (files.review_scan.is_file() and list(marker.parent.glob("*")) == [marker]):
        scan = read_scan(find_scan(files.case)["image"])
        with replace_atomically(files.review_scan) as temporary_path:
            write_nifti(to_nifti(scan, reference=scan), temporary_path)
        for stale_marker in marker.parent.glob("*"):
            stale_marker.rmdir()
        marker.mkdir(parents=True)
    if stored.mask_origin != MaskOrigin.CORRECTED:
        copy_file(files.mask, files.review_original_label)
        return
    copy_file(files.mask, files.review_final_label)
    for submission in set(files.list_submissions()) - {files.review_final_label}:
        submission.unlink()  # It is the same label in another format, and has been measured.
