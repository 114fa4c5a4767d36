"""What a store holds, what is damaged, skipped or excluded, and what could give a detector an easy way out."""

from dataclasses import dataclass
from itertools import islice

import numpy as np
import pandas as pd

from raybat.data.footage import find_matches
from raybat.data.media.images import mosaic, png
from raybat.data.selection import manipulations_of
from raybat.data.shards import Shards
from raybat.data.sources import SPLITS, UNLABELLED
from raybat.data.splits import EXCLUDED
from raybat.data.store import MEND, Crops, Store
from raybat.storage import Location, PathLike, cache_folder
from raybat.terminal import printable, table

SHEET_ROWS, SHEET_COLUMNS, SHEET_SIDE = 60, 12, 96
CUES = ("resolution", "face_size")
# A shortcut is worth a warning from this AUC on, if chance would give it in fewer than this share of stores.
SHORTCUT_AUC, SHORTCUT_CHANCE = 0.65, 0.01
SHOWN = 10


@dataclass
class Audit:
    """`str()` gives what `raybat inspect` prints."""

    store: Store
    damage: list[str]
    counts: pd.DataFrame
    skipped: pd.DataFrame
    excluded: pd.DataFrame
    duplicates: pd.DataFrame
    shortcuts: pd.DataFrame
    sheet: Location
    sheet_rows: list[str]

    def __str__(self) -> str:
        store, counts = self.store, self.counts
        parts = [
            f"{store.name}: {store.info.layout}, {'its own' if store.info.official_splits else 'unofficial'} splits, "
            f"{counts.crops.sum()} crops from {counts.videos.sum()} of {counts.listed.sum()} videos"
        ]
        if self.damage:
            parts.append("\n".join([f"The store is damaged. {MEND}", *self.damage[:SHOWN]]))
        parts.append(_text(counts.loc[:, (counts != "").any()]))
        parts.append(_section("Skipped", self.skipped))
        if len(self.skipped) > SHOWN:
            reasons = self.skipped.reason.str.split(":").str[0].value_counts().reset_index()
            parts.append(f"{_text(reasons)}\nEach is named in {store.place}/videos.parquet")
        parts.append(_section("Excluded, since they would leak", self.excluded))
        parts.append(_section("Duplicates and look-alikes across splits", self.duplicates))
        if len(self.shortcuts):
            aucs = _text(self.shortcuts.drop(columns="beyond_chance"))
            parts.append(f"Shortcuts: the video AUC of one number alone (0.5 is none)\n{aucs}")
            if len(easy := self.shortcuts.manipulation[self.shortcuts.beyond_chance]):
                parts.append(f"Warning: a detector can score well on {', '.join(easy)} without looking for a forgery.")
        parts.append(f"Contact sheet: {self.sheet} (rows: {', '.join(self.sheet_rows)})")
        return printable("\n\n".join(parts))


def _text(rows: pd.DataFrame) -> str:
    return table(list(rows.columns), rows.itertuples(index=False))


def _section(title: str, rows: pd.DataFrame) -> str:
    more = f"\n... and {len(rows) - SHOWN} more" if len(rows) > SHOWN else ""
    return f"{title}: {len(rows)}" + (f"\n{_text(rows.head(SHOWN))}{more}" if len(rows) else "")


def _damage(store: Store, shards: Shards, lost: pd.Series) -> list[str]:
    found = [f"crops/{shard}.rgb is missing or cut short." for shard in store.manifest.shard[lost].unique()]
    recorded = {clip["video"] for clip in shards.records()}
    found += [f"crops/{name} is damaged." for name in shards.damaged_records]
    if not found and (unrecorded := set(store.manifest.video) - recorded):
        found.append(f"The record of {len(unrecorded)} videos, such as {min(unrecorded)}, is missing from crops/.")
    return found


def _counts(videos: pd.DataFrame) -> pd.DataFrame:
    videos = videos[videos.label != UNLABELLED]
    videos = videos.assign(split=pd.Categorical(videos.split.fillna("none"), [*SPLITS, "none"]), used=videos.crops > 0)
    keys = ["split", "collection", "compression", "label", "manipulation"]
    counts = videos.groupby(keys).agg(listed=("video", "size"), videos=("used", "sum"), crops=("crops", "sum"))
    return counts.reset_index().assign(label=lambda rows: rows.label.map({0: "real", 1: "fake"}))


