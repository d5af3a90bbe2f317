"""Results for masks that the model did not make: corrections, and the masks of other methods."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from mglia_monai.data.inputs import make_scan_case
from mglia_monai.data.scan_finder import create_scan_finder
from mglia_monai.data.suitability import validate_scan
from mglia_monai.geometry.lesions import find_lesions
from mglia_monai.geometry.volume import Volume
from mglia_monai.io.labels import read_label_map, require_values_present
from mglia_monai.io.nifti import open_nifti
from mglia_monai.io.reader import compute_content_hash, is_dicom_source, read_scan, read_volume
from mglia_monai.io.scan import Scan
from mglia_monai.records.candidates import Candidate
from mglia_monai.records.case import Case
from mglia_monai.records.case_files import CaseFiles, is_result_directory, list_case_directories
from mglia_monai.records.findings_file import FindingsFile, Provenance, ScanInfo, get_model_info
from mglia_monai.records.mask_origin import MaskOrigin
from mglia_monai.results.case_result import CaseResult
from mglia_monai.results.directory import ResultDirectory, require_replaceable_mask
from mglia_monai.results.failures import describe_failure_without_identifiers
from mglia_monai.results.generated_files import Manifest
from mglia_monai.utils.errors import InputError, describe_failure, wrap_read_errors
from mglia_monai.utils.hashes import compute_file_hash

logger = logging.getLogger(__name__)

_LABEL_VALUES_OPTION = "--label-values"


def measure_mask(
    image_path: Path,
    mask_path: Path,
    output_directory: Path,
    label_values: Sequence[int] | None = None,
    dicom: bool = False,
    force: bool = False,
    overwrite: bool = False,
) -> CaseResult:
    """Measure a mask, and write its result. If the model has a result for this scan there, the mask is its correction.

    Args:
        image_path: the scan.
        mask_path: the mask, in any label format.
        output_directory: the result directory.
        label_values: the values of the mask that mean aneurysm; by default, the file decides.
        dicom: for a DICOM scan, also write a Segmentation and a measurement report.
        force: accept a scan that the suitability check rejects.
        overwrite: replace a previous correction.

    Raises:
        InputError: if the scan or the mask is invalid, or the mask would replace a correction.
    """
    case = make_scan_case(image_path)
    with wrap_read_errors(str(mask_path)):
        mask_sha256 = compute_file_hash(mask_path)
    scan, mask = _read_scan_and_mask(case, mask_path, label_values, force)
    fingerprint = scan.compute_fingerprint()
    if dicom and not is_dicom_source(case["image"]):
        logger.warning("--dicom is ignored, because %s is not DICOM.", image_path)

    directory = ResultDirectory(output_directory)
    (case["case"],) = directory.reserve_case_names([case], fingerprint)
    files = directory.get_case_files(case["case"])
    stored = files.read_findings()
    is_edit_in_place = mask_path.resolve() == files.mask.resolve()
    is_repeated = stored is not None and mask_sha256 in stored.review_hashes and not files.is_edited
    if is_edit_in_place and not files.is_reviewed:
        raise InputError(f"{mask_path} has not changed since it was measured; edit it, or pass another mask")
    if not (overwrite or is_edit_in_place or is_repeated):
        require_replaceable_mask(files, is_new_mask_given=True)

    has_same_scan = stored is not None and stored.scan.fingerprint == fingerprint
    if stored is not None and has_same_scan and (is_edit_in_place or stored.mask_origin != MaskOrigin.GIVEN):
        result = _measure_correction(case, scan, mask, files, stored)
        result = directory.write_correction(result, files.mask if is_edit_in_place else mask_path, mask_sha256, dicom)
    else:
        description = FindingsFile(
            case=files.case,
            model=get_model_info({}),
            scan=ScanInfo(fingerprint=fingerprint),
            provenance=Provenance(input_sha256=compute_content_hash(case["image"])),
            mask_origin=MaskOrigin.GIVEN,
        )
        result = CaseResult.from_mask(case, scan, mask, description)
        result = directory.write_result(result, dicom=dicom, overwrite=overwrite)
    directory.write_summary()
    logger.info("%s\nThe report is %s.", result.format_summary(), files.report)
    return result


def refresh_results(
    output_directory: Path,
    label_values: Sequence[int] | None = None,
    dicom: bool = False,
    force: bool = False,
    overwrite: bool = False,
) -> None:
    """Measure each mask that was edited in place, or submitted in MONAI Label, since it was last measured.

    Args:
        output_directory: the result directory.
        label_values: the values of the masks that mean aneurysm; by default, each file decides.
        dicom: for DICOM scans, also write a Segmentation and a measurement report.
        force: accept scans that the suitability check rejects.
        overwrite: also measure the corrected masks that have not changed.

    Raises:
        InputError: if `output_directory` is not a result directory.
        SystemExit: after the last case, if any case failed.
    """
    if not is_result_directory(output_directory):
        raise InputError(f"{output_directory} is not a result directory; to measure a mask, pass IMAGE MASK -o OUT")
    directory = ResultDirectory(output_directory)
    directory.recover()
    find_scan = create_scan_finder(directory.path)
    failures = {}
    measured_count = 0
    for files in map(CaseFiles, list_case_directories(directory.path)):
        case: Case = {"case": files.case}
        try:
            stored = files.read_findings()
            mask_path = files.find_reviewed_mask()
            if stored is None or mask_path is None or (mask_path == files.mask and not (files.is_edited or overwrite)):
                continue
            case = find_scan(files.case)
            mask_sha256 = compute_file_hash(mask_path)
            scan, mask = _read_scan_and_mask(case, mask_path, label_values, force or stored.scan.is_forced)
            result = _measure_correction(case, scan, mask, files, stored)
            result = directory.write_correction(result, mask_path, mask_sha256, dicom)
            logger.info("%s", result.format_summary())
            measured_count += 1
        except Exception as error:
            logger.error("%s: failed: %s", files.case, describe_failure(error))
            failures[files.case] = describe_failure_without_identifiers(error, case)
    directory.write_summary(failures)
    logger.info("Corrected masks measured: %d.", measured_count)
    if failures:
        total_count = measured_count + len(failures)
        raise SystemExit(f"{len(failures)} of {total_count} corrections failed: {', '.join(failures)}")


def _read_scan_and_mask(
    case: Case, mask_path: Path, label_values: Sequence[int] | None, force: bool
) -> tuple[Scan, Volume]:
    """Return the validated scan, and the mask as uint8 on its grid."""
    scan = read_scan(case["image"])
    scan = replace(scan, diagnostics=validate_scan(scan, force))
    label_map = read_label_map(mask_path, scan, label_values, _LABEL_VALUES_OPTION)
    require_values_present(label_values, [label_map.values], _LABEL_VALUES_OPTION)
    return scan, _copy_to_scan_grid(label_map.aneurysm_mask, scan)


def _copy_to_scan_grid(volume: Volume, scan: Scan) -> Volume:
    """Return a uint8 copy of `volume`, which has the voxels of `scan` in any storage order, in that of `scan`."""
    copy = Volume.zeros(scan.grid, np.uint8)
    copy.reorient().voxels[...] = volume.reorient().voxels
    return copy


def _measure_correction(case: Case, scan: Scan, mask: Volume, files: CaseFiles, stored: FindingsFile) -> CaseResult:
    """Measure a corrected mask. Its lesions keep the scores of the model's findings that they overlap."""
    if scan.compute_fingerprint() != stored.scan.fingerprint:
        raise InputError("its scan has changed since it was segmented; restore the scan")
    reoriented = mask.reorient()
    candidates = [
        candidate
        for candidate in stored.candidates
        if not reoriented.voxels[candidate.to_candidate(reoriented.grid).lesion.array_index].any()
    ]
    description = replace(stored, mask_origin=MaskOrigin.CORRECTED, candidates=candidates)
    result = CaseResult.from_mask(case, scan, mask, description, _read_original_lesions(files, stored))
    if Manifest(files.directory).is_generated(files.vessels):
        result = result.add_vessels(_copy_to_scan_grid(read_volume(files.vessels), scan))
    return result


def _read_original_lesions(files: CaseFiles, stored: FindingsFile) -> list[Candidate]:
    """Return the model's findings from before any correction, on the reoriented grid."""
    original = files.read_original_findings()
    mask_path = files.original_mask if original else files.backup_mask
    original = original or stored
    if original.mask_origin != MaskOrigin.MODEL:
        return []
    try:
        with wrap_read_errors(str(mask_path)):
            image = open_nifti(mask_path)  # `backup_mask` has no suffix, which `read_volume` requires.
            mask = Volume(image.read_layers()[0], image.affine)
    except InputError as error:
        logger.warning("%s: the findings get no scores: %s", files.case, error)
        return []
    lesions = find_lesions(mask.reorient())
    scores = original.score_lesions(lesions)
    return [Candidate(lesion, score) for lesion, score in zip(lesions, scores, strict=True) if score is not None]
