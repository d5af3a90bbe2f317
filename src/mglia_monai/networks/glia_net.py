"""GLIA-Net (Bo et al., Patterns 2021), with the parameter names of the checkpoint that its authors published."""

from collections import OrderedDict
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mglia_monai.networks.context import resolve_context


class GLIANet(nn.Module):
    """GLIA-Net with the interface of `MGLIANet`. Its output is one logit: the difference of its two class logits.

    Group normalization makes each output voxel depend on the complete window, so windows must have the training size.

    Args:
        in_channels: number of intensity windows in the input.
        dropout: probability of dropping a channel on the coarsest level.
    """

    def __init__(self, in_channels: int = 3, dropout: float = 0.0) -> None:
        super().__init__()
        self.encoder_blocks = nn.ModuleList(
            _build_stage(*widths) for widths in pairwise((in_channels, 16, 32, 64, 128))
        )
        features = OrderedDict[str, nn.Module]()
        for number, widths in enumerate(pairwise((in_channels, 8, 16, 32, 64, 128)), 1):
            if number in (2, 3):
                features[f"pool{number}"] = nn.MaxPool3d(2)
            features[f"encode_block{number}"] = _build_stage(*widths)
        localizer = _build_sequence(encode_block1=_build_stage(128, 64), encode_block2=_build_stage(64, 32))
        self.global_localizer = nn.ModuleDict(
            {"feature_generator": nn.Sequential(features), "localizer_generator": localizer}
        )
        self.localizer_adaptor = nn.ModuleList(
            _build_sequence(conv=nn.Conv3d(32, width, 1), act=nn.Sigmoid()) for width in (16, 32, 64)
        )
        self.localizer_loss = _build_sequence(
            conv1=nn.Conv3d(32, 16, 3, padding=1, bias=False),
            bn1=_GroupNorm(16),
            act=nn.LeakyReLU(),
            pool=nn.AdaptiveMaxPool3d(1),
            conv2=nn.Conv3d(16, 2, 1),
        )
        self.dropout = nn.Dropout3d(dropout)
        self.decoder_blocks = nn.ModuleList(_DecoderStage(width) for width in (64, 32, 16))
        self.output_conv = nn.Conv3d(16, 2, 3, padding=1)
        self.output_conv.bias = nn.Parameter(torch.tensor([2.0, -2.0]))  # As in `build_output_layer`.

    def forward(self, image: Tensor, context: Tensor | None = None, box: Tensor | None = None) -> Tensor:
        context, box = resolve_context(image, context, box)
        return self.segment_window(
            image, self.sample_gate(self.compute_global_map(context), box, list(image.shape[2:]))
        )

    def compute_global_map(self, context: Tensor) -> Tensor:
        """Return the global features, at a quarter of the size of `context`."""
        return self.global_localizer["feature_generator"](context)

    def sample_gate(self, features: Tensor, box: Tensor, size: list[int]) -> Tensor:
        """Return each window's localizer features, (B, 32, 6, 6, 6), by ROI pooling under its bounding box."""
        bounds = (
            (compute_context_bounds(box, [4 * length for length in features.shape[2:]]) / 4).round().to(features.device)
        )
        for axis in range(3):
            features = _max_pool_axis(features, bounds[:, axis])
        return self.global_localizer["localizer_generator"](features)

    def segment_window(self, window: Tensor, gate: Tensor) -> Tensor:
        """Return the logits (B, 1, X, Y, Z) of `window`, given the result of `sample_gate`."""
        # The adaptors are pointwise, so they can run on the 6³ voxels before upsampling.
        gates = [adaptor(gate) for adaptor in self.localizer_adaptor]
        x = window
        skips: list[Tensor] = []
        for level, encoder_level in enumerate(self.encoder_blocks):
            x = encoder_level(x)
            if level < 3:
                skips.append(x * F.interpolate(gates[level], size=x.shape[2:]))
                x = F.max_pool3d(x, 2)
        x = self.dropout(x)
        for decoder_level in self.decoder_blocks:
            x = decoder_level(x, skips.pop())
        weight = self.output_conv.weight
        bias = self.output_conv.bias
        assert bias is not None
        return F.conv3d(x, weight[1:] - weight[:1], bias[1:] - bias[:1], padding=1)

    def forward_supervised(self, image: Tensor, context: Tensor, box: Tensor) -> tuple[list[Tensor], Tensor]:
        """Return the voxel logits, as a list of one level, and the localizer's patch logits, (B,)."""
        gate = self.sample_gate(self.compute_global_map(context), box, list(image.shape[2:]))
        return [self.segment_window(image, gate)], self.localizer_loss(gate).flatten(1).diff()[:, 0]


