"""Closed triangle meshes and their STL format."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from skimage.measure import marching_cubes

from mglia_monai.geometry.boxes import Box
from mglia_monai.geometry.grid import LPS_TO_RAS
from mglia_monai.geometry.volume import Volume

MAX_TRIANGLE_COUNT = 200_000
"""The limit for one mesh, which makes its STL file at most 10 MB."""

_TRIANGLES_PER_VERTEX = 2.5  # 2 for a smooth surface, and more for one with many handles.
_MIN_FIELD_MAGNITUDE = 5e-3

_STL_HEADER = b"mglia-monai, millimetres. SPACE=LPS".ljust(80)  # 3D Slicer reads the frame from `SPACE=`.
_STL_TRIANGLE_DTYPE = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("attributes", "<u2")])


@dataclass(frozen=True, eq=False)
class Mesh:
    """A closed triangle mesh.

    Attributes:
        vertices_mm: (N, 3) positions in RAS.
        faces: (M, 3) vertex indices, counterclockwise as seen from outside.
    """

    vertices_mm: np.ndarray
    faces: np.ndarray

    @classmethod
    def from_field(cls, field: Volume) -> Mesh:
        """Extract the zero level set with marching cubes, closing it at the edges of the grid.

        Args:
            field: values of the order of 1 that are positive inside. It is subsampled as far as is needed to stay
                within `MAX_TRIANGLE_COUNT`.
        """
        stride = 1
        strided = field
        while _TRIANGLES_PER_VERTEX * _count_vertices(strided.voxels) > MAX_TRIANGLE_COUNT:
            stride += 1
            strided = field.crop(_make_strided_box(field.voxels, stride))
        # A value near zero makes several vertices coincide, and an STL reader that merges them would tear the surface.
        values = np.copysign(np.maximum(np.abs(strided.voxels), _MIN_FIELD_MAGNITUDE), strided.voxels)
        vertices, faces, _, _ = marching_cubes(np.pad(values, 1, constant_values=-1), 0)
        mesh = cls(strided.grid.voxel_to_world(vertices - 1), faces)
        return mesh if mesh.volume_mm3 > 0 else cls(mesh.vertices_mm, faces[:, ::-1])

    @cached_property
    def centers_mm(self) -> np.ndarray:
        """The centroid of each face, (M, 3)."""
        return self.vertices_mm[self.faces].mean(1)

    @cached_property
    def area_vectors_mm2(self) -> np.ndarray:
        """The outward unit normal of each face times its area, (M, 3)."""
        first, second, third = self.vertices_mm[self.faces.T]
        return np.cross(second - first, third - first) / 2

    @cached_property
    def areas_mm2(self) -> np.ndarray:
        """The area of each face, (M,)."""
        return np.linalg.norm(self.area_vectors_mm2, axis=1)

    @property
    def volume_mm3(self) -> float:
        """The enclosed volume, by the divergence theorem."""
        return float((self.area_vectors_mm2 * (self.centers_mm - self.centers_mm[0])).sum() / 3)

    def write_stl(self, path: Path) -> None:
        """Write a binary STL file in DICOM's patient frame, LPS."""
        triangles = np.zeros(len(self.faces), _STL_TRIANGLE_DTYPE)
        triangles["normal"] = self.area_vectors_mm2 / self.areas_mm2[:, None] @ LPS_TO_RAS[:3, :3]
        triangles["corners"] = self.vertices_mm[self.faces] @ LPS_TO_RAS[:3, :3]
        path.write_bytes(_STL_HEADER + len(triangles).to_bytes(4, "little") + triangles.tobytes())


def _count_vertices(values: np.ndarray) -> int:
    """Return the number of grid edges that the zero level set crosses."""
    is_inside = np.pad(values >= 0, 1)
    return sum(int(np.count_nonzero(np.diff(is_inside, axis=axis))) for axis in range(3))


def _make_strided_box(values: np.ndarray, stride: int) -> Box:
    """Return a box with `stride` that includes the maximum, so that the subsampled level set is not empty."""
    peak_index = np.unravel_index(values.argmax(), values.shape)
    return tuple(slice(int(index) % stride, size, stride) for index, size in zip(peak_index, values.shape, strict=True))
