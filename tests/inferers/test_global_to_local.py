"""Tests of inference on complete scans."""

import math
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from monai.inferers import SimpleInferer, SlidingWindowInferer
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation
from support import make_random_mask, make_sphere

from mglia_monai.geometry.grid import Grid
from mglia_monai.geometry.volume import Volume
from mglia_monai.inferers.adapter import InfererAdapter
from mglia_monai.inferers.context import DownsampledContext
from mglia_monai.inferers.global_to_local import GlobalToLocalInferer
from mglia_monai.inferers.planner import WindowPlanner
from mglia_monai.inferers.refinement import CandidateRefinement
from mglia_monai.networks.mglia_net import MGLIANet
from mglia_monai.transforms.windowing import CTAWindow
from mglia_monai.utils.errors import InputError

AFFINE = np.diag([0.5, 0.5, 0.5, 1])
NOISE_SCAN = Volume(np.random.default_rng(0).uniform(0, 400, (32, 32, 32)), AFFINE).as_tensor(5)

seeds = st.integers(0, 10**6)


class IdentityNetwork(torch.nn.Conv3d):
    """A network whose aneurysm probability is its input, in any of the supported channel conventions."""

    def __init__(self, channel_count=1):
        super().__init__(1, 1, 1)
        self.channel_count = channel_count

    def forward(self, x):
        logits = x.logit(1e-6)
        channels = {1: [logits], 2: [x, x + logits]}.get(self.channel_count, [logits] + [x] * (self.channel_count - 1))
        return torch.cat(channels, 1)


class VesselNetwork(IdentityNetwork):
    """A network whose artery and vein probabilities are its two input channels."""

    def forward(self, x):
        return torch.cat([torch.zeros_like(x[:, :1]), x[:, :1], 1 - x[:, 1:]], 1).logit(1e-6)


class GateNetwork(MGLIANet):
    """A network whose logit is its gate, which is the mean of the context over 500 HU."""

    def compute_global_map(self, context):
        return 2 * context

    def segment_window(self, window, gate):
        return torch.nn.functional.interpolate(gate, window.shape[2:], mode="trilinear")


def make_inferer(planner, refinement=None, windows_hu=((0, 1000),)):
    return GlobalToLocalInferer(planner, DownsampledContext(), CTAWindow(windows_hu), False, close_up=refinement)


def make_oblique_ramp(rng, shear):
    steps = Rotation.random(rng=rng).as_matrix() @ [[1, 0, 0], [0, 1, shear], [0, 0, 1]] * rng.uniform(0.4, 1, 3)
    points = apply_affine(from_matvec(steps), np.moveaxis(np.indices(rng.integers(10, 30, 3)), 0, -1))
    return Volume(500 + (points - points.mean((0, 1, 2))) @ rng.uniform(-8, 8, 3), from_matvec(steps, [500, 0, 0]))


@given(seeds, st.sampled_from([0, 0.3]), st.booleans(), st.integers(1, 3))
def test_probabilities_map_back_to_oblique_and_sheared_grids(seed, shear, shrink, channel_count):
    ramp = make_oblique_ramp(np.random.default_rng(seed), shear)
    output = make_inferer(WindowPlanner(core=16, shrink=shrink))(ramp.as_tensor(5), IdentityNetwork(channel_count))
    assert output.shape[:2] == (1, 1)
    actual = output[0, 0].numpy() * 1000
    np.testing.assert_allclose(actual[2:-2, 2:-2, 2:-2], ramp.voxels[2:-2, 2:-2, 2:-2], atol=0.01)
    np.testing.assert_allclose(actual, ramp.voxels, atol=5)


@settings(max_examples=10)
@given(seeds, st.sampled_from([SimpleInferer(), SlidingWindowInferer(24, 2), SlidingWindowInferer(80)]))
def test_adapted_stock_inferer_maps_probabilities_back_to_the_scan(seed, stock_inferer):
    ramp = make_oblique_ramp(np.random.default_rng(seed), shear=0)
    output = InfererAdapter(stock_inferer, 0.5, [(0, 1000)])(ramp.as_tensor(5), IdentityNetwork(2))
    np.testing.assert_array_equal(output.affine, ramp.affine)
    np.testing.assert_allclose(output[0, 0, 2:-2, 2:-2, 2:-2] * 1000, ramp.voxels[2:-2, 2:-2, 2:-2], atol=0.01)


