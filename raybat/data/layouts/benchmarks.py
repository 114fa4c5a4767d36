"""What is particular to single public data sets, once their files have been placed."""

from collections import defaultdict
from collections.abc import Sequence

from raybat.data.csv_files import clean_path, csv_rows
from raybat.data.layouts.folders import DF40
from raybat.data.layouts.tree import Tree
from raybat.data.layouts.words import CELEB_DF, DEEPER_FORENSICS, DFD, FACEFORENSICS, FAKE_AV_CELEB, FOLDERS
from raybat.data.sources import UNLABELLED, Source

FAKE_AV_CELEB_TABLE = r"meta_data\.csv"


def name_fake_av_celeb_methods(tree: Tree, sources: Sequence[Source]) -> None:
    """Its table has a file's name in `path`, and its folder in a last column with no name."""
    fakes = [source for source in sources if source.layout == FAKE_AV_CELEB and source.label == 1]
    methods = {}
    for path in tree.label_files(FAKE_AV_CELEB_TABLE) if fakes else []:
        for _, row in csv_rows(tree.root / path):
            if {"method", "path"} <= row.keys():
                folder = next(reversed(row.values()))
                methods[_last_parts(clean_path(f"{folder}/{row['path']}"))] = row["method"]
    for source in fakes:
        source.manipulation = methods.get(_last_parts(source.clip.path)) or source.manipulation


def _last_parts(path: str) -> tuple[str, ...]:
    """Class, race, gender, id and name."""
    return tuple(path.lower().split("/")[-5:])


def skip_deeper_forensics_actors(sources: Sequence[Source]) -> None:
    """`source_videos/` lent the faces. As reals they would differ from the fakes in everything."""
    if any(source.layout == DEEPER_FORENSICS for source in sources):
        for source in sources:
            if source.label == UNLABELLED and "source_videos/" in source.clip.path.lower():
                source.skipped = "is a studio recording: DeeperForensics's reals are FaceForensics++'s originals"


def divide_collections(sources: Sequence[Source]) -> None:
    """Public data sets that lie in one tree each keep their own reals, provided that each then has both classes."""
    if any(source.layout != DFD for source in sources):
        for source in sources:
            if source.layout == DFD:  # trained on, its other cameras would give its label away
                source.collection, source.split = DFD, "test"
    rest = [source for source in sources if not source.collection]
    own_reals = {_df40_method(source) for source in rest if source.layout == DF40 and source.label == 0}
    collections = [_collection(source, own_reals) for source in rest]
    labels = defaultdict(set)
    for source, collection in zip(rest, collections, strict=True):
        labels[collection].add(source.label)
    if len(labels) > 1 and all(len(own) == 2 for own in labels.values()):
        for source, collection in zip(rest, collections, strict=True):
            source.collection = collection


def _df40_method(source: Source) -> str:
    folders = [name for name in source.clip.folder.split("/") if not name.lower().startswith("df40")]
    return folders[0] if folders else ""


def _collection(source: Source, df40_with_reals: set[str]) -> str:
    if source.layout == DF40 and _df40_method(source) in df40_with_reals:
        return _df40_method(source)
    if source.layout == DF40:
        return CELEB_DF if "cdf" in source.clip.folder.lower().split("/") else FACEFORENSICS
    if source.layout in (FACEFORENSICS, DEEPER_FORENSICS):
        return FACEFORENSICS
    return "" if source.layout == FOLDERS or source.layout.startswith("list ") else source.layout


def match_borrowed_reals(sources: Sequence[Source]) -> None:
    """DF40 and DeeperForensics have no reals of their own. Those that they borrow share their compression and split."""
    borrowers = [source for source in sources if source.layout in (DF40, DEEPER_FORENSICS) and source.label == 1]
    reals = [source for source in sources if borrowers and source.label == 0]
    compressions = defaultdict(set)
    for real in reals:
        compressions[real.collection].add(real.compression)
    for fake in borrowers:
        if not fake.compression and compressions[fake.collection]:
            known = compressions[fake.collection]
            fake.compression = "c23" if "c23" in known else min(known)
    tested = {link for fake in borrowers if fake.split == "test" for link in fake.links}
    for real in reals:
        if not real.split and not tested.isdisjoint(real.links):
            real.split = "test"
