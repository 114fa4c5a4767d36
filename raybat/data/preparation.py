"""From a data set's folder to a store: read the tree, cut what is new, draw the splits, and write the tables."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from raybat import config
from raybat.data import descriptors, snapshots
from raybat.data.cutting import Cutter, FanOut, one_by_one, short_digest
from raybat.data.footage import find_matches
from raybat.data.history import History
from raybat.data.layouts.reading import Reading, read_tree
from raybat.data.layouts.split_lists import read_split_lists
from raybat.data.layouts.tree import Tree
from raybat.data.media.cropping import Cropping, check_frames
from raybat.data.messages import log_result
from raybat.data.shards import Extracted
from raybat.data.sources import FAKE, REAL, UNLABELLED, Source
from raybat.data.splits import EXCLUDED, Assignment, assign_splits, has_own_splits
from raybat.data.store import FORMAT, INFO, MANIFEST, PINS, VIDEOS, Store, StoreInfo, is_store
from raybat.data.tables import assignments_in, crop_table, store_tables
from raybat.errors import RaybatError, check_same
from raybat.locks import exclusive
from raybat.storage import Location, check_free_or_own

log = logging.getLogger(__name__)

# If more than this share of the files cannot be reached, their disk is away, and the store is left as it was.
UNREACHABLE_SHARE = 0.2


@dataclass(frozen=True)
class Recipe:
    """The options of `raybat prepare`."""

    frames: int = config.TRAIN_FRAMES
    test_frames: int = config.TEST_FRAMES
    splits: str | None = None
    ratios: tuple[float, ...] = config.RATIOS
    seed: int = 0
    cropping: Cropping = field(default_factory=Cropping)

    def __post_init__(self) -> None:
        check_frames(self.frames, "--frames")
        check_frames(self.test_frames, "--test-frames")
        if len(self.ratios) != 3 or min(self.ratios) < 0 or not 0 < sum(self.ratios) < float("inf"):
            raise RaybatError("--ratios takes three shares, for train, val and test, such as 60,20,20.")

    def options(self, lists: Mapping[str, str]) -> dict[str, Any]:
        """What must stay the same for a store to grow."""
        return {
            "--frames": self.frames,
            "--test-frames": self.test_frames,
            "--splits": short_digest(sorted(lists.items())) if lists else None,
            "--ratios": [round(100 * ratio / sum(self.ratios), 6) for ratio in self.ratios],
            "--seed": self.seed,
            "--crop-size": self.cropping.size,
            "--images": self.cropping.images,
        }


def prepare_store(
    source: Location, out: Location, recipe: Recipe, fan_out: FanOut = one_by_one, cached: bool = False
) -> Store:
    """Bring the store at `out` up to date with `source`, and mend it if it is damaged.

    A `cached` store is raybat's own: it follows the source when files go, and a second command waits its turn.
    """
    check_free_or_own(out, INFO, "store")
    if is_store(source):
        raise RaybatError(f"{source} is a store already. Give it to --data as it is.")
    lists = read_split_lists(Location.of(recipe.splits)) if recipe.splits else {}
    reading = read_tree(Tree.scan(source), lists)
    log.info("%s", reading.table())
    for line in reading.remarks():
        log.warning("%s", line)
    with exclusive(out, wait=cached):
        _Preparation(source, out, recipe, reading, _begin(out, recipe.options(lists)), fan_out).run(cached)
    return Store(out)


def _is_cut(file: Location) -> bool:
    try:
        file.read_json()
    except RaybatError:
        return True
    return False


def _begin(out: Location, options: dict[str, Any]) -> StoreInfo:
    """The store's description. Until it holds a crop, its options may still change."""
    if is_store(out) and _is_cut(out / INFO):
        log.warning("%s was damaged. It is written anew, with this command's options.", out / INFO)
    elif is_store(out):
        info = StoreInfo.read(out)
        if info.fingerprint or any(name.endswith(".rgb") for name in (out / "crops").names()):
            check_same(info.options, options, f"The store {out}")
            return info
        (out / "crops").remove()
    (out / INFO).write_json({"format": FORMAT, "options": options})
    return StoreInfo(options=options)


