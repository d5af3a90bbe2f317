"""Measurements of shapes with closed forms, at random rotations, on anisotropic voxels."""

from typing import NamedTuple

import numpy as np
import pytest
import trimesh
from hypothesis import given, settings
from hypothesis import strategies as st
from nibabel.affines import apply_affine
from scipy import ndimage
from scipy.spatial.transform import Rotation
from scipy.special import elliprg

from mglia_monai.geometry.grid import Grid
from mglia_monai.geometry.lesions import find_lesions
from mglia_monai.geometry.volume import Volume
from mglia_monai.morphometry.measurements import measure_sac
from mglia_monai.morphometry.mesh import MAX_TRIANGLE_COUNT, Mesh
from mglia_monai.morphometry.parent_vessel import ParentVessel
from mglia_monai.morphometry.sac import Sac
from mglia_monai.records.findings import Measurements

RIM_TOLERANCE_MM = 0.6  # Blur fills the crease around a neck, so a length that ends there is known to about a voxel.
ORIGIN_MM = np.array([30.0, -20, 100])


class Phantom(NamedTuple):
    measurements: Measurements
    rotation: Rotation
    parent: ParentVessel


def sample_poses(test):
    return settings(max_examples=5)(given(seed=st.integers(0, 10**6))(test))


def measure_mask(mask, scan):
    (lesion,) = find_lesions(mask)
    parent = ParentVessel.from_sac(Sac.from_lesion(lesion, scan), scan)
    return measure_sac(parent, scan), parent


def measure_phantom(seed, sac, vessel=lambda points: np.full(points.shape[:-1], 9.0), bone=None):
    """Render and measure a blurred, noisy scan of shapes, each given as an approximate signed distance function."""
    rng = np.random.default_rng(seed)
    spacing_mm = np.array([*rng.uniform(0.35, 0.5, 2), rng.uniform(0.5, 0.8)])
    rotation = Rotation.random(rng=rng)
    steps_mm = Rotation.random(rng=rng).as_matrix() * spacing_mm * rng.choice([-1, 1], 3)
    grid = Grid.from_center(ORIGIN_MM + rng.uniform(-1, 1, 3), np.rint(28 / spacing_mm), steps_mm)
    points = (apply_affine(grid.affine, np.moveaxis(np.indices(grid.shape), 0, -1)) - ORIGIN_MM) @ rotation.as_matrix()
    hu = 40 + 360 * (0.5 - np.minimum(sac(points), vessel(points)) / 0.5).clip(0, 1)
    if bone:
        hu[bone(points) < 0] = 1500
    hu = ndimage.gaussian_filter(hu, 0.3 / spacing_mm) + rng.normal(0, 10, grid.shape)
    scan = Volume(np.rint(hu).astype(np.int16), grid.affine).reorient()
    measurements, parent = measure_mask(Volume((sac(points) < 0) & (vessel(points) > 0), grid.affine).reorient(), scan)
    return Phantom(measurements, rotation, parent)


def make_sphere_field(radius_mm, center_mm=0):
    return lambda points: np.linalg.norm(points - center_mm, axis=-1) - radius_mm


def make_tube_field(radius_mm, z_mm):
    return lambda points: np.hypot(points[..., 1], points[..., 2] - z_mm) - radius_mm


def make_slab_field(thickness_mm):
    """A slab whose upper face is the plane z = 0."""
    return lambda points: np.abs(points[..., 2] + thickness_mm / 2) - thickness_mm / 2


