"""Writing NIfTI files."""

from pathlib import Path

import nibabel as nib
from isal import igzip

from mglia_monai.geometry.volume import Volume
from mglia_monai.io.scan import Scan


def to_nifti(volume: Volume, reference: Volume | None = None) -> nib.Nifti1Image:
    """Wrap `volume` in a NIfTI image without copying its voxels.

    Args:
        volume: the voxels, with an affine to RAS millimeters.
        reference: the scan that `volume` was computed from. If it is a NIfTI `Scan` on the same grid, its qform, sform
            and length unit are copied. Libraries interpret these fields differently, and each then aligns the two.

    Returns:
        An image with the geometry fields of `reference`, or else with the affine as both qform and sform.
    """
    if isinstance(reference, Scan) and reference.nifti_geometry and volume.grid.is_coincident(reference.grid):
        header = nib.Nifti1Header()
        header.set_data_shape(volume.voxels.shape)
        header.set_data_dtype(volume.voxels.dtype)
        for name, value in reference.nifti_geometry.items():
            header[name] = value
        return nib.Nifti1Image(volume.voxels, header.get_best_affine(), header)
    image = nib.Nifti1Image(volume.voxels, volume.affine)
    image.set_qform(volume.affine, code="scanner")
    image.set_sform(volume.affine, code="scanner")
    image.header.set_xyzt_units("mm")
    return image


def write_nifti(image: nib.Nifti1Image, path: Path) -> None:
    """Write `image`, compressed if `path` ends in `.gz`. Equal images give byte-identical files."""
    with path.open("wb") as file:
        if path.suffix != ".gz":
            image.to_stream(file)
            return
        with igzip.IGzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0) as stream:
            image.to_stream(stream)
