import numpy as np
import pytest
from scipy import ndimage

from mglia_monai.data.labeled_scan import LabeledScan
from mglia_monai.geometry.volume import Volume
from mglia_monai.records.label_classes import LabelClass

AFFINE = np.diag([0.5, 0.5, 0.5, 1])
X_MM, Y_MM, _ = np.indices((130, 60, 20)) * 0.5


def make_cylinder(x_mm, y_mm, radius_mm):
    return np.hypot(X_MM - x_mm, Y_MM - y_mm) <= radius_mm


MAIN_ARTERY = make_cylinder(12, 8, 2)
SMALL_BRANCH = make_cylinder(12, 20, 0.5)
VEIN = make_cylinder(25, 8, 1.5)
UNLABELED_VESSEL = make_cylinder(25, 20, 1.5)
NEAR_BONE = X_MM < 4
DISTANT_BONE = X_MM > 55
CANAL = make_cylinder(60, 15, 2.5)


def prepare_scan(has_complete_vessels):
    arteries = MAIN_ARTERY | SMALL_BRANCH
    hu = np.select([arteries | UNLABELED_VESSEL | CANAL, VEIN, NEAR_BONE | DISTANT_BONE], [320, 170, 1300], 40)
    hu = ndimage.gaussian_filter(hu, 0.7) + np.random.default_rng(0).normal(0, 15, hu.shape)
    classes = np.select([arteries, VEIN], [LabelClass.ARTERY, LabelClass.VEIN]).astype(np.uint8)
    return LabeledScan.from_classes(Volume(hu.astype(np.int16), AFFINE), Volume(classes, AFFINE), has_complete_vessels)


def get_point_index(scan, point_type):
    return tuple(np.rint(scan.image.grid.world_to_voxel(scan.points_mm[point_type])).astype(int).T)


@pytest.fixture(scope="module")
def scan():
    return prepare_scan(has_complete_vessels=False)


def test_partial_labels_leave_only_unlabeled_vessels_out_of_the_background(scan):
    is_unlabeled = scan.classes.voxels == LabelClass.UNLABELED
    assert is_unlabeled[UNLABELED_VESSEL].all()
    assert is_unlabeled[make_cylinder(60, 15, 1.5)].all()
    assert not is_unlabeled[~make_cylinder(25, 20, 3) & ~make_cylinder(60, 15, 3)].any()
    np.testing.assert_array_equal(scan.classes.voxels == LabelClass.ARTERY, MAIN_ARTERY | SMALL_BRANCH)


def test_complete_labels_have_no_unlabeled_voxels():
    assert prepare_scan(has_complete_vessels=True).classes.voxels.max() == LabelClass.VEIN


def test_vessel_points_are_on_centerlines_and_favor_main_arteries(scan):
    artery_index = get_point_index(scan, "artery")
    is_on_main_artery = make_cylinder(12, 8, 1)[artery_index]
    assert (is_on_main_artery | SMALL_BRANCH[artery_index]).all()
    assert 0.75 < is_on_main_artery.mean() < 0.99
    assert make_cylinder(25, 8, 1)[get_point_index(scan, "vein")].all()


def test_bone_points_favor_bone_near_arteries(scan):
    assert NEAR_BONE.sum() < DISTANT_BONE.sum()
    assert NEAR_BONE[get_point_index(scan, "bone")].mean() > 0.7


def test_ignored_voxels_alone_change_no_sampling_point(scan):
    ignored = Volume(VEIN * np.uint8(LabelClass.IGNORED), scan.image.affine)
    actual = LabeledScan.from_classes(scan.image, ignored)
    reference = LabeledScan.prepare(scan.image, Volume.zeros(scan.image.grid, bool))
    assert reference.classes is None and not actual.has_vessel_labels
    np.testing.assert_array_equal(actual.classes.voxels, ignored.voxels)
    np.testing.assert_equal(actual.points_mm, reference.points_mm)
    assert len(actual.points_mm["vein"]) == 0
