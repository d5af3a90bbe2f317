import numpy as np
import pytest
from ignite.engine import Engine

from mglia_monai.geometry.volume import Volume
from mglia_monai.handlers.validation import DetectionMetric
from mglia_monai.transforms.lesion_mask import LesionMaskd


def to_tensor(voxels):
    return Volume(voxels, np.eye(4)).as_tensor()


def compute_metrics(labels, predictions, **batch_entries):
    engine = Engine(
        lambda _, batch: {"label": to_tensor(labels[batch["index"]]), "pred": to_tensor(predictions[batch["index"]])}
    )
    DetectionMetric().attach(engine, "val_score")
    return engine.run([{"index": index} | batch_entries for index in range(len(labels))]).metrics


def test_metrics_of_one_true_positive_one_false_negative_and_one_false_positive():
    labels, predictions = np.zeros((2, 2, 20, 4, 4), np.uint8)
    labels[:, :4] = 1
    predictions[0, [0, 1, 2, 10]] = 1
    assert compute_metrics(labels, predictions) == pytest.approx(
        {
            "val_score": (5 * 0.5 / (4 + 0.5 + 0.5) + 0.5) / 2,
            "val_dice": 2 * 3 / (8 + 4),
            "val_precision": 3 / 4,
            "val_recall": 3 / 8,
            "val_hd95_mm": 7,
            "val_hd95_undefined_scans": 1,
            "val_lesions": 2,
            "val_lesions_found": 1,
            "val_false_positives_per_scan": 0.5,
        }
    )


def test_predictions_in_ignored_voxels_are_not_counted():
    label, prediction, ignored = np.zeros((3, 20, 4, 4), np.uint8)
    label[:4] = 1
    prediction[[0, 1, 2, 3, 4, 10]] = 1
    ignored[4:12] = 1
    metrics = compute_metrics([label], [prediction], ignored=to_tensor(ignored))
    assert (metrics["val_dice"], metrics["val_false_positives_per_scan"]) == (1, 0)


@pytest.mark.parametrize(("scan_count", "expected"), [(5, (0.7, 2, 0)), (4, (None, None, 2))])
def test_operating_point_is_selected_with_five_lesions(scan_count, expected):
    label = np.zeros((20, 4, 4), np.uint8)
    label[:4] = 1
    probability = label * np.float32(0.82)
    probability[8:12] = 0.55
    probability[16, 0, 0] = 0.99
    output = {"label": to_tensor(label), "pred": to_tensor(probability)}
    engine = Engine(lambda *_: LesionMaskd("pred", outline=0.5)(output))
    DetectionMetric(tune=True).attach(engine, "val_score")
    metrics = engine.run([{"index": index} for index in range(scan_count)]).metrics
    assert tuple(map(metrics.get, ("val_threshold", "val_min_volume_mm3", "val_false_positives_per_scan"))) == expected
    assert metrics["val_lesions_found"] == metrics["val_lesions_found_within_0.25_fp"] == scan_count
