"""Finding the image files under input directories, and reporting the files that are skipped."""

import functools
import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from mglia_monai.io.filenames import is_image_file
from mglia_monai.io.formats import find_header_file, list_data_files
from mglia_monai.records.case_files import (
    FAILURE_FILE,
    FINDINGS_FILE,
    REVIEW_DIRECTORY,
    is_result_directory,
)

logger = logging.getLogger(__name__)

_LABEL_NAME = re.compile(r"(?<![a-z])(label|mask|seg|segmentation|annotation|gt)s?(tr|ts)?(?![a-z])", re.IGNORECASE)
_MAX_LISTED_PATH_COUNT = 5


def select_scan_files(files: Iterable[Path], roots: Sequence[Path], output_directory: Path | None) -> list[Path]:
    """Return the scans among `files`, and log one line for each reason for skipping others.

    An image file is a scan unless it belongs to a result, or lies in a subdirectory and has a label's name. Only names
    are compared, because reading every file would delay the first result.

    Args:
        files: the files that are not DICOM in the directories and archives `roots`, at any depth.
        roots: the inputs.
        output_directory: the result directory of this run, whose own files are skipped without a message.
    """
    output_root = output_directory.resolve() if output_directory else None
    is_result = functools.cache(_is_result_subdirectory)
    resolve_path = functools.cache(Path.resolve)
    scans = []
    skipped: dict[str, list[Path]] = defaultdict(list)
    for file in files:
        # The nearest root counts, so that passing a directory explicitly always selects the images in it.
        relative_path = min((file.relative_to(root) for root in roots if file.is_relative_to(root)), key=_count_parts)
        subdirectories = file.parents[: len(relative_path.parts) - 1]
        is_result_file = any(map(is_result, subdirectories))
        if (is_result_file or not is_image_file(file)) and output_root in map(resolve_path, subdirectories):
            continue
        if is_result_file:
            skipped["they belong to a result directory"].append(file)
        elif not is_image_file(file):
            skipped["they are neither DICOM nor images"].append(file)
        elif not file.exists() and not file.is_symlink():
            skipped["only DICOM is read from an archive; extract them"].append(file)
        elif subdirectories and _LABEL_NAME.search(str(relative_path)):
            skipped["their paths name them as labels; pass them explicitly to segment them"].append(file)
        else:
            scans.append(file)

    data_files = {path for scan in scans for path in list_data_files(scan)} if skipped else set()
    for reason, paths in skipped.items():
        log_skipped_files([path for path in paths if path not in data_files], reason)
    return scans


def remove_duplicate_files(files: Iterable[Path]) -> list[Path]:
    """Return each image once, as its header file, and log the links that lead to an image already listed."""
    unique_files: dict[Path, Path] = {}
    for file in map(find_header_file, files):
        first = unique_files.setdefault(file.resolve(), file)
        if first.absolute() != file.absolute():
            logger.warning("Skipped %s: it is the same file as %s.", file, first)
    return list(unique_files.values())


def log_skipped_files(paths: Sequence[Path], reason: str) -> None:
    """Log one line with the number of `paths`, the first few of them and `reason`, unless there are none."""
    if paths:
        names = ", ".join(map(str, paths[:_MAX_LISTED_PATH_COUNT]))
        ellipsis = ", ..." if len(paths) > _MAX_LISTED_PATH_COUNT else ""
        logger.warning("Skipped %d of the files, as %s: %s%s", len(paths), reason, names, ellipsis)


def _is_result_subdirectory(directory: Path) -> bool:
    if directory.name == REVIEW_DIRECTORY:
        return is_result_directory(directory.parent)
    return any((directory / name).is_file() for name in (FINDINGS_FILE, FAILURE_FILE))


def _count_parts(path: Path) -> int:
    return len(path.parts)
