"""Read a whole tree: lists label what they name, folders label the rest, and every file is accounted for."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from raybat.data.layouts import arrangement, benchmarks, names, split_lists, summary
from raybat.data.layouts.deepfakebench import read_deepfakebench
from raybat.data.layouts.dfdc import read_dfdc, read_dfdc_preview
from raybat.data.layouts.folders import Folders
from raybat.data.layouts.frames import gather_frames
from raybat.data.layouts.lists import read_lists
from raybat.data.layouts.tree import Tree
from raybat.data.layouts.words import EVALUATION, meaning_of
from raybat.data.media.kinds import UNKNOWN_KIND, is_no_sample
from raybat.data.sources import FAKE, REAL, UNLABELLED, Clip, Source
from raybat.errors import RaybatError

# Each yields the sources that its label files name, and adds those files to the set that it is given.
LISTS = (read_deepfakebench, read_dfdc_preview, read_dfdc, read_lists)
NO_LABEL = "has no label: it is in no list, and in neither a real nor a fake folder"
# A tree is refused if more than this share of it cannot be placed, and that is more than a stray file or two.
UNPLACED_SHARE, STRAYS = 0.2, 2


@dataclass
class Reading:
    """`str()` gives what `prepare` prints before it cuts anything."""

    tree: Tree
    sources: list[Source]  # in the order of their paths
    no_samples: list[str]  # masks, lists and the like

    @property
    def layout(self) -> str:
        layouts = Counter(source.layout for source in self.sources if source.label != UNLABELLED)
        names = ("CSV list" if name.startswith("list ") else name for name, _ in layouts.most_common())
        return " + ".join(dict.fromkeys(names)) or "none"

    def table(self) -> str:
        return summary.describe(f"{self.tree.root}, read as {self.layout}", self.sources, self.no_samples)

    def remarks(self) -> list[str]:
        skipped = [(source.clip.path, source.skipped) for source in self.sources if source.skipped]
        return summary.reasons(skipped, "skipped") + self.tree.notes[: summary.MOST_ROWS]

    def __str__(self) -> str:
        return "\n".join([self.table(), *self.remarks()])


def read_tree(tree: Tree, lists: Mapping[str, str] | None = None) -> Reading:
    """`lists` gives splits by name, as `--splits` does."""
    label_files = set(tree.label_files(benchmarks.FAKE_AV_CELEB_TABLE)) if _is_fake_av_celeb(tree) else set()
    listed = _merge_repeats(tree, [source for read in LISTS for source in read(tree, label_files)])
    claimed = {file for source in listed for file in source.clip.files}
    # A list of frames may name only some of a video's. The others are not a second video.
    listed_folders = {source.clip.path for source in listed if source.settled and source.clip.is_frames}
    rest = [] if tree.label_file else [path for path in tree.media if path not in claimed]
    passed_over = [path for path in rest if path.rpartition("/")[0] in listed_folders]
    rest = [path for path in rest if path.rpartition("/")[0] not in listed_folders]

    folders = Folders(tree.root, {*map(arrangement.folder_of, listed), *(path.rpartition("/")[0] for path in rest)})
    arrangement.check_against_folders(tree, folders, listed)
    videos, images = arrangement.from_folders(tree, folders, rest)
    for source in listed:
        guessed = source.clip.files and not source.settled and (source.clip.is_frames or source.clip.is_still)
        (images if guessed and not source.skipped else videos).append(source)
    sources = videos + gather_frames(tree.root, images)
    _complete(tree, folders, sources, lists)

    reading = Reading(tree, sorted(sources, key=lambda source: source.clip.path), passed_over)
    _account_for_every_file(reading, folders)
    _check(reading)
    return reading


def _is_fake_av_celeb(tree: Tree) -> bool:
    tables = [] if tree.label_file else tree.label_files(benchmarks.FAKE_AV_CELEB_TABLE)
    return bool(tables) and any("video-realaudio/" in path.lower() for path in tree.media)


def _merge_repeats(tree: Tree, listed: Sequence[Source]) -> list[Source]:
    """A file that is listed twice goes to the later split, as when a validation list repeats the test list."""
    repeats: dict[str, list[Source]] = defaultdict(list)
    for source in listed:
        repeats[source.clip.path].append(source)
    training = [{source.split for source in same} for same in repeats.values() if any(s.split == "train" for s in same)]
    val_is_train = 2 * sum("val" in splits for splits in training) > len(training)
    if val_is_train:
        tree.notes.append("The validation list repeats the training list, so a validation split is drawn from that.")
    merged = []
    for path, same in repeats.items():
        if {0, 1} <= {source.label for source in same}:
            raise RaybatError(f"{tree.root / path} is listed both as real and as fake.")
        split = max((source.split for source in same), key=(None, "train", "val", EVALUATION, "test").index)
        source = max(same, key=lambda source: source.label)
        source.split = "train" if val_is_train and split == "val" else split
        for other in same if same[1:] else []:
            source.links = tuple(dict.fromkeys(source.links + other.links))
            source.identities = tuple(dict.fromkeys(source.identities + other.identities))
            source.manipulation = source.manipulation or other.manipulation
        merged.append(source)
    return merged


def _complete(tree: Tree, folders: Folders, sources: list[Source], lists: Mapping[str, str] | None) -> None:
    """Everything that follows once it is known which files make one video."""
    arrangement.skip_twins(sources)
    benchmarks.skip_deeper_forensics_actors(sources)
    labelled = [source for source in sources if source.label != UNLABELLED]
    unlabelled = [source for source in sources if source.label == UNLABELLED]
    arrangement.name_manipulations(folders, labelled)
    benchmarks.name_fake_av_celeb_methods(tree, labelled)
    arrangement.splits_in_file_names(labelled)
    evaluation = "val" if any(source.split == "test" for source in labelled) else "test"
    spellings = {FAKE: FAKE, REAL: FAKE}
    for source in labelled:
        source.split = evaluation if source.split == EVALUATION else source.split
        if source.label:
            source.manipulation = spellings.setdefault(source.manipulation.lower(), source.manipulation)
    names.link_relatives([source for source in labelled if not source.identities or not source.settled])
    split_lists.apply_celeb_test_list(tree, labelled)
    benchmarks.divide_collections(labelled)
    benchmarks.match_borrowed_reals(labelled)
    if not lists:
        split_lists.apply_lists_in_tree(tree, labelled)
    elif not split_lists.apply_split_lists(labelled, lists):
        raise RaybatError(f"--splits names none of the videos. It lists ids such as '{next(iter(lists))}'.")
    sources[:] = labelled + unlabelled
    paths = Counter(source.clip.path for source in sources)
    for source in sources:
        if paths[source.clip.path] > 1 and source.clip.files:  # the parts of one video go by their first files
            source.links += (source.clip.path,)
            source.clip = Clip(source.clip.files[0], source.clip.files)


def _account_for_every_file(reading: Reading, folders: Folders) -> None:
    """Whatever the layouts did, each file ends as part of a source, used or skipped, or is known to be no sample."""
    tree = reading.tree
    for source in reading.sources:
        if source.label == UNLABELLED and not source.skipped:
            folders.check_no_doubtful_class(arrangement.folder_of(source))
            source.skipped = NO_LABEL
    if tree.label_file:
        return
    placed = {*reading.no_samples, *(file for source in reading.sources for file in source.clip.files)}
    for path in tree.files:
        if path in placed:
            continue
        if is_no_sample(path) or tree.is_mask(path):
            reading.no_samples.append(path)
        else:
            reading.sources.append(Source(Clip.of_file(path), UNLABELLED, skipped=UNKNOWN_KIND))
    reading.sources.sort(key=lambda source: source.clip.path)


def _check(reading: Reading) -> None:
    tree, sources = reading.tree, reading.sources
    if not any(source.label != UNLABELLED for source in sources):
        raise RaybatError(_why_nothing_is_labelled(tree))
    present = [source for source in sources if source.clip.files and not source.skipped.startswith(arrangement.TWIN)]
    unplaced = [source for source in present if source.skipped in (NO_LABEL, UNKNOWN_KIND)]
    files, unplaced_files = (sum(len(source.clip.files) for source in part) for part in (present, unplaced))
    if unplaced_files > STRAYS and max(unplaced_files / files, len(unplaced) / len(present)) > UNPLACED_SHARE:
        raise RaybatError(
            f"{reading}\n\n{unplaced_files} of {files} files cannot be placed, such as {unplaced[0].clip.files[0]}. "
            "Move them into real/ or fake/ or out of the tree, or give a list of the files to use as the source."
        )
    usable = {source.label for source in sources if not source.skipped}
    for label, kind in enumerate((REAL, FAKE)):
        if label not in usable and (unplaced or _is_expected(reading, label)):
            raise RaybatError(f"{reading}\n\nNo {kind} file can be used. For a set of one class, remove the rest.")


def _is_expected(reading: Reading, label: int) -> bool:
    """Whether a list or a folder's name promises this class."""
    if any(source.label == label for source in reading.sources):
        return True
    top = [] if reading.tree.label_file else reading.tree.root.names()
    named = {*top, *(name for path in reading.no_samples for name in path.split("/")[:-1])}
    return any(meaning_of(name).plain_label and meaning_of(name).label == label for name in named)


def _why_nothing_is_labelled(tree: Tree) -> str:
    if tree.label_file:
        return f"{tree.root / tree.label_file} is not a list of paths and labels that raybat knows."
    if "model.safetensors" in tree.files or "run.json" in tree.files:
        return f"{tree.root} is a model or a run, not a data set."
    if not tree.media:
        return f"{tree.root} holds no videos or images."
    advice = "Put them in real/ and fake/ folders, or list them in a CSV file with the columns path and label."
    return " ".join(
        [f"Found no labels for the {len(tree.media)} videos and images in {tree.root}.", advice, *tree.notes]
    )
