"""Tests of the combined loss against values that are computed from its equations."""

from math import exp, log

import pytest
import torch
from monai.losses import DiceLoss

from mglia_monai.losses.combined import CombinedLoss
from mglia_monai.records.label_classes import LabelClass

PROBABILITIES = [[0.9, 0.8, 0.6, 0.7, 0.2, 0.1], [0.3, 0.1, 0.2, 0.05, 0.4, 0.01]]
LABELS = [[1, 1, 1, 1, 0, 0], [0, 0, 0, 0, 0, 0]]
WEIGHTS = [[3, 20, 11.5, 3, 1, 1], [1, 1, 1, 1, 1, 1]]


def make_batch(rows):
    return torch.tensor(rows, dtype=torch.float32).reshape(2, 1, 1, 2, 3)


def evaluate_loss(loss, patch_probabilities=(0.7, 0.4)):
    patch_logits = None if patch_probabilities is None else torch.tensor(patch_probabilities).logit()
    return loss(([make_batch(PROBABILITIES).logit()], patch_logits), (make_batch(LABELS), make_batch(WEIGHTS))).item()


def test_default_loss_equals_equations_1_to_5():
    global_term = -(log(0.7) + log(1 - 0.4)) / 2
    dice_term = ((-log((2 * 3.0 + 1) / (4 + 3.3 + 1))) ** 0.3 + (-log(1 / (1.06 + 1))) ** 0.3) / 2
    voxels = [voxel for rows in zip(PROBABILITIES, LABELS, WEIGHTS, strict=True) for voxel in zip(*rows, strict=True)]
    cross_term = sum(w * (-(y * log(p) + (1 - y) * log(1 - p))) ** 0.3 for p, y, w in voxels) / 12
    assert evaluate_loss(CombinedLoss()) == pytest.approx(0.1 * global_term + 0.2 * dice_term + 0.8 * cross_term)
    assert evaluate_loss(CombinedLoss(w_global=2, w_local=3, w_dice=5, w_cross=7)) == pytest.approx(
        2 * global_term + 3 * (5 * dice_term + 7 * cross_term)
    )
    assert evaluate_loss(CombinedLoss(), None) == pytest.approx(0.2 * dice_term + 0.8 * cross_term)


def test_linear_dice_is_the_mean_of_per_patch_and_pooled_dice():
    loss = CombinedLoss(w_global=0, w_dice=1, w_cross=0, gamma_dice=1, dice_form="linear")
    assert evaluate_loss(loss) == pytest.approx(((1 - 7 / 8.3) + (1 - 7 / (8.3 + 1.06))) / 2)


def test_plain_tensors_give_monais_dice_for_one_and_two_channels():
    torch.manual_seed(0)
    logits = torch.randn(1, 2, 4, 4, 4)
    label = (torch.rand(1, 1, 4, 4, 4) > 0.5).long()
    reference = DiceLoss(include_background=False, to_onehot_y=True, softmax=True, smooth_nr=1, smooth_dr=1)
    expected = reference(logits, label)
    loss = CombinedLoss(w_dice=1, w_cross=0, gamma_dice=1, dice_form="linear")
    torch.testing.assert_close(loss(logits, label), expected)
    torch.testing.assert_close(loss(logits, torch.cat([1 - label, label], 1)), expected)
    torch.testing.assert_close(loss(logits[:, 1:] - logits[:, :1], label), expected)


@pytest.mark.parametrize(("voxel_count", "expected"), [(3, -log(0.25)), (4, -log(0.75))])
def test_patch_is_positive_above_three_voxels(voxel_count, expected):
    label = (torch.arange(8) < voxel_count).float().reshape(1, 1, 2, 2, 2)
    assert CombinedLoss().compute_global_term(torch.tensor([log(3)]), label).item() == pytest.approx(expected)


def test_cross_term_is_accurate_for_confident_background():
    label = torch.zeros(1, 1, 2, 2, 2)
    actual = CombinedLoss().compute_cross_term(label - 20, label, label + 1).item()
    assert actual == pytest.approx(exp(-20) ** 0.3, rel=1e-4)


def test_coarse_levels_use_the_max_pooled_label():
    label = torch.zeros(1, 1, 2, 2, 2)
    label[..., 0, 0, 0] = 1
    level_logits = [torch.zeros_like(label), torch.full((1, 1, 1, 1, 1), log(3))]
    loss = CombinedLoss(w_dice=0, w_cross=1, gamma_cross=1, level_weights=(1, 0.5))
    assert loss((level_logits, None), label).item() == pytest.approx(log(2) - 0.5 * log(0.75))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("dice_form", ["log", "linear"])
@pytest.mark.parametrize("confidence", [30, 1e4, -1e4])
@pytest.mark.parametrize("label_value", [0, 1])
def test_loss_and_gradients_are_finite_for_extreme_logits(dtype, dice_form, confidence, label_value):
    label = torch.zeros(2, 1, 48, 48, 48)  # The voxel count exceeds the maximum of float16.
    label[0, :, :42] = label_value
    logits = ((2 * label - 1) * confidence).to(dtype).requires_grad_()
    patch_logits = torch.tensor([confidence, -confidence], dtype=dtype, requires_grad=True)
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        value = CombinedLoss(dice_form=dice_form)(([logits], patch_logits), (label, 1 + 19 * label))
    value.backward()
    assert value.dtype == torch.float32
    assert all(tensor.isfinite().all() for tensor in (value, logits.grad, patch_logits.grad))


