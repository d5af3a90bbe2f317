import nibabel as nib
import nrrd
import numpy as np
import pytest
import trimesh
from dicom_files import compute_pixel_positions, make_series, make_tilted_orientation, write_segmentation, write_series
from hypothesis import given, settings
from hypothesis import strategies as st
from nibabel.affines import apply_affine
from scipy.spatial.transform import Rotation
from support import ORIENTATIONS, make_sphere, save_nifti

from mglia_monai.geometry.grid import Grid
from mglia_monai.geometry.volume import Volume
from mglia_monai.io.labels import read_label_map, require_values_present
from mglia_monai.io.reader import read_scan
from mglia_monai.records.label_classes import LabelClass
from mglia_monai.utils.errors import InputError

SHAPE = (30, 28, 20)
AFFINE = np.array([[0.5, 0, 0, -6], [0, 0.5, 0, -7], [0, 0, 0.8, 30], [0, 0, 0, 1]])
FIRST = make_sphere(SHAPE, (8, 9, 10), 4)
SECOND = make_sphere(SHAPE, (22, 20, 8), 3)
IMAGE = Volume(np.where(FIRST, 350, 40).astype(np.int16), AFFINE)


def read_label(path, image, values=None):
    return read_label_map(path, image, values).aneurysm_mask


def compute_voxel_positions(grid):
    return apply_affine(grid.affine, np.moveaxis(np.indices(grid.shape), 0, -1))


def write_slicer_segmentation(path, names, is_layered, masks=(FIRST, SECOND)):
    """Write segments as 3D Slicer does: in LPS, cropped, and in separate layers if they may overlap."""
    layers = [mask[2:, :, 1:].astype(np.uint8) for mask in masks[: len(names)]]
    header = {"space": "left-posterior-superior", "space origin": [5, 7, 30.8]}
    header["space directions"] = np.diag([-0.5, -0.5, 0.8]).tolist()
    header["kinds"] = ["domain"] * 3
    if is_layered:
        header["space directions"].insert(0, [np.nan] * 3)
        header["kinds"].insert(0, "list")
    for index, name in enumerate(names):
        header[f"Segment{index}_Name"] = name
        header[f"Segment{index}_Layer"] = index if is_layered else 0
        header[f"Segment{index}_LabelValue"] = 1 if is_layered else index + 1
    voxels = np.stack(layers) if is_layered else sum(value * layer for value, layer in enumerate(layers, 1))
    nrrd.write(str(path), voxels, header)
    return path


@pytest.mark.parametrize(
    "voxels",
    [FIRST * np.uint8(1), FIRST * np.uint8(255), FIRST * np.float32(1), np.where(FIRST, 0.9997, 0.3 * SECOND)],
)
def test_single_value_is_the_aneurysm(tmp_path, voxels):
    np.testing.assert_array_equal(read_label(save_nifti(tmp_path / "label.nii", voxels, AFFINE), IMAGE).voxels, FIRST)


def test_two_values_require_label_values(tmp_path):
    path = save_nifti(tmp_path / "label.nii", (2 * FIRST + SECOND).astype(np.uint8), AFFINE)
    with pytest.raises(InputError, match=r"label\.nii.*values 1, 2.*--label_values"):
        read_label(path, IMAGE)
    np.testing.assert_array_equal(read_label(path, IMAGE, [2]).voxels, FIRST)


@pytest.mark.parametrize(
    ("voxels", "message"),
    [
        (FIRST * np.int8(-1), "negative label value -1"),
        (np.where(FIRST, np.nan, 0), "NaN"),
        (np.arange(FIRST.size, dtype=np.int16).reshape(SHAPE) % 500, "an image and not a label"),
    ],
)
def test_invalid_values_are_rejected(tmp_path, voxels, message):
    with pytest.raises(InputError, match=message):
        read_label(save_nifti(tmp_path / "label.nii", voxels, AFFINE), IMAGE)


