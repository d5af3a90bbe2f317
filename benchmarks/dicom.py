"""Time to load a 512 x 512 x 330 DICOM series, relative to decoding it with pydicom: python benchmarks/dicom.py"""

import tempfile
import timeit
from pathlib import Path

import numpy as np
import pydicom
from pydicom import uid

from mglia_monai.data import list_inference_cases
from mglia_monai.io.reader import read_scan

SLICE_COUNT = 330
MATRIX_SIZE = 512
PRIVATE_ATTRIBUTE_COUNT = 100  # About as many as a scanner writes.
VARIANTS = (
    ("Uncompressed", uid.ExplicitVRLittleEndian, 0),
    ("JPEG-LS", uid.JPEGLSLossless, 0),
    ("RLE", uid.RLELossless, 0),
    ("Uncompressed, tilted", uid.ExplicitVRLittleEndian, 15),
)


def write_series(
    directory: Path, syntax: uid.UID, tilt_degrees: float, slice_count: int = SLICE_COUNT, sac: bool = False
) -> None:
    """Write a series that shows a noisy cylinder of soft tissue.

    Args:
        directory: an existing directory.
        syntax: the transfer syntax.
        tilt_degrees: the gantry tilt.
        slice_count: the number of files.
        sac: whether to add an artery with an aneurysm, which needs an uncompressed `syntax`.
    """
    y, x = np.indices((MATRIX_SIZE, MATRIX_SIZE)) - MATRIX_SIZE // 2
    noise = np.random.default_rng(0).normal(24, 5, x.shape).clip(0)
    background = (noise + 1040 * (np.hypot(x, y) < 180)).astype(np.uint16)
    dataset = create_slice(background, tilt_degrees)
    if syntax.is_compressed:
        dataset.compress(syntax)
    for index in range(slice_count):
        if sac:
            lumen = (np.hypot(x, y) < 3) | (np.hypot(np.hypot(x - 7, y), index - slice_count // 2) < 6)
            dataset.PixelData = (background + 340 * lumen).astype(np.uint16).tobytes()
        dataset.ImagePositionPatient = [-115, -115, index * 0.5]
        dataset.SOPInstanceUID = uid.generate_uid()
        dataset.save_as(directory / str(index), enforce_file_format=True)


def create_slice(pixels: np.ndarray, tilt_degrees: float) -> pydicom.Dataset:
    """Return a CT image with the 12-bit `pixels`, without a position or an instance UID."""
    tilt = np.radians(tilt_degrees)
    dataset = pydicom.Dataset()
    dataset.file_meta = pydicom.dataset.FileMetaDataset()
    dataset.set_pixel_data(pixels, "MONOCHROME2", 12)
    dataset.SOPClassUID = uid.CTImageStorage
    dataset.Modality = "CT"
    dataset.ImageType = ["ORIGINAL", "PRIMARY", "AXIAL"]
    dataset.StudyInstanceUID = uid.generate_uid()
    dataset.SeriesInstanceUID = uid.generate_uid()
    dataset.PixelSpacing = [0.45, 0.45]
    dataset.SliceThickness = 0.5
    dataset.RescaleSlope = 1
    dataset.RescaleIntercept = -1024
    dataset.ImageOrientationPatient = np.round([1, 0, 0, 0, np.cos(tilt), -np.sin(tilt)], 6).tolist()
    for element in range(PRIVATE_ATTRIBUTE_COUNT):
        dataset.private_block(0x0019, "benchmark", create=True).add_new(element, "DS", element)
    return dataset


def measure_loading(directory: Path) -> list[float]:
    """Return the seconds for pydicom's decoding, for `read_scan`, and for listing followed by `read_scan`."""
    loaders = (
        lambda: [pydicom.dcmread(file).pixel_array for file in directory.iterdir()],
        lambda: read_scan(directory),
        lambda: read_scan(list_inference_cases(directory)[0]["image"]),
    )
    return [min(timeit.repeat(load, number=1, repeat=3)) for load in loaders]


def main() -> None:
    print(f"{'':22}{'pydicom':>9}{'read_scan':>11}{'list, then read':>17}")
    for name, syntax, tilt_degrees in VARIANTS:
        with tempfile.TemporaryDirectory() as directory:
            write_series(Path(directory), syntax, tilt_degrees)
            reference_s, read_s, batch_s = measure_loading(Path(directory))
        print(f"{name:22}{reference_s:7.2f} s{read_s / reference_s:10.2f}x{batch_s / reference_s:16.2f}x", flush=True)


if __name__ == "__main__":
    main()
