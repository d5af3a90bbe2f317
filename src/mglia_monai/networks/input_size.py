"""Diagnosis of a network failure that the spatial size of its input causes."""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

_COMMON_SIZES_VOXELS = (32, 64, 96)


@torch.no_grad()
def find_accepted_size(run_network: Callable[[Tensor], object], image: Tensor) -> int | None:
    """Return a cubic input size that a network accepts, after it has failed on `image`.

    Args:
        run_network: calls the network on an input (B, C, X, Y, Z).
        image: the input that failed.

    Returns:
        The size along each axis. None if the size is not the cause: `image` works now, or no common size works.
    """
    for size in (None, *_COMMON_SIZES_VOXELS):
        with suppress(RuntimeError, ValueError):
            run_network(image if size is None else image.new_zeros((*image.shape[:2], size, size, size)))
            return size
    return None
