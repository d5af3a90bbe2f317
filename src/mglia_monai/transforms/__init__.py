"""MONAI transforms, in array and dictionary form."""

from mglia_monai.transforms.alignment import align_targets
from mglia_monai.transforms.contrast import RandContrastd
from mglia_monai.transforms.lesion_mask import LesionMask, LesionMaskd
from mglia_monai.transforms.pyramid import PyramidWeights
from mglia_monai.transforms.sampling import RandPatch, RandPatchd
from mglia_monai.transforms.scan_check import CheckScan, CheckScand
from mglia_monai.transforms.warping import RandWarpd
from mglia_monai.transforms.windowing import CTAWindow, CTAWindowd

__all__ = [
    "CTAWindow",
    "CTAWindowd",
    "CheckScan",
    "CheckScand",
    "LesionMask",
    "LesionMaskd",
    "PyramidWeights",
    "RandContrastd",
    "RandPatch",
    "RandPatchd",
    "RandWarpd",
    "align_targets",
]
