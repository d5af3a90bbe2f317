"""Slice stacks become volumes that show each pixel at the position that the standard defines."""

import numpy as np
import pydicom
import pytest
from dicom_files import (
    Z_POSITIONS_MM,
    compute_pixel_positions,
    compute_ramp_hu,
    convert_to_enhanced,
    make_series,
    make_tilted_orientation,
    make_uid,
    write_series,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from monai.transforms import LoadImage
from nibabel.affines import apply_affine
from pydicom import uid
from scipy import ndimage
from scipy.spatial.transform import Rotation

from mglia_monai.data.suitability import validate_scan
from mglia_monai.geometry.resampling import resample
from mglia_monai.io.dicom.stacks import FileSet
from mglia_monai.io.dicom.volume import read_stack
from mglia_monai.io.reader import ScanReader, read_scan
from mglia_monai.utils.errors import InputError

EXPECTED_HU = np.rint([compute_ramp_hu(compute_pixel_positions(dataset)) for dataset in make_series()]).T


def sample_scan(scan, lps_mm):
    coordinates = apply_affine(np.linalg.inv(scan.affine), lps_mm * (-1, -1, 1))
    return ndimage.map_coordinates(scan.voxels, np.moveaxis(coordinates, -1, 0), float, order=1, mode="nearest")


def assert_ramp_at_source_pixels(scan, datasets):
    points_mm = np.array([compute_pixel_positions(dataset)[3:-3, 3:-3] for dataset in datasets])
    np.testing.assert_allclose(sample_scan(scan, points_mm), compute_ramp_hu(points_mm), atol=1.5)
    directions = scan.affine[:3, :3] / scan.grid.spacing_mm
    np.testing.assert_allclose(directions.T @ directions, np.eye(3), atol=1e-5)


def compute_shifted_ramp_hu(lps_mm):
    return compute_ramp_hu(lps_mm) + 50


def test_load_image_reads_directory_and_file_list(tmp_path):
    for source in (write_series(tmp_path, make_series()), list(tmp_path.iterdir())):
        np.testing.assert_allclose(LoadImage(ScanReader(), dtype=None)(source), EXPECTED_HU, atol=1)


@pytest.mark.parametrize(
    ("options", "expected_warning"),
    [
        ({"orientation": (-1, 0, 0, 0, 1, 0)}, None),
        ({"orientation": (0, 1, 0, 1, 0, 0)}, None),
        ({"z_positions_mm": Z_POSITIONS_MM.round(1)}, None),
        ({"orientation": make_tilted_orientation(22)}, "tilted"),
        (
            {"z_positions_mm": np.delete(Z_POSITIONS_MM, [7, 20, 21])},
            "Slices are missing (3), which leaves a gap of up to 1.88 mm",
        ),
        ({"z_positions_mm": np.cumsum([0.6] * 15 + [1.3] * 15)}, "from 0.6 to 1.3 mm"),
        ({"z_positions_mm": np.cumsum([0.6] * 15 + [0.9] * 15), "orientation": make_tilted_orientation(-15)}, "tilted"),
        ({"z_positions_mm": [*Z_POSITIONS_MM, *Z_POSITIONS_MM[[3, 9]]]}, "Repeated slices (2)"),
    ],
)
def test_pixels_keep_positions_and_corrections_are_reported(tmp_path, options, expected_warning):
    datasets = make_series(**options)
    scan = read_scan(write_series(tmp_path, datasets))
    assert_ramp_at_source_pixels(scan, datasets)
    if expected_warning:
        assert expected_warning in " ".join(scan.diagnostics.warnings)
    else:
        assert scan.diagnostics.warnings == ()


@settings(max_examples=12)
@given(seed=st.integers(0, 10**6), is_enhanced=st.booleans())
def test_pixels_keep_positions_for_random_geometry(tmp_path_factory, seed, is_enhanced):
    rng = np.random.default_rng(seed)
    rotation = Rotation.from_euler("xyz", rng.uniform(-1, 1, 3) * (25, 25, 180), degrees=True).as_matrix()
    datasets = make_series(
        z_positions_mm=rng.permutation(np.cumsum(rng.choice([0.5, 0.5, 0.5, 0.8], 8))),
        shape=(20, 22),
        spacing=rng.uniform(0.4, 0.7, 2),
        orientation=rotation[:, :2].T.ravel(),
    )
    files = convert_to_enhanced(datasets) if is_enhanced else datasets
    assert_ramp_at_source_pixels(read_scan(write_series(tmp_path_factory.mktemp("series"), files)), datasets)


def test_slices_next_to_missing_slice_are_not_interpolated(tmp_path):
    hu = np.random.default_rng(0).integers(-500, 900, (35, 32, 36))
    scan = read_scan(write_series(tmp_path, make_series(hu, np.delete(Z_POSITIONS_MM, 7))))
    np.testing.assert_array_equal(np.delete(scan.voxels, 7, axis=2), hu.T)


def test_localizer_in_series_is_skipped_and_other_orientation_is_reported(tmp_path):
    sagittal = {"z_positions_mm": [30], "orientation": (0, 1, 0, 0, 0, -1)}
    write_series(tmp_path, make_series() + make_series(**sagittal, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"]))
    assert read_scan(tmp_path).diagnostics.warnings == ()
    scan = read_scan(write_series(tmp_path, make_series(**sagittal)))
    assert scan.voxels.shape == EXPECTED_HU.shape
    assert "excluded (1)" in scan.diagnostics.warnings[0]


def test_adjoining_acquisitions_form_one_volume_without_interleaving(tmp_path):
    # The second slab starts half a slice below the end of the first.
    first = make_series(z_positions_mm=Z_POSITIONS_MM[:12], AcquisitionNumber=1)
    second = make_series(compute_shifted_ramp_hu, [6.5625, *Z_POSITIONS_MM[11:24]], AcquisitionNumber=2)
    third = make_series(z_positions_mm=Z_POSITIONS_MM[24:], AcquisitionNumber=3)
    scan = read_scan(write_series(tmp_path, first + second + third))
    np.testing.assert_allclose(scan.voxels - EXPECTED_HU, np.tile(np.repeat([0, 50, 0], 12), (36, 32, 1)), atol=1)
    assert scan.diagnostics.warnings == ("Images were excluded (2), because they overlap another acquisition.",)


@pytest.mark.parametrize("offset_mm", [0, 0.3125])
@pytest.mark.parametrize(
    "attributes",
    [
        {"AcquisitionNumber": 2},
        {"AcquisitionTime": "101530"},
        {"TemporalPositionIdentifier": 2},
        {"ConvolutionKernel": "BONE"},
        {"FrameOfReferenceUID": make_uid("another frame")},
    ],
    ids=lambda attributes: next(iter(attributes)),
)
def test_overlapping_acquisitions_become_separate_stacks(tmp_path, attributes, offset_mm):
    first = make_series(np.full((6, 2, 2), 10), Z_POSITIONS_MM[:6], shape=(2, 2))
    second = make_series(np.full((6, 2, 2), 20), Z_POSITIONS_MM[:6] + offset_mm, shape=(2, 2), **attributes)
    stacks = FileSet.from_paths([write_series(tmp_path, first + second)]).stacks
    assert sorted(np.unique(read_scan(stack.files).voxels).tolist() for stack in stacks) == [[10], [20]]
    assert [len(stack.files) for stack in stacks] == [6, 6]
    assert len({stack.series.case for stack in stacks}) == 2


@pytest.mark.parametrize("first_instance_number", [1, 37])
def test_interleaved_passes_without_acquisition_attributes_are_rejected(tmp_path, first_instance_number):
    second = make_series(compute_shifted_ramp_hu, Z_POSITIONS_MM + 0.3125)
    for number, dataset in enumerate(second, first_instance_number):
        dataset.InstanceNumber = number
    with pytest.raises(InputError, match="several acquisitions"):
        read_scan(write_series(tmp_path, make_series() + second))


def test_overlapping_acquisitions_in_one_file_are_rejected(tmp_path):
    (dataset,) = convert_to_enhanced(make_series(z_positions_mm=Z_POSITIONS_MM[:12]))
    for frame, groups in enumerate(dataset.PerFrameFunctionalGroupsSequence):
        groups.FrameContentSequence = [pydicom.Dataset()]
        groups.FrameContentSequence[0].FrameAcquisitionNumber = 1 + frame % 2
    with pytest.raises(InputError, match="several acquisitions"):
        read_scan(write_series(tmp_path, [dataset]))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"z_positions_mm": Z_POSITIONS_MM * 8}, "5 mm thick"),
        ({"SliceThickness": 3}, "3 mm thick"),
        ({"z_positions_mm": np.delete(Z_POSITIONS_MM, range(9, 15))}, "gap of 4.38 mm"),
        ({"ImageOrientationPatient": [0] * 6}, "ImageOrientationPatient is missing or invalid"),
        ({"ImagePositionPatient": None}, "ImagePositionPatient is missing or invalid"),
        ({"RescaleSlope": 0}, "RescaleSlope is missing or invalid"),
        ({"SOPClassUID": uid.MRImageStorage, "Modality": "MR"}, "MR, not CT"),
        ({"SOPClassUID": uid.MRImageStorage, "Modality": "QUIMBY"}, "unknown, not CT"),
        ({"RescaleType": "QUIMBY"}, "not in Hounsfield units"),
        ({"SeriesDescription": "CTA MIP Quimby"}, "a projection"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_rejection_names_cause_but_no_path_or_free_text(tmp_path, options, cause):
    with pytest.raises(InputError, match=cause) as error:
        validate_scan(read_scan(write_series(tmp_path / "Quimby", make_series(**options))))
    assert "quimby" not in str(error.value).lower()


def test_different_images_at_one_position_are_rejected(tmp_path):
    with pytest.raises(InputError, match="different images at z = 0 mm, so it is a time series"):
        read_scan(write_series(tmp_path, make_series() + make_series(compute_shifted_ramp_hu)))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"z_positions_mm": [0, 1, 2, 900]}, "gap of 898 mm.*limit is 50 mm"),
        ({"PixelSpacing": [900, 900]}, "extent is 32400 x 28800"),
        ({"Rows": 60000, "Columns": 60000}, "3600000000 pixels, and the limit"),
        (
            {"z_positions_mm": [0, 0.02, 0.04, 45], "Rows": 512, "Columns": 512},
            "so irregular that it needs 590086144 voxels",
        ),
    ],
)
def test_limits_are_checked_before_allocation(tmp_path, options, cause):
    directory = write_series(tmp_path, make_series(np.zeros((4, 32, 36)), **{"z_positions_mm": range(4)} | options))
    with pytest.raises(InputError, match=cause):
        read_scan(directory)


