"""The combined loss of the MGLIA-Net paper, equations 1 to 5, with optional peak and vessel terms."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mglia_monai.losses.pooling_blocks import PoolingBlocks
from mglia_monai.losses.targets import MASKED_LOGIT, LevelTargets
from mglia_monai.records.label_classes import OutputChannel
from mglia_monai.records.logits import convert_to_sigmoid_logits

_POSITIVE_PATCH_THRESHOLD_VOXELS = 3
_PEAK_TEMPERATURE = 0.5
_MIN_POWER_BASE = 1e-30  # A power below 1 has an infinite slope at 0.


class CombinedLoss(nn.Module):
    """`w_global * global + w_local * (w_dice * dice + w_cross * cross + w_peak * peak + w_vessel * vessel)`.

    It is computed in float32 from logits, and does not branch on tensor values, so a CUDA graph can capture it. The
    defaults are the published ones, which are GLIA-Net's.

    Args:
        w_global: weight of the patch-level cross-entropy (equations 1 and 2).
        w_local: weight of the voxel-level terms (equation 1).
        w_dice: weight of the Dice term (equations 3 and 4).
        w_cross: weight of the cross-entropy term (equations 3 and 5).
        gamma_dice: the Dice term's exponent.
        gamma_cross: the cross-entropy term's exponent.
        smooth: added to the numerator and the denominator of the Dice coefficient.
        dice_form: `"log"` is equation 4. `"linear"` is `1 - Dice`, half averaged over the patches that contain a
            lesion and half pooled over the batch. Equation 4 scores an empty prediction for an empty patch as highly
            as a perfect segmentation, so a short run learns to predict no lesion.
        level_weights: weights of the voxel-level terms on the deep supervision outputs, finest first.
        w_peak: weight of `compute_peak_term`, which the paper does not have.
        w_vessel: weight of `compute_vessel_term`, which the paper does not have. It applies to a network with artery
            and vein channels.

    Raises:
        ValueError: for a negative weight, an exponent or `smooth` that is not positive, or an unknown `dice_form`.

    Example:
        >>> label = torch.zeros(1, 1, 8, 8, 8)
        >>> CombinedLoss()(torch.randn(1, 1, 8, 8, 8), label).shape
        torch.Size([])
    """

    def __init__(
        self,
        w_global: float = 0.1,
        w_local: float = 1.0,
        w_dice: float = 0.2,
        w_cross: float = 0.8,
        gamma_dice: float = 0.3,
        gamma_cross: float = 0.3,
        smooth: float = 1.0,
        dice_form: str = "log",
        level_weights: Sequence[float] = (1.0,),
        w_peak: float = 0.0,
        w_vessel: float = 0.0,
    ) -> None:
        super().__init__()
        self.w_global = w_global
        self.w_local = w_local
        self.w_dice = w_dice
        self.w_cross = w_cross
        self.w_peak = w_peak
        self.w_vessel = w_vessel
        self.gamma_dice = gamma_dice
        self.gamma_cross = gamma_cross
        self.smooth = smooth
        self.dice_form = dice_form
        self.level_weights = tuple(level_weights)
        for name in ("w_global", "w_local", "w_dice", "w_cross", "w_peak", "w_vessel"):
            if getattr(self, name) < 0:
                raise ValueError(f"`{name}` must not be negative; got {getattr(self, name)}")
        for name in ("gamma_dice", "gamma_cross", "smooth"):
            if getattr(self, name) <= 0:
                raise ValueError(f"`{name}` must be positive; got {getattr(self, name)}")
        if not level_weights or min(level_weights) < 0:
            raise ValueError(f"`level_weights` needs at least one weight, and none negative; got {level_weights}")
        if dice_form not in ("log", "linear"):
            raise ValueError(f"`dice_form` must be 'log' or 'linear'; got {dice_form!r}")

    def forward(
        self, input: Tensor | tuple[Sequence[Tensor], Tensor | None], target: Tensor | Sequence[Tensor]
    ) -> Tensor:
        """Return the scalar loss (equations 1 and 3).

        Args:
            input: logits (B, C, X, Y, Z), with channels as `convert_to_sigmoid_logits` defines them. Or a pair: such
                logits for each deep supervision level, finest first, and the patch logits (B,) or None.
            target: a binary label (B, 1, X, Y, Z), or its one-hot form with two channels. Or a sequence: the label,
                the pyramid weights and, optionally, a map of `LabelClass` values, all of that shape.

        Raises:
            ValueError: if the label's shape does not match the finest logits.
        """
        level_logits, patch_logits = ([input], None) if isinstance(input, Tensor) else input
        if isinstance(target, Tensor):
            target = [target[:, 1:] if target.shape[1] == 2 else target]
        targets = LevelTargets.from_tensors(*target)
        expected_shape = (len(level_logits[0]), 1, *level_logits[0].shape[2:])
        if targets.label.shape != expected_shape:
            raise ValueError(
                f"The label has shape {tuple(targets.label.shape)}, but logits of shape "
                f"{tuple(level_logits[0].shape)} need {expected_shape}."
            )
        total = targets.label.new_zeros(())
        blocks = PoolingBlocks.from_label(targets.label, targets.is_ignored) if self.w_peak else None
        if patch_logits is not None:
            global_term = self.compute_global_term(patch_logits.float(), targets.label, targets.is_ignored)
            total = total + self.w_global * global_term
        for raw_logits, level_weight in zip(level_logits, self.level_weights, strict=False):
            logits = convert_to_sigmoid_logits(raw_logits.float())
            targets = targets.pool_to(logits)
            aneurysm_logits = targets.mask_logits(logits[:, : OutputChannel.ARTERY])
            dice_term = self.compute_dice_term(aneurysm_logits, targets.label)
            cross_term = self.compute_cross_term(aneurysm_logits, targets.label, targets.weight)
            weight = level_weight * self.w_local
            total = total + weight * (self.w_dice * dice_term + self.w_cross * cross_term)
            if blocks is not None:
                total = total + weight * self.w_peak * self.compute_peak_term(aneurysm_logits, blocks)
            if self.w_vessel and targets.indicators is not None and logits.shape[1] == len(OutputChannel):
                vessel_term = self.compute_vessel_term(logits[:, OutputChannel.ARTERY :], *targets.get_vessel_targets())
                total = total + weight * self.w_vessel * vessel_term
        return total

    def compute_global_term(self, patch_logits: Tensor, label: Tensor, is_ignored: Tensor | None = None) -> Tensor:
        """Return equation 2. A patch is positive if it has more than three aneurysm voxels.

        A patch that is not positive and has ignored voxels has weight 0, as those could be an aneurysm.
        """
        is_positive = label.flatten(1).sum(1) > _POSITIVE_PATCH_THRESHOLD_VOXELS
        cross_entropy = _compute_cross_entropy(patch_logits, is_positive.float())
        if is_ignored is not None:
            cross_entropy = cross_entropy * (is_positive | ~is_ignored.flatten(1).any(1))
        return cross_entropy.mean()

    def compute_dice_term(self, logits: Tensor, label: Tensor) -> Tensor:
        """Return equation 4, or its linear form."""
        probability = torch.sigmoid(logits).flatten(1)
        label = label.flatten(1)
        intersection = (probability * label).sum(1)
        cardinality = probability.sum(1) + label.sum(1)
        dice = self._compute_dice(intersection, cardinality)
        if self.dice_form == "log":
            return _apply_exponent(-dice.log(), self.gamma_dice).mean()
        is_positive = label.amax(1)
        mean_term = (_apply_exponent(1 - dice, self.gamma_dice) * is_positive).sum() / is_positive.sum().clamp(min=1)
        pooled_dice = self._compute_dice(intersection.sum(), cardinality.sum())
        return (mean_term + _apply_exponent(1 - pooled_dice, self.gamma_dice) * is_positive.amax()) / 2

    def compute_cross_term(self, logits: Tensor, label: Tensor, weight: Tensor) -> Tensor:
        """Return equation 5."""
        return (weight * _apply_exponent(_compute_cross_entropy(logits, label), self.gamma_cross)).mean()

    def compute_peak_term(self, logits: Tensor, blocks: PoolingBlocks) -> Tensor:
        """Return the cross-entropy of each patch's maximum logit in lesion blocks, and of that in background blocks.

        A candidate's score is its maximum probability, whereas a small false positive hardly affects the other terms.
        """
        block_logits = blocks.pool_logits(logits)
        lesion_peak, background_peak = (
            (block_logits.masked_fill(~mask, MASKED_LOGIT).flatten(1) / _PEAK_TEMPERATURE).logsumexp(1)
            * _PEAK_TEMPERATURE
            for mask in (blocks.lesion, blocks.background)
        )
        return (F.softplus(-lesion_peak) * blocks.lesion.flatten(1).any(1) + F.softplus(background_peak)).mean()

    def compute_vessel_term(self, logits: Tensor, labels: Tensor, weight: Tensor) -> Tensor:
        """Return the binary cross-entropy plus `1 - Dice`, pooled over the batch and averaged over artery and vein.

        Args:
            logits: (B, 2, X, Y, Z) artery and vein logits.
            labels: their binary labels. A class that is absent from the batch has no Dice term.
            weight: 1 where the label is known, and otherwise 0.
        """
        axes = (0, 2, 3, 4)
        cross_entropy = (_compute_cross_entropy(logits, labels) * weight).sum(axes) / weight.sum(axes).clamp(min=1)
        probability = torch.sigmoid(logits) * weight
        label_counts = labels.sum(axes)
        dice = self._compute_dice((probability * labels).sum(axes), probability.sum(axes) + label_counts)
        return (cross_entropy + (1 - dice) * (label_counts > 0)).mean()

    def _compute_dice(self, intersection: Tensor, cardinality: Tensor) -> Tensor:
        return (2 * intersection + self.smooth) / (cardinality + self.smooth)


def _compute_cross_entropy(logits: Tensor, label: Tensor) -> Tensor:
    # PyTorch's formula cancels to 0 for confident negatives, and an exponent of 0.3 would magnify that error.
    return F.softplus(logits * (1 - 2 * label))


def _apply_exponent(base: Tensor, exponent: float) -> Tensor:
    return base if exponent == 1 else base.clamp(min=_MIN_POWER_BASE) ** exponent
