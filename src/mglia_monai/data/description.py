"""`dataset.json`: the label classes of a dataset, and the attributes that it or a table's row gives a case."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from monai.utils import ensure_tuple

from mglia_monai.io.label_names import classify_names, is_aneurysm_name
from mglia_monai.io.labels import LABEL_VALUES_OPTION
from mglia_monai.records.case import COMPOSITE, INSERTED, Case
from mglia_monai.records.label_classes import LabelClass
from mglia_monai.utils.errors import InputError, wrap_read_errors
from mglia_monai.utils.files import read_json

DESCRIPTION_FILE = "dataset.json"
ATTRIBUTE_KEYS = ("simulated", "vessel_labels", "weight", "site")

type RequestedValues = int | Sequence[int] | None

_SIMULATED_VALUES: dict[str, bool | str] = {
    **dict.fromkeys(("true", "yes", "1"), True),
    **dict.fromkeys(("false", "no", "0"), False),
    COMPOSITE: COMPOSITE,
    INSERTED: INSERTED,
}
_VESSEL_LABEL_VALUES = {"partial": False, "complete": True}


def read_description(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`; empty if there is no such file.

    Raises:
        InputError: if the file is not a JSON object.
    """
    description = read_json(path) if path.is_file() else {}
    if not isinstance(description, dict):
        raise InputError(f"{path} must contain a JSON object with keys such as `labels` or `training`")
    return description


def read_case_defaults(path: Path, label_values: RequestedValues) -> Case:
    """Return the fields that the description in `path` gives every case of its dataset.

    Args:
        path: a `dataset.json` or a datalist. It need not exist.
        label_values: the values that mean aneurysm. By default the class names determine them. An empty sequence
            means that no label will be read, so that the classes are not parsed.

    Raises:
        InputError: if the description is malformed or any class is ambiguous.
    """
    description = read_description(path)
    requested = _parse_requested_values(label_values)
    defaults: Case = {"label_values": requested, "simulated": False}
    with wrap_read_errors(str(path)):
        defaults |= parse_case_attributes(description)
        names = {} if requested == [] else _parse_class_names(description.get("labels") or {})
        classes = classify_names(names, LABEL_VALUES_OPTION, requested, is_dataset=True) if names else {}
    if classes:
        defaults["class_values"] = {value: int(label_class) for value, label_class in classes.items()}
    if requested is not None:
        defaults["has_requested_values"] = True
    elif set(classes.values()) - {LabelClass.ANEURYSM} or len(classes) > 1:
        defaults["label_values"] = [value for value in classes if classes[value] is LabelClass.ANEURYSM]
    return defaults


def parse_case_attributes(entry: Mapping[str, Any]) -> Case:
    """Return the `Case` fields for those of `ATTRIBUTE_KEYS` that are not blank in `entry`.

    Raises:
        InputError: if a value is invalid.
    """
    texts = {key: str(entry[key]).strip().lower() for key in ATTRIBUTE_KEYS if entry.get(key) not in (None, "")}
    attributes: Case = {}
    if "simulated" in texts:
        attributes["simulated"] = _parse_choice("simulated", texts["simulated"], _SIMULATED_VALUES)
    if "vessel_labels" in texts:
        attributes["has_complete_vessels"] = _parse_choice(
            "vessel_labels", texts["vessel_labels"], _VESSEL_LABEL_VALUES
        )
    if "weight" in texts:
        attributes["weight"] = _parse_weight(texts["weight"])
    if "site" in texts:
        attributes["site"] = str(entry["site"]).strip()
    return attributes


def _parse_choice[T](key: str, text: str, choices: Mapping[str, T]) -> T:
    if text not in choices:
        raise InputError(f"`{key}` must be one of {', '.join(choices)}; got {text!r}")
    return choices[text]


def _parse_weight(text: str) -> float:
    try:
        weight = float(text)
    except ValueError:
        weight = math.nan
    if not 0 < weight < math.inf:
        raise InputError(f"`weight` must be a positive number with a decimal point, such as 0.5; got {text!r}")
    return weight


def _parse_requested_values(label_values: RequestedValues) -> list[int] | None:
    if label_values is None:
        return None
    values = list(ensure_tuple(label_values))
    if not all(isinstance(value, int) and not isinstance(value, bool) for value in values):
        raise InputError(f"{LABEL_VALUES_OPTION} must be one or more integers; got {label_values!r}")
    return values


def _parse_class_names(labels: Any) -> dict[int, str]:
    """Return the name of each nonzero value. nnU-Net maps names to values or regions, and Decathlon values to names."""
    if isinstance(labels, list) and str(labels[0]).lower() == "background":
        labels = dict(enumerate(labels))
    try:
        pairs = [(second, first) if str(first).isdigit() else (first, second) for first, second in labels.items()]
        regions = [(str(name), [int(str(value)) for value in ensure_tuple(values)]) for name, values in pairs]
    except (AttributeError, ValueError) as error:
        raise InputError(
            f'`labels` must map names to integers, such as {{"background": 0, "aneurysm": 1}}; got {labels!r}'
        ) from error
    if any(0 in values and is_aneurysm_name(name) for name, values in regions):
        raise InputError("`labels` gives aneurysms the value 0, which must be the background")

    # Regions may nest. A value belongs to an aneurysm region if any contains it, and otherwise to the smallest region.
    names: dict[int, str] = {}
    for name, values in sorted(regions, key=lambda region: (is_aneurysm_name(region[0]), -len(region[1]))):
        names |= {value: name for value in values if value}
    return names
