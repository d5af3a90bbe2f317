"""ZIP archives are read like the directories that they were made from, in memory and within limits."""

import struct
import sys
import zipfile

import numpy as np
import pytest
from dicom_files import convert_to_enhanced, make_series, write_series
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import uid

from mglia_monai.data.inputs import list_inference_cases
from mglia_monai.io.reader import compute_content_hash, read_scan
from mglia_monai.utils.errors import InputError

HU = np.random.default_rng(0).integers(-1000, 2000, (4, 6, 8))
CENTRAL_HEADER_SIGNATURE = b"PK\x01\x02"


def make_noise_series(**options):
    return make_series(HU, range(4), shape=(6, 8), **options)


def write_archive(path, directory, method=zipfile.ZIP_DEFLATED, prefix="Quimby/"):
    with zipfile.ZipFile(path, "w", method) as archive:
        for file in sorted(directory.iterdir()):
            archive.writestr(zipfile.ZipInfo(prefix + file.name), file.read_bytes(), method)
    return path


def patch_central_headers(path, offset, field):
    head, *entries = path.read_bytes().split(CENTRAL_HEADER_SIGNATURE)
    start = offset - len(CENTRAL_HEADER_SIGNATURE)
    patched = [entry[:start] + field + entry[start + len(field) :] for entry in entries]
    path.write_bytes(CENTRAL_HEADER_SIGNATURE.join([head, *patched]))


@pytest.fixture(scope="module")
def series_directory(tmp_path_factory):
    return write_series(tmp_path_factory.mktemp("series"), make_noise_series())


@pytest.mark.parametrize("prefix", ["", "Quimby/DICOM/", "Quimby\\DICOM\\", "../../", "/"])
@pytest.mark.parametrize(("syntax", "is_enhanced"), [(uid.RLELossless, False), (uid.ExplicitVRLittleEndian, True)])
def test_archive_gives_same_case_as_directory(tmp_path, prefix, syntax, is_enhanced):
    datasets = make_noise_series()
    directory = write_series(tmp_path / "series", convert_to_enhanced(datasets) if is_enhanced else datasets, syntax)
    archive = write_archive(tmp_path / "export.ZIP", directory, prefix=prefix)
    (expected,) = list_inference_cases(directory)
    (actual,) = list_inference_cases(archive)
    assert (actual["case"], actual["source"]) == (expected["case"], str(archive))
    assert compute_content_hash(actual["image"]) == compute_content_hash(expected["image"])
    for source in (archive, actual["image"]):
        np.testing.assert_array_equal(read_scan(source).voxels, HU.T)


def test_archives_in_directory_are_cases(tmp_path):
    (tmp_path / "exports").mkdir()
    for study in (1, 2):
        directory = write_series(tmp_path / str(study), make_noise_series(study=study))
        write_archive(tmp_path / "exports" / f"{study}.zip", directory)
    cases = list_inference_cases(tmp_path / "exports")
    assert sorted(case["source"] for case in cases) == [str(tmp_path / "exports" / name) for name in ("1.zip", "2.zip")]


def test_reading_archive_opens_no_file_for_writing(tmp_path, series_directory):
    archive = write_archive(tmp_path / "export.zip", series_directory)
    opened_files = []
    is_recording = True

    def record_open(event, arguments):
        if is_recording and event == "open":
            opened_files.append(arguments[:2])

    sys.addaudithook(record_open)
    try:
        read_scan(archive)
    finally:
        is_recording = False  # An audit hook cannot be removed.
    assert str(archive) in [str(path) for path, _ in opened_files]
    assert [path for path, mode in opened_files if mode not in ("r", "rb") and ".pyc" not in str(path)] == []


@pytest.mark.parametrize(
    ("offset", "field", "cause"),
    [
        (8, struct.pack("<H", 1), "is encrypted"),
        (10, struct.pack("<H", 9), "compression method 9"),
        (24, struct.pack("<I", 2**31 + 1), "a member of 2147483649 bytes"),
        (24, struct.pack("<I", 2**30), "expands to 4294967296 bytes"),
        (32, struct.pack("<H", 200), "truncated or damaged"),
    ],
    ids=["encryption", "method", "member-size", "ratio", "comment-length"],
)
def test_unsupported_or_oversized_archive_is_rejected(tmp_path, series_directory, offset, field, cause):
    archive = write_archive(tmp_path / "export.zip", series_directory)
    patch_central_headers(archive, offset, field)
    with pytest.raises(InputError, match=cause):
        read_scan(archive)


@settings(max_examples=200)
@given(method=st.sampled_from([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED]), is_truncated=st.booleans(), data=st.data())
def test_damaged_archive_gives_clean_scan_or_cause(tmp_path_factory, series_directory, method, is_truncated, data):
    archive = write_archive(tmp_path_factory.mktemp("zip") / "export.zip", series_directory, method)
    content = bytearray(archive.read_bytes())
    offset = data.draw(st.one_of(st.integers(0, len(content) - 1), st.integers(-250, -1)))
    content[offset] ^= data.draw(st.integers(1, 255))
    archive.write_bytes(content[:offset] if is_truncated else content)
    try:
        scan = read_scan(archive)
    except InputError as error:
        message = str(error)
    else:
        message = " ".join(scan.diagnostics.rejection_reasons)
    if message:
        assert "ZIP archive" in message
        assert "Quimby" not in message
    else:
        np.testing.assert_array_equal(scan.voxels, HU.T)
