"""MetaImage files with attached (`.mha`) or detached (`.mhd`) headers.

ITK's reader is not used, because it returns uninitialized memory for a damaged stream without raising an exception.
"""

import math
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from mglia_monai.geometry.grid import LPS_TO_RAS, make_affine
from mglia_monai.io.image_file import (
    ImageFile,
    list_placement_warnings,
    make_geometry_error,
    parse_length_unit,
    require_volume_shape,
)
from mglia_monai.io.voxel_data import DAMAGE_REMEDY, GZIP_MAGIC, Encoding, VoxelData, iterate_header_lines
from mglia_monai.utils.errors import InputError

type _Header = dict[str, str]

_DTYPES = {
    "MET_CHAR": "i1",
    "MET_UCHAR": "u1",
    "MET_SHORT": "i2",
    "MET_USHORT": "u2",
    "MET_INT": "i4",
    "MET_UINT": "u4",
    "MET_LONG": "i4",
    "MET_ULONG": "u4",
    "MET_LONG_LONG": "i8",
    "MET_ULONG_LONG": "u8",
    "MET_FLOAT": "f4",
    "MET_DOUBLE": "f8",
}
# Synonyms, in descending precedence.
_SPACING_FIELDS = ("ElementSpacing", "ElementSize")
_ORIGIN_FIELDS = ("Origin", "Offset", "Position")
_DIRECTION_FIELDS = ("TransformMatrix", "Rotation", "Orientation")
_BYTE_ORDER_FIELDS = ("BinaryDataByteOrderMSB", "ElementByteOrderMSB")

_IDENTITY_ORIENTATION = "RAI"  # MetaImage names the side at which each axis starts, so this is LPS.
_MAX_DATA_FILE_COUNT = 2**16


def open_metaimage(path: Path) -> ImageFile:
    """Read the header of a `.mha` or `.mhd` file.

    Raises:
        InputError: if the header is incomplete, or has no spacing.
    """
    header, header_bytes, listed_names = _read_header(path)
    shape = tuple(int(size) for size in header["DimSize"].split())
    require_volume_shape(shape)
    if int(header["NDims"]) != len(shape):
        raise InputError(f"its header is damaged: `NDims` is {header['NDims']} for {shape} voxels; {DAMAGE_REMEDY}")
    if (channel_count := int(header.get("ElementNumberOfChannels", 1))) != 1:
        raise InputError(f"it is not one 3D volume, but has {channel_count} channels; save the CT as its own file")

    if (spacing := _parse_numbers(header, _SPACING_FIELDS, len(shape))) is None:
        raise make_geometry_error("its header lacks `ElementSpacing`")
    origin = _parse_numbers(header, _ORIGIN_FIELDS, len(shape))
    directions = _parse_numbers(header, _DIRECTION_FIELDS, len(shape) ** 2)
    rejection_reasons = []
    warnings = []
    if directions is None:
        directions = np.eye(len(shape))
        orientation = header.get("AnatomicalOrientation", "").strip("?")[:3]
        if not orientation:
            warnings.append("The scan's header has no `TransformMatrix`, so its axes were assumed to be LPS.")
        elif orientation != _IDENTITY_ORIENTATION:
            rejection_reasons.append(
                f"it has no `TransformMatrix`, which implies LPS axes, but `AnatomicalOrientation` is {orientation}"
            )
    steps = directions.reshape(len(shape), -1)[:3, :3].T * spacing[:3]
    mm_per_unit = parse_length_unit(header.get("DistanceUnits", ""), "DistanceUnits")
    affine = LPS_TO_RAS @ make_affine(steps * mm_per_unit, np.zeros(3) if origin is None else origin[:3] * mm_per_unit)

    data_paths = tuple(path.parent / name for name in _list_data_names(header, listed_names, shape))
    image = ImageFile(
        shape,
        affine,
        lambda: _read_array(header, shape, data_paths or (path,), 0 if data_paths else header_bytes),
        tuple(rejection_reasons),
        data_paths=data_paths,
    )
    return replace(image, warnings=(*warnings, *list_placement_warnings(affine, mm_per_unit)))


