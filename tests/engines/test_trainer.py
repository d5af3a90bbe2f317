"""Tests of the CUDA graph training step."""

import copy

import pytest
import torch
from monai.engines import SupervisedTrainer

from mglia_monai.engines.batches import prepare_patch_batch
from mglia_monai.engines.trainer import CUDAGraphTrainer
from mglia_monai.losses.combined import CombinedLoss
from mglia_monai.networks.mglia_net import MGLIANet
from mglia_monai.networks.training_wrapper import TrainingWrapper
from mglia_monai.records.label_classes import LabelClass


def make_batch(size, threshold):
    image = torch.nn.functional.interpolate(torch.rand(4, 3, 4, 4, 4), (size,) * 3, mode="trilinear")
    label = (image[:, :1] > threshold).float()
    vessels = torch.where(image[:, 1:2] > threshold, LabelClass.VEIN, LabelClass.BACKGROUND)
    return {
        "image": image,
        "label": label,
        "weight": 1 + label,
        "vessels": vessels.masked_fill(label > 0, LabelClass.ANEURYSM).byte(),
        "context": torch.rand(4, 3, 16, 16, 16),
        "box": torch.eye(3, 4).expand(4, 3, 4),
    }


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_graph_steps_update_the_weights_as_monais_float32_steps_do():
    torch.manual_seed(0)
    batches = [make_batch(*arguments) for arguments in ((16, 0.9), (24, 0.8), (16, 0.5), (24, 0.3), (16, 0.6))]
    # Shallow, and without the global branch: batch normalization over a few voxels would magnify rounding errors.
    initial = TrainingWrapper(MGLIANet(channels=(8, 16), gate_floor=1, out_channels=3), mosaic_probability=0.7).cuda()
    loss = CombinedLoss(w_global=0, gamma_dice=1, gamma_cross=1, w_vessel=1)
    updates = []
    for trainer_class, amp in ((CUDAGraphTrainer, True), (SupervisedTrainer, False)):
        torch.manual_seed(0)  # The same mosaics for both.
        network = copy.deepcopy(initial)
        optimizer = torch.optim.SGD(network.parameters(), 0.01)
        options = {"prepare_batch": prepare_patch_batch, "epoch_length": len(batches), "amp": amp, "decollate": False}
        trainer_class("cuda", 1, batches, network, optimizer, loss, **options).run()
        pairs = zip(network.parameters(), initial.parameters(), strict=True)
        updates.append(torch.cat([(trained - untrained).flatten() for trained, untrained in pairs]))
    actual, expected = updates
    assert (actual - expected).norm() < 0.05 * expected.norm()
