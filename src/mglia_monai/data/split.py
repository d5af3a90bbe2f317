"""Patient-level splits: into training and validation, and into cross-validation folds."""

import hashlib
import logging
from collections.abc import Collection
from pathlib import Path

from mglia_monai.data.cases import get_case_name, get_patient_id
from mglia_monai.records.case import Case
from mglia_monai.utils.errors import InputError
from mglia_monai.utils.files import read_json

FOLDS_FILE = "splits_final.json"

type Fold = dict[str, list[str]]
"""The case names under `train` and `val`, as in nnU-Net's `splits_final.json`."""

logger = logging.getLogger(__name__)


def split_by_patient(cases: list[Case], validation_fraction: float) -> tuple[list[Case], list[Case]]:
    """Return the training cases and the validation cases.

    A hash of the patient identifier determines the set, so adding cases moves no patient. If that would leave a set
    empty, it receives the patient whose hash is nearest to `validation_fraction`.

    Raises:
        InputError: if `validation_fraction` is not in [0, 1).
    """
    if not 0 <= validation_fraction < 1:
        raise InputError(f"val_fraction must be at least 0 and below 1; got {validation_fraction}")
    case_hashes = [_hash_to_unit_interval(get_patient_id(case)) for case in cases]
    patient_hashes = sorted(set(case_hashes))
    stable_count = sum(value < validation_fraction for value in patient_hashes)
    min_count = 1 if validation_fraction > 0 else 0
    validation_hashes = set(patient_hashes[: min(max(stable_count, min_count), len(patient_hashes) - 1)])
    if len(validation_hashes) != stable_count:
        logger.warning("There are too few patients for a split that stays the same when more are added.")
    training = [case for case, value in zip(cases, case_hashes, strict=True) if value not in validation_hashes]
    validation = [case for case, value in zip(cases, case_hashes, strict=True) if value in validation_hashes]
    return training, validation


def assign_patient_folds(cases: list[Case], fold_count: int) -> list[Fold]:
    """Return `fold_count` folds, each of which holds out an equal number of patients.

    Raises:
        InputError: if `fold_count` is below 2 or above the number of patients.
    """
    # The prefix makes this hash independent of `split_by_patient`'s, so that every fold has validation patients.
    patients = sorted(set(map(get_patient_id, cases)), key=lambda patient: _hash_to_unit_interval(f"fold of {patient}"))
    if not 2 <= fold_count <= len(patients):
        raise InputError(f"folds must be from 2 to the number of patients, {len(patients)}; got {fold_count}")
    patient_folds = {patient: index % fold_count for index, patient in enumerate(patients)}
    case_folds = {get_case_name(case): patient_folds[get_patient_id(case)] for case in cases}
    return [
        {
            "train": [name for name in case_folds if case_folds[name] != index],
            "val": [name for name in case_folds if case_folds[name] == index],
        }
        for index in range(fold_count)
    ]


def read_folds(path: Path, case_names: Collection[str], excluded_names: Collection[str]) -> list[Fold]:
    """Read nnU-Net's fold file.

    Args:
        path: the file.
        case_names: the names of the dataset's training cases.
        excluded_names: the cases that the folds need not list.

    Raises:
        InputError: unless every fold lists each training case exactly once, and no other case.
    """
    folds = read_json(path)
    if not isinstance(folds, list) or not folds or not all(map(_is_fold, folds)):
        raise InputError(f"{path} must be a list of objects, each with the case names under `train` and `val`")
    for index, fold in enumerate(folds):
        listed = {*fold["train"], *fold["val"]}
        if unknown := sorted(listed.difference(case_names)):
            raise InputError(f"{path} lists cases that are not training cases of this dataset: {', '.join(unknown)}")
        if both := sorted(set(fold["train"]) & set(fold["val"])):
            raise InputError(f"fold {index} of {path} lists {', '.join(both)} under both `train` and `val`")
        if missing := sorted(set(case_names).difference(listed, excluded_names)):
            raise InputError(
                f"fold {index} of {path} omits the training cases {', '.join(missing)}; add them, "
                f"delete the file to generate new folds, or pass --exclude {','.join(missing)}"
            )
    return folds


def _is_fold(fold: object) -> bool:
    return isinstance(fold, dict) and all(
        isinstance(names := fold.get(key), list) and all(isinstance(name, str) for name in names)
        for key in ("train", "val")
    )


def _hash_to_unit_interval(text: str) -> float:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:6]) / 2**48
