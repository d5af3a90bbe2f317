"""The directory of a training run, which belongs to one combination of settings and data."""

import hashlib
import logging
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from mglia_monai.bundles.adaptation import NETWORK_IDS
from mglia_monai.bundles.configs import find_differences, read_config, select_definitions
from mglia_monai.bundles.migration import migrate_config
from mglia_monai.bundles.numbering import find_next_numbered_path
from mglia_monai.bundles.quoting import unquote_text
from mglia_monai.bundles.run_settings import find_parent_bundle, is_label_round, read_run_file, select_run_settings
from mglia_monai.data.selection import RUN_FILE
from mglia_monai.runtime import distributed
from mglia_monai.utils.bundle_paths import get_shipped_bundle
from mglia_monai.utils.errors import InputError
from mglia_monai.utils.files import write_json

FORMAT_VERSION = 1

_DEFAULT_PARENT_DIRECTORY = Path("runs")
_NAME_LENGTH = 8
_LOCK_TIMEOUT_S = 6  # The loader workers of a killed run take up to 5 s to exit.
_MAX_LISTED_DIFFERENCES = 8

logger = logging.getLogger(__name__)


class RunDirectory:
    """Selects and locks the run's directory, and rejects one that holds another run.

    Args:
        output_dir: the directory. By default it is `runs/<hash of the settings>`, so that the same command resumes.
        bundle_root: the bundle whose config is running.
        config: that config, flattened.

    Attributes:
        path: the directory.
        is_label_round: whether MONAI Label started the run. A round starts from the weights in `bundle_root` and
            replaces them, and its directory is that bundle's next `rounds/NNN`.
        is_resumed: whether the directory has a checkpoint.
        parent_bundle: the bundle whose weights the run starts from, if any.
        stateful_handlers: handlers with a `state_dict`, by the key under which the checkpoint stores it.

    Raises:
        InputError: if the directory is in use, holds a run with other settings, or holds files that the run would
            overwrite; or if the parent bundle's model is not this run's.
    """

    def __init__(self, output_dir: str | Path | None, bundle_root: str | Path, config: dict[str, Any]) -> None:
        self.bundle_root = Path(bundle_root)
        self.config = config
        self.settings = select_run_settings(config, distributed.get_world_size())
        self.is_label_round = is_label_round(config)
        self.parent_bundle = self.bundle_root if self.is_label_round else find_parent_bundle(config)
        self.stateful_handlers: dict[str, Any] = {}
        self.path = self._select_path(output_dir)
        self.checkpoint_path = self.path / "checkpoint.pt"
        self.output_bundle = self.path / "bundle"

        self.is_resumed = self.checkpoint_path.is_file()
        # This is also a barrier, so that all ranks have selected the path before rank zero creates it.
        if len(set(distributed.all_gather([self.is_resumed]))) > 1:
            raise InputError(f"Only some ranks see {self.checkpoint_path}. Put `output_dir` on a shared file system.")
        if self.parent_bundle is not None and not self.is_resumed:
            self._require_same_model(self.parent_bundle)
        self._require_no_foreign_files()
        self._lock = FileLock(self.path / ".lock", thread_local=False, is_singleton=True)
        self._acquire_lock()
        self._run_file = read_run_file(self.path)
        if self._run_file is not None:
            self._require_same_settings(migrate_config(self._run_file["settings"]))
        distributed.all_gather()  # No rank writes before all have read `run.json`.

    def reserve(self, scan_keys: dict[str, list[str]]) -> None:
        """Write `run.json`, or raise `InputError` if it records other `scan_keys`: cache keys by role."""
        content = self._run_file or {"format_version": FORMAT_VERSION, "settings": self.settings, "data": scan_keys}
        if content["data"] != scan_keys:
            raise self._make_conflict_error("other scans or labels")
        is_extended = content["settings"]["max_epochs"] != self.settings["max_epochs"]
        if distributed.is_rank_zero() and (self._run_file is None or is_extended):
            content["settings"]["max_epochs"] = self.settings["max_epochs"]
            write_json(self.path / RUN_FILE, content)

    def release_lock(self) -> None:
        """Let other processes use the directory. The end of this process has the same effect."""
        self._lock.release(force=True)

    def _select_path(self, output_dir: str | Path | None) -> Path:
        if self.is_label_round:
            if self.bundle_root.resolve() == get_shipped_bundle():
                raise InputError("This run would replace the shipped weights. Pass `output_dir`, or use `mglia label`.")
            return find_next_numbered_path(self.bundle_root / "rounds")
        if output_dir is not None:
            return Path(output_dir).expanduser()
        path = _DEFAULT_PARENT_DIRECTORY / self._compute_name(self.settings)
        return path if path.exists() else self._find_run_of_earlier_release() or path

    def _compute_name(self, settings: dict[str, Any]) -> str:
        key = repr((settings, unquote_text(self.config["dataset_dir"])))
        return hashlib.sha256(key.encode()).hexdigest()[:_NAME_LENGTH]

    def _find_run_of_earlier_release(self) -> Path | None:
        """Return the run on this dataset whose settings migrate to this run's. Its name hashes the unmigrated ones."""
        other_paths = []
        for path in sorted(_DEFAULT_PARENT_DIRECTORY.glob("?" * _NAME_LENGTH)):
            try:
                run_file = read_run_file(path)
                if run_file is None or self._compute_name(run_file["settings"]) != path.name:
                    continue
                settings = migrate_config(run_file["settings"])
            except InputError:
                continue  # It cannot be resumed, so it is not this run.
            if not find_differences(settings, self.settings):
                return path
            if settings != run_file["settings"]:
                other_paths.append(path)
        for path in other_paths:
            logger.warning(
                "An earlier release began %s on this dataset, with other settings or defaults. This command starts a "
                "new run; to resume that one, add `--output_dir %s`.",
                path,
                path,
            )
        return None

    def _require_no_foreign_files(self) -> None:
        for path in (self.output_bundle, self.checkpoint_path):
            if path.exists() and not (self.path / RUN_FILE).is_file():
                raise InputError(f"{path} exists, and training never overwrites it. Choose another `output_dir`.")

    def _acquire_lock(self) -> None:
        if not distributed.is_rank_zero():
            return
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire(timeout=_LOCK_TIMEOUT_S)
        except Timeout as error:
            raise InputError(
                f"Another training run is using {self.path}. Wait until it ends, or choose another `output_dir`."
            ) from error
        self.is_resumed = self.checkpoint_path.is_file()  # The previous owner may have written it meanwhile.

    def _require_same_settings(self, stored_settings: dict[str, Any]) -> None:
        differences = find_differences(stored_settings, self.settings)
        if differences.keys() == {"max_epochs"} and self.settings["max_epochs"] > stored_settings["max_epochs"]:
            logger.info("Extending the run from %d to %d epochs.", *differences["max_epochs"])
        elif differences:
            listed = list(differences.items())[:_MAX_LISTED_DIFFERENCES]
            names = ", ".join(name for name, _ in listed)
            values = "; ".join(f"{name} was {old!r:.60} and is {new!r:.60}" for name, (old, new) in listed)
            raise self._make_conflict_error(f"other settings ({names}): {values}")

    def _make_conflict_error(self, difference: str) -> InputError:
        self.release_lock()
        return InputError(f"{self.path} holds a run with {difference}. It is preserved; choose another `output_dir`.")

    def _require_same_model(self, parent_root: Path) -> None:
        inference_config = read_config(parent_root, "inference")
        # After a round, MONAI Label keeps running the inferer of `inference.json`, so training must match that one.
        context_config = inference_config if self.is_label_round else read_config(parent_root, "train")
        expected = select_definitions(inference_config, NETWORK_IDS)
        actual = select_definitions(self.config, NETWORK_IDS)
        expected["inferer#context"] = context_config["inferer"].get("context")
        actual["inferer#context"] = self.config["inferer"].get("context")
        for name, (run_value, bundle_value) in find_differences(actual, expected).items():
            remedy = (
                "MONAI Label cannot train this bundle; use `--finetune` on the command line."
                if self.is_label_round
                else f"Remove the `--{name}` override, or train without `--finetune`."
            )
            raise InputError(
                f"Cannot fine-tune {parent_root}: `{name}` is {run_value!r} in this run and {bundle_value!r} in the "
                f"bundle. {remedy}"
            )
