"""The suitability check accepts every head CTA, and reports what is not one."""

import numpy as np
import pytest
from scipy import ndimage
from support import make_sphere

from mglia_monai.anatomy.cranium import Cranium
from mglia_monai.data.intensity_check import IntensityCheck
from mglia_monai.data.suitability import validate_scan
from mglia_monai.geometry.resampling import resample
from mglia_monai.geometry.volume import Volume
from mglia_monai.io.reader import read_scan
from mglia_monai.io.scan import Scan, ScanDiagnostics
from mglia_monai.utils.errors import InputError

NO_HEAD = "no head"
PARTIAL = "only part of the head"
NO_CONTRAST = "No contrast"
FEW_VESSELS = "Few enhanced vessels"
METAL = "metal"
WINDOWED = "clipped to the window"
STRIPPED = "skull-stripped"
UPSIDE_DOWN = "upside down"
INFANT = "infant"
WARNING_PHRASES = (NO_HEAD, PARTIAL, NO_CONTRAST, FEW_VESSELS, METAL, WINDOWED, STRIPPED, UPSIDE_DOWN, INFANT)


def find_warnings(hu, affine):
    warnings = validate_scan(Scan(np.asarray(hu, np.int16), affine)).warnings
    return {next((phrase for phrase in WARNING_PHRASES if phrase in warning), warning) for warning in warnings}


def scale_affine(affine, scale):
    return np.diag([scale, scale, scale, 1]) @ affine


def make_mr(hu):
    """Return magnitudes with Rayleigh noise in air and bone, and a high signal in soft tissue."""
    signal = np.where(np.abs(hu) < 200, 500 + 2 * hu, 0)
    return np.abs(signal + np.random.default_rng(0).normal(0, 20, (*hu.shape, 2)) @ (1, 1j))


def strip_skull(scan, background_hu):
    is_brain = resample(Cranium.from_scan(scan).cavity, scan.grid).numpy() > 0.8
    return np.where(is_brain, scan.voxels, background_hu)


def crop_around_skull_base(scan, extent_mm):
    """Return a cube around the circle of Willis, which lies anterior and inferior to the cavity's center."""
    cavity = Cranium.from_scan(scan).cavity
    center_mm = cavity.grid.voxel_to_world(ndimage.center_of_mass(cavity.voxels)) + (0, 20, -25)
    starts = (scan.grid.world_to_voxel(center_mm) - extent_mm / 2 / scan.grid.spacing_mm).astype(int)
    return scan.voxels[tuple(map(slice, starts, starts + (extent_mm / scan.grid.spacing_mm).astype(int), strict=True))]


@pytest.fixture(scope="module")
def scan(head):
    return head[0].subsample(1.1)


@pytest.fixture(scope="module")
def real_scan(reference_data):
    return read_scan(reference_data / "cta/train/images/ct002.nii.gz").reorient()


@pytest.mark.parametrize("noise_hu", [0, 35])
def test_complete_cta_has_no_warning(scan, noise_hu):
    noise = np.random.default_rng(0).normal(0, noise_hu, scan.voxels.shape)
    assert find_warnings(scan.voxels + noise, scan.affine) == set()


@pytest.mark.parametrize("box", [np.s_[:, :, :90], np.s_[:75], np.s_[:, :, -70:]])
def test_partial_head_is_reported(scan, box):
    assert find_warnings(scan.voxels[box], scan.affine) - {FEW_VESSELS} == {PARTIAL}


def test_chest_is_reported_as_no_head():
    x_mm, y_mm, _ = np.indices((120, 90, 100)) * 2.0 - np.reshape([120, 90, 0], (3, 1, 1, 1))
    hu = np.where(np.hypot(x_mm / 110, y_mm / 80) < 1, 40, -1000)
    hu[np.hypot(abs(x_mm) - 55, y_mm) < 40] = -850
    hu[np.hypot(x_mm, y_mm + 50) < 15] = 600
    hu[np.hypot(x_mm, y_mm) < 12] = 350
    assert NO_HEAD in find_warnings(hu, np.diag([2.0, 2, 2, 1]))


@pytest.mark.parametrize(("position", "expected"), [((0.5, 0.45, 0.4), {METAL}), ((0.5, 0.1, 0.03), set())])
def test_only_intracranial_metal_is_reported(scan, position, expected):
    is_metal = make_sphere(scan.voxels.shape, np.multiply(position, scan.voxels.shape), 2)
    assert find_warnings(np.where(is_metal, 3071, scan.voxels), scan.affine) == expected


@pytest.mark.parametrize("background_hu", [0, -1024])
def test_skull_stripped_cta_is_accepted(scan, background_hu):
    assert find_warnings(strip_skull(scan, background_hu), scan.affine) == {STRIPPED}


@pytest.mark.parametrize("window_hu", [(0, 600), (-100, 700), (66, 458)])
def test_windowed_cta_is_accepted_with_warning(scan, window_hu):
    (warning,) = validate_scan(Scan(scan.voxels.clip(*window_hu), scan.affine)).warnings
    assert f"{WINDOWED} {window_hu[0]} to {window_hu[1]} HU" in warning


