"""The result directory, which several jobs may write to concurrently."""

import itertools
import logging
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from mglia_monai.data.cases import get_source_path
from mglia_monai.data.dicom.cases import UNCLEAR_FILE, write_choices
from mglia_monai.data.scan_identity import ScanIdentity
from mglia_monai.data.sources import collect_source_paths, read_sources, write_sources
from mglia_monai.io.reader import list_source_files
from mglia_monai.records.case import Case
from mglia_monai.records.case_files import INDEX_FILE, REVIEW_DIRECTORY, SOURCES_FILE, TABLE_FILE, CaseFiles
from mglia_monai.records.mask_origin import MaskOrigin
from mglia_monai.results.case_names import SuffixedResults, generate_case_names, is_name_available
from mglia_monai.results.case_result import CaseResult
from mglia_monai.results.case_writer import copy_preserved_files, write_case
from mglia_monai.results.staging import create_staging_directory, remove_stale_directories, replace_directory
from mglia_monai.results.summary import reserve_summary_files, write_summary
from mglia_monai.utils.errors import InputError
from mglia_monai.utils.files import write_json
from mglia_monai.utils.hashes import compute_file_hash

logger = logging.getLogger(__name__)

_LOCK_FILE = ".lock"
_RESERVED_NAMES = {REVIEW_DIRECTORY, SOURCES_FILE, TABLE_FILE, INDEX_FILE, UNCLEAR_FILE, _LOCK_FILE}


