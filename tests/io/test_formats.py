"""Property tests: a varied or damaged image file gives the original scan, or an error with its name and the cause."""

import re

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from image_files import COMPRESSORS, RAS_TO_LPS, encode_metaimage, encode_nifti, encode_nrrd
from nibabel.affines import from_matvec
from scipy.spatial.transform import Rotation

from mglia_monai.io.reader import read_scan
from mglia_monai.utils.errors import InputError

SEEDS = st.integers(0, 10**6)
DTYPES = st.sampled_from([order + code for order in "<>" for code in ("i2", "i4", "f4", "f8")])
COMPRESSED_FORMATS = [(".nii.gz", "gzip"), (".nrrd", "gzip"), (".nrrd", "bzip2"), (".mha", "zlib"), (".mha", "gzip")]
RAW_FORMATS = [(".nii", "raw"), (".nrrd", "raw"), (".mha", "raw")]
TEXT_FORMATS = [(".nrrd", "text"), (".mha", "text")]
CAUSE_PATTERN = r"truncated|damaged|geometry|3D volume|limit|`\w+` is|data file|data offset"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("formats")


def make_random_scan(rng, dtype="<i2"):
    steps_mm = Rotation.random(rng=rng).as_matrix() * rng.uniform(0.3, 1.5, 3) * rng.choice([-1, 1], 3)
    hu = rng.integers(-1000, 2000, rng.integers(2, 12, 3)).astype(dtype)
    return hu, from_matvec(steps_mm, rng.uniform(-300, 300, 3))


def encode_scan(hu, affine, suffix, encoding):
    if suffix.startswith(".nii"):
        return COMPRESSORS[encoding](encode_nifti(hu, affine))
    return (encode_nrrd if suffix == ".nrrd" else encode_metaimage)(hu, affine, encoding)


def read_or_reject(path, content):
    """Return the scan, or None after asserting that the error names the file and a cause."""
    path.write_bytes(content)
    try:
        return read_scan(path)
    except InputError as error:
        prefix, _, cause = str(error).partition(f"{path}: ")
        assert prefix == "cannot read "
        assert re.search(CAUSE_PATTERN, cause), cause
        return None


def assert_scan_equals(scan, hu, affine):
    np.testing.assert_array_equal(scan.voxels, hu.astype(np.int16), strict=True)
    np.testing.assert_allclose(scan.affine, affine, atol=1e-4)


def damage_bytes(rng, content, start):
    """Flip a bit, zero a range, delete a range or insert bytes at a random offset from `start`."""
    offset = int(rng.integers(start, len(content)))
    end = min(offset + int(rng.integers(1, 64)), len(content))
    replacements = [
        bytes([content[offset] ^ (1 << int(rng.integers(8)))]) + content[offset + 1 : end],
        bytes(end - offset),
        b"",
        rng.bytes(end - offset) + content[offset:end],
    ]
    return content[:offset] + replacements[rng.integers(len(replacements))] + content[end:]


@pytest.mark.parametrize(("suffix", "encoding"), COMPRESSED_FORMATS + RAW_FORMATS + TEXT_FORMATS)
@given(seed=SEEDS, dtype=DTYPES)
def test_any_dtype_byte_order_and_orientation_round_trips(directory, suffix, encoding, seed, dtype):
    hu, affine = make_random_scan(np.random.default_rng(seed), dtype)
    scan = read_or_reject(directory / f"scan{suffix}", encode_scan(hu, affine, suffix, encoding))
    assert_scan_equals(scan, hu, affine)
    assert scan.diagnostics.warnings == scan.diagnostics.rejection_reasons == ()


@pytest.mark.parametrize(("suffix", "encoding"), COMPRESSED_FORMATS + RAW_FORMATS)
@given(seed=SEEDS)
def test_truncated_file_is_rejected(directory, suffix, encoding, seed):
    rng = np.random.default_rng(seed)
    content = encode_scan(*make_random_scan(rng), suffix, encoding)
    for size in (rng.integers(len(content)), len(content) - rng.integers(1, 9)):
        assert read_or_reject(directory / f"scan{suffix}", content[:size]) is None


