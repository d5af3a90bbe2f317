"""Candidate patch centers of a scan, by the type of structure at them.

Uniformly sampled negatives are almost all trivial, so training samples the structures that resemble aneurysms.
"""

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from mglia_monai.anatomy.arteries import find_artery_points
from mglia_monai.anatomy.attenuation import AIR_THRESHOLD_HU
from mglia_monai.anatomy.centerline import Centerline
from mglia_monai.anatomy.cranium import Cranium
from mglia_monai.data.partial_labels import estimate_lumen_attenuation
from mglia_monai.geometry.lesions import find_lesions
from mglia_monai.geometry.volume import Volume
from mglia_monai.records.label_classes import LabelClass

POINT_TYPES = ("vessel", "bone", "tissue", "artery", "vein")

_POINTS_PER_TYPE = 2000
_SUBSAMPLED_SPACING_MM = 1.5
_ENHANCED_HU = 150
_DENSE_BONE_HU = 800
_NEIGHBORHOOD_VOXELS = 7
_MAX_ENHANCED_NEIGHBOR_FRACTION = 0.25
_MIN_MAIN_ARTERY_LENGTH_MM = 10

_BONE_CANDIDATE_COUNT = 100_000
_MAX_BONE_TO_ARTERY_MM = 15
_DISTANT_BONE_WEIGHT = 0.02
_MAX_BONE_TO_LUMEN_RATIO = 1.5
_DENSE_BONE_WEIGHT = 0.25

_NO_POINTS = np.zeros((0, 3))


def find_sampling_points(image: Volume, vessel_classes: Volume | None = None) -> dict[str, np.ndarray]:
    """Return an (N, 3) array of positions in millimeters for each of `POINT_TYPES`. N may be 0.

    Args:
        image: the scan in HU.
        vessel_classes: a `LabelClass` map with vessel labels on the same grid. With it, `artery` and `vein` points are
            on the labeled centerlines, and `bone` points favor bone that is near arteries and attenuates like them.
            Without it, arteries are detected by attenuation and there are no `vein` points.
    """
    subsampled = image.subsample(_SUBSAMPLED_SPACING_MM)
    hu = np.ascontiguousarray(subsampled.voxels)
    is_enhanced = hu > _ENHANCED_HU
    enhanced_fraction = ndimage.uniform_filter(is_enhanced.astype(np.float32), _NEIGHBORHOOD_VOXELS)
    adjoins_bone_or_air = ndimage.maximum_filter((hu > _DENSE_BONE_HU) | (hu < AIR_THRESHOLD_HU), 3)
    is_vessel = is_enhanced & (enhanced_fraction < _MAX_ENHANCED_NEIGHBOR_FRACTION) & ~adjoins_bone_or_air
    is_bone = is_enhanced & ~is_vessel

    rng = np.random.default_rng(0)
    points_mm = {
        point_type: subsampled.grid.voxel_to_world(_sample_indices(mask, _POINTS_PER_TYPE, rng))
        for point_type, mask in {"vessel": is_vessel, "bone": is_bone, "tissue": hu > AIR_THRESHOLD_HU}.items()
    }
    if vessel_classes is None:
        pools = [rng.choice(pool, _POINTS_PER_TYPE // 2) for pool in _detect_artery_points(image) if len(pool)]
        return points_mm | {"artery": np.concatenate([_NO_POINTS, *pools]), "vein": _NO_POINTS}

    artery_points_mm = _sample_centerline_points(vessel_classes, LabelClass.ARTERY, rng)
    vein_points_mm = _sample_centerline_points(vessel_classes, LabelClass.VEIN, rng)
    subsampled_classes = vessel_classes.subsample(_SUBSAMPLED_SPACING_MM).voxels
    is_bone &= np.isin(subsampled_classes, (LabelClass.BACKGROUND, LabelClass.UNLABELED))
    lumen_hu, _ = estimate_lumen_attenuation(image, vessel_classes)
    bone_points_mm = _sample_bone_points(subsampled, is_bone, artery_points_mm, lumen_hu, rng)
    return points_mm | {"bone": bone_points_mm, "artery": artery_points_mm, "vein": vein_points_mm}


def _sample_indices(mask: np.ndarray, max_count: int, rng: np.random.Generator) -> np.ndarray:
    flat_indices = np.flatnonzero(mask)
    selected = rng.choice(flat_indices, min(len(flat_indices), max_count), replace=False)
    return np.stack(np.unravel_index(selected, mask.shape), axis=1)


def _sample_weighted_points(points_mm: np.ndarray, weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return rng.choice(points_mm, _POINTS_PER_TYPE, p=weights / weights.sum()) if len(points_mm) else _NO_POINTS


def _sample_centerline_points(classes: Volume, label_class: LabelClass, rng: np.random.Generator) -> np.ndarray:
    centerline = Centerline.from_mask(Volume(classes.voxels == label_class.value, classes.affine))
    return _sample_weighted_points(centerline.points_mm, centerline.site_weights, rng)


def _sample_bone_points(
    image: Volume, is_bone: np.ndarray, artery_points_mm: np.ndarray, lumen_hu: float, rng: np.random.Generator
) -> np.ndarray:
    indices = _sample_indices(is_bone, _BONE_CANDIDATE_COUNT, rng)
    points_mm = image.grid.voxel_to_world(indices)
    distances_mm, _ = KDTree(artery_points_mm).query(points_mm, distance_upper_bound=_MAX_BONE_TO_ARTERY_MM)
    weights = np.where(np.isfinite(distances_mm), 1, _DISTANT_BONE_WEIGHT)
    weights *= np.where(image.voxels[tuple(indices.T)] < _MAX_BONE_TO_LUMEN_RATIO * lumen_hu, 1, _DENSE_BONE_WEIGHT)
    return _sample_weighted_points(points_mm, weights, rng)


def _detect_artery_points(image: Volume) -> list[np.ndarray]:
    """Return points in the intracranial branches and in the main arteries, without labels.

    The criteria favor precision, because an aneurysm that is inserted on bone would be a wrong training label.
    """
    cranium = Cranium.from_scan(image)
    branch_points_mm = find_artery_points(image, cranium)
    if cranium is None or not len(branch_points_mm):
        return [branch_points_mm]
    subsampled = image.crop_to_mask(cranium.cavity).subsample(1.0)
    hu = np.ascontiguousarray(subsampled.voxels)
    indices = np.rint(subsampled.grid.world_to_voxel(branch_points_mm)).astype(int).clip(0, np.array(hu.shape) - 1)
    lumen_hu = np.percentile(hu[tuple(indices.T)], 98)
    # Unlike trabecular bone, the lumen of a main artery is homogeneous over 3 mm, and it is elongated.
    is_homogeneous = ndimage.binary_erosion(np.abs(hu - 1.05 * lumen_hu) < 0.2 * lumen_hu)
    main_arteries = [
        component.indices
        for component in find_lesions(Volume(is_homogeneous, subsampled.affine))
        if np.ptp(component.indices, axis=0).max() >= _MIN_MAIN_ARTERY_LENGTH_MM
    ]
    return [branch_points_mm, subsampled.grid.voxel_to_world(np.concatenate([_NO_POINTS, *main_arteries]))]
