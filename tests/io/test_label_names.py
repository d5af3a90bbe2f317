import pytest

from mglia_monai.io.label_names import classify_names
from mglia_monai.records.label_classes import LabelClass
from mglia_monai.utils.errors import InputError

ANEURYSM = LabelClass.ANEURYSM
ARTERY = LabelClass.ARTERY
VEIN = LabelClass.VEIN


def classify(*names, **options):
    return list(classify_names(dict(enumerate(names, 1)), "--values", **options).values())


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("non-ruptured aneurysm", ANEURYSM),
        ("Aneurysm_2 (left M1), unruptured", ANEURYSM),
        ("basilar artery tip aneurysm", ANEURYSM),
        ("Aneurysma 2", ANEURYSM),
        ("UIA", ANEURYSM),
        ("颅内动脉瘤", ANEURYSM),
        ("Arteries", ARTERY),
        ("parent artery of the aneurysm", ARTERY),
        ("left middle cerebral artery", ARTERY),
        ("superior sagittal sinus", VEIN),
        ("vein of Galen", VEIN),
        ("ignore", LabelClass.IGNORED),
        ("no aneurysm", LabelClass.BACKGROUND),
        ("non-aneurysmal", LabelClass.BACKGROUND),
        ("vessel", LabelClass.BACKGROUND),
        ("skull", LabelClass.BACKGROUND),
    ],
)
def test_unambiguous_name_gives_its_class(name, expected):
    assert classify("aneurysm", name) == [ANEURYSM, expected]


@pytest.mark.parametrize(
    "name",
    ["AComA", "anuerysm 2", "aneurysm clip", "possible aneurysm", "artery and aneurysm", "thrombus", "Segment_2", ""],
)
def test_ambiguous_name_beside_an_aneurysm_is_rejected(name):
    with pytest.raises(InputError, match=r"class of 2 is ambiguous.*--values"):
        classify("aneurysm", name)


@pytest.mark.parametrize("name", ["", "Segment_1", "Segment_1 Tissue", "foreground", "ground truth", "lesion A"])
def test_single_generic_name_is_an_aneurysm(name):
    assert classify(name) == [ANEURYSM]


@pytest.mark.parametrize("name", ["Basilar artery tip", "basilar artery", "MCA", "clip", "tumor"])
def test_single_location_or_unknown_name_is_rejected(name):
    with pytest.raises(InputError, match="ambiguous"):
        classify(name)


def test_abbreviations_are_vessels_only_in_a_dataset_with_another_class():
    assert classify("R-ICA", "L-P1P2", "3rd-A2", "SSS", is_dataset=True) == [ARTERY, ARTERY, ARTERY, VEIN]
    with pytest.raises(InputError, match="class of 2, 3 is"):
        classify("aneurysm", "ICA", "MCA")
    with pytest.raises(InputError, match="class of 1, 2 is"):
        classify("ICA", "MCA", is_dataset=True)


def test_requested_values_override_the_names():
    assert classify("aneurysm", "AComA", "vein", aneurysm_values=[2]) == [LabelClass.BACKGROUND, ANEURYSM, VEIN]
