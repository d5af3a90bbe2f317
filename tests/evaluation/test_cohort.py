"""`mglia evaluate` on other tools' masks, against label masks and points."""

import json
import re
import shutil

import nibabel as nib
import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as sklearn
from support import ORIENTATIONS, make_sphere, read_rows, read_voxels, run_mglia, save_nifti

from mglia_monai.evaluation import estimates
from mglia_monai.evaluation.cohort import evaluate_cohort
from mglia_monai.utils.errors import InputError

SHAPE = (40, 16, 16)
AFFINE = np.diag([0.5, 0.5, 0.8, 1])
MEDIUM = make_sphere(SHAPE, (8, 8, 8), 3)  # Centered at (4, 4, 6.4) mm.
SMALL = make_sphere(SHAPE, (30, 8, 8), 1)  # Centered at (15, 4, 6.4) mm.
EMPTY = np.zeros(SHAPE, bool)
LABELS_AND_PREDICTIONS = {
    "both": (MEDIUM | SMALL, MEDIUM),
    "missed": (MEDIUM, EMPTY),
    "false": (EMPTY, SMALL),
    "clear": (EMPTY, EMPTY),
}
OUTPUT_FILES = ("metrics.json", "lesions.csv", "metrics.html")


@pytest.fixture(autouse=True)
def reduce_resample_count(monkeypatch):
    monkeypatch.setattr(estimates, "RESAMPLE_COUNT", 200)


@pytest.fixture
def directories(tmp_path):
    """The directories of another tool's masks and probability maps, of the labels, and for the outputs."""
    rng = np.random.default_rng(0)
    for case, (label, prediction) in LABELS_AND_PREDICTIONS.items():
        save_mask(tmp_path / "labels" / f"{case}.nii.gz", label)
        save_mask(tmp_path / "tool" / f"{case}.nii.gz", prediction)
        probability = 0.5 * prediction + 0.1 * label + rng.uniform(0, 0.4, SHAPE)
        save_nifti(tmp_path / "tool" / f"{case}_prob.nii.gz", probability.astype(np.float32), AFFINE)
    return tmp_path / "tool", tmp_path / "labels", tmp_path / "scores"


def save_mask(path, voxels):
    return save_nifti(path, voxels.astype(np.uint8), AFFINE)


def write_lines(path, *lines):
    path.write_text("\n".join(lines))
    return path


def test_metrics_and_lesion_rows_of_known_cases(directories):
    predictions, labels, output = directories
    path = predictions / "both.nii.gz"
    nib.save(nib.load(path).as_reoriented(ORIENTATIONS[29]), path)
    assert run_mglia("evaluate", "--pred", predictions, "--truth", labels, "-o", output) == 0
    metrics = json.loads((output / "metrics.json").read_text())

    lesion_metrics = [metrics["lesion"][key] for key in ("count", "found", "false_positives_per_scan", "dice")]
    assert lesion_metrics == [3, 1, 0.25, 1]
    assert (metrics["scan"]["sensitivity"], metrics["scan"]["specificity"]) == (0.5, 0.5)
    assert [values["lesion"]["sensitivity"] for values in metrics["by_size"].values()] == [0, 0.5, None]
    assert metrics["curves"]["froc"]["sensitivity"] == pytest.approx([1 / 3, 1 / 3])

    voxel = metrics["voxel"]
    is_labeled = np.reshape([label for label, _ in LABELS_AND_PREDICTIONS.values()], (4, -1))
    probabilities = np.reshape(
        [read_voxels(predictions / f"{case}_prob.nii.gz") for case in LABELS_AND_PREDICTIONS], (4, -1)
    )
    assert voxel["hd95_undefined_scans"] == 2
    assert voxel["auc"] == pytest.approx(sklearn.roc_auc_score(is_labeled.ravel(), probabilities.ravel()), abs=1e-4)
    assert voxel["ap"] == pytest.approx(
        sklearn.average_precision_score(is_labeled.ravel(), probabilities.ravel()), abs=1e-4
    )
    assert voxel["ap_ci95"][0] < voxel["ap"] < voxel["ap_ci95"][1]
    assert metrics["scan"]["auc"] == sklearn.roc_auc_score(is_labeled.any(1), probabilities.max(1))

    assert [(row["case"], row["outcome"], row["center_r_mm"]) for row in read_rows(output, "lesions.csv")] == [
        ("both", "found", "4.0"),
        ("both", "missed", "15.0"),
        ("false", "false positive", "15.0"),
        ("missed", "missed", "4.0"),
    ]


