"""Resolving the inputs of `mglia segment` to cases."""

import logging
from collections.abc import Sequence
from pathlib import Path

from monai.utils import ensure_tuple

from mglia_monai.data.dicom.cases import UNCLEAR_FILE, is_choice_table, list_study_cases, make_series_case, read_choices
from mglia_monai.data.input_files import remove_duplicate_files, select_scan_files
from mglia_monai.data.layouts import is_dataset
from mglia_monai.data.selection import Names, exclude_cases, parse_path, select_inference_cases
from mglia_monai.data.sources import read_sources
from mglia_monai.io.dicom.headers import is_dicom
from mglia_monai.io.dicom.stacks import FileSet, SliceStack
from mglia_monai.io.filenames import IMAGE_SUFFIXES, derive_case_name, is_image_file, list_image_files
from mglia_monai.io.formats import find_header_file
from mglia_monai.io.reader import Source, find_source_stack, is_dicom_source, list_source_files
from mglia_monai.records.case import Case
from mglia_monai.utils.errors import InputError

logger = logging.getLogger(__name__)


def list_inference_cases(
    inputs: str | Path | Sequence[str | Path] | None,
    subset: Names = None,
    fold: int | None = None,
    folds: int = 5,
    exclude: Names = None,
    output_dir: str | Path | None = None,
) -> list[Case]:
    """Return the cases to segment, and log what is skipped. Case names may repeat.

    Args:
        inputs: image files, DICOM files and archives, directories of these at any depth, datasets, and edited copies of
            `unclear.csv`. None gives no case, because MONAI's bundle checks build the dataset without `dataset_dir`.
        subset: of a dataset, the subsets to segment; by default its test subsets, or all if it has none.
        fold: of a dataset, the fold whose held-out cases to segment.
        folds: the number of folds, if the dataset has none saved.
        exclude: the names of cases to omit.
        output_dir: the result directory. Its `unclear.csv` applies unless `inputs` has a copy.

    Raises:
        InputError: if an input does not exist, the inputs contain no scan, or a name in `exclude` matches no case.
    """
    if inputs is None:
        return []
    if subset is not None and fold is not None:
        logger.warning("--subset is ignored, because --fold selects the cases.")
    output_directory = None if output_dir is None else parse_path(output_dir)
    cases: list[Case] = []
    files = []
    roots = []
    tables = []
    for path in map(parse_path, ensure_tuple(inputs)):
        if not path.exists():
            raise InputError(f"the input {path} does not exist")
        if is_choice_table(path):
            tables.append(path)
        elif subset is not None or fold is not None:
            cases += select_inference_cases(path, subset, fold, folds, exclude)
        elif is_dataset(path) and not _is_label_studies_directory(path):
            cases += _list_dataset_cases(path, folds, exclude)
        elif path.is_dir():
            roots.append(path)
        elif not is_image_file(find_header_file(path)) and is_dicom(path):
            roots.append(path.parent if path.name.upper() == "DICOMDIR" else path)
        else:
            files.append(path)

    file_set = FileSet.from_paths(roots)
    files += select_scan_files(file_set.ignored_files, roots, output_directory)
    cases += map(_make_file_case, remove_duplicate_files(files))
    cases += _list_dicom_cases(file_set, tables, output_directory)
    if not cases:
        names = ", ".join(map(str, ensure_tuple(inputs)))
        raise InputError(f"found no DICOM series and no scan ({', '.join(IMAGE_SUFFIXES)}) in {names}")
    _log_empty_inputs(roots, cases)
    return exclude_cases(cases, exclude)


def make_scan_case(scan: Source) -> Case:
    """Return the case for one image file, or for the CTA of one DICOM study.

    Raises:
        InputError: if `scan` is DICOM and does not have exactly one CTA.
    """
    if is_dicom_source(scan):
        return make_series_case(find_source_stack(scan))
    return _make_file_case(find_header_file(list_source_files(scan)[0]))


def _make_file_case(path: Path) -> Case:
    return {"case": derive_case_name(path), "image": str(path)}


def _is_label_studies_directory(path: Path) -> bool:
    """Return whether `path` has MONAI Label's layout, whose unlabeled scans are no part of the dataset."""
    return (path / "labels" / "final").is_dir() and bool(list_image_files(path))


def _list_dataset_cases(dataset: Path, fold_count: int, exclude: Names) -> list[Case]:
    """Return a dataset's default selection, and the scans that lie directly in its directory."""
    cases = select_inference_cases(dataset, None, None, fold_count, exclude)
    logger.info("%s is a dataset. Its test subsets are segmented if it has any; --subset selects others.", dataset)
    listed_files = {Path(case["image"]).resolve() for case in cases if isinstance(case["image"], str)}
    return cases + [_make_file_case(path) for path in list_image_files(dataset) if path.resolve() not in listed_files]


def _list_dicom_cases(file_set: FileSet, tables: list[Path], output_directory: Path | None) -> list[Case]:
    selected: set[str] = set()
    if not tables and output_directory is not None and (output_directory / UNCLEAR_FILE).is_file() and file_set.stacks:
        _, selected = read_choices(output_directory / UNCLEAR_FILE)
    for table in tables:
        listed, marked = read_choices(table)
        selected |= marked
        missing = listed - {stack.series.case for stack in file_set.stacks}
        file_set.stacks += _find_listed_stacks(missing, table, output_directory)
    return list_study_cases(file_set, selected)


def _find_listed_stacks(case_names: set[str], table: Path, output_directory: Path | None) -> list[SliceStack]:
    """Return the series in a copy of `unclear.csv`, through the source table of its directory or of the output."""
    source_paths = read_sources(table.parent)
    if output_directory is not None:
        source_paths = read_sources(output_directory) | source_paths
    remedy = "pass the DICOM export as an input too"
    if unknown := sorted(case_names - source_paths.keys()):
        raise InputError(f"{table} lists {', '.join(unknown)}, for which the source table has no path; {remedy}")
    file_set = FileSet.from_paths(sorted({Path(source_paths[name]) for name in case_names}))
    stacks = [stack for stack in file_set.stacks if stack.series.case in case_names]
    if moved := sorted(case_names - {stack.series.case for stack in stacks}):
        raise InputError(
            f"the series {', '.join(moved)} of {table} are not at their paths in the source table; {remedy}"
        )
    return stacks


def _log_empty_inputs(roots: list[Path], cases: list[Case]) -> None:
    sources = (case.get("source") or case["image"] for case in cases)
    locations = {Path(source).absolute() for source in sources if isinstance(source, str)}
    for root in filter(Path.is_dir, roots):
        if not any(location.is_relative_to(root.absolute()) for location in locations):
            logger.warning("No scan was selected from %s.", root)
