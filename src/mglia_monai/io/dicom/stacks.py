"""Sorting the files of a DICOM file set into series and slice stacks."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mglia_monai.geometry.grid import LPS_TO_RAS
from mglia_monai.io.dicom.acquisitions import MAX_ACQUISITIONS, POSITION_TOLERANCE_MM, separate_acquisitions
from mglia_monai.io.dicom.datasets import ValueCache, suppress_pydicom_warnings
from mglia_monai.io.dicom.files import get_container, walk_files
from mglia_monai.io.dicom.headers import DAMAGED_FILE, Header, Slice, has_dicom_signature, read_header
from mglia_monai.io.dicom.series import Series, merge_series
from mglia_monai.io.filenames import is_image_file
from mglia_monai.utils.errors import InputError
from mglia_monai.utils.hashes import compute_short_hash

SINGLE_SLICE = "a single slice"

_GEOMETRY_TOLERANCE = 1e-3  # For spacings in millimeters and for direction cosines.
_DICOM_SUFFIXES = (".dcm", ".ima", ".dicom")
_CASE_SUFFIX_LENGTH = 6
_NUMBER_IN_NAME = re.compile(r"[\da-f.-]*\d[\da-f-]*")  # A counter, a UID or a UUID.


@dataclass(frozen=True, eq=False)
class SliceStack:
    """The parallel slices of one acquisition of a series, sorted along their normal.

    Attributes:
        series: the series.
        slices: the slices, which may repeat a position.
        files: the files from which the stack can be assembled again, including excluded and damaged ones.
        exclusions: the number of the series' images that are not in `slices`, by cause.
        damaged_files: the cause for each unreadable file in the series' directories.
        has_overlapping_acquisitions: whether `slices` holds several acquisitions that cannot be separated.
        has_varying_patient_id: whether the files disagree on `PatientID`.
    """

    series: Series
    slices: list[Slice] = field(repr=False)
    files: list[str] = field(repr=False)
    exclusions: Counter[str]
    damaged_files: dict[str, str] = field(default_factory=dict, repr=False)
    has_overlapping_acquisitions: bool = False
    has_varying_patient_id: bool = False

    @property
    def normal(self) -> np.ndarray:
        """The unit normal of the slices in RAS, (3,)."""
        return self.slices[0].grid.affine[:3, 2]

    @cached_property
    def origins_mm(self) -> np.ndarray:
        """The position of each slice's first pixel in RAS, (N, 3)."""
        return np.array([image.position_mm for image in self.slices]) @ LPS_TO_RAS[:3, :3]

    @cached_property
    def positions_mm(self) -> np.ndarray:
        """The position of each slice along `normal`, (N,), in ascending order."""
        return self.origins_mm @ self.normal

    @cached_property
    def spacings_mm(self) -> np.ndarray:
        """The distances between consecutive distinct positions."""
        spacings_mm = np.diff(self.positions_mm)
        return spacings_mm[spacings_mm > POSITION_TOLERANCE_MM]

    @cached_property
    def center_z_mm(self) -> np.ndarray:
        """The superior coordinate of each slice's center, (N,)."""
        grid = self.slices[0].grid
        return self.origins_mm[:, 2] + grid.affine[2, :3] @ (np.subtract(grid.shape, 1) / 2)

    @cached_property
    def thickness_mm(self) -> float:
        """The median `SliceThickness`, or the median slice spacing if that is larger."""
        return float(max(np.median([image.thickness_mm for image in self.slices]), np.median(self.spacings_mm)))

    @property
    def location(self) -> str:
        """The directory or archive that holds all of `files`."""
        return os.path.commonpath({get_container(Path(file)) for file in self.files})


class SkippedSeries(NamedTuple):
    """A series that is not a CT volume. `reason` completes the sentence "The series is ..."."""

    series: Series
    location: Path
    reason: str


