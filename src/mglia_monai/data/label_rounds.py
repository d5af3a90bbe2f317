"""The split of a MONAI Label training round. Label splits by scan, and ignores the dataset's description."""

import logging
from pathlib import Path

from mglia_monai.data.cache import ScanCache
from mglia_monai.data.cases import get_case_name, get_patient_id
from mglia_monai.data.description import DESCRIPTION_FILE
from mglia_monai.data.layouts import describe_cases
from mglia_monai.data.patients import PATIENTS_FILE, assign_patients
from mglia_monai.data.selection import Split
from mglia_monai.data.validation import validate_split
from mglia_monai.records.case import Case
from mglia_monai.records.case_files import REVIEW_DIRECTORY

logger = logging.getLogger(__name__)


def split_label_cases(train: list[Case], validate: list[Case], cache: ScanCache) -> Split:
    """Return MONAI Label's split without leakage, after the checks of `validate_split`.

    A validation case moves to training if its patient or its scan is also in training. All of them move if none of
    the remaining ones has an aneurysm, or if they have the only aneurysms.

    Args:
        train: Label's training cases, each with an `image` in the studies directory and a `label`.
        validate: Label's validation cases; may be empty.
        cache: where the cases are decoded.

    Raises:
        InputError: if a case, `dataset.json` or `patients.csv` is invalid, or no label has an aneurysm.
    """
    cases: list[Case] = [
        {"case": get_case_name(case), "image": case["image"], "label": case["label"]} for case in train + validate
    ]
    studies_directory = Path(cases[0]["image"]).parent
    if studies_directory.name == REVIEW_DIRECTORY:
        cases = assign_patients(cases, studies_directory.parent, is_complete=False)
    cases = describe_cases(cases, studies_directory / DESCRIPTION_FILE, None, is_complete=False)
    if any(case["patient"] for case in cases) and (unknown := [case["case"] for case in cases if not case["patient"]]):
        logger.warning("%s omits %s, so each counts as a separate patient.", PATIENTS_FILE, ", ".join(unknown))
    statistics = {entry.case: entry.statistics for entry in cache.load_entries(cases)}

    def get_identities(case: Case) -> set[str]:
        return {get_patient_id(case), statistics[case["case"]].fingerprint}

    def has_aneurysm(group: list[Case]) -> bool:
        return any(statistics[case["case"]].lesions_mm for case in group)

    def move_to_training(moved: list[Case], reason: str) -> None:
        logger.warning("Moved %s from validation to training: %s.", ", ".join(map(get_case_name, moved)), reason)
        training.extend(moved)
        validation[:] = [case for case in validation if case not in moved]

    training = cases[: len(train)]
    validation = cases[len(train) :]
    # A moved case can bring a further patient or scan into training.
    while leaking := [
        case for case in validation if any(get_identities(case) & get_identities(other) for other in training)
    ]:
        move_to_training(leaking, "the patient or the scan is also in training")
    if validation and not (has_aneurysm(training) and has_aneurysm(validation)):
        move_to_training(list(validation), "training and validation must each have an aneurysm")
    return validate_split({"train": training, "validate": validation, "held_out": []}, cache)
