"""NIfTI-1 and NIfTI-2 files, `.hdr`/`.img` pairs, and nibabel images."""

import logging
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from isal import igzip
from nibabel.affines import voxel_sizes
from nibabel.arrayproxy import ArrayProxy
from nibabel.spatialimages import SpatialImage
from nibabel.volumeutils import apply_read_scaling

from mglia_monai.geometry.grid import Grid
from mglia_monai.io.image_file import ImageFile, make_geometry_error, require_volume_shape
from mglia_monai.io.scan import NiftiGeometry
from mglia_monai.io.voxel_data import DAMAGE_REMEDY, GZIP_MAGIC, VoxelData
from mglia_monai.utils.errors import InputError

_PAIR_SUFFIX = re.compile(r"\.(hdr|img)(\.gz)?$", re.IGNORECASE)

_SPATIAL_UNIT_MASK = 0b111  # The higher bits of `xyzt_units` hold the time unit, which a 3D volume does not use.
_MILLIMETER_CODE = 2
_MM_PER_UNIT_CODE = {0: 1.0, 1: 1e3, _MILLIMETER_CODE: 1.0, 3: 1e-3}

_GEOMETRY_FIELDS = (
    *("pixdim", "qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z"),
)
_EXTENSION_FLAG_BYTES = 4
_MAX_FORM_OFFSET_VOXELS = 0.5
_NO_ORIENTATION = "it is an Analyze image, which does not record left and right"

# nibabel logs the header fields that it corrects. Those that affect the geometry are validated here.
_SILENT_LOGGER = logging.Logger(__name__, logging.CRITICAL + 1)


def open_nifti(path: Path) -> ImageFile:
    """Read the header of a single-file NIfTI image or of a pair. Header extensions are skipped unparsed.

    Raises:
        InputError: if the header is invalid, or the pair's other file is missing.
    """
    with path.open("rb") as file:
        is_compressed = file.read(len(GZIP_MAGIC)) == GZIP_MAGIC  # Renamed files can have the wrong suffix.
    with igzip.open(path) if is_compressed else path.open("rb") as stream:
        header = _parse_header(stream.read(nib.Nifti2Header.sizeof_hdr))
    rejection_reasons = _validate_qform_spacing(header)
    header.check_fix(_SILENT_LOGGER)
    shape = header.get_data_shape()
    require_volume_shape(shape)

    offset = header.get_data_offset()
    data_paths: tuple[Path, ...] = ()
    if is_pair_file(path):
        if (data_path := find_pair_file(path, "img")) is None:
            raise InputError("its voxels belong in an .img file of the same name, which does not exist; restore it")
        data_paths = (data_path,)
        is_compressed = data_path.suffix.lower() == ".gz"
    else:
        data_path = path
        offset = offset or header.sizeof_hdr + _EXTENSION_FLAG_BYTES
    data = VoxelData(data_path, shape, header.get_data_dtype(), "gzip" if is_compressed else "raw", 0, offset)
    read_array = partial(_read_scaled_array, data, *header.get_slope_inter())
    image = _make_image_file(header, shape, header.get_best_affine(), read_array)
    return replace(image, rejection_reasons=image.rejection_reasons + rejection_reasons, data_paths=data_paths)


def open_nibabel_image(image: SpatialImage) -> ImageFile:
    """Wrap a nibabel image. The voxels of a compressed NIfTI file are read with checksum validation.

    Raises:
        InputError: if the image has no valid geometry, or is not one 3D volume.
    """
    proxy: Any = image.dataobj
    read_array: Callable[[], np.ndarray] = partial(np.asanyarray, proxy)
    if not isinstance(image.header, nib.Nifti1Header):
        if isinstance(image, nib.AnalyzeImage) and image.get_filename():
            raise make_geometry_error(_NO_ORIENTATION)
        if image.affine is None:
            raise make_geometry_error("its `affine` is None")
        return ImageFile(image.shape, image.affine, read_array)
    if type(proxy) is ArrayProxy and str(proxy.file_like).lower().endswith(".gz"):
        data = VoxelData(Path(str(proxy.file_like)), proxy.shape, proxy.dtype, "gzip", 0, proxy.offset)
        read_array = partial(_read_scaled_array, data, proxy.slope, proxy.inter)
    affine = image.header.get_best_affine() if image.affine is None else image.affine
    return _make_image_file(image.header, image.shape, affine, read_array)


