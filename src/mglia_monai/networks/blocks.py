"""The building blocks that the networks share."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

INITIAL_LOGIT = -4.0
"""Nearly every voxel is background, and learning that prior would waste training steps."""


class InvertedResidual(nn.Module):
    """An inverted residual block: pointwise expansion, depthwise 3³ convolution, linear pointwise projection.

    Args:
        in_channels: input channel count. If it differs from `out_channels`, the shortcut is a pointwise convolution.
        out_channels: output channel count. The depthwise convolution has twice as many.
    """

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.in_channels = in_channels
        self.out_channels = out_channels
        hidden_channels = 2 * out_channels
        self.body = nn.Sequential(
            nn.Conv3d(in_channels, hidden_channels, 1),
            nn.ReLU(inplace=True),
            nn.Conv3d(hidden_channels, hidden_channels, 3, padding=1, groups=hidden_channels, bias=False),
            nn.BatchNorm3d(hidden_channels),
            nn.ReLU(inplace=True),
            nn.Conv3d(hidden_channels, out_channels, 1, bias=False),
        )
        self.shortcut = (
            nn.Identity() if in_channels == out_channels else nn.Conv3d(in_channels, out_channels, 1, bias=False)
        )

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # TorchScript drops the branch only if this is the entire condition.
            if self.training and self._is_fusable(x):
                return self._forward_fused(x)
            if self.training and x.is_cuda and torch.is_autocast_enabled("cuda"):
                return self._forward_dense(x)
        return self.body(x).add_(self.shortcut(x))

    @torch.jit.unused
    def _is_fusable(self, x: Tensor) -> bool:
        """Return whether the fused CPU kernels, which work on vectors of 8 float32 channels, support `x`."""
        is_aligned = self.out_channels % 8 == 0 and (self.in_channels % 8 == 0 or not x.requires_grad)
        is_valid_batch = x.ndim == 5 and x.shape[1] == self.in_channels
        is_cpu_float32 = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        return is_aligned and is_valid_batch and is_cpu_float32 and self.body[3].training

    @torch.jit.unused
    def _forward_fused(self, x: Tensor) -> Tensor:
        # Imported here because importing Numba is slow.
        from mglia_monai.networks.fused.block import run_fused_block

        return run_fused_block(x, self.body, self.shortcut)

    @torch.jit.unused
    def _forward_dense(self, x: Tensor) -> Tensor:
        """Run the depthwise layer as a dense convolution with diagonal weights, which can use tensor cores."""
        weight = torch.diag_embed(self.body[2].weight[:, 0].permute(1, 2, 3, 0), dim1=0, dim2=1)  # type: ignore[index]
        return self.body[3:](F.conv3d(self.body[:2](x), weight, padding=1)).add_(self.shortcut(x))


def build_stage(in_channels: int, out_channels: int, block_count: int) -> nn.Sequential:
    """Return a sequence of `block_count` inverted residual blocks."""
    return nn.Sequential(
        *(InvertedResidual(out_channels if index else in_channels, out_channels) for index in range(block_count))
    )


def build_output_layer(in_channels: int, out_channels: int = 1) -> nn.Conv3d:
    """Return a pointwise convolution to `out_channels` logits, with its biases at `INITIAL_LOGIT`."""
    layer = nn.Conv3d(in_channels, out_channels, 1)
    layer.bias = nn.Parameter(torch.full((out_channels,), INITIAL_LOGIT))
    return layer


def limit_aneurysm_logit(logits: Tensor) -> Tensor:
    """Replace the aneurysm logit with the soft minimum of the aneurysm and artery logits.

    A voxel is then never more probably an aneurysm than an artery, so the artery output suppresses false positives.

    Args:
        logits: (B, 3, ...), in the order of `OutputChannel`.

    Returns:
        float32 logits of the same shape.
    """
    logits = logits.float()
    aneurysm = logits[:, :1]
    artery = logits[:, 1:2]
    # Equal to -logaddexp(-aneurysm, -artery), which the ONNX exporter expands into exponentials that overflow.
    return torch.cat([aneurysm - F.softplus(aneurysm - artery), logits[:, 1:]], dim=1)
