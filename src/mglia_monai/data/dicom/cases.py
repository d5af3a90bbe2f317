"""The studies of a DICOM file set as cases, and `unclear.csv`, in which the user selects ambiguous series."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from mglia_monai.io.dicom.descriptions import classify_description
from mglia_monai.io.dicom.series_selection import Study, describe_unreadable, group_studies
from mglia_monai.io.dicom.stacks import FileSet, SliceStack
from mglia_monai.io.tables import read_table
from mglia_monai.records.case import Case
from mglia_monai.utils.errors import InputError
from mglia_monai.utils.files import write_csv
from mglia_monai.utils.hashes import compute_short_hash

UNCLEAR_FILE = "unclear.csv"

_REQUIRED_COLUMNS = ("use", "study", "case")
_COLUMNS = (*_REQUIRED_COLUMNS, "series", "description", "slices", "slice_mm", "doubts")

# Spreadsheets translate TRUE and FALSE into the user's language.
_SELECTED = ("x", "yes", "y", "1", "1.0", "true", "use", "ok", "+", "*", "✓", "✔", "ja", "j", "wahr", "oui", "vrai")
_NOT_SELECTED = ("", "no", "n", "0", "0.0", "false", "-", "nein", "falsch", "non", "faux")

logger = logging.getLogger(__name__)


def make_series_case(stack: SliceStack) -> Case:
    """Return the case for one stack."""
    return {
        "case": stack.series.case,
        "image": stack.files,
        "source": stack.location,
        "study": stack.series.study,
        "patient": stack.series.patient,
    }


def list_study_cases(
    file_set: FileSet, selected: Collection[str] = (), skipped_studies: Collection[str] = ()
) -> list[Case]:
    """Return the cases of each study: its series that are `selected`, or else its CTA. Other series are logged.

    Args:
        file_set: the DICOM files.
        selected: the case names that the user has selected.
        skipped_studies: the names of studies to omit.

    Returns:
        The cases. An unreadable directory, or a study without a CTA, gives a case with a `problem`; an ambiguous study
        also has `candidates`, the rows for `unclear.csv`.
    """
    cases: list[Case] = [
        {
            "case": f"files-{compute_short_hash(str(location))}",
            "image": None,
            "source": str(location),
            "problem": describe_unreadable(cause),
        }
        for location, cause in sorted(file_set.unreadable.items())
    ]
    for study in group_studies(file_set):
        if study.name in skipped_studies:
            continue
        stacks = [stack for stack in study.candidates if stack.series.case in selected]
        if not stacks and study.cta:
            stacks = [study.cta]
        if stacks:
            _log_skipped_series(study, stacks)
            cases += map(make_series_case, stacks)
        else:
            cases.append(_make_unresolved_case(study))
    return cases


def is_choice_table(path: Path) -> bool:
    """Return whether `path` is `unclear.csv` or an edited copy of it."""
    if path.suffix.lower() != ".csv" or not path.is_file():
        return False
    try:
        read_table(path, _REQUIRED_COLUMNS)
    except InputError:
        return path.name.lower().startswith("unclear")  # `read_choices` then reports what is wrong with it.
    return True


def read_choices(table: Path) -> tuple[set[str], set[str]]:
    """Return the case names in `table`, and those that are marked or are the only remaining row of their study.

    Raises:
        InputError: if a column is missing, a row lacks its case or study, or a `use` cell is neither yes nor no.
    """
    rows = read_table(table, _REQUIRED_COLUMNS)
    row_counts = Counter(row["study"].lower() for row in rows)
    listed = set()
    selected = set()
    for number, row in enumerate(rows, 1):
        case = row["case"].lower()
        mark = row["use"].lower()
        if not case or not row["study"]:
            raise InputError(f"row {number} of {table} has no `case` or `study`; restore the cell or delete the row")
        if mark not in (*_SELECTED, *_NOT_SELECTED):
            raise InputError(f"{table} has {row['use']!r} under `use` for {case}; enter x, or leave the cell empty")
        listed.add(case)
        if mark in _SELECTED or (not mark and row_counts[row["study"].lower()] == 1):
            selected.add(case)
    return listed, selected


def write_choices(table: Path, cases: Iterable[Case]) -> None:
    """Append the candidates of the ambiguous studies that `table` lacks. Existing rows and columns are preserved."""
    unresolved = [case for case in cases if case.get("candidates")]
    if not unresolved:
        return
    rows = read_table(table, _REQUIRED_COLUMNS) if table.is_file() else []
    listed_studies = {row["study"].lower() for row in rows}
    new_rows = [row for case in unresolved if case["case"] not in listed_studies for row in case["candidates"]]
    if new_rows:
        existing_columns = filter(None, rows[0] if rows else ())
        write_csv(table, list(dict.fromkeys([*_COLUMNS, *existing_columns])), rows + new_rows)


def _make_unresolved_case(study: Study) -> Case:
    problem = study.describe_problem()
    if study.candidates:
        problem += f"; mark it in {UNCLEAR_FILE}, and pass that as an input"
    return {
        "case": study.name,
        "image": None,
        "source": study.location,
        "problem": problem,
        "candidates": [_make_candidate_row(study, stack) for stack in study.candidates],
    }


def _make_candidate_row(study: Study, stack: SliceStack) -> dict[str, Any]:
    row = {
        **make_series_case(stack),
        "series": stack.series.number,
        "description": ", ".join(classify_description(stack.series.description)),
        "slices": len(stack.slices),
        "slice_mm": round(stack.thickness_mm, 3),
        "doubts": ", ".join(study.list_exclusion_reasons(stack)),
    }
    if len(study.candidates) == 1:  # An empty cell in a study's only row would select the series on the next run.
        row["use"] = "no"
    return row


def _log_skipped_series(study: Study, selected: list[SliceStack]) -> None:
    clauses = [f"{stack.series} is another CT volume" for stack in study.candidates if stack not in selected]
    if study.skipped_series:
        clauses.append(study.describe_skipped_series())
    if clauses:
        names = " and ".join(f"{stack.series} ({stack.series.case})" for stack in selected)
        logger.info("Selected %s of %s. Skipped: %s.", names, study.name, "; ".join(clauses))
