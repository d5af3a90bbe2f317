"""Volumes: a 3D array with an affine."""

import hashlib
import math
import mmap
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from monai.data import MetaTensor
from nibabel.orientations import apply_orientation, inv_ornt_aff, io_orientation
from numpy.typing import DTypeLike

from mglia_monai.geometry.boxes import Box, find_bounding_box
from mglia_monai.geometry.grid import Grid, make_affine

DOWNSAMPLED_SPACING_MM = 4.0
"""The approximate spacing of `Volume.downsampled`."""

_SAMPLES_PER_BLOCK_AXIS = 4


@dataclass(frozen=True, eq=False)
class Volume:
    """A 3D array and its affine. Methods return views wherever possible.

    Attributes:
        voxels: array of shape (X, Y, Z), which may be a strided view or a memory map.
        affine: (4, 4) matrix from voxel coordinates to millimeters.
    """

    voxels: np.ndarray
    affine: np.ndarray

    @classmethod
    def from_tensor(cls, tensor: torch.Tensor) -> Volume:
        """Create a volume from a `MetaTensor` of shape (1, ..., 1, X, Y, Z), sharing its memory if it is on the CPU.

        Raises:
            TypeError: if `tensor` has no affine or does not hold exactly one volume.
        """
        if not isinstance(tensor, MetaTensor) or tensor.ndim < 3 or tensor.shape[:-3].numel() != 1:
            raise TypeError(
                f"`tensor` must be a MetaTensor with one volume; got {type(tensor).__name__} {tuple(tensor.shape)}"
            )
        voxels = tensor.as_tensor().detach().cpu().numpy()[(0,) * (tensor.ndim - 3)]
        return cls(voxels, tensor.affine.cpu().numpy().reshape(4, 4))

    @staticmethod
    def zeros(grid: Grid, dtype: DTypeLike) -> Volume:
        """Create a zero-filled volume in Fortran order whose pages are allocated only when they are written.

        `np.zeros` requests huge pages, so a few lesions would make most of the array resident.
        """
        memory = mmap.mmap(-1, math.prod(grid.shape) * np.dtype(dtype).itemsize, access=mmap.ACCESS_COPY)
        return Volume(np.frombuffer(memory, dtype).reshape(grid.shape, order="F"), grid.affine)

    def as_tensor(self, ndim: int = 4) -> MetaTensor:
        """Return a `MetaTensor` that shares the voxels' memory, with leading axes of size 1 up to `ndim`."""
        return MetaTensor(torch.from_numpy(self.voxels)[(None,) * (ndim - 3)], affine=torch.tensor(self.affine))

    @property
    def grid(self) -> Grid:
        """The shape and the affine."""
        return Grid(self.voxels.shape, self.affine)

    def crop(self, box: Box) -> Volume:
        """Return a view of `box`, which must lie inside the volume and may have steps."""
        return Volume(self.voxels[box], self.grid.crop(box).affine)

    def crop_to_mask(self, mask: Volume) -> Volume:
        """Return a view that covers the positive voxels of `mask`, which may be on any grid and must not be empty."""
        return self.crop(self.grid.find_covering_box(mask.grid.crop(find_bounding_box(mask.voxels) or ())))

    def reorient(self) -> Volume:
        """Return a view with the axis order and directions nearest to RAS. Every voxel keeps its world position."""
        orientation = io_orientation(self.affine)
        affine = self.affine @ inv_ornt_aff(orientation, self.voxels.shape)
        return Volume(apply_orientation(self.voxels, orientation), affine)

    def to_scan_frame(self) -> Volume:
        """Return the reoriented view with an affine into the scan frame, which the package docstring defines."""
        view = self.reorient()
        left_vectors, _, right_vectors = np.linalg.svd(view.affine[:3, :3] / view.grid.spacing_mm)
        nearest_rotation = left_vectors @ right_vectors
        steps_mm = nearest_rotation.T @ view.affine[:3, :3]
        return Volume(view.voxels, Grid.from_center(np.zeros(3), view.voxels.shape, steps_mm).affine)

    def subsample(self, spacing_mm: float) -> Volume:
        """Return the strided view whose spacing is nearest to `spacing_mm`, without anti-aliasing."""
        steps = np.rint(spacing_mm / self.grid.spacing_mm).clip(1).astype(int)
        return self.crop(tuple(slice(0, size, int(step)) for size, step in zip(self.voxels.shape, steps, strict=True)))

    @cached_property
    def downsampled(self) -> Volume:
        """A float32 copy of means over blocks about `DOWNSAMPLED_SPACING_MM` wide, from about 4³ samples each."""
        strided = self.subsample(DOWNSAMPLED_SPACING_MM / _SAMPLES_PER_BLOCK_AXIS)
        block_shape = np.rint(DOWNSAMPLED_SPACING_MM / strided.grid.spacing_mm).clip(1, strided.voxels.shape)
        block_shape = block_shape.astype(int)
        # Pooling in memory order avoids a transposed copy.
        memory_order = np.argsort(-np.abs(strided.voxels.strides))
        samples = to_float_tensor(strided.voxels.transpose(memory_order))
        means = F.avg_pool3d(samples[None], block_shape[memory_order].tolist(), ceil_mode=True)[0]
        return Volume(
            np.ascontiguousarray(means.numpy().transpose(np.argsort(memory_order))),
            strided.affine @ make_affine(np.diag(block_shape), (block_shape - 1) / 2),
        )

    def compute_fingerprint(self) -> str:
        """Return 20 hexadecimal digits that identify the content, whatever its file format, storage order and origin.

        Bundles and results store fingerprints, so this computation must not change.
        """
        voxels = self.reorient().voxels
        sample = np.ascontiguousarray(voxels[::4, ::4, ::4], dtype="<i2")
        return hashlib.sha256(repr(voxels.shape).encode() + sample.tobytes()).hexdigest()[:20]


def to_float_tensor(voxels: np.ndarray) -> torch.Tensor:
    """Return a float32 copy of `voxels` in the same memory order."""
    return torch.from_numpy(np.array(voxels, dtype=np.float32, order="K"))
