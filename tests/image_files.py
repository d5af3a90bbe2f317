"""Writers of NIfTI, NRRD and MetaImage files that follow the formats' specifications and use no product code."""

import bz2
import gzip
import zlib

import nibabel as nib
import numpy as np

HU = np.arange(-1000, 1400, 20, dtype=np.int16).reshape(4, 5, 6)
AFFINE = np.array([[0, -0.6, 0, 10], [-0.5, 0, 0, 20], [0, 0, 0.8, 30], [0, 0, 0, 1]])
RAS_TO_LPS = np.diag([-1.0, -1, 1, 1])

NRRD_TYPES = {"i2": "short", "i4": "int32", "f4": "float", "f8": "double"}
METAIMAGE_TYPES = {"i2": "MET_SHORT", "i4": "MET_INT", "f4": "MET_FLOAT", "f8": "MET_DOUBLE"}
COMPRESSORS = {
    "raw": bytes,
    "gzip": lambda content: gzip.compress(content, mtime=0),
    "bzip2": bz2.compress,
    "zlib": zlib.compress,
}


def encode_voxels(voxels, encoding):
    if encoding == "text":
        return " ".join(map(str, voxels.ravel("F"))).encode()
    return COMPRESSORS[encoding](voxels.tobytes("F"))


def encode_nifti(voxels=HU, affine=AFFINE, image_class=nib.Nifti1Image, dtype=None, **fields):
    """Return a single-file NIfTI image in the byte order of `voxels`. `fields` overwrite the header unvalidated."""
    header_class = image_class.header_class
    header = header_class(endianness=voxels.dtype.str[0])
    content = image_class(voxels, affine, header, dtype=dtype or voxels.dtype).to_bytes()
    header = header_class(content[: header_class.sizeof_hdr], check=False)
    for name, value in fields.items():
        header[name] = value
    return header.binaryblock + content[header_class.sizeof_hdr :]


def encode_nifti_forms(qform=None, sform=None, sform_code="scanner", unit="mm"):
    image = nib.Nifti1Image(HU, None)
    image.set_qform(qform, code=int(qform is not None))
    image.set_sform(sform, code=0 if sform is None else sform_code)
    image.header.set_xyzt_units(unit)
    return image.to_bytes()


def encode_nrrd(voxels=HU, affine=AFFINE, encoding="raw", fields=None):
    """Return a NRRD file. A value of None in `fields` removes the field, and `data file` omits the voxels."""
    *steps, origin = ("({!r},{!r},{!r})".format(*column.tolist()) for column in (RAS_TO_LPS @ affine)[:3].T)
    header = {
        "type": NRRD_TYPES[voxels.dtype.str[1:]],
        "dimension": voxels.ndim,
        "space": "left-posterior-superior",
        "sizes": format_numbers(voxels.shape),
        "endian": "big" if voxels.dtype.str[0] == ">" else "little",
        "encoding": encoding,
        "space directions": " ".join(steps),
        "space origin": origin,
    } | (fields or {})
    text = "".join(f"{name}: {value}\n" for name, value in header.items() if value is not None)
    return f"NRRD0004\n{text}\n".encode() + (b"" if "data file" in header else encode_voxels(voxels, encoding))


def encode_metaimage(voxels=HU, affine=AFFINE, encoding="raw", data_file="LOCAL", **fields):
    """Return a MetaImage file. A value of None in `fields` removes the field."""
    lps_affine = RAS_TO_LPS @ affine
    spacing = np.linalg.norm(lps_affine[:3, :3], axis=0)
    header = {
        "ObjectType": "Image",
        "NDims": 3,
        "BinaryData": encoding != "text",
        "BinaryDataByteOrderMSB": voxels.dtype.str[0] == ">",
        "CompressedData": encoding in ("zlib", "gzip"),
        "TransformMatrix": format_numbers((lps_affine[:3, :3] / spacing).T),
        "Offset": format_numbers(lps_affine[:3, 3]),
        "ElementSpacing": format_numbers(spacing),
        "DimSize": format_numbers(voxels.shape),
        "ElementType": METAIMAGE_TYPES[voxels.dtype.str[1:]],
        **fields,
        "ElementDataFile": data_file,
    }
    text = "".join(f"{name} = {value}\n" for name, value in header.items() if value is not None)
    return text.encode() + (encode_voxels(voxels, encoding) if data_file == "LOCAL" else b"")


def format_numbers(values):
    return " ".join(map(repr, np.ravel(values).tolist()))
