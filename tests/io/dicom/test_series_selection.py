"""The CTA is selected by its enhancement and its description, and only if the choice is clear."""

import nibabel as nib
import numpy as np
import pytest
from dicom_files import (
    make_series,
    make_series_from_image,
    make_tilted_orientation,
    make_vessel_phantom,
    write_series,
)

from mglia_monai.io.dicom.enhancement import find_vessel_peaks
from mglia_monai.io.dicom.series_selection import group_studies
from mglia_monai.io.dicom.stacks import FileSet
from mglia_monai.io.reader import read_scan

Z_POSITIONS_MM = np.arange(22.0)
THICK = {"z_positions_mm": np.arange(8) * 5, "SliceThickness": 5}
THICKER = {"SliceThickness": 1.5}
DERIVED = {"ImageType": ["DERIVED", "SECONDARY", "AXIAL"]}
CORONAL = {"orientation": make_tilted_orientation(60), "z_positions_mm": np.arange(22) * 2}
AGENT = {"ContrastBolusAgent": "Iomeprol"}
ARTERIAL = {"hu": make_vessel_phantom(400)}
DELAYED = {"hu": make_vessel_phantom(180)}


def describe(description, **options):
    return {"SeriesDescription": description, **options}


def select_series_index(directory, options_of_series):
    """Write a study whose series are unenhanced by default, and return the index of its CTA or None."""
    for index, options in enumerate(options_of_series):
        defaults = {"hu": make_vessel_phantom(40), "z_positions_mm": Z_POSITIONS_MM, "number": index + 1}
        write_series(directory, make_series(**defaults | options))
    (study,) = group_studies(FileSet.from_paths([directory]))
    return None if study.cta is None else study.cta.series.number - 1


@pytest.mark.parametrize(
    ("options_of_series", "expected_index"),
    [
        ([describe("Head 5 mm", **THICK), describe("Head")], 1),
        ([describe(text) for text in ("Head w/o", "CTA_Head 0.6", "CTA MIP", "CTA Sub", "CTV")], 1),
        ([describe("CTA", **DERIVED), describe("CTA", **CORONAL), describe("CTA")], 2),
        ([describe("Schädel nativ"), describe("Schädel", **AGENT)], 1),
        ([describe("Angio", **THICKER), describe("Angio"), describe("Angio bone")], 1),
        ([describe("CTA", ImageType=["DERIVED", "PRIMARY", "AXIAL", "SUBTRACTION"]), describe("Head", **DERIVED)], 1),
        ([describe("Angio", **THICKER, **AGENT), describe("Angio")], 0),
        ([describe("Head"), describe("CTA HEAD W WO CONTRAST")], 1),
        ([describe("CTA head sub-mm")], 0),
        ([describe("CTA head (for MIP and VRT)")], 0),
        ([describe("CTA MIP source", **DERIVED)], 0),
        ([describe("CTA soft"), describe("CTA sharp")], None),
        ([describe("Head"), describe("CTA", **THICK)], None),
        ([describe("Head", **THICKER), describe("Head")], None),
        ([describe("CTA neck", z_positions_mm=Z_POSITIONS_MM - 200), describe("CTA head", **THICKER)], None),
        ([describe("CTA MIP"), describe("DSA")], None),
        ([describe("CTA MIP")], None),
    ],
)
def test_headers_decide_if_voxels_do_not_differ(tmp_path, options_of_series, expected_index):
    assert select_series_index(tmp_path, options_of_series) == expected_index


@pytest.mark.parametrize(
    ("options_of_series", "expected_index"),
    [
        ([describe("Head"), describe("CTA head pre-op", **ARTERIAL)], 1),
        ([describe("Head"), describe("Head", **ARTERIAL, **DERIVED)], 1),
        ([describe("Head"), describe("CTA head wo", **ARTERIAL)], 1),
        ([describe("CTA head", **AGENT), describe("Head", **ARTERIAL, **THICKER)], 1),
        ([describe("Angio", **AGENT), describe("Angio", **ARTERIAL, **THICKER, **AGENT)], 1),
        (
            [
                describe("CTA Ven", **DELAYED, PatientName="Ven"),
                describe("CTA", **ARTERIAL, **THICKER, PatientName="Ven"),
            ],
            1,
        ),
        ([describe("Head"), describe("CTV", **DELAYED)], None),
        ([describe("Head"), describe("Head", **ARTERIAL, **THICK)], None),
        ([describe("CTA", **DELAYED), describe("CTA", **ARTERIAL, **THICKER)], None),
        ([describe("Head"), describe("Head", **ARTERIAL, z_positions_mm=Z_POSITIONS_MM - 200)], None),
    ],
)
def test_enhancement_overrides_misleading_headers(tmp_path, options_of_series, expected_index):
    assert select_series_index(tmp_path, options_of_series) == expected_index


def test_enhanced_acquisition_of_mixed_series_is_selected(tmp_path):
    write_series(tmp_path, make_series(make_vessel_phantom(40), Z_POSITIONS_MM + 0.5, AcquisitionNumber=1))
    write_series(tmp_path, make_series(make_vessel_phantom(400), Z_POSITIONS_MM, AcquisitionNumber=2))
    scan = read_scan(tmp_path)
    assert scan.voxels.max((0, 1)).tolist() == [400] * len(Z_POSITIONS_MM)
    assert scan.diagnostics.series == "series 2, acquisition 2"


def test_bone_and_noise_are_not_vessels():
    hu = np.random.default_rng(0).normal(40, 40, (200, 200))
    hu[:, :20] = 1200
    hu[50:56, 24:30] = 400  # Thin bone, 2 mm from dense bone.
    hu[100:108, 100:108] = 400
    (peak_hu,) = find_vessel_peaks(hu, (0.5, 0.5))
    assert peak_hu == pytest.approx(400, abs=50)


def test_real_cta_is_selected_over_real_unenhanced_head(reference_data, tmp_path):
    for number, name in enumerate(("anatomy/heads/female.nii.gz", "cta/val/images/ct025.nii.gz"), 1):
        image = nib.load(reference_data / name)
        hu = np.asarray(image.dataobj)[..., ::2]
        spacing_mm = np.multiply(image.header.get_zooms(), (1, 1, 2))
        affine = np.diag([-spacing_mm[0], -spacing_mm[1], spacing_mm[2], 1])
        affine[2, 3] = -spacing_mm[2] * hu.shape[2]  # Aligns the vertices.
        write_series(tmp_path, make_series_from_image(nib.Nifti1Image(hu, affine), number=number))
    (study,) = group_studies(FileSet.from_paths([tmp_path]))
    assert study.cta.series.number == 2


def test_real_study_with_two_thick_series_is_ambiguous(reference_data):
    (study,) = group_studies(FileSet.from_paths([reference_data / "dicom" / "philips-study"]))
    assert study.cta is None
    assert [stack.series.number for stack in study.candidates] == [201, 301]
    assert sorted(study.skipped_series) == ["a localizer", "not CT images"]
