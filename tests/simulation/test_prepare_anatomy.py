import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from support import make_sphere, save_nifti

from mglia_monai.geometry.grid import Grid, make_affine
from mglia_monai.io.reader import read_volume

SCRIPT = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "scripts/prepare_anatomy.py")))
TEMPLATE_GRID = Grid((60, 70, 80), make_affine(np.eye(3), (-30, -50, -50)))


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """The output for two atlas trees in an arbitrary pose, five other trees, and one head."""
    root = tmp_path_factory.mktemp("anatomy")
    atlas = np.zeros(TEMPLATE_GRID.shape, np.uint8)
    for value, (point_mm, _) in SCRIPT.LANDMARKS.items():
        atlas[make_sphere(atlas.shape, TEMPLATE_GRID.world_to_voxel(point_mm), 2)] = value
    atlas[0, 0, -1] = 40
    pose = make_affine(1.04 * Rotation.from_rotvec((25, -10, 8), degrees=True).as_matrix(), (40, 200, -180))
    for path in ("cta/atlas/ct1.nii.gz", "cta/atlas/ct2.nii.gz", "cta/val/vessels/ct2.nii.gz"):
        save_nifti(root / path, atlas, pose @ TEMPLATE_GRID.affine)
    for name in ("AN1", "AN10", "AN2", "AN3", "AN4"):
        save_nifti(root / f"anatomy/trees/train/{name}.nii.gz", np.pad(np.uint8([[[1, 2]]]), 6), np.eye(4))
    head = np.where(make_sphere((60, 60, 60), (30, 30, 30), 16), 41, -990).astype(np.int16)
    save_nifti(root / "anatomy/heads/head.nii.gz", head, np.diag([0.4, 0.4, 0.4, 1]))
    SCRIPT.prepare_anatomy(root / "cta", root / "anatomy", root / "output")
    return root / "output"


def test_validation_patients_are_excluded_from_training(prepared):
    names = {
        split: sorted(path.name.removesuffix(".nii.gz") for path in (prepared / split / "trees").iterdir())
        for split in ("train", "validation")
    }
    assert names == {"train": ["AN10", "AN2", "AN3", "ct1"], "validation": ["AN1", "AN4", "ct2"]}


def test_atlas_pose_is_inverted_and_labels_are_converted(prepared):
    tree = read_volume(prepared / "train/trees/ct1.nii.gz")
    np.testing.assert_allclose(tree.affine[:3, :3], np.eye(3), atol=0.01)
    for value, (point_mm, _) in SCRIPT.LANDMARKS.items():
        index = tuple(np.rint(tree.grid.world_to_voxel(point_mm)).astype(int))
        assert tree.voxels[index] == (255 if value >= 35 else 1)
    assert tree.grid.corners_mm[:, 2].max() < 28  # The sagittal sinus, at 29 mm, is dropped before cropping.


def test_head_is_cropped_downsampled_and_quantized_in_place(prepared):
    head = read_volume(prepared / "heads/head.nii.gz")
    np.testing.assert_allclose(head.grid.spacing_mm, 0.6, atol=1e-3)
    assert max(head.grid.shape) < 28
    assert head.voxels[0, 0, 0] == -1000
    assert np.median(head.voxels[head.voxels > 0]) == 40
    np.testing.assert_allclose(head.grid.voxel_to_world(np.argwhere(head.voxels > -500).mean(0)), 12, atol=0.1)
