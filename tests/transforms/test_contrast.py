"""Tests of intensity augmentation."""

import numpy as np
import pytest
import torch
from scipy import ndimage

from mglia_monai.transforms.contrast import RandContrastd

NOISE = torch.from_numpy(np.random.default_rng(0).normal(100, 50, (1, 24, 20, 28))).float()


def augment_image(image, seed=0, **arguments):
    transform = RandContrastd(scale=0, shift_hu=0, noise_probability=0, **arguments).set_random_state(seed)
    return transform({"image": image})["image"]


def test_optional_steps_use_no_random_numbers_by_default():
    reference = np.random.RandomState(3)
    expected = NOISE * (1 + 0.25 * reference.uniform(-1, 1)) + 15 * reference.uniform(-1, 1)
    reference.rand()
    transform = RandContrastd(noise_probability=0).set_random_state(3)
    assert torch.equal(transform({"image": NOISE})["image"], expected)
    assert transform.R.rand() == reference.rand()


def test_enhancement_scales_the_lumen_and_preserves_tissue_and_dense_bone():
    hu = torch.tensor([-1000.0, 0, 40, 240, 440, 1200, 2000]).view(1, 1, 1, -1)
    actual = augment_image(hu, enhancement_probability=1, enhancement_range=(0.5, 0.5))
    assert actual.flatten().tolist() == pytest.approx([-1000, 0, 40, 140, 240, 1200, 2000])
    ramp = torch.arange(-1000.0, 2000).view(1, 1, 1, -1)
    assert (augment_image(ramp, enhancement_probability=1, enhancement_range=(2.5, 2.5)).diff() > 0).all()


def test_blur_and_sharpening_match_scipy():
    interior = np.s_[0, 5:-5, 5:-5, 5:-5]
    blurred = augment_image(NOISE, blur_probability=1, blur_sigma_voxels=0.3)
    np.testing.assert_allclose(blurred[interior], ndimage.gaussian_filter(NOISE, 0.3)[interior], atol=0.01)
    added = (augment_image(NOISE, sharpen_probability=1) - NOISE).numpy()[interior]
    high_frequencies = (NOISE.numpy() - ndimage.gaussian_filter(NOISE, 1))[interior]
    amount = added.std() / high_frequencies.std()
    assert 0 < amount <= 0.8
    np.testing.assert_allclose(added, amount * high_frequencies, atol=0.05)


def test_thick_slices_smooth_one_random_axis_and_preserve_the_mean():
    axes = set()
    for seed in range(12):
        image = augment_image(NOISE, seed, thick_slice_probability=1, slice_thickness_voxels=4)[0]
        roughness = np.array([image.diff(dim=axis).std() for axis in range(3)])
        axes.add(roughness.argmin())
        assert np.sort(roughness)[1] == pytest.approx(roughness.max(), rel=0.1)
        assert image.mean() == pytest.approx(NOISE.mean(), abs=0.5)
    assert axes == {0, 1, 2}


def test_correlated_noise_is_correlated_and_within_its_limit():
    noise = augment_image(torch.zeros_like(NOISE), 1, correlated_noise_probability=1, correlated_noise_hu=10)[0]
    assert 0 < noise.std() <= 10
    assert np.corrcoef(noise[1:].flatten(), noise[:-1].flatten())[0, 1] > 0.05


def test_clipping_applies_to_image_and_context():
    transform = RandContrastd(clip_probability=1, clip_windows_hu=[(66, 158)])
    result = transform({"image": NOISE, "context": 2 * NOISE})
    assert [(result[key].min(), result[key].max()) for key in ("image", "context")] == [(66, 158)] * 2


@pytest.mark.parametrize("arguments", [{"blur_probability": 2}, {"enhancement_range": (1, 0.5)}])
def test_invalid_argument_is_named_in_the_error(arguments):
    with pytest.raises(ValueError, match=f"`{next(iter(arguments))}`.*got"):
        RandContrastd(**arguments)