@sample_poses
@pytest.mark.parametrize("radii_mm", [(2, 2, 2), (4, 4, 4), (5, 3, 2.5)])
def test_isolated_ellipsoid_matches_closed_form(radii_mm, seed):
    phantom = measure_phantom(seed, lambda points: (np.linalg.norm(points / radii_mm, axis=-1) - 1) * min(radii_mm))
    actual = phantom.measurements
    expected_area_mm2 = 4 * np.pi * np.prod(radii_mm) * elliprg(*1 / np.square(radii_mm))
    assert actual.center_ras_mm == pytest.approx(ORIGIN_MM, abs=0.1)
    assert actual.max_diameter_mm == pytest.approx(2 * max(radii_mm), abs=0.35)
    assert actual.max_diameter_mm == round(phantom.parent.sac.lesion.max_diameter_mm, 2)
    assert actual.volume_mm3 == pytest.approx(4 / 3 * np.pi * np.prod(radii_mm), rel=0.04)
    assert actual.surface_area_mm2 == pytest.approx(expected_area_mm2, rel=0.04)
    assert actual.undulation_index < 0.04
    assert 300 < actual.mean_hu < 400
    assert actual.neck_diameter_mm is actual.height_mm is actual.size_ratio is None
    assert "no enhanced vessel" in actual.unmeasured


@sample_poses
def test_hemisphere_on_wall_matches_closed_form(seed):
    actual, rotation, _ = measure_phantom(seed, make_sphere_field(4), make_slab_field(4))
    assert (actual.neck_diameter_mm, actual.height_mm, actual.parent_diameter_mm) == pytest.approx((8, 4, 4), abs=0.3)
    assert (actual.max_diameter_mm, actual.width_mm) == pytest.approx((8, 8), abs=RIM_TOLERANCE_MM)
    assert (actual.volume_mm3, actual.dome_area_mm2) == pytest.approx((2 / 3 * np.pi * 64, 2 * np.pi * 16), rel=0.06)
    assert (actual.aspect_ratio, actual.dome_to_neck_ratio) == pytest.approx((0.5, 1), abs=0.06)
    assert 0 <= actual.nonsphericity_index <= 0.06
    assert actual.neck_center_ras_mm == pytest.approx(ORIGIN_MM, abs=0.3)
    assert actual.neck_normal_ras == pytest.approx(rotation.apply([0, 0, 1]), abs=0.03)


@sample_poses
def test_ellipsoid_on_wall_matches_closed_form(seed):
    actual, _, _ = measure_phantom(
        seed, lambda points: 3 * np.linalg.norm((points - (0, 0, 3)) / (3, 3, 5), axis=-1) - 3, make_slab_field(3)
    )
    assert (actual.width_mm, actual.height_mm) == pytest.approx((6, 8), abs=0.35)
    assert actual.neck_diameter_mm == pytest.approx(6 * 0.8, abs=RIM_TOLERANCE_MM)
    assert actual.size_ratio == pytest.approx(8 / 3, rel=0.1)


@sample_poses
def test_neck_ignores_adjacent_bone_and_second_vessel(seed):
    def compute_vessel_distance(points):
        return np.minimum(make_tube_field(2, -3.5)(points), make_tube_field(1, 4.4)(points))

    actual, rotation, _ = measure_phantom(
        seed, make_sphere_field(3), compute_vessel_distance, bone=lambda points: 3.2 - points[..., 1]
    )
    assert actual.parent_diameter_mm == pytest.approx(4, abs=0.3)
    assert actual.width_mm == pytest.approx(6, abs=0.35)
    assert np.dot(actual.neck_normal_ras, rotation.apply([0, 0, 1])) > 0.97


def test_undulation_index_of_two_lobes_matches_closed_form():
    lobes = [make_sphere_field(3, (x_mm, 0, 0)) for x_mm in (2.5, -2.5)]
    actual, _, _ = measure_phantom(0, lambda points: np.minimum(lobes[0](points), lobes[1](points)))
    volume_mm3 = 2 * (36 * np.pi - np.pi * 0.5**2 * (9 - 0.5) / 3)
    hull_volume_mm3 = 36 * np.pi + 9 * np.pi * 5
    assert actual.undulation_index == pytest.approx(1 - volume_mm3 / hull_volume_mm3, abs=0.025)


def test_truncated_lesion_is_flagged_and_has_no_neck():
    actual, _, _ = measure_phantom(0, make_tube_field(2, 0))
    assert actual.cut_by_edge
    assert actual.neck_diameter_mm is None
    assert "edge" in actual.unmeasured


