"""Builders of standard-conformant DICOM files that use none of this package's code. All identifiers are fictitious."""

import copy

import imagecodecs
import numpy as np
import pydicom
from pydicom import Dataset, uid
from pydicom.encaps import encapsulate

IDENTIFIERS = {
    "PatientName": "Quimby^Zelda",
    "PatientID": "MRN7731902",
    "PatientBirthDate": "19610203",
    "AccessionNumber": "ACC55120",
}
AXIAL = (1, 0, 0, 0, 1, 0)
Z_POSITIONS_MM = np.arange(36) * 0.625
COMPRESSED_SYNTAXES = (uid.JPEGLosslessSV1, uid.JPEGLSLossless, uid.JPEG2000Lossless, uid.RLELossless)


def make_uid(*seeds):
    return uid.generate_uid(entropy_srcs=[repr(seeds)])


def compute_pixel_positions(dataset):
    """Return the LPS position of each pixel, (row, column, 3), by equation C.7.6.2.1-1 of PS3.3."""
    row_cosines, column_cosines = np.reshape(dataset.ImageOrientationPatient, (2, 3)).astype(float)
    rows, columns = np.indices((dataset.Rows, dataset.Columns))[..., None]
    row_spacing_mm, column_spacing_mm = map(float, dataset.PixelSpacing)
    origin_mm = np.array(dataset.ImagePositionPatient, float)
    return origin_mm + columns * column_spacing_mm * row_cosines + rows * row_spacing_mm * column_cosines


def compute_ramp_hu(lps_mm):
    """Return a linear function of position, which linear interpolation reproduces exactly."""
    return lps_mm @ [9, -6, 14] + 100


def make_vessel_phantom(lumen_hu):
    """Return a function of LPS position: soft tissue around a 4 mm vessel along z, with air at x > 6 mm."""

    def compute_hu(lps_mm):
        tissue_hu = np.where(lps_mm[..., 0] > 6, -1000, 40)
        return np.where(np.hypot(lps_mm[..., 0] + 3, lps_mm[..., 1]) < 2, lumen_hu, tissue_hu)

    return compute_hu


def make_series(
    hu=compute_ramp_hu,
    z_positions_mm=Z_POSITIONS_MM,
    number=2,
    study=1,
    shape=(32, 36),
    spacing=(0.5, 0.4),
    orientation=AXIAL,
    corner=(-7, -8),
    rescale=lambda index: (1, -1024),
    dtype="<u2",
    **attributes,
):
    """Return one CT dataset for each of `z_positions_mm`.

    Args:
        hu: a function of LPS position, or an array of shape (slice, row, column).
        rescale: returns the slope and the intercept for a slice index.
        attributes: DICOM attributes that override the defaults.
    """
    datasets = []
    for index, z_mm in enumerate(z_positions_mm):
        slope, intercept = rescale(index)
        dataset = Dataset()
        dataset.update(
            {
                **IDENTIFIERS,
                "PatientSex": "F",
                "StudyID": "1",
                "StudyDate": "20200102",
                "StudyTime": "101112",
                "ReferringPhysicianName": "",
                "Modality": "CT",
                "SOPClassUID": uid.CTImageStorage,
                "SOPInstanceUID": make_uid(study, number, index),
                "StudyInstanceUID": make_uid(study),
                "SeriesInstanceUID": make_uid(study, number),
                "FrameOfReferenceUID": make_uid(study, "frame"),
                "PositionReferenceIndicator": "",
                "SeriesNumber": number,
                "InstanceNumber": index + 1,
                "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
                "ImageOrientationPatient": np.round(orientation, 7).tolist(),
                "ImagePositionPatient": np.round([*corner, z_mm], 4).tolist(),
                "PixelSpacing": np.round(spacing, 6).tolist(),
                "SliceThickness": 0.625,
                "Rows": shape[0],
                "Columns": shape[1],
                "SamplesPerPixel": 1,
                "PhotometricInterpretation": "MONOCHROME2",
                "BitsAllocated": 16,
                "BitsStored": 16,
                "HighBit": 15,
                "PixelRepresentation": int("i" in dtype),
                "RescaleSlope": slope,
                "RescaleIntercept": intercept,
            }
        )
        slice_hu = hu(compute_pixel_positions(dataset)) if callable(hu) else hu[index]
        dataset.PixelData = np.rint((slice_hu - intercept) / slope).astype(dtype).tobytes()
        dataset.update(attributes)
        datasets.append(dataset)
    return datasets


