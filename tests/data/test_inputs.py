import csv
import shutil
import zipfile
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from dicom_files import make_series, make_vessel_phantom, write_series
from result_builders import make_result, save_phantom
from support import read_rows

from mglia_monai.data.inputs import list_inference_cases
from mglia_monai.results.directory import ResultDirectory
from mglia_monai.utils.errors import InputError


def save_phantoms(directory, *relative_paths):
    for relative_path in relative_paths:
        save_phantom(directory / relative_path)


def list_relative_paths(directory, *inputs, **options):
    cases = list_inference_cases(inputs or directory, **options)
    return sorted(Path(case["image"]).relative_to(directory).as_posix() for case in cases)


def test_scans_in_subdirectories_are_listed_and_other_files_are_reported(tmp_path, caplog):
    scans = ["mask.nii", "p1/cta.nii.gz", "p2/2021/cta.nii", "segal/cta.nii"]
    labels = ["p1/cta_seg.nii.gz", "labelsTr/cta.nii"]
    save_phantoms(tmp_path, *scans, *labels, ".hidden/cta.nii")
    (tmp_path / "p1/scan.mnc").write_text("unsupported format")
    assert list_relative_paths(tmp_path) == scans
    assert all(str(tmp_path / name) in caplog.text for name in [*labels, "p1/scan.mnc"])
    assert list_relative_paths(tmp_path, tmp_path / "labelsTr") == ["labelsTr/cta.nii"]


def test_results_inside_input_directory_are_not_scans(tmp_path, caplog):
    save_phantoms(tmp_path, "a.nii", "out/b.nii")
    make_result(tmp_path / "a.nii", has_finding=False).save(tmp_path / "out", probability=True)
    save_phantom(tmp_path / "out/review/a.nii.gz")
    assert list_relative_paths(tmp_path, output_dir=tmp_path / "out") == ["a.nii", "out/b.nii"]
    assert caplog.text == ""
    assert list_relative_paths(tmp_path) == ["a.nii", "out/b.nii"]
    assert "belong to a result directory" in caplog.text


@pytest.mark.parametrize("names", [["."], ["a.img"], ["a.hdr", "a.img"]])
def test_nifti_pair_is_one_case(tmp_path, caplog, names):
    nib.save(nib.Nifti1Pair(np.full((4, 4, 4), -1000, np.int16), np.eye(4)), tmp_path / "a.img")
    assert list_inference_cases([tmp_path / name for name in names]) == [
        {"case": "a", "image": str(tmp_path / "a.hdr")}
    ]
    assert caplog.text == ""


def test_archive_gives_its_dicom_and_reports_its_images(tmp_path, caplog):
    write_series(tmp_path / "export/series", make_series(make_vessel_phantom(300)))
    save_phantom(tmp_path / "export/extra.nii")
    archive = Path(shutil.make_archive(str(tmp_path / "export"), "zip", tmp_path / "export"))
    assert zipfile.is_zipfile(archive)
    (case,) = list_inference_cases(archive)
    assert case["source"] == str(archive)
    assert "extra.nii" in caplog.text
    assert "extract" in caplog.text


def test_dataset_with_top_level_scan_gives_both(tmp_path):
    save_phantoms(tmp_path, "imagesTs/a.nii", "imagesTr/b.nii", "labelsTr/b.nii", "example.nii")
    assert list_relative_paths(tmp_path) == ["example.nii", "imagesTs/a.nii"]


def test_label_studies_directory_gives_unlabeled_scans_too(tmp_path):
    save_phantoms(tmp_path, "a.nii", "b.nii", "labels/final/a.nii")
    assert list_relative_paths(tmp_path) == ["a.nii", "b.nii"]


def test_input_directory_without_scan_is_reported(tmp_path, caplog):
    save_phantom(tmp_path / "first/a.nii")
    (tmp_path / "second").mkdir()
    assert list_relative_paths(tmp_path, tmp_path / "first", tmp_path / "second") == ["first/a.nii"]
    assert caplog.messages == [f"No scan was selected from {tmp_path / 'second'}."]
    with pytest.raises(InputError, match="no scan"):
        list_inference_cases(tmp_path / "second")


def test_misspelled_exclusion_is_rejected(tmp_path):
    save_phantoms(tmp_path, "a.nii", "b.nii")
    assert list_relative_paths(tmp_path, exclude="b") == ["a.nii"]
    with pytest.raises(InputError, match="cannot exclude bb"):
        list_inference_cases(tmp_path, exclude="bb")


def test_choice_table_resaved_elsewhere_selects_marked_series(tmp_path):
    for number in (2, 3):
        write_series(tmp_path / f"export/{number}", make_series(make_vessel_phantom(300), number=number))
    output = tmp_path / "out"
    ResultDirectory(output).reserve_case_names(list_inference_cases(tmp_path / "export"))
    rows = read_rows(output, "unclear.csv")
    with (tmp_path / "choices.csv").open("w", newline="") as file:
        writer = csv.writer(file, delimiter=";", quoting=csv.QUOTE_ALL)
        writer.writerow(["Case", "Study", "Use"])
        writer.writerows([row["case"], row["study"], " X " if row["series"] == "3" else ""] for row in rows)

    (case,) = list_inference_cases(tmp_path / "choices.csv", output_dir=output)
    assert case["source"] == str(tmp_path / "export/3")
    with pytest.raises(InputError, match="pass the DICOM export"):
        list_inference_cases(tmp_path / "choices.csv", output_dir=tmp_path / "other")


def test_broken_link_is_a_case_that_can_fail_under_its_name(tmp_path):
    (tmp_path / "a.nii.gz").symlink_to(tmp_path / "missing.nii.gz")
    assert list_inference_cases(tmp_path) == [{"case": "a", "image": str(tmp_path / "a.nii.gz")}]
