"""HeadXNet (Park et al., JAMA Network Open 2019), a baseline of the paper."""

import torch
from monai.networks.blocks import Convolution, SimpleASPP
from monai.networks.nets import SEResNext50
from torch import Tensor, nn

from mglia_monai.networks.blocks import build_output_layer


class HeadXNet(nn.Module):
    """A 3D SE-ResNeXt-50 encoder, atrous spatial pyramid pooling, and a decoder of transposed convolutions.

    The publication does not specify the decoder's widths or the dilations. The stem's pooling is omitted, because the
    finest skip connection would otherwise have a spacing of 2 mm. Window sizes are multiples of 16, and
    squeeze-and-excitation pools over the complete window.

    Args:
        in_channels: number of intensity windows in the input.
        dropout: probability of dropping a channel after the pyramid pooling.
    """

    def __init__(self, in_channels: int = 3, dropout: float = 0.0) -> None:
        super().__init__()
        encoder = SEResNext50(spatial_dims=3, in_channels=in_channels, num_classes=1)
        self.stem = encoder.layer0[:-1]
        self.encoder = nn.ModuleList([encoder.layer1, encoder.layer2, encoder.layer3, encoder.layer4])
        self.pyramid = nn.Sequential(SimpleASPP(3, 2048, 64, dilations=(1, 2, 3, 4)), nn.Dropout3d(dropout))
        self.decoder = nn.ModuleList(
            Convolution(3, *widths, strides=2, is_transposed=True, norm="batch", act="relu")
            for widths in ((256, 128), (128 + 1024, 64), (64 + 512, 32), (32 + 256, 16))
        )
        self.head = build_output_layer(16)
        self.to(memory_format=torch.channels_last_3d)

    def forward(self, image: Tensor) -> Tensor:
        x = self.stem(image)
        skips: list[Tensor] = []
        for encoder_level in self.encoder:
            x = encoder_level(x)
            skips.append(x)
        x = self.pyramid(skips.pop())
        for decoder_level in self.decoder:
            x = decoder_level(x)
            if len(skips) > 0:
                x = torch.cat([x, skips.pop()], dim=1)
        return self.head(x)
