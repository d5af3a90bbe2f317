import shutil
import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest
from dicom_files import make_series_from_image, write_series
from result_builders import find_files_containing, read_findings_json, save_phantom
from support import CONFIGS, read_rows, read_voxels, run_mglia, save_nifti

from mglia_monai.data.sources import read_sources
from mglia_monai.io.reader import read_scan

CASE_NAME = "=Müller 1.2"


@pytest.fixture
def scans(tmp_path, scan_and_label):
    (tmp_path / "scans").mkdir()
    nib.save(scan_and_label[0], tmp_path / "scans" / f"{CASE_NAME}_0000.nii.gz")
    return tmp_path / "scans"


def test_three_interfaces_write_identical_files(tmp_path, scans, scan_and_label, segmenter):
    command = [sys.executable, "-m", "monai.bundle", "run", "inference", "--config_file", CONFIGS / "inference.json"]
    command += ["--dataset_dir", "scans", "--output_dir", "bundle", "--device", "cpu"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert run_mglia("segment", scans, "-o", tmp_path / "cli", "--save-probability", "--device", "cpu") == 0
    segmenter.segment(next(scans.iterdir())).save(tmp_path / "python")
    for name in (f"{CASE_NAME}_seg.nii.gz", "findings.json", "findings.mrk.json", "report.html", "meshes/1_sac.stl"):
        contents = {(tmp_path / interface / CASE_NAME / name).read_bytes() for interface in ("bundle", "cli", "python")}
        assert len(contents) == 1, name

    case_directory = tmp_path / "cli" / CASE_NAME
    content = read_findings_json(case_directory)
    mask = nib.load(case_directory / f"{CASE_NAME}_seg.nii.gz")
    assert mask.get_data_dtype() == np.uint8
    assert np.unique(mask.dataobj).tolist() == [0, 1]
    assert content["model"]["weights_sha256"][:12] in str(mask.header["descrip"])
    np.testing.assert_allclose(mask.affine, scan_and_label[0].affine, atol=1e-4)
    assert (read_voxels(case_directory / f"{CASE_NAME}_prob.nii.gz")[np.asarray(mask.dataobj) == 1] > 0.05).all()
    volume_mm3 = np.sum(mask.dataobj) * np.prod(mask.header.get_zooms())
    assert sum(finding["volume_mm3"] for finding in content["findings"]) == pytest.approx(volume_mm3, abs=0.1)
    rows = [(row["case"], float(row["score"]), float(row["threshold"])) for row in read_rows(tmp_path / "cli")]
    assert rows == [(f"'{CASE_NAME}", finding["score"], content["threshold"]) for finding in content["findings"]]


def test_failed_scans_do_not_stop_batch_and_their_paths_stay_out_of_results(tmp_path, caplog):
    scans = tmp_path / "Doe_Jane"
    expected_fingerprints = {}
    for seed, name in enumerate(("a", "c", "d")):
        expected_fingerprints[name] = read_scan(save_phantom(scans / f"{name}.nii", seed, False)).compute_fingerprint()
    (scans / "b.nii.gz").write_bytes(save_phantom(tmp_path / "complete.nii.gz").read_bytes()[:2000])
    (scans / "e.nhdr").write_text(
        "NRRD0004\ntype: short\ndimension: 3\nsizes: 4 4 4\nendian: little\nencoding: raw\ndata file: Doe_Jane.raw\n"
    )
    output = tmp_path / "out"
    with pytest.raises(SystemExit, match="2 of 5 scans failed: b, e"):
        run_mglia("segment", scans, "-o", output)

    fingerprints = {name: read_findings_json(output / name)["scan"]["fingerprint"] for name in "acd"}
    assert fingerprints == expected_fingerprints
    failures = {row["case"]: row["message"] for row in read_rows(output) if row["status"] == "failed"}
    assert failures.keys() == {"b", "e"}
    assert "truncated" in failures["b"]
    assert find_files_containing(output, "Doe") == []
    assert read_sources(output)["b"] == str(scans / "b.nii.gz")
    assert str(scans / "b.nii.gz") in caplog.text


def test_nifti_pair_and_dicom_archive_are_segmented_without_identifiers(tmp_path):
    voxels = read_voxels(save_phantom(tmp_path / "phantom.nii", is_enhanced=False))
    image = nib.Nifti1Pair(voxels, np.diag([-1, -1, 1, 1]))
    names = ("Li", "王小明", "Ivanova", "DoeJane")
    attributes = {"SpecificCharacterSet": "ISO_IR 192", "PatientName": "Иванова^Li"}
    datasets = make_series_from_image(image, SeriesDescription=f"CTA {' '.join(names)} x", **attributes)
    series = write_series(tmp_path / "series", datasets)
    shutil.make_archive(str(tmp_path / "scans/DoeJane"), "zip", series)
    nib.save(image, tmp_path / "scans/pair.img")

    output = tmp_path / "out"
    assert run_mglia("segment", tmp_path / "scans", "-o", output) == 0
    fingerprints = [read_findings_json(output / row["case"])["scan"]["fingerprint"] for row in read_rows(output)]
    assert fingerprints == [read_scan(image).compute_fingerprint()] * 2
    assert [find_files_containing(output, name) for name in (" Li ", *names[1:])] == [[]] * len(names)


@pytest.mark.skipif(sys.platform == "win32", reason="a closed pipe gives another error there")
def test_bundle_command_finishes_after_its_reader_closes_the_pipe(tmp_path):
    save_phantom(tmp_path / "a.nii", is_enhanced=False)
    command = [sys.executable, "-m", "monai.bundle", "run", "inference", "--config_file", CONFIGS / "inference.json"]
    command += ["--dataset_dir", "a.nii", "--output_dir", "out", "--device", "cpu"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        # MONAI logs up to this line before any code of the bundle can run.
        assert any("logging.conf" in line for line in process.stdout)
        process.stdout.close()
        assert "BrokenPipeError" not in process.stderr.read()
    assert process.returncode == 0
    assert [row["case"] for row in read_rows(tmp_path / "out")] == ["a"]


def test_forced_scan_has_warning(tmp_path):
    scan_path = save_nifti(tmp_path / "mr.nii", np.full((20, 20, 20), 7, np.int16))
    assert run_mglia("segment", scan_path, "-o", tmp_path / "out", "--force") == 0
    assert "Hounsfield" in read_rows(tmp_path / "out")[0]["message"]


def test_rerun_keeps_edited_mask_unless_overwrite(tmp_path, caplog):
    command = ["segment", save_phantom(tmp_path / "a.nii", is_enhanced=False), "-o", tmp_path / "out"]
    assert run_mglia(*command) == 0
    mask_path = tmp_path / "out/a/a_seg.nii.gz"
    original_mask = mask_path.read_bytes()
    edited_mask = save_nifti(mask_path, np.ones_like(read_voxels(mask_path))).read_bytes()
    notes_path = mask_path.with_name("notes.txt")
    notes_path.write_text("user's notes")

    assert run_mglia(*command, "--exhaustive") == 0
    assert mask_path.read_bytes() == edited_mask
    assert "a: skipped: its mask was edited" in caplog.text
    assert [row["mask"] for row in read_rows(tmp_path / "out")] == ["edited, not yet measured"]
    assert run_mglia(*command, "--overwrite") == 0
    assert mask_path.read_bytes() == original_mask
    assert notes_path.read_text() == "user's notes"


def test_config_syntax_in_paths_and_options_is_literal(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("$a #1", "@b"):
        save_phantom(tmp_path / "%in #1" / f"{name}.nii", is_enhanced=False)
    assert run_mglia("segment", "%in #1", "-o", "@out #2", "--exclude", "@b") == 0
    assert [row["case"] for row in read_rows(tmp_path / "@out #2")] == ["$a #1"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nowhere"], "does not exist"),
        (["--bundle", "."], "not a bundle"),
        (["--device", "abacus"], "abacus"),
        (["--exclude", "typo"], "typo"),
        (["--subset", "%b"], "scans"),
    ],
)
def test_invalid_argument_gives_one_line(tmp_path, scans, capsys, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    assert run_mglia("segment", scans, *arguments, "-o", "out") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ")
    assert cause in line
