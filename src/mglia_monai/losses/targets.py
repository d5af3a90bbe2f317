"""The training targets of a batch, at the resolution of one deep supervision level."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mglia_monai.records.label_classes import LabelClass

MASKED_LOGIT = -1e4
"""A logit whose probability is exactly 0 in float32, and which no maximum selects."""


class LevelTargets(NamedTuple):
    """Float32 targets, each (B, 1, X, Y, Z) unless stated. A coarse voxel has the maximum over its block.

    Attributes:
        label: 1 in aneurysms.
        weight: the weight of each voxel in the cross-entropy term.
        indicators: (B, 4, X, Y, Z), 1 in arteries (aneurysms included), in veins, where the vessel class is unknown,
            and in ignored voxels. None for a batch without classes.
    """

    label: Tensor
    weight: Tensor
    indicators: Tensor | None

    @classmethod
    def from_tensors(cls, label: Tensor, weight: Tensor | None = None, vessels: Tensor | None = None) -> LevelTargets:
        """Build full-resolution targets from a binary `label`, pyramid weights and a map of `LabelClass` values."""
        label = label.float()
        weight = torch.ones_like(label) if weight is None else weight.float()
        if vessels is None:
            return cls(label, weight, None)
        is_artery = (vessels == LabelClass.ARTERY) | (vessels == LabelClass.ANEURYSM)
        is_ignored = vessels == LabelClass.IGNORED
        is_unknown = is_ignored | (vessels == LabelClass.UNLABELED)
        return cls(label, weight, torch.cat([is_artery, vessels == LabelClass.VEIN, is_unknown, is_ignored], 1).float())

    @property
    def is_ignored(self) -> Tensor | None:
        """The voxels that no loss term uses. A coarse voxel that also covers an aneurysm is a valid positive."""
        return None if self.indicators is None else self.indicators[:, 3:] > self.label

    def pool_to(self, logits: Tensor) -> LevelTargets:
        """Return the targets max-pooled to the resolution of `logits`."""
        factor = self.label.shape[-1] // logits.shape[-1]
        if factor == 1:
            return self
        indicators = None if self.indicators is None else F.max_pool3d(self.indicators, factor)
        return LevelTargets(F.max_pool3d(self.label, factor), F.max_pool3d(self.weight, factor), indicators)

    def mask_logits(self, aneurysm_logits: Tensor) -> Tensor:
        """Return `aneurysm_logits` with ignored voxels set to certain background, which has no loss and no gradient."""
        is_ignored = self.is_ignored
        return aneurysm_logits if is_ignored is None else aneurysm_logits.masked_fill(is_ignored, MASKED_LOGIT)

    def get_vessel_targets(self) -> tuple[Tensor, Tensor]:
        """Return the artery and vein labels, and a weight that is 1 where each is known, both (B, 2, X, Y, Z)."""
        assert self.indicators is not None
        labels = self.indicators[:, :2]
        return labels, torch.maximum(labels, 1 - self.indicators[:, 2:3])
