"""Type checks for the overrides of `python -m monai.bundle run`.

That command parses each value as a Python literal if it can, and passes it on as a string otherwise. So `false` is a
non-empty string, `2027_01_08` is an integer, and `batch #2` is cut at the comment.
"""

import os
import sys
from pathlib import Path
from typing import Any

from fire.parser import DefaultParseValue
from monai.bundle import ConfigParser, ReferenceResolver

from mglia_monai.bundles.quoting import DIRECTIVE_PREFIXES, map_text, quote_text
from mglia_monai.utils.errors import InputError

_SINGLE_TEXT_IDS = ("output_dir", "cache_dir", "bundle_root", "finetune", "trained_on", "data_terms", "protocol")
_NAME_LIST_IDS = ("exclude", "subset")
_TEXT_IDS = (*_SINGLE_TEXT_IDS, *_NAME_LIST_IDS, "dataset_dir")
CASE_LIST_IDS = ("train#dataset#data", "validate#dataset#data")
"""The ids at which MONAI Label passes its cases."""

_MIN_BY_INTEGER_ID = {
    "max_epochs": 1,
    "steps_per_epoch": 1,
    "batch_size": 1,
    "val_interval": 1,
    "folds": 2,
    "fold": 0,
    "seed": 0,
    "num_workers": 0,
    "simulated_cases": 1,
    "mirrors": 1,
    "mined_places": 0,
    "mining_interval": 0,
}
_BOOLEANS = {"true": True, "false": False}


def convert_overrides(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Return `config` with its text settings quoted, and with `true` and `false` in `overrides` as booleans.

    Args:
        config: the running config, which MONAI has parsed once. It is modified.
        overrides: the overrides that were applied to it.

    Raises:
        InputError: if a text setting has a value of another type.
    """
    parser = ConfigParser(config)
    for name, value in overrides.items():
        is_text = name in _TEXT_IDS and name != "finetune"
        if isinstance(value, str) and value.lower() in _BOOLEANS and not is_text and name in parser:
            parser[name] = _BOOLEANS[value.lower()]
    for name in (*_TEXT_IDS, *CASE_LIST_IDS):
        value = parser.get(name)
        if value is None or (name == "finetune" and isinstance(value, bool)):
            continue
        if name in overrides and name in _TEXT_IDS:
            parser[name] = quote_text(_recover_text(name, overrides[name]))
        elif not isinstance(value, dict):
            parser[name] = map_text(value, _quote_unless_directive)
    return parser.get()


def check_setting_types(config: dict[str, Any], defaults: dict[str, Any], overridden_ids: list[str]) -> None:
    """Raise `InputError` for a top-level or overridden setting whose type is not that of its default value."""
    parser = ConfigParser(config)
    default_parser = ConfigParser(defaults)
    for name in dict.fromkeys([*config, *overridden_ids]):
        value = parser.get(name)
        if value is None or isinstance(value, dict) or name in _TEXT_IDS or _is_directive(value):
            continue
        if expected := _describe_type_mismatch(name, value, default_parser.get(name)):
            raise InputError(f"{name} must be {expected}, but is {value!r}. Correct `--{name}`.")


def _describe_type_mismatch(name: str, value: Any, default: Any) -> str | None:
    """Return a description of the expected type, or None if `value` has it."""
    if name in _MIN_BY_INTEGER_ID:
        minimum = _MIN_BY_INTEGER_ID[name]
        return None if type(value) is int and value >= minimum else f"an integer of at least {minimum}"
    if "#" in name and not isinstance(value, str):
        return None  # Components validate their arguments, of which some accept several types.
    if isinstance(default, bool):
        return None if value in (True, False) else "True or False"
    if isinstance(default, int | float):
        return None if isinstance(value, int | float) and not isinstance(value, bool) else "a number"
    if isinstance(default, list):
        return None if isinstance(value, list | tuple) else f"a list, such as {default!r:.60}"
    return None


def _recover_text(name: str, value: Any) -> Any:
    """Return the text of an override as the user typed it, before the command line parsed it as a literal."""
    typed = _find_typed_argument(name, value)
    if typed is not None and not typed.startswith(("'", '"')):
        is_list = isinstance(value, list | tuple) and name not in _SINGLE_TEXT_IDS
        if not is_list or (name == "dataset_dir" and Path(typed).exists()):
            return typed
        if "'" not in typed and '"' not in typed:
            return [item.strip() for item in typed.strip("[]()").split(",") if item.strip()]
    if isinstance(value, list | tuple) and name not in _SINGLE_TEXT_IDS:
        return [_restore_number_signs(str(item)) for item in value]
    if isinstance(value, str | os.PathLike):
        return value
    if name in _NAME_LIST_IDS and type(value) is int:
        return str(value)
    raise InputError(f"{name} must be text, but is {value!r}. Pass it as `--{name} TEXT`.")


def _find_typed_argument(name: str, value: Any) -> str | None:
    """Return the process's command-line argument for the option `name`, if it is the source of `value`."""
    for argument, following in reversed(list(zip(sys.argv, [*sys.argv[1:], ""], strict=True))):
        option, separator, inline = argument.partition("=")
        if option.startswith("-") and option.lstrip("-").replace("-", "_") == name:
            typed = inline if separator else following
            is_source = map_text(DefaultParseValue(typed), ReferenceResolver.normalize_id) == map_text(
                value, ReferenceResolver.normalize_id
            )
            return typed if is_source else None
    return None


def _quote_unless_directive(text: str) -> str:
    """Quote a string from a config file, where expressions and references are intended."""
    return text if _is_directive(text) else quote_text(_restore_number_signs(text))


def _restore_number_signs(text: str) -> str:
    """Undo the parser's replacement of `#` by `::`, which precedes the config's first step."""
    if ReferenceResolver.sep not in text or os.path.exists(text):  # noqa: PTH110 (`text` may be too long for a path)
        return text
    return text.replace(ReferenceResolver.sep, "#")


def _is_directive(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(DIRECTIVE_PREFIXES)
