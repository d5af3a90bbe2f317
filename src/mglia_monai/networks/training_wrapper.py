"""The adapter between any network and the trainer."""

import torch
from torch import Tensor, nn

from mglia_monai.networks.input_size import find_accepted_size
from mglia_monai.networks.mosaic import Mosaic
from mglia_monai.networks.protocols import TrainingOutputs, has_mosaic_forward, has_supervised_forward
from mglia_monai.utils.errors import InputError


class TrainingWrapper(nn.Module):
    """Returns a network's deep supervision outputs from `forward`, leaving the network itself as MONAI's tools need it.

    Args:
        network: a `MosaicNetwork`, a `SupervisedNetwork`, or any module that maps patches to logits or to a list of
            deep supervision logits, finest first.
        mosaic_probability: the probability that a batch is tiled into one `Mosaic`, for a `MosaicNetwork`.

    Raises:
        InputError: if `mosaic_probability` is not a probability.
    """

    def __init__(self, network: nn.Module, mosaic_probability: float = 0.0) -> None:
        super().__init__()
        if not 0 <= mosaic_probability <= 1:
            raise InputError(
                f"`mosaic_probability` (the setting `mosaic_share`) must be from 0 to 1; got {mosaic_probability}"
            )
        self.network = network
        self.mosaic_probability = mosaic_probability

    def sample_mosaic(self, patch_count: int) -> Mosaic:
        """Return a random layout for a batch of `patch_count` patches."""
        return Mosaic.sample_layout(patch_count) if torch.rand(()) < self.mosaic_probability else Mosaic()

    def forward(self, image: Tensor, context: Tensor, box: Tensor, mosaic: Mosaic | None = None) -> TrainingOutputs:
        """Return the outputs for the loss. `mosaic` is sampled if it is None.

        Raises:
            InputError: if the network does not accept the patch size, but accepts another.
        """
        try:
            return self._compute_outputs(image, context, box, mosaic)
        except (RuntimeError, ValueError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            size = find_accepted_size(lambda x: self._compute_outputs(x, context[:2], box[:2], Mosaic()), image[:2])
            if size is None:
                raise
            raise InputError(
                f"{type(self.network).__name__} does not accept patches of {list(image.shape[2:])} voxels. Set "
                f"`sampler#size` to a size that it accepts, such as --sampler#size [{size},{size},{size}]."
            ) from None

    def _compute_outputs(self, image: Tensor, context: Tensor, box: Tensor, mosaic: Mosaic | None) -> TrainingOutputs:
        if has_mosaic_forward(self.network):
            return self.network.forward_mosaic(image, context, box, mosaic or self.sample_mosaic(len(image)))
        if has_supervised_forward(self.network):
            return self.network.forward_supervised(image, context, box)
        logits = self.network(image)
        return list(logits) if isinstance(logits, list | tuple) else [logits], None
