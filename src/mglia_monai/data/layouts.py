"""Listing the cases of a dataset in each supported directory layout."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path

from mglia_monai.data.case_tables import apply_datalist_attributes, list_table_cases
from mglia_monai.data.description import DESCRIPTION_FILE, RequestedValues, parse_case_attributes, read_case_defaults
from mglia_monai.data.dicom.pairing import list_segmented_series, pair_series_with_labels
from mglia_monai.data.patients import assign_patients
from mglia_monai.data.scan_finder import create_scan_finder
from mglia_monai.data.subsets import TEST, TRAIN, parse_subset_name
from mglia_monai.io.dicom.stacks import FileSet
from mglia_monai.io.filenames import (
    FIRST_CHANNEL_SUFFIX,
    LABEL_SUFFIXES,
    derive_case_name,
    index_by_case_name,
    is_image_file,
    list_image_files,
    strip_extension,
)
from mglia_monai.io.formats import list_data_files
from mglia_monai.io.tables import read_table
from mglia_monai.records.case import Case
from mglia_monai.records.case_files import CaseFiles, is_result_directory, list_case_directories
from mglia_monai.utils.errors import InputError

_DECATHLON_DIRECTORIES = {TRAIN: ("imagesTr", "labelsTr"), TEST: ("imagesTs", "labelsTs")}
_FINAL_LABELS_DIRECTORY = "labels/final"
_INSTANCE_TABLES = ("internal_instances.csv", "external_instances.csv")
_FURTHER_CHANNEL = re.compile(r"(?P<case>.+)_000(?P<channel>[1-9])")

logger = logging.getLogger(__name__)


def is_dataset(path: Path) -> bool:
    """Return whether `path` is a table of cases, or a Decathlon, MONAI Label or Large IA Segmentation directory."""
    if path.is_file():
        return path.suffix.lower() in (".csv", ".json")
    return any((path / name).exists() for name in ("imagesTr", "imagesTs", _FINAL_LABELS_DIRECTORY, *_INSTANCE_TABLES))


def list_cases(path: Path, label_values: RequestedValues = None) -> list[Case]:
    """Return every case of the dataset at `path`, without reading any voxel.

    Args:
        path: a dataset as in `is_dataset`, a result directory, or a DICOM file set with Segmentations.
        label_values: the values that mean aneurysm; see `read_case_defaults`.

    Returns:
        Cases with unique names. A missing `image` or `label` is None or a path that does not exist.

    Raises:
        InputError: if `path` is no dataset, or its tables or its `dataset.json` are invalid.
    """
    if not path.exists():
        raise InputError(f"the dataset {path} does not exist")
    is_complete = True
    if path.is_file():
        if not is_dataset(path):
            raise InputError(f"the dataset {path} is not a table; pass a .csv file, a .json file or a directory")
        cases = list_table_cases(path)
    elif not is_dataset(path):
        is_complete = False
        cases = _list_reviewed_cases(path) if is_result_directory(path) else _list_segmented_cases(path)
    elif any((path / name).exists() for name in _INSTANCE_TABLES):
        cases = _list_large_ia_cases(path)
    elif (path / _FINAL_LABELS_DIRECTORY).is_dir():
        is_complete = False
        cases = _list_monai_label_cases(path)
    else:
        cases = _list_decathlon_cases(path)

    counts = Counter(case["case"].casefold() for case in cases)
    if repeated := sorted({case["case"] for case in cases if counts[case["case"].casefold()] > 1}):
        raise InputError(
            f"{path} has more than one case named {', '.join(repeated)}; "
            "remove the repeated entries, rename the files, or add an `id` column"
        )
    description_path = path if path.suffix.lower() == ".json" else get_dataset_directory(path) / DESCRIPTION_FILE
    return describe_cases(cases, description_path, label_values, is_complete)


def list_labels(directory: Path, label_values: RequestedValues = None) -> list[Case]:
    """Return a case for each label in `directory`.

    If it is a dataset's `labelsTr` or `labelsTs`, that dataset supplies the classes, the patients and the images.

    Raises:
        InputError: if `directory` contains no label.
    """
    image_directory_names = {labels: images for images, labels in _DECATHLON_DIRECTORIES.values()}
    root = directory
    images: dict[str, Path] = {}
    if image_directory_name := image_directory_names.get(directory.resolve().name):
        root = directory.resolve().parent
        images = index_by_case_name(list_image_files(root / image_directory_name))
    suffixes = tuple(suffix for suffix in LABEL_SUFFIXES if suffix != ".dcm")
    cases: list[Case] = [
        {"case": name, "image": _format_path(images.get(name)), "label": str(path)}
        for name, path in _index_labels(list_image_files(directory, suffixes), images).items()
    ]
    cases += list_segmented_series(FileSet.from_paths([directory]))
    if not cases:
        raise InputError(f"{directory} {'contains no labels' if directory.exists() else 'does not exist'}")
    return describe_cases(cases, root / DESCRIPTION_FILE, label_values, is_complete=False)


def describe_cases(
    cases: list[Case], description_path: Path, label_values: RequestedValues, is_complete: bool
) -> list[Case]:
    """Return `cases` with the defaults of `description_path` and the patients of the `patients.csv` beside it."""
    defaults = read_case_defaults(description_path, label_values)
    return assign_patients([defaults | case for case in cases], description_path.parent, is_complete)


def get_dataset_directory(path: Path) -> Path:
    """Return the directory of a dataset that is given as a table or as a directory."""
    return path.parent if path.is_file() else path


def _format_path(path: Path | None) -> str | None:
    return None if path is None else str(path)


def _make_case(name: str, image: Path | None, label: Path | None, subset: str) -> Case:
    return {"case": name, "image": _format_path(image), "label": _format_path(label), "subset": subset}


def _index_labels(paths: Iterable[Path], image_names: Collection[str]) -> dict[str, Path]:
    """Index labels by case name. A final `_0000` is part of the name if an image's case name has it too."""
    return index_by_case_name(
        paths, lambda path: name if (name := strip_extension(path)) in image_names else derive_case_name(path)
    )


