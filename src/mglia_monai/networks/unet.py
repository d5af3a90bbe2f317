"""The 3D U-Net baseline of the paper."""

from collections.abc import Sequence

import torch
from monai.networks.nets import DynUNet
from torch import Tensor

from mglia_monai.networks.blocks import build_output_layer
from mglia_monai.networks.mosaic import Mosaic


class UNet3D(DynUNet):
    """A U-Net with two 3³ convolutions and batch normalization on each level, and one output channel.

    Args:
        in_channels: number of intensity windows in the input.
        channels: width of each level, finest first. The defaults are those of GLIA-Net's local branch.
        dropout: dropout probability.
    """

    def __init__(self, in_channels: int = 3, channels: Sequence[int] = (16, 32, 64, 128), dropout: float = 0.0) -> None:
        downsampling_strides = [2] * (len(channels) - 1)
        super().__init__(
            spatial_dims=3,
            in_channels=in_channels,
            out_channels=1,
            kernel_size=[3] * len(channels),
            strides=[1, *downsampling_strides],
            upsample_kernel_size=downsampling_strides,
            filters=channels,
            norm_name="batch",
            dropout=dropout or None,
        )
        self.output_block = build_output_layer(channels[0])
        self.to(memory_format=torch.channels_last_3d)

    def forward_mosaic(self, image: Tensor, context: Tensor, box: Tensor, mosaic: Mosaic) -> tuple[list[Tensor], None]:
        """Return the logits of a tiled batch, as `MosaicNetwork` defines them. `context` and `box` are not used."""
        return [mosaic.split_patches(self(mosaic.join_patches(image)))], None
