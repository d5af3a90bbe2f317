import logging
import shutil

import nibabel as nib
import nrrd
import numpy as np
import pytest
from dataset_files import ARTERY, PHANTOM_HU, SAC, get_case_names, write_phantom_dataset
from dicom_files import make_series_from_image, write_segmentation, write_series
from support import ORIENTATIONS, read_rows, read_voxels, run_mglia, run_training, save_nifti

from mglia_monai.data.cache import ScanCache
from mglia_monai.data.label_rounds import split_label_cases
from mglia_monai.data.layouts import get_dataset_directory, list_cases
from mglia_monai.data.selection import split_dataset
from mglia_monai.data.validation import check_dataset, validate_split
from mglia_monai.utils.errors import InputError

EMPTY = np.zeros_like(SAC)
VESSEL_CLASSES = {"labels": {"background": 0, "aneurysm": 1, "artery": 2}}


def add_duplicate_test_scan(dataset):
    """Copy the training scan `a` to the test subset, under another name, format and orientation."""
    (dataset / "imagesTs").mkdir()
    image = nib.load(dataset / "imagesTr/a.nii").as_reoriented(ORIENTATIONS[21])
    nib.save(image, dataset / "imagesTs/duplicate.nii.gz")


def validate_for_training(dataset, **options):
    validate_split(
        split_dataset(dataset, val_fraction=0, **options), ScanCache(get_dataset_directory(dataset) / "cache")
    )


