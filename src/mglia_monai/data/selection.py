"""Selecting the cases of a dataset for training, inference and evaluation."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, cast

from monai.utils import ensure_tuple

from mglia_monai.data.case_labels import find_shared_labels
from mglia_monai.data.case_reports import CaseReport
from mglia_monai.data.description import RequestedValues
from mglia_monai.data.layouts import get_dataset_directory, is_dataset, list_cases, list_labels
from mglia_monai.data.patients import PATIENTS_FILE, find_patient_overlaps, has_patient_ids
from mglia_monai.data.sources import collect_source_paths, restore_sources
from mglia_monai.data.split import FOLDS_FILE, Fold, assign_patient_folds, read_folds, split_by_patient
from mglia_monai.data.subsets import TRAIN, VALIDATION, is_test_subset, normalize_subset_name
from mglia_monai.io.dicom.files import is_existing_file
from mglia_monai.io.labels import LABEL_VALUES_OPTION
from mglia_monai.records.case import Case
from mglia_monai.records.case_files import SOURCES_FILE, is_result_directory
from mglia_monai.runtime import distributed
from mglia_monai.utils.errors import InputError
from mglia_monai.utils.files import write_json

RUN_FILE = "run.json"

type Names = str | Sequence[str] | None
"""Case or subset names: a sequence, or one string with commas."""

type Split = dict[str, list[Case]]
"""The cases under `train`, `validate` and `held_out`."""

_ROLES = {"train": "training", "validate": "validation", "held_out": "held out"}
_SPLIT_REPORT = CaseReport("split.csv", ("case", "patient", "subset", "role"))
_INFERENCE_FIELDS = ("case", "image", "source", "study", "problem")

logger = logging.getLogger(__name__)


def split_dataset(
    dataset: str | Path,
    val_fraction: float = 0.2,
    fold: int | None = None,
    folds: int = 5,
    exclude: Names = None,
    label_values: RequestedValues = None,
    output_directory: str | Path | None = None,
) -> Split:
    """Split a dataset by patient for a training run.

    Args:
        dataset: the dataset's directory or table.
        val_fraction: the expected fraction of validation patients, unless the dataset has a validation subset.
        fold: the index of the cross-validation fold to hold out.
        folds: the number of folds, unless the dataset has a `splits_final.json`.
        exclude: the cases to exclude.
        label_values: the label values that mean aneurysm.
        output_directory: the directory for `split.csv`, the source table and the folds. A resumed run keeps its files.

    Returns:
        The split. `held_out` has the test cases and those of `fold`.

    Raises:
        InputError: if the dataset is invalid, a file is missing, or a patient is in more than one set.
    """
    path = parse_path(dataset)
    all_cases = list_cases(path, label_values)
    cases = exclude_cases(all_cases, exclude)
    training = [case for case in cases if case["subset"] == TRAIN]
    validation = [case for case in cases if case["subset"] == VALIDATION]
    held_out = [case for case in cases if is_test_subset(case["subset"])]
    if held_out:
        logger.info("Test subsets: %s.", ", ".join(sorted({case["subset"] for case in held_out})))
    all_folds = None
    if fold is not None:
        all_folds = _load_folds(path, all_cases, fold, folds, exclude)
        held_out += [case for case in training if case["case"] in all_folds[fold]["val"]]
        training = [case for case in training if case["case"] in all_folds[fold]["train"]]
    if not training:
        raise InputError(f"{path} has no cases to train on; put some in imagesTr or in the subset {TRAIN!r}")
    _raise_case_errors(find_shared_labels(cases) | find_case_errors(training + validation, "image", "label"))
    if not has_patient_ids(training + validation):
        logger.warning(
            "Patients are unknown, so the split is by scan. If a patient has several, add %s.", PATIENTS_FILE
        )
    if not validation:
        training, validation = split_by_patient(training, val_fraction)

    split = {"train": training, "validate": validation, "held_out": held_out}
    roles = group_by_role(split)
    if errors := find_patient_overlaps(roles):
        raise InputError("\n".join(errors))
    logger.info("Scans: %s.", ", ".join(f"{len(group)} {role}" for role, group in roles.items() if group))
    if output_directory is not None:
        _write_split(Path(output_directory), all_cases, split, all_folds)
    return split


def group_by_role(split: Split) -> dict[str, list[Case]]:
    """Return the sets of `split` under the names that messages and `split.csv` use."""
    return {role: split[key] for key, role in _ROLES.items()}


def select_inference_cases(dataset: Path, subset: Names, fold: int | None, folds: int, exclude: Names) -> list[Case]:
    """Return the cases that `fold` holds out, or else those of `subset`, or else the test cases, or else all.

    The dataset's cases in `exclude` are returned too, whatever their subset, and need no file. The caller passes all
    its inputs to `exclude_cases`, which can then tell them from misspelled names.

    Raises:
        InputError: if the dataset, `subset` or `fold` is invalid, or an image is missing.
    """
    cases = list_cases(dataset, label_values=())
    excluded_names = parse_names(exclude)
    if fold is None:
        names = {case["case"] for case in select_subsets(cases, subset)}
    else:
        names = set(_load_folds(dataset, cases, fold, folds, exclude)[fold]["val"])
    names -= set(excluded_names)
    # A case with a `problem` is reported as a failure of that case, and the others are still segmented.
    _raise_case_errors(
        find_case_errors([case for case in cases if case["case"] in names and "problem" not in case], "image")
    )
    return [
        cast(Case, {key: value for key, value in case.items() if key in _INFERENCE_FIELDS})
        for case in cases
        if case["case"] in names or case["case"] in excluded_names
    ]


def list_ground_truth_cases(
    truth: str | Path, subset: Names = None, exclude: Names = None, label_values: RequestedValues = None
) -> list[Case]:
    """Return the labeled cases to score.

    Args:
        truth: a directory of labels, a dataset, or a result directory with reviewed masks.
        subset: the dataset's subsets; by default its test subsets, or all if it has none.
        exclude: the cases to exclude.
        label_values: the label values that mean aneurysm.

    Raises:
        InputError: if the dataset or `subset` is invalid, a label is missing, or no class is an aneurysm.
    """
    path = parse_path(truth)
    list_function = list_cases if is_dataset(path) or is_result_directory(path) or subset is not None else list_labels
    all_cases = exclude_cases(list_function(path, label_values), exclude)
    cases = select_subsets(all_cases, subset)
    if cases[0]["label_values"] == []:
        raise InputError(f"no class of {path} is an aneurysm; select the aneurysm values with {LABEL_VALUES_OPTION}")
    _raise_case_errors(find_shared_labels(all_cases) | find_case_errors(cases, "label"))
    return cases


def exclude_cases(cases: list[Case], exclude: Names) -> list[Case]:
    """Return `cases` without those named in `exclude`.

    Raises:
        InputError: if a name matches no case, or no case remains.
    """
    names = set(parse_names(exclude))
    if unknown := sorted(names - {case["case"] for case in cases}):
        raise InputError(f"cannot exclude {', '.join(unknown)}: there is no such case; correct --exclude")
    remaining = [case for case in cases if case["case"] not in names]
    if not remaining:
        raise InputError("--exclude names every case" if cases else "the dataset has no cases")
    return remaining


def find_case_errors(cases: list[Case], *required_files: Literal["image", "label"]) -> dict[str, str]:
    """Return, by case name, the case's `problem`, or else which of its `required_files` are missing."""
    errors = {}
    for case in cases:
        missing = [f"no {key}" for key in required_files if not _is_existing_source(case[key])]
        if error := case.get("problem") or " and ".join(missing):
            errors[case["case"]] = error
    return errors


