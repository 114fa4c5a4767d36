"""What validation decides: the objective that ranks trials and epochs, the calibration, and the threshold."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_curve

from raybat.config import WHOLE_SPLIT
from raybat.data.sampling.blended_crops import narrowed
from raybat.data.sampling.made_up import KINDS, MadeUpCrops
from raybat.data.selection import Selection
from raybat.data.store import Crops, Store
from raybat.evaluation.conditions import CLEAN, DEGRADED, DEGRADED_AS_STORED

# Training on a crop takes at least five times as long as scoring it, so validation takes under a fifth of an epoch.
SCORES_PER_TRAINING_CROP = 0.9
LEAST_SCORES = 500  # of each set, however few crops are trained on
LEAST_GROUPS = 10
MOST_MADE_UP = 2000  # of each set, since they stay in memory
LEAST_SLOPE = 1e-2


class ValidationSet(NamedTuple):
    name: str
    stored: Crops
    conditions: tuple[str, str]  # of the stored crops: clean, and degraded
    made_up: MadeUpCrops | None


class Margins(NamedTuple):
    """A detector's z on one validation set."""

    clean: np.ndarray
    degraded: np.ndarray
    made_up: np.ndarray


def _sample(rows: pd.DataFrame, most: float, least_groups: int = LEAST_GROUPS) -> pd.DataFrame:
    """Whole groups of related videos, in a fixed random order, up to `most` crops. Each label keeps its share."""
    if len(rows) <= most:
        return rows
    groups = rows.groupby("group").label.agg(["size", "min", "max"]).sample(frac=1, random_state=0)
    alike = groups.groupby(["min", "max"])["size"]  # groups of reals, of fakes, and of both
    fits = alike.cumsum() <= alike.transform("sum") * most / len(rows)
    return rows[rows.group.isin(groups.index[fits | (alike.cumcount() < least_groups)])]


def _make_synthetic_fakes(store: Store, rows: pd.DataFrame, kinds: Sequence[str]) -> MadeUpCrops:
    reals = store.manifest[store.manifest.video.isin(rows.video[rows.label == 0])]
    return MadeUpCrops(Crops(store, _sample(reals, MOST_MADE_UP)), kinds)


def validation_sets(data: Selection, objective: Sequence[str]) -> list[ValidationSet]:
    """What is scored after each epoch. It depends on no seed, so all trials meet the same crops."""
    if WHOLE_SPLIT in objective:
        return [
            ValidationSet(name, crops, (CLEAN, DEGRADED_AS_STORED), None) for name, crops in data.validation.items()
        ]
    scores = max(LEAST_SCORES, SCORES_PER_TRAINING_CROP * data.training_crops / len(data.validation))
    sets = []
    for number, (name, crops) in enumerate(data.validation.items()):
        # A set that is only selected on was named for its own fakes.
        kinds = tuple(kind for kind in KINDS if kind in objective and number < len(data.train))
        reals = crops.labels == 0
        rows = _sample(crops.rows, scores / (2 + bool(kinds) * reals.mean()))
        made_up = _make_synthetic_fakes(crops.store, rows, kinds) if kinds else None
        sets.append(ValidationSet(name, narrowed(crops, rows), (CLEAN, DEGRADED), made_up))
    return sets


def compute_auc(real_scores: np.ndarray, fake_scores: np.ndarray) -> float:
    """Return the ROC AUC, with ties counted as half. scikit-learn's input validation would dominate a short epoch."""
    ordered = np.sort(real_scores)
    doubled_wins = np.searchsorted(ordered, fake_scores, "left") + np.searchsorted(ordered, fake_scores, "right")
    return float(doubled_wins.sum() / (2 * len(real_scores) * len(fake_scores)))


def _aucs(part: ValidationSet, margins: Margins) -> dict[str, float]:
    is_fake = part.stored.labels == 1
    aucs = {
        CLEAN: compute_auc(margins.clean[~is_fake], margins.clean[is_fake]),
        DEGRADED: compute_auc(margins.degraded[~is_fake], margins.degraded[is_fake]),
    }
    if part.made_up:
        for kind in pd.unique(part.made_up.kinds):
            aucs[str(kind)] = compute_auc(margins.clean[~is_fake], margins.made_up[part.made_up.kinds == kind])
    return aucs


def validation_metrics(
    sets: Sequence[ValidationSet], margins: Sequence[Margins], objective: Sequence[str]
) -> dict[str, float]:
    """Each frame AUC of each set, and `objective`: the mean over the sets of the mean of its parts."""
    metrics: dict[str, float] = {}
    means = []
    for number, (part, own) in enumerate(zip(sets, margins, strict=True)):
        aucs = _aucs(part, own)
        means.append(np.mean([aucs[name] for name in objective if name in aucs] or [aucs[CLEAN], aucs[DEGRADED]]))
        metrics |= {f"val/auc_{name}" + (f"/{part.name}" if number else ""): auc for name, auc in aucs.items()}
    return {"objective": float(np.mean(means)), **metrics}


def fit_calibration(margins: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """Platt scaling for equally likely classes. The slope stays positive, so that the order of scores stays too."""
    centre, spread = float(margins.mean()), float(margins.std()) or 1.0
    standard = (margins[:, None].astype(np.float64) - centre) / spread
    fit = LogisticRegression(class_weight="balanced").fit(standard, labels)
    slope = max(float(fit.coef_[0, 0]), LEAST_SLOPE) / spread
    return slope, float(fit.intercept_[0]) - slope * centre


def best_threshold(scores: np.ndarray, labels: np.ndarray) -> float:
    """The threshold of the best balanced accuracy, midway between two scores. A score at or above it is fake."""
    false_rate, true_rate, cuts = roc_curve(labels, scores, drop_intermediate=False)
    best = int(np.argmax(true_rate - false_rate))
    return float(cuts[best : best + 2].mean()) if best else 0.5
