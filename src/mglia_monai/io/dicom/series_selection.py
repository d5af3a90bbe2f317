"""Selection of the CTA among the series of a study, by geometry, enhancement and description."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mglia_monai.io.dicom.descriptions import Keyword, classify_description, classify_image_type
from mglia_monai.io.dicom.enhancement import EnhancementProfile
from mglia_monai.io.dicom.files import is_archive
from mglia_monai.io.dicom.series import Series
from mglia_monai.io.dicom.stacks import SINGLE_SLICE, FileSet, SliceStack
from mglia_monai.io.scan import MAX_SLICE_MM
from mglia_monai.utils.errors import InputError

_REFORMATS = (Keyword.PROJECTION, Keyword.SUBTRACTION)
_MIN_AXIAL_COSINE = np.cos(np.radians(40))
_MIN_LENGTH_MM = 20
_MAX_IMAGES_PER_POSITION = 2.5
_MAX_THICKNESS_RATIO = 0.8  # A series is clearly thinner than another at this ratio or less.
_MIN_COVERAGE_FRACTION = 0.9
_MAX_LISTED_SERIES = 3


@dataclass(eq=False)
class Study:
    """The series of one study.

    Attributes:
        name: the hashed study name.
        location: a directory or archive that holds files of the study.
        candidates: the CT volumes that could be segmented.
        skipped_series: the other series, by the reason.
    """

    name: str
    location: str = field(repr=False)
    candidates: list[SliceStack] = field(default_factory=list)
    skipped_series: dict[str, list[Series]] = field(default_factory=lambda: defaultdict(list))
    _profiles: dict[SliceStack, EnhancementProfile] = field(default_factory=dict, repr=False)

    @functools.cached_property
    def cta(self) -> SliceStack | None:
        """The candidate that clearly is the CTA, or None. Pixels are read only if the headers leave a choice."""
        if len(self.candidates) == 1:
            return None if _get_reformat_keyword(self.candidates[0]) else self.candidates[0]
        usable = [stack for stack in self.candidates if not _list_geometry_reasons(stack)]
        if len(usable) == 1 and _is_described_as_arterial(usable[0]):
            return usable[0]
        eligible = [stack for stack in usable if not self.list_exclusion_reasons(stack)]
        # An unusable series counts here: if it alone is described as arterial, no other series is the CTA.
        competitors = [stack for stack in self.candidates if not self._is_unenhanced(stack)]
        has_evidence = any(map(self._is_enhanced, eligible))
        for has_mark in (_is_described_as_arterial, _has_contrast_agent):
            if any(map(has_mark, eligible)):
                eligible = list(filter(has_mark, eligible))
                has_evidence = True
            elif not has_evidence and any(map(has_mark, competitors)):
                return None
        eligible = _prefer(eligible, lambda stack: not _is_derived(stack))
        if len(eligible) > 1 and has_evidence:
            eligible = _prefer(eligible, lambda stack: Keyword.BONE not in _get_keywords(stack))
            eligible = [stack for stack in eligible if self._is_finest(stack, eligible)]
        if len(eligible) != 1 or any(self._is_less_enhanced(eligible[0], other) for other in usable):
            return None
        return eligible[0]

    def list_exclusion_reasons(self, stack: SliceStack) -> list[str]:
        """Return the reasons not to select the candidate `stack`."""
        reasons = _list_geometry_reasons(stack)
        keywords = _get_keywords(stack)
        if self._is_unenhanced(stack):
            reasons.append("unenhanced")
        elif Keyword.UNENHANCED in keywords and not self._is_enhanced(stack):
            reasons.append("described as non-contrast")
        if Keyword.OTHER_PHASE in keywords:
            reasons.append("described as another phase")
        return reasons

    def describe_skipped_series(self) -> str:
        """Return the series that are not candidates and why, with one clause for each reason."""
        clauses = []
        for reason, group in sorted(self.skipped_series.items()):
            if len(group) <= _MAX_LISTED_SERIES:
                clauses += [f"{series} is {reason}" for series in sorted(group, key=_get_series_order)]
            elif reason == SINGLE_SLICE:
                clauses.append(
                    f"each of {len(group)} series is {reason}; if an anonymizer gave each slice its own "
                    "SeriesInstanceUID, anonymize again with consistent UIDs"
                )
            else:
                clauses.append(f"each of {len(group)} series is {reason}")
        return "; ".join(clauses)

    def describe_candidate(self, stack: SliceStack) -> str:
        """Return the number, the size and the exclusion reasons of a candidate."""
        details = [f"{len(stack.slices)} slices of {stack.thickness_mm:.3g} mm", *self.list_exclusion_reasons(stack)]
        return f"{stack.series} ({', '.join(details)})"

    def describe_problem(self) -> str:
        """Return why `cta` is None."""
        if not self.candidates:
            return f"the study has no CT volume: {self.describe_skipped_series()}"
        return f"it is not clear which series is the CTA: {', '.join(map(self.describe_candidate, self.candidates))}"

    def _get_profile(self, stack: SliceStack) -> EnhancementProfile:
        if stack not in self._profiles:
            self._profiles[stack] = EnhancementProfile.from_stack(stack)
        return self._profiles[stack]

    def _lacks_enhancement(self, stack: SliceStack, other: SliceStack) -> bool:
        if stack is other or not (_is_comparable(stack) and _is_comparable(other)):
            return False
        return self._get_profile(stack).lacks_enhancement_of(self._get_profile(other))

    def _is_unenhanced(self, stack: SliceStack) -> bool:
        return any(self._lacks_enhancement(stack, other) for other in self.candidates)

    def _is_enhanced(self, stack: SliceStack) -> bool:
        return any(self._lacks_enhancement(other, stack) for other in self.candidates)

    def _is_less_enhanced(self, stack: SliceStack, other: SliceStack) -> bool:
        return stack is not other and self._get_profile(stack).is_less_enhanced_than(self._get_profile(other))

    def _is_finest(self, stack: SliceStack, eligible: list[SliceStack]) -> bool:
        """Return whether `stack` is a clearly thinner reconstruction of each of the other `eligible` series."""
        others = [other for other in eligible if other is not stack]
        # Enhanced series without a mark of the CTA may be different phases.
        is_marked = _is_described_as_arterial(stack) or _has_contrast_agent(stack)
        return not others or (is_marked and all(_is_finer(stack, other) for other in others))


def group_studies(file_set: FileSet) -> list[Study]:
    """Return the studies of `file_set`, sorted by name."""
    studies: dict[str, Study] = {}
    for stack in sorted(file_set.stacks, key=lambda stack: _get_series_order(stack.series)):
        if stack.series.study not in studies:
            studies[stack.series.study] = Study(stack.series.study, stack.location)
        study = studies[stack.series.study]
        # A description alone only prevents automatic selection, so that the user can still select the series.
        reformats = classify_image_type(stack.slices[0].image_type)
        reformat = next(iter(reformats), _get_reformat_keyword(stack) if _is_derived(stack) else None)
        if reformat:
            study.skipped_series[f"a {reformat}"].append(stack.series)
        else:
            study.candidates.append(stack)

    # Single slices that each have a study UID of their own are reported once for their directory.
    single_slice_studies: dict[Path, str] = {}
    for series, location, reason in sorted(file_set.skipped_series, key=lambda entry: entry.reason == SINGLE_SLICE):
        name = series.study
        if reason == SINGLE_SLICE and name not in studies:
            name = single_slice_studies.setdefault(location, name)
        studies.setdefault(name, Study(name, str(location))).skipped_series[reason].append(series)
    return [studies[name] for name in sorted(studies)]


def select_single_stack(paths: Sequence[Path]) -> SliceStack:
    """Return the CTA of the only study in `paths`. A list of files that form one stack is accepted without selection.

    Raises:
        InputError: if files are unreadable, there is not exactly one study, or its CTA is ambiguous.
    """
    file_set = FileSet.from_paths(paths)
    if file_set.unreadable:
        raise InputError(describe_unreadable(min(file_set.unreadable.values())))
    if len(file_set.stacks) == 1 and not (paths[0].is_dir() or is_archive(paths[0])):
        return file_set.stacks[0]
    studies = group_studies(file_set)
    if len(studies) != 1:
        raise InputError(f"the input holds {len(studies) or 'no'} DICOM studies; pass the files of exactly one")
    if (stack := studies[0].cta) is None:
        raise InputError(studies[0].describe_problem())
    return stack


def describe_unreadable(cause: str) -> str:
    """Return the error message for an entry of `FileSet.unreadable`."""
    return f"DICOM files cannot be read: {cause}"


def _get_series_order(series: Series) -> tuple[int, int, str]:
    return series.number or 0, series.acquisition or 0, series.case


def _get_keywords(stack: SliceStack) -> tuple[Keyword, ...]:
    return classify_description(stack.series.description)


def _get_reformat_keyword(stack: SliceStack) -> Keyword | None:
    return next((keyword for keyword in _get_keywords(stack) if keyword in _REFORMATS), None)


def _list_geometry_reasons(stack: SliceStack) -> list[str]:
    """Return the reasons that make `stack` unusable whatever its phase."""
    reformat = _get_reformat_keyword(stack)
    has_repeats = len(stack.slices) > _MAX_IMAGES_PER_POSITION * (len(stack.spacings_mm) + 1)
    conditions = {
        "thick slices": stack.thickness_mm > MAX_SLICE_MM,
        "not axial": not _is_axial(stack),
        "a time series": has_repeats or stack.has_overlapping_acquisitions,
        f"under {_MIN_LENGTH_MM} mm long": stack.spacings_mm.sum() < _MIN_LENGTH_MM,
        f"described as a {reformat}": reformat is not None,
    }
    return [reason for reason, applies in conditions.items() if applies]


def _is_axial(stack: SliceStack) -> bool:
    return bool(abs(stack.normal[2]) >= _MIN_AXIAL_COSINE)


def _is_comparable(stack: SliceStack) -> bool:
    return _is_axial(stack) and _get_reformat_keyword(stack) is None


def _is_derived(stack: SliceStack) -> bool:
    return "DERIVED" in stack.slices[0].image_type


def _has_contrast_agent(stack: SliceStack) -> bool:
    return stack.series.has_contrast_agent


def _is_described_as_arterial(stack: SliceStack) -> bool:
    keywords = _get_keywords(stack)
    return Keyword.ARTERIAL in keywords and Keyword.UNENHANCED not in keywords and Keyword.OTHER_PHASE not in keywords


def _prefer(stacks: list[SliceStack], is_preferred: Callable[[SliceStack], bool]) -> list[SliceStack]:
    return list(filter(is_preferred, stacks)) or stacks


def _is_finer(stack: SliceStack, other: SliceStack) -> bool:
    """Return whether `stack` has clearly thinner slices than `other`, and covers nearly all of its range."""
    z_mm = stack.center_z_mm
    other_z_mm = other.center_z_mm
    shared_mm = min(z_mm.max(), other_z_mm.max()) - max(z_mm.min(), other_z_mm.min())
    is_thinner = stack.thickness_mm <= _MAX_THICKNESS_RATIO * other.thickness_mm
    return bool(is_thinner and shared_mm >= _MIN_COVERAGE_FRACTION * np.ptp(other_z_mm))
