"""Join videos that must share a split: by the links in their names, and by what their pixels show."""

from collections.abc import Sequence

from raybat.data.footage import Match
from raybat.data.sources import SPLITS, Source

# Doubtful matches never make a group larger than this share of the videos, or than this many if that is more.
LARGEST_SHARE, LARGEST_COUNT = 0.04, 25


class Groups:
    """Disjoint sets of sources. Each set may be tied to a split by one member, its anchor."""

    def __init__(self, sources: Sequence[Source], fixed: Sequence[str | None]) -> None:
        self._sources, self._fixed = sources, fixed
        self._parent = list(range(len(sources)))
        self._size = [1] * len(sources)
        self._anchor = [number if split else None for number, split in enumerate(fixed)]

    def root(self, number: int) -> int:
        parent = self._parent
        while parent[number] != number:
            parent[number] = parent[parent[number]]
            number = parent[number]
        return number

    def anchor(self, number: int) -> int | None:
        """The member whose split is the latest, if any member has one."""
        return self._anchor[self.root(number)]

    def split(self, number: int) -> str | None:
        return None if (anchor := self.anchor(number)) is None else self._fixed[anchor]

    def join(self, first: int, second: int) -> None:
        large, small = self.root(first), self.root(second)
        if large == small:
            return
        if self._size[large] < self._size[small]:
            large, small = small, large
        if (None, *SPLITS).index(self.split(small)) > (None, *SPLITS).index(self.split(large)):
            self._anchor[large] = self._anchor[small]
        self._parent[small] = large
        self._size[large] += self._size[small]

    def names(self) -> list[str]:
        """Each source's group, named by the least link of all its members."""
        least: dict[int, str] = {}
        roots = list(map(self.root, range(len(self._sources))))
        for root, source in zip(roots, self._sources, strict=True):
            name = min(source.links) if source.links else source.clip.path
            least[root] = min(name, least.get(root, name))
        owners: dict[str, int] = {}
        for root, name in least.items():
            if owners.setdefault(name, root) != root:  # two groups share a link that was not followed
                least[root] = self._sources[root].clip.path
        return [least[root] for root in roots]

    def join_by_links(self) -> dict[int, int]:
        """Returns the sources that would join two splits, each with a video of the later one. They stay alone."""
        holder: dict[str, int] = {}
        bridges = {}
        for number in sorted(range(len(self._sources)), key=lambda number: not self._fixed[number]):
            links = self._sources[number].links
            relatives = [holder[link] for link in links if link in holder and self._binds(link, number, holder[link])]
            if len(relatives) > 1 and not self._fixed[number]:
                anchors = {self.split(other): self.anchor(other) for other in relatives if self.split(other)}
                if len(anchors) > 1:
                    bridges[number] = next(anchors[split] for split in reversed(SPLITS) if split in anchors)
                    continue
            for other in relatives:
                self.join(number, other)
            for link in links:
                holder.setdefault(link, number)
        return bridges  # type: ignore[return-value]

    def _binds(self, link: str, number: int, other: int) -> bool:
        """The same bare number is too little to call two files in different splits one footage."""
        return not (link.isdigit() and self._fixed[number] and self.split(other) not in (None, self._fixed[number]))

    def join_same_footage(self, matches: Sequence[Match]) -> None:
        """Videos that a public data set tells apart by name are one only if they hold the very same frame."""
        for first, second, same, copy in matches:
            if copy or (same and not (self._sources[first].identities and self._sources[second].identities)):
                self.join(first, second)

    def join_look_alikes(self, matches: Sequence[Match], closed: set[str]) -> None:
        """Keep likely relatives together, where that excludes and moves nothing. No video joins a `closed` split."""
        largest = max(LARGEST_SHARE * len(self._sources), LARGEST_COUNT)
        nameless = [source.clip.is_still and not source.identities for source in self._sources]
        for first, second, same, _ in matches:
            if self.root(first) == self.root(second) or not (same or (nameless[first] and nameless[second])):
                continue
            splits = {self.split(first), self.split(second)}
            harmless = len(splits) == 1 or (None in splits and closed.isdisjoint(splits))
            if harmless and self._size[self.root(first)] + self._size[self.root(second)] <= largest:
                self.join(first, second)


def sequence_names(sources: Sequence[Source], splits: Sequence[str | None], matches: Sequence[Match]) -> list[str]:
    """The video that each source counts in. Stills that prove to be frames of one go by the first of them."""

    footage = Groups(sources, [None] * len(sources))
    loose = [source.clip.is_still and not source.settled for source in sources]
    for first, second, same, _ in matches:
        if same and loose[first] and loose[second]:
            footage.join(first, second)
    firsts: dict[tuple[object, ...], str] = {}
    names = []
    for number, (source, split) in enumerate(zip(sources, splits, strict=True)):
        video = footage.root(number), source.label, source.manipulation, source.compression, source.collection, split
        names.append(firsts.setdefault(video, source.clip.path))
    return names
