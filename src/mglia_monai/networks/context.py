"""The global branch's inputs for a network that is called with one tensor, as the model zoo's checks call it."""

import torch
import torch.nn.functional as F
from torch import Tensor


def resolve_context(image: Tensor, context: Tensor | None, box: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return `context` and `box`, or, if both are None, those that treat `image` as the complete scan.

    Args:
        image: (B, C, X, Y, Z) windows.
        context: (B, C, ...) downsampled scans. The default is `image` at about an eighth of its size.
        box: (B, 3, 4) position of each window in its context, as `Grid.compute_theta` returns it.

    Raises:
        ValueError: if only one of `context` and `box` is given.
    """
    if context is not None and box is not None:
        return context, box
    if context is not None or box is not None:
        raise ValueError("Only one of `context` and `box` was given. Pass both or neither.")
    identity_box = torch.eye(3, 4, device=image.device).expand(image.shape[0], 3, 4)
    x, y, z = [(length + 63) // 64 * 8 for length in image.shape[2:]]
    return F.adaptive_avg_pool3d(image, (x, y, z)), identity_box
