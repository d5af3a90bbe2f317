"""The adapter that lets a loss of logits and labels, such as one of MONAI's, train from the trainer's outputs."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from mglia_monai.losses.targets import LevelTargets
from mglia_monai.records.label_classes import OutputChannel
from mglia_monai.records.logits import convert_to_sigmoid_logits


class LossAdapter(nn.Module):
    """Applies `loss(logits, label)` to the aneurysm logits of the finest level. Ignored voxels have no gradient.

    The logits have two channels, background and aneurysm, if `loss` is set to use a softmax or a one-hot label, and
    otherwise one, whatever the network's channel count is.

    Args:
        loss: the loss. MONAI's overlap losses expect probabilities unless an activation is set, so a missing
            activation is set here, in place.
    """

    def __init__(self, loss: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.loss = loss
        modules = list(loss.modules()) if isinstance(loss, nn.Module) else []
        enabled_options = {name for module in modules for name, value in vars(module).items() if value is True}
        self.is_encoding_label = "to_onehot_y" in enabled_options
        self.has_two_channels = bool(enabled_options & {"to_onehot_y", "softmax", "use_softmax"})
        for module in modules:
            if [vars(module).get(name, True) for name in ("sigmoid", "softmax", "other_act")] == [False, False, None]:
                setattr(module, "softmax" if self.has_two_channels else "sigmoid", True)

    def forward(self, outputs: tuple[Sequence[Tensor], Tensor | None], targets: Sequence[Tensor]) -> Tensor:
        """Return the loss for the outputs of `TrainingWrapper` and the targets of `prepare_patch_batch`."""
        level_logits, _ = outputs
        level_targets = LevelTargets.from_tensors(*targets)
        logits = convert_to_sigmoid_logits(level_logits[0].float())[:, : OutputChannel.ARTERY]
        logits = level_targets.mask_logits(logits)
        label = level_targets.label
        if self.has_two_channels:
            logits = torch.cat([-logits / 2, logits / 2], dim=1)
            if not self.is_encoding_label:
                label = torch.cat([1 - label, label], dim=1)
        return self.loss(logits, label)
