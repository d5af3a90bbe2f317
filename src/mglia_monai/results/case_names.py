"""Choosing the name under which a scan's result is stored, so that it never takes over another scan's files."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from mglia_monai.data.scan_identity import ScanIdentity
from mglia_monai.records.case_files import CaseFiles, list_case_directories
from mglia_monai.records.findings_file import FindingsFile
from mglia_monai.utils.errors import InputError
from mglia_monai.utils.hashes import compute_short_hash

_SUFFIX_LENGTH = 6
_SUFFIXED_NAME = re.compile(rf"(?P<case_name>.+)-[0-9a-f]{{{_SUFFIX_LENGTH}}}")


class SuffixedResults:
    """The results whose names have a hash suffix. It derives from a path, so a moved scan would get another one.

    Args:
        directory: the result directory.
        source_paths: its source table.
    """

    def __init__(self, directory: Path, source_paths: Mapping[str, str]) -> None:
        self._source_paths = dict(source_paths)
        self._listed_paths = set(source_paths.values())
        self._results: dict[str, dict[str, FindingsFile]] = defaultdict(dict)
        for files in map(CaseFiles, list_case_directories(directory)):
            with suppress(InputError):  # A damaged result matches no scan.
                if (match := _SUFFIXED_NAME.fullmatch(files.case)) and (stored := files.read_findings()):
                    self._results[match["case_name"].casefold()][files.case] = stored

    def find_names(self, case_name: str, scan: ScanIdentity, path: str | None) -> list[str]:
        """Return the suffixed forms of `case_name` that are listed with `path`, or else that have `scan`'s result."""
        results = self._results.get(case_name.casefold(), {})
        if path in self._listed_paths:
            return [name for name in results if self._source_paths.get(name) == path]
        try:
            # The first comparison avoids decoding the scan.
            names = [name for name, stored in results.items() if scan.has_same_files(stored)]
            return names or [name for name, stored in results.items() if scan.matches_result(stored)]
        except InputError:  # The case will fail.
            return []


def generate_case_names(case_name: str, salt: str) -> Iterator[str]:
    """Yield `case_name`, then an endless sequence of it with hash suffixes that depend only on `salt`."""
    yield case_name
    while True:
        salt = compute_short_hash(salt)
        yield f"{case_name}-{salt[:_SUFFIX_LENGTH]}"


def is_name_available(files: CaseFiles, scan: ScanIdentity, path: str | None, listed_path: str | None) -> bool:
    """Return whether a scan may be stored under the name of `files`.

    A name belongs to the content of its scan. Only a model's result that nobody has worked on is replaced by that of
    other content, and only when the file at the same path has changed.

    Args:
        files: the files under that name.
        scan: the scan to store.
        path: its source path; None for an image in memory.
        listed_path: the source path that the source table has for the name, if any.
    """
    has_same_path = path is not None and path == listed_path
    try:
        stored = files.read_findings()
        is_in_review = files.review_scan.is_file() or bool(files.list_submissions())
        if has_same_path and not is_in_review and not files.has_user_mask:
            return True
        if stored is not None:
            return scan.matches_result(stored)
        if files.review_scan.is_file():
            return scan.fingerprint == ScanIdentity(files.review_scan).fingerprint
    except InputError:  # The case will fail, under its previous name if it has one.
        return has_same_path
    if has_same_path or is_in_review:
        return has_same_path
    if listed_path is None:  # Any other content of the directory is the user's.
        return not files.directory.is_file() and set(files.directory.glob("*")) <= {files.failure}
    return not Path(listed_path).exists()  # Unless that scan has moved, another job may be segmenting it.
