"""Every encoding decodes to the values that were encoded, and inconsistent or damaged files to an error."""

import imagecodecs
import numpy as np
import pydicom
import pytest
from dicom_files import COMPRESSED_SYNTAXES, convert_to_enhanced, make_series, write_series
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import uid

from mglia_monai.io.dicom import datasets as dicom_datasets
from mglia_monai.io.dicom.pixels import decode_frames
from mglia_monai.io.reader import read_scan
from mglia_monai.utils.errors import InputError

NATIVE_SYNTAXES = (uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian)
SYNTAXES = (*NATIVE_SYNTAXES, *COMPRESSED_SYNTAXES)
HU = np.random.default_rng(0).integers(-1000, 2000, (4, 32, 36))
AFFINE = [[-0.4, 0, 0, 7], [0, -0.5, 0, 8], [0, 0, 0.625, 0], [0, 0, 0, 1]]
ENCODERS = {
    uid.JPEGLosslessSV1: lambda frame, bits: imagecodecs.jpeg8_encode(frame, lossless=True, bitspersample=bits),
    uid.JPEG2000Lossless: lambda frame, bits: imagecodecs.jpeg2k_encode(
        frame, 0, codecformat="j2k", bitspersample=bits, reversible=True
    ),
    uid.JPEGLSLossless: lambda frame, bits: imagecodecs.jpegls_encode(frame),
}


def make_noise_series(hu=HU, **options):
    return make_series(hu, np.arange(len(hu)) * 0.625, **options)


def get_syntax_name(value):
    return value.keyword if isinstance(value, uid.UID) else None


def assert_clean_scan(scan, hu=HU):
    np.testing.assert_array_equal(scan.voxels, hu.T)
    np.testing.assert_allclose(scan.affine, AFFINE, atol=1e-6)
    assert scan.diagnostics.warnings == ()
    assert scan.diagnostics.rejection_reasons == ()


def assert_clean_scan_or_reported(directory, cause):
    """Assert the undamaged scan, or else an error, rejection or warning that matches `cause` and has no path."""
    try:
        scan = read_scan(directory)
    except InputError as error:
        message = str(error)
    else:
        message = " ".join((*scan.diagnostics.rejection_reasons, *scan.diagnostics.warnings))
        if not message:
            assert_clean_scan(scan)
            return
    assert any(word in message for word in cause), message
    assert directory.name not in message


@pytest.mark.parametrize("is_enhanced", [False, True], ids=["single-frame", "enhanced"])
@pytest.mark.parametrize("dtype", ["<u2", "<i2"])
@pytest.mark.parametrize("syntax", SYNTAXES, ids=get_syntax_name)
def test_transfer_syntaxes_give_same_scan(tmp_path, syntax, dtype, is_enhanced):
    first_intercept = 200 if dtype == "<i2" else -1024
    datasets = make_noise_series(dtype=dtype, rescale=lambda index: (1, first_intercept + index))[::-1]
    assert_clean_scan(
        read_scan(write_series(tmp_path, convert_to_enhanced(datasets) if is_enhanced else datasets, syntax))
    )


def test_each_slice_uses_its_own_slope(tmp_path):
    datasets = make_noise_series(rescale=lambda index: (0.25 + index / 100, -1000.5))
    assert_clean_scan(read_scan(write_series(tmp_path, datasets)))


@pytest.mark.parametrize(
    ("dtype", "stored", "is_declared"), [("<i2", -2000, False), ("<i2", -2000, True), ("<u2", 63536, True)]
)
def test_padding_becomes_air(tmp_path, dtype, stored, is_declared):
    datasets = make_noise_series(np.where(HU < 0, stored - 1024, 40), dtype=dtype)
    if is_declared:
        for dataset in datasets:
            dataset.add_new("PixelPaddingValue", "US", stored % 2**16)
    assert_clean_scan(read_scan(write_series(tmp_path, datasets)), np.where(HU < 0, -1024, 40))


@given(
    declared=st.sampled_from(NATIVE_SYNTAXES[:2]),
    is_implicit=st.booleans(),
    bits_stored=st.integers(8, 16),
    dtype=st.sampled_from(["<u2", "<i2"]),
    padding_bytes=st.sampled_from([0, 2, 40]),
)
def test_native_pixels_equal_pydicom(tmp_path_factory, declared, is_implicit, bits_stored, dtype, padding_bytes):
    """The words are random, so the unused high bits are set, and the actual VR may contradict the declared one."""
    directory = tmp_path_factory.mktemp("series")
    datasets = make_noise_series(HU[:2], dtype=dtype, BitsStored=bits_stored, RescaleSlope=0.5, RescaleIntercept=0)
    expected_hu = []
    for index, dataset in enumerate(datasets):
        dataset.PixelData = np.random.default_rng(index).bytes(len(dataset.PixelData) + padding_bytes)
        dataset["PixelData"].VR = "OW"
        dataset.preamble = bytes(128)
        dataset.file_meta = pydicom.dataset.FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = declared
        path = directory / f"{index}.dcm"
        pydicom.dcmwrite(path, dataset, implicit_vr=is_implicit, little_endian=True, force_encoding=True)
        with dicom_datasets.suppress_pydicom_warnings():
            expected_hu.append(np.rint(pydicom.dcmread(path).pixel_array * 0.5).clip(-1024, 32767))
    assert_clean_scan(read_scan(directory), np.array(expected_hu))


