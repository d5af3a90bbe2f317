"""ITK and nibabel each align a written mask with the scan file that it was computed from."""

import nibabel as nib
import numpy as np
import pytest
from image_files import AFFINE, HU, encode_metaimage, encode_nifti, encode_nifti_forms, encode_nrrd
from monai.transforms import LoadImage
from nibabel.affines import from_matvec
from scipy.spatial.transform import Rotation

from mglia_monai.geometry.volume import Volume
from mglia_monai.io.labels import read_label_map
from mglia_monai.io.reader import ScanReader, read_scan, read_volume
from mglia_monai.io.scan import Scan
from mglia_monai.io.writer import to_nifti, write_nifti

OBLIQUE_AFFINE = from_matvec(Rotation.from_rotvec([0.2, -0.1, 0.3]).as_matrix(), [5, 6, 7]) @ AFFINE
METER_AFFINE = np.diag([1e-3, 1e-3, 1e-3, 1]) @ OBLIQUE_AFFINE

SCAN_FILES = {
    "qform.nii": encode_nifti_forms(qform=OBLIQUE_AFFINE),
    "sform.nii": encode_nifti_forms(sform=OBLIQUE_AFFINE, sform_code="aligned"),
    "registered.nii": encode_nifti_forms(qform=AFFINE, sform=OBLIQUE_AFFINE, sform_code="aligned"),
    "meters.nii": encode_nifti_forms(qform=METER_AFFINE, sform=METER_AFFINE, unit="meter"),
    "stale pixdim.nii": encode_nifti(affine=OBLIQUE_AFFINE, pixdim=[1] * 8),
    "scan.nrrd": encode_nrrd(affine=OBLIQUE_AFFINE),
    "scan.mha": encode_metaimage(affine=OBLIQUE_AFFINE),
}


def compute_itk_corners(path):
    import itk  # It takes seconds to import, which collecting the other tests must not.

    image = itk.imread(str(path))
    max_index = np.array(HU.shape) - 1
    return [list(image.TransformIndexToPhysicalPoint((max_index * corner).tolist())) for corner in np.ndindex(2, 2, 2)]


@pytest.mark.parametrize("name", SCAN_FILES)
def test_mask_is_aligned_with_scan_in_each_library(tmp_path, name):
    scan_path = tmp_path / name
    mask_path = tmp_path / "mask.nii.gz"
    scan_path.write_bytes(SCAN_FILES[name])
    scan = Scan.from_tensor(LoadImage(ScanReader(), dtype=None)(scan_path))

    write_nifti(to_nifti(Volume((HU > 0).astype(np.uint8), scan.affine), reference=scan), mask_path)

    np.testing.assert_allclose(compute_itk_corners(mask_path), compute_itk_corners(scan_path), atol=1e-3)
    expected_affine = nib.load(scan_path).affine if name.endswith(".nii") else OBLIQUE_AFFINE
    np.testing.assert_allclose(nib.load(mask_path).affine, expected_affine, atol=1e-5)
    np.testing.assert_allclose(read_volume(mask_path).affine, OBLIQUE_AFFINE, atol=1e-4)
    np.testing.assert_array_equal(nib.load(mask_path).dataobj, HU > 0)


@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd"])
@pytest.mark.parametrize("name", SCAN_FILES)
def test_mask_that_itk_saved_again_is_aligned_with_scan(tmp_path, name, suffix):
    import itk

    (tmp_path / name).write_bytes(SCAN_FILES[name])
    scan = read_scan(tmp_path / name)
    mask = Volume((HU > 0).astype(np.uint8), scan.affine)
    write_nifti(to_nifti(mask, reference=scan), tmp_path / "mask.nii.gz")
    edited = itk.imread(str(tmp_path / "mask.nii.gz"))
    edited.SetMetaDataDictionary(itk.MetaDataDictionary())  # An editor keeps only ITK's geometry.
    itk.imwrite(edited, str(tmp_path / f"edited{suffix}"))

    aligned = read_label_map(tmp_path / f"edited{suffix}", scan).aneurysm_mask
    np.testing.assert_array_equal(aligned.voxels, mask.reorient().voxels)
    np.testing.assert_allclose(aligned.affine, mask.reorient().affine)


def test_only_geometry_is_copied_from_scan_header(tmp_path):
    (tmp_path / "scan.nii").write_bytes(encode_nifti(descrip=b"Doe", aux_file=b"Doe", db_name=b"Doe", scl_inter=7))
    scan = read_scan(tmp_path / "scan.nii")
    content = to_nifti(Volume(HU, scan.affine), reference=scan).to_bytes()
    assert b"Doe" not in content
    np.testing.assert_array_equal(nib.Nifti1Image.from_bytes(content).dataobj, HU)


def test_reference_on_other_grid_is_ignored():
    scan = read_scan(nib.Nifti1Image(HU, AFFINE))
    np.testing.assert_allclose(to_nifti(Volume(HU, OBLIQUE_AFFINE), reference=scan).affine, OBLIQUE_AFFINE, atol=1e-5)
