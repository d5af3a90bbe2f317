"""Hard negative mining: random patches rarely revisit the locations of the network's false positives."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch
from ignite.engine import Engine, Events
from monai.inferers import Inferer
from monai.networks import eval_mode
from nibabel.affines import apply_affine
from torch import Tensor, nn

from mglia_monai.data.datasets import HardNegative, PatchDataset
from mglia_monai.geometry.lesions import find_lesions
from mglia_monai.geometry.volume import Volume
from mglia_monai.losses.pooling_blocks import BLOCK_SIZE, PoolingBlocks
from mglia_monai.records.candidates import Candidate
from mglia_monai.records.label_classes import LabelClass, OutputChannel
from mglia_monai.records.logits import convert_to_sigmoid_logits
from mglia_monai.runtime import distributed

_PATCH_SCORE_THRESHOLD = 0.4
_DUPLICATE_DISTANCE_MM = 5


class _PatchPeaks(NamedTuple):
    """The highest-scoring background block of each patch of a batch. The first two fields are on the device."""

    scores: Tensor
    flat_indices: Tensor
    block_shape: torch.Size
    scan_indices: list[int]
    affines: np.ndarray


class FalsePositiveMiner:
    """Gives the dataset the locations of the network's false positives, as hard negatives.

    Each step's patches show the false positives near arteries at no extra cost, and complete scans show the rare ones
    on bone. Ignored voxels are never mined. False negatives are not mined: lesions are sampled often anyway, and the
    hardest are those that are not visible.

    Args:
        dataset: has the scans, and samples patches at the hard negatives.
        network: the unwrapped network.
        inferer: segments a scan.
        interval: the number of epochs between mining complete scans; 0 disables that.
        scan_count: the number of scans to mine each time, in rotation.
        threshold: the probability above which a component in a scan is a false positive.
        max_count_per_scan: the maximum number of false positives to take from a scan, highest score first.
        max_count: the maximum number of hard negatives. The oldest are dropped, as the network has trained on those.
    """

    def __init__(
        self,
        dataset: PatchDataset,
        network: nn.Module,
        inferer: Inferer,
        interval: int = 10,
        scan_count: int = 10,
        threshold: float = 0.15,
        max_count_per_scan: int = 20,
        max_count: int = 600,
    ) -> None:
        self.dataset = dataset
        self.network = network
        self.inferer = inferer
        self.interval = interval
        self.scan_count = scan_count
        self.threshold = threshold
        self.max_count_per_scan = max_count_per_scan
        self.max_count = max_count
        self._patch_peaks: list[_PatchPeaks] = []

    def attach(self, engine: Engine) -> None:
        if self.dataset.hard_negative_fraction:
            engine.add_event_handler(Events.ITERATION_COMPLETED, self._record_patch_peaks)
            engine.add_event_handler(Events.EPOCH_COMPLETED, self)

    def __call__(self, engine: Engine) -> None:
        """Add the epoch's false positives, from all ranks, to the dataset's hard negatives."""
        mined = self._mine_patches()
        state = engine.state
        if self.interval and state.epoch % self.interval == 0 and state.epoch != state.max_epochs:
            start = (state.epoch // self.interval - 1) * self.scan_count
            scan_indices = {index % len(self.dataset.entries) for index in range(start, start + self.scan_count)}
            for scan_index in distributed.partition_by_rank(sorted(scan_indices)):
                mined += self._mine_scan(scan_index)
        hard_negatives = self.dataset.hard_negatives + distributed.all_gather(mined)
        self.dataset.hard_negatives = _select_newest(hard_negatives, self.max_count)

    @torch.no_grad()
    def _record_patch_peaks(self, engine: Any) -> None:
        # The results stay on the device until the epoch ends, so that no step waits for a copy to the host.
        scan_indices = engine.state.batch["scan"].tolist()
        patch_count = len(scan_indices)  # Any further patches are flipped copies.
        level_logits, _ = engine.state.output["pred"]
        label, _, *vessels = engine.state.output["label"]
        is_ignored = vessels[0][:patch_count] == LabelClass.IGNORED if vessels else None
        blocks = PoolingBlocks.from_label(label[:patch_count], is_ignored)
        logits = convert_to_sigmoid_logits(level_logits[0][:patch_count])[:, : OutputChannel.ARTERY]
        block_scores = blocks.pool_logits(logits.float()).sigmoid() * blocks.background
        scores, flat_indices = block_scores.flatten(1).max(1)
        affines = engine.state.batch["affine"].numpy().copy()  # A view would keep the loader's shared memory open.
        self._patch_peaks.append(_PatchPeaks(scores, flat_indices, block_scores.shape[2:], scan_indices, affines))

    def _mine_patches(self) -> list[HardNegative]:
        mined = []
        for peaks in self._patch_peaks:
            block_indices = np.stack(np.unravel_index(peaks.flat_indices.tolist(), peaks.block_shape), axis=1)
            for index in np.flatnonzero(peaks.scores.cpu().numpy() > _PATCH_SCORE_THRESHOLD):
                center_mm = apply_affine(peaks.affines[index], (block_indices[index] + 0.5) * BLOCK_SIZE)
                mined.append((peaks.scan_indices[index], center_mm))
        self._patch_peaks = []
        return mined

    def _mine_scan(self, scan_index: int) -> list[HardNegative]:
        scan = self.dataset.entries[scan_index].open()
        with eval_mode(self.network):
            probability = Volume.from_tensor(self.inferer(scan.image.as_tensor(5), self.network))
        label = scan.rasterize_lesions().voxels
        false_positives = [
            Candidate(lesion, float(probability.voxels[lesion.array_index].max()))
            for lesion in find_lesions(probability, threshold=self.threshold)
            if not label[lesion.array_index].any()
            and (scan.classes is None or LabelClass.IGNORED not in scan.classes.voxels[lesion.array_index])
        ]
        false_positives.sort(key=lambda candidate: -candidate.score)
        return [(scan_index, candidate.lesion.center_mm) for candidate in false_positives[: self.max_count_per_scan]]


def _select_newest(hard_negatives: list[HardNegative], max_count: int) -> list[HardNegative]:
    """Return the last `max_count` distinct hard negatives, in order.

    One within `_DUPLICATE_DISTANCE_MM` of a newer one is dropped, so that a persistent false positive cannot fill the
    buffer.
    """
    points_by_scan: dict[int, list[np.ndarray]] = defaultdict(list)
    selected: list[HardNegative] = []
    for scan_index, point_mm in reversed(hard_negatives):
        if len(selected) == max_count:
            break
        newer_points = points_by_scan[scan_index]
        if not newer_points or np.abs(point_mm - np.array(newer_points)).max(1).min() > _DUPLICATE_DISTANCE_MM:
            newer_points.append(point_mm)
            selected.append((scan_index, point_mm))
    return selected[::-1]
