import json

import numpy as np
import pytest
from dataset_files import SAC, create_decathlon_files, create_files, get_case_names, write_phantom_dataset
from hypothesis import given
from hypothesis import strategies as st
from support import read_rows

from mglia_monai.bundles.loading import create_inference_parser
from mglia_monai.data.inputs import list_inference_cases
from mglia_monai.data.selection import list_ground_truth_cases, split_dataset
from mglia_monai.data.split import split_by_patient
from mglia_monai.utils.errors import InputError


def get_used_names(split):
    return get_case_names(split["train"] + split["validate"])


def test_test_scans_are_held_out_and_segmented_by_default(tmp_path):
    create_decathlon_files(tmp_path, "abc", "_0000")
    create_files(tmp_path, "imagesTs/t_0000.nii.gz", "labelsTs/t.nii.gz", "imagesTr/._a_0000.nii.gz")
    assert get_used_names(split_dataset(tmp_path)) == ["a", "b", "c"]
    assert get_case_names(list_inference_cases(tmp_path)) == ["t"]
    assert get_case_names(list_ground_truth_cases(tmp_path)) == ["t"]


def test_validation_subset_replaces_the_random_split(tmp_path):
    create_files(tmp_path, "a.nii", "b.nii", "l.nii", "m.nii")
    (tmp_path / "table.csv").write_text("image,label,subset\na.nii,l.nii,val\nb.nii,m.nii,train\n")
    split = split_dataset(tmp_path / "table.csv", val_fraction=0)
    assert (get_case_names(split["train"]), get_case_names(split["validate"])) == (["b"], ["a"])


def test_patient_in_training_and_in_a_test_subset_is_rejected(tmp_path):
    create_files(tmp_path, "a.nii", "b.nii", "l.nii", "m.nii")
    (tmp_path / "table.csv").write_text("image,label,subset,patient_id\na.nii,l.nii,train,P7\nb.nii,m.nii,test,p7\n")
    with pytest.raises(InputError, match="both training and held out: P7"):
        split_dataset(tmp_path / "table.csv")


def test_missing_files_are_named_and_their_exclusion_is_recorded(tmp_path):
    dataset = create_files(create_decathlon_files(tmp_path / "data", "ab"), "imagesTr/c.nii.gz", "labelsTr/d.nii.gz")
    with pytest.raises(InputError, match=r"d: no image\nc: no label\n.*--exclude c,d"):
        split_dataset(dataset)
    assert get_used_names(split_dataset(dataset, exclude="c, d", output_directory=tmp_path / "run")) == ["a", "b"]
    rows = read_rows(tmp_path / "run", "split.csv")
    assert [row["case"] for row in rows if row["role"] == "excluded"] == ["c", "d"]


@pytest.mark.parametrize("select_cases", [split_dataset, list_inference_cases, list_ground_truth_cases])
def test_misspelled_exclusion_is_rejected(tmp_path, select_cases):
    create_files(create_decathlon_files(tmp_path, "ab"), "imagesTs/t.nii.gz", "labelsTs/t.nii.gz")
    select_cases(tmp_path, exclude="a")
    with pytest.raises(InputError, match="cannot exclude z: there is no such case"):
        select_cases(tmp_path, exclude="a,z")


@pytest.mark.parametrize("select_cases", [split_dataset, list_ground_truth_cases])
def test_only_an_empty_label_may_serve_two_scans(tmp_path, select_cases):
    write_phantom_dataset(tmp_path, {"a": SAC, "b": np.zeros_like(SAC)})
    table = tmp_path / "table.csv"
    table.write_text("image,label\nimagesTr/a.nii,labelsTr/b.nii\nimagesTr/b.nii,labelsTr/b.nii\n")
    select_cases(table)
    table.write_text("image,label\nimagesTr/a.nii,labelsTr/a.nii\nimagesTr/b.nii,./labelsTr/a.nii\n")
    with pytest.raises(InputError, match="a, b: the same label file"):
        select_cases(table)


def test_dataset_without_an_aneurysm_class_is_no_ground_truth(tmp_path):
    write_phantom_dataset(tmp_path, {"a": SAC}, {"labels": {"background": 0, "artery": 1}})
    with pytest.raises(InputError, match=r"no class of .* is an aneurysm"):
        list_ground_truth_cases(tmp_path)


def test_split_does_not_replace_a_table_of_the_same_name(tmp_path):
    table = create_files(tmp_path, "a.nii", "l.nii") / "split.csv"
    table.write_text("image,label\na.nii,l.nii\n")
    with pytest.raises(InputError, match=r"split\.csv exists"):
        split_dataset(table, output_directory=tmp_path)
    assert table.read_text() == "image,label\na.nii,l.nii\n"


