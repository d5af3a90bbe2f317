"""Quoting of user text, so that MONAI's config parser returns it unchanged.

The parser evaluates a string that starts with `$`, resolves one that starts with `@` or `%`, and rewrites every `#`
to `::`. Such text is stored as an expression that consists of one Python string literal, with those characters
escaped. This form is valid JSON, so it also protects the text in a written bundle's configs.
"""

import ast
import os
import re
from collections.abc import Callable
from typing import Any

DIRECTIVE_PREFIXES = ("$", "@", "%")

_SPECIAL_CHARACTER = re.compile(r"[$@%#]")
_QUOTED_TEXT = re.compile(r"""\$('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")""")


def quote_text(value: Any) -> Any:
    r"""Return a copy of `value` in which every string and path is data to MONAI's parser.

    >>> print(*quote_text(["batch 1", "batch #2"]), sep=", ")
    batch 1, $'batch \x232'
    """
    return map_text(value, _quote_string)


def unquote_text(value: Any) -> Any:
    """Invert `quote_text`. Other expressions and references are returned unchanged."""
    return map_text(value, lambda text: ast.literal_eval(text[1:]) if _QUOTED_TEXT.fullmatch(text) else text)


def map_text(value: Any, function: Callable[[str], Any]) -> Any:
    """Return a copy of `value` with `function` applied to each string and path in it. Tuples become lists."""
    if isinstance(value, str | os.PathLike):
        return function(os.fspath(value))
    if isinstance(value, list | tuple):
        return [map_text(item, function) for item in value]
    if isinstance(value, dict):
        return {key: map_text(item, function) for key, item in value.items()}
    return value


def _quote_string(text: str) -> str:
    if not _SPECIAL_CHARACTER.search(text):
        return text
    return "$" + _SPECIAL_CHARACTER.sub(lambda match: f"\\x{ord(match[0]):02x}", ascii(text))
