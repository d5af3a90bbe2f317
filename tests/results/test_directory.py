"""A result directory loses no result and no file of the user's."""

import errno
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest import mock

import nibabel as nib
import pytest
from result_builders import make_mask, make_result, read_files, read_findings_json, save_phantom
from support import read_rows, run_mglia, save_nifti

from mglia_monai.apps.segment import segment_files
from mglia_monai.data.sources import read_sources
from mglia_monai.results import case_writer, staging
from mglia_monai.results.directory import ResultDirectory
from mglia_monai.utils.errors import InputError


@pytest.fixture
def scans(tmp_path):
    """Four scans without an enhanced structure."""
    for seed, name in enumerate("abcd"):
        save_phantom(tmp_path / "scans" / f"{name}.nii", seed, is_enhanced=False)
    return tmp_path / "scans"


@pytest.fixture(autouse=True)
def skip_report_rendering():
    """Rendering would take most of the time, and these tests concern only the existence of the files."""

    def write_report(result, scan, surfaces, files):
        files.report.write_text("report")
        files.thumbnail.write_text("thumbnail")

    with mock.patch.object(case_writer, "write_report", write_report):
        yield


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out"


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    return make_result(save_phantom(tmp_path_factory.mktemp("phantom") / "a.nii"))


def get_write_times(output):
    return {path.parent.name: path.stat().st_mtime_ns for path in output.glob("[!.]*/findings.json")}


def test_rerun_recomputes_only_changed_cases(scans, output, tmp_path):
    def list_recomputed_cases(*options):
        previous_times = get_write_times(output)
        assert run_mglia("segment", scans, "-o", output, *options) == 0
        return "".join(
            sorted(case for case, time in get_write_times(output).items() if time != previous_times.get(case))
        )

    assert list_recomputed_cases() == "abcd"
    assert list_recomputed_cases() == ""
    shutil.copy(scans / "a.nii", scans / "b.nii")
    (output / "c/report.html").unlink()
    assert list_recomputed_cases() == "bc"
    scans = scans.rename(tmp_path / "moved")
    assert list_recomputed_cases() == ""
    assert read_sources(output)["a"] == str(scans / "a.nii")
    assert list_recomputed_cases("--save-probability") == "abcd"
    assert list_recomputed_cases("--threshold", 0.123) == "abcd"


def test_concurrent_shards_lose_no_row(scans, output):
    (scans / "bad.nii").write_text("not an image")

    def run_shard(index):
        try:
            return segment_files([scans], output, shard=f"{index}/3")
        except SystemExit:
            return "failed"

    with mock.patch("mglia_monai.inferers.runtime.is_compilable", return_value=False), ThreadPoolExecutor() as pool:
        assert list(pool.map(run_shard, (0, 1, 2))) == [None, None, "failed"]
    statuses = {row["case"]: row["status"].split(",")[0] for row in read_rows(output)}
    assert statuses == dict.fromkeys("abcd", "no findings") | {"bad": "failed"}
    assert read_sources(output).keys() == statuses.keys()


def test_scans_with_one_name_get_separate_cases(scans, output, tmp_path, segmenter):
    paths = []
    for name, relative_path in zip("abc", ("one/cta.nii", "two/CTA.nii", "three/cta.nii"), strict=True):
        (tmp_path / relative_path).parent.mkdir()
        paths.append((scans / f"{name}.nii").rename(tmp_path / relative_path))
    assert run_mglia("segment", *paths[:2], "-o", output) == 0
    assert run_mglia("segment", paths[2], "-o", output) == 0
    segmenter.segment(nib.load(scans / "d.nii"), "cta").save(output)
    expected_times = get_write_times(output)

    assert run_mglia("segment", *paths[::-1], "-o", output) == 0
    assert get_write_times(output) == expected_times
    assert len({read_findings_json(output / case)["scan"]["fingerprint"] for case in expected_times}) == 4
    assert sorted(read_sources(output).values()) == sorted(map(str, paths))


@pytest.mark.parametrize("user_file", ["a/a_seg.nii.gz", "review/labels/final/a.nii.gz", "review/a.nii.gz"])
def test_reviewed_case_keeps_its_name_when_another_scan_takes_its_path(tmp_path, output, user_file):
    scan_path = save_phantom(tmp_path / "a.nii")
    make_result(scan_path, has_finding=False).save(output)
    save_nifti(output / user_file, make_mask())
    expected_files = read_files(output / "a")

    case_directory = make_result(save_phantom(scan_path, seed=1), has_finding=False).save(output, overwrite=True)
    assert case_directory.name.startswith("a-")
    assert read_files(output / "a") == expected_files


def test_same_scan_in_another_format_keeps_its_name(tmp_path, output):
    make_result(save_phantom(tmp_path / "a.nii"), has_finding=False).save(output)
    case = {"case": "a", "image": str(save_phantom(tmp_path / "compressed/a.nii.gz"))}
    assert ResultDirectory(output).reserve_case_names([case]) == ["a"]