@dataclass
class FileSet:
    """The contents of DICOM files, directories and ZIP archives.

    Attributes:
        stacks: the CT volumes.
        segmentations: the series of each Segmentation, by file.
        skipped_series: all other series.
        unreadable: the cause for each directory or archive that has damaged files and no stack that reports them.
        ignored_files: the files that are not DICOM.
    """

    stacks: list[SliceStack] = field(default_factory=list)
    segmentations: dict[str, Series] = field(default_factory=dict)
    skipped_series: list[SkippedSeries] = field(default_factory=list)
    unreadable: dict[Path, str] = field(default_factory=dict)
    ignored_files: list[Path] = field(default_factory=list)

    @classmethod
    def from_paths(cls, paths: Iterable[Path]) -> FileSet:
        """Read the headers of the files in `paths`, at any depth. Damaged files are recorded and raise no error."""
        file_set = cls()
        headers, damaged_files = file_set._read_headers(paths)
        headers_by_uid: dict[str, dict[str, Header]] = defaultdict(dict)
        for file, header in headers.items():
            if header.series.modality == "SEG":
                file_set.segmentations[file] = header.series
            else:
                headers_by_uid[header.series.uid_hash][file] = header
        for _, series_headers in sorted(headers_by_uid.items()):
            file_set._add_series(series_headers)
        file_set._attribute_stray_slices(
            {file: header for files in headers_by_uid.values() if len(files) == 1 for file, header in files.items()}
        )
        file_set._attribute_damaged_files(damaged_files)
        return file_set

    def _read_headers(self, paths: Iterable[Path]) -> tuple[dict[str, Header], dict[Path, str]]:
        """Return the header of each readable file, and the cause for each damaged one."""
        headers = {}
        damaged_files = {}
        other_files = []
        cache: ValueCache = {}
        with suppress_pydicom_warnings():
            for path, listing_error in walk_files(paths):
                try:
                    if listing_error:
                        self.unreadable[path.absolute()] = listing_error
                    elif is_image_file(path) or not has_dicom_signature(path):
                        other_files.append(path)
                    elif header := read_header(path, cache):
                        headers[str(path)] = header
                except InputError as error:
                    damaged_files[path] = str(error)
                except PermissionError:
                    damaged_files[path] = "a file cannot be opened (permission denied)"
                except Exception:  # pydicom has no single error type for a damaged file.
                    damaged_files[path] = DAMAGED_FILE
        # An interrupted copy leaves empty or zero-filled files, which only their names reveal as slices.
        slice_patterns = {_get_name_pattern(Path(file)) for file in headers} if other_files else set()
        for path in other_files:
            if path.suffix.lower() in _DICOM_SUFFIXES or _get_name_pattern(path) in slice_patterns:
                damaged_files[path] = "a file that is named like a slice is empty, truncated or damaged"
            else:
                self.ignored_files.append(path)
        return headers, damaged_files

    def _add_series(self, headers: dict[str, Header]) -> None:
        """Add the stacks of the files that share one `SeriesInstanceUID`."""
        stacks = []
        for study_headers in _separate_studies(headers):
            stacks_or_reason = _assemble_stacks(study_headers)
            if isinstance(stacks_or_reason, str):
                series = merge_series([header.series for header in study_headers.values()])
                location = get_container(Path(min(study_headers)))
                self.skipped_series.append(SkippedSeries(series, location, stacks_or_reason))
            else:
                stacks += stacks_or_reason
        for stack in stacks:
            series = stack.series
            if len(stacks) > 1:
                suffix = compute_short_hash(f"{series.study} {series.acquisition}")[:_CASE_SUFFIX_LENGTH]
                series = replace(series, case=f"{series.uid_hash}-{suffix}")
            self.stacks.append(replace(stack, series=series))

    def _attribute_stray_slices(self, single_file_series: dict[str, Header]) -> None:
        """Count a single slice as excluded from a stack if only its `SeriesInstanceUID` sets it apart."""
        strays = defaultdict(list)
        for file, header in single_file_series.items():
            if len(header.slices) == 1:
                strays[_get_series_signature(header.series, header.slices[0])].append(file)
        for index, stack in enumerate(self.stacks):
            if files := strays.get(_get_series_signature(stack.series, stack.slices[0])):
                exclusions = stack.exclusions + Counter({"their SeriesInstanceUID differs": len(files)})
                self.stacks[index] = replace(stack, files=sorted([*stack.files, *files]), exclusions=exclusions)

    def _attribute_damaged_files(self, damaged_files: dict[Path, str]) -> None:
        """Record each damaged file with every stack in its directory, or else under `unreadable`."""
        by_directory: dict[Path, dict[str, str]] = defaultdict(dict)
        for path, cause in damaged_files.items():
            by_directory[path.parent][str(path)] = cause
        attributed = set()
        for index, stack in enumerate(self.stacks if damaged_files else []):
            directories = {Path(file).parent for file in stack.files} & by_directory.keys()
            causes = {file: cause for directory in directories for file, cause in by_directory[directory].items()}
            self.stacks[index] = replace(stack, files=sorted([*stack.files, *causes]), damaged_files=causes)
            attributed |= directories
        for path, cause in damaged_files.items():
            if path.parent not in attributed:
                self.unreadable.setdefault(get_container(path), cause)