def test_requested_value_must_occur_in_some_label(tmp_path):
    paths = [save_nifti(tmp_path / f"{value}.nii", FIRST * np.uint8(value), AFFINE) for value in (1, 3)]
    label_values = [read_label_map(path, IMAGE, [2, 3]).values for path in paths]
    require_values_present([3], label_values, "--pred-values")
    with pytest.raises(InputError, match=r"--pred-values selects 2, which occurs in no label.*1, 3"):
        require_values_present([2, 3], label_values, "--pred-values")


@given(st.sampled_from(range(48)), st.integers(0, 4), st.integers(15, 20))
def test_cropped_and_reoriented_label_is_aligned(tmp_path_factory, orientation_index, start, stop):
    crop = nib.Nifti1Image(FIRST.astype(np.uint8), AFFINE).slicer[start:stop, 2:stop, start:stop]
    path = tmp_path_factory.mktemp("crop") / "label.nii"
    nib.save(crop.as_reoriented(ORIENTATIONS[orientation_index]), path)
    np.testing.assert_array_equal(read_label(path, IMAGE).voxels, FIRST)


def test_crop_that_fits_qform_and_sform_at_different_voxels_is_rejected(tmp_path):
    qform = AFFINE + np.eye(4, k=3)  # Two voxels along the first axis.
    image = nib.Nifti1Image(IMAGE.voxels, AFFINE)
    image.set_qform(qform, code="scanner")
    scan = read_scan(image)
    label = FIRST.astype(np.uint8)
    np.testing.assert_array_equal(read_label(save_nifti(tmp_path / "full.nii", label, qform), scan).voxels, FIRST)
    with pytest.raises(InputError, match="both the qform and the sform"):
        read_label(save_nifti(tmp_path / "crop.nii", label[:15], qform), scan)


@pytest.mark.parametrize("offset", [0.25 * np.eye(4, k=3), 20 * np.eye(4, k=3), np.diag([0.1, 0, 0, 0])])
def test_label_off_the_scan_grid_is_rejected(tmp_path, offset):
    with pytest.raises(InputError, match="grids differ"):
        read_label(save_nifti(tmp_path / "label.nii", FIRST[:15].astype(np.uint8), AFFINE + offset), IMAGE)


@pytest.mark.parametrize("is_layered", [False, True])
@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["Segment_1"], FIRST),
        (["artery"], np.zeros(SHAPE, bool)),
        (["ruptured aneurysm", "non-ruptured aneurysm"], FIRST | SECOND),
        (["parent artery of the aneurysm", "left cerebral artery aneurysm"], SECOND),
    ],
)
def test_slicer_segment_names_select_the_aneurysms(tmp_path, names, expected, is_layered, caplog):
    path = write_slicer_segmentation(tmp_path / "a.seg.nrrd", names, is_layered)
    np.testing.assert_array_equal(read_label(path, IMAGE).voxels, expected)
    assert ("Skipped the segments" in caplog.text) == (not expected.any())


@pytest.mark.parametrize("is_layered", [False, True])
def test_ambiguous_slicer_segment_requires_label_values(tmp_path, is_layered):
    path = write_slicer_segmentation(tmp_path / "a.seg.nrrd", ["aneurysm", "Segment_2"], is_layered)
    with pytest.raises(InputError, match=r"2 \(Segment_2\).*--label_values"):
        read_label(path, IMAGE)
    np.testing.assert_array_equal(read_label(path, IMAGE, [2]).voxels, SECOND)


def test_aneurysm_takes_precedence_over_an_overlapping_segment(tmp_path):
    path = write_slicer_segmentation(tmp_path / "a.seg.nrrd", ["aneurysm", "ignore"], True, (FIRST, FIRST | SECOND))
    label = read_label_map(path, IMAGE)
    np.testing.assert_array_equal(label.aneurysm_mask.voxels, FIRST)
    np.testing.assert_array_equal(label.ignored_mask.voxels, SECOND)