def make_series_from_image(image, **options):
    """Return the series for a nibabel image whose axes are stored in LPS order."""
    spacing_mm = [float(size) for size in image.header.get_zooms()]
    corner_mm = image.affine[:3, 3] * (-1, -1, 1)
    return make_series(
        np.asarray(image.dataobj).T,
        corner_mm[2] + spacing_mm[2] * np.arange(image.shape[2]),
        shape=image.shape[1::-1],
        spacing=spacing_mm[1::-1],
        corner=corner_mm[:2],
        **options,
    )


def make_tilted_orientation(degrees):
    """Return `ImageOrientationPatient` for a gantry tilt."""
    return (1, 0, 0, 0, np.cos(np.radians(degrees)), -np.sin(np.radians(degrees)))


def convert_to_enhanced(datasets):
    """Return a list of one Enhanced CT dataset whose frames are `datasets`, in order."""
    enhanced = copy.deepcopy(datasets[0])

    def move_to_functional_groups(dataset, **keywords_by_sequence):
        groups = Dataset()
        for sequence, keywords in keywords_by_sequence.items():
            item = Dataset()
            item.update({keyword: dataset[keyword].value for keyword in keywords})
            setattr(groups, sequence, [item])
            for keyword in keywords:
                enhanced.pop(keyword, None)
        return groups

    enhanced.SharedFunctionalGroupsSequence = [
        move_to_functional_groups(
            datasets[0],
            PlaneOrientationSequence=["ImageOrientationPatient"],
            PixelMeasuresSequence=["PixelSpacing", "SliceThickness"],
        )
    ]
    enhanced.PerFrameFunctionalGroupsSequence = [
        move_to_functional_groups(
            dataset,
            PlanePositionSequence=["ImagePositionPatient"],
            PixelValueTransformationSequence=["RescaleSlope", "RescaleIntercept"],
        )
        for dataset in datasets
    ]
    enhanced.SOPClassUID = uid.EnhancedCTImageStorage
    enhanced.NumberOfFrames = len(datasets)
    enhanced.PixelData = b"".join(dataset.PixelData for dataset in datasets)
    return [enhanced]


def _copy_with_file_meta(dataset):
    dataset = copy.deepcopy(dataset)
    dataset.file_meta = pydicom.dataset.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    return dataset


def _encode_jpeg_lossless(frame):
    return imagecodecs.jpeg8_encode(frame.view("u2"), lossless=True, bitspersample=16)


def write_series(directory, datasets, syntax=uid.ExplicitVRLittleEndian, encode_frame=None):
    """Add `datasets` to `directory` as shuffled files without an extension, and return `directory`.

    `encode_frame` returns the codestream for a (row, column) array. By default pydicom encodes, with other libraries
    than those that the package decodes with.
    """
    directory.mkdir(parents=True, exist_ok=True)
    first_number = len(list(directory.iterdir()))
    if syntax == uid.JPEGLosslessSV1:  # pydicom has no encoder for it.
        encode_frame = encode_frame or _encode_jpeg_lossless
    numbers = first_number + np.random.default_rng(0).permutation(len(datasets))
    for number, dataset in zip(numbers, map(_copy_with_file_meta, datasets), strict=True):
        if encode_frame:
            dtype = "<i2" if dataset.PixelRepresentation else "<u2"
            frames = np.frombuffer(dataset.PixelData, dtype).reshape(-1, dataset.Rows, dataset.Columns)
            dataset.PixelData = encapsulate([bytes(encode_frame(frame)) for frame in frames])
            dataset["PixelData"].VR = "OB"
        elif syntax.is_compressed:
            dataset.compress(syntax, generate_instance_uid=False)
        dataset.file_meta.TransferSyntaxUID = syntax
        dataset.save_as(directory / f"I{number}", enforce_file_format=True)
    return directory


def write_segmentation(path, datasets, masks, segmentation_type="BINARY"):
    """Write a Segmentation of `datasets`, and return `path`. `masks` maps segment names to (slice, row, column)."""
    import highdicom as hd
    from pydicom.sr.codedict import codes

    segments = [
        hd.seg.SegmentDescription(number, name, codes.SCT.Tissue, codes.SCT.Tissue, "MANUAL")
        for number, name in enumerate(masks, 1)
    ]
    segmentation = hd.seg.Segmentation(
        source_images=[_copy_with_file_meta(dataset) for dataset in datasets],
        pixel_array=np.stack(list(masks.values()), -1).astype(np.uint8),
        segmentation_type=segmentation_type,
        segment_descriptions=segments,
        series_instance_uid=hd.UID(),
        series_number=99,
        sop_instance_uid=hd.UID(),
        instance_number=1,
        manufacturer="test",
        manufacturer_model_name="test",
        software_versions="1",
        device_serial_number="1",
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    segmentation.save_as(path)
    return path
