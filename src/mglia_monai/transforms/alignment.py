"""Keeps a patch's weights, vessel classes and position aligned under transforms that know only `image` and `label`."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, Self

import numpy as np
import torch
from monai.transforms import Compose, MapTransform, Randomizable, Transform
from monai.utils import convert_to_tensor

from mglia_monai.geometry.grid import Grid, make_affine
from mglia_monai.records.label_classes import LabelClass
from mglia_monai.transforms.sampling import merge_label
from mglia_monai.transforms.warping import RandWarpd
from mglia_monai.utils.errors import InputError

_FIT_POINT_COUNT = 2000


def align_targets(augmentation: Callable) -> Callable:
    """Return `augmentation`, with every transform of `label` extended to the other entries of a `RandPatchd` patch.

    Args:
        augmentation: a dictionary transform, or a `Compose` of any depth, which is changed in place.
    """
    if isinstance(augmentation, Compose):
        augmentation.transforms = tuple(align_targets(transform) for transform in augmentation.transforms)
        return augmentation
    is_label_transform = isinstance(augmentation, MapTransform) and "label" in augmentation.keys
    return (
        _AlignedTransform(augmentation)
        if is_label_transform and not isinstance(augmentation, RandWarpd)
        else augmentation
    )


class _AlignedTransform(Randomizable, Transform):
    """Measures what `transform` does to `label`, by appending voxel coordinates to it as further channels.

    That works for any transform, elastic ones included, and for any interpolation and padding mode.
    """

    def __init__(self, transform: Callable) -> None:
        self.name = type(transform).__name__
        self.transform = Compose([transform])  # It applies the pending operations of a lazy transform.

    def set_random_state(self, seed: int | None = None, state: np.random.RandomState | None = None) -> Self:
        self.transform.set_random_state(seed, state)
        return self

    def randomize(self, data: Any) -> None:
        """Do nothing: the transform samples its parameters when it is called."""

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        from mglia_monai.geometry.interpolation import interpolate_points
        from mglia_monai.transforms.class_interpolation import interpolate_classes

        label = convert_to_tensor(data["label"])
        coordinates = torch.from_numpy(np.indices(label.shape[1:], np.float32))
        result = self.transform({**data, "label": torch.cat([label, torch.ones_like(label), coordinates])})
        if not isinstance(result, dict) or len(result["label"]) != 2 + len(coordinates):
            raise InputError(
                f"{self.name} in `augmentation` changes the number of patches or of label channels. Use transforms "
                "that preserve both; `sampler` sets where patches are cropped."
            )
        channels = convert_to_tensor(result["label"]).float()
        # Zero padding reduces all channels in proportion to `coverage`.
        lesion_fraction, coverage = channels[:2]
        points = (channels[2:] / coverage.clamp(min=0.5)).contiguous().numpy()
        is_lesion = lesion_fraction > 0.5

        lesion_weight = interpolate_points((data["weight"] * label)[0].numpy(), points)
        lesion_weight /= interpolate_points(label[0].numpy(), points).clip(min=np.finfo(np.float32).eps)
        classes = torch.from_numpy(interpolate_classes(data["vessels"][0].numpy(), points))
        result["image"] = convert_to_tensor(result["image"])
        result["label"] = is_lesion[None].float()
        result["weight"] = torch.where(is_lesion, torch.from_numpy(lesion_weight), 1)[None]
        result["vessels"] = merge_label(classes.masked_fill_(coverage < 0.5, LabelClass.UNLABELED), is_lesion)[None]

        to_original = _fit_affine(points, coverage.numpy() > 0.5)
        theta = Grid(points.shape[1:], to_original).compute_theta(Grid(tuple(label.shape[1:]), np.eye(4)))
        result["affine"] = data["affine"] @ torch.from_numpy(to_original)
        result["box"] = data["box"] @ torch.from_numpy(make_affine(theta[:, :3], theta[:, 3])).float()
        return result


def _fit_affine(points: np.ndarray, is_valid: np.ndarray) -> np.ndarray:
    """Return the 4x4 least-squares map from voxel indices to `points`, (3, X, Y, Z), over the voxels in `is_valid`."""
    flat_indices = np.flatnonzero(is_valid)
    if len(flat_indices) == 0:
        return np.eye(4)
    indices = np.unravel_index(np.random.default_rng(0).choice(flat_indices, _FIT_POINT_COUNT), is_valid.shape)
    targets = np.column_stack([axis_points[indices] for axis_points in points])
    solution, *_ = np.linalg.lstsq(np.column_stack([*indices, np.ones(_FIT_POINT_COUNT)]), targets)
    return make_affine(solution[:3].T, solution[3])