def test_stray_in_plane_position_is_rejected(tmp_path):
    datasets = make_series(z_positions_mm=range(4))
    datasets[2].ImagePositionPatient = [800, -8, 2]
    with pytest.raises(InputError, match=r"ImagePositionPatient.*800"):
        read_scan(write_series(tmp_path, datasets))


@pytest.mark.parametrize(("name", "series_count"), [("ge-tilt-uneven", 1), ("philips-study", 2)])
def test_real_tilted_series_keep_pixel_positions(reference_data, name, series_count):
    stacks = FileSet.from_paths([reference_data / "dicom" / name]).stacks
    assert len(stacks) == series_count
    scans = [read_stack(stack) for stack in stacks]
    for stack, scan in zip(stacks, scans, strict=True):
        for dataset in map(pydicom.dcmread, stack.files[::5]):
            expected_hu = (dataset.pixel_array * dataset.RescaleSlope + dataset.RescaleIntercept).clip(-1024)
            actual_hu = sample_scan(scan, compute_pixel_positions(dataset))
            assert np.abs(actual_hu - expected_hu).mean() < 15 < np.abs(actual_hu - expected_hu[:, ::-1]).mean()
    if series_count == 2:
        # The series are tilted in opposite directions, so their skulls are compared where both have slices.
        first = scans[0].subsample(2)
        first_bone = first.voxels > 300
        second_bone = resample(scans[1], first.grid).numpy() > 300
        indices = np.moveaxis(np.indices(first.voxels.shape), 0, -1)
        slice_coordinates = apply_affine(np.linalg.inv(scans[1].affine) @ first.affine, indices)[..., 2]
        is_shared = (slice_coordinates > 0) & (slice_coordinates < scans[1].voxels.shape[2] - 1)
        overlap = (first_bone & second_bone)[is_shared].sum()
        assert 2 * overlap / (first_bone[is_shared].sum() + second_bone[is_shared].sum()) > 0.75  # A thin shell.
