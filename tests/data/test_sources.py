import csv
import io
import shutil
import sys

import pytest
from dataset_files import create_decathlon_files
from hypothesis import given
from hypothesis import strategies as st
from result_builders import find_files_containing, make_mask, make_result, save_phantom
from support import read_rows, run_mglia, save_nifti

from mglia_monai.data.scan_finder import create_scan_finder
from mglia_monai.data.selection import split_dataset
from mglia_monai.data.sources import find_source_table, read_sources, write_sources
from mglia_monai.utils.errors import InputError


@pytest.fixture
def scan_path(tmp_path):
    return save_phantom(tmp_path / "Doe_Jane/007.nii")


@pytest.fixture
def output(scan_path, tmp_path):
    return make_result(scan_path, has_finding=False).save(tmp_path / "out").parent


def test_table_is_owner_only_and_outside_the_output_directory(output, scan_path, capsys):
    assert find_files_containing(output, "Doe") == []
    assert run_mglia("sources", output) == 0
    table = find_source_table(output)
    assert capsys.readouterr().out == f"{table}\n"
    assert read_rows(table.parent, table.name) == [{"case": "007", "path": str(scan_path)}]
    assert sys.platform == "win32" or (table.stat().st_mode | table.parent.stat().st_mode) & 0o077 == 0


def test_copied_directory_inherits_table_and_does_not_change_the_original(output, scan_path, tmp_path):
    copy = shutil.copytree(output, tmp_path / "copy")
    write_sources(copy, {"new": str(tmp_path / "new.nii")})
    assert read_sources(copy).keys() == {"007", "new"}
    assert read_sources(output) == {"007": str(scan_path)}
    assert read_sources(output.rename(tmp_path / "moved")) == {"007": str(scan_path)}


def test_directory_that_is_moved_back_keeps_rows_added_in_between(output, tmp_path):
    moved = output.rename(tmp_path / "moved")
    write_sources(moved, {"new": str(tmp_path / "new.nii")})
    assert read_sources(moved.rename(output)).keys() == {"007", "new"}


def test_other_account_imports_copied_table_and_each_keeps_its_own(output, scan_path, tmp_path, monkeypatch, capsys):
    first_table = find_source_table(output)
    with monkeypatch.context() as patch:
        patch.setattr("mglia_monai.data.sources.user_state_path", lambda *_, **__: tmp_path / "second account")
        assert run_mglia("sources", output) == 1
        assert f"copy another account's table to {output / 'sources.csv'}" in capsys.readouterr().err
        shutil.copy(first_table, output)
        assert run_mglia("sources", output) == 0
        assert read_sources(output) == {"007": str(scan_path)}
    assert find_files_containing(output, "Doe") == []
    assert find_source_table(output) == first_table


def test_resumed_run_records_paths_of_moved_dataset(tmp_path):
    dataset = create_decathlon_files(tmp_path / "dataset", "ab")
    split_dataset(dataset, output_directory=tmp_path / "run")
    (tmp_path / "run/run.json").touch()
    moved = dataset.rename(tmp_path / "moved")
    split_dataset(moved, output_directory=tmp_path / "run")
    assert read_sources(tmp_path / "run") == {name: str(moved / f"imagesTr/{name}.nii.gz") for name in "ab"}


@pytest.mark.parametrize("command", ["sources", "measure"])
def test_table_of_release_0_4_0_is_moved_out_with_its_extra_columns(output, scan_path, command):
    (output / ".sources-id").unlink()
    (output / "sources.csv").write_text(f"case,path,notes\n007,{scan_path},second reader\n")
    assert read_sources(output) == {"007": str(scan_path)}
    assert run_mglia(command, output) == 0
    assert find_files_containing(output, "Doe") == []
    table = find_source_table(output)
    assert read_rows(table.parent, table.name) == [{"case": "007", "path": str(scan_path), "notes": "second reader"}]


def test_users_own_sources_file_is_neither_read_nor_moved(scan_path, tmp_path):
    (tmp_path / "sources.csv").write_text("case,path\nother,elsewhere\n")
    for _ in range(2):
        make_result(scan_path, has_finding=False).save(tmp_path)
    assert (tmp_path / "sources.csv").read_text() == "case,path\nother,elsewhere\n"
    assert read_sources(tmp_path) == {"007": str(scan_path)}


def test_unwritable_state_directory_gives_result_and_warning(scan_path, tmp_path, monkeypatch, caplog, capsys):
    monkeypatch.setattr("mglia_monai.data.sources.user_state_path", lambda *_, **__: scan_path / "state")
    for _ in range(2):
        assert make_result(scan_path, has_finding=False).save(tmp_path / "out").name == "007"
    assert "XDG_STATE_HOME" in caplog.text
    assert run_mglia("sources", tmp_path / "out") == 1
    assert "no source table" in capsys.readouterr().err


@given(
    names=st.lists(st.text("abcÄ頭 ,;'\"=-0", min_size=1).filter(lambda name: name == name.strip(" '")), unique=True),
    delimiter=st.sampled_from(",;\t"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    header=st.sampled_from([("case", "path"), ("Path", "Notes", "CASE")]),
)
def test_resaved_table_gives_same_paths_or_names_the_encoding(
    tmp_path_factory, names, delimiter, encoding, quoting, header
):
    directory = tmp_path_factory.mktemp("table")
    expected = {f"{name}x": str(directory / f"{name}.nii") for name in names}
    write_sources(directory, expected)
    assert read_sources(directory) == expected

    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, quoting=quoting)
    writer.writerow(header)
    for case, path in expected.items():
        writer.writerow({"case": case, "path": path, "notes": ""}[column.lower()] for column in header)
    find_source_table(directory).write_text(text.getvalue(), encoding=encoding, newline="")
    try:
        assert read_sources(directory) == expected
    except InputError as error:
        assert encoding == "utf-16"
        assert "UTF-8" in str(error)


def test_case_with_two_paths_is_rejected(output):
    find_source_table(output).write_text("case,path\n1,/first.nii\n1,/second.nii\n")
    with pytest.raises(InputError, match=r"sources\.csv has two paths for the case '1'"):
        read_sources(output)


def test_finder_accepts_dropped_leading_zeros_and_relative_path(output, scan_path):
    find_source_table(output).write_text("case;path\n7;../Doe_Jane/007.nii\n")
    assert scan_path.samefile(create_scan_finder(output)("007")["image"])


@pytest.mark.parametrize(("is_deleted", "cause"), [(False, "has changed"), (True, "not at the path")])
def test_finder_rejects_changed_or_missing_scan_unless_review_has_a_copy(output, scan_path, is_deleted, cause):
    save_phantom(scan_path, seed=1)
    if is_deleted:
        scan_path.unlink()
    with pytest.raises(InputError, match=cause):
        create_scan_finder(output)("007")
    review_copy = save_phantom(output / "review/007.nii.gz")
    assert create_scan_finder(output)("007")["image"] == str(review_copy)


def test_finder_rejects_submission_made_on_another_scan(output):
    save_phantom(output / "review/007.nii.gz", seed=1)
    save_nifti(output / "review/labels/final/007.nii.gz", make_mask())
    with pytest.raises(InputError, match="different scan"):
        create_scan_finder(output)("007")
