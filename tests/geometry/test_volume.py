"""Grids, volumes and resampling, against SciPy, PyTorch and nibabel."""

import nibabel as nib
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation
from support import ORIENTATIONS

from mglia_monai.geometry.boxes import find_occupied_planes
from mglia_monai.geometry.grid import Grid
from mglia_monai.geometry.resampling import resample
from mglia_monai.geometry.volume import Volume

SEEDS = st.integers(0, 10**6)


def make_random_volume(rng, shape=(13, 17, 11)):
    steps_mm = Rotation.random(rng=rng).as_matrix() * rng.uniform(0.4, 1.2, 3)
    return Volume(rng.integers(-1000, 1000, shape).astype(np.int16), from_matvec(steps_mm, rng.uniform(-300, 300, 3)))


def compute_voxel_positions(grid):
    return apply_affine(grid.affine, np.moveaxis(np.indices(grid.shape), 0, -1))


@given(SEEDS, st.booleans())
def test_resample_matches_scipy_inside_and_outside_volume(seed, is_parallel):
    rng = np.random.default_rng(seed)
    volume = make_random_volume(rng)
    axes = volume.affine[:3, rng.permutation(3)] if is_parallel else Rotation.random(rng=rng).as_matrix()
    center_mm = volume.grid.corners_mm[0] + rng.normal(0, 3, 3)
    grid = Grid.from_center(center_mm, (9, 8, 7), axes * rng.uniform(-1.5, 1.5, 3))
    coordinates = np.moveaxis(apply_affine(np.linalg.inv(volume.affine), compute_voxel_positions(grid)), -1, 0)
    expected = ndimage.map_coordinates(volume.voxels.astype(float), coordinates, order=1, mode="nearest")
    np.testing.assert_allclose(resample(volume, grid), expected, atol=0.05)


@given(SEEDS)
def test_theta_makes_grid_sample_read_same_positions(seed):
    rng = np.random.default_rng(seed)
    volume = make_random_volume(rng)
    grid = Grid.from_center(volume.grid.corners_mm.mean(0), (4, 5, 6), 0.6 * Rotation.random(rng=rng).as_matrix())
    theta = torch.tensor(grid.compute_theta(volume.grid))[None]
    points = F.affine_grid(theta, [1, 1, *grid.shape], align_corners=False)
    positions_mm = torch.tensor(compute_voxel_positions(volume.grid)).movedim(-1, 0)[None]
    actual = F.grid_sample(positions_mm, points, align_corners=False)[0].movedim(0, -1)
    is_inside = np.abs(points[0].numpy()).max(-1) < 0.9
    np.testing.assert_allclose(actual[is_inside], compute_voxel_positions(grid)[is_inside], atol=1e-6)


def test_contains_points_extends_to_outer_voxel_faces():
    grid = Grid((4, 5, 6), from_matvec(np.diag([-2.0, 1, 1]), [10, 0, 0]))
    points_mm = [(10.9, 0, 0), (11.1, 0, 0), (3.1, 4.4, 5.4), (2.9, 4.4, 5.4), (3.1, 4.6, 5.4)]
    assert grid.contains_points(points_mm).tolist() == [True, False, True, False, False]


@given(SEEDS, st.sampled_from(ORIENTATIONS))
def test_scan_frame_and_fingerprint_ignore_storage_order_and_origin(seed, orientation):
    volume = make_random_volume(np.random.default_rng(seed))
    stored = nib.Nifti1Image(volume.voxels, volume.affine).as_reoriented(orientation)
    translated = Volume(np.asarray(stored.dataobj), from_matvec(np.eye(3), [500, 0, -500]) @ stored.affine)
    np.testing.assert_array_equal(translated.to_scan_frame().voxels, volume.to_scan_frame().voxels)
    np.testing.assert_allclose(translated.to_scan_frame().affine, volume.to_scan_frame().affine, atol=1e-9)
    assert translated.compute_fingerprint() == volume.compute_fingerprint()


def test_fingerprint_equals_value_that_stored_results_contain():
    voxels = np.arange(-1000, 980, 2, dtype=np.int16).reshape(9, 10, 11)
    assert Volume(voxels, np.diag([-0.5, -0.5, 1, 1])).compute_fingerprint() == "599e5c1c2428881b3ede"


@given(SEEDS, st.sampled_from(ORIENTATIONS))
def test_results_do_not_depend_on_memory_layout(seed, orientation):
    rng = np.random.default_rng(seed)
    volume = make_random_volume(rng).to_scan_frame()
    stored = nib.Nifti1Image(volume.voxels, volume.affine).as_reoriented(orientation)
    view = Volume(Volume(np.array(stored.dataobj, order="F"), stored.affine).reorient().voxels, volume.affine)
    grid = Grid.from_center(rng.normal(0, 2, 3), (9, 8, 7), 0.625 * np.eye(3))
    assert torch.equal(resample(view, grid), resample(volume, grid))
    for planes, indices in zip(find_occupied_planes(view.voxels, 994), np.nonzero(volume.voxels > 994), strict=True):
        np.testing.assert_array_equal(planes, np.unique(indices))


def test_scan_frame_preserves_distances_of_sheared_scan():
    sheared = Volume(np.zeros((5, 6, 7)), from_matvec(np.array([[0.5, 0, 0], [0, 0.5, 0.3], [0, 0, 0.9]])))
    world_steps = sheared.affine[:3, :3]
    scan_frame_steps = sheared.to_scan_frame().affine[:3, :3]
    np.testing.assert_allclose(scan_frame_steps.T @ scan_frame_steps, world_steps.T @ world_steps, atol=1e-12)


@given(SEEDS)
def test_isotropic_grid_covers_scan_with_less_than_one_block_of_padding(seed):
    grid = make_random_volume(np.random.default_rng(seed)).grid
    isotropic = grid.make_isotropic(0.5, multiple=8)
    padding_mm = np.ptp(isotropic.corners_mm, axis=0) - np.ptp(grid.corners_mm, axis=0)
    assert all(size % 8 == 0 for size in isotropic.shape)
    assert (padding_mm > -0.01).all()
    assert (padding_mm < 4).all()
    np.testing.assert_allclose(isotropic.corners_mm.mean(0), grid.corners_mm.mean(0))


def test_downsampling_preserves_linear_ramp_and_averages_noise():
    grid = Grid((64, 64, 40), np.diag([0.5, 0.5, 1, 1]))
    noise = np.random.default_rng(0).normal(0, 8, grid.shape)
    downsampled = Volume(compute_voxel_positions(grid) @ [10, 20, 30] + noise, grid.affine).downsampled
    assert downsampled.grid.spacing_mm == pytest.approx(4)
    assert np.abs(downsampled.voxels - compute_voxel_positions(downsampled.grid) @ [10, 20, 30]).max() < 5