def test_valid_dataset_is_summarized(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    write_phantom_dataset(tmp_path, {"a": SAC, "b": EMPTY, "c": SAC * 255})
    assert run_mglia("check", tmp_path) == 0
    for expected in ("3 train", "Finest spacing: 1 to 1 mm", "Lesions: 2 in 2 of 3 scans", "2 medium"):
        assert expected in caplog.text


def test_check_names_every_error_and_writes_no_path(tmp_path, capsys):
    dataset = write_phantom_dataset(
        tmp_path / "Quimby", {"a": SAC, "b": SAC, "c": SAC, "d": SAC + 2 * ARTERY, "e": SAC}
    )
    add_duplicate_test_scan(dataset)
    (dataset / "labelsTr/b.nii").unlink()
    save_nifti(dataset / "labelsTr/c.nii", SAC.astype(np.uint8), np.diag([2, 1, 1, 1]))
    (dataset / "imagesTr/e.nii").write_bytes(b"truncated")
    assert run_mglia("check", dataset, "-o", tmp_path / "output") == 1
    expected = ["5 errors", "b: no label", "c: the grids differ", "values 1, 2", "e: cannot read", "duplicate (test)"]
    lines = capsys.readouterr().err.splitlines()[-6:]
    assert all(text in line for text, line in zip(expected, lines, strict=True))
    rows = read_rows(tmp_path / "output", "cases.csv")
    assert [row["case"] for row in rows if row["problem"]] == ["b", "c", "d", "e"]
    assert "Quimby" not in str(rows)


@pytest.mark.parametrize("validate", [check_dataset, validate_for_training])
@pytest.mark.parametrize(
    ("labels", "description", "label_values", "message"),
    [
        ((SAC, SAC), None, [1, 2], "selects 2, which occurs in no label"),
        ((SAC, 2 * SAC), None, None, r"different values.*1 \(in a\), 2 \(in b\)"),
        ((SAC, 3 * SAC), VESSEL_CLASSES, None, r"b: .*values 3, which dataset\.json does not declare"),
        ((SAC, 2 * SAC), {"labels": {"aneurysm": 1}}, None, r"b: .*values 2, which dataset\.json does not declare"),
        ((EMPTY, EMPTY), None, None, "no training label has an aneurysm"),
        ((SAC, SAC[:, :, ::-1]), None, None, r"b: its labeled aneurysms lie off the enhanced vessels \(median 41 HU"),
        ((SAC, 2 * np.roll(ARTERY, 4, 2)), VESSEL_CLASSES, None, "b: its labeled arteries lie off"),
    ],
)
def test_incorrect_labels_are_rejected(tmp_path, validate, labels, description, label_values, message):
    write_phantom_dataset(tmp_path, dict(zip("ab", labels, strict=True)), description)
    with pytest.raises(InputError, match=message):
        validate(tmp_path, label_values=label_values)


@pytest.mark.parametrize("validate", [check_dataset, validate_for_training])
def test_validation_set_without_an_aneurysm_is_rejected(tmp_path, validate):
    table = write_phantom_dataset(tmp_path, {"a": SAC, "b": EMPTY}) / "table.csv"
    table.write_text("image,label,subset\nimagesTr/a.nii,labelsTr/a.nii,train\nimagesTr/b.nii,labelsTr/b.nii,val\n")
    with pytest.raises(InputError, match=r"no validation label \(b\) has an aneurysm"):
        validate(table)


def test_segment_name_must_match_the_declared_class(tmp_path):
    write_phantom_dataset(tmp_path, {"a": SAC}, VESSEL_CLASSES)
    (tmp_path / "labelsTr/a.nii").unlink()
    header = {"space": "right-anterior-superior", "space directions": np.eye(3), "space origin": np.zeros(3)}
    header |= {"Segment0_Name": "aneurysm", "Segment0_Layer": 0, "Segment0_LabelValue": 2}
    nrrd.write(str(tmp_path / "labelsTr/a.seg.nrrd"), SAC * np.uint8(2), header)
    with pytest.raises(InputError, match=r"segment 2 \(aneurysm\) does not match"):
        check_dataset(tmp_path)


def test_force_accepts_an_unenhanced_aneurysm_with_a_warning(tmp_path, caplog):
    check_dataset(write_phantom_dataset(tmp_path, {"a": SAC[:, :, ::-1]}), force=True)
    assert "does not have the attenuation of an enhanced lumen" in caplog.text


def test_check_replaces_only_its_own_output(tmp_path):
    dataset = write_phantom_dataset(tmp_path / "dataset", {"a": SAC})
    for _ in range(2):
        check_dataset(dataset, tmp_path / "output")
    table = dataset / "cases.csv"
    table.write_text("image,label\nimagesTr/a.nii,labelsTr/a.nii\n")
    with pytest.raises(InputError, match=r"cases\.csv exists"):
        check_dataset(table, dataset)
    assert table.read_text().startswith("image,label")

    (tmp_path / "results/a").mkdir(parents=True)
    (tmp_path / "results/a/findings.json").write_text("{}")
    with pytest.raises(InputError, match="contains segmentation results"):
        check_dataset(dataset, tmp_path / "results")
    assert [path.name for path in (tmp_path / "results").iterdir()] == ["a"]


def test_training_rejects_a_duplicate_of_a_test_scan_before_its_first_step(tmp_path):
    dataset = write_phantom_dataset(tmp_path / "dataset", {"a": SAC, "b": SAC})
    add_duplicate_test_scan(dataset)
    with pytest.raises(InputError, match=r"a .* and duplicate \(held out\) are the same scan"):
        run_training(dataset, tmp_path / "run")
    assert not (tmp_path / "run/checkpoint.pt").exists()


@pytest.mark.parametrize(("last_label", "expected_validation"), [(SAC, ["e"]), (EMPTY, [])])
def test_label_round_validates_on_no_training_patient_or_scan(tmp_path, last_label, expected_validation):
    labels = dict.fromkeys("abcd", SAC) | {"e": last_label}
    studies = write_phantom_dataset(tmp_path / "studies", labels, directories=(".", "labels/final"))
    cases = [{"image": case["image"], "label": case["label"]} for case in list_cases(studies)]
    save_nifti(studies / "c.nii", PHANTOM_HU)
    (studies / "patients.csv").write_text("case,patient\na,P1\nb,P1\nc,P2\nd,P2\ne,P3\n")
    split = split_label_cases(cases[:1], cases[1:], ScanCache(tmp_path))
    assert get_case_names(split["validate"]) == expected_validation
    assert get_case_names(split["train"] + split["validate"]) == list("abcde")


@pytest.mark.parametrize("layout", ["file_set", "imagesTr", "table"])
def test_dicom_dataset_equals_its_nifti_and_keeps_follow_ups_together(tmp_path, layout):
    lps_affine = np.diag([-1.0, -1, 1, 1])
    nifti_cases = list_cases(write_phantom_dataset(tmp_path / "nifti", dict.fromkeys("abcd", SAC), affine=lps_affine))
    root = tmp_path / "dicom"
    rows = ["image,label"]
    for study, case in enumerate(nifti_cases):
        image = nib.load(case["image"])
        options = {"study": study, "PatientID": f"MRN77{study // 2}"}
        datasets = make_series_from_image(image, **options)
        directory = write_series(root / ("imagesTr" if layout == "imagesTr" else "pacs") / f"Quimby {study}", datasets)
        if layout == "imagesTr":
            (root / "labelsTr").mkdir(exist_ok=True)
            shutil.copy(case["label"], root / "labelsTr" / f"{directory.name}.nii")
        else:  # Only the Segmentation distinguishes the labeled series from a second one of the study.
            write_series(directory, make_series_from_image(image, number=3, **options))
            label = write_segmentation(root / "seg" / str(study), datasets, {"aneurysm": read_voxels(case["label"]).T})
            rows.append(f"{directory},{label}")
    (root / "table.csv").write_text("\n".join(rows))
    split = split_dataset(root / "table.csv" if layout == "table" else root, 0.5, output_directory=tmp_path / "run")
    assert [len({case["patient"] for case in split[key]}) for key in ("train", "validate")] == [1, 1]
    text = (tmp_path / "run/split.csv").read_text()
    assert "Quimby" not in text and "MRN" not in text

    def load_labels(cases):
        entries = ScanCache(tmp_path / "cache").load_entries(cases)
        return {entry.statistics.fingerprint: entry.open().rasterize_lesions().voxels for entry in entries}

    np.testing.assert_equal(load_labels(split["train"] + split["validate"]), load_labels(nifti_cases))


@pytest.mark.parametrize("layout", ["imagesTr", "table"])
def test_nifti_pairs_and_dicom_archives_are_cases_of_a_dataset(tmp_path, layout):
    lps_affine = np.diag([-1.0, -1, 1, 1])
    images = tmp_path / "dataset/imagesTr"
    labels = tmp_path / "dataset/labelsTr"
    save_nifti(labels / "archive.nii", SAC.astype(np.uint8), lps_affine)
    nib.save(nib.Nifti1Pair(SAC.astype(np.uint8), lps_affine), labels / "pair.img")
    series = write_series(tmp_path / "series", make_series_from_image(nib.Nifti1Image(PHANTOM_HU, lps_affine)))
    shutil.make_archive(str(images / "archive"), "zip", series)
    nib.save(nib.Nifti1Pair(PHANTOM_HU + np.int16(1), lps_affine), images / "pair.img")
    table = tmp_path / "table.csv"
    table.write_text(f"image,label\n{images}/archive.zip,{labels}/archive.nii\n{images}/pair.img,{labels}/pair.img\n")

    split = split_dataset(table if layout == "table" else images.parent, val_fraction=0)
    scans = [entry.open() for entry in ScanCache(tmp_path / "cache").load_entries(split["train"])]
    lumen_hu = [scan.image.voxels[scan.rasterize_lesions().voxels > 0].tolist() for scan in scans]
    assert sorted(lumen_hu) == [[400] * SAC.sum(), [401] * SAC.sum()]
