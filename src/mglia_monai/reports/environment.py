"""The Jinja environment of all pages. It escapes every value, so that user text is never markup."""

from typing import Any
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined


def render_template(name: str, **variables: Any) -> str:
    """Render the file `name` of `templates/`."""
    return _ENVIRONMENT.get_template(name).render(variables)


def _format_value(value: Any, format_string: str) -> str:
    """Apply a printf-style format to a number or a sequence of numbers. None gives a dash."""
    if value is None:
        return "\N{EN DASH}"
    return format_string % (tuple(value) if isinstance(value, list) else value)


def _quote_path_segment(name: str) -> str:
    return quote(name, safe="", errors="replace")


_ENVIRONMENT = Environment(loader=PackageLoader("mglia_monai.reports"), autoescape=True, undefined=StrictUndefined)
_ENVIRONMENT.filters |= {"format_value": _format_value, "quote_path_segment": _quote_path_segment}
