"""Reading the pixels of DICOM files."""

import math

import numpy as np
import pydicom
from pydicom import encaps

from mglia_monai.anatomy.attenuation import AIR_HU
from mglia_monai.io.dicom.codestreams import FRAME_DECODERS, PixelFormat, keep_low_bits, require_frame_length
from mglia_monai.io.dicom.datasets import AttributeReader, get_frame_count, read_dataset, suppress_pydicom_warnings
from mglia_monai.io.dicom.files import is_archive_member, open_file
from mglia_monai.io.dicom.headers import NativeLayout, Slice
from mglia_monai.io.scan import require_size_limit
from mglia_monai.utils.errors import InputError

MAX_SLICE_PIXELS = 8192**2

_MAX_HU = np.iinfo(np.int16).max
_MAX_INTEGER_INTERCEPT = 2**30  # Up to this, the sum with a 16-bit value fits in int32.

# pydicom 2, which MONAI Label needs, has this function under another name.
_generate_frames = getattr(encaps, "generate_frames", None)


def decode_frames(path: str) -> np.ndarray:
    """Return the stored values of a file, as integers of shape (frames, rows, columns).

    Raises:
        InputError: if the pixel data contradicts the header. The decoders' own errors pass through.
    """
    with suppress_pydicom_warnings(), open_file(path) as file:
        dataset = read_dataset(file)
        if "PixelData" not in dataset:  # pydicom returns an empty dataset if encapsulated pixel data ends early.
            raise InputError("its file is truncated or has no PixelData")
        attributes = AttributeReader(dataset, {})
        pixel_format = _read_pixel_format(attributes)
        frame_count = get_frame_count(attributes)
        require_slice_size_limit(pixel_format.shape)
        require_size_limit((*pixel_format.shape, frame_count))
        syntax = dataset.file_meta.TransferSyntaxUID
        if decode_frame := FRAME_DECODERS.get(syntax):
            return np.stack([decode_frame(frame, pixel_format) for frame in _split_frames(dataset, frame_count)])
        if syntax not in pydicom.uid.UncompressedTransferSyntaxes:
            raise InputError("its TransferSyntaxUID is not supported; export it uncompressed")
        require_frame_length(len(dataset.PixelData), pixel_format, frame_count)
        dataset.add_new("NumberOfFrames", "IS", frame_count)
        frames = dataset.pixel_array.reshape(frame_count, *pixel_format.shape)
        return keep_low_bits(frames, pixel_format.bits_stored)  # pydicom 2 leaves the unused bits.


def require_slice_size_limit(shape: tuple[int, int]) -> None:
    """Raise an `InputError` if a slice of `shape` has more than `MAX_SLICE_PIXELS`."""
    if math.prod(shape) > MAX_SLICE_PIXELS:
        raise InputError(f"Rows and Columns give {math.prod(shape)} pixels, and the limit is {MAX_SLICE_PIXELS}")


class SliceReader:
    """Reads slices as HU. It keeps the frames of the last decoded file, so that a multi-frame file is decoded once."""

    def __init__(self) -> None:
        self._path: str | None = None
        self._frames = np.empty(0)

    def read_hu(self, image: Slice) -> np.ndarray:
        """Return the HU of `image`, (columns, rows), rounded and within the range of int16. Padding becomes air.

        Raises:
            InputError: if the slice cannot be decoded.
        """
        prefix = f"the slice at z = {image.position_mm[2]:g} mm cannot be decoded"
        try:
            stored = self._read_stored_values(image)
        except MemoryError:
            raise
        except InputError as error:
            raise InputError(f"{prefix}: {error}") from None
        except Exception:  # Each decoder has its own errors, and they may quote the path or a header value.
            raise InputError(f"{prefix}: its file is truncated or damaged; export the series again") from None
        slope = image.rescale[0] or 1.0
        intercept = image.rescale[1] or 0.0
        if slope == 1 and intercept.is_integer() and abs(intercept) < _MAX_INTEGER_INTERCEPT and stored.itemsize <= 2:
            hu = np.add(stored, int(intercept), dtype=np.int32)
        else:
            hu = np.rint(stored * slope + intercept)
        if image.padding_range:
            hu[(stored >= image.padding_range[0]) & (stored <= image.padding_range[-1])] = AIR_HU
        return hu.clip(AIR_HU, _MAX_HU, out=hu).T

    def _read_stored_values(self, image: Slice) -> np.ndarray:
        # An archive member is decompressed whenever it is opened, so its frames are read together.
        if image.native_layout is not None and (image.frame == 0 or not is_archive_member(image.path)):
            return _read_native_frame(image.path, image.native_layout, image.shape[::-1])
        if image.path != self._path:
            self._frames = decode_frames(image.path)
            self._path = image.path
        return self._frames[image.frame]


def _read_native_frame(path: str, layout: NativeLayout, shape: tuple[int, int]) -> np.ndarray:
    """Read a frame at its known offset. Parsing the file again would double the cost of an uncompressed series."""
    require_slice_size_limit(shape)
    with open_file(path) as file:
        file.seek(layout.offset)
        content = file.read(2 * math.prod(shape))
    return keep_low_bits(np.frombuffer(content, layout.dtype).reshape(shape), layout.bits_stored)


def _read_pixel_format(attributes: AttributeReader) -> PixelFormat:
    def get_valid_integer(keyword: str, valid_values: range | tuple[int, ...]) -> int:
        value = attributes.get_integer(keyword)
        if value is None or value not in valid_values:
            raise InputError(f"{keyword} is {'missing' if value is None else f'{value}, which is invalid'}")
        return value

    bits_allocated = get_valid_integer("BitsAllocated", (1, 8, 16, 32))
    return PixelFormat(
        shape=(get_valid_integer("Rows", range(1, 2**16)), get_valid_integer("Columns", range(1, 2**16))),
        bits_allocated=bits_allocated,
        bits_stored=get_valid_integer("BitsStored", range(1, bits_allocated + 1)),
        is_signed=get_valid_integer("PixelRepresentation", (0, 1)) == 1,
    )


def _split_frames(dataset: pydicom.Dataset, frame_count: int) -> list[bytes]:
    if _generate_frames is None:
        frames = list(encaps.generate_pixel_data_frame(dataset.PixelData, frame_count))
    else:
        frames = list(_generate_frames(dataset.PixelData, number_of_frames=frame_count))
    if len(frames) != frame_count:
        raise InputError(f"its pixel data is truncated or mislabeled: it has {len(frames)} of {frame_count} frames")
    return frames
