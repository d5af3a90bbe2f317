"""Reading the voxel data that a NIfTI, NRRD or MetaImage header describes, with size and checksum validation."""

import bz2
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO, Literal

import numpy as np
from isal import igzip, isal_zlib

from mglia_monai.runtime.memory import get_available_memory_bytes
from mglia_monai.utils.errors import InputError

type Encoding = Literal["raw", "gzip", "zlib", "bzip2", "text"]

GZIP_MAGIC = b"\x1f\x8b"
MAX_HEADER_BYTES = 64 * 2**20
"""The limit on a header, including NIfTI extensions."""
DAMAGE_REMEDY = "copy or export it again"

_CHUNK_BYTES = 2**20
_MAX_DEFLATE_RATIO = 1032
_PADDING_BYTES = b"\0\r\n"


@dataclass(frozen=True)
class VoxelData:
    """The location and encoding of an array in Fortran order.

    Attributes:
        path: the file that contains the array.
        shape: the declared shape.
        dtype: the declared type, with its byte order.
        encoding: the compression, or `text` for decimal numbers.
        file_offset: where the encoded stream starts in the file.
        stream_offset: the bytes to skip after decoding; -1 for raw data that ends with the file.
    """

    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype
    encoding: Encoding = "raw"
    file_offset: int = 0
    stream_offset: int = 0

    @property
    def byte_count(self) -> int:
        """The declared size of the decoded array."""
        return math.prod(self.shape) * self.dtype.itemsize

    def read_array(self) -> np.ndarray:
        """Return the writable array. No memory is allocated for voxels that the file does not contain.

        Raises:
            InputError: if the file is missing, fails its checksum, or holds more or less data than is declared.
        """
        if not self.path.is_file():
            raise InputError("the data file that its header names does not exist; restore it beside the header")
        if self.stream_offset < (-1 if self.encoding == "raw" else 0):
            raise InputError(f"its data offset {self.stream_offset} is invalid for {self.encoding} data; correct it")
        stored_bytes = self.path.stat().st_size - self.file_offset
        with self.path.open("rb") as file:
            file.seek(self.file_offset)
            if self.encoding == "raw":
                values = self._read_raw(file, stored_bytes)
            elif self.encoding == "text":
                values = self._read_text(file)
            else:
                values = self._read_compressed(file, stored_bytes)
        return values.reshape(self.shape, order="F")

    def _read_raw(self, file: BinaryIO, stored_bytes: int) -> np.ndarray:
        offset = max(stored_bytes - self.byte_count, 0) if self.stream_offset == -1 else self.stream_offset
        if stored_bytes - offset < self.byte_count:
            raise self._make_size_error(f"only {max(stored_bytes - offset, 0):,}")
        self._require_memory()
        file.seek(self.file_offset + offset)
        values = np.fromfile(file, self.dtype, math.prod(self.shape))
        self._require_padding(file.read(self._max_padding_bytes + 1))
        return values

    def _read_text(self, file: BinaryIO) -> np.ndarray:
        file.seek(self.file_offset + self.stream_offset)
        values = np.fromfile(file, float, sep=" ")
        if values.size != math.prod(self.shape):
            raise self._make_size_error(f"{values.size:,} numbers")
        return values

    def _read_compressed(self, file: BinaryIO, stored_bytes: int) -> np.ndarray:
        if self.encoding != "bzip2" and self.byte_count > _MAX_DEFLATE_RATIO * stored_bytes:
            raise self._make_size_error(f"only {stored_bytes:,} compressed bytes")
        if self.stream_offset > MAX_HEADER_BYTES:
            raise make_header_size_error()
        self._require_memory()
        content = bytearray()
        skip_bytes = self.stream_offset
        try:
            # The checksum follows the data, so the stream is always read to its end.
            for chunk in _decompress_chunks(file, self.encoding):
                content += memoryview(chunk)[skip_bytes:]
                skip_bytes = max(skip_bytes - len(chunk), 0)
                if len(content) > self.byte_count + self._max_padding_bytes:
                    raise self._make_size_error("more")
        except (EOFError, OSError, isal_zlib.error) as error:  # type: ignore[misc]  # isal's stub declares no class.
            raise InputError(
                f"it is truncated or damaged: its {self.encoding} stream is incomplete or fails its checksum; "
                f"{DAMAGE_REMEDY}"
            ) from error
        if len(content) < self.byte_count:
            raise self._make_size_error(f"only {len(content):,}")
        self._require_padding(bytes(content[self.byte_count :]))
        return np.frombuffer(content, self.dtype, math.prod(self.shape))

    @property
    def _max_padding_bytes(self) -> int:
        """A size that is too small by one leaves at least the smallest plane of voxels unread."""
        return self.byte_count // max(self.shape) - 1

    def _require_padding(self, trailing_bytes: bytes) -> None:
        if len(trailing_bytes) > self._max_padding_bytes or trailing_bytes.strip(_PADDING_BYTES):
            raise self._make_size_error("more")

    def _require_memory(self) -> None:
        if self.byte_count > (available_bytes := get_available_memory_bytes()):
            raise InputError(
                f"its voxels take {self.byte_count / 1e9:.1f} GB, and {available_bytes / 1e9:.1f} GB of memory is "
                "available; crop it to the head, or provide more memory"
            )

    def _make_size_error(self, actual_size: str) -> InputError:
        return InputError(
            f"it is truncated or damaged: its header declares {' x '.join(map(str, self.shape))} voxels in "
            f"{self.byte_count:,} bytes, and the file holds {actual_size}; {DAMAGE_REMEDY}"
        )


def iterate_header_lines(file: BinaryIO) -> Iterator[str]:
    """Yield the lines of a text header without line endings, leaving `file` positioned after the last line yielded.

    Raises:
        InputError: if the header exceeds `MAX_HEADER_BYTES`.
    """
    while line := file.readline(MAX_HEADER_BYTES + 1):
        if file.tell() > MAX_HEADER_BYTES:
            raise make_header_size_error()
        yield line.decode("utf-8-sig", "replace").rstrip("\r\n")


def make_header_size_error() -> InputError:
    """Return the error for a header beyond `MAX_HEADER_BYTES`."""
    return InputError(f"its header is damaged or exceeds the limit of {MAX_HEADER_BYTES >> 20} MiB; {DAMAGE_REMEDY}")


def _decompress_chunks(file: BinaryIO, encoding: Encoding) -> Iterator[bytes]:
    """Yield chunks of at most `_CHUNK_BYTES`. ISA-L inflates two to three times faster than zlib."""
    if encoding != "zlib":
        with igzip.open(file) if encoding == "gzip" else bz2.open(file) as stream:
            yield from iter(partial(stream.read, _CHUNK_BYTES), b"")
        return
    decompressor = isal_zlib.decompressobj()
    while not decompressor.eof:
        compressed = decompressor.unconsumed_tail or file.read(_CHUNK_BYTES)
        chunk = decompressor.decompress(compressed, _CHUNK_BYTES)
        if not (compressed or chunk or decompressor.eof):
            raise EOFError("the file ends before the end-of-stream marker")
        yield chunk
