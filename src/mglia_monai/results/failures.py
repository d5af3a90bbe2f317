"""Failure reasons for shareable files, which must not identify a patient."""

import re
from pathlib import Path

from mglia_monai.records.case import Case
from mglia_monai.utils.errors import InputError

_DETAILS_HINT = "the command's output has the details"
_ABSOLUTE_PATH = re.compile(r"""(?:^|[\s'"(])(?:[/\\~]|[A-Za-z]:[/\\])\S""")


def describe_failure_without_identifiers(error: BaseException, case: Case) -> str:
    """Return the reason for `error`, without paths and without text from a header or a library.

    Readers raise an `InputError` that gives only the cause, and `wrap_read_errors` chains it to one that adds the path.
    So the innermost `InputError` is the reason, unless it wraps a library's exception and may quote it. Of any other
    exception, only the type or the operating system's fixed message is used.

    Args:
        error: the exception that ended the case.
        case: its case. A reason that names its source after all is withheld in full.
    """
    chain = [error]
    while chain[-1].__cause__ is not None:
        chain.append(chain[-1].__cause__)
    root_cause = chain[-1]
    if isinstance(root_cause, OSError) and root_cause.errno is not None and root_cause.strerror:
        reason = root_cause.strerror
    elif isinstance(root_cause, InputError):
        reason = str(root_cause)
    elif any(isinstance(link, InputError) for link in chain):
        reason = f"cannot read or convert a file, which may be truncated or damaged; {_DETAILS_HINT}"
    else:
        reason = f"{type(root_cause).__name__}; {_DETAILS_HINT}"
    return f"invalid input; {_DETAILS_HINT}" if _contains_source_path(reason, case) else reason


def _contains_source_path(text: str, case: Case) -> bool:
    source = case.get("source") or case.get("image")
    directory_names = Path(source).parent.parts[1:] if isinstance(source, str) else ()
    return bool(_ABSOLUTE_PATH.search(text)) or any(
        f"{name}{separator}" in text for name in directory_names for separator in "/\\"
    )
