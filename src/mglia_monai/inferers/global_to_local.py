"""The global-to-local sliding-window inferer."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.inferers import Inferer
from torch import Tensor

from mglia_monai.geometry.boxes import Box, format_box, get_box_bounds
from mglia_monai.geometry.grid import Grid
from mglia_monai.geometry.resampling import resample
from mglia_monai.geometry.volume import Volume
from mglia_monai.inferers.context import ContextSource
from mglia_monai.inferers.planner import Planner, Window
from mglia_monai.inferers.refinement import (
    BLOCK_SIZE,
    CandidateRefinement,
    plan_candidate_windows,
    plan_vessel_windows,
)
from mglia_monai.inferers.runtime import RuntimeCache
from mglia_monai.inferers.window_predictor import WindowPredictor
from mglia_monai.records.label_classes import OutputChannel
from mglia_monai.transforms.windowing import CTAWindow
from mglia_monai.utils.errors import InputError

ARTERY_VALUE = 1
VEIN_VALUE = 2

_ANEURYSM_CHANNELS = slice(OutputChannel.ANEURYSM, OutputChannel.ARTERY)
_VESSEL_CHANNELS = slice(OutputChannel.ARTERY, None)
_EXAMPLE_BOX = (slice(0, 32),) * 3
_MAX_UINT8 = 255

type _Predict = Callable[[Grid], Tensor]
"""Maps a window to the probabilities (C, X, Y, Z) of some output channels."""


class GlobalToLocalInferer(Inferer):
    """Runs the global branch once on the complete scan, and then the local branch on each planned window.

    Args:
        plan: plans the windows. Where they overlap, probabilities are averaged.
        context: computes the global branch's input. It is not used for a network without a global branch.
        intensity: converts HU to the network's channels.
        compiled: whether to use OpenVINO on a CPU, if it is installed and reproduces the network's output.
        amp: whether to use mixed precision on a GPU.
        close_up: makes the planned windows a coarse detection, and segments only around what that detects. False
            means None, which MONAI's command line cannot pass.
    """

    def __init__(
        self,
        plan: Planner,
        context: ContextSource | None,
        intensity: CTAWindow | None = None,
        compiled: bool = True,
        amp: bool = True,
        close_up: CandidateRefinement | None = None,
    ) -> None:
        super().__init__()
        self.planner = plan
        self.context = context
        self.intensity = intensity or CTAWindow()
        self.compiled = compiled
        self.amp = amp
        self.refinement = close_up or None
        self.runtimes = RuntimeCache()

    @torch.no_grad()
    def __call__(self, inputs: Tensor, network: Callable, *args: Any, **kwargs: Any) -> MetaTensor:
        """Return the aneurysm probability of each voxel.

        Args:
            inputs: a MetaTensor of HU, (1, 1, X, Y, Z).
            network: its output has one, two or three channels, as `convert_to_sigmoid_logits` defines them.

        Returns:
            float32 probabilities with the shape and the affine of `inputs`. They are 0 outside the planned windows
            and where coarse detection does not respond. `meta["searched"]` is None if the plan covers the scan, and
            otherwise lists the planned boxes as voxel ranges of the reoriented scan.

        Raises:
            InputError: if the network's weights or outputs are not finite.
        """
        stored_scan = Volume.from_tensor(inputs)
        scan = stored_scan.to_scan_frame()
        grid, planned_windows = self.planner(scan)
        predictor = WindowPredictor(network, scan, self.context, self.intensity, self.amp)
        windows = planned_windows
        if self.refinement is not None:
            windows = plan_candidate_windows(self._detect_blocks(predictor, grid, windows, _ANEURYSM_CHANNELS))

        predict = self._bind_runtime(predictor, grid, 0, _ANEURYSM_CHANNELS)
        mean = Volume.zeros(grid, np.float32)
        counts = Volume.zeros(grid, np.uint8).voxels
        for window in windows:
            counts[window.valid_box] += 1
            torch.from_numpy(mean.voxels[window.valid_box]).lerp_(
                self._segment_window(predict, grid, window), 1 / torch.from_numpy(counts[window.valid_box])
            )

        probability = Volume.zeros(stored_scan.grid, np.float32)
        reoriented_voxels = probability.reorient().voxels
        for box in _find_scan_boxes(scan.grid, grid, windows):
            reoriented_voxels[box] = resample(mean, scan.grid.crop(box)).numpy()
        output = probability.as_tensor(inputs.ndim)
        output.meta["searched"] = _format_searched_boxes(scan.grid, grid, planned_windows)
        return output

    @torch.no_grad()
    def segment_vessels(self, inputs: Tensor, network: Callable) -> Volume:
        """Return the arteries and veins in the planned windows.

        Only the blocks in which coarse detection finds a vessel are segmented at full resolution.

        Args:
            inputs: a MetaTensor of HU, (1, 1, X, Y, Z).
            network: its output has aneurysm, artery and vein channels.

        Returns:
            A uint8 volume on the grid of `inputs`: 0 for background, 1 for arteries and aneurysms, and 2 for veins.

        Raises:
            InputError: if the network has no vessel channels, or its weights or outputs are not finite.
        """
        stored_scan = Volume.from_tensor(inputs)
        scan = stored_scan.to_scan_frame()
        grid, windows = self.planner(scan)
        predictor = WindowPredictor(network, scan, self.context, self.intensity, self.amp)
        predict = self._bind_runtime(predictor, grid, 0, _VESSEL_CHANNELS)
        if len(predict(grid.crop(windows[-1].box if windows else _EXAMPLE_BOX))) == 0:
            raise InputError(
                f"The model ({type(network).__name__}) has no artery and vein outputs. Use a bundle that was trained "
                "with `network_def#out_channels` 3 on vessel labels."
            )
        if self.refinement is not None:
            windows = plan_vessel_windows(self._detect_blocks(predictor, grid, windows, _VESSEL_CHANNELS))

        # Vessels occur throughout the head, so their probabilities are quantized to a quarter of the memory.
        quantized = [Volume.zeros(grid, np.uint8), Volume.zeros(grid, np.uint8)]
        for window in windows:
            for volume, probability in zip(quantized, predict(grid.crop(window.box)), strict=True):
                values = (probability[window.valid_output_box] * _MAX_UINT8).round_().byte()
                volume.voxels[window.valid_box] = values.cpu().numpy()

        vessels = Volume.zeros(stored_scan.grid, np.uint8)
        reoriented_voxels = vessels.reorient().voxels
        for box in _find_scan_boxes(scan.grid, grid, windows):
            artery, vein = (resample(volume, scan.grid.crop(box)).numpy() for volume in quantized)
            is_vessel = np.maximum(artery, vein) > _MAX_UINT8 / 2
            reoriented_voxels[box] = np.where(artery >= vein, np.uint8(ARTERY_VALUE), np.uint8(VEIN_VALUE)) * is_vessel
        return vessels

    def _bind_runtime(self, predictor: WindowPredictor, grid: Grid, level: int, channels: slice) -> _Predict:
        """Return the function that predicts `channels` at the decoder `level`."""
        runtime = self.runtimes.get_runtime(
            predictor.network, level, self.compiled, lambda: predictor.compute_inputs(grid.crop(_EXAMPLE_BOX))
        )

        def predict_window(window_grid: Grid) -> Tensor:
            return predictor.compute_logits(runtime, *predictor.compute_inputs(window_grid))[0, channels].sigmoid()

        return predict_window

    def _detect_blocks(
        self, predictor: WindowPredictor, grid: Grid, windows: list[Window], channels: slice
    ) -> np.ndarray:
        """Return which blocks of `grid` exceed the candidate threshold in any of `channels`, margins included."""
        assert self.refinement is not None
        predict = self._bind_runtime(predictor, grid, self.refinement.level, channels)
        is_detected = np.zeros([-(-length // BLOCK_SIZE) for length in grid.shape], bool)
        for window in windows:
            is_above = (predict(grid.crop(window.box)) > self.refinement.floor).any(0).cpu().numpy()
            start, stop = get_box_bounds(window.box)
            centers = start + (np.argwhere(is_above) + 0.5) * (stop - start) / is_above.shape
            is_detected[tuple((centers // BLOCK_SIZE).astype(int).clip(0, np.array(is_detected.shape) - 1).T)] = True
        return is_detected

    def _segment_window(self, predict: _Predict, grid: Grid, window: Window) -> Tensor:
        """Return the aneurysm probabilities in the window's valid region, with test-time augmentation."""
        probability = predict(grid.crop(window.box))[0][window.valid_output_box].cpu()
        if self.refinement is not None and (box := self.refinement.find_candidate_roi(probability.numpy())) is not None:
            roi = grid.crop(window.valid_box).crop(box)
            for augmented in self.refinement.iterate_augmented_grids(roi):
                probability[box] += resample(Volume(predict(augmented)[0].cpu().numpy(), augmented.affine), roi)
            probability[box] /= self.refinement.mirrors
        return probability


def _find_scan_boxes(scan_grid: Grid, grid: Grid, windows: list[Window]) -> list[Box]:
    """Return the boxes of `scan_grid` that cover the valid regions of `windows`, which are on `grid`."""
    return [scan_grid.find_covering_box(grid.crop(window.valid_box)) for window in windows]


def _format_searched_boxes(scan_grid: Grid, grid: Grid, windows: list[Window]) -> str | None:
    if sum(np.prod(grid.crop(window.valid_box).shape) for window in windows) >= np.prod(grid.shape):
        return None
    return " ".join(format_box(box) for box in _find_scan_boxes(scan_grid, grid, windows))
