"""The file names of a result directory, and the review state of a case."""

from pathlib import Path

from mglia_monai.records.findings_file import FindingsFile
from mglia_monai.records.mask_origin import MaskOrigin
from mglia_monai.utils.errors import InputError
from mglia_monai.utils.hashes import compute_file_hash

SOURCES_FILE = "sources.csv"
TABLE_FILE = "findings.csv"
INDEX_FILE = "index.html"
REVIEW_DIRECTORY = "review"
FINDINGS_FILE = "findings.json"
FAILURE_FILE = "failure.json"

_SUBMISSION_SUFFIXES = (".nii.gz", ".nii", ".seg.nrrd", ".nrrd")


class CaseFiles:
    """The paths of one case's files, which need not exist.

    Args:
        directory: the case directory.
        case: the case name, if it differs from the name of `directory`, as in a staging directory.
    """

    def __init__(self, directory: Path, case: str | None = None) -> None:
        self.directory = directory
        self.case = case or directory.name
        self.mask = directory / f"{self.case}_seg.nii.gz"
        self.probability = directory / f"{self.case}_prob.nii.gz"
        self.vessels = directory / f"{self.case}_vessels.nii.gz"
        self.findings = directory / FINDINGS_FILE
        self.failure = directory / FAILURE_FILE
        self.markups = directory / "findings.mrk.json"
        self.report = directory / "report.html"
        self.thumbnail = directory / "thumbnail.jpg"
        self.meshes = directory / "meshes"
        self.dicom = directory / "dicom"
        self.backup_mask = directory / ".mask-as-written"  # Preserves the original when `mask` is edited in place.
        self.original = directory / "original"
        self.original_mask = self.original / self.mask.name
        self.original_findings = self.original / FINDINGS_FILE

        review_directory = directory.parent / REVIEW_DIRECTORY
        self.review_scan = review_directory / f"{self.case}.nii.gz"
        self.review_original_label = review_directory / "labels" / "original" / self.review_scan.name
        self.review_final_label = review_directory / "labels" / "final" / self.review_scan.name

    def read_findings(self) -> FindingsFile | None:
        """Read `findings.json`, or return None if the case has no result.

        Raises:
            InputError: if the file is damaged.
        """
        return FindingsFile.read(self.findings) if self.findings.is_file() else None

    def read_original_findings(self) -> FindingsFile | None:
        """Read the `findings.json` from before the first correction, or return None if there is none."""
        return FindingsFile.read(self.original_findings) if self.original_findings.is_file() else None

    @property
    def is_edited(self) -> bool:
        """Whether the mask differs from the one that was last measured."""
        if not self.mask.is_file():
            return False
        stored = self.read_findings()
        return stored is None or compute_file_hash(self.mask) != stored.mask_sha256

    @property
    def is_reviewed(self) -> bool:
        """Whether a person has edited or accepted the mask."""
        return self.is_edited or self._has_mask_origin(MaskOrigin.CORRECTED)

    @property
    def has_user_mask(self) -> bool:
        """Whether the mask was reviewed or supplied by the user, so that inference cannot reproduce it."""
        return self.is_edited or self._has_mask_origin(MaskOrigin.CORRECTED, MaskOrigin.GIVEN)

    def _has_mask_origin(self, *origins: MaskOrigin) -> bool:
        stored = self.read_findings()
        return stored is not None and stored.mask_origin in origins and self.mask.is_file()

    def list_submissions(self) -> list[Path]:
        """List the files that MONAI Label has stored as this case's final label."""
        paths = (self.review_final_label.with_name(f"{self.case}{suffix}") for suffix in _SUBMISSION_SUFFIXES)
        return [path for path in paths if path.is_file()]

    def find_new_submission(self) -> Path | None:
        """Return the label submitted in MONAI Label, if it has not been measured yet.

        Raises:
            InputError: if the case has several unmeasured corrections.
        """
        stored = self.read_findings()
        measured_hashes = stored.review_hashes if stored else []
        submissions = [path for path in self.list_submissions() if compute_file_hash(path) not in measured_hashes]
        corrections = [self.mask, *submissions] if self.is_edited else submissions
        if len(corrections) > 1:
            names = " and ".join(path.relative_to(self.directory.parent).as_posix() for path in corrections)
            raise InputError(f"{names} have both been changed; move the one to discard out of the result directory")
        return submissions[0] if submissions else None

    def find_reviewed_mask(self) -> Path | None:
        """Return the latest mask that a person has edited or accepted, if there is one."""
        if not self.findings.is_file():
            return None
        return self.find_new_submission() or (self.mask if self.is_reviewed else None)


def list_case_directories(directory: Path) -> list[Path]:
    """List the subdirectories of `directory` that hold a result or a failure, in sorted order."""
    return sorted({path.parent for name in (FINDINGS_FILE, FAILURE_FILE) for path in directory.glob(f"*/{name}")})


def is_result_directory(directory: Path) -> bool:
    """Return whether `directory` holds the result or the failure of at least one case."""
    return bool(list_case_directories(directory))