@pytest.mark.parametrize(("suffix", "encoding"), COMPRESSED_FORMATS)
@settings(max_examples=100)
@given(seed=SEEDS)
def test_damaged_compressed_stream_never_gives_other_scan(directory, suffix, encoding, seed):
    rng = np.random.default_rng(seed)
    hu, affine = make_random_scan(rng)
    content = encode_scan(hu, affine, suffix, encoding)
    stream_start = 0 if suffix == ".nii.gz" else len(encode_scan(hu, affine, suffix, "raw")) - hu.nbytes + 1
    if (scan := read_or_reject(directory / f"scan{suffix}", damage_bytes(rng, content, stream_start))) is not None:
        assert_scan_equals(scan, hu, affine)


@pytest.mark.parametrize(("suffix", "encoding"), RAW_FORMATS)
@given(seed=SEEDS)
def test_raw_data_with_missing_or_inserted_bytes_is_rejected(directory, suffix, encoding, seed):
    rng = np.random.default_rng(seed)
    hu, affine = make_random_scan(rng)
    hu[-1, -1, -1] = 1000  # Neither byte is padding.
    content = encode_scan(hu, affine, suffix, encoding)
    offset = len(content) - int(rng.integers(3, hu.nbytes))
    assert read_or_reject(directory / f"scan{suffix}", content[:offset] + content[offset + 1 :]) is None
    assert read_or_reject(directory / f"scan{suffix}", content[:offset] + b"\0" + content[offset:]) is None


@pytest.mark.parametrize(("suffix", "encoding"), RAW_FORMATS)
@settings(max_examples=150)
@given(seed=SEEDS)
def test_damaged_header_gives_error_or_valid_scan_of_same_size(directory, suffix, encoding, seed):
    """An uncompressed header has no checksum, so a changed origin or scale factor cannot be detected."""
    rng = np.random.default_rng(seed)
    hu, affine = make_random_scan(rng)
    content = encode_scan(hu, affine, suffix, encoding)
    content = damage_bytes(rng, content[: -hu.nbytes], 0) + content[-hu.nbytes :]
    if (scan := read_or_reject(directory / f"scan{suffix}", content)) is not None:
        assert scan.voxels.shape == hu.shape
        assert np.isfinite(scan.affine).all()
        assert np.linalg.det(scan.affine) != 0


@given(seed=SEEDS, image_class=st.sampled_from([nib.Nifti1Pair, nib.Nifti2Pair, nib.Nifti1Image]), dtype=DTYPES)
def test_scaled_nifti_with_extension_matches_nibabel(directory, seed, image_class, dtype):
    image = image_class(*make_random_scan(np.random.default_rng(seed), dtype))
    image.set_data_dtype(np.uint8)
    image.header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"comment"))
    path = directory / ("scaled.nii.gz" if image_class is nib.Nifti1Image else "scaled.hdr")
    nib.save(image, path)
    reference = nib.load(path, mmap=False)
    assert_scan_equals(read_scan(path), np.rint(reference.dataobj), reference.affine)


@pytest.mark.parametrize("suffix", [".mha", ".mhd", ".nrrd", ".nhdr", ".hdr", ".nii.gz"])
@pytest.mark.parametrize("compression", [False, True])
def test_file_written_by_itk_round_trips(tmp_path, suffix, compression):
    import itk  # It takes seconds to import, which collecting the other tests must not.

    hu, affine = make_random_scan(np.random.default_rng(0))
    lps_affine = RAS_TO_LPS @ affine
    spacing_mm = np.linalg.norm(affine[:3, :3], axis=0)
    image = itk.image_from_array(np.ascontiguousarray(hu.T, np.int16))
    image.SetSpacing(spacing_mm.tolist())
    image.SetOrigin(lps_affine[:3, 3].tolist())
    image.SetDirection(itk.matrix_from_array(lps_affine[:3, :3] / spacing_mm))
    itk.imwrite(image, str(tmp_path / f"scan{suffix}"), compression)

    scan = read_scan(tmp_path / f"scan{suffix}")

    assert_scan_equals(scan, hu, affine)
    assert scan.diagnostics.warnings == scan.diagnostics.rejection_reasons == ()