def test_prediction_sets_have_paired_differences_and_escaped_names(directories):
    predictions, labels, output = directories
    copy = predictions.with_name("a&b")
    copy.mkdir()
    for case in LABELS_AND_PREDICTIONS:
        shutil.copy(predictions / f"{case}.nii.gz", copy / f"{case}_seg.nii.gz")

    identical, perfect = evaluate_cohort([predictions, copy, labels], labels, output)["compared"]

    assert identical["lesion"]["sensitivity_ci95"] != [1 / 3, 1 / 3]
    assert identical["difference"]["lesion"]["sensitivity_ci95"] == [0, 0]
    assert identical["voxel"]["auc"] is identical["scan"]["auc"] is identical["curves"]["froc"] is None
    assert perfect["difference"]["lesion"]["sensitivity"] == pytest.approx(2 / 3)
    page = (output / "metrics.html").read_text(encoding="utf-8")
    assert "a&amp;b minus tool" in page
    assert not re.search("a&b|https?:", page)


def test_interval_resamples_patients_and_matches_the_binomial(monkeypatch):
    monkeypatch.setattr(estimates, "RESAMPLE_COUNT", 2000)
    is_detected = np.arange(50) < 35
    weights = estimates.sample_bootstrap_weights([f"patient {index}" for index in range(50) for _ in range(4)])
    summary = estimates.summarize_estimates({"fraction": weights @ is_detected.repeat(4) / weights.sum(1)})
    assert summary["fraction_ci95"] == pytest.approx(np.divide(stats.binom.interval(0.95, 50, 0.7), 50), abs=0.021)


def test_missing_prediction_and_mismatched_grid_name_their_case(directories):
    predictions, labels, output = directories
    save_nifti(predictions / "false.nii.gz", SMALL.astype(np.uint8), AFFINE + np.eye(4, k=3))
    (predictions / "clear.nii.gz").unlink()
    with pytest.raises(InputError, match="no prediction for clear"):
        evaluate_cohort(predictions, labels, output)
    with pytest.raises(InputError, match="false in tool: the grids differ"):
        evaluate_cohort(predictions, labels, output, exclude="clear")
    assert not output.exists()


def test_predictions_without_a_label_are_logged(directories, caplog):
    predictions, labels, output = directories
    (labels / "false.nii.gz").unlink()
    save_mask(predictions / "extra_seg.nii.gz", SMALL)
    evaluate_cohort(predictions, labels, output, exclude="clear")
    assert "no selected label matches them: extra, false." in caplog.text


def test_case_name_may_end_in_the_channel_suffix(tmp_path):
    for name, mask in (("a", MEDIUM), ("a_0000", SMALL)):
        save_mask(tmp_path / "dataset" / "imagesTs" / f"{name}_0000.nii.gz", mask)
        save_mask(tmp_path / "dataset" / "labelsTs" / f"{name}.nii.gz", mask)
        save_mask(tmp_path / "tool" / f"{name}.nii.gz", mask)
    assert evaluate_cohort(tmp_path / "tool", tmp_path / "dataset", tmp_path / "scores")["lesion"]["found"] == 2


def test_absent_pred_value_is_an_error(directories):
    with pytest.raises(InputError, match="tool: --pred-values selects 2"):
        evaluate_cohort(*directories, pred_values=[2])


def test_ignored_voxels_are_excluded_from_every_metric(tmp_path):
    is_ignored = make_sphere(SHAPE, (30, 8, 8), 4)
    dataset = tmp_path / "dataset"
    save_mask(dataset / "imagesTs" / "a_0000.nii.gz", EMPTY)
    save_mask(dataset / "labelsTs" / "a.nii.gz", MEDIUM + 2 * is_ignored)
    write_lines(dataset / "dataset.json", json.dumps({"labels": {"background": 0, "aneurysm": 1, "ignore": 2}}))
    save_mask(tmp_path / "tool" / "a.nii.gz", MEDIUM | SMALL)
    save_nifti(tmp_path / "tool" / "a_prob.nii.gz", (0.6 * MEDIUM + 0.9 * SMALL).astype(np.float32), AFFINE)

    metrics = evaluate_cohort(tmp_path / "tool", dataset, tmp_path / "scores")

    assert (metrics["lesion"]["found"], metrics["lesion"]["false_positives"]) == (1, 0)
    assert [metrics["voxel"][key] for key in ("precision", "auc", "ap", "hd95_mm")] == [1, 1, 1, 0]


def test_outputs_contain_no_path_or_patient_identifier(directories, tmp_path):
    predictions, labels, output = directories
    copies = [shutil.copytree(predictions, tmp_path / parent / "masks") for parent in ("Doe_Jane", "Roe_John")]
    write_lines(labels / "patients.csv", "case,patient", "both,MRN771", "missed,MRN771", "false,MRN772", "clear,MRN773")

    metrics = evaluate_cohort(copies, labels, output)

    assert (metrics["name"], metrics["intervals"]["over"]) == ("masks (1)", "patients")
    for name in OUTPUT_FILES:
        assert not re.search(f"MRN|Doe_Jane|Roe_John|{tmp_path.name}", (output / name).read_text(encoding="utf-8"))
    patients = {row["case"]: row["patient"] for row in read_rows(output, "lesions.csv")}
    assert patients["both"] == patients["missed"] != patients["false"]


