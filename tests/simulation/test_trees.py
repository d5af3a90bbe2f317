import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from mglia_monai.geometry.grid import Grid
from mglia_monai.geometry.volume import Volume
from mglia_monai.simulation.head import Head
from mglia_monai.simulation.phantom import Phantom
from mglia_monai.simulation.trees import Tree, _Deformation

GRID = Grid.from_center((0, -5, -25), (140, 90, 130), 0.6 * np.eye(3))


def make_tree(carotid_end_z_mm):
    """Return two straight carotid arteries down to `carotid_end_z_mm`, joined at the top, and a vein behind them."""
    x, y, z = np.moveaxis(GRID.voxel_to_world(np.moveaxis(np.indices(GRID.shape), 0, -1)), -1, 0)
    # Oblique, because skeletonization erodes an axis-aligned cylinder of even width from its end.
    carotids = (np.hypot(np.abs(x) - 12 - 0.08 * z, y - 7 + 0.13 * z) < 1.9) & (z > carotid_end_z_mm) & (z < 4)
    bridge = (np.hypot(y - 7, z - 3) < 1.2) & (np.abs(x) < 12)
    vein = (np.hypot(x, z) < 2) & (y > -24) & (y < -12)
    return Tree.from_labels(Volume(((carotids | bridge) + 255 * vein).astype(np.uint8), GRID.affine))


def sample_vessels(tree, seed):
    """Return the vessels of `tree`, and the mask of their lumen."""
    rng = np.random.default_rng(seed)
    phantom = Phantom(np.zeros(GRID.shape, np.float32), GRID)
    vessels = tree.sample_vessels(phantom, Head(rng), keep_sacs=True, connect_neck=False, rng=rng)
    for region in vessels.lumen:
        region.add_to(phantom.hu)
    return vessels, phantom.hu > 0.5


@pytest.mark.parametrize("seed", range(3))
def test_truncated_carotids_are_continued_to_neck_with_insertion_sites(seed):
    vessels, lumen = sample_vessels(make_tree(-12), seed)
    components, _ = ndimage.label(lumen)
    main_artery = components == np.bincount(components[lumen]).argmax()
    assert main_artery[:70, :, 0].any()
    assert main_artery[70:, :, 0].any()
    x, _, z = vessels.centerline.points_mm.T
    assert set(np.sign(x[(z < -18) & (z > -35)])) == {-1, 1}
    assert len(vessels.is_bifurcation) == len(z)


def test_complete_carotids_get_no_second_siphon():
    tree = make_tree(-35)
    vessels, lumen = sample_vessels(tree, 0)
    assert len(vessels.centerline.radii_mm) == len(tree.centerline.radii_mm)
    assert not lumen[..., :20].any()


def test_value_255_is_vein_and_neither_sac_nor_artery():
    vessels, lumen = sample_vessels(make_tree(-35), 0)
    assert vessels.sacs == []
    assert vessels.veins.occupancy.sum() * 0.6**3 == pytest.approx(np.pi * 2**2 * 12, rel=0.35)
    assert not lumen.take(vessels.veins.flat_indices).any()


@given(st.integers(0, 10**6))
def test_jacobian_determinant_matches_finite_differences(seed):
    rng = np.random.default_rng(seed)
    deformation = _Deformation(rng.uniform(0.9, 1.1, 3), [rng.normal(0, 2, (50, 3))], rng)
    points_mm = rng.uniform(-6, 6, (20, 3))
    deformed_mm, determinants = deformation.transform_points(points_mm)
    columns = [(deformation.transform_points(points_mm + step)[0] - deformed_mm) / 1e-4 for step in 1e-4 * np.eye(3)]
    np.testing.assert_allclose(determinants, np.abs(np.linalg.det(np.stack(columns, -1))), atol=2e-3)
