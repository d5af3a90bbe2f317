"""Inference over many scans, which continues after a scan fails."""

import itertools
import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from ignite.engine import EventEnum
from monai.data import Dataset
from monai.engines import IterationEvents, SupervisedEvaluator

from mglia_monai.engines.inference import run_inference
from mglia_monai.records.case import Case
from mglia_monai.results.failures import describe_failure_without_identifiers
from mglia_monai.runtime import distributed
from mglia_monai.runtime.memory import get_available_memory_bytes
from mglia_monai.utils.errors import InputError, describe_failure
from mglia_monai.utils.shards import parse_shard

logger = logging.getLogger(__name__)

# Prefetching holds two scans in memory. It is limited to a head of 512 x 512 x 512 voxels, or 268 MB.
_MAX_PREFETCH_VOXEL_COUNT = 2**27
_MIN_PREFETCH_MEMORY_BYTES = 2**30


class BatchEvents(EventEnum):
    """The events that `BatchEvaluator` fires in addition to MONAI's."""

    LISTED = "batch_listed"
    """Before the first scan. Handlers may rename the cases."""
    CASE_STARTED = "case_started"
    """Before a scan is read. Handlers may set `is_case_skipped`, or raise."""
    CASE_FAILED = "case_failed"
    FINISHED = "batch_finished"
    """On rank zero, when `failures` has the entries of all ranks."""


class BatchEvaluator(SupervisedEvaluator):
    """A `SupervisedEvaluator` that records each failure, continues, and finally exits with an error.

    It takes a dataset instead of a data loader, whose exceptions would arise outside the iteration. An exception in a
    handler of `MODEL_COMPLETED` also fails only its case. Ranks partition the scans.

    The next scan is read while those handlers measure and write the current one. Both steps use one core, whereas
    inference uses all cores and has the highest memory use, so nothing overlaps with it.

    Args:
        dataset: its `data` is a list of `Case`, and its transform is the preprocessing.
        postprocessing: applied to each prediction before `MODEL_COMPLETED`.
        shard: "I/N", to process every N-th scan from the I-th.
        **kwargs: the arguments of `SupervisedEvaluator`, such as `device`, `network`, `inferer` and `val_handlers`.

    Attributes:
        case: the current case.
        failures: by case name, the reason for each failure, free of identifiers. The log has the full messages.
    """

    def __init__(
        self, dataset: Dataset, postprocessing: Callable[..., Any], shard: str | None = None, **kwargs: Any
    ) -> None:
        shard_index, shard_count = parse_shard(shard or "0/1")
        self._shard_indices = range(len(dataset))[shard_index % shard_count :: shard_count]
        rank_indices = distributed.partition_by_rank(self._shard_indices)
        super().__init__(val_data_loader=rank_indices, decollate=False, event_names=[BatchEvents], **kwargs)
        self.dataset = dataset
        self.case: Case = {}
        self.is_case_skipped = False
        self.failures: dict[str, str] = {}
        self._postprocessing = postprocessing
        self._next_indices = dict(itertools.pairwise(rank_indices))
        self._prefetched_sample: Future | None = None

    def run(self, global_epoch: int = 1) -> None:  # type: ignore[override]
        """Process the scans.

        Raises:
            InputError: if the dataset is empty.
            SystemExit: if any scan failed. MONAI would print a traceback for any other exception.
        """
        if len(self.dataset) == 0:
            raise InputError("there are no scans to segment; pass --dataset_dir")
        self.failures = {}
        self.fire_event(BatchEvents.LISTED)
        if self.state.epoch_length:
            with ThreadPoolExecutor(max_workers=1) as self._prefetch_executor:
                super().run(global_epoch)
        self.failures = dict(distributed.all_gather(list(self.failures.items())))
        if distributed.is_rank_zero():
            self.fire_event(BatchEvents.FINISHED)
        if self.failures:
            case_names = ", ".join(self.failures)
            raise SystemExit(f"{len(self.failures)} of {len(self._shard_indices)} scans failed: {case_names}")

    def _iteration(self, engine: SupervisedEvaluator, batchdata: Any) -> dict:
        self.case = self.dataset.data[batchdata]
        self.is_case_skipped = False
        prefetched_sample = self._prefetched_sample
        self._prefetched_sample = None
        try:
            if "problem" in self.case:
                raise InputError(self.case["problem"])
            self.fire_event(BatchEvents.CASE_STARTED)
            if not self.is_case_skipped:
                sample = prefetched_sample.result() if prefetched_sample else self.dataset[batchdata]
                self.state.output = run_inference(sample, self.network, self.inferer, self._postprocessing)
                self._prefetch_next_sample(batchdata, sample["image"].numel())
                self.fire_event(IterationEvents.MODEL_COMPLETED)
        except Exception as error:
            logger.error("%s: failed: %s", self.case["case"], describe_failure(error))
            self.failures[self.case["case"]] = describe_failure_without_identifiers(error, self.case)
            self.fire_event(BatchEvents.CASE_FAILED)
        self.state.output = None  # Frees this scan before the next inference.
        return {}

    def _prefetch_next_sample(self, index: int, voxel_count: int) -> None:
        next_index = self._next_indices.get(index)
        if next_index is None or "problem" in self.dataset.data[next_index]:
            return
        if voxel_count <= _MAX_PREFETCH_VOXEL_COUNT and get_available_memory_bytes() >= _MIN_PREFETCH_MEMORY_BYTES:
            self._prefetched_sample = self._prefetch_executor.submit(self.dataset.__getitem__, next_index)
