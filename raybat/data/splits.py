"""Assign whole groups of related videos to train, val and test."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from raybat.data.footage import Match
from raybat.data.groups import Groups, sequence_names
from raybat.data.sources import SPLITS, UNLABELLED, Source

EXCLUDED = "shares footage with a"  # how the reason of every excluded video starts
_GOLDEN = 0x9E3779B97F4A7C15  # 2^64 divided by the golden ratio
_NUMBERED = re.compile(r"(.*?)([0-9]{1,9})([^0-9]*)", re.DOTALL)


class Assignment(NamedTuple):
    split: str | None
    group: str  # all that lies in one split together
    footage: str  # the part of that which surely is the same footage, or shows the same identities
    sequence: str  # the video that it counts in
    excluded: str  # why, if it would leak


def given_splits(sources: Sequence[Source]) -> dict[str, set[str]]:
    """For each collection, the held-out splits that the data set itself defines."""
    given: dict[str, set[str]] = defaultdict(set)
    for source in sources:
        if source.split in ("val", "test") and source.label != UNLABELLED:
            given[source.collection].add(source.split)
    return given


def has_own_splits(sources: Sequence[Source]) -> bool:
    """A collection that is only tested on, beside others that are not, does not make the splits official."""
    divided = {source.collection for source in sources if source.split != "test" and source.label != UNLABELLED}
    return any(collection in divided or not divided for collection in given_splits(sources))


def assign_splits(
    sources: Sequence[Source],
    ratios: Sequence[float],
    seed: int,
    earlier: Mapping[str, str],
    matches: Sequence[Match] = (),
) -> list[Assignment]:
    """`earlier` holds the splits that a store has already given, which never move.

    Where given or earlier splits share footage, the later split keeps it, and the other copies are excluded.
    """
    assignments = _assign(sources, ratios, seed, earlier, matches)
    if any(assignment.excluded for assignment in assignments) and any(source.split == "val" for source in sources):
        # A validation split that only copies another leaves one of the two empty. It is then drawn anew.
        merged = [replace(source, split="train") if source.split == "val" else source for source in sources]
        redrawn = _assign(merged, ratios, seed, earlier, matches)
        if _classes_in_splits(sources, redrawn) > _classes_in_splits(sources, assignments):
            return redrawn
    return assignments


def _classes_in_splits(sources: Sequence[Source], assignments: Sequence[Assignment]) -> int:
    pairs = zip(sources, assignments, strict=True)
    return len({(own.split, source.label) for source, own in pairs if not own.excluded and not source.skipped})


def _assign(
    sources: Sequence[Source], ratios: Sequence[float], seed: int, earlier: Mapping[str, str], matches: Sequence[Match]
) -> list[Assignment]:
    given = given_splits(sources)
    # A given `train` is not fixed, since the validation split may have to come out of it.
    fixed = [earlier.get(s.clip.path) or (s.split if s.split != "train" else None) for s in sources]
    groups = Groups(sources, fixed)
    bridges = groups.join_by_links()
    groups.join_same_footage(matches)
    footage = groups.names()

    splits: list[str | None] = [None] * len(sources)
    excluded = [""] * len(sources)
    for number, source in enumerate(sources):
        anchor, split = bridges.get(number, groups.anchor(number)), groups.split(number)
        # An unlisted relative of a listed video may neither be trained on nor be added to the official list.
        intrudes = not fixed[number] and split in given[source.collection]
        if anchor is not None and (number in bridges or intrudes or fixed[number] not in (None, split)):
            splits[number] = None if number in bridges else fixed[number] or "train"
            excluded[number] = f"{EXCLUDED} {fixed[anchor]} video: {sources[anchor].clip.path}"

    groups.join_look_alikes(matches, closed=set().union(*given.values()))
    names = groups.names()
    chosen = {name: split for number, name in enumerate(names) if (split := groups.split(number))}
    labels: dict[str, dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
    for source, name, why in zip(sources, names, excluded, strict=True):
        labels[source.collection][name].update(() if why or source.skipped else (source.label,))
    for collection, own in labels.items():
        _draw(chosen, own, _shares(ratios, given[collection]), seed)
    for number, source in enumerate(sources):
        if not excluded[number] and source.label != UNLABELLED:
            splits[number] = chosen[names[number]]
    return list(
        map(Assignment, splits, names, footage, sequence_names(sources, splits, matches), excluded, strict=True)
    )


def _shares(ratios: Sequence[float], given: set[str]) -> list[float]:
    """Splits that the data set defines are not drawn again. One with a validation split has drawn them all."""
    shares = [
        0.0 if split in given or (split == "test" and given) else r for split, r in zip(SPLITS, ratios, strict=True)
    ]
    return shares if sum(shares) else [1.0, 0.0, 0.0]


def _position(group: str, seed: int) -> float:
    """A place in [0, 1) that depends on the group's name alone, so that it holds as files arrive, and across stores.

    Hashing alone would split a hundred groups very unevenly. Numbered names step on by the golden ratio, which
    spreads any run of them evenly, from a start that is the hash of the rest of the name.
    """
    numbered = _NUMBERED.fullmatch(group)
    stem, number = (numbered[1] + numbered[3], int(numbered[2])) if numbered else (group, 0)
    start = int.from_bytes(hashlib.blake2b(f"{seed}:{stem}".encode(), digest_size=8).digest())
    return (start + number * _GOLDEN) % 2**64 / 2**64


def _draw(chosen: dict[str, str], labels: Mapping[str, set[int]], shares: Sequence[float], seed: int) -> None:
    """Choose a split for each of these groups that has none."""
    free = {group: _position(group, seed) for group in labels if group not in chosen}
    for group, position in free.items():
        place = position * sum(shares)
        chosen[group] = SPLITS[(place >= shares[0]) + (place >= shares[0] + shares[1])]
    # In a small set, chance can leave a split without a class. A group then moves there from one that can spare it.
    holders = Counter((chosen[group], label) for group, own in labels.items() for label in own)
    for split in (split for split, share in zip(SPLITS, shares, strict=True) if share):
        for label in (1, 0):
            for group in () if holders[split, label] else sorted(free, key=free.__getitem__):
                if label in labels[group] and all(holders[chosen[group], held] > 1 for held in labels[group]):
                    holders.subtract((chosen[group], held) for held in labels[group])
                    holders.update((split, held) for held in labels[group])
                    chosen[group] = split
                    break