def _read_header(path: Path) -> tuple[_Header, int, list[str]]:
    """Return the fields, the header's size in bytes, and the file names that follow `ElementDataFile = LIST`."""
    header: _Header = {}
    listed_names = []
    with path.open("rb") as file:
        lines = (line for line in iterate_header_lines(file) if line.strip())
        for line in lines:
            if match := re.match(r"\s*(\w+)\s*[=:](.*)", line):
                header[match[1]] = match[2].strip()
            if "ElementDataFile" in header:  # It is always the last field.
                break
        header_bytes = file.tell()
        if re.fullmatch(r"LIST( +\dD?)?", header.get("ElementDataFile", "")):
            listed_names = [line.strip() for line in lines]
    for name in ("NDims", "DimSize", "ElementType", "ElementDataFile"):
        if not header.get(name):
            raise InputError(f"it is truncated or damaged: its header lacks `{name}`; {DAMAGE_REMEDY}")
    return header, header_bytes, listed_names


def _parse_numbers(header: _Header, names: tuple[str, ...], count: int) -> np.ndarray | None:
    """Return the `count` numbers of the first of `names` that `header` has, or None if it has none of them."""
    if (name := next((name for name in names if name in header), None)) is None:
        return None
    try:
        return np.array(header[name].split(), float).reshape(count)
    except ValueError as error:
        raise make_geometry_error(f"`{name}` is {header[name]!r}, and must be {count} numbers") from error


def _parse_flag(header: _Header, names: tuple[str, ...], default: bool) -> bool:
    if (name := next((name for name in names if name in header), None)) is None:
        return default
    if (value := header[name].lower()) not in ("true", "t", "1", "false", "f", "0"):
        raise InputError(f"its header is damaged: `{name}` is {header[name]!r}, and must be True or False")
    return value in ("true", "t", "1")


def _list_data_names(header: _Header, listed_names: list[str], shape: tuple[int, ...]) -> list[str]:
    """Return the names of the detached data files in slice order; none if the data is attached."""
    value = header["ElementDataFile"]
    if value.upper() == "LOCAL":
        return []
    if match := re.fullmatch(r"(.*%\d*d.*?)((?: +\d+){0,3})", value):  # A printf pattern, then first, last and step.
        numbers = [int(number) for number in match[2].split()]
        first = numbers[0] if numbers else 1
        last = numbers[1] if len(numbers) > 1 else first + shape[-1] - 1
        indices = range(first, last + 1, numbers[2] if len(numbers) > 2 else 1)
        return [match[1] % index for index in indices[:_MAX_DATA_FILE_COUNT]]
    return listed_names or [value]


def _read_array(header: _Header, shape: tuple[int, ...], paths: tuple[Path, ...], header_bytes: int) -> np.ndarray:
    if (type_code := _DTYPES.get(header["ElementType"])) is None:
        raise InputError(f"its `ElementType` is {header['ElementType']!r}, which is not a scalar type; convert it")
    dtype = np.dtype((">" if _parse_flag(header, _BYTE_ORDER_FIELDS, False) else "<") + type_code)
    file_shapes = [shape[:axis] for axis in range(len(shape), 0, -1) if math.prod(shape[axis:]) == len(paths)]
    if not file_shapes:
        raise InputError(f"its header is damaged: it lists {len(paths)} data files for {shape} voxels; correct it")
    declared_offset = int(header.get("HeaderSize", 0))
    file_offset = declared_offset if declared_offset > 0 else header_bytes
    arrays = []
    for path in paths:
        encoding = _detect_encoding(header, path, file_offset)
        stream_offset = -1 if declared_offset == -1 and encoding == "raw" else 0
        arrays.append(VoxelData(path, file_shapes[0], dtype, encoding, file_offset, stream_offset).read_array())
    return arrays[0] if len(arrays) == 1 else np.stack([array.T for array in arrays]).T.reshape(shape, order="F")


def _detect_encoding(header: _Header, path: Path, file_offset: int) -> Encoding:
    if not _parse_flag(header, ("BinaryData",), True):
        return "text"
    if not _parse_flag(header, ("CompressedData",), False) or not path.is_file():
        return "raw"
    with path.open("rb") as file:
        file.seek(file_offset)
        return "gzip" if file.read(len(GZIP_MAGIC)) == GZIP_MAGIC else "zlib"
