"""Simulated scans as a dataset in the Decathlon layout."""

import atexit
import functools
import logging
import shutil
import tempfile
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import joblib
import numpy as np
from tqdm import tqdm

from mglia_monai.data.generated_dataset import write_generated_case, write_generated_description
from mglia_monai.insertion.placement import SIZES_MM
from mglia_monai.records.case import COMPOSITE
from mglia_monai.runtime import distributed
from mglia_monai.simulation.scan import simulate_scan
from mglia_monai.simulation.scanner import WHOLE_HEAD_MM
from mglia_monai.simulation.source_anatomy import SourceAnatomy
from mglia_monai.utils.files import require_empty_directory

logger = logging.getLogger(__name__)

_TRAINING_STREAM = 1  # Separates the scans that training generates from those of every `mglia simulate` seed.
_MAX_THREAD_COUNT = 4  # The GIL limits more threads than this.
_MAX_PROCESS_COUNT = 16  # Each holds up to 2 GB for a head-and-neck scan.
_MIN_SCANS_PER_PROCESS = 3  # A process imports MONAI before its first scan.
_MAX_BATCH_SIZE = 4


def write_dataset(
    directory: Path,
    cases: int,
    seed: int = 0,
    aneurysms: Sequence[int] = (1, 2),
    field_of_view_mm: Sequence[float] | None = WHOLE_HEAD_MM,
    suffix: str = ".nii.gz",
    stream: int = 0,
    sizes_mm: Sequence[float] = SIZES_MM,
    distractors: Collection[str] | None = None,
    source_anatomy: SourceAnatomy | None = None,
    vessels: bool = False,
) -> None:
    """Write simulated scans, their labels, `dataset.json` and `patients.csv`. The core count does not affect them.

    Args:
        directory: A new or empty directory.
        cases: The number of scans.
        seed: Seeds the scans, and is part of their names.
        aneurysms: The minimum and maximum number of aneurysms to insert in each scan.
        field_of_view_mm: See `simulate_scan`.
        suffix: `.nii.gz` or `.nii`.
        stream: Selects an independent sequence of scans for the same `seed`.
        sizes_mm: See `simulate_scan`.
        distractors: See `simulate_scan`.
        source_anatomy: Real heads and trees. None gives fully synthetic scans.
        vessels: Whether the labels also have 2 for arteries and 3 for veins.

    Raises:
        InputError: `directory` is not empty, or an argument of `simulate_scan` is invalid.
    """
    require_empty_directory(directory)
    anatomy = source_anatomy or SourceAnatomy()
    names = [f"sim{seed}_{index:03d}" for index in range(cases)]
    simulate = functools.partial(
        simulate_scan,
        field_of_view_mm=field_of_view_mm,
        sizes_mm=sizes_mm,
        distractors=distractors,
        sacs=anatomy.load_sacs(),
        vessels=vessels,
    )

    def write_case(index: int) -> None:
        scan_seed = [seed, index, stream]
        rng = np.random.default_rng([*scan_seed, 1])
        count = int(rng.integers(aneurysms[0], aneurysms[1], endpoint=True))
        image, labels = simulate(scan_seed, count, head_ct=anatomy.sample_head(rng), tree=anatomy.load_tree(index))
        write_generated_case(directory, names[index], image, labels, suffix)

    # Consecutive scans share a tree, so that a worker reads it once.
    _run_in_parallel(write_case, sorted(range(cases), key=lambda index: anatomy.get_patient(index) or ""))

    origin = COMPOSITE if anatomy.head_paths or anatomy.tree_paths else True
    patients = {name: anatomy.get_patient(index) or name for index, name in enumerate(names)}
    write_generated_description(
        directory, "Simulated head CTA", origin, patients, "complete" if vessels else None, suffix
    )


def resolve_dataset_directory(
    dataset_dir: str | Path | None,
    cases: int,
    seed: int,
    field_of_view_mm: Sequence[float] = WHOLE_HEAD_MM,
    distractors: Collection[str] | None = None,
) -> str | Path:
    """Return `dataset_dir`, or if it is None a temporary simulated dataset that is deleted when the process exits.

    The other arguments are those of `write_dataset`.
    """
    if dataset_dir is not None:
        return dataset_dir
    logger.warning("No dataset_dir was given, so this run trains on %d simulated scans.", cases)
    directory = Path(tempfile.mkdtemp(prefix="mglia-simulated-"))
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    write_dataset(
        directory,
        cases,
        seed,
        aneurysms=(2, 5),
        field_of_view_mm=field_of_view_mm,
        suffix=".nii",
        stream=_TRAINING_STREAM,
        distractors=distractors,
    )
    return directory


def _run_in_parallel(write_case: Callable[[int], None], indices: list[int]) -> None:
    """Call `write_case` on each of `indices`: in processes if there are enough cores and scans, else in threads."""
    core_count = max(joblib.cpu_count() // distributed.get_world_size(), 1)
    process_count = min(core_count, _MAX_PROCESS_COUNT, len(indices) // _MIN_SCANS_PER_PROCESS)
    if process_count > _MAX_THREAD_COUNT:
        batch_size = min(len(indices) // (_MIN_SCANS_PER_PROCESS * process_count), _MAX_BATCH_SIZE)
        parallel = joblib.Parallel(process_count, batch_size=batch_size, return_as="generator_unordered")
    else:
        parallel = joblib.Parallel(min(core_count, _MAX_THREAD_COUNT), prefer="threads", return_as="generator")
    results = parallel(map(joblib.delayed(write_case), indices))
    list(tqdm(results, "Simulating", len(indices), unit="scan", disable=None if distributed.is_rank_zero() else True))
