"""Parsing the shard of a job array."""

import re

from mglia_monai.utils.errors import InputError


def parse_shard(text: str) -> tuple[int, int]:
    """Parse `I/N` into the shard index and the shard count. Job arrays count from 0 or 1, so shard N equals shard 0.

    >>> parse_shard("3/8")
    (3, 8)

    Raises:
        InputError: if `text` has another form, or I exceeds N.
    """
    match = re.fullmatch(r"(\d+)/([1-9]\d*)", str(text))
    if match is None or int(match[1]) > int(match[2]):
        raise InputError(f"`shard` must be I/N, with I from 0 to N - 1 or from 1 to N; got {text}")
    return int(match[1]), int(match[2])
