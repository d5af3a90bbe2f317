import json

import pytest
from dataset_files import create_decathlon_files

from mglia_monai.data.layouts import list_cases
from mglia_monai.data.patients import has_patient_ids
from mglia_monai.utils.errors import InputError


def list_patients(directory, table):
    create_decathlon_files(directory, ["001", "002", "Scan_3"])
    (directory / "patients.csv").write_text(table, encoding="utf-8")
    return [case["patient"] for case in list_cases(directory)]


@pytest.mark.parametrize(
    "table",
    [
        "case,patient\n001,P4\n002,P4\nScan_3,P5\n",
        "Case ID;Patient_ID\n1;P4\n2;p4\nscan_3.nii.gz;P5\n",
        "case,patient\n001,P4\xa0\n002,\u200bP4\n002,P4\nScan_3,P5\n",
    ],
)
def test_spelling_variants_give_the_same_patients(tmp_path, table):
    assert list_patients(tmp_path, table) == ["P4", "P4", "P5"]


def test_inner_no_break_space_does_not_separate_patients(tmp_path):
    assert list_patients(tmp_path, "case,patient\n001,P 4\n002,P\xa04\nScan_3,P5\n") == ["P 4", "P 4", "P5"]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("001,P4\n001,P5", "gives the case 001 two patients, 'P4' and 'P5'"),
        ("a,P4\nb,P4", r"patients\.csv gives no case of this dataset a patient"),
        ("001,1.23E+11\n002,1.23E+11", "patient of 001, 002 is a rounded number"),
    ],
)
def test_unusable_patients_table_is_rejected(tmp_path, rows, message):
    with pytest.raises(InputError, match=message):
        list_patients(tmp_path, f"case,patient\n{rows}\n")


def test_placeholders_and_unmatched_rows_are_reported(tmp_path, caplog):
    assert list_patients(tmp_path, "case,patient\n001,unknown\n002,N/A\nScan_3,P5\n004,P6\n") == [None, None, "P5"]
    assert "patient of 001, 002 is a placeholder" in caplog.text
    assert "match no case: '004'" in caplog.text
    with pytest.raises(InputError, match="these have none: 001, 002"):
        has_patient_ids(list_cases(tmp_path))


def test_datalist_patient_may_be_null_a_number_or_an_alias(tmp_path):
    entries = [{"image": "a.nii", "patient": None}, {"image": "b.nii", "patient": 0}]
    entries.append({"image": "c.nii", "patient_id": "P1"})
    (tmp_path / "list.json").write_text(json.dumps({"training": entries}))
    assert [case["patient"] for case in list_cases(tmp_path / "list.json")] == [None, "0", "P1"]
