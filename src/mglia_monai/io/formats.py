"""Dispatch to the NIfTI, NRRD and MetaImage readers, which parse headers at once and read voxels on demand."""

from pathlib import Path

from nibabel.spatialimages import SpatialImage

from mglia_monai.io.filenames import IMAGE_SUFFIXES, is_image_file
from mglia_monai.io.image_file import ImageFile
from mglia_monai.io.metaimage import open_metaimage
from mglia_monai.io.nifti import find_pair_file, is_pair_file, open_nibabel_image, open_nifti
from mglia_monai.io.nrrd import open_nrrd
from mglia_monai.utils.errors import InputError, wrap_read_errors

_READERS_BY_SUFFIX = {".nrrd": open_nrrd, ".nhdr": open_nrrd, ".mha": open_metaimage, ".mhd": open_metaimage}


def open_image(source: str | Path | SpatialImage) -> ImageFile:
    """Read and validate the header of an image file or a nibabel image.

    Call it, and the result's `read_layers`, inside `wrap_read_errors`, which adds the file's name to every error.

    Raises:
        InputError: if the format is unsupported or the header is invalid.
    """
    if isinstance(source, SpatialImage):
        return open_nibabel_image(source)
    path = find_header_file(Path(source).expanduser())
    if not is_image_file(path):
        if is_pair_file(path):
            raise InputError("it is not DICOM, and no .hdr file of the same name exists; restore the header")
        raise InputError(f"it is not DICOM, and its name ends in none of {', '.join(IMAGE_SUFFIXES)}; convert it")
    return _READERS_BY_SUFFIX.get(path.suffix.lower(), open_nifti)(path)


def find_header_file(path: Path) -> Path:
    """Return the `.hdr` file if `path` is the `.img` file of a NIfTI pair, and otherwise `path`."""
    if is_image_file(path) or not is_pair_file(path):
        return path
    return find_pair_file(path, "hdr") or path


def list_data_files(path: Path) -> list[Path]:
    """Return the header file of the image at `path`, then its detached data files that exist.

    An invalid header lists no data files; reading the image reports the cause.
    """
    path = find_header_file(path)
    if not is_image_file(path) or not (is_pair_file(path) or path.suffix.lower() in _READERS_BY_SUFFIX):
        return [path]
    try:
        with wrap_read_errors(str(path)):
            return [path, *(data_path for data_path in open_image(path).data_paths if data_path.is_file())]
    except InputError:
        return [path]
