"""Real vascular trees from label maps, deformed anew for each scan and completed with synthetic segments."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from mglia_monai.anatomy.centerline import Centerline
from mglia_monai.geometry.volume import Volume
from mglia_monai.insertion.shapes import TREE_ARTERY_VALUE, TREE_VEIN_VALUE
from mglia_monai.insertion.tubes import SIDES, Tube, rasterize_samples, rasterize_tubes
from mglia_monai.simulation.arteries import Vessels, sample_branches, sample_carotid_siphon
from mglia_monai.simulation.body import CERVICAL_CAROTID_END_MM, CERVICAL_VERTEBRAL_END_MM, sample_neck_arteries
from mglia_monai.simulation.head import Head
from mglia_monai.simulation.phantom import Phantom
from mglia_monai.utils.errors import InputError

_MAX_SAMPLE_SPACING_MM = 0.35
_SKELETON_SPACING_MM = 0.6
_MAX_ORIGIN_DISTANCE_MM = 20
_VOLUME_COMPENSATION = 1.03  # Occupancy is clipped at 1, which loses volume where samples are unevenly dense.
_DISTAL_BRANCH_PROBABILITY = 0.6
_MAX_DISTAL_RADIUS_MM = 0.8

# A carotid artery with centerline points in the first bounds and none in the second lacks its siphon.
_SUPRACLINOID_BOUNDS_MM = ((2, -2, -22), (20, 18, 0))
_CAVERNOUS_BOUNDS_MM = ((5, -5, -60), (40, 25, -20))
_MIN_CAROTID_RADIUS_MM = 1.1


@dataclass(frozen=True, eq=False)
class Tree:
    """A label map as sub-voxel samples, which can be deformed and then rasterized on any grid.

    Attributes:
        samples_mm: The positions of the samples, (N, 3).
        labels: The value of each sample in the label map, (N,).
        sample_volume_mm3: The volume of one sample.
        centerline: The skeleton of the arteries, with M points.
        neighbor_counts: The number of adjacent skeleton points, (M,): 1 at an end, and over 2 at a bifurcation.
    """

    samples_mm: np.ndarray
    labels: np.ndarray
    sample_volume_mm3: float
    centerline: Tube
    neighbor_counts: np.ndarray

    @classmethod
    def from_labels(cls, labels: Volume) -> Tree:
        """Convert a label map with 1 for arteries, 2 to 254 for one aneurysm each, and 255 for veins.

        Raises:
            InputError: It has no artery, or its world origin is not at the circle of Willis.
        """
        indices = np.argwhere(labels.voxels)
        values = labels.voxels[tuple(indices.T)]
        if not (values == TREE_ARTERY_VALUE).any():
            raise InputError(f"it has no voxel with the artery value {TREE_ARTERY_VALUE}; relabel its arteries")
        distance_mm = np.linalg.norm(labels.grid.voxel_to_world(indices[values != TREE_VEIN_VALUE]), axis=1).min()
        if distance_mm > _MAX_ORIGIN_DISTANCE_MM:
            raise InputError(
                f"the nearest artery is {distance_mm:.0f} mm from the world origin (maximum "
                f"{_MAX_ORIGIN_DISTANCE_MM} mm); move the origin to the circle of Willis"
            )
        subdivisions = np.ceil(labels.grid.spacing_mm / _MAX_SAMPLE_SPACING_MM).astype(int)
        offsets = (np.argwhere(np.ones(subdivisions)) + 0.5) / subdivisions - 0.5
        samples_mm = labels.grid.voxel_to_world((indices[:, None] + offsets).reshape(-1, 3)).astype(np.float32)
        sample_volume_mm3 = float(labels.grid.spacing_mm.prod() / len(offsets))
        subsampled = labels.subsample(_SKELETON_SPACING_MM)
        skeleton = Centerline.from_mask(Volume(subsampled.voxels == TREE_ARTERY_VALUE, subsampled.affine))
        centerline = Tube(skeleton.points_mm, skeleton.radii_mm)
        return cls(samples_mm, values.repeat(len(offsets)), sample_volume_mm3, centerline, skeleton.neighbor_counts)

    def sample_vessels(
        self, phantom: Phantom, head: Head, keep_sacs: bool, connect_neck: bool, rng: np.random.Generator
    ) -> Vessels:
        """Deform the tree randomly, complete it, and rasterize it on `phantom`.

        A carotid artery that ends above the cavernous sinus is continued with a synthetic siphon and petrous segment.

        Args:
            phantom: Defines the grid.
            head: Defines the scale and the cranial cavity.
            keep_sacs: Whether to include the tree's aneurysms.
            connect_neck: Whether to connect the proximal ends to the arteries of the neck. Otherwise they stay
                truncated, like occluded arteries. A tree that receives a siphon is always connected.
            rng: The source of the random parameters.
        """
        is_vein = self.labels == TREE_VEIN_VALUE
        is_sac = (self.labels > TREE_ARTERY_VALUE) & ~is_vein & keep_sacs
        sac_masks = [self.labels == value for value in np.unique(self.labels[is_sac])]
        deformation = _Deformation(head.scale_factors, [self.samples_mm[mask] for mask in sac_masks], rng)
        samples_mm, determinants = deformation.transform_points(self.samples_mm)
        volumes_mm3 = self.sample_volume_mm3 * determinants
        is_lumen = (self.labels == TREE_ARTERY_VALUE) | is_sac
        lumen = rasterize_samples(samples_mm[is_lumen], _VOLUME_COMPENSATION * volumes_mm3[is_lumen], phantom.grid)
        sacs = [rasterize_samples(samples_mm[mask], volumes_mm3[mask], phantom.grid) for mask in sac_masks]

        points_mm, determinants = deformation.transform_points(self.centerline.points_mm)
        centerline = Tube(points_mm.astype(float), self.centerline.radii_mm * np.cbrt(determinants))
        ends = centerline.select_points(self.neighbor_counts == 1)
        siphons = []
        neck_ends_mm = [CERVICAL_VERTEBRAL_END_MM * side for side in SIDES]
        for side in SIDES:
            if (siphon := _continue_carotid(centerline, side, rng)) is None:
                neck_ends_mm.append(CERVICAL_CAROTID_END_MM * side)
            else:
                siphons.append(siphon)
        tubes = list(siphons)
        if connect_neck or siphons:
            tubes += sample_neck_arteries(rng) + _connect_neck(centerline, ends, neck_ends_mm)
        if rng.random() < _DISTAL_BRANCH_PROBABILITY:
            tubes += _continue_distal_ends(centerline, ends, head, rng)

        centerline = Tube.from_tubes([centerline, *siphons])
        is_bifurcation = np.pad(self.neighbor_counts > 2, (0, len(centerline.radii_mm) - len(self.neighbor_counts)))
        vessels = Vessels([lumen, rasterize_tubes(tubes, phantom.grid)], centerline, is_bifurcation, sacs)
        if not is_vein.any():
            return vessels
        veins_mm = samples_mm[is_vein]
        veins = rasterize_samples(veins_mm, volumes_mm3[is_vein], phantom.grid)
        return vessels._replace(veins=veins, vein_outlet_mm=veins_mm[veins_mm[:, 1].argmin()])


class _Deformation:
    """Random mirroring, a small rotation, low-frequency sinusoids, and a local dilation around each of `sacs_mm`."""

    def __init__(self, scale_factors: np.ndarray, sacs_mm: list[np.ndarray], rng: np.random.Generator) -> None:
        rotation = Rotation.from_rotvec(rng.uniform(-5, 5, 3), degrees=True).as_matrix()
        self.matrix = rotation * scale_factors * SIDES[rng.integers(2)]
        self.translation_mm = rng.uniform(-2, 2, 3)
        self.wave_vectors = rng.normal(0, 0.11, (3, 8)).astype(np.float32)
        self.phases = rng.uniform(0, 2 * np.pi, 8).astype(np.float32)
        self.amplitudes_mm = rng.normal(0, 0.45, (8, 3)).astype(np.float32)
        self.dilations = [(sac.mean(0), 2.5 * sac.std(0).max(), rng.uniform(-0.3, 0.45, 3)) for sac in sacs_mm]

    def transform_points(self, points_mm: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the deformed `points_mm`, (N, 3), and the absolute Jacobian determinant at each, (N,)."""
        angles = points_mm @ self.wave_vectors + self.phases
        displaced_mm = points_mm + np.sin(angles) @ self.amplitudes_mm
        wave_gradients = np.einsum("wi,jw->wij", self.amplitudes_mm, self.wave_vectors).reshape(-1, 9)
        jacobians = (np.cos(angles) @ wave_gradients).reshape(-1, 3, 3) + np.eye(3, dtype=np.float32)
        for center_mm, sigma_mm, strain in self.dilations:
            offsets_mm = points_mm - center_mm
            exponents = np.einsum("ni,ni->n", offsets_mm, offsets_mm) / (2 * sigma_mm**2 + 1e-6)
            nearby = np.flatnonzero(exponents < 8)
            offsets_mm = offsets_mm[nearby]
            strains = strain * np.exp(-exponents[nearby, None])
            displaced_mm[nearby] += strains * offsets_mm
            outer_products = offsets_mm[:, :, None] * offsets_mm[:, None] / (sigma_mm**2 + 1e-6)
            jacobians[nearby] += strains[:, :, None] * (np.eye(3) - outer_products)
        determinants = np.einsum("ni,ni->n", np.cross(jacobians[:, 0], jacobians[:, 1]), jacobians[:, 2])
        return displaced_mm @ self.matrix.T + self.translation_mm, np.abs(determinants * np.linalg.det(self.matrix))


