"""Finding the scan of a case in a result directory."""

import functools
import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path

from mglia_monai.data.dicom.cases import make_series_case
from mglia_monai.data.scan_identity import ScanIdentity
from mglia_monai.data.sources import read_sources
from mglia_monai.io.dicom.headers import is_dicom
from mglia_monai.io.dicom.stacks import FileSet
from mglia_monai.io.filenames import is_image_file
from mglia_monai.records.case import Case
from mglia_monai.records.case_files import REVIEW_DIRECTORY, CaseFiles
from mglia_monai.records.findings_file import FindingsFile
from mglia_monai.utils.errors import InputError

logger = logging.getLogger(__name__)

_REMEDY = "run `mglia segment` on the scan with this output directory, which records its path and keeps corrections"


def create_scan_finder(directory: Path) -> Callable[[str], Case]:
    """Create a function that returns the `Case` for a case name of the result directory `directory`.

    The function looks the scan up in the source table, and falls back to the copy in `review/`. It raises `InputError`
    if neither has the content that the result was made from, or if a label in `review/` was made on another scan.
    """
    review_directory = directory / REVIEW_DIRECTORY
    if review_directory.is_dir() and not os.access(review_directory, os.R_OK | os.X_OK):
        logger.warning(
            "Skipped the labels in %s, which this account cannot read. Its owner imports them with `mglia measure`.",
            review_directory,
        )
    source_paths = read_sources(directory)
    read_file_set = functools.cache(lambda path: FileSet.from_paths([path]))  # One directory can hold many series.

    def find_scan(case_name: str) -> Case:
        files = CaseFiles(directory / case_name)
        stored = files.read_findings()
        if stored is None:
            return _find_listed_scan(case_name, source_paths, read_file_set)
        if files.list_submissions() and files.review_scan.is_file() and not _has_review_copy(files, stored):
            raise InputError(
                f"its label in {REVIEW_DIRECTORY}/labels/final was made on {files.review_scan.name} in "
                f"{REVIEW_DIRECTORY}, which is a different scan; move both out of the result directory"
            )
        try:
            case = _find_listed_scan(case_name, source_paths, read_file_set)
            if not ScanIdentity(case["image"]).matches_result(stored):
                raise InputError(
                    "its scan has changed since it was segmented; restore the scan, or correct its row in the table "
                    "that `mglia sources` prints"
                )
        except InputError:
            if not _has_review_copy(files, stored):
                raise
            case = {"case": case_name, "image": str(files.review_scan)}
        return case

    return find_scan


def _has_review_copy(files: CaseFiles, stored: FindingsFile) -> bool:
    return files.review_scan.is_file() and ScanIdentity(files.review_scan).fingerprint == stored.scan.fingerprint


def _find_listed_scan(
    case_name: str, source_paths: Mapping[str, str], read_file_set: Callable[[Path], FileSet]
) -> Case:
    listed_path = source_paths.get(case_name)
    if listed_path is None and case_name.isdecimal():  # Spreadsheets drop leading zeros.
        listed_path = source_paths.get(str(int(case_name)))
    if listed_path is None:
        raise InputError(f"this account's source table has no path for the case '{case_name}'; {_REMEDY}")
    path = Path(listed_path)
    if not path.exists():
        raise InputError(f"its scan is not at the path in the source table; {_REMEDY}")
    if path.is_file() and (is_image_file(path) or not is_dicom(path)):
        return {"case": case_name, "image": listed_path}
    for stack in read_file_set(path).stacks:
        if case_name.startswith(stack.series.case):
            return make_series_case(stack) | {"case": case_name}
    raise InputError(f"its series is not at the path in the source table; {_REMEDY}")