def compute_context_bounds(box: Tensor, context_size: list[int]) -> Tensor:
    """Return the first and last voxel of the context under each window, (B, 3, 2), rounded half to even."""
    theta = box.double().flip(1)
    bounds = []
    for axis in range(3):
        center = theta[:, axis, 3]
        half_extent = theta[:, axis, :3].abs().sum(-1)
        size = context_size[axis]
        edges = (torch.stack([center - half_extent, center + half_extent], -1) + 1) * size / 2
        # Ties are common, and float32 boxes miss them by 1e-5. Other edges are at least 1 / (2 * scan length) away.
        start, stop = ((edges * 1e4).round() / 1e4).round().unbind(-1)
        bounds.append(torch.stack([start, torch.maximum(start, stop - 1)], -1).float().clamp(0, size - 1))
    return torch.stack(bounds, 1)


def _max_pool_axis(x: Tensor, bounds: Tensor) -> Tensor:
    """Max-pool the first spatial axis to 6 bins between the (B, 2) `bounds`, and make that axis the last.

    It uses masks and not slices, so that each sample has its own region and the network can be exported.
    """
    first, last = bounds.clamp(max=x.shape[2] - 1)[:, :, None, None].unbind(1)
    edges = torch.arange(7, device=x.device)[:, None] * (last - first + 1) / 6
    positions = torch.arange(x.shape[2], device=x.device) - first
    is_outside = (positions < edges[:, :-1].floor()) | (positions >= edges[:, 1:].ceil())
    bins = [x.masked_fill(is_outside[:, index, None, :, None, None], float("-inf")).amax(2) for index in range(6)]
    return torch.stack(bins, -1)


class _ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, hidden_channels: int, out_channels: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv3d(in_channels, hidden_channels, 1, bias=False)
        self.bn1 = _GroupNorm(hidden_channels)
        self.conv2 = nn.Conv3d(hidden_channels, hidden_channels, 3, padding=1, bias=False)
        self.bn2 = _GroupNorm(hidden_channels)
        self.conv3 = nn.Conv3d(hidden_channels, out_channels, 1, bias=False)
        self.bn3 = _GroupNorm(out_channels)
        self.res_conv = nn.Conv3d(in_channels, out_channels, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        y = F.leaky_relu_(self.bn1(self.conv1(x)))
        y = F.leaky_relu_(self.bn2(self.conv2(y)))
        return F.leaky_relu_(self.bn3(self.conv3(y).add_(self.res_conv(x))))


class _DecoderStage(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.de_conv = nn.ConvTranspose3d(2 * width, 2 * width, 3, stride=2, padding=1, output_padding=1, bias=False)
        self.bn = _GroupNorm(3 * width)
        self.residual_blocks = _build_stage(3 * width, width)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        return self.residual_blocks(F.leaky_relu_(self.bn(torch.cat([self.de_conv(x), skip], dim=1))))


def _build_stage(in_channels: int, out_channels: int) -> nn.Sequential:
    return _build_sequence(residual_block1=_ResidualBlock(in_channels, out_channels // 2, out_channels))


def _build_sequence(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


class _GroupNorm(nn.GroupNorm):
    """Group normalization with four groups and accurate summation.

    With channels last, both PyTorch and OpenVINO sum a group's millions of voxels sequentially in float32, which
    changes the logits by 1e-3. So PyTorch gets channels first, and the trace for OpenVINO has three short sums.
    """

    def __init__(self, channels: int) -> None:
        super().__init__(4, channels)

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_tracing():
            return F.group_norm(x.contiguous(), self.num_groups, self.weight, self.bias, self.eps)
        centered = x - self._compute_group_means(x)
        scale = self.weight.view(-1, 1, 1, 1) / (self._compute_group_means(centered * centered) + self.eps).sqrt()
        return centered * scale + self.bias.view(-1, 1, 1, 1)

    def _compute_group_means(self, x: Tensor) -> Tensor:
        # The reshapes between the means keep OpenVINO from merging them into one.
        channel_means = x.mean(2).flatten(0, 1).mean(1).unsqueeze(0).mean(2)
        groups = channel_means.view(-1, self.num_channels // self.num_groups)
        return groups.mean(1, keepdim=True).expand_as(groups).reshape(-1, self.num_channels, 1, 1, 1)
