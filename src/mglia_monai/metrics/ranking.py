"""ROC AUC and average precision from histograms of scores, which scales to billions of voxels.

A probability's bin is given by the leading bits of the float32 p, or of 1 - p above 0.5. The bin width is therefore
1/16,384 of the distance to the nearer of 0 and 1, which resolves the saturated outputs of a network.
"""

import numpy as np

from mglia_monai.metrics.counts import divide_or_nan

_DROPPED_BITS = 9
_COARSE_BITS = 12
_MIDDLE_BIN = int(np.float32(0.5).view(np.int32)) >> _DROPPED_BITS
_CHUNK_VOXELS = 2**23

BIN_COUNT = 2 * _MIDDLE_BIN + 1


def compute_bin_indices(probability: np.ndarray) -> np.ndarray:
    """Return the flat int32 array of the bin of each probability. The mapping is monotonic."""
    values = np.abs(probability, dtype=np.float32).ravel("K")  # -0.0 and 0.0 have different bits.
    upper_indices = np.flatnonzero(values >= 0.5)
    upper_bins = 2 * _MIDDLE_BIN - ((1 - values[upper_indices]).view(np.int32) >> _DROPPED_BITS)
    bins = np.right_shift(values.view(np.int32), _DROPPED_BITS, out=values.view(np.int32))
    bins[upper_indices] = upper_bins
    return bins


def compute_histogram(probability: np.ndarray) -> np.ndarray:
    """Return the number of voxels in each bin, (BIN_COUNT,)."""
    values = probability.ravel("K")
    histogram = np.zeros(BIN_COUNT, np.int64)
    for start in range(0, values.size, _CHUNK_VOXELS):
        chunk_histogram = np.bincount(compute_bin_indices(values[start : start + _CHUNK_VOXELS]))
        histogram[: len(chunk_histogram)] += chunk_histogram
    return histogram


def coarsen_histogram(histogram: np.ndarray) -> np.ndarray:
    """Merge each 4,096 bins, so that the histogram is small enough to be stored per scan and resampled."""
    return np.add.reduceat(histogram, np.arange(0, BIN_COUNT, 1 << _COARSE_BITS))


def compute_coarse_histogram(bin_indices: np.ndarray) -> np.ndarray:
    """Return the coarsened histogram of the result of `compute_bin_indices`."""
    return np.bincount(bin_indices >> _COARSE_BITS, minlength=(BIN_COUNT >> _COARSE_BITS) + 1)


def compute_auc_and_ap(positives: np.ndarray, negatives: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return ROC AUC and average precision as scikit-learn defines them; NaN where undefined.

    Args:
        positives: histograms of the positive class, (..., bins), by ascending score.
        negatives: histograms of the negative class, of the same shape.
    """
    positives = positives[..., ::-1].astype(float)
    negatives = negatives[..., ::-1].astype(float)
    true_positives = positives.cumsum(-1)
    false_positives = negatives.cumsum(-1)
    ordered_pair_count = (negatives * (true_positives - positives / 2)).sum(-1)
    precisions = true_positives / np.maximum(true_positives + false_positives, 1)
    auc = divide_or_nan(ordered_pair_count, true_positives[..., -1] * false_positives[..., -1])
    average_precision = divide_or_nan((positives * precisions).sum(-1), true_positives[..., -1])
    return auc, average_precision


def compute_weighted_auc(
    scores: np.ndarray, is_positive: np.ndarray, is_negative: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return the exact ROC AUC, (resamples,), of N samples with `weights` of shape (resamples, N).

    Args:
        scores: (N,).
        is_positive: (N,) booleans.
        is_negative: (N,) booleans. A sample in neither class is ignored.
        weights: how often each resample contains each sample.
    """
    order = np.argsort(scores)
    bin_starts = np.unique(scores[order], return_index=True)[1]
    positives = np.add.reduceat((weights * is_positive)[:, order], bin_starts, axis=1)
    negatives = np.add.reduceat((weights * is_negative)[:, order], bin_starts, axis=1)
    return compute_auc_and_ap(positives, negatives)[0]


def compute_curves(positives: np.ndarray, negatives: np.ndarray) -> dict[str, list[float]]:
    """Return recall, precision and false-positive rate at each occupied bin of two histograms, by descending score."""
    is_occupied = (positives + negatives)[::-1] > 0
    true_positives = positives[::-1].cumsum()[is_occupied]
    false_positives = negatives[::-1].cumsum()[is_occupied]
    return {
        "recall": (true_positives / true_positives[-1]).tolist(),
        "precision": (true_positives / (true_positives + false_positives)).tolist(),
        "false_positive_rate": (false_positives / max(false_positives[-1], 1)).tolist(),
    }
