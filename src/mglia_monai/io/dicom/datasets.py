"""Reading pydicom datasets and their attributes."""

import functools
import logging
import math
import threading
import warnings
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, BinaryIO

import pydicom
from pydicom import uid
from pydicom.dataelem import RawDataElement
from pydicom.multival import MultiValue
from pydicom.tag import Tag

from mglia_monai.io.dicom.files import MAX_DECOMPRESSED_FILE_BYTES
from mglia_monai.utils.errors import InputError

type ValueCache = dict[tuple[Any, ...], Any]

_DEFLATED_SYNTAX = uid.DeflatedExplicitVRLittleEndian.encode()
_FILE_META_PROBE_BYTES = 1024
_GROUP_LENGTH_FIELD = slice(140, 144)  # The value of (0002,0000), after the preamble and the prefix.
_INFLATE_CHUNK_BYTES = 2**14  # Deflate expands by a factor of at most 1032.

_get_tag = functools.cache(Tag)
_get_dictionary_vr = functools.cache(pydicom.datadict.dictionary_VR)


class _WarningSuppressor:
    """Counts the threads that are reading, since the state that it saves and restores is process-wide."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reader_count = 0
        self._stack = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            self._reader_count += 1
            if self._reader_count == 1:
                self._stack.enter_context(pydicom.config.disable_value_validation())
                self._stack.enter_context(warnings.catch_warnings(action="ignore"))
                for logger in map(logging.getLogger, ("pydicom", "highdicom")):
                    self._stack.callback(logger.setLevel, logger.level)
                    logger.setLevel(logging.CRITICAL)

    def __exit__(self, *exception_info: object) -> None:
        with self._lock:
            self._reader_count -= 1
            if self._reader_count == 0:
                self._stack.close()


_suppressor = _WarningSuppressor()


@contextmanager
def suppress_pydicom_warnings() -> Iterator[None]:
    """Disable value validation, warnings and the logs of pydicom and highdicom, which quote patient data."""
    with _suppressor:
        yield


def read_dataset(file: BinaryIO, stop_before_pixels: bool = False) -> pydicom.Dataset:
    """Parse an open file, which may lack the preamble and the file meta information."""
    _require_inflated_size_limit(file)
    dataset = pydicom.dcmread(file, force=True, stop_before_pixels=stop_before_pixels)
    dataset.file_meta.setdefault("TransferSyntaxUID", uid.ImplicitVRLittleEndian)
    return dataset


class AttributeReader:
    """Typed access to the attributes of a dataset, or of one of its frames.

    Args:
        dataset: the top-level dataset.
        cache: converted values, shared between files. Converting a header costs more than reading a slice's pixels,
            and most values are equal throughout a series.
        functional_groups: the per-frame and then the shared functional groups of a multi-frame image.
    """

    def __init__(
        self, dataset: pydicom.Dataset, cache: ValueCache, functional_groups: Sequence[pydicom.Dataset] = ()
    ) -> None:
        self._dataset = dataset
        self._cache = cache
        self._functional_groups = functional_groups

    def get_value(self, keyword: str, sequence: str | None = None) -> Any:
        """Return an attribute from the functional group `sequence`, or else from the top level; None if absent."""
        dataset = self._find_dataset(keyword, sequence)
        element = dataset.get_item(_get_tag(keyword))
        if element is None:
            return None
        if not isinstance(element, RawDataElement) or keyword.endswith("Sequence"):
            return dataset.get(keyword)
        key = (keyword, element.VR, element.value, element.is_little_endian)
        if key not in self._cache:
            self._cache[key] = dataset.get(keyword)
        return self._cache[key]

    def get_strings(self, keyword: str, sequence: str | None = None) -> tuple[str, ...]:
        """Return the values of a multi-valued attribute as text."""
        value = self.get_value(keyword, sequence)
        if isinstance(value, MultiValue | list):
            return tuple(map(str, value))
        return () if value is None or value == "" else (str(value),)

    def get_text(self, keyword: str, sequence: str | None = None) -> str:
        """Return an attribute as one string, which is empty if the attribute is absent."""
        return "\\".join(self.get_strings(keyword, sequence)).strip()

    def get_numbers(self, keyword: str, sequence: str | None = None) -> tuple[float, ...]:
        """Return the values of a numeric attribute, with NaN for each one that is not a finite number.

        A decimal comma, which some exporters take from their locale, counts as a decimal point.
        """
        element = self._find_dataset(keyword, sequence).get_item(_get_tag(keyword))
        if element is None:
            return ()
        if isinstance(element, RawDataElement) and (element.VR or _get_dictionary_vr(keyword)) in ("DS", "IS"):
            return _parse_numbers((element.value or b"").decode("latin-1"))
        return _parse_numbers(self.get_text(keyword, sequence))

    def get_integer(self, keyword: str, sequence: str | None = None) -> int | None:
        """Return an attribute that holds one integer; None if it is absent or holds anything else."""
        numbers = self.get_numbers(keyword, sequence)
        return int(numbers[0]) if len(numbers) == 1 and numbers[0].is_integer() else None

    def _find_dataset(self, keyword: str, sequence: str | None) -> pydicom.Dataset:
        for groups in self._functional_groups if sequence else ():
            for item in groups.get(sequence) or []:  # type: ignore[arg-type]
                if keyword in item:
                    return item
        return self._dataset


def get_frame_count(attributes: AttributeReader) -> int:
    """Return `NumberOfFrames`. As in pydicom, a missing, empty or zero value means one frame."""
    return attributes.get_integer("NumberOfFrames") or 1


@functools.lru_cache(maxsize=256)
def _parse_numbers(text: str) -> tuple[float, ...]:
    text = text.strip(" \0")
    return tuple(map(_parse_number, text.split("\\"))) if text else ()


def _parse_number(text: str) -> float:
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        return math.nan
    return number if math.isfinite(number) else math.nan


def _require_inflated_size_limit(file: BinaryIO) -> None:
    """Raise for a deflated dataset above the size limit, which pydicom would inflate in one allocation."""
    prefix = file.read(_FILE_META_PROBE_BYTES)
    if _DEFLATED_SYNTAX in prefix:
        file.seek(_GROUP_LENGTH_FIELD.stop + int.from_bytes(prefix[_GROUP_LENGTH_FIELD], "little"))
        decompressor = zlib.decompressobj(-zlib.MAX_WBITS)
        inflated_bytes = 0
        while not decompressor.eof and (chunk := file.read(_INFLATE_CHUNK_BYTES)):
            inflated_bytes += len(decompressor.decompress(chunk))
            if inflated_bytes > MAX_DECOMPRESSED_FILE_BYTES:
                raise InputError(f"a deflated file exceeds the limit of {MAX_DECOMPRESSED_FILE_BYTES} bytes")
    file.seek(0)
