"""Tests of batch preparation."""

import torch

from mglia_monai.engines.batches import prepare_patch_batch
from mglia_monai.networks.mglia_net import MGLIANet
from mglia_monai.transforms.windowing import CTAWindow


def test_flipped_copies_stay_aligned_with_their_targets_and_context():
    torch.manual_seed(0)
    context = 800 * torch.rand(2, 1, 8, 8, 8)
    box = 0.3 * torch.randn(2, 3, 4)
    size = [16, 24, 32]
    sample_context = MGLIANet().sample_gate
    image = sample_context(context, box, size)
    batch = {"image": image, "label": (image > 400).float(), "weight": image / 100, "context": context, "box": box}
    batch["vessels"] = (image > 600).byte()
    images, (labels, weights, vessels), (contexts, boxes), _ = prepare_patch_batch(
        batch, "cpu", intensity=CTAWindow([(0, 800)]), flip_count=8
    )
    assert len(images.flatten(1).unique(dim=0)) == 16
    torch.testing.assert_close(images[:2], image / 800)
    torch.testing.assert_close(images, sample_context(contexts, boxes, size))
    torch.testing.assert_close(weights, 8 * images)
    assert torch.equal(labels > 0, images > 0.5)
    assert torch.equal(vessels > 0, images > 0.75)
