"""Listing the cases to score, from a dataset with masks or from a point table."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import cast

from mglia_monai.data.description import DESCRIPTION_FILE
from mglia_monai.data.inputs import make_scan_case
from mglia_monai.data.layouts import describe_cases
from mglia_monai.data.selection import Names, exclude_cases, list_ground_truth_cases, parse_path, select_subsets
from mglia_monai.data.subsets import parse_subset_name
from mglia_monai.io.filenames import derive_case_name
from mglia_monai.io.labels import LABEL_VALUES_OPTION
from mglia_monai.io.point_table import PointTableScan, is_point_table, read_point_table
from mglia_monai.records.case import Case
from mglia_monai.records.point_label import PointLabel
from mglia_monai.utils.errors import InputError

logger = logging.getLogger(__name__)


class GroundTruthCase(Case, total=False):
    """A case to score. It has either a `label` or `points`.

    Attributes:
        points: the aneurysms of a point table.
        has_unlocalized_lesion: whether the point table marks the scan as positive without coordinates.
    """

    points: list[PointLabel]
    has_unlocalized_lesion: bool


def list_ground_truth(
    truth: str | Path, subset: Names, exclude: Names, label_values: Sequence[int] | None
) -> list[GroundTruthCase]:
    """Return the cases of a point table, or else the result of `list_ground_truth_cases`, which has these arguments.

    Raises:
        InputError: if the labels, the table or an argument is invalid.
    """
    path = parse_path(truth)
    if not is_point_table(path):
        return cast(list[GroundTruthCase], list_ground_truth_cases(path, subset, exclude, label_values))
    if label_values is not None:
        raise InputError(f"{path} is a point table, which has no label values; remove {LABEL_VALUES_OPTION}")
    return cast(list[GroundTruthCase], select_subsets(exclude_cases(_list_point_cases(path), exclude), subset))


def _list_point_cases(path: Path) -> list[Case]:
    scans, unused_columns = read_point_table(path)
    if unused_columns:
        logger.warning("%s: these columns are not used: %s.", path, ", ".join(map(repr, unused_columns)))
    cases: list[Case] = [_make_point_case(scan, path) for scan in scans]
    name_counts = Counter(case["case"].casefold() for case in cases)
    if repeated := sorted({case["case"] for case in cases if name_counts[case["case"].casefold()] > 1}):
        raise InputError(f"{path} has more than one scan named {', '.join(repeated)}; give each a distinct `case`")
    if 0 < len(unassigned := [case["case"] for case in cases if "subset" not in case]) < len(cases):
        raise InputError(f"{path} gives no `subset` for {', '.join(unassigned)}; complete the column or delete it")
    return describe_cases(cases, path.with_name(DESCRIPTION_FILE), label_values=(), is_complete=False)


def _make_point_case(scan: PointTableScan, table_path: Path) -> GroundTruthCase:
    cells = scan.cells
    name = derive_case_name((cells.get("case") or cells["image"]).replace("\\", "/"))
    case: GroundTruthCase = {
        "case": name,
        "patient": cells.get("patient"),
        "points": scan.points,
        "has_unlocalized_lesion": scan.has_unlocalized_lesion,
    }
    try:
        if "subset" in cells:
            case["subset"] = parse_subset_name(cells["subset"])
        if "site" in cells:
            case["site"] = cells["site"]
        if "image" in cells and (image := table_path.parent / cells["image"].replace("\\", "/")).exists():
            scan_case = make_scan_case(image)
            case["image"] = scan_case["image"]
            if "case" not in cells:  # The name of a DICOM directory may identify the patient.
                case["case"] = scan_case["case"]
    except InputError as error:
        raise InputError(f"{table_path}, case {name}: {error}") from error
    return case
