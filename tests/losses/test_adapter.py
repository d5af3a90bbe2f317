"""Tests of MONAI's losses behind the loss adapter."""

import pytest
import torch
from monai.losses import DiceCELoss, TverskyLoss

from mglia_monai.losses.adapter import LossAdapter
from mglia_monai.records.label_classes import LabelClass


@pytest.mark.parametrize("channel_count", [1, 2, 3])
@pytest.mark.parametrize("loss_class", [DiceCELoss, TverskyLoss])
@pytest.mark.parametrize(
    "arguments",
    [{}, {"sigmoid": True}, {"to_onehot_y": True}, {"softmax": True}, {"softmax": True, "to_onehot_y": True}],
)
def test_stock_loss_has_its_usual_value_for_any_network_channel_count(channel_count, loss_class, arguments):
    torch.manual_seed(0)
    class_logits = torch.randn(2, 2, 4, 4, 4)
    logits = class_logits[:, 1:] - class_logits[:, :1]
    label = (torch.rand(2, 1, 4, 4, 4) > 0.7).float()
    if arguments.keys() & {"softmax", "to_onehot_y"}:
        expected = loss_class(softmax=True, to_onehot_y=True)(class_logits, label)
    else:
        expected = loss_class(sigmoid=True)(logits, label)
    output = {1: logits, 2: class_logits, 3: torch.cat([logits, class_logits], 1)}[channel_count]
    actual = LossAdapter(loss_class(**arguments))(([output], None), (label, label + 1))
    torch.testing.assert_close(actual, expected)


def test_ignored_voxels_have_no_gradient():
    vessels = torch.tensor(list(LabelClass), dtype=torch.uint8).view(1, 1, 1, 1, 6)
    label = (vessels == LabelClass.ANEURYSM).float()
    logits = torch.zeros_like(label, requires_grad=True)
    LossAdapter(DiceCELoss())(([logits], None), (label, label + 1, vessels)).backward()
    assert torch.equal(logits.grad == 0, vessels == LabelClass.IGNORED)
