"""Cases that are listed in a CSV table or a Decathlon datalist."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mglia_monai.data.description import ATTRIBUTE_KEYS, parse_case_attributes, read_description
from mglia_monai.data.dicom.pairing import resolve_listed_series
from mglia_monai.data.patients import PATIENT_ALIASES
from mglia_monai.data.subsets import TEST, TRAIN, VALIDATION, normalize_subset_name, parse_subset_name
from mglia_monai.io.filenames import derive_case_name
from mglia_monai.io.reader import is_dicom_source
from mglia_monai.io.tables import read_table, resolve_column_names
from mglia_monai.records.case import Case
from mglia_monai.utils.errors import InputError

type Row = dict[str, str]

_COLUMNS = ("image", "label", "subset", "patient", "id", "series", *ATTRIBUTE_KEYS)
_ALIASES = {
    **PATIENT_ALIASES,
    **dict.fromkeys(("split", "set", "partition"), "subset"),
    "institution_id": "site",
    "hospital": "site",  # This and the following are GLIA-Net's column names.
    "cta_img_file": "image",
    "aneurysm_seg_file": "label",
}

logger = logging.getLogger(__name__)


def list_table_cases(path: Path) -> list[Case]:
    """Return the cases of a CSV table or a JSON datalist, whose paths are relative to it.

    Cases are named after their image files or, if those names repeat, after their `id`.

    Raises:
        InputError: if the table is malformed or empty. The message names every invalid entry.
    """
    is_datalist = path.suffix.lower() == ".json"
    rows = _read_datalist(path) if is_datalist else read_table(path, ("image", "label"), aliases=_ALIASES)
    rows = _select_columns(path, rows)
    if not rows:
        raise InputError(f"{path} lists no cases")
    for column in ("image", "subset"):
        if blank := [str(number) for number, row in enumerate(rows, 1) if row.get(column) == ""]:
            raise InputError(f"{path} gives no {column} for entry {', '.join(blank)}; complete or delete those entries")

    cases = []
    errors = []
    for number, (name, row) in enumerate(zip(_derive_case_names(path, rows), rows, strict=True), 1):
        try:
            cases.append(_make_case(path.parent, name, row, number))
        except InputError as error:
            errors.append(f"{path}, entry {number}: {error}")
    if errors:
        raise InputError("\n".join(errors))
    return cases


def apply_datalist_attributes(cases: list[Case], path: Path) -> list[Case]:
    """Return the `cases` of a directory layout with the patients and attributes of the entries in its `dataset.json`.

    Raises:
        InputError: if an entry is invalid, or would hold out a case that the layout trains on.
    """
    rows = {_get_file_case_name(row): row for row in _select_columns(path, _read_datalist(path)) if row.get("image")}
    updated = []
    for case in cases:
        row = rows.get(case["case"], {})
        if case["subset"] == TRAIN and row.get("subset", TRAIN) != TRAIN:
            raise InputError(
                f"{path} lists {case['case']} under {row['subset']}, but its directory makes it a training case; "
                f"pass {path.name} itself as the dataset, or move the case"
            )
        try:
            updated.append(case | parse_case_attributes(row) | {"patient": row.get("patient") or case.get("patient")})
        except InputError as error:
            raise InputError(f"{path}, case {case['case']}: {error}") from error
    if absent := sorted(rows.keys() - {case["case"] for case in cases}):
        logger.warning("%s: skipped the entries that are not in its image directories: %s.", path, ", ".join(absent))
    return updated


def _read_datalist(path: Path) -> list[Row]:
    """Return the entries of every list that is named like a subset or that has entries with an `image`."""
    rows = []
    for key, entries in read_description(path).items():
        subset = TEST if key.lower() == "testing" else normalize_subset_name(key)
        has_images = isinstance(entries, list) and any(
            isinstance(entry, dict) and "image" in entry for entry in entries
        )
        if not entries or not (has_images or subset in (TRAIN, VALIDATION, TEST)):
            continue
        if not isinstance(entries, list):
            raise InputError(f"{path}: `{key}` must be a list of entries; got {type(entries).__name__}")
        for number, entry in enumerate(entries, 1):
            rows.append(_parse_entry(entry, f"{path}, `{key}` entry {number}") | {"subset": subset})
    # The order of the cases determines the random patches, so it must not depend on the order of the keys.
    return sorted(rows, key=lambda row: (row["subset"] != TRAIN, row["subset"] != VALIDATION))


def _parse_entry(entry: Any, location: str) -> Row:
    entry = {"image": entry} if isinstance(entry, str) else entry
    if not isinstance(entry, Mapping):
        raise InputError(f"{location} must be a path or an object with an `image`; got {entry!r}")
    row = {"image": ""}
    for key, value in zip(resolve_column_names(list(entry), _COLUMNS, _ALIASES), entry.values(), strict=True):
        if isinstance(value, list) and len(value) == 1:  # MONAI's datalists may list an image's channels.
            value = value[0]
        if key in _COLUMNS and isinstance(value, list | dict):
            raise InputError(f"{location}: `{key}` must be a single value, as a scan has one channel; got {value!r}")
        row[key] = "" if value is None else str(value).strip()
    return row


def _select_columns(path: Path, rows: list[Row]) -> list[Row]:
    """Return `rows` with only `_COLUMNS`, and report the other columns that hold any value."""
    rows = [dict(zip(resolve_column_names(list(row), _COLUMNS, {}), row.values(), strict=True)) for row in rows]
    if unused := sorted({column for row in rows for column in row if row[column] and column not in _COLUMNS}):
        logger.warning("%s: these columns are not used: %s.", path, ", ".join(map(repr, unused)))
    return [{column: row[column] for column in _COLUMNS if column in row} for row in rows]


def _get_file_case_name(row: Row) -> str:
    return derive_case_name(row["image"].replace("\\", "/"))


def _derive_case_names(path: Path, rows: list[Row]) -> list[str]:
    names = [_get_file_case_name(row) for row in rows]
    if len(set(names)) == len(names) or not all(row.get("id") for row in rows):
        return names
    identifiers = [row["id"] for row in rows]
    if invalid := [name for name in identifiers if Path(name).name != name or not name.strip(".")]:
        raise InputError(f"{path} has `id` values that are not valid directory names: {', '.join(invalid)}")
    return identifiers


def _make_case(directory: Path, name: str, row: Row, entry_number: int) -> Case:
    image = directory / row["image"].replace("\\", "/")
    label = directory / row["label"].replace("\\", "/") if row.get("label") else None
    case: Case = {
        "case": name,
        "image": str(image),
        "label": None if label is None else str(label),
        "subset": parse_subset_name(row.get("subset", TRAIN)),
        "patient": row.get("patient"),
    }
    case |= parse_case_attributes(row)
    try:
        is_series = is_dicom_source(image)
    except (OSError, ValueError) as error:
        raise InputError(f"`image` is not a usable path: {row['image']!r}") from error
    return resolve_listed_series(case, row.get("series", ""), entry_number) if is_series else case