def test_nonsphericity_is_null_for_sphere_half_embedded_in_lumen():
    """The formula gives 1 - 32^(1/3) / 2 = -0.59, because half of the volume lies below the neck plane."""
    points_mm = np.moveaxis(np.indices((48, 48, 48)), 0, -1) * 0.5 - 11.75
    mask = np.linalg.norm(points_mm, axis=-1) < 3
    hu = ndimage.gaussian_filter(np.where(mask | (points_mm[..., 2] < 0), 400.0, 40), 0.6).astype(np.int16)
    affine = np.diag([0.5, 0.5, 0.5, 1])
    actual, _ = measure_mask(Volume(mask, affine), Volume(hu, affine))
    assert actual.height_mm == pytest.approx(3, abs=RIM_TOLERANCE_MM)
    assert actual.nonsphericity_index is None
    assert "non-sphericity" in actual.unmeasured


@sample_poses
def test_stl_meshes_are_closed_and_in_lps(tmp_path_factory, seed):
    actual, _, parent = measure_phantom(seed, make_sphere_field(3), make_tube_field(2, -3.5))
    path = tmp_path_factory.mktemp("stl") / "mesh.stl"
    meshes = []
    for mesh in (parent.sac.mesh, parent.mesh):
        mesh.write_stl(path)
        meshes.append(trimesh.load_mesh(path))
        assert meshes[-1].is_volume
        assert meshes[-1].body_count == 1
        assert b"SPACE=LPS" in path.read_bytes()[:80]
    assert meshes[0].volume == pytest.approx(actual.volume_mm3, rel=0.02)
    assert meshes[0].center_mass == pytest.approx(np.multiply(actual.center_ras_mm, (-1, -1, 1)), abs=0.1)
    assert meshes[1].volume > actual.volume_mm3 + 4 * np.pi * 16


@pytest.mark.parametrize("lesion_hu", [40, 130, 300])
@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 2, 2), (9, 1, 1), (5, 5, 1)])
def test_mesh_of_tiny_mask_in_noise_stays_within_its_voxels(shape, lesion_hu):
    spacing_mm = np.array([0.5, 0.5, 1.5])
    mask = Volume(np.pad(np.ones(shape, bool), 12), np.diag([*spacing_mm, 1]))
    hu = np.where(mask.voxels, lesion_hu, 40) + np.random.default_rng(0).normal(0, 25, mask.voxels.shape)
    actual, parent = measure_mask(mask, Volume(hu.astype(np.int16), mask.affine))
    offsets_voxels = np.abs(parent.sac.mesh.vertices_mm - actual.center_ras_mm) / spacing_mm
    assert (offsets_voxels < np.divide(shape, 2) + 0.5).all()
    assert parent.sac.mesh.volume_mm3 == pytest.approx(np.prod(shape * spacing_mm), rel=0.3)
    assert parent.mesh.volume_mm3 > 0


def test_mesh_of_long_thin_lesion_spans_its_length():
    mask = Volume(np.pad(np.ones((300, 2, 2), bool), 3), np.diag([0.4, 0.4, 0.4, 1]))
    actual, parent = measure_mask(mask, Volume(np.where(mask.voxels, 300, 40).astype(np.int16), mask.affine))
    assert actual.max_diameter_mm == pytest.approx(120, abs=0.4)
    assert np.ptp(parent.sac.mesh.vertices_mm, axis=0) == pytest.approx((120, 0.8, 0.8), abs=0.4)


def test_mesh_of_noise_is_within_triangle_limit():
    mesh = Mesh.from_field(Volume(np.random.default_rng(0).normal(size=(60, 60, 60)), np.eye(4)))
    assert 0 < len(mesh.faces) <= MAX_TRIANGLE_COUNT
    assert np.ptp(mesh.vertices_mm, axis=0) == pytest.approx(60, abs=2)