def _get_series_signature(series: Series, image: Slice) -> tuple[object, ...]:
    return series.study, series.number, series.description, image.image_type, image.shape, image.orientation


def _get_name_pattern(path: Path) -> tuple[Path, str]:
    return path.parent, _NUMBER_IN_NAME.sub("#", path.name.lower())


def _separate_studies(headers: dict[str, Header]) -> list[dict[str, Header]]:
    """Divide the files of one series UID by study, unless the study UID merely varies from slice to slice."""
    studies: dict[str, dict[str, Header]] = defaultdict(dict)
    for file, header in headers.items():
        studies[header.series.study][file] = header
    volume_count = sum(sum(len(header.slices) for header in study.values()) > 1 for study in studies.values())
    return [studies[name] for name in sorted(studies)] if volume_count > 1 else [headers]


def _assemble_stacks(headers: dict[str, Header]) -> list[SliceStack] | str:
    """Return a stack for each acquisition in the files of one series, or why they are not a CT volume."""
    images = [image for header in headers.values() for image in header.slices]
    if not images:
        modality = next(iter(headers.values())).series.modality
        return "not CT images" if modality == "CT" else f"{modality}, not CT"
    images = [image for image in images if "LOCALIZER" not in image.image_type]
    if not images:
        return "a localizer"
    slices, exclusions = _select_matching_slices(images)
    if not slices:
        return f"unusable, because {next(iter(exclusions))}"

    normal = LPS_TO_RAS[:3, :3] @ slices[0].grid.affine[:3, 2]
    passes = separate_acquisitions(slices, normal)
    files_of_passes = [{image.path for image in images} for images in passes]
    # A case is a list of files, so acquisitions within one multi-frame file cannot be separated.
    shares_files = sum(map(len, files_of_passes)) > len(set().union(*files_of_passes))
    is_inseparable = shares_files or len(passes) > MAX_ACQUISITIONS
    if is_inseparable:
        passes = [slices]
    elif overlap_count := len(slices) - sum(map(len, passes)):
        exclusions["they overlap another acquisition"] = overlap_count

    stacks = []
    for index, images in enumerate(passes):
        files = sorted(headers if len(passes) == 1 else files_of_passes[index])
        series_of_files = [headers[file].series for file in files]
        stacks.append(
            SliceStack(
                series=replace(merge_series(series_of_files), acquisition=index + 1 if len(passes) > 1 else None),
                slices=sorted(images, key=lambda image: float(normal @ image.position_mm)),
                files=files,
                exclusions=exclusions,
                has_overlapping_acquisitions=is_inseparable,
                has_varying_patient_id=len({series.patient_hash for series in series_of_files}) > 1,
            )
        )
    if len(stacks[0].spacings_mm):
        return stacks
    return SINGLE_SLICE if len(slices) == 1 else "a time series of one slice"


def _select_matching_slices(images: list[Slice]) -> tuple[list[Slice], Counter[str]]:
    """Return the valid images of the most common size and orientation, and the number of the others by cause."""
    exclusions = Counter(image.defect for image in images if image.defect)
    images = [image for image in images if not image.defect]
    if not images:
        return [], exclusions
    # The defaults of 1 and 0 apply only if no image has the attribute, or one slice would have other units.
    for index, keyword in enumerate(("RescaleSlope", "RescaleIntercept")):
        rescaled = [image for image in images if image.rescale[index] is not None]
        if 0 < len(rescaled) < len(images):
            exclusions[f"{keyword} is missing"] = len(images) - len(rescaled)
            images = rescaled

    geometries = [(*image.shape, *image.spacing_mm, *image.orientation) for image in images]
    counts = Counter(geometries)
    reference = max(counts, key=lambda geometry: (counts[geometry], geometry))
    matching = {geometry for geometry in counts if np.abs(np.subtract(geometry, reference)).max() < _GEOMETRY_TOLERANCE}
    slices = [image for image, geometry in zip(images, geometries, strict=True) if geometry in matching]
    if len(slices) < len(images):
        exclusions["their size, spacing or orientation differs"] = len(images) - len(slices)
    return slices, exclusions
