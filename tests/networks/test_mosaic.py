"""Tests of tiled batches."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mglia_monai.networks.mglia_net import MGLIANet
from mglia_monai.networks.mosaic import Mosaic
from mglia_monai.networks.training_wrapper import TrainingWrapper
from mglia_monai.networks.unet import UNet3D

sizes = st.tuples(*[st.integers(1, 3)] * 3)


@given(sizes, sizes, st.integers(1, 2))
def test_join_tiles_the_patches_and_split_inverts_it_at_any_resolution(counts, size, channel_count):
    patches = torch.arange(math.prod(counts) * channel_count * math.prod(size)).view(-1, channel_count, *size).float()
    tiles = patches.numpy().reshape(*counts, channel_count, *size)
    tiled = Mosaic(*counts).join_patches(patches)
    np.testing.assert_array_equal(tiled[0], np.block([[list(row) for row in plane] for plane in tiles]))
    upsample = torch.nn.Upsample(scale_factor=2)
    assert torch.equal(Mosaic(*counts).split_patches(upsample(tiled)), upsample(patches))


@pytest.mark.parametrize(
    ("patch_count", "expected"), [(1, (1, 1, 1)), (7, (1, 1, 7)), (12, (2, 2, 3)), (64, (4, 4, 4))]
)
def test_sampled_layout_is_closest_to_a_cube_in_any_axis_order(patch_count, expected):
    torch.manual_seed(0)
    layouts = np.array([Mosaic.sample_layout(patch_count) for _ in range(30)])
    assert (np.sort(layouts) == expected).all()
    assert (layouts.max(0) == max(expected)).all()


@pytest.mark.parametrize("network_class", [MGLIANet, UNet3D])
def test_tiling_changes_outputs_only_near_the_shared_face(network_class):
    torch.manual_seed(0)
    network = network_class(channels=(8, 8, 8)).eval()
    inputs = torch.rand(2, 3, 32, 32, 32), torch.rand(2, 3, 16, 16, 16), torch.eye(3, 4).expand(2, 3, 4)
    with torch.no_grad():
        separate, tiled = (TrainingWrapper(network)(*inputs, mosaic)[0][0] for mosaic in (Mosaic(), Mosaic(y=2)))
        randomly_tiled = TrainingWrapper(network, mosaic_probability=1)(*inputs)[0][0]
    is_changed = (separate - tiled).abs().amax((1, 2, 4)) > 1e-5
    assert is_changed[0, -1] and is_changed[1, 0]
    assert not is_changed[0, :8].any() and not is_changed[1, 24:].any()
    assert not torch.allclose(separate, randomly_tiled, atol=1e-5)
