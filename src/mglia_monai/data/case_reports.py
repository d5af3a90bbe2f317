"""Writing a table with a row per case, and its source table, without replacing any file of the user's."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mglia_monai.data.sources import collect_source_paths, write_sources
from mglia_monai.records.case import Case
from mglia_monai.records.case_files import list_case_directories
from mglia_monai.utils.errors import InputError
from mglia_monai.utils.files import write_csv


@dataclass(frozen=True)
class CaseReport:
    """The file name and the columns of a table that a command writes."""

    file_name: str
    columns: Sequence[str]

    def require_writable(self, directory: Path, other_file_names: Iterable[str] = ()) -> None:
        """Check that writing to `directory` replaces only a previous report of this type.

        Args:
            directory: the output directory. It need not exist.
            other_file_names: further files that the caller writes beside the report.

        Raises:
            InputError: if `directory` is a file or contains results, or if any other file would be replaced.
        """
        advice = "choose another output directory"
        if directory.is_file():
            raise InputError(f"the output directory {directory} is a file; {advice}")
        if list_case_directories(directory):
            raise InputError(f"{directory} contains segmentation results; {advice}")
        path = directory / self.file_name
        if path.is_file() and path.read_text("utf-8-sig", "replace").partition("\n")[0] == ",".join(self.columns):
            return
        for name in (self.file_name, *other_file_names):
            if (directory / name).exists():
                raise InputError(f"{directory / name} exists and is not a previous output of this command; {advice}")

    def write(self, directory: Path, cases: list[Case], fields: Mapping[str, Mapping[str, Any]]) -> None:
        """Write a row for each of `cases`, with its further `fields` by case name, and the source table."""
        write_csv(directory / self.file_name, self.columns, ({**case, **fields[case["case"]]} for case in cases))
        write_sources(directory, collect_source_paths(cases))