def _duplicates(crops: Crops) -> pd.DataFrame:
    """Each video that looks like one of an earlier split."""
    rows = crops.rows
    videos = rows.drop_duplicates("video")[["video", "split"]].to_numpy().tolist()
    matches = find_matches(pd.factorize(rows.video)[0], crops.descriptors(), rows.look, rows.digest) if videos else []
    found = []
    for match in matches:
        first, later = sorted((videos[match.first], videos[match.second]), key=lambda video: SPLITS.index(video[1]))
        if match.same and first[1] != later[1]:
            found.append([*later, *first, "same frame" if match.copy else "alike"])
    return pd.DataFrame(found, columns=["video", "split", "other", "other_split", "match"]).drop_duplicates("video")


def _shortcuts(manifest: pd.DataFrame) -> pd.DataFrame:
    from scipy.stats import mannwhitneyu

    rows = manifest.assign(resolution=manifest.source_width * manifest.source_height)
    videos = rows.groupby(["collection", "compression", "manipulation", "label", "sequence"])[list(CUES)].median()
    found, chances = [], []
    for (collection, compression), part in videos.reset_index().groupby(["collection", "compression"]):
        reals = part[part.label == 0]
        for manipulation in manipulations_of(part) if len(reals) else []:
            fakes = part[part.manipulation == manipulation]
            tests = {cue: mannwhitneyu(fakes[cue], reals[cue], method="asymptotic") for cue in CUES}
            aucs = {
                cue: round(0.5 + abs(test.statistic / len(fakes) / len(reals) - 0.5), 3) for cue, test in tests.items()
            }
            name = " ".join(filter(None, [collection, compression, manipulation]))
            found.append({"manipulation": name, "fakes": len(fakes), **aucs})
            chances.append(min((tests[cue].pvalue for cue in CUES if aucs[cue] >= SHORTCUT_AUC), default=1.0))
    return pd.DataFrame(found).assign(beyond_chance=np.array(chances) * len(CUES) * len(found) < SHORTCUT_CHANCE)


def _contact_sheet(store: Store, manifest: pd.DataFrame, file: PathLike | None) -> tuple[Location, list[str]]:
    rows = {}
    kinds = manifest.drop_duplicates("video").groupby(["label", "manipulation"])
    for (_, manipulation), part in islice(kinds, SHEET_ROWS):
        crops = Crops(store, part)
        rows[str(manipulation)] = [crops[i] for i in np.random.default_rng(0).permutation(len(crops))[:SHEET_COLUMNS]]
    picture = png(mosaic(list(rows.values()) or [[np.zeros((1, 1, 3), np.uint8)]], SHEET_SIDE))
    target = Location.of(file) if file else store.place / "contact_sheet.png"
    try:
        target.write_bytes(picture)
    except OSError:
        if file:
            raise
        target = Location.of(cache_folder() / f"sheets/{store.info.fingerprint}.png")  # the store is read-only
        target.write_bytes(picture)
    return target, list(rows)


def inspect(store: PathLike, sheet: PathLike | None = None) -> Audit:
    """Audit a store: its counts, any damage, what is skipped or excluded, duplicates across splits, and shortcuts.

    Args:
        store: the folder that `prepare` wrote.
        sheet: the PNG file for a contact sheet. By default it goes into the store, or the cache if that is read-only.
    """
    opened = Store(store)
    videos, shards = opened.videos, Shards(opened.place)
    lost = shards.lost(opened.manifest)
    whole = opened.manifest[~lost]
    unused = videos.loc[videos.crops == 0, ["video", "reason"]]
    leaks = unused.reason.str.startswith(EXCLUDED)
    return Audit(
        opened,
        _damage(opened, shards, lost),
        _counts(videos),
        unused[~leaks],
        unused[leaks],
        _duplicates(Crops(opened, whole)),
        _shortcuts(opened.manifest),
        *_contact_sheet(opened, whole, sheet),
    )
