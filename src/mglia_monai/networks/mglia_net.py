"""MGLIA-Net: a lightweight local U-Net whose skip connections are gated by a map of the complete scan."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mglia_monai.networks.blocks import InvertedResidual, build_output_layer, build_stage, limit_aneurysm_logit
from mglia_monai.networks.context import resolve_context
from mglia_monai.networks.mosaic import Mosaic
from mglia_monai.records.label_classes import OutputChannel


class MGLIANet(nn.Module):
    """Both branches of MGLIA-Net (Hou et al., Scientific Reports 2025). The defaults are the paper's.

    `compute_global_map` runs once per scan, and `sample_gate` and `segment_window` run once per window. `forward`
    composes them.

    Args:
        in_channels: number of intensity windows in the input.
        channels: width of each encoder level, finest first. Window sizes are multiples of `2**(len(channels) - 1)`.
        blocks: number of inverted residual blocks on each encoder level; 1 by default.
        global_channels: width of each block of the global branch.
        gate_floor: lower bound of the attention gate. Above 0, an error in the global map attenuates the skip
            connections and cannot zero them.
        dropout: probability of dropping a channel on the coarsest level, in training mode.
        out_channels: 1 for aneurysm logits, or 3 for aneurysm, artery and vein logits. With 3, the aneurysm logit is
            limited by the artery logit (see `limit_aneurysm_logit`).
        decoder_channels: width of each decoder level, finest first; `channels[:-1]` by default. The levels finer than
            that of coarse detection run only in candidate refinement, so widening them costs little in inference.
        decoder_blocks: number of inverted residual blocks on each decoder level, finest first; 1 by default.

    Raises:
        ValueError: if an argument is out of range, or a sequence has the wrong length.

    Example:
        >>> MGLIANet().eval()(torch.rand(1, 3, 32, 32, 32)).shape
        torch.Size([1, 1, 32, 32, 32])
    """

    def __init__(
        self,
        in_channels: int = 3,
        channels: Sequence[int] = (8, 16, 32, 64),
        blocks: Sequence[int] | None = None,
        global_channels: Sequence[int] = (8, 16, 32, 64, 128),
        gate_floor: float = 0.0,
        dropout: float = 0.0,
        out_channels: int = 1,
        decoder_channels: Sequence[int] | None = None,
        decoder_blocks: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        for name, widths in (("channels", channels), ("global_channels", global_channels)):
            if len(widths) < 2:
                raise ValueError(f"`{name}` needs at least two entries; got {widths}")
        if not 0 <= gate_floor <= 1:
            raise ValueError(f"`gate_floor` must be from 0 to 1; got {gate_floor}")
        if out_channels not in (1, len(OutputChannel)):
            raise ValueError(f"`out_channels` must be 1 (aneurysm) or 3 (aneurysm, artery, vein); got {out_channels}")
        decoder_level_count = len(channels) - 1
        blocks = _resolve_level_values("blocks", blocks, [1] * len(channels))
        decoder_channels = _resolve_level_values("decoder_channels", decoder_channels, channels[:-1])
        decoder_blocks = _resolve_level_values("decoder_blocks", decoder_blocks, [1] * decoder_level_count)

        self.gate_floor = float(gate_floor)
        self.out_channels = out_channels
        self.global_branch = _build_global_branch(in_channels, global_channels)
        self.encoder = nn.ModuleList(
            build_stage(*widths, block_count)
            for widths, block_count in zip(pairwise([in_channels, *channels]), blocks, strict=True)
        )
        self.dropout = nn.Dropout3d(dropout)
        coarser_channels = [*decoder_channels[1:], channels[-1]]
        self.decoder = nn.ModuleList(
            _DecoderLevel(coarser_channels[level], channels[level], decoder_channels[level], decoder_blocks[level])
            for level in reversed(range(decoder_level_count))
        )
        self.heads = nn.ModuleList(build_output_layer(width, out_channels) for width in decoder_channels)
        self.to(memory_format=torch.channels_last_3d)

    def forward(self, image: Tensor, context: Tensor | None = None, box: Tensor | None = None) -> Tensor:
        """Return logits (B, out_channels, X, Y, Z). See `resolve_context` for the arguments and their defaults."""
        context, box = resolve_context(image, context, box)
        gate = self.sample_gate(self.compute_global_map(context), box, list(image.shape[2:]))
        return self.segment_window(image, gate)

    def compute_global_map(self, context: Tensor) -> Tensor:
        """Return the logits (B, 1, ...) of the spatial prior, over the extent of `context` at a quarter of its size."""
        return self.global_branch(_to_channels_last(context))

    def sample_gate(self, global_map: Tensor, box: Tensor, size: list[int]) -> Tensor:
        """Return the attention gate: the logits of `global_map` under each window.

        Args:
            global_map: the result of `compute_global_map`.
            box: (B, 3, 4) position of each window in the context, as `Grid.compute_theta` returns it.
            size: the window size in voxels.

        Returns:
            (B, 1, ...) logits. The map is smooth, so one value for each 4³ voxels suffices.
        """
        shape = [box.shape[0], 1] + [(length + 3) // 4 for length in size]
        points = F.affine_grid(box.float(), shape, align_corners=False)
        return F.grid_sample(global_map.float(), points.float(), padding_mode="border", align_corners=False)

    def segment_window(self, window: Tensor, gate: Tensor) -> Tensor:
        """Return the full-resolution logits of `window`, with its skip connections gated by the logits `gate`."""
        return self._finalize_logits(self.heads[0](self._compute_features(window, gate)[0]))

    def compute_coarse_logits(self, window: Tensor, gate: Tensor, level: int) -> Tensor:
        """Return the logits that each block of `2**level` voxels per axis contains each class.

        The finer decoder levels do not run. `level` is limited to the coarsest decoder level.
        """
        level = min(level, len(self.heads) - 1)
        return self._finalize_logits(self.heads[level](self._compute_features(window, gate, level)[0]))

    def forward_mosaic(
        self, image: Tensor, context: Tensor, box: Tensor, mosaic: Mosaic
    ) -> tuple[list[Tensor], Tensor]:
        """Return each decoder level's logits, finest first, and the logit of equation 2's ẑ for each patch, (B,)."""
        gate = self.sample_gate(self.compute_global_map(context), box, list(image.shape[2:]))
        features = self._compute_features(mosaic.join_patches(image), mosaic.join_patches(gate))
        logits = [
            self._finalize_logits(mosaic.split_patches(head(level_features)))
            for head, level_features in zip(self.heads, features, strict=True)
        ]
        # Log-mean-exp is a soft maximum that does not grow with the patch size.
        return logits, gate.flatten(1).logsumexp(1) - torch.tensor(float(gate[0].numel())).log()

    def _finalize_logits(self, logits: Tensor) -> Tensor:
        return logits if self.out_channels == 1 else limit_aneurysm_logit(logits)

    def _compute_features(self, window: Tensor, gate: Tensor, finest_level: int = 0) -> list[Tensor]:
        """Return the features of the decoder levels from `finest_level` to the coarsest."""
        attention = self.gate_floor + (1 - self.gate_floor) * torch.sigmoid(gate)
        x = _to_channels_last(window)
        skips: list[Tensor] = []
        for level, encoder_level in enumerate(self.encoder):
            x = encoder_level(F.max_pool3d(x, 2) if level > 0 else x)
            skips.append(x)
        x = self.dropout(skips.pop())
        features: list[Tensor] = []
        for decoder_level in self.decoder:
            if len(skips) > finest_level:
                skip = skips.pop()
                x = decoder_level(x, skip * F.interpolate(attention, size=skip.shape[2:]).to(skip.dtype))
                features.insert(0, x)
        return features


class _DecoderLevel(nn.Module):
    def __init__(self, in_channels: int, skip_channels: int, out_channels: int, block_count: int) -> None:
        super().__init__()
        self.up = nn.ConvTranspose3d(in_channels, out_channels, 2, stride=2, bias=False)
        self.block = InvertedResidual(out_channels + skip_channels, out_channels)
        self.extra_blocks = build_stage(out_channels, out_channels, block_count - 1)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        return self.extra_blocks(self.block(torch.cat([self.up(x), skip], dim=1)))


def _resolve_level_values(name: str, values: Sequence[int] | None, defaults: Sequence[int]) -> Sequence[int]:
    if values is None:
        return defaults
    if len(values) != len(defaults) or min(values) < 1:
        raise ValueError(f"`{name}` needs {len(defaults)} positive entries, one for each level; got {values}")
    return values


def _to_channels_last(x: Tensor) -> Tensor:
    """Return `x` in the memory format in which PyTorch is fastest. Runtimes that trace the network choose their own."""
    return x if torch.jit.is_tracing() else x.contiguous(memory_format=torch.channels_last_3d)


def _build_global_branch(in_channels: int, channels: Sequence[int]) -> nn.Sequential:
    """Downsample the context by 8, where the receptive field of five blocks spans a head, and upsample it by 2."""
    layers: list[nn.Module] = [nn.Conv3d(in_channels, channels[0], 2, stride=2)]
    pooling_indices = (1, max(1, len(channels) - 2))
    for index, widths in enumerate(pairwise([channels[0], *channels])):
        layers += [nn.MaxPool3d(2) for _ in range(pooling_indices.count(index))]
        layers.append(InvertedResidual(*widths))
    return nn.Sequential(*layers, nn.ConvTranspose3d(channels[-1], 1, 2, stride=2))
