"""Locating enhanced intracranial vessels by attenuation and shape."""

import numpy as np
from nibabel.affines import apply_affine
from scipy import ndimage

from mglia_monai.anatomy.attenuation import DOWNSAMPLED_AIR_THRESHOLD_HU
from mglia_monai.anatomy.cranium import NEIGHBOR_DIRECTIONS, Cranium
from mglia_monai.geometry.lesions import find_lesions
from mglia_monai.geometry.volume import Volume

_SAMPLE_SPACING_MM = 1.0
_LUMEN_RANGE_HU = (150, 800)
_MIN_PARENCHYMA_HU = -35
_SURROUND_RADIUS_MM = 4


def find_artery_points(
    scan: Volume, cranium: Cranium | None, min_length_mm: float = 20, min_parenchyma_fraction: float = 0.7
) -> np.ndarray:
    """Find points in enhanced vessels.

    A point has the attenuation of an enhanced lumen and brain on most sides, which excludes thin bone. Its connected
    component has a minimum length, which excludes calcifications.

    Args:
        scan: Hounsfield units.
        cranium: restricts the search to its cavity; None searches all of the scan that is not air.
        min_length_mm: the minimum diagonal of a component's bounding box.
        min_parenchyma_fraction: the fraction of 26 directions in which brain must surround a point. It is about 0.92
            inside a thin tube and 0.69 inside a thin plate.

    Returns:
        (N, 3) positions in millimeters, about 1 mm apart.
    """
    if cranium is None:
        region = Volume(scan.downsampled.voxels > DOWNSAMPLED_AIR_THRESHOLD_HU, scan.downsampled.affine)
    else:
        region = cranium.cavity
    interior = ndimage.binary_erosion(region.voxels, np.ones((3, 3, 3)), border_value=1)
    if not interior.any():
        return np.zeros((0, 3))
    strided = scan.crop_to_mask(region).subsample(_SAMPLE_SPACING_MM)
    hu = np.ascontiguousarray(strided.voxels)
    is_lumen = (hu > _LUMEN_RANGE_HU[0]) & (hu < _LUMEN_RANGE_HU[1])
    indices = np.stack(np.unravel_index(np.flatnonzero(is_lumen), hu.shape), 1)
    block_indices = np.rint(apply_affine(np.linalg.inv(region.affine) @ strided.affine, indices)).astype(int)
    indices = indices[_take_clamped(interior, block_indices)]

    directions = NEIGHBOR_DIRECTIONS / np.linalg.norm(NEIGHBOR_DIRECTIONS, axis=1, keepdims=True)
    offsets = np.rint(_SURROUND_RADIUS_MM * directions / strided.grid.spacing_mm).astype(int)
    surround_hu = (_take_clamped(hu, indices + offset) for offset in offsets)
    is_parenchyma = [(values > _MIN_PARENCHYMA_HU) & (values < _LUMEN_RANGE_HU[0]) for values in surround_hu]
    mask = np.zeros(hu.shape, bool)
    mask[tuple(indices[np.mean(is_parenchyma, axis=0) > min_parenchyma_fraction].T)] = True

    components = find_lesions(Volume(mask, strided.affine))
    components_mm = [strided.grid.voxel_to_world(component.indices) for component in components]
    vessels_mm = [points for points in components_mm if np.linalg.norm(np.ptp(points, axis=0)) >= min_length_mm]
    return np.concatenate([np.zeros((0, 3)), *vessels_mm])


def _take_clamped(values: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return `values` at the (N, 3) `indices`, each clamped to the array's bounds."""
    return values.take(np.ravel_multi_index(indices.T, values.shape, mode="clip"))
