"""The table in docs/results.md: python -m benchmarks.comparison [FFPP_FACES UADFV_FACES DFDC_FACES WORK]

With the folders, it trains each recipe and seed whose scores results/comparison/ lacks. It then prints the table.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.transfer import RESULTS, kept_epoch, open_faces, video_scores
from raybat.config import SEEDS
from raybat.evaluation import intervals, metrics
from raybat.evaluation.intervals import Groups, Sample
from raybat.report.formats import with_interval

SCORES = RESULTS / "comparison"
PROTOCOL = {"image_size": 128, "batch_size": 16, "epochs": 5}
RECIPES: dict[str, dict[str, Any]] = {
    "ct2_blends": {},
    "plain_blends": {"method": "plain"},
    "plain": {"method": "plain", "self_blend": 0},
    "ct2": {"self_blend": 0},
}
PAIRS = [("plain_blends", "plain"), ("ct2_blends", "ct2"), ("ct2", "plain"), ("ct2_blends", "plain_blends")]
CONDITIONS = ["clean", "h264:32"]
MANIPULATIONS = ["Deepfakes", "Face2Face", "FaceSwap", "NeuralTextures", "FaceShifter"]
UNSEEN = [*MANIPULATIONS[1:], "UADFV", "DFDC"]


def aucs(seeds: list[pd.DataFrame], condition: str) -> dict[str, Sample]:
    """Video AUC for each column of the table, from each seed's `video_scores`."""
    columns = {}
    for number, (name, rows) in enumerate(seeds[0].groupby("dataset")):
        groups, names = pd.factorize(rows.group, sort=True)
        weights = metrics.bootstrap_weights(len(names), seed=number)
        kinds = {kind: rows.manipulation == kind for kind in MANIPULATIONS} if name == "FFPP" else {name: True}
        for column, fakes in kinds.items():
            at = ((rows.label == 0) | fakes).to_numpy()
            scores, labels = (
                (videos[condition][rows.index[at]].to_numpy() for videos in seeds),
                rows.label[at].to_numpy(),
            )
            found = np.array([metrics.measure(own, labels, groups[at], weights, 0.5) for own in scores])
            values = found[..., metrics.NAMES.index("auc")]
            columns[column] = Sample(tuple(range(len(seeds))), values, Groups.of(groups[at], labels))
    unseen = intervals.averaged([columns[name] for name in UNSEEN])
    return {name: columns[name] for name in ("Deepfakes", *UNSEEN)} | {"Unseen": unseen}


def table_row(title: str, own: dict[str, Sample], other: dict[str, Sample] | None = None) -> str:
    """With `other`, the differences from it."""
    cells = []
    for column, sample in own.items():
        found, sign = (intervals.difference(sample, other[column]), "+") if other else (intervals.mean(sample), "")
        cells.append(with_interval(found, sign) if column in ("Deepfakes", "Unseen") else f"{found.value:{sign}.3f}")
    return f"| {title} | {len(sample.seeds)} | {' | '.join(cells)} |"


def table(condition: str) -> str:
    """In Markdown, of the trainings that are done."""
    files = {name: sorted(SCORES.glob(f"{name}-*.csv")) for name in RECIPES}
    found = {name: aucs(list(map(pd.read_csv, own)), condition) for name, own in files.items() if own}
    header = [condition, "Seeds", "Deepfakes", *UNSEEN, "Unseen"]
    lines = [f"| {' | '.join(header)} |", "|---" * len(header) + "|"]
    lines += [table_row(name, own) for name, own in found.items()]
    lines += [table_row(f"{a} − {b}", found[a], found[b]) for a, b in PAIRS if a in found and b in found]
    return "\n".join(lines)


def train_all(ffpp: Path, uadfv: Path, dfdc: Path, work: Path) -> None:
    faces = open_faces(ffpp, uadfv, dfdc, work)
    SCORES.mkdir(parents=True, exist_ok=True)
    for name, values in RECIPES.items():
        for seed in range(SEEDS):
            folder, file = work / f"{name}-{seed}", SCORES / f"{name}-{seed}.csv"
            if not file.exists():
                best = kept_epoch(faces, PROTOCOL | values | {"seed": seed}, folder)
                validation = {key[8:]: round(auc, 4) for key, auc in best.metrics.items() if key.startswith("val/auc_")}
                file.with_suffix(".json").write_text(json.dumps(validation) + "\n")
                video_scores(folder, faces.testing, CONDITIONS).to_csv(file, index=False, float_format="%.5g")


if __name__ == "__main__":
    if sys.argv[1:]:
        train_all(*map(Path, sys.argv[1:]))
    print(*map(table, CONDITIONS), sep="\n\n")