def list_itk_affines(geometry: NiftiGeometry) -> list[np.ndarray]:
    """Return the affines to RAS millimeters that ITK, and so 3D Slicer, may use instead of a header's sform.

    They are the qform, and the sform with the spacing of `pixdim`. Which one applies depends on ITK's version.
    """
    header = nib.Nifti1Header()
    for name, value in geometry.items():
        header[name] = value
    affines = [header.get_qform()] if header["qform_code"] else []
    if header["sform_code"]:
        sform = header.get_sform()
        affines.append(sform @ np.diag([*header["pixdim"][1:4] / voxel_sizes(sform), 1]))
    to_mm = _make_unit_affine(geometry["xyzt_units"])
    return [to_mm @ affine for affine in affines if np.isfinite(affine).all() and np.linalg.det(affine) != 0]


def is_pair_file(path: Path) -> bool:
    """Return whether `path` ends in `.hdr` or `.img`, optionally followed by `.gz`."""
    return _PAIR_SUFFIX.search(path.name) is not None


def find_pair_file(path: Path, extension: str) -> Path | None:
    """Return the existing file with `extension`, `hdr` or `img`, of the pair that `path` belongs to, or None."""
    stem = _PAIR_SUFFIX.sub("", path.name)
    suffixes = [f".{extension}", f".{extension}.gz"]
    if path.suffix.lower() == ".gz":
        suffixes.reverse()
    candidates = (path.with_name(stem + variant) for suffix in suffixes for variant in (suffix, suffix.upper()))
    return next((candidate for candidate in candidates if candidate.is_file()), None)


def _parse_header(content: bytes) -> nib.Nifti1Header:
    for header_class in (nib.Nifti2Header, nib.Nifti1Header):
        if header_class.may_contain_header(content):
            return header_class(content[: header_class.sizeof_hdr], check=False)
    if nib.AnalyzeHeader.may_contain_header(content):
        raise make_geometry_error(_NO_ORIENTATION)
    raise InputError(f"it is truncated or damaged: it does not begin with a complete NIfTI header; {DAMAGE_REMEDY}")


def _validate_qform_spacing(header: nib.Nifti1Header) -> tuple[str, ...]:
    """Return rejection reasons for a `pixdim` that defines the geometry, before nibabel substitutes other values."""
    spacing = header["pixdim"][1:4]
    if header["sform_code"] != 0 or header["qform_code"] == 0 or (spacing > 0).all():
        return ()
    if not (np.abs(spacing) > 0).all():
        raise make_geometry_error(f"it has no sform, and its `pixdim` is {spacing.tolist()}")
    return (f"its `pixdim` is {spacing.tolist()}, and a negative spacing leaves its orientation ambiguous",)


def _read_scaled_array(data: VoxelData, slope: Any, intercept: Any) -> np.ndarray:
    return apply_read_scaling(data.read_array(), slope, intercept)


def _make_unit_affine(unit_code: int) -> np.ndarray:
    """Return the affine from the length unit `unit_code` to millimeters."""
    return np.diag([*[_MM_PER_UNIT_CODE[unit_code]] * 3, 1])


def _make_image_file(
    header: nib.Nifti1Header, shape: tuple[int, ...], affine: np.ndarray, read_array: Callable[[], np.ndarray]
) -> ImageFile:
    if header["qform_code"] == header["sform_code"] == 0:
        raise make_geometry_error("with neither a qform nor an sform, left and right are unknown")
    rejection_reasons = []
    warnings = []
    unit_code = int(header["xyzt_units"]) & _SPATIAL_UNIT_MASK
    if unit_code not in _MM_PER_UNIT_CODE:
        rejection_reasons.append(f"its `xyzt_units` has the undefined length unit {unit_code}, read as millimeters")
        unit_code = _MILLIMETER_CODE
    image = ImageFile(shape, _make_unit_affine(unit_code) @ affine, read_array)

    if header["qform_code"] and header["sform_code"]:
        qform = header.get_qform()
        if np.linalg.det(qform) * np.linalg.det(affine) < 0:
            rejection_reasons.append("its qform and sform mirror each other, so left and right are ambiguous")
        elif not Grid(shape[:3], affine).is_coincident(Grid(shape[:3], qform), _MAX_FORM_OFFSET_VOXELS):
            warnings.append(
                "The scan's qform and sform differ. Positions and meshes follow the sform; the mask has both forms."
            )
    geometry: NiftiGeometry | None = None
    if np.allclose(header.get_best_affine(), affine):  # The affine of an image in memory can be newer than its header.
        geometry = {name: header[name].tolist() for name in _GEOMETRY_FIELDS}
        geometry["xyzt_units"] = unit_code or _MILLIMETER_CODE
    return replace(image, rejection_reasons=tuple(rejection_reasons), warnings=tuple(warnings), nifti_geometry=geometry)