@given(precision=st.integers(9, 16), bits_stored=st.integers(9, 16), dtype=st.sampled_from(["<u2", "<i2"]))
def test_jpeg2000_precision_and_sign_equal_pydicom(tmp_path_factory, precision, bits_stored, dtype):
    samples = np.random.default_rng(precision).integers(0, 2**precision, (32, 36), np.uint16)
    directory = write_series(
        tmp_path_factory.mktemp("series"),
        make_noise_series(HU[:1], dtype=dtype, BitsStored=bits_stored),
        uid.JPEG2000Lossless,
        lambda frame: ENCODERS[uid.JPEG2000Lossless](samples, precision),
    )
    with dicom_datasets.suppress_pydicom_warnings():
        expected = pydicom.pixels.pixel_array(directory / "I0", decoding_plugin="pylibjpeg")
    np.testing.assert_array_equal(decode_frames(str(directory / "I0"))[0], expected)


@pytest.mark.parametrize(
    ("syntax", "precision", "bits_stored", "dtype", "hu"),
    [
        *((syntax, 16, 12, "<u2", HU + 4000) for syntax in ENCODERS),
        *((syntax, 16, 12, "<i2", HU * 3 + 2000) for syntax in ENCODERS),
        (uid.JPEG2000Lossless, 13, 16, "<i2", HU),
        (uid.JPEGLosslessSV1, 12, 12, "<i2", HU),
    ],
    ids=get_syntax_name,
)
def test_codestream_precision_overrides_bits_stored(tmp_path, syntax, precision, bits_stored, dtype, hu):
    def encode_frame(frame):
        return ENCODERS[syntax](frame.view("u2") & (2**precision - 1), precision)

    datasets = make_noise_series(hu, dtype=dtype, rescale=lambda index: (1, 0), BitsStored=bits_stored)
    assert_clean_scan(read_scan(write_series(tmp_path, datasets, syntax, encode_frame)), hu)


@pytest.mark.parametrize("padding", [bytes(500), b"\xff" * 100], ids=["zeros", "ones"])
@pytest.mark.parametrize("syntax", ENCODERS, ids=get_syntax_name)
def test_padding_after_end_marker_and_zero_frame_count_are_accepted(tmp_path, syntax, padding):
    def encode_frame(frame):
        return bytes(ENCODERS[syntax](frame, 16)) + padding

    assert_clean_scan(read_scan(write_series(tmp_path, make_noise_series(NumberOfFrames=0), syntax, encode_frame)))


@pytest.mark.parametrize("syntax", ENCODERS, ids=get_syntax_name)
def test_truncated_codestream_in_complete_file_is_rejected(tmp_path, syntax):
    write_series(tmp_path, make_noise_series(), syntax, lambda frame: ENCODERS[syntax](frame, 16)[:-200])
    with pytest.raises(InputError, match="codestream is truncated"):
        read_scan(tmp_path)


@pytest.mark.parametrize(("keyword", "value"), [("Columns", 35), ("Rows", 31), ("Columns", 18), ("Rows", 33)])
@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, *COMPRESSED_SYNTAXES], ids=get_syntax_name)
def test_size_that_contradicts_pixel_data_is_rejected(tmp_path, syntax, keyword, value):
    for path in write_series(tmp_path, make_noise_series(HU[:2]), syntax).iterdir():
        dataset = pydicom.dcmread(path)
        setattr(dataset, keyword, value)
        dataset.save_as(path)
    with pytest.raises(InputError, match=f"{keyword}( is)? {value}"):
        read_scan(tmp_path)


@pytest.mark.parametrize("syntax", NATIVE_SYNTAXES[:2], ids=get_syntax_name)
def test_decimal_commas_are_read_as_points(tmp_path, syntax):
    for path in write_series(tmp_path, make_noise_series(), syntax).iterdir():
        content = path.read_bytes()
        for number in (b"0.5\\0.4", b"-7.0\\", b"0.625"):
            assert number in content
            content = content.replace(number, number.replace(b".", b","))
        path.write_bytes(content)
    assert_clean_scan(read_scan(tmp_path))


def test_inflated_size_is_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(dicom_datasets, "MAX_DECOMPRESSED_FILE_BYTES", 2000)
    with pytest.raises(InputError, match="limit of 2000 bytes"):
        read_scan(write_series(tmp_path, make_noise_series(), uid.DeflatedExplicitVRLittleEndian))


@settings(max_examples=80)
@given(
    syntax=st.sampled_from(SYNTAXES),
    file_index=st.integers(0, 3),
    offset=st.one_of(st.integers(0, 1300), st.integers(-200, -3)),
)
def test_truncated_file_is_always_reported(tmp_path_factory, syntax, file_index, offset):
    directory = write_series(tmp_path_factory.mktemp("series"), make_noise_series(), syntax)
    path = directory / f"I{file_index}"
    path.write_bytes(path.read_bytes()[:offset])
    assert_clean_scan_or_reported(directory, ["truncated"])


@settings(max_examples=150)
@given(
    syntax=st.sampled_from([uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian]),
    keyword=st.sampled_from(sorted(make_noise_series()[0].dir())),
    value=st.sampled_from([None, b"", b"abc ", b"NaN ", b"1e999 ", b"\\\\", b"\xff\xfe\xfd\xfc"]),
    file_index=st.integers(0, 3),
)
def test_missing_or_invalid_attribute_gives_clean_scan_or_cause(tmp_path_factory, syntax, keyword, value, file_index):
    directory = write_series(tmp_path_factory.mktemp("series"), make_noise_series(), syntax)
    path = directory / f"I{file_index}"
    dataset = pydicom.dcmread(path)
    element = dataset.get_item(keyword)
    if value is None:
        del dataset[keyword]
    else:
        is_implicit = syntax.is_implicit_VR
        dataset[keyword] = pydicom.dataelem.RawDataElement(
            element.tag, element.VR, len(value), value, 0, is_implicit, True
        )
    with dicom_datasets.suppress_pydicom_warnings():
        dataset.save_as(path)
    assert_clean_scan_or_reported(directory, [keyword, "truncated"])
