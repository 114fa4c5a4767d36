"""Record whole learning curves of CT2's space: python -m benchmarks.curves FFPP_FACES UADFV_FACES DFDC_FACES WORK

They go to results/curves.jsonl, which `benchmarks.replay` and `benchmarks.objective` read. Repeated, it goes on.
The first is the defaults', and the others are spread over the space by a Sobol sequence. All have the same seed.
"""

import json
import sys
from pathlib import Path
from typing import Any

from scipy.stats import qmc
from sklearn.metrics import roc_auc_score

from benchmarks.transfer import RESULTS, open_faces, train, video_scores
from raybat.data.preparation import Recipe, prepare_store
from raybat.search.space import Range, Space, load_space, nearest
from raybat.storage import Location

CURVES, COUNT = RESULTS / "curves.jsonl", 26
# With the default recipe, so small a detector is still at chance when these few steps end.
SETTINGS = {"backbone": "mobilenetv3_small_100", "image_size": 96, "epochs": 7, "lr": 1e-3}
SETTINGS |= {"self_blend": 0.25, "augmentation": "mild"}
FRAMES = 4  # of each video


def from_unit(span: Range, share: float) -> float:
    if span.log:
        return span.low * (span.high / span.low) ** share
    return nearest(span, span.low + (span.high - span.low + (span.step or 0)) * share)


def spread(space: Space) -> list[dict[str, Any]]:
    spans = {key: span for key, span in space.dimensions.items() if isinstance(span, Range)}
    points = qmc.Sobol(len(spans), seed=0).random(32)[:COUNT].tolist()  # it is drawn in powers of two
    drawn = [{key: from_unit(spans[key], share) for key, share in zip(spans, point, strict=True)} for point in points]
    return [space.first, *({key: float(f"{value:.3g}") for key, value in one.items()} for one in drawn[1:])]


def read_curves() -> list[dict[str, Any]]:
    return [json.loads(line) for line in CURVES.read_text().splitlines()] if CURVES.exists() else []


def main(ffpp: Path, uadfv: Path, dfdc: Path, work: Path) -> None:
    few = prepare_store(Location.of(ffpp), Location.of(work / "FFPP-few"), Recipe(frames=FRAMES))
    faces = open_faces(ffpp, uadfv, dfdc, work)._replace(ffpp=few)
    for number, values in list(enumerate(spread(load_space("ct2", SETTINGS))))[len(read_curves()) :]:
        history = train(faces, SETTINGS | values, work / f"curve-{number}")
        videos = video_scores(work / f"curve-{number}", faces.choosing, ["clean"]).groupby("dataset")
        names = ["objective", *(name for name in history[0].metrics if name.startswith("val/"))]
        curves = {name.removeprefix("val/auc_"): [round(dict(epoch)[name], 4) for epoch in history] for name in names}
        held_out = {name: round(roc_auc_score(rows.label, rows.clean), 4) for name, rows in videos}
        with CURVES.open("a") as file:
            print(json.dumps({"settings": values, "curves": curves, "held_out": held_out}), file=file)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
