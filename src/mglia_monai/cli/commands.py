"""One function for each subcommand. Each imports what it needs, because importing MONAI takes seconds."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from mglia_monai.utils.bundle_paths import get_shipped_bundle
from mglia_monai.utils.errors import InputError

logger = logging.getLogger(__name__)

_MIN_SIMULATED_SIZE_MM = 2
_MAX_SIMULATED_SIZE_MM = 40


def segment_scans(inputs: list[Path], output_directory: Path, bundle: list[Path] | None, **settings: Any) -> None:
    """Run `mglia segment`. `settings` are top-level settings of `inference.json`."""
    from mglia_monai.apps.segment import segment_files
    from mglia_monai.runtime import init_distributed, limit_threads

    if settings["folds"] is not None and settings["fold"] is None:
        logger.warning("--folds %d is ignored without --fold.", settings["folds"])
    limit_threads()
    init_distributed()
    segment_files(inputs, output_directory, bundle, **settings)


def measure_masks(input_path: Path, mask_path: Path | None, output_directory: Path | None, **options: Any) -> None:
    """Run `mglia measure`."""
    if (mask_path is None) != (output_directory is None):
        raise InputError("pass IMAGE MASK -o OUT to measure a mask, or only OUT to measure the corrections in it")
    from mglia_monai.apps.measure import measure_mask, refresh_results

    options = {name: value for name, value in options.items() if value is not None}
    if mask_path is None or output_directory is None:
        refresh_results(input_path, **options)
    else:
        measure_mask(input_path, mask_path, output_directory, **options)


def print_source_table(directory: Path) -> None:
    """Run `mglia sources`."""
    from mglia_monai.data.sources import upgrade_source_table

    print(upgrade_source_table(directory))


def check_dataset(dataset: Path, output_directory: Path | None, **options: Any) -> None:
    """Run `mglia check`."""
    from mglia_monai.data import validation

    validation.check_dataset(dataset, output_directory, **options)


def evaluate_masks(pred: list[Path], truth: Path, output_directory: Path, **options: Any) -> None:
    """Run `mglia evaluate`."""
    from mglia_monai.evaluation.cohort import evaluate_cohort

    evaluate_cohort(pred, truth, output_directory, **options)


def simulate_dataset(
    output_directory: Path,
    aneurysms: Sequence[int],
    sizes: Sequence[float],
    field_of_view: list[int] | None,
    any_field: bool,
    distractors: list[str] | None,
    heads: Path | None,
    trees: Path | None,
    **options: Any,
) -> None:
    """Run `mglia simulate`."""
    if aneurysms[0] > aneurysms[1]:
        raise InputError(f"--aneurysms must have MIN <= MAX; got {aneurysms[0]} {aneurysms[1]}")
    if not _MIN_SIMULATED_SIZE_MM <= sizes[0] < sizes[1] <= _MAX_SIMULATED_SIZE_MM:
        raise InputError(
            f"--sizes must have {_MIN_SIMULATED_SIZE_MM} <= MIN < MAX <= {_MAX_SIMULATED_SIZE_MM}, in mm; "
            f"got {sizes[0]:g} {sizes[1]:g}"
        )
    if any_field and field_of_view:
        raise InputError("pass --field-of-view or --any-field, not both")
    from mglia_monai.simulation.dataset import write_dataset
    from mglia_monai.simulation.scan import DISTRACTORS
    from mglia_monai.simulation.scanner import WHOLE_HEAD_MM
    from mglia_monai.simulation.source_anatomy import SourceAnatomy

    groups: dict[str, Iterable[str]] = {"all": DISTRACTORS, "none": ()}
    if distractors is not None:
        distractors = [name for argument in distractors for name in groups.get(argument, [argument])]
    write_dataset(
        output_directory,
        aneurysms=aneurysms,
        field_of_view_mm=None if any_field else field_of_view or WHOLE_HEAD_MM,
        sizes_mm=sizes,
        distractors=distractors,
        source_anatomy=SourceAnatomy(heads, trees),
        **options,
    )
    print(f"The scans are in {output_directory / 'imagesTr'}, and their labels in {output_directory / 'labelsTr'}.")


def insert_aneurysms(
    images: Path,
    output_directory: Path,
    vessel_directory: Path | None,
    sac_directory: Path | None,
    case_count: int | None,
    seed: int,
) -> None:
    """Run `mglia insert`."""
    from mglia_monai.apps.insert import write_inserted_dataset

    write_inserted_dataset(images, output_directory, vessel_directory, sac_directory, case_count, seed)


def manage_cache(action: str, cache_directory: Path | None) -> None:
    """Run `mglia cache list` or `mglia cache clear`."""
    from mglia_monai.apps.cache import clear_cache, list_cache

    if action == "clear":
        clear_cache(cache_directory)
    else:
        list_cache(cache_directory)


def import_glianet(checkpoint: Path, output_directory: Path) -> None:
    """Run `mglia import-glianet`."""
    from mglia_monai.bundles import glia_import

    glia_import.import_glianet(checkpoint, output_directory)
    print(f"The bundle is in {output_directory}. {glia_import.TERMS}")


def export_bundle(
    bundle: Path | None, output_directory: Path, name: str | None, version: str | None, authors: str | None
) -> None:
    """Run `mglia export`."""
    from mglia_monai.bundles import export

    bundle_directory = export.export_bundle(bundle, output_directory, name, version, authors)
    print(f"The bundle is in {bundle_directory}, and its ZIP archive is beside it.")


def upgrade_bundle(bundle: Path) -> None:
    """Run `mglia upgrade`."""
    from mglia_monai.bundles import upgrade

    upgrade.upgrade_bundle(bundle)


def start_label_server(studies: Path, bundle: Path | None, port: int) -> None:
    """Run `mglia label`."""
    from mglia_monai.apps.label_studies import prepare_label_studies
    from mglia_monai.apps.monai_label import run_server
    from mglia_monai.records.case_files import is_result_directory

    run_server(prepare_label_studies(studies) if is_result_directory(studies) else studies, bundle, port)


def print_shipped_bundle() -> None:
    """Run `mglia bundle`."""
    print(get_shipped_bundle())
