import os
from types import SimpleNamespace
from unittest import mock

import nibabel as nib
import numpy as np
import pytest
from dataset_files import ARTERY, PHANTOM_HU, SAC
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ORIENTATIONS, save_nifti

from mglia_monai.apps.cache import clear_cache, list_cache
from mglia_monai.data.cache import ScanCache
from mglia_monai.records.label_classes import LabelClass
from mglia_monai.utils.errors import InputError

CROP = (slice(2, 23),) * 3


def write_case(directory, label=SAC):
    image_path = save_nifti(directory / "a.nii", PHANTOM_HU)
    return {"image": image_path, "label": save_nifti(directory / "a-label.nii", label.astype(np.uint8))}


def write_vessel_case(directory):
    return write_case(directory, SAC + 7 * ARTERY) | {"label_values": [1], "class_values": {1: 1, 7: 2}}


def load_entry(directory, case):
    return ScanCache(directory).load_entries([case])[0]


def test_case_is_decoded_again_only_when_its_content_changes(tmp_path):
    case = write_case(tmp_path)
    entry = load_entry(tmp_path, case)
    with mock.patch("mglia_monai.data.cache.load_validated_case", side_effect=AssertionError("decoded again")):
        assert load_entry(tmp_path, case) == entry
    status = case["label"].stat()
    os.utime(save_nifti(case["label"], np.zeros_like(SAC, np.uint8)), ns=(status.st_atime_ns, status.st_mtime_ns))
    assert load_entry(tmp_path, case).open().lesions == []
    save_nifti(case["image"], PHANTOM_HU + 1)
    assert load_entry(tmp_path, case).open().image.voxels.max() == 401


def test_entry_is_private_memory_mapped_cropped_and_aligned(tmp_path):
    case = write_vessel_case(tmp_path)
    nib.save(nib.load(case["label"], mmap=False).as_reoriented(ORIENTATIONS[29]), case["label"])
    scan = load_entry(tmp_path, case).open()
    assert isinstance(scan.image.voxels.base, np.memmap) and isinstance(scan.classes.voxels.base, np.memmap)
    np.testing.assert_array_equal(scan.image.voxels, PHANTOM_HU[CROP])
    np.testing.assert_array_equal(scan.rasterize_lesions().voxels, SAC[CROP])
    np.testing.assert_array_equal(scan.classes.voxels, (SAC + LabelClass.ARTERY * ARTERY)[CROP])
    assert scan.has_vessel_labels
    paths = [tmp_path / "scans", *tmp_path.glob("scans/*.npy")]
    assert os.name != "posix" or not any(path.stat().st_mode & 0o077 for path in paths)


def test_changed_classes_give_a_new_entry_with_the_same_run_key(tmp_path):
    case = write_vessel_case(tmp_path)
    artery_entry = load_entry(tmp_path, case)
    background_entry = load_entry(tmp_path, case | {"class_values": {1: 1, 7: 0}})
    assert artery_entry.key == background_entry.key
    assert artery_entry.open().has_vessel_labels and background_entry.open().classes is None


@settings(max_examples=15)
@given(st.integers(0, 4), st.floats(0, 0.999), st.sampled_from(["truncate", "flip", "delete"]))
def test_damaged_entry_is_rebuilt(tmp_path_factory, file_index, position, damage):
    directory = tmp_path_factory.mktemp("damage")
    case = write_vessel_case(directory)
    load_entry(directory, case)
    expected = {path: path.read_bytes() for path in sorted(directory.glob("scans/*"))}
    path = list(expected)[file_index]
    content = bytearray(expected[path])
    offset = int(position * len(content))
    content[offset] ^= 1
    path.write_bytes(content[:offset] if damage == "truncate" else content)
    if damage == "delete":
        path.unlink()
    load_entry(directory, case)
    assert {path: path.read_bytes() for path in directory.glob("scans/*")} == expected


def test_damaged_fingerprint_is_recomputed(tmp_path):
    case = write_case(tmp_path)
    ScanCache(tmp_path).compute_fingerprints([case])
    (path,) = tmp_path.glob("scans/*")
    path.write_bytes(path.read_bytes()[1:])
    assert ScanCache(tmp_path).compute_fingerprints([case]) == {"a": load_entry(tmp_path, case).statistics.fingerprint}


def test_one_error_names_every_invalid_case(tmp_path):
    case = write_case(tmp_path)
    shifted_label = save_nifti(tmp_path / "shifted.nii", SAC.astype(np.uint8), np.eye(4) + np.eye(4, k=3))
    cases = [case | {"label": shifted_label}, case | {"image": save_nifti(tmp_path / "b.nii", PHANTOM_HU + 1024)}]
    with pytest.raises(InputError, match=r"a: the grids differ.*\nb: .*Hounsfield"):
        ScanCache(tmp_path).load_entries(cases)


def test_insufficient_disk_space_is_rejected_before_decoding(tmp_path):
    disk_usage = SimpleNamespace(free=PHANTOM_HU.nbytes - 1)
    with mock.patch("shutil.disk_usage", return_value=disk_usage), pytest.raises(InputError, match="--cache_dir"):
        load_entry(tmp_path, write_case(tmp_path))
    assert not list(tmp_path.glob("scans/*"))


def test_clear_deletes_the_listed_entries_and_no_other_file(tmp_path, capsys):
    entry = load_entry(tmp_path, write_vessel_case(tmp_path))
    (tmp_path / "scans" / f"{'0' * 32}-2.npy").write_bytes(bytes(10**6))
    user_file = save_nifti(tmp_path / "scans/patient.nii", PHANTOM_HU)
    total_mb = sum(path.stat().st_size for path in tmp_path.glob("scans/*") if path != user_file) / 1e6
    list_cache(tmp_path)
    output = capsys.readouterr().out
    assert entry.key in output and f"2 entries ({total_mb:.1f} MB)" in output

    clear_cache(tmp_path)
    assert list(tmp_path.glob("scans/*")) == [user_file]
    with pytest.raises(InputError, match="deleted or damaged during the run"):
        entry.open()
