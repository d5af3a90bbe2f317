"""Intensity windowing: from Hounsfield units to the network's input channels."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from monai.config import KeysCollection, NdarrayOrTensor
from monai.transforms import MapTransform, Transform

PAPER_WINDOWS_HU = ((0, 100), (100, 200), (200, 800))


class CTAWindow(Transform):
    """Convert HU, (1, X, Y, Z), to one float32 channel for each intensity window, scaled from 0 to 1 and clipped.

    Args:
        windows_hu: the lower and upper bound of each window.

    Raises:
        ValueError: if there is no window, or the bounds of one are not ascending.

    Example:
        >>> CTAWindow()(torch.full((1, 1, 1, 1), 150)).flatten().tolist()
        [1.0, 0.5, 0.0]
    """

    def __init__(self, windows_hu: Sequence[Sequence[float]] = PAPER_WINDOWS_HU) -> None:
        if not windows_hu or any(len(window) != 2 or window[0] >= window[1] for window in windows_hu):
            raise ValueError(f"`windows_hu` must list pairs of a lower and a higher value; got {windows_hu}")
        self.windows_hu = [(float(lower), float(upper)) for lower, upper in windows_hu]

    def __call__(self, data: NdarrayOrTensor) -> torch.Tensor:
        hu = data if isinstance(data, torch.Tensor) else torch.tensor(data.copy())
        if hu.shape[0] != 1:
            raise ValueError(f"CTAWindow needs one channel of HU on the first axis; got shape {tuple(hu.shape)}")
        return torch.cat([(hu.float() - lower).div_(upper - lower).clamp_(0, 1) for lower, upper in self.windows_hu])


class CTAWindowd(MapTransform):
    """Dictionary form of `CTAWindow`.

    Args:
        keys: the entries to convert.
        windows_hu: as for `CTAWindow`.
        allow_missing_keys: whether a missing entry is skipped.
    """

    def __init__(
        self,
        keys: KeysCollection,
        windows_hu: Sequence[Sequence[float]] = PAPER_WINDOWS_HU,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        self.transform = CTAWindow(windows_hu)

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        return {**data, **{key: self.transform(data[key]) for key in self.key_iterator(data)}}
