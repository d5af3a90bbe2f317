"""Sampling of training patches. Spatial augmentation is part of each patch's affine, so it is resampled once."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import MapTransform, Randomizable, Transform
from scipy.spatial.transform import Rotation

from mglia_monai.data.labeled_scan import LabeledScan
from mglia_monai.data.sampling_points import POINT_TYPES
from mglia_monai.geometry.boxes import Box, get_box_bounds, make_box
from mglia_monai.geometry.grid import Grid
from mglia_monai.geometry.lesions import Lesion, find_lesions
from mglia_monai.geometry.resampling import resample
from mglia_monai.geometry.volume import DOWNSAMPLED_SPACING_MM, Volume
from mglia_monai.insertion.inserter import AneurysmInserter
from mglia_monai.records.label_classes import LabelClass
from mglia_monai.transforms.pyramid import PyramidWeights

_CONTEXT_STRETCH = 0.1
_CONTEXT_JITTER = 0.3  # As a fraction of half of the context's size, as is the next constant.
_MAX_CONTEXT_OFFSET = 0.75


class RandPatch(Randomizable, Transform):
    """Sample a patch from a scan, with everything that the network and the loss need for it.

    Args:
        size: the patch size in voxels.
        spacing_mm: the patch's voxel spacing, before scaling.
        shares: the relative probability of centering the patch on each type of point: `lesion`, `artery` (where an
            aneurysm may be inserted), `vein`, any `vessel`, `bone` or any `tissue`. The probabilities are normalized
            over the types that a scan has.
        jitter: the maximum offset of that point from the patch center, as a fraction of the patch size.
        rotate_degrees: the maximum rotation, about a random axis.
        scale: the patch's extent is multiplied or divided by up to `1 + scale`.
        stretch: the same, for each axis separately.
        mirror: whether half of the patches are flipped left to right.
        context_size: the context's size in voxels of 4 mm; multiples of 8.
        crop_probability: the probability that the context's field of view is cropped at random.
        pyramid: computes the weights within lesions.
        graft: inserts aneurysms and distractors into patches that are centered on an artery and have no lesion.

    Raises:
        ValueError: for an unknown point type, a negative probability or an invalid size.

    Example:
        >>> hu = MetaTensor(torch.full((1, 48, 48, 48), 40))
        >>> patch = RandPatch(size=(16, 16, 16)).set_random_state(0)(hu, torch.zeros_like(hu))
        >>> tuple(patch["image"].shape), tuple(patch["box"].shape)
        ((1, 16, 16, 16), (3, 4))
    """

    def __init__(
        self,
        size: Sequence[int] = (96, 96, 96),
        spacing_mm: float = 0.5,
        shares: Mapping[str, float] | None = None,
        jitter: float = 0.3,
        rotate_degrees: float = 0.0,
        scale: float = 0.0,
        stretch: float = 0.0,
        mirror: bool = False,
        context_size: Sequence[int] = (48, 56, 40),
        crop_probability: float = 0.0,
        pyramid: PyramidWeights | None = None,
        graft: AneurysmInserter | None = None,
    ) -> None:
        self.point_weights = dict(shares or {"lesion": 0.5, "tissue": 0.5})
        if not self.point_weights.keys() <= {"lesion", *POINT_TYPES} or min(self.point_weights.values()) < 0:
            raise ValueError(
                f"`shares` must map some of lesion, {', '.join(POINT_TYPES)} to non-negative numbers; got {shares}"
            )
        if len(size) != 3 or min(size) < 1:
            raise ValueError(f"`size` must be three positive voxel counts; got {size}")
        if len(context_size) != 3 or any(length % 8 for length in context_size):
            raise ValueError(f"`context_size` must be three multiples of 8; got {context_size}")
        self.size = tuple(size)
        self.spacing_mm = spacing_mm
        self.jitter = jitter
        self.rotate_degrees = rotate_degrees
        self.scale = scale
        self.stretch = stretch
        self.is_flipping = mirror
        self.context_size = tuple(context_size)
        self.crop_probability = crop_probability
        self.pyramid = pyramid or PyramidWeights()
        self.inserter = graft or AneurysmInserter()

    def __call__(
        self, data: MetaTensor | LabeledScan, label: MetaTensor | None = None, center_mm: np.ndarray | None = None
    ) -> dict[str, torch.Tensor]:
        """Sample one patch.

        Args:
            data: a prepared scan, or an image in HU.
            label: the aneurysm mask of that image.
            center_mm: a point in the scan frame to center the patch on, before jitter. By default it is sampled.

        Returns:
            `image` (HU), `label` (0 or 1), `weight` (pyramid weights) and `vessels` (uint8 `LabelClass`, `UNLABELED`
            outside lesions if the scan has no vessel labels), each (1, *size); `context` (HU of the complete head,
            (1, *context_size)); `box` (3, 4), the patch's position in the context; and `affine` (4, 4), its position
            in the scan frame.

        Raises:
            ValueError: if `data` is an image and `label` is None.
        """
        if not isinstance(data, LabeledScan):
            if label is None:
                raise ValueError("`label` is None. Pass the aneurysm mask with the image, or pass a LabeledScan.")
            data = LabeledScan.prepare(Volume.from_tensor(data), Volume.from_tensor(label))
        self.randomize(data, center_mm)
        image = data.image
        classes = data.classes
        mask, weight = self._resample_targets(data.lesions)
        if self.insertion_site_mm is not None and not mask.any():
            image, classes = _copy_region(data, data.image.grid.find_covering_box(self.patch_grid))
            rng = np.random.default_rng(self.R.randint(2**31))
            if self.inserter(image, classes.voxels, self.insertion_site_mm, rng):
                lesions = find_lesions(Volume(classes.voxels == LabelClass.ANEURYSM, classes.affine))
                mask, weight = self._resample_targets(lesions)
        return {
            "image": resample(image, self.patch_grid)[None],
            "label": mask[None],
            "weight": weight[None],
            "vessels": merge_label(self._resample_classes(classes, data.has_vessel_labels), mask)[None],
            "context": resample(data.downsampled.crop(self.field_of_view), self.context_grid)[None],
            "affine": torch.from_numpy(self.patch_grid.affine),
            "box": torch.from_numpy(self.patch_grid.compute_theta(self.context_grid)).float(),
        }

    def randomize(self, data: LabeledScan, center_mm: np.ndarray | None = None) -> None:
        """Sample `patch_grid`, `context_grid`, the context's `field_of_view` and `insertion_site_mm`."""
        point_type, point_mm = self._sample_point(data) if center_mm is None else (None, center_mm)
        is_inserting = point_type == "artery" and self.R.rand() < self.inserter.probability
        self.insertion_site_mm = point_mm if is_inserting else None
        steps_mm = self.spacing_mm * self._sample_pose(self.rotate_degrees, self.scale, self.stretch)
        jitter = self.jitter / 2 if is_inserting else self.jitter  # The inserted sac must fit beside the point.
        offset_mm = steps_mm @ (self.R.uniform(-jitter, jitter, 3) * self.size)
        self.patch_grid = Grid.from_center(point_mm + offset_mm, self.size, steps_mm)

        # The context is not rotated with the patch, because the global branch learns positions in an upright head.
        steps_mm = DOWNSAMPLED_SPACING_MM * self._sample_pose(degrees=0, scale=0, stretch=_CONTEXT_STRETCH)
        half_size = np.array(self.context_size) / 2
        offset = np.linalg.solve(steps_mm, point_mm) + self.R.uniform(-_CONTEXT_JITTER, _CONTEXT_JITTER, 3) * half_size
        offset = offset.clip(-_MAX_CONTEXT_OFFSET * half_size, _MAX_CONTEXT_OFFSET * half_size)
        self.context_grid = Grid.from_center(point_mm - steps_mm @ offset, self.context_size, steps_mm)
        self.field_of_view = self._sample_field_of_view(data.downsampled.grid)

    def _sample_point(self, scan: LabeledScan) -> tuple[str, np.ndarray]:
        counts = {"lesion": len(scan.lesions)} | {name: len(points) for name, points in scan.points_mm.items()}
        weights = {name: weight for name, weight in self.point_weights.items() if weight and counts.get(name)}
        weights = weights or {"tissue": 1}
        point_type = self.R.choice(list(weights), p=np.array(list(weights.values())) / sum(weights.values()))
        index = self.R.randint(counts[point_type])
        if point_type != "lesion":
            return point_type, scan.points_mm[point_type][index]
        # Any voxel of the lesion, so that patches reach the surface of one that is larger than they are.
        lesion = scan.lesions[index]
        return point_type, lesion.grid.voxel_to_world(lesion.indices[self.R.randint(len(lesion.indices))])

    def _sample_pose(self, degrees: float, scale: float, stretch: float) -> np.ndarray:
        """Return a random 3x3 matrix of rotation, scaling and flipping."""
        axis = self.R.normal(size=3)
        rotation = Rotation.from_rotvec(axis / np.linalg.norm(axis) * self.R.uniform(0, degrees), degrees=True)
        scale_factors = (1 + scale) ** self.R.uniform(-1, 1) * (1 + stretch) ** self.R.uniform(-1, 1, 3)
        if self.is_flipping and self.R.rand() < 0.5:
            scale_factors[0] *= -1
        return rotation.as_matrix() * scale_factors

    def _sample_field_of_view(self, downsampled_grid: Grid) -> Box:
        """Return the voxels of `downsampled_grid` that the context shows, which always cover the patch."""
        shape = np.array(downsampled_grid.shape)
        if self.R.rand() >= self.crop_probability:
            return make_box(np.zeros(3), shape)
        patch_start, patch_stop = get_box_bounds(downsampled_grid.find_covering_box(self.patch_grid))
        start = [self.R.randint(index + 1) for index in patch_start]
        return make_box(start, self.R.randint(patch_stop, shape + 1))

    def _resample_targets(self, lesions: list[Lesion]) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the mask and the pyramid weights of `lesions` on `patch_grid`."""
        mask = torch.zeros(self.patch_grid.shape)
        weight = torch.ones(self.patch_grid.shape)
        corners_mm = self.patch_grid.corners_mm
        for lesion in lesions:
            corners = lesion.grid.world_to_voxel(corners_mm)
            if (lesion.indices.max(0) + 1 < corners.min(0)).any() or (lesion.indices.min(0) - 1 > corners.max(0)).any():
                continue
            lesion_mask = lesion.to_mask()
            box = self.patch_grid.find_covering_box(lesion_mask.grid)
            is_inside = resample(lesion_mask, self.patch_grid.crop(box)) > 0.5
            if is_inside.any():
                mask[box][is_inside] = 1
                weight[box][is_inside] = resample(self.pyramid(lesion), self.patch_grid.crop(box))[is_inside]
        return mask, weight

    def _resample_classes(self, classes: Volume | None, has_vessel_labels: bool) -> torch.Tensor:
        if classes is None:
            return torch.full(self.patch_grid.shape, LabelClass.UNLABELED, dtype=torch.uint8)
        from mglia_monai.transforms.class_interpolation import resample_classes

        voxels = resample_classes(classes, self.patch_grid)
        if not has_vessel_labels:
            voxels[voxels == LabelClass.BACKGROUND] = LabelClass.UNLABELED
        return torch.from_numpy(voxels)


def merge_label(classes: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
    """Set the `LabelClass` map `classes` to `ANEURYSM` where `label` is positive, in place, and return it."""
    return classes.masked_fill_(label > 0, LabelClass.ANEURYSM)


def _copy_region(scan: LabeledScan, box: Box) -> tuple[Volume, Volume]:
    """Return writable copies of the HU (float32) and the classes (uint8) of `scan` in `box`."""
    region = scan.image.crop(box)
    hu = np.array(region.voxels, np.float32)
    if scan.classes is not None:
        classes = np.array(scan.classes.voxels[box])
        if not scan.has_vessel_labels:
            classes[classes == LabelClass.BACKGROUND] = LabelClass.UNLABELED
    else:
        classes = np.full_like(hu, LabelClass.UNLABELED, np.uint8)
        start, stop = get_box_bounds(box)
        for lesion in scan.lesions:
            is_inside = ((lesion.indices >= start) & (lesion.indices < stop)).all(1)
            classes[tuple((lesion.indices[is_inside] - start).T)] = LabelClass.ANEURYSM
    return Volume(hu, region.affine), Volume(classes, region.affine)


class RandPatchd(Randomizable, MapTransform):
    """Dictionary form of `RandPatch`. Its results replace the entries `image`, `label` and `center_mm`.

    `center_mm` is optional, and so is `label` if `image` is a `LabeledScan`.

    Args:
        sampler: samples the patches.
    """

    def __init__(self, sampler: RandPatch | None = None) -> None:
        super().__init__(("image", "label", "center_mm"), allow_missing_keys=True)
        self.sampler = sampler or RandPatch()

    @property
    def inserts_aneurysms(self) -> bool:
        """Whether patches can contain aneurysms even if no scan has one."""
        return self.sampler.point_weights.get("artery", 0) > 0 and self.sampler.inserter.probability > 0

    def set_random_state(self, seed: int | None = None, state: np.random.RandomState | None = None) -> Self:
        self.sampler.set_random_state(seed, state)
        return self

    def randomize(self, data: LabeledScan) -> None:
        self.sampler.randomize(data)

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Any, Any]:
        patch = self.sampler(data["image"], data.get("label"), data.get("center_mm"))
        return {**{key: value for key, value in data.items() if key not in self.keys}, **patch}
