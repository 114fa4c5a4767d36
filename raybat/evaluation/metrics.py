"""Every metric of one set of scores, for the data and for each bootstrap draw. Fake is the positive class."""

from typing import Any

import numba
import numpy as np

from raybat.config import BOOTSTRAP_DRAWS

CURVE_METRICS = ("auc", "average_precision", "eer", "tpr_at_1pct_fpr", "tpr_at_5pct_fpr")
THRESHOLD_METRICS = (
    "accuracy",
    "balanced_accuracy",
    "precision",
    "recall",
    "f1",
    "precision_real",
    "recall_real",
    "f1_real",
)
NAMES = (*CURVE_METRICS, *THRESHOLD_METRICS, "calibration_error")
CALIBRATION_BINS = 10
# With fewer real videos than these, a single one that is called fake is already more than the rate allows.
LEAST_REAL_VIDEOS = {"tpr_at_1pct_fpr": 100, "tpr_at_5pct_fpr": 20}


def bootstrap_weights(groups: int, seed: int = 0) -> np.ndarray:
    """[1 + draws, groups]: how often each group counts. Row 0 is the data itself.

    Frames of a video, and a fake with its original, are not independent, so whole groups are drawn. Models
    that meet the same draws have paired differences.
    """
    rng = np.random.default_rng(seed)
    weights = np.ones((1 + BOOTSTRAP_DRAWS if groups > 1 else 1, groups), np.uint8)
    for row in weights[1:]:
        row[:] = np.bincount(rng.integers(groups, size=groups), minlength=groups)
    return weights


def measure(
    scores: np.ndarray, labels: np.ndarray, groups: np.ndarray, weights: np.ndarray, threshold: float
) -> np.ndarray:
    """[row of weights, name in NAMES]. A metric that does not exist, as AUC for one class, is NaN."""
    order = np.argsort(-scores, kind="stable")
    ranked = scores[order].astype(float), labels[order].astype(int), groups[order].astype(int)
    return _measure_draws(*ranked, weights, threshold)


# Below, scores are in falling order, and a sample counts `weight[its group]` times.
_compiled = numba.njit(cache=True, nogil=True, error_model="numpy")  # 0 / 0 is NaN


@_compiled
def _measure_draws(scores: Any, labels: Any, groups: Any, weights: Any, threshold: float) -> Any:
    found = np.empty((len(weights), len(NAMES)))
    for draw, weight in enumerate(weights):
        fakes = reals = true_positives = false_positives = 0.0
        gaps = np.zeros(CALIBRATION_BINS)  # in each bin of scores, the fakes that there are minus those expected
        for i in range(len(scores)):
            count = float(weight[groups[i]])
            fakes += count * labels[i]
            reals += count * (1 - labels[i])
            if scores[i] >= threshold:
                true_positives, false_positives = fakes, reals
            score_bin = min(int(scores[i] * CALIBRATION_BINS), CALIBRATION_BINS - 1)
            gaps[score_bin] += count * (labels[i] - scores[i])
        calibration_error = np.abs(gaps).sum() / (fakes + reals) if fakes and reals else np.nan
        found[draw] = (
            *_along_curve(scores, labels, groups, weight, fakes, reals),
            *_at_threshold(true_positives, false_positives, fakes, reals),
            calibration_error,
        )
    return found


@_compiled
def _at_threshold(true_positives: float, false_positives: float, fakes: float, reals: float) -> tuple[float, ...]:
    """THRESHOLD_METRICS."""
    true_negatives = reals - false_positives
    false_negatives = fakes - true_positives
    accuracy = (true_positives + true_negatives) / (fakes + reals)
    recall = true_positives / fakes
    recall_real = true_negatives / reals
    balanced_accuracy = (recall + recall_real) / 2
    precision = f1 = precision_real = f1_real = np.nan
    if fakes and reals:
        called_fake = true_positives + false_positives
        called_real = true_negatives + false_negatives
        precision = true_positives / max(called_fake, 1)
        precision_real = true_negatives / max(called_real, 1)
        f1 = 2 * true_positives / (fakes + called_fake)
        f1_real = 2 * true_negatives / (reals + called_real)
    return accuracy, balanced_accuracy, precision, recall, f1, precision_real, recall_real, f1_real


@_compiled
def _along_curve(scores: Any, labels: Any, groups: Any, weight: Any, fakes: float, reals: float) -> tuple[float, ...]:
    """CURVE_METRICS, from one walk along the ROC curve. `tp` and `fp` count true and false positives."""
    if not (fakes and reals):
        return np.nan, np.nan, np.nan, np.nan, np.nan
    tp = fp = last_tp = last_fp = 0.0
    area = precision_sum = tp_at_1pct = tp_at_5pct = 0.0
    eer = -1.0  # not reached yet
    for i in range(len(scores)):
        count = float(weight[groups[i]])
        tp += count * labels[i]
        fp += count * (1 - labels[i])
        if i + 1 < len(scores) and scores[i + 1] == scores[i]:
            continue  # tied scores make one step
        area += (fp - last_fp) * (tp + last_tp) / 2
        precision_sum += (tp - last_tp) * tp / max(tp + fp, 1)
        if 100 * fp <= reals:
            tp_at_1pct = tp
        if 20 * fp <= reals:
            tp_at_5pct = tp
        if eer < 0 and fp * fakes >= (fakes - tp) * reals:  # the two error rates cross within this step
            gap_before = 1 - last_tp / fakes - last_fp / reals
            gap_after = 1 - tp / fakes - fp / reals
            eer = (last_fp + (fp - last_fp) * gap_before / (gap_before - gap_after)) / reals
        last_tp, last_fp = tp, fp
    return area / (fakes * reals), precision_sum / fakes, eer, tp_at_1pct / fakes, tp_at_5pct / fakes
