"""The input of the global branch."""

from typing import Protocol

import torch

from mglia_monai.geometry.grid import Grid
from mglia_monai.geometry.resampling import resample
from mglia_monai.geometry.volume import DOWNSAMPLED_SPACING_MM, Volume


class ContextSource(Protocol):
    """Computes the global branch's input from a scan in the scan frame."""

    def __call__(self, scan: Volume) -> tuple[torch.Tensor, Grid]:
        """Return the HU (X, Y, Z) of the complete scan at low resolution, and the grid that window boxes refer to."""
        ...


class DownsampledContext:
    """The anti-aliased scan at a spacing of 4 mm, whatever its extent is."""

    def __call__(self, scan: Volume) -> tuple[torch.Tensor, Grid]:
        grid = scan.grid.make_isotropic(DOWNSAMPLED_SPACING_MM, multiple=8)
        return resample(scan.downsampled, grid), grid
