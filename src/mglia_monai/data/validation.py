"""Validation of a whole dataset, for `mglia check` and before the first training step."""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from mglia_monai.data.cache import ScanCache
from mglia_monai.data.case_labels import find_shared_labels, validate_label_values
from mglia_monai.data.case_reports import CaseReport
from mglia_monai.data.case_validation import CaseStatistics, load_validated_case
from mglia_monai.data.cases import get_case_name
from mglia_monai.data.layouts import list_cases
from mglia_monai.data.patients import find_patient_overlaps, has_patient_ids
from mglia_monai.data.selection import Names, Split, exclude_cases, find_case_errors, group_by_role, parse_path
from mglia_monai.data.subsets import TRAIN, VALIDATION, is_test_subset
from mglia_monai.geometry.size_classes import SIZE_CLASSES, classify_diameter
from mglia_monai.records.case import Case
from mglia_monai.runtime.process import map_in_threads
from mglia_monai.utils.errors import InputError

_CHECK_REPORT = CaseReport(
    "cases.csv", ("case", "patient", "subset", "spacing_mm", "lesions_mm", "warnings", "problem")
)

# The messages of these errors can contain paths and DICOM header text, which must not reach a shareable table.
_UNLISTABLE_PROBLEM = "its scan or label cannot be identified; see the output of mglia check"
_UNREADABLE_PROBLEM = "its scan or label is unreadable or rejected; see the output of mglia check"

logger = logging.getLogger(__name__)


def check_dataset(
    dataset: str | Path,
    output_directory: str | Path | None = None,
    exclude: Names = None,
    label_values: Sequence[int] | None = None,
    force: bool = False,
) -> None:
    """Read every case once, and log a summary of the dataset.

    Args:
        dataset: the dataset's directory or table.
        output_directory: where to write `cases.csv`, with a row per case, and the source table.
        exclude: the cases to exclude.
        label_values: the label values that mean aneurysm.
        force: whether to accept unsuitable scans and labels that lie off the enhanced vessels.

    Raises:
        InputError: with a line for every error in the dataset, or if the output would replace another file.
    """
    if output_directory is not None:
        _CHECK_REPORT.require_writable(parse_path(output_directory))
    cases = exclude_cases(list_cases(parse_path(dataset), label_values), exclude)
    labeled_cases = [case for case in cases if not is_test_subset(case["subset"]) or case["label"]]
    file_errors = find_shared_labels(cases) | find_case_errors(cases, "image")
    file_errors |= find_case_errors(labeled_cases, "image", "label")

    def validate_case(case: Case) -> CaseStatistics | str:
        try:
            return file_errors.get(case["case"]) or load_validated_case(case, force, "--force")[2]
        except InputError as error:
            return str(error)

    results = dict(zip(map(get_case_name, cases), map_in_threads(validate_case, cases, "Checking"), strict=True))
    statistics = {name: result for name, result in results.items() if isinstance(result, CaseStatistics)}
    subset_names = sorted({case["subset"] for case in cases})
    subsets = {subset: [case for case in cases if case["subset"] == subset] for subset in subset_names}
    logger.info("Cases: %s.", ", ".join(f"{len(group)} {subset}" for subset, group in subsets.items()))
    _log_summary(statistics)

    errors = [f"{name}: {result}" for name, result in results.items() if isinstance(result, str)]
    errors += _find_patient_errors(subsets)
    errors += _find_duplicate_errors(subsets, {name: statistics[name].fingerprint for name in statistics})
    if len(statistics) == len(cases):  # A case that was not read may have the lesion or the value that is missing.
        errors += _find_label_errors(cases, subsets.get(TRAIN, []), subsets.get(VALIDATION, []), statistics)
    if output_directory is not None:
        fields = {case["case"]: _format_result(case, results[case["case"]], file_errors) for case in cases}
        _CHECK_REPORT.write(parse_path(output_directory), cases, fields)
    if errors:
        noun = "error" if len(errors) == 1 else "errors"
        raise InputError("\n".join([f"the dataset has {len(errors)} {noun}:", *errors]))
    logger.info("No error was found.")


def validate_split(split: Split, cache: ScanCache) -> Split:
    """Cache the training and validation cases, and apply the checks of `check_dataset`. No held-out label is read.

    Returns:
        `split`, so that a config can use the result in its place.

    Raises:
        InputError: with a line for every error.
    """
    cases = split["train"] + split["validate"]
    statistics = {entry.case: entry.statistics for entry in cache.load_entries(cases)}
    _log_summary(statistics)
    fingerprints = cache.compute_fingerprints([case for case in split["held_out"] if case["image"]])
    fingerprints |= {name: statistics[name].fingerprint for name in statistics}
    errors = _find_duplicate_errors(group_by_role(split), fingerprints)
    errors += _find_label_errors(cases, split["train"], split["validate"], statistics)
    if errors:
        raise InputError("\n".join(errors))
    return split


