"""The first `initialize` steps of every config: migration, error reporting, and checks of the command."""

import difflib
import logging
import sys
from pathlib import Path
from types import TracebackType
from typing import Any

from mglia_monai.bundles.configs import find_config_file, find_references, read_config
from mglia_monai.bundles.migration import migrate_config
from mglia_monai.bundles.overrides import check_setting_types, convert_overrides
from mglia_monai.bundles.workflow import (
    find_running_workflow,
    get_bundle_root,
    get_running_config,
    get_running_overrides,
    replace_running_config,
)
from mglia_monai.metrics.operating_point import OperatingPoint
from mglia_monai.utils.errors import InputError, find_root_cause
from mglia_monai.utils.streams import TolerantStream

_CONFIG_TYPE_BY_RUN_ID = {"training": "train", "inference": "inference", "evaluation": "evaluate"}
_RUN_IDS = ("run", *_CONFIG_TYPE_BY_RUN_ID)
_IDS_READ_BY_MONAI = {"imports", "initialize", "finalize", "tracking", "save_execute_config", "execute_config"}


def prepare_workflow() -> None:
    """Migrate the running config, quote its text settings, and report input errors without a traceback."""
    _install_exception_hook()
    _tolerate_closed_pipe()
    config = get_running_config()
    overrides = get_running_overrides()
    # Migration moves literal values to these ids, and an override has priority over them.
    overridden = {name: config[name] for name in OperatingPoint._fields if name in overrides}
    replace_running_config(convert_overrides(migrate_config(config) | overridden, overrides))


def check_invocation() -> None:
    """Reject the commands that MONAI accepts silently.

    Raises:
        InputError: for a run id that runs nothing, a setting that nothing uses, or a value of the wrong type.
    """
    config = get_running_config()
    workflow = find_running_workflow()
    run_ids = [name for name in _RUN_IDS if name in config]
    if workflow is not None and workflow.run_id not in run_ids:
        raise InputError(f"'{workflow.run_id}' is not a run id of this config; use '{run_ids[-1]}'.")
    # A config file ends with its run id, so an override or an overlay added every entry after that.
    names = list(config)
    defined_names = names[: max(map(names.index, run_ids)) + 1]
    for name in sorted(set(names) - set(defined_names) - find_references(config) - _IDS_READ_BY_MONAI):
        matches = difflib.get_close_matches(name, defined_names, n=1)
        remedy = f"did you mean '{matches[0]}'?" if matches else "remove it."
        raise InputError(f"Nothing in the config uses the setting '{name}'; {remedy}")
    check_setting_types(config, _read_defaults(run_ids[-1]), list(get_running_overrides()))


def _read_defaults(run_id: str) -> dict[str, Any]:
    """Return the running bundle's config for `run_id` without overlays and overrides; empty if there is none."""
    if find_running_workflow() is None or run_id not in _CONFIG_TYPE_BY_RUN_ID:
        return {}
    bundle_root = Path(get_bundle_root())
    config_type = _CONFIG_TYPE_BY_RUN_ID[run_id]
    return read_config(bundle_root, config_type) if find_config_file(bundle_root, config_type) else {}


def _tolerate_closed_pipe() -> None:
    """Prevent a traceback for every log record after the reader of stdout, such as `head`, has exited."""
    for logger in (logging.root, *logging.root.manager.loggerDict.values()):
        for handler in logger.handlers if isinstance(logger, logging.Logger) else ():
            if isinstance(handler, logging.StreamHandler) and sys.__stdout__ and handler.stream is sys.__stdout__:
                handler.stream = TolerantStream(sys.__stdout__)


def _install_exception_hook() -> None:
    previous_hook = sys.excepthook

    def report_error(error_type: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        cause = find_root_cause(error)
        if isinstance(cause, InputError | OSError):
            print(f"error: {cause}", file=sys.stderr)
        else:
            previous_hook(error_type, error, trace)

    sys.excepthook = report_error
