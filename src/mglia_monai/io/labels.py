"""Reading a label of any format as a map of `LabelClass` values on its scan's grid."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mglia_monai.geometry.boxes import make_box
from mglia_monai.geometry.grid import Grid
from mglia_monai.geometry.volume import Volume
from mglia_monai.io.dicom.segmentation import read_segmentation
from mglia_monai.io.formats import open_image
from mglia_monai.io.label_names import classify_names
from mglia_monai.io.nifti import list_itk_affines
from mglia_monai.io.reader import is_dicom_source
from mglia_monai.io.scan import Scan
from mglia_monai.io.surfaces import read_surface
from mglia_monai.records.label_classes import LabelClass
from mglia_monai.utils.errors import InputError, wrap_read_errors

LABEL_VALUES_OPTION = "--label_values"

type Classifier = Callable[[Mapping[int, str]], Mapping[int, int]]
"""Maps the name of each value in a label file (empty if unnamed) to its `LabelClass`. Omitted values are background."""

_MAX_VALUE_COUNT = 255

# Where segments overlap, the later class takes precedence.
_CLASS_PRECEDENCE = (LabelClass.VEIN, LabelClass.ARTERY, LabelClass.IGNORED, LabelClass.ANEURYSM)

logger = logging.getLogger(__name__)


class LabelValues(NamedTuple):
    """The values of a label file, for the checks that span a dataset.

    Attributes:
        present: the nonzero values that the file contains or declares as segments.
        unnamed: the aneurysm values among them that the file does not name.
    """

    present: list[int]
    unnamed: list[int]


@dataclass(frozen=True, eq=False)
class LabelMap:
    """A label after reading.

    Attributes:
        classes: a uint8 volume of `LabelClass` values.
        values: the values of the file.
    """

    classes: Volume
    values: LabelValues

    @cached_property
    def aneurysm_mask(self) -> Volume:
        """A boolean volume on the grid of `classes`."""
        voxels = self.classes.voxels
        is_binary = voxels.max() <= LabelClass.ANEURYSM
        return Volume(voxels.view(bool) if is_binary else voxels == LabelClass.ANEURYSM.value, self.classes.affine)

    @cached_property
    def ignored_mask(self) -> Volume | None:
        """The voxels that are excluded from training and scoring, as a boolean volume; None if there are none."""
        if self.classes.voxels.max() < LabelClass.IGNORED:
            return None
        return Volume(self.classes.voxels == LabelClass.IGNORED.value, self.classes.affine)


def read_label_map(
    source: str | Path,
    image: Volume,
    values: Sequence[int] | None = None,
    option: str = LABEL_VALUES_OPTION,
    classifier: Classifier | None = None,
) -> LabelMap:
    """Read a label image, a DICOM Segmentation or an STL surface onto the grid of `image.reorient()`.

    Args:
        source: the label's path.
        image: the scan that it labels.
        values: the values that mean aneurysm; in a file with several layers, segment numbers from 1. By default the
            segment names determine them, and a single unnamed value means aneurysm.
        option: the option with which the user gives `values`, for error messages.
        classifier: replaces the classification by `values` and names.

    Raises:
        InputError: if the file is unreadable, any class is ambiguous, or the label is not on the scan's grid.
    """
    path = Path(source).expanduser()
    if is_dicom_source(path):
        label = _read_dicom_label(path, image, classifier or _create_classifier(values, option))
    elif path.suffix.lower() == ".stl":
        with wrap_read_errors(str(path)):
            label = LabelMap(_convert_mask(read_surface(path, image).reorient()), LabelValues([], []))
    else:
        stored = read_label_image(path, values, option, classifier)
        label = LabelMap(align_label(image, stored.classes), stored.values)
    if classifier is None and values is None and label.values.present and not label.aneurysm_mask.voxels.any():
        logger.warning("Skipped the segments of %s, as none is a nonempty aneurysm; %s selects them.", path, option)
    return label


def read_label_image(
    path: Path,
    values: Sequence[int] | None = None,
    option: str = LABEL_VALUES_OPTION,
    classifier: Classifier | None = None,
) -> LabelMap:
    """Read a NIfTI, NRRD or MetaImage label on its own grid. The arguments and errors are as in `read_label_map`."""
    with wrap_read_errors(str(path)):
        file = open_image(path)
        layers = file.read_layers()
        # The transposes make boolean indexing visit the voxels in memory order.
        foregrounds = [layer.T != 0 for layer in layers]
        layer_values = [_round_values(layer.T[mask]) for layer, mask in zip(layers, foregrounds, strict=True)]
        names = {(segment.layer, segment.value): segment.name for segment in file.segments}
        for layer_index, voxel_values in enumerate(layer_values):
            for value in np.unique(voxel_values[voxel_values != 0]).tolist():
                names.setdefault((layer_index, value), "")
        if len(names) > _MAX_VALUE_COUNT:
            raise InputError(f"it has {len(names)} distinct values, so it is an image and not a label")
        segments = dict(enumerate(names, 1)) if len(layers) > 1 else {segment[1]: segment for segment in names}
        names_by_value = {value: names[segment] for value, segment in segments.items()}
        if values is None and min(segments, default=0) < 0:
            raise InputError(f"it has the negative label value {min(segments)}; select the aneurysms with {option}")
        classes = (classifier or _create_classifier(values, option))(names_by_value)

    voxels = np.zeros_like(layers[0], np.uint8)
    for label_class in _CLASS_PRECEDENCE:
        selected = [segment for value, segment in segments.items() if classes.get(value) == label_class]
        for layer_index, (mask, voxel_values) in enumerate(zip(foregrounds, layer_values, strict=True)):
            if class_values := [value for index, value in selected if index == layer_index]:
                voxels.T[mask] = np.where(np.isin(voxel_values, class_values), np.uint8(label_class), voxels.T[mask])
    return LabelMap(Volume(voxels, file.affine), _summarize_values(names_by_value, classes))


def require_values_present(requested: Sequence[int] | None, label_values: Iterable[LabelValues], option: str) -> None:
    """Check that each value that the user `requested` with `option` occurs in at least one label.

    Raises:
        InputError: if one occurs in none, since it would select no aneurysm.
    """
    present = {value for values in label_values for value in values.present}
    if absent := sorted(set(requested or ()) - present):
        raise InputError(
            f"{option} selects {', '.join(map(str, absent))}, which occurs in no label; "
            f"the nonzero values are: {', '.join(map(str, sorted(present))) or 'none'}"
        )


def align_label(image: Volume, label: Volume) -> Volume:
    """Return `label`, which may be a crop in any storage orientation, on the grid of `image.reorient()`.

    If `image` is a NIfTI `Scan`, `label` may also be in the frame in which ITK-based editors show that scan.

    Raises:
        InputError: if its voxels do not coincide with voxels of `image`, or do so at two different positions.
    """
    label = label.reorient()
    reoriented = image.reorient()
    if reoriented.grid.is_coincident(label.grid):
        return Volume(label.voxels, reoriented.affine)
    if label.voxels.size == 1 and not label.voxels.any():  # 3D Slicer saves an empty segmentation as one voxel.
        return Volume.zeros(reoriented.grid, label.voxels.dtype)
    grids = [image.grid]
    if isinstance(image, Scan) and image.nifti_geometry:
        itk_grids = (Grid(image.grid.shape, affine) for affine in list_itk_affines(image.nifti_geometry))
        grids += [grid for grid in itk_grids if not grid.is_coincident(image.grid)]
    arrays = [voxels for grid in grids if (voxels := _embed_label(label, grid)) is not None]
    if not arrays:
        raise _make_grid_error(reoriented, label)
    if not all(np.array_equal(arrays[0], voxels) for voxels in arrays[1:]):
        raise InputError(
            "the label is a crop that fits both the qform and the sform of its scan, at different voxels; "
            "save it with the scan's full extent"
        )
    return Volume(arrays[0], image.affine).reorient()


def require_same_grid(reference: Volume, other: Volume) -> None:
    """Check that two reoriented volumes have the same shape and voxel positions.

    Raises:
        InputError: if they do not.
    """
    if not reference.grid.is_coincident(other.grid):
        raise _make_grid_error(reference, other)


def _embed_label(label: Volume, grid: Grid) -> np.ndarray | None:
    """Return the reoriented `label` as an array on `grid`, or None if its voxels are not voxels of `grid`."""
    embedded = Volume.zeros(grid, label.voxels.dtype)
    view = embedded.reorient()
    start = np.rint(view.grid.world_to_voxel(label.affine[:3, 3]))
    if start.min() < 0 or (start + label.voxels.shape > view.voxels.shape).any():
        return None
    crop = view.crop(make_box(start, start + label.voxels.shape))
    if not crop.grid.is_coincident(label.grid):
        return None
    crop.voxels[...] = label.voxels
    return embedded.voxels


def _make_grid_error(reference: Volume, other: Volume) -> InputError:
    return InputError(
        f"the grids differ: {_describe_grid(reference)}, against {_describe_grid(other)}; "
        "resample the second to the grid of the first"
    )


def _describe_grid(volume: Volume) -> str:
    spacing_mm = volume.grid.spacing_mm.round(3).tolist()
    return f"{volume.grid.shape} voxels of {spacing_mm} mm from {volume.affine[:3, 3].round(2).tolist()}"


def _create_classifier(values: Sequence[int] | None, option: str) -> Classifier:
    return partial(classify_names, option=option, aneurysm_values=values)


def _read_dicom_label(path: Path, image: Volume, classifier: Classifier) -> LabelMap:
    names: dict[int, str] = {}
    classes: dict[int, int] = {}

    def select_segments(segment_names: dict[int, str], label_class: LabelClass) -> list[int]:
        names.update(segment_names)
        classes.update(classifier(segment_names))
        return [number for number in names if classes.get(number) == label_class]

    def read_class(label_class: LabelClass) -> Volume:
        with wrap_read_errors("the DICOM label", include_cause=False):
            return read_segmentation(path, image, partial(select_segments, label_class=label_class)).reorient()

    volume = _convert_mask(read_class(LabelClass.ANEURYSM))
    for label_class in reversed(_CLASS_PRECEDENCE[:-1]):
        if select_segments(names, label_class):
            volume.voxels[read_class(label_class).voxels & (volume.voxels == 0)] = label_class
    return LabelMap(volume, _summarize_values(names, classes))


def _convert_mask(mask: Volume) -> Volume:
    return Volume(mask.voxels.view(np.uint8), mask.affine)


def _summarize_values(names: Mapping[int, str], classes: Mapping[int, int]) -> LabelValues:
    unnamed = [value for value, name in names.items() if not name and classes.get(value) == LabelClass.ANEURYSM]
    return LabelValues(sorted(names), unnamed)


def _round_values(values: np.ndarray) -> np.ndarray:
    """Round floating-point values, which thresholds an interpolated binary label at 0.5."""
    if not np.isfinite(values).all():
        raise InputError("it has NaN or infinite values")
    return np.rint(values).astype(np.int64) if values.dtype.kind in "fb" else values
