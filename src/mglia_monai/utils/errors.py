"""The exception for invalid input, and helpers that turn other exceptions into messages for the user."""

import textwrap
from collections.abc import Iterator
from contextlib import contextmanager

_MAX_SUMMARY_LENGTH = 300


class InputError(ValueError):
    """A file, directory or setting is invalid. The message names it, the cause and the remedy."""


def find_root_cause(error: BaseException) -> BaseException:
    """Return the first `InputError` in the `__cause__` chain of `error`, or else the innermost cause."""
    while not isinstance(error, InputError) and error.__cause__ is not None:
        error = error.__cause__
    return error


def describe_failure(error: BaseException) -> str:
    """Return a one-line description of the root cause of `error`."""
    cause = find_root_cause(error)
    if isinstance(cause, OSError) and cause.strerror:
        return cause.strerror  # `str(cause)` includes the path, which may identify a patient.
    return str(cause) if isinstance(cause, InputError) else f"{type(cause).__name__}: {summarize_error(cause)}"


@contextmanager
def unwrap_input_errors() -> Iterator[None]:
    """Re-raise an `InputError` that MONAI's transforms or config parser wrapped in another exception."""
    try:
        yield
    except Exception as error:
        if isinstance(cause := find_root_cause(error), InputError):
            raise cause from cause.__cause__
        raise


@contextmanager
def wrap_read_errors(name: str, include_cause: bool = True) -> Iterator[None]:
    """Convert every exception in the block, except `MemoryError`, to an `InputError` that names what was being read.

    Args:
        name: the file or case.
        include_cause: whether to quote a library's message, which can contain patient identifiers.
    """
    try:
        yield
    except MemoryError:
        raise
    except InputError as error:
        raise InputError(f"cannot read {name}: {error}") from error
    except Exception as error:  # Each format's library raises its own exception types for a damaged file.
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"cannot read {name}: {error.strerror}") from error
        details = f" ({summarize_error(error)})" if include_cause else ""
        raise InputError(f"cannot read {name}: it is truncated or damaged{details}; copy or export it again") from error


def summarize_error(error: BaseException) -> str:
    """Return the message of `error` on one line of at most `_MAX_SUMMARY_LENGTH` characters."""
    return textwrap.shorten(str(error) or repr(error), _MAX_SUMMARY_LENGTH)
