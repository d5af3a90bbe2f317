"""Reading a scan in any supported format, as int16 Hounsfield units on its own grid."""

import hashlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import ImageReader
from monai.utils import MetaKeys, SpaceKeys, ensure_tuple
from nibabel.spatialimages import SpatialImage

from mglia_monai.geometry.volume import Volume
from mglia_monai.io.dicom.files import compute_file_digest
from mglia_monai.io.dicom.headers import is_dicom
from mglia_monai.io.dicom.series_selection import select_single_stack
from mglia_monai.io.dicom.stacks import SliceStack
from mglia_monai.io.dicom.volume import read_stack
from mglia_monai.io.filenames import is_image_file
from mglia_monai.io.formats import find_header_file, list_data_files, open_image
from mglia_monai.io.hounsfield import convert_to_hounsfield
from mglia_monai.io.scan import Scan, ScanDiagnostics
from mglia_monai.utils.errors import wrap_read_errors

type Source = str | Path | SpatialImage | Sequence[str]
"""An image file, a nibabel image, a directory or ZIP archive with one DICOM study, or the files of a DICOM series."""


def list_source_files(source: Source) -> list[Path]:
    """Return the paths in `source`; none for a nibabel image."""
    return [] if isinstance(source, SpatialImage) else [Path(name).expanduser() for name in ensure_tuple(source)]


def is_dicom_source(source: Source) -> bool:
    """Return whether `source` is a directory, several files, or one file with DICOM content."""
    paths = list_source_files(source)
    if len(paths) != 1:
        return bool(paths)
    return paths[0].is_dir() or (not is_image_file(find_header_file(paths[0])) and is_dicom(paths[0]))


def find_source_stack(source: Source) -> SliceStack:
    """Return the CTA series of a DICOM `source`.

    Raises:
        InputError: if there is no such series, or the selection is ambiguous.
    """
    return select_single_stack(list_source_files(source))


def read_scan(source: Source) -> Scan:
    """Read a scan. Values below `AIR_HU`, such as a scanner's padding, become air.

    Returns:
        int16 voxels in storage order, with an affine to RAS millimeters and the reader's diagnostics. Pass it to
        `data.suitability.validate_scan`, which enforces the rejection reasons.

    Raises:
        InputError: if the file is damaged, is not one 3D volume, has no valid geometry, or exceeds the size limits.
    """
    if is_dicom_source(source):
        return read_stack(find_source_stack(source))
    image_source, name = _resolve_image_source(source)
    with wrap_read_errors(name):
        image = open_image(image_source)
        hu, voxel_diagnostics = convert_to_hounsfield(image.read_layers()[0])
    diagnostics = ScanDiagnostics(
        warnings=image.warnings + voxel_diagnostics.warnings,
        rejection_reasons=image.rejection_reasons + voxel_diagnostics.rejection_reasons,
    )
    return Scan(hu, image.affine, diagnostics, nifti_geometry=image.nifti_geometry)


def read_volume(path: Path) -> Volume:
    """Read a NIfTI, NRRD or MetaImage file without converting its values.

    Raises:
        InputError: as `read_scan` does.
    """
    with wrap_read_errors(str(path)):
        image = open_image(path)
        return Volume(image.read_layers()[0], image.affine)


def count_voxels(source: Source) -> int:
    """Return the number of voxels, reading only headers.

    Raises:
        InputError: if a header is invalid.
    """
    if is_dicom_source(source):
        return sum(math.prod(slice_header.shape) for slice_header in find_source_stack(source).slices)
    image_source, name = _resolve_image_source(source)
    with wrap_read_errors(name):
        return math.prod(open_image(image_source).shape)


def compute_content_hash(source: Source) -> str:
    """Return a SHA-256 of the bytes of the files in `source` and their data files, independent of names and order.

    Raises:
        InputError: if a file cannot be read.
    """
    paths = list_source_files(source)
    # The path of a DICOM file may identify the patient.
    is_single_image = len(paths) == 1 and is_image_file(find_header_file(paths[0]))
    with wrap_read_errors(str(paths[0]) if is_single_image else "its files"):
        digests = sorted(map(compute_file_digest, list_data_files(paths[0]) if is_single_image else paths))
    return hashlib.sha256("".join(digests).encode()).hexdigest()


def _resolve_image_source(source: Source) -> tuple[Path | SpatialImage, str]:
    """Return the argument for `open_image`, and its name for error messages."""
    if isinstance(source, SpatialImage):
        return source, source.get_filename() or "the image"
    path = list_source_files(source)[0]
    return path, str(path)


class ScanReader(ImageReader):
    """The `read_scan` reader for MONAI's `LoadImage`. Pass `dtype=None` to `LoadImage` to keep the voxels int16."""

    def verify_suffix(self, filename: Any) -> bool:
        """Return whether `filename` is DICOM or has a supported suffix."""
        return is_dicom_source(filename) or is_image_file(find_header_file(list_source_files(filename)[0]))

    def read(self, data: Any, **kwargs: Any) -> Any:
        """Return `data` unread. After an error here, `LoadImage` would try other readers that accept invalid files."""
        return data

    def get_data(self, img: Any) -> tuple[Any, dict]:
        """Read the `Source` `img`, and return its (X, Y, Z) int16 tensor and its metadata."""
        scan = read_scan(img)
        meta = {
            MetaKeys.AFFINE: scan.affine.copy(),
            MetaKeys.ORIGINAL_AFFINE: scan.affine.copy(),
            MetaKeys.SPATIAL_SHAPE: np.array(scan.voxels.shape),
            MetaKeys.SPACE: SpaceKeys.RAS,
            MetaKeys.ORIGINAL_CHANNEL_DIM: float("nan"),
            **scan.to_meta(),
        }
        return torch.from_numpy(scan.voxels), meta  # MONAI would copy a NumPy array into C order.
