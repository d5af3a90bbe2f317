"""Image file extensions, and the case names that derive from file names."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path

from mglia_monai.utils.errors import InputError

IMAGE_SUFFIXES = (".nii.gz", ".nii", ".hdr.gz", ".hdr", ".nrrd", ".nhdr", ".mha", ".mhd")
LABEL_SUFFIXES = (*IMAGE_SUFFIXES, ".stl", ".dcm")
FIRST_CHANNEL_SUFFIX = "_0000"
"""What nnU-Net appends to a case name in the file name of its first image channel."""

# `.img` is no image suffix because DICOM files use it too, but a NIfTI pair may be opened through that file.
_SUFFIX_PATTERN = "|".join(map(re.escape, (*LABEL_SUFFIXES, ".img", ".img.gz")))
_EXTENSION = re.compile(rf"(\.seg)?({_SUFFIX_PATTERN})$", re.IGNORECASE)
_CHANNEL_AND_EXTENSION = re.compile(f"({FIRST_CHANNEL_SUFFIX})?{_EXTENSION.pattern}", re.IGNORECASE)


def is_image_file(path: Path) -> bool:
    """Return whether the name of `path` ends in one of `IMAGE_SUFFIXES`."""
    return path.name.lower().endswith(IMAGE_SUFFIXES)


def strip_extension(path: str | Path) -> str:
    """Return the file name without its image or label extension."""
    return _strip_ending(path, _EXTENSION)


def derive_case_name(path: str | Path) -> str:
    """Return the file name without its extension and `FIRST_CHANNEL_SUFFIX`."""
    return _strip_ending(path, _CHANNEL_AND_EXTENSION)


def list_image_files(directory: Path, suffixes: tuple[str, ...] = IMAGE_SUFFIXES) -> list[Path]:
    """Return the sorted files with `suffixes` directly in `directory`, except hidden ones such as macOS's `._*`."""
    return sorted(
        path for path in directory.glob("[!.]*") if path.name.lower().endswith(suffixes) and not path.is_dir()
    )


def index_by_case_name(paths: Iterable[Path], get_name: Callable[[Path], str] = derive_case_name) -> dict[str, Path]:
    """Return `paths` by the case name that `get_name` gives each.

    Raises:
        InputError: if the names of two files differ at most in letter case, which many file systems ignore.
    """
    paths_by_key: dict[str, Path] = {}
    for path in paths:
        previous = paths_by_key.setdefault(get_name(path).casefold(), path)
        if previous.resolve() != path.resolve():
            raise InputError(f"{previous} and {path} have the same case name, '{get_name(path)}'; rename one")
    return {get_name(path): path for path in paths_by_key.values()}


def _strip_ending(path: str | Path, ending: re.Pattern[str]) -> str:
    name = Path(path).name.encode(errors="replace").decode()  # A name from an old archive may not be UTF-8.
    stem = ending.sub("", name).strip()
    return stem if stem.strip(".") else name
