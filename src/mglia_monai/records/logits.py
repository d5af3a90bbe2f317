"""The channel conventions of network outputs."""

from torch import Tensor

from mglia_monai.records.label_classes import OutputChannel
from mglia_monai.utils.errors import InputError

SOFTMAX_CHANNEL_COUNT = 2


def convert_to_sigmoid_logits(logits: Tensor) -> Tensor:
    """Return logits whose sigmoids are the probabilities of the `OutputChannel`s.

    Args:
        logits: (B, C, ...). One channel is the aneurysm logit. Two are softmax logits for background and aneurysm.
            Three are the aneurysm, artery and vein logits.

    Returns:
        (B, 1, ...) for one or two channels, and `logits` for three.

    Raises:
        InputError: for any other channel count.
    """
    channel_count = logits.shape[1]
    if channel_count == SOFTMAX_CHANNEL_COUNT:
        return logits[:, 1:] - logits[:, :1]
    if channel_count not in (1, len(OutputChannel)):
        raise InputError(
            f"The network has {channel_count} output channels. Set `network_def#out_channels` to 1 (aneurysm), "
            "2 (background and aneurysm) or 3 (aneurysm, artery and vein)."
        )
    return logits