@pytest.mark.parametrize("segmentation_type", ["BINARY", "FRACTIONAL", "LABELMAP"])
@pytest.mark.parametrize(
    "options",
    [{}, {"orientation": make_tilted_orientation(20)}, {"z_positions_mm": np.delete(np.arange(36) * 0.625, 16)}],
)
def test_dicom_segmentation_is_aligned_with_its_series(tmp_path, segmentation_type, options):
    datasets = make_series(**options)[::-1]
    center_mm = np.array([1.0, -1, 9])
    pixel_distances_mm = np.linalg.norm([compute_pixel_positions(dataset) - center_mm for dataset in datasets], axis=-1)
    masks = {"artery": pixel_distances_mm > 9, "aneurysm": pixel_distances_mm < 3}
    path = write_segmentation(tmp_path / "seg.dcm", datasets, masks, segmentation_type)
    classes = read_label_map(path, read_scan(write_series(tmp_path / "ct", datasets))).classes

    distances_mm = np.linalg.norm(compute_voxel_positions(classes.grid) * (-1, -1, 1) - center_mm, axis=-1)
    tolerance_mm = 0.3 if options else 1e-4
    is_aneurysm = classes.voxels == LabelClass.ANEURYSM
    assert is_aneurysm[distances_mm < 3 - tolerance_mm].all()
    assert not is_aneurysm[distances_mm > 3 + tolerance_mm].any()
    assert 9 - tolerance_mm < distances_mm[classes.voxels == LabelClass.ARTERY].min() < 9.5


@settings(max_examples=10)
@given(st.integers(0, 10**6))
def test_closed_surface_gives_the_enclosed_voxels(tmp_path_factory, seed):
    rng = np.random.default_rng(seed)
    grid = Grid.from_center((40, 50, 0), SHAPE, Rotation.random(rng=rng).as_matrix() * (0.5, -0.5, 0.8))
    rotation = Rotation.random(rng=rng).as_matrix()
    centers_mm = rng.uniform(-3, 3, (2, 3)) + np.array([40, 50, 0])
    boxes = [trimesh.creation.box((5, 7, 9), nib.affines.from_matvec(rotation, center)) for center in centers_mm]
    lps_mesh = trimesh.util.concatenate(boxes).apply_transform(np.diag([-1, -1, 1, 1]))
    path = tmp_path_factory.mktemp("stl") / "a.STL"
    lps_mesh.export(path, file_type="stl_ascii" if seed % 2 else "stl")
    mask = read_label(path, Volume(np.zeros(SHAPE, np.int16), grid.affine))

    offsets_mm = [(compute_voxel_positions(mask.grid) - center) @ rotation for center in centers_mm]
    signed_distances_mm = (np.abs(offsets_mm) - (2.5, 3.5, 4.5)).max(-1).min(0)
    is_off_surface = abs(signed_distances_mm) > 1e-3
    np.testing.assert_array_equal(mask.voxels[is_off_surface], signed_distances_mm[is_off_surface] < 0)


def test_surface_frame_follows_its_header_or_the_enhancement(tmp_path):
    path = tmp_path / "a.stl"
    ras_mesh = trimesh.creation.icosphere(radius=1.5).apply_translation((-2, -2.5, 38))
    ras_mesh.export(path)
    mask = read_label(path, IMAGE).voxels
    assert mask.any() and FIRST[mask].all()

    unenhanced = Volume(np.full(SHAPE, 40), AFFINE)
    with pytest.raises(InputError, match="both as LPS and as RAS"):
        read_label(path, unenhanced)
    path.write_bytes(b"3D Slicer output. SPACE=RAS".ljust(80) + path.read_bytes()[80:])
    np.testing.assert_array_equal(read_label(path, unenhanced).voxels, mask)


def test_open_surface_is_rejected(tmp_path):
    mesh = trimesh.creation.icosphere(radius=1.5).apply_translation((-2, -2.5, 38))
    trimesh.Trimesh(mesh.vertices, mesh.faces[1:]).export(tmp_path / "a.stl")
    with pytest.raises(InputError, match="not a closed surface"):
        read_label(tmp_path / "a.stl", IMAGE)