def test_adapted_stock_inferer_gives_each_window_its_gate():
    hu = np.tensordot([2, 5, 8], np.indices((64, 64, 64)), 1)
    inferer = InfererAdapter(SlidingWindowInferer(32), 1.0, [(0, 1000)])
    logits = inferer(Volume(hu, np.eye(4)).as_tensor(5), GateNetwork())[0, 0].logit().numpy()
    np.testing.assert_allclose(500 * logits[4:-4, 4:-4, 4:-4], hu[4:-4, 4:-4, 4:-4], atol=(2 + 5 + 8) * 3)


def test_air_is_skipped_and_tissue_is_computed():
    shape = (80, 80, 80)
    scan = Volume(np.where(make_sphere(shape, (30, 40, 45), 20), 500, -1000).astype(np.int16), np.eye(4)).as_tensor(5)
    exhaustive, default = (
        make_inferer(WindowPlanner(core=32, exhaustive=is_exhaustive), None, [(-2000, 2000)])(scan, IdentityNetwork())
        for is_exhaustive in (True, False)
    )
    assert (exhaustive > 0).all()
    assert exhaustive.meta["searched"] is None
    is_computed = default[0, 0].numpy() > 0
    assert is_computed[make_sphere(shape, (30, 40, 45), 16)].all()
    assert is_computed.mean() < 0.15
    assert default.meta["searched"]


def test_global_branch_runs_once_per_scan():
    network = MGLIANet(1).eval()
    with (
        mock.patch.object(network, "compute_global_map", wraps=network.compute_global_map) as global_branch,
        mock.patch.object(network, "segment_window", wraps=network.segment_window) as local_branch,
    ):
        make_inferer(WindowPlanner(core=16, halo=0))(NOISE_SCAN, network)
    assert global_branch.call_count == 1
    assert local_branch.call_count == 27


@given(seeds, st.integers(1, 8))
def test_refinement_computes_the_candidates_and_skips_the_background(seed, augmentation_count):
    shape = (72, 56, 120)
    is_candidate = make_random_mask(seed, shape, 5)
    if seed % 2:
        is_candidate |= make_sphere((72, 56, 1), (9, 9, 0), 1)  # A line that spans several windows.
    hu = np.where(is_candidate, np.random.default_rng(seed).uniform(300, 900, shape), 10)
    inferer = make_inferer(WindowPlanner(core=32, halo=4), CandidateRefinement(mirrors=augmentation_count))
    actual = inferer(Volume(hu, AFFINE).as_tensor(5), IdentityNetwork())[0, 0].numpy()
    is_near = ndimage.maximum_filter(is_candidate, 9)
    np.testing.assert_allclose(actual[is_near], hu[is_near] / 1000, atol=1e-5)
    assert (actual == 0).mean() > 0.2


@given(seeds, st.integers(2, 8), st.floats(1, 1.5), st.floats(-90, 90))
def test_scaled_and_rotated_predictions_map_back_to_their_voxels(seed, augmentation_count, scale, degrees):
    rng = np.random.default_rng(seed)
    # Interpolation is exact on a ramp, so any error is one of position. The long axis needs two windows.
    points = np.moveaxis(np.indices(rng.permutation([16, 24, 96])), 0, -1)
    ramp = 600 + (points - points.mean((0, 1, 2))) @ rng.uniform(-5, 5, 3)
    refinement = CandidateRefinement(mirrors=augmentation_count, zoom=scale, turn_degrees=degrees)
    inferer = make_inferer(WindowPlanner(core=32, halo=4), refinement)
    actual = inferer(Volume(ramp, AFFINE).as_tensor(5), IdentityNetwork())[0, 0].numpy() * 1000
    np.testing.assert_allclose(actual[2:-2, 2:-2, 2:-2], ramp[2:-2, 2:-2, 2:-2], atol=0.01)


