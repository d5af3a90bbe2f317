"""Tests of hard negative mining."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from ignite.engine import Engine
from support import make_sphere

from mglia_monai.data.labeled_scan import LabeledScan
from mglia_monai.geometry.volume import Volume
from mglia_monai.handlers.mining import FalsePositiveMiner
from mglia_monai.records.label_classes import LabelClass

SHAPE = (91, 21, 21)
SAC, WEAK_DISTRACTOR, IGNORED_REGION, STRONG_DISTRACTOR = (make_sphere(SHAPE, (x, 10, 10), 2) for x in (10, 25, 50, 80))


@pytest.fixture
def dataset():
    hu = (400 * SAC + 500 * WEAK_DISTRACTOR + 700 * IGNORED_REGION + 600 * STRONG_DISTRACTOR).astype(np.int16)
    classes = (LabelClass.ANEURYSM * SAC + LabelClass.IGNORED * IGNORED_REGION).astype(np.uint8)
    scan = LabeledScan.from_classes(Volume(hu, np.eye(4)), Volume(classes, np.eye(4)))
    return SimpleNamespace(entries=[SimpleNamespace(open=lambda: scan)], hard_negatives=[], hard_negative_fraction=1)


@pytest.mark.parametrize(("max_count_per_scan", "expected_x_mm"), [(20, [35, -20]), (1, [35])])
def test_scan_mining_takes_each_false_positive_once_by_descending_score(dataset, max_count_per_scan, expected_x_mm):
    miner = FalsePositiveMiner(
        dataset, torch.nn.Identity(), lambda hu, _: hu / 1000, 1, max_count_per_scan=max_count_per_scan
    )
    for epoch in (1, 2):
        miner(SimpleNamespace(state=SimpleNamespace(epoch=epoch, max_epochs=3)))
    expected = [(x_mm, 0, 0) for x_mm in expected_x_mm]
    np.testing.assert_allclose([point for _, point in dataset.hard_negatives], expected, atol=1e-6)


@pytest.mark.parametrize("channel_count", [1, 3])
def test_patch_mining_takes_only_false_positives_in_the_interior(dataset, channel_count):
    logits = torch.full((5, channel_count, 32, 32, 32), 9.0)
    logits[:, 0] = -9
    label = torch.zeros(5, 1, 32, 32, 32)
    vessels = label.byte()
    logits[0, 0, 21, 9, 13] = 9  # A false positive.
    label[1, 0, 8:11, 16:19, 20:23] = 1  # A false negative.
    label[2, 0, 12:15, 12:15, 12:15] = 1
    logits[2, 0, 13:18, 13, 13] = 9  # A true positive that exceeds its label.
    logits[3, 0, 1, 9, 9] = 9  # On the patch boundary.
    vessels[4, 0, 12:15, 12:15, 12:15] = LabelClass.IGNORED
    logits[4, 0, 13:18, 13, 13] = 9
    batch = {"scan": torch.arange(5), "affine": torch.eye(4).repeat(5, 1, 1)}
    engine = Engine(lambda *_: {"pred": ([logits], None), "label": (label, None, vessels)})
    FalsePositiveMiner(dataset, None, None, interval=0).attach(engine)
    engine.run([batch])
    assert [index for index, _ in dataset.hard_negatives] == [0]
    np.testing.assert_allclose([point for _, point in dataset.hard_negatives], [(21, 9, 13)], atol=2)