class ResultDirectory:
    """A directory with a subdirectory for each case, from which `findings.csv` and `index.html` are rebuilt.

    Args:
        path: the directory, which is created on the first write.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(str(path)).expanduser()
        self._lock = FileLock(self.path / _LOCK_FILE)
        self._replaceable_fingerprints: dict[str, str | None] = {}

    def get_case_files(self, case_name: str) -> CaseFiles:
        """Return the paths of a case's files."""
        return CaseFiles(self.path / case_name)

    def reserve_case_names(self, cases: Sequence[Case], fingerprint: str | None = None) -> list[str]:
        """Choose for each case a name that no other scan has here, and record its path in the source table.

        Args:
            cases: the cases, whose names may repeat.
            fingerprint: that of the scan, if `cases` has one element and it has been read.

        Returns:
            The name of each case, with a hash appended where necessary.

        Raises:
            InputError: if a case name is not a valid directory name, or the summary would replace a user's file.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        with self._lock:
            remove_stale_directories(self.path)
            reserve_summary_files(self.path)
            source_paths = read_sources(self.path)
            # Many file systems ignore letter case, so a name takes the spelling that it already has here.
            spellings = {
                name.casefold(): name for name in (*(path.name for path in self.path.glob("*/")), *source_paths)
            }
            suffixed_results = SuffixedResults(self.path, source_paths)
            used_names = set(_RESERVED_NAMES)
            names = []
            for case in cases:
                _validate_case_name(case["case"])
                path = get_source_path(case) if case.get("source") or list_source_files(case["image"]) else None
                scan = ScanIdentity(case["image"], fingerprint)
                stored_names = [] if "problem" in case else suffixed_results.find_names(case["case"], scan, path)
                proposals = itertools.chain(stored_names, generate_case_names(case["case"], path or fingerprint or ""))
                name = next(
                    name
                    for name in (spellings.get(proposal.casefold(), proposal) for proposal in proposals)
                    if name.casefold() not in used_names
                    and (
                        "problem" in case
                        or is_name_available(self.get_case_files(name), scan, path, source_paths.get(name))
                    )
                )
                if name.casefold() != case["case"].casefold():
                    logger.warning("The name %s is in use, so the case for %s is %s.", case["case"], path or "it", name)
                used_names.add(name.casefold())
                names.append(name)
                self._replaceable_fingerprints[name] = self._read_fingerprint(name)
                source_paths |= collect_source_paths(case.get("candidates", []))
                if path:
                    source_paths[name] = path
            write_sources(self.path, source_paths)
            write_choices(self.path / UNCLEAR_FILE, list(cases))
        return names

    def recover(self) -> None:
        """Remove what killed jobs have left, and move a source table of release 0.4.0 out of the directory."""
        with self._lock:
            remove_stale_directories(self.path)
            if (self.path / SOURCES_FILE).is_file():
                write_sources(self.path, {})

    def write_result(
        self, result: CaseResult, probability: bool = False, dicom: bool = False, overwrite: bool = False
    ) -> CaseResult:
        """Replace the previous result of a case whose name has been reserved.

        Args:
            result: the new result.
            probability: write the probability map too.
            dicom: for a DICOM scan, write the DICOM objects too.
            overwrite: replace a mask that the user edited or supplied. One given mask always replaces another.

        Returns:
            `result` as it was written, with a warning for each optional output that failed.

        Raises:
            InputError: if the previous result must not be replaced.
        """
        old_files = self.get_case_files(result.case)
        with create_staging_directory(self.path, self._lock) as staging_directory:
            new_files = CaseFiles(staging_directory, result.case)
            result = write_case(result, new_files, probability, dicom)
            with self._lock:
                self._require_replaceable(result, overwrite)
                copy_preserved_files(old_files, new_files, is_correction=False)
                replace_directory(staging_directory, old_files.directory)
        self.clear_failure(result.source.get("study"))
        return result

    def write_correction(self, result: CaseResult, mask_path: Path, mask_sha256: str, dicom: bool) -> CaseResult:
        """Replace a case's result by that of a corrected mask, and preserve the first result in `original/`.

        Args:
            result: the result of the corrected mask.
            mask_path: the file that the corrected mask was read from.
            mask_sha256: the hash of that file before it was read.
            dicom: write the DICOM objects, even if the previous result had none.

        Returns:
            `result` as it was written.

        Raises:
            InputError: if either mask changed in the meantime.
        """
        old_files = self.get_case_files(result.case)
        expected_hashes = {old_files.mask: compute_file_hash(old_files.mask)} if old_files.mask.is_file() else {}
        expected_hashes[mask_path] = mask_sha256
        submission_hashes = set(map(compute_file_hash, old_files.list_submissions()))
        review_hashes = [*submission_hashes.intersection(result.review_hashes), mask_sha256]
        with create_staging_directory(self.path, self._lock) as staging_directory:
            new_files = CaseFiles(staging_directory, result.case)
            if mask_path == old_files.mask:  # The user's file stays as they saved it.
                shutil.copy2(mask_path, new_files.mask)
            result = write_case(result, new_files, dicom=dicom or old_files.dicom.exists(), review_hashes=review_hashes)
            with self._lock:
                if any(compute_file_hash(path) != digest for path, digest in expected_hashes.items()):
                    raise InputError("its mask changed while it was being measured; run the command again")
                copy_preserved_files(old_files, new_files, is_correction=True)
                replace_directory(staging_directory, old_files.directory)
        return result

    def record_failure(self, case_name: str, reason: str) -> None:
        """Write `failure.json`. `reason` must be free of identifiers."""
        with suppress(OSError):  # The disk may be the cause of the failure.
            write_json(self.get_case_files(case_name).failure, {"case": case_name, "reason": reason})

    def clear_failure(self, case_name: str | None) -> None:
        """Remove a case's `failure.json`, and its directory if that is then empty."""
        if case_name and (files := self.get_case_files(case_name)).failure.is_file():
            files.failure.unlink(missing_ok=True)
            with suppress(OSError):
                files.directory.rmdir()

    def write_summary(self, failures: Mapping[str, str] | None = None) -> None:
        """Rebuild `findings.csv` and `index.html`, with `failures`: reasons free of identifiers, by case name."""
        with self._lock:
            write_summary(self.path, failures or {})

    def _read_fingerprint(self, case_name: str) -> str | None:
        try:
            stored = self.get_case_files(case_name).read_findings()
        except InputError:
            return None
        return stored.scan.fingerprint if stored else None

    def _require_replaceable(self, result: CaseResult, overwrite: bool) -> None:
        files = self.get_case_files(result.case)
        replaceable = (None, result.scan.fingerprint, self._replaceable_fingerprints.get(result.case))
        if self._read_fingerprint(result.case) not in replaceable:
            raise InputError("another job has stored a different scan under this case name; run the command again")
        if not overwrite:
            require_replaceable_mask(files, is_new_mask_given=result.mask_origin == MaskOrigin.GIVEN)


def require_replaceable_mask(files: CaseFiles, is_new_mask_given: bool) -> None:
    """Raise `InputError` if a new mask would replace a correction, or the model's would replace a given mask."""
    if files.is_reviewed if is_new_mask_given else files.has_user_mask:
        raise InputError(f"{files.mask.name} was edited or supplied by a user, so it is kept; --overwrite replaces it")


def _validate_case_name(case_name: str) -> None:
    if not case_name.strip(". ") or Path(case_name).name != case_name:
        raise InputError(f"the case name {case_name!r} is not a valid directory name; use one without path separators")
