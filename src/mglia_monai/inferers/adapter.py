"""The adapter that lets one of MONAI's inferers segment a scan."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from monai.data import MetaTensor
from monai.inferers import Inferer
from torch import Tensor

from mglia_monai.geometry.boxes import make_box
from mglia_monai.geometry.grid import Grid
from mglia_monai.geometry.resampling import resample
from mglia_monai.geometry.volume import Volume
from mglia_monai.inferers.context import DownsampledContext
from mglia_monai.inferers.runtime import LocalBranch
from mglia_monai.inferers.window_predictor import WindowPredictor
from mglia_monai.records.label_classes import OutputChannel
from mglia_monai.transforms.windowing import PAPER_WINDOWS_HU, CTAWindow

_GRID_MULTIPLE = 32  # Suits most networks, if the inferer passes the complete grid to them.
_POSITION_BLOCK_SIZE = 4  # Few enough blocks for exact float32 indices; the global map is far coarser.
_SLAB_THICKNESS_VOXELS = 32


class InfererAdapter(Inferer):
    """Gives one of MONAI's inferers the interface of `GlobalToLocalInferer`: from HU to aneurysm probabilities.

    The scan is resampled to the training spacing, each window gets the network's input channels and its gate, and the
    logits are converted to probabilities on the scan's grid.

    Args:
        inferer: calls a network on windows of its input, as `SlidingWindowInferer` does.
        spacing_mm: the spacing that the network was trained at.
        windows_hu: the intensity windows that it was trained with.
        amp: whether to use mixed precision on a GPU.
    """

    def __init__(
        self,
        inferer: Inferer,
        spacing_mm: float,
        windows_hu: Sequence[Sequence[float]] = PAPER_WINDOWS_HU,
        amp: bool = True,
    ) -> None:
        super().__init__()
        self.inferer = inferer
        self.spacing_mm = spacing_mm
        self.intensity = CTAWindow(windows_hu)
        self.amp = amp

    @torch.no_grad()
    def __call__(self, inputs: Tensor, network: Callable, *args: Any, **kwargs: Any) -> MetaTensor:
        """Return the aneurysm probabilities for a MetaTensor of HU, (1, 1, X, Y, Z), with its shape and affine."""
        stored_scan = Volume.from_tensor(inputs)
        scan = stored_scan.to_scan_frame()
        grid = scan.grid.make_isotropic(self.spacing_mm, _GRID_MULTIPLE)
        predictor = WindowPredictor(network, scan, DownsampledContext(), self.intensity, self.amp)
        branch = LocalBranch(network, 0)

        block_grid = grid.resize([length // _POSITION_BLOCK_SIZE for length in grid.shape])
        channels = [resample(scan, grid)]
        if predictor.global_map is not None:
            channels.append(_compute_block_indices(block_grid))

        def predict_windows(windows: Tensor) -> Tensor:
            window_logits = []
            for hu, *block_indices in windows:
                window_inputs = [predictor.convert_to_channels(hu)]
                if block_indices:
                    center_index = int(block_indices[0][tuple(length // 2 for length in hu.shape)])
                    center_mm = block_grid.voxel_to_world(np.unravel_index(center_index, block_grid.shape))
                    window_inputs.append(
                        predictor.sample_gate(Grid.from_center(center_mm, hu.shape, grid.affine[:3, :3]))
                    )
                window_logits.append(predictor.compute_logits(branch, *window_inputs)[:, : OutputChannel.ARTERY])
            return torch.cat(window_logits).to(windows.device)

        logits = self.inferer(torch.stack(channels)[None], predict_windows)
        on_grid = Volume(torch.as_tensor(logits)[0, 0].float().sigmoid_().cpu().numpy(), grid.affine)

        probability = Volume.zeros(stored_scan.grid, np.float32)
        reoriented_voxels = probability.reorient().voxels
        for start in range(0, scan.grid.shape[2], _SLAB_THICKNESS_VOXELS):
            box = make_box((0, 0, start), np.minimum((np.inf, np.inf, start + _SLAB_THICKNESS_VOXELS), scan.grid.shape))
            reoriented_voxels[box] = resample(on_grid, scan.grid.crop(box)).numpy()
        return probability.as_tensor(inputs.ndim)


def _compute_block_indices(block_grid: Grid) -> Tensor:
    """Return the flat index of each voxel's block. As an input channel, it locates each window for the gate."""
    indices = torch.arange(math.prod(block_grid.shape), dtype=torch.float32).view(1, 1, *block_grid.shape)
    return F.interpolate(indices, scale_factor=_POSITION_BLOCK_SIZE)[0, 0]
