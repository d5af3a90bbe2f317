"""Standard streams that cannot interrupt a command."""

import os
from typing import Any, TextIO


class TolerantStream:
    """A text stream that discards its output once the reader has closed the pipe, as `head` does.

    It also escapes the characters that the encoding of `stream` lacks.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
        except BrokenPipeError:
            self._redirect_to_null_device()
        except UnicodeEncodeError:
            self.write(text.encode("ascii", "backslashreplace").decode())
        return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except BrokenPipeError:
            self._redirect_to_null_device()

    def close(self) -> None:
        """Leave the standard stream open. TensorBoard's log handler closes any stream that is not `sys.stderr`."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _redirect_to_null_device(self) -> None:
        # Replacing the file descriptor also covers the interpreter's final flush of the buffered text.
        null_descriptor = os.open(os.devnull, os.O_WRONLY)
        os.dup2(null_descriptor, self._stream.fileno())
        os.close(null_descriptor)