def test_job_with_separate_source_table_does_not_replace_another_scan(tmp_path, output, monkeypatch):
    first, second = (make_result(save_phantom(tmp_path / f"{seed}/a.nii", seed), has_finding=False) for seed in (0, 1))
    directory = ResultDirectory(output)
    assert directory.reserve_case_names([first.source]) == ["a"]
    monkeypatch.setattr("mglia_monai.data.sources.user_state_path", lambda *_, **__: tmp_path / "other state")
    second.save(output)
    with pytest.raises(InputError, match="another job"):
        directory.write_result(first)
    assert read_findings_json(output / "a")["scan"]["fingerprint"] == second.scan.fingerprint


@pytest.mark.parametrize("case_name", ["../outside", "a/b", ".."])
def test_case_name_with_path_separator_is_rejected(result, output, case_name):
    with pytest.raises(InputError, match="case name"):
        replace(result, source=result.source | {"case": case_name}).save(output)


def test_full_disk_preserves_previous_result(scans, output, caplog):
    assert run_mglia("segment", scans / "a.nii", "-o", output) == 0
    expected_files = read_files(output / "a")
    error = OSError(errno.ENOSPC, "No space left on device")
    with mock.patch.object(case_writer, "write_json", side_effect=error), pytest.raises(SystemExit):
        run_mglia("segment", scans / "a.nii", scans / "b.nii", "-o", output, "--overwrite")
    assert read_files(output / "a").items() >= expected_files.items()
    assert "Traceback" not in caplog.text
    assert list(read_files(output / "b")) == ["failure.json"]
    assert not list(output.glob(".partial*"))
    assert {row["message"] for row in read_rows(output)} == {"No space left on device"}

    assert run_mglia("segment", scans, "-o", output) == 0
    assert "failed" not in {row["status"] for row in read_rows(output)}


@pytest.mark.skipif(sys.platform == "win32", reason="copies a directory with an open lock file")
def test_kill_at_any_step_leaves_case_complete_or_recoverable(tmp_path, output):
    """A kill leaves the disk in its current state, so a snapshot before each write stands for a kill at that step."""
    result = make_result(save_phantom(tmp_path / "a.nii"), has_finding=False)
    result.save(output)
    (output / "a/notes.txt").write_text("user's notes")
    expected_files = read_files(output / "a")
    snapshots = []

    def add_snapshot(step):
        def run_step(*arguments, **options):
            snapshots.append(shutil.copytree(output, tmp_path / str(len(snapshots))))
            return step(*arguments, **options)

        return run_step

    steps = {name: add_snapshot(getattr(Path, name)) for name in ("rename", "replace", "write_text")}
    with (
        mock.patch.multiple(Path, **steps),
        mock.patch.object(staging, "_remove_job_directory", add_snapshot(staging._remove_job_directory)),
    ):
        result.save(output)
    assert any(not (snapshot / "a").exists() for snapshot in snapshots)
    for snapshot in snapshots:
        assert not (snapshot / "a").exists() or read_files(snapshot / "a") == expected_files
        ResultDirectory(snapshot).recover()
        assert read_files(snapshot / "a") == expected_files
        assert not list(snapshot.glob(".partial*"))


def test_users_directory_is_not_used_as_case_directory(result, output):
    (output / "a").mkdir(parents=True)
    (output / "a/report.html").write_text("user's report")
    assert result.save(output).name.startswith("a-")
    assert read_files(output / "a") == {"report.html": b"user's report"}


@pytest.mark.parametrize("name", ["index.html", "findings.csv"])
def test_users_file_with_summary_name_stops_the_command(result, output, name):
    output.mkdir()
    (output / name).write_text("user's content")
    with pytest.raises(InputError, match=name):
        result.save(output)
    assert (output / name).read_text() == "user's content"


@pytest.mark.parametrize("name", ["findings.csv", "a/findings.mrk.json", "a/meshes/1_sac.stl"])
def test_edited_output_is_kept_as_backup_and_unedited_ones_are_not(result, output, name, caplog):
    result.save(output)
    generated_content = (output / name).read_bytes()
    for number in (1, 2):
        (output / name).write_text(f"edit {number}")
        result.save(output)
    result.save(output)

    assert (output / name).read_bytes() == generated_content
    backups = {path.name: path.read_text() for path in output.rglob("edited-*")}
    assert backups == {f"edited-{number}_{Path(name).name}": f"edit {number}" for number in (1, 2)}
    assert all(backup_name in caplog.text for backup_name in backups)


def test_outputs_of_previous_result_are_removed(result, output):
    result.save(output, probability=True)
    make_result(Path(result.source["image"]), has_finding=False).save(output)
    visible_names = {name for name in read_files(output / "a") if not name.startswith(".")}
    assert visible_names == {"a_seg.nii.gz", "findings.json", "report.html", "thumbnail.jpg"}


def test_save_does_not_replace_edited_mask_without_overwrite(result, output):
    mask_path = result.save(output) / "a_seg.nii.gz"
    edited_content = save_nifti(mask_path, make_mask(3)).read_bytes()
    with pytest.raises(InputError, match="--overwrite"):
        result.save(output)
    assert mask_path.read_bytes() == edited_content
