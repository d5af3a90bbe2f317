"""A PACS export becomes cases, ambiguous studies are resolved in a table, and results identify no patient."""

import json
import logging
import re

import nibabel as nib
import numpy as np
import pytest
from dicom_files import IDENTIFIERS, make_series, make_series_from_image, write_series
from hypothesis import given
from hypothesis import strategies as st
from pydicom import uid
from support import CONFIGS, read_rows, read_voxels, run_bundle, run_mglia

from mglia_monai.data import split_dataset
from mglia_monai.data.dicom.cases import is_choice_table, list_study_cases, read_choices, write_choices
from mglia_monai.data.sources import read_sources
from mglia_monai.io.dicom.stacks import FileSet
from mglia_monai.utils.errors import InputError


@pytest.fixture
def export(tmp_path, scan_and_label):
    """One study with a clear CTA among other series, one with two CTAs, and three with truncated files."""
    root = tmp_path / "export" / "Quimby Zelda MRN7731902"
    cta = make_series_from_image(scan_and_label[0], number=4, SeriesDescription="CTA Thistlewood 0.6")
    write_series(root / "A/1", cta, uid.JPEGLosslessSV1)
    write_series(root / "A/1", make_series(number=5, SeriesDescription="CTA MIP Thistlewood"))
    for attributes in (
        {"number": 1, "ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]},
        {"number": 9, "SOPClassUID": uid.SecondaryCaptureImageStorage},
        {"number": 8, "SOPClassUID": uid.XRayRadiationDoseSRStorage, "Modality": "SR"},
    ):
        write_series(root / "A/2", make_series(z_positions_mm=[0], **attributes))
    (root / "viewer.exe").write_bytes(bytes(300))
    for number in (2, 3):
        hu = np.random.default_rng(number).integers(20, 60, (36, 32, 36))
        hu[..., :8] = -1000
        write_series(root / "B", make_series(hu, study=2, number=number, SeriesDescription="CTA Thistlewood"))
    path = write_series(root / "C", make_series(study=3)) / "I5"
    path.write_bytes(path.read_bytes()[:-100])
    (root / "D").mkdir()
    (root / "D/I0").write_bytes(path.read_bytes()[:400])
    path = write_series(root / "E", make_series(study=4, z_positions_mm=range(6))) / "I5"
    path.write_bytes(path.read_bytes()[:400])
    return root.parent


def list_failures(output_directory):
    return sorted(row["message"] for row in read_rows(output_directory) if row["status"] == "failed")


def test_export_gives_results_without_identifiers(export, tmp_path, scan_and_label, segmenter, caplog, capfd):
    caplog.set_level(logging.INFO)
    output = tmp_path / "output"
    with pytest.raises(SystemExit, match="4 of 5"):
        run_mglia("segment", export, "-o", output)
    (case,) = {row["case"] for row in read_rows(output) if row["status"] != "failed"}
    assert re.fullmatch("[a-f][0-9a-f]{11}", case)
    assert f"Selected series 4 ({case})" in caplog.text
    assert "series 1 is a localizer" in caplog.text
    assert read_sources(output)[case].endswith("MRN7731902/A/1")
    mask = nib.load(output / case / f"{case}_seg.nii.gz")
    expected_mask = segmenter.segment(scan_and_label[0]).mask
    np.testing.assert_array_equal(mask.dataobj, expected_mask.dataobj)
    np.testing.assert_allclose(mask.affine, expected_mask.affine, atol=1e-3)
    truncation_failures = [message for message in list_failures(output) if "truncated" in message]
    assert len(truncation_failures) == 3

    # The user marks a series in a spreadsheet, which saves a copy in its own dialect.
    first, second = read_rows(output, "unclear.csv")
    assert (second["series"], second["description"]) == ("3", "arterial")
    lines = [map(str.upper, first), first.values(), (second | {"use": "x"}).values()]
    table = tmp_path / "choices.csv"
    table.write_text("Choices\r\n\r\n" + "".join(";".join(line) + "\r\n" for line in lines), "utf-8-sig")
    run_bundle("inference", str(CONFIGS / "inference.json"), dataset_dir=str(table), output_dir=str(output))
    case = second["case"]
    assert json.loads((output / case / "findings.json").read_text())["scan"]["series"] == "series 3"
    assert read_voxels(output / case / f"{case}_seg.nii.gz").shape == (36, 32, 36)
    assert list_failures(output) == truncation_failures

    written = "".join(path.read_text("latin-1") for path in output.rglob("*") if path.is_file())
    # The terminal names the skipped non-DICOM file by its path, and must hold no other identifier.
    skipped_path = str(next(export.glob("*/viewer.exe")))
    assert skipped_path in caplog.text
    printed = "".join((caplog.text, *capfd.readouterr())).replace(skipped_path, "")
    identifiers = ("Thistlewood", "Quimby", "Zelda", *IDENTIFIERS.values())
    assert [text for text in identifiers if text in written + printed] == []


def test_unreviewed_automatic_segmentation_is_not_label(tmp_path, scan_and_label):
    write_series(tmp_path / "series", make_series_from_image(scan_and_label[0]))
    assert run_mglia("segment", tmp_path / "series", "-o", tmp_path / "output", "--dicom") == 0
    assert list(tmp_path.glob("output/*/dicom/segmentation.dcm"))
    with pytest.raises(InputError, match="DICOM Segmentation"):
        split_dataset(tmp_path)


def test_series_described_as_projection_runs_only_if_marked(tmp_path):
    file_set = FileSet.from_paths([write_series(tmp_path / "series", make_series(SeriesDescription="CTA MIP"))])
    table = tmp_path / "unclear.csv"
    write_choices(table, list_study_cases(file_set))
    assert read_choices(table)[1] == set()
    table.write_bytes(table.read_bytes().replace(b"\nno,", b"\nx,"))
    (case,) = list_study_cases(file_set, read_choices(table)[1])
    assert len(case["image"]) == 36


@given(
    columns=st.permutations(["use", "study", "case", "notes"]),
    delimiter=st.sampled_from(",;\t"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    marks=st.sampled_from([("x", ""), (" X ", "-"), ("TRUE", "FALSE"), ("WAHR", "FALSCH"), ("1", "0")]),
    change_case=st.sampled_from([str.lower, str.upper]),
)
def test_choices_survive_spreadsheet_dialects(tmp_path_factory, columns, delimiter, encoding, marks, change_case):
    rows = [
        dict(zip(columns, columns, strict=True)),
        {"use": marks[0], "study": "study-a", "case": "a1", "notes": "Schädel"},
        {"use": marks[1], "study": "study-a", "case": "a2", "notes": ""},
        {"use": "", "study": "study-b", "case": "b1", "notes": ""},
    ]
    table = tmp_path_factory.mktemp("table") / "unclear.csv"
    lines = [delimiter.join(change_case(row[column]) for column in columns) for row in rows]
    table.write_text("\r\n".join(lines), encoding)
    assert read_choices(table) == ({"a1", "a2", "b1"}, {"a1", "b1"})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("use,study,case\nmaybe,s,a1\n", "'maybe' under `use` for a1"),
        ("use,study,case\nx,s,\n", "row 1 .* has no `case`"),
        ("study,case\ns,a1\n", "no header with the columns use"),
        ("use,study,case,notes\nx,s,a1,Schädel\n", "not UTF-8"),
    ],
)
def test_invalid_choice_table_names_cause(tmp_path, text, cause):
    table = tmp_path / "unclear.csv"
    table.write_text(text, "cp1252")
    assert is_choice_table(table)
    with pytest.raises(InputError, match=cause):
        read_choices(table)
