"""Tests of postprocessing."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from mglia_monai.geometry.volume import Volume
from mglia_monai.transforms.lesion_mask import LesionMask, LesionMaskd


def test_components_below_threshold_or_minimum_volume_are_removed():
    probability = np.zeros((12, 8, 8), np.float32)
    probability[0:2, :2, :2] = 0.9
    probability[4:6, :2, :1] = 0.9
    probability[8:, :4, :4] = 0.5
    prediction = Volume(probability, np.diag([0.5, 0.5, 1, 1])).as_tensor()
    result = LesionMaskd("pred", threshold=0.5, min_volume_mm3=2)({"pred": prediction})
    assert result["pred"].dtype == torch.uint8
    assert torch.equal(result["pred"].affine, prediction.affine)
    assert result["pred"].sum() == result["pred"][0, :2, :2, :2].sum() == 8
    assert result["pred_probability"] is prediction


@given(st.integers(0, 10**6), st.sampled_from([0.1, 0.3, 0.6, 0.9]))
def test_threshold_selects_candidates_contoured_at_half_their_score(seed, threshold):
    scores = np.random.default_rng(seed).uniform(0.02, 1, 5)
    distance = np.linalg.norm(np.indices((11, 11, 11)) - 5, axis=0)
    probability = np.concatenate([score * (1 - distance / 4.9).clip(0) for score in scores]).astype(np.float32)
    result = LesionMaskd("pred", threshold, outline=0.5)({"pred": Volume(probability, np.eye(4)).as_tensor()})
    expected_mask = np.concatenate([(distance < 2.45) & (score > threshold) for score in scores])
    np.testing.assert_array_equal(result["pred"][0], expected_mask)
    assert [candidate.score for candidate in result["pred_candidates"]] == pytest.approx(scores[scores > 0.1])
    expected_scores = scores[(scores > 0.1) & (scores <= threshold)]
    assert [candidate.score for candidate in result["pred_subthreshold"]] == pytest.approx(expected_scores)


@given(st.integers(0, 10**6), st.sampled_from([0.05, 0.2, 0.7]))
def test_mask_without_outline_is_the_thresholded_probability(seed, threshold):
    probability = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(14, 12, 10)), 1) * 5
    prediction = Volume(probability.clip(0, 1).astype(np.float32), np.eye(4)).as_tensor()
    assert torch.equal(LesionMask(threshold)(prediction).bool(), prediction > threshold)
