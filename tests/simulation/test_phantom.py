import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from mglia_monai.geometry.grid import Grid
from mglia_monai.insertion.tubes import Region
from mglia_monai.simulation.filters import blur_array
from mglia_monai.simulation.phantom import Phantom


@given(st.integers(0, 10**6))
def test_blur_array_matches_scipy(seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=rng.integers(1, 14, 3)).astype(np.float32)
    sigmas = rng.uniform(0, 2.5, 3) * (rng.random(3) < 0.8)
    expected = ndimage.gaussian_filter(values, sigmas, truncate=2.5, mode="nearest")
    np.testing.assert_allclose(blur_array(values, sigmas), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("preserve", "expected_hu", "expected_indices"),
    [(False, [200, 120, 200, 200], [0, 1, 2, 3]), (True, [200, 120, 900, -1000], [0, 1])],
)
def test_fill_region_blends_by_occupancy_and_reports_filled_voxels(preserve, expected_hu, expected_indices):
    phantom = Phantom(np.float32([[[40, 40, 900, -1000]]]), Grid((1, 1, 4), np.eye(4)))
    filled = phantom.fill_region(Region(np.arange(4), np.float32([1, 0.5, 1, 1])), 200, preserve)
    assert phantom.hu.ravel().tolist() == expected_hu
    assert filled.flat_indices.tolist() == expected_indices
