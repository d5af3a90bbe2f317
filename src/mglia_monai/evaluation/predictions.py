"""Prediction sets: result directories of `mglia segment`, and other tools' directories of masks."""

import logging
import shutil
import tempfile
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from mglia_monai.io.filenames import (
    derive_case_name,
    index_by_case_name,
    is_image_file,
    list_image_files,
    strip_extension,
)
from mglia_monai.io.labels import LabelMap, read_label_image
from mglia_monai.records.case_files import CaseFiles
from mglia_monai.records.findings_file import FindingsFile
from mglia_monai.records.mask_origin import MaskOrigin
from mglia_monai.utils.errors import InputError

PRED_VALUES_OPTION = "--pred-values"

_MASK_SUFFIX = "_seg"
_PROBABILITY_SUFFIX = "_prob"
_VESSELS_SUFFIX = "_vessels"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prediction:
    """One scan's prediction.

    Attributes:
        name: its case name in the prediction set.
        mask_path: the mask. For a corrected result, it is the mask from before the correction.
        probability_path: the probability map, if one was saved.
        result: the `findings.json` that describes `mask_path`; None for another tool's mask.
        is_corrected: whether a person has since corrected the mask.
    """

    name: str
    mask_path: Path
    probability_path: Path | None
    result: FindingsFile | None = None
    is_corrected: bool = False

    def read_mask(self, values: Sequence[int] | None) -> LabelMap:
        """Read the mask on its own grid. `values` are those that mean aneurysm, if it has several classes."""
        if self.is_corrected and not self.mask_path.is_file():
            raise InputError(
                f"its mask was corrected, and the original, {self.mask_path}, is missing; "
                "restore it, or segment the scan into another directory"
            )
        if is_image_file(self.mask_path):
            return read_label_image(self.mask_path, values, PRED_VALUES_OPTION)
        with tempfile.TemporaryDirectory() as directory:  # The backup mask lacks the suffix that selects the reader.
            path = shutil.copyfile(self.mask_path, Path(directory) / "backup_mask.nii.gz")
            return read_label_image(path, values, PRED_VALUES_OPTION)


class PredictionSet:
    """The predictions in one directory: `<case>/<case>_seg`, `<case>_seg` or `<case>`, with `<case>_prob` beside it.

    Args:
        name: the name under which its metrics are reported.
        directory: the directory.

    Raises:
        InputError: if `directory` is not a directory, or a `findings.json` in it is damaged.
    """

    def __init__(self, name: str, directory: Path) -> None:
        if not directory.is_dir():
            raise InputError(f"--pred {directory} is not a directory")
        self.name = name
        self._top_level_files = _index_files(list_image_files(directory))
        self._predictions: dict[str, Prediction | None] = {}
        for case_directory in sorted(directory.glob("[!.]*/")):
            files = CaseFiles(case_directory)
            # After a failure, a model's mask is that of a previous run.
            if files.failure.exists() and not files.has_user_mask:
                self._predictions[files.case] = None
            elif prediction := _find_case_prediction(files):
                self._predictions[files.case] = prediction
        self._by_fingerprint = defaultdict(list)
        for prediction in self._predictions.values():
            if prediction and prediction.result:
                self._by_fingerprint[prediction.result.scan.fingerprint].append(prediction)

    @property
    def has_fingerprints(self) -> bool:
        """Whether any prediction records the fingerprint of its scan."""
        return bool(self._by_fingerprint)

    def find_by_name(self, name: str) -> Prediction | None:
        """Return the prediction of the case `name`; None if there is none, or the case failed."""
        if name in self._predictions:
            return self._predictions[name]
        return _find_files(name, self._top_level_files)

    def find_for_scan(self, name: str, fingerprint: str | None) -> Prediction:
        """Return the prediction for a labeled scan: by `name`, unless the fingerprints identify another one.

        Raises:
            InputError: if the scan has no prediction.
        """
        prediction = self.find_by_name(name)
        if prediction and (fingerprint is None or not prediction.result):
            return prediction
        matches = self._by_fingerprint.get(fingerprint, []) if fingerprint else []
        if prediction and prediction in matches:
            return prediction
        if len(matches) == 1:
            logger.info(
                "%s: the scan of %s has the result %s, which is scored for it.", self.name, name, matches[0].name
            )
            return matches[0]
        if prediction:
            raise InputError(
                "the result of that name was made from another scan (the fingerprints differ); "
                "segment the dataset's scan, or correct --pred or --truth"
            )
        raise InputError("there is no prediction for it; segment its scan, or pass it to --exclude")

    def list_unmatched(self, matched_names: Collection[str]) -> list[str]:
        """Return the names of the predictions that are not in `matched_names`."""
        names = {name for name, prediction in self._predictions.items() if prediction}
        matched_stems = {f"{name}{suffix}" for name in matched_names for suffix in ("", _MASK_SUFFIX)}
        matched_paths = {path for stem, path in self._top_level_files.items() if stem in matched_stems}
        for path in set(self._top_level_files.values()) - matched_paths:
            if not (stem := strip_extension(path)).endswith((_PROBABILITY_SUFFIX, _VESSELS_SUFFIX)):
                names.add(stem.removesuffix(_MASK_SUFFIX))
        return sorted(names - set(matched_names))


def open_prediction_sets(directories: Sequence[str | Path]) -> list[PredictionSet]:
    """Return a prediction set for each directory, named after it.

    Equal names are numbered by position, because the parent directories must not appear in the outputs.

    Raises:
        InputError: if a directory is repeated or invalid.
    """
    paths = [Path(directory).expanduser().resolve() for directory in directories]
    if repeated := [path for path, count in Counter(paths).items() if count > 1]:
        raise InputError(f"--pred lists {repeated[0]} more than once; remove the repetition")
    if len({path.name for path in paths}) == len(paths):
        return [PredictionSet(path.name, path) for path in paths]
    prediction_sets = []
    for number, path in enumerate(paths, 1):
        prediction_sets.append(PredictionSet(f"{path.name} ({number})", path))
        logger.info("%s is reported as '%s'.", path, prediction_sets[-1].name)
    return prediction_sets


def _index_files(paths: Sequence[Path]) -> dict[str, Path]:
    """Index the image files by their stems, and also without nnU-Net's channel suffix."""
    return {derive_case_name(path): path for path in paths} | index_by_case_name(paths, strip_extension)


def _find_files(name: str, paths: dict[str, Path]) -> Prediction | None:
    mask_path = paths.get(f"{name}{_MASK_SUFFIX}") or paths.get(name)
    return None if mask_path is None else Prediction(name, mask_path, paths.get(f"{name}{_PROBABILITY_SUFFIX}"))


def _find_case_prediction(files: CaseFiles) -> Prediction | None:
    paths = [path for path in list_image_files(files.directory) if path.name.startswith(files.case)]
    prediction = _find_files(files.case, _index_files(paths))
    result = files.read_findings()
    if prediction is None or result is None:
        return prediction
    if not files.is_reviewed:
        return Prediction(files.case, prediction.mask_path, prediction.probability_path, result)
    if result.mask_origin == MaskOrigin.CORRECTED:
        original_result = files.read_original_findings() or result
        return Prediction(files.case, files.original_mask, prediction.probability_path, original_result, True)
    return Prediction(files.case, files.backup_mask, prediction.probability_path, result, True)
