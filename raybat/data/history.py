"""What a store has already decided. A later `prepare` may read the files better, but moves none to another split."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from raybat.data.sources import UNLABELLED, Clip, Source
from raybat.data.splits import given_splits
from raybat.errors import RaybatError
from raybat.storage import Location


class History:
    """From the store's two tables, as far as they can be read."""

    def __init__(self, videos: pd.DataFrame | None, manifest: pd.DataFrame | None) -> None:
        self._splits: dict[str, str] = {}
        self._stored: dict[str, str] = {}  # each video that has crops, and one of its files
        if videos is not None:
            rows = videos[videos.split.notna() & (videos.label != UNLABELLED)]
            self._splits = dict(zip(rows.video.tolist(), rows.split.tolist(), strict=True))
            self._stored = {video: video for video in videos.video[videos.crops > 0].tolist()}
        if manifest is not None:
            files = (manifest.file if "file" in manifest else manifest.video).tolist()
            self._stored = dict(zip(manifest.video.tolist(), files, strict=True))
            for names in (manifest.video.tolist(), files):
                self._splits |= zip(names, manifest.split.tolist(), strict=True)

    def keep_stills_apart(self, sources: Sequence[Source]) -> list[Source]:
        """Images that the store holds one by one may lie in several splits. They stay so, linked as one footage."""
        stills = {video for video, file in self._stored.items() if video == file}
        result = []
        for source in sources:
            clip = source.clip
            if clip.is_frames and clip.path not in self._stored and not stills.isdisjoint(clip.files):
                links = (*source.links, clip.path)
                result += [replace(source, clip=Clip.of_file(file), links=links) for file in clip.files]
            else:
                result.append(source)
        return sorted(result, key=lambda source: source.clip.path)

    def check_nothing_is_gone(self, sources: Sequence[Source], store: Location, source: Location) -> None:
        present = {path for own in sources if own.clip.files for path in (own.clip.path, own.clip.folder)}
        present |= {file for own in sources if own.clip.is_frames for file in own.clip.files}
        if gone := sorted(video for video, file in self._stored.items() if present.isdisjoint((video, file))):
            raise RaybatError(
                f"The store {store} holds {len(gone)} videos that {source} does not, such as {gone[0]}. "
                "A store only grows: prepare into another --out, or delete this one."
            )

    def splits(self, sources: Sequence[Source], store: Location, may_move: bool) -> dict[str, str]:
        """The split that each source already has. If the data set now says otherwise, that is an error."""
        given, earlier = given_splits(sources), {}
        for source in sources:
            clip = source.clip
            # The store may know it by another name: a still as its folder's frame, a video by one of its files.
            names = (clip.path, clip.folder, *clip.files[:1]) if clip.files else (clip.path,)
            split = next((self._splits[name] for name in names if name in self._splits), None)
            if not split or source.label == UNLABELLED:
                continue
            has_test_split = source.split and "test" in given[source.collection]
            if not has_test_split or (split == "test") == (source.split == "test"):
                earlier[clip.path] = split
            elif not may_move and not self._stored.keys().isdisjoint(names):
                raise RaybatError(
                    f"The store {store} has {clip.path} in its {split} split, and the data set puts it in "
                    f"{source.split}. A store's splits never move: prepare into another --out, or delete this one."
                )
        return earlier
