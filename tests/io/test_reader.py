"""Each valid variant of a scan file gives the same scan, and each invalid one an error with its name and the cause."""

import gzip
import tracemalloc

import nibabel as nib
import numpy as np
import pytest
from image_files import AFFINE, HU, encode_metaimage, encode_nifti, encode_nifti_forms, encode_nrrd
from monai.transforms import LoadImage

from mglia_monai.io import voxel_data
from mglia_monai.io.reader import ScanReader, compute_content_hash, count_voxels, read_scan
from mglia_monai.utils.errors import InputError

RAW = HU.tobytes("F")
SHEARED_AFFINE = np.array([[0.5, 0.1, 0, 1], [-0.1, 0.5, 0.2, 2], [0, 0, 0.8, 3], [0, 0, 0, 1]])
SLICE_FILES = {f"slice{index + 1:02}.raw": HU[..., index].tobytes("F") for index in range(6)}


def scale_affine(scale):
    return np.diag([scale, scale, scale, 1]) @ AFFINE


def encode_pair_header(**fields):
    return encode_nifti(**{"magic": b"ni1", "vox_offset": 0, **fields})[:348]


def write_files(directory, name, content):
    """Write `content`, which is bytes or a header with a dictionary of its data files, and return the main path."""
    header, data_files = content if isinstance(content, tuple) else (content, {})
    for file_name, file_content in {name: header, **data_files}.items():
        (directory / file_name).write_bytes(file_content)
    return directory / name


VALID_FILES = {
    "uncompressed.nii": encode_nifti(),
    "UPPER CASE.v2.NII.GZ": gzip.compress(encode_nifti()),
    "Mixed Case.Nii.gz": gzip.compress(encode_nifti()),
    "wrong suffix.nii.gz": encode_nifti(),
    "two members.nii.gz": gzip.compress(encode_nifti()[:400]) + gzip.compress(encode_nifti()[400:]),
    "nifti2.nii.gz": gzip.compress(encode_nifti(image_class=nib.Nifti2Image)),
    "float.nii": encode_nifti(HU + np.float32(0.3)),
    "scaled.nii.gz": gzip.compress(encode_nifti(HU.astype(float), dtype=np.uint16)),
    "trailing axis.nii": encode_nifti(HU[..., None]),
    "meters.nii": encode_nifti(affine=scale_affine(1e-3), xyzt_units=1),
    "invalid time unit.nii": encode_nifti(xyzt_units=2 | 56),
    "zero offset.nii": encode_nifti(vox_offset=0),
    "qform.nii": encode_nifti_forms(qform=AFFINE),
    "sform.nii": encode_nifti_forms(sform=AFFINE),
    "stale qform.nii": encode_nifti_forms(qform=AFFINE + 9 * np.eye(4, k=3), sform=AFFINE),
    "pair.hdr": (encode_pair_header(), {"pair.img": RAW}),
    "PAIR.HDR": (encode_pair_header(), {"PAIR.IMG": RAW}),
    "pair.img": (RAW, {"pair.hdr": encode_pair_header()}),
    "pair.hdr.gz": (gzip.compress(encode_pair_header()), {"pair.img.gz": gzip.compress(RAW)}),
    "头颅 1.2.NRRD": encode_nrrd(),
    "trailing newline.nrrd": encode_nrrd() + b"\n",
    "centimeters.nrrd": encode_nrrd(
        affine=scale_affine(0.1), fields={"space units": '"centimeters" "cm" "Centimetre"'}
    ),
    "ras with list axis.nrrd": encode_nrrd(
        HU[None],
        fields={
            "space": "RAS",
            "space directions": "none (0,-0.5,0) (-0.6,0,0) (0,0,0.8)",
            "space origin": "(10,20,30)",
        },
    ),
    "detached.nhdr": (encode_nrrd(encoding="gzip", fields={"data file": "Мозг.gz"}), {"Мозг.gz": gzip.compress(RAW)}),
    "skips.nhdr": (
        encode_nrrd(fields={"line skip": 2, "byte skip": 3, "data file": "data"}),
        {"data": b"a\nb\nxyz" + RAW},
    ),
    "Мозг.MHA": encode_metaimage(),
    "micrometers.mha": encode_metaimage(affine=scale_affine(1e3), DistanceUnits="um"),
    "synonyms.mha": encode_metaimage(Offset=None, Position="-10 -20 30", ElementSpacing=None, ElementSize=".5 .6 .8"),
    "header size.mhd": (encode_metaimage(data_file="data file", HeaderSize=-1), {"data file": b"prefix" + RAW}),
    "pattern.mhd": (encode_metaimage(data_file="slice%02d.raw 1 6 1"), SLICE_FILES),
    "list.mhd": (encode_metaimage(data_file="\n".join(["LIST", *SLICE_FILES])), SLICE_FILES),
}

