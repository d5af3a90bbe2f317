"""The result that `Segmenter.segment` returns."""

from dataclasses import replace
from pathlib import Path

from mglia_monai.results.case_result import CaseResult
from mglia_monai.results.directory import ResultDirectory


class Result(CaseResult):
    """A `CaseResult` that can be saved to a result directory."""

    def save(
        self, output_dir: str | Path, probability: bool = False, dicom: bool = False, overwrite: bool = False
    ) -> Path:
        """Add this result to a result directory, with the files that `mglia segment` writes.

        Args:
            output_dir: the result directory, which is created if necessary.
            probability: also write `<case>_prob.nii.gz`.
            dicom: for a DICOM scan, also write a Segmentation and a measurement report.
            overwrite: replace this scan's mask even if the user edited or supplied it.

        Returns:
            The case directory. Its name has a hash appended if another scan has this case name in `output_dir`.

        Raises:
            InputError: if saving would replace a file of the user's.
        """
        directory = ResultDirectory(output_dir)
        (case_name,) = directory.reserve_case_names([self.source], self.scan.fingerprint)
        directory.write_result(replace(self, case=case_name), probability, dicom, overwrite)
        directory.write_summary()
        return directory.get_case_files(case_name).directory
