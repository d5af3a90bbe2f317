"""The time to segment one scan with three baselines in eager PyTorch.

On a CPU, each baseline times a few float32 windows and multiplies by the exact window count. GLIA-Net and nnU-Net
include only their networks, so the speedups are lower bounds. Their weights are random, which does not affect the time.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from common import measure_seconds
from monai.inferers import SlidingWindowInferer
from monai.transforms import Invertd, Spacingd
from torch import nn

from mglia_monai.geometry.volume import Volume
from mglia_monai.inferers import GLIAWindowPlanner
from mglia_monai.networks import GLIANet
from mglia_monai.transforms import CTAWindow

_ROI_SIZE = 96
_NNUNET_ROI_SIZE = 128
_GPU_WINDOW_BATCH_SIZE = 4


class BaselineTiming(NamedTuple):
    """The sliding-window count and the total time for one scan."""

    window_count: int
    seconds: float


def time_glia_net(scan: Volume, device: str) -> BaselineTiming:
    """Time GLIA-Net's 96³ windows at stride 48, with both branches for each window."""
    window_count = len(GLIAWindowPlanner()(scan.to_scan_frame())[1])
    window, context = torch.rand(2, 1, 3, _ROI_SIZE, _ROI_SIZE, _ROI_SIZE, device=device)
    box = torch.eye(3, 4, device=device)[None] / 5
    return BaselineTiming(window_count, window_count * _time_forward(GLIANet().to(device), window, context, box))


def time_stock_monai(scan: Volume, network: nn.Module, spacing_mm: float, device: str) -> BaselineTiming:
    """Time `network` in a pipeline of `Spacingd`, `SlidingWindowInferer` and `Invertd`.

    On a GPU, the complete pipeline runs on the device, with mixed precision and batched windows.
    """
    window_shapes = []

    def record_window(window: torch.Tensor) -> torch.Tensor:
        window_shapes.append(window.shape)
        return window[:, :1]

    overhead_seconds = measure_seconds(lambda: _run_stock_pipeline(scan, record_window, spacing_mm, device, 1))
    window_count = len(window_shapes)
    if torch.device(device).type != "cuda":
        window_seconds = _time_forward(network, torch.rand(window_shapes[0], device=device), repeat_count=7)
        return BaselineTiming(window_count, overhead_seconds + window_count * window_seconds)

    def predict_window(window: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cuda"):
            return network(window.as_subclass(torch.Tensor))[:, :1].float()

    def run_pipeline() -> None:
        _run_stock_pipeline(scan, predict_window, spacing_mm, device, _GPU_WINDOW_BATCH_SIZE)

    run_pipeline()
    return BaselineTiming(window_count, measure_seconds(run_pipeline))


def time_nnunet(scan: Volume, device: str) -> BaselineTiming:
    """Time nnU-Net v2's `PlainConvUNet` as planned for near-isotropic voxels: 128³ windows with 50% overlap."""
    # Imported here because only `make bench` installs this package.
    from dynamic_network_architectures.architectures.unet import PlainConvUNet

    network = PlainConvUNet(
        input_channels=1,
        n_stages=6,
        features_per_stage=(32, 64, 128, 256, 320, 320),
        conv_op=nn.Conv3d,
        kernel_sizes=3,
        strides=(1, 2, 2, 2, 2, 2),
        n_conv_per_stage=2,
        num_classes=2,
        n_conv_per_stage_decoder=2,
        conv_bias=True,
        norm_op=nn.InstanceNorm3d,
        norm_op_kwargs={"affine": True},
        nonlin=nn.LeakyReLU,
        nonlin_kwargs={"inplace": True},
    )
    stride = _NNUNET_ROI_SIZE // 2
    window_count = math.prod(math.ceil(max(size - _NNUNET_ROI_SIZE, 0) / stride) + 1 for size in scan.voxels.shape)
    window = torch.rand(1, 1, *[_NNUNET_ROI_SIZE] * 3, device=device)
    return BaselineTiming(window_count, window_count * _time_forward(network.to(device), window, repeat_count=1))


@torch.no_grad()
def _run_stock_pipeline(
    scan: Volume, predictor: Callable[[torch.Tensor], torch.Tensor], spacing_mm: float, device: str, batch_size: int
) -> torch.Tensor:
    spacing = Spacingd("image", spacing_mm, dtype="float32")
    data = spacing({"image": scan.as_tensor().to(device)})
    logits = SlidingWindowInferer(_ROI_SIZE, batch_size, overlap=0.25)(CTAWindow()(data["image"])[None], predictor)
    inverted = Invertd("pred", spacing, "image", nearest_interp=False)({**data, "pred": logits[0].sigmoid()})
    return inverted["pred"].gt(0.5).cpu()


@torch.no_grad()
def _time_forward(network: nn.Module, *inputs: torch.Tensor, repeat_count: int = 3) -> float:
    network.eval()(*inputs)
    return measure_seconds(lambda: network(*inputs), repeat_count)
