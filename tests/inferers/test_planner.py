"""Tests of the regions that window planning covers."""

import numpy as np
import pytest
from scipy import ndimage
from support import make_sphere

from mglia_monai.geometry.volume import Volume
from mglia_monai.inferers.planner import WindowPlanner
from mglia_monai.io.reader import read_scan

NECK_SLICE_COUNT = 250


def compute_coverage(hu, spacing_mm):
    """Return the mask of planned voxels. Small windows keep voxels from being covered by chance."""
    scan = Volume(hu, np.diag([*spacing_mm, 1])).to_scan_frame()
    is_covered = np.zeros(hu.shape, bool)
    grid, windows = WindowPlanner(core=16)(scan)
    for window in windows:
        is_covered[scan.grid.find_covering_box(grid.crop(window.valid_box))] = True
    return is_covered


@pytest.fixture(scope="module")
def head_and_neck(head):
    """The HU, the spacing and the brain mask of a simulated head on a long neck."""
    scan = head[0].reorient().subsample(1.6)
    hu = np.pad(scan.voxels, ((0, 0), (0, 0), (NECK_SLICE_COUNT, 0)), constant_values=-1000)
    hu[25:-25, 30:-30, :NECK_SLICE_COUNT] = 50
    components, _ = ndimage.label(ndimage.binary_erosion(np.abs(hu - 40) < 60, iterations=2))
    return hu, scan.grid.spacing_mm, components == components[len(hu) // 2, hu.shape[1] // 2, -30]


def test_brain_is_covered_and_neck_is_skipped(head_and_neck):
    hu, spacing_mm, is_brain = head_and_neck
    is_covered = compute_coverage(hu, spacing_mm)
    assert is_brain.sum() * spacing_mm.prod() > 1e6
    assert is_covered[is_brain].all()
    assert not is_covered[..., : NECK_SLICE_COUNT - 15].any()


@pytest.mark.parametrize(
    "defect_box",
    [
        np.s_[:45],
        np.s_[:25, 40:90, NECK_SLICE_COUNT + 30 :],
        np.s_[:, :, NECK_SLICE_COUNT + 75 :],
        np.s_[:, :, NECK_SLICE_COUNT + 35 :],
    ],
    ids=["hemicraniectomy", "bone flap", "vertex", "calvaria"],
)
def test_brain_is_covered_despite_a_skull_defect(head_and_neck, defect_box):
    hu, spacing_mm, is_brain = head_and_neck
    hu = hu.copy()
    hu[defect_box] = hu[defect_box].clip(max=50)
    assert compute_coverage(hu, spacing_mm)[is_brain].all()


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("find_extreme", [np.argmin, np.argmax])
def test_giant_aneurysm_at_the_skull_is_covered(head_and_neck, axis, find_extreme):
    hu, spacing_mm, is_brain = head_and_neck
    brain_indices = np.argwhere(is_brain)
    center = brain_indices[find_extreme(brain_indices[:, axis])]
    is_sac = make_sphere(hu.shape, center, 20 / spacing_mm.mean()) & is_brain
    assert compute_coverage(np.where(is_sac, np.int16(400), hu), spacing_mm)[is_sac].all()


@pytest.mark.parametrize("name", ["female", "male"])
def test_real_heads_are_covered_from_below_the_skull_base_without_the_jaw(reference_data, name):
    scan = read_scan(reference_data / f"anatomy/heads/{name}.nii.gz").reorient().subsample(1.0)
    coverage = compute_coverage(scan.voxels, scan.grid.spacing_mm)
    tree = read_scan(reference_data / "anatomy/trees/train/AN121.nii.gz").subsample(1.2)
    jaw_mm = (0, 70, -85)
    points_mm = np.concatenate([tree.grid.voxel_to_world(np.argwhere(tree.voxels)), [jaw_mm]])
    is_covered = coverage[tuple(np.rint(scan.grid.world_to_voxel(points_mm)).astype(int).T)]
    z_mm = points_mm[:, 2]  # Above 20 mm, this tree's small branches extend beyond these skulls.
    assert is_covered[(z_mm > -45) & (z_mm < 20)].all()
    assert not is_covered[-1]
