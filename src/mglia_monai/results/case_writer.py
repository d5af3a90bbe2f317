"""Writing the files of one case."""

import logging
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from mglia_monai.io.markups import MarkupPoint, write_markups
from mglia_monai.io.reader import find_source_stack, is_dicom_source
from mglia_monai.io.writer import write_nifti
from mglia_monai.records.case_files import CaseFiles
from mglia_monai.reports.pages import write_report
from mglia_monai.results.case_result import CaseResult
from mglia_monai.results.failures import describe_failure_without_identifiers
from mglia_monai.results.generated_files import MANIFEST_FILE, Manifest, find_backup_path
from mglia_monai.utils.errors import describe_failure
from mglia_monai.utils.files import write_json
from mglia_monai.utils.hashes import compute_file_hash

logger = logging.getLogger(__name__)

_FILE_PATTERNS_WITHOUT_MANIFEST = (
    "meshes/*_sac.stl",
    "meshes/*_with_vessel.stl",
    "dicom/segmentation.dcm",
    "dicom/measurements.dcm",
)


def write_case(
    result: CaseResult,
    files: CaseFiles,
    probability: bool = False,
    dicom: bool = False,
    review_hashes: Sequence[str] | None = None,
) -> CaseResult:
    """Write a case's files. An optional output that fails is omitted, and the result gets a warning.

    Args:
        result: the result to write.
        files: the paths in a directory that is empty, except for a corrected mask that is to stay as the user saved it.
        probability: write the probability map, if `result` has one.
        dicom: write the DICOM objects, if the scan is DICOM.
        review_hashes: for a correction, the hashes of the mask files that count as measured.

    Returns:
        `result` as `findings.json` stores it.
    """
    if not files.mask.exists():
        write_nifti(result.mask, files.mask)
    shutil.copyfile(files.mask, files.backup_mask)

    probability_image = result.probability
    vessel_image = result.vessels
    if probability and probability_image is not None:
        result = _write_optional_output(result, files.probability, lambda _, path: write_nifti(probability_image, path))
    if vessel_image is not None:
        result = _write_optional_output(result, files.vessels, lambda _, path: write_nifti(vessel_image, path))
    if result.findings:
        result = _write_optional_output(result, files.meshes, _write_meshes)
        result = _write_optional_output(result, files.markups, _write_finding_markups)
        if dicom and is_dicom_source(result.source["image"]):
            result = _write_optional_output(result, files.dicom, _write_dicom_objects)
    Manifest(files.directory).record_files(
        [files.vessels, files.markups, *sorted(files.meshes.glob("*")), *sorted(files.dicom.glob("*"))]
    )

    mask_sha256 = compute_file_hash(files.mask)
    review_hashes = [] if review_hashes is None else sorted({*review_hashes, mask_sha256})
    result = replace(result, mask_sha256=mask_sha256, review_hashes=review_hashes)
    write_report(result, result.image, result.surfaces, files)
    write_json(files.findings, result.to_json())
    return result


def report_output_failure(result: CaseResult, output_name: str, error: Exception) -> CaseResult:
    """Log the failure of an optional output, and return `result` with a warning about it."""
    logger.error("%s: cannot write %s: %s", result.case, output_name, describe_failure(error))
    reason = describe_failure_without_identifiers(error, result.source)
    return result.add_warning(f"The output '{output_name}' was not written: {reason.rstrip('.')}.")


def _write_optional_output(result: CaseResult, path: Path, write: Callable[[CaseResult, Path], None]) -> CaseResult:
    try:
        write(result, path)
    except Exception as error:  # No error of an optional output may cost the mask and the report.
        if path.is_dir():
            shutil.rmtree(path)
        path.unlink(missing_ok=True)
        return report_output_failure(result, path.name, error)
    return result


def _write_meshes(result: CaseResult, directory: Path) -> None:
    directory.mkdir()
    for number, surfaces in enumerate(result.surfaces, 1):
        surfaces.sac.write_stl(directory / f"{number}_sac.stl")
        surfaces.with_vessel.write_stl(directory / f"{number}_with_vessel.stl")


def _write_finding_markups(result: CaseResult, path: Path) -> None:
    points = []
    for number, finding in enumerate(result.findings, 1):
        description = f"{finding.max_diameter_mm:.1f} mm"
        if finding.score is not None:
            description += f", score {finding.score:.2f}"
        points.append(MarkupPoint(f"Finding {number}", description, finding.center_ras_mm))
    write_markups(path, points)


def _write_dicom_objects(result: CaseResult, directory: Path) -> None:
    from mglia_monai.results.dicom import write_dicom  # highdicom takes a second to import.

    write_dicom(result, find_source_stack(result.source["image"]), directory)


def copy_preserved_files(old: CaseFiles, new: CaseFiles, is_correction: bool) -> None:
    """Copy to a new case directory what must survive the replacement of the old one.

    That is every file that the user added or edited and, for a correction, the probability map and the original result.
    """
    replaced = {old.mask, old.backup_mask, old.findings, old.failure, old.report, old.thumbnail}
    replaced.add(old.directory / MANIFEST_FILE)
    if not is_correction:
        replaced |= {old.probability, old.original_mask, old.original_findings}
    manifest = Manifest(old.directory)
    if not manifest.exists:
        replaced |= {path for pattern in _FILE_PATTERNS_WITHOUT_MANIFEST for path in old.directory.glob(pattern)}

    subdirectories = [path for path in (old.meshes, old.dicom, old.original) if path.is_dir()]
    for path in sorted(path for directory in (old.directory, *subdirectories) for path in directory.glob("*")):
        if path not in replaced and path not in subdirectories and not manifest.is_generated(path):
            _copy_user_path(path, new.directory / path.relative_to(old.directory), old.case)

    if is_correction and not new.original_mask.exists() and old.backup_mask.is_file():
        new.original.mkdir(exist_ok=True)
        shutil.copyfile(old.backup_mask, new.original_mask)
        shutil.copyfile(old.findings, new.original_findings)


def _copy_user_path(source: Path, target: Path, case_name: str) -> None:
    if not target.parent.exists():
        target.parent.mkdir()
        shutil.copymode(source.parent, target.parent)
    if target.exists():
        target = find_backup_path(target, source.parent)
        logger.warning("%s: your version of %s is kept as %s.", case_name, source.name, target.name)
    if source.is_dir() and not source.is_symlink():
        shutil.copytree(source, target, symlinks=True)
    else:
        shutil.copy2(source, target, follow_symlinks=False)
