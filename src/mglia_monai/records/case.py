"""The description of one case: its file paths and its attributes in the dataset."""

from typing import Any, TypedDict

COMPOSITE = "composite"
"""The value of `Case["simulated"]` for a scan that was composed on real heads or arteries."""
INSERTED = "inserted"
"""The value of `Case["simulated"]` for a real CTA with inserted aneurysms."""


class Case(TypedDict, total=False):
    """One case. It is a mapping because MONAI's datasets and MONAI Label pass cases as dictionaries.

    Attributes:
        case: the case name.
        image: the scan's path, the files of a DICOM series, or a nibabel image; None if it is missing.
        label: the label's path; None if it is missing.
        subset: `train`, `validation`, or the name of a test subset.
        patient: the patient identifier, if known.
        site: the institution that acquired the scan, if known.
        label_values: the label values that mean aneurysm; None if the label file determines them.
        has_requested_values: whether the user gave `label_values`.
        class_values: the `LabelClass` of each nonzero label value that `dataset.json` declares.
        has_complete_vessels: whether every vessel is labeled, so that the background contains none.
        weight: the relative probability with which training samples the case; 1 if absent.
        simulated: False for a clinical scan, True for a synthetic one, `COMPOSITE` or `INSERTED`.
        source: the directory of a DICOM series.
        study: the name of a DICOM series' study.
        problem: why the case cannot be read.
        candidates: the series that could be the CTA of an ambiguous study.
    """

    case: str
    image: Any
    label: str | None
    subset: str
    patient: str | None
    site: str
    label_values: list[int] | None
    has_requested_values: bool
    class_values: dict[int, int]
    has_complete_vessels: bool
    weight: float
    simulated: bool | str
    source: str
    study: str
    problem: str
    candidates: list[Any]
