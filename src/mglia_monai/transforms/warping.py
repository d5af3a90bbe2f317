"""Elastic deformation of a patch, which gives each real aneurysm many shapes."""

import functools
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch
from monai.transforms import MapTransform, RandomizableTransform

from mglia_monai.transforms.sampling import merge_label

_KNOT_BANDWIDTH = 0.75  # Twice the variance of a knot's Gaussian weight, in squared knot intervals.


class RandWarpd(RandomizableTransform, MapTransform):
    """Apply a smooth random displacement to `image` and `label`, and to `weight` and `vessels` if they are present.

    MONAI's `Rand3DElasticd` smooths a full-size field, which takes several times as long as sampling a patch.

    Args:
        prob: the probability of deforming a patch.
        displacement_voxels: the standard deviation of each knot's displacement along each axis, in voxels.
        knot_count: the number of control points along each axis.
    """

    def __init__(self, prob: float = 0.5, displacement_voxels: float = 1.5, knot_count: int = 5) -> None:
        MapTransform.__init__(self, ("image", "label", "weight", "vessels"), allow_missing_keys=True)
        RandomizableTransform.__init__(self, prob)
        self.displacement_voxels = displacement_voxels
        self.knot_count = knot_count

    def randomize(self, data: Any) -> None:
        super().randomize(None)
        if self._do_transform:
            self.knot_displacements = self.R.normal(0, self.displacement_voxels, (3, *[self.knot_count] * 3))

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        from mglia_monai.geometry.interpolation import interpolate_points
        from mglia_monai.transforms.class_interpolation import interpolate_classes

        self.randomize(None)
        result = dict(data)
        if not self._do_transform:
            return result
        points = self._compute_points(data["image"].shape[1:])

        def warp_channels(tensor: torch.Tensor) -> torch.Tensor:
            return torch.from_numpy(np.stack([interpolate_points(channel, points) for channel in np.asarray(tensor)]))

        result["image"] = warp_channels(data["image"])
        if np.asarray(data["label"]).any():
            lesion_fraction = warp_channels(data["label"])
            is_inside = lesion_fraction > 0.5
            result["label"] = is_inside.float()
            if "weight" in data:
                # Dividing by `lesion_fraction` removes the background's contribution to the interpolated weight.
                weight = (warp_channels(data["weight"]) - 1) / lesion_fraction.clamp(min=0.5) + 1
                result["weight"] = torch.where(is_inside, weight, 1)
        if "vessels" in data and (classes := np.asarray(data["vessels"][0])).min() != classes.max():
            result["vessels"] = merge_label(
                torch.from_numpy(interpolate_classes(classes, points))[None], result["label"]
            )
        return result

    def _compute_points(self, size: tuple[int, ...]) -> np.ndarray:
        """Return the float32 voxel coordinates, (3, *size), that the output voxels are interpolated at."""
        displacements = torch.from_numpy(self.knot_displacements).float()
        for length in size:
            displacements = torch.tensordot(displacements, _compute_knot_weights(self.knot_count, length), ([1], [0]))
        return displacements.contiguous().numpy() + np.indices(size, np.float32)


@functools.cache
def _compute_knot_weights(knot_count: int, length: int) -> torch.Tensor:
    """Return the weight of each knot at each voxel of an axis, (knot_count, length)."""
    distances = torch.arange(knot_count)[:, None] - torch.linspace(0, knot_count - 1, length)
    return (-(distances**2) / _KNOT_BANDWIDTH).softmax(0)