@pytest.mark.parametrize(
    "arguments",
    [{"w_dice": -1}, {"w_vessel": -1}, {"gamma_cross": 0}, {"smooth": 0}, {"dice_form": "x"}, {"level_weights": ()}],
)
def test_invalid_argument_is_named_in_the_error(arguments):
    with pytest.raises(ValueError, match=f"`{next(iter(arguments))}`.*got"):
        CombinedLoss(**arguments)


def test_peak_term_uses_the_maximum_logits_of_lesion_and_background_blocks():
    label = torch.zeros(2, 1, 32, 32, 32)
    label[0, 0, 8:12, 8:12, 8:12] = 1
    logits = torch.full_like(label, -40.0)
    logits[0, 0, 9, 9, 9] = 2
    logits[0, 0, 20, 20, 20] = -1
    logits[1, 0, 5, 5, 5] = 3
    logits[0, 0, 13, 9, 9] = 9  # Adjacent to the lesion.
    logits[1, 0, 0, 9, 9] = 9  # On the patch boundary.
    loss = CombinedLoss(w_dice=0, w_cross=0, w_peak=3, level_weights=(1, 0.5))
    expected = (log(1 + exp(-2)) + log(1 + exp(-1)) + log(1 + exp(3))) / 2
    assert loss(([logits, torch.max_pool3d(logits, 2)], None), label).item() == pytest.approx(3 * 1.5 * expected)


def test_vessel_term_is_masked_cross_entropy_plus_dice():
    vessels = torch.tensor(list(LabelClass), dtype=torch.uint8).view(1, 1, 1, 1, 6)
    label = (vessels == LabelClass.ANEURYSM).float()
    artery = [0.1, 0.8, 0.7, 0.4, 0.99, 0.99]
    vein = [0.2, 0.1, 0.3, 0.6, 0.99, 0.99]
    logits = torch.tensor([[0.5] * 6, artery, vein]).logit().view(1, 3, 1, 1, 6)
    artery_term = -log(0.9 * 0.8 * 0.7 * 0.6) / 4 + 1 - (2 * 1.5 + 1) / (2.0 + 2 + 1)
    vein_term = -log(0.8 * 0.9 * 0.7 * 0.6) / 4 + 1 - (2 * 0.6 + 1) / (1.2 + 1 + 1)
    loss = CombinedLoss(w_dice=0, w_cross=0, w_vessel=3)
    assert loss(logits, (label, label + 1, vessels)).item() == pytest.approx(3 * (artery_term + vein_term) / 2)
    assert loss(logits, (label, label + 1, torch.full_like(vessels, LabelClass.UNLABELED))).item() == 0
    assert loss(logits[:, :1], (label, label + 1, vessels)).item() == 0


def test_coarse_vessel_target_is_unknown_only_without_a_labeled_voxel_of_that_class():
    vessels = torch.zeros(1, 1, 2, 2, 6, dtype=torch.uint8)
    vessels[0, 0, 0, 0, [0, 2]] = LabelClass.UNLABELED
    vessels[0, 0, 1, 1, 1] = LabelClass.ARTERY
    label = torch.zeros(vessels.shape)
    coarse = torch.zeros(1, 3, 1, 1, 3, requires_grad=True)
    loss = CombinedLoss(w_dice=0, w_cross=0, w_vessel=1, level_weights=(1, 1))
    loss(([torch.zeros(1, 3, 2, 2, 6), coarse], None), (label, label + 1, vessels)).backward()
    assert coarse.grad[0, 1:, 0, 0].sign().tolist() == [[-1, 0, 1], [0, 0, 1]]


def test_ignored_voxels_affect_no_term():
    torch.manual_seed(0)
    vessels = torch.zeros(2, 1, 32, 32, 32, dtype=torch.uint8)
    vessels[:, :, 16:24, 16:24, 16:24] = LabelClass.IGNORED
    vessels[0, :, 4:8, 4:8, 4:8] = LabelClass.ANEURYSM
    label = (vessels == LabelClass.ANEURYSM).float()
    level_logits = [torch.randn(2, 3, size, size, size, requires_grad=True) for size in (32, 16)]
    patch_logits = torch.zeros(2, requires_grad=True)
    loss = CombinedLoss(w_peak=1, w_vessel=1, level_weights=(1, 1))
    loss((level_logits, patch_logits), (label, label + 1, vessels)).backward()
    for logits, step in zip(level_logits, (1, 2), strict=True):
        is_ignored = vessels[..., ::step, ::step, ::step] == LabelClass.IGNORED
        assert torch.equal(logits.grad == 0, is_ignored.expand_as(logits))
    assert patch_logits.grad.sign().tolist() == [-1, 0]
