import json

import pytest
from dataset_files import create_decathlon_files, create_files, get_case_names
from hypothesis import given
from hypothesis import strategies as st

from mglia_monai.data.layouts import list_cases, list_labels
from mglia_monai.utils.errors import InputError

JSON_VALUES = st.recursive(
    st.none() | st.integers(-1, 3) | st.sampled_from(["", "a.nii", "aneurysm", "background", "1"]),
    lambda values: (
        st.lists(values, max_size=2)
        | st.dictionaries(st.sampled_from(["image", "label", "patient", "weight", "1", "aneurysm"]), values, max_size=3)
    ),
    max_leaves=6,
)


def list_table(directory, content):
    path = directory / ("table.csv" if isinstance(content, str) else "table.json")
    path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8", newline="")
    return list_cases(path)


def list_described_dataset(directory, description, **options):
    (create_decathlon_files(directory, "ab") / "dataset.json").write_text(json.dumps(description))
    return list_cases(directory, **options)


def make_entries(*names):
    return [{"image": f"i/{name}.nii", "label": f"l/{name}.nii"} for name in names]


@pytest.mark.parametrize(
    "content",
    [
        "image,label,subset\ni/a.nii,l/a.nii,train\ni/b.nii,l/b.nii,val\ni/c.nii,l/c.nii,test\n",
        "\ufeffCases;;\r\nImage;Label;SUBSET\r\ni\\a.nii;l/a.nii;Train\r\n;;\r\ni/b.nii;l/b.nii;val\r\ni/c.nii;l/c.nii;test",
        "image,label,Split\ni/a.nii,l/a.nii,train.\ni/b.nii,l/b.nii,Validation set\ni/c.nii,l/c.nii,TEST\n",
        "subset,id,hospital,cta_img_file,aneurysm_seg_file\n"
        "train,1,h,i/a.nii,l/a.nii\neval,2,h,i/b.nii,l/b.nii\ntest,3,h,i/c.nii,l/c.nii\n",
        {"training": make_entries("a"), "validation": make_entries("b"), "test": make_entries("c")},
        {"testing": make_entries("c"), "val": make_entries("b"), "train": [{"image": ["i/a.nii"], "label": "l/a.nii"}]},
    ],
)
def test_table_variants_give_the_same_cases(tmp_path, content):
    expected = [
        (name, str(tmp_path / "i" / f"{name}.nii"), str(tmp_path / "l" / f"{name}.nii"), subset)
        for name, subset in zip("abc", ("train", "validation", "test"), strict=True)
    ]
    cases = list_table(tmp_path, content)
    assert [(case["case"], case["image"], case["label"], case["subset"]) for case in cases] == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("image,label,subset\na.nii,l.nii,trian\n", "entry 1: the subset 'trian' resembles 'train'"),
        ("image,label,subset\na.nii,l.nii,train_extra\n", "'train_extra' resembles 'train'"),
        ("image,label,subset\na.nii,l.nii,#N/A\n", "is a placeholder"),
        ("image,label,subset\na.nii,l.nii,\n", "no subset for entry 1"),
        ("image,label,weight\na.nii,l.nii,0\nb.nii,m.nii,x\n", r"entry 1: `weight`.*\n.*entry 2: `weight`"),
        ("image,label\na.nii,l.nii\nx/A.nii,m.nii\n", "more than one case named A, a"),
        ("image,label,id\nx/a.nii,l.nii,../1\ny/a.nii,m.nii,2\n", r"not valid directory names: \.\./1"),
        ({"training": [{"image": ["a.nii", "b.nii"]}]}, "`image` must be a single value"),
        ({"training": [{"label": "l.nii"}]}, "no image for entry 1"),
        ({"training": make_entries("a"), "simulated": "maybe"}, "`simulated` must be one of"),
        ([], "must contain a JSON object"),
    ],
)
def test_invalid_table_is_rejected_with_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        list_table(tmp_path, content)


@given(st.dictionaries(st.sampled_from(["training", "test", "labels", "simulated"]), JSON_VALUES))
def test_arbitrary_datalist_gives_cases_or_names_the_file(tmp_path_factory, content):
    try:
        cases = list_table(tmp_path_factory.getbasetemp(), content)
    except InputError as error:
        assert "table.json" in str(error)
    else:
        assert len(cases) == len(content.get("training") or []) + len(content.get("test") or [])


@pytest.mark.parametrize("column", ["site", "Institution ID", "hospital"])
def test_site_column_gives_the_site(tmp_path, column):
    assert list_table(tmp_path, f"image,label,{column}\na.nii,l.nii,Zurich\n")[0]["site"] == "Zurich"


def test_unused_columns_are_reported(tmp_path, caplog):
    list_table(tmp_path, "image,label,cohort,empty\na.nii,l.nii,test,\n")
    assert "columns are not used: 'cohort'." in caplog.text


