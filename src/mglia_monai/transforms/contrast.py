"""Intensity augmentation that imitates other injections, doses, reconstruction kernels and slice thicknesses."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from monai.transforms import MapTransform, Randomizable
from torch import Tensor

from mglia_monai.anatomy.attenuation import SOFT_TISSUE_HU

_MAX_LUMEN_HU = 500
_DENSE_BONE_HU = 1200
_MAX_ENHANCEMENT_FACTOR = 2.5  # Above it, the mapping between the two values above would decrease.
_MIN_BLUR_SIGMA_VOXELS = 0.3
_SHARPEN_SIGMA_VOXELS = 1.0
_NOISE_SIGMA_RANGE_VOXELS = (0.4, 1.1)


class RandContrastd(Randomizable, MapTransform):
    """Randomly change the HU of `image`, (1, X, Y, Z). A step with probability 0 uses no random numbers.

    The steps are applied in this order: enhancement, scale and shift, blur, thick slices, sharpening, white noise,
    correlated noise, clipping. MONAI has transforms for several, but they take longer than sampling the patch.

    Args:
        scale: the HU are multiplied by up to `1 ± scale`.
        shift_hu: the maximum offset.
        noise_hu: the maximum standard deviation of white noise.
        noise_probability: the probability of adding white noise.
        enhancement_probability: the probability of scaling the contrast enhancement, which is the excess over soft
            tissue up to 500 HU. The effect falls to none at 1200 HU, so dense bone is unchanged.
        enhancement_range: the minimum and maximum factor, between which it is log-uniform.
        blur_probability: the probability of an isotropic Gaussian blur.
        blur_sigma_voxels: its maximum standard deviation.
        thick_slice_probability: the probability of averaging slices along a random axis and interpolating them back.
        slice_thickness_voxels: the maximum thickness of those slices.
        sharpen_probability: the probability of unsharp masking.
        sharpen_amount: the maximum multiple of the high frequencies that it adds.
        correlated_noise_probability: the probability of adding spatially correlated noise.
        correlated_noise_hu: its maximum standard deviation.
        clip_probability: the probability of clipping `image`, and `context` if it is present, as some datasets are.
        clip_windows_hu: the intensity windows to choose from.

    Raises:
        ValueError: if a probability or `enhancement_range` is out of range.
    """

    def __init__(
        self,
        scale: float = 0.25,
        shift_hu: float = 15,
        noise_hu: float = 20,
        noise_probability: float = 0.3,
        enhancement_probability: float = 0.0,
        enhancement_range: Sequence[float] = (0.5, 1.4),
        blur_probability: float = 0.0,
        blur_sigma_voxels: float = 0.9,
        thick_slice_probability: float = 0.0,
        slice_thickness_voxels: float = 2.5,
        sharpen_probability: float = 0.0,
        sharpen_amount: float = 0.8,
        correlated_noise_probability: float = 0.0,
        correlated_noise_hu: float = 25,
        clip_probability: float = 0.0,
        clip_windows_hu: Sequence[Sequence[float]] = ((0, 500), (66, 458)),
    ) -> None:
        MapTransform.__init__(self, "image")
        self.scale = scale
        self.shift_hu = shift_hu
        self.noise_hu = noise_hu
        self.noise_probability = noise_probability
        self.enhancement_probability = enhancement_probability
        self.enhancement_range = enhancement_range
        self.blur_probability = blur_probability
        self.blur_sigma_voxels = blur_sigma_voxels
        self.thick_slice_probability = thick_slice_probability
        self.slice_thickness_voxels = slice_thickness_voxels
        self.sharpen_probability = sharpen_probability
        self.sharpen_amount = sharpen_amount
        self.correlated_noise_probability = correlated_noise_probability
        self.correlated_noise_hu = correlated_noise_hu
        self.clip_probability = clip_probability
        self.clip_windows_hu = clip_windows_hu
        for name, value in vars(self).items():
            if name.endswith("_probability") and not 0 <= value <= 1:
                raise ValueError(f"`{name}` must be from 0 to 1; got {value}")
        if (
            len(enhancement_range) != 2
            or not 0 < enhancement_range[0] <= enhancement_range[1] <= _MAX_ENHANCEMENT_FACTOR
        ):
            raise ValueError(
                f"`enhancement_range` must be two ascending factors above 0 and up to {_MAX_ENHANCEMENT_FACTOR}; "
                f"got {enhancement_range}"
            )

    def randomize(self, data: Any) -> None:
        """Sample `operations`, the functions to apply to the image, and `clip_window_hu`."""
        rng = self.R
        factor = 1 + self.scale * rng.uniform(-1, 1)
        offset_hu = self.shift_hu * rng.uniform(-1, 1)
        noise: list[Callable[[Tensor], Tensor]] = []
        if rng.rand() < self.noise_probability:
            noise.append(partial(_add_noise, seed=rng.randint(2**31), std_hu=rng.uniform(0, self.noise_hu)))
        self.operations: list[Callable[[Tensor], Tensor]] = []
        if self._is_selected(self.enhancement_probability):
            enhancement_factor = float(np.exp(rng.uniform(*np.log(self.enhancement_range))))
            self.operations.append(partial(_scale_enhancement, factor=enhancement_factor))
        self.operations.append(partial(_scale_and_shift, factor=factor, offset_hu=offset_hu))
        if self._is_selected(self.blur_probability):
            sigma_voxels = rng.uniform(min(_MIN_BLUR_SIGMA_VOXELS, self.blur_sigma_voxels), self.blur_sigma_voxels)
            self.operations.append(partial(_blur_image, sigma_voxels=sigma_voxels))
        if self._is_selected(self.thick_slice_probability):
            thickness = rng.uniform(1, self.slice_thickness_voxels)
            self.operations.append(partial(_thicken_slices, axis=rng.randint(3), thickness=thickness, phase=rng.rand()))
        if self._is_selected(self.sharpen_probability):
            self.operations.append(partial(_sharpen_image, amount=rng.uniform(0, self.sharpen_amount)))
        if self._is_selected(self.correlated_noise_probability):
            std_hu = rng.uniform(0, self.correlated_noise_hu)
            sigma_voxels = rng.uniform(*_NOISE_SIGMA_RANGE_VOXELS)
            noise.append(partial(_add_noise, seed=rng.randint(2**31), std_hu=std_hu, sigma_voxels=sigma_voxels))
        self.operations += noise
        self.clip_window_hu = None
        if self._is_selected(self.clip_probability):
            self.clip_window_hu = self.clip_windows_hu[rng.randint(len(self.clip_windows_hu))]

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        self.randomize(None)
        result = dict(data)
        result["image"] = torch.as_tensor(data["image"]).float()
        for operation in self.operations:
            result["image"] = operation(result["image"])
        if self.clip_window_hu is not None:
            for key in result.keys() & {"image", "context"}:
                result[key] = result[key].clamp(*self.clip_window_hu)
        return result

    def _is_selected(self, probability: float) -> bool:
        return probability > 0 and self.R.rand() < probability


def _scale_and_shift(hu: Tensor, factor: float, offset_hu: float) -> Tensor:
    return hu * factor + offset_hu


def _scale_enhancement(hu: Tensor, factor: float) -> Tensor:
    falling_slope = (_MAX_LUMEN_HU - SOFT_TISSUE_HU) / (_DENSE_BONE_HU - _MAX_LUMEN_HU)
    enhancement_hu = torch.minimum(hu - SOFT_TISSUE_HU, (_DENSE_BONE_HU - hu).mul_(falling_slope)).clamp_(min=0)
    return hu.add(enhancement_hu, alpha=factor - 1)


def _add_noise(hu: Tensor, seed: int, std_hu: float, sigma_voxels: float = 0.0) -> Tensor:
    noise = torch.randn(hu.shape, generator=torch.Generator().manual_seed(seed))
    if sigma_voxels:
        noise = _blur_image(noise, sigma_voxels)
        noise /= noise.std()
    return hu + std_hu * noise


def _sharpen_image(hu: Tensor, amount: float) -> Tensor:
    return hu + amount * (hu - _blur_image(hu, _SHARPEN_SIGMA_VOXELS))


def _blur_image(hu: Tensor, sigma_voxels: float) -> Tensor:
    for axis, length in enumerate(hu.shape[1:]):
        positions = torch.arange(length)
        hu = _filter_axis(hu, axis, (-0.5 * ((positions[:, None] - positions) / sigma_voxels) ** 2).softmax(1))
    return hu


def _thicken_slices(hu: Tensor, axis: int, thickness: float, phase: float) -> Tensor:
    """Average `hu` in slices of `thickness` voxels, offset by `phase` slices, and interpolate linearly between them."""
    positions = torch.arange(hu.shape[1 + axis])
    slice_centers = torch.arange(phase * thickness - thickness / 2, len(positions), thickness)
    distances = (slice_centers[:, None] - positions).abs()
    overlap = ((thickness + 1) / 2 - distances).clamp(0, 1)
    matrix = (1 - distances.T / thickness).clamp(min=0) @ overlap
    return _filter_axis(hu, axis, matrix / matrix.sum(1, keepdim=True))


def _filter_axis(hu: Tensor, axis: int, matrix: Tensor) -> Tensor:
    """Multiply each line along the spatial `axis` by `matrix`, which is faster than a 3D convolution on a CPU."""
    matrix = matrix.masked_fill(matrix < 1e-6, 0)  # Denormal numbers would slow the product down.
    if axis == 2:
        return hu @ matrix.T
    return (matrix @ hu.flatten(2 + axis)).view(hu.shape)
