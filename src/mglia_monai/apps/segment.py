"""Segmenting scans from Python."""

from collections.abc import Sequence
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import nibabel as nib
from monai.data import MetaTensor
from monai.utils import ImageMetaKey, MetaKeys, SpaceKeys
from nibabel.spatialimages import SpatialImage

from mglia_monai.bundles.configs import compute_settings_hash, get_threshold
from mglia_monai.bundles.loading import Bundles, create_inference_parser
from mglia_monai.bundles.workflow import flatten_config
from mglia_monai.data.inputs import make_scan_case
from mglia_monai.engines.inference import VesselSegmenter, run_inference
from mglia_monai.geometry.grid import LPS_TO_RAS
from mglia_monai.geometry.volume import Volume
from mglia_monai.io.filenames import derive_case_name, is_image_file
from mglia_monai.io.reader import Source, compute_content_hash, read_scan
from mglia_monai.io.scan import Scan
from mglia_monai.records.case import Case
from mglia_monai.records.findings_file import Provenance
from mglia_monai.results.result import Result
from mglia_monai.utils.errors import InputError, unwrap_input_errors

_DEFAULT_CASE_NAME = "scan"


class Segmenter:
    """A bundle, loaded once to segment any number of scans.

    Args:
        bundle: a bundle directory, or a list of them to average; the shipped bundle by default.
        device: such as `"cpu"` or `"cuda:1"`; a GPU by default, if there is one.
        exhaustive: compute every window, including air, face, neck and chest.
        force: accept scans that the suitability check rejects.
        threshold: the score that a finding must exceed; the bundle's by default.

    Raises:
        InputError: if the bundle, the device or the threshold is invalid.

    Example:
        >>> result = Segmenter().segment("scan.nii.gz")  # doctest: +SKIP
        >>> result.findings[0].max_diameter_mm, result.save("results")  # doctest: +SKIP
    """

    def __init__(
        self,
        bundle: Bundles = None,
        device: str | None = None,
        exhaustive: bool = False,
        force: bool = False,
        threshold: float | None = None,
    ) -> None:
        parser = create_inference_parser(
            bundle, device=device, exhaustive=exhaustive or None, force=force or None, threshold=threshold
        )
        config = flatten_config(parser)
        self._settings_sha256 = compute_settings_hash(config)
        self._is_exhaustive = exhaustive
        self.threshold = get_threshold(config)
        with unwrap_input_errors():
            self.preprocessing = parser.get_parsed_content("preprocessing")
            self.network = parser.get_parsed_content("network")
            self.inferer = parser.get_parsed_content("inferer")
            self.postprocessing = parser.get_parsed_content("postprocessing")
            self.metadata = parser.get_parsed_content("metadata")

    def segment(self, scan: Source | MetaTensor, case: str | None = None, save_vessels: bool = False) -> Result:
        """Segment and measure the aneurysms in one scan.

        Args:
            scan: a file, a directory or archive with one DICOM study, a nibabel image, or a MetaTensor in HU of shape
                (X, Y, Z) or (1, X, Y, Z).
            case: the case name; by default, that of the file.
            save_vessels: also compute `Result.vessels`, which `Result.save` then writes.

        Returns:
            The findings, with the mask and the probability map on the scan's grid.

        Raises:
            InputError: if the scan is unreadable or unsuitable.
        """
        source = _make_case(scan)
        if case:
            source["case"] = case
        input_sha256 = None if isinstance(source["image"], SpatialImage) else compute_content_hash(source["image"])
        provenance = Provenance(input_sha256, self._settings_sha256)
        with unwrap_input_errors():
            sample = self._preprocess(read_scan(source["image"]))
            prediction = run_inference(sample, self.network, self.inferer, self.postprocessing)
            result = Result.from_prediction(source, prediction, self.metadata, provenance, self.threshold)
            return result.add_vessels(self._vessel_segmenter.segment(sample["image"])) if save_vessels else result

    def segment_vessels(self, scan: Source | MetaTensor | Scan) -> Volume:
        """Segment the arteries and veins in one scan, without searching for aneurysms.

        Args:
            scan: as for `segment`, or the return value of `read_scan`.

        Returns:
            A uint8 volume on the scan's grid: 0 background, 1 artery, 2 vein.

        Raises:
            InputError: if the scan is unreadable or unsuitable.
        """
        with unwrap_input_errors():
            sample = self._preprocess(scan if isinstance(scan, Scan) else read_scan(_make_case(scan)["image"]))
            return self._vessel_segmenter.segment(sample["image"])

    @cached_property
    def _vessel_segmenter(self) -> VesselSegmenter:
        return VesselSegmenter(self.network, self.inferer, self.metadata, self._is_exhaustive)

    def _preprocess(self, scan: Scan) -> dict[str, Any]:
        # `start=1` skips `LoadImaged`, which calls `read_scan` too but accepts only paths.
        return dict(self.preprocessing({"image": scan.as_tensor()}, start=1))


def segment_files(
    inputs: Sequence[str | Path], output_directory: str | Path, bundle: Bundles = None, **settings: Any
) -> None:
    """Segment a batch, as the bundle's `inference` workflow does.

    Args:
        inputs: the inputs of `list_inference_cases`.
        output_directory: the result directory.
        bundle: a bundle directory, or a list of them to average; the shipped bundle by default.
        **settings: other top-level settings of `inference.json`. None keeps the bundle's value.

    Raises:
        InputError: if an input or a setting is invalid.
        SystemExit: after the last scan, if any scan failed.
    """
    parser = create_inference_parser(
        bundle, dataset_dir=list(map(str, inputs)), output_dir=str(output_directory), **settings
    )
    with unwrap_input_errors():
        parser.get_parsed_content("evaluator").run()


def _make_case(scan: Source | MetaTensor) -> Case:
    if isinstance(scan, MetaTensor):
        path = Path(str(scan.meta.get(ImageMetaKey.FILENAME_OR_OBJ, "")))
        # The name of a DICOM directory often identifies the patient.
        case_name = derive_case_name(path) if is_image_file(path) else _DEFAULT_CASE_NAME
        return {"case": case_name, "image": _convert_tensor(scan)}
    if isinstance(scan, SpatialImage):
        return {"case": derive_case_name(scan.get_filename() or _DEFAULT_CASE_NAME), "image": scan}
    if not all(isinstance(path, str | PathLike) for path in (scan if isinstance(scan, list | tuple) else [scan])):
        raise InputError(
            f"scan must be a path, a nibabel image or a MetaTensor, which have a geometry; got {type(scan).__name__}"
        )
    return make_scan_case(scan)


def _convert_tensor(tensor: MetaTensor) -> nib.Nifti1Image:
    if tensor.ndim < 3 or tensor.shape[:-3].numel() != 1:
        raise InputError(f"scan must have the shape (X, Y, Z) or (1, X, Y, Z); got {tuple(tensor.shape)}")
    volume = Volume.from_tensor(tensor)
    affine = LPS_TO_RAS @ volume.affine if tensor.meta.get(MetaKeys.SPACE) == SpaceKeys.LPS else volume.affine
    return nib.Nifti1Image(volume.voxels, affine, dtype=volume.voxels.dtype)
