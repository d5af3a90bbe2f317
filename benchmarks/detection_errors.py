"""Draw false negatives and top-scoring false positives: python benchmarks/detection_errors.py RESULTS LABELS OUT.png

Each tile has three orthogonal slices, 24 mm wide. Label contours are green, and prediction contours are red.
"""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageOps

from mglia_monai.data.case_labels import read_case_label
from mglia_monai.data.scan_finder import create_scan_finder
from mglia_monai.data.selection import list_ground_truth_cases
from mglia_monai.evaluation.prediction_scores import PredictionScores
from mglia_monai.evaluation.predictions import PredictionSet
from mglia_monai.geometry.lesions import find_lesions
from mglia_monai.io.reader import read_scan
from mglia_monai.metrics.comparison import Comparison
from mglia_monai.records.candidates import Candidate, transfer_scores
from mglia_monai.reports.reformat import render_overlay

_SIZE_PIXELS = 120
_PIXEL_MM = 0.2
_CAPTION_PIXELS = 16
_GAP_PIXELS = 8
_COLUMN_COUNT = 3
_PALETTE_SIZE = 64
_ERROR_TYPES = ("False negative", "False positive")


class DetectionError(NamedTuple):
    """An error of one of `_ERROR_TYPES`. `score` is the highest score of the predictions that overlap it."""

    error_type: str
    score: float
    tile: Image.Image


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("results", "labels", "output"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--max-count", type=int, default=12, help="of each type of error")
    options = parser.parse_args()
    errors = sorted(find_errors(options.results, options.labels), key=lambda error: -error.score)
    tiles = []
    for error_type in _ERROR_TYPES:
        tiles += [error.tile for error in errors if error.error_type == error_type][: options.max_count]
    if not tiles:
        raise SystemExit("There are no false negatives and no false positives.")
    width, height = (size + _GAP_PIXELS for size in tiles[0].size)
    row_count = math.ceil(len(tiles) / _COLUMN_COUNT)
    montage = Image.new("RGB", (_COLUMN_COUNT * width - _GAP_PIXELS, row_count * height - _GAP_PIXELS))
    for index, tile in enumerate(tiles):
        row, column = divmod(index, _COLUMN_COUNT)
        montage.paste(tile, (column * width, row * height))
    montage.quantize(_PALETTE_SIZE, Image.Quantize.MAXCOVERAGE).save(options.output, optimize=True)


def find_errors(results: Path, labels: Path) -> Iterator[DetectionError]:
    """Yield the errors of a result directory on the labeled cases."""
    find_scan = create_scan_finder(results)
    predictions = PredictionSet(results.name, results)
    for case in list_ground_truth_cases(labels):
        prediction = predictions.find_for_scan(case["case"], fingerprint=None)
        scan = read_scan(find_scan(case["case"])["image"])
        label = read_case_label(case, scan).aneurysm_mask
        mask = prediction.read_mask(None).aneurysm_mask.reorient()
        comparison = Comparison(find_lesions(label), find_lesions(mask))
        scores = PredictionScores(prediction, mask, ignored_mask=None)
        scored_lesions = zip(comparison.predictions, scores.score_lesions(comparison.predictions) or [], strict=True)
        candidates = [Candidate(*scored_lesion) for scored_lesion in scored_lesions] + scores.subthreshold_candidates
        false_negatives = [
            lesion
            for index, lesion in enumerate(comparison.ground_truth)
            if index not in comparison.ground_truth_matches
        ]
        false_positives = [comparison.predictions[index] for index in comparison.false_positives]
        for error_type, lesions in zip(_ERROR_TYPES, (false_negatives, false_positives), strict=True):
            for lesion, score in zip(lesions, transfer_scores(candidates, lesions), strict=True):
                overlay = render_overlay(scan, label, mask, lesion.center_mm, _SIZE_PIXELS, _PIXEL_MM)
                tile = ImageOps.expand(overlay, (0, _CAPTION_PIXELS, 0, 0))
                caption = f"{error_type}, {lesion.max_diameter_mm:.1f} mm, score {score or 0:.2f} ({case['case']})"
                ImageDraw.Draw(tile).text((2, 1), caption, font_size=12)
                yield DetectionError(error_type, score or 0, tile)


if __name__ == "__main__":
    main()
