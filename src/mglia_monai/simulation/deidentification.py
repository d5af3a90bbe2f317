"""Defacing and skull stripping, which many public datasets apply to their scans."""

import numpy as np
from scipy import ndimage

from mglia_monai.anatomy.attenuation import AIR_HU
from mglia_monai.anatomy.cranium import Cranium
from mglia_monai.geometry.grid import Grid
from mglia_monai.geometry.lesions import find_lesions
from mglia_monai.geometry.resampling import resample
from mglia_monai.geometry.volume import Volume
from mglia_monai.insertion.tubes import normalize_vectors
from mglia_monai.records.label_classes import LabelClass
from mglia_monai.simulation.filters import blur_array
from mglia_monai.simulation.head import Head

_ANEURYSM_MARGIN_VOXELS = 3
_ZERO_FILL_PROBABILITY = 0.3


def sample_face_mask(grid: Grid, rng: np.random.Generator) -> np.ndarray:
    """Return the voxels of `grid` that are anterior and inferior to a random plane through the orbits."""
    normal = normalize_vectors(rng.normal((0, 1, -0.6), (0.08, 0, 0.2)))
    distance_mm = rng.uniform(30, 55)
    gradient = (normal @ grid.affine[:3]).astype(np.float32)
    i, j, k = (np.arange(size, dtype=np.float32) * step for size, step in zip(grid.shape, gradient[:3], strict=True))
    return np.add.outer(i, j)[..., None] > distance_mm - gradient[3] - k


def sample_extracranial_mask(grid: Grid, head: Head, rng: np.random.Generator) -> np.ndarray:
    """Return the voxels of `grid` that a brain extraction removes from `head`; none if no cavity is detected."""
    cranium = Cranium.from_scan(head.downsampled)
    if cranium is None:
        return np.zeros(grid.shape, bool)
    coarse_grid = grid.resize(np.ceil(grid.spacing_mm * grid.shape / 2))
    cavity = blur_array(resample(cranium.cavity, coarse_grid).numpy(), (1.5, 1.5, 1.5))
    return resample(Volume(cavity, coarse_grid.affine), grid).numpy() < rng.uniform(0.15, 0.6)


def erase_voxels(image: Volume, labels: Volume, mask: np.ndarray, rng: np.random.Generator) -> None:
    """Set `mask` to air or 0 HU in `image` and to background in `labels`, except around aneurysms.

    `mask` is modified. The margin keeps every labeled aneurysm complete and attached to its parent vessel.
    """
    for lesion in find_lesions(Volume(labels.voxels == LabelClass.ANEURYSM, labels.affine)):
        sac = np.pad(lesion.to_mask().voxels, _ANEURYSM_MARGIN_VOXELS)
        margin = ndimage.binary_dilation(sac, iterations=_ANEURYSM_MARGIN_VOXELS)
        indices = np.argwhere(margin) + lesion.indices.min(0) - 1 - _ANEURYSM_MARGIN_VOXELS
        mask[tuple(indices.clip(0, np.array(mask.shape) - 1).T)] = False
    image.voxels[mask] = 0 if rng.random() < _ZERO_FILL_PROBABILITY else AIR_HU
    labels.voxels[mask] = LabelClass.BACKGROUND
