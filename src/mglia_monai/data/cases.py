"""Accessors for the fields of a `Case` that have a fallback."""

from pathlib import Path

from mglia_monai.io.filenames import derive_case_name
from mglia_monai.records.case import Case


def get_case_name(case: Case) -> str:
    """Return the case's name, or else the one that derives from its image's file name."""
    return case.get("case") or derive_case_name(case["image"])


def get_patient_id(case: Case) -> str:
    """Return the patient identifier. Without one, the case counts as a separate patient."""
    return case.get("patient") or get_case_name(case)


def get_source_path(case: Case) -> str:
    """Return the absolute path of the scan's file or DICOM directory, as the source table records it."""
    return str(Path(case.get("source") or case["image"]).resolve()).encode(errors="replace").decode()
