"""A dry run of validation and of writing the bundle, before the first training step."""

import copy
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ignite.engine import Engine, Events
from ignite.metrics import Metric
from monai.engines import SupervisedEvaluator

from mglia_monai.bundles.loading import create_inference_parser
from mglia_monai.bundles.writing import write_bundle
from mglia_monai.data.datasets import ScanDataset
from mglia_monai.engines.run_directory import RunDirectory
from mglia_monai.geometry.volume import Volume
from mglia_monai.inferers.global_to_local import GlobalToLocalInferer
from mglia_monai.utils.errors import InputError, describe_failure

_CROP_SIZE_VOXELS = 32


class DryRunHandler:
    """Finds, in seconds, the errors of a config that would otherwise occur only at the first validation.

    It segments and scores a crop of one scan, then writes a bundle to a temporary directory and builds its inference
    components. It modifies neither the weights nor the validation history, and does nothing in a resumed run.

    Args:
        run: the run's directory.
        validator: the validation evaluator.
        dataset: complete scans, of which the first is used.
        metrics: the validator's groups of metrics by name; None for an absent group.
    """

    def __init__(
        self,
        run: RunDirectory,
        validator: SupervisedEvaluator,
        dataset: ScanDataset,
        metrics: list[dict[str, Metric] | None],
    ) -> None:
        self.run = run
        self.validator = validator
        self.dataset = dataset
        self.metrics = [metric for group in metrics for metric in (group or {}).values()]

    def attach(self, engine: Engine) -> None:
        if not self.run.is_resumed:
            engine.add_event_handler(Events.STARTED, self)

    def __call__(self) -> None:
        """Raise `InputError` if validation or writing the bundle fails."""
        with _report_failure("validation", "`network_def`, `inferer`, `postprocessing` and the validation metrics"):
            self._validate_crop()
        with _report_failure("writing the bundle", "`network_def`, `inferer` and the entries that they reference"):
            self._write_and_load_bundle()

    def _validate_crop(self) -> None:
        scan = self.dataset[0]
        box = tuple(
            slice(max(size - _CROP_SIZE_VOXELS, 0) // 2, min((size + _CROP_SIZE_VOXELS) // 2, size))
            for size in scan["image"].shape[1:]
        )
        batch: dict[str, Any] = {"index": 0, "case": scan["case"]}
        batch |= {key: Volume.from_tensor(scan[key]).crop(box).as_tensor() for key in ("image", "label")}
        validator = self.validator
        inferer = validator.inferer
        if isinstance(inferer, GlobalToLocalInferer):
            validator.inferer = copy.copy(inferer)
            validator.inferer.compiled = False  # Compiling takes longer than the rest of the dry run.
        try:
            validator.state.batch = batch
            validator._iteration(validator, batch)
            for metric in self.metrics:
                metric.started(validator)
                metric.iteration_completed(validator)
                metric.compute()
        finally:
            validator.inferer = inferer
            validator.state.batch = None
            validator.state.output = None

    def _write_and_load_bundle(self) -> None:
        with tempfile.TemporaryDirectory() as directory:
            entries = {"trained_on": "no data", "eval_metrics": {}}
            weights = self.validator.network.state_dict()
            write_bundle(Path(directory), self.run.bundle_root, self.run.config, weights, entries, "")
            parser = create_inference_parser(directory, device="cpu")
            for name in ("network", "inferer", "postprocessing"):
                parser.get_parsed_content(name)


@contextmanager
def _report_failure(stage: str, settings: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Any component of the user's config may raise any type.
        raise InputError(
            f"The dry run of {stage} failed: {describe_failure(error)}. Check {settings}. "
            "`--check_before_training False` skips the dry run."
        ) from error