def _find_patient_errors(subsets: Mapping[str, list[Case]]) -> list[str]:
    errors = find_patient_overlaps(subsets)
    try:
        has_patient_ids([case for case in subsets.get(TRAIN, []) + subsets.get(VALIDATION, []) if case["image"]])
    except InputError as error:
        errors.append(str(error))
    return errors


def _find_duplicate_errors(groups: Mapping[str, list[Case]], fingerprints: Mapping[str, str]) -> list[str]:
    """Find identical scans across `groups`. A duplicate within a group leaks nothing and is logged."""
    errors = []
    groups_by_fingerprint: dict[str, dict[str, str]] = defaultdict(dict)
    for group, cases in groups.items():
        for case in cases:
            name = get_case_name(case)
            if fingerprint := fingerprints.get(name):
                groups_by_fingerprint[fingerprint][name] = group
    for case_groups in groups_by_fingerprint.values():
        message = f"{' and '.join(f'{name} ({group})' for name, group in case_groups.items())} are the same scan"
        if len(set(case_groups.values())) > 1:
            errors.append(f"{message}; keep one, and pass the others to --exclude")
        elif len(case_groups) > 1:
            logger.warning("%s.", message)
    return errors


def _find_label_errors(
    cases: list[Case], training: list[Case], validation: list[Case], statistics: Mapping[str, CaseStatistics]
) -> list[str]:
    try:
        validate_label_values(cases, {name: statistics[name].label_values for name in statistics})
    except InputError as error:
        return [str(error)]
    errors = []
    training_statistics = [statistics[get_case_name(case)] for case in training]
    if training and not any(case.lesions_mm for case in training_statistics):
        if any(case.has_vessel_labels for case in training_statistics):
            logger.warning("The training labels have vessels but no aneurysm, so training needs inserted aneurysms.")
        else:
            errors.append("no training label has an aneurysm; check the labels and --label_values")
    if validation and not any(statistics[get_case_name(case)].lesions_mm for case in validation):
        errors.append(
            f"no validation label ({', '.join(map(get_case_name, validation))}) has an aneurysm, so validation would "
            "reward predicting none; add such a case to the validation subset, or change --val_fraction"
        )
    return errors


def _log_summary(statistics: Mapping[str, CaseStatistics]) -> None:
    if not statistics:
        return
    spacings_mm = np.sort([case.spacing_mm for case in statistics.values()])
    logger.info("Finest spacing: %s. Coarsest: %s.", _format_range(spacings_mm[:, 0]), _format_range(spacings_mm[:, 2]))

    diameters_mm = [diameter_mm for case in statistics.values() for diameter_mm in case.lesions_mm]
    positive_count = sum(bool(case.lesions_mm) for case in statistics.values())
    summary = f"{len(diameters_mm)} in {positive_count} of {len(statistics)} scans"
    if diameters_mm:
        counts = Counter(map(classify_diameter, diameters_mm))
        summary += f", {_format_range(diameters_mm)}: {', '.join(f'{counts[size]} {size}' for size in SIZE_CLASSES)}"
    logger.info("Lesions: %s.", summary)
    if vessel_count := sum(case.has_vessel_labels for case in statistics.values()):
        logger.info("Vessel labels: %d of %d scans.", vessel_count, len(statistics))

    names_by_warning = defaultdict(list)
    for name, case in statistics.items():
        for warning in case.warnings:
            names_by_warning[warning].append(name)
    for warning, names in names_by_warning.items():
        logger.warning("%s: %s", ", ".join(names), warning)


def _format_range(values_mm: Sequence[float] | np.ndarray) -> str:
    return "{:.3g} to {:.3g} mm (median {:.3g})".format(*np.percentile(values_mm, (0, 100, 50)))


def _format_result(case: Case, result: CaseStatistics | str, file_errors: Mapping[str, str]) -> dict[str, str]:
    if isinstance(result, str):
        problem = _UNLISTABLE_PROBLEM if "problem" in case else file_errors.get(case["case"], _UNREADABLE_PROBLEM)
        return {"problem": problem}
    return {
        "spacing_mm": " ".join(map(str, result.spacing_mm)),
        "lesions_mm": " ".join(map(str, result.lesions_mm)),
        "warnings": " ".join(result.warnings),
    }