@pytest.mark.parametrize(("value", "expected_text"), [(True, "simulated scans"), ("inserted", "inserted aneurysms")])
def test_synthetic_data_is_stated(directories, value, expected_text):
    predictions, labels, output = directories
    write_lines(labels / "dataset.json", json.dumps({"simulated": value}))
    assert evaluate_cohort(predictions, labels, output)["simulated"] is True
    assert expected_text in (output / "metrics.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", OUTPUT_FILES)
def test_users_file_is_not_overwritten(directories, name):
    output = directories[2]
    output.mkdir()
    write_lines(output / name, "case,r,a,s")
    with pytest.raises(InputError, match=f"{name} exists"):
        evaluate_cohort(*directories)
    assert (output / name).read_text() == "case,r,a,s"


def test_previous_outputs_are_replaced(directories):
    evaluate_cohort(*directories)
    evaluate_cohort(*directories, exclude="both")
    assert [row["case"] for row in read_rows(directories[2], "lesions.csv")] == ["false", "missed"]


def test_volume_agreement_is_that_of_the_voxel_counts(directories):
    predictions, labels, output = directories
    shrunk = make_sphere(SHAPE, (8, 8, 8), 2)
    save_mask(predictions / "missed.nii.gz", shrunk)
    difference_mm3 = 0.2 * (shrunk.sum() - MEDIUM.sum())

    agreement = evaluate_cohort(predictions, labels, output)["agreement"]

    assert (agreement["volume_mm3"]["count"], agreement["volume_mm3"]["bias"]) == (2, pytest.approx(difference_mm3 / 2))
    assert agreement["max_diameter_mm"]["bias"] == pytest.approx(-0.8, abs=0.25)  # One radius is 0.8 mm shorter.
    assert (output / "metrics.html").read_text(encoding="utf-8").count("<circle") == 4


def test_points_give_the_lesion_metrics_of_masks_by_site(directories, tmp_path):
    predictions, labels, output = directories
    rows = (
        "both,4,4,6.4,5,North",
        "both,15,4,6.4,2,North",
        "missed,4,4,6.4,5,<South>",
        "false,,,,,<South>",
        "clear,,,,,North",
    )
    table = write_lines(tmp_path / "points.csv", "case,r,a,s,diameter_mm,site", *rows)
    expected = evaluate_cohort(predictions, labels, output)

    assert run_mglia("evaluate", "--pred", predictions, "--truth", table, "-o", output) == 0

    actual = json.loads((output / "metrics.json").read_text())
    assert actual.keys() == expected.keys()
    assert actual["voxel"] == dict.fromkeys(expected["voxel"])
    assert actual["lesion"]["dice"] is None
    for key in ("count", "found", "false_positives"):
        assert actual["lesion"][key] == expected["lesion"][key]
        assert actual["by_size"]["small"]["lesion"][key] == expected["by_size"]["small"]["lesion"][key]
    assert actual["scan"]["auc"] == expected["scan"]["auc"]
    assert actual["curves"]["froc"] == expected["curves"]["froc"]
    site_counts = {
        site: (values["lesion"]["found"], values["lesion"]["false_positives"])
        for site, values in actual["by_site"].items()
    }
    assert site_counts == {"North": (1, 0), "<South>": (0, 1)}
    assert "Site &lt;South&gt;" in (output / "metrics.html").read_text(encoding="utf-8")


def test_unlocalized_positive_scan_counts_only_in_scan_metrics(directories, tmp_path):
    predictions, _, output = directories
    rows = ("both.nii.gz,,,,true", "missed.nii.gz,4,4,6.4,", "false.nii.gz,,,,false")
    metrics = evaluate_cohort(predictions, write_lines(tmp_path / "points.csv", "image,r,a,s,present", *rows), output)

    assert [metrics["scan"][key] for key in ("count", "positive", "sensitivity", "specificity")] == [3, 2, 0.5, 0]
    assert [metrics["lesion"][key] for key in ("count", "false_positives", "false_positives_per_scan")] == [1, 1, 0.5]
    assert max(metrics["curves"]["froc"]["false_positives_per_scan"]) == 0.5
    assert [row["outcome"] for row in read_rows(output, "lesions.csv")] == ["not scored", "missed", "false positive"]


def test_point_outside_the_scan_is_an_error(directories, tmp_path):
    predictions, _, output = directories
    with pytest.raises(InputError, match=r"both in tool: these points are outside the scan: \(-4.0, -4.0, 6.4\)"):
        evaluate_cohort(predictions, write_lines(tmp_path / "points.csv", "case,r,a,s", "both,-4,-4,6.4"), output)