def test_split_without_patients_is_reported(tmp_path, caplog):
    split_dataset(create_decathlon_files(tmp_path, "abc"))
    assert "split is by scan" in caplog.text


@given(st.lists(st.integers(0, 10**4), min_size=60, max_size=100, unique=True), st.integers(40, 60))
def test_split_keeps_patients_together_and_is_stable_when_cases_are_added(patients, initial_count):
    cases = [{"case": f"{patient}-{visit}", "patient": str(patient)} for patient in patients for visit in range(2)]
    initial_training, initial_validation = split_by_patient(cases[: 2 * initial_count], 0.3)
    training, validation = split_by_patient(cases, 0.3)
    assert set(get_case_names(initial_training)) <= set(get_case_names(training))
    assert set(get_case_names(initial_validation)) <= set(get_case_names(validation))
    assert not {case["patient"] for case in training} & {case["patient"] for case in validation}
    assert 0.1 < len(validation) / len(cases) < 0.5


@pytest.mark.parametrize(("case_count", "fraction", "expected"), [(1, 0.2, 0), (2, 0.001, 1), (3, 0.999, 2), (5, 0, 0)])
def test_small_dataset_has_cases_in_both_sets(case_count, fraction, expected):
    assert len(split_by_patient([{"case": str(index)} for index in range(case_count)], fraction)[1]) == expected


def test_folds_hold_out_each_patient_once_and_exclude_them_from_validation(tmp_path):
    names = [f"p{patient}v{visit}" for patient in range(10) for visit in range(2)]
    dataset = create_decathlon_files(tmp_path / "data", names)
    (dataset / "patients.csv").write_text("case,patient\n" + "".join(f"{name},{name[:2]}\n" for name in names))
    held_out = [get_case_names(list_inference_cases(dataset, fold=index)) for index in range(5)]
    assert sorted(name for fold in held_out for name in fold) == names
    for index, fold in enumerate(held_out):
        split = split_dataset(dataset, fold=index, output_directory=tmp_path / "run")
        assert split["validate"] and get_used_names(split) == sorted(set(names) - set(fold))
        assert len(fold) == 4 and len({name[:2] for name in fold}) == 2
    assert [fold["val"] for fold in json.loads((tmp_path / "run/splits_final.json").read_text())] == held_out


def test_saved_folds_are_used(tmp_path):
    folds = [{"train": ["a", "b"], "val": ["c"]}, {"train": ["b", "c"], "val": ["a"]}]
    (create_decathlon_files(tmp_path, "abcd") / "splits_final.json").write_text(json.dumps(folds))
    assert get_used_names(split_dataset(tmp_path, fold=1, exclude="d")) == ["b", "c"]
    assert get_case_names(list_inference_cases(tmp_path, fold=1, exclude="d")) == ["a"]
    with pytest.raises(InputError, match="from 0 to 1; got 2"):
        split_dataset(tmp_path, fold=2, exclude="d")


@pytest.mark.parametrize(
    ("folds", "message"),
    [
        ([{"train": ["a"], "val": ["b"]}], "omits the training cases c"),
        ([{"train": ["a", "c"], "val": ["b", "z"]}], "not training cases of this dataset: z"),
        ([{"train": ["a", "b", "c"], "val": ["b"]}], "b under both"),
        ({"train": ["a", "b"], "val": ["c"]}, "must be a list"),
        ([{"train": "ab", "val": ["c"]}], "must be a list"),
    ],
)
def test_invalid_saved_folds_are_rejected(tmp_path, folds, message):
    (create_decathlon_files(tmp_path, "abc") / "splits_final.json").write_text(json.dumps(folds))
    with pytest.raises(InputError, match=message):
        split_dataset(tmp_path, fold=0)


@pytest.mark.parametrize("name", ["$__import__('os').mkdir('marker')", "@b", "%b"])
def test_subset_with_config_syntax_is_a_name(tmp_path, monkeypatch, name):
    monkeypatch.chdir(create_files(tmp_path, "a.nii", "b.nii"))
    (tmp_path / "table.csv").write_text(f'image,label,subset\na.nii,,"{name}"\nb.nii,,train\n')
    parser = create_inference_parser(None, dataset_dir="table.csv", subset=name)
    assert get_case_names(parser.get_parsed_content("dataset").data) == ["a"]
    assert not (tmp_path / "marker").exists()
