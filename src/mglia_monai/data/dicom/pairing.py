"""Pairing the DICOM series of a dataset with their labels."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from mglia_monai.data.dicom.cases import list_study_cases, make_series_case
from mglia_monai.data.input_files import log_skipped_files
from mglia_monai.io.dicom.files import is_archive
from mglia_monai.io.dicom.segmentation import describe_mismatch
from mglia_monai.io.dicom.series import Series
from mglia_monai.io.dicom.stacks import FileSet, SliceStack
from mglia_monai.records.case import Case

logger = logging.getLogger(__name__)

_TABLE_SUFFIXES = (".csv", ".json")  # MONAI Label's layout has its tables beside the scans.


def list_segmented_series(file_set: FileSet) -> list[Case]:
    """Return a case for each series that a Segmentation in `file_set` belongs to.

    A series with several Segmentations, and a Segmentation that fits several series, get a `problem`. If the series is
    not in `file_set`, `image` is None. This package's unreviewed results are never labels, even after a round trip
    through a PACS.
    """
    cases = _list_segmented_cases(file_set)
    _log_unknown_patients(cases, file_set)
    return cases


def pair_series_with_labels(images: Sequence[Path], labels: Mapping[str, Path], subset: str) -> list[Case]:
    """Return the cases of `subset` for the DICOM files, directories and archives in `images`.

    The label of a series is the Segmentation that belongs to it, or else the entry of `labels` that has the name of its
    case, or of its directory or archive in `images`.
    """
    file_set = FileSet.from_paths([*images, *(label for label in labels.values() if label.suffix.lower() == ".dcm")])
    skipped_files = [path for path in file_set.ignored_files if path.suffix.lower() not in _TABLE_SUFFIXES]
    log_skipped_files(skipped_files, "they are neither DICOM nor image files directly in the dataset's image directory")
    cases = _list_segmented_cases(file_set)
    labeled_studies = {case["study"] for case in cases}
    for case in list_study_cases(file_set, labels, skipped_studies=labeled_studies):
        containers = [path for path in images if Path(case["source"]).is_relative_to(path.absolute())]
        names = [case["case"], *(path.stem if is_archive(path) else path.name for path in containers)]
        label = next((str(labels[name]) for name in names if name in labels), None)
        cases.append({**_adapt_ambiguous_study(case), "label": label})
    _log_unknown_patients(cases, file_set)
    return [{**case, "subset": subset} for case in cases]


def resolve_listed_series(case: Case, series: str, entry_number: int) -> Case:
    """Return the case for a table row whose image is DICOM.

    The row's Segmentation selects the series; otherwise `series` does, and otherwise automatic selection.

    Args:
        case: the row, with `image`, `label` and `patient`.
        series: the row's series number or case name; empty if there is none.
        entry_number: the one-based row number, which names the case if no single series matches.
    """
    file_set = FileSet.from_paths([Path(case["image"])])
    segmentations = FileSet.from_paths([Path(label)]).segmentations if (label := case["label"]) else {}
    stacks = file_set.stacks
    for segmentation in segmentations.values():
        stacks = _match_stacks(segmentation, stacks)
    if series and not (segmentations and len(stacks) == 1):
        stacks = [stack for stack in stacks if series in (str(stack.series.number), stack.series.case)]
    matches = list(map(make_series_case, stacks)) if segmentations or series else list_study_cases(file_set)
    if len(matches) != 1:
        criterion = "its Segmentation" if segmentations else "the row"
        problem = (
            f"its `image` holds {len(matches) or 'no'} series that match {criterion}; "
            "check `image` and `label`, or give the series number or case name in a `series` column"
        )
        return {**case, "case": f"entry-{entry_number}", "source": case["image"], "problem": problem}
    resolved: Case = {**case, **_adapt_ambiguous_study(matches[0])}
    resolved["patient"] = case.get("patient") or resolved.get("patient")
    _log_unknown_patients([resolved], file_set)
    return resolved


def _list_segmented_cases(file_set: FileSet) -> list[Case]:
    cases: dict[str, Case] = {}
    for file, segmentation in file_set.segmentations.items():
        if segmentation.is_unreviewed:
            logger.info("Skipped the Segmentation %s: it is an unreviewed automatic result.", segmentation.case)
            continue
        for case in _list_referenced_cases(segmentation, file_set.stacks):
            if case["case"] in cases:
                case["problem"] = "several Segmentations belong to it; keep one, or name one in a table"
            cases[case["case"]] = {**case, "label": file}
    return list(cases.values())


def _list_referenced_cases(segmentation: Series, stacks: list[SliceStack]) -> Iterable[Case]:
    """Yield a case for each series that `segmentation` references, or one case if it references none."""
    matches = _match_stacks(segmentation, stacks)
    for uid_hash in segmentation.referenced_series or [None]:
        candidates = [stack for stack in matches if uid_hash in (None, stack.series.uid_hash)]
        if len(candidates) == 1:
            yield make_series_case(candidates[0])
            continue
        case: Case = {
            "case": uid_hash or segmentation.case,
            "image": None,
            "study": segmentation.study,
            "patient": segmentation.patient,
        }
        referenced = next((stack.series for stack in stacks if stack.series.uid_hash == uid_hash), None)
        if candidates:
            names = ", ".join(f"{stack.series.case} ({stack.series})" for stack in candidates)
            case["problem"] = f"its Segmentation fits several series: {names}; select one in a table's `series` column"
        elif referenced:
            case["problem"] = f"its Segmentation does not match: {describe_mismatch(segmentation, referenced)}"
        yield case


def _match_stacks(segmentation: Series, stacks: list[SliceStack]) -> list[SliceStack]:
    return [stack for stack in stacks if describe_mismatch(segmentation, stack.series) is None]


def _adapt_ambiguous_study(case: Case) -> Case:
    """Reword the problem of an ambiguous study, which in a dataset is resolved by its label and not by a table."""
    if not (candidates := case.get("candidates")):
        return case
    names = ", ".join(f"{row['case']} (series {row['series']}, {row['slices']} slices)" for row in candidates)
    problem = (
        f"it is not clear which series is the CTA: {names}; "
        "name its label after one of these cases, or select one in a table's `series` column"
    )
    return {**case, "problem": problem, "patient": candidates[0]["patient"]}


def _log_unknown_patients(cases: list[Case], file_set: FileSet) -> None:
    study_patients = {stack.series.patient for stack in file_set.stacks if stack.series.patient_hash is None}
    if names := [case["case"] for case in cases if case.get("patient") in study_patients]:
        logger.warning(
            "PatientID is missing, a placeholder or inconsistent in %s, so each study counts as one patient. "
            "If a patient has several studies, give the patients in patients.csv or in a `patient` column.",
            ", ".join(names),
        )
