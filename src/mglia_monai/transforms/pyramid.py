"""The pyramid weights of equation 5."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from mglia_monai.geometry.lesions import Lesion
from mglia_monai.geometry.volume import Volume


@dataclass(frozen=True)
class PyramidWeights:
    """Cross-entropy weights that rise with depth in a small lesion and are constant in a large one.

    Background has weight 1. The defaults are GLIA-Net's.

    Args:
        rim: the weight on the surface of a small lesion.
        core: the weight at its deepest voxel. A large lesion has the mean of `rim` and `core` throughout.
        small_mm3: the maximum volume of a small lesion. The default is GLIA-Net's 400 voxels at 0.5 mm.
    """

    rim: float = 3.0
    core: float = 20.0
    small_mm3: float = 50.0

    def __call__(self, lesion: Lesion) -> Volume:
        """Return the weights of the complete `lesion`, on the grid of `lesion.to_mask()`.

        Voxels outside the lesion repeat the surface weight, so that interpolation does not reduce it.
        """
        mask = lesion.to_mask()
        relative_depth = np.full(mask.grid.shape, 0.5)
        if lesion.volume_mm3 <= self.small_mm3:
            depth_mm = ndimage.distance_transform_edt(mask.voxels, mask.grid.spacing_mm)
            depth_mm = (depth_mm - depth_mm[mask.voxels].min()).clip(0)
            if depth_mm.any():
                relative_depth = depth_mm / depth_mm.max()
        return Volume(self.rim + relative_depth * (self.core - self.rim), mask.affine)
