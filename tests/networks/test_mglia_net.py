"""Tests of MGLIA-Net's architecture, outputs and export."""

import numpy as np
import pytest
import torch

from mglia_monai.losses.combined import CombinedLoss
from mglia_monai.networks.blocks import limit_aneurysm_logit
from mglia_monai.networks.mglia_net import MGLIANet
from mglia_monai.networks.training_wrapper import TrainingWrapper

VESSEL_ARGUMENTS = {
    "channels": (8, 8, 16),
    "global_channels": (4, 8),
    "out_channels": 3,
    "decoder_channels": (16, 24),
    "decoder_blocks": (2, 1),
}


@pytest.fixture
def inputs():
    torch.manual_seed(0)
    return torch.rand(2, 3, 16, 16, 16), torch.rand(2, 3, 16, 24, 16), (0.3 * torch.eye(3, 4)).expand(2, 3, 4)


@pytest.mark.parametrize(
    ("arguments", "shape"),
    [
        ({}, (1, 3, 16, 24, 32)),
        ({"in_channels": 1, "channels": (4, 8), "global_channels": (4, 8)}, (2, 1, 6, 10, 2)),
        ({"channels": (8, 8, 16, 16, 32), "blocks": (1, 2, 1, 3, 1), "dropout": 0.2}, (1, 3, 16, 32, 16)),
        (VESSEL_ARGUMENTS, (1, 3, 8, 12, 16)),
    ],
)
def test_output_has_the_spatial_shape_of_the_input(arguments, shape):
    expected_shape = (shape[0], arguments.get("out_channels", 1), *shape[2:])
    assert MGLIANet(**arguments).eval()(torch.rand(shape)).shape == expected_shape


def test_default_widths_match_the_paper():
    network = MGLIANet()
    blocks = [block for level in network.encoder for block in level] + [level.block for level in network.decoder]
    widths = [(block.body[2].groups, block.body[-1].out_channels) for block in blocks]
    assert widths == [(2 * width, width) for width in (8, 16, 32, 64, 32, 16, 8)]
    global_widths = [layer.body[-1].out_channels for layer in network.global_branch if hasattr(layer, "body")]
    assert global_widths == [8, 16, 32, 64, 128]


def test_decoder_arguments_apply_finest_level_first():
    finest_first = list(MGLIANet(**VESSEL_ARGUMENTS).decoder)[::-1]
    assert [level.block.out_channels for level in finest_first] == [16, 24]
    assert [len(level.extra_blocks) for level in finest_first] == [1, 0]


@pytest.mark.parametrize(
    "arguments",
    [
        {"channels": (8,)},
        {"blocks": (1, 1)},
        {"gate_floor": 2},
        {"out_channels": 2},
        {"decoder_channels": (8, 8, 8, 8)},
        {"decoder_blocks": (1, 0, 1)},
    ],
)
def test_invalid_argument_is_named_in_the_error(arguments):
    with pytest.raises(ValueError, match=f"`{next(iter(arguments))}`.*got"):
        MGLIANet(**arguments)


@pytest.mark.parametrize("gate_floor", [0.0, 0.5])
def test_output_depends_on_context_and_box(inputs, gate_floor):
    image, context, box = inputs
    network = MGLIANet(gate_floor=gate_floor)
    output = network(image, context, box)
    assert torch.equal(network(image, context, box), output)
    assert (network(image, context.flip(2), box) - output).abs().max() > 1e-3
    assert (network(image, context, box + torch.tensor([0, 0, 0, 0.5])) - output).abs().max() > 1e-3


@pytest.mark.parametrize(("w_global", "w_local"), [(1, 0), (0, 1)])
def test_each_loss_term_has_gradients_in_every_global_branch_layer(inputs, w_global, w_local):
    network = MGLIANet()
    label = torch.zeros(2, 1, 16, 16, 16)
    label[0, :, 4:8, 4:8, 4:8] = 1
    CombinedLoss(w_global=w_global, w_local=w_local)(TrainingWrapper(network)(*inputs), label).backward()
    assert all(parameter.grad.abs().max() > 0 for parameter in network.global_branch.parameters())


def test_aneurysm_logit_is_the_soft_minimum_with_finite_gradients():
    values = torch.tensor([-300.0, -25, -1, 0, 2, 40, 300])
    logits = torch.cartesian_prod(values, values, torch.ones(1)).requires_grad_()
    actual = limit_aneurysm_logit(logits)
    aneurysm, artery, _ = logits.detach().double().numpy().T
    np.testing.assert_allclose(actual.detach()[:, 0], -np.logaddexp(-aneurysm, -artery), atol=1e-4)
    assert torch.equal(actual[:, 1:], logits[:, 1:])
    (gradient,) = torch.autograd.grad(actual[:, 0].sum(), logits)
    torch.testing.assert_close(gradient.sum(1), torch.ones(len(logits)))


def test_artery_logit_bounds_the_aneurysm_logit_on_every_level(inputs):
    network = MGLIANet(**VESSEL_ARGUMENTS).eval()
    for head in network.heads:
        head.bias.data = torch.tensor([9.0, -9, 0])
    gate = network.sample_gate(network.compute_global_map(inputs[1]), inputs[2], [16] * 3)
    level_logits, _ = TrainingWrapper(network)(*inputs)
    assert len(level_logits) == 2
    for level, logits in enumerate(level_logits):
        assert (logits[:, 0] <= logits[:, 1] + 1e-5).all()
        assert torch.equal(network.compute_coarse_logits(inputs[0], gate, level), logits)
    assert torch.equal(network(*inputs), level_logits[0])


@pytest.mark.parametrize("arguments", [{}, VESSEL_ARGUMENTS])
def test_torchscript_output_equals_eager_output(inputs, arguments):
    network = MGLIANet(**arguments).eval()
    scripted = torch.jit.script(network)
    torch.testing.assert_close(scripted(*inputs), network(*inputs))
    torch.testing.assert_close(scripted(inputs[0]), network(inputs[0]))
