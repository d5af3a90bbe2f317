"""Converting the voxels of an image file to int16 Hounsfield units."""

import numpy as np
from scipy import ndimage

from mglia_monai.anatomy.attenuation import AIR_HU
from mglia_monai.io.scan import ScanDiagnostics

_MAX_HU = np.iinfo(np.int16).max


def convert_to_hounsfield(voxels: np.ndarray) -> tuple[np.ndarray, ScanDiagnostics]:
    """Round and clip `voxels` to int16, without modifying them. Values below `AIR_HU` or not finite become `AIR_HU`.

    Args:
        voxels: real-valued array of shape (X, Y, Z).

    Returns:
        A writable array with positive strides, as `torch.from_numpy` requires, and diagnostics of non-finite voxels.
    """
    diagnostics = ScanDiagnostics()
    if voxels.dtype.kind == "f":
        voxels = np.rint(voxels)
        if not (is_finite := np.isfinite(voxels)).all():
            diagnostics = _diagnose_non_finite_voxels(voxels, ~is_finite)
            voxels[~is_finite] = AIR_HU
    if not np.can_cast(voxels.dtype, np.int16) or voxels.min() < AIR_HU:
        voxels = voxels.clip(0 if voxels.dtype.kind == "u" else AIR_HU, _MAX_HU)
    is_shareable = voxels.flags.writeable and min(voxels.strides) > 0
    return voxels.astype(np.int16, copy=not is_shareable), diagnostics


def _diagnose_non_finite_voxels(voxels: np.ndarray, is_missing: np.ndarray) -> ScanDiagnostics:
    """Distinguish the NaN padding that resampling leaves around an image from data that is lost within it."""
    if infinite_count := np.count_nonzero(np.isinf(voxels)):
        return ScanDiagnostics(rejection_reasons=(f"{infinite_count:,} of its voxels are infinite, so it is damaged",))
    missing_count = np.count_nonzero(is_missing)
    if is_missing.all() or _has_missing_plane(is_missing) or _has_enclosed_component(is_missing):
        return ScanDiagnostics(
            rejection_reasons=(f"{missing_count:,} of its voxels are NaN, including voxels inside the imaged region",)
        )
    return ScanDiagnostics(warnings=(f"{missing_count:,} NaN voxels around the imaged region were read as air.",))


def _has_missing_plane(is_missing: np.ndarray) -> bool:
    """Return whether a completely missing plane lies between planes with data."""
    return any((np.diff(np.flatnonzero(~is_missing.all(axes))) > 1).any() for axes in ((0, 1), (0, 2), (1, 2)))


def _has_enclosed_component(is_missing: np.ndarray) -> bool:
    return ndimage.label(np.pad(is_missing, 1, constant_values=True), np.ones((3, 3, 3)))[1] > 1
