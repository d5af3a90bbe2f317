"""Decoding of one compressed frame with imagecodecs, by pydicom's rules for precision and sign.

pydicom's plugins are not used: of those for lossless JPEG, one is under the GPL, and the other cannot be imported
from a working directory that has an entry named `dl`.
"""

import struct
from collections.abc import Callable
from typing import NamedTuple

import imagecodecs
import numpy as np
from pydicom import uid

from mglia_monai.utils.errors import InputError

_END_MARKER = b"\xff\xd9"
_JPEG2000_START = b"\xff\x4f\xff\x51"  # The markers SOC and SIZ.
_JPEG_START_OF_SCAN = 0xDA
_JPEG_START_OF_FRAME = {*range(0xC0, 0xD0), 0xF7} - {0xC4, 0xC8, 0xCC}  # 0xF7 is that of JPEG-LS.


class PixelFormat(NamedTuple):
    """What the Image Pixel module declares. `shape` is (rows, columns)."""

    shape: tuple[int, int]
    bits_allocated: int
    bits_stored: int
    is_signed: bool


def keep_low_bits(values: np.ndarray, bit_count: int) -> np.ndarray:
    """Return integer `values` without the bits above `bit_count`. For a signed dtype, this extends the sign."""
    shift = 8 * values.itemsize - bit_count
    return values << shift >> shift if shift > 0 else values


def require_frame_length(actual_bytes: int, pixel_format: PixelFormat, frame_count: int = 1) -> None:
    """Raise an `InputError` unless `actual_bytes` is the declared size of the pixels, with at most some padding.

    An excess of a whole row or column is not padding: it means that `Rows` or `Columns` is wrong.
    """
    rows, columns = pixel_format.shape
    expected_bytes = -(-frame_count * rows * columns * pixel_format.bits_allocated // 8)
    max_padding_bytes = max(1, min(rows, columns) * pixel_format.bits_allocated // 8 - 1)
    if not 0 <= actual_bytes - expected_bytes <= max_padding_bytes:
        state = "truncated or mislabeled" if actual_bytes < expected_bytes else "mislabeled"
        raise InputError(
            f"its pixel data is {state}: it has {actual_bytes} bytes, but Rows {rows}, Columns {columns}, "
            f"BitsAllocated {pixel_format.bits_allocated} and {frame_count} frame(s) need {expected_bytes}"
        )


def _decode_jpeg2000(codestream: bytes, pixel_format: PixelFormat) -> np.ndarray:
    codestream = codestream[codestream.index(_JPEG2000_START) :]  # Some encoders wrap it in JP2 boxes.
    x_end, y_end, x_start, y_start = struct.unpack_from(">4I", codestream, 8)
    component_count, sample_format = struct.unpack_from(">HB", codestream, 40)
    _require_shape((y_end - y_start, x_end - x_start), component_count, pixel_format)
    precision = (sample_format & 0x7F) + 1
    samples = imagecodecs.jpeg2k_decode(_strip_padding(codestream, 0))
    return keep_low_bits(_cast_samples(samples, pixel_format), precision)


def _decode_jpeg_ls(codestream: bytes, pixel_format: PixelFormat) -> np.ndarray:
    precision, scan_offset = _parse_jpeg_header(codestream, pixel_format)
    samples = imagecodecs.jpegls_decode(_strip_padding(codestream, scan_offset))
    return keep_low_bits(_cast_samples(samples, pixel_format), precision)


def _decode_jpeg(codestream: bytes, pixel_format: PixelFormat) -> np.ndarray:
    precision, scan_offset = _parse_jpeg_header(codestream, pixel_format)
    samples = imagecodecs.jpeg8_decode(_strip_padding(codestream, scan_offset))
    # JPEG has no sign, so pydicom takes it from `BitsStored`. That would wrap samples that use more bits than this.
    exceeds_bits_stored = int(samples.max()).bit_length() > pixel_format.bits_stored
    bit_count = precision if exceeds_bits_stored else pixel_format.bits_stored
    return keep_low_bits(_cast_samples(samples, pixel_format), bit_count)


def _decode_rle(codestream: bytes, pixel_format: PixelFormat) -> np.ndarray:
    """Decode by PS3.5 annex G: one PackBits segment for each byte of a sample, the most significant first."""
    segment_count, *offsets = struct.unpack_from("<16I", codestream)
    if segment_count not in (1, 2, 4) or 8 * segment_count != pixel_format.bits_allocated:
        raise InputError(f"it has {segment_count} RLE segments, but BitsAllocated is {pixel_format.bits_allocated}")
    rows, columns = pixel_format.shape
    samples = np.zeros(rows * columns, f"u{segment_count}")
    for start, end in zip(offsets[:segment_count], [*offsets[1:segment_count], len(codestream)], strict=True):
        segment = imagecodecs.packbits_decode(codestream[start:end])
        require_frame_length(len(segment), pixel_format._replace(bits_allocated=8))
        samples = samples << 8 | np.frombuffer(segment, np.uint8, rows * columns)
    return keep_low_bits(_cast_samples(samples.reshape(rows, columns), pixel_format), pixel_format.bits_stored)


FRAME_DECODERS: dict[str, Callable[[bytes, PixelFormat], np.ndarray]] = {
    **dict.fromkeys(uid.JPEGTransferSyntaxes, _decode_jpeg),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, _decode_jpeg_ls),
    **dict.fromkeys(uid.JPEG2000TransferSyntaxes, _decode_jpeg2000),
    uid.RLELossless: _decode_rle,
}
"""By transfer syntax, the function that returns the stored values, (rows, columns), of one encapsulated frame."""


def _parse_jpeg_header(codestream: bytes, pixel_format: PixelFormat) -> tuple[int, int]:
    """Validate the frame header of JPEG or JPEG-LS, and return its precision and the offset of the first scan."""
    precision = pixel_format.bits_stored
    offset = 2
    while (marker := codestream[offset + 1]) != _JPEG_START_OF_SCAN:
        if marker == 0xFF:  # A fill byte.
            offset += 1
            continue
        if marker in _JPEG_START_OF_FRAME:
            precision, rows, columns, component_count = struct.unpack_from(">BHHB", codestream, offset + 4)
            _require_shape((rows, columns), component_count, pixel_format)
        offset += 2 + int.from_bytes(codestream[offset + 2 : offset + 4])
    return precision, offset


def _require_shape(shape: tuple[int, int], component_count: int, pixel_format: PixelFormat) -> None:
    """Check the size that a codestream declares, before its decoder allocates that size."""
    if shape != pixel_format.shape or component_count != 1:
        raise InputError(
            f"its codestream has {shape[0]} x {shape[1]} pixels of {component_count} sample(s), "
            f"but Rows is {pixel_format.shape[0]} and Columns is {pixel_format.shape[1]}"
        )


def _strip_padding(codestream: bytes, scan_offset: int) -> bytes:
    """Return `codestream` up to its end marker. Without one, a JPEG decoder would fill in the missing pixels."""
    end = codestream.rfind(_END_MARKER, scan_offset)
    if end < 0:
        raise InputError("its codestream is truncated")
    return codestream[: end + len(_END_MARKER)]


def _cast_samples(samples: np.ndarray, pixel_format: PixelFormat) -> np.ndarray:
    kind = "i" if pixel_format.is_signed else "u"
    return samples.astype(f"{kind}{max(2, samples.itemsize)}", copy=False)
