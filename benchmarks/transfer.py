"""The real faces on which transfer is measured, and one training on them as `raybat train` does it, without Ray.

Every second pair of UADFV and of DFDC serves to choose raybat's defaults. The others, and the test split of
FaceForensics++, are scored only for the published tables.
"""

from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch

from raybat.config import make_settings
from raybat.data.preparation import Recipe, prepare_store
from raybat.data.store import Crops, Store
from raybat.device import claim_device
from raybat.evaluation.scoring import Scorer, score_crops
from raybat.models.saved import load_model
from raybat.storage import Location
from raybat.training.history import EpochResult, find_best_epoch, read_history
from raybat.training.job import TrainingJob
from raybat.training.loop import train_epochs

RESULTS = Path(__file__).parent / "results"


class Faces(NamedTuple):
    ffpp: Store
    choosing: dict[str, Crops]
    testing: dict[str, Crops]


def _halves(store: Store, pairs: pd.Series) -> list[Crops]:
    """`pairs` names, for each crop, the real video that it is or was made from."""
    rows = store.manifest.assign(group=pairs)
    return [Crops(store, rows[pairs.isin(sorted(set(pairs))[first::2])]) for first in (0, 1)]


def open_faces(ffpp: Path, uadfv: Path, dfdc: Path, work: Path) -> Faces:
    folders = {"FFPP": ffpp, "UADFV": uadfv, "DFDC": dfdc}
    stores = {name: prepare_store(Location.of(at), Location.of(work / name), Recipe()) for name, at in folders.items()}
    listing = pd.read_csv(dfdc / "metadata.csv")
    originals = dict(zip(listing.videoname, listing.original.fillna(listing.videoname), strict=True))
    pairs = {
        "UADFV": stores["UADFV"].manifest.video.str.extract(r"(\d{4})")[0],
        "DFDC": stores["DFDC"].manifest.video.map(lambda video: originals[f"{Path(video).stem}.mp4"]),
    }
    halves = {name: _halves(stores[name], own) for name, own in pairs.items()}
    test = Crops(stores["FFPP"], stores["FFPP"].manifest.query("split == 'test'"))
    choosing, testing = ({name: both[half] for name, both in halves.items()} for half in (0, 1))
    return Faces(stores["FFPP"], choosing, {"FFPP": test, **testing})


def train(faces: Faces, values: dict[str, Any], folder: Path) -> list[EpochResult]:
    """It goes on from a checkpoint in the folder."""
    job = TrainingJob(make_settings(values), (faces.ffpp,), Location.of(folder))
    for epoch in train_epochs(job, claim_device(torch.get_num_threads())):
        print(f"{folder.name}: epoch {epoch.epoch}, objective {epoch.objective:.3f}", flush=True)
    return read_history(job.directory)


def kept_epoch(faces: Faces, values: dict[str, Any], folder: Path) -> EpochResult:
    """The epoch whose model `train` leaves in the folder."""
    best = find_best_epoch(train(faces, values, folder))
    assert best is not None
    return best


def video_scores(folder: Path, sets: dict[str, Crops], conditions: list[str]) -> pd.DataFrame:
    """A row for each video, with its mean probability of fake under each condition. Groups are only numbered."""
    model, parts = load_model(Location.of(folder), claim_device(torch.get_num_threads())), []
    for name, crops in sets.items():
        (margins,) = score_crops([Scorer(model.detector, model.config.image_size)], crops, conditions)
        rows = crops.rows.assign(dataset=name, **dict(zip(conditions, model.probability(margins), strict=True)))
        rows["group"] = pd.factorize(rows.group, sort=True)[0]
        parts.append(rows.groupby(["dataset", "manipulation", "group", "video", "label"])[conditions].mean())
    return pd.concat(parts).reset_index().drop(columns="video")
