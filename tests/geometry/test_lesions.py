"""Connected components against SciPy, and the maximum diameter against closed forms."""

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.distance import pdist
from scipy.spatial.transform import Rotation
from support import ORIENTATIONS, make_random_mask, make_sphere

from mglia_monai.geometry.diameter import compute_diameter
from mglia_monai.geometry.lesions import find_lesions
from mglia_monai.geometry.size_classes import classify_diameter
from mglia_monai.geometry.volume import Volume

SEEDS = st.integers(0, 10**6)


def make_lesion(mask, spacing_mm=(1, 1, 1)):
    return max(find_lesions(Volume(mask, np.diag([*spacing_mm, 1.0]))), key=lambda lesion: lesion.volume_mm3)


def make_ellipsoid_mask(rng, radii_mm, spacing_mm):
    """Rasterize an ellipsoid at a random rotation and sub-voxel offset."""
    shape = (2 * max(radii_mm) / spacing_mm + 4).astype(int)
    points_mm = (np.moveaxis(np.indices(shape), 0, -1) - rng.uniform(1, 2, 3)) * spacing_mm - max(radii_mm)
    return np.linalg.norm(points_mm @ Rotation.random(rng=rng).as_matrix() / radii_mm, axis=-1) <= 1


@given(SEEDS, st.sampled_from([1, 7]), st.sampled_from([0.0005, 0.003, 0.05]))
def test_find_lesions_matches_scipy_components(seed, closing_size, density):
    mask = np.random.default_rng(seed).random((40, 22, 18)) < density
    closed = ndimage.binary_closing(np.pad(mask, 7), np.ones((closing_size,) * 3))[7:-7, 7:-7, 7:-7]
    labels, label_count = ndimage.label(closed, np.ones((3, 3, 3)))
    expected = sorted(np.argwhere(labels == label + 1).tolist() for label in range(label_count))
    lesions = find_lesions(Volume(mask, np.eye(4)), closing_size)
    assert sorted(sorted(lesion.indices.tolist()) for lesion in lesions) == expected


@pytest.mark.parametrize("diameter_mm", [3, 7, 20])
def test_sphere_on_anisotropic_voxels_matches_closed_form(diameter_mm):
    spacing_mm = np.array([0.4, 0.4, 0.7])
    center_mm = np.array([12.1, 12.3, 11.8])
    points_mm = np.moveaxis(np.indices((60, 60, 36)), 0, -1) * spacing_mm
    lesion = make_lesion(np.linalg.norm(points_mm - center_mm, axis=-1) <= diameter_mm / 2, spacing_mm)
    assert lesion.max_diameter_mm == pytest.approx(diameter_mm, abs=0.2)
    assert lesion.volume_mm3 == pytest.approx(np.pi * diameter_mm**3 / 6, rel=0.06)
    assert lesion.center_mm == pytest.approx(center_mm, abs=0.1)


@pytest.mark.parametrize("spacing_mm", [(0.4, 0.4, 0.4), (0.45, 0.45, 0.7), (0.9, 0.9, 0.9), (0.5, 0.5, 1.25)])
@pytest.mark.parametrize("radii_mm", [(1.5, 1.5, 1.5), (3.5, 3.5, 3.5), (6, 6, 6), (3, 2, 1.5), (5, 3, 2.5)])
def test_diameter_bias_on_ellipsoids_is_below_third_of_voxel(radii_mm, spacing_mm):
    rng = np.random.default_rng(0)
    masks = (make_ellipsoid_mask(rng, radii_mm, np.array(spacing_mm)) for _ in range(8))
    diameters_mm = [make_lesion(mask, spacing_mm).max_diameter_mm for mask in masks]
    assert np.mean(diameters_mm) == pytest.approx(2 * max(radii_mm), abs=max(spacing_mm) / 3)


@pytest.mark.parametrize(
    ("shape", "spacing_mm", "expected_mm"),
    [
        ((1, 1, 1), (1, 1, 1), np.cbrt(6 / np.pi)),
        ((1, 1, 1), (0.4, 0.4, 2), 2),
        ((2, 1, 1), (1, 1, 1), 2),
        ((1, 9, 1), (0.5, 0.5, 0.5), 4.5),
    ],
)
def test_diameter_of_voxel_row_is_its_length(shape, spacing_mm, expected_mm):
    assert make_lesion(np.ones(shape, bool), spacing_mm).max_diameter_mm == pytest.approx(expected_mm, abs=0.02)


def test_diameter_of_one_slice_disk_matches_closed_form():
    assert make_lesion(make_sphere((41, 41, 1), (20.3, 19.8, 0), 19)).max_diameter_mm == pytest.approx(38, abs=0.33)


def test_diameter_includes_thin_protrusion():
    mask = make_sphere((40, 15, 15), (7, 7, 7), 5.5)
    mask[7:30, 7, 7] = True  # The surface spans 1.5 to 29.5.
    assert make_lesion(mask).max_diameter_mm == pytest.approx(28, abs=0.5)


@given(SEEDS, st.sampled_from([0.1, 0.3, 0.9]))
def test_diameter_of_tiny_mask_lies_between_voxel_center_and_corner_distances(seed, density):
    rng = np.random.default_rng(seed)
    mask = rng.random(rng.integers(1, 7, 3)) < density
    mask[0, 0, 0] = True
    spacing_mm = rng.uniform(0.3, 1.5, 3)
    lesion = make_lesion(mask, spacing_mm)
    corners = (lesion.indices[:, None] + np.array(list(np.ndindex(2, 2, 2)))).reshape(-1, 3)
    assert pdist(lesion.indices * spacing_mm).max(initial=0) <= lesion.max_diameter_mm + 1e-9
    assert lesion.max_diameter_mm <= pdist(corners * spacing_mm).max() + 1e-9


@given(SEEDS, st.sampled_from(ORIENTATIONS))
def test_diameter_does_not_depend_on_storage_order(seed, orientation):
    image = nib.Nifti1Image(make_random_mask(seed).astype(np.uint8), np.diag([0.4, 0.5, 0.9, 1]))
    expected, actual = (
        sorted(lesion.max_diameter_mm for lesion in find_lesions(Volume(np.asarray(stored.dataobj), stored.affine)))
        for stored in (image, image.as_reoriented(orientation))
    )
    assert actual == pytest.approx(expected, abs=1e-6)


def test_diameter_of_many_hull_points_is_within_stated_tolerance():
    directions = np.random.default_rng(0).normal(size=(10_000, 3))
    points = directions / np.linalg.norm(directions, axis=1, keepdims=True) * (10, 9, 3)
    assert compute_diameter(points) == pytest.approx(20, rel=2e-3)


def test_size_class_bounds_are_inclusive():
    assert list(map(classify_diameter, (3, 3.01, 7, 7.01))) == ["small", "medium", "medium", "large"]