def _continue_carotid(centerline: Tube, side: np.ndarray, rng: np.random.Generator) -> Tube | None:
    """Return a siphon for the carotid artery on `side`, or None if it has one or is absent."""
    supraclinoid = centerline.select_in_bounds(_SUPRACLINOID_BOUNDS_MM, side, _MIN_CAROTID_RADIUS_MM)
    cavernous = centerline.select_in_bounds(_CAVERNOUS_BOUNDS_MM, side, _MIN_CAROTID_RADIUS_MM)
    if len(cavernous.radii_mm) or not len(supraclinoid.radii_mm):
        return None
    # The supraclinoid segment ascends posterolaterally, so its proximal end is the extreme in the opposite direction.
    end_mm = supraclinoid.points_mm[(supraclinoid.points_mm @ ((-0.5, 0.5, -1) * side)).argmax()]
    radius_mm = supraclinoid.select_near(end_mm, 5).radii_mm.max()
    return sample_carotid_siphon(end_mm[None], radius_mm, side, rng)


def _connect_neck(centerline: Tube, ends: Tube, neck_ends_mm: list[np.ndarray]) -> list[Tube]:
    """Return a tube to each of `neck_ends_mm` from the nearest proximal end of the tree."""
    proximal_mm = ends.points_mm[(ends.points_mm[:, 2] < -25) & (ends.radii_mm > 0.6)]
    if not len(proximal_mm):
        return []
    tubes = []
    for target_mm in neck_ends_mm:
        end_mm = proximal_mm[np.linalg.norm((proximal_mm - target_mm) * (1, 1, 0.5), axis=1).argmin()]
        radius_mm = centerline.select_near(end_mm, 6).radii_mm.max()
        tubes.append(Tube.from_knots([end_mm, (end_mm + target_mm) / 2 - (0, 0, 2), target_mm], 0.9 * radius_mm, 2))
    return tubes


def _continue_distal_ends(centerline: Tube, ends: Tube, head: Head, rng: np.random.Generator) -> list[Tube]:
    """Return cortical branches for the peripheral `ends`, where annotations stop before the artery does."""
    is_peripheral = (np.linalg.norm(ends.points_mm, axis=1) > 30) & (ends.points_mm[:, 2] > -10)
    branches: list[Tube] = []
    for end_mm in ends.points_mm[is_peripheral & (head.compute_depth_mm(ends.points_mm) > 0)]:
        segment = centerline.select_near(end_mm, 4)
        radius_mm = min(segment.radii_mm.mean(), _MAX_DISTAL_RADIUS_MM)
        parent = Tube(np.array([segment.points_mm.mean(0), end_mm]), np.full(2, radius_mm))
        branches += sample_branches(parent, head, rng)
    return branches