def _pair_files(image_directory: Path, label_directory: Path, subset: str) -> list[Case]:
    images = index_by_case_name(list_image_files(image_directory))
    labels = _index_labels(list_image_files(label_directory, LABEL_SUFFIXES), images)
    data_files = {file for path in images.values() for file in list_data_files(path)}
    dicom_paths = [
        path
        for path in sorted(image_directory.glob("[!.]*"))
        if not is_image_file(path) and path not in data_files and path.name != "labels"
    ]
    series_cases = pair_series_with_labels(dicom_paths, labels, subset)
    series_labels = {case["label"] for case in series_cases}
    names = images.keys() | {name for name, path in labels.items() if str(path) not in series_labels}

    cases = [_make_case(name, images.get(name), labels.get(name), subset) for name in sorted(names)]
    for case in cases:
        match = _FURTHER_CHANNEL.fullmatch(case["case"])
        base_label = labels.get(match["case"]) if match and not case["label"] else None
        if match and base_label and not strip_extension(base_label).endswith(FIRST_CHANNEL_SUFFIX):
            case["problem"] = (
                f"it is channel {match['channel']} of the case {match['case']}, and only the CTA in channel 0 is read"
            )
    return cases + series_cases


def _list_decathlon_cases(root: Path) -> list[Case]:
    cases = [
        case
        for subset, (images, labels) in _DECATHLON_DIRECTORIES.items()
        for case in _pair_files(root / images, root / labels, subset)
    ]
    known_names = {name for names in _DECATHLON_DIRECTORIES.values() for name in names}
    _log_skipped(root, "are not imagesTr or imagesTs", {path.name for path in root.glob("images*/")} - known_names)
    return apply_datalist_attributes(cases, root / DESCRIPTION_FILE)


def _list_monai_label_cases(root: Path) -> list[Case]:
    cases = _pair_files(root, root / _FINAL_LABELS_DIRECTORY, TRAIN)
    _log_skipped(root, "have no final label", [case["case"] for case in cases if not case["label"]])
    return [case for case in cases if case["label"]]


def _list_segmented_cases(directory: Path) -> list[Case]:
    """List the series of a DICOM file set that a Segmentation references."""
    cases = list_segmented_series(FileSet.from_paths([directory]))
    if not cases:
        raise InputError(
            f"the dataset {directory} has no imagesTr/, {_FINAL_LABELS_DIRECTORY}/, {_INSTANCE_TABLES[0]} or "
            "DICOM Segmentation; for another layout, pass a CSV or JSON table of the cases"
        )
    return [case | {"subset": TRAIN} for case in cases]


def _list_reviewed_cases(directory: Path) -> list[Case]:
    """List the cases of a result directory whose masks were corrected or submitted. Predictions are never labels."""
    find_scan = create_scan_finder(directory)
    cases = []
    unreviewed = []
    for files in map(CaseFiles, list_case_directories(directory)):
        case = _make_case(files.case, None, None, TRAIN)
        try:
            if mask := files.find_reviewed_mask():
                cases.append(case | find_scan(files.case) | {"label": str(mask)})
            else:
                unreviewed.append(files.case)
        except InputError as error:
            cases.append(case | {"problem": str(error)})
    if not cases:
        raise InputError(
            f"no mask in {directory} has been reviewed; correct or submit masks before using it as a dataset"
        )
    _log_skipped(directory, "have no reviewed mask", unreviewed)
    return cases


def _list_large_ia_cases(root: Path) -> list[Case]:
    """List the paper's dataset. Its files are found by `instance_id` up to two directories below `root`."""
    files = [file for directory in (root, *root.glob("*/"), *root.glob("*/*/")) for file in list_image_files(directory)]
    label_files = [file for file in files if "annotation" in str(file.relative_to(root).parent).lower()]
    images = index_by_case_name(sorted(set(files) - set(label_files)))
    labels = index_by_case_name(label_files)
    cases = []
    for table_path in filter(Path.exists, (root / name for name in _INSTANCE_TABLES)):
        for number, row in enumerate(
            read_table(table_path, ("subset", "instance_id"), aliases={"institution_id": "site"}), 1
        ):
            name = row["instance_id"]
            if not name or not row["subset"]:
                raise InputError(f"{table_path} gives no subset or no instance_id for entry {number}")
            case = _make_case(name, images.get(name), labels.get(name), parse_subset_name(row["subset"]))
            cases.append(case | parse_case_attributes({"site": row.get("site")}))
    _log_skipped(root, "are in no instance table", images.keys() - {case["case"] for case in cases})
    return cases


def _log_skipped(root: Path, reason: str, names: Collection[str]) -> None:
    if names:
        logger.warning("%s: skipped the entries that %s: %s.", root, reason, ", ".join(sorted(names)))
