"""Tests of the fused CPU kernels against PyTorch's layers."""

import copy
import subprocess
import sys

import pytest
import torch

from mglia_monai.networks.blocks import InvertedResidual


@pytest.mark.parametrize("channels", [(3, 8), (8, 8), (16, 24)])
@pytest.mark.parametrize("shape", [(1, 5, 6, 7), (3, 4, 3, 5), (2, 1, 4, 4), (4, 1, 1, 1), (2, 15, 14, 13)])
def test_outputs_gradients_and_running_statistics_match_pytorch(shape, channels):
    torch.manual_seed(0)
    fused = InvertedResidual(*channels)
    for parameter in fused.parameters():
        parameter.data.normal_()
    reference = copy.deepcopy(fused).double()  # Only float32 is fused.
    x, output_gradient = (torch.randn(shape[0], channel_count, *shape[1:]) for channel_count in channels)
    results = []
    for block, block_input in ((fused, x.clone()), (reference, x.double())):
        leaves = [block_input.requires_grad_()] if channels[0] != 3 else []
        with torch.profiler.profile() as profile:
            output = block(block_input)
        assert any("batch_norm" in event.name for event in profile.events()) == (block is reference)
        gradients = torch.autograd.grad(output, (*leaves, *block.parameters()), output_gradient.to(block_input))
        results.append([output, *gradients, *block.buffers()])
    for actual, expected in zip(*results, strict=True):
        tolerance = 1e-3 * max(expected.abs().max().item(), 1)
        torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=tolerance)


def test_nan_input_propagates_to_the_output():
    x = torch.rand(2, 8, 3, 3, 3)
    x[0, 0, 0, 0, 0] = torch.nan
    assert InvertedResidual(8, 8)(x).isnan().all()


def test_pytorch_thread_limit_is_preserved_and_applied_to_numba():
    code = (
        "import numba, torch; from mglia_monai.networks.blocks import InvertedResidual; torch.set_num_threads(1);"
        "[InvertedResidual(8, 8)(torch.rand(2, 8, 3, 3, 3)) for _ in range(2)];"
        "print(torch.get_num_threads(), numba.get_num_threads())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["1", "1"]
