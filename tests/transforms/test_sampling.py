"""Tests of patch sampling."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from monai.transforms import Compose
from scipy import ndimage
from support import make_sphere

from mglia_monai.data.labeled_scan import LabeledScan
from mglia_monai.geometry.lesions import find_lesions
from mglia_monai.geometry.volume import Volume
from mglia_monai.records.label_classes import LabelClass
from mglia_monai.transforms.pyramid import PyramidWeights
from mglia_monai.transforms.sampling import RandPatch, RandPatchd
from mglia_monai.transforms.warping import RandWarpd

AFFINE = np.diag([-0.5, 0.5, 0.5, 1])
SHAPE = (64, 64, 48)
SAC = make_sphere(SHAPE, (20, 40, 24), 4)
IMAGE = Volume(np.where(SAC, 400, 0).astype(np.int16), AFFINE)
LABEL = Volume(SAC.astype(np.uint8), AFFINE)
SCAN = LabeledScan.prepare(IMAGE, LABEL)
AUGMENTATION = {"size": (24, 16, 32), "rotate_degrees": 180, "scale": 0.3, "stretch": 0.2, "mirror": True}

seeds = st.integers(0, 10**6)


def make_vessel_scan(has_sac=True):
    """Return a scan whose sac and artery have 400 HU, and whose vein has -400 HU."""
    classes = np.zeros(SHAPE, np.uint8)
    classes[:, 34:38, 22:26] = LabelClass.ARTERY
    classes[18:22, :, 31:35] = LabelClass.VEIN
    if has_sac:
        classes[SAC] = LabelClass.ANEURYSM
    hu = np.array([0, 400, 400, -400], np.int16)[classes]
    scan = LabeledScan.from_classes(Volume(hu, AFFINE), Volume(classes, AFFINE), has_complete_vessels=True)
    scan.points_mm["artery"] = scan.image.grid.voxel_to_world([(32, 35, 23)])
    return scan


VESSEL_SCAN = make_vessel_scan()


class BallInserter:
    """Inserts a ball of `label_class`, with 900 HU and a radius of 2 mm, at the site."""

    probability = 1.0

    def __init__(self, label_class):
        self.label_class = label_class

    def __call__(self, crop, classes, site_mm, rng):
        is_inside = make_sphere(classes.shape, crop.grid.world_to_voxel(site_mm), 4)
        crop.voxels[is_inside] = 900
        classes[is_inside] = self.label_class
        return True


@given(seeds)
def test_label_and_weight_are_aligned_with_the_image(seed):
    patch = RandPatch(shares={"lesion": 1}, **AUGMENTATION).set_random_state(seed)(SCAN)
    is_lesion = patch["label"] == 1
    is_decided = (patch["image"] - 200).abs() > 0.1
    assert is_lesion.sum() > 3
    assert torch.equal(is_lesion[is_decided], (patch["image"] > 200)[is_decided])
    assert (patch["weight"][~is_lesion] == 1).all()
    assert 3 - 1e-4 < patch["weight"][is_lesion].min() <= patch["weight"].max() <= 20
    assert torch.equal(patch["vessels"], torch.where(is_lesion, LabelClass.ANEURYSM, LabelClass.UNLABELED).byte())


@given(seeds)
def test_vessel_boundaries_are_at_half_the_interpolated_indicator(seed):
    patch = RandPatch(shares={"lesion": 1}, **AUGMENTATION).set_random_state(seed)(VESSEL_SCAN)
    is_decided = (patch["image"].abs() - 200).abs() > 0.1
    expected = torch.where(patch["image"] < -200, LabelClass.VEIN, (patch["image"] > 200) * LabelClass.ARTERY)
    expected[patch["label"] == 1] = LabelClass.ANEURYSM
    assert patch["vessels"].dtype == torch.uint8
    assert LabelClass.ARTERY in expected
    assert torch.equal(patch["vessels"][is_decided].long(), expected[is_decided])


@given(seeds)
def test_warp_deforms_all_targets_with_the_image(seed):
    patch = RandPatch((24, 24, 24), shares={"lesion": 1}, jitter=0).set_random_state(seed)(VESSEL_SCAN)
    is_artery = (patch["vessels"] == LabelClass.ARTERY) | (patch["label"] == 1)
    patch["image"] = torch.cat([patch["label"], is_artery, patch["vessels"] == LabelClass.VEIN])
    warped = RandWarpd(prob=1, displacement_voxels=2).set_random_state(seed)(patch)
    lesion_fraction, artery_fraction, vein_fraction = warped["image"]
    vessels = warped["vessels"][0]
    assert not torch.equal(vessels, patch["vessels"][0])
    assert torch.equal(warped["label"][0] == 1, lesion_fraction > 0.5)
    assert torch.equal(warped["weight"][0] > 1, lesion_fraction > 0.5)
    assert torch.equal(vessels == LabelClass.ANEURYSM, lesion_fraction > 0.5)
    assert ((vessels == LabelClass.ARTERY) == (artery_fraction > 0.5))[lesion_fraction <= 0.5].float().mean() > 0.9999
    assert ((vessels == LabelClass.VEIN) == (vein_fraction > 0.5)).float().mean() > 0.9999


def test_background_is_unlabeled_in_a_scan_with_only_ignored_voxels():
    scan = LabeledScan.from_classes(IMAGE, Volume(SAC * np.uint8(LabelClass.IGNORED), AFFINE))
    patch = RandPatch((16, 16, 16), jitter=0)(scan, center_mm=SCAN.lesions[0].center_mm + 0.1)
    expected = torch.where(patch["image"] > 200, LabelClass.IGNORED, LabelClass.UNLABELED)
    assert LabelClass.IGNORED in expected
    assert torch.equal(patch["vessels"].long(), expected)


@pytest.mark.parametrize("label_class", [LabelClass.ANEURYSM, LabelClass.VEIN])
@pytest.mark.parametrize("has_classes", [False, True])
def test_insertion_changes_image_and_targets_and_not_the_scan(label_class, has_classes):
    scan = make_vessel_scan(has_sac=False)
    if not has_classes:
        scan = LabeledScan(scan.image, scan.downsampled, [], scan.points_mm)
    original_hu = scan.image.voxels.copy()
    sampler = RandPatch(shares={"artery": 1}, graft=BallInserter(label_class), **AUGMENTATION)
    patch = sampler.set_random_state(1)(scan)
    is_inserted = patch["image"] > 750
    assert is_inserted.sum() > 50
    assert (patch["vessels"][is_inserted] == label_class).all()
    assert (patch["label"][is_inserted] == (label_class == LabelClass.ANEURYSM)).all()
    assert not patch["label"][0][~ndimage.binary_dilation(is_inserted[0], iterations=2)].any()
    assert (LabelClass.UNLABELED in patch["vessels"]) != has_classes
    np.testing.assert_array_equal(scan.image.voxels, original_hu)
    assert not has_classes or LabelClass.ANEURYSM not in scan.classes.voxels


def test_nothing_is_inserted_into_a_patch_with_a_lesion():
    sampler = RandPatch((128, 16, 16), shares={"artery": 1}, jitter=0, graft=BallInserter(LabelClass.ANEURYSM))
    patch = sampler.set_random_state(0)(VESSEL_SCAN)
    assert sampler.insertion_site_mm is not None
    assert patch["image"].max() == pytest.approx(400)


@given(seeds)
def test_box_locates_the_patch_in_the_context(seed):
    affine = np.diag([2.0, 2, 2, 1])
    ramp = Volume(np.tensordot([5, 11, 17], np.indices((60, 60, 60)), 1).astype(np.int16), affine)
    scan = LabeledScan.prepare(ramp, Volume(make_sphere((60, 60, 60), (22, 35, 30), 1), affine))
    patch = RandPatch(shares={"lesion": 1}, **AUGMENTATION).set_random_state(seed)(scan)
    points = F.affine_grid(patch["box"][None], [1, *patch["image"].shape], align_corners=False)
    sampled_context = F.grid_sample(patch["context"][None], points, align_corners=False)[0]
    torch.testing.assert_close(sampled_context, patch["image"], atol=0.05, rtol=0)


@given(seeds)
def test_cropped_field_of_view_covers_the_patch(seed):
    sampler = RandPatch(crop_probability=1, **AUGMENTATION).set_random_state(seed)
    sampler(SCAN)
    patch_box = SCAN.downsampled.grid.find_covering_box(sampler.patch_grid)
    for visible, required in zip(sampler.field_of_view, patch_box, strict=True):
        assert visible.start <= required.start < required.stop <= visible.stop


def test_seed_determines_the_patch_in_array_and_dictionary_form():
    def sample_from_dictionary(seed):
        transform = Compose([RandPatchd(RandPatch(**AUGMENTATION))]).set_random_state(seed)
        return transform({"image": IMAGE.as_tensor(), "label": LABEL.as_tensor()})

    torch.testing.assert_close(sample_from_dictionary(1), sample_from_dictionary(1), atol=0, rtol=0)
    assert not torch.equal(sample_from_dictionary(1)["box"], sample_from_dictionary(2)["box"])
    from_arrays = RandPatch(**AUGMENTATION).set_random_state(5)(IMAGE.as_tensor(), LABEL.as_tensor())
    torch.testing.assert_close(from_arrays, RandPatchd(RandPatch(**AUGMENTATION)).set_random_state(5)({"image": SCAN}))


def test_point_types_follow_their_probabilities_and_missing_types_are_skipped():
    sampler = RandPatch((8, 8, 8), shares={"lesion": 0.3, "tissue": 0.7}, jitter=0).set_random_state(0)
    assert np.mean([sampler(SCAN)["label"].any() for _ in range(200)]) == pytest.approx(0.3, abs=0.1)
    negative_scan = LabeledScan.prepare(IMAGE, Volume.zeros(LABEL.grid, np.uint8))
    assert not RandPatch((8, 8, 8), shares={"lesion": 1, "vein": 1})(negative_scan)["label"].any()


@pytest.mark.parametrize(("size", "expected"), [(5, [3, 11.5, 20]), (9, [11.5, 11.5, 11.5])])
def test_pyramid_weights_rise_with_depth_only_in_small_lesions(size, expected):
    (cube,) = find_lesions(Volume(np.ones((size,) * 3), np.diag([0.5, 0.5, 0.5, 1])))
    center = size // 2 + 1
    assert PyramidWeights()(cube).voxels[[1, 2, center], center, center] == pytest.approx(expected)


def test_weights_of_a_truncated_lesion_come_from_the_complete_lesion():
    sampler = RandPatch((9, 9, 9), jitter=0)
    center_mm = SCAN.lesions[0].center_mm
    complete, truncated = (sampler(SCAN, center_mm=center_mm + np.array([shift, 0, 0]))["weight"] for shift in (0, 2))
    assert truncated.max() == pytest.approx(20)
    torch.testing.assert_close(truncated[:, :5], complete[:, 4:])
