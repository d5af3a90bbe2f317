"""The handler that measures and writes the results of a batch."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from monai.engines import IterationEvents

from mglia_monai.bundles.configs import compute_settings_hash, get_threshold
from mglia_monai.data.scan_identity import ScanIdentity
from mglia_monai.data.sources import find_source_table
from mglia_monai.engines.batch_evaluator import BatchEvaluator, BatchEvents
from mglia_monai.engines.inference import VesselSegmenter
from mglia_monai.io.reader import compute_content_hash, is_dicom_source
from mglia_monai.records.case_files import INDEX_FILE, CaseFiles
from mglia_monai.records.findings_file import Provenance
from mglia_monai.results.case_result import CaseResult
from mglia_monai.results.case_writer import report_output_failure
from mglia_monai.results.directory import ResultDirectory

logger = logging.getLogger(__name__)


class ResultWriter:
    """Writes a case directory for each scan of a `BatchEvaluator`.

    A scan is skipped if its result is up to date for the input, the weights and the settings, or if the user edited or
    supplied its mask.

    Args:
        output_dir: the result directory.
        metadata: the bundle's metadata.
        config: the flattened inference config.
        save_probability: also write `<case>_prob.nii.gz`.
        dicom: for DICOM scans, also write a Segmentation and a measurement report.
        overwrite: skip no scan, and replace the user's masks too.
        force: whether unsuitable scans are accepted, so that their stored results count as up to date.
        save_vessels: also write `<case>_vessels.nii.gz`.
    """

    def __init__(
        self,
        output_dir: str | Path,
        metadata: dict[str, Any],
        config: dict[str, Any],
        save_probability: bool = False,
        dicom: bool = False,
        overwrite: bool = False,
        force: bool = False,
        save_vessels: bool = False,
    ) -> None:
        self.directory = ResultDirectory(output_dir)
        self.metadata = metadata
        self.save_probability = save_probability
        self.dicom = dicom
        self.overwrite = overwrite
        self.force = force
        self.save_vessels = save_vessels
        self._provenance = Provenance(settings_sha256=compute_settings_hash(config))
        self._threshold = get_threshold(config)
        self._is_exhaustive = config.get("exhaustive") is True
        self._vessel_segmenter: VesselSegmenter | None = None

    def attach(self, engine: BatchEvaluator) -> None:
        """Register the event handlers."""
        engine.add_event_handler(BatchEvents.LISTED, self._start_batch)
        engine.add_event_handler(BatchEvents.CASE_STARTED, self._start_case)
        engine.add_event_handler(IterationEvents.MODEL_COMPLETED, self._write_case)
        engine.add_event_handler(BatchEvents.CASE_FAILED, self._record_failure)
        engine.add_event_handler(BatchEvents.FINISHED, self._finish_batch)

    def _start_batch(self, engine: BatchEvaluator) -> None:
        cases = engine.dataset.data
        for case, case_name in zip(cases, self.directory.reserve_case_names(cases), strict=True):
            case["case"] = case_name
        if self.dicom and not all(is_dicom_source(case["image"]) for case in cases if case["image"]):
            logger.warning("--dicom is ignored for the scans that are not DICOM.")
        if self.save_vessels:
            self._vessel_segmenter = VesselSegmenter(engine.network, engine.inferer, self.metadata, self._is_exhaustive)

    def _start_case(self, engine: BatchEvaluator) -> None:
        self._provenance = replace(self._provenance, input_sha256=compute_content_hash(engine.case["image"]))
        files = self.directory.get_case_files(engine.case["case"])
        if self.overwrite:
            return
        if self._is_up_to_date(files):
            logger.info("%s: skipped: its result is up to date.", files.case)
        elif self._has_user_mask_for_scan(files, engine):
            logger.warning(
                "%s: skipped: its mask was edited or supplied by a user; --overwrite replaces it.", files.case
            )
        else:
            return
        engine.is_case_skipped = True
        self.directory.clear_failure(files.case)
        self.directory.clear_failure(engine.case.get("study"))

    @staticmethod
    def _has_user_mask_for_scan(files: CaseFiles, engine: BatchEvaluator) -> bool:
        stored = files.read_findings()
        return stored is not None and files.has_user_mask and ScanIdentity(engine.case["image"]).matches_result(stored)

    def _is_up_to_date(self, files: CaseFiles) -> bool:
        stored = files.read_findings()
        if stored is None or (stored.scan.is_forced and not self.force):
            return False
        expected_paths = [files.mask, files.report]
        if self.save_probability:
            expected_paths.append(files.probability)
        if self.save_vessels:
            expected_paths.append(files.vessels)
        if self.dicom and stored.scan.series and stored.findings:
            expected_paths.append(files.dicom)
        return (
            stored.model["weights_sha256"] == self.metadata["weights_sha256"]
            and stored.provenance == self._provenance
            and all(path.exists() for path in expected_paths)
        )

    def _write_case(self, engine: BatchEvaluator) -> None:
        prediction = engine.state.output
        result = CaseResult.from_prediction(engine.case, prediction, self.metadata, self._provenance, self._threshold)
        if self._vessel_segmenter is not None:
            try:
                result = result.add_vessels(self._vessel_segmenter.segment(prediction["image"]))
            except Exception as error:  # No error of an optional output may cost the mask and the report.
                result = report_output_failure(result, self.directory.get_case_files(result.case).vessels.name, error)
        result = self.directory.write_result(result, self.save_probability, self.dicom, self.overwrite)
        logger.info("%s", result.format_summary())

    def _record_failure(self, engine: BatchEvaluator) -> None:
        self.directory.record_failure(engine.case["case"], engine.failures[engine.case["case"]])

    def _finish_batch(self, engine: BatchEvaluator) -> None:
        self.directory.write_summary(engine.failures)
        logger.info("The results are in %s; open its %s.", self.directory.path, INDEX_FILE)
        if source_table := find_source_table(self.directory.path):
            logger.info("The path of each case is in %s, which only you can read.", source_table)
        logger.info("For research use only. These weights were trained on %s.", self.metadata["trained_on"])
