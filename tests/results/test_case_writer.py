import json
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from result_builders import SHAPE, make_mask, make_result, read_findings_json, save_phantom
from support import read_rows, read_voxels, run_mglia, save_nifti

from mglia_monai.results import case_result, case_writer


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    return make_result(save_phantom(tmp_path_factory.mktemp("phantom") / "a.nii"))


def test_markups_give_finding_center_in_lps(result, tmp_path):
    (markup,) = json.loads((result.save(tmp_path) / "findings.mrk.json").read_text())["markups"]
    (point,) = markup["controlPoints"]
    assert (markup["type"], markup["coordinateSystem"]) == ("Fiducial", "LPS")
    assert point["position"] == [-12, -12, 10]
    assert point["description"].endswith("score 0.80")


@pytest.mark.parametrize(
    ("function_name", "output_name"),
    [("_write_meshes", "meshes"), ("write_markups", "findings.mrk.json"), ("_write_dicom_objects", "dicom")],
)
def test_failing_optional_output_leaves_mask_report_and_warning(result, tmp_path, function_name, output_name):
    with (
        mock.patch.object(case_writer, function_name, side_effect=ValueError("invalid value 'Doe^Jane'")),
        mock.patch.object(case_writer, "is_dicom_source", return_value=function_name == "_write_dicom_objects"),
    ):
        directory = result.save(tmp_path, dicom=True)
    np.testing.assert_array_equal(read_voxels(directory / "a_seg.nii.gz"), make_mask())
    assert not (directory / output_name).exists()
    (warning,) = read_findings_json(directory)["warnings"]
    assert output_name in warning
    assert "Doe" not in warning
    assert "was not written" in (directory / "report.html").read_text()


def test_partly_written_optional_output_is_removed(result, tmp_path):
    surfaces = result.surfaces[0]
    with mock.patch.object(type(surfaces.sac), "write_stl", side_effect=[None, MemoryError()]):
        directory = replace(result, surfaces=[surfaces]).save(tmp_path)
    assert not (directory / "meshes").exists()
    assert (directory / "findings.mrk.json").is_file()


def test_meshes_are_limited_and_all_findings_are_measured(tmp_path, monkeypatch):
    monkeypatch.setattr(case_result, "MAX_MESH_COUNT", 1)
    mask_path = save_nifti(tmp_path / "mask.nii", make_mask() | make_mask(1.5, (18, 5, 5)))
    assert run_mglia("measure", save_phantom(tmp_path / "a.nii"), mask_path, "-o", tmp_path / "out") == 0
    assert sorted(path.name for path in (tmp_path / "out/a/meshes").iterdir()) == ["1_sac.stl", "1_with_vessel.stl"]
    rows = read_rows(tmp_path / "out")
    assert [float(row["volume_mm3"]) for row in rows] == [81, 19]
    assert "only the first 1 have meshes" in rows[0]["message"]


def test_mask_with_too_many_lesions_is_rejected(tmp_path, capsys):
    mask = np.zeros(SHAPE, np.uint8)
    mask[::2, ::2, ::2] = 1
    mask_path = save_nifti(tmp_path / "mask.nii", mask)
    assert run_mglia("measure", save_phantom(tmp_path / "a.nii"), mask_path, "-o", tmp_path / "out") == 1
    assert "1440 separate lesions, and the limit is 500" in capsys.readouterr().err
