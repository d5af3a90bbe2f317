"""Reading closed STL surfaces as a mask."""

import io
import re
from pathlib import Path

import numpy as np

from mglia_monai.geometry.boxes import make_box
from mglia_monai.geometry.grid import LPS_TO_RAS
from mglia_monai.geometry.volume import Volume
from mglia_monai.io.voxel_data import DAMAGE_REMEDY
from mglia_monai.utils.errors import InputError

MAX_STL_BYTES = 2**28
"""The limit on an STL file: 5.4 million triangles in the binary format."""

_FRAME_TO_RAS = {"LPS": LPS_TO_RAS[:3, :3], "RAS": np.eye(3)}
_FRAME_SEARCH_BYTES = 200
_BINARY_HEADER_BYTES = 84  # It ends with the triangle count.
_BINARY_TRIANGLE_BYTES = 50

_ENHANCED_RANGE_HU = (130, 900)
_MIN_ENHANCED_FRACTION = 0.7
_MAX_COORDINATE_MM = 1e6
_RAY_OFFSET_VOXELS = np.array([1.3e-5, 2.9e-5, 0])  # Keeps the rays off the edges of axis-aligned triangles.
_RAY_TESTS_PER_BATCH = 2**19


def read_surface(path: Path, image: Volume) -> Volume:
    """Rasterize the closed surfaces of an STL file.

    STL has no coordinate frame. 3D Slicer states it as `SPACE=` in the header; without that, exactly one of LPS and
    RAS must fit the scan.

    Args:
        path: a binary or ASCII STL file in millimeters.
        image: the scan, in Hounsfield units.

    Returns:
        A boolean mask, on the grid of `image`, of the voxels whose centers lie inside any surface.

    Raises:
        InputError: if the file is damaged, too large or not closed, encloses no voxel, or its frame is ambiguous.
    """
    if (size_bytes := path.stat().st_size) > MAX_STL_BYTES:
        raise InputError(f"it has {size_bytes:,} bytes, and the limit for STL is {MAX_STL_BYTES:,}; decimate the mesh")
    content = path.read_bytes()
    shells = _parse_shells(content)
    stated_frame = re.search(rb"SPACE=(LPS|RAS)", content[:_FRAME_SEARCH_BYTES])
    masks = []
    for frame in [stated_frame[1].decode()] if stated_frame else _FRAME_TO_RAS:
        mask = Volume.zeros(image.grid, bool)
        for triangles_mm in shells:  # Separately, because overlapping shells would cancel under the parity rule.
            _rasterize_shell(image.grid.world_to_voxel(triangles_mm @ _FRAME_TO_RAS[frame]), mask.voxels)
        if mask.voxels.any():
            masks.append(mask)
    if not masks:
        raise InputError("it encloses no voxel of the scan; check that it belongs to this scan and is in millimeters")
    if len(masks) > 1 and not np.array_equal(masks[0].voxels, masks[1].voxels):
        masks = [mask for mask in masks if _is_enhanced(image.voxels[mask.voxels])]
        if len(masks) != 1:
            raise InputError("it fits the scan both as LPS and as RAS; save it from 3D Slicer, which records the frame")
    return masks[0]


def _parse_shells(content: bytes) -> list[np.ndarray]:
    """Return the (N, 3, 3) triangles of each connected surface."""
    import trimesh  # It takes a second to import, and other label formats do not need it.

    triangle_count = _count_triangles(content)
    with np.errstate(all="ignore"):  # Non-finite coordinates are reported below.
        mesh = trimesh.load_mesh(io.BytesIO(content), file_type="stl", process=False)
    if len(mesh.faces) != triangle_count or not (np.abs(mesh.vertices) < _MAX_COORDINATE_MM).all():
        raise InputError(f"it is damaged: some of its triangles have invalid coordinates; {DAMAGE_REMEDY}")
    mesh.merge_vertices()
    if triangle_count == 0 or not mesh.is_watertight:
        raise InputError("it is not a closed surface; close its holes, or export the segmentation as a label map")
    return [shell.triangles for shell in mesh.split(repair=False)]


