"""Point tables: CSV files that label aneurysms by position, and scans as positive or negative."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from mglia_monai.io.tables import read_table, resolve_column_names
from mglia_monai.records.point_label import PointLabel
from mglia_monai.utils.errors import InputError

_KEY_COLUMNS = ("case", "image")
_COORDINATE_COLUMNS = ("r", "a", "s")
_SCAN_COLUMNS = ("image", "patient", "subset", "site")
_COLUMNS = ("case", *_SCAN_COLUMNS, *_COORDINATE_COLUMNS, "diameter_mm", "location", "present")
_HEADERS = [(key, *columns) for columns in (_COORDINATE_COLUMNS, ("present",)) for key in _KEY_COLUMNS]
_MASK_TABLE_HEADERS = [("image", "label"), ("cta_img_file", "aneurysm_seg_file")]
_ALIASES = {"case_id": "case", "patient_id": "patient", "split": "subset"}
_BOOLEANS = dict.fromkeys(("true", "yes", "y", "1"), True) | dict.fromkeys(("false", "no", "n", "0"), False)


@dataclass
class PointTableScan:
    """The rows of one scan.

    Attributes:
        cells: the nonblank values of `case`, `image`, `patient`, `subset` and `site`.
        points: the aneurysms that have coordinates.
        has_unlocalized_lesion: whether a row marks the scan as positive without coordinates.
        is_negative: whether a row marks the scan as negative.
    """

    cells: dict[str, str]
    points: list[PointLabel] = field(default_factory=list)
    has_unlocalized_lesion: bool = False
    is_negative: bool = False


def is_point_table(path: Path) -> bool:
    """Return whether `path` is a point table, and not a table of label files or any other dataset.

    Raises:
        InputError: if it is a CSV file with neither header.
    """
    if not path.is_file() or path.suffix.lower() != ".csv":
        return False
    rows = read_table(path, *_MASK_TABLE_HEADERS, *_HEADERS, aliases=_ALIASES)
    return bool(rows) and not any(rows[0].keys() >= set(header) for header in _MASK_TABLE_HEADERS)


def read_point_table(path: Path) -> tuple[list[PointTableScan], list[str]]:
    """Read a point table.

    Returns:
        The scans in the order of their first rows, and the names of the columns that are not used.

    Raises:
        InputError: if the table is malformed or contradicts itself. The message names every invalid entry.
    """
    rows = read_table(path, *_HEADERS, aliases=_ALIASES)
    if not rows:
        raise InputError(f"{path} lists no cases")
    columns = resolve_column_names(list(rows[0]), _COLUMNS, {})
    key_column = next(column for column in _KEY_COLUMNS if column in columns)
    scans: dict[str, PointTableScan] = {}
    errors = []
    for number, row in enumerate(rows, 1):
        cells = dict(zip(columns, row.values(), strict=True))
        try:
            if not (key := cells[key_column]):
                raise InputError(f"`{key_column}` is blank; repeat it in every row")
            _add_row(scans.setdefault(key, PointTableScan({key_column: key})), cells)
        except InputError as error:
            errors.append(f"{path}, entry {number}: {error}")
    if errors:
        raise InputError("\n".join(errors))
    return list(scans.values()), [column for column in columns if column and column not in _COLUMNS]


def _add_row(scan: PointTableScan, cells: Mapping[str, str]) -> None:
    for column in _SCAN_COLUMNS:
        if (text := cells.get(column)) and scan.cells.setdefault(column, text) != text:
            raise InputError(
                f"`{column}` is {text!r}, but {scan.cells[column]!r} in a previous row of the scan; correct one of them"
            )
    is_present = _parse_boolean(cells.get("present", ""))
    if any(cells.get(column) for column in _COORDINATE_COLUMNS):
        point = _parse_point(cells)
        if is_present is False:
            raise InputError("`present` is false, but the row has coordinates; correct one of them")
        if any(point.position_mm == previous.position_mm for previous in scan.points):
            raise InputError(f"a previous row of the scan has the same position, {point.position_mm}; delete one")
        scan.points.append(point)
    elif is_present:
        scan.has_unlocalized_lesion = True
    elif is_present is None and (cells.get("diameter_mm") or cells.get("location")):
        raise InputError("the row has `diameter_mm` or `location`, but no coordinates; add them, or set `present`")
    else:
        scan.is_negative = True
    if scan.is_negative and (scan.points or scan.has_unlocalized_lesion):
        raise InputError("the scan has both a positive and a negative row; delete one")


def _parse_point(cells: Mapping[str, str]) -> PointLabel:
    r_mm, a_mm, s_mm = (_parse_number(column, cells.get(column, "")) for column in _COORDINATE_COLUMNS)
    diameter_mm = _parse_number("diameter_mm", text) if (text := cells.get("diameter_mm")) else None
    if diameter_mm is not None and diameter_mm <= 0:
        raise InputError(f"`diameter_mm` must be positive or blank; got {text!r}")
    return PointLabel((r_mm, a_mm, s_mm), diameter_mm, cells.get("location") or None)


def _parse_number(column: str, text: str) -> float:
    try:
        value = float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise InputError(f"`{column}` must be a number of millimeters; got {text!r}")
    return value


def _parse_boolean(text: str) -> bool | None:
    if text and text.lower() not in _BOOLEANS:
        raise InputError(f"`present` must be blank or one of {', '.join(_BOOLEANS)}; got {text!r}")
    return _BOOLEANS.get(text.lower())
