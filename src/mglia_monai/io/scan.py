"""A scan with its diagnostics, and the limits that every reader applies before allocating voxels."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any, cast

import numpy as np
import torch
from monai.data import MetaTensor

from mglia_monai.geometry.grid import Grid
from mglia_monai.geometry.volume import Volume
from mglia_monai.utils.errors import InputError

type NiftiGeometry = dict[str, Any]
"""The values of a NIfTI header's qform, sform, spacing and unit fields, by field name."""

MAX_VOXELS = 2**32
MAX_EXTENT_MM = (1000, 1000, 2500)
"""Limits on the sorted extents of a grid: wider than a scanner's bore, and longer than a whole-body scan."""
MAX_SLICE_MM = 2.0
"""The largest slice thickness or spacing that is accepted without `--force`."""

_SLICE_TOLERANCE_MM = 0.01


@dataclass(frozen=True)
class ScanDiagnostics:
    """What the reader and the suitability check found.

    Attributes:
        warnings: sentences for the scan's result.
        rejection_reasons: clauses that state why the scan is rejected unless it is forced.
        series: a description of the selected DICOM series; None for other formats.
        forced: whether rejection reasons were overridden.
    """

    warnings: tuple[str, ...] = ()
    rejection_reasons: tuple[str, ...] = ()
    series: str | None = None
    forced: bool = False


@dataclass(frozen=True, eq=False)
class Scan(Volume):
    """A volume of int16 Hounsfield units, in its file's storage order and world frame.

    Attributes:
        diagnostics: the warnings and rejection reasons.
        nifti_geometry: the geometry fields of a NIfTI scan, which `io.writer.to_nifti` copies to its outputs.
    """

    diagnostics: ScanDiagnostics = field(default_factory=ScanDiagnostics)
    nifti_geometry: NiftiGeometry | None = field(default=None, kw_only=True)

    @classmethod
    def from_tensor(cls, tensor: torch.Tensor) -> Scan:
        """Invert `as_tensor`. A `MetaTensor` from another source gives empty diagnostics."""
        volume = Volume.from_tensor(tensor)
        meta = cast(MetaTensor, tensor).meta
        diagnostics = ScanDiagnostics(**meta.get("diagnostics", {}))
        return cls(volume.voxels, volume.affine, diagnostics, nifti_geometry=meta.get("nifti_geometry"))

    def as_tensor(self, ndim: int = 4) -> MetaTensor:
        """Extend `Volume.as_tensor` with the entries of `to_meta`."""
        tensor = super().as_tensor(ndim)
        tensor.meta.update(self.to_meta())
        return tensor

    def to_meta(self) -> dict[str, Any]:
        """Return the `MetaTensor.meta` entries that carry this class's attributes through transforms."""
        meta: dict[str, Any] = {"diagnostics": asdict(self.diagnostics)}
        if self.nifti_geometry is not None:
            meta["nifti_geometry"] = self.nifti_geometry
        return meta


def require_size_limit(shape: tuple[int, ...]) -> None:
    """Raise `InputError` if `shape` has more than `MAX_VOXELS` voxels."""
    if math.prod(map(int, shape)) > MAX_VOXELS:
        raise InputError(
            f"it has {' x '.join(map(str, shape))} voxels, and the limit is 2^32; "
            "check its header, or crop it to the head"
        )


def require_extent_limit(grid: Grid) -> None:
    """Raise `InputError` if `grid` exceeds `MAX_EXTENT_MM`. The inference grid grows with the physical extent."""
    if not (np.sort(grid.extent_mm) <= MAX_EXTENT_MM).all():
        raise InputError(
            f"its extent is {' x '.join(f'{size:.6g}' for size in grid.extent_mm.round())} mm, and the limit is "
            f"{' x '.join(map(str, MAX_EXTENT_MM))} mm; correct the spacing, positions or length unit in its header"
        )


def describe_thick_slices(slice_mm: float) -> str:
    """Return the rejection reason for a slice thickness of `slice_mm`, or an empty string if it is acceptable."""
    if slice_mm <= MAX_SLICE_MM + _SLICE_TOLERANCE_MM:
        return ""
    return f"its slices are {slice_mm:.3g} mm thick, and aneurysm detection requires {MAX_SLICE_MM:g} mm or less"
