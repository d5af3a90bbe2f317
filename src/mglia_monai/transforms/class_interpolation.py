"""Interpolation of class maps. Importing Numba is slow, so this module is imported where it is first needed.

Each point gets the class with the largest trilinear weight. Between two classes that is the interpolated indicator
above 0.5, so boundaries are neither shifted nor blocky. Aneurysm voxels count as artery.
"""

import numpy as np

from mglia_monai.geometry.grid import Grid
from mglia_monai.geometry.volume import Volume
from mglia_monai.records.label_classes import LabelClass
from mglia_monai.runtime.jit import compile_kernel

_CLASS_COUNT = len(LabelClass)
_ANEURYSM = int(LabelClass.ANEURYSM)
_ARTERY = int(LabelClass.ARTERY)


def resample_classes(classes: Volume, grid: Grid) -> np.ndarray:
    """Return the uint8 `LabelClass` map `classes` on `grid`. Beyond the volume, its boundary values continue."""
    result = np.empty(grid.shape, np.uint8)
    _sample_grid(_get_read_only_view(classes.voxels), np.linalg.inv(classes.affine) @ grid.affine, result)
    return result


def interpolate_classes(classes: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the uint8 `LabelClass` map `classes` at the float32 voxel coordinates `points`, (3, ...)."""
    return _sample_points(_get_read_only_view(classes), points.reshape(3, -1)).reshape(points.shape[1:])


def _get_read_only_view(classes: np.ndarray) -> np.ndarray:
    view = np.asarray(classes).view()
    view.flags.writeable = False  # Numba compiles separately for writable arrays.
    return view


@compile_kernel
def _sample_grid(classes: np.ndarray, matrix: np.ndarray, result: np.ndarray) -> None:
    weights = np.empty(_CLASS_COUNT, np.float32)
    for i in range(result.shape[0]):
        for j in range(result.shape[1]):
            x = matrix[0, 0] * i + matrix[0, 1] * j + matrix[0, 3]
            y = matrix[1, 0] * i + matrix[1, 1] * j + matrix[1, 3]
            z = matrix[2, 0] * i + matrix[2, 1] * j + matrix[2, 3]
            for k in range(result.shape[2]):
                result[i, j, k] = _select_class(
                    classes, x + matrix[0, 2] * k, y + matrix[1, 2] * k, z + matrix[2, 2] * k, weights
                )


@compile_kernel
def _sample_points(classes: np.ndarray, points: np.ndarray) -> np.ndarray:
    weights = np.empty(_CLASS_COUNT, np.float32)
    result = np.empty(points.shape[1], np.uint8)
    for index in range(len(result)):
        result[index] = _select_class(classes, points[0, index], points[1, index], points[2, index], weights)
    return result


def _select_class_inline(classes: np.ndarray, x: float, y: float, z: float, weights: np.ndarray) -> int:
    x0, x1, u = _find_neighbors(x, classes.shape[0])
    y0, y1, v = _find_neighbors(y, classes.shape[1])
    z0, z1, w = _find_neighbors(z, classes.shape[2])
    corners = (
        classes[x0, y0, z0],
        classes[x1, y0, z0],
        classes[x0, y1, z0],
        classes[x1, y1, z0],
        classes[x0, y0, z1],
        classes[x1, y0, z1],
        classes[x0, y1, z1],
        classes[x1, y1, z1],
    )
    selected = int(corners[0])
    if min(corners) != max(corners):
        weights[:] = 0
        for index in range(8):
            weight = (u if index & 1 else 1 - u) * (v if index & 2 else 1 - v) * (w if index & 4 else 1 - w)
            weights[_ARTERY if corners[index] == _ANEURYSM else corners[index]] += weight
        selected = int(weights.argmax())
    return _ARTERY if selected == _ANEURYSM else selected


# Inlined, because a call would count references to both arrays for every voxel.
_select_class = compile_kernel(_select_class_inline, inline="always")


@compile_kernel
def _find_neighbors(position: float, length: int) -> tuple[np.uint64, np.uint64, float]:
    position = min(position, length - 1.0) if position > 0 else 0.0
    lower = int(position)
    return np.uint64(lower), np.uint64(lower + (lower < length - 1)), position - lower
