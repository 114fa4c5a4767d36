"""Who is shown and whose footage it is, read from the names of videos."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from raybat.data.layouts.folders import DF40
from raybat.data.layouts.words import CELEB_DF, CONTAINERS, DEEPER_FORENSICS, DFD, FACEFORENSICS, FAKE_AV_CELEB
from raybat.data.sources import Source, stem_of

_FACEFORENSICS = re.compile(r"(\d{3})(?:_(\d{3}))?")
_DEEPER = re.compile(r"(\d{3})_([mw]\d{3})")
_DFD = re.compile(r"(\d{2})(?:_(\d{2}))?__.+")
_CELEB = re.compile(r"(id\d+)(?:_(id\d+))?_(\d{4})(_test_.+)?")
_VOXCELEB = re.compile(r"id\d{5}")
_MARKED_NUMBER = re.compile(r"(?:[ _.-]*(?:frame|face|crop)[ _.-]*\d+)+$|^frame[ _.-]*\d+[ _.-]+")
_LAST_NUMBER = re.compile(r"(?:[ _.-]+(?:f|fr|img)?|[ _.-]*\()\d+\)?$")
_ONE_PERSON_OR_VIDEO = re.compile(r"(id|person|subject|actor|speaker|video|vid|clip)?[ _-]*\d+", re.IGNORECASE)


class Origin(NamedTuple):
    links: tuple[str, ...]
    identities: tuple[str, ...]
    is_forgery: bool = False  # whether the name has the form that the data set gives to fakes alone


Family = Callable[[str], Origin | None]


def _keys(family: str, *names: str | None) -> tuple[str, ...]:
    return tuple(f"{family}:{name}" for name in names if name)


def faceforensics(stem: str) -> Origin | None:
    """000, 003, 000_003 and 003_000 show the same two people. DeeperForensics's 000_M101 is footage 000 too."""
    if match := _DEEPER.fullmatch(stem):
        return Origin(_keys("ffpp", match[1]), _keys("ffpp", match[1]) + _keys("deeper", match[2]), True)
    if match := _FACEFORENSICS.fullmatch(stem):
        return Origin(_keys("ffpp", *match.groups()), _keys("ffpp", *match.groups()), bool(match[2]))
    return None


def dfd(stem: str) -> Origin | None:
    """The swaps join all the actors into one group, so a fake is linked only to the actor who was filmed."""
    match = _DFD.fullmatch(stem)
    return Origin(_keys("dfd", match[1]), _keys("dfd", *match.groups()), bool(match[2])) if match else None


def celeb(stem: str) -> Origin | None:
    """id0_id1_0000 and id0_0000_test_VOICE are the footage id0_0000. The official test list shares its people."""
    if not (match := _CELEB.fullmatch(stem)):
        return None
    filmed, swapped_in, take, voice = match.groups()
    return Origin(_keys("celeb", f"{filmed}_{take}"), _keys("celeb", filmed, swapped_in), bool(swapped_in or voice))


def by_video(family: str, *stems: str | None) -> Origin:
    """Where people have no ids, a video and its original stand for them."""
    return Origin(_keys(family, *stems), _keys(family, *stems))


FAMILIES = (faceforensics, dfd, celeb)
_OF_LAYOUT = {
    FACEFORENSICS: (faceforensics, "ffpp"),
    DEEPER_FORENSICS: (faceforensics, "ffpp"),
    DFD: (dfd, "ffpp"),
    CELEB_DF: (celeb, "celeb"),
}


def without_frame_number(stem: str) -> str:
    """`talk` of talk_12, talk (12), talk_frame12_face0 and frame12_talk. Any other name stays as it is."""
    shorter = _MARKED_NUMBER.sub("", stem)
    return shorter if shorter != stem else _LAST_NUMBER.sub("", stem)


def is_one_person_or_video(folder: str) -> bool:
    return bool(_ONE_PERSON_OR_VIDEO.fullmatch(folder)) or is_public_name(folder.lower())


