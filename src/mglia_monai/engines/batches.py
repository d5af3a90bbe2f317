"""The `prepare_batch` functions of the trainer and the evaluators."""

from typing import Any

import torch
from torch import Tensor

from mglia_monai.geometry.grid import FLIP_AXES
from mglia_monai.transforms.windowing import CTAWindow
from mglia_monai.utils.errors import InputError


def prepare_patch_batch(
    batch: dict[str, Tensor],
    device: torch.device,
    non_blocking: bool = False,
    intensity: CTAWindow | None = None,
    flip_count: int = 1,
) -> tuple[Tensor, tuple[Tensor, ...], tuple[Tensor, Tensor], dict[str, Any]]:
    """Move a batch of patches to `device` and arrange it for the trainer.

    Args:
        batch: the collated results of `RandPatchd`.
        device: the training device.
        non_blocking: whether the copies are asynchronous.
        intensity: converts HU to the network's channels on the device, so that only one channel is transferred.
        flip_count: the number of flips of each patch, the identity included. The flipped copies follow the batch.
            Use it if a GPU trains faster than the CPU samples patches.

    Returns:
        The network's input; the targets `(label, weight, vessels)`, without `vessels` if `batch` has none; the
        network's further arguments `(context, box)`; and its keyword arguments, of which there are none.

    Raises:
        InputError: if `flip_count` is out of range.
    """
    if not 1 <= flip_count <= len(FLIP_AXES):
        raise InputError(f"`flip_count` (the setting `mirrors`) must be from 1 to {len(FLIP_AXES)}; got {flip_count}")
    keys = ("image", "context", "box", "label", "weight", *batch.keys() & {"vessels"})
    image, context, box, *targets = (batch[key].to(device, non_blocking=non_blocking) for key in keys)
    if flip_count > 1:
        flips = FLIP_AXES[:flip_count]
        image, *targets = (torch.cat([tensor.flip(axes) for axes in flips]) for tensor in (image, *targets))
        context = context.repeat(flip_count, 1, 1, 1, 1)
        box = torch.cat([_flip_box(box, axes) for axes in flips])
    if intensity is not None:
        image, context = (intensity(hu.transpose(0, 1)).transpose(0, 1) for hu in (image, context))
    return image, tuple(targets), (context, box), {}


def _flip_box(box: Tensor, axes: tuple[int, ...]) -> Tensor:
    box = box.clone()
    for axis in axes:
        box[..., 4 - axis].neg_()  # The columns of `box` list the patch's axes in reverse order.
    return box


def prepare_scan_batch(
    scan: dict[str, Any], device: torch.device, non_blocking: bool = False
) -> tuple[Tensor, Tensor | None]:
    """Return the `image` and the `label`, if any, of one scan as a batch of one, without a copy.

    They stay in host memory, because the inferer moves only windows to `device`.
    """
    return scan["image"][None], scan["label"][None] if "label" in scan else None
