"""MGLIA-Net and the networks that the paper compares it with."""

from mglia_monai.networks.glia_net import GLIANet
from mglia_monai.networks.headxnet import HeadXNet
from mglia_monai.networks.mglia_net import MGLIANet
from mglia_monai.networks.training_wrapper import TrainingWrapper
from mglia_monai.networks.unet import UNet3D

__all__ = ["GLIANet", "HeadXNet", "MGLIANet", "TrainingWrapper", "UNet3D"]