def is_public_name(stem: str) -> bool:
    return any(family(stem) for family in FAMILIES)


def _origin(family: Family, stem: str, label: int) -> Origin | None:
    """The origin of a video's name, or of a frame's. To a real, 067_025 is frame 25 of video 067."""
    for _ in range(3):
        if (found := family(stem)) and (label or not found.is_forgery):
            return found
        stem = without_frame_number(stem)
    return None


def _families_followed(sources: Sequence[Source]) -> list[Family]:
    """The public data sets by whose names most fakes of some manipulation go."""
    stems = defaultdict(list)
    for source in sources:
        if source.label == 1:
            stems[source.manipulation].append(source.name)

    def follow(family: Family, names: list[str]) -> bool:
        probes = names[:: max(1, len(names) // 1000)]
        return 2 * sum(bool((found := _origin(family, name, 1)) and found.is_forgery) for name in probes) > len(probes)

    return [family for family in FAMILIES if any(follow(family, names) for names in stems.values())]


def _public_origin(source: Source, families: Sequence[Family]) -> Origin | None:
    if source.layout == FAKE_AV_CELEB and (shown := _VOXCELEB.findall(source.clip.path.lower())):
        return Origin(_keys("voxceleb", shown[0]), _keys("voxceleb", *dict.fromkeys(shown)))
    stem = source.name
    own_family, prefix = _OF_LAYOUT.get(source.layout, (None, ""))
    for family in filter(None, [own_family, *(FAMILIES if source.layout == DF40 else families)]):
        if found := _origin(family, stem, source.label):
            return found
    return by_video(prefix, stem) if prefix else None


def _named_after(stem: str, reals: set[str], is_still: bool) -> Iterator[str]:
    """The reals in a fake's name: alice_bob is alice's footage, with bob's face."""
    parts = re.split(r"([ _-])", stem)
    starts = {"".join(parts[:end]) for end in range(1, len(parts), 2)} & reals
    if starts:
        ends = {"".join(parts[start:]) for start in range(2, len(parts), 2)} & reals
        yield from sorted(starts | {end for end in ends if not (is_still and end.isdigit())})  # 16_1 is a frame of 16


def link_in_split(name: str, split: str | None) -> str:
    """Numbering restarts in each split's folder, so only a name in words means the same in two of them."""
    in_words = len(name) >= 5 and name.replace("_", "").isalpha() and name not in CONTAINERS
    return f"{split}:{name}" if split and not in_words else name


def _link_divided_videos(sources: Sequence[Source]) -> None:
    """A name in two splits is one video if its frames' numbers go on, and two if they start again."""
    parts = defaultdict(list)
    for source in sources:
        if source.split and not source.links and (source.clip.is_frames or source.clip.is_still):
            name = source.name if source.clip.is_frames else without_frame_number(source.name)
            parts[source.label, source.manipulation, name].append(source)
    for (_, _, name), own in parts.items():
        if len({source.split for source in own}) > 1 and any(source.clip.is_frames for source in own):
            frames = [stem_of(file) for source in own for file in source.clip.files]
            for source in own if len(set(frames)) == len(frames) else []:
                source.links = (f"video:{name}", link_in_split(name, source.split))


def link_relatives(sources: Sequence[Source]) -> None:
    """Link each fake to its original: by a public data set's names where it follows them, or else by a shared name."""
    families = _families_followed(sources)
    stems = [_MARKED_NUMBER.sub("", source.name) or source.name for source in sources]
    reals = {stem for stem, source in zip(stems, sources, strict=True) if source.label == 0}
    for source in sources:
        if origin := _public_origin(source, families):
            source.links += origin.links
            source.identities += origin.identities
    _link_divided_videos(sources)
    for stem, source in zip(stems, sources, strict=True):
        if not source.links:
            names = [stem, *(_named_after(stem, reals, source.clip.is_still) if source.label else ())]
            source.links = tuple(link_in_split(name, source.split) for name in names)
