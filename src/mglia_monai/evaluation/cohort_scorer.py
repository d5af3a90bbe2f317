"""Pairing each labeled scan with its predictions, scoring the pairs, and validating the cohort as a whole."""

import logging
from collections.abc import Collection, Sequence

from tqdm import tqdm

from mglia_monai.data.case_labels import validate_label_values
from mglia_monai.data.selection import find_case_errors
from mglia_monai.evaluation.case_score import CaseScore, score_case
from mglia_monai.evaluation.ground_truth import GroundTruthCase
from mglia_monai.evaluation.predictions import PRED_VALUES_OPTION, Prediction, PredictionSet
from mglia_monai.io.labels import require_values_present
from mglia_monai.io.reader import read_scan
from mglia_monai.metrics.protocols import ScoringProtocol
from mglia_monai.utils.errors import InputError

logger = logging.getLogger(__name__)


class CohortScorer:
    """Scores several prediction sets on the same cases.

    Args:
        prediction_sets: the prediction sets, with distinct names.
        protocol: the scoring protocol.
        pred_values: the mask values that mean aneurysm. They do not apply to result directories, whose masks are
            binary, if another tool's masks are among the prediction sets.

    Attributes:
        training_case_names: the cases that were excluded because any of the weights were trained on them.
        validation_case_names: the scored cases on which any of the weights were validated.
    """

    def __init__(
        self, prediction_sets: Sequence[PredictionSet], protocol: ScoringProtocol, pred_values: Sequence[int] | None
    ) -> None:
        self._prediction_sets = prediction_sets
        self._protocol = protocol
        external_sets = [predictions for predictions in prediction_sets if not predictions.has_fingerprints]
        self._pred_values = {predictions.name: pred_values for predictions in external_sets or prediction_sets}
        self._scores: dict[str, list[CaseScore]] = {predictions.name: [] for predictions in prediction_sets}
        self._matched_names: dict[str, set[str]] = {predictions.name: set() for predictions in prediction_sets}
        self.training_case_names: list[str] = []
        self.validation_case_names: list[str] = []

    def score_cases(
        self, cases: Sequence[GroundTruthCase], excluded_names: Collection[str]
    ) -> dict[str, list[CaseScore]]:
        """Return the scores of `cases` by prediction set name, and log what was not scored.

        Args:
            cases: the ground truth.
            excluded_names: the cases that the user excluded, whose predictions need no mention.

        Raises:
            InputError: with a line for each invalid case.
        """
        self._require_predictions(cases)
        errors = []
        for case in tqdm(cases, "Scoring", unit="scan", disable=None):
            try:
                self._score_case(case)
            except InputError as error:
                errors.append(str(error))
        if errors:
            raise InputError("\n".join(errors))
        if len(self.training_case_names) == len(cases):
            raise InputError("the weights were trained on every scan of --truth; pass scans that they have not seen")
        for predictions in self._prediction_sets:
            self._validate_values(predictions.name)
            self._log_notes(predictions, excluded_names)
        if self.training_case_names:
            logger.info("Excluded, because the weights were trained on them: %s.", ", ".join(self.training_case_names))
        return self._scores

    def _require_predictions(self, cases: Sequence[GroundTruthCase]) -> None:
        """Report missing predictions before any scan is read, unless a fingerprint could still identify them."""
        for predictions in self._prediction_sets:
            missing_names = [
                case["case"]
                for case in cases
                if predictions.find_by_name(case["case"]) is None
                and not (predictions.has_fingerprints and _has_scan(case))
            ]
            if missing_names:
                message = f"{predictions.name} has no prediction for {', '.join(missing_names)}"
                if unmatched_names := predictions.list_unmatched({case["case"] for case in cases}):
                    message += f" (its predictions {', '.join(unmatched_names)} have no label)"
                raise InputError(f"{message}; segment those scans, correct the names, or pass them to --exclude")

    def _score_case(self, case: GroundTruthCase) -> None:
        context = case["case"]
        try:
            scan = None
            if _has_scan(case) and any(predictions.has_fingerprints for predictions in self._prediction_sets):
                scan = read_scan(case["image"])
            fingerprint = None if scan is None else scan.compute_fingerprint()
            paired = {}
            for predictions in self._prediction_sets:
                context = f"{case['case']} in {predictions.name}"
                paired[predictions.name] = self._pair_prediction(predictions, case["case"], fingerprint)
            scan_infos = [prediction.result.scan for prediction in paired.values() if prediction.result]
            if any(scan_info.is_training_scan for scan_info in scan_infos):
                self.training_case_names.append(case["case"])
                return
            if any(scan_info.is_validation_scan for scan_info in scan_infos):
                self.validation_case_names.append(case["case"])
            for name, prediction in paired.items():
                context = f"{case['case']} in {name}"
                self._scores[name].append(
                    score_case(case, prediction, self._protocol, self._pred_values.get(name), scan)
                )
        except InputError as error:
            raise InputError(f"{context}: {error}") from error

    def _pair_prediction(self, predictions: PredictionSet, case_name: str, fingerprint: str | None) -> Prediction:
        prediction = predictions.find_for_scan(case_name, fingerprint)
        if prediction.name in self._matched_names[predictions.name]:
            raise InputError(
                f"the result {prediction.name} also belongs to another case, whose scan has the same fingerprint; "
                "pass the duplicate to --exclude, or segment both"
            )
        self._matched_names[predictions.name].add(prediction.name)
        return prediction

    def _validate_values(self, name: str) -> None:
        scores = self._scores[name]
        label_values = {score.case["case"]: score.label_values for score in scores if score.label_values is not None}
        if label_values:
            validate_label_values([score.case for score in scores], label_values)
        try:
            require_values_present(
                self._pred_values.get(name), [score.mask_values for score in scores], PRED_VALUES_OPTION
            )
        except InputError as error:
            raise InputError(f"{name}: {error}") from error

    def _log_notes(self, predictions: PredictionSet, excluded_names: Collection[str]) -> None:
        name = predictions.name
        scores = self._scores[name]
        if unmatched_names := predictions.list_unmatched(self._matched_names[name] | set(excluded_names)):
            logger.warning("%s: not scored, as no selected label matches them: %s.", name, ", ".join(unmatched_names))
        if corrected_names := [score.case["case"] for score in scores if score.prediction.is_corrected]:
            logger.info("%s: scored the masks from before their correction: %s.", name, ", ".join(corrected_names))
        incomplete_names = [score.case["case"] for score in scores if score.histograms is None]
        if 0 < len(incomplete_names) < len(scores):
            logger.warning(
                "%s has no probability map for %s, so voxel AUC and AP are undefined.",
                name,
                ", ".join(incomplete_names),
            )


def _has_scan(case: GroundTruthCase) -> bool:
    return "image" in case and not find_case_errors([case], "image")