def _count_triangles(content: bytes) -> int:
    """Return the declared number of triangles. trimesh returns the readable part of a truncated file."""
    binary_count = int.from_bytes(content[_BINARY_HEADER_BYTES - 4 : _BINARY_HEADER_BYTES], "little")
    if len(content) == _BINARY_HEADER_BYTES + _BINARY_TRIANGLE_BYTES * binary_count:
        return binary_count
    text = content.strip().lower()
    if b"\0" not in text and text.rpartition(b"\n")[2].lstrip().startswith(b"endsolid"):
        return len(re.findall(rb"(?m)^\s*endfacet", text))
    raise InputError(
        "it is truncated or damaged: its size does not match the triangle count of a binary STL, and it does not end "
        f"with the `endsolid` of an ASCII STL; {DAMAGE_REMEDY}"
    )


def _is_enhanced(hu: np.ndarray) -> bool:
    low_hu, high_hu = _ENHANCED_RANGE_HU
    return bool(np.mean((hu > low_hu) & (hu < high_hu)) > _MIN_ENHANCED_FRACTION)


def _rasterize_shell(triangles: np.ndarray, voxels: np.ndarray) -> None:
    """Set the voxels inside the (N, 3, 3) `triangles`, in voxel coordinates, by ray casting along the last axis."""
    triangles = triangles + _RAY_OFFSET_VOXELS
    start = np.ceil(triangles.min((0, 1))).clip(0, voxels.shape).astype(int)
    stop = np.ceil(triangles.max((0, 1))).clip(0, voxels.shape).astype(int)
    ray_starts = np.ceil(triangles.min(1)[:, :2]).clip(start[:2], stop[:2]).astype(int)
    ray_shapes = np.ceil(triangles.max(1)[:, :2]).clip(start[:2], stop[:2]).astype(int) - ray_starts

    is_crossing = np.zeros(stop - start + (0, 0, 1), bool)
    batch_indices = ray_shapes.prod(1).cumsum() // _RAY_TESTS_PER_BATCH
    for batch in np.split(np.arange(len(triangles)), np.flatnonzero(np.diff(batch_indices)) + 1):
        rays, depths = _intersect_rays(triangles[batch], ray_starts[batch], ray_shapes[batch])
        plane_indices = np.ceil(depths).clip(start[2], stop[2]).astype(int)
        np.logical_xor.at(is_crossing, (*(rays - start[:2]).T, plane_indices - start[2]), True)
    voxels[make_box(start, stop)] |= np.logical_xor.accumulate(is_crossing, axis=2)[..., :-1]


def _intersect_rays(
    triangles: np.ndarray, ray_starts: np.ndarray, ray_shapes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Intersect each of (N, 3, 3) `triangles` with the rays in its 2D bounding box, given as (N, 2) starts and shapes.

    Returns:
        The (M, 2) indices of the ray and the (M,) coordinate along the last axis, for each intersection.
    """
    ray_counts = ray_shapes.prod(1)
    triangle_indices = np.repeat(np.arange(len(triangles)), ray_counts)
    flat_offsets = np.arange(ray_counts.sum()) - (ray_counts.cumsum() - ray_counts)[triangle_indices]
    rays = ray_starts[triangle_indices] + np.stack(np.divmod(flat_offsets, ray_shapes[triangle_indices, 1]), axis=1)

    corners = triangles[triangle_indices, :, :2] - rays[:, None]
    next_corners = np.roll(corners, -1, axis=1)
    previous_corners = np.roll(corners, 1, axis=1)
    # Barycentric coordinates, times twice the signed area.
    weights = next_corners[..., 0] * previous_corners[..., 1] - next_corners[..., 1] * previous_corners[..., 0]
    is_hit = (weights > 0).all(1) | (weights < 0).all(1)
    depths = (weights * triangles[triangle_indices, :, 2])[is_hit].sum(1) / weights[is_hit].sum(1)
    return rays[is_hit], depths