class _Preparation:
    def __init__(
        self, source: Location, out: Location, recipe: Recipe, reading: Reading, info: StoreInfo, fan_out: FanOut
    ) -> None:
        self.source, self.out, self.recipe, self.reading, self.info = source, out, recipe, reading, info
        self.old_videos, self.old_manifest = (snapshots.readable_table(out / name) for name in (VIDEOS, MANIFEST))
        both_lost = self.old_videos is None and self.old_manifest is None
        self.history = History(snapshots.earlier_videos(out) if both_lost else self.old_videos, self.old_manifest)
        self.sources = self.history.keep_stills_apart(reading.sources)
        self.cutter = Cutter(reading.tree, out, recipe.cropping, fan_out)

    def run(self, cached: bool) -> None:
        sources, recipe, done = self.sources, self.recipe, self.cutter.done
        if not cached:
            self.history.check_nothing_is_gone(sources, self.out, self.source)
        earlier = self.history.splits(sources, self.out, may_move=cached)
        # A split decides how many frames are cut, and the frames can move a video to another split. So the splits are
        # drawn from names first, and the few videos that their pixels move are cut again.
        by_names = assign_splits(sources, recipe.ratios, recipe.seed, earlier)
        self._cut(by_names)
        crops, listing = crop_table(sources, done), self._listing()
        if listing == self.info.listing and self.old_videos is not None:
            assignments = assignments_in(self.old_videos, self.old_videos.reason.str.startswith(EXCLUDED))
        else:
            described = descriptors.unpack(crops.descriptor.tolist())
            matches = find_matches(crops.source.to_numpy(), described, crops.look, crops.digest) if len(crops) else []
            assignments = assign_splits(sources, recipe.ratios, recipe.seed, earlier, matches) if matches else by_names
        if self._cut(assignments, unless_as=by_names):
            crops, listing = crop_table(sources, done), self._listing()
        manifest, videos = store_tables(sources, assignments, done, crops)
        self._check(videos)
        self._write(manifest, videos, assignments, listing)
        log_result(self.info, videos, manifest, done.values())

    def _cut(self, assignments: Sequence[Assignment], unless_as: Sequence[Assignment] | None = None) -> bool:
        """Cut the sources for their splits, but not those that are as in `unless_as`. True if any was new."""
        tasks = []
        for number, (source, own) in enumerate(zip(self.sources, assignments, strict=True)):
            is_test = own.split == "test"
            if source.skipped or own.excluded:
                continue
            if not unless_as or unless_as[number].excluded or is_test != (unless_as[number].split == "test"):
                frames = self.recipe.test_frames if is_test else self.recipe.frames
                tasks.append(self.cutter.task(source, frames, is_test))
        stamps = {path: clip["stamp"] for path, clip in self.cutter.done.items()}
        tasks = [task for task in tasks if stamps.get(task.clip.path) != task.stamp]
        self.cutter.cut(tasks, f"Preparing {self.source.name}")
        return bool(tasks)

    def _listing(self) -> str:
        """The same while the splits would be drawn from the same facts, whatever the times of the files."""

        def facts(source: Source, clip: Extracted | None) -> list[object]:
            pixels = clip and (clip["reason"] or "".join(crop["digest"] for crop in clip["crops"]))
            names = source.manipulation, source.compression, source.collection, source.links, source.identities
            return [source.clip.path, source.label, source.split, source.skipped, *names, pixels]

        return short_digest([facts(source, self.cutter.done.get(source.clip.path)) for source in self.sources])

    def _check(self, videos: pd.DataFrame) -> None:
        done = self.cutter.done.values()
        away = [clip for clip in done if not clip.get("lasting", True)]
        if len(away) > max(2, UNREACHABLE_SHARE * len(done)):
            raise RaybatError(
                f"{len(away)} of {len(done)} files in {self.source} could not be reached, such as {away[0]['video']}: "
                f"{away[0]['reason']}. The others are kept: repeat the command when these are back."
            )
        for label, rows in videos[videos.label != UNLABELLED].groupby("label"):
            if not rows.crops.any():
                raise RaybatError(
                    f"None of the {len(rows)} {(REAL, FAKE)[label]} files in {self.source} can be used. "
                    f"{rows.video.iloc[0]}: {rows.reason.iloc[0]}."
                )

    def _write(self, manifest: pd.DataFrame, videos: pd.DataFrame, own: Sequence[Assignment], listing: str) -> None:
        tree, old = self.reading.tree, self.old_manifest
        unnamed = self.source.name.lower() in ("labels.csv", "metadata.csv")
        columns = ["video", "frame", "label", "manipulation", "compression", "group", "split", "digest"]
        info = StoreInfo(
            options=self.info.options,
            id=self.info.id or self._id(own),
            name=tree.root.name if unnamed else self.source.name.removesuffix(".csv"),
            layout=self.reading.layout,
            official_splits=has_own_splits(self.sources),
            fingerprint=short_digest([manifest[column].tolist() for column in columns]),
            listing=listing,
        )
        places = ["shard", "offset"]
        moved = old is None or any(old[column].tolist() != manifest[column].tolist() for column in places)
        if info != self.info or moved or self.old_videos is None:
            snapshots.replace_tables(self.out, self.info, info, manifest, videos)
        # A live run may hold the old manifest in its memory, whether or not that has become a snapshot.
        pinned = (self.out / f"{PINS}/{self.info.fingerprint}").exists()
        in_use = old.shard.unique() if old is not None and pinned else ()
        snapshots.tidy(self.out, manifest, self.cutter.done.values(), in_use)
        self.info = info

    def _id(self, assignments: Sequence[Assignment]) -> str:
        """The same for the same files and splits, wherever and with however many frames they are prepared."""
        size = self.reading.tree.file
        pairs = zip(self.sources, assignments, strict=True)
        return short_digest(
            [[s.clip.path, s.label, own.split, [size(f).size for f in s.clip.files]] for s, own in pairs if own.split]
        )