def test_crop_is_called_unenhanced_only_without_enhancement(scan):
    hu = crop_around_skull_base(scan, 50)
    assert find_warnings(hu, scan.affine) == {NO_HEAD}
    assert find_warnings(np.where((hu > 100) & (hu < 800), 40, hu), scan.affine) == {NO_HEAD, NO_CONTRAST}


def test_upside_down_head_is_reported_and_its_skull_base_is_searched(real_scan):
    flipped = Volume(real_scan.voxels[:, :, ::-1], real_scan.affine)
    assert find_warnings(flipped.voxels, flipped.affine) == {UPSIDE_DOWN}
    expected = resample(Cranium.from_scan(real_scan).include_skull_base(), real_scan.grid).numpy() > 0.5
    actual = resample(Cranium.from_scan(flipped).include_skull_base(), flipped.grid).numpy()[:, :, ::-1] > 0
    assert actual[expected].mean() > 0.995


def test_upside_down_synthetic_head_is_reported(scan):
    assert find_warnings(scan.voxels[:, :, ::-1], scan.affine) == {UPSIDE_DOWN}


@pytest.mark.parametrize(
    ("scale", "message"),
    [(1e-3, "length unit"), (0.05, "length unit"), (0.4, "impossible size"), (1.5, "impossible size")],
)
def test_head_of_impossible_size_is_rejected(scan, scale, message):
    with pytest.raises(InputError, match=message):
        find_warnings(scan.voxels, scale_affine(scan.affine, scale))


def test_infant_sized_head_is_accepted_with_warning(scan):
    assert find_warnings(scan.voxels, scale_affine(scan.affine, 0.7)) == {INFANT}


@pytest.mark.parametrize(
    "transform",
    [
        pytest.param(lambda hu: hu + 1024, id="missing intercept"),
        pytest.param(lambda hu: np.pad(hu + 1024, 3, constant_values=-1024), id="missing intercept, padded"),
        pytest.param(lambda hu: (hu - 1024).clip(-1024), id="intercept applied twice"),
        pytest.param(lambda hu: (hu - hu.mean()) / hu.std(), id="normalized"),
        pytest.param(lambda hu: hu.clip(-100, 665) / 3 + 33.4, id="8-bit"),
        pytest.param(lambda hu: hu.clip(-100, 665) / 3 - 94.6, id="signed 8-bit"),
        pytest.param(make_mr, id="MR"),
        pytest.param(lambda hu: make_mr(hu) * 0.3, id="low-signal MR"),
        pytest.param(lambda hu: np.pad(make_mr(hu), 6, constant_values=-1024), id="MR padded with air"),
        pytest.param(lambda hu: np.where(np.abs(hu) < 200, make_mr(hu), 0), id="masked MR"),
    ],
)
def test_scan_not_in_hounsfield_units_is_rejected(scan, transform):
    with pytest.raises(InputError, match="Hounsfield"):
        find_warnings(transform(scan.voxels), scan.affine)


def test_force_converts_every_rejection_reason_to_warning(scan):
    thick_scan = Scan(
        scan.voxels[:, :, ::3], scan.affine * (1, 1, 3, 1), ScanDiagnostics(rejection_reasons=("a reason",))
    )
    with pytest.raises(InputError, match=r"a reason; its slices are .* mm thick.*\(force=True runs it anyway\)"):
        validate_scan(thick_scan, option="force=True")
    diagnostics = validate_scan(thick_scan, force=True)
    assert diagnostics.forced
    assert diagnostics.rejection_reasons == ()
    assert diagnostics.warnings[0] == "Run by force, although a reason."
    assert "mm thick" in diagnostics.warnings[1]


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("cta/train/images/ct005.nii.gz", set()),
        ("cta/train/images/ct010.nii.gz", {PARTIAL}),
        ("cta/clipped/images/ct026.nii.gz", {WINDOWED}),
    ],
)
def test_real_cta_is_accepted(reference_data, path, expected):
    real_scan = read_scan(reference_data / path)
    assert find_warnings(real_scan.voxels, real_scan.affine) == expected


def test_real_skull_stripped_and_cropped_cta_is_not_called_unenhanced(real_scan):
    assert find_warnings(strip_skull(real_scan, 0), real_scan.affine) == {STRIPPED}
    assert find_warnings(crop_around_skull_base(real_scan, 40), real_scan.affine) == {NO_HEAD}


@pytest.mark.parametrize("path", ["anatomy/heads/female.nii.gz", "anatomy/heads/male.nii.gz", "dicom/ge-tilt-uneven"])
def test_real_non_contrast_head_is_reported(reference_data, path):
    text = " ".join(validate_scan(read_scan(reference_data / path), force=True).warnings)
    assert [phrase for phrase in WARNING_PHRASES if phrase in text] == [NO_CONTRAST]


@pytest.mark.parametrize("foam_hu", [-700, -450, -350])
def test_head_in_a_thick_foam_support_is_in_hounsfield_units(foam_hu):
    hu = np.full((60, 60, 60), -1000)
    hu[:, :12] = foam_hu
    hu[12:48, 12:48, 12:48] = 35
    hu = (hu + np.random.default_rng(0).normal(0, 15, hu.shape)).clip(-1024).astype(np.int16)
    assert IntensityCheck(Volume(hu, np.diag([4.0, 4, 4, 1]))).describe_invalid_units() == ""