def test_entry_attributes_override_the_description(tmp_path):
    entry = {"image": "imagesTr/a.nii.gz", "weight": 2.5, "simulated": "inserted", "vessel_labels": "partial"}
    description = {"simulated": True, "vessel_labels": "complete", "training": [entry, "imagesTr/b.nii.gz"]}
    for cases in (list_described_dataset(tmp_path, description), list_cases(tmp_path / "dataset.json")):
        attributes = [(case.get("weight"), case["simulated"], case["has_complete_vessels"]) for case in cases]
        assert attributes == [(2.5, "inserted", False), (None, True, True)]


def test_directory_does_not_train_on_a_case_that_its_description_holds_out(tmp_path):
    with pytest.raises(InputError, match="lists b under test"):
        list_described_dataset(tmp_path, {"test": ["imagesTr/b.nii.gz"]})


@pytest.mark.parametrize(
    ("labels", "aneurysm_values", "class_values"),
    [
        ({"0": "background", "1": "aneurysm"}, None, {1: 1}),
        (["background", "artery", "Aneurysm"], [2], {1: 2, 2: 1}),
        ({"background": 0, "aneurysm": [1, 2], "bleb": 2}, [2, 1], {1: 1, 2: 1}),
        ({"vessel tree": [1, 2, 3], "artery": [1, 2], "aneurysm": 2, "vein": 3}, [2], {1: 2, 2: 1, 3: 3}),
        ({"background": 0, "aneurysm": 1, "ignore": 2}, [1], {1: 1, 2: 4}),
        ({"background": 0, "artery": 1}, [], {1: 2}),
    ],
)
def test_description_determines_the_classes(tmp_path, labels, aneurysm_values, class_values):
    case = list_described_dataset(tmp_path, {"labels": labels})[0]
    assert (case["label_values"], case["class_values"]) == (aneurysm_values, class_values)


@pytest.mark.parametrize("labels", [["aneurysm"], {"aneurysm": "one"}, {"aneurysm": 0}, {"aneurysm": 1, "AComA": 2}])
def test_invalid_classes_are_rejected_unless_no_label_is_read(tmp_path, labels):
    with pytest.raises(InputError, match=r"dataset\.json.*label"):
        list_described_dataset(tmp_path, {"labels": labels})
    assert get_case_names(list_cases(tmp_path, label_values=())) == ["a", "b"]


def test_case_name_may_end_in_the_channel_suffix(tmp_path):
    create_decathlon_files(tmp_path, ["case_0000", "case_0001"], "_0000")
    for cases in (list_cases(tmp_path), list_labels(tmp_path / "labelsTr")):
        assert get_case_names(cases) == ["case_0000", "case_0001"]
        assert all(case["image"] and case["label"] for case in cases)


def test_second_channel_is_reported_as_a_channel(tmp_path):
    create_files(create_decathlon_files(tmp_path, "a", "_0000"), "imagesTr/a_0001.nii.gz")
    first, second = list_cases(tmp_path)
    assert "problem" not in first and "channel 1 of the case a" in second["problem"]


def test_monai_label_layout_lists_final_labels_and_reports_the_other_scans(tmp_path, caplog):
    create_files(tmp_path, "a.nii.gz", "b.nrrd", "c.nii.gz", "labels/final/a.nii.gz", "labels/final/b.seg.nrrd")
    create_files(tmp_path, "labels/original/c.nii.gz")
    assert get_case_names(list_cases(tmp_path)) == ["a", "b"]
    assert "no final label: c." in caplog.text


def test_unsupported_and_nested_files_in_an_image_directory_are_reported(tmp_path, caplog):
    skipped_names = ("imagesTr/site/b.nii.gz", "imagesTs/c.mnc")
    create_files(create_decathlon_files(tmp_path, "a"), *skipped_names)
    assert get_case_names(list_cases(tmp_path)) == ["a"]
    assert all(str(tmp_path / name) in caplog.text for name in skipped_names)


def test_large_ia_layout_reports_scans_outside_its_tables(tmp_path, caplog):
    create_files(tmp_path, "cta/1.nii.gz", "cta/2.nii.gz", "annotations/1.nii.gz")
    (tmp_path / "internal_instances.csv").write_text("subset,instance_id\neval,1\n")
    (case,) = list_cases(tmp_path)
    assert (case["subset"], case["label"]) == ("validation", str(tmp_path / "annotations/1.nii.gz"))
    assert "in no instance table: 2." in caplog.text


@pytest.mark.parametrize(("name", "message"), [("missing", "does not exist"), (".", "has no imagesTr")])
def test_directory_without_a_dataset_is_rejected(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        list_cases(tmp_path / name)
