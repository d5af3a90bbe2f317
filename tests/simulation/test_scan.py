import numpy as np
import pytest
from scipy import ndimage

from mglia_monai.geometry.lesions import find_lesions
from mglia_monai.records.label_classes import LabelClass
from mglia_monai.simulation import scan
from mglia_monai.simulation.scan import DISTRACTORS, simulate_scan

SMALL_FIELD_MM = (64, 56, 40)


@pytest.mark.parametrize(("seed", "count"), [(0, 0), (1, 1), (2, 3), (3, 4)])
def test_each_aneurysm_is_one_enhanced_sac_on_an_artery(seed, count):
    image, label = (volume.voxels for volume in simulate_scan(seed, count, SMALL_FIELD_MM, (3, 9), ()))
    sacs, sac_count = ndimage.label(label, np.ones((3, 3, 3)))
    assert sac_count == count
    enhanced, _ = ndimage.label(image > 130)
    for sac in (sacs == index + 1 for index in range(count)):
        assert 150 < np.median(image[sac]) < 700
        assert (enhanced == np.bincount(enhanced[sac]).argmax()).sum() > 1.5 * sac.sum()


def test_complete_head_has_air_brain_bone_and_noise(head):
    hu = head[0].voxels
    brain_hu = hu[tuple(slice(size // 2, size // 2 + 30) for size in hu.shape)]
    assert hu.dtype == np.int16
    assert hu[0, 0, -1] < -900
    assert (hu > 800).mean() > 0.02
    assert 20 < np.median(brain_hu) < 55
    assert 2 < np.median(np.abs(brain_hu - np.median(brain_hu))) < 25


@pytest.mark.parametrize("sizes_mm", [(2, 3), (18, 25)])
def test_aneurysm_diameter_is_within_sizes_mm(sizes_mm):
    (lesion,) = find_lesions(simulate_scan(4, 1, (80, 70, 60), sizes_mm, ())[1])
    assert sizes_mm[0] - 0.6 <= lesion.max_diameter_mm <= sizes_mm[1] + 0.6


@pytest.fixture(scope="module")
def scan_without_distractors():
    return simulate_scan(6, 0, (70, 90, 60), distractors=(), vessels=True)


@pytest.mark.parametrize("name", DISTRACTORS)
def test_distractor_raises_attenuation_and_has_expected_class(name, scan_without_distractors):
    reference, _ = scan_without_distractors
    image, labels = simulate_scan(6, 0, (70, 90, 60), distractors=[name], vessels=True)
    before, after = (ndimage.gaussian_filter(volume.voxels.astype(np.float32), 1.2) for volume in (reference, image))
    is_raised = after - before > {"blood": 18, "metal": 1000}.get(name, 30)
    if name != "contact":  # `contact` preserves bone beside the arteries; the others replace soft tissue.
        is_raised &= before < 120
    assert is_raised.sum() > 10
    assert not (labels.voxels == LabelClass.ANEURYSM).any()
    assert (labels.voxels == LabelClass.VEIN).any() == (name in ("veins", "glands"))


@pytest.mark.parametrize("seed", [0, 1])
def test_vessel_labels_cover_enhanced_voxels_and_leave_image_and_aneurysms_unchanged(seed):
    arguments = (seed, 2, (60, 70, 50), (3, 8), ("veins", "loops", "infundibula"))
    expected_image, expected_mask = simulate_scan(*arguments)
    image, labels = simulate_scan(*arguments, vessels=True)
    np.testing.assert_array_equal(image.voxels, expected_image.voxels)
    np.testing.assert_array_equal(labels.voxels == LabelClass.ANEURYSM, expected_mask.voxels)
    assert np.median(image.voxels[labels.voxels == LabelClass.ARTERY]) > 150
    assert np.median(image.voxels[labels.voxels == LabelClass.VEIN]) > 70
    brain = (slice(None), slice(image.voxels.shape[1] // 3, None), slice(3 * image.voxels.shape[2] // 4, None))
    is_enhanced = image.voxels[brain] > 160  # The posterosuperior part of this field has no bone.
    assert is_enhanced.sum() > 50
    assert (labels.voxels[brain][is_enhanced] > 0).mean() > 0.85


def test_calcifications_and_metal_are_background():
    image, labels = simulate_scan(2, 0, SMALL_FIELD_MM, distractors=("calcium", "metal"), vessels=True)
    is_saturated = ndimage.binary_erosion(image.voxels > 2500)
    assert is_saturated.any()
    assert not labels.voxels[is_saturated].any()


@pytest.mark.parametrize("probability", ["_SKULL_STRIPPED_PROBABILITY", "_DEFACED_PROBABILITY"])
def test_deidentification_erases_bone_and_preserves_aneurysms(monkeypatch, probability):
    sample_scanner = scan.sample_scanner
    monkeypatch.setattr(scan, "sample_scanner", lambda _, rng: sample_scanner((50, 130, 70), rng))
    monkeypatch.setattr(scan, "_SKULL_STRIPPED_PROBABILITY", 0)
    monkeypatch.setattr(scan, "_DEFACED_PROBABILITY", 0)
    original, original_labels = simulate_scan(1, 2, None, distractors=(), vessels=True)
    monkeypatch.setattr(scan, probability, 1)
    image, labels = simulate_scan(1, 2, None, distractors=(), vessels=True)
    is_erased = image.voxels != original.voxels
    is_aneurysm = original_labels.voxels == LabelClass.ANEURYSM
    assert is_erased[original.voxels > 800].mean() > (0.6 if "SKULL" in probability else 0.05)
    assert np.unique(image.voxels[is_erased]).tolist() in ([0], [-1024])
    assert not labels.voxels[is_erased].any()
    assert is_aneurysm.any()
    assert not is_erased[ndimage.binary_dilation(is_aneurysm, iterations=2)].any()


def test_long_field_includes_lungs_and_aorta():
    image, labels = simulate_scan(0, 0, (150, 60, 440), distractors=(), vessels=True)
    chest = (..., slice(image.voxels.shape[2] // 12))
    assert (np.abs(image.voxels[chest] + 850) < 80).mean() > 0.15
    artery_depth_mm = ndimage.distance_transform_edt(labels.voxels[chest], labels.grid.spacing_mm)
    assert artery_depth_mm.max() > 8
    assert np.median(image.voxels[chest][artery_depth_mm > 4]) > 180
