"""Patient identifiers: reading `patients.csv`, merging spelling variants, and detecting leakage between groups."""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping
from itertools import combinations
from pathlib import Path

from mglia_monai.data.cases import get_patient_id
from mglia_monai.io.filenames import derive_case_name
from mglia_monai.io.patient_ids import is_placeholder_patient_id
from mglia_monai.io.tables import read_table
from mglia_monai.records.case import Case
from mglia_monai.utils.errors import InputError

PATIENTS_FILE = "patients.csv"
PATIENT_ALIASES = dict.fromkeys(("patient_id", "subject", "subject_id"), "patient")

_CASE_ALIASES = dict.fromkeys(("case_id", "case_name"), "case")
_SCIENTIFIC_NOTATION = re.compile(r"\d(?:[.,]\d+)?E\+\d+", re.IGNORECASE)

logger = logging.getLogger(__name__)


def assign_patients(cases: list[Case], directory: Path, is_complete: bool = True) -> list[Case]:
    """Return `cases` with the patient of `directory`'s `patients.csv`, or else their own, or None.

    Identifiers that differ only in letter case or white space are merged, and placeholders are dropped.

    Args:
        cases: named cases.
        directory: where `patients.csv` may be.
        is_complete: whether `cases` is the whole dataset, so that the table must match some of them.

    Raises:
        InputError: if the table matches no case or contradicts itself, or an identifier was rounded by a spreadsheet.
    """
    table_path = directory / PATIENTS_FILE
    listed = _read_patients(table_path, [case["case"] for case in cases], is_complete) if table_path.exists() else {}
    patients = {case["case"]: listed.get(case["case"]) or case.get("patient") or "" for case in cases}
    if rounded := [name for name, patient in patients.items() if _SCIENTIFIC_NOTATION.fullmatch(patient)]:
        raise InputError(
            f"the patient of {', '.join(rounded)} is a rounded number such as {patients[rounded[0]]!r}; "
            "restore the identifiers, and format their column as text"
        )
    if placeholders := [name for name, patient in patients.items() if patient and is_placeholder_patient_id(patient)]:
        logger.warning(
            "The patient of %s is a placeholder such as %r, so it counts as unknown.",
            ", ".join(placeholders),
            patients[placeholders[0]],
        )
        patients |= dict.fromkeys(placeholders, "")

    # One of the given spellings represents each patient, because the split depends on the identifier's hash.
    spellings: dict[str, str] = {}
    for patient in sorted(set(patients.values())):
        if (representative := spellings.setdefault(_normalize_patient_id(patient), patient)) != patient:
            logger.warning("The identifiers %r and %r count as one patient.", representative, patient)
    return [case | {"patient": spellings[_normalize_patient_id(patients[case["case"]])] or None} for case in cases]


def has_patient_ids(cases: list[Case]) -> bool:
    """Return whether every case has a patient identifier.

    Raises:
        InputError: if only some have one. DICOM cases always do, so they may be mixed with cases that have none.
    """
    unknown = [case["case"] for case in cases if not case.get("patient")]
    if unknown and any(case.get("patient") and "study" not in case for case in cases):
        raise InputError(
            f"other cases have a patient, but these have none: {', '.join(unknown)}; "
            f"add them to the `patient` column or to {PATIENTS_FILE}"
        )
    return not unknown


def find_patient_overlaps(groups: Mapping[str, list[Case]]) -> list[str]:
    """Return an error message for each pair of named `groups` that have a patient in common."""
    patients = {name: set(map(get_patient_id, cases)) for name, cases in groups.items()}
    return [
        f"these patients have scans in both {first} and {second}: {', '.join(sorted(common))}; "
        "move each patient's scans to one of them"
        for first, second in combinations(patients, 2)
        if (common := patients[first] & patients[second])
    ]


def _normalize_patient_id(patient: str) -> str:
    return "".join(unicodedata.normalize("NFKC", patient).casefold().split())


def _normalize_case_name(name: str) -> str:
    """Remove what people and spreadsheets change in a case name: letter case, an extension and leading zeros."""
    key = unicodedata.normalize("NFKC", derive_case_name(name.replace("\\", "/"))).casefold()
    return re.sub(r"^0*(\d+)(?:\.0)?$", r"\1", key)


def _read_patients(path: Path, case_names: list[str], is_complete: bool) -> dict[str, str]:
    names_by_key = defaultdict(list)
    for name in case_names:
        names_by_key[_normalize_case_name(name)].append(name)
    exact_names = set(case_names)

    patients: dict[str, str] = {}
    unmatched = []
    for row in read_table(path, ("case", "patient"), aliases=PATIENT_ALIASES | _CASE_ALIASES):
        matches = [row["case"]] if row["case"] in exact_names else names_by_key[_normalize_case_name(row["case"])]
        if len(matches) != 1:
            unmatched.append(row["case"])
        elif row["patient"]:
            previous = patients.setdefault(matches[0], row["patient"])
            if _normalize_patient_id(previous) != _normalize_patient_id(row["patient"]):
                raise InputError(
                    f"{path} gives the case {matches[0]} two patients, {previous!r} and {row['patient']!r}; "
                    "delete the wrong row"
                )
    if is_complete and case_names and not patients:
        raise InputError(
            f"{path} gives no case of this dataset a patient; its `case` column must hold names such as "
            f"{case_names[0]!r}"
        )
    if unmatched and (is_complete or not patients):
        logger.warning("%s: skipped the rows that match no case: %s.", path, ", ".join(map(repr, unmatched)))
    return patients
