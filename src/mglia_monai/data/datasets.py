"""PyTorch datasets over the scan cache: random patches for training, and whole scans for validation."""

from collections.abc import Iterator
from typing import Any, Protocol, runtime_checkable

import numpy as np
from monai.data import Dataset
from monai.transforms import Compose
from torch.utils.data import DataLoader, DistributedSampler, Sampler

from mglia_monai.data.cache import ScanCache
from mglia_monai.geometry.volume import Volume
from mglia_monai.records.case import Case
from mglia_monai.records.label_classes import LabelClass
from mglia_monai.runtime import distributed
from mglia_monai.utils.errors import InputError

type HardNegative = tuple[int, np.ndarray]
"""The index of a scan in a `PatchDataset`, and a position of shape (3,) in millimeters in its scan frame."""


@runtime_checkable
class SupportsInsertion(Protocol):
    """A transform that can insert synthetic aneurysms."""

    @property
    def inserts_aneurysms(self) -> bool:
        """Whether its settings give any patch a synthetic aneurysm."""


class ScanDataset(Dataset):
    """Whole scans for validation.

    An item has its `index`, its `case` name, and the MetaTensors `image` (int16 HU) and `label` (uint8) of shape
    (1, X, Y, Z). If the label has ignored voxels, `ignored` is their uint8 mask.

    Args:
        data: the cases.
        cache: where they are decoded.
    """

    def __init__(self, data: list[Case], cache: ScanCache) -> None:
        super().__init__(data)
        self.entries = cache.load_entries(data)

    def _transform(self, index: int) -> dict[str, Any]:
        scan = self.entries[index].open()
        item = {
            "index": index,
            "case": self.entries[index].case,
            "image": scan.image.as_tensor(),
            "label": scan.rasterize_lesions().as_tensor(),
        }
        if scan.classes is not None and (is_ignored := scan.classes.voxels == LabelClass.IGNORED.value).any():
            item["ignored"] = Volume(is_ignored.view(np.uint8), scan.image.affine).as_tensor()
        return item


def create_validation_loader(dataset: ScanDataset) -> DataLoader:
    """Return a loader of this rank's scans, unbatched. Some scans repeat if the ranks cannot divide them equally."""
    sampler: Sampler = DistributedSampler(dataset, distributed.get_world_size(), distributed.get_rank(), shuffle=False)
    return DataLoader(dataset, batch_size=None, sampler=sampler)


class PatchDataset(Dataset):
    """An infinite sequence of patches. Patch n depends only on `seed`, n and `hard_negatives`, not on the worker.

    Args:
        data: the training cases. Each is sampled with a probability proportional to its `weight`.
        cache: where they are decoded.
        transform: a pipeline that starts with `RandPatchd`.
        seed: the random seed of the sequence.
        mined_share: the fraction of the patches that are centered on one of `hard_negatives`, once there are any.

    Attributes:
        entries: the cache entry of each case.
        has_vessel_labels: whether any case has vessel labels.
        hard_negatives: positions of false positives, which `FalsePositiveMiner` updates.

    Raises:
        InputError: if the cases have only vessel labels and `transform` inserts no aneurysms.
    """

    def __init__(
        self,
        data: list[Case],
        cache: ScanCache,
        transform: Compose,
        seed: int = 0,
        mined_share: float = 0.0,
    ) -> None:
        super().__init__(data, transform)
        self.entries = cache.load_entries(data)
        self.seed = seed
        self.hard_negative_fraction = mined_share
        self.hard_negatives: list[HardNegative] = []
        weights = np.array([case.get("weight", 1.0) for case in data])
        # With probabilities, `choice` consumes other random numbers than the runs without weights that must resume.
        self._case_probabilities = None if (weights == 1).all() else weights / weights.sum()

        statistics = [entry.statistics for entry in self.entries]
        self.has_vessel_labels = any(case.has_vessel_labels for case in statistics)
        has_aneurysms = any(case.lesions_mm for case in statistics) or any(
            isinstance(step, SupportsInsertion) and step.inserts_aneurysms for step in transform.flatten().transforms
        )
        if self.has_vessel_labels and not has_aneurysms:
            raise InputError(
                "no training label has an aneurysm, and the sampler inserts none; "
                "set `sampler#shares#artery` and `sampler#graft#share` above 0, or add cases with aneurysms"
            )

    def _transform(self, index: int) -> Any:
        rng = np.random.default_rng([self.seed, index])
        if self.hard_negatives and rng.random() < self.hard_negative_fraction:
            scan_index, center_mm = self.hard_negatives[rng.integers(len(self.hard_negatives))]
        else:
            scan_index = int(rng.choice(len(self.entries), p=self._case_probabilities))
            center_mm = None
        self.transform.set_random_state(int(rng.integers(2**31)))
        return self.transform({"image": self.entries[scan_index].open(), "scan": scan_index, "center_mm": center_mm})


class PatchIndexSampler(Sampler[int]):
    """Patch indices that continue across epochs and interleave across ranks, so that no patch repeats.

    Args:
        per_epoch: the number of patches per epoch on each rank.

    Attributes:
        sampled_count: the number of indices that this rank has sampled. Checkpoints restore it.
    """

    def __init__(self, per_epoch: int) -> None:
        self.per_epoch = per_epoch
        self.sampled_count = 0

    def __len__(self) -> int:
        return self.per_epoch

    def __iter__(self) -> Iterator[int]:
        # This must be lazy, because a DataLoader with workers creates an iterator that it never consumes.
        for _ in range(self.per_epoch):
            self.sampled_count += 1
            yield (self.sampled_count - 1) * distributed.get_world_size() + distributed.get_rank()
