"""Tests of our transforms together with MONAI's."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from monai import transforms as stock
from monai.data import CacheDataset, DataLoader
from support import make_sphere, save_nifti

from mglia_monai.geometry.volume import Volume
from mglia_monai.losses import CombinedLoss
from mglia_monai.networks import MGLIANet
from mglia_monai.records.label_classes import LabelClass
from mglia_monai.transforms import CTAWindowd, RandContrastd, RandPatch, RandPatchd, RandWarpd, align_targets
from mglia_monai.utils.errors import InputError

KEYS = ["image", "label"]
SIZE = (24, 20, 16)
NEAREST = {"mode": "nearest", "prob": 1}


@pytest.fixture
def patch():
    """A patch whose image channels are copies of its label, its weights, its vein mask and its voxel coordinates."""
    label = torch.from_numpy(make_sphere(SIZE, (9, 8, 7), 4)).float()[None]
    coordinates = torch.from_numpy(np.indices(SIZE, np.float32))
    weight = 1 + label * (1 + coordinates[:1])
    vessels = label.byte()
    vessels[:, 15:19, 5:15, 4:8] = LabelClass.VEIN
    image = torch.cat([label, weight, vessels == LabelClass.VEIN, coordinates])
    return {"image": image, "label": label, "weight": weight, "vessels": vessels} | {
        "affine": torch.eye(4, dtype=torch.float64),
        "box": torch.eye(3, 4),
    }


@pytest.mark.parametrize(
    "transform",
    [
        stock.RandFlipd(KEYS, 1, 0),
        stock.RandFlipd([*KEYS, "weight"], 1, 1),
        stock.RandFlipd(KEYS, 1, 2, lazy=True),
        stock.RandRotate90d(KEYS, 1, 1, (0, 2)),
        stock.RandSpatialCropd(KEYS, (16, 16, 12)),
        stock.RandRotated(KEYS, 0.5, 0.5, 0.5, **NEAREST),
        stock.RandAffined(KEYS, rotate_range=0.5, translate_range=3, padding_mode="zeros", **NEAREST),
        stock.Rand3DElasticd(KEYS, (4, 5), (50, 60), **NEAREST),
        stock.OneOf([stock.Compose([stock.RandAxisFlipd(KEYS, 1)])]),
    ],
    ids=lambda transform: type(transform).__name__,
)
def test_stock_transform_moves_weights_and_classes_with_the_image(patch, transform):
    result = align_targets(stock.Compose([transform])).set_random_state(1)(patch)
    label, weight, is_vein = torch.as_tensor(result["image"])[:3]
    assert label.any()
    assert not torch.equal(label, patch["label"][0])
    assert torch.equal(result["label"][0], label)
    torch.testing.assert_close(result["weight"][0], weight.clamp(min=1))
    assert torch.equal(result["vessels"][0] == LabelClass.VEIN, is_vein > 0)
    assert torch.equal(result["vessels"][0] == LabelClass.ANEURYSM, label > 0)
    assert torch.equal(result["vessels"][0] == LabelClass.UNLABELED, weight == 0)


def test_affine_and_box_follow_a_stock_transform(patch):
    augmentation = stock.Compose([stock.RandRotated(KEYS, 0.4, 0.4, 0.4, 1), stock.RandFlipd(KEYS, 1, 0)])
    augmentation = stock.Compose([stock.CenterSpatialCropd(KEYS, (20, 20, 12)), augmentation])
    result = align_targets(augmentation).set_random_state(0)(patch)
    interior = np.s_[:, 7:13, 7:13, 4:8]
    expected = torch.as_tensor(result["image"])[3:]
    from_affine = Volume(expected[0].numpy(), result["affine"].numpy()).grid.voxel_to_world(
        np.moveaxis(np.indices(expected.shape[1:]), 0, -1)
    )
    np.testing.assert_allclose(np.moveaxis(from_affine, -1, 0)[interior], expected[interior], atol=0.5)
    points = F.affine_grid(result["box"][None], [1, *expected.shape], align_corners=False)
    from_box = F.grid_sample(patch["image"][None, 3:], points, align_corners=False)[0]
    np.testing.assert_allclose(from_box[interior], expected[interior], atol=0.5)
    assert result["label"].unique().tolist() == [0, 1]


def test_alignment_preserves_the_results_of_our_transforms(patch):
    def make_augmentation():
        return stock.Compose([RandWarpd(1), RandContrastd()])

    expected = make_augmentation().set_random_state(2)(patch)
    torch.testing.assert_close(align_targets(make_augmentation()).set_random_state(2)(patch), expected, atol=0, rtol=0)


def test_transform_that_returns_several_patches_is_rejected(patch):
    with pytest.raises(InputError, match="RandSpatialCropSamplesd in `augmentation`"):
        align_targets(stock.RandSpatialCropSamplesd(KEYS, 8, 2))(patch)


@pytest.mark.parametrize(
    "crop", [RandPatchd(RandPatch((16, 16, 16), shares={"lesion": 1})), stock.RandSpatialCropd(KEYS, 16)]
)
def test_transforms_train_a_network_from_a_stock_cache_dataset(tmp_path, crop):
    sac = make_sphere((24, 24, 24), (12, 12, 12), 4)
    case = {
        "image": save_nifti(tmp_path / "image.nii", 300 * sac.astype(np.int16)),
        "label": save_nifti(tmp_path / "label.nii", sac.astype(np.uint8)),
    }
    steps = [stock.LoadImaged(KEYS, ensure_channel_first=True), crop, RandWarpd(0.5), RandContrastd(noise_hu=5)]
    transform = stock.Compose([*steps, stock.RandFlipd(KEYS, 0.5), CTAWindowd("image")]).set_random_state(0)
    (batch,) = DataLoader(CacheDataset([case] * 6, transform, progress=False), batch_size=6)
    assert batch["image"].shape == (6, 3, 16, 16, 16)
    assert len(batch["image"].as_tensor().flatten(1).unique(dim=0)) > 1
    assert ((batch["image"][:, 1:2] > 0.5) == (batch["label"] > 0)).float().mean() > 0.97
    network = MGLIANet()
    CombinedLoss()(network(batch["image"]), batch["label"]).backward()
    assert network.heads[0].weight.grad.abs().max() > 0
