import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from mglia_monai.geometry.grid import Grid
from mglia_monai.geometry.lesions import find_lesions
from mglia_monai.geometry.volume import Volume
from mglia_monai.insertion import AneurysmInserter
from mglia_monai.insertion.placement import ArterySegment, ArterySites, insert_aneurysms
from mglia_monai.insertion.shapes import extract_sacs
from mglia_monai.records.label_classes import LabelClass
from mglia_monai.utils.errors import InputError

GRID = Grid.from_center((0, 0, 0), (64, 64, 52), np.diag([0.5, 0.5, 0.625]))
POINTS_MM = GRID.voxel_to_world(np.moveaxis(np.indices(GRID.shape), 0, -1))
AXIS_DISTANCE_MM = np.hypot(POINTS_MM[..., 1], POINTS_MM[..., 2])
LUMEN = (0.5 + (1.6 - AXIS_DISTANCE_MM) / 0.5).clip(0, 1).astype(np.float32)
ARTERY_HU = ndimage.gaussian_filter(40 + 300 * LUMEN, 0.9)


def insert_once(seed, hu=ARTERY_HU, has_labels=True, **settings):
    image = Volume(hu.copy(), GRID.affine)
    labeled = np.where(LUMEN > 0.5, LabelClass.ARTERY, LabelClass.BACKGROUND)
    classes = (labeled if has_labels else np.full(GRID.shape, LabelClass.UNLABELED)).astype(np.uint8)
    inserter = AneurysmInserter(**{"sizes_mm": (3, 8), "distractor_probability": 0} | settings)
    is_inserted = inserter(image, classes, np.array([0.3, 0.4, -0.2]), np.random.default_rng(seed))
    return is_inserted, image.voxels, classes == LabelClass.ANEURYSM


@pytest.mark.parametrize("has_labels", [True, False])
def test_inserted_sac_is_enhanced_attached_and_local(has_labels):
    results = [insert_once(seed, has_labels=has_labels) for seed in range(12)]
    assert sum(is_inserted for is_inserted, _, _ in results) >= 10
    for is_inserted, hu, mask in results:
        assert mask.any() == is_inserted
        if not is_inserted:
            np.testing.assert_array_equal(hu, ARTERY_HU)
            continue
        (lesion,) = find_lesions(Volume(mask, GRID.affine))
        assert 2.8 < lesion.max_diameter_mm < 8.6
        assert hu[mask].mean() > 170
        assert ndimage.label(hu > 150)[1] == 1
        assert np.mean(mask[(hu > 230) & (AXIS_DISTANCE_MM > 2.6)]) > 0.9 or lesion.max_diameter_mm < 4.5
        is_distant = ndimage.distance_transform_edt(~mask, GRID.spacing_mm) > 5
        np.testing.assert_allclose(hu[is_distant], ARTERY_HU[is_distant], atol=1)


@pytest.mark.parametrize("hu", [4 * ARTERY_HU, np.full_like(ARTERY_HU, 40)], ids=["bone", "unenhanced"])
def test_nothing_is_inserted_without_an_enhanced_artery(hu):
    is_inserted, result, mask = insert_once(0, hu)
    assert not is_inserted and not mask.any()
    np.testing.assert_array_equal(result, hu)


@given(st.integers(0, 10**6))
def test_distractor_changes_the_image_and_adds_no_aneurysm(seed):
    is_inserted, hu, mask = insert_once(seed, distractor_probability=1)
    assert is_inserted and not mask.any()
    assert (hu - ARTERY_HU).max() > 20


def test_segment_measures_radius_and_direction_and_rejects_an_end():
    segment = ArterySegment.from_lumen(Volume(LUMEN, GRID.affine), np.array([0, 0.6, 0]))
    assert segment.radius_mm == pytest.approx(1.6, abs=0.25)
    assert abs(segment.direction[0]) > 0.99
    truncated = Volume(LUMEN * (POINTS_MM[..., 0] < 0), GRID.affine)
    assert ArterySegment.from_lumen(truncated, np.zeros(3)) is None


@pytest.mark.parametrize(("max_bone_fraction", "lower", "upper"), [(0.1, 0, 0.2), (0.7, 0.2, 0.8)])
def test_sacs_beside_bone_replace_at_most_the_allowed_fraction(max_bone_fraction, lower, upper):
    is_bone = np.abs(POINTS_MM[..., 2]) > 1.7
    sites = ArterySites(np.zeros((1, 3)), np.array([1.6]), np.zeros(1, bool), np.ones(1))
    fractions = []
    for seed in range(6):
        mask = np.zeros(GRID.shape, np.uint8)
        lumen = Volume(LUMEN.copy(), GRID.affine)
        hu = np.where(is_bone, 1000, 40)
        assert insert_aneurysms(1, (3, 7), sites, lumen, hu, mask, max_bone_fraction, np.random.default_rng(seed))
        assert (lumen.voxels[mask > 0] > 0.5).all()
        fractions.append(is_bone[mask > 0].mean())
    assert lower <= max(fractions) <= upper


def test_extracted_sac_has_its_neck_at_the_origin_and_its_dome_along_z():
    is_sphere = np.linalg.norm(POINTS_MM - (0, 4, 0), axis=-1) < 3
    tree = np.where(LUMEN > 0.5, 1, 2 * is_sphere).astype(np.uint8)
    (sac,) = extract_sacs(Volume(tree, GRID.affine))
    assert sac.diameter_mm == pytest.approx(6, abs=0.5)
    depths_mm = sac.compute_depth_mm(np.array([(0, 0, 2.5), (0, 0, 6.5), (0, 0, -1.5)]))
    assert depths_mm[0] > 2 and (depths_mm[1:] < 0).all()
    assert sac.scale(np.full(3, 2.0)).compute_depth_mm(np.array([(0, 0, 9.0)])) > 0


def test_sac_directory_without_aneurysms_is_an_error(tmp_path):
    with pytest.raises(InputError, match="holds no aneurysm"):
        AneurysmInserter(sac_directory=tmp_path)