@given(st.tuples(*[st.integers(1, 10)] * 3), st.floats(1, 2), st.floats(-180, 180))
def test_augmented_grids_cover_the_roi_at_the_requested_spacing(block_counts, scale, degrees):
    roi = Grid.from_center((3, -2, 7), np.multiply(block_counts, 8), 0.6 * np.eye(3))
    grids = list(CandidateRefinement(mirrors=8, zoom=scale, turn_degrees=degrees).iterate_augmented_grids(roi))
    assert len({grid.affine.round(6).tobytes() for grid in grids}) == 7
    for grid in grids:
        assert grid.contains_points(roi.corners_mm, margin_voxels=-1e-6).all()
        np.testing.assert_allclose(grid.spacing_mm, 0.6 / scale)


@pytest.mark.parametrize("refinement", [None, CandidateRefinement()])
def test_vessel_classes_are_on_the_stored_grid(refinement):
    expected = np.zeros((104, 48, 40), np.uint8)
    expected[5:99, 10:13, 8:11] = 1
    expected[20:24, 3:40, 30:33] = 2
    affine = from_matvec(np.array([[0, -0.5, 0], [0, 0, 0.5], [-0.5, 0, 0]]), [9, 8, 7])
    scan = Volume(np.array([0, 400, -200], np.int16)[expected], affine)
    inferer = make_inferer(WindowPlanner(core=32, halo=4), refinement, [(0, 400), (-200, 0)])
    vessels = inferer.segment_vessels(scan.as_tensor(5), VesselNetwork())
    assert vessels.voxels.dtype == np.uint8
    np.testing.assert_array_equal(vessels.voxels, expected)
    np.testing.assert_array_equal(vessels.affine, affine)


def test_only_blocks_with_coarse_vessels_are_segmented_at_full_resolution():
    network = MGLIANet(1, out_channels=3).eval()
    network.heads[0].bias.data = torch.tensor([0.0, -50, 50])
    inferer = make_inferer(WindowPlanner(core=32, halo=4), CandidateRefinement())
    for coarse_logit, expected_class in ((-50.0, 0), (50.0, 2)):
        network.heads[2].bias.data = torch.tensor([0, -50, coarse_logit])
        assert (inferer.segment_vessels(NOISE_SCAN, network).voxels == expected_class).all()


@pytest.mark.parametrize("channel_count", [1, 2])
def test_vessel_segmentation_rejects_a_network_without_vessel_channels(channel_count):
    with pytest.raises(InputError, match="no artery and vein outputs"):
        make_inferer(WindowPlanner()).segment_vessels(NOISE_SCAN, IdentityNetwork(channel_count))


def test_unsupported_window_size_error_names_the_setting():
    network = MGLIANet(1, channels=(4,) * 6).eval()
    with pytest.raises(InputError, match=r"windows of \[48, 48, 48\].*--sampler#size \[32,32,32\]"):
        make_inferer(WindowPlanner())(NOISE_SCAN, network)


def test_unsupported_channel_count_is_rejected():
    with pytest.raises(InputError, match=r"4 output channels.*out_channels"):
        make_inferer(WindowPlanner())(NOISE_SCAN, IdentityNetwork(4))


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("name", ["heads.0.bias", "global_branch.0.weight", "encoder.0.0.body.3.running_var"])
def test_non_finite_weight_is_an_error_even_without_candidates(name, value):
    network = MGLIANet(1).eval()
    network.state_dict()[name][0] = value
    with pytest.raises(InputError, match=f"`{name}` is not finite"):
        make_inferer(WindowPlanner(), CandidateRefinement(floor=0.99))(NOISE_SCAN, network)


@pytest.mark.parametrize("layer_name", ["global_branch.0", "heads.2"])
def test_non_finite_output_is_an_error(layer_name):
    network = MGLIANet(1).eval()
    network.get_submodule(layer_name).register_forward_hook(lambda _module, _inputs, output: output * math.nan)
    with pytest.raises(InputError, match="output is not finite"):
        make_inferer(WindowPlanner(), CandidateRefinement())(NOISE_SCAN, network)