INVALID_FILES = {
    "text.nii": (b"hello", "NIfTI header"),
    "truncated.nii": (encode_nifti()[:-10], "240 bytes, and the file holds only 230"),
    "truncated.nii.gz": (gzip.compress(encode_nifti())[:-4], "truncated"),
    "fewer slices.nii": (encode_nifti(dim=[3, 4, 5, 5, 1, 1, 1, 1]), "holds more"),
    "series.nii": (encode_nifti(np.stack([HU, HU], -1)), "time series"),
    "complex.nii": (encode_nifti(HU.astype(np.complex64)), "complex64"),
    "no forms.nii": (encode_nifti(affine=None), "neither a qform nor an sform"),
    "zero spacing.nii": (encode_nifti(sform_code=0, qform_code=1, pixdim=[1, 1, 1, 0, 1, 1, 1, 1]), "pixdim"),
    "nan sform.nii": (encode_nifti(srow_x=[np.nan] * 4), "not finite"),
    "huge.nii": (encode_nifti(dim=[3, 2048, 2048, 1025, 1, 1, 1, 1]), r"limit is 2\^32"),
    "millimeters as meters.nii": (encode_nifti(xyzt_units=1), "extent is 2000 x 3000 x 4800 mm"),
    "no data.hdr": (encode_pair_header(), r"\.img file"),
    "no header.img": (RAW, r"\.hdr file"),
    "analyze.hdr": ((encode_pair_header(magic=b""), {"analyze.img": RAW}), "left and right"),
    "truncated.nrrd": (encode_nrrd()[:-10], "truncated"),
    "huge.nrrd": (encode_nrrd(fields={"sizes": "2048 2048 1025"}), r"limit is 2\^32"),
    "no space.nrrd": (encode_nrrd(fields={"space": None}), "`space` is None"),
    "inches.nrrd": (encode_nrrd(fields={"space units": '"in" "in" "in"'}), "`space units` is 'in'"),
    "no data.nhdr": (encode_nrrd(fields={"data file": "absent.raw"}), "data file .* does not exist"),
    "truncated.mha": (encode_metaimage()[:-10], "truncated"),
    "huge.mha": (encode_metaimage(DimSize="2048 2048 1025"), r"limit is 2\^32"),
    "no spacing.mha": (encode_metaimage(ElementSpacing=None), "ElementSpacing"),
    "decimal comma.mha": (encode_metaimage(ElementSpacing="0,5 0,6 0,8"), "`ElementSpacing` is '0,5"),
    "color.mha": (encode_metaimage(ElementNumberOfChannels=3), "3 channels"),
    "image.png": (b"", "ends in none of"),
}


@pytest.mark.parametrize("name", VALID_FILES)
def test_valid_variant_gives_same_voxels_and_affine(tmp_path, name):
    path = write_files(tmp_path, name, VALID_FILES[name])
    image = LoadImage(ScanReader(), dtype=None, ensure_channel_first=True)(path)
    np.testing.assert_array_equal(image.numpy(), HU[None], strict=True)
    np.testing.assert_allclose(image.affine, AFFINE, atol=1e-5)
    assert not image.meta["diagnostics"]["rejection_reasons"]
    assert count_voxels(path) == HU.size


@pytest.mark.parametrize("name", INVALID_FILES)
def test_invalid_file_is_named_and_no_fallback_reader_accepts_it(tmp_path, name):
    content, cause = INVALID_FILES[name]
    with pytest.raises(InputError, match=cause) as error:
        LoadImage(ScanReader())(write_files(tmp_path, name, content))
    assert name in str(error.value)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("declared.nii", encode_nifti(dim=[3, 900, 900, 900, 1, 1, 1, 1])),
        ("declared.nii.gz", gzip.compress(encode_nifti(dim=[3, 900, 900, 900, 1, 1, 1, 1]))),
        ("declared.nrrd", encode_nrrd(encoding="bzip2", fields={"sizes": "500 500 500"})),
        ("declared.mha", encode_metaimage(encoding="zlib", DimSize="900 900 900")),
        ("extension.nii.gz", gzip.compress(encode_nifti(vox_offset=2**30))),
        ("expanding.nrrd", encode_nrrd(np.zeros((400, 400, 100), "i2"), encoding="gzip", fields={"sizes": "4 5 6"})),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_size_mismatch_is_reported_without_allocating(tmp_path, name, content):
    path = write_files(tmp_path, name, content)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="damaged"):
            read_scan(path)
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("name", "content"), [("scan.nrrd", encode_nrrd()), ("scan.mha", encode_metaimage())])
def test_header_size_is_limited(tmp_path, monkeypatch, name, content):
    monkeypatch.setattr(voxel_data, "MAX_HEADER_BYTES", 100)
    with pytest.raises(InputError, match="header is damaged or exceeds the limit"):
        read_scan(write_files(tmp_path, name, content))


