import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

from mglia_monai.geometry.grid import Grid
from mglia_monai.insertion.tubes import Tube, rasterize_samples, rasterize_tubes


def make_oblique_grid(size, rng):
    steps_mm = Rotation.random(rng=rng).as_matrix() * rng.uniform(0.4, 0.7, 3)
    return Grid.from_center(np.zeros(3), (size, size, size), steps_mm)


@given(st.integers(0, 10**6))
def test_rasterized_capsule_and_cube_have_analytic_volume_and_centroid(seed):
    rng = np.random.default_rng(seed)
    grid = make_oblique_grid(64, rng)
    radius_mm = rng.uniform(1.5, 3)
    center_mm = rng.uniform(-1, 1, 3)
    capsule = Tube.from_knots([center_mm - (5, 0, 0), center_mm + (5, 0, 0)], radius_mm)
    samples_mm = center_mm + 0.3 * (np.argwhere(np.ones((15, 15, 15))) - 7)
    for region, expected_mm3 in (
        (rasterize_tubes([capsule], grid), np.pi * radius_mm**2 * (10 + 4 * radius_mm / 3)),
        (rasterize_samples(samples_mm, np.full(len(samples_mm), 0.3**3), grid), 4.5**3),
    ):
        points_mm = grid.voxel_to_world(np.transpose(np.unravel_index(region.flat_indices, grid.shape)))
        assert region.occupancy.sum() * grid.spacing_mm.prod() == pytest.approx(expected_mm3, rel=0.04)
        np.testing.assert_allclose(np.average(points_mm, 0, region.occupancy), center_mm, atol=0.06)


@given(st.integers(0, 10**6), st.integers(0, 5))
def test_spheres_inside_and_outside_grid_match_brute_force(seed, count):
    rng = np.random.default_rng(seed)
    grid = make_oblique_grid(12, rng)
    spheres = Tube(rng.normal(0, 5, (count, 3)), rng.uniform(0.2, 4, count))
    distances_mm = cdist(grid.voxel_to_world(np.argwhere(np.ones(grid.shape))), spheres.points_mm)
    expected = (0.5 + (spheres.radii_mm - distances_mm) / grid.spacing_mm.mean()).clip(0, 1).max(1, initial=0)
    actual = np.zeros(grid.shape, np.float32)
    rasterize_tubes([spheres], grid).add_to(actual)
    np.testing.assert_allclose(actual.ravel(), expected, atol=1e-5)
