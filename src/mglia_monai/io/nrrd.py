"""NRRD files with attached or detached headers, including 3D Slicer's segmentations."""

import io
import itertools
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import nrrd
import numpy as np

from mglia_monai.geometry.grid import make_affine
from mglia_monai.io.image_file import (
    ImageFile,
    Segment,
    list_placement_warnings,
    make_geometry_error,
    parse_length_unit,
    require_volume_shape,
)
from mglia_monai.io.voxel_data import DAMAGE_REMEDY, Encoding, VoxelData, iterate_header_lines
from mglia_monai.utils.errors import InputError

_RAS_SIGNS_BY_SPACE = {
    r"rast?|right-anterior-superior(-time)?": (1, 1, 1),
    r"last?|left-anterior-superior(-time)?": (-1, 1, 1),
    r"lpst?|left-posterior-superior(-time)?": (-1, -1, 1),
}
_ENCODINGS: dict[str, Encoding] = {
    "raw": "raw",
    "gzip": "gzip",
    "gz": "gzip",
    "bzip2": "bzip2",
    "bz2": "bzip2",
    "ascii": "text",
    "text": "text",
    "txt": "text",
}
_REQUIRED_FIELDS = ("type", "dimension", "sizes", "encoding")
_MAX_ITEM_BYTES = 8


def open_nrrd(path: Path) -> ImageFile:
    """Read the header of a `.nrrd` or `.nhdr` file.

    Raises:
        InputError: if the header is incomplete, or has no anatomical geometry.
    """
    with path.open("rb") as file:
        lines = list(itertools.takewhile(str.strip, iterate_header_lines(file)))
        header_bytes = file.tell()
    if not lines or not lines[0].startswith("NRRD"):
        raise InputError(f"it is truncated or damaged: it does not begin with a NRRD header; {DAMAGE_REMEDY}")
    header = nrrd.read_header(lines)  # pynrrd would drop the non-ASCII characters of lines that it decodes itself.
    data = _locate_voxel_data(path, header, header_bytes)

    steps = _get_axis_steps(header)
    is_spatial = np.nan_to_num(steps).any(1)
    if len(steps) != len(data.shape) or is_spatial.sum() != 3:
        raise make_geometry_error(f"`space directions` has {is_spatial.sum()} spatial vectors for sizes {data.shape}")
    axis_order = np.argsort(~is_spatial, kind="stable")
    mm_per_unit = np.array([parse_length_unit(unit, "space units") for unit in header.get("space units", [""])[:3]])
    to_ras_mm = np.diag([*(_get_ras_signs(header) * mm_per_unit), 1])
    image = ImageFile(
        tuple(data.shape[axis] for axis in axis_order),
        to_ras_mm @ make_affine(steps[is_spatial].T, header.get("space origin", np.zeros(3))[:3]),
        lambda: data.read_array().transpose(axis_order),
        segments=_list_segments(header),
        data_paths=() if data.path == path else (data.path,),
    )
    return replace(image, warnings=list_placement_warnings(image.affine, mm_per_unit))


def _locate_voxel_data(path: Path, header: dict[str, Any], header_bytes: int) -> VoxelData:
    if missing_fields := [name for name in _REQUIRED_FIELDS if name not in header]:
        raise InputError(f"it is truncated or damaged: its header lacks `{missing_fields[0]}`; {DAMAGE_REMEDY}")
    shape = tuple(header["sizes"].tolist())
    require_volume_shape(shape)
    if (encoding := _ENCODINGS.get(header["encoding"].lower())) is None:
        raise InputError(f"its `encoding` is {header['encoding']!r}; save it as raw, gzip, bzip2 or text")
    data_name = _get_field(header, "data file", None)
    data_path = path if data_name is None else path.parent / data_name
    file_offset = header_bytes if data_name is None else 0
    if (line_count := _get_field(header, "line skip", 0)) and data_path.is_file():
        with data_path.open("rb") as file:
            file.seek(file_offset)
            list(itertools.islice(iterate_header_lines(file), line_count))
            file_offset = file.tell()
    dtype = np.dtype(float) if encoding == "text" else _get_dtype(header)
    return VoxelData(data_path, shape, dtype, encoding, file_offset, _get_field(header, "byte skip", 0))


def _get_field(header: dict[str, Any], name: str, default: Any) -> Any:
    """Return a field that the format allows to be spelled with or without its space."""
    return header.get(name, header.get(name.replace(" ", ""), default))


def _get_dtype(header: dict[str, Any]) -> np.dtype:
    """Resolve `type` and `endian` by having pynrrd decode one voxel, as its table of type names is private."""
    one_voxel_header: dict[str, Any] = {name: header[name] for name in ("type", "endian") if name in header}
    one_voxel_header |= {"dimension": 1, "sizes": np.array([1]), "encoding": "raw"}
    return nrrd.read_data(one_voxel_header, io.BytesIO(bytes(_MAX_ITEM_BYTES))).dtype


def _get_axis_steps(header: dict[str, Any]) -> np.ndarray:
    """Return one row per axis: its displacement in space, or NaN for a list or channel axis."""
    if "space directions" not in header:
        raise make_geometry_error("its header lacks `space directions`")
    return np.asarray(header["space directions"], float)[:, :3]


def _get_ras_signs(header: dict[str, Any]) -> np.ndarray:
    for pattern, signs in _RAS_SIGNS_BY_SPACE.items():
        if re.fullmatch(pattern, header.get("space", ""), re.IGNORECASE):
            return np.array(signs)
    raise make_geometry_error(f"`space` is {header.get('space')!r}, which is none of RAS, LAS and LPS")


def _list_segments(header: dict[str, Any]) -> list[Segment]:
    segments = []
    for key, name in header.items():
        if match := re.fullmatch(r"Segment(\d+)_Name", key):
            # Early versions of 3D Slicer stored each segment in a separate layer, and wrote neither key.
            layer = int(header.get(f"Segment{match[1]}_Layer", int(match[1])))
            segments.append(Segment(name, layer, int(header.get(f"Segment{match[1]}_LabelValue", 1))))
    return segments
