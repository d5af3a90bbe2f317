"""The `evaluation` workflow of a bundle: segmenting a dataset and scoring the results."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mglia_monai.apps.segment import segment_files
from mglia_monai.data.selection import Names, list_ground_truth_cases, parse_path
from mglia_monai.evaluation.cohort import evaluate_cohort
from mglia_monai.evaluation.outputs import require_replaceable_outputs
from mglia_monai.metrics.protocols import get_protocol
from mglia_monai.runtime import distributed
from mglia_monai.utils.errors import InputError


def segment_and_evaluate(
    bundle: str | Path,
    dataset_dir: str | Path | None,
    output_dir: str | Path,
    subset: Names = None,
    exclude: Names = None,
    label_values: Sequence[int] | None = None,
    protocol: str = "default",
    **settings: Any,
) -> None:
    """Segment a dataset into `output_dir/predictions`, and write its evaluation to `output_dir`.

    Args:
        bundle: the bundle directory.
        dataset_dir: a dataset with scans and label masks.
        output_dir: the output directory.
        subset: the subsets to score; by default the test subsets, or all if there are none.
        exclude: the cases to exclude.
        label_values: the label values that mean aneurysm.
        protocol: the name of the scoring protocol.
        **settings: other top-level settings of `inference.json`.

    Raises:
        InputError: if an argument or a label is invalid.
        SystemExit: if a scan cannot be segmented.
    """
    if dataset_dir is None:
        raise InputError("`dataset_dir` is not set; pass --dataset_dir with the dataset to evaluate on")
    dataset_path = parse_path(dataset_dir)
    output_directory = parse_path(output_dir)
    prediction_directory = output_directory / "predictions"
    # These are validated first, because inference can take hours.
    get_protocol(protocol)
    require_replaceable_outputs(output_directory)
    cases = list_ground_truth_cases(dataset_path, subset, exclude, label_values)

    subsets = sorted({case.get("subset", "") for case in cases})
    segment_files(
        [dataset_path], prediction_directory, bundle, subset=subsets, exclude=exclude, save_probability=True, **settings
    )
    if distributed.is_rank_zero():
        evaluate_cohort(
            prediction_directory, dataset_path, output_directory, subset, exclude, label_values, protocol=protocol
        )