def test_scan_larger_than_available_memory_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(voxel_data, "get_available_memory_bytes", lambda: HU.nbytes - 1)
    with pytest.raises(InputError, match="memory"):
        read_scan(write_files(tmp_path, "scan.nii", encode_nifti()))


def test_checksum_of_file_backed_nibabel_image_is_validated(tmp_path):
    hu = np.random.default_rng(0).integers(-1000, 1000, (40, 40, 40), np.int16)
    content = bytearray(gzip.compress(encode_nifti(hu), compresslevel=0))
    np.testing.assert_array_equal(read_scan(nib.load(write_files(tmp_path, "scan.nii.gz", content))).voxels, hu)
    content[100_000] ^= 1
    with pytest.raises(InputError, match=r"scan\.nii\.gz.*checksum"):
        read_scan(nib.load(write_files(tmp_path, "scan.nii.gz", content)))


@pytest.mark.parametrize(
    ("name", "content", "field", "phrase"),
    [
        (
            "scan.nii",
            encode_nifti_forms(np.diag([-1, 1, 1, 1]) @ AFFINE, AFFINE),
            "rejection_reasons",
            "left and right",
        ),
        ("scan.nii", encode_nifti(xyzt_units=5), "rejection_reasons", "length unit 5"),
        ("scan.nii", encode_nifti(sform_code=0, qform_code=1, pixdim=[1, -1] + [1] * 6), "rejection_reasons", "pixdim"),
        ("scan.mha", encode_metaimage(TransformMatrix=None, AnatomicalOrientation="LPI"), "rejection_reasons", "LPI"),
        ("scan.mha", encode_metaimage(TransformMatrix=None), "warnings", "assumed to be LPS"),
        ("scan.nii", VALID_FILES["stale qform.nii"], "warnings", "qform and sform differ"),
        ("scan.nrrd", VALID_FILES["centimeters.nrrd"], "warnings", "not millimeters"),
        ("scan.nrrd", encode_nrrd(affine=SHEARED_AFFINE), "warnings", "sheared"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_ambiguous_geometry_is_reported(tmp_path, name, content, field, phrase):
    (message,) = getattr(read_scan(write_files(tmp_path, name, content)).diagnostics, field)
    assert phrase in message


def test_sheared_oblique_affine_is_preserved(tmp_path):
    path = write_files(tmp_path, "scan.nii", encode_nifti_forms(sform=SHEARED_AFFINE))
    np.testing.assert_allclose(read_scan(path).affine, SHEARED_AFFINE, atol=1e-6)


@pytest.mark.parametrize(
    ("box", "value", "field", "phrase"),
    [
        (np.s_[:, :, :2], np.nan, "warnings", "40 NaN voxels around"),
        (np.s_[1:3, 2, 2], np.nan, "rejection_reasons", "2 of its voxels are NaN"),
        (np.s_[:, :, 3], np.nan, "rejection_reasons", "20 of its voxels are NaN"),
        (np.s_[:], np.nan, "rejection_reasons", "120 of its voxels are NaN"),
        (np.s_[0, 0, :3], np.inf, "rejection_reasons", "3 of its voxels are infinite"),
    ],
)
def test_non_finite_voxels_are_reported_without_modifying_input(box, value, field, phrase):
    voxels = HU + 0.4
    voxels[box] = value
    original = voxels.copy()
    scan = read_scan(nib.Nifti1Image(voxels, AFFINE))
    (message,) = getattr(scan.diagnostics, field)
    assert phrase in message
    np.testing.assert_array_equal(scan.voxels, np.where(np.isfinite(original), HU, -1024))
    np.testing.assert_array_equal(voxels, original)


@pytest.mark.parametrize("padding_hu", [-2000, -3024])
def test_padding_below_air_becomes_air(padding_hu):
    assert read_scan(nib.Nifti1Image(np.int16([[[padding_hu, -990]]]), AFFINE)).voxels.tolist() == [[[-1024, -990]]]


@pytest.mark.parametrize(
    ("name", "header"),
    [
        ("scan.mhd", encode_metaimage(data_file="scan.img")),
        ("scan.nrrd", encode_nrrd(fields={"data file": "scan.img"})),
        ("scan.hdr", encode_pair_header()),
    ],
    ids=["MetaImage", "NRRD", "NIfTI"],
)
def test_content_hash_includes_detached_data(tmp_path, name, header):
    hashes = set()
    for voxels in (HU, HU + 1):
        path = write_files(tmp_path, name, (header, {"scan.img": voxels.tobytes("F")}))
        np.testing.assert_array_equal(read_scan(path).voxels, voxels)
        hashes.add(compute_content_hash(path))
    assert len(hashes) == 2
