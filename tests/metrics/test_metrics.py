"""The metrics against scikit-learn, MONAI and direct computations."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.metrics import compute_hausdorff_distance
from sklearn import metrics as sklearn
from support import make_random_mask

from mglia_monai.geometry.lesions import find_lesions
from mglia_monai.geometry.size_classes import SIZE_CLASSES
from mglia_monai.geometry.volume import Volume
from mglia_monai.metrics import ranking
from mglia_monai.metrics.agreement import compute_agreement
from mglia_monai.metrics.comparison import Comparison
from mglia_monai.metrics.counts import (
    compute_counts,
    compute_lesion_counts,
    compute_metrics,
    compute_voxel_counts,
    sum_counts,
)
from mglia_monai.metrics.froc import Froc, compute_froc_steps
from mglia_monai.metrics.matching import POINT_RULE
from mglia_monai.metrics.protocols import PROTOCOLS
from mglia_monai.records.point_label import PointLabel

SEEDS = st.integers(0, 10**6)


def compare_masks(label, prediction, spacing_mm=(1, 1, 1), protocol_name="default"):
    protocol = PROTOCOLS[protocol_name]
    affine = np.diag([*spacing_mm, 1])
    ground_truth = protocol.extract_lesions(Volume(label, affine))[1]
    return Comparison(ground_truth, protocol.extract_lesions(Volume(prediction, affine))[1], protocol.rule)


def make_bar_mask(*index_ranges, width=1):
    """Return a mask with a bar along the first axis for each (start, stop)."""
    mask = np.zeros((100, width, width), bool)
    for start, stop in index_ranges:
        mask[start:stop] = True
    return mask


@given(SEEDS, st.lists(st.tuples(st.integers(0, 6), st.integers(0, 6)), min_size=1, max_size=4))
def test_voxel_metrics_match_scikit_learn_and_monai(seed, sphere_counts):
    spacing_mm = np.random.default_rng(seed).uniform(0.3, 1.5, 3).tolist()
    pairs = [
        (
            make_random_mask([seed, index], count=label_count),
            np.roll(make_random_mask([seed, index], count=count), 1, 0),
        )
        for index, (label_count, count) in enumerate(sphere_counts)
    ]
    actual = compute_metrics(sum_counts([compute_counts(compare_masks(*pair, spacing_mm)) for pair in pairs]))["voxel"]

    labels, predictions = (np.ravel(masks) for masks in zip(*pairs, strict=True))
    references = {"precision": sklearn.precision_score, "recall": sklearn.recall_score, "dice": sklearn.f1_score}
    for name, reference in references.items():
        assert actual[name] == pytest.approx(reference(labels, predictions, zero_division=np.nan), nan_ok=True)
        scan_values = [reference(label.ravel(), mask.ravel(), zero_division=0) for label, mask in pairs if label.any()]
        assert actual[f"{name}_per_scan"] == pytest.approx(np.mean(scan_values or np.nan), nan_ok=True)
    distances_mm = [
        compute_hausdorff_distance(
            *(torch.tensor(mask)[None, None] for mask in pair), True, percentile=95, spacing=spacing_mm
        ).item()
        for pair in pairs
        if pair[0].any() and pair[1].any()
    ]
    assert actual["hd95_mm"] == pytest.approx(np.mean(distances_mm or np.nan), abs=1e-4, nan_ok=True)
    assert actual["hd95_undefined_scans"] == sum(label.any() != mask.any() for label, mask in pairs)


@pytest.mark.parametrize(
    ("label", "prediction", "true_positive_count", "false_positive_count"),
    [
        pytest.param([(0, 19)], [(0, 1)], 1, 0, id="minimum Dice"),
        pytest.param([(0, 20)], [(0, 1)], 0, 1, id="below minimum Dice"),
        pytest.param([(0, 10)], [(0, 4), (5, 10)], 1, 1, id="two predictions of one lesion"),
        pytest.param([(0, 4), (5, 10)], [(0, 10)], 1, 0, id="one prediction of two lesions"),
        pytest.param([(0, 10), (11, 30)], [(0, 2), (4, 30)], 2, 0, id="highest Dice first"),
        pytest.param([], [(0, 3)], 0, 1, id="no lesion"),
    ],
)
def test_dice_matching_is_one_to_one(label, prediction, true_positive_count, false_positive_count):
    counts = compute_counts(compare_masks(make_bar_mask(*label), make_bar_mask(*prediction)))
    assert (counts["found"], counts["false_positives"]) == (true_positive_count, false_positive_count)


@pytest.mark.parametrize(
    ("points_mm", "expected_matches"),
    [
        pytest.param([6.0], {0: 0}, id="inside"),
        pytest.param([2.75], {0: 0}, id="2 mm from the face"),
        pytest.param([2.7], {}, id="over 2 mm from the face"),
        pytest.param([5.0, 6.2], {1: 0}, id="the more central of two points inside"),
        pytest.param([8.4, 6.0], {0: 1, 1: 0}, id="nearest pair first"),
    ],
)
def test_point_matching_is_one_to_one_within_2_mm(points_mm, expected_matches):
    # The bars span 4.75 to 7.75 mm and 9.75 to 12.25 mm.
    predictions = find_lesions(Volume(make_bar_mask((10, 16), (20, 25)), np.diag([0.5, 3, 3, 1])))
    comparison = Comparison([PointLabel((r_mm, 0, 0)) for r_mm in points_mm], predictions, POINT_RULE)
    assert {
        index: match.prediction_index for index, match in comparison.ground_truth_matches.items()
    } == expected_matches


def test_true_positive_has_the_size_class_of_its_lesion():
    # The lesions are small, medium and large. The first prediction is large, and matches the small lesion.
    label = make_bar_mask((0, 2), (20, 25), (30, 42))
    comparison = compare_masks(label, make_bar_mask((0, 12), (50, 55), (60, 80)))
    counts = [compute_counts(comparison, size) for size in SIZE_CLASSES]
    actual = [(values["lesions"], values["found"], values["false_positives"]) for values in counts]
    assert actual == [(1, 1, 0), (1, 0, 1), (1, 0, 1)]


@given(SEEDS)
def test_size_class_counts_sum_to_overall_counts(seed):
    prediction = np.roll(make_random_mask(seed, count=8), 2, 1)
    comparison = compare_masks(make_random_mask(seed, count=5), prediction, (0.9, 0.9, 1.2))
    totals = sum_counts([compute_counts(comparison, size) for size in SIZE_CLASSES])
    overall = compute_counts(comparison)
    for name in ("lesions", "found", "false_positives", "labeled_overlap_voxels", "predicted_voxels"):
        assert totals[name] == overall[name]


def test_glia_net_protocol_closes_masks_and_drops_small_components():
    # The label's gap of 6 voxels is closed. The last component of each mask has 9 voxels, and is dropped.
    label = make_bar_mask((0, 10), (16, 30), (90, 91), width=3)
    prediction = make_bar_mask((9, 12), (19, 22), (60, 63), (80, 81), width=3)
    counts = compute_counts(compare_masks(label, prediction, protocol_name="glia-net"))
    assert (counts["lesions"], counts["found"], counts["false_positives"]) == (1, 1, 1)


def test_hd95_uses_the_assumed_spacing():
    comparison = compare_masks(make_bar_mask((0, 1)), make_bar_mask((10, 11)), spacing_mm=(2, 2, 2))
    assert [compute_voxel_counts(comparison, None, spacing_mm)["hd95_sum"] for spacing_mm in (None, 0.5)] == [20, 5]


@pytest.mark.parametrize(("mean_logit", "logit_scale"), [(0, 3), (-14, 0.5), (11, 1), (0, 0.01), (-30, 20)])
@pytest.mark.parametrize("decimals", [None, 2])
def test_histogram_auc_and_ap_match_scikit_learn(mean_logit, logit_scale, decimals):
    rng = np.random.default_rng(0)
    label = rng.random(200_000) < 0.003
    logits = mean_logit + logit_scale * (rng.normal(size=label.shape) + 2 * label)
    probability = torch.tensor(logits).sigmoid().float().numpy()
    if decimals:
        probability = probability.round(decimals)
    histograms = (ranking.compute_histogram(probability[selection]) for selection in (label, ~label))
    auc, average_precision = ranking.compute_auc_and_ap(*histograms)
    assert auc == pytest.approx(sklearn.roc_auc_score(label, probability), abs=1e-3)
    assert average_precision == pytest.approx(sklearn.average_precision_score(label, probability), abs=1e-3)


@given(SEEDS)
def test_weighted_auc_matches_scikit_learn_with_ties(seed):
    rng = np.random.default_rng(seed)
    scores = rng.random(12).round(1)
    is_positive = np.arange(12) < 5
    weights = rng.integers(1, 4, (3, 12))
    expected = [sklearn.roc_auc_score(is_positive, scores, sample_weight=row) for row in weights]
    assert ranking.compute_weighted_auc(scores, is_positive, ~is_positive, weights) == pytest.approx(expected)


@given(SEEDS)
def test_agreement_matches_the_statistics_of_the_repeated_differences(seed):
    rng = np.random.default_rng(seed)
    scan_pairs = [rng.uniform(2, 12, (lesion_count, 2)) for lesion_count in (2, 0, 3)]
    differences = np.diff(np.concatenate([scan_pairs[0], scan_pairs[0], scan_pairs[2]]))
    actual = compute_agreement(scan_pairs, np.array([[2, 1, 1]]))
    assert actual["bias"] == pytest.approx(differences.mean())
    assert actual["mean_absolute_error"] == pytest.approx(np.abs(differences).mean())
    assert actual["lower_limit"] == pytest.approx(differences.mean() - 1.96 * differences.std(ddof=1))


@given(SEEDS, st.sampled_from([None, *SIZE_CLASSES]), st.booleans())
def test_froc_points_equal_a_rescoring_at_each_threshold(seed, size, has_points):
    rng = np.random.default_rng(seed)
    slabs = np.arange(16) % 4 > 0  # Splits the predictions into components that compete for one lesion.
    scans = [
        compare_masks(make_random_mask([seed, index]), make_random_mask([seed, index], count=6) & slabs)
        for index in range(2)
    ]
    if has_points:
        scans = [
            Comparison(
                [PointLabel(tuple(lesion.center_mm), 5) for lesion in scan.ground_truth], scan.predictions, POINT_RULE
            )
            for scan in scans
        ]
    scan_scores = [rng.random(len(scan.predictions)).round(1) for scan in scans]
    steps = [compute_froc_steps(scan, scores)[size] for scan, scores in zip(scans, scan_scores, strict=True)]
    froc = Froc(steps, [compute_lesion_counts(scan, size)["lesions"] for scan in scans], [True, True])
    for threshold, rate, sensitivity in zip(froc.thresholds, *froc.compute_points(np.ones(2)), strict=True):
        rescored = [
            Comparison(
                scan.ground_truth, [scan.predictions[index] for index in np.flatnonzero(scores >= threshold)], scan.rule
            )
            for scan, scores in zip(scans, scan_scores, strict=True)
        ]
        totals = sum_counts([compute_lesion_counts(scan, size) for scan in rescored])
        assert rate == totals["false_positives"] / 2
        assert sensitivity == pytest.approx(totals["found"] / (totals["lesions"] or np.nan), nan_ok=True)