def parse_names(names: Names) -> list[str]:
    """Return `names` as a list. The bundle CLI passes `a,b` as a tuple, digits as numbers, and other text as is."""
    parts = [] if names is None else [part for name in ensure_tuple(names) for part in str(name).split(",")]
    return [part.strip() for part in parts if part.strip()]


def parse_path(path: str | Path) -> Path:
    """Return `path` with `~` expanded. The bundle CLI may pass it as a number."""
    return Path(str(path)).expanduser()


def _is_existing_source(source: str | Sequence[str] | None) -> bool:
    if not source:
        return False
    path = Path(ensure_tuple(source)[0])
    return path.is_dir() or is_existing_file(path)


def _load_folds(dataset: Path, cases: list[Case], fold: int, fold_count: int, exclude: Names) -> list[Fold]:
    training = [case for case in cases if case["subset"] == TRAIN]
    path = get_dataset_directory(dataset) / FOLDS_FILE
    if path.is_file():
        folds = read_folds(path, [case["case"] for case in training], parse_names(exclude))
        logger.info("Using the %d folds of %s.", len(folds), path)
    else:
        folds = assign_patient_folds(training, fold_count)
    if fold not in range(len(folds)):
        raise InputError(f"fold must be from 0 to {len(folds) - 1}; got {fold}")
    return folds


def select_subsets(cases: list[Case], subset: Names) -> list[Case]:
    """Return the cases of `subset`; by default those of the test subsets, or all if there are none.

    Raises:
        InputError: if no case is in one of the named subsets.
    """
    present = {case.get("subset", "") for case in cases}
    selected = set(map(normalize_subset_name, parse_names(subset))) or set(filter(is_test_subset, present)) or present
    if absent := sorted(selected - present):
        raise InputError(f"there is no subset {', '.join(absent)}; --subset accepts {', '.join(sorted(present))}")
    if selected != present:
        logger.info("Skipped the subsets %s; --subset selects them.", ", ".join(sorted(present - selected)))
    return [case for case in cases if case.get("subset", "") in selected]


def _raise_case_errors(errors: dict[str, str]) -> None:
    if not errors:
        return
    names_by_error = defaultdict(list)
    for name, error in errors.items():
        names_by_error[error].append(name)
    lines = [f"{', '.join(names)}: {error}" for error, names in sorted(names_by_error.items())]
    raise InputError("\n".join([*lines, f"To continue without these cases, pass --exclude {','.join(sorted(errors))}"]))


def _write_split(directory: Path, cases: list[Case], split: Split, folds: list[Fold] | None) -> None:
    is_resumed = (directory / RUN_FILE).exists()
    if not is_resumed:
        _SPLIT_REPORT.require_writable(directory, [] if folds is None else [FOLDS_FILE])
    distributed.all_gather()  # Every rank checks the directory before rank zero writes to it.
    if not distributed.is_rank_zero():
        return
    if is_resumed:
        if not (directory / SOURCES_FILE).exists():  # A run of release 0.4.0 has its table there.
            restore_sources(directory, collect_source_paths(cases))
        return
    roles = {case["case"]: role for role, group in group_by_role(split).items() for case in group}
    _SPLIT_REPORT.write(
        directory, cases, {case["case"]: {"role": roles.get(case["case"], "excluded")} for case in cases}
    )
    if folds is not None:
        write_json(directory / FOLDS_FILE, folds)
