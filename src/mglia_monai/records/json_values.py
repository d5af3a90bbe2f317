"""Type checks for the values of a decoded JSON file. Each function raises `TypeError` or `ValueError`."""

import math
from collections.abc import Callable
from typing import Any


def parse_number(value: Any) -> float:
    """Return `value` as a finite float."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise ValueError(f"expected a finite number; got {value!r}")
    return float(value)


def parse_vector(value: Any) -> tuple[float, ...]:
    """Return `value` as three finite floats."""
    right, anterior, superior = map(parse_number, value)
    return right, anterior, superior


def parse_text(value: Any) -> str:
    """Return `value`, which must be a string."""
    return _require_type(value, str)


def parse_boolean(value: Any) -> bool:
    """Return `value`, which must be a boolean."""
    return _require_type(value, bool)


def parse_list[T](value: Any, parse_item: Callable[[Any], T]) -> list[T]:
    """Return the parsed items of `value`, which must be a list."""
    return [parse_item(item) for item in _require_type(value, list)]


def parse_optional[T](value: Any, parse: Callable[[Any], T]) -> T | None:
    """Return None for None, and otherwise the parsed `value`."""
    return None if value is None else parse(value)


def _require_type[T](value: Any, expected_type: type[T]) -> T:
    if not isinstance(value, expected_type):
        raise TypeError(f"expected {expected_type.__name__}; got {value!r}")
    return value
