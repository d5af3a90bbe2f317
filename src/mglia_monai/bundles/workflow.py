"""Access to the config that MONAI is running.

MONAI passes a config neither its own path nor its overrides. Both belong to the objects that evaluate it, so these
functions find those objects on the call stack.
"""

import copy
import inspect
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from monai.bundle import ConfigParser, ConfigWorkflow, ReferenceResolver, create_workflow

from mglia_monai.utils.errors import InputError


def get_bundle_root() -> str:
    """Return the root directory of the bundle that contains the running config file."""
    workflow = find_running_workflow()
    if workflow is None:
        raise InputError("`bundle_root` is unknown because the config is parsed without a workflow. Set it explicitly.")
    return str(Path(workflow.config_root_path).resolve().parent)


def get_running_config() -> dict[str, Any]:
    """Return a copy of the running config, not instantiated, with its overlays and overrides applied."""
    return flatten_config(_get_running_parser())


def get_running_overrides() -> dict[str, Any]:
    """Return the overrides that `monai.bundle.run` received, by their id with `#` as the separator."""
    for frame in _iterate_frames():
        if frame.f_code is create_workflow.__code__:
            arguments = frame.f_locals.get("_args", {})
            return {name.replace(ReferenceResolver.sep, "#"): value for name, value in arguments.items()}
    return {}


def replace_running_config(config: dict[str, Any]) -> None:
    """Replace the running config. Entries that differ must not have been instantiated yet."""
    parser = _get_running_parser()
    content = parser.get()
    previous = flatten_config(parser)
    changed = {name for name in previous | config if name not in previous or previous[name] != config.get(name)}
    if not changed and previous.keys() == config.keys():
        return
    for name in previous:
        del content[name]
    content.update(config)
    items = parser.ref_resolver.items
    for stale_id in [name for name in items if name.split(ReferenceResolver.sep)[0] in changed]:
        del items[stale_id]
    parser.parse(reset=False)  # A reset would discard the step of `initialize` that is running.


def flatten_config(parser: ConfigParser) -> dict[str, Any]:
    """Return a copy of the parser's config, without the metadata that MONAI stores in it."""
    return copy.deepcopy({key: value for key, value in parser.get().items() if key != ConfigParser.meta_key})


def find_running_workflow() -> ConfigWorkflow | None:
    """Return the workflow that is evaluating the caller, or None under a plain `ConfigParser`."""
    return _find_calling_instance(ConfigWorkflow)


def _get_running_parser() -> ConfigParser:
    parser = _find_calling_instance(ConfigParser)
    if parser is None:
        raise RuntimeError("No ConfigParser is on the call stack. Use this function only as a config's `_target_`.")
    return parser


def _find_calling_instance[T](instance_type: type[T]) -> T | None:
    instances = (frame.f_locals.get("self") for frame in _iterate_frames())
    return next((instance for instance in instances if isinstance(instance, instance_type)), None)


def _iterate_frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back
